//! The sidecar's container, and the volumes that it needs.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Options;
use super::certificate::Source;
use super::listener::Ports;
use super::target::{Target, template};
use super::undo::Editor;
use crate::k8s::containers;
use crate::proxy::Webhook;
use crate::util::json::Fields;

pub const NAME: &str = "webhook-tap";
const ADMIN_PORT_NAME: &str = "tap-admin";
const TLS_FOLDER: &str = "/var/run/webhook-tap/tls";
const OTLP_FOLDER: &str = "/var/run/webhook-tap/otlp";
const TOKEN_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const IMAGE_USER: u64 = 65532;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "OTLP export from the pods")]
pub struct Otlp {
    /// The collector, as the pods reach it
    #[arg(long, value_name = "URL")]
    pub otlp_endpoint: Option<String>,
    /// Its protocol [default: http/protobuf]
    #[arg(long, value_name = "PROTOCOL", value_parser = ["grpc", "http/protobuf"], requires = "otlp_endpoint")]
    otlp_protocol: Option<String>,
    /// Its CA, in the pods' namespace: [configmap/|secret/]NAME[:KEY] [default key: ca.crt]
    #[arg(long, value_name = "SOURCE", requires = "otlp_endpoint")]
    otlp_ca: Option<String>,
    /// A Secret in the pods' namespace that holds NAME=VALUE,… headers: NAME[:KEY] [default key: headers]
    #[arg(long, value_name = "SECRET", requires = "otlp_endpoint")]
    otlp_headers_secret: Option<String>,
}

fn name_and_key<'a>(text: &'a str, default_key: &'a str) -> (&'a str, &'a str) {
    text.split_once([':', '/']).unwrap_or((text, default_key))
}

fn variable(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value})
}

impl Otlp {
    /// The pod's identity and the exporter's settings.
    pub fn environment(&self, workload: &Value) -> Vec<Value> {
        let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let mut attributes =
            "k8s.pod.name=$(WEBHOOK_TAP_POD),k8s.namespace.name=$(POD_NAMESPACE),k8s.node.name=$(NODE_NAME)".to_owned();
        if matches!(workload.kind(), "Deployment" | "StatefulSet" | "DaemonSet") {
            attributes += &format!(",k8s.{}.name={}", workload.kind().to_ascii_lowercase(), workload.name());
        }
        let mut variables = vec![
            field("WEBHOOK_TAP_POD", "metadata.name"),
            field("POD_NAMESPACE", "metadata.namespace"),
            field("NODE_NAME", "spec.nodeName"),
            variable("OTEL_RESOURCE_ATTRIBUTES", &attributes),
        ];
        let Some(endpoint) = &self.otlp_endpoint else {
            // With no spans of ours, the webhook's own must stay children of the apiserver's.
            variables.push(variable("OTEL_PROPAGATORS", "none"));
            return variables;
        };
        variables.push(variable("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint));
        variables.extend(self.otlp_protocol.iter().map(|protocol| variable("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)));
        variables.extend(
            self.otlp_ca.iter().map(|_| variable("OTEL_EXPORTER_OTLP_CERTIFICATE", &format!("{OTLP_FOLDER}/ca.crt"))),
        );
        variables.extend(self.otlp_headers_secret.iter().map(|secret| {
            let (name, key) = name_and_key(secret, "headers");
            // Optional, so that a missing Secret costs telemetry and not the pod.
            json!({"name": "OTEL_EXPORTER_OTLP_HEADERS", "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": true}}})
        }));
        variables
    }

    /// The CA's volume, and where to mount it.
    pub fn volume(&self) -> Option<(Value, &'static str)> {
        let source = self.otlp_ca.as_deref()?;
        let secret = source.strip_prefix("secret/");
        let (name, key) = name_and_key(secret.or(source.strip_prefix("configmap/")).unwrap_or(source), "ca.crt");
        let (field, name_field) = if secret.is_some() { ("secret", "secretName") } else { ("configMap", "name") };
        Some((
            json!({"name": "webhook-tap-otlp", field: {name_field: name, "items": [{"key": key, "path": "ca.crt"}]}}),
            OTLP_FOLDER,
        ))
    }
}

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "The container's resources")]
pub struct Resources {
    #[arg(long, value_name = "QUANTITY", default_value = "10m", value_parser = quantity)]
    cpu_request: String,
    /// [default: none, since throttling would add to every call]
    #[arg(long, value_name = "QUANTITY", value_parser = quantity)]
    cpu_limit: Option<String>,
    #[arg(long, value_name = "QUANTITY", default_value = "32Mi", value_parser = quantity)]
    memory_request: String,
    #[arg(long, value_name = "QUANTITY", default_value = "256Mi", value_parser = quantity)]
    memory_limit: String,
}

fn quantity(text: &str) -> Result<String, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let is_valid =
        number.parse::<f64>().is_ok() && ["", "m", "k", "M", "G", "T", "Ki", "Mi", "Gi", "Ti"].contains(&unit);
    if is_valid { Ok(text.into()) } else { Err("give a Kubernetes quantity, such as 50m or 128Mi".into()) }
}

impl Resources {
    pub fn spec(&self) -> Value {
        let mut spec = json!({"requests": {"cpu": self.cpu_request, "memory": self.memory_request}, "limits": {"memory": self.memory_limit}});
        if let Some(limit) = &self.cpu_limit {
            spec["limits"]["cpu"] = limit.as_str().into();
        }
        spec
    }
}

