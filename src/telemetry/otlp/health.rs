//! Says once that the collector is down, and once that it is back.

use std::sync::Mutex;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTracePartialSuccess;

use super::settings::Settings;
use crate::util::sync::lock;
use crate::util::text::capped;
use crate::util::units::show_duration;

#[derive(Default)]
pub struct Health(Mutex<State>);

#[derive(Default)]
struct State {
    /// For each signal. One may fail for good, as metrics do at a backend for traces alone.
    failing: [bool; 2],
    /// Whether a failure was reported, and nothing has got through since.
    said: bool,
    has_rejected: bool,
}

impl Health {
    /// Runs one export, and returns its answer if it got through.
    pub async fn attempt<T>(
        &self,
        settings: &Settings,
        export: impl Future<Output = Result<T, String>>,
    ) -> Option<T> {
        let result = match tokio::time::timeout(settings.timeout, export).await {
            Ok(result) => result.map_err(|why| lock(&settings.last_error).take().unwrap_or(why)),
            Err(_) => Err(format!("no answer in {}", show_duration(settings.timeout))),
        };
        let problem = result.as_ref().err();
        let (signal, url) = (settings.signal.name(), &settings.url);
        let mut state = lock(&self.0);
        let was_failing = std::mem::replace(
            &mut state.failing[settings.signal as usize],
            problem.is_some(),
        );
        match problem {
            Some(why) if !was_failing && !std::mem::replace(&mut state.said, true) => {
                tracing::warn!(
                    "cannot export {signal} to the OTLP collector at {url}: {}; calls are not affected, and losses are counted",
                    capped(why, 300),
                )
            }
            Some(_) => {}
            None => {
                if std::mem::take(&mut state.said) && was_failing {
                    tracing::info!("{url} takes {signal} again");
                }
            }
        }
        result.ok()
    }

    /// How many spans the collector refused of a batch that it took.
    pub fn rejected(&self, partial: Option<ExportTracePartialSuccess>) -> u64 {
        let Some(partial) = partial.filter(|partial| partial.rejected_spans > 0) else {
            return 0;
        };
        if !std::mem::replace(&mut lock(&self.0).has_rejected, true) {
            tracing::warn!(
                "the OTLP collector rejects some spans: {}",
                capped(&partial.error_message, 300)
            );
        }
        partial.rejected_spans.unsigned_abs()
    }
}
