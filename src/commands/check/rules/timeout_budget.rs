//! Webhooks whose timeouts, for one request, add up past the request's own deadline.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::json;

use super::index::{Group, RuleIndex, SelectorIndex};
use super::report::Report;
use super::survey::Survey;
use crate::cluster::{Labels, NO_LABELS, Object, labels};
use crate::record::WebhookType;
use crate::record::finding_code::Fault;
use crate::util::text::some_of;
use crate::webhooks::{Attributes, Registration};

/// The apiserver's limit on a write.
const DEADLINE: u64 = 34;
/// The worst chains stand for the rest.
const REPORTED: usize = 5;

/// The webhooks that one object could meet. Selectors often exclude each other, as Istio's do.
struct Encounters {
    by_namespace: BTreeSet<Group>,
    /// For the fewest labels that meet an objectSelector: one group for each distinct set of them.
    by_labels: Vec<Group>,
    /// Which of those is each webhook's.
    own_labels: Vec<usize>,
}

impl Encounters {
    fn of(survey: &Survey) -> Self {
        let all = &survey.all;
        let by_namespace = SelectorIndex::new(
            all.iter()
                .map(|webhook| &webhook.namespace_selector)
                .collect(),
        );
        let by_object =
            SelectorIndex::new(all.iter().map(|webhook| &webhook.object_selector).collect());
        let namespaces: Vec<&Labels> = match &survey.catalog.namespaces {
            Some(namespaces) => namespaces.iter().map(Object::labels).collect(),
            None => vec![&NO_LABELS],
        };
        let (mut by_labels, mut known) = (Vec::new(), BTreeMap::new());
        let mut place_of = |labels: Labels| {
            *known.entry(labels).or_insert_with_key(|labels| {
                by_labels.push(by_object.matching(labels));
                by_labels.len() - 1
            })
        };
        let witnesses = all
            .iter()
            .map(|webhook| labels::witness(&webhook.object_selector));
        let own_labels = witnesses.map(&mut place_of).collect();
        let in_namespaces = namespaces
            .into_iter()
            .map(|labels| by_namespace.matching(labels));
        Self {
            by_namespace: in_namespaces
                .filter(|group| longest(all, group) > DEADLINE)
                .collect(),
            by_labels,
            own_labels,
        }
    }

    /// Those that are too long, among the webhooks whose rules cover a request.
    fn long_chains(&self, all: &[Registration], covering: &Group) -> Vec<Group> {
        let is_long = |group: &Group| longest(all, group) > DEADLINE;
        let in_namespaces = self.by_namespace.iter().map(|admitted| covering & admitted);
        let mut chains = Vec::new();
        for group in in_namespaces.filter(is_long).collect::<BTreeSet<_>>() {
            let label_sets: BTreeSet<usize> =
                group.iter().map(|index| self.own_labels[*index]).collect();
            let for_objects = label_sets
                .iter()
                .map(|place| &group & &self.by_labels[*place]);
            chains.extend(for_objects.filter(is_long));
        }
        chains
    }
}

pub fn check(survey: &Survey, report: &mut Report) {
    let all = &survey.all;
    let (rules, encounters) = (RuleIndex::new(all), Encounters::of(survey));
    let chosen: HashSet<String> = survey.chosen.iter().map(ToString::to_string).collect();
    let concerns_us = |chain: &Group| {
        chain
            .iter()
            .any(|index| chosen.contains(&all[*index].to_string()))
    };
    let (mut chains, mut tried, mut found) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (operation, group, resource) in requests(all) {
        let covering = rules.covering(&Attributes {
            operation,
            group,
            version: "v1",
            versions: &[],
            old_labels: None,
            resource,
            namespace_labels: Some(&NO_LABELS),
            labels: &NO_LABELS,
        });
        if longest(all, &covering) <= DEADLINE || !tried.insert(covering.clone()) {
            continue;
        }
        let long = encounters.long_chains(all, &covering).into_iter();
        if let Some(worst) = long
            .filter(concerns_us)
            .max_by_key(|chain| longest(all, chain))
            && found.insert(worst.clone())
        {
            chains.push((worst, format!("{operation} of {resource}")));
        }
    }
    chains.sort_by_cached_key(|(chain, _)| std::cmp::Reverse(longest(all, chain)));
    for (chain, request) in chains.iter().take(REPORTED) {
        let mut members: Vec<&Registration> = chain.iter().map(|index| &all[*index]).collect();
        members.sort_by_key(|webhook| {
            (
                webhook.webhook_type,
                std::cmp::Reverse(webhook.timeout_seconds),
            )
        });
        let listed: Vec<String> = members
            .iter()
            .map(|webhook| format!("{} {} s", webhook.name, webhook.timeout_seconds))
            .collect();
        let message = format!(
            "for a {request}, webhooks can take {} s together, and the request ends after {DEADLINE} s, so if they hang even failurePolicy Ignore will not save it; mutating ones run in turn, then validating ones at once: {}",
            longest(all, chain),
            some_of(&listed, 8),
        );
        let fix = format!(
            "lower their timeouts, for example: {}",
            members[0]
                .patch_command(json!({"timeoutSeconds": (members[0].timeout_seconds / 2).max(1)}))
        );
        report.warn(Fault::TimeoutBudget, members[0], message, fix);
    }
}

fn longest(all: &[Registration], group: &Group) -> u64 {
    let timeouts = |kind| {
        group
            .iter()
            .map(|index| &all[*index])
            .filter(move |webhook| webhook.webhook_type == kind)
            .map(|webhook| webhook.timeout_seconds)
    };
    timeouts(WebhookType::Mutating).sum::<u64>()
        + timeouts(WebhookType::Validating).max().unwrap_or(0)
}

/// Each operation, group and resource that a rule names. A Pod stands in for a wildcard.
fn requests(all: &[Registration]) -> BTreeSet<(&str, &str, &str)> {
    fn named<'a>(
        names: &'a Option<Vec<String>>,
        stand_in: &'a str,
    ) -> impl Iterator<Item = &'a str> {
        let names = names.iter().flatten();
        names.map(move |name| {
            if name.starts_with('*') {
                stand_in
            } else {
                name
            }
        })
    }
    let mut requests = BTreeSet::new();
    for rule in all.iter().flat_map(|webhook| &webhook.rules) {
        for operation in named(&rule.operations, "CREATE") {
            for group in named(&rule.api_groups, "") {
                requests.extend(
                    named(&rule.resources, "pods").map(|resource| (operation, group, resource)),
                );
            }
        }
    }
    requests
}
