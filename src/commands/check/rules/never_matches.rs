//! What does not fail now but will, or fails where nobody sees it.

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyIngressRule};
use kube::core::SelectorExt;
use serde_json::json;

use super::pods::scale_command;
use super::report::{Finding, Report, Severity};
use super::survey::Survey;
use crate::cluster::{Object, ServiceFields, kinds, labels, ports, suggest};
use crate::pods::PodFields;
use crate::record::finding_code::Fault;
use crate::record::{FailurePolicy, WebhookType};
use crate::session::undo_record::{Entry, entries_in};
use crate::util::text::{shell_word, some_of};
use crate::webhooks::Registration;

pub fn check(survey: &Survey, webhook: &Registration, report: &mut Report) {
    if let Some([only]) = survey
        .replicas(webhook)
        .as_deref()
        .filter(|_| webhook.policy == FailurePolicy::Fail)
    {
        let fix = only
            .pod
            .and_then(scale_command)
            .map_or("run a second replica".into(), |command| {
                format!("run a second replica: {command}")
            });
        report.warn(
            Fault::SingleReplica,
            webhook,
            "it has one ready replica and fails closed, so every restart blocks the requests that it covers".into(),
            fix,
        );
    }
    network_policy(survey, webhook, report);
    never_matches(survey, webhook, report);
}

fn isolates(policy: &NetworkPolicy, pod: &Pod) -> bool {
    policy.spec.as_ref().is_some_and(|spec| {
        let selector = labels::parse(spec.pod_selector.clone().unwrap_or_default());
        spec.policy_types
            .iter()
            .flatten()
            .any(|kind| kind == "Ingress")
            && selector.matches(pod.labels())
    })
}

/// The apiserver is no pod, so no selector of pods or namespaces is sure to let it in.
fn admits_hosts(rule: &NetworkPolicyIngressRule) -> bool {
    let peers = rule.from.as_deref().unwrap_or_default();
    peers.is_empty() || peers.iter().any(|peer| peer.ip_block.is_some())
}

fn network_policy(survey: &Survey, webhook: &Registration, report: &mut Report) {
    let Some(offered) = survey.service_port(webhook) else {
        return;
    };
    for pod in survey
        .pods(webhook)
        .iter()
        .filter(|pod| !pod.is_on_host_network())
    {
        let Some(port) = pod.port_behind(offered) else {
            continue;
        };
        let name = pod
            .declared_port(port)
            .and_then(|declared| declared.name.as_deref());
        // Most network plugins do not resolve the port names of a native sidecar.
        let main_ports = pod.spec.iter().flat_map(|spec| &spec.containers);
        let mut main_ports = main_ports.flat_map(|container| container.ports.iter().flatten());
        let is_resolved = main_ports.any(|declared| declared.name.as_deref() == name);
        let in_namespace = survey.policies.get(pod.namespace()).into_iter().flatten();
        let policies: Vec<_> = in_namespace
            .filter(|policy| isolates(policy, pod))
            .collect();
        let mut rules = policies
            .iter()
            .filter_map(|policy| policy.spec.as_ref()?.ingress.as_ref())
            .flatten();
        let open: Vec<_> = rules
            .clone()
            .filter(|rule| ports::is_admitted(rule, port, name.filter(|_| is_resolved)))
            .collect();
        if policies.is_empty() || open.iter().copied().any(admits_hosts) {
            continue;
        }
        let names: Vec<&str> = policies.iter().map(|policy| policy.name()).collect();
        let how = match open[..] {
            _ if rules.any(|rule| ports::is_admitted(rule, port, name) && admits_hosts(rule)) => {
                "relies on the name of a native sidecar's port, which most network plugins do not resolve, to admit"
            }
            [] => "admits nothing to",
            _ => "admits only other pods, which the apiserver usually is not, to",
        };
        let message = format!(
            "the NetworkPolicy {} selects its pods and {how} port {port}; where policies are enforced, calls time out",
            some_of(&names, 4)
        );
        let selector = survey.service(webhook).and_then(ServiceFields::pod_labels);
        let policy = kinds::NETWORK_POLICIES.labelled(json!({
            "metadata": {"name": format!("allow-webhook-{port}"), "namespace": pod.namespace()},
            "spec": {"podSelector": {"matchLabels": selector}, "ingress": [{"ports": [{"port": port}]}]},
        }));
        let policy = policy.to_string();
        let fix = format!(
            "admit that one port: echo {} | kubectl apply -f -",
            shell_word(&policy)
        );
        return report.warn(Fault::NetworkPolicy, webhook, message, fix);
    }
}

