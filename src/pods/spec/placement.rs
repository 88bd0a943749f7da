//! Where and as whom a pod of ours runs.

use serde_json::{Value, json};

use super::{CONTAINER, Resources, security_context};
use crate::cluster::kinds;
use crate::pods::upload::Upload;

#[derive(Clone, Default)]
pub struct Placement {
    pub image: Option<String>,
    /// It takes the image's place.
    pub upload: Option<Upload>,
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
    /// Each volume is mounted read-only, at the path that comes with it.
    pub fn pod(&self, mut metadata: Value, args: Vec<String>, volumes: &[(Value, &str)]) -> Value {
        metadata["labels"]["sidecar.istio.io/inject"] = "false".into();
        metadata["annotations"] = json!({
            "linkerd.io/inject": "disabled",
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        });
        let mount = |(volume, path): &(Value, &str)| json!({"name": volume["name"], "mountPath": path, "readOnly": true});
        let container = json!({
            "name": CONTAINER, "image": self.image, "args": args,
            "resources": self.resources.spec(),
            "securityContext": security_context(self.run_as_user.map(u64::from)),
            "volumeMounts": volumes.iter().map(mount).collect::<Vec<_>>(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        let mut spec = json!({
            "containers": [container],
            "volumes": volumes.iter().map(|(volume, _)| volume).collect::<Vec<_>>(),
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 45,
            "imagePullSecrets": self.pull_secrets.iter().map(|name| json!({"name": name})).collect::<Vec<_>>(),
            "tolerations": self.tolerations(),
        });
        if let Some(upload) = &self.upload {
            upload.adapt(&mut spec);
        }
        kinds::PODS.labelled(json!({"metadata": metadata, "spec": spec}))
    }
}
