//! The engine on small clusters.

use serde_json::{Value, json};

use super::{ClusterModel, Loss, Recovery};
use crate::util::json::typed;
use crate::webhooks::{Registration, ResourcesAndNamespaces, WebhookConfiguration};

/// A webhook that fails closed on these resources, with its Service and Deployment in the namespace
/// of its name.
fn install(name: &str, resources: &[&str], fields: Value) -> Vec<Value> {
    let rule = json!({"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": resources});
    let mut entry = json!({
        "name": name,
        "clientConfig": {"service": {"namespace": name, "name": "hook"}},
        "rules": [rule],
    });
    entry
        .as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    let metadata = json!({"name": "hook", "namespace": name});
    vec![
        json!({"kind": "ValidatingWebhookConfiguration", "metadata": {"name": name}, "webhooks": [entry]}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": {"app": name}}}),
        workload(
            "Deployment",
            name,
            "hook",
            json!({"app": name, "tier": "system"}),
        ),
    ]
}

fn workload(kind: &str, namespace: &str, name: &str, labels: Value) -> Value {
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a"}]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, "spec": spec})
}

fn except(namespaces: &[&str]) -> Value {
    let term =
        json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": namespaces});
    json!({"namespaceSelector": {"matchExpressions": [term]}})
}

fn model(objects: &[Value]) -> ClusterModel {
    let configurations: Vec<_> = objects
        .iter()
        .filter_map(WebhookConfiguration::read)
        .collect();
    let catalog = ResourcesAndNamespaces {
        namespaces: typed(&json!([])),
        discovery: None,
    };
    ClusterModel::new(&Registration::all_in(&configurations), &catalog, objects)
}

/// What comes of losing the first backend's pods, and of a cold start.
fn results(objects: &[Value]) -> [Recovery; 2] {
    [Loss::PodsOf(vec![0]), Loss::Everything].map(|loss| {
        let outcome = model(objects).after(&loss);
        assert!(outcome.has_all_cycles);
        outcome.recovery
    })
}

#[test]
fn each_write_that_recovery_needs_can_stop_it_and_no_other() {
    use Recovery::{Recovers, Stuck};
    for (resource, expected) in [
        ("pods", [Stuck, Stuck]),
        ("pods/binding", [Stuck, Stuck]),
        ("pods/status", [Stuck, Stuck]),
        ("serviceaccounts/token", [Stuck, Stuck]),
        ("endpointslices", [Stuck, Stuck]),
        ("leases", [Stuck, Stuck]),
        ("*/*", [Stuck, Stuck]),
        ("nodes/status", [Recovers, Stuck]),
        ("certificatesigningrequests", [Recovers, Stuck]),
        ("clusterroles", [Recovers, Stuck]),
        ("pods/exec", [Recovers, Recovers]),
        ("serviceaccounts", [Recovers, Recovers]),
        ("deployments", [Recovers, Recovers]),
    ] {
        assert_eq!(
            results(&install("a", &[resource], json!({}))),
            expected,
            "{resource}"
        );
    }
}

#[test]
fn what_exempts_a_webhooks_own_pods_is_evaluated_on_its_template() {
    use Recovery::{Recovers, Stuck, Unknown};
    let condition =
        |expression| json!({"matchConditions": [{"name": "c", "expression": expression}]});
    let without = |key| json!({"objectSelector": {"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]}});
    for (fields, expected) in [
        (json!({"failurePolicy": "Ignore"}), Recovers),
        (except(&["a"]), Recovers),
        (without("tier"), Recovers),
        (without("other"), Stuck),
        (condition("request.namespace != 'a'"), Recovers),
        (
            condition("!request.userInfo.username.startsWith('system:')"),
            Recovers,
        ),
        (condition("object.metadata.labels.app != 'b'"), Stuck),
        (
            condition("!authorizer.group('').resource('x').check('skip').allowed()"),
            Unknown,
        ),
    ] {
        assert_eq!(
            results(&install("a", &["pods"], fields.clone())),
            [expected; 2],
            "{fields}"
        );
    }
    // A selector on namespaces exempts no Node.
    assert_eq!(
        results(&install(
            "a",
            &["*"],
            except(&["a", "kube-system", "kube-node-lease"])
        )),
        [Recovers, Stuck]
    );
}

#[test]
fn two_that_gate_each_other_survive_alone_and_not_a_cold_start() {
    let objects = [
        install("mesh", &["pods"], except(&["mesh"])),
        install("policy", &["pods"], except(&["policy"])),
    ]
    .concat();
    assert_eq!(results(&objects), [Recovery::Recovers, Recovery::Stuck]);
    let model = model(&objects);
    let cycles = model.after(&Loss::Everything).cycles;
    assert_eq!(
        cycles
            .iter()
            .map(|cycle| cycle.story(&model))
            .collect::<Vec<_>>(),
        [
            "policy needs its own pods in policy, which mesh must admit; mesh needs its own pods in mesh, \
             which policy must admit"
        ]
    );
    assert_eq!(
        cycles[0].exemption.covered,
        ["Pods in policy labelled app=policy"]
    );
}

#[test]
fn one_that_gates_another_comes_first() {
    let objects = [
        install("a", &["pods"], except(&["a", "b"])),
        install("b", &["pods"], except(&["b"])),
    ]
    .concat();
    let order = model(&objects).after(&Loss::Everything).order.concat();
    assert_eq!(
        order,
        [
            "the apiserver",
            "the controllers",
            "the nodes",
            "b/hook",
            "a/hook"
        ]
    );
}

#[test]
fn only_a_webhook_on_the_pod_network_waits_for_the_network_plugin() {
    let mut objects = install("a", &["pods"], except(&["a"]));
    assert_eq!(results(&objects)[1], Recovery::Recovers);
    objects.push(workload(
        "DaemonSet",
        "kube-system",
        "cilium",
        json!({"k8s-app": "cilium"}),
    ));
    assert_eq!(results(&objects), [Recovery::Recovers, Recovery::Stuck]);
    objects[2]["spec"]["template"]["spec"]["hostNetwork"] = true.into();
    assert_eq!(results(&objects)[1], Recovery::Recovers);
}

#[test]
fn a_webhook_whose_workload_is_not_found_is_never_called_safe() {
    let mut objects = install("a", &["pods"], except(&["a"]));
    objects.pop();
    assert_eq!(results(&objects), [Recovery::Unknown; 2]);
}
