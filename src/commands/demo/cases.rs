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
    Case {
        path: "/validate",
        behaviour: Behaviour::Allow,
        user: "alice",
        name: "web",
    },
    Case {
        path: "/mutate",
        behaviour: Behaviour::Patch,
        user: CONTROLLER,
        name: "checkout-7d9f8-",
    },
    Case {
        path: "/validate",
        behaviour: Behaviour::Deny,
        user: "bob",
        name: "debug-shell",
    },
    Case {
        path: "/verify",
        behaviour: Behaviour::AnswerLate,
        user: "ci",
        name: "payments",
    },
    Case {
        path: "/validate",
        behaviour: Behaviour::Crash,
        user: "alice",
        name: "search",
    },
    Case {
        path: "/validate",
        behaviour: Behaviour::SpeakPlainHttp,
        user: "alice",
        name: "search",
    },
];

impl Case {
    /// The creation of a Pod.
    pub fn review(&self) -> Value {
        let name_key = if self.name.ends_with('-') {
            "generateName"
        } else {
            "name"
        };
        let pod = json!({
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
        });
        let mut review = crate::admission::wrap(&pod, "CREATE", "pods", "v1");
        let request = &mut review["request"];
        (
            request["userInfo"]["username"],
            request["dryRun"],
            request["options"]["dryRun"],
        ) = (self.user.into(), false.into(), Value::Null);
        review
    }
}
