//! A webhook whose rules or selectors can match no request.

use k8s_openapi::api::core::v1::Namespace;
use kube::core::SelectorExt;

use crate::cluster::{HasMetadata, ServedResource, labels};
use crate::commands::check::evidence::Evidence;
use crate::commands::check::finding::{Finding, Findings};
use crate::commands::check::fix::Fix;
use crate::record::WebhookType;
use crate::record::finding_code::Fault;
use crate::util::text::some_of;
use crate::webhooks::{Registration, ResourcesAndNamespaces};

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    if webhook.webhook_type == WebhookType::Conversion {
        return Findings::default();
    }
    let catalog = &evidence.catalog;
    let covered: Vec<_> = catalog
        .resources()
        .filter(|resource| webhook.covers(resource))
        .collect();
    unmatched_rules(catalog, webhook, &covered)
        .or_else(|| unmatched_namespace_selector(evidence, webhook, &covered))
        .or_else(|| contradictory_object_selector(webhook))
        .into()
}

fn never_matches(webhook: &Registration, message: String, fix: Fix) -> Option<Finding> {
    Some(Finding::warning(Fault::NeverMatches, webhook, message, fix))
}

fn unmatched_rules(
    catalog: &ResourcesAndNamespaces,
    webhook: &Registration,
    covered: &[&ServedResource],
) -> Option<Finding> {
    if webhook.rules.is_empty() {
        let message = "it has no rules, so it is never called".into();
        return never_matches(webhook, message, Fix::AddRules(webhook.into()));
    }
    let is_served = |resource: &&ServedResource| webhook.covers_a_version_of(resource);
    if !catalog.discovery.as_ref()?.is_complete || covered.iter().any(is_served) {
        return None;
    }
    if covered.is_empty() {
        let rules = webhook.rules.iter();
        let listed: Vec<_> = rules
            .flat_map(|rule| rule.resources.iter().flatten())
            .collect();
        let message = format!(
            "its rules name no resource that this cluster serves ({})",
            some_of(&listed, 6)
        );
        return never_matches(webhook, message, Fix::NameServedResource(webhook.into()));
    }
    let with_version =
        |resource: &&ServedResource| format!("{} in {}", resource.plural, resource.api_version());
    let served: Vec<_> = covered.iter().map(with_version).collect();
    let message = format!(
        "its rules name no version that this cluster serves; it has {}",
        some_of(&served, 4)
    );
    never_matches(webhook, message, Fix::NameServedVersion(webhook.into()))
}

fn unmatched_namespace_selector(
    evidence: &Evidence,
    webhook: &Registration,
    covered: &[&ServedResource],
) -> Option<Finding> {
    let namespaces = evidence.catalog.namespaces.as_ref()?;
    let selector = &webhook.namespace_selector;
    // A namespaceSelector does not apply to cluster-scoped objects, other than Namespaces.
    let escapes_selector =
        |resource: &&ServedResource| !resource.namespaced && resource.plural != "namespaces";
    let is_selected = |namespace: &Namespace| selector.matches(namespace.labels());
    if covered.iter().any(escapes_selector) || namespaces.iter().any(is_selected) {
        return None;
    }
    // Istio has a webhook for each way of opting in, and a label that switches them off on purpose.
    let keys = labels::keys(selector);
    let stands_in = |other: &Registration| {
        other.service() == webhook.service()
            && labels::keys(&other.namespace_selector)
                .iter()
                .any(|key| keys.contains(key))
            && namespaces
                .iter()
                .any(|namespace| other.namespace_selector.matches(namespace.labels()))
    };
    let siblings = &evidence.configuration_of(webhook)?.webhooks;
    if siblings.iter().any(stands_in) || keys.iter().any(|key| key == "istio.io/deactivated") {
        return None;
    }
    // The one that has most of the labels in question is the likeliest to be meant.
    let nearest = namespaces.iter().max_by_key(|namespace| {
        let held = keys
            .iter()
            .filter(|key| namespace.labels().contains_key(*key));
        (held.count(), namespace.name() == "default")
    })?;
    let example = format!("{}, for one,", nearest.name());
    let mismatch = labels::mismatch(selector, nearest.labels(), &example)?;
    let message = format!("no namespace matches its namespaceSelector at present: it {mismatch}");
    never_matches(webhook, message, Fix::MendNamespaceSelector(webhook.into()))
}

fn contradictory_object_selector(webhook: &Registration) -> Option<Finding> {
    let selector = &webhook.object_selector;
    let term = labels::unmet_term(selector, &labels::satisfying(selector))?;
    let message = format!("its objectSelector contradicts itself, at {term}");
    never_matches(webhook, message, Fix::MendObjectSelector(webhook.into()))
}
