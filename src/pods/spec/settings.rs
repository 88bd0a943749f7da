//! The image, user and resources of a pod of ours, and where it may run.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::{CONTAINER, ContainerResources, security_context};
use crate::cluster::{Cluster, kinds};
use crate::pods::upload::BinaryUpload;

/// What the user chose for the pods that `attach` and `bench` start.
#[derive(Clone, Default)]
pub struct PodSettings {
    pub image: Option<String>,
    /// The stock image and the binary to upload into it, if the user chose either.
    pub base_image: Option<String>,
    pub binary: Option<PathBuf>,
    /// The upload that takes the image's place, if `prepare` has found that one is needed.
    pub upload: Option<BinaryUpload>,
    pub namespace: Option<String>,
    pub pull_secrets: Vec<String>,
    /// `KEY[=VALUE][:EFFECT]`, or `*`
    pub tolerations: Vec<String>,
    pub run_as_user: Option<u32>,
    pub resources: ContainerResources,
}

impl PodSettings {
    /// Prepares an upload if there is no image, or if one is asked for in place of the default.
    pub async fn prepare(mut self, cluster: &Cluster) -> Result<Self> {
        let has_image = self.image.as_ref().is_some_and(|image| !image.is_empty());
        if !has_image || self.base_image.is_some() || self.binary.is_some() {
            let upload =
                BinaryUpload::prepare(cluster, self.base_image.clone(), self.binary.clone());
            self.upload = Some(upload.await?);
        }
        Ok(self)
    }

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
        let mut mounts = Vec::new();
        for (volume, path) in volumes {
            mounts.push(json!({"name": volume["name"], "mountPath": path, "readOnly": true}));
        }
        let pull_secrets = self.pull_secrets.iter().map(|name| json!({"name": name}));
        let container = json!({
            "name": CONTAINER, "image": self.image, "args": args,
            "resources": self.resources.spec(),
            "securityContext": security_context(self.run_as_user.map(u64::from)),
            "volumeMounts": mounts,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        let mut spec = json!({
            "containers": [container],
            "volumes": volumes.iter().map(|(volume, _)| volume).collect::<Vec<_>>(),
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 45,
            "imagePullSecrets": pull_secrets.collect::<Vec<_>>(),
            "tolerations": self.tolerations(),
        });
        if let Some(upload) = &self.upload {
            upload.adapt(&mut spec);
        }
        kinds::PODS.with_type_meta(json!({"metadata": metadata, "spec": spec}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_taint_becomes_the_toleration_that_matches_it() {
        let settings = PodSettings {
            tolerations: ["a=b:NoSchedule", "a", "*"].map(String::from).into(),
            ..PodSettings::default()
        };
        let expected = [
            json!({"key": "a", "operator": "Equal", "value": "b", "effect": "NoSchedule"}),
            json!({"key": "a", "operator": "Exists", "value": "", "effect": ""}),
            json!({"key": "", "operator": "Exists", "value": "", "effect": ""}),
        ];
        assert_eq!(settings.tolerations(), expected);
    }
}
