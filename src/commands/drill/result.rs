//! The result of a drill, in words. It is also the JSON output.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;

use super::installed::Installed;
use crate::cluster::{Cluster, HasMetadata};
use crate::output::NotChecked;
use crate::record::{FailurePolicy, WebhookType};
use crate::recovery::{
    ClusterModel, Cycle, Exemption, Loss, Outcome, Recovery, Stage, delays_leader_election,
    gates_own_configuration,
};
use crate::session::owners::{RewriteScope, owners_of};
use crate::util::string_enum;
use crate::util::text::some_of;
use crate::webhooks::{Registration, WebhookConfiguration};

/// How many cycles of one scenario have their exemptions in its fix.
const MOST_CYCLES: usize = 100;

string_enum! {
    /// What a scenario takes away.
    ScenarioKind {
        /// The pods of one Service, or the server at one URL.
        Down = "down",
        /// Every pod and every node.
        ColdStart = "cold-start",
    }
}

/// The result of `drill`.
#[derive(Serialize)]
pub struct DrillResult {
    /// The cold start is last.
    pub(super) scenarios: Vec<Scenario>,
    pub(super) not_checked: Vec<NotChecked>,
    /// Whether the user named webhooks, and so wants to see all that their loss does.
    #[serde(skip)]
    pub(super) has_selector: bool,
}

impl DrillResult {
    pub fn is_stuck(&self) -> bool {
        self.scenarios
            .iter()
            .any(|scenario| scenario.result == Recovery::Stuck)
    }
}

/// One loss, and what comes of it.
#[derive(Serialize)]
pub struct Scenario {
    pub scenario: ScenarioKind,
    /// For `down`, the Service or the URL's host.
    pub target: Option<String>,
    /// The names of the webhooks that are down.
    pub down: Vec<String>,
    pub result: Recovery,
    pub refused: Vec<AffectedRequests>,
    pub unchecked: Vec<AffectedRequests>,
    pub delayed: Vec<AffectedRequests>,
    /// For a cold start, what returns by itself, in waves.
    pub order: Vec<Vec<String>>,
    /// The first cycle that stops it.
    pub cycle: Vec<Dependency>,
    /// Every cycle, as a sentence.
    pub stories: Vec<String>,
    pub fix: Option<ScenarioFix>,
}

/// The requests that a webhook covers.
#[derive(Serialize)]
pub struct AffectedRequests {
    pub what: String,
    pub by: String,
    /// For how long each waits, if calls hang and are not refused at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<u64>,
    /// The resources that its rules name, for a summary.
    #[serde(skip)]
    pub resources: Vec<String>,
}

/// One step of a cycle.
#[derive(Serialize)]
pub struct Dependency {
    pub webhook: String,
    pub needs: String,
    pub blocked_by: String,
}

/// What breaks a scenario's cycles.
#[derive(Serialize)]
pub struct ScenarioFix {
    /// What the exemptions give up, and where they belong.
    pub message: String,
    pub command: String,
    /// The way out if it has already happened. There is none for an apiserver that cannot start.
    pub bypass: Option<String>,
}

/// Puts outcomes into words.
pub struct Wording<'a> {
    model: &'a ClusterModel,
    installed: &'a Installed,
    configurations: HashMap<(&'a str, &'a str), &'a WebhookConfiguration>,
}

impl<'a> Wording<'a> {
    pub fn new(model: &'a ClusterModel, installed: &'a Installed) -> Self {
        let all = installed.configurations.iter();
        let configurations = all.map(|one| ((one.kind.kind, one.name()), one)).collect();
        Self {
            model,
            installed,
            configurations,
        }
    }

