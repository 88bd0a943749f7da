//! What `check` must not say: of a healthy cluster, of one fault twice, or of calls that were not its own.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::{Value, json};

use super::cluster::{IncidentCluster, without_pods};
use crate::real::trace::cluster::denied;
use crate::support::apiserver::{Apiserver, by_url, webhook};
use crate::support::check::{WebhookInstall, check};
use crate::support::control_plane::ControlPlane;
use crate::support::pki::{CA, days};
use crate::support::process::{Process, run};
use crate::support::webhook::{Webhook, allow, respond};
use crate::support::{assert_contains, wait_until};

/// Registers webhooks with no marker beside them, which would be a finding.
fn create(apiserver: &Apiserver, kind: &str, name: &str, webhooks: Vec<Value>) {
    let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations");
    apiserver.create(
        &path,
        &json!({"metadata": {"name": name}, "webhooks": Value::Array(webhooks)}),
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_short_lived_certificate_istios_selectors_and_our_own_sessions_are_no_findings() {
    let apiserver = Apiserver::start(&[]);
    let lasting = |first: i64, last: i64| {
        let pair = CA.leaf(|leaf| (leaf.not_before, leaf.not_after) = (days(first), days(last)));
        Webhook::on(0, Some(pair.server()), allow)
    };
    let (weekly, neglected) = (lasting(-3, 4), lasting(-86, 4));
    let entry = |name: &str, server: &Webhook| webhook(name, by_url(server.port, "/", &CA.chain));
    let opting_in = |name: &str, operator: &str| {
        let mut injector = entry(name, &weekly);
        injector["namespaceSelector"] =
            json!({"matchExpressions": [{"key": "istio.io/rev", "operator": operator}]});
        injector
    };
    let injectors = vec![
        opting_in("by-namespace", "Exists"),
        opting_in("by-object", "DoesNotExist"),
    ];
    create(&apiserver, "mutating", "mesh", injectors);
    create(
        &apiserver,
        "validating",
        "weekly",
        vec![entry("weekly", &weekly)],
    );
    for _ in 0..6 {
        run(&mut apiserver.webhook_tap("bypass weekly.example.com -- true"));
    }
    assert_eq!(check(&apiserver, "").report["findings"], json!([]));
    let text = run(&mut apiserver.webhook_tap("check"));
    assert!(
        text.lines().count() <= 5 && !text.to_lowercase().contains("sidecar of"),
        "{text}"
    );

    create(
        &apiserver,
        "validating",
        "neglected",
        vec![entry("neglected", &neglected)],
    );
    assert_eq!(
        check(&apiserver, "").about("neglected"),
        ["warning cert_expiring"]
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn one_workload_behind_five_webhooks_is_one_fault() {
    let cluster = IncidentCluster::start();
    cluster.install("mesh", &[], without_pods);
    cluster.deploy("mesh", 0, json!({}));
    let more = (0..4).map(|index| {
        let mut entry = WebhookInstall::new("mesh").webhook;
        entry["name"] = format!("mesh-{index}.example.com").into();
        entry
    });
    create(&cluster.apiserver, "validating", "more", more.collect());
    let output = cluster
        .apiserver
        .webhook_tap("check --as on-call")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.starts_with("5 webhooks: 1 error, 0 warnings"),
        "{text}"
    );
    assert_eq!(text.matches("scaled to zero").count(), 1, "{text}");
    assert!(text.lines().count() <= 15, "{text}");
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_probe_claims_nothing_of_others_calls() {
    let apiserver = Apiserver::start(&[]);
    let (busy, guard) = (
        Webhook::start(allow),
        Webhook::start(|request| vec![respond(request, denied("name an owner"))]),
    );
    apiserver.register(
        "validating",
        "busy",
        vec![webhook("busy", by_url(busy.port, "/", &CA.chain))],
    );
    let mut in_front = webhook("guard", by_url(guard.port, "/", &CA.chain));
    in_front["objectSelector"] = json!({});
    in_front["matchConditions"] =
        json!([{"name": "probes", "expression": "request.name == 'webhook-tap-probe'"}]);
    apiserver.register("mutating", "guard", vec![in_front]);
    let is_done = AtomicBool::new(false);
    let checked = std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..5000).take_while(|_| !is_done.load(SeqCst)) {
                apiserver.dry_run("busy", json!({}));
            }
        });
        let checked = check(&apiserver, "busy.example.com --probe");
        is_done.store(true, SeqCst);
        checked
    });
    assert!(!busy.requests().is_empty());
    assert!(
        !checked.hops("ok").contains("answer"),
        "{:#}",
        checked.report
    );
    assert_contains(
        checked.report["not_checked"].to_string(),
        &["busy.example.com"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn wait_ends_only_when_every_apiserver_is_answered() {
    let (plane, hook) = (ControlPlane::start(2, &[]), Webhook::start(allow));
    let mut entry = webhook("late", by_url(hook.port, "/", &CA.chain));
    entry["timeoutSeconds"] = 1.into();
    plane.members[1].cut_off(true);
    plane.register("validating", "late", vec![entry]);
    let wait = |time: &str| {
        plane.webhook_tap(&format!(
            "check late.example.com --probe --wait {time} -o json"
        ))
    };
    let output = wait("3s").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1), "{report:#}");

    let calls = hook.requests().len();
    let mut waiting = Process::start(&mut wait("50s"));
    wait_until("it has tried", || hook.requests().len() > calls);
    plane.members[1].cut_off(false);
    assert_eq!(waiting.exit_code(), Some(0));
}
