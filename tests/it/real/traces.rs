//! Spans in rotel, a real collector.

use std::collections::HashMap;
use std::net::TcpStream;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use super::backends::Backend;
use crate::support::apiserver::{Apiserver, by_service, webhook};
use crate::support::http::{Message, get_plain, post, with_length};
use crate::support::pki::CA;
use crate::support::process::Process;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, OK_JSON, Webhook, allow, respond};
use crate::support::{free_ports, loopback, sample, wait_until};

const TRACEPARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00";

/// A running Rotel, which is a real OTLP collector.
pub struct Rotel {
    pub grpc_port: u16,
    process: Process,
}

type Span = HashMap<String, String>;

impl Rotel {
    pub fn start() -> Self {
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
    pub fn span(&self, key: &str, value: &str) -> Span {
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

    /// Stops rotel once it has this many spans, and returns them without what differs between runs.
    fn stable_spans(mut self, count: usize) -> String {
        let output = self.process.stdout.clone();
        wait_until("rotel has every span", || {
            output.text().matches("\nSpan #").count() >= count
        });
        self.process.signal(Signal::TERM);
        self.process.exit_code();
        let text = output.text();
        let spans = text.split("\nSpan #").skip(1).map(|span| {
            // A span ends where rotel begins a new batch, or a coloured line of its own log.
            let is_own = |line: &&str| !line.starts_with(['R', '\x1b']) && !line.is_empty();
            let lines = span.lines().skip(1).take_while(is_own);
            // The first release had no events and no route.
            let lines = lines.take_while(|line| line.trim() != "Events:");
            let lines = lines.filter(|line| !line.contains("http.route"));
            lines.map(stable_line).collect::<String>()
        });
        let mut calls: Vec<_> = spans.filter(|span| !span.contains("start-up")).collect();
        calls.sort();
        calls.join("\n")
    }
}

/// Ports, times and random IDs become `*`.
fn stable_line(line: &str) -> String {
    let (key, value) = line.split_once(':').unwrap_or((line, ""));
    let (key, value) = (key.trim().trim_start_matches("-> "), value.trim());
    let is_random_id = key.ends_with("ID") && !value.is_empty() && !TRACEPARENT.contains(value);
    let is_time = key.ends_with(" time") || value.starts_with("Double");
    let value = if is_random_id || is_time || key == "server.port" {
        "*"
    } else {
        value
    };
    let line = format!("{key}: {value}");
    let varying = regex::Regex::new(r"127\.0\.0\.1:\d+|[\d.]+ (µs|ms|s)\b").unwrap();
    varying.replace_all(line.trim_end(), "*").into_owned() + "\n"
}

fn by_path(request: &Message) -> Vec<Act> {
    let answer = |response| vec![respond(request, response)];
    // [{"op":"add","path":"/data/a","value":"b"}]
    let patch = "W3sib3AiOiJhZGQiLCJwYXRoIjoiL2RhdGEvYSIsInZhbHVlIjoiYiJ9XQ==";
    match request.second_word() {
        "/deny" => answer(
            json!({"allowed": false, "status": {"code": 403, "message": "nö"}, "warnings": ["a", "b"]}),
        ),
        "/patch" => answer(json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})),
        "/crash" => vec![Act::Close],
        "/other" => vec![Act::Send(with_length(OK_JSON, b"{}"))],
        _ => allow(request),
    }
}

/// The sample is what rotel printed for the same calls through the first release.
#[test]
#[ignore = "needs rotel: run scripts/test"]
fn both_protocols_carry_the_spans_that_were_released() {
    let webhook = Webhook::start(by_path);
    let context = format!("\r\nTraceparent: {TRACEPARENT}\r\nTracestate: vendor=1");
    let review = sample("configmap-create");
    for (protocol, offset) in [("grpc", 0), ("http/protobuf", 1)] {
        let rotel = Rotel::start();
        let endpoint = format!("http://{}", loopback(rotel.grpc_port + offset));
        let mut proxy = Proxy::to(&webhook.url())
            .args(&[
                "--webhook",
                "name=a.example.com,path=/patch,type=mutating,configuration=c",
            ])
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .start();
        for request in [
            post("/?timeout=30s", "", &review),
            post("/deny", &context, &review),
            post("/patch", &context, &review),
            with_length("PURGE /other HTTP/1.1\r\nHost: a", b""),
            post("/crash", &context, &review),
        ] {
            proxy.client().exchange(&request);
        }
        get_plain(proxy.port, "/");
        proxy.finish();
        // Two for each call, one for the failed handshake, and the start-up span.
        let spans = rotel.stable_spans(12);
        let released = include_str!("../../samples/spans/rotel.txt");
        assert!(spans == released, "over {protocol}:\n{spans}");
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
        proxy
            .client()
            .exchange(&post("/", "", &sample("configmap-create")));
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
