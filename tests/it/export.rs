//! OTLP: what is exported, how it is set up, and what a sick collector costs.

use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use serde_json::json;

use crate::support::collector::{Collector, HANG, attribute, hex};
use crate::support::http::{Message, post};
use crate::support::pki::{CA, SERVING};
use crate::support::proxy::{Builder, Proxy};
use crate::support::webhook::{Act, Webhook, allow, respond};
use crate::support::{assert_contains, free_ports, sample, wait_until};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

fn by_path(request: &Message) -> Vec<Act> {
    match request.second_word() {
        "/deny" => vec![respond(
            request,
            json!({"allowed": false, "status": {"code": 403, "message": "no"}}),
        )],
        "/crash" => vec![Act::Close],
        _ => allow(request),
    }
}

fn exporting(webhook: &Webhook, endpoint: &str) -> Builder {
    Proxy::to(&webhook.url()).env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
}

/// A call under a parent that is not sampled, as an apiserver with tracing at rate 0 sends.
fn call(proxy: &Proxy, path: &str) -> u16 {
    let context = format!("\r\nTraceparent: 00-{TRACE}-{PARENT}-00\r\nTracestate: vendor=1");
    proxy
        .client()
        .exchange(&post(path, &context, &sample("configmap-create")))
        .status()
}

#[test]
fn each_process_has_an_instance_id_unless_the_user_gives_one() {
    let webhook = Webhook::start(by_path);
    let id_with = |attributes: &str| {
        let collector = Collector::start();
        let builder = exporting(&webhook, &collector.url);
        let mut proxy = builder.env("OTEL_RESOURCE_ATTRIBUTES", attributes).start();
        call(&proxy, "/");
        proxy.finish();
        let resource = collector.traces()[0].resource_spans[0].resource.clone();
        attribute(&resource.unwrap().attributes, "service.instance.id").unwrap()
    };
    assert_ne!(id_with("team=a"), id_with("team=a"));
    // The chart puts the user's attributes after its own.
    assert_eq!(
        id_with("service.instance.id=uid, service.instance.id=mine"),
        "mine"
    );
}

#[test]
fn resource_attributes_are_percent_decoded_once_and_the_service_name_is_not() {
    let (webhook, collector) = (Webhook::start(by_path), Collector::start());
    let attributes = "team = a%2Cb%3Dc%20 ,k%3Dey=%C3%A9+%2541,bad=%FF,no-pair,share=5%,\
                      service.name=loses,service.version=mine";
    let mut proxy = exporting(&webhook, &collector.url)
        .env("OTEL_RESOURCE_ATTRIBUTES", attributes)
        .env("OTEL_SERVICE_NAME", "a%20b")
        .start();
    call(&proxy, "/");
    proxy.finish();
    let resource = collector.traces()[0].resource_spans[0].resource.clone();
    let exported = resource.unwrap().attributes;
    for (key, value) in [
        ("team", Some("a,b=c ")),
        ("k=ey", Some("é+%41")),
        ("k%3Dey", None),
        ("bad", None),
        ("share", Some("5%")),
        ("service.name", Some("a%20b")),
        ("service.version", Some("mine")),
        ("telemetry.sdk.language", Some("rust")),
    ] {
        assert_eq!(attribute(&exported, key).as_deref(), value, "{key}");
    }
    for position in [3, 4] {
        let warning = format!("ignoring entry {position} of OTEL_RESOURCE_ATTRIBUTES");
        proxy.process.stderr.wait_for(&warning);
    }
}

