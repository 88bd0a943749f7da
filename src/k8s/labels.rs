//! Selectors of labels and of ports.

use serde_json::Value;

use crate::util::json::{Fields, includes};

/// A Service with no selector selects nothing.
pub fn service_selects(service: &Value, labels: &Value) -> bool {
    let selector = service.at("/spec/selector");
    selector.as_object().is_some_and(|terms| !terms.is_empty()) && includes(labels, selector)
}

/// A Service's selector as a query, unless it has none.
pub fn service_query(service: &Value) -> Option<String> {
    let terms = service.at("/spec/selector").as_object()?.iter();
    let terms: Vec<_> = terms
        .map(|(key, value)| format!("{key}={}", value.text("")))
        .collect();
    Some(terms.join(",")).filter(|query| !query.is_empty())
}

/// The first term of a `LabelSelector` that the labels do not meet.
pub fn unmet_term(selector: &Value, labels: &Value) -> Option<String> {
    let mut equalities = selector["matchLabels"].as_object().into_iter().flatten();
    let unequal = equalities
        .find(|(key, value)| labels[key] != **value)
        .map(|(key, value)| format!("{key}={}", value.text("")));
    unequal.or_else(|| {
        selector.list("/matchExpressions").iter().find_map(|term| {
            let (key, operator) = (term.text("/key"), term.text("/operator"));
            let listed = term.list("/values").contains(&labels[key]);
            let values = || {
                term.list("/values")
                    .iter()
                    .map(|value| value.text(""))
                    .collect::<Vec<_>>()
                    .join(", ")
            };
            match operator {
                "In" if !listed => Some(format!("{key} in ({})", values())),
                "NotIn" if listed => Some(format!("{key} notin ({})", values())),
                "Exists" if labels[key].is_null() => Some(format!("{key} exists")),
                "DoesNotExist" if !labels[key].is_null() => Some(format!("{key} does not exist")),
                _ => None,
            }
        })
    })
}

pub fn matches(selector: &Value, labels: &Value) -> bool {
    unmet_term(selector, labels).is_none()
}

/// Whether a NetworkPolicy rule's `ports` cover this TCP port, by number, range or name.
pub fn port_is_admitted(rule: &Value, port: u16, name: Option<&str>) -> bool {
    let covers = |entry: &Value| match (&entry["port"], entry.port("/port")) {
        _ if !matches!(entry.text("/protocol"), "" | "TCP") => false,
        (_, Some(first)) => (first..=entry.port("/endPort").unwrap_or(first)).contains(&port),
        (named, None) => named.is_null() || named.as_str() == name,
    };
    rule.list("/ports").is_empty() || rule.list("/ports").iter().any(covers)
}

/// The label that every namespace has.
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// The fewest labels that meet a selector, if any can.
pub fn witness(selector: &Value) -> Value {
    let mut labels = selector["matchLabels"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    let terms = selector.list("/matchExpressions");
    for term in terms
        .iter()
        .filter(|term| term["operator"] == "In" || term["operator"] == "Exists")
    {
        let on_key = || terms.iter().filter(|other| other["key"] == term["key"]);
        let fits = |value: &Value| {
            matches(
                &serde_json::json!({"matchExpressions": on_key().collect::<Vec<_>>()}),
                &serde_json::json!({term.text("/key"): value}),
            )
        };
        let value = on_key()
            .flat_map(|other| other.list("/values"))
            .find(|value| fits(value));
        labels
            .entry(term.text("/key"))
            .or_insert(value.cloned().unwrap_or("webhook-tap".into()));
    }
    labels.into()
}
