//! Load from this process, straight to the webhook's server.

use anyhow::Result;

use super::BenchResult;
use super::benchmark::{Benchmark, MeasuredTargets};
use super::connections::ConnectionBudget;
use crate::load::{LoadTarget, ReviewInputs, ReviewTemplate};
use crate::webhooks::Registration;

/// Measures the target, with the replicas that share its load or the URL that it is compared with.
pub async fn measure(
    benchmark: &Benchmark,
    target: LoadTarget,
    others: Vec<LoadTarget>,
    inputs: &ReviewInputs,
) -> Result<BenchResult> {
    let version = target
        .webhook
        .as_ref()
        .map_or("v1", Registration::review_version);
    let templates: Vec<ReviewTemplate> = inputs
        .reviews(version)
        .map(|review| ReviewTemplate::new(review, benchmark.dry_run))
        .collect::<Result<_>>()?;
    let mut names = Vec::new();
    let mut clients = Vec::new();
    for target in [target].into_iter().chain(others) {
        clients.push(target.client(&target.path, None).keeping_connections());
        names.push(target.name);
    }
    clients[0].warm_up().await;
    let budget = |_| ConnectionBudget::new(benchmark.timeout);
    let targets = MeasuredTargets {
        counted: None,
        connections: Some(names.iter().map(budget).collect()),
        names,
        largest_body: inputs.largest(),
        call: async |target: usize, round: usize| {
            let (body, _uid) = templates[round % templates.len()].fresh();
            clients[target].call(body).await
        },
    };
    let mut result = benchmark.measure(&targets).await;
    result.reviews = Some(inputs.describe());
    Ok(result)
}
