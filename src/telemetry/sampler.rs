//! Which calls are exported, and what the webhook is told of it.

use anyhow::{Result, bail};

use super::variable;
use crate::record::Trace;

#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    follows_parent: bool,
    /// `None` exports nothing at all, not even failures.
    ratio: Option<f64>,
    pub replaces_traceparent: bool,
}

impl Sampler {
    pub(super) fn from_env(exporting: bool) -> Result<Self> {
        // Not the SDK's default, which follows the parent: an apiserver with tracing at rate 0
        // marks every call as unsampled.
        let name = variable("OTEL_TRACES_SAMPLER")
            .unwrap_or("always_on".into())
            .to_ascii_lowercase();
        let base = name.strip_prefix("parentbased_");
        let ratio = match base.unwrap_or(&name) {
            "always_on" => Some(1.0),
            "always_off" => base.map(|_| 0.0),
            "traceidratio" => {
                match variable("OTEL_TRACES_SAMPLER_ARG").map(|text| (text.parse(), text)) {
                    None => Some(1.0),
                    Some((Ok(ratio @ 0.0..=1.0), _)) => Some(ratio),
                    Some((_, text)) => bail!(
                        "OTEL_TRACES_SAMPLER_ARG is {text:?}; give a ratio from 0 to 1, such as 0.1"
                    ),
                }
            }
            _ => bail!(
                "OTEL_TRACES_SAMPLER is {name:?}; use always_on, always_off or traceidratio, with or without parentbased_ before it"
            ),
        };
        let propagators = variable("OTEL_PROPAGATORS");
        let replaces_traceparent = propagators
            .is_none_or(|list| list.split(',').any(|name| name.trim() == "tracecontext"));
        Ok(match exporting {
            true => Self {
                follows_parent: base.is_some(),
                ratio,
                replaces_traceparent,
            },
            // With no spans of our own, the webhook samples as it would without us.
            false => Self {
                follows_parent: true,
                ratio: Some(1.0),
                replaces_traceparent,
            },
        })
    }

    pub(super) fn is_off(self) -> bool {
        self.ratio.is_none()
    }

    pub fn samples(self, trace: &Trace) -> bool {
        match trace.parent {
            Some((_, sampled)) if self.follows_parent => sampled,
            // The SDKs' rule, so that services with one ratio keep the same traces.
            _ => self
                .ratio
                .is_some_and(|ratio| (trace.id as u64 >> 1) < (ratio * (1u64 << 63) as f64) as u64),
        }
    }
}
