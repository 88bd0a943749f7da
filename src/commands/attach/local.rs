//! The proxy inside the command itself.

use std::time::Duration;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::options::LocalProxyOptions;
use super::plan::AttachPlan;
use crate::cluster::Cluster;
use crate::net::Origin;
use crate::proxy::{Proxy, ProxySettings, Routes};
use crate::record::Record;
use crate::record::WebhookFlag;
use crate::telemetry::{Recorder, Telemetry};
use crate::tls::{ClientTls, Reloadable, TrustRoots, Verification};

/// A proxy that is serving in this process.
pub struct LocalProxy {
    /// What the webhook's certificate is verified against.
    roots: Reloadable<TrustRoots>,
    recorder: Recorder,
    stop: CancellationToken,
    serving: JoinHandle<()>,
}

impl LocalProxy {
    /// Starts to serve on `listener`, and to send the record of each call to `records`.
    pub fn start(
        cluster: &Cluster,
        plan: &AttachPlan,
        local: &LocalProxyOptions,
        listener: TcpListener,
        telemetry: &mut Telemetry,
        records: mpsc::Sender<Record>,
        capture: Option<crate::capture::CaptureWriter>,
    ) -> Result<Self> {
        let state = &plan.state;
        let given = local.upstream.clone().or_else(|| state.external_address());
        let target = match (given, &state.reference) {
            (Some(target), _) => target,
            (None, Some(reference)) => cluster.forward(reference)?,
            (None, None) => state.destination.clone(),
        };
        let roots = Reloadable::fixed(state.webhook().client_config.trust_roots()?);
        // A webhook in a debugger on this machine rarely has the cluster's certificate.
        let in_debugger = local.upstream.as_ref().is_some_and(Origin::is_loopback);
        let verification = if in_debugger {
            Verification::Report(roots.clone())
        } else {
            Verification::Enforce(roots.clone())
        };
        let tls = ClientTls {
            server_name: plan.state.destination.host.clone().try_into()?,
            verification,
            identity: None,
        };
        let tls = target.tls.then_some(tls);
        let routed: Vec<_> = plan.redirect.routed.iter().map(WebhookFlag::from).collect();
        let routes = Routes::new(&routed);
        let settings = ProxySettings {
            upstream_host: Some(plan.original_host().try_into()?),
            self_test_path: Some(plan.self_test_path()),
            late_answer_grace: plan.options.late_answer_grace,
            kube_version: plan.state.version,
            capture,
            text_policy: plan.options.text_policy,
            ..ProxySettings::new(
                Reloadable::fixed(plan.generated.identity()?),
                target,
                tls,
                routes,
            )
        };
        let lost = telemetry.log_losses();
        let show = move |record: &Record| {
            if records.try_send(record.clone()).is_err() {
                lost.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            }
        };
        let recorder = telemetry.recorder(None, Duration::from_secs(1), vec![Box::new(show)])?;
        let stop = CancellationToken::new();
        let serving = tokio::spawn(
            Proxy::new(settings, telemetry, recorder.clone())?
                .serve(listener, stop.clone().cancelled_owned()),
        );
        Ok(Self {
            roots,
            recorder,
            stop,
            serving,
        })
    }

    /// Replaces the trust roots with the certificates in `pem`.
    pub fn trust(&self, pem: &str) {
        self.roots.offer(
            "the webhook's caBundle",
            TrustRoots::from_pem(pem.as_bytes()),
        );
    }

    /// Finishes the calls in flight, and hands on their records.
    pub async fn stop(self) {
        self.stop.cancel();
        let _ = self.serving.await;
        let _ = tokio::task::spawn_blocking(move || {
            self.recorder
                .finish(std::time::Instant::now() + Duration::from_secs(2))
        })
        .await;
    }
}
