//! What every pod of ours has in common.

use serde_json::{Value, json};

use crate::commands::inject::{CONTAINER, Resources, security_context};
use crate::k8s::kinds;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The pods")]
pub struct Placement {
    /// The webhook-tap image
    #[arg(long, value_name = "REF", env = "WEBHOOK_TAP_IMAGE")]
    pub image: Option<String>,
    /// Where to run them [default: the webhook's namespace]
    #[arg(long, short)]
    pub namespace: Option<String>,
    /// A pull secret in that namespace; repeatable
    #[arg(long, value_name = "NAME", alias = "image-pull-secret")]
    pull_secret: Vec<String>,
    /// A taint to tolerate: KEY[=VALUE][:EFFECT], or * for all; repeatable
    #[arg(long, value_name = "TAINT")]
    toleration: Vec<String>,
    /// Their user; 0 leaves that to the image or to OpenShift [default: 65532]
    #[arg(long, value_name = "UID")]
    run_as_user: Option<u32>,
    #[command(flatten)]
    resources: Resources,
}

impl Placement {
    fn tolerations(&self) -> Vec<Value> {
        let toleration = |text: &String| {
            let (taint, effect) = text.split_once(':').unwrap_or((text, ""));
            let (key, value) = taint.split_once('=').unwrap_or((taint.trim_matches('*'), ""));
            json!({"key": key, "operator": if value.is_empty() { "Exists" } else { "Equal" }, "value": value, "effect": effect})
        };
        self.toleration.iter().map(toleration).collect()
    }

    /// A pod of one container, which passes the `restricted` level and stays out of any mesh.
    pub fn pod(&self, mut metadata: Value, args: Vec<String>) -> Value {
        metadata["labels"]["sidecar.istio.io/inject"] = "false".into();
        metadata["annotations"] =
            json!({"linkerd.io/inject": "disabled", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"});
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
            "imagePullSecrets": self.pull_secret.iter().map(|name| json!({"name": name})).collect::<Vec<_>>(),
            "tolerations": self.tolerations(),
        }}))
    }
}
