//! One attach, from the undo record to the last call.

mod text;
mod endpoints;
mod tls_support;
mod local;
mod missed_calls;
mod monitor;
mod namespace;
mod objects;
mod options;
mod plan;
#[cfg(test)]
mod plan_tests;
mod pods;
mod prepare;
mod probe;
mod proxy_pod;
mod records;
mod redial;
mod rbac;
mod cluster_state;
mod temporary_webhook;
mod method;

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::session::copies::Copies;
use crate::session::guard::Guard;
use crate::session::owners::{last_writer, owns};

use crate::capture::Capture;
use crate::cluster::Cluster;
use crate::record::Record;
use crate::session::undo_record::{Change, Step};
use crate::session::watch::{Damage, until_damaged};
use crate::telemetry::Telemetry;
use crate::util::json::typed;
use crate::webhooks::ClientConfig;
use local::LocalProxy;
pub use options::{Closed, Local, Options, PodOptions, Via};
pub use plan::Plan;
pub use prepare::prepare;
use probe::NotThisWay;
use records::Arrivals;

/// A controller that rewrites a field does so within this.
const OWNER_WATCH: Duration = Duration::from_secs(2);

/// Most do so within this, which saves starting pods in vain.
const OWNER_HEAD_START: Duration = Duration::from_millis(400);

#[derive(Debug, PartialEq)]
pub enum Ending {
    Interrupted,
    Expired,
    Detached,
    /// It did not get as far as attaching, and another way may.
    Closed(Closed),
    Fault(String),
}

pub struct Surroundings<'a> {
    pub cluster: &'a Cluster,

    pub telemetry: &'a mut Telemetry,
    pub listener: Option<TcpListener>,
    pub records: &'a mpsc::Sender<Record>,
    pub capture: Option<&'a Capture>,
    pub interrupted: &'a CancellationToken,
}

struct Session<'a> {
    guard: &'a Guard,
    plan: &'a Plan,
    local: Option<&'a LocalProxy>,
    arrivals: &'a Arrivals,
    capture: Option<&'a Capture>,
}

