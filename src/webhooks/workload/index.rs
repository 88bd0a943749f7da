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
pub enum Key {
    /// Its group and kind.
    Kind(String, String),
    /// Its kind and name.
    Name(String, String),
    /// A workload whose pods have this label.
    PodLabel(Label),
    /// A Service or NetworkPolicy, under the rarest label that it requires of pods.
    Requires(Option<Label>),
    /// The Secret of this name, and whatever has it issued.
    Secret(String),
    /// An APIService, under the namespace and name of its Service.
    Backend(String, String),
    /// Endpoints and EndpointSlices.
    Endpoints,
    /// A NetworkPolicy with an egress rule about pods.
    Caller,
}

/// Each entry is a key, a namespace and a place. An object with no namespace is found from any.
/// It stays true while the sidecar is added, which changes no name, label or selector.
pub struct Index {
    entries: BTreeSet<(Key, String, usize)>,
    workloads_with: HashMap<Label, usize>,
}

impl Index {
    pub fn of(objects: &[Value]) -> Self {
        let mut workloads_with = HashMap::new();
        for label in objects.iter().flat_map(pod_labels) {
            *workloads_with.entry(label).or_default() += 1;
        }
        let mut index = Self {
            entries: BTreeSet::new(),
            workloads_with,
        };
        for (place, object) in objects.iter().enumerate() {
            let callers = called_namespaces(object).map(|namespace| (Key::Caller, namespace));
            let keys = index.keys(object).into_iter();
            for (key, namespace) in keys.map(|key| (key, object.namespace())).chain(callers) {
                index.entries.insert((key, namespace.into(), place));
            }
        }
        index
    }

    /// `all` are the objects that this was made of.
    pub fn over<'a>(&'a self, all: &'a [Value]) -> Objects<'a> {
        Objects { all, index: self }
    }

    fn keys(&self, object: &Value) -> Vec<Key> {
        let (kind, text) = (object.kind(), |pointer| object.text(pointer).to_owned());
        let mut keys = vec![
            Key::Kind(group(object).into(), kind.into()),
            Key::Name(kind.into(), object.name().into()),
        ];
        keys.extend(pod_labels(object).into_iter().map(Key::PodLabel));
        match kind {
            "Service" => {
                keys.extend(self.rarest_selected(object).map(Some).map(Key::Requires));
                let secret = object["metadata"]["annotations"][OPENSHIFT_SECRET].as_str();
                keys.extend(secret.map(|name| Key::Secret(name.into())));
            }
            "Secret" => keys.push(Key::Secret(object.name().into())),
            "Certificate" => keys.push(Key::Secret(text("/spec/secretName"))),
            "APIService" => keys.push(Key::Backend(
                text("/spec/service/namespace"),
                text("/spec/service/name"),
            )),
            "Endpoints" | "EndpointSlice" => keys.push(Key::Endpoints),
            _ if is_network_policy(object) => {
                let required = pod_selector(object)
                    .into_iter()
                    .filter_map(|term| match term {
                        Expression::Equal(name, value) => Some((name, value)),
                        _ => None,
                    });
                keys.push(Key::Requires(self.rarest(required)));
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
    let rules = is_network_policy(object).then(|| object.list("/spec/egress"));
    let peers = rules
        .into_iter()
        .flatten()
        .flat_map(|rule| rule.list("/to"));
    let of_pods = peers.filter(|peer| peer["podSelector"].is_object());
    of_pods.map(|peer| match peer["namespaceSelector"] {
        Value::Null => object.namespace(),
        _ => "",
    })
}

/// A slice of objects with its index. Each lookup gives places and objects, in the input's order.
#[derive(Clone, Copy)]
pub struct Objects<'a> {
    all: &'a [Value],
    index: &'a Index,
}

type Found<'a> = std::vec::IntoIter<(usize, &'a Value)>;

impl Deref for Objects<'_> {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        self.all
    }
}

impl<'a> Objects<'a> {
    /// Those under any of the keys that may be in the namespace, as `is_in` has it.
    pub fn under(self, keys: impl IntoIterator<Item = Key>, namespace: &str) -> Found<'a> {
        let mut places = BTreeSet::new();
        for key in keys {
            for own in BTreeSet::from(["", namespace]) {
                let onward = self.index.entries.range((key.clone(), own.to_owned(), 0)..);
                let filed = onward
                    .take_while(|entry| entry.0 == key && (namespace.is_empty() || entry.1 == own));
                places.extend(filed.map(|entry| entry.2));
            }
        }
        places
            .into_iter()
            .map(|place| (place, &self.all[place]))
            .collect::<Vec<_>>()
            .into_iter()
    }

    pub fn named(self, kind: &str, name: &str, namespace: &str) -> Found<'a> {
        self.under([Key::Name(kind.into(), name.into())], namespace)
    }

    /// The Services and NetworkPolicies that select pods with these labels, and perhaps others.
    pub(super) fn maybe_selecting(self, labels: Labels, namespace: &str) -> Found<'a> {
        let required = labels.into_iter().map(Some).chain([None]);
        self.under(required.map(Key::Requires), namespace)
    }

    /// The workloads that the Service selects.
    pub(super) fn selected_by(self, service: &Value, namespace: &str) -> Found<'a> {
        let found = self.under(
            self.index.rarest_selected(service).map(Key::PodLabel),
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

    fn places(found: Found<'_>) -> Vec<usize> {
        found.map(|(place, _)| place).collect()
    }

    #[test]
    fn an_object_with_no_namespace_is_in_any_and_the_order_is_kept() {
        let all = ["one", "", "two"].map(|namespace| object("Role", namespace, json!({})));
        let index = Index::of(&all);
        let named = |kind, namespace| places(index.over(&all).named(kind, "a", namespace));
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
        let index = Index::of(&all);
        let objects = index.over(&all);
        assert_eq!(
            places(objects.maybe_selecting(pod_labels(&all[0]), "one")),
            [2, 4, 6]
        );
        assert_eq!(places(objects.selected_by(&all[3], "one")), [1]);
    }
}
