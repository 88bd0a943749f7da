//! `bench` against scripted webhooks. What depends on speed is in `benches/load.rs`.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::pki::CA;
use crate::support::process::{Process, webhook_tap};
use crate::support::webhook::{Act, Gate, Webhook, allow, respond};
use crate::support::{SERVICE, assert_contains, sample};

/// The exit code and the output of a command that was run with `-o json`.
pub struct CommandOutput {
    pub code: i32,
    pub json: Value,
    pub stderr: String,
}

impl CommandOutput {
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
pub struct TestFolder(pub TempDir);

impl TestFolder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap()).with("ca.pem", &CA.chain)
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = webhook_tap();
        command
            .current_dir(self.0.path())
            .args(arguments.split_whitespace());
        command.args(["--ca", "ca.pem", "--server-name", SERVICE]);
        command
    }

    fn bench(&self, webhook: &Webhook, flags: &str) -> CommandOutput {
        CommandOutput::of(&mut self.command(&format!(
            "bench {}/v --rate 20 --duration 1s {flags}",
            webhook.url()
        )))
    }
}

#[test]
fn each_call_is_a_dry_run_with_its_own_uid_as_the_apiserver_sends_it() {
    let webhook = Webhook::start(allow);
    let ran = TestFolder::new().bench(&webhook, "--timeout 7s");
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
    let folder = TestFolder::new();
    let ran = folder.bench(&webhook, "");
    assert_eq!(
        (ran.code, &ran.json["causes"]),
        (1, &json!({"uid_mismatch": 20}))
    );
    assert_eq!(folder.bench(&webhook, "--fail-if failed>100%").code, 0);
}

#[test]
fn calls_leave_on_schedule_while_the_earlier_ones_hang() {
    let gate = Gate::default();
    let held = gate.clone();
    let webhook =
        Webhook::start(move |request| [vec![Act::WaitFor(held.clone())], allow(request)].concat());
    let folder = TestFolder::new();
    let flags = "--rate 10 --duration 1s --timeout 60s -o json --fail-if max>500ms";
    let mut bench =
        Process::start(&mut folder.command(&format!("bench {} {flags}", webhook.url())));
    webhook.wait_for_requests(10);
    gate.open();
    // The first call was due 900 ms before the last, and was answered after it.
    assert_eq!(bench.exit_code(), Some(1));
    assert_contains(bench.stderr.text(), &["max", "500"]);
}

#[test]
fn ctrl_c_prints_what_there_is() {
    let (webhook, folder) = (Webhook::start(allow), TestFolder::new());
    let mut bench =
        Process::start(&mut folder.command(&format!("bench {} --duration 10m", webhook.url())));
    webhook.wait_for_requests(5);
    bench.signal(Signal::INT);
    assert_eq!(bench.exit_code(), Some(0));
    assert_contains(bench.stdout.text(), &["p50", "p99", "allowed"]);
    assert_contains(bench.stderr.text(), &["stopped early: interrupted"]);
}

#[test]
fn a_sweep_ends_if_the_webhook_does_not_recover() {
    let calls = AtomicUsize::new(0);
    let webhook = Webhook::start(move |request| {
        if calls.fetch_add(1, SeqCst) < 2 {
            allow(request)
        } else {
            vec![Act::Close]
        }
    });
    let ran = CommandOutput::of(&mut TestFolder::new().command(&format!(
        "bench {} --sweep --rate 1 --duration 2s",
        webhook.url()
    )));
    let steps = ran.json["sweep"].as_array().unwrap();
    assert_eq!(
        (steps.len(), &ran.json["highest_rate"], ran.code),
        (2, &json!(1.0), 0)
    );
    assert_eq!(steps[1]["limit"], "failures");
    assert_contains(ran.stderr, &["did not recover from 2 calls/s"]);
}

#[test]
fn a_sweep_narrows_in_once_the_webhook_has_recovered() {
    let calls = AtomicUsize::new(0);
    // The first call of the second step.
    let webhook = Webhook::start(move |request| match calls.fetch_add(1, SeqCst) {
        4 => vec![Act::Close],
        _ => allow(request),
    });
    let folder = TestFolder::new();
    let flags = "--sweep --rate 2 --duration 2s --html page.html";
    let ran = CommandOutput::of(&mut folder.command(&format!("bench {} {flags}", webhook.url())));
    let steps = ran.json["sweep"].as_array().unwrap().iter();
    let rates: Vec<_> = steps.map(|step| step["rate"].as_f64().unwrap()).collect();
    assert_eq!(rates, [2.0, 3.0, 2.45, 2.71, 2.85], "{}", ran.stderr);
    assert_eq!((ran.code, &ran.json["highest_rate"]), (0, &json!(2.85)));
    assert_contains(
        folder.read("page.html"),
        &["Latency against rate", "knee: 2.85/s"],
    );
}

#[test]
fn a_target_that_fails_is_not_the_faster_one() {
    let (sound, broken) = (Webhook::start(allow), Webhook::start(|_| vec![Act::Close]));
    let folder = TestFolder::new();
    for (first, second, failing) in [(&sound, &broken, "second"), (&broken, &sound, "first")] {
        let ran = folder.bench(
            first,
            &format!("--compare {} --html page.html", second.url()),
        );
        assert_eq!((ran.code, &ran.json["difference"]), (1, &Value::Null));
        assert_contains(
            folder.read("page.html"),
            &[&format!("most calls to the {failing} target failed")],
        );
    }
}

