//! A call's two spans, made from its finished record. The record is taken apart, so that its
//! strings are not copied.

use std::borrow::Cow;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{Event, SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceState};
use opentelemetry::{Array, InstrumentationScope, KeyValue, StringValue, Value};
use opentelemetry_sdk::trace::SpanData;

use crate::record::{Outcome, Phase, Record};

/// The methods that OpenTelemetry's HTTP conventions know.
const METHODS: [&str; 9] = [
    "POST", "GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE",
];
/// What those conventions call any other method.
const OTHER_METHOD: &str = "_OTHER";

/// The instrumentation scope of every span.
pub fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("webhook-tap")
        .with_version(env!("CARGO_PKG_VERSION"))
        .build()
}

/// The client span and the server span. A call that never got as far as dialling has only the
/// latter.
pub fn of_call(record: Record, is_slow: bool) -> [Option<SpanData>; 2] {
    let method = record.method.as_deref().map(known_method);
    let verb = match method {
        None => "TLS handshake",
        Some(OTHER_METHOD) => "HTTP",
        Some(method) => method,
    };
    let phases = record.timing.phases().map(|(_, ms)| ms);
    let client = phases.reduce(|sum, ms| sum + ms).map(|upstream_ms| {
        let start_ms = record.timing.total_ms - upstream_ms;
        SpanData {
            parent_span_id: record.trace.server_span.into(),
            span_kind: SpanKind::Client,
            start_time: time_after(&record, start_ms),
            attributes: client_attributes(&record, method),
            ..bare_span(&record, record.trace.client_span, verb.into())
        }
    });

    // A caller chooses the path freely, so only a configured name may be part of a span's.
    let name = match &record.webhook {
        Some(webhook) => [verb, webhook].join(" ").into(),
        None => verb.into(),
    };
    let mut server = bare_span(&record, record.trace.server_span, name);
    if let Some((parent, _)) = record.trace.parent {
        server.parent_span_id = parent.into();
        server.parent_span_is_remote = true;
    }
    if is_slow || record.outcome == Outcome::Failed {
        server.events.events = phase_events(&record);
    }
    server.attributes = server_attributes(record, method);
    [client, Some(server)]
}

/// An event at the start of each phase. Whatever came before the webhook's turn is `accept`.
fn phase_events(record: &Record) -> Vec<Event> {
    let upstream_ms: f64 = record.timing.phases().map(|(_, ms)| ms).sum();
    let accept = (
        Phase::Accept,
        (record.timing.total_ms - upstream_ms).max(0.0),
    );
    let mut start_ms = 0.0;
    let mut events = Vec::new();
    for (phase, ms) in std::iter::once(accept).chain(record.timing.phases()) {
        let start = time_after(record, start_ms);
        let length = vec![KeyValue::new("webhook_tap.duration_ms", ms)];
        events.push(Event::new(phase.as_str(), start, length, 0));
        start_ms += ms;
    }
    events
}

fn known_method(method: &str) -> &'static str {
    let known = METHODS.into_iter().find(|known| *known == method);
    known.unwrap_or(OTHER_METHOD)
}

fn time_after(record: &Record, ms: f64) -> SystemTime {
    SystemTime::from(record.time) + Duration::from_nanos((ms * 1e6).round() as u64)
}

/// A server span for the whole call, with no parent and no attributes. It is not started from a
/// tracer, since its ID was sent to the webhook before we knew whether it would be exported.
fn bare_span(record: &Record, id: u64, name: Cow<'static, str>) -> SpanData {
    let trace = &record.trace;
    let state: Option<TraceState> = trace.state.as_ref().and_then(|state| state.parse().ok());
    let status = match record.cause {
        Some(cause) => Status::error(
            record
                .detail
                .as_deref()
                .unwrap_or(cause.meaning())
                .to_owned(),
        ),
        None => Status::Unset,
    };
    let state = state.unwrap_or_default();
    let context = SpanContext::new(
        trace.id.into(),
        id.into(),
        TraceFlags::SAMPLED,
        false,
        state,
    );
    let times = record.time.into()..time_after(record, record.timing.total_ms);
    SpanData {
        status,
        ..plain_span(context, name, times)
    }
}

/// A server span with no parent, attributes or status.
pub fn plain_span(
    span_context: SpanContext,
    name: Cow<'static, str>,
    times: Range<SystemTime>,
) -> SpanData {
    SpanData {
        span_context,
        parent_span_id: SpanId::INVALID,
        parent_span_is_remote: false,
        span_kind: SpanKind::Server,
        name,
        start_time: times.start,
        end_time: times.end,
        attributes: Vec::new(),
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: Status::Unset,
        instrumentation_scope: scope(),
    }
}

/// The attributes of a span. An absent value, or an empty list, adds nothing.
#[derive(Default)]
pub struct SpanAttributes(pub(super) Vec<KeyValue>);

