//! What each step shows.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use super::cluster::{
    TraceCluster, add, allowed, config_map, denied, entry, has_policies, pod, times_policies, with,
};
use crate::real::backends::Backend;
use crate::support::terminal::assert_fits;
use crate::support::webhook::refusing_port;
use crate::support::{assert_contains, wait_until};

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn wants(expression: &str, message: &str) -> Value {
    json!({"validations": [{"expression": expression, "message": message}]})
}

fn add_policies(cluster: &TraceCluster) {
    cluster.policy(
        "advice",
        "configmaps",
        "Warn",
        wants("has(object.metadata.labels.team)", "name a team"),
    );
    cluster.policy(
        "keys",
        "configmaps",
        "Deny",
        wants("!has(object.data.forbidden)", "no such key, please"),
    );
    cluster.policy(
        "size",
        "configmaps",
        "Deny",
        wants("size(object.data) < 2", "one key at most"),
    );
    let only_big =
        json!({"matchConditions": [{"name": "is-big", "expression": "size(object.data) > 9"}]});
    cluster.policy(
        "unused",
        "configmaps",
        "Deny",
        with(wants("false", "never"), only_big),
    );
    cluster.policy("wide", "pods", "Deny", wants("false", "never"));
}

#[test]
#[ignore = "needs kube-apiserver, OPA and kopf: run scripts/test"]
fn opa_kopf_and_policies_each_give_their_own_verdict() {
    let cluster = TraceCluster::start();
    let (opa, kopf) = (Backend::opa(), Backend::kopf(&cluster.apiserver));
    let hook = |name, port, path| entry(name, "configmaps", port, path);
    let relabel = cluster.hook("relabel", "configmaps", |_| {
        add("/metadata/labels/mutated-by", json!("me"))
    });
    cluster.apiserver.register(
        "mutating",
        "hooks",
        vec![hook("label", kopf.port, "/label"), relabel],
    );
    let validating = vec![
        hook("opa", opa.port, "/"),
        hook("check", kopf.port, "/check"),
    ];
    cluster
        .apiserver
        .register("validating", "hooks", validating);
    if has_policies() {
        add_policies(&cluster);
    }
    wait_until("kopf and the policies are ready", || {
        let answer = cluster.apiserver.dry_run("none", json!({"fine": "x"}));
        let warnings = answer.all("warning").len();
        if !has_policies() {
            return warnings == 1;
        }
        warnings == 2
            && cluster
                .apiserver
                .dry_run("none", json!({"a": "", "b": ""}))
                .status()
                == 422
    });

    let fine = cluster.trace(
        &config_map(json!({"fine": "x"})),
        "-o json --field /metadata/labels/mutated-by",
    );
    fine.assert_adds_up();
    let (policies, rejected) = if has_policies() {
        (
            "advice allowed, keys allowed, size allowed, unused skipped, ",
            "rejected by 4 steps",
        )
    } else {
        ("", "rejected by 2 steps")
    };
    let expected = format!(
        "built-in allowed, label patched, relabel patched, {policies}opa allowed, check allowed"
    );
    assert_eq!((fine.code, fine.steps(0).join(", ")), (0, expected));
    let change = |op, before, after| {
        json!([{
            "op": op,
            "path": "/metadata/labels/mutated-by",
            "before": before,
            "after": after,
        }])
    };
    assert_eq!(fine.step("label")["changes"], change("add", None, "kopf"));
    assert_eq!(
        fine.step("relabel")["changes"],
        change("replace", Some("kopf"), "me")
    );
    assert_eq!(fine.step("check")["warnings"], json!(["checked by kopf"]));
    assert_eq!(fine.step("opa")["warnings"], json!([]));
    assert!(
        ["label", "opa"]
            .iter()
            .all(|name| fine.step(name)["took_ms"].is_number())
    );
    assert_eq!(
        fine.json()["objects"][0]["field"]["set_by"],
        json!([
            {"webhook": "label.example.com", "type": "mutating", "before": null, "after": "kopf"},
            {"webhook": "relabel.example.com", "type": "mutating", "before": "kopf", "after": "me"},
        ])
    );

    let bad = config_map(json!({"forbidden": "x", "other": "y"}));
    let refused = cluster.trace(&bad, "-o json");
    refused.assert_adds_up();
    assert_eq!(
        (refused.code, text(&refused.json()["objects"][0]["result"])),
        (1, "rejected")
    );
    let denials = ["opa", "check"].map(|name| refused.step(name));
    assert!(
        denials.iter().all(|step| step["outcome"] == "denied"),
        "{denials:#?}"
    );
    assert_eq!(denials[0]["message"], "key 'forbidden' is not allowed");

    let printed = cluster.trace(&bad, "").stdout;
    let parts = [
        "CREATE ConfigMap default/settings",
        "~ /metadata/labels/mutated-by: \"kopf\" → \"me\"",
        "warning: checked by kopf",
        rejected,
    ];
    assert_contains(&printed, &parts);

    if has_policies() {
        assert_eq!(fine.step("advice")["warnings"], json!(["name a team"]));
        assert_contains(text(&fine.step("unused")["reason"]), &["is-big"]);
        assert_eq!(fine.step("keys")["took_ms"].is_number(), times_policies());
        let (keys, size) = (refused.step("keys"), refused.step("size"));
        assert_eq!(
            [&keys["outcome"], &size["outcome"], &size["message"]],
            ["denied", "denied", "one key at most"]
        );
        assert_contains(printed, &["1 more for other kinds"]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_skipped_webhook_names_what_excluded_the_object() {
    let cluster = TraceCluster::start();
    let hook =
        |name: &str, fields| with(cluster.hook(name, "pods", |_| denied("was called")), fields);
    let condition = |name: &str, expression: &str| json!({"name": name, "expression": expression});
    let rule = |operation: &str, version: &str| {
        json!({
            "rules": [{
                "operations": [operation],
                "apiGroups": [""],
                "apiVersions": [version],
                "resources": ["pods"],
            }],
        })
    };
    let conditions = [
        condition("broken", "object.spec.absent == 1"),
        condition("fine", "true // always"),
        condition("has-sidecar", "size(object.spec.containers) > 1"),
    ];
    let skipped = [
        (
            hook(
                "namespace",
                json!({"namespaceSelector": {"matchLabels": {"mesh": "on"}}}),
            ),
            "namespaceSelector wants mesh=on",
        ),
        (
            hook(
                "object",
                json!({"objectSelector": {"matchLabels": {"app": "db"}}}),
            ),
            "objectSelector wants app=db",
        ),
        (
            hook("condition", json!({"matchConditions": conditions})),
            "matchCondition has-sidecar is false",
        ),
        (
            hook("operation", rule("DELETE", "v1")),
            "no rule covers CREATE of pods",
        ),
        (hook("version", rule("CREATE", "v2")), "version"),
    ];
    let label = cluster.hook("label", "pods", |_| {
        add("/metadata/labels/tier", json!("gold"))
    });
    let late = with(
        cluster.hook("late", "pods", |_| allowed()),
        json!({"objectSelector": {"matchLabels": {"tier": "gold"}}}),
    );
    let mut webhooks: Vec<_> = skipped.iter().map(|(entry, _)| entry.clone()).collect();
    webhooks.extend([label, late]);
    cluster.apiserver.register("mutating", "hooks", webhooks);

    let run = cluster.trace(&pod(), "-o json");
    run.assert_adds_up();
    for (entry, reason) in skipped {
        let step = run.step(text(&entry["name"]).trim_end_matches(".example.com"));
        assert_eq!(step["outcome"], "skipped", "{step}");
        assert_contains(text(&step["reason"]), &[reason]);
    }
    assert_eq!(
        (run.code, text(&run.step("late")["outcome"])),
        (0, "allowed")
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_failure_has_its_cause_also_under_ignore_and_a_hang_is_not_paid_for_at_each_step() {
    let cluster = TraceCluster::start();
    let (_socket, closed_port) = refusing_port();
    let ignored = |entry| {
        with(
            entry,
            json!({"failurePolicy": "Ignore", "timeoutSeconds": 1}),
        )
    };
    let broken =
        json!({"matchConditions": [{"name": "typo", "expression": "object.spec.absent == 1"}]});
    let mut webhooks = vec![
        ignored(cluster.hook("hangs", "pods", |_| Value::Null)),
        ignored(entry("down", "pods", closed_port, "/")),
        ignored(with(
            cluster.hook("condition", "pods", |_| allowed()),
            broken,
        )),
    ];
    webhooks.extend((0..10).map(|number| {
        cluster.hook(&format!("quick{number}"), "pods", move |_| {
            add(&format!("/metadata/labels/q{number}"), json!("x"))
        })
    }));
    cluster.apiserver.register("mutating", "hooks", webhooks);
    let patches = ignored(cluster.hook("patches", "pods", |_| {
        add("/metadata/labels/no", json!("x"))
    }));
    cluster
        .apiserver
        .register("validating", "hooks", vec![patches]);

    let run = cluster.trace(&pod(), "-o json");
    run.assert_adds_up();
    assert_eq!(
        (run.code, text(&run.json()["objects"][0]["result"])),
        (1, "admitted")
    );
    for (name, cause) in [
        ("hangs", "timeout"),
        ("down", "connect_refused"),
        ("condition", "match_condition_failed"),
        ("patches", "invalid_patch"),
    ] {
        let step = run.step(name);
        assert_eq!(
            ["outcome", "effect", "cause"].map(|key| text(&step[key])),
            ["failed", "failed_open", cause]
        );
    }
    assert_eq!(run.step("quick9")["changes"].as_array().unwrap().len(), 1);
    assert_eq!(cluster.calls_to("hangs"), 2);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_patch_that_does_not_apply_is_laid_to_its_own_webhook() {
    let cluster = TraceCluster::start();
    let sound = cluster.hook("sound", "pods", |_| {
        add("/metadata/annotations", json!({"a": "b"}))
    });
    // Our label would give it the map that it takes for granted.
    let naive = cluster.hook("naive", "pods", |_| add("/metadata/labels/a", json!("b")));
    let naive = with(naive, json!({"failurePolicy": "Ignore"}));
    cluster
        .apiserver
        .register("mutating", "hooks", vec![sound, naive]);
    let run = cluster.trace(
        &with(pod(), json!({"metadata": {"name": "web"}})),
        "-o json",
    );
    run.assert_adds_up();
    assert_eq!(
        run.steps(0),
        ["built-in patched", "sound patched", "naive failed"]
    );
    let step = run.step("naive");
    assert_eq!(
        [&step["cause"], &step["effect"]],
        ["patch_does_not_apply", "rejected"]
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_second_round_and_what_varies_are_laid_to_the_right_steps() {
    let cluster = TraceCluster::start();
    let limits = json!({"limits": [{"type": "Container", "default": {"cpu": "1"}}]});
    cluster.apply(&json!({
        "apiVersion": "v1",
        "kind": "LimitRange",
        "metadata": {"name": "cpu"},
        "spec": limits,
    }));
    let containers = |request: &Value| {
        request["object"]["spec"]["containers"]
            .as_array()
            .unwrap()
            .clone()
    };
    let counter = AtomicUsize::new(0);
    let count = cluster.hook("count", "pods", move |request| {
        add(
            "/metadata/labels/containers",
            containers(request).len().to_string().into(),
        )
    });
    let stamp = cluster.hook("stamp", "pods", move |_| {
        add(
            "/metadata/labels/at",
            counter.fetch_add(1, SeqCst).to_string().into(),
        )
    });
    let strip = cluster.hook("strip", "pods", |request| {
        let mut labels = request["object"]["metadata"]["labels"]
            .as_object()
            .unwrap()
            .clone();
        labels.retain(|key, _| !key.contains('/'));
        add("/metadata/labels", labels.into())
    });
    let inject = cluster.hook("inject", "pods", |_| {
        let env = json!([{"name": "MODE", "value": "strict"}]);
        add(
            "/spec/containers/0",
            json!({"name": "proxy", "image": "proxy:1", "env": env}),
        )
    });
    let count = with(count, json!({"reinvocationPolicy": "IfNeeded"}));
    let webhooks = vec![stamp, count, strip, inject];
    cluster.apiserver.register("mutating", "hooks", webhooks);
    let has_limits = cluster.hook("limits", "pods", move |request| {
        let proxy = &containers(request)[0];
        let is_fine =
            proxy["resources"]["limits"]["cpu"] == "1" && proxy["env"][0]["value"] == "strict";
        json!({"allowed": is_fine && request["object"]["metadata"]["name"].is_string()})
    });
    cluster
        .apiserver
        .register("validating", "hooks", vec![has_limits]);

    let unnamed = with(
        pod(),
        json!({"metadata": {"generateName": "web-", "labels": {"app": "web"}}}),
    );
    let run = cluster.trace(&unnamed, "-o json --field /spec/containers/1/resources");
    run.assert_adds_up();
    let expected = "built-in patched, stamp patched, count patched, strip allowed, inject patched, \
        built-in patched again, count patched again, limits allowed";
    assert_eq!(run.steps(0).join(", "), expected);
    let paths = |name| {
        run.step(name)["changes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|change| change["path"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(paths("inject"), ["/spec/containers/0"]);
    assert_eq!(paths("count"), ["/metadata/labels/containers"]);
    let set_by = &run.json()["objects"][0]["field"]["set_by"];
    assert_eq!(
        (set_by.as_array().unwrap().len(), text(&set_by[0]["type"])),
        (1, "built-in")
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn steps_that_do_not_add_up_are_called_so() {
    let cluster = TraceCluster::start();
    let moody = cluster.hook("moody", "pods", |request| {
        if request["options"]["fieldManager"] == "webhook-tap" {
            add("/spec/hostname", json!("plain"))
        } else {
            allowed()
        }
    });
    cluster.apiserver.register("mutating", "hooks", vec![moody]);
    let found = cluster.trace(&pod(), "-o json").json();
    assert_eq!(found["objects"][0]["adds_up"], false);
    assert_contains(
        found["not_checked"].to_string(),
        &["do not add up", "/spec/hostname"],
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_apiservers_own_refusals_have_their_place() {
    let cluster = TraceCluster::start();
    let labels = json!({"pod-security.kubernetes.io/enforce": "baseline"});
    cluster.apply(&json!({
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": "strict", "labels": labels},
    }));
    let inject = cluster.hook("inject", "pods", |_| add("/spec/hostNetwork", json!(true)));
    cluster
        .apiserver
        .register("mutating", "hooks", vec![inject]);
    cluster.apiserver.register(
        "validating",
        "hooks",
        vec![cluster.hook("also", "pods", |_| denied("no"))],
    );

    let run = cluster.trace(&pod(), "-o json -n strict");
    run.assert_adds_up();
    assert_eq!(
        run.steps(0),
        [
            "built-in patched",
            "inject patched",
            "built-in denied",
            "also denied"
        ]
    );
    assert_eq!(run.step("also")["reached"], false);
    assert_contains(&run.stdout, &["violates PodSecurity", "policy_denied"]);

    let early = cluster.trace(&pod(), "-o json -n absent");
    assert_eq!(
        (early.code, early.steps(0)),
        (1, vec!["built-in denied".into()])
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn what_only_our_label_provokes_is_not_reported() {
    let cluster = TraceCluster::start();
    let other_labels = |request: &Value| {
        let labels = request["object"]["metadata"]["labels"].as_object().unwrap();
        labels
            .keys()
            .filter(|key| *key != "app")
            .cloned()
            .collect::<Vec<_>>()
    };
    let warns = cluster.hook("warns", "configmaps", move |request| {
        let warnings = vec!["an unknown label"; other_labels(request).len()];
        json!({"allowed": true, "warnings": warnings})
    });
    let denies = cluster.hook("denies", "pods", move |request| {
        other_labels(request)
            .first()
            .map_or(allowed(), |key| denied(&format!("no {key}")))
    });
    let hooks = vec![
        warns,
        denies,
        cluster.hook("anyway", "pods", |_| denied("never")),
    ];
    cluster.apiserver.register("validating", "hooks", hooks);
    let warned = cluster.trace(&config_map(json!({})), "-o json");
    assert_eq!(warned.step("warns")["warnings"], json!([]));
    let refused = cluster.trace(&pod(), "-o json");
    assert_eq!(
        refused.steps(0),
        ["built-in patched", "denies allowed", "anyway denied"]
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn long_names_fit_a_narrow_terminal_in_trace_check_and_top() {
    let (cluster, (_socket, port)) = (TraceCluster::start(), refusing_port());
    let name = "a-webhook-with-a-very-long-name-that-goes-on.admission.platform";
    cluster
        .apiserver
        .register("mutating", "hooks", vec![entry(name, "pods", port, "/")]);
    let traced = assert_fits(cluster.command(&[pod()], "--yes"));
    assert_contains(
        traced,
        &[&format!(
            "webhook-tap check mutating/hooks/{name}.example.com --probe\n"
        )],
    );
    assert_contains(
        assert_fits(cluster.apiserver.webhook_tap("check --probe")),
        &["connect_refused"],
    );
    assert_contains(
        assert_fits(cluster.apiserver.webhook_tap("top --once")),
        &["CALLS/S"],
    );
}
