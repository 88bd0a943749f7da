//! Whether the apiserver calls a webhook for a request. `matchConditions` are not evaluated.

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use kube::core::SelectorExt;
use serde_json::Value;

use super::{Registration, ResourcesAndNamespaces};
use crate::cluster::kinds::Kind;
use crate::cluster::{Labels, ServedResource, labels};
use crate::util::json::{Fields, typed};

pub struct RequestAttributes<'a> {
    pub operation: &'a str,
    pub group: &'a str,
    pub version: &'a str,
    /// Those to which it can be converted. Empty if they are not known, and then any counts.
    pub versions: &'a [String],
    /// With its subresource, as in `pods/exec`.
    pub resource: &'a str,
    /// `None` for a cluster-scoped object. A Namespace is its own namespace.
    pub namespace_labels: Option<&'a Labels>,
    pub labels: &'a Labels,
    /// Those of the object that an update replaces.
    pub old_labels: Option<&'a Labels>,
}

/// A write of one object.
#[derive(Clone, Copy)]
pub struct ObjectWrite<'a> {
    pub operation: &'a str,
    pub resource: &'a ServedResource,
    pub object: &'a Value,
    pub old_object: Option<&'a Value>,
}

impl ObjectWrite<'_> {
    /// With the defaults that the apiserver fills in before admission.
    pub fn labels(&self) -> Labels {
        let mut labels: Labels = typed(self.object.at("/metadata/labels"));
        match (&*self.resource.group, &*self.resource.plural) {
            ("", "namespaces") => {
                labels.insert(labels::NAMESPACE_NAME.into(), self.object.name().into());
            }
            ("batch", "jobs") | ("", "replicationcontrollers") if labels.is_empty() => {
                labels = typed(self.object.at("/spec/template/metadata/labels"));
            }
            _ => {}
        }
        labels
    }

    /// What keeps it from the webhook, if anything does.
    pub fn exclusion(
        &self,
        catalog: &ResourcesAndNamespaces,
        webhook: &Registration,
    ) -> Option<String> {
        let namespace_labels = catalog.namespace_labels(self.object.namespace());
        self.exclusion_in(&namespace_labels, webhook)
    }

    /// As `exclusion`, in a namespace with these labels.
    pub fn exclusion_in(&self, namespace: &Labels, webhook: &Registration) -> Option<String> {
        let (resource, labels) = (self.resource, self.labels());
        let old_labels = self
            .old_object
            .map(|old| typed::<Labels>(old.at("/metadata/labels")));
        webhook.exclusion(&RequestAttributes {
            operation: self.operation,
            group: &resource.group,
            version: &resource.version,
            versions: &resource.versions,
            resource: &resource.plural,
            namespace_labels: if resource.namespaced {
                Some(namespace)
            } else {
                (resource.plural == "namespaces").then_some(&labels)
            },
            labels: &labels,
            old_labels: old_labels.as_ref(),
        })
    }
}

impl<'a> RequestAttributes<'a> {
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
            versions: &[],
            old_labels: None,
            resource: kind.plural,
            namespace_labels,
            labels,
        }
    }
}

const EVENT_GROUPS: [&str; 2] = ["", "events.k8s.io"];

/// Admission's own configuration meets no webhook, so that a broken one can always be mended.
fn is_exempt(group: &str) -> bool {
    group == crate::cluster::kinds::MUTATING.group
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
    pub fn has_rule_for(&self, request: &RequestAttributes<'_>) -> bool {
        let mut rules = self.rules.iter();
        rules.any(|rule| {
            self.fits_but_for_version(rule, request)
                && self.lists_version(rule, request.version, request.versions)
        })
    }

    fn fits_but_for_version(
        &self,
        rule: &RuleWithOperations,
        request: &RequestAttributes<'_>,
    ) -> bool {
        let namespaced = request.namespace_labels.is_some() && request.resource != "namespaces";
        let (resource, subresource) = with_subresource(request.resource);
        lists(&rule.operations, request.operation)
            && !is_exempt(request.group)
            && self.lists_group(rule, request.group, resource)
            && resources(rule).any(|(name, sub)| fits(name, resource) && fits(sub, subresource))
            && is_in_scope(rule, namespaced)
    }

    /// By default a request is converted to whichever of its resource's versions the rule lists.
    fn lists_version(&self, rule: &RuleWithOperations, version: &str, others: &[String]) -> bool {
        let is_listed = |version: &str| lists(&rule.api_versions, version);
        let converts = others.is_empty() || others.iter().any(|other| is_listed(other));
        is_listed(version) || (converts && !self.matches_exact_version)
    }

    /// As `covers`, which takes no account of versions.
    pub fn covers_a_version_of(&self, resource: &ServedResource) -> bool {
        self.rules_for(resource)
            .any(|rule| self.lists_version(rule, &resource.version, &resource.versions))
    }

    /// Its rules for any operation on the resource, or on a subresource of it.
    pub fn rules_for(
        &self,
        resource: &ServedResource,
    ) -> impl Iterator<Item = &RuleWithOperations> {
        self.rules.iter().filter(|rule| {
            !is_exempt(&resource.group)
                && self.lists_group(rule, &resource.group, &resource.plural)
                && resources(rule).any(|(name, _)| fits(name, &resource.plural))
                && is_in_scope(rule, resource.namespaced)
        })
    }

    pub fn covers(&self, resource: &ServedResource) -> bool {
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

    fn why_no_rule(&self, request: &RequestAttributes<'_>) -> String {
        let RequestAttributes {
            operation,
            resource,
            version,
            ..
        } = request;
        if is_exempt(request.group) {
            return format!("{resource} are exempt from webhooks");
        }
        let near = self
            .rules
            .iter()
            .filter(|rule| self.fits_but_for_version(rule, request));
        let listed: Vec<_> = near
            .flat_map(|rule| rule.api_versions.iter().flatten().cloned())
            .collect();
        let why = match listed.join(", ") {
            none if none.is_empty() => none,
            listed if self.matches_exact_version => {
                format!(" in {version}: it lists {listed}, and its matchPolicy is Exact")
            }
            listed => {
                format!(
                    " in {version}: it lists only the version {listed}, which the cluster does not serve"
                )
            }
        };
        format!("no rule covers {operation} of {resource}{why}")
    }

    /// What keeps the request from this webhook, if anything does.
    pub fn exclusion(&self, request: &RequestAttributes<'_>) -> Option<String> {
        if !self.has_rule_for(request) {
            return Some(self.why_no_rule(request));
        }
        let by_namespace = request
            .namespace_labels
            .and_then(|labels| labels::mismatch(&self.namespace_selector, labels, "the namespace"))
            .map(|why| format!("its namespaceSelector {why}"));
        // Either the old object or the new one will do.
        let matched_before = request
            .old_labels
            .is_some_and(|old| self.object_selector.matches(old));
        let by_object = labels::mismatch(&self.object_selector, request.labels, "the object")
            .filter(|_| !matched_before)
            .map(|why| format!("its objectSelector {why}"));
        by_namespace
            .into_iter()
            .chain(by_object)
            .reduce(|first, second| format!("{first}; {second}"))
    }

    pub fn is_called_for(&self, request: &RequestAttributes<'_>) -> bool {
        self.exclusion(request).is_none()
    }
}
