//! Whether a webhook's workload is still there, or only its configuration is left.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::cluster::{HasMetadata, ObjectName, ServiceFields};
use crate::commands::check::evidence::{Evidence, object_name};
use crate::commands::check::finding::Finding;
use crate::commands::check::fix::Fix;
use crate::record::finding_code::Fault;
use crate::record::{FailurePolicy, WebhookType};
use crate::util::json::Fields;
use crate::webhooks::Registration;
use crate::webhooks::workload::{containers, service_selects, template};

/// The annotation in which Helm names an object's release.
const RELEASE: &str = "meta.helm.sh/release-name";
/// The label in which charts name an object's release.
const INSTANCE: &str = "app.kubernetes.io/instance";
/// Words that the names of unrelated installs share.
const COMMON_WORDS: [&str; 20] = [
    "webhook",
    "webhooks",
    "admission",
    "service",
    "svc",
    "server",
    "controller",
    "manager",
    "operator",
    "system",
    "validating",
    "mutating",
    "validation",
    "configuration",
    "config",
    "cfg",
    "kube",
    "k8s",
    "com",
    "example",
];

/// The findings about a webhook whose Service, `name`, does not exist.
pub fn missing_service(
    evidence: &Evidence,
    webhook: &Registration,
    name: &ObjectName,
) -> Vec<Finding> {
    let namespace = &name.namespace;
    let mut message = format!("it is called at the Service {name}, which does not exist");
    let mut fix = reinstall_or_remove(evidence, webhook);
    let mut found = Vec::new();
    if let Some(other) = namesake(evidence, webhook, name) {
        message += &format!(
            ", though one of that name is in the namespace {other}; {}",
            harm(webhook)
        );
        fix = Fix::CallServiceIn {
            webhook: webhook.into(),
            namespace: other.into(),
        };
    } else if let Some(loss) = namespace_loss(evidence, namespace) {
        let sign = format!("the namespace {namespace} of its Service {loss}");
        found.push(orphaned(evidence, webhook, &sign));
    } else if let Some(workloads) = likely_workloads(evidence, webhook) {
        if let Some(workload) = workloads.first() {
            message += &format!(
                ", though {}, which looks like its workload, does",
                workload.title()
            );
            fix = Fix::ReinstallService {
                namespace: namespace.clone(),
            };
        } else {
            let sign = format!(
                "its Service {name} does not exist, and no workload in {namespace} looks like its \
                 own"
            );
            found.push(orphaned(evidence, webhook, &sign));
        }
    }
    found.push(Finding::error(
        Fault::ServiceNotFound,
        webhook,
        message,
        fix,
    ));
    found
}

/// The namespace of the only other Service of this name, unless that looks like another program's.
fn namesake<'a>(
    evidence: &'a Evidence,
    webhook: &Registration,
    name: &ObjectName,
) -> Option<&'a str> {
    let mut namesakes = evidence
        .other_services
        .iter()
        .filter(|service| service.name() == name.name);
    let (Some(other), None) = (namesakes.next(), namesakes.next()) else {
        return None;
    };
    other.tcp_port(webhook.service()?.port)?;
    let calls_it = |caller: &&Registration| {
        caller
            .service()
            .is_some_and(|called| called.service == object_name(other))
    };
    let own_groups = custom_groups(webhook);
    let is_related = |caller: &Registration| !custom_groups(caller).is_disjoint(&own_groups);
    let callers: Vec<_> = evidence.registered.iter().filter(calls_it).collect();
    (callers.is_empty() || callers.into_iter().any(is_related)).then_some(other.namespace())
}

/// The API groups of the custom resources that a webhook is for.
fn custom_groups(webhook: &Registration) -> BTreeSet<&str> {
    if webhook.webhook_type == WebhookType::Conversion {
        return webhook
            .name
            .split_once('.')
            .map(|(_, group)| group)
            .into_iter()
            .collect();
    }
    let groups = webhook
        .rules
        .iter()
        .flat_map(|rule| rule.api_groups.iter().flatten());
    groups
        .map(String::as_str)
        .filter(|group| group.contains('.') && !group.ends_with(".k8s.io"))
        .collect()
}

/// The finding about a webhook with no pods, if its namespace has gone or is going.
pub fn lost_namespace(
    evidence: &Evidence,
    webhook: &Registration,
    namespace: &str,
) -> Option<Finding> {
    let loss = namespace_loss(evidence, namespace)?;
    let sign = format!("its namespace {namespace} {loss}, and its pods have gone");
    Some(orphaned(evidence, webhook, &sign))
}

