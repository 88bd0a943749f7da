//! A call's two spans, written from its finished record. The field numbers are those of OTLP's trace.proto.

use std::io::Write;

use opentelemetry::trace::TraceState;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;

use super::protobuf::Fields;
use crate::record::{Outcome, Phase, Record};

/// The field of `ScopeSpans` that holds a span.
pub const SPAN: u8 = 2;
const SAMPLED_AND_KNOWS_PARENT: u32 = 0x101;
const PARENT_IS_REMOTE: u32 = 0x200;

const METHODS: [&str; 9] = [
    "POST", "GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE",
];

/// Appends the spans, and returns how many. A call that never got as far as dialling has no client span.
pub fn write(record: &Record, out: &mut Vec<u8>) -> u64 {
    let method = record.method.as_deref().map(|method| {
        METHODS
            .into_iter()
            .find(|known| *known == method)
            .unwrap_or("_OTHER")
    });
    let verb = method.map_or("TLS handshake", |method| {
        if method == "_OTHER" { "HTTP" } else { method }
    });
    let (trace, total_ms) = (&record.trace, record.timing.total_ms);
    let state = trace
        .state
        .as_ref()
        .and_then(|state| state.parse::<TraceState>().ok())
        .map(|state| state.header());
    let after =
        |ms: f64| (record.time.as_nanosecond() as u64).saturating_add((ms * 1e6).round() as u64);
    let frame =
        |span: &mut Vec<u8>, kind: SpanKind, id: u64, parent: Option<u64>, start_ms: f64| {
            span.bytes(1, trace.id.to_be_bytes());
            span.bytes(2, id.to_be_bytes());
            state.iter().for_each(|state| span.bytes(3, state));
            parent
                .iter()
                .for_each(|parent| span.bytes(4, parent.to_be_bytes()));
            span.varint(6, kind as u64);
            span.fixed64(7, after(start_ms));
            span.fixed64(8, after(total_ms));
            span.message(15, |status| {
                if let Some(cause) = record.cause {
                    status.bytes(2, record.detail.as_deref().unwrap_or(cause.meaning()));
                    status.varint(3, StatusCode::Error as u64);
                }
            });
            let is_remote = kind == SpanKind::Server && parent.is_some();
            span.fixed32(
                16,
                SAMPLED_AND_KNOWS_PARENT | if is_remote { PARENT_IS_REMOTE } else { 0 },
            );
        };

    let upstream_ms = record
        .timing
        .phases()
        .map(|(_, ms)| ms)
        .reduce(|sum, ms| sum + ms);
    if let Some(upstream_ms) = upstream_ms {
        out.message(SPAN, |span| {
            frame(
                span,
                SpanKind::Client,
                trace.client_span,
                Some(trace.server_span),
                total_ms - upstream_ms,
            );
            span.bytes(5, verb);
            client_attributes(record, method, Attributes(span));
        });
    }
    out.message(SPAN, |span| {
        frame(
            span,
            SpanKind::Server,
            trace.server_span,
            trace.parent.map(|(id, _)| id),
            0.0,
        );
        // A caller chooses the path freely, so only a configured name may be part of a span's.
        span.message(5, |name| {
            name.extend_from_slice(verb.as_bytes());
            let parts = record.webhook.iter().flat_map(|webhook| [" ", webhook]);
            parts.for_each(|part| name.extend_from_slice(part.as_bytes()));
        });
        server_attributes(record, method, Attributes(span));
    });
    1 + u64::from(upstream_ms.is_some())
}

/// An absent value adds nothing.
struct Attributes<'a>(&'a mut Vec<u8>);

impl Attributes<'_> {
    #[inline(always)]
    fn add<T>(&mut self, key: &str, value: Option<T>, write: impl FnOnce(&mut Vec<u8>, T)) {
        let Some(value) = value else { return };
        self.0.message(9, |pair| {
            pair.bytes(1, key);
            pair.message(2, |any| write(any, value));
        });
    }

    #[inline(always)]
    fn text(&mut self, key: &str, value: Option<&str>) {
        self.add(key, value, |any, text| any.bytes(1, text));
    }

    fn shown(&mut self, key: &str, value: Option<impl std::fmt::Display>) {
        self.add(key, value, |any, value| {
            any.message(1, |text| drop(write!(text, "{value}")))
        });
    }

    fn flag(&mut self, key: &str, value: Option<bool>) {
        self.add(key, value, |any, flag| any.varint(2, flag.into()));
    }

    #[inline(always)]
    fn whole(&mut self, key: &str, value: Option<i64>) {
        self.add(key, value, |any, number| any.varint(3, number as u64));
    }

    fn real(&mut self, key: &str, value: Option<f64>) {
        self.add(key, value, |any, number| any.fixed64(4, number.to_bits()));
    }

    fn list(&mut self, key: &str, items: impl ExactSizeIterator<Item = impl AsRef<[u8]>>) {
        self.add(key, (items.len() > 0).then_some(items), |any, items| {
            any.message(5, |array| {
                items.for_each(|item| array.message(1, |any| any.bytes(1, item)))
            });
        });
    }
}

