//! The README's first command.

use crate::support::collector::Collector;
use crate::support::process::{run, webhook_tap};
use crate::support::proxy::word;

#[test]
fn the_demo_shows_each_case_once_and_exports_it() {
    let collector = Collector::start();
    let log = run(webhook_tap()
        .args(["demo", "--once"])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url));
    let records: Vec<serde_json::Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let words: Vec<_> = records.iter().map(word).collect();
    assert_eq!(
        words,
        [
            "allowed",
            "patched",
            "denied",
            "timeout",
            "eof_before_response",
            "http_instead_of_https"
        ]
    );
    assert_eq!(collector.calls().len(), 6);
}
