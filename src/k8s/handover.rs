//! Passing a cluster and its credentials to the janitor, which has nobody to ask.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use kube::config::ExecInteractiveMode;

use super::access::Login;
use super::{Cluster, transport};
use crate::util::sync::lock;
use crate::util::units::show_duration;

impl Cluster {
    pub(super) async fn begin(login: Login) -> Result<Self> {
        let config = login.config()?;
        let server = config.cluster_url.to_string();
        let client = transport::client(config)
            .map_err(|error| anyhow!("cannot use the kubeconfig's settings: {error:#}"))?;
        Ok(Self {
            client,
            server,
            login: Arc::new(Mutex::new(login)),
        })
    }

    /// `kubectl` with the flags that pick this very cluster and identity.
    pub fn kubectl(&self) -> String {
        lock(&self.login).access.kubectl()
    }

    /// One line that holds secrets, so it may only go down a pipe.
    pub fn handover(&self) -> String {
        serde_json::json!(*lock(&self.login)).to_string()
    }

    pub async fn from_handover(line: &str) -> Result<Self> {
        let mut login: Login =
            serde_json::from_str(line).map_err(|_| anyhow!("cannot read the handover"))?;
        if let Some(exec) = &mut login.user.exec {
            exec.interactive_mode = Some(ExecInteractiveMode::Never);
        }
        Self::begin(login).await
    }

    /// A later handover.
    pub fn take_over(&self, line: &str) {
        if let Ok(login) = serde_json::from_str(line) {
            *lock(&self.login) = login;
        }
    }

    /// If the credentials may not outlast `ttl`, and the janitor could not renew them.
    pub fn renewal_warning(&self, ttl: Duration) -> Option<String> {
        let mode = lock(&self.login).user.exec.clone()?.interactive_mode;
        (mode == Some(ExecInteractiveMode::Always)).then(|| {
            format!(
                "the credentials may not last {}, and their plugin needs a terminal",
                show_duration(ttl)
            )
        })
    }
}