fn never_matches(survey: &Survey, webhook: &Registration, report: &mut Report) {
    if webhook.webhook_type == WebhookType::Conversion {
        return;
    }
    let kind = webhook.kind().kind.to_lowercase();
    let edit = format!("kubectl edit {kind} {}", shell_word(&webhook.configuration));
    let catalog = &survey.catalog;
    let covered: Vec<_> = catalog
        .resources()
        .filter(|resource| webhook.covers(resource))
        .collect();
    let knows_all_resources = catalog
        .discovery
        .as_ref()
        .is_some_and(|discovery| discovery.is_complete);
    // A namespaceSelector does not apply to cluster-scoped objects.
    let escapes_selector = covered
        .iter()
        .any(|resource| !resource.namespaced && resource.plural != "namespaces");
    let is_covered = |namespace: &Namespace| webhook.namespace_selector.matches(namespace.labels());
    let namespaces = catalog
        .namespaces
        .as_ref()
        .filter(|all| !escapes_selector && !all.iter().any(is_covered));
    // The one that has most of the labels in question is the likeliest to be meant.
    let keys = labels::keys(&webhook.namespace_selector);
    let nearness = |namespace: &&Namespace| {
        let held = keys
            .iter()
            .filter(|key| namespace.labels().contains_key(*key));
        (held.count(), namespace.name() == "default")
    };
    let nearest = namespaces.and_then(|all| all.iter().max_by_key(nearness));
    let mismatch = nearest.and_then(|namespace| {
        let owner = format!("{}, for one,", namespace.name());
        labels::mismatch(&webhook.namespace_selector, namespace.labels(), &owner)
    });
    let selector = &webhook.object_selector;
    let (message, fix) = if webhook.rules.is_empty() {
        (
            "it has no rules, so it is never called".into(),
            format!("add rules, unless its controller will: {edit}"),
        )
    } else if covered.is_empty() && knows_all_resources {
        let listed = webhook
            .rules
            .iter()
            .flat_map(|rule| rule.resources.iter().flatten());
        let listed = some_of(&listed.collect::<Vec<_>>(), 6);
        (
            format!("its rules name no resource that this cluster serves ({listed})"),
            format!("use the plural and group from `kubectl api-resources`: {edit}"),
        )
    } else if knows_all_resources
        && !covered
            .iter()
            .any(|resource| webhook.covers_a_version_of(resource))
    {
        let served = covered
            .iter()
            .map(|resource| format!("{} in {}", resource.plural, resource.api_version()));
        (
            format!(
                "its rules name no version that this cluster serves; it has {}",
                some_of(&served.collect::<Vec<_>>(), 4)
            ),
            format!("upgrade it, or list a served version in apiVersions: {edit}"),
        )
    } else if let Some(mismatch) = mismatch {
        (
            format!("no namespace matches its namespaceSelector at present: it {mismatch}"),
            format!("label the namespaces that it should cover, or mend the selector: {edit}"),
        )
    } else if let Some(term) = labels::unmet_term(selector, &labels::witness(selector)) {
        (
            format!("its objectSelector contradicts itself, at {term}"),
            edit,
        )
    } else {
        return;
    };
    report.warn(Fault::NeverMatches, webhook, message, fix);
}

pub fn overdue(survey: &Survey, report: &mut Report) {
    for entry in entries_in(&survey.configurations)
        .into_iter()
        .flatten()
        .filter(Entry::is_overdue)
    {
        for hook in entry.undo.webhooks.iter().filter(|hook| {
            !survey.is_narrowed || survey.chosen.iter().any(|chosen| chosen.name == hook.name)
        }) {
            let message = format!(
                "a webhook-tap {} by {} should have ended at {:.0}, and is still in place",
                entry.undo.kind, entry.undo.by, entry.expires
            );
            let fix = suggest(&format!("detach {}", shell_word(&hook.name)));
            report.findings.push(Finding {
                webhook: Some(hook.name.clone()),
                configuration: Some(hook.configuration.clone()),
                webhook_type: Some(hook.webhook_type),
                ..Finding::new(Severity::Warning, Fault::OverdueChange, None, message, fix)
            });
        }
    }
}
