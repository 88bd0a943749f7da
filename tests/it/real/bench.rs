//! `bench` and `replay` with a real apiserver.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::backends::Backend;
use crate::bench::{CommandOutput, TestFolder};
use crate::support::apiserver::{Apiserver, by_service, by_url, config_map, webhook};
use crate::support::assert_contains;
use crate::support::balancer::Balancer;
use crate::support::pki::CA;
use crate::support::process::Process;
use crate::support::proxy::Proxy;
use crate::support::relay::Relay;
use crate::support::webhook::{Act, Gate, Webhook, allow, respond};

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
    let folder =
        TestFolder::new().with("calls.cap", std::fs::read(proxy.path("calls.cap")).unwrap());
    let replay = |opa: &Backend| {
        CommandOutput::of(&mut folder.command(&format!("replay calls.cap --to {}", opa.url())))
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
    let bench = |arguments: &str| {
        CommandOutput::of(&mut apiserver.webhook_tap(&format!("bench {arguments}")))
    };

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
    manifest["apiVersion"] = "v1".into();
    manifest["kind"] = "ConfigMap".into();
    let folder = TestFolder::new().with("object.json", manifest.to_string());
    let object = folder.0.path().join("object.json");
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

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_corrupt_ca_bundle_is_refused_and_only_an_absent_one_means_the_systems_roots() {
    let (apiserver, hook) = (Apiserver::start(&[]), Webhook::start(allow));
    let bundles = [
        ("corrupt", "no certificate"),
        ("blank", "\n"),
        ("absent", ""),
    ];
    let entries = bundles.map(|(name, bundle)| webhook(name, by_url(hook.port, "/", bundle)));
    apiserver.register("validating", "live", entries.into());
    let folder = TestFolder::new();
    let bench = |arguments: &str| {
        let mut command = apiserver.webhook_tap(&format!("bench {arguments} --yes --duration 1s"));
        // The system's roots trust the webhook, so falling back on them would go unnoticed.
        CommandOutput::of(command.env("SSL_CERT_FILE", folder.0.path().join("ca.pem")))
    };

    for arguments in [
        "corrupt.example.com",
        "blank.example.com",
        "corrupt.example.com --in-cluster --image a",
    ] {
        let refused = bench(arguments);
        assert_eq!((refused.code, hook.requests().len()), (2, 0), "{arguments}");
        assert_contains(refused.stderr, &["caBundle is not usable"]);
    }
    let ran = bench("absent.example.com");
    assert_eq!(
        ran.json["outcomes"],
        json!({"allowed": 20}),
        "{}",
        ran.stderr
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn calls_that_fail_open_are_counted_on_every_apiserver_from_its_own_start() {
    let gate = Gate::default();
    let (held, good_calls) = (gate.clone(), AtomicUsize::new(0));
    let hook = Webhook::start(move |request| {
        if request.json()["request"]["object"]["data"]["fail"] == "yes" {
            return vec![Act::Close];
        }
        // The first call is bench's trial. The second keeps its load from ending.
        match good_calls.fetch_add(1, SeqCst) {
            1 => [vec![Act::WaitFor(held.clone())], allow(request)].concat(),
            _ => allow(request),
        }
    });
    let fail_open = |apiserver: &Apiserver, calls| {
        for _ in 0..calls {
            let answer = apiserver.dry_run("ignored", json!({"fail": "yes"}));
            assert_eq!(answer.status(), 201);
        }
    };
    let apiservers = [7, 0].map(|earlier_failures| {
        let apiserver = Apiserver::start(&[]);
        let mut ignored = webhook("ignored", by_url(hook.port, "/", &CA.chain));
        ignored["failurePolicy"] = "Ignore".into();
        ignored["timeoutSeconds"] = 30.into();
        apiserver.register("validating", "live", vec![ignored]);
        fail_open(&apiserver, earlier_failures);
        apiserver
    });
    let relays = apiservers.each_ref().map(Relay::start);
    let balancer = Balancer::start(&relays.each_ref().map(|relay| relay.port));
    let port = balancer.port;
    let earlier_calls = hook.requests().len();

    let mut bench = Process::start(&mut relays[0].webhook_tap(&format!(
        "bench ignored.example.com --yes --through-apiserver --duration 1s -o json \
         --server https://127.0.0.1:{port}"
    )));
    hook.wait_for_requests(earlier_calls + 2);
    fail_open(&apiservers[0], 1);
    fail_open(&apiservers[1], 2);
    gate.open();
    assert_eq!(bench.exit_code(), Some(1), "{}", bench.stderr.text());
    let result: Value = serde_json::from_str(&bench.stdout.text()).unwrap();
    assert_eq!(result["failed_open"], 3, "{}", bench.stderr.text());
}

fn last_request(hook: &Webhook) -> Value {
    hook.requests().last().unwrap().json()["request"].take()
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_live_webhook_is_sent_what_its_rules_and_selectors_match() {
    let (apiserver, hook) = (Apiserver::start(&[]), Webhook::start(allow));
    let at = by_url(hook.port, "/", &CA.chain);
    let mut updates = webhook("updates", at.clone());
    updates["rules"][0]["operations"] = json!(["UPDATE"]);
    apiserver.register("validating", "live", vec![webhook("all", at), updates]);
    apiserver.create(
        "/api/v1/namespaces/default/configmaps",
        &config_map("updates", json!({"a": "b"})),
    );

    for (name, operation, source) in [
        ("all", "CREATE", "rules"),
        ("updates", "UPDATE", "borrowed"),
    ] {
        let arguments = format!("bench {name}.example.com --yes --duration 200ms");
        let ran = CommandOutput::of(&mut apiserver.webhook_tap(&arguments));
        assert_eq!(ran.code, 0, "{}", ran.stderr);
        assert_eq!(
            ran.json["reviews"]["kinds"],
            json!({format!("{operation} ConfigMap"): 1})
        );
        assert_contains(ran.json["reviews"]["source"].as_str().unwrap(), &[source]);
        let request = last_request(&hook);
        assert_eq!(request["operation"], operation);
        assert_eq!(request["object"]["metadata"]["labels"]["webhook"], name);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_manifest_reaches_an_injector_and_a_validator_as_the_apiserver_sends_it() {
    let apiserver = Apiserver::start(&[]);
    let injector = Webhook::start(|request| {
        let patch = json!([
            {"op": "add", "path": "/metadata/annotations", "value": {"injected": "yes"}},
            {"op": "add", "path": "/spec/template/spec/containers/0",
             "value": {"name": "proxy", "image": "proxy"}},
        ]);
        let patch = BASE64_STANDARD.encode(patch.to_string());
        vec![respond(
            request,
            json!({"allowed": true, "patchType": "JSONPatch", "patch": patch}),
        )]
    });
    let validator = Webhook::start(allow);
    let hooks = [("mutating", &injector), ("validating", &validator)];
    for (name, hook) in hooks {
        let mut entry = webhook(name, by_url(hook.port, "/", &CA.chain));
        entry["rules"] = json!([{
            "operations": ["CREATE"], "apiGroups": ["apps"], "apiVersions": ["v1"],
            "resources": ["deployments"],
        }]);
        entry["objectSelector"] = json!({});
        apiserver.register(name, name, vec![entry]);
    }
    let container = json!({
        "name": "app", "image": "app:1", "ports": [{"containerPort": 80}],
        "resources": {"limits": {"cpu": 1}},
    });
    let labels = json!({"app": "web"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let manifest = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    });
    // So its name is taken, too.
    apiserver.create(
        "/apis/apps/v1/namespaces/kube-public/deployments",
        &manifest,
    );
    let real = hooks.map(|(_, hook)| last_request(hook));

    let folder = TestFolder::new().with("web.json", manifest.to_string());
    let file = folder.0.path().join("web.json");
    for ((name, hook), real) in hooks.into_iter().zip(real) {
        let flags = format!(
            "--yes --duration 200ms -n kube-public -f {}",
            file.display()
        );
        let ran = CommandOutput::of(
            &mut apiserver.webhook_tap(&format!("bench {name}.example.com {flags}")),
        );
        assert_eq!(ran.code, 0, "{}", ran.stderr);
        let sent = last_request(hook);
        assert_eq!(sent["object"]["spec"]["replicas"], 1, "{}", ran.stderr);
        for field in [
            "/name",
            "/namespace",
            "/resource",
            "/object/spec",
            "/object/metadata/annotations",
        ] {
            assert_eq!(sent.pointer(field), real.pointer(field), "{name}: {field}");
        }
    }
}