#[test]
fn the_callers_trace_runs_through_both_spans_to_the_webhook() {
    let (webhook, collector) = (Webhook::start(by_path), Collector::start());
    let mut proxy = exporting(&webhook, &collector.url)
        .env("OTEL_RESOURCE_ATTRIBUTES", "k8s.pod.name=p1")
        .start();
    call(&proxy, "/deny");
    call(&proxy, "/crash");
    assert_eq!(proxy.finish()[0]["trace_id"], TRACE);

    let [denied, crashed] = &collector.calls()[..] else {
        panic!("{:?}", collector.calls())
    };
    let client = collector
        .spans()
        .into_iter()
        .find(|span| span.parent_span_id == denied.span_id)
        .unwrap();
    assert_eq!(
        (
            hex(&denied.trace_id),
            hex(&denied.parent_span_id),
            denied.trace_state.as_str()
        ),
        (TRACE.into(), PARENT.into(), "vendor=1")
    );
    assert_eq!(
        webhook.requests()[0].header("traceparent").unwrap(),
        format!("00-{TRACE}-{}-01", hex(&client.span_id))
    );
    assert!(
        denied.start_time_unix_nano <= client.start_time_unix_nano
            && client.end_time_unix_nano <= denied.end_time_unix_nano
    );
    for (key, value) in [
        ("admission.request.operation", "CREATE"),
        ("admission.request.kind.kind", "ConfigMap"),
        ("admission.request.namespace", "default"),
        ("admission.request.user.name", "admin"),
        ("admission.request.dryrun", "false"),
        ("admission.response.allowed", "false"),
        ("admission.response.result.code", "403"),
        ("admission.response.result.message", "no"),
        ("http.request.method", "POST"),
        ("http.response.status_code", "200"),
        ("url.path", "/deny"),
        ("tls.protocol.version", "1.3"),
    ] {
        assert_eq!(
            attribute(&denied.attributes, key).as_deref(),
            Some(value),
            "{key}"
        );
    }
    assert_eq!(denied.status.as_ref().unwrap().code(), StatusCode::Unset);
    assert_eq!(crashed.status.as_ref().unwrap().code(), StatusCode::Error);
    assert_eq!(
        attribute(&crashed.attributes, "error.type").unwrap(),
        "eof_before_response"
    );
    let resource = collector
        .traces()
        .remove(0)
        .resource_spans
        .remove(0)
        .resource
        .unwrap()
        .attributes;
    assert_eq!(
        ["service.name", "k8s.pod.name"].map(|key| attribute(&resource, key).unwrap()),
        ["webhook-tap", "p1"]
    );
}

#[test]
fn a_sampler_thins_out_only_calls_that_went_well_and_fast() {
    let webhook = Webhook::start(by_path);
    for (sampler, slow, expected) in [
        ("always_on", "1h", &["/", "/deny", "/crash"][..]),
        ("traceidratio", "1h", &["/deny", "/crash"]),
        ("parentbased_always_on", "1h", &["/deny", "/crash"]),
        ("traceidratio", "1us", &["/", "/deny", "/crash"]),
        ("always_off", "1us", &[]),
    ] {
        let collector = Collector::start();
        let builder = exporting(&webhook, &collector.url)
            .env("OTEL_TRACES_SAMPLER", sampler)
            .env("OTEL_TRACES_SAMPLER_ARG", "0.01");
        let mut proxy = builder.args(&["--slow-call", slow]).start();
        assert_eq!(
            ["/", "/deny", "/crash"].map(|path| call(&proxy, path)),
            [200, 200, 502]
        );
        assert_eq!(proxy.finish().len(), 3);
        let paths: Vec<_> = collector
            .calls()
            .iter()
            .map(|span| attribute(&span.attributes, "url.path").unwrap())
            .collect();
        assert_eq!(paths, expected, "{sampler}");
    }
}

#[test]
fn both_protocols_take_mutual_tls_headers_and_gzip() {
    let webhook = Webhook::start(allow);
    for protocol in ["grpc", "http/protobuf"] {
        let collector = Collector::on(
            0,
            protocol == "grpc",
            Some(SERVING.server_with(rustls::ALL_VERSIONS, Some(&CA))),
        );
        let mut builder = exporting(&webhook, &collector.url);
        for (suffix, value) in [
            ("PROTOCOL", protocol),
            ("CERTIFICATE", "ca.crt"),
            ("CLIENT_CERTIFICATE", "tls.crt"),
            ("CLIENT_KEY", "tls.key"),
            ("HEADERS", "authorization=Bearer%20abc==, x-team=a"),
            ("COMPRESSION", "gzip"),
        ] {
            builder = builder.env(&format!("OTEL_EXPORTER_OTLP_{suffix}"), value);
        }
        let mut proxy = builder.start();
        call(&proxy, "/");
        proxy.finish();
        assert_eq!(
            collector.calls().len(),
            1,
            "{}",
            proxy.process.stderr.text()
        );
        assert!(
            collector
                .metric_names()
                .contains(&"webhook_tap_calls_total".into())
        );
        for export in collector.exports("") {
            assert!(export.was_gzip);
            assert_eq!(
                [&export.headers["authorization"], &export.headers["x-team"]],
                ["Bearer abc==", "a"]
            );
        }
    }
}

