//! Finding the webhooks that a request or a set of labels meets, without trying each of thousands.

use std::collections::{BTreeSet, HashMap};

use kube::core::{Expression, Selector, SelectorExt};

use super::{Registration, RequestAttributes};
use crate::cluster::Labels;

/// Some of the webhooks, as indices into the list of all.
pub type WebhookSet = BTreeSet<usize>;

/// Webhooks by the resources that their rules name.
pub struct RuleIndex<'a> {
    all: &'a [Registration],
    /// By API group and resource, either of which may be `*`.
    by_resource: HashMap<(&'a str, &'a str), Vec<usize>>,
}

fn without_subresource(resource: &str) -> &str {
    resource.split('/').next().unwrap_or_default()
}

impl<'a> RuleIndex<'a> {
    pub fn new(all: &'a [Registration]) -> Self {
        let mut by_resource = HashMap::<_, Vec<usize>>::new();
        for (index, webhook) in all.iter().enumerate() {
            for rule in &webhook.rules {
                for group in rule.api_groups.iter().flatten() {
                    for resource in rule.resources.iter().flatten() {
                        let key = (group.as_str(), without_subresource(resource));
                        by_resource.entry(key).or_default().push(index);
                    }
                }
            }
        }
        Self { all, by_resource }
    }

    /// The webhooks that have a rule for the request, whatever their selectors say.
    pub fn covering(&self, request: &RequestAttributes<'a>) -> WebhookSet {
        let group = request.group;
        let resource = without_subresource(request.resource);
        let keys = [(group, resource), (group, "*"), ("*", resource), ("*", "*")];
        let candidates = keys
            .iter()
            .filter_map(|key| self.by_resource.get(key))
            .flatten();
        candidates
            .copied()
            .filter(|index| self.all[*index].has_rule_for(request))
            .collect()
    }
}

/// A label's key, with its value unless any will do.
type RequiredLabel = (String, Option<String>);

/// Label selectors, one for each webhook, by the labels that they need.
pub struct SelectorIndex<'a> {
    selectors: Vec<&'a Selector>,
    /// Each selector is under the labels of its rarest term, or under `None` if it needs no label.
    by_label: HashMap<Option<RequiredLabel>, Vec<usize>>,
}

/// For each term that needs a label, those that would do.
fn needed_labels(selector: &Selector) -> Vec<Vec<RequiredLabel>> {
    let alternatives = |term| match term {
        Expression::Equal(key, value) => Some(vec![(key, Some(value))]),
        Expression::In(key, values) => Some(
            values
                .into_iter()
                .map(|value| (key.clone(), Some(value)))
                .collect(),
        ),
        Expression::Exists(key) => Some(vec![(key, None)]),
        _ => None,
    };
    selector
        .clone()
        .into_iter()
        .filter_map(alternatives)
        .collect()
}

impl<'a> SelectorIndex<'a> {
    pub fn new(selectors: Vec<&'a Selector>) -> Self {
        let all_needs: Vec<_> = selectors
            .iter()
            .map(|selector| needed_labels(selector))
            .collect();
        let mut uses = HashMap::<&RequiredLabel, usize>::new();
        for label in all_needs.iter().flatten().flatten() {
            *uses.entry(label).or_default() += 1;
        }
        let mut by_label = HashMap::<_, Vec<usize>>::new();
        for (index, terms) in all_needs.iter().enumerate() {
            let commonness = |labels: &&Vec<RequiredLabel>| {
                labels.iter().map(|label| uses[label]).sum::<usize>()
            };
            let keys = match terms.iter().min_by_key(commonness) {
                Some(labels) => labels.iter().cloned().map(Some).collect(),
                None => vec![None],
            };
            for key in keys {
                by_label.entry(key).or_default().push(index);
            }
        }
        Self {
            selectors,
            by_label,
        }
    }

    /// The groups of selectors that may match these labels.
    fn candidates(&self, labels: &Labels) -> impl Iterator<Item = &Vec<usize>> {
        let offered = labels.iter().flat_map(|(key, value)| {
            [Some(value.clone()), None].map(|value| Some((key.clone(), value)))
        });
        offered
            .chain([None])
            .filter_map(|key| self.by_label.get(&key))
    }

    /// How many selectors `matching` would try.
    pub fn cost(&self, labels: &Labels) -> usize {
        self.candidates(labels).map(Vec::len).sum()
    }

    /// The webhooks whose selector matches these labels.
    pub fn matching(&self, labels: &Labels) -> WebhookSet {
        self.candidates(labels)
            .flatten()
            .copied()
            .filter(|index| self.selectors[*index].matches(labels))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_finds_what_trying_each_selector_would() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = |words: &[&str]| random.choice(words).unwrap().to_string();
        let mut term = || {
            let key = word(&["a", "b", "c"]);
            let values = [word(&["1", "2", "3"]), word(&["1", "2"])];
            match word(&["=", "in", "notin", "exists", "absent"]).as_str() {
                "=" => Expression::Equal(key, values[0].clone()),
                "in" => Expression::In(key, values.into()),
                "notin" => Expression::NotIn(key, values.into()),
                "exists" => Expression::Exists(key),
                _ => Expression::DoesNotExist(key),
            }
        };
        let selectors: Vec<Selector> = (0..300)
            .map(|number| (0..number % 4).map(|_| term()).collect())
            .collect();
        let index = SelectorIndex::new(selectors.iter().collect());
        for labels in selectors.iter().map(crate::cluster::labels::satisfying) {
            let tried: WebhookSet = (0..selectors.len())
                .filter(|index| selectors[*index].matches(&labels))
                .collect();
            assert_eq!(index.matching(&labels), tried, "{labels:?}");
        }
    }
}
