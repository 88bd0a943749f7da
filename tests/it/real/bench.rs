//! `bench` and `replay` with a real apiserver.

use serde_json::json;

use super::backends::Backend;
use crate::bench::{Desk, Finished};
use crate::support::apiserver::{Apiserver, by_service, by_url, config_map, webhook};
use crate::support::assert_contains;
use crate::support::pki::CA;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow};

#[test]
#[ignore = "needs kube-apiserver and OPA: run scripts/test"]
fn replay_against_a_changed_policy_lists_exactly_the_changed_calls() {
    let (apiserver, opa) = (Apiserver::start(&[]), Backend::opa());
    let mut proxy = Proxy::to(&opa.url())
        .args(&["--capture", "calls.cap"])
        .start();
    apiserver.register(
        "validating",
        "opa",
        vec![webhook("opa", by_service(proxy.port, "/", &CA.chain))],
    );
    let sent = [
        json!({"fine": "x"}),
        json!({"forbidden": "x"}),
        json!({"legacy": "x"}),
        json!({}),
        json!({"forbidden": "x", "legacy": "x"}),
    ];
    for data in sent {
        apiserver.dry_run("opa", data);
    }
    proxy.finish();
    let desk = Desk::new().with("calls.cap", std::fs::read(proxy.path("calls.cap")).unwrap());
    let replay = |opa: &Backend| {
        Finished::of(&mut desk.command(&format!("replay calls.cap --to {}", opa.url())))
    };

    let same = replay(&opa);
    assert_eq!(
        (same.code, &same.json["calls"], &same.json["changed"]),
        (0, &json!(5), &json!([])),
        "{}",
        same.stderr
    );
    let ran = replay(&Backend::opa_with(
        &include_str!("../../backends/policy.rego").replace("forbidden", "legacy"),
    ));
    let changed = ran.json["changed"].as_array().unwrap().iter();
    let changed: Vec<_> = changed
        .map(|call| json!([call["call"], call["what"][0], call["after"]["outcome"]]))
        .collect();
    assert_eq!(
        json!(changed),
        json!([
            [2, "verdict", "allowed"],
            [3, "verdict", "denied"],
            [5, "message", "denied"]
        ])
    );
    assert_eq!(ran.code, 1);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn load_on_a_live_webhook_is_guarded() {
    let apiserver = Apiserver::start(&[]);
    let (good, broken) = (Webhook::start(allow), Webhook::start(|_| vec![Act::Close]));
    let at = |hook: &Webhook| by_url(hook.port, "/", &CA.chain);
    let mut acting = webhook("acting", at(&good));
    acting["sideEffects"] = "NoneOnDryRun".into();
    let mut ignored = webhook("ignored", at(&broken));
    ignored["failurePolicy"] = "Ignore".into();
    apiserver.register(
        "validating",
        "live",
        vec![webhook("good", at(&good)), acting, ignored],
    );
    let bench =
        |arguments: &str| Finished::of(&mut apiserver.webhook_tap(&format!("bench {arguments}")));

    for (arguments, why) in [
        ("good.example.com", "--yes"),
        ("acting.example.com --yes --no-dry-run", "side effects"),
    ] {
        let refused = bench(arguments);
        assert_eq!((refused.code, good.requests().len()), (2, 0));
        assert_contains(refused.stderr, &[why]);
    }
    let ran = bench("good.example.com --yes --duration 1s");
    assert_eq!(
        (ran.code, &ran.json["outcomes"]),
        (0, &json!({"allowed": 20})),
        "{}",
        ran.stderr
    );
    let stopped = bench("ignored.example.com --yes --duration 10m");
    assert_eq!(stopped.code, 1);
    assert_contains(stopped.stderr, &["stops at 1%"]);

    let mut manifest = config_map("good", json!({}));
    (manifest["apiVersion"], manifest["kind"]) = ("v1".into(), "ConfigMap".into());
    let desk = Desk::new().with("object.json", manifest.to_string());
    let object = desk.0.path().join("object.json");
    let felt = bench(&format!(
        "good.example.com --yes --duration 1s --through-apiserver -f {}",
        object.display()
    ));
    assert_eq!(
        (felt.code, &felt.json["outcomes"]),
        (0, &json!({"allowed": 20})),
        "{}",
        felt.stderr
    );
    assert_contains(
        good.requests()
            .last()
            .unwrap()
            .header("user-agent")
            .unwrap(),
        &["kube-apiserver"],
    );
    let hidden = bench("ignored.example.com --yes --duration 10m --through-apiserver");
    assert_eq!(hidden.code, 1, "{}", hidden.stderr);
    assert_contains(hidden.stderr, &["stops at 1%", "failed open"]);
}
