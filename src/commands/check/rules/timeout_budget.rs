//! Webhooks whose timeouts, for one request, add up past the request's own deadline.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::cluster::{HasMetadata, Labels, NO_LABELS, labels};
use crate::commands::check::evidence::Evidence;
use crate::commands::check::finding::{Finding, Findings};
use crate::commands::check::fix::Fix;
use crate::record::WebhookType;
use crate::record::finding_code::Fault;
use crate::util::text::some_of;
use crate::webhooks::index::{RuleIndex, SelectorIndex, WebhookSet};
use crate::webhooks::{Registration, RequestAttributes};

/// The apiserver's limit on a write, in seconds.
const DEADLINE: u64 = 34;
/// What a fix brings the sum down to, which leaves time for the rest of the request.
const TARGET: u64 = 30;
/// How many chains are reported. The worst stand for the rest.
const REPORTED: usize = 5;

/// The sets of webhooks whose selectors one object could match at once. Selectors often exclude
/// each other, as Istio's do.
struct SelectedTogether {
    /// For each namespace, if their timeouts add up past the deadline.
    by_namespace: BTreeSet<WebhookSet>,
    /// For the fewest labels that meet an objectSelector: one set for each distinct set of labels.
    by_labels: Vec<WebhookSet>,
    /// For each webhook, the index in `by_labels` of the set for its own objectSelector.
    own_labels: Vec<usize>,
}

impl SelectedTogether {
    fn of(evidence: &Evidence) -> Self {
        let all = &evidence.registered;
        let namespace_selectors = SelectorIndex::new(
            all.iter()
                .map(|webhook| &webhook.namespace_selector)
                .collect(),
        );
        let namespaces: Vec<&Labels> = match &evidence.catalog.namespaces {
            Some(namespaces) => namespaces.iter().map(HasMetadata::labels).collect(),
            None => vec![&NO_LABELS],
        };
        let in_namespaces = namespaces
            .into_iter()
            .map(|labels| namespace_selectors.matching(labels));
        let by_namespace = in_namespaces
            .filter(|set| total_timeout(all, set) > DEADLINE)
            .collect();

        let object_selectors =
            SelectorIndex::new(all.iter().map(|webhook| &webhook.object_selector).collect());
        let mut by_labels = Vec::new();
        let mut own_labels = Vec::new();
        let mut indices = BTreeMap::new();
        for webhook in all {
            let labels = labels::satisfying(&webhook.object_selector);
            let index = indices.entry(labels).or_insert_with_key(|labels| {
                by_labels.push(object_selectors.matching(labels));
                by_labels.len() - 1
            });
            own_labels.push(*index);
        }
        Self {
            by_namespace,
            by_labels,
            own_labels,
        }
    }

    /// The chains that are too long, among the webhooks whose rules cover a request.
    fn long_chains(&self, all: &[Registration], covering: &WebhookSet) -> Vec<WebhookSet> {
        let is_long = |set: &WebhookSet| total_timeout(all, set) > DEADLINE;
        let in_namespaces = self.by_namespace.iter().map(|selected| covering & selected);
        let mut chains = Vec::new();
        for set in in_namespaces.filter(is_long).collect::<BTreeSet<_>>() {
            let label_sets: BTreeSet<usize> = set
                .iter()
                .map(|webhook| self.own_labels[*webhook])
                .collect();
            let for_objects = label_sets
                .iter()
                .map(|index| &set & &self.by_labels[*index]);
            chains.extend(for_objects.filter(is_long));
        }
        chains
    }
}

