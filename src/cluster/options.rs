//! What the user's flags say of the cluster to reach.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};

use super::Cluster;
use super::authenticated_client::AuthenticatedClient;
use super::credentials::Credentials;
use super::kubeconfig::{Login, without_password};
use super::retry::Reachability;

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
    /// For objects that name none.
    pub namespace: Option<String>,
    pub request_timeout: Option<Duration>,
}

impl ClusterOptions {
    /// The flags that pick the cluster and the identity, which kubectl takes too. No secret is among them.
    pub fn flags(&self) -> Vec<String> {
        let path = (self.kubeconfig.as_ref()).map(|path| path.display().to_string());
        let server = self.server.as_deref().map(without_password);
        let single = [
            ("--kubeconfig", &path),
            ("--context", &self.context),
            ("--cluster", &self.cluster),
            ("--user", &self.user),
            ("--server", &server),
            ("--as", &self.impersonate),
        ];
        let single = single
            .into_iter()
            .filter_map(|(flag, value)| Some(format!("{flag}={}", value.as_ref()?)));
        let groups = self.impersonate_groups.iter();
        single
            .chain(groups.map(|group| format!("--as-group={group}")))
            .collect()
    }

    pub async fn connect(&self) -> Result<Cluster> {
        super::suggestion::aim_at(self);
        let (login, user) = Login::find(self)?;
        let credentials = Credentials::obtain(login, user).await;
        AuthenticatedClient::open(
            credentials.context("cannot get credentials for the cluster")?,
            Reachability::default(),
        )
    }
}
