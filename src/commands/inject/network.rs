//! What else stands between the apiserver and the sidecar's port.

use anyhow::Result;
use serde_json::{Value, json};

use super::listener::Ports;
use super::undo::Path;
use super::{Options, Plan};
use crate::cluster::ports::is_admitted;
use crate::cluster::suggest;
use crate::util::json::{Fields, typed};
use crate::webhooks::workload::{Objects, Workload};

/// Whoever may reach the webhook's port may reach the sidecar's.
pub fn open_policies(
    plan: &mut Plan,
    target: &Workload,
    ports: Ports,
    takes_name: bool,
    name_follows: bool,
) -> Result<()> {
    let name = target.port_name.as_deref();
    let mut needed = vec![ports.sidecar];
    // The webhook's port loses its name, and with it the rules that admit it by name.
    if takes_name && ports.sidecar != target.port && is_targeted_by_number(plan.indexed(), target) {
        needed.push(target.port);
    }
    if name_follows && ports.sidecar == target.port {
        return Ok(());
    }
    let policies = target
        .selecting(plan.indexed(), "NetworkPolicy")
        .into_iter();
    for (place, policy) in policies
        .map(|(place, policy)| (place, policy.clone()))
        .collect::<Vec<_>>()
    {
        for (index, rule) in policy.list("/spec/ingress").iter().enumerate() {
            let (rule, list) = (
                typed(rule),
                Path::of("spec.ingress").index(index).key("ports"),
            );
            if !is_admitted(&rule, target.port, name) {
                continue;
            }
            for port in needed
                .iter()
                .filter(|port| !is_admitted(&rule, **port, None))
            {
                let entry = json!({"port": port, "protocol": "TCP"});
                plan.edit(place, |policy| {
                    policy.append(&list, entry, json!({"port": port}))
                })?;
            }
        }
    }
    Ok(())
}

fn is_targeted_by_number(objects: Objects<'_>, target: &Workload) -> bool {
    let services = target.selecting(objects, "Service").into_iter();
    services
        .flat_map(|(_, service)| service.list("/spec/ports"))
        .any(|port| {
            !port["targetPort"].is_string() && target.port_behind(port) == Some(target.port)
        })
}

/// Whether a Service sends these pods anything but webhook calls, probes and scrapes.
pub fn has_other_work(objects: Objects<'_>, target: &Workload) -> bool {
    let services = target.selecting(objects, "Service").into_iter();
    services
        .flat_map(|(_, service)| {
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
    objects: Objects<'_>,
    target: &Workload,
    ports: Ports,
    options: &Options,
) -> Vec<String> {
    let (title, mut warnings) = (target.object.title(), Vec::new());
    if ports.sidecar != target.port {
        let name = match target.webhooks.first() {
            Some(webhook) => webhook.to_string(),
            None if target.service_name.is_empty() => "WEBHOOK".into(),
            None => format!("--service {}/{}", target.namespace, target.service_name),
        };
        let tail = suggest(&format!("tail {name}"));
        warnings.push(format!(
            "THE CONTROL PLANE MUST BE ABLE TO REACH POD PORT {} of {title}, where it now reaches {}. Its firewall often admits only the old \
             port (private GKE, EKS security groups); calls then time out, and under failurePolicy Ignore the policy is off without a word. \
             To verify: after the rollout, make a matching request with `kubectl apply --dry-run=server` and see it in `{tail}`. \
             Choose an open port with --port, or keep the old one with --move-listener",
            ports.sidecar, target.port,
        ));
    }
    if let (Some(name), []) = (&target.port_name, &target.routes[..])
        && ports.sidecar != target.port
    {
        warnings.push(format!(
            "no Service here leads to the port {} of {title}. Calls reach the sidecar only through one whose targetPort is the name {name}; \
             if it is the number, use --move-listener",
            target.port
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
    let limits_egress =
        |policy: &Value| policy.list("/spec/policyTypes").contains(&"Egress".into());
    let mut policies = target.selecting(objects, "NetworkPolicy").into_iter();
    if let Some((_, policy)) = policies
        .find(|(_, policy)| limits_egress(policy))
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
