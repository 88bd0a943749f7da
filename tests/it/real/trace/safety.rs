//! What a trace must not do to a cluster or give away.

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::cluster::{TraceCluster, add, allowed, config_map, denied, has_policies, pod, with};
use crate::support::apiserver::CONFIGMAPS;
use crate::support::process::{Process, run};
use crate::support::{assert_contains, wait_until};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn values_reach_neither_the_output_nor_the_log_and_their_changes_are_named() {
    let cluster = TraceCluster::start();
    let secrets = ["first-hunter2", "second-hunter2", "third-hunter2"];
    let encoded = secrets.map(|secret| BASE64_STANDARD.encode(secret));
    let value = "/spec/containers/0/env/0/value";
    let mut with_env = pod();
    with_env["spec"]["containers"][0]["env"] = json!([{"name": "PASSWORD", "value": secrets[0]}]);
    with_env["spec"]["containers"][0]["env"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "KEY", "value": "key-hunter2"}));
    with_env["spec"]["containers"][0]["args"] = json!(["--key=key-hunter2"]);
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "db"},
        "stringData": {"name": secrets[0]},
    });
    // Applying it copies its values into an annotation.
    cluster.apply(&secret);
    with_env["metadata"]["annotations"] =
        json!({"copy": with_env.to_string(), "url": format!("db://{}", secrets[0])});
    let setting = |name: &str, resource: &str, path: &'static str, value: &str| {
        let value = json!(value);
        cluster.hook(name, resource, move |_| add(path, value.clone()))
    };
    let webhooks = vec![
        setting("env1", "pods", value, secrets[1]),
        setting("env2", "pods", value, secrets[2]),
        cluster.hook("echo", "pods", move |request| {
            add(
                "/metadata/annotations/echo",
                request["object"].pointer(value).unwrap().clone(),
            )
        }),
        setting("data1", "secrets", "/data/name", &encoded[1]),
        setting("data2", "secrets", "/data/name", &encoded[2]),
    ];
    cluster.apiserver.register("mutating", "hooks", webhooks);
    let quoting = |name, resource| {
        cluster.hook(name, resource, |request| {
            let object = &request["object"];
            let env = &object["spec"]["containers"][0]["env"];
            json!({"allowed": true, "warnings": [format!("saw {} {env}", object["data"])]})
        })
    };
    cluster.apiserver.register(
        "validating",
        "hooks",
        vec![quoting("quote1", "pods"), quoting("quote2", "secrets")],
    );

    let mut seen = String::new();
    for (object, names, path) in [
        (&with_env, ["env1", "env2"], value),
        (&secret, ["data1", "data2"], "/data/name"),
    ] {
        let traced = cluster.trace(object, &format!("-o json -vv --field {path}"));
        traced.assert_adds_up();
        let change =
            json!([{"op": "replace", "path": path, "before": "[withheld]", "after": "[withheld]"}]);
        assert_eq!(
            names.map(|name| traced.step(name)["changes"].clone()),
            [change.clone(), change]
        );
        seen += &(traced.stdout + &traced.stderr + &cluster.trace(object, "").stdout);
    }
    let log = std::fs::read_to_string(
        cluster
            .apiserver
            .kubeconfig()
            .with_file_name("apiserver.log"),
    )
    .unwrap();
    assert_contains(&log, &["no such key: tap="]);
    for spelling in encoded
        .iter()
        .map(String::as_str)
        .chain(["hunter2", "PASSWORD"])
    {
        let leaks: Vec<_> = seen
            .lines()
            .chain(log.lines())
            .filter(|line| line.contains(spelling))
            .collect();
        assert!(leaks.is_empty(), "{spelling}: {leaks:#?}");
    }
}

/// A trace that stays at a webhook which hangs for its dry runs alone, with or without its label.
fn start_held_trace(cluster: &TraceCluster, name: &str) -> Process {
    let before = cluster.calls_to("hold");
    let object = with(
        config_map(json!({})),
        json!({"metadata": {"name": name, "labels": {"app": "web"}}}),
    );
    let process = Process::start(&mut cluster.command(&[object], "--yes"));
    wait_until("the trace is at the webhook", || {
        let requests = cluster.server.requests();
        let held = requests
            .iter()
            .filter(|request| request.second_word().starts_with("/hold"));
        held.skip(before)
            .any(|request| is_held(&request.json()["request"]))
    });
    process
}

