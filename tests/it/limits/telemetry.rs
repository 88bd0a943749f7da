//! Outputs that take nothing. Each stays stuck for good while calls go on, so a call that
//! waited for it would never end.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rustix::process::Resource;
use serde_json::{Value, json};

use super::{cap, capped, dropped, set_limit};
use crate::support::collector::{Collector, HANG};
use crate::support::process::{Output, Process};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Webhook, allow, respond};
use crate::support::{assert_contains, free_ports, sample, wait_until};

/// With the longest records there are, this many overflow every queue.
const CALLS: usize = 700;

fn wordy_webhook() -> Webhook {
    Webhook::start(|request| {
        vec![respond(
            request,
            json!({"allowed": true, "warnings": vec!["w".repeat(1024); 16]}),
        )]
    })
}

fn call(proxy: &Proxy, count: usize) {
    let (mut client, review) = (proxy.client(), sample("configmap-create"));
    assert!((0..count).all(|_| client.review(&review).status() == 200));
}

#[test]
fn with_a_sick_collector_each_span_is_exported_or_counted_and_export_resumes() {
    let webhook = wordy_webhook();
    for status in [None, Some(HANG), Some(429)] {
        let port = free_ports(1);
        let collector = status.map(|status| (Collector::on(port, false, None), status));
        collector
            .iter()
            .for_each(|(collector, status)| collector.answer_with(*status));
        let builder = Proxy::to(&webhook.url()).env(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            &format!("http://127.0.0.1:{port}"),
        );
        let timeout = if status == Some(HANG) {
            "600000"
        } else {
            "1000"
        };
        let proxy = capped(
            builder
                .env("OTEL_EXPORTER_OTLP_TIMEOUT", timeout)
                .env("OTEL_BSP_SCHEDULE_DELAY", "20"),
        );
        call(&proxy, CALLS);
        wait_until("a loss is counted", || dropped(&proxy, "spans") > 0);

        let collector = collector.map_or_else(
            || Collector::on(port, false, None),
            |(collector, _)| collector,
        );
        collector.answer_with(200);
        // Two for each call, and the start-up span.
        let is_settled =
            |calls| collector.spans().len() + dropped(&proxy, "spans") == 2 * calls + 1;
        wait_until("every span is accounted for", || is_settled(CALLS));
        let lost = dropped(&proxy, "spans");
        call(&proxy, 10);
        wait_until("export resumes", || is_settled(CALLS + 10));
        assert_eq!(dropped(&proxy, "spans"), lost);
    }
}

#[test]
fn a_collector_that_asks_for_a_pause_gets_it_and_the_spans_wait() {
    let webhook = Webhook::start(allow);
    for (protocol, why) in [
        ("grpc", "gRPC status Unavailable: busy"),
        ("http/protobuf", "it answered HTTP 503"),
    ] {
        let collector = Collector::on(0, protocol == "grpc", None);
        collector.answer_with(503);
        let builder = Proxy::to(&webhook.url())
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        let mut proxy = capped(builder.env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1"));
        wait_until("the start-up span is given up", || {
            dropped(&proxy, "spans") == 1
        });
        for index in 0..5 {
            call(&proxy, 1);
            proxy.record(index);
        }
        collector.answer_with(200);
        proxy.finish();
        assert_eq!((collector.refusals(), collector.calls().len()), (1, 5));
        assert_contains(proxy.process.stderr.text(), &[why]);
    }
}

#[test]
fn a_batch_is_tried_four_times_unless_the_refusal_is_final() {
    let webhook = Webhook::start(allow);
    for (status, tries) in [(429, 4), (502, 4), (400, 1)] {
        let collector = Collector::start();
        collector.answer_with(status);
        let builder = Proxy::to(&webhook.url()).env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
        let proxy = capped(builder.env("OTEL_BSP_SCHEDULE_DELAY", "20"));
        wait_until("the start-up span is given up", || {
            dropped(&proxy, "spans") == 1
        });
        assert_eq!(collector.refusals(), tries, "{status}");
    }
}

#[test]
fn no_request_is_over_a_mebibyte_and_no_queue_size_takes_all_memory() {
    let (webhook, collector) = (wordy_webhook(), Collector::start());
    let builder = Proxy::to(&webhook.url())
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .env("OTEL_BSP_MAX_QUEUE_SIZE", "4000000000")
        .env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "4000000000")
        .env("OTEL_BSP_SCHEDULE_DELAY", "600000");
    let mut proxy = capped(builder);
    call(&proxy, 200);
    proxy.record(199);
    proxy.finish();
    assert_eq!(collector.calls().len(), 200);
    let requests = collector.exports("trace");
    assert!(requests.iter().all(|request| request.body.len() < 1 << 20));
}

