//! Which webhooks gate a write: those for whose sake the apiserver refuses it while they are down.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use kube::core::Selector;

use super::model::ClusterModel;
use super::writes::{self, RecoveryWrite};
use crate::cluster::{Labels, NO_LABELS, labels};
use crate::record::{FailurePolicy, WebhookType};
use crate::util::json::Fields;
use crate::webhooks::index::SelectorIndex;
use crate::webhooks::{ConditionsResult, Registration, RequestAttributes, Requester};

/// The longest timeout on a leader's Lease that leaves time for a second try.
const LONGEST_LEASE_TIMEOUT: u64 = 3;
/// How many selectors are tried to narrow down the webhooks for one write.
const MOST_SELECTORS: usize = 32;
/// The resources of the writes that recovery needs.
const RESOURCES: [&str; 8] = [
    "pods",
    "serviceaccounts",
    "endpointslices",
    "leases",
    "nodes",
    "certificatesigningrequests",
    "clusterroles",
    "clusterrolebindings",
];

/// Whether the apiserver calls a webhook for a write.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Called {
    No,
    /// With what it depends on.
    Perhaps(String),
    Yes,
}

pub(super) fn is_called(
    model: &ClusterModel,
    webhook: &Registration,
    write: &RecoveryWrite,
) -> Called {
    let request = write.as_write();
    let mut namespace = model.namespace_labels(request.object.namespace());
    let mut doubt = None;
    let lacks_a_key = |selector: &Selector, known: &Labels| {
        labels::keys(selector)
            .iter()
            .any(|key| !known.contains_key(key))
    };
    if request.resource.namespaced
        && !model.are_namespaces_known()
        && lacks_a_key(&webhook.namespace_selector, &namespace)
    {
        doubt = Some("the namespace's labels, which could not be read".to_owned());
        namespace = labels::satisfying(&webhook.namespace_selector)
            .into_iter()
            .chain(namespace)
            .collect();
    }
    let mut object = None;
    if write.is_partly_known && lacks_a_key(&webhook.object_selector, &request.labels()) {
        doubt = Some("the pods' labels, which are not known".to_owned());
        let labels: Labels = labels::satisfying(&webhook.object_selector)
            .into_iter()
            .chain(request.labels())
            .collect();
        object = Some(serde_json::json!({"metadata": {"labels": labels}}));
    }
    let selected = crate::webhooks::ObjectWrite {
        object: object.as_ref().unwrap_or(request.object),
        ..request
    };
    if selected.exclusion_in(&namespace, webhook).is_some() {
        return Called::No;
    }
    let requester = Requester {
        user: write.user.as_deref(),
        is_dry_run: false,
    };
    match request.conditions(webhook, requester) {
        ConditionsResult::IsFalse(_) => Called::No,
        ConditionsResult::Unknown(name, error) => Called::Perhaps(format!(
            "its matchCondition {name}, which cannot be evaluated here: {error}"
        )),
        ConditionsResult::AllHold
            if write.is_partly_known && !webhook.match_conditions.is_empty() =>
        {
            Called::Perhaps("its matchConditions, for pods that are not known".into())
        }
        ConditionsResult::AllHold => doubt.map_or(Called::Yes, Called::Perhaps),
    }
}

/// Whether a webhook fails closed, and has a rule for a resource that recovery writes.
pub fn may_gate(webhook: &Registration) -> bool {
    let names = webhook
        .rules
        .iter()
        .flat_map(|rule| rule.resources.iter().flatten());
    let mut plurals = names.map(|name| name.split('/').next().unwrap_or_default());
    webhook.policy == FailurePolicy::Fail
        && webhook.webhook_type != WebhookType::Conversion
        && plurals.any(|plural| plural == "*" || RESOURCES.contains(&plural))
}

/// Whether a webhook that fails open would still cost the control plane its lead, if its calls hung.
pub fn delays_leader_election(model: &ClusterModel, webhook: &Registration) -> bool {
    webhook.policy == FailurePolicy::Ignore
        && webhook.timeout_seconds > LONGEST_LEASE_TIMEOUT
        && writes::leader_leases()
            .iter()
            .any(|lease| is_called(model, webhook, lease) != Called::No)
}

