//! `top` against real apiservers: one, two behind one address, and one that restarts.

use std::process::Stdio;

use rustix::process::Signal;
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::{Value, json};

use crate::support::apiserver::{Apiserver, by_url, webhook};
use crate::support::balancer::Balancer;
use crate::support::pki::CA;
use crate::support::process::{Output, Process, run};
use crate::support::relay::{Outage, Relay};
use crate::support::terminal::terminal;
use crate::support::webhook::{Act, Webhook, allow, respond};
use crate::support::{PATIENCE, assert_contains, poll, wait_until};

const STREAM: &str = "top -o json --interval 300ms";

fn entry(name: &str, server: &Webhook, fields: Value) -> Value {
    let mut entry = webhook(name, by_url(server.port, "/", &CA.chain));
    let fields = fields.as_object().unwrap().clone();
    entry.as_object_mut().unwrap().extend(fields);
    entry
}

/// With `quick.example.com`, which has been called before.
fn apiserver_calling(server: &Webhook, earlier_calls: usize) -> Apiserver {
    let apiserver = Apiserver::start(&[]);
    apiserver.register("validating", "a", vec![entry("quick", server, json!({}))]);
    call(&apiserver, "quick", earlier_calls);
    apiserver
}

fn call(apiserver: &Apiserver, name: &str, times: usize) {
    for _ in 0..times {
        apiserver.dry_run(name, json!({}));
    }
}

fn reports(top: &Process) -> Vec<Value> {
    let parse = |line| serde_json::from_str(line).unwrap();
    top.stdout.text().lines().map(parse).collect()
}

/// The first from now on that fits.
#[track_caller]
fn wait_for_report(top: &Process, fits: impl Fn(&Value) -> bool) -> Value {
    let past = reports(top).len();
    let found = poll(PATIENCE, || reports(top).into_iter().skip(past).find(&fits));
    found.unwrap_or_else(|| panic!("{}{}", top.stdout.text(), top.stderr.text()))
}

fn row<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut rows = report["webhooks"].as_array().unwrap().iter();
    let found = rows.find(|row| row["webhook"] == format!("{name}.example.com"));
    found.unwrap_or(&Value::Null)
}

/// Over all windows, up to one that began after now.
fn quick_calls(top: &Process, apiservers: usize) -> u64 {
    for _ in 0..2 {
        wait_for_report(top, |report| report["apiservers"] == apiservers);
    }
    let calls = |report: &Value| row(report, "quick")["calls"].as_u64();
    reports(top).iter().filter_map(calls).sum()
}

