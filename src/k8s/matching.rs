//! Whether the apiserver calls a webhook for a request. `matchConditions` are not evaluated.

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;

use super::kinds::Kind;
use super::{Labels, Registration, Resource, labels};

pub struct Attributes<'a> {
    pub operation: &'a str,
    pub group: &'a str,
    pub version: &'a str,
    /// With its subresource, as in `pods/exec`.
    pub resource: &'a str,
    /// `None` for a cluster-scoped object. A Namespace is its own namespace.
    pub namespace_labels: Option<&'a Labels>,
    pub labels: &'a Labels,
}

impl<'a> Attributes<'a> {
    pub fn new(
        operation: &'a str,
        kind: Kind,
        namespace_labels: Option<&'a Labels>,
        labels: &'a Labels,
    ) -> Self {
        Self {
            operation,
            group: kind.group,
            version: kind.version,
            resource: kind.plural,
            namespace_labels,
            labels,
        }
    }
}

const EVENT_GROUPS: [&str; 2] = ["", "events.k8s.io"];

/// Admission's own configuration meets no webhook, so that a broken one can always be mended.
fn is_exempt(group: &str) -> bool {
    group == super::kinds::MUTATING.group
}

fn fits(pattern: &str, wanted: &str) -> bool {
    pattern == "*" || pattern == wanted
}

fn lists(patterns: &Option<Vec<String>>, wanted: &str) -> bool {
    patterns
        .iter()
        .flatten()
        .any(|pattern| fits(pattern, wanted))
}

fn with_subresource(resource: &str) -> (&str, &str) {
    resource.split_once('/').unwrap_or((resource, ""))
}

fn resources(rule: &RuleWithOperations) -> impl Iterator<Item = (&str, &str)> {
    rule.resources
        .iter()
        .flatten()
        .map(|listed| with_subresource(listed))
}

fn is_in_scope(rule: &RuleWithOperations, namespaced: bool) -> bool {
    rule.scope.as_deref() != Some(if namespaced { "Cluster" } else { "Namespaced" })
}

impl Registration {
    pub fn has_rule_for(&self, request: &Attributes<'_>) -> bool {
        let namespaced = request.namespace_labels.is_some() && request.resource != "namespaces";
        let (resource, subresource) = with_subresource(request.resource);
        self.rules.iter().any(|rule| {
            lists(&rule.operations, request.operation)
                && !is_exempt(request.group)
&& self.lists_group(rule, request.group, resource)
                // By default a request is converted to whichever version the webhook lists.
                && (!self.matches_exact_version || lists(&rule.api_versions, request.version))
                && resources(rule).any(|(name, sub)| fits(name, resource) && fits(sub, subresource))
                && is_in_scope(rule, namespaced)
        })
    }

    /// Its rules for any operation on the resource, or on a subresource of it.
    pub fn rules_for(&self, resource: &Resource) -> impl Iterator<Item = &RuleWithOperations> {
        self.rules.iter().filter(|rule| {
            !is_exempt(&resource.group)
                && self.lists_group(rule, &resource.group, &resource.plural)
                && resources(rule).any(|(name, _)| fits(name, &resource.plural))
                && is_in_scope(rule, resource.namespaced)
        })
    }

    pub fn covers(&self, resource: &Resource) -> bool {
        self.rules_for(resource).next().is_some()
    }

    /// Events are served by two groups, which count as two versions of one resource.
    fn lists_group(&self, rule: &RuleWithOperations, group: &str, plural: &str) -> bool {
        let has_twin =
            !self.matches_exact_version && plural == "events" && EVENT_GROUPS.contains(&group);
        lists(&rule.api_groups, group)
            || (has_twin
                && EVENT_GROUPS
                    .iter()
                    .any(|twin| lists(&rule.api_groups, twin)))
    }

    /// What keeps the request from this webhook, if anything does.
    pub fn exclusion(&self, request: &Attributes<'_>) -> Option<String> {
        if !self.has_rule_for(request) {
            return Some(format!(
                "no rule covers {} of {}",
                request.operation, request.resource
            ));
        }
        let by_namespace = request
            .namespace_labels
            .and_then(|labels| labels::unmet_term(&self.namespace_selector, labels));
        if let Some(term) = by_namespace {
            return Some(format!("its namespaceSelector wants {term}"));
        }
        let term = labels::unmet_term(&self.object_selector, request.labels)?;
        Some(format!("its objectSelector wants {term}"))
    }

    pub fn is_called_for(&self, request: &Attributes<'_>) -> bool {
        self.exclusion(request).is_none()
    }
}
