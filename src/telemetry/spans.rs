//! A call's two spans, built from its finished record.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{SpanContext, SpanKind, Status, TraceFlags, TraceState};
use opentelemetry::{Array, InstrumentationScope, KeyValue, StringValue, Value};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};

use crate::record::{Outcome, Phase, Record};
use crate::target::Target;

static SCOPE: LazyLock<InstrumentationScope> =
    LazyLock::new(|| InstrumentationScope::builder("webhook-tap").with_version(env!("CARGO_PKG_VERSION")).build());

const METHODS: [&str; 9] = ["POST", "GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"];

/// A call that never got as far as dialling has no client span.
pub fn count(record: &Record) -> u64 {
    1 + u64::from(record.timing.phases().next().is_some())
}

struct Attributes(Vec<KeyValue>);

impl Attributes {
    fn add(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        self.0.extend(value.map(|value| KeyValue::new(key, value)));
    }

    fn add_list(&mut self, key: &'static str, items: impl IntoIterator<Item = impl Into<StringValue>>) {
        let items: Vec<StringValue> = items.into_iter().map(Into::into).collect();
        self.add(key, (!items.is_empty()).then_some(Value::Array(Array::String(items))));
    }
}

pub fn build(record: Record, out: &mut Vec<SpanData>) {
    let method =
        record.method.as_deref().map(|method| METHODS.into_iter().find(|known| *known == method).unwrap_or("_OTHER"));
    let verb = method.map_or("TLS handshake", |method| if method == "_OTHER" { "HTTP" } else { method });
    let status = match &record.cause {
        Some(cause) => Status::error(record.detail.clone().unwrap_or_else(|| cause.meaning().into())),
        None => Status::Unset,
    };
    let after = |ms: f64| SystemTime::from(record.time) + Duration::from_secs_f64(ms.max(0.0) / 1e3);
    let trace = &record.trace;
    let state = trace.state.as_ref().and_then(|state| state.parse::<TraceState>().ok()).unwrap_or_default();
    let mut server = SpanData {
        span_context: SpanContext::new(
            trace.id.into(),
            trace.server_span.into(),
            TraceFlags::SAMPLED,
            false,
            state.clone(),
        ),
        parent_span_id: trace.parent.map_or(0, |(span, _)| span).into(),
        parent_span_is_remote: trace.parent.is_some(),
        span_kind: SpanKind::Server,
        // A caller chooses the path freely, so only a configured name may be part of a span's.
        name: record.webhook.as_ref().map_or(verb.into(), |webhook| format!("{verb} {webhook}").into()),
        start_time: after(0.0),
        end_time: after(record.timing.total_ms),
        attributes: Vec::new(),
        dropped_attributes_count: 0,
        events: SpanEvents::default(),
        links: SpanLinks::default(),
        status,
        instrumentation_scope: SCOPE.clone(),
    };
    if count(&record) == 2 {
        let upstream_ms: f64 = record.timing.phases().map(|(_, ms)| ms).sum();
        out.push(SpanData {
            span_context: SpanContext::new(
                trace.id.into(),
                trace.client_span.into(),
                TraceFlags::SAMPLED,
                false,
                state,
            ),
            parent_span_id: trace.server_span.into(),
            parent_span_is_remote: false,
            span_kind: SpanKind::Client,
            name: verb.into(),
            start_time: after(record.timing.total_ms - upstream_ms),
            attributes: client_attributes(&record, method),
            ..server.clone()
        });
    }
    server.attributes = server_attributes(record, method);
    out.push(server);
}

fn client_attributes(record: &Record, method: Option<&'static str>) -> Vec<KeyValue> {
    let mut all = Attributes(Vec::with_capacity(14));
    let connection = &record.connection;
    all.add("http.request.method", method);
    all.add("http.response.status_code", record.response.http_status.map(i64::from));
    all.add("network.protocol.version", Some("1.1"));
    if let Some(Target { host, port, .. }) = record.trace.target.as_deref() {
        all.add("server.address", Some(host.clone()));
        all.add("server.port", Some(i64::from(*port)));
    }
    all.add(
        "url.full",
        record.trace.target.as_ref().map(|target| format!("{target}{}", record.path.as_deref().unwrap_or("/"))),
    );
    all.add("error.type", record.cause.map(|cause| cause.as_str()));
    all.add("webhook_tap.connection.reused", connection.reused);
    all.add("webhook_tap.connection.idle_ms", connection.idle_ms);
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
    let mut all = Attributes(Vec::with_capacity(28));
    let Record { request, response, connection, .. } = record;
    all.add("http.request.method", method);
    all.add("url.scheme", method.map(|_| "https"));
    all.add("url.path", record.path);
    all.add("http.response.status_code", record.trace.status_sent.map(i64::from));
    all.add("http.request.body.size", method.map(|_| request.bytes as i64));
    all.add("http.response.body.size", response.http_status.map(|_| response.bytes as i64));
    all.add("network.protocol.version", connection.http);
    all.add("tls.protocol.version", connection.tls);
    all.add("client.address", connection.caller.map(|caller| caller.ip().to_string()));
    all.add("error.type", record.cause.map(|cause| cause.as_str()));

    all.add("admission.request.uid", request.uid);
    all.add("admission.request.name", request.name);
    all.add("admission.request.namespace", request.namespace);
    all.add("admission.request.operation", request.operation);
    all.add("admission.request.dryrun", request.dry_run);
    all.add("admission.request.kind.kind", request.kind);
    all.add("admission.request.user.name", request.user);
    let decided = matches!(record.outcome, Outcome::Allowed | Outcome::Patched | Outcome::Denied);
    all.add("admission.response.allowed", decided.then_some(record.outcome != Outcome::Denied));
    all.add("admission.response.result.code", response.code.map(i64::from));
    all.add("admission.response.result.message", response.message);
    all.add_list("admission.response.warnings", response.warnings);

    all.add("webhook_tap.webhook", record.webhook);
    all.add("webhook_tap.configuration", record.configuration);
    all.add("webhook_tap.type", record.webhook_type.map(|kind| kind.as_str()));
    all.add("webhook_tap.outcome", Some(record.outcome.as_str()));
    all.add("webhook_tap.effect", Some(record.effect.as_str()));
    all.add("webhook_tap.detail", record.detail.filter(|_| record.cause.is_none()));
    all.add("webhook_tap.phase", record.phase.map(|phase| phase.as_str()));
    all.add("webhook_tap.repeats", record.repeats.map(|count| count as i64));
    all.add("webhook_tap.budget_ms", record.timing.budget_ms.map(|ms| ms as i64));
    all.add_list("webhook_tap.notes", record.notes.iter().map(|note| note.as_str()));
    all.add_list("webhook_tap.patch", response.patch.iter().map(|step| format!("{} {}", step.op, step.path)));
    all.0
}
