//! `report` sums up logs, however they were saved.

use std::fs::File;
use std::process::Output;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::assert_contains;
use crate::support::process::webhook_tap;

fn call(ms: u64) -> Value {
    json!({
        "schema": 1, "time": "2026-12-25T09:14:03.120Z", "webhook": "policy",
        "outcome": "allowed", "effect": "admitted",
        "request": {"kind": "Pod", "namespace": "shop", "name": "web", "user": "alice"}, "timing": {"total_ms": ms},
    })
}

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records
        .into_iter()
        .map(|record| format!("{record}\n"))
        .collect()
}

/// The log is both the file `log` and stdin.
fn report(log: impl AsRef<[u8]>, args: &[&str]) -> (Output, TempDir) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("log");
    std::fs::write(&path, log).unwrap();
    std::fs::hard_link(&path, folder.path().join("link")).unwrap();
    let stdin = File::open(path).unwrap();
    (
        webhook_tap()
            .current_dir(&folder)
            .arg("report")
            .args(args)
            .stdin(stdin)
            .output()
            .unwrap(),
        folder,
    )
}

fn summed(log: impl AsRef<[u8]>, args: &[&str]) -> Value {
    let (output, _) = report(log, &[args, &["-o", "json"]].concat());
    assert_eq!(output.status.code(), Some(0), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn several_logs_add_up_to_percentiles_causes_and_unchecked_objects() {
    let mut failed = call(2000);
    (failed["outcome"], failed["cause"], failed["effect"]) =
        ("failed".into(), "timeout".into(), "failed_open".into());
    (failed["webhook"], failed["request"]["name"]) = ("images".into(), "pay\x1b[2J".into());
    let log = lines((1..100).map(call).chain([failed]));
    let sum = summed(&log, &["log", "-"]);
    assert_eq!(
        [
            &sum["calls"],
            &sum["failed_open"],
            &sum["causes"]["timeout"]
        ],
        [200, 2, 2]
    );
    assert_eq!(sum["outcomes"], json!({"allowed": 198, "failed": 2}));
    for (name, ms) in [
        ("p50", 50.0),
        ("p90", 90.0),
        ("p99", 99.0),
        ("p999", 2000.0),
        ("max", 2000.0),
    ] {
        assert!(
            (sum["latency_ms"][name].as_f64().unwrap() - ms).abs() < 0.1,
            "{name}: {}",
            sum["latency_ms"]
        );
    }
    assert_eq!(sum["webhooks"][0]["latency_ms"]["max"], 99.0);
    assert_eq!(
        [
            &sum["unchecked"][0]["webhook"],
            &sum["slowest"][0]["webhook"]
        ],
        ["images"; 2]
    );
    assert_eq!(sum["senders"], json!([{"user": "alice", "calls": 200}]));

    let text = String::from_utf8(report(&log, &[]).0.stdout).unwrap();
    assert_contains(
        &text,
        &[
            "100 calls",
            "next: See which phase",
            "1 call failed open",
            r"pay\u{1b}[2J",
            "By kind",
        ],
    );
    assert!(!text.contains('\x1b'));
}

#[test]
fn prefixes_and_encodings_are_read_and_other_lines_are_counted() {
    let record = call(5).to_string().replace("alice", &"🦀a".repeat(100));
    let log = format!("[pod/a/webhook-tap] 2026-12-25T09:14:03.1Z {record}\r\n\r\n").repeat(600)
        + "{\"schema\":1}\n{\"schema\":1,\"cause\":\"new\",\"notes\":[\"new\"],\"response\":null}\n"
        + "listening\n{\"level\":\"info\"}\n{\"schema\":2}\n"
        + &"x".repeat(3 << 20)
        + "\n"
        + &record[..40];
    let marked = format!("\u{feff}{log}");
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    for bytes in [
        log.into_bytes(),
        marked.clone().into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        let sum = summed(bytes, &[]);
        assert_eq!(
            [
                &sum["calls"],
                &sum["skipped_lines"],
                &sum["senders"][0]["calls"]
            ],
            [602, 5, 600]
        );
        assert_contains(sum["caveats"].to_string(), &["schema 2", "upgrade"]);
    }
}

#[test]
fn lists_stay_bounded_and_say_so() {
    let sum = summed(
        lines((0..20_000).map(|number| {
            let user = if number % 10 == 0 { "busy".into() } else { format!("user-{number}") };
            let request = json!({"kind": format!("K{number}"), "user": user});
            json!({"schema": 1, "webhook": format!("w{number}"), "effect": "failed_open", "request": request})
        })),
        &[],
    );
    assert_eq!(
        ["webhooks", "kinds", "unchecked"].map(|list| sum[list].as_array().unwrap().len()),
        [129, 129, 1000]
    );
    assert_eq!(
        [&sum["failed_open"], &sum["kinds"][128]["calls"]],
        [20_000, 20_000 - 128]
    );
    assert_eq!(sum["senders"][0], json!({"user": "busy", "calls": 2000}));
    assert_contains(
        sum["caveats"].to_string(),
        &["128 webhooks", "128 kinds", "cut at 1000", "approximate"],
    );
}

#[test]
fn an_empty_log_has_no_latency_and_an_unreadable_one_is_an_error() {
    let sum = summed("", &[]);
    assert_eq!(
        (&sum["calls"], &sum["latency_ms"]["p50"]),
        (&json!(0), &Value::Null)
    );
    let (output, _) = report("", &["log", "missing"]);
    assert_eq!(output.status.code(), Some(2));
    assert_contains(
        String::from_utf8_lossy(&output.stderr),
        &["cannot read missing"],
    );
}

#[test]
fn the_page_never_overwrites_a_log() {
    let log = lines([call(1)]);
    for [input, page] in [["log", "log"], ["log", "link"], ["-", "log"]] {
        let (output, folder) = report(&log, &[input, "--html", page]);
        assert_eq!(output.status.code(), Some(2));
        assert_eq!(
            std::fs::read_to_string(folder.path().join("log")).unwrap(),
            log
        );
    }
}

fn failure(pod: &str, time: &str, effect: &str) -> Value {
    let mut record = call(2000);
    (record["outcome"], record["cause"]) = ("failed".into(), "timeout".into());
    (record["pod"], record["time"], record["effect"]) = (pod.into(), time.into(), effect.into());
    record
}

fn printed(log: &str) -> String {
    String::from_utf8(report(log, &[]).0.stdout).unwrap()
}

#[test]
fn a_cause_says_when_and_where_and_one_bad_pod_is_named() {
    let at = |day| failure("b", &format!("2026-12-{day}T10:00:00Z"), "failed_open");
    let good = format!("[pod/a/webhook-tap] {}\n", call(1));
    let log = lines([23, 21, 25, 22, 24].map(at)) + &good;
    let sum = summed(&log, &[]);
    for entry in [&sum["failures"][0], &sum["unchecked"][0]] {
        assert_eq!(
            [&entry["first"], &entry["last"]],
            ["2026-12-21T10:00:00Z", "2026-12-25T10:00:00Z"]
        );
    }
    assert_eq!(
        sum["failures"][0]["pods"],
        json!([{"name": "b", "calls": 5}])
    );
    assert_eq!(sum["failing_pod"]["name"], "b");
    assert_contains(
        printed(&log),
        &[
            "when: 2026-12-21T10:00:00Z to 2026-12-25T10:00:00Z",
            "webhooks: policy (5)",
            "pods: b (5)",
            "One pod, b, has 5 of the 5 failures",
        ],
    );
    assert_contains(printed(&lines([at(21)])), &["when: 10:00:00Z\n"]);
}

#[test]
fn summed_up_handshakes_count_in_full_everywhere_and_an_unknown_effect_is_not_zero() {
    let handshakes = |effect| {
        let mut record = failure("a", "2026-12-25T10:00:00Z", effect);
        (record["phase"], record["repeats"]) = ("accept".into(), 90.into());
        lines([record])
    };
    let sum = summed(handshakes("failed_open"), &[]);
    for count in [
        "/admitted_unchecked",
        "/unchecked/0/calls",
        "/failures/0/calls",
        "/timeline/0/failed",
    ] {
        assert_eq!(sum.pointer(count).unwrap(), 90, "{count}");
    }
    assert_eq!(sum["timeline"][0]["p50_ms"], Value::Null);
    assert_eq!(summed(handshakes("unknown"), &[])["unknown_effect"], 90);
    assert_contains(
        printed(&handshakes("unknown")),
        &["Admitted unchecked: unknown, up to 90 calls"],
    );
}

#[test]
fn a_dry_run_is_not_admitted_unchecked() {
    let dry_runs = ["failed_open", "unknown"].map(|effect| {
        let mut record = failure("a", "2026-12-25T10:00:00Z", effect);
        record["request"]["dry_run"] = true.into();
        record
    });
    let sum = summed(lines(dry_runs), &[]);
    assert_eq!(
        [
            &sum["failed_open"],
            &sum["admitted_unchecked"],
            &sum["unknown_effect"]
        ],
        [1, 0, 0]
    );
    assert_eq!(sum["unchecked"], json!([]));
    assert_contains(sum["caveats"].to_string(), &["1 dry run"]);
}

#[test]
fn a_record_counts_once_however_often_it_is_given() {
    let log = lines((1..=10).map(|ms| {
        let mut record = call(ms);
        record["trace_id"] = "one trace, as of one API request".into();
        record
    }));
    let sum = summed(log.repeat(2), &["log", "-"]);
    assert_eq!([&sum["calls"], &sum["duplicates"]], [10, 30]);
    assert_contains(sum["caveats"].to_string(), &["30 records"]);
}
