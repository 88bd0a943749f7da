//! Load as users cause it, by dry runs.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, bail};

use super::{Results, Run};
use crate::admission::{Verdict, gate_for};
use crate::cluster::{ApiError, Cluster};
use crate::explain::{Diagnosis, diagnose};
use crate::load::Inputs;
use crate::load::inputs::Reviews;
use crate::record::finding_code::Code;
use crate::record::{Cause, Gate, Outcome};
use crate::webhooks::dry_run::DryRun;
use crate::webhooks::{Catalog, Registration};

pub const NAME_ENDING: &str = ", through the apiserver";

/// Server-side dry runs, which pass every webhook that matches and store nothing.
pub async fn through_apiserver(
    run: &Run,
    cluster: &Cluster,
    webhook: &Registration,
    inputs: &Inputs,
) -> Result<Results> {
    let mut catalog = Catalog::read(cluster).await?;
    catalog
        .read_unserved_versions(cluster, std::slice::from_ref(webhook))
        .await;
    let mut requests = Vec::new();
    for object in inputs.objects() {
        let request = DryRun::given(cluster, &catalog, object)
            .await
            .map_err(anyhow::Error::msg)?;
        if let Some(why) = request.exclusion(&catalog, webhook) {
            bail!(
                "{webhook} is not called for a {}: {why}; give an object that it matches",
                request.title()
            );
        }
        requests.push(request);
    }
    if requests.is_empty() {
        requests.push(
            DryRun::for_webhook(cluster, &catalog, webhook)
                .await
                .map_err(anyhow::Error::msg)?,
        );
    }
    let reviews: Vec<String> = requests
        .iter()
        .map(|request| request.review("v1"))
        .collect();
    let gates: Vec<Gate<'_>> = reviews
        .iter()
        .map(|review| gate_for(review.as_bytes(), run.text_policy))
        .collect();
    for (request, gate) in requests.iter().zip(&gates) {
        if let Err(error) = request.send(cluster).await
            && !diagnose(&error.message)
                .iter()
                .any(Diagnosis::involves_a_call)
        {
            bail!(
                "a dry-run {} fails before the webhook has a say: {}; give another object with --review",
                request.title(),
                error.shown(*gate)
            );
        }
    }

    // Under Ignore a failure shows only in the apiserver's metrics.
    let count = async || {
        cluster
            .counters()
            .await
            .ok()
            .map(|counters| counters.of(webhook).failed_open)
    };
    let (before, hidden, reported) = (count().await, Cell::new(0), Cell::new(0));
    let watch = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            hidden.set(
                count()
                    .await
                    .zip(before)
                    .map_or(hidden.get(), |(now, before)| now.saturating_sub(before)),
            );
        }
    };
    let call = async |_, round: usize| match requests[round % requests.len()].send(cluster).await {
        Ok(()) if reported.get() < hidden.get() => {
            reported.set(reported.get() + 1);
            Verdict {
                outcome: Outcome::Failed,
                ..Verdict::default()
            }
        }
        result => verdict_of(result, gates[round % gates.len()]),
    };
    let name = format!("{webhook}{NAME_ENDING}");
    let names = [name.as_str()];
    let mut results = tokio::select! {
        results = run.measure(&names, inputs.largest(), None, call) => results,
        never = watch => never,
    };
    results.failed_open = count()
        .await
        .zip(before)
        .map(|(now, before)| now.saturating_sub(before));
    let sent = reviews
        .iter()
        .flat_map(|review| serde_json::from_str(review));
    results.reviews = Some(Reviews::new(sent, "as dry runs".into()));
    if before.is_none() {
        tracing::warn!("calls that fail open cannot be seen without the right to get /metrics");
    }
    Ok(results)
}

/// The apiserver has only prose, so a cause is the likeliest one.
fn verdict_of(result: Result<(), ApiError>, gate: Gate<'_>) -> Verdict {
    let Err(error) = result else {
        return Verdict {
            outcome: Outcome::Allowed,
            ..Verdict::default()
        };
    };
    let diagnosis = diagnose(&error.message).into_iter().next();
    if diagnosis.as_ref().is_some_and(Diagnosis::is_denial) {
        return Verdict {
            outcome: Outcome::Denied,
            ..Verdict::default()
        };
    }
    let causes = diagnosis.map(|found| found.causes).unwrap_or_default();
    let cause = causes.into_iter().find_map(|code| {
        if let Code::Cause(cause) = code {
            Some(cause)
        } else {
            None
        }
    });
    Verdict {
        outcome: Outcome::Failed,
        cause: cause.or(error.code.map(|_| Cause::HttpStatus)),
        detail: Some(error.shown(gate)),
        ..Verdict::default()
    }
}
