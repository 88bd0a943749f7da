//! `bench` against scripted webhooks. What depends on speed is in `benches/load.rs`.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::pki::CA;
use crate::support::process::{Process, webhook_tap};
use crate::support::webhook::{Act, Gate, Webhook, allow, respond};
use crate::support::{SERVICE, assert_contains, sample};

/// What a command that was run with `-o json` left.
pub struct Finished {
    pub code: i32,
    pub json: Value,
    pub stderr: String,
}

impl Finished {
    pub fn of(command: &mut Command) -> Self {
        let output = command.args(["-o", "json"]).output().unwrap();
        Self {
            code: output.status.code().unwrap(),
            json: serde_json::from_slice(&output.stdout).unwrap_or_default(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

/// A folder to run in, with the test CA.
pub struct Desk(pub TempDir);

impl Desk {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap()).with("ca.pem", &CA.chain)
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = webhook_tap();
        command
            .current_dir(self.0.path())
            .args(arguments.split_whitespace());
        command.args(["--ca", "ca.pem", "--server-name", SERVICE]);
        command
    }

    fn bench(&self, webhook: &Webhook, flags: &str) -> Finished {
        Finished::of(&mut self.command(&format!(
            "bench {}/v --rate 20 --duration 1s {flags}",
            webhook.url()
        )))
    }
}

#[test]
fn each_call_is_a_dry_run_with_its_own_uid_as_the_apiserver_sends_it() {
    let webhook = Webhook::start(allow);
    let ran = Desk::new().bench(&webhook, "--timeout 7s");
    assert_eq!(
        (ran.code, &ran.json["outcomes"]),
        (0, &json!({"allowed": 20})),
        "{}",
        ran.stderr
    );
    let requests = webhook.requests();
    let uids: BTreeSet<_> = requests
        .iter()
        .map(|request| request.json()["request"]["uid"].to_string())
        .collect();
    assert_eq!(uids.len(), 20);
    for request in requests {
        assert_eq!(request.second_word(), "/v?timeout=7s");
        assert_eq!(request.json()["request"]["dryRun"], true);
        assert_eq!(request.json()["request"]["kind"]["kind"], "Pod");
    }
}

#[test]
fn a_200_with_the_wrong_uid_is_a_failure() {
    let webhook = Webhook::start(|request| {
        let mut another = request.clone();
        another.body = sample("configmap-create");
        allow(&another)
    });
    let desk = Desk::new();
    let ran = desk.bench(&webhook, "");
    assert_eq!(
        (ran.code, &ran.json["causes"]),
        (1, &json!({"uid_mismatch": 20}))
    );
    assert_eq!(desk.bench(&webhook, "--fail-if failed>100%").code, 0);
}

#[test]
fn calls_leave_on_schedule_while_the_earlier_ones_hang() {
    let gate = Gate::default();
    let held = gate.clone();
    let webhook =
        Webhook::start(move |request| [vec![Act::WaitFor(held.clone())], allow(request)].concat());
    let desk = Desk::new();
    let flags = "--rate 10 --duration 1s --timeout 60s -o json --fail-if max>500ms";
    let mut bench = Process::start(&mut desk.command(&format!("bench {} {flags}", webhook.url())));
    webhook.wait_for_requests(10);
    gate.open();
    // The first call was due 900 ms before the last, and was answered after it.
    assert_eq!(bench.exit_code(), Some(1));
    assert_contains(bench.stderr.text(), &["max", "500"]);
}

#[test]
fn ctrl_c_prints_what_there_is() {
    let (webhook, desk) = (Webhook::start(allow), Desk::new());
    let mut bench =
        Process::start(&mut desk.command(&format!("bench {} --duration 10m", webhook.url())));
    webhook.wait_for_requests(5);
    bench.signal(Signal::INT);
    assert_eq!(bench.exit_code(), Some(0));
    assert_contains(bench.stdout.text(), &["p50", "p99", "allowed"]);
    assert_contains(bench.stderr.text(), &["stopped early: interrupted"]);
}

#[test]
fn a_sweep_ends_at_the_first_rate_that_fails() {
    let calls = AtomicUsize::new(0);
    let webhook = Webhook::start(move |request| {
        if calls.fetch_add(1, SeqCst) < 2 {
            allow(request)
        } else {
            vec![Act::Close]
        }
    });
    let ran = Finished::of(&mut Desk::new().command(&format!(
        "bench {} --sweep --rate 1 --duration 2s",
        webhook.url()
    )));
    let steps = ran.json["sweep"].as_array().unwrap();
    // On a busy machine we may fail the first step ourselves, and then must claim nothing.
    let expected = if steps[0]["kept_up"] == true {
        (2, json!(1.0), 0)
    } else {
        (1, Value::Null, 1)
    };
    assert_eq!(
        (steps.len(), ran.json["highest_rate"].clone(), ran.code),
        expected
    );
}

#[test]
fn a_comparison_gives_each_target_the_full_rate() {
    let (first, second) = (
        Webhook::start(allow),
        Webhook::start(|request| vec![respond(request, json!({"allowed": false}))]),
    );
    let ran = Desk::new().bench(&first, &format!("--compare {}", second.url()));
    assert_eq!(
        [&ran.json["outcomes"], &ran.json["compared"]["outcomes"]],
        [&json!({"allowed": 20}), &json!({"denied": 20})]
    );
    assert!(ran.json["difference"]["uncertainty_ms"].as_f64().unwrap() > 0.0);
}

#[test]
fn manifests_are_wrapped_and_anything_else_is_refused() {
    let manifests = "\u{feff}apiVersion: networking.k8s.io/v1\r\nkind: Ingress\r\nmetadata: {name: a}\r\n---\r\n\
        apiVersion: networking.k8s.io/v1\r\nkind: NetworkPolicy\r\nmetadata: {name: b}\r\n";
    let (webhook, desk) = (
        Webhook::start(allow),
        Desk::new()
            .with("m.yaml", manifests)
            .with("other.json", "{\"a\": 1}"),
    );
    assert_eq!(desk.bench(&webhook, "--no-dry-run --review m.yaml").code, 0);
    let sent: BTreeSet<_> = webhook
        .requests()
        .iter()
        .map(|request| request.json()["request"].clone())
        .map(|request| {
            format!(
                "{} {}",
                request["resource"]["resource"].as_str().unwrap(),
                request["dryRun"]
            )
        })
        .collect();
    assert_eq!(
        Vec::from_iter(sent),
        ["ingresses false", "networkpolicies false"]
    );
    for file in ["other.json", "missing.json"] {
        let refused = desk.bench(&webhook, &format!("--review {file}"));
        assert_eq!(refused.code, 2);
        assert_contains(refused.stderr, &[file]);
    }
    assert_eq!(webhook.requests().len(), 20);
}