fn client_attributes(record: &Record, method: Option<&str>, mut all: Attributes<'_>) {
    let (connection, target) = (&record.connection, record.trace.peer.as_deref());
    all.text("http.request.method", method);
    all.whole(
        "http.response.status_code",
        record.response.http_status.map(i64::from),
    );
    all.text("network.protocol.version", Some("1.1"));
    if let Some(target) = target {
        all.text("server.address", Some(&target.host));
        all.whole("server.port", Some(target.port.into()));
        all.shown(
            "url.full",
            Some(format_args!(
                "{}{}",
                target.origin,
                record.path.as_deref().unwrap_or("/")
            )),
        );
    }
    all.text("error.type", record.cause.map(|cause| cause.as_str()));
    all.flag("webhook_tap.connection.reused", connection.reused);
    all.real("webhook_tap.connection.idle_ms", connection.idle_ms);
    for (phase, ms) in record.timing.phases() {
        let key = match phase {
            Phase::Accept | Phase::Dns => "webhook_tap.timing.dns_ms",
            Phase::Connect => "webhook_tap.timing.connect_ms",
            Phase::Tls => "webhook_tap.timing.tls_ms",
            Phase::Send => "webhook_tap.timing.send_ms",
            Phase::Wait => "webhook_tap.timing.wait_ms",
            Phase::Receive => "webhook_tap.timing.receive_ms",
        };
        all.real(key, Some(ms));
    }
}

fn server_attributes(record: &Record, method: Option<&str>, mut all: Attributes<'_>) {
    let Record {
        request,
        response,
        connection,
        ..
    } = record;
    all.text("http.request.method", method);
    all.text("url.scheme", method.map(|_| "https"));
    all.text("url.path", record.path.as_deref());
    all.whole(
        "http.response.status_code",
        record.trace.status_sent.map(i64::from),
    );
    all.whole(
        "http.request.body.size",
        method.map(|_| request.bytes as i64),
    );
    all.whole(
        "http.response.body.size",
        response.http_status.map(|_| response.bytes as i64),
    );
    all.text("network.protocol.version", connection.http.as_deref());
    all.text("tls.protocol.version", connection.tls.as_deref());
    all.shown(
        "client.address",
        connection.caller.map(|caller| caller.ip()),
    );
    all.text("error.type", record.cause.map(|cause| cause.as_str()));

    all.text("admission.request.uid", request.uid.as_deref());
    all.text("admission.request.name", request.name.as_deref());
    all.text("admission.request.namespace", request.namespace.as_deref());
    all.text("admission.request.operation", request.operation.as_deref());
    all.flag("admission.request.dryrun", request.dry_run);
    all.text("admission.request.kind.kind", request.kind.as_deref());
    all.text("admission.request.user.name", request.user.as_deref());
    let decided = matches!(
        record.outcome,
        Outcome::Allowed | Outcome::Patched | Outcome::Denied
    );
    all.flag(
        "admission.response.allowed",
        decided.then_some(record.outcome != Outcome::Denied),
    );
    all.whole(
        "admission.response.result.code",
        response.code.map(i64::from),
    );
    all.text(
        "admission.response.result.message",
        response.message.as_deref(),
    );
    all.list("admission.response.warnings", response.warnings.iter());

    all.text("webhook_tap.webhook", record.webhook.as_deref());
    all.text("webhook_tap.configuration", record.configuration.as_deref());
    all.text(
        "webhook_tap.type",
        record.webhook_type.map(|kind| kind.as_str()),
    );
    all.text("webhook_tap.outcome", Some(record.outcome.as_str()));
    all.text("webhook_tap.effect", Some(record.effect.as_str()));
    all.text(
        "webhook_tap.detail",
        record.detail.as_deref().filter(|_| record.cause.is_none()),
    );
    all.text(
        "webhook_tap.phase",
        record.phase.map(|phase| phase.as_str()),
    );
    all.whole(
        "webhook_tap.repeats",
        record.repeats.map(|count| count as i64),
    );
    all.whole(
        "webhook_tap.budget_ms",
        record.timing.budget_ms.map(|ms| ms as i64),
    );
    all.list(
        "webhook_tap.notes",
        record.notes.iter().map(|note| note.as_str()),
    );
    all.list(
        "webhook_tap.patch",
        response
            .patch
            .iter()
            .map(|step| format!("{} {}", step.op, step.path)),
    );
}
