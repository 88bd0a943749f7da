//! Load as users cause it: server-side dry runs, which pass every webhook that matches and store
//! nothing.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Error, Result, bail};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::BenchResult;
use super::benchmark::{Benchmark, MeasuredTargets};
use super::counted_calls::CountedCalls;
use crate::admission::{Verdict, text_filter_for};
use crate::cluster::{ApiError, Cluster};
use crate::explain::{Refusal, diagnose};
use crate::load::{ReviewCounts, ReviewInputs};
use crate::record::{Cause, Outcome};
use crate::redact::TextFilter;
use crate::webhooks::dry_run::{DryRun, DryRunOptions};
use crate::webhooks::{Apiservers, Registration, ResourcesAndNamespaces};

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

    let rotation = ApiserverRotation::find(cluster).await?;
    let counted = Rc::new(CountedCalls::start(cluster, webhook).await);
    let targets = MeasuredTargets {
        names: vec![format!("{webhook}, through the apiserver")],
        largest_body: inputs.largest(),
        connections: None,
        counted: Some(counted.clone()),
        call: async |_, round: usize| {
            let index = round % dry_runs.len();
            // Every apiserver gets every object, even if there are as many of each.
            let turn = round / dry_runs.len();
            match rotation
                .submit(&dry_runs[index], turn, benchmark.timeout)
                .await
            {
                Ok(_) => with_outcome(counted.outcome_of_admitted()),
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
    let (mut result, ()) = tokio::join!(send_load, counted.follow(&load_is_over));
    counted.conclude(&mut result).await;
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
    let inputs = inputs.as_received_by(webhook, &catalog, cluster.default_namespace());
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

/// Gives the dry runs to the apiservers in turn. A pool would keep light load on one of them, and
/// miss another that cannot reach the webhook.
struct ApiserverRotation<'a> {
    /// A connection to each. They are not those that read the metrics, which would hold up calls.
    connections: Vec<Mutex<Cluster>>,
    /// For a dry run whose connection is still busy.
    pool: &'a Cluster,
}

impl<'a> ApiserverRotation<'a> {
    async fn find(pool: &'a Cluster) -> Result<Self> {
        let apiservers = Apiservers::connect(pool).await?;
        let connections = apiservers.connections().cloned().map(Mutex::new).collect();
        Ok(Self { connections, pool })
    }

    /// A connection that breaks is an apiserver's fault and not the webhook's, so the dry run is
    /// then sent once more.
    async fn submit(
        &self,
        dry_run: &DryRun,
        turn: usize,
        timeout: Duration,
    ) -> Result<Value, ApiError> {
        let connection = self.connections.get(turn % self.connections.len().max(1));
        let idle = connection.and_then(|connection| connection.try_lock().ok());
        let client = idle.as_deref().unwrap_or(self.pool);
        let result = dry_run.submit(client, DryRunOptions::default()).await;
        match result.object {
            Err(error) if error.code.is_none() && result.took < timeout => {
                dry_run
                    .submit(client, DryRunOptions::default())
                    .await
                    .object
            }
            settled => settled,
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
    let cause = diagnosis.and_then(|found| found.cause_of_call());
    Verdict {
        cause: cause.or(error.code.map(|_| Cause::HttpStatus)),
        detail: Some(error.shown(filter)),
        ..with_outcome(Outcome::Failed)
    }
}
