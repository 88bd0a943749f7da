//! Several kubeconfigs as one: the first to set the current context, or to use a name, wins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{AuthInfo, Cluster};

use super::file::{self, Context, Document};
use crate::util::text::some_of;

#[derive(Default)]
pub struct Merged {
    pub current_context: String,
    pub contexts: Named<Context>,
    pub clusters: Named<Cluster>,
    pub users: Named<AuthInfo>,
    /// The files that were passed over, as kubectl passes them over.
    pub missing: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Named<T> {
    pub entries: BTreeMap<String, T>,
    /// Used twice in one file, which kubectl refuses.
    repeated: BTreeSet<String>,
}

impl<T> Named<T> {
    fn add(&mut self, entries: Vec<(String, T)>) {
        let mut seen = BTreeSet::new();
        for (name, entry) in entries {
            if !seen.insert(name.clone()) {
                self.repeated.insert(name.clone());
            }
            self.entries.entry(name).or_insert(entry);
        }
    }

    /// One that a flag names must exist. One that the file names need not.
    pub fn choose(&self, kind: &str, flag: Option<&str>, saved: &str) -> Result<Option<&T>> {
        let name = flag.unwrap_or(saved);
        if self.repeated.contains(name) {
            tracing::warn!(
                "the kubeconfig has the {kind} {name:?} twice, which kubectl refuses; the first is used"
            );
        }
        match self.entries.get(name) {
            None if flag.is_some() => bail!("{}; check --{kind}", self.lacks(kind, name)),
            entry => Ok(entry),
        }
    }

    pub fn lacks(&self, kind: &str, name: &str) -> String {
        match &self.entries.keys().collect::<Vec<_>>()[..] {
            [] => format!("it has no {kind} {name:?}, nor any other"),
            names => format!("it has no {kind} {name:?}, only {}", some_of(names, 5)),
        }
    }
}

impl Merged {
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let mut merged = Self::default();
        for path in files {
            match file::read(path)? {
                Some(documents) => documents.into_iter().for_each(|one| merged.add(one)),
                None => merged.missing.push(path.clone()),
            }
        }
        Ok(merged)
    }

    pub fn add(&mut self, document: Document) {
        if self.current_context.is_empty() {
            self.current_context = document.current_context;
        }
        self.contexts.add(document.contexts);
        self.clusters.add(document.clusters);
        self.users.add(document.users);
    }
}

/// `KUBECONFIG`'s files, each once, since a pipe cannot be read twice.
pub fn listed_files() -> Option<Vec<PathBuf>> {
    let list = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let mut seen = BTreeSet::from([PathBuf::new()]);
    let files = std::env::split_paths(&list).filter(|path| seen.insert(path.clone()));
    Some(files.collect::<Vec<_>>()).filter(|files| !files.is_empty())
}

/// So that the cluster no longer depends on a file.
pub fn with_ca_inside(mut cluster: Cluster) -> Result<Cluster> {
    let file = cluster.certificate_authority.take();
    if let Some(path) = file.filter(|_| cluster.certificate_authority_data.is_none()) {
        let pem = std::fs::read(&path).with_context(|| format!("cannot read the CA {path}"))?;
        cluster.certificate_authority_data = Some(BASE64_STANDARD.encode(pem));
    }
    Ok(cluster)
}
