//! What the stand-in apiserver asks, and what the webhook does about it.

use serde_json::{Value, json};

/// What the webhook does with the next call.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum WebhookBehaviour {
    #[default]
    Allow,
    Patch,
    Deny,
    AnswerLate,
    Crash,
    /// As after a restart that lost its TLS settings.
    SpeakPlainHttp,
}

/// One call of the demo: who creates which Pod, and how the webhook behaves.
pub struct DemoCall {
    pub path: &'static str,
    pub behaviour: WebhookBehaviour,
    user: &'static str,
    name: &'static str,
}

/// The user as which a ReplicaSet creates its Pods.
const CONTROLLER: &str = "system:serviceaccount:kube-system:replicaset-controller";

/// The calls, in order. The crash comes just before plain HTTP, so that the proxy has to dial again.
pub const CASES: [DemoCall; 6] = [
    DemoCall {
        path: "/validate",
        behaviour: WebhookBehaviour::Allow,
        user: "alice",
        name: "web",
    },
    DemoCall {
        path: "/mutate",
        behaviour: WebhookBehaviour::Patch,
        user: CONTROLLER,
        name: "checkout-7d9f8-",
    },
    DemoCall {
        path: "/validate",
        behaviour: WebhookBehaviour::Deny,
        user: "bob",
        name: "debug-shell",
    },
    DemoCall {
        path: "/verify",
        behaviour: WebhookBehaviour::AnswerLate,
        user: "ci",
        name: "payments",
    },
    DemoCall {
        path: "/validate",
        behaviour: WebhookBehaviour::Crash,
        user: "alice",
        name: "search",
    },
    DemoCall {
        path: "/validate",
        behaviour: WebhookBehaviour::SpeakPlainHttp,
        user: "alice",
        name: "search",
    },
];

impl DemoCall {
    /// The AdmissionReview for the creation of the Pod.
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
                    "securityContext": {"privileged": self.behaviour == WebhookBehaviour::Deny},
                }],
                "restartPolicy": "Always", "dnsPolicy": "ClusterFirst",
                "schedulerName": "default-scheduler",
            },
            "status": {},
        });
        let mut review = crate::admission::wrap(&pod, "CREATE", "pods", "v1");
        let request = &mut review["request"];
        request["userInfo"]["username"] = self.user.into();
        request["dryRun"] = false.into();
        request["options"]["dryRun"] = Value::Null;
        review
    }
}