    pub fn scenario(&self, loss: &Loss, outcome: &Outcome) -> Scenario {
        let model = self.model;
        let (kind, backends, order): (_, Vec<_>, _) = match loss {
            Loss::PodsOf(indices) => (
                ScenarioKind::Down,
                indices
                    .iter()
                    .map(|index| &model.backends[*index])
                    .collect(),
                Vec::new(),
            ),
            Loss::Everything => {
                let inside = model
                    .backends
                    .iter()
                    .filter(|backend| !backend.is_outside_cluster());
                (
                    ScenarioKind::ColdStart,
                    inside.collect(),
                    outcome.order.clone(),
                )
            }
        };
        let indices = backends.iter().flat_map(|backend| &backend.webhooks);
        let down: Vec<_> = indices.map(|index| &model.webhooks[*index]).collect();
        let affected = |policy, has_seconds: bool| -> Vec<_> {
            let with_policy = down.iter().filter(|webhook| webhook.policy == policy);
            let requests = |webhook: &&Registration| {
                let seconds = has_seconds.then_some(webhook.timeout_seconds);
                Some(AffectedRequests {
                    what: requests_of(webhook)?,
                    by: webhook.name.clone(),
                    seconds,
                    resources: resources_of(webhook),
                })
            };
            with_policy.filter_map(requests).collect()
        };
        let name = |index: usize| model.webhooks[index].name.clone();
        let links = outcome.cycles.iter().take(1).flat_map(|cycle| &cycle.links);
        let cycles = &outcome.cycles[..outcome.cycles.len().min(MOST_CYCLES)];
        let mut result = outcome.recovery;
        let misses_webhooks = kind == ScenarioKind::ColdStart && self.installed.has_unseen_webhooks;
        if misses_webhooks || down.iter().any(|webhook| has_no_rules_yet(webhook)) {
            result = result.max(Recovery::Unknown);
        }
        Scenario {
            scenario: kind,
            target: (kind == ScenarioKind::Down).then(|| backends[0].address.to_string()),
            down: down.iter().map(|webhook| webhook.name.clone()).collect(),
            result,
            refused: affected(FailurePolicy::Fail, false),
            unchecked: affected(FailurePolicy::Ignore, false),
            delayed: affected(FailurePolicy::Ignore, true),
            order,
            cycle: links
                .map(|link| Dependency {
                    webhook: name(link.webhook),
                    needs: link.needs.clone(),
                    blocked_by: name(link.blocked_by),
                })
                .collect(),
            stories: cycles.iter().map(|cycle| cycle.story(model)).collect(),
            fix: self.fix(
                cycles,
                outcome.has_all_cycles && cycles.len() == outcome.cycles.len(),
            ),
        }
    }

    fn fix(&self, cycles: &[Cycle], is_complete: bool) -> Option<ScenarioFix> {
        cycles.first()?;
        let exemptions: Vec<_> = cycles.iter().map(|cycle| &cycle.exemption).collect();
        let mut sentences = vec![format!(
            "Exempt only what has to get through: {}.",
            Exemption::cost(exemptions.iter().copied())
        )];
        sentences.extend(
            exemptions
                .iter()
                .filter_map(|exemption| self.where_it_belongs(exemption))
                .collect::<BTreeSet<_>>(),
        );
        if !is_complete {
            sentences.push("There are more cycles, so run the drill again afterwards.".into());
        }
        let stops_apiserver = cycles
            .iter()
            .flat_map(|cycle| &cycle.links)
            .any(|link| link.stage == Stage::Apiserver);
        if stops_apiserver {
            sentences.push(
                "Do it before an upgrade, since no bypass reaches an apiserver that cannot start."
                    .into(),
            );
        }
        let bypassed: BTreeSet<_> = cycles
            .iter()
            .filter(|cycle| {
                cycle
                    .links
                    .iter()
                    .all(|link| link.stage != Stage::Apiserver)
            })
            .map(|cycle| cycle.exemption.bypass())
            .collect();
        Some(ScenarioFix {
            message: sentences.join(" "),
            command: Exemption::command(exemptions),
            bypass: (!bypassed.is_empty())
                .then(|| bypassed.into_iter().collect::<Vec<_>>().join(" & ")),
        })
    }

    /// Where the change must be made, if something would undo the patch.
    fn where_it_belongs(&self, exemption: &Exemption) -> Option<String> {
        let webhook = &exemption.webhook;
        let configuration = self
            .configurations
            .get(&(webhook.kind().kind, &webhook.configuration))?;
        let name = configuration.name();
        for owner in owners_of(*configuration) {
            match owner.rewrites {
                RewriteScope::Everything => {
                    return Some(format!(
                        "{0} rewrites {name}, so put the matchConditions in {0}'s own settings.",
                        owner.name
                    ));
                }
                RewriteScope::Drift { .. } => {
                    return Some(format!(
                        "{} would revert a patch of {name}, so make the change in Git.",
                        owner.name
                    ));
                }
                RewriteScope::CaBundle | RewriteScope::CaBundleIfOld => {}
            }
        }
        if self.installed.from_files.contains(&configuration.title()) {
            return Some(format!(
                "{name} is from the files, so put the matchConditions there, or in the chart's values."
            ));
        }
        let release = configuration.annotation("meta.helm.sh/release-name")?;
        Some(format!(
            "{name} is of the Helm release {release}, so put the matchConditions in its values too."
        ))
    }
}

