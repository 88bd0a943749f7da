//! The proxy pods: finding a place for them, starting them, and telling whether they live.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio::time::{sleep, timeout};

use super::guard::Guard;
use super::objects;
use super::plan::{Plan, Via};
use crate::capture::Capture;
use crate::k8s::kinds::{self, Kind};
use crate::k8s::pod_status::{START_TIMEOUT, is_ready, wait_until_ready};
use crate::k8s::undo_record::JANITOR;
use crate::k8s::{Attributes, Cluster, Registration};
use crate::util::json::Fields;

const NAMESPACES_TRIED: usize = 4;
const TRIAL_TIMEOUT: Duration = Duration::from_secs(12);
const POLL: Duration = Duration::from_millis(200);
const MISSED_BEATS: u8 = 3;

/// The first namespace in which dry runs show that our objects can be created. A webhook that is
/// broken may block them, but usually exempts some namespace.
pub async fn choose_namespace(
    cluster: &Cluster,
    plan: &Plan,
    all: &[Registration],
) -> Result<String> {
    let first_refusal = match refusal_in(cluster, plan, &plan.namespace).await {
        None => return Ok(plan.namespace.clone()),
        Some(refusal) => refusal,
    };
    let may_move = plan.options.pods.placement.namespace.is_none() && plan.via == Via::ClientConfig;
    let mut others = if may_move {
        cluster
            .list(kinds::NAMESPACES, "", "")
            .await
            .unwrap_or_default()
    } else {
        Vec::new()
    };
    let suspects: Vec<_> = all
        .iter()
        .filter(|webhook| first_refusal.contains(&format!("{:?}", webhook.name)))
        .chain(&plan.chosen)
        .collect();
    others.retain(|namespace| {
        let objects = objects::all_in(plan, namespace.name(), "");
        let mut requests = objects
            .iter()
            .filter(|(_, object)| !object.namespace().is_empty())
            .map(|(kind, object)| Attributes::new("CREATE", *kind, Some(namespace), object));
        namespace.name() != plan.namespace
            && namespace.at("/status/phase") == "Active"
            && requests.all(|request| {
                !suspects
                    .iter()
                    .any(|webhook| webhook.is_called_for(&request))
            })
    });
    // Many can create pods in `default`, and so borrow the janitor's right.
    others.sort_by_key(|namespace| namespace.name() != "kube-system");
    for namespace in others.iter().take(NAMESPACES_TRIED) {
        if refusal_in(cluster, plan, namespace.name()).await.is_none() {
            tracing::warn!(
                "using the namespace {}, since {first_refusal}",
                namespace.name()
            );
            return Ok(namespace.name().into());
        }
    }
    bail!(
        "{first_refusal}. Nothing was changed. Choose a namespace that is exempt with --namespace, or run the proxy on this machine with --local HOST:PORT"
    )
}

async fn refusal_in(cluster: &Cluster, plan: &Plan, namespace: &str) -> Option<String> {
    // The janitor's pod and the bindings refer to what a dry run has not created.
    let mut objects = objects::all_in(plan, namespace, "");
    objects.retain(|(kind, object)| {
        !kind.kind.ends_with("Binding") && (*kind != kinds::PODS || objects::is_proxy(object))
    });
    let refusal = async |(kind, object): &(Kind, Value)| {
        let why = match timeout(
            TRIAL_TIMEOUT,
            cluster.create_with(*kind, object, "&dryRun=All"),
        )
        .await
        {
            // Missing permissions are listed together, later.
            Ok(Err(error))
                if error.code == Some(403)
                    && cluster.may("create", *kind, object.namespace(), "").await
                        == Some(false) =>
            {
                return None;
            }
            Ok(result) => result.err()?.message,
            Err(_) => "the request hangs".into(),
        };
        Some(format!(
            "a {} of ours cannot be created in {namespace}: {why}",
            kind.kind
        ))
    };
    join_all(objects.iter().map(refusal))
        .await
        .into_iter()
        .flatten()
        .next()
}

#[tracing::instrument(name = "start pods", skip_all)]
pub async fn start(guard: &Guard, plan: &Plan) -> Result<()> {
    let cluster = &guard.cluster;
    let create = async |kind: Kind, mut object: Value| {
        object["metadata"]["ownerReferences"] = json!([guard.entry.owner_reference()]);
        cluster
            .create(kind, &object)
            .await
            .with_context(|| format!("cannot create {}", object.title()))
    };
    let origin = match objects::origin(plan) {
        Some(service) => create(kinds::SERVICES, service).await?,
        None => Value::Null,
    };
    let mut pods = Vec::new();
    for (kind, object) in objects::all(plan, origin.text("/spec/clusterIP"))
        .into_iter()
        .skip(usize::from(!origin.is_null()))
    {
        let created = create(kind, object).await?;
        pods.extend((kind == kinds::PODS).then(|| kind.path(created.namespace(), created.name())));
    }
    tracing::info!("created the pods in the namespace {}", plan.namespace);

    let start = Instant::now();
    for path in pods {
        wait_until_ready(cluster, &path, start).await?;
    }
    while guard
        .current()
        .await?
        .context("the session was ended")?
        .annotation(JANITOR)
        .is_empty()
    {
        if start.elapsed() > START_TIMEOUT {
            bail!(
                "the janitor pod runs but cannot reach the apiserver; look for a NetworkPolicy in {}, or choose another --namespace",
                plan.namespace
            );
        }
        sleep(POLL).await;
    }
    Ok(())
}

/// Copies what a proxy pod captures, for as long as the pod runs.
pub async fn fetch_capture(cluster: Cluster, path: String, capture: Capture) {
    while let Some(pod) = living(&cluster, &path).await {
        match cluster.tunnel(&pod, objects::CAPTURE_PORT).await {
            Ok(tunnel) => {
                let (mut lines, mut line) = (tokio::io::BufReader::new(tunnel.stream), Vec::new());
                while lines.read_until(b'\n', &mut line).await.is_ok() && line.ends_with(b"\n") {
                    capture.add_line(std::mem::take(&mut line));
                }
            }
            Err(error) => tracing::warn!("calls may be missing from the capture: {error}"),
        }
        sleep(Duration::from_secs(2)).await;
    }
}

/// For each proxy pod that has ever taken our connection, how many it has missed since.
#[derive(Default)]
pub struct Pulse(HashMap<String, u8>);

/// The pod, if the API takes it for ready. An API that does not answer is no evidence of death.
pub async fn living(cluster: &Cluster, path: &str) -> Option<Value> {
    match cluster.read(path).await {
        Ok(pod) => Some(pod).filter(is_ready),
        Err(error) => (error.code != Some(404)).then_some(Value::Null),
    }
}

impl Pulse {
    /// From inside the cluster. A pod on a dead node stays Ready for a minute, so it is dialled too.
    pub async fn any_alive(&mut self, cluster: &Cluster, proxies: &[String]) -> bool {
        for path in proxies {
            let Some(pod) = living(cluster, path).await else {
                continue;
            };
            let Some(port) = pod.port("/spec/containers/0/ports/0/containerPort") else {
                return true;
            };
            let dialled = timeout(
                Duration::from_secs(1),
                tokio::net::TcpStream::connect((pod.text("/status/podIP"), port)),
            )
            .await;
            if matches!(dialled, Ok(Ok(_))) {
                self.0.insert(path.clone(), 0);
            } else if let Some(missed) = self.0.get_mut(path) {
                *missed = missed.saturating_add(1);
            }
            if self.0.get(path).is_none_or(|missed| *missed < MISSED_BEATS) {
                return true;
            }
        }
        false
    }
}
