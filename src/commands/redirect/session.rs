//! One attach, from the undo record to the last call.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::guard::Guard;
use super::local::LocalProxy;
use super::options::Via;
use super::plan::Plan;
use super::restore::{by_object, edit};
use super::{monitor, pods, probe};
use crate::capture::Capture;
use crate::k8s::pod_logs::Follower;
use crate::k8s::undo_record::SESSION_LABEL;
use crate::k8s::{Access, Cluster};
use crate::record::Record;
use crate::telemetry::Telemetry;

/// A controller that rewrites `caBundle` does so within this.
const CA_WATCH: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub enum Ending {
    Interrupted,
    Expired,
    Detached,
    /// No traffic was moved, since an appended CA does not stay.
    CaRemoved(String),
    Fault(String),
}

pub struct Surroundings<'a> {
    pub cluster: &'a Cluster,
    pub access: &'a Access,
    pub telemetry: &'a mut Telemetry,
    pub listener: Option<TcpListener>,
    pub records: mpsc::Sender<Record>,
    /// The calls that have come out of `records`.
    pub arrived: &'a AtomicU64,
    pub capture: Option<&'a Capture>,
    pub interrupted: &'a CancellationToken,
}

/// Whatever happens in between, the cluster is restored before this returns.
pub async fn attach(plan: &Plan, around: Surroundings<'_>) -> Result<Ending> {
    let Surroundings {
        cluster,
        access,
        telemetry,
        listener,
        records,
        arrived,
        capture,
        interrupted,
    } = around;
    let start_local = |(local, listener)| {
        LocalProxy::start(
            cluster,
            plan,
            local,
            listener,
            telemetry,
            records.clone(),
            capture.cloned(),
        )
    };
    let local = plan
        .options
        .local
        .as_ref()
        .zip(listener)
        .map(start_local)
        .transpose()?;
    let guard = Guard::open(cluster, access, &plan.undo).await?;
    let done = CancellationToken::new();
    let session = async {
        let _done = done.clone().drop_guard();
        let ending = interrupted
            .run_until_cancelled(run(&guard, plan, local.as_ref(), arrived, capture))
            .await
            .unwrap_or(Ok(Ending::Interrupted));
        guard.restore().await?;
        tracing::info!("restored the webhook; draining and cleaning up");
        guard.close().await.and(ending)
    };
    let streaming = async {
        if local.is_none() {
            stream(cluster, plan, &records, &done).await;
        }
    };
    let (ending, ()) = tokio::join!(session, streaming);
    if let Some(local) = local {
        local.stop().await;
    }
    ending
}

async fn stream(
    cluster: &Cluster,
    plan: &Plan,
    records: &mpsc::Sender<Record>,
    done: &CancellationToken,
) {
    let selector = format!("{SESSION_LABEL}={}", plan.undo.session);
    let mut follower = Follower::new(cluster, &plan.namespace, &selector, Timestamp::UNIX_EPOCH)
        .without_waiting_for_reasons();
    while let Some(batch) = done.run_until_cancelled(follower.next(|_| true)).await {
        for record in batch {
            done.run_until_cancelled(records.send(record)).await;
        }
    }
    follower
        .release(Duration::ZERO)
        .into_iter()
        .for_each(|record| drop(records.try_send(record)));
}

async fn run(
    guard: &Guard,
    plan: &Plan,
    local: Option<&LocalProxy>,
    arrived: &AtomicU64,
    capture: Option<&Capture>,
) -> Result<Ending> {
    let prepare = async {
        if local.is_none() {
            pods::start(guard, plan).await?;
            for (capture, path) in capture
                .iter()
                .flat_map(|capture| plan.undo.proxies.iter().map(move |path| (*capture, path)))
            {
                tokio::spawn(pods::fetch_capture(
                    guard.cluster.clone(),
                    path.clone(),
                    capture.clone(),
                ));
            }
        }
        tracing::info!("the proxy and the janitor are running");
        probe::prove(guard, plan).await?;
        tracing::info!("the apiserver reaches and trusts the proxy");
        anyhow::Ok(())
    };
    // With no bundle the apiserver trusts the system's roots, and our CA alone would end that.
    if plan.way.via == Via::ClientConfig && !plan.bundle().is_empty() {
        append_ca(guard).await?;
        let removed = monitor::inspect_until(guard, async |change, object| {
            (!change.their_bundle(object)?.1)
                .then(|| monitor::blame(change, object, "took an appended CA out of caBundle"))
        });
        tokio::select! {
            writer = removed => return Ok(if monitor::is_ended(guard).await { Ending::Detached } else { Ending::CaRemoved(writer) }),
            (prepared, ()) = futures_util::future::join(prepare, tokio::time::sleep(CA_WATCH)) => prepared?,
        }
    } else {
        prepare.await?;
    }
    if !guard.has_janitor() {
        bail!("the janitor process has gone, so no traffic was moved");
    }

    let expires = guard.switch(plan.options.ttl).await?;
    tracing::info!("attached until {expires:.0}; Ctrl-C restores");
    if plan.way.via == Via::Service {
        tracing::warn!(
            "connections that the apiserver has open still go round the proxy, until they close"
        );
    }
    Ok(tokio::select! {
        biased;
        () = tokio::time::sleep(plan.options.ttl) => Ending::Expired,
        ending = monitor::until_reverted(guard, plan, local.map(|local| &local.bundle)) => ending,
        ending = monitor::until_broken(guard) => ending,
        ending = monitor::give_hints(guard, plan, arrived) => ending,
    })
}

async fn append_ca(guard: &Guard) -> Result<()> {
    for changes in by_object(&guard.entry.undo.changes) {
        edit(&guard.cluster, &changes[0], |object| {
            changes.iter().for_each(|change| change.trust(object));
            Ok(())
        })
        .await?;
    }
    tracing::info!("appended our CA to caBundle, and watching whether it stays");
    Ok(())
}
