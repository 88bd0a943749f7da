//! Where apiservers differ by version. `scripts/test-versions` runs these on the older ones.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::trace::cluster::{TraceCluster, add, config_map, rules, with};
use crate::support::apiserver::{Apiserver, MINOR, by_service, webhook};
use crate::support::check::check;
use crate::support::pki::CA;
use crate::support::process::{Process, run};
use crate::support::proxy::{Proxy, word};
use crate::support::registered_webhook::{by_own_url, status};
use crate::support::relay::{Relay, RelayedRequest};
use crate::support::webhook::{Webhook, allow};
use crate::support::{assert_contains, in_repository, wait_until};

fn patching_with(text: &str) -> Value {
    json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(text)})
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn every_command_says_what_this_version_does_with_an_undecodable_patch_under_ignore() {
    let scene = TraceCluster::start();
    let apiserver = &scene.apiserver;
    let ignored = |name: &str, response: Value| {
        let selector = json!({"matchLabels": {"webhook": name}});
        let fields = json!({"failurePolicy": "Ignore", "objectSelector": selector});
        let hook = scene.hook(name, "configmaps", move |_| response.clone());
        with(hook, fields)
    };
    let patches = [
        ("text", "hello"),
        ("object", "{}"),
        ("numbers", "[1]"),
        ("cut", "[{"),
    ];
    let hooks = patches.map(|(name, text)| ignored(name, patching_with(text)));
    apiserver.register("mutating", "hooks", hooks.into());
    let validating = vec![
        ignored("text-too", patching_with("hello")),
        ignored("unfit", add("/absent/key", json!("x"))),
    ];
    apiserver.register("validating", "others", validating);
    let is_covered = *MINOR >= 34;
    let (status, effect) = if is_covered {
        (201, "failed_open")
    } else {
        (500, "rejected")
    };

    for (name, _) in patches {
        let answer = apiserver.dry_run(name, json!({}));
        assert_eq!(answer.status(), status, "{name}");
        if !is_covered {
            let mut explain = apiserver.webhook_tap("explain -o json");
            let error = answer.json()["message"].take();
            let output = explain.arg(error.as_str().unwrap()).output().unwrap();
            let explained = String::from_utf8_lossy(&output.stdout);
            assert_contains(explained, &["invalid_patch", "Ignore does not cover"]);
        }
    }

    let labelled = |name: &str| {
        let metadata = json!({"name": "settings", "labels": {"webhook": name}});
        with(config_map(json!({})), json!({"metadata": metadata}))
    };
    for (name, effect) in [
        ("text", effect),
        ("text-too", "failed_open"),
        ("unfit", "failed_open"),
    ] {
        let traced = scene.trace(&labelled(name), "-o json");
        traced.assert_adds_up();
        let step = traced.step(name);
        assert_eq!(
            [&step["cause"], &step["effect"]],
            ["invalid_patch", effect],
            "{name}"
        );
    }

    let file = scene.file(&[labelled("text")]);
    let checked = check(apiserver, &format!("text.example.com --probe -f {file}"));
    assert_eq!(checked.about("text"), ["error invalid_patch"]);
    let text = checked.text("text");
    assert_eq!(text.contains("objects go unchecked"), is_covered, "{text}");

    let mut attach =
        Process::start(&mut apiserver.webhook_tap("attach text.example.com --local 127.0.0.1:0"));
    attach.stderr.wait_for("attached until");
    wait_until("a call is recorded", || {
        assert_eq!(apiserver.dry_run("text", json!({})).status(), status);
        attach.stdout.text().contains("invalid_patch")
    });
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));
    for line in attach.stdout.text().lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        assert_eq!(
            [&record["cause"], &record["effect"]],
            ["invalid_patch", effect]
        );
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn calls_that_race_for_connections_leave_no_failure() {
    let (apiserver, server) = (Apiserver::start(&[]), Webhook::start(allow));
    let mut proxy = Proxy::to(&server.url())
        .args(&["--kube-version", &format!("1.{}", *MINOR)])
        .start();
    // Each path has a pool of its own, in which the first calls overtake each other's dials.
    let names: Vec<_> = (0..12).map(|number| format!("pool-{number}")).collect();
    let hook =
        |name: &String| webhook(name, by_service(proxy.port, &format!("/{name}"), &CA.chain));
    apiserver.register("validating", "pools", names.iter().map(hook).collect());
    let calls = AtomicUsize::new(0);
    for name in &names {
        let call = || {
            assert_eq!(apiserver.dry_run(name, json!({})).status(), 201);
            calls.fetch_add(1, SeqCst);
        };
        call();
        std::thread::scope(|scope| {
            for _ in 0..12 {
                scope.spawn(call);
            }
        });
    }
    let records = proxy.finish();
    let failed: Vec<_> = records
        .iter()
        .filter(|record| word(record) != "allowed")
        .collect();
    assert_eq!((failed, records.len()), (vec![], calls.load(SeqCst)));
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_policy_is_a_step_or_is_named_as_not_checked() {
    let (version, flags): (_, &[&str]) = match *MINOR {
        30.. => ("v1", &[]),
        _ => (
            "v1beta1",
            &[
                "--feature-gates=ValidatingAdmissionPolicy=true",
                "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            ],
        ),
    };
    let scene = TraceCluster::on(Apiserver::start(flags));
    let object = |kind: &str, spec: Value| {
        let api_version = format!("admissionregistration.k8s.io/{version}");
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "any"}, "spec": spec})
    };
    let file = scene.file(&[
        object(
            "ValidatingAdmissionPolicy",
            json!({
                "matchConstraints": {"resourceRules": rules("configmaps")},
                "validations": [{"expression": "true"}],
            }),
        ),
        object(
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": "any", "validationActions": ["Deny"]}),
        ),
    ]);
    run(scene.apiserver.kubectl("create -f").arg(file));
    let traced = scene.trace(&config_map(json!({})), "-o json");
    match version {
        "v1" => assert_eq!(traced.step("any")["outcome"], "allowed"),
        _ => assert_contains(
            traced.json()["not_checked"].to_string(),
            &["each ValidatingAdmissionPolicy", "1.30"],
        ),
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn before_1_29_nothing_is_changed_but_what_a_release_left_is_still_undone() {
    let apiserver = Apiserver::start(&[]);
    let _registered = by_own_url(&apiserver, "old");
    let relay = Relay::start(&apiserver);
    relay.claim_version("v1.28.15");
    for arguments in [
        "attach old --local 127.0.0.1:0",
        "bypass old -- echo started",
    ] {
        let mut process = Process::start(&mut relay.webhook_tap(arguments));
        assert_eq!(process.exit_code(), Some(2), "{arguments}");
        assert_contains(
            process.stderr.text(),
            &["1.28", "1.29 or later", "nothing was changed"],
        );
        assert_eq!(process.stdout.text(), "");
    }
    assert!(!relay.requests().iter().any(RelayedRequest::is_write));

    let sample = in_repository("tests/samples/formats/undo-v1.json");
    run(apiserver.kubectl("create -f").arg(sample));
    assert_contains(
        run(&mut relay.webhook_tap("status")),
        &["sample.example.com"],
    );
    run(&mut relay.webhook_tap("detach --all"));
    assert!(status(&apiserver).is_empty());
}