fn is_held(request: &Value) -> bool {
    let manager = request["options"]["fieldManager"]
        .as_str()
        .unwrap_or_default();
    manager.contains(".c1.") && (request["name"] == "labelled" || manager.contains("u."))
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn others_requests_are_unchanged_meanwhile_and_nothing_stays_on_any_way_out() {
    let cluster = TraceCluster::start();
    let strip = cluster.hook("strip", "configmaps", |request| {
        if request["name"] == "labelled" || request["name"] == "sample" {
            allowed()
        } else {
            add("/metadata/labels", json!({"only": "this"}))
        }
    });
    let hold = cluster.hook("hold", "configmaps", |request| {
        if is_held(request) {
            Value::Null
        } else {
            allowed()
        }
    });
    cluster.apiserver.register(
        "mutating",
        "hooks",
        vec![strip, with(hold, json!({"timeoutSeconds": 30}))],
    );
    if has_policies() {
        let spec = json!({"validations": [{"expression": "false"}]});
        cluster.policy("advice", "configmaps", "Audit", spec);
    }
    let others = || {
        let calls = cluster.calls_to("strip");
        let answers = ["?dryRun=All", "?dryRun=All&fieldManager=x.w.c0.p0.v.", ""].map(|query| {
            let answer = cluster.apiserver.request(
                "POST",
                &format!("{CONFIGMAPS}{query}"),
                &config_map(json!({})),
            );
            json!([
                answer.status(),
                answer.all("warning"),
                answer.json()["metadata"]["labels"]
            ])
        });
        let deleted =
            cluster
                .apiserver
                .request("DELETE", &format!("{CONFIGMAPS}/settings"), &Value::Null);
        (answers, deleted.status(), cluster.calls_to("strip") - calls)
    };
    let undisturbed = others();
    assert_eq!(
        (&undisturbed.0[2], undisturbed.2),
        (&json!([201, [], {"only": "this"}]), 3)
    );

    let asked = cluster.finish(&mut cluster.command(&[config_map(json!({}))], ""));
    assert_eq!(asked.code, 2);
    assert_contains(
        asked.stderr,
        &["MutatingWebhookConfiguration 0--webhook-tap-", "--yes"],
    );

    for (name, signal) in [
        ("labelled", Signal::INT),
        ("unlabelled", Signal::TERM),
        ("unlabelled", Signal::KILL),
    ] {
        let mut trace = start_held_trace(&cluster, name);
        let is_unlabelled = cluster
            .leftovers()
            .iter()
            .any(|name| name.ends_with("-unlabelled"));
        assert_eq!(is_unlabelled, name == "unlabelled");
        assert_eq!(others(), undisturbed);
        let status: Value =
            serde_json::from_str(&run(&mut cluster.apiserver.webhook_tap("status -o json")))
                .unwrap();
        assert_eq!(status["active"][0]["kind"], "trace");
        trace.signal(signal);
        assert_eq!(trace.exit_code(), (signal != Signal::KILL).then_some(2));
        wait_until("its objects have gone", || cluster.leftovers().is_empty());
    }

    let mut trace = start_held_trace(&cluster, "labelled");
    run(&mut cluster.apiserver.webhook_tap("detach --all"));
    assert_eq!(cluster.leftovers(), Vec::<String>::new());
    trace.signal(Signal::INT);
    assert_eq!(trace.exit_code(), Some(2));
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn without_the_right_to_write_configurations_it_gives_what_it_can() {
    let cluster = TraceCluster::start();
    let label = cluster.hook("label", "configmaps", |_| {
        add("/metadata/labels/seen", json!("yes"))
    });
    let picky = with(
        cluster.hook("picky", "configmaps", |_| allowed()),
        json!({"objectSelector": {"matchLabels": {"a": "b"}}}),
    );
    cluster
        .apiserver
        .register("mutating", "hooks", vec![label, picky]);
    let keys = cluster.hook("keys", "configmaps", |request| {
        if request["object"]["data"].is_null() {
            allowed()
        } else {
            denied("no keys")
        }
    });
    cluster
        .apiserver
        .register("validating", "hooks", vec![keys]);
    for command in [
        "create clusterrole reader --verb=get,list \
         --resource=mutatingwebhookconfigurations,validatingwebhookconfigurations,namespaces",
        "create clusterrole writer --verb=get,create --resource=configmaps",
        "create clusterrolebinding reader --clusterrole=reader --user=dev",
        "create clusterrolebinding writer --clusterrole=writer --user=dev",
    ] {
        run(&mut cluster.apiserver.kubectl(command));
    }
    wait_until("the roles are in force", || {
        cluster
            .apiserver
            .kubectl("auth can-i create configmaps --as dev")
            .output()
            .unwrap()
            .status
            .success()
    });

    let admitted = cluster.trace(&config_map(json!({})), "--as dev -o json");
    assert_eq!(
        (admitted.code, admitted.steps(0).join(", ").as_str()),
        (0, "mutating patched, picky skipped")
    );
    assert_eq!(
        admitted.json()["objects"][0]["changes"][0]["path"],
        "/metadata/labels/seen"
    );
    let parts = [
        "label.example.com, keys.example.com",
        "create mutatingwebhookconfigurations",
    ];
    assert_contains(admitted.json()["not_checked"].to_string(), &parts);
    let refused = cluster.trace(&config_map(json!({"a": "b"})), "--as dev -o json");
    assert_eq!(
        (refused.code, &refused.step("keys")["message"]),
        (1, &json!("no keys"))
    );
}
