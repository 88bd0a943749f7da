//! The objects that an attach creates in the cluster.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::options::Via;
use super::plan::Plan;
use super::restore::by_object;
use crate::k8s::kinds::{self, Kind};
use crate::k8s::{ServiceFields, ports};

use crate::k8s::undo_record::SESSION_LABEL;
use crate::net::target::Target;
use crate::record::Webhook;
use crate::util::json::Fields;

const OURS: &str = "/var/run/webhook-tap/session";
const THEIRS: &str = "/var/run/webhook-tap/tls";
/// On the loopback of the pod, which only a port-forward reaches.
pub const CAPTURE_PORT: u16 = 18082;
pub const UPSTREAM_CA: &str = "upstream-ca.crt";

pub fn is_proxy(object: &Value) -> bool {
    object.kind() == "Pod" && object.at("/metadata/labels")[SESSION_LABEL].is_string()
}

fn metadata(name: &str, namespace: &str) -> Value {
    json!({"name": name, "namespace": namespace, "labels": {"app.kubernetes.io/managed-by": "webhook-tap"}})
}

/// Keeps the webhook's pods within reach while their own Service points at us.
pub fn origin(plan: &Plan) -> Option<Value> {
    let backend = &plan.situation.backend;
    let (service, port) = backend.service.as_ref().zip(backend.port.as_ref())?;
    let spec = json!({"selector": service.pod_labels(), "ports": [{"port": port.port, "targetPort": port.target_port}]});
    (plan.way.via == Via::Service).then(|| {
        kinds::SERVICES
            .labelled(json!({"metadata": metadata(&format!("{}-origin", plan.name()), &plan.namespace), "spec": spec}))
    })
}

/// In the order of their creation. `origin_address` is the cluster IP of the first, if it is made.
pub fn all(plan: &Plan, origin_address: &str) -> Vec<(Kind, Value)> {
    let namespace = plan.namespace.as_str();
    if plan.options.local.is_some() {
        return Vec::new();
    }
    let (name, session) = (plan.name(), &plan.undo.session);
    let ours = format!("{}{}", plan.generated.certificate, plan.generated.key);
    let data = json!({"tls.pem": BASE64_STANDARD.encode(ours), UPSTREAM_CA: BASE64_STANDARD.encode(&plan.bundle())});
    let front = json!({"selector": {SESSION_LABEL: session}, "ports": [{"port": plan.front_port(), "targetPort": plan.pod_port()}]});
    let mut objects = Vec::from_iter(origin(plan).map(|service| (kinds::SERVICES, service)));
    for (kind, mut object) in [
        (kinds::SECRETS, json!({"data": data})),
        (kinds::SERVICES, json!({"spec": front})),
        (kinds::SERVICE_ACCOUNTS, json!({})),
    ] {
        object["metadata"] = metadata(&name, namespace);
        objects.push((kind, kind.labelled(object)));
    }
    let proxies: Vec<String> = (0..plan.options.pods.replicas)
        .map(|index| format!("{name}-{index}"))
        .collect();
    objects.extend(janitor_rights(plan, namespace, &proxies));
    objects.extend(proxies.iter().map(|pod| {
        (
            kinds::PODS,
            proxy(plan, metadata(pod, namespace), origin_address),
        )
    }));
    objects.push((kinds::PODS, janitor(plan, namespace)));
    objects
}

/// The right to patch a webhook configuration is powerful, so every rule names its objects.
fn janitor_rights(plan: &Plan, namespace: &str, proxies: &[String]) -> Vec<(Kind, Value)> {
    let rule = |kind: Kind, names: Value, verbs: &[&str]| json!({"apiGroups": [kind.group], "resources": [kind.plural], "resourceNames": names, "verbs": verbs});
    let mut cluster_wide = vec![rule(
        kinds::VALIDATING,
        json!([plan.undo.record_name()]),
        &["get", "patch", "delete"],
    )];
    let mut here = vec![rule(kinds::PODS, json!(proxies), &["get", "delete"])];
    for (kind, namespace, name) in by_object(&plan.undo.changes).map(|changes| changes[0].object())
    {
        if namespace.is_empty() {
            &mut cluster_wide
        } else {
            &mut here
        }
        .push(rule(kind, json!([name]), &["get", "patch"]));
    }
    let scopes = [
        (
            kinds::CLUSTER_ROLES,
            kinds::CLUSTER_ROLE_BINDINGS,
            "",
            cluster_wide,
        ),
        (kinds::ROLES, kinds::ROLE_BINDINGS, namespace, here),
    ];
    let pair = |(role, binding, scope, rules): (Kind, Kind, &str, Vec<Value>)| {
        let metadata = metadata(&plan.name(), scope);
        let subjects =
            json!([{"kind": "ServiceAccount", "name": plan.name(), "namespace": namespace}]);
        let reference = json!({"apiGroup": role.group, "kind": role.kind, "name": plan.name()});
        [
            (
                role,
                role.labelled(json!({"metadata": metadata, "rules": rules})),
            ),
            (
                binding,
                binding.labelled(
                    json!({"metadata": metadata, "roleRef": reference, "subjects": subjects}),
                ),
            ),
        ]
    };
    scopes.into_iter().flat_map(pair).collect()
}