pub fn check(evidence: &Evidence) -> Findings {
    let all = &evidence.registered;
    let rules = RuleIndex::new(all);
    let selected = SelectedTogether::of(evidence);
    let chosen: HashSet<String> = evidence.chosen.iter().map(ToString::to_string).collect();
    let has_chosen = |chain: &WebhookSet| {
        chain
            .iter()
            .any(|index| chosen.contains(&all[*index].to_string()))
    };
    let mut chains = Vec::new();
    let mut tried = BTreeSet::new();
    let mut found = BTreeSet::new();
    for (operation, group, resource) in requests(all) {
        let covering = rules.covering(&RequestAttributes {
            operation,
            group,
            version: "v1",
            versions: &[],
            old_labels: None,
            resource,
            namespace_labels: Some(&NO_LABELS),
            labels: &NO_LABELS,
        });
        if total_timeout(all, &covering) <= DEADLINE || !tried.insert(covering.clone()) {
            continue;
        }
        let mut long = selected.long_chains(all, &covering);
        long.retain(has_chosen);
        if let Some(worst) = long.iter().max_by_key(|chain| total_timeout(all, chain))
            && found.insert(worst.clone())
        {
            chains.push((worst.clone(), format!("{operation} of {resource}"), long));
        }
    }
    chains.sort_by_cached_key(|(chain, ..)| Reverse(total_timeout(all, chain)));
    let worst = chains.iter().take(REPORTED);
    let found = worst.map(|(chain, request, long)| over_budget(all, chain, request, long));
    found.collect::<Vec<_>>().into()
}

/// The finding about one chain, which goes to its mutating webhook with the longest timeout.
/// `long` is all the chains that are too long for that request.
fn over_budget(
    all: &[Registration],
    chain: &WebhookSet,
    request: &str,
    long: &[WebhookSet],
) -> Finding {
    let mut members: Vec<&Registration> = chain.iter().map(|index| &all[*index]).collect();
    members.sort_by_key(|webhook| (webhook.webhook_type, Reverse(webhook.timeout_seconds)));
    let with_timeout =
        |webhook: &&Registration| format!("{} {} s", webhook.name, webhook.timeout_seconds);
    let listed: Vec<String> = members.iter().map(with_timeout).collect();
    let message = format!(
        "for a {request}, webhooks can take {} s together, and the request ends after {DEADLINE} \
         s, so if they hang even failurePolicy Ignore will not save it; mutating ones run in turn, \
         then validating ones at once: {}",
        total_timeout(all, chain),
        some_of(&listed, 8),
    );
    Finding::warning(
        Fault::TimeoutBudget,
        members[0],
        message,
        lower_timeouts(all, long),
    )
}

/// The highest limit on each timeout with which all these chains fit, and the webhooks above it.
fn lower_timeouts(all: &[Registration], chains: &[WebhookSet]) -> Fix {
    let fits = |limit: &u64| {
        chains
            .iter()
            .all(|chain| total_within(all, chain, *limit) <= TARGET)
    };
    let seconds = (1..TARGET).rev().find(fits).unwrap_or(1);
    let members: WebhookSet = chains.iter().flatten().copied().collect();
    let too_long = members
        .iter()
        .map(|index| &all[*index])
        .filter(|webhook| webhook.timeout_seconds > seconds);
    Fix::LowerTimeouts {
        webhooks: too_long.map(Into::into).collect(),
        seconds,
    }
}

/// The seconds that these webhooks can take: mutating ones run in turn, and validating ones at
/// once.
fn total_timeout(all: &[Registration], set: &WebhookSet) -> u64 {
    total_within(all, set, u64::MAX)
}

/// The same, if no timeout were above `limit`.
fn total_within(all: &[Registration], set: &WebhookSet, limit: u64) -> u64 {
    let timeouts = |webhook_type| {
        set.iter()
            .map(|index| &all[*index])
            .filter(move |webhook| webhook.webhook_type == webhook_type)
            .map(|webhook| webhook.timeout_seconds.min(limit))
    };
    timeouts(WebhookType::Mutating).sum::<u64>()
        + timeouts(WebhookType::Validating).max().unwrap_or(0)
}

/// Each operation, group and resource that a rule names. Creating a Pod stands in for wildcards.
fn requests(all: &[Registration]) -> BTreeSet<(&str, &str, &str)> {
    let mut requests = BTreeSet::new();
    for rule in all.iter().flat_map(|webhook| &webhook.rules) {
        for operation in without_wildcards(&rule.operations, "CREATE") {
            for group in without_wildcards(&rule.api_groups, "") {
                for resource in without_wildcards(&rule.resources, "pods") {
                    requests.insert((operation, group, resource));
                }
            }
        }
    }
    requests
}

fn without_wildcards<'a>(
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
