//! The sidecar's container, and the volumes that it needs.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Options;
use super::listener::Ports;
use super::undo::{Editor, Path};
use crate::pods::spec::{CONTAINER, IMAGE_USER, security_context, version_variable};
use crate::record::Webhook;
use crate::util::json::Fields;
use crate::webhooks::Registration;
use crate::webhooks::serving_certificate::Source;
use crate::webhooks::workload::containers;
use crate::webhooks::workload::{Workload, template};

const ADMIN_PORT_NAME: &str = "tap-admin";
const TLS_FOLDER: &str = "/var/run/webhook-tap/tls";
const TOKEN_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Whether this workload's sidecar holds a port name that was the webhook's.
pub fn took_port_name(workload: &Value) -> bool {
    let sidecar = template(workload).and_then(|template| {
        containers(&template["spec"]).find(|container| container["name"] == CONTAINER)
    });
    sidecar.is_some_and(|sidecar| sidecar.text("/ports/0/name") != CONTAINER)
}

pub struct Sidecar<'a> {
    pub target: &'a Workload,
    pub options: &'a Options,
    pub ports: Ports,
    pub source: &'a Source,
    pub native: bool,
    pub port_name: &'a str,
    pub shares_pod: bool,
}

impl Sidecar<'_> {
    pub fn add_to(&self, workload: &mut Editor<'_>) {
        let pod = Path::of_pod(self.target);
        let mount = |name: &Value, folder: &str| json!({"name": name, "mountPath": folder, "readOnly": true});
        let mut volumes = Vec::from_iter(self.options.otlp.volume());
        let mut mounts = Vec::new();
        match self.source {
            Source::Volume { name, .. } => mounts.push(mount(&json!(name), TLS_FOLDER)),
            Source::Secret(_) => volumes.push((token_volume(), TOKEN_FOLDER)),
        }
        mounts.extend(
            volumes
                .iter()
                .map(|(volume, folder)| mount(&volume["name"], folder)),
        );
        let list = if self.native {
            "initContainers"
        } else {
            "containers"
        };
        workload.append(
            &pod.key(list),
            self.container(mounts),
            json!({"name": CONTAINER}),
        );
        for (volume, _) in volumes {
            workload.append(
                &pod.key("volumes"),
                volume.clone(),
                json!({"name": volume["name"]}),
            );
        }
        for secret in self
            .options
            .pull_secrets
            .iter()
            .map(|name| json!({"name": name}))
        {
            if !self
                .target
                .pod()
                .list("/imagePullSecrets")
                .contains(&secret)
            {
                workload.append(&pod.key("imagePullSecrets"), secret.clone(), secret);
            }
        }
    }

    fn container(&self, mounts: Vec<Value>) -> Value {
        let Self {
            target,
            options,
            ports,
            ..
        } = self;
        // Waiting for the certificate stops a rollout that would break the webhook. But a pod
        // with other work must not be held back by files that the webhook lacks just as much.
        let probe = if self.shares_pod && matches!(self.source, Source::Volume { .. }) {
            "/healthz"
        } else {
            "/readyz"
        };
        let mut environment = options.otlp.environment(&target.object);
        let version = options.kube_version.filter(|version| version.is_lasting());
        environment.extend(version.map(version_variable));
        let mut container = json!({
            "name": CONTAINER,
            "image": options.image,
            "args": self.arguments(),
            "env": environment,
            "ports": [
                {"name": self.port_name, "containerPort": ports.sidecar, "protocol": "TCP"},
                {"name": ADMIN_PORT_NAME, "containerPort": ports.admin, "protocol": "TCP"},
            ],
            // Once ready it stays so through a busy spell. There is no liveness probe to kill it.
            "readinessProbe": {"httpGet": {"path": probe, "port": ports.admin}, "periodSeconds": 2, "timeoutSeconds": 2, "failureThreshold": 15},
            "resources": options.resources.spec(),
            "securityContext": security_context(Some(self.user())),
            "volumeMounts": mounts,
        });
        if self.native {
            container["restartPolicy"] = "Always".into();
            // A native sidecar gets SIGTERM only after the webhook has gone, too late to move callers.
            container["lifecycle"] =
                json!({"preStop": {"httpGet": {"path": "/drain", "port": ports.admin}}});
        }
        container
    }

    /// 0 names none: OpenShift then assigns one, and refuses a pod that names any other.
    fn user(&self) -> u64 {
        let named = |spec: &Value| spec.at("/securityContext/runAsUser").as_u64();
        let of_pod = named(self.target.pod());
        let of_webhook = named(&self.target.container).or(of_pod);
        match (self.options.run_as_user, of_webhook) {
            // With none of its own, the sidecar would inherit root and not be started.
            (Some(0), _) if of_pod == Some(0) => IMAGE_USER,
            (Some(user), _) => user.into(),
            (None, Some(0)) => IMAGE_USER,
            (None, user) => user.unwrap_or(0),
        }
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
        if !target.namespace.is_empty() && !target.service_name.is_empty() {
            arguments.push(format!(
                "--upstream-server-name={}.{}.svc",
                target.service_name, target.namespace
            ));
        }
        match self.source {
            Source::Volume {
                certificate, key, ..
            } => arguments.extend([
                format!("--tls-cert={TLS_FOLDER}/{certificate}"),
                format!("--tls-key={TLS_FOLDER}/{key}"),
            ]),
            Source::Secret(secret) => arguments.push(format!("--tls-secret={secret}")),
        }
        arguments.push("--wait-for-cert".into());
        if !self.native {
            let grace = target.pod()["terminationGracePeriodSeconds"]
                .as_u64()
                .unwrap_or(30);
            arguments.push(format!("--shutdown-delay={}s", grace.div_ceil(2).min(10)));
        }
        arguments.extend(
            target
                .webhooks
                .iter()
                .flat_map(descriptions)
                .map(|webhook| format!("--webhook={webhook}"))
                .collect::<BTreeSet<_>>(),
        );
        arguments.extend(self.options.proxy_args.iter().cloned());
        arguments
    }
}

/// A webhook that has no path is called at `/`, unless its server fills one in as it starts, as Knative's does.
fn descriptions(registration: &Registration) -> Vec<Webhook> {
    let described = Webhook::from(registration);
    let service = registration.client_config.service.as_ref();
    if service.is_none_or(|service| service.path.as_ref().is_some_and(|path| !path.is_empty())) {
        return vec![described];
    }
    let on_other_paths = Webhook {
        path: None,
        ..described.clone()
    };
    vec![described, on_other_paths]
}

/// A token for the sidecar alone, which works whether or not the pod mounts one by itself.
fn token_volume() -> Value {
    json!({"name": "webhook-tap-token", "projected": {"sources": [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]}})
}
