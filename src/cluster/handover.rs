//! Passing a cluster and its credentials to the janitor process, which cannot prompt for any.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use kube::config::ExecInteractiveMode;
use serde_json::json;

use super::credentials::{CredentialSource, CredentialStore, ObtainedCredential};
use super::kubeconfig::SelectedContext;
use super::retry::Reachability;
use super::transport::Pooling;
use super::{Cluster, suggest};

use crate::util::units::show_duration;

/// How long after the TTL the credential is still needed, for the undoing itself.
const UNDO_MARGIN: Duration = Duration::from_secs(10);

impl Cluster {
    /// The selected context and the current credential, as one line. It holds secrets, so it may
    /// only be written to a pipe.
    pub fn handover(&self) -> String {
        let credentials = &self.authenticated.credentials;
        json!([credentials.selected, *credentials.current()]).to_string()
    }

    /// The client that a line from [`Self::handover`] describes.
    pub async fn from_handover(line: &str) -> Result<Self> {
        let (selected, obtained) = parse(line)?;
        Cluster::open(
            Arc::new(CredentialStore::unattended(selected, obtained)),
            Reachability::known(),
            Pooling::Pooled,
        )
    }

    /// Takes the credential from a later handover, if that is for the same cluster.
    pub fn accept_renewal(&self, line: &str) {
        let credentials = &self.authenticated.credentials;
        if let Ok((selected, obtained)) = parse(line)
            && selected.has_cluster_of(&credentials.selected)
        {
            credentials.offer(obtained);
        }
    }

    /// A warning if the credential may expire within `ttl`, and the janitor may be unable to renew
    /// it.
    pub fn renewal_warning(&self, ttl: Duration) -> Option<String> {
        let credentials = &self.authenticated.credentials;
        let current = credentials.current();
        let left = current.credential.time_left()?;
        if left > ttl.saturating_add(UNDO_MARGIN) || credentials.selected.is_in_pod() {
            return None;
        }
        let exec = current.user.exec.as_ref();
        let mode = exec.and_then(|exec| exec.interactive_mode.as_ref());
        let obstacle = match current.credential.source {
            CredentialSource::Plugin {
                had_terminal: false,
            }
            | CredentialSource::RefreshToken => return None,
            CredentialSource::Plugin { .. } if mode == Some(&ExecInteractiveMode::Always) => {
                "Their plugin needs a terminal, which the janitor lacks, so"
            }
            CredentialSource::Plugin { .. } => {
                "The janitor has no terminal, so if their plugin asks for anything,"
            }
            CredentialSource::File => "Unless their file is renewed by then,",
            CredentialSource::Kubeconfig => "Unless the kubeconfig gets new ones by then,",
        };
        Some(format!(
            "the credentials expire in {}, and may not outlast the TTL of {}. {obstacle} the \
             change may stay until someone runs `{}`; log in again first, or give a shorter --ttl",
            show_duration(Duration::from_secs(left.as_secs())),
            show_duration(ttl),
            suggest("detach")
        ))
    }
}

/// Reads a handover. serde's own error is dropped, because it quotes values.
fn parse(line: &str) -> Result<(SelectedContext, ObtainedCredential)> {
    serde_json::from_str(line).map_err(|_| anyhow!("cannot read the cluster that was handed over"))
}
