//! A span's route, and the phases on its timeline.

use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::{Value, json};

use crate::support::collector::{Collector, attribute};
use crate::support::http::{get_plain, post};
use crate::support::proxy::Proxy;
use crate::support::sample;
use crate::support::webhook::{Act, Webhook, allow, respond};

/// The server span and the record of a call to each path, and then of a failed handshake.
fn calls_to(paths: &[&str], flags: &[&str]) -> Vec<(Span, Value)> {
    let webhook = Webhook::start(|request| match request.second_word() {
        "/crash" => vec![Act::Close],
        "/deny" => vec![respond(request, json!({"allowed": false}))],
        _ => allow(request),
    });
    let collector = Collector::start();
    let mut proxy = Proxy::to(&webhook.url())
        .args(flags)
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .start();
    for (index, path) in paths.iter().enumerate() {
        let request = post(path, "", &sample("configmap-create"));
        proxy.client().exchange(&request);
        proxy.record(index);
    }
    get_plain(proxy.port, "/");
    proxy.record(paths.len());
    let records = proxy.finish();
    collector.calls().into_iter().zip(records).collect()
}

fn event_names(span: &Span) -> Vec<&str> {
    span.events.iter().map(|event| &*event.name).collect()
}

#[test]
fn of_quick_calls_only_a_failed_one_has_events_and_they_end_where_it_stopped() {
    let calls = calls_to(&["/crash", "/", "/deny"], &["--slow-call", "60s"]);
    let names: Vec<_> = calls.iter().map(|(span, _)| event_names(span)).collect();
    let crashed = vec!["accept", "connect", "tls", "send", "wait"];
    assert_eq!(names, [crashed, vec![], vec![], vec!["accept"]]);
}

#[test]
fn a_slow_calls_events_fill_its_span_with_the_records_phases() {
    let (span, record) = &calls_to(&["/"], &["--slow-call", "0s"])[0];
    let phases = ["accept", "connect", "tls", "send", "wait", "receive"];
    assert_eq!(event_names(span), phases, "{record}");
    let mut reached = span.start_time_unix_nano;
    for event in &span.events {
        assert!(event.time_unix_nano.abs_diff(reached) < 100, "{span:?}");
        let ms = attribute(&event.attributes, "webhook_tap.duration_ms").unwrap();
        let ms: f64 = ms.parse().unwrap();
        if event.name != "accept" {
            let recorded = &record["timing"][format!("{}_ms", event.name)];
            assert!((recorded.as_f64().unwrap() - ms).abs() < 1e-6, "{record}");
        }
        reached += (ms * 1e6).round() as u64;
    }
    assert!(span.end_time_unix_nano.abs_diff(reached) < 100, "{span:?}");
}

#[test]
fn the_route_is_a_configured_path_and_never_the_callers_own() {
    let flags = [
        "--webhook=name=a,path=/validate",
        "--webhook=name=b,path=/",
        "--webhook=name=the-rest",
    ];
    let calls = calls_to(&["/validate//?timeout=30s", "/", "/made-up"], &flags);
    let routes = calls
        .iter()
        .map(|(span, _)| attribute(&span.attributes, "http.route"));
    assert_eq!(
        routes.into_iter().collect::<Value>(),
        json!(["/validate", "/", null, null])
    );
}