/// Whatever happens in between, the cluster is restored before this returns.
pub async fn attach(plan: &Plan, around: Surroundings<'_>) -> Result<Ending> {
    let Surroundings {
        cluster,
        telemetry,
        listener,
        records,
        capture,
        interrupted,
    } = around;
    let (sender, receiver) = mpsc::channel(8192);
    let start_local = |(local, listener)| {
        LocalProxy::start(
            cluster,
            plan,
            local,
            listener,
            telemetry,
            sender.clone(),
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
    let guard = Guard::open(cluster, &plan.undo, plan.options.ttl).await?;
    let (arrivals, closed, drained) = (
        Arrivals::default(),
        CancellationToken::new(),
        CancellationToken::new(),
    );
    let whole_session = async {
        let session = Session {
            guard: &guard,
            plan,
            local: local.as_ref(),
            arrivals: &arrivals,
            capture,
        };
        let changing = async {
            let _closed = closed.clone().drop_guard();
            let ending = interrupted.run_until_cancelled(session.run()).await;
            while let Err(error) = guard.restore().await {
                if local.is_none() || interrupted.is_cancelled() {
                    return Err(error);
                }
                // Our exit would leave the webhook pointing at a closed port.
                for line in format!("{error:#}").lines() {
                    tracing::warn!("{line}");
                }
                tracing::warn!("the proxy keeps serving until it is restored, or until Ctrl-C");
            }
            tracing::info!("restored the webhook; draining and cleaning up");
            guard.close().await?;
            ending.unwrap_or(Ok(Ending::Interrupted))
        };
        let reading = async {
            if local.is_none() {
                records::read_pod_logs(cluster, plan, &sender, &closed).await;
            }
        };
        let (ending, ()) = tokio::join!(changing, reading);
        if let Some(local) = local {
            local.stop().await;
        }
        drained.cancel();
        ending
    };
    let relay = records::relay(cluster, plan, (receiver, records), &arrivals, &drained);
    tokio::join!(whole_session, relay).0
}

impl Session<'_> {
    async fn run(&self) -> Result<Ending> {
        let Self { guard, plan, .. } = *self;
        // With no bundle the apiserver trusts the system's roots, and our CA alone would end that.
        let set_up = if plan.way.via == Via::ClientConfig && !plan.bundle().is_empty() {
            self.append_ca().await?;
            let took_ca = |change: &Change, object: &Value| {
                let (_, has_ours) = change.as_redirect()?.their_bundle(object)?;
                (!has_ours).then_some("took an appended CA out of caBundle")
            };
            let set_up = async {
                sleep(OWNER_HEAD_START).await;
                self.set_up().await
            };
            let removed = until_damaged(guard, &plan.undo.changes, took_ca);
            tokio::select! {
                damage = removed => return Ok(self.closed_by(damage).await),
                (set_up, ()) = join(set_up, sleep(OWNER_WATCH)) => set_up,
            }
        } else {
            self.set_up().await
        };
        if let Err(error) = set_up {
            let NotThisWay(reason) = error.downcast()?;
            return Ok(Ending::Closed(Closed {
                ways: vec![plan.way.via],
                reason,
            }));
        }
        if !guard.janitor.is_running() {
            bail!("the janitor process has gone, so no traffic was moved");
        }
        self.stay_attached().await
    }

    async fn append_ca(&self) -> Result<()> {
        let append = |change: &Change, object: &mut Value| {
            change
                .as_redirect()
                .map(|redirect| redirect.trust(object))
                .is_some()
        };
        self.guard.edit(&self.plan.undo.changes, append).await?;
        tracing::info!("appended our CA to caBundle, and watching whether it stays");
        Ok(())
    }

    /// All that moves no traffic.
    async fn set_up(&self) -> Result<()> {
        let Self { guard, plan, .. } = *self;
        guard.make(Step::Preparation).await?;
        if self.local.is_none() {
            pods::start(guard, plan).await?;
        }
        if plan.way.via == Via::Port {
            endpoints::publish(&guard.cluster, plan, &mut Vec::new()).await?;
        }
        if let Some(capture) = self.capture {
            for path in &plan.undo.proxies {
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
        Ok(())
    }

    async fn stay_attached(&self) -> Result<Ending> {
        let Self {
            guard,
            plan,
            arrivals,
            ..
        } = *self;
        let point_at_proxy = |entry: &mut Value| {
            let path = typed::<ClientConfig>(&entry["clientConfig"]).path();
            entry["clientConfig"] = plan.trusted_client_config(&path);
        };
        let copies = Copies {
            undo: &plan.undo,
            edit: &point_at_proxy,
        };
        let expires = guard.switch(plan.options.ttl, &copies).await?;
        let is_on_trial = Cell::new(matches!(plan.way.via, Via::Port | Via::Copy));
        let keep_calls_coming = async {
            let mut path_edits = Vec::new();
            match plan.way.via {
                Via::ClientConfig => {}
                Via::Port | Via::Copy => sleep(OWNER_WATCH).await,
                Via::Service => {
                    path_edits = missed_calls::move_connections(guard, plan, arrivals).await
                }
            }
            is_on_trial.set(false);
            tracing::info!("attached until {expires:.0}; Ctrl-C restores");
            tokio::select! {
                never = missed_calls::follow_path(guard, plan, &path_edits, arrivals) => never,
                never = missed_calls::count(guard, plan, arrivals) => never,
                never = missed_calls::hint_while_idle(arrivals) => never,
                never = endpoints::keep_published(&guard.cluster, plan) => never,
            }
        };
        let local_bundle = self.local.map(|local| &local.bundle);
        Ok(tokio::select! {
            biased;
            () = sleep(plan.options.ttl) => Ending::Expired,
            never = keep_calls_coming => never,
            damage = monitor::until_reverted(guard) => match self.closed_by(damage).await {
                Ending::Closed(closed) if !is_on_trial.get() => Ending::Fault(closed.reason),
                ending => ending,
            },
            ending = monitor::follow_rotation(guard, plan, local_bundle) => ending,
            reason = copies.follow_originals(&guard.cluster) => if guard.is_ended().await { monitor::ended_by_others(guard).await } else { Ending::Fault(reason) },
            ending = monitor::until_broken(guard) => ending,
        })
    }

    async fn closed_by(&self, damage: Damage) -> Ending {
        if self.guard.is_ended().await {
            return monitor::ended_by_others(self.guard).await;
        }
        let mut ways = vec![self.plan.way.via];
        // One that wrote the whole entry would revert those too.
        let metadata = typed(&damage.object["metadata"]);
        if last_writer(&metadata, "caBundle").is_some_and(|(_, writer)| owns(writer, "sideEffects"))
        {
            ways.extend([Via::Port, Via::Copy]);
        }
        Ending::Closed(Closed {
            ways,
            reason: damage.blame,
        })
    }
}
