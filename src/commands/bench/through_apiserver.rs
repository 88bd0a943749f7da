//! Load as users cause it: server-side dry runs, which pass every webhook that matches and store
//! nothing.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Error, Result, bail};
use tokio_util::sync::CancellationToken;

use super::BenchResult;
use super::benchmark::{Benchmark, MeasuredTargets};
use crate::admission::{Verdict, text_filter_for};
use crate::cluster::{ApiError, Cluster};
use crate::explain::{Refusal, diagnose};
use crate::load::{ReviewCounts, ReviewInputs};
use crate::output::NotChecked;
use crate::record::finding_code::Code;
use crate::record::{Cause, Outcome};
use crate::redact::TextFilter;
use crate::webhooks::dry_run::{DryRun, DryRunOptions};
use crate::webhooks::{Apiservers, Registration, ResourcesAndNamespaces};

/// How often the apiservers' metrics are read while the load lasts.
const METRICS_INTERVAL: Duration = Duration::from_secs(1);

pub async fn measure(
    benchmark: &Benchmark,
    cluster: &Cluster,
    webhook: &Registration,
    inputs: &ReviewInputs,
) -> Result<BenchResult> {
    let dry_runs = dry_runs_for(cluster, webhook, inputs).await?;
    let reviews: Vec<String> = dry_runs.iter().map(|one| one.review("v1")).collect();
    let filters: Vec<TextFilter<'_>> = reviews
        .iter()
        .map(|review| text_filter_for(review.as_bytes(), benchmark.text_policy))
        .collect();
    for (dry_run, filter) in dry_runs.iter().zip(&filters) {
        require_a_call(cluster, dry_run, *filter).await?;
    }

    let apiservers = Apiservers::find(cluster).await;
    let failed_open = FailedOpenCalls::default();
    let targets = MeasuredTargets {
        names: vec![format!("{webhook}, through the apiserver")],
        largest_body: inputs.largest(),
        connections: None,
        call: async |_, round: usize| {
            let index = round % dry_runs.len();
            let result = dry_runs[index].submit(cluster, DryRunOptions::default());
            match result.await.object {
                Ok(_) if failed_open.take_one() => with_outcome(Outcome::Failed),
                Ok(_) => with_outcome(Outcome::Allowed),
                Err(error) => verdict_of(&error, filters[index]),
            }
        },
    };
    let load_is_over = CancellationToken::new();
    let send_load = async {
        let result = benchmark.measure(&targets).await;
        load_is_over.cancel();
        result
    };
    let watch = failed_open.watch(apiservers, webhook, &load_is_over);
    let (mut result, not_checked) = tokio::join!(send_load, watch);
    if let Some(not_checked) = not_checked {
        tracing::warn!("{not_checked}");
    }
    result.failed_open = failed_open.counted.get();
    let sent = reviews.iter().flat_map(|text| serde_json::from_str(text));
    result.reviews = Some(ReviewCounts::new(sent, "as dry runs".into()));
    Ok(result)
}

/// A dry run for each object that was given, or else one that the webhook's rules match.
async fn dry_runs_for(
    cluster: &Cluster,
    webhook: &Registration,
    inputs: &ReviewInputs,
) -> Result<Vec<DryRun>> {
    let mut catalog = ResourcesAndNamespaces::read(cluster).await?;
    catalog
        .read_unserved_versions(cluster, std::slice::from_ref(webhook))
        .await;
    let mut dry_runs = Vec::new();
    for object in inputs.objects() {
        let dry_run = DryRun::of_manifest(cluster, &catalog, object).await;
        let dry_run = dry_run.map_err(Error::msg)?;
        if let Some(why) = dry_run.exclusion(&catalog, webhook) {
            let title = dry_run.title();
            bail!("{webhook} is not called for a {title}: {why}; give an object that it matches");
        }
        dry_runs.push(dry_run);
    }
    if dry_runs.is_empty() {
        let dry_run = DryRun::for_webhook(cluster, &catalog, webhook).await;
        dry_runs.push(dry_run.map_err(Error::msg)?);
    }
    Ok(dry_runs)
}

