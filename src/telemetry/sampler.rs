//! Which calls are exported, and what the webhook is told of it.

use super::{Environment, variable};
use crate::record::Trace;

#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    follows_parent: bool,
    /// `None` exports nothing at all, not even failures.
    ratio: Option<f64>,
    propagates: bool,
}

impl Sampler {
    pub(super) fn from_env(environment: &mut Environment, exporting: bool) -> Self {
        let propagators = variable("OTEL_PROPAGATORS");
        let propagates = propagators
            .is_none_or(|list| list.split(',').any(|name| name.trim() == "tracecontext"));
        // With no spans of our own, the webhook samples as it would without us.
        if !exporting {
            return Self {
                follows_parent: true,
                ratio: Some(1.0),
                propagates: false,
            };
        }
        let advice =
            "use always_on, always_off or traceidratio, with or without parentbased_ before it";
        let chosen = environment.read("OTEL_TRACES_SAMPLER", advice, |name| {
            let base = name.strip_prefix("parentbased_");
            let known = ["always_on", "always_off", "traceidratio"];
            let root = known
                .into_iter()
                .find(|root| *root == base.unwrap_or(name))?;
            Some((base.is_some(), root))
        });
        // Not the SDK's default, which follows the parent: an apiserver with tracing at rate 0
        // marks every call as unsampled.
        let (follows_parent, root) = chosen.unwrap_or((false, "always_on"));
        let ratio = match root {
            "always_off" => follows_parent.then_some(0.0),
            "traceidratio" => {
                let advice = "give a ratio from 0 to 1, such as 0.1";
                let given = environment.read("OTEL_TRACES_SAMPLER_ARG", advice, |text| {
                    text.parse()
                        .ok()
                        .filter(|ratio| (0.0..=1.0).contains(ratio))
                });
                given.or(Some(1.0))
            }
            _ => Some(1.0),
        };
        Self {
            follows_parent,
            ratio,
            propagates,
        }
    }

    pub(super) fn is_off(self) -> bool {
        self.ratio.is_none()
    }

    /// Only a span that will be exported may become the webhook's parent. Otherwise the header
    /// stays as the caller sent it, and with it the caller's choice to sample.
    pub fn replaces_traceparent(self, trace: &Trace) -> bool {
        self.propagates && trace.sampled && !self.is_off()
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
