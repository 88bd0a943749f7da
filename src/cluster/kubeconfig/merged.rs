//! Several kubeconfigs as one: the first to set the current context, or to use a name, wins.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{AuthInfo, Cluster};

use super::file::{self, ContextEntry, KubeconfigDocument};
use crate::util::text::some_of;

/// The entries of all kubeconfig files together.
#[derive(Default)]
pub struct MergedKubeconfig {
    pub current_context: String,
    pub contexts: NamedEntries<ContextEntry>,
    pub clusters: NamedEntries<Cluster>,
    pub users: NamedEntries<AuthInfo>,
    /// The files that do not exist. kubectl skips them too.
    pub missing: Vec<PathBuf>,
}

/// The clusters, users or contexts of a kubeconfig, by name.
#[derive(Default)]
pub struct NamedEntries<T> {
    pub entries: BTreeMap<String, T>,
    /// The names that one file uses twice, which kubectl refuses.
    repeated: BTreeSet<String>,
}

impl<T> NamedEntries<T> {
    fn add(&mut self, entries: Vec<(String, T)>) {
        let mut seen = BTreeSet::new();
        for (name, entry) in entries {
            if !seen.insert(name.clone()) {
                self.repeated.insert(name.clone());
            }
            self.entries.entry(name).or_insert(entry);
        }
    }

    /// The entry that the flag names, which must exist, or else the one that the file names, which
    /// need not.
    pub fn choose(&self, kind: &str, flag: Option<&str>, saved: &str) -> Result<Option<&T>> {
        let name = flag.unwrap_or(saved);
        if self.repeated.contains(name) {
            tracing::warn!(
                "the kubeconfig has the {kind} {name:?} twice, which kubectl refuses; the \
                 first is used"
            );
        }
        match self.entries.get(name) {
            None if flag.is_some() => bail!("{}; check --{kind}", self.lacks(kind, name)),
            entry => Ok(entry),
        }
    }

    /// Says that there is no entry of this name, and which there are.
    pub fn lacks(&self, kind: &str, name: &str) -> String {
        match &self.entries.keys().collect::<Vec<_>>()[..] {
            [] => format!("it has no {kind} {name:?}, nor any other"),
            names => format!("it has no {kind} {name:?}, only {}", some_of(names, 5)),
        }
    }
}

impl MergedKubeconfig {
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

    pub fn add(&mut self, document: KubeconfigDocument) {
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

/// The cluster with its CA file read into `certificate-authority-data`, so that it no longer
/// depends on the file.
pub fn with_inline_ca(mut cluster: Cluster) -> Result<Cluster> {
    let file = cluster.certificate_authority.take();
    if let Some(path) = file
        && cluster.certificate_authority_data.is_none()
    {
        let pem = std::fs::read(&path).with_context(|| format!("cannot read the CA {path}"))?;
        cluster.certificate_authority_data = Some(BASE64_STANDARD.encode(pem));
    }
    Ok(cluster)
}
