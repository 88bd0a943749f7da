//! Runs an export within its timeout. Says once that the collector is down, and once that it is back.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::Uri;
use opentelemetry_sdk::error::OTelSdkResult;
use tokio::runtime::Handle;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

use super::feedback::{self, Feedback};
use super::settings::{Settings, Signal};
use crate::util::sync::lock;
use crate::util::text::capped;
use crate::util::units::show_duration;

/// Where one signal goes.
#[derive(Debug)]
pub struct Collector {
    /// The SDK exports from plain threads, and the exporters need a runtime.
    pub runtime: Handle,
    signal: Signal,
    url: Uri,
    timeout: Duration,
    feedback: Arc<Mutex<Feedback>>,
    listener: Dispatch,
    health: Arc<Mutex<Health>>,
}

/// Shared by the signals, so that a collector that takes both is reported once.
#[derive(Debug, Default)]
pub struct Health {
    /// For each signal. One may fail for good, as metrics do at a backend for traces alone.
    failing: [bool; 2],
    /// Whether a failure was reported, and nothing has got through since.
    said: bool,
    has_rejected: bool,
}

impl Collector {
    /// Must be called within the exporters' runtime.
    pub fn new(settings: Settings, health: Arc<Mutex<Health>>) -> Self {
        Self {
            runtime: Handle::current(),
            signal: settings.signal,
            url: settings.url,
            timeout: settings.timeout,
            listener: feedback::listener(settings.feedback.clone()),
            feedback: settings.feedback,
            health,
        }
    }

    /// Blocks for one export, with the exporter's retries. Returns how many spans the collector
    /// rejected, or if the export failed, the pause that it asked for.
    pub fn attempt(&self, export: impl Future<Output = OTelSdkResult>) -> Result<u64, Duration> {
        let start = Instant::now();
        let export = export.with_subscriber(self.listener.clone());
        let limited = async { tokio::time::timeout(self.timeout, export).await };
        let result = self.runtime.block_on(limited);
        let feedback = std::mem::take(&mut *lock(&self.feedback));
        let problem = match (result, feedback.problem, feedback.grpc_code) {
            (Ok(Ok(())), ..) => None,
            (Err(_), ..) => Some(format!("no answer in {}", show_duration(self.timeout))),
            (_, Some(problem), _) => Some(problem),
            (_, _, Some(code)) => Some(format!("gRPC status {code}: {}", feedback.message)),
            (Ok(Err(error)), ..) => Some(error.to_string()),
        };
        tracing::debug!(
            problem = problem.as_deref().map(|why| capped(why, 300).to_string()),
            took = ?start.elapsed(),
            "export of {}",
            self.signal.name()
        );
        self.report(problem.as_deref());
        if feedback.rejected_spans > 0 && !lock(&self.health).has_rejected {
            lock(&self.health).has_rejected = true;
            let why = capped(&feedback.message, 300);
            tracing::warn!("the OTLP collector rejects some spans: {why}");
        }
        problem.map_or(Ok(feedback.rejected_spans), |_| Err(feedback.pause))
    }

    fn report(&self, problem: Option<&str>) {
        let (signal, url) = (self.signal.name(), &self.url);
        let mut health = lock(&self.health);
        let failing = &mut health.failing[self.signal as usize];
        let was_failing = std::mem::replace(failing, problem.is_some());
        match problem {
            Some(why) if !was_failing && !std::mem::replace(&mut health.said, true) => {
                tracing::warn!(
                    "cannot export {signal} to the OTLP collector at {url}: {}; calls are not affected, and losses are counted",
                    capped(why, 300),
                )
            }
            Some(_) => {}
            None => {
                if std::mem::take(&mut health.said) && was_failing {
                    tracing::info!("{url} takes {signal} again");
                }
            }
        }
    }
}
