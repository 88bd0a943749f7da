//! A trace whose times a command has worked out, rather than lived through.

use std::time::{Duration, SystemTime};

use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SpanData};

use super::spans::{SpanAttributes, plain_span};

/// A span whose times are given, such as one webhook's step in `trace`.
pub struct ComputedSpan {
    pub name: String,
    /// When it began, after the start of the trace.
    pub start_ms: f64,
    pub took_ms: f64,
    pub error: Option<String>,
    pub attributes: SpanAttributes,
}

/// The spans of a new trace that began at `start`, and its ID.
pub fn as_trace(
    start: SystemTime,
    root: ComputedSpan,
    children: Vec<ComputedSpan>,
) -> (TraceId, Vec<SpanData>) {
    let ids = RandomIdGenerator::default();
    let trace_id = ids.new_trace_id();
    let after = |ms: f64| start + Duration::from_nanos((ms * 1e6).round() as u64);
    let span = |computed: ComputedSpan, parent_span_id| {
        let (id, flags) = (ids.new_span_id(), TraceFlags::SAMPLED);
        let context = SpanContext::new(trace_id, id, flags, false, Default::default());
        let times = after(computed.start_ms)..after(computed.start_ms + computed.took_ms);
        SpanData {
            parent_span_id,
            span_kind: SpanKind::Internal,
            attributes: computed.attributes.0,
            status: computed.error.map_or(Status::Unset, Status::error),
            ..plain_span(context, computed.name.into(), times)
        }
    };
    let root = span(root, SpanId::INVALID);
    let root_id = root.span_context.span_id();
    let children = children.into_iter().map(|child| span(child, root_id));
    (trace_id, [root].into_iter().chain(children).collect())
}
