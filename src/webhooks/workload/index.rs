//! The objects that may concern a workload, found without a search of them all.

use std::collections::{BTreeSet, HashMap};
use std::ops::Deref;

use kube::core::Expression;
use serde_json::Value;

use super::{group, is_network_policy, pod_labels, pod_selector};
use crate::cluster::Labels;
use crate::util::json::{Fields, typed};

const OPENSHIFT_SECRET: &str = "service.beta.openshift.io/serving-cert-secret-name";

type Label = (String, String);

/// What an object is filed under.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum IndexKey {
    /// Its group and kind.
    Kind(String, String),
    /// Its kind and name.
    Name(String, String),
    /// A workload whose pods have this label.
    PodLabel(Label),
    /// A Service or NetworkPolicy, under the rarest label that it requires of pods.
    Requires(Option<Label>),
    /// The Secret of this name, and the Certificate or OpenShift Service that has it issued.
    Secret(String),
    /// An APIService, under the namespace and name of its Service.
    ApiService(String, String),
    /// Endpoints and EndpointSlices.
    Endpoints,
    /// A NetworkPolicy with an egress rule about pods.
    EgressPolicy,
}

/// An index of a list of objects. Each entry is a key, a namespace and a position in the list.
/// An object with no namespace is found from any.
/// It stays true while the sidecar is added, which changes no name, label or selector.
pub struct ObjectIndex {
    entries: BTreeSet<(IndexKey, String, usize)>,
    workloads_with: HashMap<Label, usize>,
}

impl ObjectIndex {
    pub fn of(objects: &[Value]) -> Self {
        let mut workloads_with = HashMap::new();
        for label in objects.iter().flat_map(pod_labels) {
            *workloads_with.entry(label).or_default() += 1;
        }
        let mut index = Self {
            entries: BTreeSet::new(),
            workloads_with,
        };
        for (position, object) in objects.iter().enumerate() {
            let callers =
                called_namespaces(object).map(|namespace| (IndexKey::EgressPolicy, namespace));
            let keys = index.keys(object).into_iter();
            for (key, namespace) in keys.map(|key| (key, object.namespace())).chain(callers) {
                index.entries.insert((key, namespace.into(), position));
            }
        }
        index
    }

    /// `all` are the objects that this was made of.
    pub fn over<'a>(&'a self, all: &'a [Value]) -> IndexedObjects<'a> {
        IndexedObjects { all, index: self }
    }

    fn keys(&self, object: &Value) -> Vec<IndexKey> {
        let (kind, text) = (object.kind(), |pointer| object.text(pointer).to_owned());
        let mut keys = vec![
            IndexKey::Kind(group(object).into(), kind.into()),
            IndexKey::Name(kind.into(), object.name().into()),
        ];
        keys.extend(pod_labels(object).into_iter().map(IndexKey::PodLabel));
        match kind {
            "Service" => {
                keys.extend(
                    self.rarest_selected(object)
                        .map(Some)
                        .map(IndexKey::Requires),
                );
                let secret = object["metadata"]["annotations"][OPENSHIFT_SECRET].as_str();
                keys.extend(secret.map(|name| IndexKey::Secret(name.into())));
            }
            "Secret" => keys.push(IndexKey::Secret(object.name().into())),
            "Certificate" => keys.push(IndexKey::Secret(text("/spec/secretName"))),
            "APIService" => keys.push(IndexKey::ApiService(
                text("/spec/service/namespace"),
                text("/spec/service/name"),
            )),
            "Endpoints" | "EndpointSlice" => keys.push(IndexKey::Endpoints),
            _ if is_network_policy(object) => {
                let required = pod_selector(object)
                    .into_iter()
                    .filter_map(|term| match term {
                        Expression::Equal(name, value) => Some((name, value)),
                        _ => None,
                    });
                keys.push(IndexKey::Requires(self.rarest(required)));
            }
            _ => {}
        }
        keys
    }

    fn rarest(&self, labels: impl IntoIterator<Item = Label>) -> Option<Label> {
        labels
            .into_iter()
            .min_by_key(|label| self.workloads_with.get(label))
    }

    fn rarest_selected(&self, service: &Value) -> Option<Label> {
        self.rarest(typed::<Labels>(service.at("/spec/selector")))
    }
}

