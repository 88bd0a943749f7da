//! `-o json` of the commands that need no cluster.

use std::process::Command;

use super::{assert_kept, fields};
use crate::bench::{CommandOutput, TestFolder};
use crate::support::process::webhook_tap;
use crate::support::webhook::{Act, Webhook, allow};
use crate::support::{in_repository, wait_until};

#[track_caller]
pub fn fields_printed_by(command: &mut Command) -> Vec<String> {
    let output = CommandOutput::of(command);
    assert!(output.json.is_object(), "{}", output.stderr);
    fields(&output.json)
}

#[test]
fn report_keeps_its_fields() {
    let log = in_repository("tests/samples/formats/records-v1.jsonl");
    let printed = fields_printed_by(webhook_tap().arg("report").arg(log));
    assert_kept("fields of report", printed);
}

#[test]
fn explain_keeps_its_fields() {
    let error = "failed calling webhook \"a.example.com\": failed to call webhook: \
        Post \"https://a.b.svc:443/?timeout=10s\": EOF";
    let printed = fields_printed_by(webhook_tap().args(["explain", error]));
    assert_kept("fields of explain", printed);
}

#[test]
fn bench_keeps_its_fields() {
    let (webhook, folder) = (Webhook::start(allow), TestFolder::new());
    let url = webhook.url();
    let bench =
        |flags: &str| fields_printed_by(&mut folder.command(&format!("bench {url} {flags}")));
    let mut printed = bench(&format!("--duration 1s --compare {url}"));
    printed.extend(bench(&format!("--duration 1s --replica {url}")));
    // A sweep has a highest rate only if the machine let its one call leave on time.
    wait_until("a sweep keeps up", || {
        printed.extend(bench("--sweep --rate 1 --max-rate 1 --duration 1s"));
        printed.iter().any(|path| path == ".highest_rate")
    });
    assert_kept("fields of bench", printed);
}

#[test]
fn replay_keeps_its_fields() {
    let capture = include_str!("../../samples/formats/capture-v1.jsonl");
    let (webhook, folder) = (
        Webhook::start(allow),
        TestFolder::new().with("capture", capture),
    );
    let mut replay = folder.command(&format!("replay capture --to {}", webhook.url()));
    assert_kept("fields of replay", fields_printed_by(&mut replay));
}

#[test]
fn test_keeps_its_fields() {
    // Only a check that fails has every field.
    let (webhook, folder) = (Webhook::start(|_| vec![Act::Close]), TestFolder::new());
    let mut test = folder.command(&format!("test {}", webhook.url()));
    assert_kept("fields of test", fields_printed_by(&mut test));
}
