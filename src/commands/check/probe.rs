//! A dry run through the apiserver beside a direct call, which shows the hop that fails.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::handshakes::outside_address;
use super::probe_verdict::{Attempt, conclude, judge};
use super::report::{Probed, Report};
use super::survey::Survey;
use crate::admission::{Answer, gate_for, wrap};

use crate::k8s::dry_run::DryRun;
use crate::k8s::{ApiError, Cluster, Registration, Resource};

use crate::record::{Cause, Detail, Failure, Gate, TextPolicy, WebhookType};
use crate::tls::{Bundle, ClientTls, Current, Verification};
use crate::upstream::ReviewClient;
use crate::util::json::Fields;
use crate::util::units::millis;

#[tracing::instrument(skip_all)]
pub async fn probe(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
    objects: &[Value],
    count: u32,
    text_policy: TextPolicy,
    report: &mut Report,
) {
    let what = format!("the probe of {webhook}");
    let request = match choose(cluster, survey, webhook, objects).await {
        Ok(request) => request,
        Err(why) => return report.skip(what, why, false),
    };
    let title = request
        .as_ref()
        .map_or("a list in each served version".into(), |request| {
            format!("a dry-run {}", request.title())
        });
    let mut probed = Probed {
        webhook: webhook.name.clone(),
        request: title,
        sent: 0,
        failed: 0,
        slowest_ms: 0.0,
    };
    let text_policy = match &request {
        Some(request) if request.is_empty_probe() => TextPolicy::Keep,
        _ => text_policy,
    };
    let review = request.as_ref().map_or_else(
        || review_of_converted_kind(survey, webhook),
        |request| request.review(webhook.review_version()),
    );
    let gate = gate_for(review.as_bytes(), text_policy);
    let mut error = None;
    for _ in 0..count {
        let start = Instant::now();
        match attempt(cluster, survey, webhook, request.as_ref(), gate).await {
            Attempt::Answered => {}
            Attempt::Failed(message) => {
                (probed.failed, error) = (probed.failed + 1, message.or(error))
            }
            Attempt::Prevented(why, refused) => {
                report.skip(what, why, refused);
                break;
            }
        }
        (probed.sent, probed.slowest_ms) = (
            probed.sent + 1,
            probed.slowest_ms.max(millis(start.elapsed())),
        );
    }
    if probed.failed > 0 {
        let direct = call_directly(
            cluster,
            survey,
            webhook,
            request.as_ref(),
            count,
            text_policy,
        )
        .await;
        conclude(
            survey,
            webhook,
            &probed,
            error.as_deref(),
            gate,
            direct,
            report,
        );
    }
    report.probes.extend((probed.sent > 0).then_some(probed));
}

async fn choose(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
    objects: &[Value],
) -> Result<Option<DryRun>, String> {
    if webhook.webhook_type == WebhookType::Conversion {
        return Ok(None);
    }
    if !matches!(webhook.side_effects.as_str(), "None" | "NoneOnDryRun") {
        return Err(format!(
            "its sideEffects is {:?}, so the apiserver refuses dry runs for it",
            webhook.side_effects
        ));
    }
    let mut exclusion = None;
    for object in objects {
        let request = DryRun::given(cluster, &survey.catalog, object.clone()).await?;
        match request.exclusion(&survey.catalog, webhook) {
            None => return Ok(Some(request)),
            found => exclusion = exclusion.or(found),
        }
    }
    match exclusion {
        Some(why) => Err(format!("it is not called for the object given: {why}")),
        None => DryRun::for_webhook(cluster, &survey.catalog, webhook)
            .await
            .map(Some),
    }
}

/// The objects that a list converts are not at hand, so their kind alone sets the gate.
fn review_of_converted_kind(survey: &Survey, webhook: &Registration) -> String {
    let mut served = survey.catalog.resources();
    let converted = served.find(|resource| is_converted_by(resource, webhook));
    converted.map_or_else(String::new, |resource| {
        let object = json!({"apiVersion": resource.api_version(), "kind": resource.kind});
        wrap(&object, "UPDATE", &resource.plural, "v1").to_string()
    })
}

