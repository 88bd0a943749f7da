//! Says once that the collector is down, and once that it is back.

use std::sync::Mutex;

use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};

use super::settings::Settings;
use crate::sync::lock;
use crate::text::capped;
use crate::units::show_duration;

#[derive(Default)]
pub struct Health(Mutex<State>);

#[derive(Default)]
struct State {
    /// For each signal. One may fail for good, as metrics do at a backend for traces alone.
    failing: [bool; 2],
    /// Whether a failure was reported, and nothing has got through since.
    said: bool,
}

impl Health {
    /// Runs one export, and returns whether it got through.
    pub async fn attempt(&self, settings: &Settings, export: impl Future<Output = OTelSdkResult>) -> bool {
        let problem = match tokio::time::timeout(settings.timeout, export).await {
            Ok(Ok(())) => None,
            Ok(Err(OTelSdkError::InternalFailure(why))) => Some(lock(&settings.last_error).take().unwrap_or(why)),
            Ok(Err(other)) => Some(other.to_string()),
            Err(_) => Some(format!("no answer in {}", show_duration(settings.timeout))),
        };
        let (signal, url) = (settings.signal.name(), &settings.url);
        let mut state = lock(&self.0);
        let was_failing = std::mem::replace(&mut state.failing[settings.signal as usize], problem.is_some());
        match &problem {
            Some(why) if !was_failing && !std::mem::replace(&mut state.said, true) => tracing::warn!(
                "cannot export {signal} to the OTLP collector at {url}: {}; calls are not affected, and losses are counted",
                capped(why, 300),
            ),
            Some(_) => {}
            None => {
                if std::mem::take(&mut state.said) && was_failing {
                    tracing::info!("{url} takes {signal} again");
                }
            }
        }
        problem.is_none()
    }
}
