//! Passing a cluster and its credentials to the janitor, which has nobody to ask.

use std::time::Duration;

use anyhow::{Result, anyhow};
use kube::config::ExecInteractiveMode;
use serde_json::json;

use super::authenticated_client::AuthenticatedClient;
use super::credentials::{Credentials, Obtained, Source};
use super::kubeconfig::Login;
use super::retry::Reachability;
use super::{Cluster, suggest};
use crate::util::text::shell_word;
use crate::util::units::show_duration;

/// The undoing itself comes after the TTL.
const UNDO_MARGIN: Duration = Duration::from_secs(10);

impl Cluster {
    /// A kubectl command with the flags that pick this very cluster and identity.
    pub fn with_cluster_flags(&self, command: &str) -> String {
        let flags = self.authenticated.credentials.login.access.flags();
        let words = flags.iter().map(|flag| format!(" {}", shell_word(flag)));
        command.to_owned() + &words.collect::<String>()
    }

    /// One line that holds secrets, so it may only go down a pipe.
    pub fn handover(&self) -> String {
        let credentials = &self.authenticated.credentials;
        json!([credentials.login, *credentials.current()]).to_string()
    }

    pub async fn from_handover(line: &str) -> Result<Self> {
        let (login, obtained) = parse(line)?;
        AuthenticatedClient::open(
            Credentials::unattended(login, obtained),
            Reachability::known(),
        )
    }

    /// A later handover, with a credential that the command renewed.
    pub fn accept_renewal(&self, line: &str) {
        let credentials = &self.authenticated.credentials;
        if let Ok((login, obtained)) = parse(line)
            && login.has_cluster_of(&credentials.login)
        {
            credentials.offer(obtained);
        }
    }

    /// If the credentials may not outlast `ttl`, and the janitor could not renew them.
    pub fn renewal_warning(&self, ttl: Duration) -> Option<String> {
        let credentials = &self.authenticated.credentials;
        let current = credentials.current();
        let left = current.credential.time_left()?;
        let mode = (current.user.exec.as_ref()).and_then(|exec| exec.interactive_mode.as_ref());
        let obstacle = match current.credential.source {
            _ if left > ttl.saturating_add(UNDO_MARGIN) || credentials.login.is_in_pod() => {
                return None;
            }
            Source::Plugin {
                had_terminal: false,
            } => return None,
            Source::Plugin { .. } if mode == Some(&ExecInteractiveMode::Always) => {
                "Their plugin needs a terminal, which the janitor lacks, so"
            }
            Source::Plugin { .. } => {
                "The janitor has no terminal, so if their plugin asks for anything,"
            }
            Source::File => "Unless their file is renewed by then,",
            Source::Kubeconfig => "Unless the kubeconfig gets new ones by then,",
        };
        Some(format!(
            "the credentials expire in {}, and may not outlast the TTL of {}. {obstacle} the change may stay until \
             someone runs `{}`; log in again first, or give a shorter --ttl",
            show_duration(Duration::from_secs(left.as_secs())),
            show_duration(ttl),
            suggest("detach")
        ))
    }
}

/// serde's errors quote values.
fn parse(line: &str) -> Result<(Login, Obtained)> {
    serde_json::from_str(line).map_err(|_| anyhow!("cannot read the cluster that was handed over"))
}