#[test]
fn an_untrusted_collector_gets_nothing_and_the_reason_is_given() {
    let (webhook, collector) = (
        Webhook::start(allow),
        Collector::on(0, false, Some(SERVING.server())),
    );
    let proxy = exporting(&webhook, &collector.url).start();
    assert_contains(
        proxy.process.stderr.wait_for("cannot export"),
        &["issued by \"CN=test CA\""],
    );
    assert!(collector.exports("").is_empty());
}

#[test]
fn export_can_be_switched_off() {
    let webhook = Webhook::start(allow);
    for (name, value, metrics) in [
        ("OTEL_SDK_DISABLED", "true", false),
        ("OTEL_TRACES_EXPORTER", "none", true),
    ] {
        let collector = Collector::start();
        let mut proxy = exporting(&webhook, &collector.url)
            .env(name, value)
            .env("OTEL_PROPAGATORS", "none")
            .start();
        call(&proxy, "/");
        proxy.finish();
        assert_eq!(
            (
                collector.spans().len(),
                !collector.metric_names().is_empty()
            ),
            (0, metrics)
        );
        assert_eq!(
            webhook
                .requests()
                .pop()
                .unwrap()
                .header("traceparent")
                .unwrap(),
            format!("00-{TRACE}-{PARENT}-00")
        );
    }
}

fn eager(builder: Builder) -> Builder {
    builder
        .env("OTEL_BSP_SCHEDULE_DELAY", "20")
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "300")
        .env("OTEL_METRIC_EXPORT_INTERVAL", "200")
}

fn wait_for_dropped_spans(proxy: &Proxy, count: f64) {
    wait_until("the lost spans are counted", || {
        proxy.metric("webhook_tap_dropped_total", &["\"spans\""]) == count
    });
}

#[test]
fn a_collector_that_is_down_is_said_once_and_counted_and_export_resumes() {
    let webhook = Webhook::start(allow);
    for protocol in ["grpc", "http/protobuf"] {
        let port = free_ports(1);
        let proxy = eager(exporting(&webhook, &format!("http://127.0.0.1:{port}")))
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .start();
        for round in 1..=3 {
            assert_eq!(call(&proxy, "/"), 200);
            // Two for each call, and the start-up span.
            wait_for_dropped_spans(&proxy, f64::from(2 * round + 1));
        }
        assert_contains(
            proxy.process.stderr.wait_for("cannot export"),
            &["Connection refused"],
        );
        assert_eq!(proxy.process.stderr.text().matches("warning").count(), 1);

        let collector = Collector::on(port, protocol == "grpc", None);
        wait_until("export resumes", || {
            call(&proxy, "/") == 200 && !collector.calls().is_empty()
        });
    }
}

#[test]
fn a_collector_that_hangs_or_throttles_costs_spans_and_never_a_call_or_the_exit() {
    let webhook = Webhook::start(allow);
    for status in [HANG, 429] {
        let collector = Collector::start();
        collector.answer_with(status);
        let proxy = eager(exporting(&webhook, &collector.url))
            .env("OTEL_BSP_MAX_QUEUE_SIZE", "8")
            .start();
        assert!((0..30).all(|_| call(&proxy, "/") == 200));
        wait_for_dropped_spans(&proxy, 61.0);
        collector.answer_with(200);
        wait_until("export resumes", || {
            call(&proxy, "/") == 200 && !collector.calls().is_empty()
        });
    }
    let collector = Collector::start();
    collector.answer_with(HANG);
    let mut proxy = exporting(&webhook, &collector.url)
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")
        .start();
    call(&proxy, "/");
    assert_eq!(proxy.finish().len(), 1);
    assert_contains(proxy.process.stderr.text(), &["dropped spans: 3"]);
}
