//! What else stands between the apiserver and the sidecar's port.

use anyhow::Result;
use serde_json::{Value, json};

use super::listener::Ports;
use super::undo::Path;
use super::{Options, Plan};
use crate::k8s::ports::is_admitted;
use crate::k8s::workload::Workload;
use crate::util::json::{Fields, typed};

/// Whoever may reach the webhook's port may reach the sidecar's.
pub fn open_policies(
    plan: &mut Plan,
    target: &Workload,
    ports: Ports,
    takes_name: bool,
) -> Result<()> {
    for place in target.places(&plan.objects) {
        let policy = plan.objects[place].clone();
        let rules = if policy.kind() == "NetworkPolicy" {
            policy.list("/spec/ingress")
        } else {
            &[]
        };
        for (index, rule) in rules.iter().enumerate() {
            let name = target.port_name.as_deref();
            if is_admitted(&typed(rule), target.port, name)
                && !is_admitted(&typed(rule), ports.sidecar, name.filter(|_| takes_name))
            {
                let list = Path::of("spec.ingress").index(index).key("ports");
                plan.edit(place, |policy| {
                    policy.append(
                        &list,
                        json!({"port": ports.sidecar, "protocol": "TCP"}),
                        json!({"port": ports.sidecar}),
                    )
                })?;
            }
        }
    }
    Ok(())
}

/// Whether a Service sends these pods anything but webhook calls, probes and scrapes.
pub fn has_other_work(objects: &[Value], target: &Workload) -> bool {
    let services = objects
        .iter()
        .filter(|object| object.kind() == "Service" && target.is_selected_by(object));
    services
        .flat_map(|service| {
            service
                .list("/spec/ports")
                .iter()
                .map(move |port| (service, port))
        })
        .any(|(service, port)| {
            let described = format!(
                "{} {} {}",
                service.name(),
                port.text("/name"),
                port["targetPort"]
            );
            target
                .port_behind(port)
                .is_some_and(|port| port != target.port)
                && !["metrics", "health", "monitoring"]
                    .iter()
                    .any(|word| described.contains(word))
        })
}

pub fn warnings(
    objects: &[Value],
    target: &Workload,
    ports: Ports,
    options: &Options,
) -> Vec<String> {
    let (title, mut warnings) = (target.object.title(), Vec::new());
    if ports.sidecar != target.port {
        let name = target.webhooks.first().map_or(
            format!("--service {}/{}", target.namespace, target.service_name),
            ToString::to_string,
        );
        warnings.push(format!(
            "THE CONTROL PLANE MUST BE ABLE TO REACH POD PORT {} of {title}, where it now reaches {}. Its firewall often admits only the old \
             port (private GKE, EKS security groups); calls then time out, and under failurePolicy Ignore the policy is off without a word. \
             To verify: after the rollout, make a matching request with `kubectl apply --dry-run=server` and see it in `webhook-tap tail {name}`. \
             Choose an open port with --port, or keep the old one with --move-listener",
            ports.sidecar, target.port,
        ));
    }
    if target.pod()["hostNetwork"] == true {
        warnings.push(format!(
            "{title} uses the host's network, so the ports {} and {} must be free on its nodes",
            ports.sidecar.max(ports.webhook),
            ports.admin
        ));
    }
    if let Some(flag) = target.words().find(|word| {
        word.to_ascii_lowercase()
            .replace(['-', '_'], "")
            .contains("clientca")
    }) {
        warnings.push(format!("{flag} suggests that the webhook checks client certificates, and the sidecar does not have the apiserver's; see --proxy-arg and docs/proxy.md"));
    }
    let limits_egress = |policy: &&Value| {
        policy.kind() == "NetworkPolicy"
            && target.is_selected_by(policy)
            && policy.list("/spec/policyTypes").contains(&"Egress".into())
    };
    if let Some(policy) = objects
        .iter()
        .find(limits_egress)
        .filter(|_| options.otlp.endpoint.is_some())
    {
        warnings.push(format!(
            "{} limits egress; check that it lets the sidecar reach the collector",
            policy.title()
        ));
    }
    if target.object.at("/spec/strategy/type") == "Recreate" {
        warnings.push(format!(
            "{title} has the strategy Recreate, so calls fail during any rollout, this one too"
        ));
    }
    warnings
}
