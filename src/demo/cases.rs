//! What the stand-in apiserver asks, and what the webhook does about it.

use serde_json::{Value, json};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Behaviour {
    #[default]
    Allow,
    Patch,
    Deny,
    AnswerLate,
    Crash,
    /// As after a restart that lost its TLS settings.
    SpeakPlainHttp,
}

pub struct Case {
    pub path: &'static str,
    pub behaviour: Behaviour,
    user: &'static str,
    name: &'static str,
}

const CONTROLLER: &str = "system:serviceaccount:kube-system:replicaset-controller";

/// The crash comes just before plain HTTP, so that the proxy has to dial again.
pub const CASES: [Case; 6] = [
    Case { path: "/validate", behaviour: Behaviour::Allow, user: "alice", name: "web" },
    Case { path: "/mutate", behaviour: Behaviour::Patch, user: CONTROLLER, name: "checkout-7d9f8-" },
    Case { path: "/validate", behaviour: Behaviour::Deny, user: "bob", name: "debug-shell" },
    Case { path: "/verify", behaviour: Behaviour::AnswerLate, user: "ci", name: "payments" },
    Case { path: "/validate", behaviour: Behaviour::Crash, user: "alice", name: "search" },
    Case { path: "/validate", behaviour: Behaviour::SpeakPlainHttp, user: "alice", name: "search" },
];

impl Case {
    /// A Pod creation, with its fields in the apiserver's order.
    pub fn review(&self) -> Value {
        let id = format!("{:032x}", fastrand::u128(..));
        let uid = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
        let name_key = if self.name.ends_with('-') { "generateName" } else { "name" };
        let kind = json!({"group": "", "version": "v1", "kind": "Pod"});
        let resource = json!({"group": "", "version": "v1", "resource": "pods"});
        json!({"kind": "AdmissionReview", "apiVersion": "admission.k8s.io/v1", "request": {
            "uid": uid, "kind": kind, "resource": resource, "requestKind": kind, "requestResource": resource,
            "namespace": "shop", "operation": "CREATE",
            "userInfo": {"username": self.user, "groups": ["system:authenticated"]},
            "object": {
                "kind": "Pod", "apiVersion": "v1",
                "metadata": {name_key: self.name, "namespace": "shop", "labels": {"app": "shop"}},
                "spec": {
                    "containers": [{
                        "name": "app", "image": "registry.example.com/shop/app:1.42.7",
                        "ports": [{"containerPort": 8080, "protocol": "TCP"}],
                        "resources": {},
                        "securityContext": {"privileged": self.behaviour == Behaviour::Deny},
                    }],
                    "restartPolicy": "Always", "dnsPolicy": "ClusterFirst", "schedulerName": "default-scheduler",
                },
                "status": {},
            },
            "oldObject": null, "dryRun": false,
            "options": {"kind": "CreateOptions", "apiVersion": "meta.k8s.io/v1"},
        }})
    }
}
