//! Spans in rotel, a real collector.

use std::collections::HashMap;
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use super::backends::Backend;
use crate::support::apiserver::{Apiserver, by_service, webhook};
use crate::support::pki::CA;
use crate::support::process::Process;
use crate::support::proxy::Proxy;
use crate::support::{free_ports, loopback, sample, wait_until};

struct Rotel {
    grpc_port: u16,
    process: Process,
}

type Span = HashMap<String, String>;

impl Rotel {
    fn start() -> Self {
        let grpc_port = free_ports(2);
        let mut command = Command::new("rotel-agent");
        command.args([
            "start",
            "--exporter",
            "blackhole",
            "--debug-log",
            "traces",
            "--debug-log-verbosity",
            "detailed",
        ]);
        for (flag, port) in [
            ("--otlp-grpc-endpoint", grpc_port),
            ("--otlp-http-endpoint", grpc_port + 1),
        ] {
            command.args([flag, &loopback(port).to_string()]);
        }
        let process = Process::start(&mut command);
        wait_until("rotel listens", || {
            (0..2).all(|offset| TcpStream::connect(loopback(grpc_port + offset)).is_ok())
        });
        Self { grpc_port, process }
    }

    /// The first span with this field, as rotel prints them.
    fn span(&self, key: &str, value: &str) -> Span {
        let fields = |text: &str| -> Span {
            let pairs = text
                .lines()
                .take_while(|line| !line.starts_with("Resource"))
                .filter_map(|line| line.split_once(':'));
            let pairs = pairs.map(|(key, value)| {
                (
                    key.trim().trim_start_matches("-> ").into(),
                    value.trim().into(),
                )
            });
            pairs.collect::<Vec<_>>().into_iter().rev().collect()
        };
        let find = || {
            self.process
                .stdout
                .text()
                .split("\nSpan #")
                .filter(|text| text.contains(value))
                .map(fields)
                .find(|span| span.get(key).is_some_and(|found| found == value))
        };
        wait_until(&format!("rotel has a span whose {key} is {value}"), || {
            find().is_some_and(|span| span.contains_key("Status code"))
        });
        find().unwrap()
    }
}

#[test]
#[ignore = "needs rotel and OPA: run scripts/test"]
fn spans_arrive_over_both_protocols_with_and_without_gzip() {
    let opa = Backend::opa();
    for (protocol, offset, compression) in [
        ("grpc", 0, "none"),
        ("grpc", 0, "gzip"),
        ("http/protobuf", 1, "none"),
        ("http/protobuf", 1, "gzip"),
    ] {
        let rotel = Rotel::start();
        let mut proxy = Proxy::to(&opa.url())
            .env(
                "OTEL_EXPORTER_OTLP_ENDPOINT",
                &format!("http://{}", loopback(rotel.grpc_port + offset)),
            )
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
            .start();
        proxy.client().exchange(&crate::support::http::post(
            "/",
            "",
            &sample("configmap-create"),
        ));
        let record = proxy.finish().remove(0);
        assert!(
            !proxy.process.stderr.text().contains("warning"),
            "{}",
            proxy.process.stderr.text()
        );

        let server = rotel.span("webhook_tap.outcome", "Str(allowed)");
        assert_eq!(server["Trace ID"], record["trace_id"].as_str().unwrap());
        assert_eq!(
            rotel.span("Parent ID", &server["ID"])["Kind"],
            "SPAN_KIND_CLIENT"
        );
        assert_eq!(rotel.span("Name", "start-up")["Kind"], "SPAN_KIND_INTERNAL");
    }
}

#[test]
#[ignore = "needs kube-apiserver, rotel and OPA: run scripts/test"]
fn our_spans_sit_under_the_apiservers_own() {
    let (rotel, opa, folder) = (
        Rotel::start(),
        Backend::opa(),
        tempfile::TempDir::new().unwrap(),
    );
    let config = json!({
        "apiVersion": "apiserver.config.k8s.io/v1beta1", "kind": "TracingConfiguration",
        "endpoint": loopback(rotel.grpc_port), "samplingRatePerMillion": 1_000_000,
    });
    let path = folder.path().join("tracing.json");
    std::fs::write(&path, config.to_string()).unwrap();
    let apiserver = Apiserver::start(&["--tracing-config-file", path.to_str().unwrap()]);
    let endpoint = format!("http://{}", loopback(rotel.grpc_port + 1));
    let proxy = Proxy::to(&opa.url())
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)
        .start();
    apiserver.register(
        "validating",
        "opa",
        vec![webhook("opa", by_service(proxy.port, "/", &CA.chain))],
    );
    assert_eq!(apiserver.dry_run("opa", json!({})).status(), 201);

    let ours = rotel.span("webhook_tap.outcome", "Str(allowed)");
    let http_client = rotel.span("ID", &ours["Parent ID"]);
    let call = rotel.span("ID", &http_client["Parent ID"]);
    assert_eq!(call["Name"], "Call validating webhook");
    assert_eq!(
        (&call["Trace ID"], &call["UID"]),
        (&ours["Trace ID"], &ours["admission.request.uid"])
    );
}