/// Passes the `restricted` Pod Security level whatever the pod's own settings are.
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

/// Whether this workload's sidecar holds a port name that was the webhook's.
pub fn took_port_name(workload: &Value) -> bool {
    let sidecar = template(workload)
        .and_then(|template| containers(&template["spec"]).find(|container| container["name"] == NAME));
    sidecar.is_some_and(|sidecar| sidecar.text("/ports/0/name") != NAME)
}

pub struct Sidecar<'a> {
    pub target: &'a Target,
    pub options: &'a Options,
    pub ports: Ports,
    pub source: &'a Source,
    pub native: bool,
    pub port_name: &'a str,
    pub shares_pod: bool,
}

impl Sidecar<'_> {
    pub fn add_to(&self, workload: &mut Editor<'_>) {
        let pod = self.target.pod_path();
        let mount = |name: &Value, folder: &str| json!({"name": name, "mountPath": folder, "readOnly": true});
        let mut volumes = Vec::from_iter(self.options.otlp.volume());
        let mut mounts = Vec::new();
        match self.source {
            Source::Volume { name, .. } => mounts.push(mount(&json!(name), TLS_FOLDER)),
            Source::Secret(_) => volumes.push((token_volume(), TOKEN_FOLDER)),
        }
        mounts.extend(volumes.iter().map(|(volume, folder)| mount(&volume["name"], folder)));
        let list = if self.native { "initContainers" } else { "containers" };
        workload.append(&pod.key(list), self.container(mounts), json!({"name": NAME}));
        for (volume, _) in volumes {
            workload.append(&pod.key("volumes"), volume.clone(), json!({"name": volume["name"]}));
        }
        for secret in self.options.pull_secrets.iter().map(|name| json!({"name": name})) {
            if !self.target.pod().list("/imagePullSecrets").contains(&secret) {
                workload.append(&pod.key("imagePullSecrets"), secret.clone(), secret);
            }
        }
    }

    fn container(&self, mounts: Vec<Value>) -> Value {
        let Self { target, options, ports, .. } = self;
        // Waiting for the certificate stops a rollout that would break the webhook. But a pod
        // with other work must not be held back by files that the webhook lacks just as much.
        let probe =
            if self.shares_pod && matches!(self.source, Source::Volume { .. }) { "/healthz" } else { "/readyz" };
        let own_user = [&target.container, target.pod()]
            .into_iter()
            .find_map(|spec| spec.at("/securityContext/runAsUser").as_u64());
        let mut container = json!({
            "name": NAME,
            "image": options.image,
            "args": self.arguments(),
            "env": options.otlp.environment(&target.object),
            "ports": [
                {"name": self.port_name, "containerPort": ports.sidecar, "protocol": "TCP"},
                {"name": ADMIN_PORT_NAME, "containerPort": ports.admin, "protocol": "TCP"},
            ],
            // Once ready it stays so through a busy spell. There is no liveness probe to kill it.
            "readinessProbe": {"httpGet": {"path": probe, "port": ports.admin}, "periodSeconds": 2, "timeoutSeconds": 2, "failureThreshold": 15},
            "resources": options.resources.spec(),
            "securityContext": security_context(options.run_as_user.map(u64::from).or(own_user.filter(|user| *user > 0))),
            "volumeMounts": mounts,
        });
        if self.native {
            container["restartPolicy"] = "Always".into();
            // A native sidecar gets SIGTERM only after the webhook has gone, too late to move callers.
            container["lifecycle"] = json!({"preStop": {"httpGet": {"path": "/drain", "port": ports.admin}}});
        }
        container
    }

    fn arguments(&self) -> Vec<String> {
        let Self { target, ports, .. } = self;
        let mut arguments = vec![
            "proxy".to_owned(),
            format!("--listen=:{}", ports.sidecar),
            format!("--admin-listen=:{}", ports.admin),
            format!("--upstream=https://127.0.0.1:{}", ports.webhook),
            "--upstream-verify=report".into(),
        ];
        if !target.namespace.is_empty() {
            arguments.push(format!("--upstream-server-name={}.{}.svc", target.service_name, target.namespace));
        }
        match self.source {
            Source::Volume { certificate, key, .. } => arguments
                .extend([format!("--tls-cert={TLS_FOLDER}/{certificate}"), format!("--tls-key={TLS_FOLDER}/{key}")]),
            Source::Secret(secret) => arguments.push(format!("--tls-secret={secret}")),
        }
        arguments.push("--wait-for-cert".into());
        if !self.native {
            let grace = target.pod()["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
            arguments.push(format!("--shutdown-delay={}s", grace.div_ceil(2).min(10)));
        }
        arguments.extend(
            target
                .webhooks
                .iter()
                .map(|webhook| format!("--webhook={}", Webhook::from(webhook)))
                .collect::<BTreeSet<_>>(),
        );
        arguments.extend(self.options.proxy_args.iter().cloned());
        arguments
    }
}

/// A token for the sidecar alone, which works whether or not the pod mounts one by itself.
fn token_volume() -> Value {
    json!({"name": "webhook-tap-token", "projected": {"sources": [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]}})
}