fn janitor(plan: &Plan, namespace: &str) -> Value {
    let args = [
        "janitor",
        "--in-cluster",
        "--record",
        &plan.undo.record_name(),
        "--session",
        &plan.undo.session,
    ]
    .map(String::from);
    let mut pod = plan.options.pods.placement.pod(
        metadata(&format!("{}-janitor", plan.name()), namespace),
        args.into(),
    );
    let spec = &mut pod["spec"];
    spec["serviceAccountName"] = plan.name().into();
    spec["automountServiceAccountToken"] = true.into();
    spec["restartPolicy"] = "OnFailure".into();
    // So that one node's death does not take both.
    let apart = json!({"labelSelector": {"matchLabels": {SESSION_LABEL: plan.undo.session}}, "topologyKey": "kubernetes.io/hostname"});
    spec["affinity"] = json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]}});
    pod
}

/// By address where there is one, as the apiserver does, so that cluster DNS is not needed.
fn upstream(plan: &Plan, origin_address: &str) -> Target {
    let service = plan.situation.backend.service.as_ref();
    let known = [
        origin_address,
        service
            .and_then(ServiceFields::cluster_ip)
            .unwrap_or_default(),
        plan.situation.backend.external_name().unwrap_or_default(),
    ];
    let host = known
        .into_iter()
        .find(|host| !matches!(*host, "" | "None"))
        .unwrap_or(&plan.situation.destination.host);
    Target {
        host: host.into(),
        ..plan.situation.destination.clone()
    }
}

fn proxy(plan: &Plan, mut metadata: Value, origin_address: &str) -> Value {
    let (options, port) = (&plan.options.pods, plan.pod_port());
    let mut args = vec![
        "proxy".to_owned(),
        format!("--listen=:{port}"),
        format!("--upstream={}", upstream(plan, origin_address)),
        format!("--upstream-server-name={}", plan.situation.destination.host),
        format!("--upstream-host={}", plan.original_host()),
        format!(
            "--late-answer-grace={}ms",
            plan.options.late_answer_grace.as_millis()
        ),
        format!("--self-test-path={}", plan.self_test_path()),
        // Connections that are open ignore a Service that has moved, and must be sent away.
        format!(
            "--shutdown-delay={}s",
            if plan.way.via == Via::Service { 4 } else { 1 }
        ),
    ];
    args.extend(
        crate::tls::Bundle::from_pem(&plan.bundle())
            .ok()
            .map(|_| format!("--upstream-ca={OURS}/{UPSTREAM_CA}")),
    );
    args.extend(plan.options.omit_messages.then(|| "--omit-messages".into()));
    args.extend(
        plan.way
            .routed
            .iter()
            .map(|webhook| format!("--webhook={}", Webhook::from(webhook))),
    );
    if plan.options.capture.file.is_some() {
        args.push(format!("--capture-port={CAPTURE_PORT}"));
        // The kubelet would expand `$(NAME)` in an argument.
        args.extend(
            plan.options
                .capture
                .redact
                .iter()
                .map(|path| format!("--redact={}", path.replace('$', "$$"))),
        );
    }
    let mut volumes = vec![(
        json!({"name": "session", "secret": {"secretName": plan.name()}}),
        OURS,
    )];
    volumes.extend(options.otlp.volume());
    match &plan.own_certificate {
        None => args.push(format!("--tls-cert={OURS}/tls.pem")),
        Some(mount) => {
            args.extend([
                format!("--tls-cert={THEIRS}/{}", mount.certificate),
                format!("--tls-key={THEIRS}/{}", mount.key),
                format!("--self-test-cert={OURS}/tls.pem"),
            ]);
            volumes.push((mount.volume.clone(), THEIRS));
        }
    }

    metadata["labels"][SESSION_LABEL] = plan.undo.session.as_str().into();
    let mut pod = options.placement.pod(metadata, args);
    let spec = &mut pod["spec"];
    let container = &mut spec["containers"][0];
    container["env"] = options.otlp.environment(&Value::Null).into();
    container["ports"] = json!([{"name": plan.situation.backend.port.as_ref().and_then(ports::target_name).unwrap_or("https"), "containerPort": port}]);
    container["readinessProbe"] =
        json!({"tcpSocket": {"port": port}, "periodSeconds": 1, "timeoutSeconds": 2});
    container["volumeMounts"] = volumes
        .iter()
        .map(|(volume, path)| json!({"name": volume["name"], "mountPath": path, "readOnly": true}))
        .collect();
    spec["volumes"] = volumes.into_iter().map(|(volume, _)| volume).collect();
    if options.host_network {
        spec["hostNetwork"] = true.into();
        spec["dnsPolicy"] = "ClusterFirstWithHostNet".into();
    } else if port < 1024 {
        spec["securityContext"] =
            json!({"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]});
    }
    pod
}
