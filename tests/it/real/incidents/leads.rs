//! Incidents whose cause is one object further than the fault itself.

use serde_json::{Value, json};

use super::cluster::{IncidentCluster, check, issued, without_pods};
use crate::support::assert_contains;
use crate::support::kubelet::NODE;
use crate::support::pki::{CA, Pair, for_names};
use crate::support::process::run;

const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

fn create_service(cluster: &IncidentCluster, namespace: &str, name: &str) {
    let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 443}]}});
    cluster.apiserver.create(
        &format!("/api/v1/namespaces/{namespace}/services"),
        &service,
    );
}

/// metallb/metallb-operator 431
#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn another_operators_pod_is_no_reason_for_a_new_certificate() {
    let cluster = IncidentCluster::start();
    let others = Pair::ca("other", None, |_| {}).leaf(for_names(&["other.shared.svc"]));
    let _servers = cluster.install("shared", &[&issued(&CA, "shared", 365), &others], |install| {
        for (pod, owner) in install.pods.iter_mut().zip(["hook", "other"]) {
            let name = format!("{owner}-5d4f8c7b9d");
            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": owner});
            pod["metadata"]["ownerReferences"] = json!([owner]);
            pod["metadata"]["ownerReferences"][0]["controller"] = true.into();
        }
    });
    create_service(&cluster, "shared", "other");
    let checked = check(&cluster.apiserver, "shared.example.com");
    let first = &checked.report["findings"][0];
    assert_contains(
        first["fix"].as_str().unwrap(),
        &["add a label that only the webhook's pods have"],
    );
    let text = checked.text("shared");
    assert_contains(&text, &["another program answers"]);
    assert!(
        !text.contains("Issue") && !text.contains("same certificate source"),
        "{text}"
    );
}

/// Azure/karpenter-provider-azure 607
#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_crd_whose_service_is_in_another_namespace_is_no_orphan() {
    let cluster = IncidentCluster::start();
    create_service(&cluster, "kube-public", "converter");
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    let version = |name: &str| json!({"name": name, "served": true, "storage": name == "v1", "schema": schema});
    let client = json!({"service": {"namespace": "kube-system", "name": "converter"}});
    let spec = json!({
        "group": "example.com",
        "names": {"plural": "pools", "kind": "Pool"},
        "scope": "Cluster",
        "versions": [version("v1"), version("v2")],
        "conversion": {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": client}},
    });
    cluster.apiserver.create(
        CRDS,
        &json!({"metadata": {"name": "pools.example.com"}, "spec": spec}),
    );
    let checked = check(&cluster.apiserver, "");
    assert_contains(
        checked.text("pools"),
        &["one of that name is in the namespace kube-public"],
    );
    assert!(!checked.report.to_string().contains("orphaned"));
    checked.run_fix(&cluster.apiserver, "pools", "service_not_found");
    assert!(
        !check(&cluster.apiserver, "")
            .report
            .to_string()
            .contains("service_not_found")
    );
}

/// opendatahub-io/opendatahub-operator 3808
#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_webhook_that_outlived_its_service_goes_with_its_fix() {
    let cluster = IncidentCluster::start();
    cluster.install("leaving", &[], |install| {
        without_pods(install);
        install.webhook["rules"][0]["operations"] = json!(["DELETE"]);
    });
    run(&mut cluster.apiserver.kubectl("delete service hook -n leaving"));
    run(&mut cluster
        .apiserver
        .kubectl("delete namespace leaving --wait=false"));
    let checked = check(&cluster.apiserver, "");
    checked.assert_blames(
        "leaving",
        &["orphaned_configuration", "service_not_found"],
        &["DELETE"],
    );
    checked.run_fix(&cluster.apiserver, "leaving", "orphaned_configuration");
    assert_eq!(check(&cluster.apiserver, "").report["findings"], json!([]));
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn the_secret_in_an_injectors_annotation_is_read() {
    let cluster = IncidentCluster::start();
    cluster.install("injected", &[], |install| {
        install.webhook["clientConfig"]["caBundle"] = Value::Null
    });
    let annotate = "annotate validatingwebhookconfiguration injected cert-manager.io/inject-ca-from-secret=injected/ca";
    run(&mut cluster.apiserver.kubectl(annotate));
    let checked = || check(&cluster.apiserver, "injected.example.com");
    assert_contains(
        checked().text("injected"),
        &["the Secret injected/ca, which does not exist"],
    );
    let secret = json!({"metadata": {"name": "ca"}, "stringData": {"ca.crt": CA.chain}});
    cluster
        .apiserver
        .create("/api/v1/namespaces/injected/secrets", &secret);
    assert_contains(
        checked().text("injected"),
        &["lacks the annotation cert-manager.io/allow-direct-injection"],
    );
    checked().run_fix(&cluster.apiserver, "injected", "ca_bundle_invalid");
    assert_contains(checked().text("injected"), &["which is ready"]);
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_lost_node_and_those_whom_a_fault_has_hit_are_named() {
    let cluster = IncidentCluster::start();
    cluster.install("stranded", &[], |install| {
        install.pods.truncate(1);
        install.pods[0]["spec"]["nodeName"] = format!("not-{NODE}").into();
        install.slice["endpoints"] = json!([]);
    });
    let failure = "Error creating: Internal error occurred: failed calling webhook \"stranded.example.com\": EOF";
    cluster.warn(
        "default",
        ("ReplicaSet", "web-5d4f8c7b9d"),
        "FailedCreate",
        failure,
    );
    let checked = check(&cluster.apiserver, "stranded.example.com");
    assert_contains(checked.text("stranded"), &["on the node not-fargate-1"]);
    assert_eq!(
        checked.report["findings"][0]["blocked_workloads"],
        json!(["Deployment default/web"])
    );
    checked.run_fix(&cluster.apiserver, "stranded", "no_endpoints");
    assert!(
        !check(&cluster.apiserver, "stranded.example.com")
            .text("stranded")
            .contains("on the node")
    );

    cluster.install("open", &[], |install| {
        without_pods(install);
        install.gate("", "pods");
        install.webhook["failurePolicy"] = "Ignore".into();
        // With no such Service port, the apiserver dials nothing.
        install.webhook["clientConfig"]["service"]["port"] = 1.into();
    });
    let pod = json!({"metadata": {"name": "bare"}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    for namespace in ["open", "default"] {
        cluster
            .apiserver
            .create(&format!("/api/v1/namespaces/{namespace}/pods"), &pod);
    }
    check(&cluster.apiserver, "open.example.com").run_fix(
        &cluster.apiserver,
        "open",
        "service_port_missing",
    );
    let findings = &check(&cluster.apiserver, "open.example.com").report["findings"];
    assert_eq!(
        findings[0]["unchecked_pods"],
        json!(["open/bare"]),
        "{findings:#}"
    );
}