impl SpanAttributes {
    pub fn add(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        self.0.extend(value.map(|value| KeyValue::new(key, value)));
    }

    pub fn add_list(
        &mut self,
        key: &'static str,
        items: impl IntoIterator<Item: Into<StringValue>>,
    ) {
        let items: Vec<StringValue> = items.into_iter().map(Into::into).collect();
        if !items.is_empty() {
            self.add(key, Some(Value::Array(Array::String(items))));
        }
    }
}

fn client_attributes(record: &Record, method: Option<&'static str>) -> Vec<KeyValue> {
    let mut all = SpanAttributes(Vec::with_capacity(12));
    let status = record.response.http_status;
    all.add("http.request.method", method);
    all.add("http.response.status_code", status.map(i64::from));
    all.add("network.protocol.version", Some("1.1"));
    if let Some(peer) = &record.trace.peer {
        let url = [&peer.origin, record.path.as_deref().unwrap_or("/")].concat();
        all.add("server.address", Some(peer.host.clone()));
        all.add("server.port", Some(i64::from(peer.port)));
        all.add("url.full", Some(url));
    }
    all.add("error.type", record.cause.map(|cause| cause.as_str()));
    all.add("webhook_tap.connection.reused", record.connection.reused);
    all.add("webhook_tap.connection.idle_ms", record.connection.idle_ms);
    for (phase, ms) in record.timing.phases() {
        let key = match phase {
            Phase::Accept | Phase::Dns => "webhook_tap.timing.dns_ms",
            Phase::Connect => "webhook_tap.timing.connect_ms",
            Phase::Tls => "webhook_tap.timing.tls_ms",
            Phase::Send => "webhook_tap.timing.send_ms",
            Phase::Wait => "webhook_tap.timing.wait_ms",
            Phase::Receive => "webhook_tap.timing.receive_ms",
        };
        all.add(key, Some(ms));
    }
    all.0
}

fn server_attributes(record: Record, method: Option<&'static str>) -> Vec<KeyValue> {
    let mut all = SpanAttributes(Vec::with_capacity(28));
    let (request, response, connection) = (record.request, record.response, record.connection);

    let status = record.trace.status_sent.map(i64::from);
    let request_size = method.map(|_| request.bytes as i64);
    let response_size = response.http_status.map(|_| response.bytes as i64);
    let caller = connection.caller.map(|caller| caller.ip().to_string());
    all.add("http.request.method", method);
    all.add("url.scheme", method.map(|_| "https"));
    all.add("url.path", record.path);
    all.add("http.route", record.trace.route);
    all.add("http.response.status_code", status);
    all.add("http.request.body.size", request_size);
    all.add("http.response.body.size", response_size);
    all.add("network.protocol.version", connection.http);
    all.add("tls.protocol.version", connection.tls);
    all.add("client.address", caller);
    all.add("error.type", record.cause.map(|cause| cause.as_str()));

    let allowed = match record.outcome {
        Outcome::Allowed | Outcome::Patched => Some(true),
        Outcome::Denied => Some(false),
        _ => None,
    };
    let code = response.code.map(i64::from);
    all.add("admission.request.uid", request.uid);
    all.add("admission.request.name", request.name);
    all.add("admission.request.namespace", request.namespace);
    all.add("admission.request.operation", request.operation);
    all.add("admission.request.dryrun", request.dry_run);
    all.add("admission.request.kind.kind", request.kind);
    all.add("admission.request.user.name", request.user);
    all.add("admission.response.allowed", allowed);
    all.add("admission.response.result.code", code);
    all.add("admission.response.result.message", response.message);
    all.add_list("admission.response.warnings", response.warnings);

    let webhook_type = record.webhook_type.map(|kind| kind.as_str());
    // A failure's detail is the span's status message.
    let detail = if record.cause.is_none() {
        record.detail
    } else {
        None
    };
    let phase = record.phase.map(|phase| phase.as_str());
    let repeats = record.repeats.map(|count| count as i64);
    let budget_ms = record.timing.budget_ms.map(|ms| ms as i64);
    let notes = record.notes.iter().map(|note| note.as_str());
    let steps = response.patch.iter();
    let patch = steps.map(|step| [&*step.op, &step.path].join(" "));
    all.add("webhook_tap.webhook", record.webhook);
    all.add("webhook_tap.configuration", record.configuration);
    all.add("webhook_tap.type", webhook_type);
    all.add("webhook_tap.outcome", Some(record.outcome.as_str()));
    all.add("webhook_tap.effect", Some(record.effect.as_str()));
    all.add("webhook_tap.detail", detail);
    all.add("webhook_tap.phase", phase);
    all.add("webhook_tap.repeats", repeats);
    all.add("webhook_tap.budget_ms", budget_ms);
    all.add_list("webhook_tap.notes", notes);
    all.add_list("webhook_tap.patch", patch);
    all.0
}
