//! Which writes a webhook gates: those that the apiserver refuses while the webhook is down.
//!
//! This knows nothing of `check`. It needs only a registration and the cluster's namespaces, so it
//! answers for any webhook and any pod, whether they are in a cluster or in a manifest.

use crate::cluster::kinds::{self, Kind};
use crate::cluster::{Labels, NO_LABELS};
use crate::record::FailurePolicy;
use crate::webhooks::{Registration, RequestAttributes, ResourcesAndNamespaces};

/// The subresource in which a network plugin says that its node is up.
const NODE_STATUS: Kind = Kind {
    plural: "nodes/status",
    ..kinds::NODES
};

/// A write that a cluster needs in order to bring a pod back.
#[derive(Clone, Copy)]
pub enum RecoveryWrite<'a> {
    CreatePod {
        namespace: &'a str,
        labels: &'a Labels,
    },
    /// Registering a Node, or updating it or its status.
    WriteNode,
    /// A node's heartbeat, or a controller's leader election.
    RenewLease { namespace: &'a str },
}

/// Whether a write is refused while a webhook is down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    No,
    /// Its namespaceSelector decides, and the namespaces could not be read.
    Unknown,
    /// Its rules and selectors match, and its matchConditions are not evaluated.
    UnlessConditionsExempt,
    Yes,
}

impl Gating {
    /// Whether the webhook fails closed, and its rules and selectors are known to match.
    pub fn is_matched(self) -> bool {
        matches!(self, Self::Yes | Self::UnlessConditionsExempt)
    }
}

/// Whether `webhook` gates `write`.
pub fn gating(
    webhook: &Registration,
    write: RecoveryWrite<'_>,
    catalog: &ResourcesAndNamespaces,
) -> Gating {
    if webhook.policy != FailurePolicy::Fail {
        return Gating::No;
    }
    let is_called_in = |namespace: &str, operation, kind, labels: &Labels| {
        let namespace_labels = catalog.namespace_labels(namespace);
        webhook.is_called_for(&RequestAttributes::new(
            operation,
            kind,
            Some(&namespace_labels),
            labels,
        ))
    };
    let is_called_for_node = |operation, kind| {
        webhook.is_called_for(&RequestAttributes::new(operation, kind, None, &NO_LABELS))
    };
    let are_namespaces_known =
        catalog.namespaces.is_some() || webhook.namespace_selector.selects_all();
    let is_called = match write {
        RecoveryWrite::WriteNode => {
            is_called_for_node("CREATE", kinds::NODES)
                || is_called_for_node("UPDATE", kinds::NODES)
                || is_called_for_node("UPDATE", NODE_STATUS)
        }
        _ if !are_namespaces_known => return Gating::Unknown,
        RecoveryWrite::CreatePod { namespace, labels } => {
            is_called_in(namespace, "CREATE", kinds::PODS, labels)
        }
        RecoveryWrite::RenewLease { namespace } => {
            is_called_in(namespace, "UPDATE", kinds::LEASES, &NO_LABELS)
        }
    };
    if !is_called {
        Gating::No
    } else if webhook.match_conditions.is_empty() {
        Gating::Yes
    } else {
        Gating::UnlessConditionsExempt
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_gated_only_by_a_webhook_that_fails_closed_and_matches_it() {
        let selector = json!({"matchLabels": {"team": "a"}});
        let conditions = json!([{"name": "a", "expression": "false"}]);
        for (field, value, expected) in [
            ("failurePolicy", json!("Fail"), Gating::Yes),
            ("failurePolicy", json!("Ignore"), Gating::No),
            ("objectSelector", selector.clone(), Gating::No),
            ("namespaceSelector", selector, Gating::Unknown),
            (
                "matchConditions",
                conditions,
                Gating::UnlessConditionsExempt,
            ),
        ] {
            let rule = json!({"operations": ["CREATE"], "apiGroups": [""], "resources": ["pods"]});
            let webhook = json!({"name": "a", "rules": [rule], field: value});
            let configuration = kinds::MUTATING.with_type_meta(json!({"webhooks": [webhook]}));
            let webhook = &Registration::in_manifests(&[configuration])[0];
            let catalog = ResourcesAndNamespaces::default();
            let pod = RecoveryWrite::CreatePod {
                namespace: "hooks",
                labels: &NO_LABELS,
            };
            assert_eq!(gating(webhook, pod, &catalog), expected, "{field}");
            assert_eq!(
                gating(webhook, RecoveryWrite::WriteNode, &catalog),
                Gating::No
            );
        }
    }
}