/// Runs `--once`, with `work` done between its first read and its second.
fn once_around(relay: &Relay, arguments: &str, work: impl FnOnce()) -> String {
    let is_page = |request: &crate::support::relay::RelayedRequest| request.path == "/metrics";
    let (first, second) = (relay.hold(is_page), relay.hold(is_page));
    let mut top = Process::start(&mut relay.webhook_tap(&format!("top --once {arguments}")));
    first.release();
    second.wait_for_arrival();
    work();
    second.release();
    assert_eq!(top.exit_code(), Some(0), "{}", top.stderr.text());
    top.stdout.text()
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_window_holds_each_outcome_and_nothing_from_before_it() {
    let quick = Webhook::start(allow);
    let denying = Webhook::start(|request| vec![respond(request, json!({"allowed": false}))]);
    let [broken, hanging] =
        [Act::Close, Act::Hang].map(|act| Webhook::start(move |_| vec![act.clone()]));
    let apiserver = apiserver_calling(&quick, 7);
    let condition = json!([{"name": "c", "expression": "object.data.absent == 'x'"}]);
    let entries = vec![
        entry("denying", &denying, json!({})),
        entry("broken", &broken, json!({})),
        entry("open", &broken, json!({"failurePolicy": "Ignore"})),
        entry("hanging", &hanging, json!({"timeoutSeconds": 3})),
        entry("unsure", &quick, json!({"matchConditions": condition})),
        entry("idle", &quick, json!({})),
        entry(
            "ours",
            &quick,
            json!({"name": "a.trace.webhook-tap.invalid"}),
        ),
    ];
    apiserver.register("mutating", "b", entries);
    apiserver.register("mutating", "c", vec![entry("idle", &quick, json!({}))]);
    let relay = Relay::start(&apiserver);

    let text = once_around(&relay, "-o json --context relayed", || {
        let busy = [("quick", 5), ("denying", 4), ("broken", 3), ("open", 2)];
        let others = [("hanging", 1), ("unsure", 1), ("ours", 1)];
        for (name, times) in busy.into_iter().chain(others) {
            call(&apiserver, name, times);
        }
    });
    let report: Value = serde_json::from_str(&text).unwrap();
    for (name, expected, is_trouble) in [
        ("quick", [5, 0, 0, 0, 0], false),
        ("denying", [4, 4, 0, 0, 0], false),
        ("broken", [3, 0, 3, 0, 0], true),
        ("open", [2, 0, 2, 2, 0], true),
        ("hanging", [1, 0, 1, 0, 0], true),
        ("unsure", [0, 0, 0, 0, 1], true),
        ("idle", [0, 0, 0, 0, 0], false),
    ] {
        let row = row(&report, name);
        let fields = [
            "calls",
            "denied",
            "failed",
            "failed_open",
            "condition_errors",
        ];
        assert_eq!(json!(fields.map(|key| &row[key])), json!(expected), "{row}");
        assert_eq!(row["next"].is_string(), is_trouble, "{row}");
    }
    let worst = &report["webhooks"][0];
    let bounds = json!([worst["latency_ms"]["p99_lower"], worst["latency_ms"]["p99"]]);
    assert_eq!(bounds, json!([2500.0, 3000.0]));
    assert_eq!(worst["timeout_ms"], 3000);
    assert_eq!(
        worst["next"],
        "webhook-tap check mutating/hanging.example.com --probe --context=relayed"
    );
    assert_eq!(row(&report, "idle")["latency_ms"]["mean"], Value::Null);
    assert_eq!(report["not_checked"].as_array().unwrap().len(), 1, "{text}");
    assert_contains(&text, &["b, c each have one"]);
    assert!(!text.contains("webhook-tap.invalid"));

    let table = once_around(&relay, "b", || call(&apiserver, "hanging", 1));
    assert_contains(&table, &["2.5–3 s", "webhook-tap check mutating/hanging"]);
    assert!(
        !table.contains("quick") && !table.contains('\x1b'),
        "{table}"
    );

    let refusal = |arguments: &str| {
        let mut top = Process::start(&mut apiserver.webhook_tap(arguments));
        assert_eq!(top.exit_code(), Some(2));
        top.stderr.text()
    };
    assert_contains(refusal("top nobody"), &["no webhook is called nobody"]);
    assert_contains(refusal("top --as reader"), &["non-resource URL /metrics"]);
    run(&mut apiserver.kubectl("create clusterrole pages --verb get --non-resource-url /metrics"));
    run(&mut apiserver.kubectl("create clusterrolebinding pages --clusterrole pages --user reader"));
    let as_reader = || apiserver.webhook_tap("top quick.example.com --once -o json --as reader");
    let printed = || Some(as_reader().output().unwrap().stdout).filter(|out| !out.is_empty());
    let report: Value = serde_json::from_slice(&poll(PATIENCE, printed).unwrap()).unwrap();
    let quick = row(&report, "quick");
    assert_eq!(
        json!([quick["calls"], quick["timeout_ms"]]),
        json!([0, null])
    );
    let gaps = ["more apiservers", "list on validatingwebhookconfigurations"];
    assert_contains(report["not_checked"].to_string(), &gaps);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn apiservers_behind_one_address_are_summed_and_missing_ones_are_reported() {
    let server = Webhook::start(allow);
    let apiservers = [40, 3].map(|earlier| apiserver_calling(&server, earlier));
    let relays = apiservers.each_ref().map(Relay::start);
    let balancer = Balancer::start(&relays.each_ref().map(|relay| relay.port));
    let kubeconfig = std::fs::read_to_string(relays[0].kubeconfig()).unwrap();
    let balanced = relays[0].kubeconfig().with_file_name("balanced");
    let address = |port| format!("127.0.0.1:{port}");
    let kubeconfig = kubeconfig.replace(&address(relays[0].port), &address(balancer.port));
    std::fs::write(&balanced, kubeconfig).unwrap();

    let top = Process::start(relays[0].webhook_tap(STREAM).env("KUBECONFIG", &balanced));
    wait_for_report(&top, |report| report["apiservers"] == 2);
    call(&apiservers[0], "quick", 5);
    call(&apiservers[1], "quick", 6);
    assert_eq!(quick_calls(&top, 2), 11);

    relays[1].go_away(Outage::Refusing);
    let part = wait_for_report(&top, |report| report["apiservers"] == 1);
    assert_contains(part["not_checked"].to_string(), &["1 of 2 apiservers"]);
    drop(top);

    // One that the address never leads to.
    let lease = json!({
        "metadata": {"name": "other", "labels": {"apiserver.kubernetes.io/identity": "kube-apiserver"}},
        "spec": {"renewTime": format!("{:.6}", jiff::Timestamp::now()), "leaseDurationSeconds": 3600},
    });
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
    apiservers[0].create(leases, &lease);
    let table = run(&mut relays[0].webhook_tap("top --once --interval 300ms"));
    assert_contains(table, &["only 1 of 2 apiservers", "reached no other"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn it_outlives_a_restart_and_an_outage_and_shows_neither_as_live() {
    let server = Webhook::start(allow);
    let apiserver = apiserver_calling(&server, 20);
    let top = Process::start(&mut apiserver.webhook_tap(STREAM));
    wait_for_report(&top, |report| report["apiservers"] == 1);
    call(&apiserver, "quick", 4);
    assert_eq!(quick_calls(&top, 1), 4);
    apiserver.restart(|| {
        let away = wait_for_report(&top, |report| report["apiservers"] == 0);
        assert_eq!(away["webhooks"], json!([]));
    });
    wait_for_report(&top, |report| report["apiservers"] == 1);
    call(&apiserver, "quick", 3);
    assert_eq!(quick_calls(&top, 1), 7);
    assert_contains(top.stdout.text(), &["an apiserver's restart"]);
    drop(top);

    let (relay, (keyboard, side), screen) =
        (Relay::start(&apiserver), terminal(), Output::default());
    let size = Winsize {
        ws_row: 10,
        ws_col: 70,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(&side, size).unwrap();
    screen.gather(keyboard);
    let mut command = relay.webhook_tap("top --interval 300ms");
    let mut top = Process::start_with(command.stdin(Stdio::null()).stdout(side));
    screen.wait_for("quick.example.com");
    relay.go_away(Outage::Hanging);
    screen.wait_for("NOT LIVE");
    relay.come_back();
    let last_frame = || screen.text().rsplit("\x1b[H").next().unwrap().to_owned();
    wait_until("it is live again", || last_frame().contains("the last"));
    top.signal(Signal::INT);
    assert_eq!(top.exit_code(), Some(0));
    let escapes = regex::Regex::new(r"\x1b\[[0-9]*[HJKm]").unwrap();
    let text = escapes.replace_all(&screen.text(), "").into_owned();
    assert!(!text.contains('\x1b'), "it set a mode: {text:?}");
    assert!(text.lines().all(|line| line.chars().count() < 70), "{text}");
}
