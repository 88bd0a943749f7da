//! What a running proxy gives out: records, routes, metrics and spans.

use opentelemetry_proto::tonic::common::v1::KeyValue;
use serde_json::{Value, json};

use super::{assert_kept, fields, json_lines, released};
use crate::support::collector::{Collector, attribute};
use crate::support::http::{Client, Message, get_plain, post};
use crate::support::pki::{self, CA, SERVING};
use crate::support::process::{run, webhook_tap};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow, respond};
use crate::support::{SERVICE, sample, wait_until};

fn by_path(request: &Message) -> Vec<Act> {
    match request.second_word().split('?').next().unwrap() {
        "/warn" => vec![respond(
            request,
            json!({"allowed": true, "warnings": ["w"]}),
        )],
        "/no-verdict" => vec![respond(request, json!({}))],
        "/crash" => vec![Act::Close],
        _ => allow(request),
    }
}

/// Between them and the demo, these calls fill in every field and attribute that a proxy can.
fn make_every_kind_of_call(proxy: &Proxy) {
    for (path, review) in [
        ("/warn?timeout=30s", "configmap-create"),
        ("/no-verdict", "configmap-create"),
        ("/crash", "configmap-create"),
        ("/convert", "conversion-review"),
    ] {
        proxy.client().exchange(&post(path, "", &sample(review)));
    }
    // Enough failed handshakes to be summed up.
    for _ in 0..30 {
        get_plain(proxy.port, "/");
    }
}

fn keys(attributes: &[KeyValue]) -> Vec<String> {
    attributes.iter().map(|pair| pair.key.clone()).collect()
}

#[test]
fn records_and_spans_keep_their_fields() {
    let (webhook, collector) = (Webhook::start(by_path), Collector::start());
    let mut proxy = Proxy::to(&format!("https://localhost:{}", webhook.port))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .start();
    make_every_kind_of_call(&proxy);
    let mut records = proxy.finish();
    let demo = run(webhook_tap()
        .args(["demo", "--once"])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url));
    records.extend(json_lines(&demo));
    assert_kept("fields of a record", records.iter().flat_map(fields));

    let attributes = collector.spans().into_iter().flat_map(|span| {
        let (kind, keys) = (span.kind(), keys(&span.attributes));
        keys.into_iter().map(move |key| format!("{kind:?} {key}"))
    });
    assert_kept("span attributes", attributes);
}

#[test]
fn the_admin_port_keeps_its_routes() {
    let webhook = Webhook::start(allow);
    let proxy = Proxy::to(&webhook.url()).start();
    for path in released("routes of the admin port") {
        assert_eq!(proxy.admin(path).status(), 200, "{path}");
    }
}

/// A line of Prometheus text as its name, and that with each label. A label whose values are
/// listed nowhere else comes with its value.
fn names_in_series(line: &str) -> Vec<String> {
    let (series, _) = line.rsplit_once(' ').unwrap();
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let labels = labels.trim_end_matches('}').split(',');
    let labelled = labels.filter_map(|label| match label.split_once('=')? {
        ("what" | "certificate", _) => Some(format!("{name} {label}")),
        (key, _) => Some(format!("{name} {key}")),
    });
    labelled.chain([name.to_owned()]).collect()
}

#[test]
fn metrics_keep_their_names_and_labels_over_both_routes() {
    let (webhook, collector) = (Webhook::start(allow), Collector::start());
    let proxy = Proxy::to(&webhook.url())
        .args(&["--client-ca", "ca.crt", "--webhook", "name=a.example.com"])
        .args(&[
            "--upstream-client-cert",
            "tls.crt",
            "--upstream-client-key",
            "tls.key",
        ])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .env("OTEL_METRIC_EXPORT_INTERVAL", "100")
        .start();
    let caller = pki::client(&CA.chain, Some(&SERVING));
    let mut client = Client::open(proxy.port, SERVICE, caller).unwrap();
    client.exchange(&post("/?timeout=30s", "", &sample("configmap-create")));
    proxy.record(0);

    let page = proxy.admin("/metrics").text();
    let series = page.lines().filter(|line| !line.starts_with('#'));
    assert_kept("metrics", series.flat_map(names_in_series));

    // The second export from now was surely gathered after the call.
    let exports = collector.exports("metrics").len();
    wait_until("metrics are exported at the interval given", || {
        collector.exports("metrics").len() >= exports + 2
    });
    assert_kept("metrics over OTLP", collector.metric_names());

    // A collector appends a unit to a name that lacks it, unless the unit is in braces.
    for metric in collector.metrics() {
        let suffix = match metric.unit.as_str() {
            "s" => "_seconds",
            "1" => "_ratio",
            "{call}" | "{connection}" | "{item}" => "_total",
            other => panic!("{} has the unit {other:?}", metric.name),
        };
        assert!(metric.name.ends_with(suffix), "{}", metric.name);
    }
}

#[test]
fn the_variables_that_any_value_suits_take_effect() {
    let (webhook, collector) = (Webhook::start(allow), Collector::start());
    let mut proxy = Proxy::to(&webhook.url())
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .env("OTEL_SERVICE_NAME", "named")
        .env("OTEL_RESOURCE_ATTRIBUTES", "team=platform")
        .env("OTEL_PROPAGATORS", "none")
        .start();
    proxy.client().review(&sample("configmap-create"));
    proxy.finish();
    assert_eq!(webhook.requests()[0].header("traceparent"), None);
    let resource = collector
        .traces()
        .remove(0)
        .resource_spans
        .remove(0)
        .resource;
    let attributes = resource.unwrap().attributes;
    let given = ["service.name", "team"].map(|key| attribute(&attributes, key));
    assert_eq!(Value::from(given.to_vec()), json!(["named", "platform"]));
}
