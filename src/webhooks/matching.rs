//! Whether the apiserver calls a webhook for a request: by its rules and selectors, and apart from
//! those, by its `matchConditions`.

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::{Registration, ResourcesAndNamespaces};
use crate::admission::{CelError, CelVariables};
use crate::cluster::kinds::Kind;
use crate::cluster::{Labels, ServedResource, labels};
use crate::util::json::{Fields, typed};
use crate::util::text::some_of;

/// What a webhook's rules and selectors look at in a request.
pub struct RequestAttributes<'a> {
    pub operation: &'a str,
    pub group: &'a str,
    pub version: &'a str,
    /// The versions to which it can be converted. If that is not known it is empty, and any counts.
    pub versions: &'a [String],
    /// The plural, with any subresource, as in `pods/exec`.
    pub resource: &'a str,
    /// `None` for a cluster-scoped object. A Namespace is its own namespace.
    pub namespace_labels: Option<&'a Labels>,
    pub labels: &'a Labels,
    /// The labels of the object that an update replaces.
    pub old_labels: Option<&'a Labels>,
}

/// A CREATE, UPDATE or DELETE of one object.
#[derive(Clone, Copy)]
pub struct ObjectWrite<'a> {
    pub operation: &'a str,
    pub resource: &'a ServedResource,
    pub object: &'a Value,
    pub old_object: Option<&'a Value>,
}

/// Who sends a write, and how.
#[derive(Clone, Copy, Default)]
pub struct Requester<'a> {
    /// One of Kubernetes' own users. Another's groups are not known, so it is `None`.
    pub user: Option<&'a str>,
    pub is_dry_run: bool,
}