fn is_converted_by(resource: &Resource, webhook: &Registration) -> bool {
    format!("{}.{}", resource.plural, resource.group) == webhook.name
}

/// Reading an object in a version other than the stored one converts it.
async fn list_in_each_version(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
) -> Result<(), ApiError> {
    let (cluster, served) = (cluster.without_retries(), survey.catalog.resources());
    let mut converted = 0;
    for resource in served.filter(|resource| is_converted_by(resource, webhook)) {
        converted += cluster
            .read::<Value>(&format!("{}?limit=1", resource.path("", "")))
            .await?
            .list("/items")
            .len();
    }
    if converted > 1 {
        Ok(())
    } else {
        Err(ApiError {
            code: None,
            message: "there is no object, or no second version, to convert".into(),
        })
    }
}

async fn attempt(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
    request: Option<&DryRun>,
    gate: Gate<'_>,
) -> Attempt {
    let counts = async || {
        cluster
            .counters()
            .await
            .ok()
            .filter(|_| request.is_some())
            .map(|counters| counters.of(webhook))
    };
    let (before, start) = (counts().await, Instant::now());
    let result = match request {
        Some(request) => request.send(cluster).await,
        None => list_in_each_version(cluster, survey, webhook).await,
    };
    let took = start.elapsed();
    let counted = before.zip(counts().await);
    judge(webhook, result.err(), counted, took, gate)
}

/// The first failure of `count` calls that go round the apiserver. `Err` if there is no such way.
async fn call_directly(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
    request: Option<&DryRun>,
    count: u32,
    text_policy: TextPolicy,
) -> Result<Option<Failure>, String> {
    let (destination, mut targets) = (
        webhook.destination().map_err(|error| error.to_string())?,
        Vec::new(),
    );
    if let Some(target) = outside_address(survey, webhook) {
        cluster.why_not_dial(&target).await.map_or(Ok(()), Err)?;
        targets.push(target);
    }
    for (pod, port) in survey
        .replicas(webhook)
        .into_iter()
        .flatten()
        .filter_map(|replica| Some((replica.pod?, replica.port)))
        .take(5)
    {
        cluster
            .tunnel(pod, port)
            .await
            .map_err(|error| error.message)?;
        targets.push(
            cluster
                .forward_to_pod(pod, port)
                .map_err(|error| error.to_string())?,
        );
    }
    let bundle = Bundle::from_pem_as_go(&webhook.client_config.bundle())
        .unwrap_or_else(|_| Bundle::system());
    let tls = ClientTls {
        server_name: destination
            .host
            .clone()
            .try_into()
            .map_err(|_| "its name is not valid")?,
        verification: Verification::Enforce(Current::fixed(bundle)),
        identity: None,
    };
    if targets.is_empty() {
        return Err("it has no ready pod".into());
    }
    for target in targets {
        let caller = ReviewClient::new(
            target,
            Some(tls.clone()),
            &destination.authority(),
            &webhook.path(),
            Duration::from_secs(webhook.timeout_seconds),
            Some(webhook.webhook_type),
        )
        .with_text_policy(text_policy);
        for _ in 0..count {
            let failure = match request {
                Some(request) => {
                    let review = request.review(webhook.review_version());
                    let answer = caller.send(review.clone().into()).await;
                    let answer =
                        answer.and_then(|answer| named_by_proxy(&answer).map_or(Ok(answer), Err));
                    caller.judge(review.as_bytes(), answer.as_ref()).failure()
                }
                None => caller.handshake().await.err(),
            };
            if failure.is_some() {
                return Ok(failure);
            }
        }
    }
    Ok(None)
}

/// Our proxy's own 502 says what went wrong behind it.
fn named_by_proxy(answer: &Answer) -> Option<Failure> {
    let status: Value = serde_json::from_slice(&answer.body)
        .ok()
        .filter(|_| answer.status == 502)?;
    let (cause, detail) = status
        .text("/message")
        .strip_prefix("webhook-tap: ")?
        .split_once(": ")?;
    let detail = Detail::from("the proxy in front of it says: ").prose(detail);
    Some(cause.parse::<Cause>().ok()?.quoting(detail))
}
