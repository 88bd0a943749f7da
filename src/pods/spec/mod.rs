//! What our containers and pods have in common, in a sidecar or on their own.

mod otlp;
mod settings;

use serde_json::{Value, json};

pub use otlp::OtlpExport;
pub use settings::PodSettings;

/// The name of our container, wherever it runs.
pub const CONTAINER: &str = "webhook-tap";
/// The user of our image. The Containerfile gives it as a number, so the kubelet can tell that it
/// is not root.
pub const IMAGE_USER: u64 = 65532;

/// The requests and limits of our container, as Kubernetes quantities.
#[derive(Clone, Default)]
pub struct ContainerResources {
    pub cpu_request: String,
    pub cpu_limit: Option<String>,
    pub memory_request: String,
    pub memory_limit: String,
}

impl ContainerResources {
    pub fn spec(&self) -> Value {
        let mut spec = json!({
            "requests": {"cpu": self.cpu_request, "memory": self.memory_request},
            "limits": {"memory": self.memory_limit},
        });
        if let Some(limit) = &self.cpu_limit {
            spec["limits"]["cpu"] = limit.as_str().into();
        }
        spec
    }
}

/// A container's `securityContext` that passes the `restricted` Pod Security level, whatever the
/// pod's own settings are. User 0 leaves the user to the image or to OpenShift.
pub fn security_context(user: Option<u64>) -> Value {
    let mut context = json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": true,
        "runAsNonRoot": true,
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    if user != Some(0) {
        context["runAsUser"] = user.unwrap_or(IMAGE_USER).into();
    }
    context
}

/// The proxy's `--kube-version`, as a variable because an older image would refuse the flag.
pub fn version_variable(version: crate::record::KubeVersion) -> Value {
    json!({"name": "WEBHOOK_TAP_KUBE_VERSION", "value": version.to_string()})
}
