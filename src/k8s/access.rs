//! From flags and a kubeconfig to one cluster and one user, which then stay as they were found.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{self, AuthInfo, Config, ExecAuthCluster, Kubeconfig, KubeconfigError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Cluster;
use super::credentials::Credentials;
use super::retry::Presence;
use super::session::Session;

/// Which cluster to reach, and as whom.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub impersonate: Option<String>,
}

impl Access {
    /// These settings as flags, which kubectl takes too.
    pub fn flags(&self) -> Vec<String> {
        let path = self
            .kubeconfig
            .as_ref()
            .map(|path| path.display().to_string());
        let given = [
            ("--kubeconfig", &path),
            ("--context", &self.context),
            ("--as", &self.impersonate),
        ];
        given
            .into_iter()
            .filter_map(|(flag, value)| Some(format!("{flag}={}", value.as_ref()?)))
            .collect()
    }

    pub async fn connect(&self) -> Result<Cluster> {
        let (login, user) = self.resolve()?;
        let credentials = Credentials::obtain(login, user).await;
        Session::open(
            credentials.context("cannot get credentials for the cluster")?,
            Presence::default(),
        )
    }

    fn resolve(&self) -> Result<(Login, AuthInfo)> {
        let mut files = match &self.kubeconfig {
            Some(path) => vec![path.clone()],
            None => listed_files(),
        };
        let is_named = !files.is_empty() || self.context.is_some();
        if files.is_empty() {
            files.extend(std::env::home_dir().map(|home| home.join(".kube/config")));
        }
        match read_merged(&files) {
            Ok(kubeconfig) => Login::select(self, files, &kubeconfig)
                .map_err(|error| anyhow!("cannot use the kubeconfig: {error:#}; check --context")),
            Err(error) => {
                let pod = Config::incluster().ok().filter(|_| !is_named);
                let pod = pod.ok_or_else(|| {
                    anyhow!(
                        "cannot read a kubeconfig: {error}; give --kubeconfig or set KUBECONFIG"
                    )
                })?;
                let login = Login {
                    access: self.clone(),
                    ..Login::default()
                };
                Ok((login, pod.auth_info))
            }
        }
    }
}

/// What a context selected when the command began.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Login {
    /// With the context named, even if it was only the current one.
    pub access: Access,
    files: Vec<PathBuf>,
    /// `None` for a pod's own cluster.
    cluster: Option<config::Cluster>,
    context: config::Context,
    /// Every server that the user was meant for.
    servers: BTreeSet<String>,
    /// The user's `as` fields, and no credential.
    impersonation: AuthInfo,
}

impl Login {
    fn select(
        access: &Access,
        files: Vec<PathBuf>,
        kubeconfig: &Kubeconfig,
    ) -> Result<(Self, AuthInfo)> {
        let name = access.context.as_ref();
        let name = (name.or(kubeconfig.current_context.as_ref()))
            .ok_or(KubeconfigError::CurrentContextNotSet)?;
        let context = kubeconfig.contexts.iter().find(|one| one.name == *name);
        let context = (context.and_then(|named| named.context.clone()))
            .ok_or_else(|| KubeconfigError::LoadContext(name.clone()))?;
        let user = user_of(kubeconfig, &context).unwrap_or_default();
        let login = Self {
            access: Access {
                kubeconfig: access
                    .kubeconfig
                    .as_ref()
                    .map(std::path::absolute)
                    .transpose()?,
                context: Some(name.clone()),
                impersonate: access.impersonate.clone(),
            },
            files,
            cluster: Some(cluster_of(kubeconfig, &context)?),
            servers: clusters_of_user(kubeconfig, &context)
                .filter_map(|cluster| cluster.server)
                .collect(),
            impersonation: AuthInfo {
                impersonate: user.impersonate.clone(),
                impersonate_uid: user.impersonate_uid.clone(),
                impersonate_groups: user.impersonate_groups.clone(),
                impersonate_user_extra: user.impersonate_user_extra.clone(),
                ..AuthInfo::default()
            },
            context,
        };
        Ok((login, user))
    }

    /// With no credential in it.
    pub fn config(&self) -> Result<Config> {
        let mut config = match &self.cluster {
            None => Config::incluster()?,
            Some(cluster) => {
                let kubeconfig: Kubeconfig = serde_json::from_value(json!({
                    "current-context": "only",
                    "contexts": [{"name": "only", "context": self.context}],
                    "clusters": [{"name": self.context.cluster, "cluster": cluster}],
                }))?;
                Config::try_from(kubeconfig)
                    .map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?
            }
        };
        config.auth_info = self.impersonation.clone();
        if self.access.impersonate.is_some() {
            (config.auth_info.impersonate).clone_from(&self.access.impersonate);
        }
        Ok(config)
    }

    pub fn is_in_pod(&self) -> bool {
        self.cluster.is_none()
    }

    pub fn has_cluster_of(&self, other: &Self) -> bool {
        self.cluster.as_ref().map(identity) == other.cluster.as_ref().map(identity)
    }

    /// What a plugin with `provideClusterInfo` is told.
    pub fn cluster_info(&self) -> Option<ExecAuthCluster> {
        self.cluster.as_ref()?.try_into().ok()
    }

