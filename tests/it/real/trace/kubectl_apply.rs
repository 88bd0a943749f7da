//! Every command that sends a manifest as a dry run sends what `kubectl apply` does.

use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::cluster::{TraceCluster, allowed};
use crate::support::process::run;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

fn deployment(labels: Value, container: Value) -> Value {
    let selected = json!({"app": "web"});
    let template = json!({"metadata": {"labels": selected}, "spec": {"containers": [container]}});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "labels": labels},
        "spec": {"selector": {"matchLabels": selected}, "template": template},
    })
}

/// What a webhook judges of a request. Only kubectl keeps the last-applied annotation up to date.
fn judged_part(request: &Value) -> Value {
    let object = &request["object"];
    let mut annotations = object["metadata"]["annotations"].clone();
    annotations.as_object_mut().unwrap().remove(LAST_APPLIED);
    json!({
        "operation": request["operation"],
        "labels": object["metadata"]["labels"],
        "annotations": annotations,
        "spec": object["spec"],
    })
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn trace_check_and_bench_show_a_webhook_the_update_that_kubectl_apply_does() {
    let cluster = TraceCluster::start();
    let container = json!({"name": "app", "image": "app:1", "args": ["--old"]});
    cluster.apply(&deployment(json!({"kept": "1", "dropped": "1"}), container));
    let sidecar = json!([{
        "op": "add",
        "path": "/spec/template/spec/containers/-",
        "value": {"name": "theirs", "image": "theirs:1"},
    }]);
    let kubectl = |arguments: &str| cluster.apiserver.kubectl(arguments);
    run(kubectl("patch deployment web --type=json -p").arg(sidecar.to_string()));
    run(&mut kubectl("annotate deployment web theirs=x"));

    let reviews = Arc::<Mutex<Vec<Value>>>::default();
    let recorded = reviews.clone();
    let webhook = cluster.hook("records", "deployments", move |request| {
        // A review that a command sends to the webhook itself names no field manager.
        if request["options"]["fieldManager"].is_string() {
            recorded.lock().unwrap().push(judged_part(request));
        }
        allowed()
    });
    cluster
        .apiserver
        .register("validating", "hooks", vec![webhook]);
    let reviews_of = |mut command: Command| {
        let output = command.output().unwrap();
        let seen = std::mem::take(&mut *reviews.lock().unwrap());
        assert!(!seen.is_empty(), "{command:?} sent no dry run: {output:?}");
        seen
    };

    let container = json!({"name": "app", "image": "app:2"});
    let file = cluster.file(&[deployment(json!({"kept": "2"}), container)]);
    let expected = reviews_of(kubectl(&format!("apply --dry-run=server -f {file}"))).remove(0);
    let containers = &expected["spec"]["template"]["spec"]["containers"];
    assert_eq!(expected["labels"], json!({"kept": "2"}));
    assert_eq!(containers[0]["args"], Value::Null);
    assert_eq!(containers[1]["name"], "theirs");

    for arguments in [
        "trace --yes -f",
        "check records.example.com --probe -f",
        "bench records.example.com --through-apiserver --yes --duration 300ms --review",
    ] {
        let command = cluster
            .apiserver
            .webhook_tap(&format!("{arguments} {file}"));
        for mut review in reviews_of(command) {
            let labels = review["labels"].as_object_mut().unwrap();
            labels.remove("webhook-tap/trace");
            assert_eq!(review, expected, "{arguments}");
        }
    }
}
