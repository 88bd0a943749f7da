//! Objects of a dozen kinds, edited at random: `trace` must send and conclude what kubectl does.
//!
//! `WEBHOOK_TAP_EDIT_SEEDS` sets the number of rounds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::{TraceCluster, allowed, with};
use crate::support::process::run;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

fn one_of(random: &mut Rng, choices: Value) -> Value {
    random.choice(choices.as_array().unwrap()).unwrap().clone()
}

/// Some of the items, at least one, in any order.
fn some_of(random: &mut Rng, items: Value) -> Value {
    let mut items = items.as_array().unwrap().clone();
    random.shuffle(&mut items);
    items.truncate(random.usize(1..=items.len()));
    items.into()
}

/// The value without its null members, as a manifest would have it.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(members) => {
            let kept = members.into_iter().filter(|(_, member)| !member.is_null());
            kept.map(|(key, member)| (key, without_nulls(member)))
                .collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn pod_template(random: &mut Rng, restart_policy: &str) -> Value {
    let mut container = |name| {
        json!({
            "name": name,
            "image": one_of(random, json!(["app:1", "app:2"])),
            "args": one_of(random, json!([null, ["a"], ["b", "a"]])),
            "env": some_of(random, json!([{"name": "A", "value": "1"}, {"name": "B", "value": "2"}, {"name": "C"}])),
            "ports": some_of(random, json!([{"containerPort": 80}, {"containerPort": 90, "protocol": "UDP"}])),
        })
    };
    let containers = json!([container("app"), container("log")]);
    let source = one_of(
        random,
        json!([{"emptyDir": {}}, {"configMap": {"name": "c"}}, {"secret": {"secretName": "s"}}]),
    );
    let spec = json!({
        "restartPolicy": restart_policy,
        "containers": some_of(random, containers),
        "volumes": [with(source, json!({"name": "data"}))],
        "tolerations": one_of(random, json!([null, [{"key": "a", "operator": "Exists"}], [{"key": "b"}]])),
    });
    json!({"metadata": {"labels": {"app": "web"}}, "spec": spec})
}

/// One random object of each kind, all with this name.
fn objects(random: &mut Rng, name: &str) -> Vec<Value> {
    let selector = json!({"matchLabels": {"app": "web"}});
    let strategies = json!([null, {"type": "Recreate"}, {"rollingUpdate": {"maxSurge": 2}}]);
    let port = |random: &mut Rng, port: u16| {
        json!({
            "port": port,
            "name": format!("p{port}{}", random.alphabetic().to_ascii_lowercase()),
        })
    };
    let ports = json!([port(random, 80), port(random, 90)]);
    let user =
        |name| json!({"kind": "User", "name": name, "apiGroup": "rbac.authorization.k8s.io"});
    let subjects = json!([user("a"), user("b"), {"kind": "ServiceAccount", "name": "a", "namespace": "default"}]);
    let rule = |resource| json!({"apiGroups": [""], "resources": [resource], "verbs": ["get"]});
    let host = |host| json!({"host": host});
    let data = json!([{"a": "YQ=="}, {"a": "Yg==", "b": "YQ=="}, null]);
    let storage = one_of(random, json!(["1Mi", "1Mi", "2Mi"]));
    let budgets = json!([{"minAvailable": 1}, {"maxUnavailable": 1}]);
    let selectors = json!([{"matchLabels": {"a": "1"}}, {"matchLabels": {"b": "1"}}]);
    let job = json!({"spec": {"template": pod_template(random, "Never")}});
    let kinds = json!({
        "apps/v1 Deployment": {
            "spec": {
                "selector": selector,
                "template": pod_template(random, "Always"),
                "strategy": one_of(random, strategies),
            },
        },
        "apps/v1 StatefulSet": {
            "spec": {
                "selector": selector,
                "template": pod_template(random, "Always"),
                "serviceName": one_of(random, json!(["a", "a", "b"])),
            },
        },
        "apps/v1 DaemonSet": {"spec": {"selector": selector, "template": pod_template(random, "Always")}},
        "batch/v1 CronJob": {"spec": {"schedule": "@daily", "jobTemplate": job}},
        "v1 Service": {
            "spec": {"ports": some_of(random, ports), "sessionAffinity": one_of(random, json!([null, "ClientIP"]))},
        },
        "v1 ConfigMap": {"data": one_of(random, data.clone()), "immutable": one_of(random, json!([null, null, true]))},
        "v1 Secret": {"data": one_of(random, data.clone()), "stringData": one_of(random, data)},
        "v1 ServiceAccount": {
            "secrets": some_of(random, json!([{"name": "a"}, {"name": "b"}])),
            "imagePullSecrets": some_of(random, json!([{"name": "a"}, {"name": "b"}])),
        },
        "v1 PersistentVolumeClaim": {
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": storage}}},
        },
        "rbac.authorization.k8s.io/v1 Role": {"rules": some_of(random, json!([rule("pods"), rule("secrets")]))},
        "rbac.authorization.k8s.io/v1 RoleBinding": {
            "subjects": some_of(random, subjects),
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": "Role",
                "name": one_of(random, json!(["a", "a", "b"])),
            },
        },
        "networking.k8s.io/v1 Ingress": {
            "spec": {"rules": some_of(random, json!([host("a.example"), host("b.example")]))},
        },
        "policy/v1 PodDisruptionBudget": {
            "spec": with(one_of(random, budgets), json!({"selector": one_of(random, selectors)})),
        },
        "example.com/v1 Knob": {
            "spec": {
                "items": some_of(random, json!([{"name": "a"}, {"name": "b", "x": 1}])),
                "on": one_of(random, json!([null, true])),
            },
        },
    });
    let mut complete = |(kind, body): (&String, &Value)| {
        let (api_version, kind) = kind.split_once(' ').unwrap();
        let metadata = json!({
            "name": name,
            "labels": one_of(random, json!([null, {"a": "1"}, {"a": "2", "b": "1"}])),
            "finalizers": some_of(random, json!(["example.com/a", "example.com/b"])),
        });
        without_nulls(with(
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}),
            body.clone(),
        ))
    };
    kinds
        .as_object()
        .unwrap()
        .iter()
        .map(&mut complete)
        .collect()
}

