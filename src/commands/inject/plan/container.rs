//! The sidecar's container, and the volumes and rights that it needs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::editor::{EditPath, Editor};
use super::ports::PodPorts;
use crate::cluster::{ObjectName, kinds};
use crate::commands::inject::InjectOptions;
use crate::pods::spec::{CONTAINER, IMAGE_USER, security_context, version_variable};
use crate::record::KubeVersion;
use crate::record::WebhookFlag;
use crate::util::json::Fields;
use crate::webhooks::Registration;
use crate::webhooks::serving_certificate::KeySources;
use crate::webhooks::workload::{WebhookWorkload, containers, template};

/// From this version the proxy is a native sidecar. Before it, a named port on one is left out of
/// EndpointSlices (kubernetes/kubernetes#128850), which would be a total outage.
const NATIVE_SIDECARS: KubeVersion = KubeVersion(1, 33);
const ADMIN_PORT_NAME: &str = "tap-admin";
const TLS_FOLDER: &str = "/var/run/webhook-tap/tls";
const TOKEN_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const SECRET_FLAG: &str = "--tls-search-secret";

pub fn is_native(options: &InjectOptions) -> bool {
    options
        .kube_version
        .is_some_and(|version| version >= NATIVE_SIDECARS)
}

/// The sidecar's container in a workload's pod template.
fn sidecar_in(workload: &Value) -> Option<&Value> {
    containers(&template(workload)?["spec"]).find(|container| container["name"] == CONTAINER)
}

/// Whether this workload's sidecar holds a port name that was the webhook's.
pub fn took_port_name(workload: &Value) -> bool {
    let first_port = sidecar_in(workload).map(|sidecar| sidecar.text("/ports/0/name"));
    first_port.is_some_and(|name| name != CONTAINER && name != ADMIN_PORT_NAME)
}

/// The namespaces of the Secrets that this workload's sidecar reads, where its Roles are.
pub fn role_namespaces(workload: &Value) -> Vec<String> {
    let arguments = sidecar_in(workload).map_or(&[][..], |sidecar| sidecar.list("/args"));
    let flags = arguments
        .iter()
        .filter_map(|argument| argument.as_str()?.split_once('='));
    flags
        .filter(|(flag, _)| [SECRET_FLAG, "--tls-secret"].contains(flag))
        .filter_map(|(_, name)| Some(name.parse::<ObjectName>().ok()?.namespace))
        .collect()
}

/// All that decides the sidecar's container.
pub struct Sidecar<'a> {
    pub workload: &'a WebhookWorkload,
    pub options: &'a InjectOptions,
    pub ports: PodPorts,
    pub keys: &'a KeySources,
    /// The name of its port, if that is a new one.
    pub port_name: Option<&'a str>,
}

