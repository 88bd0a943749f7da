//! Running an export within its timeout. It is said once that the collector is down, and once that
//! it is back.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::Uri;
use opentelemetry_sdk::error::OTelSdkResult;
use tokio::runtime::Handle;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

use super::feedback::{self, ExportFeedback};
use super::settings::{ExportSettings, OtlpSignal};
use crate::util::sync::lock;
use crate::util::text::capped;
use crate::util::units::show_duration;

/// The most of a collector's own words that is shown, in bytes.
const MAX_QUOTE: usize = 300;

/// The collector that one signal goes to.
#[derive(Debug)]
pub struct OtlpCollector {
    /// The runtime that the exporters need, since exports start on plain threads.
    pub runtime: Handle,
    signal: OtlpSignal,
    url: Uri,
    timeout: Duration,
    feedback: Arc<Mutex<ExportFeedback>>,
    listener: Dispatch,
    health: Arc<Mutex<CollectorHealth>>,
}

/// What has been said of the collector. The signals share it, so that a collector that takes both
/// is reported once.
#[derive(Debug, Default)]
pub struct CollectorHealth {
    /// Whether each signal's last export failed. One may fail for good, as metrics do at a backend
    /// for traces alone.
    failing: [bool; 2],
    /// Whether a failure was reported, and nothing has got through since.
    is_reported: bool,
    /// Whether it was reported that the collector rejects spans.
    has_rejected: bool,
}

impl OtlpCollector {
    /// Must be called within the exporters' runtime.
    pub fn new(settings: ExportSettings, health: Arc<Mutex<CollectorHealth>>) -> Self {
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
            problem = problem.as_deref().map(|why| capped(why, MAX_QUOTE).to_string()),
            took = ?start.elapsed(),
            "export of {}",
            self.signal.name()
        );
        self.report(problem.as_deref());
        if feedback.rejected_spans > 0 && !lock(&self.health).has_rejected {
            lock(&self.health).has_rejected = true;
            let why = capped(&feedback.message, MAX_QUOTE);
            tracing::warn!("the OTLP collector rejects some spans: {why}");
        }
        match problem {
            Some(_) => Err(feedback.pause),
            None => Ok(feedback.rejected_spans),
        }
    }

    fn report(&self, problem: Option<&str>) {
        let (signal, url) = (self.signal.name(), &self.url);
        let mut health = lock(&self.health);
        let was_failing = health.failing[self.signal as usize];
        health.failing[self.signal as usize] = problem.is_some();
        let Some(why) = problem else {
            if was_failing && health.is_reported {
                tracing::info!("{url} takes {signal} again");
            }
            health.is_reported = false;
            return;
        };
        if !was_failing && !health.is_reported {
            health.is_reported = true;
            tracing::warn!(
                "cannot export {signal} to the OTLP collector at {url}: {}; \
                 calls are not affected, and losses are counted",
                capped(why, MAX_QUOTE),
            );
        }
    }
}
