//! The pod that runs the proxy.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::objects::{CERTIFICATE_KEY, UPSTREAM_CA_KEY, other_ports, pod_metadata};
use super::options::RedirectMethod;
use super::plan::AttachPlan;
use super::rbac::proxy_account;
use crate::cluster::{ServiceFields, ports};
use crate::net::Origin;
use crate::pods::spec::version_variable;
use crate::record::WebhookFlag;
use crate::session::undo_record::SESSION_LABEL;
use crate::webhooks::serving_certificate::SecretAccess;

/// Where the session's Secret is mounted.
const SESSION_MOUNT: &str = "/var/run/webhook-tap/session";
/// Where the Secret with the webhook's own certificate is mounted, if it cannot be watched.
const WEBHOOK_CERTIFICATE_MOUNT: &str = "/var/run/webhook-tap/tls";
/// The port from which the capture is read. It is on the pod's loopback, which only a port-forward
/// reaches.
pub const CAPTURE_PORT: u16 = 18082;

/// Where the proxy calls the webhook. It is an address where there is one, as for the apiserver, so
/// that cluster DNS is not needed.
fn upstream(plan: &AttachPlan, upstream_address: &str) -> Origin {
    let service = plan.state.service();
    let known = [
        upstream_address,
        service
            .and_then(ServiceFields::cluster_ip)
            .unwrap_or_default(),
        plan.state.backend.external_name().unwrap_or_default(),
    ];
    let host = known
        .into_iter()
        .find(|host| !matches!(*host, "" | "None"))
        .unwrap_or(&plan.state.destination.host);
    Origin {
        host: host.into(),
        ..plan.state.destination.clone()
    }
}

fn arguments(plan: &AttachPlan, upstream_address: &str) -> Vec<String> {
    let upstream = upstream(plan, upstream_address);
    // Connections that are open ignore a Service that has moved, and must be sent away.
    let shutdown_delay = if plan.redirect.method == RedirectMethod::Service {
        4
    } else {
        1
    };
    let mut args = vec![
        "proxy".to_owned(),
        format!("--listen=:{}", plan.pod_port()),
        format!("--upstream={upstream}"),
        format!("--upstream-server-name={}", plan.state.destination.host),
        format!("--upstream-host={}", plan.original_host()),
        format!(
            "--late-answer-grace={}ms",
            plan.options.late_answer_grace.as_millis()
        ),
        format!("--self-test-path={}", plan.self_test_path()),
        format!("--shutdown-delay={shutdown_delay}s"),
    ];
    args.push(format!("--upstream-ca={SESSION_MOUNT}/{UPSTREAM_CA_KEY}"));
    args.extend(plan.options.text_policy.flag());
    let routed = plan.redirect.routed.iter();
    args.extend(routed.map(|webhook| format!("--webhook={}", WebhookFlag::from(webhook))));
    let by_pod_port: BTreeMap<u16, _> = other_ports(plan)
        .into_iter()
        .map(|(offered, port)| (port, offered))
        .collect();
    for (pod_port, offered) in by_pod_port {
        let destination = Origin {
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
        let paths = plan.options.capture.keep.iter();
        args.extend(paths.map(|path| format!("--keep={}", path.replace('$', "$$"))));
        if plan.options.capture.keep_env {
            args.push("--keep-env".into());
        }
    }
    let Some(own) = &plan.own_certificate else {
        args.push(format!("--tls-cert={SESSION_MOUNT}/{CERTIFICATE_KEY}"));
        return args;
    };
    args.push(format!(
        "--self-test-cert={SESSION_MOUNT}/{CERTIFICATE_KEY}"
    ));
    args.push("--upstream-trust-renewals".into());
    let secret = format!("{}/{}", plan.namespace, own.secret);
    args.push(match own.access {
        SecretAccess::Watch => format!("--tls-secret={secret}"),
        SecretAccess::Search => format!("--tls-search-secret={secret}"),
        SecretAccess::Mount => format!("--tls-search={WEBHOOK_CERTIFICATE_MOUNT}"),
    });
    args
}

/// The container's ports, each with its name. The proxy's own comes first. A repointed Service
/// finds each by the name that it targets.
fn declared_ports(plan: &AttachPlan) -> Vec<(Option<&str>, u16)> {
    let backend = &plan.state.backend;
    let own = (
        backend.port.as_ref().and_then(ports::target_name),
        plan.pod_port(),
    );
    let mut declared = vec![own];
    let service = plan.repointed_service();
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

/// One proxy pod. `upstream_address` is the cluster IP of the upstream Service, or empty.
pub fn pod(plan: &AttachPlan, name: &str, upstream_address: &str) -> Value {
    let options = &plan.options.pods;
    let ports = declared_ports(plan);
    let mut metadata = pod_metadata(plan, name, &plan.namespace);
    metadata["labels"][SESSION_LABEL] = plan.undo.session.as_str().into();
    let secret = |volume: &str, name: &str| json!({"name": volume, "secret": {"secretName": name}});
    let mut volumes = vec![(secret("session", &plan.name()), SESSION_MOUNT)];
    volumes.extend(options.otlp.volume());
    let own_certificate = plan.own_certificate.as_ref();
    let mounted = own_certificate.filter(|own| own.access == SecretAccess::Mount);
    volumes.extend(mounted.map(|own| {
        (
            secret("webhook-certificate", &own.secret),
            WEBHOOK_CERTIFICATE_MOUNT,
        )
    }));
    let args = arguments(plan, upstream_address);
    let mut pod = options.placement.pod(metadata, args, &volumes);

    let spec = &mut pod["spec"];
    if plan.watched_certificate().is_some() {
        spec["serviceAccountName"] = proxy_account(plan).into();
        spec["automountServiceAccountToken"] = true.into();
    }
    let container = &mut spec["containers"][0];
    let mut environment = options.otlp.environment(&Value::Null);
    environment.extend(plan.state.version.map(version_variable));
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