impl Sidecar<'_> {
    pub fn add_to(&self, editor: &mut Editor<'_>) {
        let mount = |name: &Value, folder: &str| json!({"name": name, "mountPath": folder, "readOnly": true});
        let mut mounts = Vec::new();
        let mut new_volumes = Vec::new();
        for (index, name) in self.keys.volumes.iter().enumerate() {
            let mut name = json!(name);
            if let Some(copy) = self.readable_copy(&name, index) {
                name = copy["name"].clone();
                new_volumes.push(copy);
            }
            mounts.push(mount(&name, &tls_folder(index)));
        }
        let mut own_volumes: Vec<_> = self.options.otlp.volume().into_iter().collect();
        if !self.keys.secrets.is_empty() {
            own_volumes.push((token_volume(), TOKEN_FOLDER));
        }
        for (volume, folder) in own_volumes {
            mounts.push(mount(&volume["name"], folder));
            new_volumes.push(volume);
        }

        let pod = EditPath::of_pod(self.workload);
        let list = if is_native(self.options) {
            "initContainers"
        } else {
            "containers"
        };
        editor.append_named(&pod.key(list), self.container(mounts));
        for volume in new_volumes {
            editor.append_named(&pod.key("volumes"), volume);
        }
        for name in &self.options.pull_secrets {
            let secret = json!({"name": name});
            if !self
                .workload
                .pod()
                .list("/imagePullSecrets")
                .contains(&secret)
            {
                editor.append_named(&pod.key("imagePullSecrets"), secret);
            }
        }
    }

    /// The same Secret as a volume of the sidecar's own, if only root may read the webhook's.
    fn readable_copy(&self, name: &Value, index: usize) -> Option<Value> {
        if !self.workload.pod().at("/securityContext/fsGroup").is_null() {
            return None;
        }
        let mut copy = self.workload.volume(name.as_str()?)?.clone();
        if !remove_private_modes(&mut copy) {
            return None;
        }
        copy["name"] = format!("{CONTAINER}-tls-{index}").into();
        Some(copy)
    }

    fn container(&self, mounts: Vec<Value>) -> Value {
        let Self {
            workload,
            options,
            ports,
            ..
        } = self;
        let mut environment = options.otlp.environment(&workload.object);
        let version = options.kube_version.filter(|version| version.is_lasting());
        environment.extend(version.map(version_variable));
        let port = |name: &str, number: u16| json!({"name": name, "containerPort": number, "protocol": "TCP"});
        let mut declared = vec![port(ADMIN_PORT_NAME, ports.admin)];
        if let Some(name) = self.port_name {
            declared.insert(0, port(name, ports.sidecar));
        }
        // Once ready it stays so through a busy spell. There is no liveness probe to kill it.
        let readiness = json!({
            "httpGet": {"path": "/readyz", "port": ports.admin},
            "periodSeconds": 2,
            "timeoutSeconds": 2,
            "failureThreshold": 15,
        });
        let mut container = json!({
            "name": CONTAINER,
            "image": options.image,
            "args": self.arguments(),
            "env": environment,
            "ports": declared,
            "readinessProbe": readiness,
            "resources": self.resources(),
            "securityContext": security_context(Some(self.user())),
            "volumeMounts": mounts,
        });
        if is_native(options) {
            container["restartPolicy"] = "Always".into();
            // A native sidecar gets SIGTERM only after the webhook has gone, which is too late to
            // move callers.
            let drain = json!({"httpGet": {"path": "/drain", "port": ports.admin}});
            container["lifecycle"] = json!({"preStop": drain});
        }
        container
    }

    /// A quota or a policy may demand a CPU limit of every container. The webhook's own meets it,
    /// and the proxy needs less CPU than any webhook.
    fn resources(&self) -> Value {
        let mut resources = self.options.resources.spec();
        let webhooks_limit = self.workload.container.at("/resources/limits/cpu");
        if resources["limits"]["cpu"].is_null() && !webhooks_limit.is_null() {
            resources["limits"]["cpu"] = webhooks_limit.clone();
        }
        resources
    }

    /// The sidecar's user. 0 names none: OpenShift then assigns one, and refuses any other.
    fn user(&self) -> u64 {
        let named = |spec: &Value| spec.at("/securityContext/runAsUser").as_u64();
        let of_pod = named(self.workload.pod());
        let of_webhook = named(&self.workload.container).or(of_pod);
        match (self.options.run_as_user, of_webhook) {
            // With none of its own, the sidecar would inherit root and not be started.
            (Some(0), _) if of_pod == Some(0) => IMAGE_USER,
            (Some(user), _) => user.into(),
            (None, Some(0)) => IMAGE_USER,
            (None, user) => user.unwrap_or(0),
        }
    }

    fn arguments(&self) -> Vec<String> {
        let Self {
            workload,
            ports,
            keys,
            ..
        } = self;
        let mut arguments = vec![
            "proxy".to_owned(),
            format!("--listen=:{}", ports.sidecar),
            format!("--admin-listen=:{}", ports.admin),
            format!("--upstream=https://127.0.0.1:{}", ports.webhook),
            "--upstream-verify=report".into(),
        ];
        if let Some(name) = workload.server_name() {
            arguments.push(format!("--upstream-server-name={name}"));
        }
        for folder in (0..keys.volumes.len()).map(tls_folder) {
            if keys.files.is_empty() {
                arguments.push(format!("--tls-search={folder}"));
            }
            for file in &keys.files {
                arguments.push(format!("--tls-search={folder}/{file}"));
            }
        }
        for secret in &keys.secrets {
            arguments.push(format!("{SECRET_FLAG}={secret}"));
        }
        if !is_native(self.options) {
            let grace = workload.pod()["terminationGracePeriodSeconds"].as_u64();
            let delay = grace.unwrap_or(30).div_ceil(2).min(10);
            arguments.push(format!("--shutdown-delay={delay}s"));
        }
        let webhooks = workload.webhooks.iter().flat_map(descriptions);
        let webhooks: BTreeSet<_> = webhooks
            .map(|webhook| format!("--webhook={webhook}"))
            .collect();
        arguments.extend(webhooks);
        arguments.extend(self.options.proxy_args.iter().cloned());
        arguments
    }

    /// A Role and a RoleBinding for each namespace in which the sidecar reads Secrets.
    pub fn roles(&self) -> Vec<Value> {
        let mut by_namespace: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for secret in &self.keys.secrets {
            by_namespace
                .entry(&secret.namespace)
                .or_default()
                .push(&secret.name);
        }
        let name = self.workload.role_name();
        let subject = json!({
            "kind": "ServiceAccount",
            "name": self.workload.service_account(),
            "namespace": self.workload.namespace,
        });
        let mut objects = Vec::new();
        for (namespace, secrets) in by_namespace {
            let metadata = json!({"name": name, "namespace": namespace});
            let rule = json!({
                "apiGroups": [""],
                "resources": ["secrets"],
                "resourceNames": secrets,
                "verbs": ["get"],
            });
            objects
                .push(kinds::ROLES.with_type_meta(json!({"metadata": metadata, "rules": [rule]})));
            objects.push(kinds::ROLE_BINDINGS.with_type_meta(json!({
                "metadata": metadata,
                "roleRef": {"apiGroup": kinds::ROLES.group, "kind": "Role", "name": name},
                "subjects": [subject],
            })));
        }
        objects
    }
}

