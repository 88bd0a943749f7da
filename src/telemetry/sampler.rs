//! Which calls are exported, and what the webhook is told of it.

use super::{OtelVariables, variable};
use crate::record::TraceContext;

/// The rule that picks the calls whose spans are exported.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    follows_parent: bool,
    /// The share of traces that is exported. `None` exports nothing at all, not even failures.
    ratio: Option<f64>,
    /// Whether the `traceparent` header may be replaced.
    propagates: bool,
}

/// What `OTEL_TRACES_SAMPLER` says of a call whose parent does not decide.
enum RootSampler {
    AlwaysOn,
    AlwaysOff,
    TraceIdRatio,
}

impl Sampler {
    pub(super) fn from_env(variables: &mut OtelVariables, exporting: bool) -> Self {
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
        let chosen = variables.read("OTEL_TRACES_SAMPLER", advice, parse_sampler);
        // This is not the SDK's default, which follows the parent: an apiserver with tracing at
        // rate 0 marks every call as unsampled.
        let (follows_parent, root) = chosen.unwrap_or((false, RootSampler::AlwaysOn));
        let ratio = match root {
            RootSampler::AlwaysOn => Some(1.0),
            RootSampler::AlwaysOff if follows_parent => Some(0.0),
            RootSampler::AlwaysOff => None,
            RootSampler::TraceIdRatio => {
                let advice = "give a ratio from 0 to 1, such as 0.1";
                let given = variables.read("OTEL_TRACES_SAMPLER_ARG", advice, parse_ratio);
                Some(given.unwrap_or(1.0))
            }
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

    /// Whether our span becomes the webhook's parent, which only one that will be exported may.
    /// Otherwise the header stays as the caller sent it, and with it the caller's choice to sample.
    pub fn replaces_traceparent(self, trace: &TraceContext) -> bool {
        self.propagates && trace.sampled && !self.is_off()
    }

    /// Whether a call is exported even if it goes well.
    pub fn samples(self, trace: &TraceContext) -> bool {
        match trace.parent {
            Some((_, sampled)) if self.follows_parent => sampled,
            // The SDKs' rule, so that services with one ratio keep the same traces.
            _ => self
                .ratio
                .is_some_and(|ratio| (trace.id as u64 >> 1) < (ratio * (1u64 << 63) as f64) as u64),
        }
    }
}

/// Returns whether the sampler follows the parent, and what it does otherwise.
fn parse_sampler(name: &str) -> Option<(bool, RootSampler)> {
    let without_prefix = name.strip_prefix("parentbased_");
    let root = match without_prefix.unwrap_or(name) {
        "always_on" => RootSampler::AlwaysOn,
        "always_off" => RootSampler::AlwaysOff,
        "traceidratio" => RootSampler::TraceIdRatio,
        _ => return None,
    };
    Some((without_prefix.is_some(), root))
}

fn parse_ratio(text: &str) -> Option<f64> {
    text.parse()
        .ok()
        .filter(|ratio| (0.0..=1.0).contains(ratio))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trace_id_decides_unless_a_parent_is_followed() {
        let (low, high) = (1, u128::from(u64::MAX));
        for (follows_parent, id, parent, is_sampled) in [
            (false, low, Some((1, false)), true),
            (false, high, Some((1, true)), false),
            (true, low, Some((1, false)), false),
            (true, high, Some((1, true)), true),
            (true, low, None, true),
        ] {
            let sampler = Sampler {
                follows_parent,
                ratio: Some(0.5),
                propagates: true,
            };
            let trace = TraceContext {
                id,
                parent,
                ..TraceContext::default()
            };
            assert_eq!(sampler.samples(&trace), is_sampled, "{sampler:?} {trace:?}");
        }
    }
}