#[test]
fn the_page_keeps_text_as_text_and_replaces_only_a_page() {
    let webhook = Webhook::start(allow);
    let folder = TestFolder::new().with("odd.yaml", "apiVersion: v1\nkind: <script>\n");
    for (file, why) in [
        ("ca.pem", "left as it is"),
        ("absent/page.html", "folder does not exist"),
    ] {
        let refused = folder.bench(&webhook, &format!("--html {file}"));
        assert_eq!((refused.code, webhook.requests().len()), (2, 0));
        assert_contains(refused.stderr, &[file, why]);
    }
    assert_eq!(folder.read("ca.pem"), CA.chain);
    assert_eq!(
        folder.bench(&webhook, "--html page.html -f odd.yaml").code,
        0
    );
    let page = folder.read("page.html");
    assert!(!page.contains("<script"));
    assert_contains(page, &["&lt;script>", "20 allowed", "<rect", "<polyline"]);
}

/// As the first release wrote it.
const RELEASED_RESULT: &str = include_str!("../samples/formats/bench-result-v1.json");

#[test]
fn a_slower_webhook_regresses_from_a_released_baseline_and_not_from_its_own() {
    let webhook = Webhook::start(|request| {
        std::thread::sleep(Duration::from_millis(300));
        allow(request)
    });
    let folder = TestFolder::new().with("old.json", format!("\u{feff}{RELEASED_RESULT}\r\n"));
    let slower = folder.bench(&webhook, "--baseline old.json");
    assert_eq!(
        (slower.code, &slower.json["baseline"]["result"]),
        (1, &json!("regressed"))
    );

    let folder = folder.with("new.json", slower.json.to_string());
    let same = folder.bench(&webhook, "--baseline new.json --tolerance 1000%");
    assert_eq!(
        (same.code, &same.json["baseline"]["result"]),
        (0, &json!("no_regression"))
    );

    let folder = folder.with("map.yaml", "apiVersion: v1\nkind: ConfigMap\n");
    let other = folder.bench(&webhook, "--baseline new.json -f map.yaml");
    assert_eq!(other.code, 2);
    assert_contains(
        other.stderr,
        &["not comparable", "CREATE Pod", "CREATE ConfigMap"],
    );
}

#[test]
fn a_baseline_that_cannot_be_compared_is_refused_before_any_call() {
    let webhook = Webhook::start(allow);
    let folder = TestFolder::new()
        .with("old.json", RELEASED_RESULT)
        .with("empty.json", "")
        .with("other.json", "{}");
    for (flags, why) in [
        ("old.json --rate 50", "give --rate 20"),
        ("old.json --sweep", "not a sweep"),
        ("empty.json", "empty"),
        ("other.json", "not one result of bench"),
        ("missing.json", "cannot read it"),
    ] {
        let arguments = format!("bench {} --baseline {flags}", webhook.url());
        let refused = CommandOutput::of(&mut folder.command(&arguments));
        assert_eq!(refused.code, 2);
        assert_contains(refused.stderr, &["--baseline", why]);
    }
    assert!(webhook.requests().is_empty());
}

#[test]
fn a_manifest_is_sent_in_a_namespace_if_its_kind_has_one() {
    let manifests = "{apiVersion: v1, kind: Pod}\n---\n{apiVersion: v1, kind: Node}\n---\n\
        {apiVersion: v1, kind: Service, metadata: {namespace: own}}\n";
    let folder = TestFolder::new().with("m.yaml", manifests);
    for (flag, namespace) in [("", "default"), ("-n shop", "shop")] {
        let webhook = Webhook::start(allow);
        assert_eq!(folder.bench(&webhook, &format!("-f m.yaml {flag}")).code, 0);
        for request in webhook.requests() {
            let request = &request.json()["request"];
            let expected = &json!({"Pod": namespace, "Service": "own"})
                [request["kind"]["kind"].as_str().unwrap()];
            assert_eq!(&request["namespace"], expected);
            assert_eq!(&request["object"]["metadata"]["namespace"], expected);
        }
    }
}

#[test]
fn a_comparison_gives_each_target_the_full_rate() {
    let (first, second) = (
        Webhook::start(allow),
        Webhook::start(|request| vec![respond(request, json!({"allowed": false}))]),
    );
    let ran = TestFolder::new().bench(&first, &format!("--compare {}", second.url()));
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
    let (webhook, folder) = (
        Webhook::start(allow),
        TestFolder::new()
            .with("m.yaml", manifests)
            .with("other.json", "{\"a\": 1}"),
    );
    assert_eq!(
        folder.bench(&webhook, "--no-dry-run --review m.yaml").code,
        0
    );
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
        sent.into_iter().collect::<Vec<_>>(),
        ["ingresses false", "networkpolicies false"]
    );
    for file in ["other.json", "missing.json"] {
        let refused = folder.bench(&webhook, &format!("--review {file}"));
        assert_eq!(refused.code, 2);
        assert_contains(refused.stderr, &[file]);
    }
    assert_eq!(webhook.requests().len(), 20);
}