/// Whether the webhook with this index fails closed on the ConfigMaps that its own pods may read.
pub fn gates_own_configuration(model: &ClusterModel, index: usize) -> bool {
    let webhook = &model.webhooks[index];
    let mut config_maps = model
        .backend_of(index)
        .workloads
        .iter()
        .map(writes::own_config_map);
    webhook.policy == FailurePolicy::Fail
        && config_maps.any(|write| is_called(model, webhook, &write) == Called::Yes)
}

/// Webhooks by their selector. Many share one, which is then tried once.
struct BySelector<'a> {
    index: SelectorIndex<'a>,
    groups: Vec<Rc<[usize]>>,
}

impl<'a> BySelector<'a> {
    fn new(
        webhooks: &'a BTreeMap<usize, Registration>,
        selector_of: fn(&Registration) -> &Selector,
    ) -> Self {
        let mut by_text = BTreeMap::<String, (&Selector, Vec<usize>)>::new();
        for (index, webhook) in webhooks {
            let selector = selector_of(webhook);
            by_text
                .entry(selector.to_string())
                .or_insert((selector, Vec::new()))
                .1
                .push(*index);
        }
        let (selectors, groups): (Vec<_>, Vec<_>) = by_text.into_values().unzip();
        Self {
            index: SelectorIndex::new(selectors),
            groups: groups.into_iter().map(Rc::from).collect(),
        }
    }

    /// `None` if too many would have to be tried, as when each excludes another label.
    fn matching(&self, labels: &Labels) -> Option<Vec<Rc<[usize]>>> {
        let matching =
            (self.index.cost(labels) <= MOST_SELECTORS).then(|| self.index.matching(labels))?;
        Some(
            matching
                .into_iter()
                .map(|group| self.groups[group].clone())
                .collect(),
        )
    }
}

/// The webhooks that may gate a write, found without trying each of thousands for every write.
pub(super) struct Gates<'a> {
    model: &'a ClusterModel,
    /// Those that are down and `may_gate`, by their index in the model.
    pub webhooks: &'a BTreeMap<usize, Registration>,
    by_namespace: BySelector<'a>,
    by_labels: BySelector<'a>,
    /// For each operation and resource that has been asked about, those with a rule for it.
    by_rule: HashMap<(String, String), Rc<[usize]>>,
}

impl<'a> Gates<'a> {
    pub fn new(model: &'a ClusterModel, webhooks: &'a BTreeMap<usize, Registration>) -> Self {
        Self {
            model,
            webhooks,
            by_namespace: BySelector::new(webhooks, |webhook| &webhook.namespace_selector),
            by_labels: BySelector::new(webhooks, |webhook| &webhook.object_selector),
            by_rule: HashMap::new(),
        }
    }

    /// Groups of webhooks among which are all that gate the write: the fewest that one test leaves.
    pub fn candidates(&mut self, write: &RecoveryWrite) -> Vec<Rc<[usize]>> {
        let request = write.as_write();
        let resource = request.resource;
        let key = (request.operation.to_owned(), resource.plural.clone());
        let with_rule = self.by_rule.entry(key).or_insert_with(|| {
            let attributes = RequestAttributes {
                operation: request.operation,
                group: &resource.group,
                version: &resource.version,
                versions: &resource.versions,
                resource: &resource.plural,
                namespace_labels: resource.namespaced.then_some(&NO_LABELS),
                labels: &NO_LABELS,
                old_labels: None,
            };
            let covering = self
                .webhooks
                .iter()
                .filter(|(_, webhook)| webhook.has_rule_for(&attributes));
            covering.map(|(index, _)| *index).collect()
        });
        let mut choices = vec![vec![with_rule.clone()]];
        if with_rule.len() > 1 && resource.namespaced && self.model.are_namespaces_known() {
            choices.extend(
                self.by_namespace
                    .matching(&self.model.namespace_labels(request.object.namespace())),
            );
        }
        if with_rule.len() > 1 && !write.is_partly_known {
            choices.extend(self.by_labels.matching(&request.labels()));
        }
        let size =
            |groups: &Vec<Rc<[usize]>>| groups.iter().map(|group| group.len()).sum::<usize>();
        choices.into_iter().min_by_key(size).unwrap_or_default()
    }
}
