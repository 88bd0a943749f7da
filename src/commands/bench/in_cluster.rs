//! The same benchmark from a short-lived pod, against every replica.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::AsyncReadExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use serde_json::{Value, json};

use super::BenchResult;
use super::benchmark::Benchmark;
use super::sweep::MAX_STEPS;
use crate::cluster::{Cluster, HasMetadata, kinds, permissions, suggest};
use crate::load::{ReviewInputs, unusable_ca_bundle};
use crate::net::Origin;
use crate::pods::PodFields;
use crate::pods::spec::PodSettings;
use crate::pods::status::wait_until_started;
use crate::pods::upload::UPLOAD_DEADLINE;
use crate::util::units::show_size;
use crate::webhooks::Registration;

/// Where the pod finds the Secret with its reviews and CAs.
const FOLDER: &str = "/var/run/webhook-tap";
/// How much of that Secret the reviews may take. A Secret holds 1 MiB.
const MAX_REVIEW_BYTES: usize = 900 << 10;
/// How long the pod may live beyond its load, to be scheduled and to pull its image.
const START_ALLOWANCE: Duration = Duration::from_secs(180);

/// Runs `bench` in a pod, reads the result from its log, and removes the pod and its Secret.
pub async fn measure(
    benchmark: &Benchmark,
    cluster: &Cluster,
    webhook: &Registration,
    settings: &PodSettings,
    inputs: &ReviewInputs,
) -> Result<BenchResult> {
    let reviews = reviews_file(webhook, inputs)?;
    let roots = webhook.client_config.trust_roots_file();
    let roots = roots.with_context(|| unusable_ca_bundle(webhook))?;
    cluster.require_supported_version().await?;
    let namespace = match (&settings.namespace, webhook.service()) {
        (Some(namespace), _) => namespace.clone(),
        (None, Some(reference)) => reference.service.namespace,
        (None, None) => cluster.default_namespace().into(),
    };
    if let Some(upload) = &settings.upload {
        let needs = upload.permissions(&namespace);
        if let Some(unchecked) = permissions::require(cluster, needs).await? {
            tracing::warn!("{unchecked}");
        }
        tracing::info!("plan: {}", upload.describe());
    }
    let mut args = arguments(benchmark, cluster, webhook).await?;
    if roots.is_some() {
        args.push(format!("--ca={FOLDER}/ca.crt"));
    }
    let pod = cluster
        .create_as::<Pod>(&pod_manifest(benchmark, settings, &namespace, args))
        .await
        .context("cannot create the pod; try another --namespace")?;
    tracing::info!("running the load in {}", pod.title());

    let secret = secret_manifest(&pod, &reviews, &roots.unwrap_or_default());
    let result = run_pod(benchmark, cluster, settings, &pod, &secret).await;
    let pod_deleted = cluster
        .delete(&kinds::PODS.path(&namespace, pod.name()))
        .await;
    let secret_deleted = cluster
        .delete(&kinds::SECRETS.path(&namespace, pod.name()))
        .await;
    pod_deleted
        .and(secret_deleted)
        .with_context(|| format!("cannot remove {}", pod.title()))?;
    Ok(BenchResult {
        reviews: Some(inputs.describe()),
        ..result?
    })
}

/// The reviews as JSON lines, if they may go into a Secret and fit one.
fn reviews_file(webhook: &Registration, inputs: &ReviewInputs) -> Result<Vec<u8>> {
    if inputs.borrows_credentials {
        bail!(
            "{webhook} matches only credentials that exist, and those are not copied into a pod; \
             give an object with --review"
        );
    }
    let mut file = Vec::new();
    for review in inputs.reviews(webhook.review_version()) {
        writeln!(file, "{review}")?;
    }
    if file.len() > MAX_REVIEW_BYTES {
        let size = show_size(file.len() as u64);
        bail!("the reviews take {size}, and a pod can be given 900 KiB; give fewer");
    }
    Ok(file)
}

