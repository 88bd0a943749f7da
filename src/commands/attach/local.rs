//! The proxy inside the command itself.

use std::time::Duration;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::options::Local;
use super::plan::Plan;
use crate::cluster::Cluster;
use crate::net::target::Target;
use crate::proxy::{Proxy, Routes, Settings};
use crate::record::Record;
use crate::record::Webhook;
use crate::telemetry::{Recorder, Telemetry};
use crate::tls::{Bundle, ClientTls, Current, Verification};

pub struct LocalProxy {
    pub bundle: Current<Bundle>,
    recorder: Recorder,
    stop: CancellationToken,
    serving: JoinHandle<()>,
}

impl LocalProxy {
    pub fn start(
        cluster: &Cluster,
        plan: &Plan,
        local: &Local,
        listener: TcpListener,
        telemetry: &mut Telemetry,
        records: mpsc::Sender<Record>,
        capture: Option<crate::capture::Capture>,
    ) -> Result<Self> {
        let target = match (
            &local.upstream,
            &plan.situation.reference,
            plan.situation.backend.external_name(),
        ) {
            (Some(upstream), ..) => upstream.clone(),
            (None, Some(_), Some(host)) => Target {
                host: host.into(),
                ..plan.situation.destination.clone()
            },
            (None, Some(reference), None) => cluster.forward(reference)?,
            (None, None, _) => plan.situation.destination.clone(),
        };
        let bundle =
            Current::fixed(Bundle::from_pem(&plan.bundle()).unwrap_or_else(|_| Bundle::system()));
        // A webhook in a debugger on this machine rarely has the cluster's certificate.
        let in_debugger = local.upstream.as_ref().is_some_and(Target::is_loopback);
        let verification = if in_debugger {
            Verification::Report(bundle.clone())
        } else {
            Verification::Enforce(bundle.clone())
        };
        let tls = ClientTls {
            server_name: plan.situation.destination.host.clone().try_into()?,
            verification,
            identity: None,
        };
        let (routes, tls) = (
            Routes::new(
                &plan
                    .way
                    .routed
                    .iter()
                    .map(Webhook::from)
                    .collect::<Vec<_>>(),
            ),
            target.tls.then_some(tls),
        );
        let settings = Settings {
            upstream_host: Some(plan.original_host().try_into()?),
            self_test_path: Some(plan.self_test_path()),
            late_answer_grace: plan.options.late_answer_grace,
            kube_version: plan.situation.version,
            capture,
            text_policy: plan.options.text_policy,
            ..Settings::new(
                Current::fixed(plan.generated.identity()?),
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
            bundle,
            recorder,
            stop,
            serving,
        })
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