/// Sends the dry run once, and fails if it is refused with no webhook called, since the load would
/// then measure nothing.
async fn require_a_call(cluster: &Cluster, dry_run: &DryRun, filter: TextFilter<'_>) -> Result<()> {
    let result = dry_run.submit(cluster, DryRunOptions::default()).await;
    match result.object {
        Err(error) if !error.refusal().involves_a_call() => bail!(
            "a dry-run {} fails before the webhook has a say: {}; \
             give another object with --review",
            dry_run.title(),
            error.shown(filter)
        ),
        _ => Ok(()),
    }
}

/// The calls that failed open during the load. Under `failurePolicy: Ignore` their dry runs
/// succeed, so they show only in the apiservers' metrics.
#[derive(Default)]
struct FailedOpenCalls {
    /// How many the apiservers have counted, once any has been read twice.
    counted: Cell<Option<u64>>,
    /// How many of those are among the benchmark's failures.
    taken: Cell<u64>,
}

impl FailedOpenCalls {
    /// Whether a dry run that succeeded is to stand for a call that failed open. That way those
    /// stop the load as any failures do.
    fn take_one(&self) -> bool {
        let has_one = self.taken.get() < self.counted.get().unwrap_or(0);
        self.taken.set(self.taken.get() + u64::from(has_one));
        has_one
    }

    /// Keeps counting until the load is over, and once more then. Returns what the count may miss.
    async fn watch(
        &self,
        apiservers: Result<Apiservers, ApiError>,
        webhook: &Registration,
        load_is_over: &CancellationToken,
    ) -> Option<NotChecked> {
        const WHAT: &str = "calls that fail open";
        let mut apiservers = match apiservers {
            Ok(apiservers) => apiservers,
            Err(error) if error.code == Some(403) => {
                return Some(NotChecked::refused(
                    WHAT,
                    "it takes the right to get /metrics",
                ));
            }
            Err(error) => return Some(NotChecked::failed(WHAT, error.message)),
        };
        let mut is_last = false;
        let mut has_lost_one = false;
        while !is_last {
            let pause = tokio::time::sleep(METRICS_INTERVAL);
            is_last = load_is_over.run_until_cancelled(pause).await.is_none();
            if let Some(window) = apiservers.next_window().await {
                let more = window.total([webhook]).failed_open;
                self.counted
                    .set(Some(self.counted.get().unwrap_or(0) + more));
            }
            has_lost_one |= apiservers.has_lost_one();
        }
        let (read, expected) = (apiservers.windows().len(), apiservers.expected());
        if read < expected {
            let reason = format!("the metrics of only {read} of {expected} apiservers were read");
            Some(NotChecked::failed(WHAT, reason))
        } else if has_lost_one {
            Some(NotChecked::new(
                WHAT,
                "an apiserver went away, with its last counts",
            ))
        } else {
            None
        }
    }
}

fn with_outcome(outcome: Outcome) -> Verdict {
    Verdict {
        outcome,
        ..Verdict::default()
    }
}

/// What a refused dry run says of the call. The apiserver has only prose, so the cause is the
/// likeliest one.
fn verdict_of(error: &ApiError, filter: TextFilter<'_>) -> Verdict {
    if matches!(error.refusal(), Refusal::WebhookDenied { .. }) {
        return with_outcome(Outcome::Denied);
    }
    let diagnosis = diagnose(&error.message).into_iter().next();
    let codes = diagnosis.map(|found| found.causes).unwrap_or_default();
    let cause = codes.into_iter().find_map(|code| match code {
        Code::Cause(cause) => Some(cause),
        Code::Fault(_) => None,
    });
    Verdict {
        cause: cause.or(error.code.map(|_| Cause::HttpStatus)),
        detail: Some(error.shown(filter)),
        ..with_outcome(Outcome::Failed)
    }
}
