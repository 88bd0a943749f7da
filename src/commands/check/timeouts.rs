//! Webhooks whose timeouts, for one request, add up past the request's own deadline.

use std::collections::BTreeSet;

use kube::core::SelectorExt;
use serde_json::json;

use super::report::Report;
use super::survey::Survey;
use crate::k8s::{Attributes, Labels, NO_LABELS, Object, Registration, labels};
use crate::record::WebhookType;
use crate::record::finding_code::Fault;

use crate::util::text::some_of;

/// The apiserver's limit on a write.
const DEADLINE: u64 = 34;
/// The worst chains stand for the rest.
const REPORTED: usize = 5;

/// Indices into all the webhooks.
type Group = BTreeSet<usize>;

pub fn check(survey: &Survey, report: &mut Report) {
    let all = &survey.all;
    let group = |admits: &dyn Fn(&Registration) -> bool| -> Group {
        (0..all.len())
            .filter(|index| admits(&all[*index]))
            .collect()
    };
    // Selectors often exclude each other, as Istio's do, so only webhooks that one object could meet count.
    let in_namespace =
        |labels: &Labels| group(&|webhook| webhook.namespace_selector.matches(labels));
    let by_namespace: BTreeSet<Group> = match &survey.catalog.namespaces {
        Some(namespaces) => namespaces
            .iter()
            .map(Object::labels)
            .map(in_namespace)
            .collect(),
        None => [in_namespace(&NO_LABELS)].into(),
    };
    let witnesses = all
        .iter()
        .map(|webhook| labels::witness(&webhook.object_selector));
    let with_labels = |labels: Labels| group(&|webhook| webhook.object_selector.matches(&labels));
    let by_labels: BTreeSet<Group> = witnesses.map(with_labels).collect();
    let (mut chains, mut tried) = (Vec::new(), BTreeSet::new());
    for (operation, api_group, resource) in requests(all) {
        let request = Attributes {
            operation,
            group: api_group,
            version: "v1",
            resource,
            namespace_labels: Some(&NO_LABELS),
            labels: &NO_LABELS,
        };
        let covering = group(&|webhook| webhook.has_rule_for(&request));
        if longest(all, &covering) <= DEADLINE || !tried.insert(covering.clone()) {
            continue;
        }
        let in_one_namespace: BTreeSet<Group> = by_namespace
            .iter()
            .map(|admitted| &covering & admitted)
            .filter(|group| longest(all, group) > DEADLINE)
            .collect();
        let for_one_object = in_one_namespace
            .iter()
            .flat_map(|group| by_labels.iter().map(move |admitted| group & admitted));
        let concerns_us = |chain: &Group| {
            chain.iter().any(|index| {
                survey
                    .chosen
                    .iter()
                    .any(|chosen| chosen.to_string() == all[*index].to_string())
            })
        };
        let worst = for_one_object
            .filter(|chain| {
                longest(all, chain) > DEADLINE && (!survey.is_narrowed || concerns_us(chain))
            })
            .max_by_key(|chain| longest(all, chain));
        chains.extend(
            worst
                .filter(|worst| chains.iter().all(|(known, _)| known != worst))
                .map(|chain| (chain, format!("{operation} of {resource}"))),
        );
    }
    chains.sort_by_key(|(chain, _)| std::cmp::Reverse(longest(all, chain)));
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
