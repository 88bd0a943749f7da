//! Keeping a credential fresh: one renewal at a time, in a task of its own, so that it outlives a
//! request that gives up waiting for it.

mod credential;
mod kuberc;
mod oidc;
mod plugin;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kube::config::AuthInfo;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::kubeconfig::SelectedContext;
pub use credential::{ClientCertificate, Credential, CredentialSource, client_identity};
#[cfg(any(test, fuzzing))]
pub use kuberc::apply_policy as kuberc_policy;
pub use oidc::finish_token_refresh;
use plugin::ObtainReason;
#[cfg(any(test, fuzzing))]
pub use plugin::read_answer as plugin_answer;

/// How often a token or certificate file is read again, as in client-go.
const FILE_REREAD_INTERVAL: Duration = Duration::from_secs(60);
/// The pause after a plugin's run that did not help, so that a stream of requests does not cause a
/// stream of runs.
const PLUGIN_PAUSE: Duration = Duration::from_secs(2);
/// The same pause for a plugin that may prompt.
const PROMPT_PAUSE: Duration = Duration::from_secs(10);

/// A credential, with the kubeconfig's entry that it came from. Times are by the wall clock, which
/// runs on while a laptop sleeps.
#[derive(Serialize, Deserialize)]
pub struct ObtainedCredential {
    pub credential: Credential,
    pub user: AuthInfo,
    obtained_at: Timestamp,
    /// How long it took to get.
    took: Duration,
}

/// The current credential, and how its renewal stands.
struct RenewalState {
    current: Arc<ObtainedCredential>,
    renew_at: Option<Timestamp>,
    is_renewing: bool,
    paused_until: Timestamp,
    last_failure: String,
}

/// The credential of the selected user, which it renews when that is due or refused.
pub struct CredentialStore {
    pub selected: SelectedContext,
    /// How its renewals run a plugin.
    reason: ObtainReason,
    state: watch::Sender<RenewalState>,
    runtime: Handle,
}

impl CredentialStore {
    /// Gets the first credential, which may run a plugin that prompts.
    pub async fn obtain(selected: SelectedContext, user: AuthInfo) -> Result<Self> {
        let first = obtain(&selected, user, ObtainReason::Startup).await?;
        Ok(Self::new(selected, first, ObtainReason::Renewal))
    }

    /// A store for the janitor, which is handed its first credential and cannot prompt.
    pub fn unattended(selected: SelectedContext, first: ObtainedCredential) -> Self {
        Self::new(selected, first, ObtainReason::UnattendedRenewal)
    }

    fn new(selected: SelectedContext, first: ObtainedCredential, reason: ObtainReason) -> Self {
        let state = watch::Sender::new(RenewalState {
            renew_at: first.renew_at(),
            current: Arc::new(first),
            is_renewing: false,
            paused_until: Timestamp::MIN,
            last_failure: String::new(),
        });
        Self {
            selected,
            reason,
            state,
            runtime: Handle::current(),
        }
    }

    /// The current credential. This never waits, but starts a renewal if one is due.
    pub fn current(self: &Arc<Self>) -> Arc<ObtainedCredential> {
        let is_due = (self.state.borrow().renew_at).is_some_and(|time| time <= Timestamp::now());
        if is_due {
            self.start_renewal(false);
        }
        self.state.borrow().current.clone()
    }

    /// A credential that has not expired. If renewal fails it is the expired one, which the
    /// apiserver may still accept.
    pub async fn fresh(self: &Arc<Self>) -> Arc<ObtainedCredential> {
        let current = self.current();
        if !current.has_expired() {
            return current;
        }
        self.start_renewal(false);
        self.successor_of(&current).await.unwrap_or(current)
    }

    /// Another credential than the one that got a 401, if there is one.
    pub async fn replace(
        self: &Arc<Self>,
        refused: &Arc<ObtainedCredential>,
    ) -> Option<Arc<ObtainedCredential>> {
        if Arc::ptr_eq(&self.state.borrow().current, refused) {
            self.start_renewal(true);
        }
        self.successor_of(refused).await
    }

    /// Takes a credential, unless the current one was obtained later.
    pub fn offer(&self, offered: ObtainedCredential) {
        self.state.send_modify(|state| {
            if offered.obtained_at > state.current.obtained_at {
                state.renew_at = offered.renew_at();
                if offered.credential != state.current.credential || state.current.has_expired() {
                    state.current = Arc::new(offered);
                }
            }
        });
    }

    /// Waits for a renewal that is running, and returns its credential if that is not `old`.
    async fn successor_of(&self, old: &Arc<ObtainedCredential>) -> Option<Arc<ObtainedCredential>> {
        let is_new = |state: &RenewalState| !Arc::ptr_eq(&state.current, old);
        let mut changes = self.state.subscribe();
        let settled = changes.wait_for(|state| is_new(state) || !state.is_renewing);
        let state = settled.await.ok()?;
        is_new(&state).then(|| state.current.clone())
    }

