//! Where and as whom a pod of ours runs.

use serde_json::{Value, json};

use super::{CONTAINER, Resources, security_context};
use crate::k8s::kinds;

#[derive(Clone, Default)]
pub struct Placement {
    pub image: Option<String>,
    pub namespace: Option<String>,
    pub pull_secrets: Vec<String>,
    /// `KEY[=VALUE][:EFFECT]`, or `*`
    pub tolerations: Vec<String>,
    pub run_as_user: Option<u32>,
    pub resources: Resources,
}

impl Placement {
    fn tolerations(&self) -> Vec<Value> {
        let toleration = |text: &String| {
            let (taint, effect) = text.split_once(':').unwrap_or((text, ""));
            let (key, value) = taint
                .split_once('=')
                .unwrap_or((taint.trim_matches('*'), ""));
            json!({
                "key": key,
                "operator": if value.is_empty() { "Exists" } else { "Equal" },
                "value": value,
                "effect": effect,
            })
        };
        self.tolerations.iter().map(toleration).collect()
    }

    /// A pod of one container, which passes the `restricted` level and stays out of any mesh.
    pub fn pod(&self, mut metadata: Value, args: Vec<String>) -> Value {
        metadata["labels"]["sidecar.istio.io/inject"] = "false".into();
        metadata["annotations"] = json!({
            "linkerd.io/inject": "disabled",
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        });
        let container = json!({
            "name": CONTAINER, "image": self.image, "args": args,
            "resources": self.resources.spec(),
            "securityContext": security_context(self.run_as_user.map(u64::from)),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        kinds::PODS.labelled(json!({"metadata": metadata, "spec": {
            "containers": [container],
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 45,
            "imagePullSecrets": self.pull_secrets.iter().map(|name| json!({"name": name})).collect::<Vec<_>>(),
            "tolerations": self.tolerations(),
        }}))
    }
}
