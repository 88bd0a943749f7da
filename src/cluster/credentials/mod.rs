//! Keeping a credential fresh: one renewal at a time, in a task of its own, so that it outlives a
//! request that gives up waiting for it.

mod credential;
mod plugin;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kube::config::AuthInfo;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::kubeconfig::Login;
pub use credential::{ConnectionProof, Credential, Source, client_identity};
use plugin::Occasion;
#[cfg(any(test, fuzzing))]
pub use plugin::read_answer as plugin_answer;

/// As often as client-go reads a token file.
const FILE_PERIOD: Duration = Duration::from_secs(60);
/// After a run that did not help, so that a stream of requests is not a stream of runs or prompts.
const PLUGIN_PAUSE: Duration = Duration::from_secs(2);
const PROMPT_PAUSE: Duration = Duration::from_secs(10);

/// A credential, with the kubeconfig's entry that it came from. Times are by the wall clock, which
/// runs on while a laptop sleeps.
#[derive(Serialize, Deserialize)]
pub struct Obtained {
    pub credential: Credential,
    pub user: AuthInfo,
    at: Timestamp,
    took: Duration,
}

struct State {
    current: Arc<Obtained>,
    renew_at: Option<Timestamp>,
    is_renewing: bool,
    paused_until: Timestamp,
    last_failure: String,
}

pub struct Credentials {
    pub login: Login,
    occasion: Occasion,
    state: watch::Sender<State>,
    runtime: Handle,
}

impl Credentials {
    pub async fn obtain(login: Login, user: AuthInfo) -> Result<Self> {
        let first = obtain(&login, user, Occasion::Start).await?;
        Ok(Self::new(login, first, Occasion::Renewal))
    }

    pub fn unattended(login: Login, first: Obtained) -> Self {
        Self::new(login, first, Occasion::Unattended)
    }

    fn new(login: Login, first: Obtained, occasion: Occasion) -> Self {
        let state = watch::Sender::new(State {
            renew_at: first.renew_at(),
            current: Arc::new(first),
            is_renewing: false,
            paused_until: Timestamp::MIN,
            last_failure: String::new(),
        });
        Self {
            login,
            occasion,
            state,
            runtime: Handle::current(),
        }
    }

    /// Never waits, but starts a renewal if one is due.
    pub fn current(self: &Arc<Self>) -> Arc<Obtained> {
        let is_due = (self.state.borrow().renew_at).is_some_and(|time| time <= Timestamp::now());
        if is_due {
            self.start_renewal(false);
        }
        self.state.borrow().current.clone()
    }

    /// An expired one only if it cannot be renewed: the apiserver may still take it.
    pub async fn fresh(self: &Arc<Self>) -> Arc<Obtained> {
        let current = self.current();
        if !current.has_run_out() {
            return current;
        }
        self.start_renewal(false);
        self.successor_of(&current).await.unwrap_or(current)
    }

    /// Another credential than the one that got a 401, if there is one.
    pub async fn replace(self: &Arc<Self>, refused: &Arc<Obtained>) -> Option<Arc<Obtained>> {
        if Arc::ptr_eq(&self.state.borrow().current, refused) {
            self.start_renewal(true);
        }
        self.successor_of(refused).await
    }

    /// Takes it, unless what we have is newer.
    pub fn offer(&self, offered: Obtained) {
        self.state.send_modify(|state| {
            if offered.at > state.current.at {
                state.renew_at = offered.renew_at();
                if offered.credential != state.current.credential || state.current.has_run_out() {
                    state.current = Arc::new(offered);
                }
            }
        });
    }

    async fn successor_of(&self, old: &Arc<Obtained>) -> Option<Arc<Obtained>> {
        let is_new = |state: &State| !Arc::ptr_eq(&state.current, old);
        let mut changes = self.state.subscribe();
        let settled = changes.wait_for(|state| is_new(state) || !state.is_renewing);
        let state = settled.await.ok()?;
        is_new(&state).then(|| state.current.clone())
    }

    fn start_renewal(self: &Arc<Self>, was_refused: bool) {
        let is_ours = self.state.send_if_modified(|state| {
            let may_start = !state.is_renewing && state.paused_until <= Timestamp::now();
            state.is_renewing |= may_start;
            may_start
        });
        if is_ours {
            self.runtime.spawn(self.clone().renew(was_refused));
        }
    }

    async fn renew(self: Arc<Self>, was_refused: bool) {
        let old = self.state.borrow().current.clone();
        let this = self.clone();
        let saved = tokio::task::spawn_blocking(move || this.login.user_now()).await;
        let user = saved.ok().flatten().unwrap_or_else(|| old.user.clone());
        let renewed = obtain(&self.login, user, self.occasion).await;
        let failure = renewed.map(|new| self.offer(new)).err();
        let pause = match old.credential.source {
            _ if failure.is_none() && !was_refused => Duration::ZERO,
            Source::Plugin { had_terminal: true } if self.occasion == Occasion::Renewal => {
                PROMPT_PAUSE
            }
            Source::Plugin { .. } => PLUGIN_PAUSE,
            Source::Kubeconfig | Source::File => Duration::ZERO,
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

impl Obtained {
    /// `None` too if it had expired on arrival. A clock is then wrong, and only a 401 can tell.
    fn life(&self) -> Option<Duration> {
        let life = self.credential.expires?.duration_since(self.at);
        life.try_into().ok()
    }

    fn has_run_out(&self) -> bool {
        self.life().is_some() && self.credential.time_left() == Some(Duration::ZERO)
    }

    /// When to renew ahead of need. A plugin that may prompt is not run before it must be.
    fn renew_at(&self) -> Option<Timestamp> {
        let wait = match self.credential.source {
            Source::File => FILE_PERIOD,
            Source::Plugin {
                had_terminal: false,
            } => time_to_renewal(self.life()?, self.took),
            Source::Plugin { had_terminal: true } | Source::Kubeconfig => return None,
        };
        self.at.checked_add(wait).ok()
    }
}

/// Early enough that the next is there in time, but with a rest between the runs of a slow plugin.
fn time_to_renewal(life: Duration, took: Duration) -> Duration {
    let second = Duration::from_secs(1);
    let in_time = life.saturating_sub(took * 3 / 2 + second * 2);
    in_time.max(life / 4).max(second)
}

async fn obtain(login: &Login, user: AuthInfo, occasion: Occasion) -> Result<Obtained> {
    let start = std::time::Instant::now();
    let entry = user.clone();
    let read = move || Credential::stored(&entry, occasion == Occasion::Start);
    let mut credential = tokio::task::spawn_blocking(read).await??;
    let is_whole =
        credential.authorization.is_some() || credential.connection != ConnectionProof::default();
    if let Some(exec) = user.exec.as_ref().filter(|_| !is_whole) {
        credential = plugin::run(exec, login.cluster_info(), occasion).await?;
    }
    Ok(Obtained {
        credential,
        user,
        at: Timestamp::now(),
        took: start.elapsed(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_starts_in_time_but_never_at_once() {
        for (life, took, wait) in [(900, 2, 895), (8, 0, 6), (20, 6, 9), (8, 6, 2), (0, 6, 1)] {
            let [life, took, wait] = [life, took, wait].map(Duration::from_secs);
            assert_eq!(time_to_renewal(life, took), wait);
        }
    }
}
