//! What kubectl's flags say about the cluster to reach.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};

use super::Cluster;

use super::credentials::CredentialStore;
use super::kubeconfig::{SelectedContext, without_password};
use super::retry::Reachability;
use super::transport::Pooling;
use crate::util::text::shell_word;

/// Which cluster to reach, and as whom. It has no `Debug`, so that the token cannot be logged.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClusterOptions {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub cluster: Option<String>,
    pub user: Option<String>,
    pub server: Option<String>,
    pub token: Option<String>,
    pub impersonate: Option<String>,
    pub impersonate_groups: Vec<String>,
    /// The namespace of objects that name none.
    pub namespace: Option<String>,
    pub request_timeout: Option<Duration>,
}

impl ClusterOptions {
    /// The flags that pick this cluster and identity, quoted for a shell, each after a space.
    /// kubectl takes them too. No secret is among them.
    pub(super) fn shell_flags(&self) -> String {
        let path = self
            .kubeconfig
            .as_ref()
            .map(|path| path.display().to_string());
        let server = self.server.as_deref().map(without_password);
        let flags = [
            ("--kubeconfig", path.as_slice()),
            ("--context", self.context.as_slice()),
            ("--cluster", self.cluster.as_slice()),
            ("--user", self.user.as_slice()),
            ("--server", server.as_slice()),
            ("--as", self.impersonate.as_slice()),
            ("--as-group", self.impersonate_groups.as_slice()),
        ];
        let mut words = String::new();
        for (flag, values) in flags {
            for value in values {
                words += &format!(" {flag}={}", shell_word(value));
            }
        }
        words
    }

    /// Reads the kubeconfig and gets the first credential. No request is sent yet.
    pub async fn connect(&self) -> Result<Cluster> {
        super::suggestion::remember_flags(self);
        let (selected, user) = SelectedContext::find(self)?;
        let credentials = CredentialStore::obtain(selected, user)
            .await
            .context("cannot get credentials for the cluster")?;
        Cluster::open(
            Arc::new(credentials),
            Reachability::default(),
            Pooling::Pooled,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_pick_the_same_cluster_and_hold_no_secret() {
        let options = ClusterOptions {
            context: Some("my prod".into()),
            user: Some("ops".into()),
            server: Some("https://me:hunter2@a:6443".into()),
            token: Some("hunter2".into()),
            ..ClusterOptions::default()
        };
        assert_eq!(
            options.shell_flags(),
            " --context='my prod' --user=ops --server=https://a:6443"
        );
    }
}
