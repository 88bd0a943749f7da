//! The pod that runs the proxy.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::objects::{OUR_CERTIFICATE, UPSTREAM_CA, metadata, other_ports};
use super::options::Via;
use super::plan::Plan;
use super::rbac::proxy_account;
use crate::cluster::{ServiceFields, ports};
use crate::net::target::Target;
use crate::pods::spec::version_variable;
use crate::record::Webhook;
use crate::session::undo_record::SESSION_LABEL;
use crate::tls::Bundle;

const OURS: &str = "/var/run/webhook-tap/session";
const THEIRS: &str = "/var/run/webhook-tap/tls";
/// On the loopback of the pod, which only a port-forward reaches.
pub const CAPTURE_PORT: u16 = 18082;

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

fn arguments(plan: &Plan, origin_address: &str) -> Vec<String> {
    let upstream = upstream(plan, origin_address);
    // Connections that are open ignore a Service that has moved, and must be sent away.
    let shutdown_delay = if plan.way.via == Via::Service { 4 } else { 1 };
    let mut args = vec![
        "proxy".to_owned(),
        format!("--listen=:{}", plan.pod_port()),
        format!("--upstream={upstream}"),
        format!("--upstream-server-name={}", plan.situation.destination.host),
        format!("--upstream-host={}", plan.original_host()),
        format!(
            "--late-answer-grace={}ms",
            plan.options.late_answer_grace.as_millis()
        ),
        format!("--self-test-path={}", plan.self_test_path()),
        format!("--shutdown-delay={shutdown_delay}s"),
    ];
    if Bundle::from_pem(&plan.bundle()).is_ok() {
        args.push(format!("--upstream-ca={OURS}/{UPSTREAM_CA}"));
    }
    args.extend(plan.options.text_policy.flag());
    let routed = plan.way.routed.iter();
    args.extend(routed.map(|webhook| format!("--webhook={}", Webhook::from(webhook))));
    let by_pod_port: BTreeMap<u16, _> = other_ports(plan)
        .into_iter()
        .map(|(offered, port)| (port, offered))
        .collect();
    for (pod_port, offered) in by_pod_port {
        let destination = Target {
            port: offered.port as u16,
            ..upstream.clone()
        };
        args.push(format!(
            "--pass-through={pod_port}={}",
            destination.authority()
        ));
    }
    if plan.options.capture.file.is_some() {
        args.push(format!("--capture-port={CAPTURE_PORT}"));
        // The kubelet would expand `$(NAME)` in an argument.
        let paths = plan.options.capture.redact.iter();
        args.extend(paths.map(|path| format!("--redact={}", path.replace('$', "$$"))));
        args.extend(plan.options.capture.keep_env.then(|| "--keep-env".into()));
    }
    let Some(own) = &plan.own_certificate else {
        args.push(format!("--tls-cert={OURS}/{OUR_CERTIFICATE}"));
        return args;
    };
    args.push(format!("--self-test-cert={OURS}/{OUR_CERTIFICATE}"));
    args.push("--upstream-trust-renewals".into());
    if own.can_be_watched {
        args.push(format!("--tls-secret={}/{}", plan.namespace, own.secret));
    } else {
        args.push(format!("--tls-cert={THEIRS}/{}", own.certificate));
        args.push(format!("--tls-key={THEIRS}/{}", own.key));
    }
    args
}

/// The proxy's own comes first. A repointed Service finds each by the name that it targets.
fn declared_ports(plan: &Plan) -> Vec<(Option<&str>, u16)> {
    let backend = &plan.situation.backend;
    let own = (
        backend.port.as_ref().and_then(ports::target_name),
        plan.pod_port(),
    );
    let mut declared = vec![own];
    let service = backend
        .service
        .as_ref()
        .filter(|_| plan.way.via == Via::Service);
    for offered in service.into_iter().flat_map(ServiceFields::ports) {
        let Some(number) = backend.port_behind(offered) else {
            continue;
        };
        let number = if Some(number) == backend.pod_port() {
            own.1
        } else {
            number
        };
        let port = (ports::target_name(offered), number);
        if !declared
            .iter()
            .any(|known| *known == port || (port.0.is_none() && known.1 == number))
        {
            declared.push(port);
        }
    }
    declared
}

pub fn pod(plan: &Plan, name: &str, origin_address: &str) -> Value {
    let (options, ports) = (&plan.options.pods, declared_ports(plan));
    let mut metadata = metadata(name, &plan.namespace);
    metadata["labels"][SESSION_LABEL] = plan.undo.session.as_str().into();
    let secret = |volume: &str, name: &str| json!({"name": volume, "secret": {"secretName": name}});
    let mut volumes = vec![(secret("session", &plan.name()), OURS)];
    volumes.extend(options.otlp.volume());
    let own_certificate = plan.own_certificate.as_ref();
    let mounted = own_certificate.filter(|own| !own.can_be_watched);
    volumes.extend(mounted.map(|own| (secret("webhook-certificate", &own.secret), THEIRS)));
    let args = arguments(plan, origin_address);
    let mut pod = options.placement.pod(metadata, args, &volumes);

    let spec = &mut pod["spec"];
    if own_certificate.is_some_and(|own| own.can_be_watched) {
        spec["serviceAccountName"] = proxy_account(plan).into();
        spec["automountServiceAccountToken"] = true.into();
    }
    let container = &mut spec["containers"][0];
    let mut environment = options.otlp.environment(&Value::Null);
    environment.extend(plan.situation.version.map(version_variable));
    container["env"] = environment.into();
    container["ports"] = ports
        .iter()
        .map(|(name, port)| json!({"name": name, "containerPort": port}))
        .collect();
    container["readinessProbe"] =
        json!({"tcpSocket": {"port": plan.pod_port()}, "periodSeconds": 1, "timeoutSeconds": 2});
    if options.host_network {
        spec["hostNetwork"] = true.into();
        spec["dnsPolicy"] = "ClusterFirstWithHostNet".into();
    } else if ports.iter().any(|(_, port)| *port < 1024) {
        let sysctl = json!({"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"});
        spec["securityContext"] = json!({"sysctls": [sysctl]});
    }
    pod
}
