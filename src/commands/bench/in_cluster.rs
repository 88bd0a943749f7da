//! The same benchmark from a short-lived pod, against every replica.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::AsyncReadExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, LogParams};
use serde_json::json;

use super::sweep::MOST_STEPS;
use super::{Results, Run};
use crate::cluster::permissions;
use crate::cluster::{Cluster, Object, kinds, suggest};
use crate::load::Inputs;
use crate::net::target::Target;
use crate::pods::PodFields;
use crate::pods::spec::Placement;
use crate::pods::status::wait_until_started;
use crate::pods::upload::POD_WAIT;
use crate::webhooks::Registration;

const FOLDER: &str = "/var/run/webhook-tap";
/// A Secret holds 1 MiB.
const MAX_INPUT: usize = 900 << 10;

pub async fn run_in_cluster(
    run: &Run,
    cluster: &Cluster,
    webhook: &Registration,
    placement: &Placement,
    inputs: &Inputs,
    dry_run: bool,
) -> Result<Results> {
    if inputs.borrows_credentials {
        bail!(
            "{webhook} matches only credentials that exist, and those are not copied into a pod; give an object with --review"
        );
    }
    let mut input = Vec::new();
    inputs
        .reviews(webhook.review_version())
        .try_for_each(|review| writeln!(input, "{review}"))?;
    if input.len() > MAX_INPUT {
        bail!(
            "the reviews take {}, and a pod can be given 900 KiB; give fewer",
            crate::util::units::show_size(input.len() as u64)
        );
    }
    let bundle = webhook.client_config.bundle();
    let namespace = placement
        .namespace
        .clone()
        .or(webhook.service().map(|found| found.service.namespace))
        .unwrap_or(cluster.client.default_namespace().into());
    if let Some(upload) = &placement.upload {
        if let Some(unchecked) =
            permissions::require(cluster, upload.needs(&namespace).into()).await?
        {
            tracing::warn!("{unchecked}");
        }
        tracing::info!("plan: {}", upload.describe());
    }
    let name = format!("webhook-tap-bench-{:08x}", fastrand::u32(..));
    let mut args = arguments(run, cluster, webhook).await?;
    args.extend((!dry_run).then(|| "--no-dry-run".into()));
    args.extend((!bundle.is_empty()).then(|| format!("--ca={FOLDER}/ca.crt")));

    let mut pod = placement.pod(
        json!({"name": name, "namespace": namespace, "labels": {"app.kubernetes.io/managed-by": "webhook-tap"}}),
        args,
        &[(json!({"name": "input", "secret": {"secretName": name}}), FOLDER)],
    );
    // Should this command be killed, the load still ends.
    let longest = (run.duration + 2 * run.timeout)
        * if run.sweep_to.is_some() {
            MOST_STEPS
        } else {
            1
        };
    let set_up = placement
        .upload
        .as_ref()
        .map_or(Duration::ZERO, |_| POD_WAIT);
    pod["spec"]["activeDeadlineSeconds"] = ((longest + set_up).as_secs() + 180).into();
    let pod = cluster
        .create_as::<Pod>(&pod)
        .await
        .context("cannot create the pod; try another --namespace")?;
    let path = kinds::PODS.path(&namespace, &name);
    tracing::info!("running the load in {}", pod.title());

    let measure = async {
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod.uid()});
        let data = json!({"reviews.json": BASE64_STANDARD.encode(&input), "ca.crt": BASE64_STANDARD.encode(&bundle)});
        cluster
            .create(
                kinds::SECRETS,
                &json!({"metadata": {"name": name, "namespace": namespace, "ownerReferences": [owner]}, "data": data}),
            )
            .await?;
        let start = async {
            if let Some(upload) = &placement.upload {
                upload.deliver(cluster, &pod).await?;
            }
            wait_until_started(cluster, &pod).await
        };
        run.interrupted
            .run_until_cancelled(start)
            .await
            .context("interrupted before the pod started")??;
        results_of(run, cluster, &pod).await
    };
    let results = measure.await;
    cluster
        .delete(&path)
        .await
        .and(
            cluster
                .delete(&kinds::SECRETS.path(&namespace, &name))
                .await,
        )
        .with_context(|| format!("cannot remove {}", pod.title()))?;
    results
}

async fn arguments(run: &Run, cluster: &Cluster, webhook: &Registration) -> Result<Vec<String>> {
    let destination = webhook.destination()?;
    let mut targets = vec![destination.clone()];
    if let Some(reference) = webhook.service() {
        let backend = cluster.backend(&reference).await?;
        let address = |(pod, port): (&Pod, u16)| {
            Some(Target {
                tls: true,
                host: pod.ip()?.into(),
                port,
            })
        };
        targets = backend.ready().filter_map(address).collect();
    }
    let urls: Vec<String> = targets
        .iter()
        .map(|target| format!("{target}{}", webhook.path()))
        .collect();
    let (first, others) = urls
        .split_first()
        .with_context(|| format!("{webhook} has no ready pod; see `{}`", suggest("check")))?;
    let mut args = vec![
        "bench".into(),
        first.clone(),
        "--output=json".into(),
        "--careful".into(),
        format!("--review={FOLDER}/reviews.json"),
        format!("--server-name={}", destination.host),
        format!("--type={}", webhook.webhook_type),
        format!("--rate={}", run.rate),
        format!("--duration={}ms", run.duration.as_millis()),
        format!("--timeout={}ms", run.timeout.as_millis()),
    ];
    args.extend(run.text_policy.flag());
    args.extend(others.iter().map(|url| format!("--replica={url}")));
    args.extend(
        run.sweep_to
            .into_iter()
            .flat_map(|rate| ["--sweep".into(), format!("--max-rate={rate}")]),
    );
    Ok(args)
}

/// On Ctrl-C the pod is deleted, which makes it print what it has.
async fn results_of(run: &Run, cluster: &Cluster, pod: &Pod) -> Result<Results> {
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), pod.namespace());
    let (mut log, mut text) = (
        std::pin::pin!(
            pods.log_stream(
                pod.name(),
                &LogParams {
                    follow: true,
                    ..LogParams::default()
                }
            )
            .await?
        ),
        String::new(),
    );
    let stop = async {
        run.interrupted.cancelled().await;
        let _ = cluster
            .delete(&kinds::PODS.path(pod.namespace(), pod.name()))
            .await;
        std::future::pending().await
    };
    tokio::select! {
        read = log.read_to_string(&mut text) => drop(read),
        () = stop => {}
    }
    text.lines()
        .filter(|line| line.starts_with('{'))
        .find_map(|line| serde_json::from_str(line).ok())
        .with_context(|| format!("the pod gave no result: {}", text.trim()))
}
