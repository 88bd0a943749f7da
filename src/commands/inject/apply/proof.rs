//! Proof that a call through the apiserver passes the sidecar, reaches the webhook, and is recorded.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use http::Method;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::{Instant, timeout};

use super::rollout::has_stopping_pods;
use crate::cluster::{Cluster, HasMetadata, Polling, kinds};
use crate::commands::inject::live::pods_of;
use crate::pods::PodFields;
use crate::pods::logs::recent_records;
use crate::record::Record;
use crate::util::json::Fields;
use crate::webhooks::ResourcesAndNamespaces;
use crate::webhooks::dry_run::{DryRun, DryRunOptions};
use crate::webhooks::handshake::{HandshakeResult, WebhookEndpoint};
use crate::webhooks::workload::WebhookWorkload;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long dry runs are sent, before a GET stands in for them. `matchConditions` may keep every
/// dry run that we can make up from the webhook.
const DRY_RUNS_TIMEOUT: Duration = Duration::from_secs(10);
/// Once one webhook's call is recorded, how long the others' connections are taken from old pods.
const OTHER_WEBHOOKS_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the GET is tried, which covers kube-proxy's lag.
const GET_TIMEOUT: Duration = Duration::from_secs(20);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How old a record may be, and still count as proof.
const RECORDS_SINCE: Duration = Duration::from_secs(30);
/// How many of a workload's webhooks get a dry run. One that is called is enough.
const WEBHOOKS_TRIED: usize = 5;

/// `port` is the sidecar's. Gives the proof in words, or fails with what was seen in its place.
pub async fn prove(
    cluster: &Cluster,
    workload: &WebhookWorkload,
    port: u16,
    deadline: Instant,
) -> Result<String> {
    tracing::info!(
        "sending a call through the apiserver to {}",
        workload.object.title()
    );
    let dry_runs = dry_runs_for(cluster, workload).await;
    let options = DryRunOptions {
        timeout: Some(CALL_TIMEOUT),
        ..DryRunOptions::default()
    };
    let mut give_up = Instant::now();
    if !dry_runs.is_empty() {
        give_up += DRY_RUNS_TIMEOUT;
    }
    let mut first_seen = None;
    let mut latest_record = Timestamp::MIN;
    let review = Polling::new(POLL_INTERVAL, Duration::MAX).until_some(async || {
        // An earlier record may be of a second connection, beside one to an old pod.
        let since = latest_record;
        let mut took = Vec::new();
        for (_, dry_run) in &dry_runs {
            took.push(dry_run.submit(cluster, options).await.took);
        }
        let mut reviews = records(cluster, workload).await?;
        reviews.retain(|record| is_answered(record) && record.request.uid.is_some());
        // The apiserver has connections of its own for each webhook, and any may lead to an old pod.
        let is_recorded = |name: &String| {
            let mut own = reviews
                .iter()
                .filter(|record| record.webhook.as_ref() == Some(name));
            own.any(|record| record.time > since)
        };
        latest_record = reviews
            .iter()
            .map(|record| record.time)
            .fold(since, Timestamp::max);
        let unseen = dry_runs
            .iter()
            .zip(took)
            .filter(|((name, _), _)| !is_recorded(name));
        let unseen: Vec<_> = unseen.collect();
        let is_held = !unseen.is_empty() && has_stopping_pods(cluster, &workload.object).await;
        if is_held {
            give_up = match reviews.last() {
                None => give_up.max(deadline.min(Instant::now() + DRY_RUNS_TIMEOUT)),
                Some(_) => *first_seen.get_or_insert_with(Instant::now) + OTHER_WEBHOOKS_TIMEOUT,
            };
            for ((_, dry_run), took) in unseen {
                close_a_connection(cluster, dry_run, took).await;
            }
        }
        let is_over = (!reviews.is_empty() && !is_held) || Instant::now() >= give_up;
        anyhow::Ok(is_over.then(|| reviews.pop()))
    });
    if let Some(record) = review.await?.flatten() {
        return Ok(format!(
            "The apiserver's call to {} was recorded in pod {}, and answered in {:.0} ms",
            record.webhook.or(record.path).unwrap_or_default(),
            record.pod.unwrap_or_default(),
            record.timing.total_ms
        ));
    }
    let failed = records(cluster, workload)
        .await?
        .into_iter()
        .rfind(|record| record.cause.is_some());
    if let Some(Record {
        cause: Some(cause),
        detail,
        ..
    }) = failed
    {
        bail!(
            "calls through the sidecar fail with {cause}: {}",
            detail.as_deref().unwrap_or(cause.meaning())
        );
    }
    prove_by_get(cluster, workload, port).await
}