/// What a webhook's `matchConditions` give for a write.
#[derive(Debug, PartialEq)]
pub enum ConditionsResult<'w> {
    AllHold,
    /// The one of this name is false, so the webhook is skipped whatever the others give.
    IsFalse(&'w str),
    /// The one of this name has no value here.
    Unknown(&'w str, CelError),
}

impl ObjectWrite<'_> {
    /// Evaluates the webhook's `matchConditions`.
    pub fn conditions<'w>(
        &self,
        webhook: &'w Registration,
        requester: Requester<'_>,
    ) -> ConditionsResult<'w> {
        let mut result = ConditionsResult::AllHold;
        if webhook.match_conditions.is_empty() {
            return result;
        }
        let variables = self.cel_variables(requester);
        for condition in &webhook.match_conditions {
            match variables.evaluate(&condition.expression) {
                Ok(Value::Bool(true)) => {}
                Ok(Value::Bool(false)) => return ConditionsResult::IsFalse(&condition.name),
                Ok(_) => result = ConditionsResult::Unknown(&condition.name, CelError::Unsupported),
                Err(error) => result = ConditionsResult::Unknown(&condition.name, error),
            }
        }
        result
    }

    /// The object's labels, with the defaults that the apiserver fills in before admission.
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

    /// What a `matchCondition` is evaluated with. Where the user is not known, `userInfo` is left
    /// out, so that an expression which needs it has no value.
    pub fn cel_variables(&self, requester: Requester<'_>) -> CelVariables {
        let resource = self.resource;
        let (plural, subresource) = split_subresource(&resource.plural);
        let kind =
            json!({"group": resource.group, "version": resource.version, "kind": resource.kind});
        let names =
            json!({"group": resource.group, "version": resource.version, "resource": plural});
        let mut request = json!({
            "kind": kind, "requestKind": kind, "resource": names, "requestResource": names,
            "subResource": subresource, "requestSubResource": subresource,
            "name": self.object.name(), "namespace": self.object.namespace(),
            "operation": self.operation, "dryRun": requester.is_dry_run,
        });
        // The apiserver leaves out what is empty, so that reading it fails.
        if let Some(members) = request.as_object_mut() {
            members.retain(|_, value| value != "");
        }
        if let Some(user) = requester.user {
            request["userInfo"] = json!({"username": user, "groups": groups_of(user)});
        }
        let (object, old_object) = match self.operation {
            "DELETE" => (&Value::Null, self.object),
            _ => (self.object, self.old_object.unwrap_or(&Value::Null)),
        };
        CelVariables::new([
            ("request", &request),
            ("object", object),
            ("oldObject", old_object),
        ])
    }

    /// Why the webhook is not called for this write, or `None` if it is.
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
        let resource = self.resource;
        let labels = self.labels();
        let old_labels = self
            .old_object
            .map(|old| typed::<Labels>(old.at("/metadata/labels")));
        let namespace_labels = if resource.namespaced {
            Some(namespace)
        } else if resource.plural == "namespaces" {
            Some(&labels)
        } else {
            None
        };
        webhook.exclusion(&RequestAttributes {
            operation: self.operation,
            group: &resource.group,
            version: &resource.version,
            versions: &resource.versions,
            resource: &resource.plural,
            namespace_labels,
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

/// The groups that one of Kubernetes' own users is in.
fn groups_of(user: &str) -> Vec<String> {
    let mut groups = match user.split(':').collect::<Vec<_>>()[..] {
        ["system", "serviceaccount", namespace, _] => {
            vec![
                "system:serviceaccounts".into(),
                format!("system:serviceaccounts:{namespace}"),
            ]
        }
        ["system", "node", _] => vec!["system:nodes".into()],
        ["system", "apiserver"] => vec!["system:masters".into()],
        _ => Vec::new(),
    };
    groups.push("system:authenticated".into());
    groups
}

/// The two groups that serve Events. They count as two versions of one resource.
const EVENT_GROUPS: [&str; 2] = ["", "events.k8s.io"];

/// Whether no webhook is ever called for this group. That holds for admission's own configuration,
/// so that a broken webhook can always be mended.
fn is_exempt(group: &str) -> bool {
    group == crate::cluster::kinds::MUTATING.group
}

fn matches_pattern(pattern: &str, wanted: &str) -> bool {
    pattern == "*" || pattern == wanted
}

fn any_matches(patterns: &Option<Vec<String>>, wanted: &str) -> bool {
    patterns
        .iter()
        .flatten()
        .any(|pattern| matches_pattern(pattern, wanted))
}

fn split_subresource(resource: &str) -> (&str, &str) {
    resource.split_once('/').unwrap_or((resource, ""))
}

fn resources(rule: &RuleWithOperations) -> impl Iterator<Item = (&str, &str)> {
    rule.resources
        .iter()
        .flatten()
        .map(|listed| split_subresource(listed))
}

fn is_in_scope(rule: &RuleWithOperations, namespaced: bool) -> bool {
    rule.scope.as_deref() != Some(if namespaced { "Cluster" } else { "Namespaced" })
}

impl Registration {
    /// Whether any rule matches the request, whatever the selectors say.
    pub fn has_rule_for(&self, request: &RequestAttributes<'_>) -> bool {
        let mut rules = self.rules.iter();
        rules.any(|rule| {
            self.matches_ignoring_version(rule, request)
                && self.lists_version(rule, request.version, request.versions)
        })
    }

    fn matches_ignoring_version(
        &self,
        rule: &RuleWithOperations,
        request: &RequestAttributes<'_>,
    ) -> bool {
        let namespaced = request.namespace_labels.is_some() && request.resource != "namespaces";
        let (resource, subresource) = split_subresource(request.resource);
        any_matches(&rule.operations, request.operation)
            && !is_exempt(request.group)
            && self.lists_group(rule, request.group, resource)
            && resources(rule).any(|(name, sub)| {
                matches_pattern(name, resource) && matches_pattern(sub, subresource)
            })
            && is_in_scope(rule, namespaced)
    }

    /// Whether the rule lists the version, or, unless `matchPolicy` is Exact, another to which the
    /// request can be converted.
    fn lists_version(&self, rule: &RuleWithOperations, version: &str, others: &[String]) -> bool {
        let is_listed = |version: &str| any_matches(&rule.api_versions, version);
        let converts = others.is_empty() || others.iter().any(|other| is_listed(other));
        is_listed(version) || (converts && !self.matches_exact_version)
    }

    /// As `covers`, but the rule must also match one of its versions.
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
                && resources(rule).any(|(name, _)| matches_pattern(name, &resource.plural))
                && is_in_scope(rule, resource.namespaced)
        })
    }

    /// Whether it has a rule for the resource, in any version.
    pub fn covers(&self, resource: &ServedResource) -> bool {
        self.rules_for(resource).next().is_some()
    }

    /// Whether the rule lists the group or, for Events, an equivalent one.
    fn lists_group(&self, rule: &RuleWithOperations, group: &str, plural: &str) -> bool {
        let is_in_both_groups =
            !self.matches_exact_version && plural == "events" && EVENT_GROUPS.contains(&group);
        any_matches(&rule.api_groups, group)
            || (is_in_both_groups
                && EVENT_GROUPS
                    .iter()
                    .any(|group| any_matches(&rule.api_groups, group)))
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
            .filter(|rule| self.matches_ignoring_version(rule, request));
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
                    " in {version}: it lists only the version {listed}, which the cluster does \
                     not serve"
                )
            }
        };
        format!("no rule covers {operation} of {resource}{why}")
    }

    /// Why this webhook is not called for the request, or `None` if it is.
    pub fn exclusion(&self, request: &RequestAttributes<'_>) -> Option<String> {
        if !self.has_rule_for(request) {
            return Some(self.why_no_rule(request));
        }
        let mut reasons = Vec::new();
        if let Some(labels) = request.namespace_labels
            && let Some(why) = labels::mismatch(&self.namespace_selector, labels, "the namespace")
        {
            reasons.push(format!("its namespaceSelector {why}"));
        }
        // It is enough that the old object or the new one matches.
        let old_one_matches = request
            .old_labels
            .is_some_and(|old| self.object_selector.matches(old));
        if !old_one_matches
            && let Some(why) = labels::mismatch(&self.object_selector, request.labels, "the object")
        {
            reasons.push(format!("its objectSelector {why}"));
        }
        if reasons.is_empty() {
            None
        } else {
            Some(reasons.join("; "))
        }
    }

    /// What its rules cover, as in "CREATE and UPDATE of pods".
    pub fn covered_requests(&self) -> String {
        let listed = |names: &Option<Vec<String>>, wildcard: &str| {
            let names = names.iter().flatten();
            let names = names.map(|name| {
                if name.starts_with('*') {
                    wildcard
                } else {
                    name
                }
            });
            let mut names: Vec<_> = names.collect();
            names.dedup();
            some_of(&names, 4)
        };
        let of_rule = |rule: &RuleWithOperations| {
            let resources = match rule.api_groups.as_deref() {
                Some([group]) if group.contains('.') => format!("all resources of {group}"),
                _ => "all resources".into(),
            };
            format!(
                "{} of {}",
                listed(&rule.operations, "every write"),
                listed(&rule.resources, &resources)
            )
        };
        some_of(&self.rules.iter().map(of_rule).collect::<Vec<_>>(), 4)
    }

    pub fn is_called_for(&self, request: &RequestAttributes<'_>) -> bool {
        self.exclusion(request).is_none()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::{NO_LABELS, kinds};

    fn webhook_for(resource: &str, object_selector: Value) -> Registration {
        let rule = json!({
            "operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource],
        });
        let entry = json!({"rules": [rule], "objectSelector": object_selector});
        let configuration = kinds::VALIDATING.with_type_meta(json!({"webhooks": [entry]}));
        Registration::in_manifests(&[configuration]).remove(0)
    }

    #[test]
    fn a_wildcard_covers_neither_subresources_nor_admissions_own_configuration() {
        for (listed, kind, is_called) in [
            ("*", kinds::PODS, true),
            ("*", kinds::EXECS, false),
            ("*/*", kinds::EXECS, true),
            ("pods/*", kinds::PODS, true),
            ("*/*", kinds::MUTATING, false),
        ] {
            let request = RequestAttributes::new("CREATE", kind, None, &NO_LABELS);
            let webhook = webhook_for(listed, json!({}));
            assert_eq!(
                webhook.is_called_for(&request),
                is_called,
                "{listed} {kind:?}"
            );
        }
    }

    #[test]
    fn an_update_that_removes_the_selected_label_is_still_sent() {
        let webhook = webhook_for("pods", json!({"matchLabels": {"team": "a"}}));
        let old_labels = Labels::from([("team".into(), "a".into())]);
        let mut request = RequestAttributes::new("UPDATE", kinds::PODS, None, &NO_LABELS);
        assert!(!webhook.is_called_for(&request));
        request.old_labels = Some(&old_labels);
        assert!(webhook.is_called_for(&request));
    }
}
