//! The webhook's calls during a load of dry runs, as the apiservers count them. Under
//! `failurePolicy: Ignore` a dry run succeeds whatever happens, so only these counts show a failure.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::BenchResult;
use crate::cluster::{ApiError, Cluster};
use crate::output::NotChecked;
use crate::record::{FailurePolicy, Outcome};
use crate::util::text::counted;
use crate::util::units::show_millis;
use crate::webhooks::{Apiservers, CallCounts, Registration, WebhookSeries};

/// How often the apiservers' metrics are read while the load lasts.
const METRICS_INTERVAL: Duration = Duration::from_secs(1);

/// The sums over all apiservers since the load began.
pub struct CountedCalls {
    webhook: Registration,
    apiservers: Result<Mutex<Apiservers>, ApiError>,
    /// How many dry runs succeeded, each of which must have called the webhook.
    admitted: Cell<u64>,
    calls: Cell<u64>,
    failed_open: Cell<u64>,
    /// The calls to every webhook, since a dry run passes the others too.
    all: RefCell<BTreeMap<WebhookSeries, CallCounts>>,
    /// How many of `failed_open` are among the benchmark's failures.
    taken: Cell<u64>,
    /// Whether an apiserver has stopped answering, and taken its last counts with it.
    has_lost_one: Cell<bool>,
}

impl CountedCalls {
    pub async fn start(cluster: &Cluster, webhook: &Registration) -> Self {
        Self {
            webhook: webhook.clone(),
            apiservers: Apiservers::find(cluster).await.map(Mutex::new),
            admitted: Cell::default(),
            calls: Cell::default(),
            failed_open: Cell::default(),
            all: RefCell::default(),
            taken: Cell::default(),
            has_lost_one: Cell::default(),
        }
    }

    /// The outcome of a dry run that succeeded. It stands for a call that failed open if one has
    /// been counted, so that those stop the load as any failures do.
    pub fn outcome_of_admitted(&self) -> Outcome {
        self.admitted.update(|count| count + 1);
        if self.taken.get() == self.failed_open.get() {
            return Outcome::Allowed;
        }
        self.taken.update(|count| count + 1);
        Outcome::Failed
    }

    /// Reads the counts once more, and returns the failures that no dry run has stood for.
    pub async fn take_remaining_failures(&self) -> u64 {
        self.read().await;
        let failed_open = self.failed_open.get();
        failed_open - self.taken.replace(failed_open)
    }

    /// Keeps reading the counts until the load is over.
    pub async fn follow(&self, load_is_over: &CancellationToken) {
        let pause = || load_is_over.run_until_cancelled(tokio::time::sleep(METRICS_INTERVAL));
        while pause().await.is_some() {
            self.read().await;
        }
    }

    async fn read(&self) {
        let Ok(apiservers) = &self.apiservers else {
            return;
        };
        let mut apiservers = apiservers.lock().await;
        if let Some(window) = apiservers.next_window().await {
            let mut all = self.all.borrow_mut();
            for (series, counts) in &window.webhooks {
                let sum = all.entry(series.clone()).or_default();
                *sum = sum.plus(counts);
            }
            let more = window.total([&self.webhook]);
            self.calls.update(|count| count + more.calls);
            // Under Fail, they are those of another webhook with the same name.
            if self.may_fail_open() {
                self.failed_open.update(|count| count + more.failed_open);
            }
        }
        if apiservers.has_lost_one() || apiservers.reached() < apiservers.found() {
            self.has_lost_one.set(true);
        }
    }

    fn may_fail_open(&self) -> bool {
        self.webhook.policy == FailurePolicy::Ignore
    }

    /// A sentence for each other webhook that seems to be in the chain, and that fails open or
    /// takes over half the time.
    fn other_webhooks(&self, result: &BenchResult) -> Vec<String> {
        let own = WebhookSeries::from(&self.webhook);
        let sentence = |(series, counts): (&WebhookSeries, &CallCounts)| {
            let mean_ms = counts.latency.sum_ms / counts.latency.count.max(1) as f64;
            let is_slow = result
                .overall
                .latency_ms
                .p50
                .is_some_and(|p50| mean_ms > p50 / 2.0);
            let is_in_chain = *series != own && counts.calls * 2 >= result.overall.sent;
            (is_in_chain && (is_slow || counts.failed_open > 0)).then(|| {
                format!(
                    "these figures include another webhook: {} had {} meanwhile, which took {} on average, \
                     and {} failed open",
                    series.name,
                    counted(counts.calls, "call"),
                    show_millis(mean_ms),
                    counts.failed_open,
                )
            })
        };
        self.all.borrow().iter().filter_map(sentence).collect()
    }

    /// Adds the counts to the result, and says what they leave open.
    pub async fn conclude(&self, result: &mut BenchResult) {
        let apiservers = match &self.apiservers {
            Ok(apiservers) => apiservers.lock().await,
            Err(error) => {
                if self.may_fail_open() {
                    result.inconclusive = Some(format!(
                        "under failurePolicy: Ignore only the apiservers' metrics show a failed \
                         call ({error}); or leave out --through-apiserver"
                    ));
                }
                return;
            }
        };
        result.other_webhooks = self.other_webhooks(result);
        result.failed_open = Some(self.failed_open.get());
        let (calls, admitted) = (self.calls.get(), self.admitted.get());
        let (reached, expected) = (apiservers.reached(), apiservers.expected());
        let has_lost_one = self.has_lost_one.get();
        if calls == 0 && result.overall.sent > 0 && (self.may_fail_open() || !has_lost_one) {
            result.inconclusive = Some(
                "the apiservers counted no call to it; see whether its matchConditions or an \
                 earlier webhook keep these objects from it"
                    .into(),
            );
        } else if self.may_fail_open() && calls < admitted && !has_lost_one {
            result.inconclusive = Some(format!(
                "the apiservers that could be read counted {calls} calls for {admitted} dry runs"
            ));
        } else if self.may_fail_open() && has_lost_one {
            let reason = "an apiserver went away, with its last counts";
            tracing::warn!("{}", NotChecked::new("calls that fail open", reason));
        } else if reached < expected {
            let reason = format!("only {reached} of {expected} apiservers were reached");
            tracing::warn!(
                "{}",
                NotChecked::failed("calls from every apiserver", reason)
            );
        }
    }
}
