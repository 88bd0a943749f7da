//! What other programs count on: their trace context, and rotating the log.

use rustix::process::Signal;

use super::capped;
use crate::support::collector::Collector;
use crate::support::http::post;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Webhook, allow};
use crate::support::{sample, wait_until};

const IDS: &str = "4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7";

#[test]
fn traceparent_passes_byte_for_byte_unless_our_span_is_exported() {
    let (webhook, collector) = (Webhook::start(allow), Collector::start());
    let headers = [
        vec![],
        vec![format!("00-{IDS}-01")],
        vec![format!("00-{IDS}-00")],
        vec![format!("01-{IDS}-03-later")],
        vec!["nonsense".into(), format!("00-{IDS}-01")],
    ];
    let exporting = |name, value| {
        Proxy::to(&webhook.url())
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
            .env("OTEL_TRACES_SAMPLER_ARG", "0")
            .env(name, value)
    };
    for builder in [
        Proxy::to(&webhook.url()),
        exporting("OTEL_SDK_DISABLED", "true"),
        exporting("OTEL_TRACES_EXPORTER", "none"),
        exporting("OTEL_TRACES_SAMPLER", "always_off"),
        exporting("OTEL_TRACES_SAMPLER", "traceidratio"),
    ] {
        let proxy = capped(builder);
        for sent in &headers {
            let lines = sent.iter().map(|value| format!("\r\nTraceparent: {value}"));
            let request = post("/", &lines.collect::<String>(), &sample("configmap-create"));
            proxy.client().exchange(&request);
            assert_eq!(&webhook.requests().pop().unwrap().all("traceparent"), sent);
        }
    }
}

#[test]
fn sighup_reopens_the_log_and_keeps_the_old_one_if_it_cannot() {
    let webhook = Webhook::start(allow);
    let mut proxy = capped(Proxy::to(&webhook.url()).args(&["--log", "calls.jsonl"]));
    let (log, rotated) = (proxy.path("calls.jsonl"), proxy.path("calls.jsonl.1"));
    let lines = |path| std::fs::read_to_string(path).unwrap().lines().count();
    let call = || proxy.client().review(&sample("configmap-create"));
    call();
    std::fs::rename(&log, &rotated).unwrap();

    std::fs::create_dir(&log).unwrap();
    proxy.process.signal(Signal::HUP);
    proxy.process.stderr.wait_for("still go to the file");
    call();
    wait_until("the old file has both calls", || lines(&rotated) == 2);

    std::fs::remove_dir(&log).unwrap();
    proxy.process.signal(Signal::HUP);
    proxy.process.stderr.wait_for("reopened the log");
    call();
    proxy.finish();
    assert_eq!((lines(&rotated), lines(&log)), (2, 1));
}

#[test]
fn sighup_does_not_end_a_proxy_that_logs_to_stdout() {
    let webhook = Webhook::start(allow);
    let mut proxy = capped(Proxy::to(&webhook.url()));
    proxy.process.signal(Signal::HUP);
    proxy.client().review(&sample("configmap-create"));
    assert_eq!(proxy.finish().len(), 1);
}
