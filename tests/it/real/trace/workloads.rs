//! Which requests are traced: updates, pods of workloads, and several objects.

use serde_json::{Value, json};

use super::cluster::{TraceCluster, add, allowed, config_map, denied, pod, with, workload};
use crate::support::assert_contains;
use crate::support::process::run;

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_workloads_pod_is_traced_as_its_controller_would_send_it() {
    let cluster = TraceCluster::start();
    let mirror = cluster.hook("mirror", "deployments", |_| {
        add(
            "/spec/template/spec/containers/0/image",
            json!("mirror/app:1"),
        )
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![mirror]);
    let who = cluster.hook("who", "pods", |request| {
        let pod = &request["object"];
        let said = [
            &request["userInfo"]["username"],
            &pod["spec"]["containers"][0]["image"],
            &pod["metadata"]["ownerReferences"][0]["kind"],
        ];
        denied(&said.map(|value| value.as_str().unwrap()).join(" "))
    });
    cluster.apiserver.register("validating", "hooks", vec![who]);
    let deployment = workload("Deployment", json!({}));
    let message = "system:serviceaccount:kube-system:replicaset-controller mirror/app:1 ReplicaSet";

    let traced = cluster.trace(&deployment, "-o json");
    traced.assert_adds_up();
    assert_eq!(traced.steps(0), ["built-in patched", "mirror patched"]);
    assert_eq!(
        (traced.code, &traced.step("who")["message"]),
        (1, &json!(message))
    );

    cluster.apply(&deployment);
    let live = cluster.finish(
        &mut cluster
            .apiserver
            .webhook_tap("trace deploy/web --yes -o json"),
    );
    assert_eq!(live.json()["objects"].as_array().unwrap().len(), 1);
    assert_eq!(live.step("who")["message"], message);

    let claim = json!({
        "metadata": {"name": "data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}},
    });
    let mut set = workload("StatefulSet", json!({"volumeClaimTemplates": [claim]}));
    set["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}]);
    let traced = cluster.trace(&set, "-o json");
    assert_eq!(traced.json()["objects"][1]["name"], "web-0");
    assert_eq!(traced.steps(1), ["built-in patched", "who denied"]);

    let missing = cluster.finish(&mut cluster.apiserver.webhook_tap("trace deploy/absent --yes"));
    assert_eq!(missing.code, 2);
    assert_contains(missing.stderr, &["deploy/absent", "not found"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn an_object_that_exists_is_traced_as_the_update_that_apply_would_make() {
    let cluster = TraceCluster::start();
    cluster.apply(&config_map(json!({"owner": "me", "a": "1"})));
    run(&mut cluster
        .apiserver
        .kubectl("annotate configmap settings theirs=x"));
    let keeps = cluster.hook("keeps", "configmaps", |request| {
        if request["object"]["data"]["owner"].is_null() {
            denied(&format!(
                "{} drops {}",
                request["operation"], request["oldObject"]["data"]["owner"]
            ))
        } else {
            allowed()
        }
    });
    cluster
        .apiserver
        .register("validating", "hooks", vec![keeps]);
    let traced = cluster.trace(
        &config_map(json!({"a": "2"})),
        "-o json --field /metadata/annotations/theirs",
    );
    assert_eq!(traced.json()["objects"][0]["field"]["submitted"], "x");
    traced.assert_adds_up();
    assert_eq!(traced.step("keeps")["message"], r#""UPDATE" drops "me""#);
    assert_eq!(
        run(&mut cluster
            .apiserver
            .kubectl("get configmap settings -o jsonpath={.data.a}")),
        "1"
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn every_kind_of_a_chart_adds_up_behind_a_catch_all_webhook() {
    let cluster = TraceCluster::start();
    let all = json!({
        "rules": [{
            "operations": ["*"],
            "apiGroups": ["*"],
            "apiVersions": ["*"],
            "resources": ["*"],
        }],
    });
    let note = cluster.hook("note", "", |request| {
        if request["object"]["metadata"]["annotations"].is_null() {
            add("/metadata/annotations", json!({"seen": "yes"}))
        } else {
            add("/metadata/annotations/seen", json!("yes"))
        }
    });
    cluster.define_knobs();
    cluster
        .apiserver
        .register("mutating", "hooks", vec![with(note, all)]);
    let object = |version: &str, kind: &str, rest| {
        with(
            json!({"apiVersion": version, "kind": kind, "metadata": {"name": "web"}}),
            rest,
        )
    };
    let job = json!({
        "template": {"spec": with(pod()["spec"].clone(), json!({"restartPolicy": "Never"}))},
    });
    let objects = [
        object("v1", "Namespace", json!({})),
        object(
            "v1",
            "Service",
            json!({"spec": {"type": "NodePort", "ports": [{"port": 80}]}}),
        ),
        object("v1", "ServiceAccount", json!({})),
        object("batch/v1", "Job", json!({"spec": job})),
        object(
            "batch/v1",
            "CronJob",
            json!({"spec": {"schedule": "@daily", "jobTemplate": {"spec": job}}}),
        ),
        workload("DaemonSet", json!({})),
        object(
            "rbac.authorization.k8s.io/v1",
            "ClusterRole",
            json!({"rules": []}),
        ),
        object(
            "example.com/v1",
            "Knob",
            json!({"spec": {"ratio": 0.123456789, "text": "é\u{7}\u{2028}😀\"\\", "env": {"A": "b"}}}),
        ),
    ];
    let traced = cluster.finish(&mut cluster.command(&objects, "--yes -o json"));
    traced.assert_adds_up();
    assert_eq!(
        traced.json()["objects"].as_array().unwrap().len(),
        // Each of the three workloads has a pod, and the CronJob a Job too.
        objects.len() + 4
    );
    assert_eq!(
        traced.steps(objects.len() + 3),
        ["built-in allowed", "note patched"]
    );

    let in_new = with(
        pod(),
        json!({"metadata": {"name": "a", "namespace": "web"}}),
    );
    let files = [
        objects[0].clone(),
        in_new,
        object("example.com/v9", "Unknown", json!({})),
    ];
    let partly = cluster.finish(&mut cluster.command(&files, "--yes -o json"));
    assert_eq!(
        (
            partly.code,
            partly.json()["objects"].as_array().unwrap().len()
        ),
        (2, 1)
    );
    assert_contains(
        partly.stdout,
        &["apply the Namespace first", "does not serve Unknown"],
    );

    let misspelt = cluster.trace(&with(config_map(json!({})), json!({"date": {}})), "");
    assert_eq!(misspelt.code, 1);
    assert_contains(misspelt.stdout, &["unknown field \"date\""]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_template_of_an_unknown_kind_decides_nothing_and_a_misplaced_annotation_is_found() {
    let cluster = TraceCluster::start();
    cluster.define_knobs();
    let inject = cluster.hook("inject", "pods", |request| {
        if request["object"]["metadata"]["annotations"]["example.com/inject"] == "true" {
            add(
                "/spec/containers/-",
                json!({"name": "agent", "image": "agent:1"}),
            )
        } else {
            allowed()
        }
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![inject]);
    let knob = |container: Value| {
        let annotations = json!({"example.com/inject": "true", "example.com/team": "shop"});
        json!({
            "apiVersion": "example.com/v1",
            "kind": "Knob",
            "metadata": {"name": "web", "annotations": annotations},
            "spec": {"template": {"spec": {"containers": [container]}}},
        })
    };

    // As in a Knative Service, the container has no name.
    let unnamed = cluster.trace(&knob(json!({"image": "app:1"})), "-o json");
    assert_eq!(
        (
            unnamed.code,
            unnamed.json()["objects"].as_array().unwrap().len()
        ),
        (0, 1)
    );
    assert_contains(unnamed.stdout, &["not known to make pods"]);

    let named = cluster.trace(&knob(json!({"name": "app", "image": "app:1"})), "-o json");
    assert_eq!(named.findings(), ["not_on_template inject.example.com"]);
    let pod = &named.json()["objects"][1];
    assert_eq!((named.code, &pod["assumed"]), (0, &json!(true)));
    let message = pod["findings"][0]["message"].as_str().unwrap();
    assert!(
        message.contains("annotation example.com/inject") && !message.contains("team"),
        "{message}"
    );
}