/// The object without what differs between clients.
fn comparable(mut object: Value) -> Value {
    let metadata = object["metadata"].as_object_mut().unwrap();
    if let Some(annotations) = metadata
        .get_mut("annotations")
        .and_then(Value::as_object_mut)
    {
        annotations.remove(LAST_APPLIED);
    }
    // They are a set.
    metadata["finalizers"]
        .as_array_mut()
        .unwrap()
        .sort_by_key(Value::to_string);
    metadata.retain(|key, _| key != "managedFields" && key != "generation");
    object
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_result_of_a_random_edit_is_that_of_kubectl_apply() {
    let cluster = TraceCluster::start();
    cluster.define_knobs();
    // The first update of each kind that it is sent, by field manager.
    let seen = Arc::<Mutex<HashMap<(String, String), Value>>>::default();
    let recorded = seen.clone();
    let record = cluster.hook("record", "", move |request| {
        let key = ["/options/fieldManager", "/kind/kind"]
            .map(|at| request.pointer(at).unwrap().as_str().unwrap().into());
        recorded
            .lock()
            .unwrap()
            .entry(key.into())
            .or_insert(comparable(request["object"].clone()));
        allowed()
    });
    let updates = json!({
        "rules": [{"operations": ["UPDATE"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"]}],
        "matchConditions": [{"name": "dry", "expression": "request.dryRun"}],
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![with(record, updates)]);
    // Without the right to make temporary webhooks, a trace is little more than the plain dry run.
    let groups = [
        "",
        "apps",
        "batch",
        "rbac.authorization.k8s.io",
        "networking.k8s.io",
        "policy",
        "example.com",
    ];
    let role = json!({
        "metadata": {"name": "editor"},
        "rules": [{"apiGroups": groups, "resources": ["*"], "verbs": ["*"]}],
    });
    cluster
        .apiserver
        .create("/apis/rbac.authorization.k8s.io/v1/clusterroles", &role);
    let kubectl = |arguments: &str| cluster.apiserver.kubectl(arguments);
    run(&mut kubectl(
        "create clusterrolebinding editor --clusterrole editor --user editor",
    ));

    let seeds = std::env::var("WEBHOOK_TAP_EDIT_SEEDS").map_or(6, |text| text.parse().unwrap());
    let mut results = HashMap::<bool, usize>::new();
    for seed in 0..seeds {
        let (mut random, name) = (Rng::with_seed(seed), format!("seed-{seed}"));
        run(&mut kubectl(&format!(
            "apply -f {}",
            cluster.file(&objects(&mut random, &name))
        )));
        let theirs =
            r#"{"spec":{"template":{"spec":{"containers":[{"name":"theirs","image":"t"}]}}}}"#;
        run(&mut kubectl(&format!(
            "patch deployment {name} -p {theirs}"
        )));
        let mut edited = objects(&mut random, &name);
        for object in &mut edited {
            // kubectl sends nothing for an object that is as it was.
            object["metadata"]["annotations"] = json!({"edited": "yes"});
        }
        seen.lock().unwrap().clear();
        let file = cluster.file(&edited);
        let output = kubectl(&format!("apply --dry-run=server -o name -f {file}"))
            .output()
            .unwrap();
        let admitted = String::from_utf8(output.stdout).unwrap();
        let traced = cluster
            .finish(&mut cluster.command(&edited, "--as editor -o json"))
            .json();
        let seen = seen.lock().unwrap();
        for object in traced["objects"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|one| one["owner"].is_null())
        {
            let kind = object["kind"].as_str().unwrap();
            let is_admitted = admitted
                .lines()
                .any(|line| line.split(['.', '/']).next() == Some(&kind.to_lowercase()));
            assert_eq!(
                object["result"] == "admitted",
                is_admitted,
                "seed {seed}: {object:#}"
            );
            let sent_by = |manager: &str| &seen[&(manager.into(), kind.into())];
            assert_eq!(
                sent_by("webhook-tap"),
                sent_by("kubectl-client-side-apply"),
                "seed {seed}"
            );
            *results.entry(is_admitted).or_default() += 1;
        }
    }
    assert_eq!(results[&true] + results[&false], 14 * seeds as usize);
}
