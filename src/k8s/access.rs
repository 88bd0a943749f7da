//! From flags and a kubeconfig to one cluster and one user, which then stay as they were found.

use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{self, AuthInfo, Config, Kubeconfig, KubeconfigError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Cluster;
use crate::util::text::shell_word;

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

    pub fn kubectl(&self) -> String {
        self.flags().iter().fold("kubectl".into(), |command, flag| {
            format!("{command} {}", shell_word(flag))
        })
    }

    pub async fn connect(&self) -> Result<Cluster> {
        Cluster::begin(self.resolve()?).await
    }

    fn resolve(&self) -> Result<Login> {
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
                Ok(Login {
                    access: self.clone(),
                    user: pod.auth_info,
                    ..Login::default()
                })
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
    pub user: AuthInfo,
}

impl Login {
    fn select(access: &Access, files: Vec<PathBuf>, kubeconfig: &Kubeconfig) -> Result<Self> {
        let name = access.context.as_ref();
        let name = (name.or(kubeconfig.current_context.as_ref()))
            .ok_or(KubeconfigError::CurrentContextNotSet)?;
        let context = kubeconfig.contexts.iter().find(|one| one.name == *name);
        let context = (context.and_then(|named| named.context.clone()))
            .ok_or_else(|| KubeconfigError::LoadContext(name.clone()))?;
        Ok(Self {
            access: Access {
                context: Some(name.clone()),
                ..access.clone()
            },
            files,
            cluster: Some(cluster_of(kubeconfig, &context)?),
            user: user_of(kubeconfig, &context).unwrap_or_default(),
            context,
        })
    }

    pub fn config(&self) -> Result<Config> {
        let mut config = match &self.cluster {
            None => Config::incluster()?,
            Some(cluster) => {
                let context =
                    json!({"cluster": "it", "user": "it", "namespace": self.context.namespace});
                let kubeconfig: Kubeconfig = serde_json::from_value(json!({
                    "current-context": "it",
                    "contexts": [{"name": "it", "context": context}],
                    "clusters": [{"name": "it", "cluster": cluster}],
                    "users": [{"name": "it", "user": self.user}],
                }))?;
                Config::try_from(kubeconfig)?
            }
        };
        if self.access.impersonate.is_some() {
            (config.auth_info.impersonate).clone_from(&self.access.impersonate);
        }
        Ok(config)
    }
}

fn listed_files() -> Vec<PathBuf> {
    let list = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let files = std::env::split_paths(&list);
    files.filter(|path| !path.as_os_str().is_empty()).collect()
}

fn read_merged(files: &[PathBuf]) -> Result<Kubeconfig> {
    files
        .iter()
        .try_fold(Kubeconfig::default(), |merged, path| {
            Ok(merged.merge(Kubeconfig::read_from(path)?)?)
        })
}

/// With its CA inside it, so that it no longer depends on a file.
fn cluster_of(kubeconfig: &Kubeconfig, context: &config::Context) -> Result<config::Cluster> {
    let mut clusters = kubeconfig.clusters.iter();
    let named = clusters.find(|one| one.name == context.cluster);
    let mut cluster = (named.and_then(|named| named.cluster.clone()))
        .ok_or_else(|| KubeconfigError::LoadClusterOfContext(context.cluster.clone()))?;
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
