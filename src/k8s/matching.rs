//! Whether the apiserver calls a webhook for a request. `matchConditions` are not evaluated.

use serde_json::Value;

use super::{Registration, labels};
use crate::util::json::Fields;

pub struct Attributes<'a> {
    pub operation: &'a str,
    pub group: &'a str,
    pub version: &'a str,
    /// With its subresource, as in `pods/exec`.
    pub resource: &'a str,
    /// `None` for a cluster-scoped object. A Namespace is its own namespace.
    pub namespace_labels: Option<&'a Value>,
    pub labels: &'a Value,
}

impl<'a> Attributes<'a> {
    pub fn new(
        operation: &'a str,
        kind: super::kinds::Kind,
        namespace: Option<&'a Value>,
        object: &'a Value,
    ) -> Self {
        let namespace_labels = namespace.map(|namespace| namespace.at("/metadata/labels"));
        Self {
            operation,
            group: kind.group(),
            version: kind.version(),
            resource: kind.plural,
            namespace_labels,
            labels: object.at("/metadata/labels"),
        }
    }
}

impl Registration {
    pub fn has_rule_for(&self, request: &Attributes<'_>) -> bool {
        // By default a request is converted to whichever version the webhook lists.
        let any_version = self.spec.text("/matchPolicy") != "Exact";
        let namespaced = request.namespace_labels.is_some() && request.resource != "namespaces";
        let (resource, subresource) = request
            .resource
            .split_once('/')
            .unwrap_or((request.resource, ""));
        self.spec.list("/rules").iter().any(|rule| {
            let lists = |field: &str, wanted: &str| {
                rule[field]
                    .list("")
                    .iter()
                    .any(|listed| listed == "*" || listed == wanted)
            };
            let names_resource = rule.list("/resources").iter().any(|listed| {
                let (name, sub) = listed
                    .text("")
                    .split_once('/')
                    .unwrap_or((listed.text(""), ""));
                (name == "*" || name == resource) && (sub == "*" || sub == subresource)
            });
            lists("operations", request.operation)
                && lists("apiGroups", request.group)
                && (any_version || lists("apiVersions", request.version))
                && names_resource
                && rule["scope"] != if namespaced { "Cluster" } else { "Namespaced" }
        })
    }

    pub fn covers(&self, resource: &super::Resource) -> bool {
        let lists = |rule: &Value, field: &str, wanted: &str| {
            rule[field]
                .list("")
                .iter()
                .filter_map(|listed| listed.text("").split('/').next())
                .any(|name| name == "*" || name == wanted)
        };
        let other_scope = if resource.namespaced {
            "Cluster"
        } else {
            "Namespaced"
        };
        self.spec.list("/rules").iter().any(|rule| {
            lists(rule, "apiGroups", &resource.group)
                && lists(rule, "resources", &resource.plural)
                && rule["scope"] != other_scope
        })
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
            .and_then(|labels| labels::unmet_term(&self.spec["namespaceSelector"], labels));
        let by_object = || {
            labels::unmet_term(&self.spec["objectSelector"], request.labels)
                .map(|term| format!("its objectSelector wants {term}"))
        };
        by_namespace
            .map(|term| format!("its namespaceSelector wants {term}"))
            .or_else(by_object)
    }

    pub fn is_called_for(&self, request: &Attributes<'_>) -> bool {
        self.exclusion(request).is_none()
    }
}