    fn start_renewal(self: &Arc<Self>, was_refused: bool) {
        let has_started = self.state.send_if_modified(|state| {
            let may_start = !state.is_renewing && state.paused_until <= Timestamp::now();
            state.is_renewing |= may_start;
            may_start
        });
        if has_started {
            self.runtime.spawn(self.clone().renew(was_refused));
        }
    }

    async fn renew(self: Arc<Self>, was_refused: bool) {
        let old = self.state.borrow().current.clone();
        let this = self.clone();
        let saved = tokio::task::spawn_blocking(move || this.selected.reread_user()).await;
        let user = match saved {
            Ok(Some(saved)) => oidc::with_latest_tokens(saved, &old.user),
            _ => old.user.clone(),
        };
        let renewed = obtain(&self.selected, user, self.reason).await;
        let failure = renewed.map(|new| self.offer(new)).err();
        let pause = match old.credential.source {
            _ if failure.is_none() && !was_refused => Duration::ZERO,
            CredentialSource::Plugin { had_terminal: true }
                if self.reason == ObtainReason::Renewal =>
            {
                PROMPT_PAUSE
            }
            CredentialSource::Plugin { .. } | CredentialSource::RefreshToken => PLUGIN_PAUSE,
            CredentialSource::Kubeconfig | CredentialSource::File => Duration::ZERO,
        };
        let failure = failure
            .map(|error| format!("{error:#}"))
            .unwrap_or_default();
        self.state.send_modify(|state| {
            if !failure.is_empty() && failure != state.last_failure {
                tracing::warn!("cannot renew the credentials: {failure}");
            }
            state.last_failure = failure;
            state.paused_until = Timestamp::now() + pause;
            state.is_renewing = false;
        });
    }
}

impl ObtainedCredential {
    /// How long the credential was valid for when it came. It is `None` also if it had expired by
    /// then, because a clock is then wrong and only a 401 can tell.
    fn lifetime(&self) -> Option<Duration> {
        let lifetime = self.credential.expires?.duration_since(self.obtained_at);
        lifetime.try_into().ok()
    }

    fn has_expired(&self) -> bool {
        self.lifetime().is_some() && self.credential.time_left() == Some(Duration::ZERO)
    }

    /// When to renew ahead of need. A plugin that may prompt is not run before it must be, and a
    /// refresh token is not spent, since a kubectl that is running holds the same one.
    fn renew_at(&self) -> Option<Timestamp> {
        let wait = match self.credential.source {
            CredentialSource::File => FILE_REREAD_INTERVAL,
            CredentialSource::Plugin {
                had_terminal: false,
            } => time_to_renewal(self.lifetime()?, self.took),
            CredentialSource::Plugin { had_terminal: true }
            | CredentialSource::RefreshToken
            | CredentialSource::Kubeconfig => {
                return None;
            }
        };
        self.obtained_at.checked_add(wait).ok()
    }
}

/// How long to use a credential before renewing it. The next must be there in time, but a slow
/// plugin gets a rest between its runs.
fn time_to_renewal(lifetime: Duration, took: Duration) -> Duration {
    let second = Duration::from_secs(1);
    let in_time = lifetime.saturating_sub(took * 3 / 2 + second * 2);
    in_time.max(lifetime / 4).max(second)
}

async fn obtain(
    selected: &SelectedContext,
    user: AuthInfo,
    reason: ObtainReason,
) -> Result<ObtainedCredential> {
    let start = std::time::Instant::now();
    let context = selected.clone();
    let read = move || {
        let mut user = user;
        let mut credential = Credential::stored(&user, reason == ObtainReason::Startup)?;
        if credential.authorization.is_none() && user.auth_provider.is_some() {
            credential = oidc::obtain(&context, &mut user, credential, reason)?;
        }
        anyhow::Ok((credential, user))
    };
    let (mut credential, user) = tokio::task::spawn_blocking(read).await??;
    let is_complete = credential.authorization.is_some() || credential.certificate.is_some();
    if !is_complete && let Some(exec) = &user.exec {
        credential = plugin::run(exec, selected.cluster_info(), reason).await?;
    }
    Ok(ObtainedCredential {
        credential,
        user,
        obtained_at: Timestamp::now(),
        took: start.elapsed(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_starts_in_time_but_never_at_once() {
        for (lifetime, took, wait) in [(900, 2, 895), (8, 0, 6), (20, 6, 9), (8, 6, 2), (0, 6, 1)] {
            let [lifetime, took, wait] = [lifetime, took, wait].map(Duration::from_secs);
            assert_eq!(time_to_renewal(lifetime, took), wait);
        }
    }
}
