//! `drill` predicts, and then the pods or the Node are really deleted. The test needs the node to itself.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::node::Namespace;
use crate::support::pki::CA;
use crate::support::wait_until;

const POLICY: &str = "drill-policy";
const MESH: &str = "drill-mesh";
const GATES: &str = "validatingwebhookconfiguration/drill-gates";

/// What is taken away.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    PolicyPods,
    /// Both webhooks' pods, and the Node.
    Everything,
}

/// A webhook that is served in the namespace `server`, and fails closed on `resource` in `gated`.
fn gate(server: &str, resource: &str, gated: &str) -> Value {
    let scope = if resource == "nodes" {
        "Cluster"
    } else {
        "Namespaced"
    };
    json!({
        "name": format!("gate.{server}.example.com"),
        "clientConfig": {
            "service": {"namespace": server, "name": "policy"},
            "caBundle": BASE64_STANDARD.encode(&CA.chain),
        },
        "rules": [{
            "operations": ["CREATE", "UPDATE"],
            "apiGroups": ["", "discovery.k8s.io"],
            "apiVersions": ["v1"],
            "resources": [resource],
            "scope": scope,
        }],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": gated}},
        "timeoutSeconds": 1,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    })
}

fn on_own(resource: &str) -> Vec<Value> {
    vec![gate(POLICY, resource, POLICY)]
}

fn on_own_with(resource: &str, field: &str, value: Value) -> Vec<Value> {
    let mut gates = on_own(resource);
    gates[0][field] = value;
    gates
}

/// How many requests the apiserver has refused because a call to this webhook failed.
fn refusals(namespace: &Namespace, webhook: &str) -> f64 {
    let metrics = namespace.request("GET", "/metrics", &Value::Null).text();
    let parts = [
        "apiserver_admission_webhook_rejection_count{",
        "calling_webhook_error",
        webhook,
    ];
    let lines = metrics
        .lines()
        .filter(|line| parts.iter().all(|part| line.contains(part)));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

fn predict(namespace: &Namespace, loss: Loss) -> Value {
    let output = namespace.webhook_tap("drill -o json").output().unwrap();
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    let is_meant = |scenario: &&Value| match loss {
        Loss::PolicyPods => scenario["target"] == format!("{POLICY}/policy"),
        Loss::Everything => scenario["scenario"] == "cold-start",
    };
    result["scenarios"]
        .as_array()
        .unwrap()
        .iter()
        .find(is_meant)
        .unwrap()
        .clone()
}

/// Replacements are held back until the old pods are dead, which would otherwise admit them.
fn lose_pods(lost: &[&Namespace], meanwhile: impl FnOnce()) {
    for namespace in lost {
        namespace.kubectl("scale deployment/policy --replicas 0");
    }
    for namespace in lost {
        wait_until("its pods are dead", || {
            namespace.kubectl("delete pods --all --force --grace-period 0");
            namespace.pods().is_empty() && namespace.check_call().is_err()
        });
    }
    meanwhile();
    for namespace in lost {
        namespace.kubectl("scale deployment/policy --replicas 1");
    }
}

#[test]
#[ignore = "needs a node: run scripts/test"]
fn what_it_predicts_happens_and_its_fix_brings_the_cluster_back() {
    let [policy, mesh] = [POLICY, MESH].map(Namespace::create);
    for namespace in [&policy, &mesh] {
        let manifests = namespace.manifests().replace("replicas: 2", "replicas: 1");
        namespace.install(&manifests.replace("seconds: 4", "seconds: 1").replace(
            "    sideEffects:",
            "    timeoutSeconds: 2\n    sideEffects:",
        ));
    }
    let not_its_own =
        json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["policy"]}]});
    let by_condition = json!([{"name": "others", "expression": "object.metadata.?labels.app.orValue('') != 'policy'"}]);
    let each_other = || vec![gate(POLICY, "pods", MESH), gate(MESH, "pods", POLICY)];
    let cases = [
        ("its own pods", on_own("pods"), Loss::PolicyPods, "stuck"),
        (
            "Ignore",
            on_own_with("pods", "failurePolicy", "Ignore".into()),
            Loss::PolicyPods,
            "recovers",
        ),
        (
            "a label",
            on_own_with("pods", "objectSelector", not_its_own),
            Loss::PolicyPods,
            "recovers",
        ),
        (
            "a condition",
            on_own_with("pods", "matchConditions", by_condition),
            Loss::PolicyPods,
            "recovers",
        ),
        (
            "bindings",
            on_own("pods/binding"),
            Loss::PolicyPods,
            "stuck",
        ),
        (
            "tokens",
            on_own("serviceaccounts/token"),
            Loss::PolicyPods,
            "stuck",
        ),
        (
            "pods' status",
            on_own("pods/status"),
            Loss::PolicyPods,
            "stuck",
        ),
        (
            "EndpointSlices",
            on_own("endpointslices"),
            Loss::PolicyPods,
            "stuck",
        ),
        (
            "each other, one lost",
            each_other(),
            Loss::PolicyPods,
            "recovers",
        ),
        (
            "each other, both lost",
            each_other(),
            Loss::Everything,
            "stuck",
        ),
        (
            "one way",
            vec![gate(POLICY, "pods", MESH)],
            Loss::Everything,
            "recovers",
        ),
        (
            "Nodes, which stay",
            on_own("nodes"),
            Loss::PolicyPods,
            "recovers",
        ),
        ("Nodes", on_own("nodes"), Loss::Everything, "stuck"),
    ];
    let node = json!({"metadata": {"name": "node", "labels": policy.get("node/node")["metadata"]["labels"]}});
    // A kubelet registers only as it starts, so the test does that for it.
    let register_node = || policy.request("POST", "/api/v1/nodes", &node);
    for (name, gates, loss, expected) in cases {
        println!("{} {name}", jiff::Timestamp::now());
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "drill-gates"},
            "webhooks": gates,
        });
        policy.apply(&configuration.to_string());
        let predicted = predict(&policy, loss);
        assert_eq!(predicted["result"], expected, "{name}: {predicted:#}");

        let lost: &[&Namespace] = if loss == Loss::Everything {
            &[&policy, &mesh]
        } else {
            &[&policy]
        };
        lose_pods(lost, || {
            if loss == Loss::Everything {
                policy.kubectl("delete node node");
                register_node();
            }
        });
        if expected == "stuck" {
            // Each step of the cycle is tried again and refused again, with nothing up that could change that.
            for step in predicted["cycle"].as_array().unwrap() {
                let webhook = step["blocked_by"].as_str().unwrap();
                let before = refusals(&policy, webhook);
                wait_until("what it needs is refused", || {
                    register_node();
                    refusals(&policy, webhook) > before
                });
            }
            assert!(
                lost.iter().all(|namespace| namespace.check_call().is_err()),
                "{name}"
            );
            policy.shell(predicted["fix"]["command"].as_str().unwrap());
            assert_eq!(predict(&policy, loss)["result"], "recovers", "{name}");
        }
        wait_until("there is a Node", || {
            [201, 409].contains(&register_node().status())
        });
        for namespace in lost {
            namespace.rolled_out("policy");
            namespace.wait_until_served();
        }
        policy.kubectl(&format!("delete {GATES}"));
    }
}
