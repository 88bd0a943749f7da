//! How a pod of ours reaches the collector.

use serde_json::{Value, json};

use super::CONTAINER;
use crate::util::json::Fields;

/// Where the collector's CA is mounted.
const OTLP_FOLDER: &str = "/var/run/webhook-tap/otlp";

/// Where and how our container exports spans and metrics. With no endpoint it exports none.
#[derive(Clone, Default)]
pub struct OtlpExport {
    pub endpoint: Option<String>,
    pub protocol: Option<String>,
    /// `[configmap/|secret/]NAME[:KEY]`
    pub ca: Option<String>,
    /// `NAME[:KEY]`
    pub headers_secret: Option<String>,
}

fn name_and_key<'a>(text: &'a str, default_key: &'a str) -> (&'a str, &'a str) {
    text.split_once([':', '/']).unwrap_or((text, default_key))
}

fn variable(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value})
}

impl OtlpExport {
    /// The container's `env`: the pod's identity and the exporter's settings.
    pub fn environment(&self, workload: &Value) -> Vec<Value> {
        let field = |name: &str, path: &str| {
            json!({
                "name": name,
                "valueFrom": {"fieldRef": {"fieldPath": path}},
            })
        };
        let mut attributes = "k8s.pod.name=$(WEBHOOK_TAP_POD),\
            k8s.namespace.name=$(POD_NAMESPACE),k8s.node.name=$(NODE_NAME)"
            .to_owned();
        if matches!(workload.kind(), "Deployment" | "StatefulSet" | "DaemonSet") {
            attributes += &format!(
                ",k8s.{}.name={}",
                workload.kind().to_ascii_lowercase(),
                workload.name()
            );
        }
        // The form that OpenTelemetry's conventions for Kubernetes give it.
        attributes +=
            &format!(",service.instance.id=$(POD_NAMESPACE).$(WEBHOOK_TAP_POD).{CONTAINER}");
        let mut variables = vec![
            field("WEBHOOK_TAP_POD", "metadata.name"),
            field("POD_NAMESPACE", "metadata.namespace"),
            field("NODE_NAME", "spec.nodeName"),
            variable("OTEL_RESOURCE_ATTRIBUTES", &attributes),
        ];
        let Some(endpoint) = &self.endpoint else {
            // With no spans of ours, the webhook's own must stay children of the apiserver's.
            variables.push(variable("OTEL_PROPAGATORS", "none"));
            return variables;
        };
        variables.push(variable("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint));
        if let Some(protocol) = &self.protocol {
            variables.push(variable("OTEL_EXPORTER_OTLP_PROTOCOL", protocol));
        }
        if self.ca.is_some() {
            let path = format!("{OTLP_FOLDER}/ca.crt");
            variables.push(variable("OTEL_EXPORTER_OTLP_CERTIFICATE", &path));
        }
        if let Some(secret) = &self.headers_secret {
            let (name, key) = name_and_key(secret, "headers");
            // Optional, so that a missing Secret costs telemetry and not the pod.
            variables.push(json!({
                "name": "OTEL_EXPORTER_OTLP_HEADERS",
                "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": true}},
            }));
        }
        variables
    }

    /// The CA's volume, and where to mount it.
    pub fn volume(&self) -> Option<(Value, &'static str)> {
        let source = self.ca.as_deref()?;
        let (field, name_field, reference) = match source.strip_prefix("secret/") {
            Some(secret) => ("secret", "secretName", secret),
            None => (
                "configMap",
                "name",
                source.strip_prefix("configmap/").unwrap_or(source),
            ),
        };
        let (name, key) = name_and_key(reference, "ca.crt");
        Some((
            json!({
                "name": "webhook-tap-otlp",
                field: {name_field: name, "items": [{"key": key, "path": "ca.crt"}]},
            }),
            OTLP_FOLDER,
        ))
    }
}
