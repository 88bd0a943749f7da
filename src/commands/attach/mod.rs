//! `attach`: puts the proxy in the path of a webhook's calls for a while, and takes it out again.
//!
//! [`prepare`] reads the cluster and makes an [`AttachPlan`]. [`run`] carries it out, through the
//! states in `life_cycle.rs`.

mod cluster_state;
mod end_triggers;
mod endpoints;
mod life_cycle;
mod local;
mod method;
mod missed_calls;
mod namespace;
mod network_policy;
mod objects;
mod options;
mod outcome;
mod plan;
#[cfg(test)]
mod plan_tests;
mod pods;
mod prepare;
mod probe;
mod proxy_pod;
mod rbac;
mod record_output;
mod records;
mod redial;
mod refusal;
mod route_watch;
mod separate_copy;
mod temporary_webhook;
mod text;
mod tls_support;

use anyhow::{Result, bail};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::capture::CaptureWriter;
use crate::cluster::Cluster;
use crate::record::Record;
use crate::session::guard::SessionGuard;
use crate::telemetry::Telemetry;
use life_cycle::AttachSession;
use local::LocalProxy;
pub use options::{AttachOptions, LocalProxyOptions, ProxyPodOptions, RedirectMethod};
pub use outcome::AttachEnd;
use outcome::AttachOutcome;
use plan::AttachPlan;
pub use prepare::prepare;
pub use record_output::RecordOutput;
use records::RecordCounts;
pub use text::PlanDescription;

/// How many records may wait between the proxy and the relay, and between the relay and the output.
const QUEUE_LENGTH: usize = 8192;

/// What stays the same from one attempt to attach to the next.
struct AttemptContext<'a> {
    cluster: &'a Cluster,
    /// Takes the records that are for the user.
    records: mpsc::Sender<Record>,
    capture: Option<CaptureWriter>,
    interrupted: &'a CancellationToken,
}

/// Attaches, and shows the calls until the session ends. If the plan's method turns out not to work
/// and the user chose none, the next one is tried. `listener` is the socket of a local proxy.
pub async fn run(
    cluster: &Cluster,
    plan: AttachPlan,
    listener: Option<TcpListener>,
    output: RecordOutput,
    telemetry: &mut Telemetry,
    interrupted: &CancellationToken,
) -> Result<AttachEnd> {
    let (sender, receiver) = mpsc::channel(QUEUE_LENGTH);
    let context = AttemptContext {
        cluster,
        records: sender,
        capture: telemetry.capture(&plan.options.capture, None)?,
        interrupted,
    };
    let showing = tokio::spawn(output.show(receiver, interrupted.clone()));
    let attempts = attempt_each_method(&context, plan, listener, telemetry).await;
    // This closes the channel, which lets the output finish.
    drop(context);
    let summary = showing.await?;
    match attempts? {
        AttachOutcome::RuledOut(ruled_out) => bail!(
            "{}, so it did not attach; leave out --via, or try --via service",
            ruled_out.obstacle
        ),
        AttachOutcome::Ended(end) => {
            tracing::info!("detached: {end}");
            tracing::info!("summary: {}", summary.sentence());
            Ok(end)
        }
    }
}

/// Attempts the plan, and a new one for as long as a method is ruled out and another may be tried.
async fn attempt_each_method(
    context: &AttemptContext<'_>,
    mut plan: AttachPlan,
    mut listener: Option<TcpListener>,
    telemetry: &mut Telemetry,
) -> Result<AttachOutcome> {
    loop {
        for step in plan.steps() {
            tracing::info!("plan: {step}");
        }
        for warning in &plan.warnings {
            tracing::warn!("{warning}");
        }
        let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
        match attempt(context, &plan, listener.take(), telemetry).await? {
            AttachOutcome::RuledOut(ruled_out) if plan.has_alternative() => {
                let mut options = plan.options;
                options.ruled_out.push(ruled_out);
                plan = prepare(context.cluster, &plan.state.selector, &options).await?;
            }
            outcome => return Ok(outcome),
        }
        // The last attempt's proxy has closed the port.
        if let Some(address) = address {
            listener = Some(TcpListener::bind(address).await?);
        }
    }
}

/// Runs one session, with the proxy and the flow of records around it.
async fn attempt(
    context: &AttemptContext<'_>,
    plan: &AttachPlan,
    listener: Option<TcpListener>,
    telemetry: &mut Telemetry,
) -> Result<AttachOutcome> {
    let cluster = context.cluster;
    let (from_proxy, to_relay) = mpsc::channel(QUEUE_LENGTH);
    let mut local = None;
    if let (Some(options), Some(listener)) = (&plan.options.local, listener) {
        let (records, capture) = (from_proxy.clone(), context.capture.clone());
        local = Some(LocalProxy::start(
            cluster, plan, options, listener, telemetry, records, capture,
        )?);
    }
    let guard = SessionGuard::open(cluster, &plan.undo, plan.options.ttl).await?;
    let counts = RecordCounts::default();
    let session_over = CancellationToken::new();
    let proxy_stopped = CancellationToken::new();
    let session_and_proxy = async {
        let session = AttachSession {
            guard: &guard,
            plan,
            local: local.as_ref(),
            counts: &counts,
            capture: context.capture.as_ref(),
            interrupted: context.interrupted,
            has_switched: false.into(),
        };
        let running = async {
            let outcome = session.run().await;
            session_over.cancel();
            outcome
        };
        let reading = async {
            if local.is_none() {
                records::read_pod_logs(cluster, plan, &from_proxy, &session_over).await;
            }
        };
        let (outcome, ()) = tokio::join!(running, reading);
        if let Some(local) = local {
            local.stop().await;
        }
        proxy_stopped.cancel();
        outcome
    };
    let relay = records::relay(
        cluster,
        plan,
        to_relay,
        &context.records,
        &counts,
        &proxy_stopped,
    );
    let (outcome, ()) = tokio::join!(session_and_proxy, relay);
    outcome
}
