//! Proving something on every apiserver, and waiting until each acts on what has been written.
//!
//! Each learns of a write in its own time, through its watch of etcd. A read with
//! `resourceVersion=0` is answered from the cache that this watch fills and that feeds admission.

use std::fmt;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::marker;
use super::undo_record::{Change, ObjectField, UndoPlan, by_object};
use crate::cluster::{ApiError, Cluster, Polling};
use crate::util::json::Fields;
use crate::util::text::counted;
use crate::webhooks::Apiservers;

/// How long an apiserver is given to learn of a write.
pub const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(60);
/// How it is asked meanwhile.
const POLLING: Polling = Polling::new(Duration::from_millis(100), PROPAGATION_TIMEOUT);
/// After this long, the apiservers are looked for again before they are asked anything.
const LIST_LIFETIME: Duration = Duration::from_secs(5);
/// How often work is begun again because an apiserver went away in the middle of it.
const MAX_ATTEMPTS: usize = 4;

/// On how many apiservers something was shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coverage {
    /// How many different ones were asked.
    pub asked: usize,
    /// How many the cluster has. The others are down, or the balancer never leads to them.
    pub expected: usize,
}

impl Coverage {
    pub fn is_complete(self) -> bool {
        self.asked >= self.expected
    }
}

/// As in `all 3 apiservers` or `2 of 3 apiservers`.
impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.is_complete(), self.asked) {
            (true, 1) => f.write_str("the apiserver"),
            (true, all) => write!(f, "all {all} apiservers"),
            (false, some) => write!(f, "{some} of {}", counted(self.expected, "apiserver")),
        }
    }
}

/// Why it is not known that the apiservers act on a write.
#[derive(Debug, thiserror::Error)]
pub enum NotPropagated {
    #[error(
        "an apiserver still acts on the earlier configuration after {} s",
        PROPAGATION_TIMEOUT.as_secs()
    )]
    Lagging,
    #[error("the apiservers could not be asked whether they have the change: {0}")]
    Unasked(#[from] ApiError),
}

/// The cluster's apiservers, which are looked for when they are first needed.
pub struct EveryApiserver {
    cluster: Cluster,
    /// With the time at which they were last looked for.
    found: Mutex<Option<(Apiservers, Instant)>>,
}

impl EveryApiserver {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            cluster: cluster.clone(),
            found: Mutex::default(),
        }
    }

    /// The apiservers as they were at most `max_age` ago.
    pub async fn lock(
        &self,
        max_age: Duration,
    ) -> Result<MappedMutexGuard<'_, Apiservers>, ApiError> {
        let mut slot = self.found.lock().await;
        // It is taken out meanwhile, so that a search which is cancelled leaves no partial list.
        let found = match slot.take() {
            Some((apiservers, at)) if at.elapsed() < max_age => (apiservers, at),
            Some((mut apiservers, _)) => {
                apiservers.read().await;
                (apiservers, Instant::now())
            }
            None => (Apiservers::connect(&self.cluster).await?, Instant::now()),
        };
        Ok(MutexGuard::map(slot, |slot| &mut slot.insert(found).0))
    }

    /// Does the work on each apiserver, at once, and returns every result.
    pub async fn run<T>(
        &self,
        work: impl AsyncFn(&Cluster) -> T,
    ) -> Result<(Vec<T>, Coverage), ApiError> {
        let mut max_age = LIST_LIFETIME;
        for _ in 0..MAX_ATTEMPTS {
            let apiservers = self.lock(max_age).await?;
            let results = apiservers.on_each(&work).await;
            if !results.is_empty() && results.len() == apiservers.ids().len() {
                let coverage = Coverage {
                    asked: apiservers.reached(),
                    expected: apiservers.expected(),
                };
                let results = results.into_iter().map(|(_, result)| result);
                return Ok((results.collect(), coverage));
            }
            max_age = Duration::ZERO;
        }
        Err(ApiError::unanswered(
            "the connections to the apiservers keep closing",
        ))
    }

    /// Waits until each apiserver acts on the plan's targets as they are now, whether that is with
    /// the changes or without them.
    #[tracing::instrument(name = "propagation", skip_all)]
    pub async fn wait_until_current(&self, undo: &UndoPlan) -> Result<Coverage, NotPropagated> {
        let mut written = Vec::new();
        for (target, changes) in by_object(&undo.changes) {
            let object = target.get_object(&self.cluster).await?;
            written.push((target, changes, object));
        }
        let catches_up = async |apiserver: &Cluster| {
            for (target, changes, object) in &written {
                let is_current = async || acts_on(apiserver, *target, changes, object).await;
                if !POLLING.until(is_current).await {
                    return false;
                }
            }
            true
        };
        let (results, coverage) = self.run(catches_up).await?;
        if results.contains(&false) {
            return Err(NotPropagated::Lagging);
        }
        Ok(coverage)
    }
}

/// Whether this apiserver acts on `written`, or on a later version of it. Where the changes have a
/// marker, admission itself must agree with the cache.
async fn acts_on(
    apiserver: &Cluster,
    target: ObjectField<'_>,
    changes: &[Change],
    written: &Value,
) -> bool {
    let path = target.kind.path(target.namespace, target.name);
    let cached = match apiserver.read(&format!("{path}?resourceVersion=0")).await {
        Ok(cached) if is_as_new(&cached, written) => cached,
        // It has been deleted, unless this apiserver has yet to learn that it was created.
        Err(error) if error.code == Some(404) => {
            let now = target.get_object(apiserver).await;
            return now.is_ok_and(|object| object.is_null());
        }
        _ => return false,
    };
    let copies: Vec<_> = changes.iter().filter_map(Change::as_copy).collect();
    let Some(name) = copies.iter().find_map(|copy| copy.marker.as_deref()) else {
        return true;
    };
    let mut entries = cached.list("/webhooks").iter();
    let has_marker = entries.any(|entry| entry["name"] == name);
    let for_everyone = copies.iter().filter(|copy| copy.users.is_empty());
    let skipped: Vec<&str> = for_everyone
        .filter(|copy| copy.is_made_in(&cached))
        .map(|copy| copy.webhook.name.as_str())
        .collect();
    let is_in_force = marker::is_in_force(apiserver, name, &skipped).await;
    is_in_force.is_none_or(|is_in_force| is_in_force == has_marker)
}

/// Whether `cached` is `written` or a later version. Null stands for an object that has gone.
fn is_as_new(cached: &Value, written: &Value) -> bool {
    let version = |object: &Value| object.text("/metadata/resourceVersion").parse::<u128>();
    match (version(cached), version(written)) {
        (Ok(cached), Ok(written)) => cached >= written,
        _ => cached == written,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn versions_are_compared_as_numbers_and_a_deleted_object_must_have_gone() {
        let at = |version: &str| json!({"metadata": {"resourceVersion": version}});
        assert!(is_as_new(&at("10"), &at("9")) && is_as_new(&at("9"), &at("9")));
        assert!(!is_as_new(&at("9"), &at("10")) && !is_as_new(&at("9"), &Value::Null));
    }

    #[test]
    fn coverage_says_how_many_were_not_asked() {
        let said = |asked, expected| Coverage { asked, expected }.to_string();
        assert_eq!(said(1, 1), "the apiserver");
        assert_eq!(said(3, 3), "all 3 apiservers");
        assert_eq!(said(2, 3), "2 of 3 apiservers");
    }
}