/// Where the pods are that a NetworkPolicy's egress rules select. Empty stands for anywhere.
fn called_namespaces(object: &Value) -> impl Iterator<Item = &str> {
    let rules = if is_network_policy(object) {
        object.list("/spec/egress")
    } else {
        &[]
    };
    let peers = rules.iter().flat_map(|rule| rule.list("/to"));
    let of_pods = peers.filter(|peer| peer["podSelector"].is_object());
    of_pods.map(|peer| match peer["namespaceSelector"] {
        Value::Null => object.namespace(),
        _ => "",
    })
}

/// A slice of objects with its index. Each lookup gives positions and objects, in the input's order.
#[derive(Clone, Copy)]
pub struct IndexedObjects<'a> {
    all: &'a [Value],
    index: &'a ObjectIndex,
}

type Matches<'a> = std::vec::IntoIter<(usize, &'a Value)>;

impl Deref for IndexedObjects<'_> {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        self.all
    }
}

impl<'a> IndexedObjects<'a> {
    /// Those under any of the keys that may be in the namespace, as `is_in` has it.
    pub fn under(self, keys: impl IntoIterator<Item = IndexKey>, namespace: &str) -> Matches<'a> {
        let mut positions = BTreeSet::new();
        for key in keys {
            for own in BTreeSet::from(["", namespace]) {
                let onward = self.index.entries.range((key.clone(), own.to_owned(), 0)..);
                let filed = onward
                    .take_while(|entry| entry.0 == key && (namespace.is_empty() || entry.1 == own));
                positions.extend(filed.map(|entry| entry.2));
            }
        }
        positions
            .into_iter()
            .map(|position| (position, &self.all[position]))
            .collect::<Vec<_>>()
            .into_iter()
    }

    pub fn named(self, kind: &str, name: &str, namespace: &str) -> Matches<'a> {
        self.under([IndexKey::Name(kind.into(), name.into())], namespace)
    }

    /// The Services and NetworkPolicies that select pods with these labels, and perhaps others.
    pub(super) fn maybe_selecting(self, labels: Labels, namespace: &str) -> Matches<'a> {
        let required = labels.into_iter().map(Some).chain([None]);
        self.under(required.map(IndexKey::Requires), namespace)
    }

    /// The workloads that the Service selects.
    pub(super) fn selected_by(self, service: &Value, namespace: &str) -> Matches<'a> {
        let found = self.under(
            self.index.rarest_selected(service).map(IndexKey::PodLabel),
            namespace,
        );
        found
            .filter(|(_, workload)| super::service_selects(service, workload))
            .collect::<Vec<_>>()
            .into_iter()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(kind: &str, namespace: &str, spec: Value) -> Value {
        json!({"kind": kind, "metadata": {"name": "a", "namespace": namespace}, "spec": spec})
    }

    fn positions(found: Matches<'_>) -> Vec<usize> {
        found.map(|(position, _)| position).collect()
    }

    #[test]
    fn an_object_with_no_namespace_is_in_any_and_the_order_is_kept() {
        let all = ["one", "", "two"].map(|namespace| object("Role", namespace, json!({})));
        let index = ObjectIndex::of(&all);
        let named = |kind, namespace| positions(index.over(&all).named(kind, "a", namespace));
        assert_eq!(named("Role", "one"), [0, 1]);
        assert_eq!(named("Role", "two"), [1, 2]);
        assert_eq!(named("Role", ""), [0, 1, 2]);
        assert!(named("Pod", "").is_empty());
    }

    #[test]
    fn a_label_that_all_pods_share_does_not_bring_up_every_selector() {
        let labels = |name: &str| json!({"app": "shared", "name": name});
        let workload = |name| {
            let template =
                json!({"metadata": {"labels": labels(name)}, "spec": {"containers": [{}]}});
            object("Deployment", "one", json!({"template": template}))
        };
        let service = |name| object("Service", "one", json!({"selector": labels(name)}));
        let policy = |selector| object("NetworkPolicy", "one", json!({"podSelector": selector}));
        let all = [
            workload("x"),
            workload("y"),
            service("x"),
            service("y"),
            policy(json!({"matchLabels": labels("x")})),
            policy(json!({"matchLabels": labels("y")})),
            policy(json!({"matchExpressions": [{"key": "app", "operator": "Exists"}]})),
        ];
        let index = ObjectIndex::of(&all);
        let objects = index.over(&all);
        assert_eq!(
            positions(objects.maybe_selecting(pod_labels(&all[0]), "one")),
            [2, 4, 6]
        );
        assert_eq!(positions(objects.selected_by(&all[3], "one")), [1]);
    }
}