/// Sends a dry run that the apiserver gives up while its call is under way, which closes that
/// call's connection. A server that drains until calls stop, as Knative's does, would otherwise
/// keep the apiserver's connections for its whole grace period. `took` is the dry run's usual time.
async fn close_a_connection(cluster: &Cluster, dry_run: &DryRun, took: Duration) {
    let timeout = Some(took.mul_f64(0.1 + 0.8 * fastrand::f64()));
    dry_run
        .submit(
            cluster,
            DryRunOptions {
                timeout,
                ..DryRunOptions::default()
            },
        )
        .await;
}

/// Whether the webhook answered, whatever it said.
fn is_answered(record: &Record) -> bool {
    record.response.http_status.is_some() && record.phase.is_none()
}

/// Each dry run, after the name of the webhook that it is for.
async fn dry_runs_for(cluster: &Cluster, workload: &WebhookWorkload) -> Vec<(String, DryRun)> {
    let Ok(resources) = ResourcesAndNamespaces::read(cluster).await else {
        return Vec::new();
    };
    let mut dry_runs = Vec::new();
    let webhooks = workload
        .webhooks
        .iter()
        .filter(|webhook| webhook.takes_dry_runs());
    for webhook in webhooks.take(WEBHOOKS_TRIED) {
        if let Ok(dry_run) = DryRun::for_webhook(cluster, &resources, webhook).await {
            dry_runs.push((webhook.name.clone(), dry_run));
        }
    }
    dry_runs
}

async fn sidecar_pods(cluster: &Cluster, workload: &WebhookWorkload) -> Result<Vec<Pod>> {
    let mut pods = pods_of(cluster, &workload.object).await?;
    pods.retain(|pod| pod.has_sidecar() && !pod.is_terminating());
    Ok(pods)
}

/// What the sidecars have recorded lately.
async fn records(cluster: &Cluster, workload: &WebhookWorkload) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for pod in sidecar_pods(cluster, workload).await? {
        let recent = recent_records(cluster, &pod, RECORDS_SINCE).await?;
        records.extend(recent.into_iter().map(|record| Record {
            pod: Some(pod.name().into()),
            ..record
        }));
    }
    Ok(records)
}

/// The proof for a webhook that no dry run reaches, in two halves. A GET through `services/proxy`
/// takes a call's way but verifies nothing, so the sidecar's certificate is verified from here.
async fn prove_by_get(cluster: &Cluster, workload: &WebhookWorkload, port: u16) -> Result<String> {
    let (Some(route), Some(server_name)) = (workload.routes.first(), workload.server_name()) else {
        bail!("no call was recorded, and the webhook has no Service through which to send one");
    };
    let pods = sidecar_pods(cluster, workload).await?;
    let pod = pods
        .first()
        .ok_or_else(|| anyhow!("no pod has the sidecar"))?;
    let endpoint = WebhookEndpoint::Pod(pod, port);
    let HandshakeResult::Completed(served) =
        cluster.tls_handshake(endpoint, &server_name, None).await
    else {
        bail!("no call was recorded, and a handshake with {endpoint} could not be made");
    };
    for webhook in &workload.webhooks {
        let roots = webhook
            .trust_roots()
            .map_err(|why| anyhow!("the caBundle of {webhook} is not usable: {why}"))?;
        if let Err(failure) = roots.verify_server(&served.chain(), &server_name, Timestamp::now()) {
            bail!("the apiserver would refuse the certificate of {endpoint}: {failure}");
        }
    }

    let marker = format!("/webhook-tap-proof-{:08x}", fastrand::u32(..));
    let target = format!("https:{}:{}", workload.service_name, route.port);
    let path = format!(
        "{}/proxy{marker}",
        kinds::SERVICES.path(&workload.namespace, &target)
    );
    let once = cluster.without_retries();
    let mut last_answer = String::new();
    let recorded = Polling::new(POLL_INTERVAL, GET_TIMEOUT).until_some(async || {
        last_answer = match timeout(CALL_TIMEOUT, once.send(Method::GET, &path, None)).await {
            Ok(Ok(_)) => "was answered without it".into(),
            Ok(Err(error)) => format!("gave: {error}"),
            Err(_) => "got no answer".into(),
        };
        let mut records = records(cluster, workload).await?.into_iter();
        anyhow::Ok(
            records.find(|record| is_answered(record) && record.path.as_ref() == Some(&marker)),
        )
    });
    match recorded.await? {
        Some(record) => Ok(format!(
            "No review came that could be looked for. A GET through the apiserver was recorded in pod {}, \
             and caBundle trusts the sidecar's certificate",
            record.pod.unwrap_or_default()
        )),
        None => bail!(
            "no call through the apiserver was recorded by the sidecar; the last one {last_answer}"
        ),
    }
}
