//! Admission policies in a trace: slow ones, wordy ones, and those that mutate.

use serde_json::{Value, json};

use super::cluster::{
    TraceCluster, add, config_map, has_policies, pod, rules, times_policies, with,
};
use crate::support::apiserver::{Apiserver, MINOR};
use crate::support::process::run;
use crate::support::{assert_contains, wait_until};

fn wants(expression: &str, message: &str) -> Value {
    json!({"validations": [{"expression": expression, "message": message}]})
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn wordy_policies_all_show_their_verdicts_and_one_that_passes_has_its_own_time() {
    if !has_policies() {
        return;
    }
    let cluster = TraceCluster::start();
    let numbers = format!("{:?}", (0..40).collect::<Vec<_>>());
    let slow = format!("{numbers}.all(a, {numbers}.all(b, {numbers}.all(c, a + b + c >= 0)))");
    cluster.policy("a-quick", "configmaps", "Deny", wants("true", "never"));
    cluster.policy("a-slow", "configmaps", "Deny", wants(&slow, "never"));
    let wordy: Vec<_> = (0..8)
        .map(|index| {
            json!({
                "expression": "false",
                "message": format!("{index} {}", "word ".repeat(60)),
            })
        })
        .collect();
    for index in 0..6 {
        cluster.policy(
            &format!("wordy-{index}"),
            "configmaps",
            "Deny",
            json!({"validations": wordy}),
        );
    }
    let traced = cluster.trace(&config_map(json!({})), "-o json");
    for index in 0..6 {
        assert_eq!(
            traced.step(&format!("wordy-{index}"))["outcome"],
            "denied",
            "{}",
            traced.stdout
        );
    }
    if !times_policies() {
        assert!(
            traced.step("a-slow")["took_ms"].is_null(),
            "{}",
            traced.stdout
        );
        return;
    }
    // Both are the apiserver's own figures, and one has 64,000 times the work of the other.
    let took = |name| traced.step(name)["took_ms"].as_f64().unwrap();
    assert!(
        took("a-slow") > 1.0 && took("a-slow") > took("a-quick"),
        "{}",
        traced.stdout
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_policy_whose_parameters_may_not_be_read_costs_only_its_own_step() {
    if !has_policies() {
        return;
    }
    let cluster = TraceCluster::start();
    let secrets = json!({"paramKind": {"apiVersion": "v1", "kind": "Secret"}});
    cluster.policy(
        "a-secret",
        "configmaps",
        "Deny",
        with(wants("true", "never"), secrets),
    );
    cluster.policy("plain", "configmaps", "Warn", wants("false", "careful"));
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": "tracer"},
        "rules": [
            {"apiGroups": ["admissionregistration.k8s.io"], "resources": ["*"], "verbs": ["*"]},
            {"apiGroups": [""], "resources": ["configmaps", "namespaces"], "verbs": ["*"]},
        ],
    });
    cluster.apply(&role);
    run(&mut cluster
        .apiserver
        .kubectl("create clusterrolebinding tracer --clusterrole tracer --user tracer"));
    let traced = cluster.trace(&config_map(json!({})), "--as tracer -o json");
    assert_eq!(traced.step("plain")["warnings"], json!(["careful"]));
    let notes = traced.json()["not_checked"].clone();
    assert_eq!(notes.as_array().unwrap().len(), 1, "{notes}");
    assert_contains(notes[0]["what"].as_str().unwrap(), &["a-secret"]);
}

fn create_mutating_policy(cluster: &TraceCluster, name: &str, mutation: Value, fields: Value) {
    let mut rules = rules("pods");
    rules[0]["operations"] = json!(["CREATE"]);
    let spec = json!({
        "matchConstraints": {"resourceRules": rules},
        "mutations": [mutation],
        "reinvocationPolicy": "Never",
    });
    for (plural, spec) in [
        ("mutatingadmissionpolicies", with(spec, fields)),
        (
            "mutatingadmissionpolicybindings",
            json!({"policyName": name}),
        ),
    ] {
        let path = format!("/apis/admissionregistration.k8s.io/v1beta1/{plural}");
        cluster
            .apiserver
            .create(&path, &json!({"metadata": {"name": name}, "spec": spec}));
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn each_mutating_policy_acts_once_and_has_its_own_step() {
    if *MINOR < 34 {
        return;
    }
    let cluster = TraceCluster::on(Apiserver::start(&[
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
    ]));
    let patch = |expression: &str| json!({"patchType": "JSONPatch", "jsonPatch": {"expression": expression}});
    let merge = |expression: &str| {
        json!({
            "patchType": "ApplyConfiguration",
            "applyConfiguration": {"expression": expression},
        })
    };
    let append = "[JSONPatch{op: 'add', path: '/spec/tolerations/-', \
                  value: Object.spec.tolerations{key: 'gpu', operator: 'Exists'}}]";
    let in_each = "Object{spec: Object.spec{containers: object.spec.containers.map(c, \
                   Object.spec.containers{name: c.name, workingDir: '/' + c.name})}}";
    let label = "Object{metadata: Object.metadata{labels: {'tier': 'gold'}}}";
    let never = json!({"matchConditions": [{"name": "is-db", "expression": "object.metadata.name == 'db'"}]});
    create_mutating_policy(&cluster, "append", patch(append), json!({}));
    create_mutating_policy(&cluster, "each", merge(in_each), json!({}));
    create_mutating_policy(&cluster, "unused", merge(label), never);
    wait_until("the policies are in force", || {
        let answer =
            cluster
                .apiserver
                .request("POST", "/api/v1/namespaces/default/pods?dryRun=All", &pod());
        answer.text().contains("gpu") && answer.text().contains("workingDir")
    });
    let policies = [
        "built-in patched",
        "append patched",
        "each patched",
        "unused skipped",
    ];
    let paths = |step: Value| {
        step["changes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|one| one["path"].clone())
            .collect::<Value>()
    };
    assert_eq!(cluster.trace(&pod(), "-o json").steps(0), policies);

    let inject = cluster.hook("inject", "pods", |_| {
        add(
            "/spec/containers/-",
            json!({"name": "proxy", "image": "proxy:1"}),
        )
    });
    let mut on_creation = rules("pods");
    on_creation[0]["operations"] = json!(["CREATE"]);
    let inject = with(inject, json!({"rules": on_creation}));
    let count = cluster.hook("count", "pods", |request| {
        json!({"allowed": request["object"]["spec"].to_string().matches("gpu").count() == 1})
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![inject]);
    cluster
        .apiserver
        .register("validating", "hooks", vec![count]);
    let traced = cluster.trace(&pod(), "-o json");
    traced.assert_adds_up();
    assert_eq!(
        traced.steps(0),
        [&policies[..], &["inject patched", "count allowed"]].concat()
    );
    assert_eq!(paths(traced.step("append")), json!(["/spec/tolerations/2"]));
    assert_eq!(
        paths(traced.step("each")),
        json!(["/spec/containers/0/workingDir"])
    );
    assert_eq!(paths(traced.step("inject")), json!(["/spec/containers/1"]));
    let built_in = traced.json()["objects"][0]["steps"][0]["changes"].to_string();
    assert!(
        !built_in.contains("gpu") && !built_in.contains("workingDir"),
        "{built_in}"
    );
}
