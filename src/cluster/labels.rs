//! Label selectors, as kube evaluates them, and what to say when one is not met.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};

use super::Labels;

/// The label that holds the name of every namespace.
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// Converts a selector to kube's type. One that the apiserver would refuse gets no terms.
pub fn parse(selector: LabelSelector) -> Selector {
    selector.try_into().unwrap_or_default()
}

fn key_of(term: &Expression) -> &str {
    match term {
        Expression::In(key, _)
        | Expression::NotIn(key, _)
        | Expression::Equal(key, _)
        | Expression::NotEqual(key, _)
        | Expression::Exists(key)
        | Expression::DoesNotExist(key) => key,
    }
}

/// The labels that a selector looks at.
pub fn keys(selector: &Selector) -> Vec<String> {
    let terms = selector.clone().into_iter();
    terms.map(|term| key_of(&term).to_owned()).collect()
}

/// A term in words, to follow "wants".
fn wanted(term: &Expression) -> String {
    match term {
        Expression::Exists(key) => format!("{key} to exist"),
        Expression::DoesNotExist(key) => format!("{key} to be absent"),
        term => term.to_string().replace(',', ", "),
    }
}

/// The first term that the labels do not meet.
pub fn unmet_term(selector: &Selector, labels: &Labels) -> Option<String> {
    let mut terms = selector.clone().into_iter();
    Some(wanted(&terms.find(|term| !term.matches(labels))?))
}

/// Every term that the labels do not meet, and what their `owner` has instead.
pub fn mismatch(selector: &Selector, labels: &Labels, owner: &str) -> Option<String> {
    if selector.matches(labels) {
        return None;
    }
    let terms = selector.clone().into_iter();
    let unmet: Vec<_> = terms.filter(|term| !term.matches(labels)).collect();
    // What is missing comes last, or its "no" would seem to cover the rest.
    let (present, missing): (Vec<_>, Vec<_>) = unmet
        .iter()
        .map(key_of)
        .partition(|key| labels.contains_key(*key));
    let present = present
        .into_iter()
        .map(|key| format!("{key}={}", labels[key]));
    let missing = missing.into_iter().map(|key| format!("no {key}"));
    let mut found: Vec<_> = present.chain(missing).collect();
    found.dedup();
    Some(format!(
        "wants {}, but {owner} has {}",
        unmet.iter().map(wanted).collect::<Vec<_>>().join(" and "),
        found.join(" and ")
    ))
}

/// The fewest labels that meet a selector, if any can.
pub fn satisfying(selector: &Selector) -> Labels {
    let mut labels = Labels::new();
    let terms = selector.clone().into_iter().collect::<Vec<_>>();
    for term in &terms {
        let (key, candidates) = match term {
            Expression::Equal(key, value) => (key, vec![value.as_str()]),
            Expression::In(key, values) => (key, values.iter().map(String::as_str).collect()),
            Expression::Exists(key) => (key, vec!["webhook-tap"]),
            _ => continue,
        };
        let unmet_with = |value: &str| {
            let trial = Labels::from([(key.clone(), value.to_owned())]);
            terms.iter().filter(|term| !term.matches(&trial)).count()
        };
        let earlier = labels.get(key).map(String::as_str);
        let best = earlier
            .into_iter()
            .chain(candidates)
            .min_by_key(|value| unmet_with(value));
        labels.extend(best.map(|value| (key.clone(), value.to_owned())));
    }
    labels
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::util::json::typed;

    #[test]
    fn the_satisfying_labels_meet_every_selector_that_can_be_met() {
        let term =
            |operator, values: &[&str]| json!({"key": "a", "operator": operator, "values": values});
        for (terms, unmet) in [
            (vec![term("In", &["x", "y"]), term("NotIn", &["x"])], None),
            (vec![term("Exists", &[]), term("In", &["y"])], None),
            (vec![term("In", &["x", "y"]), term("In", &["y", "z"])], None),
            (
                vec![term("In", &["x"]), term("NotIn", &["x", "y"])],
                Some("a notin (x, y)"),
            ),
            (
                vec![term("Exists", &[]), term("DoesNotExist", &[])],
                Some("a to be absent"),
            ),
        ] {
            let selector = parse(typed(
                &json!({"matchLabels": {"b": "1"}, "matchExpressions": terms}),
            ));
            assert_eq!(
                unmet_term(&selector, &satisfying(&selector)).as_deref(),
                unmet
            );
        }
    }
}