fn pod_manifest(
    benchmark: &Benchmark,
    settings: &PodSettings,
    namespace: &str,
    args: Vec<String>,
) -> Value {
    let name = format!("webhook-tap-bench-{:08x}", fastrand::u32(..));
    let labels = json!({"app.kubernetes.io/managed-by": "webhook-tap"});
    let metadata = json!({"name": name, "namespace": namespace, "labels": labels});
    let volume = json!({"name": "input", "secret": {"secretName": name}});
    let mut pod = settings.pod(metadata, args, &[(volume, FOLDER)]);

    // Should this command be killed, the load still ends.
    let steps = benchmark.sweep_to.map_or(1, |_| MAX_STEPS);
    let mut deadline = (benchmark.duration + 2 * benchmark.timeout) * steps + START_ALLOWANCE;
    if settings.upload.is_some() {
        deadline += UPLOAD_DEADLINE;
    }
    pod["spec"]["activeDeadlineSeconds"] = deadline.as_secs().into();
    pod
}

/// The pod's input. The pod owns it, so that it goes when the pod does.
fn secret_manifest(pod: &Pod, reviews: &[u8], roots: &str) -> Value {
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name(), "uid": pod.uid()});
    json!({
        "metadata": {"name": pod.name(), "namespace": pod.namespace(), "ownerReferences": [owner]},
        "data": {
            "reviews.json": BASE64_STANDARD.encode(reviews),
            "ca.crt": BASE64_STANDARD.encode(roots),
        },
    })
}

/// The pod's command line.
async fn arguments(
    benchmark: &Benchmark,
    cluster: &Cluster,
    webhook: &Registration,
) -> Result<Vec<String>> {
    let destination = webhook.destination()?;
    let mut targets = vec![destination.clone()];
    if let Some(reference) = webhook.service() {
        let backend = cluster.backend(&reference).await?;
        let address = |(pod, port): (&Pod, u16)| {
            Some(Origin {
                tls: true,
                host: pod.ip()?.into(),
                port,
            })
        };
        targets = backend.ready().filter_map(address).collect();
    }
    let mut urls = targets
        .iter()
        .map(|target| format!("{target}{}", webhook.path()));
    let Some(first) = urls.next() else {
        bail!("{webhook} has no ready pod; see `{}`", suggest("check"));
    };
    let mut args = vec![
        "bench".into(),
        first,
        "--output=json".into(),
        "--careful".into(),
        format!("--review={FOLDER}/reviews.json"),
        format!("--server-name={}", destination.host),
        format!("--type={}", webhook.webhook_type),
        format!("--rate={}", benchmark.rate),
        format!("--duration={}ms", benchmark.duration.as_millis()),
        format!("--timeout={}ms", benchmark.timeout.as_millis()),
    ];
    args.extend(benchmark.text_policy.flag());
    args.extend(urls.map(|url| format!("--replica={url}")));
    if let Some(highest) = benchmark.sweep_to {
        args.extend(["--sweep".into(), format!("--max-rate={highest}")]);
    }
    if !benchmark.dry_run {
        args.push("--no-dry-run".into());
    }
    Ok(args)
}

/// Gives the pod what it waits for, and returns what it measured.
async fn run_pod(
    benchmark: &Benchmark,
    cluster: &Cluster,
    settings: &PodSettings,
    pod: &Pod,
    secret: &Value,
) -> Result<BenchResult> {
    cluster.create(kinds::SECRETS, secret).await?;
    let start = async {
        if let Some(upload) = &settings.upload {
            upload.deliver(cluster, pod).await?;
        }
        wait_until_started(cluster, pod).await
    };
    let started = benchmark.interrupted.run_until_cancelled(start).await;
    started.context("interrupted before the pod started")??;

    let pods = cluster.api::<Pod>(pod.namespace());
    let params = LogParams {
        follow: true,
        ..LogParams::default()
    };
    let mut log = std::pin::pin!(pods.log_stream(pod.name(), &params).await?);
    let mut text = String::new();
    // A pod that is deleted prints what it has, and then its log ends.
    let delete_on_interrupt = async {
        benchmark.interrupted.cancelled().await;
        let _ = cluster
            .delete(&kinds::PODS.path(pod.namespace(), pod.name()))
            .await;
        std::future::pending().await
    };
    tokio::select! {
        // A log that is cut off may still hold the result.
        _ = log.read_to_string(&mut text) => {}
        () = delete_on_interrupt => {}
    }
    text.lines()
        .filter(|line| line.starts_with('{'))
        .find_map(|line| serde_json::from_str(line).ok())
        .with_context(|| format!("the pod gave no result: {}", text.trim()))
}