/// Where the sidecar mounts the volume at this position among its key sources.
fn tls_folder(index: usize) -> String {
    match index {
        0 => TLS_FOLDER.into(),
        _ => format!("{TLS_FOLDER}-{}", index + 1),
    }
}

/// Removes each file mode that does not let others read, and says whether there was one.
fn remove_private_modes(volume: &mut Value) -> bool {
    let mut found = false;
    match volume {
        Value::Object(members) => members.retain(|key, member| {
            let is_mode = key == "defaultMode" || key == "mode";
            let is_private = is_mode && member.as_u64().is_some_and(|mode| mode & 0o004 == 0);
            found |= is_private || remove_private_modes(member);
            !is_private
        }),
        Value::Array(items) => {
            for item in items {
                found |= remove_private_modes(item);
            }
        }
        _ => {}
    }
    found
}

/// What `--webhook` says of a registration. A webhook that has no path is called at `/`, unless its
/// server fills one in as it starts, as Knative's does.
fn descriptions(registration: &Registration) -> Vec<WebhookFlag> {
    let described = WebhookFlag::from(registration);
    let service = registration.client_config.service.as_ref();
    if service.is_none_or(|service| service.path.as_ref().is_some_and(|path| !path.is_empty())) {
        return vec![described];
    }
    let on_other_paths = WebhookFlag {
        path: None,
        ..described.clone()
    };
    vec![described, on_other_paths]
}

/// A token for the sidecar alone, which works whether or not the pod mounts one by itself.
fn token_volume() -> Value {
    let root = json!({"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]});
    let namespace = json!({"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}});
    json!({"name": "webhook-tap-token", "projected": {"sources": [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": root},
        {"downwardAPI": {"items": [namespace]}},
    ]}})
}
