//! Webhooks that gate what they need, and those that only seem to.

use serde_json::{Value, json};

use super::cluster::{IncidentCluster, check, without_pods};
use crate::support::assert_contains;
use crate::support::check::WebhookInstall;

fn gate_pods_in(install: &mut WebhookInstall, namespace: &str) {
    install.gate("", "pods");
    install.webhook["namespaceSelector"] =
        json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
}

fn deadlocks(cluster: &IncidentCluster, name: &str) -> Vec<String> {
    let mut found = check(&cluster.apiserver, "").about(name);
    found.retain(|finding| finding.ends_with("deadlock"));
    found
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_webhook_whose_pods_are_exempt_is_in_no_deadlock() {
    let cluster = IncidentCluster::start();
    let condition = |expression: &str| json!([{"name": "only", "expression": expression}]);
    let by_label =
        json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["hook"]}]});
    let cases: [(&str, &str, Value, &[&str]); 4] = [
        ("by-label", "objectSelector", by_label, &[]),
        (
            "by-name",
            "matchConditions",
            condition("request.namespace != 'by-name'"),
            &[],
        ),
        (
            "by-user",
            "matchConditions",
            condition("!request.userInfo.username.startsWith('system:')"),
            &[],
        ),
        (
            "not-at-all",
            "matchConditions",
            condition("request.namespace != 'other'"),
            &["warning self_deadlock"],
        ),
    ];
    for (name, field, value, expected) in cases {
        cluster.install(name, &[], |install| {
            gate_pods_in(install, name);
            install.webhook["rules"][0]["operations"] = json!(["UPDATE"]);
            install.webhook[field] = value.clone();
        });
        cluster.deploy(name, 2, json!({}));
        let patch = json!({"webhooks": [{"name": format!("{name}.example.com"), "rules": [
            {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]},
        ]}]});
        let command = format!("patch validatingwebhookconfiguration {name} -p {patch}");
        crate::support::process::run(&mut cluster.apiserver.kubectl(&command));
        assert_eq!(deadlocks(&cluster, name), expected, "{name}");
    }
}

/// defenseunicorns/uds-core 1795
#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn two_webhooks_that_gate_each_other_are_one_fault_with_one_fix() {
    let cluster = IncidentCluster::start();
    for (name, other) in [("policy", "mesh"), ("mesh", "policy")] {
        cluster.install(name, &[], |install| {
            without_pods(install);
            gate_pods_in(install, other);
        });
        cluster.deploy(name, 2, json!({}));
    }
    let checked = check(&cluster.apiserver, "");
    checked.assert_blames(
        "policy",
        &["mutual_deadlock", "no_endpoints"],
        &[
            "which mesh.example.com must admit",
            "which policy.example.com must admit",
            "webhook-tap bypass",
        ],
    );
    let text = cluster
        .apiserver
        .webhook_tap("check --as on-call")
        .output()
        .unwrap()
        .stdout;
    let text = String::from_utf8(text).unwrap();
    assert!(text.starts_with("2 webhooks: 1 error,"), "{text}");
    checked.run_fix(&cluster.apiserver, "policy", "mutual_deadlock");
    assert_eq!(
        [deadlocks(&cluster, "policy"), deadlocks(&cluster, "mesh")].concat(),
        [""; 0]
    );
}

/// netbirdio/kubernetes-operator 238
#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_webhook_that_is_refusing_the_network_plugins_pods_is_the_cause() {
    let cluster = IncidentCluster::start();
    let labels = json!({"k8s-app": "cilium"});
    let pod = json!({"hostNetwork": true, "containers": [{"name": "agent", "image": "cilium"}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let path = "/apis/apps/v1/namespaces/kube-system/daemonsets";
    cluster
        .apiserver
        .create(path, &json!({"metadata": {"name": "cilium"}, "spec": spec}));
    cluster.install("bird", &[], |install| gate_pods_in(install, "kube-system"));
    cluster.deploy("bird", 2, json!({}));
    cluster.warn(
        "kube-system",
        ("DaemonSet", "cilium"),
        "FailedCreate",
        "Error creating: Internal error occurred: failed calling webhook \"bird.example.com\": failed to call \
         webhook: Post \"https://hook.bird.svc:443/?timeout=10s\": No agent available",
    );
    let checked = check(&cluster.apiserver, "bird.example.com");
    assert_contains(
        checked.text("bird"),
        &["stopping the pods of DaemonSet kube-system/cilium"],
    );
    checked.run_fix(&cluster.apiserver, "bird", "self_deadlock");
    assert_eq!(deadlocks(&cluster, "bird"), [""; 0]);
}