fn has_no_rules_yet(webhook: &Registration) -> bool {
    webhook.rules.is_empty()
        && webhook.webhook_type != WebhookType::Conversion
        && webhook.policy == FailurePolicy::Fail
}

fn resources_of(webhook: &Registration) -> Vec<String> {
    if webhook.webhook_type == WebhookType::Conversion {
        return vec![webhook.name.clone()];
    }
    let mut names = Vec::new();
    for rule in &webhook.rules {
        let group = rule
            .api_groups
            .iter()
            .flatten()
            .find(|group| group.contains('.'));
        for resource in rule.resources.iter().flatten() {
            names.push(match group {
                Some(group) if resource.starts_with('*') => format!("*.{group}"),
                _ => resource.clone(),
            });
        }
    }
    names
}

/// The requests that a webhook is called for, in words. `None` if there are none.
fn requests_of(webhook: &Registration) -> Option<String> {
    if webhook.webhook_type == WebhookType::Conversion {
        return Some(format!(
            "reading and writing {} in a version that is not the stored one, which stalls every controller \
             that lists them",
            webhook.name
        ));
    }
    webhook.rules.first()?;
    let mut words = webhook.covered_requests();
    for (place, selector) in [
        ("in namespaces with", &webhook.namespace_selector),
        ("for objects with", &webhook.object_selector),
    ] {
        if !selector.selects_all() {
            words += &format!(", {place} {selector}");
        }
    }
    if !webhook.match_conditions.is_empty() {
        words += ", if its matchConditions hold";
    }
    Some(words)
}

/// What a drill of this model cannot know.
pub fn limits_of(model: &ClusterModel, cluster: Option<&Cluster>) -> Vec<NotChecked> {
    if model.webhooks.is_empty() {
        return Vec::new();
    }
    let mut notes = Vec::new();
    let mut note_on =
        |is_meant: &dyn Fn(usize, &Registration) -> bool, what: &str, reason: &str| {
            let meant = model
                .webhooks
                .iter()
                .enumerate()
                .filter(|(index, webhook)| is_meant(*index, webhook));
            let names: Vec<_> = meant.map(|(_, webhook)| &webhook.name).collect();
            if !names.is_empty() {
                notes.push(NotChecked::new(
                    format!("{what} {}", some_of(&names, 3)),
                    reason,
                ));
            }
        };
    note_on(
        &|_, webhook| has_no_rules_yet(webhook),
        "the rules of",
        "it sets them itself once it runs, so drill the cluster then",
    );
    note_on(
        &|index, _| model.backend_of(index).is_outside_cluster(),
        "what serves",
        "it is taken to be outside the cluster, and to come back without it",
    );
    note_on(
        &|_, webhook| delays_leader_election(model, webhook),
        "a hang of",
        "it fails open on the control plane's Leases, but if its calls hang for their timeout, the controllers lose \
         their lead; exempt those Leases, or lower timeoutSeconds to 3",
    );
    note_on(
        &|index, _| gates_own_configuration(model, index),
        "a restore of the ConfigMaps of",
        "it fails closed on those in its own namespace, so it cannot start again if it needs one that is lost",
    );
    let doubts: BTreeSet<_> = model
        .backends
        .iter()
        .filter_map(|backend| backend.doubt.as_ref())
        .collect();
    for doubt in doubts {
        note_on(
            &|index, _| model.backend_of(index).doubt.as_ref() == Some(doubt),
            "the pods of",
            doubt,
        );
    }
    if !model.has_network_plugin() {
        let reason = match cluster {
            Some(_) => "no DaemonSet looks like one, so nodes are taken to need none",
            None => "it is taken to run in kube-system",
        };
        notes.push(NotChecked::new("the network plugin", reason));
    }
    if cluster.is_some_and(|cluster| cluster.server().contains(".eks.amazonaws.com")) {
        let reason = "EKS lets some of them past all webhooks and does not say which, so a cycle may not be real";
        notes.push(NotChecked::new("the control plane's own writes", reason));
    }
    let reason = "cluster DNS, a database or a registry may be gated too, and no object shows that";
    notes.push(NotChecked::new("what a webhook itself calls", reason));
    notes
}