    /// The user's entry as it is saved now. A pipe cannot be read twice, so it is passed over.
    pub fn user_now(&self) -> Option<AuthInfo> {
        let files = Vec::from_iter(self.files.iter().filter(|path| path.is_file()).cloned());
        self.user_in(&read_merged(&files).ok()?)
    }

    /// `None` if the entry may have been written for another cluster, as names such as `admin` are.
    fn user_in(&self, kubeconfig: &Kubeconfig) -> Option<AuthInfo> {
        let ours = identity(self.cluster.as_ref()?);
        let clusters = Vec::from_iter(clusters_of_user(kubeconfig, &self.context));
        let mut servers = clusters
            .iter()
            .filter_map(|cluster| cluster.server.as_ref());
        let is_for_ours = clusters.iter().any(|cluster| identity(cluster) == ours)
            && servers.all(|server| self.servers.contains(server));
        user_of(kubeconfig, &self.context).filter(|_| is_for_ours)
    }
}

/// A cluster that is made anew at the same address has another CA.
fn identity(cluster: &config::Cluster) -> [&Option<String>; 3] {
    [
        &cluster.server,
        &cluster.tls_server_name,
        &cluster.certificate_authority_data,
    ]
}

/// Those that some context reaches as the user of this one.
fn clusters_of_user(
    kubeconfig: &Kubeconfig,
    context: &config::Context,
) -> impl Iterator<Item = config::Cluster> {
    let all = kubeconfig.contexts.iter().flat_map(|named| &named.context);
    all.filter(|other| other.user == context.user)
        .filter_map(|other| cluster_of(kubeconfig, other).ok())
}

fn listed_files() -> Vec<PathBuf> {
    let list = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let files = std::env::split_paths(&list);
    files.filter(|path| !path.as_os_str().is_empty()).collect()
}

fn read_merged(files: &[PathBuf]) -> Result<Kubeconfig> {
    let mut merged = Kubeconfig::default();
    // As kubectl does, pass over the missing files of a list, unless all are missing.
    let has_any = files.iter().any(|path| path.exists());
    for path in files.iter().filter(|path| path.exists() || !has_any) {
        let next = Kubeconfig::read_from(path).map_err(|error| match error {
            // The parser quotes the lines around the fault, which may hold a token.
            KubeconfigError::Parse(fault) => {
                let place = fault.location().map(|at| format!(" at line {}", at.line()));
                anyhow!(
                    "{} is not a valid kubeconfig{} (look for tabs, stray text or a wrong indent)",
                    path.display(),
                    place.unwrap_or_default()
                )
            }
            other => anyhow!("{other}"),
        })?;
        merged = merged.merge(next)?;
    }
    Ok(merged)
}

/// With its CA inside it, so that it no longer depends on a file.
fn cluster_of(kubeconfig: &Kubeconfig, context: &config::Context) -> Result<config::Cluster> {
    let mut clusters = kubeconfig.clusters.iter();
    let named = clusters.find(|one| one.name == context.cluster);
    let mut cluster = (named.and_then(|named| named.cluster.clone()))
        .ok_or_else(|| KubeconfigError::LoadClusterOfContext(context.cluster.clone()))?;
    cluster
        .certificate_authority_data
        .take_if(|data| data.is_empty());
    let file = cluster.certificate_authority.take();
    if let Some(path) = file.filter(|_| cluster.certificate_authority_data.is_none()) {
        let pem = std::fs::read(&path).with_context(|| format!("cannot read the CA {path}"))?;
        cluster.certificate_authority_data = Some(BASE64_STANDARD.encode(pem));
    }
    Ok(cluster)
}

fn user_of(kubeconfig: &Kubeconfig, context: &config::Context) -> Option<AuthInfo> {
    let name = context.user.as_ref()?;
    let named = kubeconfig.auth_infos.iter().find(|one| one.name == *name);
    named?.auth_info.clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each context is a server, its CA and a user. The first is the current one.
    fn kubeconfig(contexts: &[(&str, &str, &str)]) -> Kubeconfig {
        let mut file = json!({"current-context": "0", "users": [{"name": "admin", "user": {}}]});
        let entries = contexts
            .iter()
            .enumerate()
            .map(|(index, (server, ca, user))| {
                let name = index.to_string();
                json!({
                    "name": name,
                    "context": {"cluster": name, "user": user},
                    "cluster": {"server": server, "certificate-authority-data": ca},
                })
            });
        file["contexts"] = entries.collect();
        file["clusters"] = file["contexts"].clone();
        serde_json::from_value(file).unwrap()
    }

    #[test]
    fn a_user_is_read_again_only_while_it_belongs_to_the_same_cluster() {
        let (ours, shared) = (("a", "ca", "admin"), ("b", "ca", "admin"));
        let first = kubeconfig(&[ours, shared]);
        let (login, _) = Login::select(&Access::default(), Vec::new(), &first).unwrap();
        for (contexts, is_read) in [
            (&[shared, ours][..], true),
            (&[ours, ("c", "ca", "other")], true),
            (&[shared], false),
            (&[("a", "new-ca", "admin")], false),
            (&[ours, ("c", "ca", "admin")], false),
            (&[], false),
        ] {
            assert_eq!(
                login.user_in(&kubeconfig(contexts)).is_some(),
                is_read,
                "{contexts:?}"
            );
        }
    }
}