#[test]
fn spans_that_the_collector_rejects_in_a_200_are_counted() {
    let webhook = Webhook::start(allow);
    for protocol in ["grpc", "http/protobuf"] {
        let collector = Collector::on(0, protocol == "grpc", None);
        collector.reject_spans(2);
        let builder = Proxy::to(&webhook.url()).env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
        let mut proxy = capped(
            builder
                .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
                .env("OTEL_BSP_SCHEDULE_DELAY", "600000"),
        );
        call(&proxy, 3);
        proxy.finish();
        assert_contains(
            proxy.process.stderr.text(),
            &["too old", "dropped spans: 2"],
        );
    }
}

#[test]
fn with_stdout_unread_each_line_is_written_or_counted_and_the_log_resumes() {
    let (webhook, (reader, writer)) = (wordy_webhook(), std::io::pipe().unwrap());
    let mut builder = Proxy::to(&webhook.url());
    let process = Process::start_with(builder.command.stdin(Stdio::null()).stdout(writer));
    let proxy = cap(builder.attach(process));
    call(&proxy, CALLS);
    proxy.process.stderr.wait_for("nothing is reading the log");

    let log = Output::default();
    log.gather(reader);
    let is_settled = |calls| log.text().lines().count() + dropped(&proxy, "log_lines") == calls;
    wait_until("every line is accounted for", || is_settled(CALLS));
    let lost = dropped(&proxy, "log_lines");
    call(&proxy, 10);
    wait_until("the log resumes", || is_settled(CALLS + 10));
    assert!(lost > 0 && dropped(&proxy, "log_lines") == lost);
}

#[test]
fn a_full_disk_costs_log_lines_and_captured_calls_but_no_call() {
    let webhook = Webhook::start(allow);
    let proxy = capped(Proxy::to(&webhook.url()).args(&["--log", "/dev/full"]));
    call(&proxy, 50);
    wait_until("each line is counted", || {
        dropped(&proxy, "log_lines") == 50
    });
    assert_contains(
        proxy.process.stderr.wait_for("cannot write the log"),
        &["No space left"],
    );

    // A limit on file size fills a disk in the middle of a line, and can be lifted again.
    let mut proxy = capped(Proxy::to(&webhook.url()).args(&[
        "--log",
        "calls.jsonl",
        "--capture",
        "capture.jsonl",
    ]));
    set_limit(&proxy, Resource::Fsize, Some(10_000));
    call(&proxy, 50);
    let whole_lines = |proxy: &Proxy, name| {
        let lines = BufReader::new(std::fs::File::open(proxy.path(name)).unwrap())
            .lines()
            .map(Result::unwrap);
        lines
            .filter(|line| line.contains("\"uid\"") && serde_json::from_str::<Value>(line).is_ok())
            .count()
    };
    let outputs = [
        ("calls.jsonl", "log_lines"),
        ("capture.jsonl", "captured_calls"),
    ];
    for (name, what) in outputs {
        wait_until(what, || {
            dropped(&proxy, what) > 0 && whole_lines(&proxy, name) + dropped(&proxy, what) == 50
        });
    }
    let before = outputs.map(|(name, _)| whole_lines(&proxy, name) + 10);
    set_limit(&proxy, Resource::Fsize, None);
    call(&proxy, 10);
    proxy.finish();
    assert_eq!(outputs.map(|(name, _)| whole_lines(&proxy, name)), before);
}