/// As in "does not exist", if the namespace has gone or is going.
pub fn namespace_loss(evidence: &Evidence, name: &str) -> Option<&'static str> {
    let mut all = evidence.catalog.namespaces.as_ref()?.iter();
    match all.find(|namespace| namespace.name() == name) {
        None => Some("does not exist"),
        Some(namespace) if namespace.is_terminating() => Some("is being deleted"),
        Some(_) => None,
    }
}

fn orphaned(evidence: &Evidence, webhook: &Registration, sign: &str) -> Finding {
    let message = format!(
        "it looks left over from an uninstall: {sign}; {}",
        harm(webhook)
    );
    let fix = reinstall_or_remove(evidence, webhook);
    Finding::error(Fault::OrphanedConfiguration, webhook, message, fix)
}

/// The narrowest removal: the whole configuration only if all its webhooks share the Service.
pub fn reinstall_or_remove(evidence: &Evidence, webhook: &Registration) -> Fix {
    if webhook.webhook_type == WebhookType::Conversion {
        return Fix::ReinstallOperator;
    }
    let mut siblings = evidence.registered.iter().filter(|other| {
        other.configuration == webhook.configuration && other.webhook_type == webhook.webhook_type
    });
    Fix::ReinstallOrRemove {
        webhook: webhook.into(),
        whole_configuration: siblings.all(|other| other.service() == webhook.service()),
    }
}

/// What a webhook that nothing serves does to the cluster.
fn harm(webhook: &Registration) -> String {
    if webhook.webhook_type == WebhookType::Conversion {
        return "its objects cannot be read or written in any version but the stored one".into();
    }
    if webhook.rules.is_empty() {
        return "it has no rules, and so blocks nothing".into();
    }
    let requests = webhook.covered_requests();
    if webhook.policy != FailurePolicy::Fail {
        return format!("it is still tried for {requests}");
    }
    let mut resources = webhook
        .rules
        .iter()
        .flat_map(|rule| rule.resources.iter().flatten());
    let helm = if resources.any(|resource| resource == "secrets") {
        " (and so Helm, which keeps its releases in Secrets)"
    } else {
        ""
    };
    format!("where its selectors match, it blocks {requests}{helm}")
}

fn distinctive_words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '.'])
        .filter(|word| word.len() > 2 && !COMMON_WORDS.contains(word))
}

fn mentions_webhooks(workload: &Value) -> bool {
    let spec = template(workload).map_or(&Value::Null, |template| &template["spec"]);
    let parts = containers(spec).flat_map(|container| {
        ["name", "args", "ports", "volumeMounts"].map(|key| container[key].to_string())
    });
    let mut parts = parts.chain([workload.name().to_owned()]);
    parts.any(|part| part.contains("webhook") || part.contains("admission"))
}

/// Whether the workload is behind the Service of another webhook, in the namespace of `own`.
fn serves_another_webhook(evidence: &Evidence, own: &ObjectName, workload: &Value) -> bool {
    let references = evidence.registered.iter().filter_map(Registration::service);
    references
        .map(|reference| reference.service)
        .filter(|other| other != own && other.namespace == own.namespace)
        .filter_map(|other| evidence.any_service(&other))
        .any(|other| service_selects(&json!(other), workload))
}

/// The workloads that may be the webhook's, the likeliest first. `None` if they could not be read.
pub fn likely_workloads<'a>(
    evidence: &'a Evidence,
    webhook: &Registration,
) -> Option<Vec<&'a Value>> {
    let service = webhook.service()?.service;
    let configuration = evidence.configuration_of(webhook)?;
    let words: BTreeSet<&str> = distinctive_words(&service.name)
        .chain(distinctive_words(&webhook.configuration))
        .collect();
    let instance = configuration.labels().get(INSTANCE).map(String::as_str);
    let release = configuration.annotation(RELEASE).or(instance);
    let likeness = |workload: &Value| {
        let metadata = &workload["metadata"];
        let releases = [
            &metadata["annotations"][RELEASE],
            &metadata["labels"][INSTANCE],
        ];
        let signs = [
            workload.name().starts_with(&service.name),
            release.is_some_and(|release| releases.iter().any(|found| **found == release)),
            distinctive_words(workload.name()).any(|word| words.contains(word)),
            mentions_webhooks(workload) && !serves_another_webhook(evidence, &service, workload),
        ];
        signs.into_iter().filter(|sign| *sign).count()
    };
    let all = evidence.namespace_objects(webhook)?.workloads.as_ref()?;
    let mut likely: Vec<_> = all
        .iter()
        .filter(|workload| likeness(workload) > 0)
        .collect();
    likely.sort_by_cached_key(|workload| (workload.kind() == "Pod", Reverse(likeness(workload))));
    Some(likely)
}
