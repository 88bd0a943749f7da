//! The temporary objects of a trace, planned from the chain. Nothing here does I/O.
//!
//! One mutating configuration sorts before all others. It has a gate and a copy for each webhook,
//! and ends with a witness. A dry run names in its field manager those that are to act on it.

use std::collections::BTreeSet;

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Value, json};

use super::chain::{BoundPolicy, Chain};
use super::cel::{object_without_secrets, telling};
use crate::admission::names_credentials;
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::{Resource, labels};
use crate::record::WebhookType;
use crate::session::undo_record::{Kind as UndoKind, SESSION_LABEL, Undo};
use crate::util::json::Fields;
use crate::webhooks::{AKS_ENFORCER_OFF, COPY_LABEL, Registration, TRACE_DOMAIN};

pub const LABEL: &str = "webhook-tap/trace";
/// What a policy's copy reports whenever it is evaluated.
pub const EVALUATED: &str = "evaluated for webhook-tap";

/// Something of ours that a dry run can ask for. The numbers are places in the chain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// Tells whether the webhook matches, and the value of each of its conditions.
    Gate(usize),
    Copy(usize),
    /// A copy for the second round.
    SecondCopy(usize),
    Policy(usize),
    Witness,
    /// Stands behind the real mutating webhooks and the policies.
    LastWitness,
}

impl Part {
    fn id(self) -> String {
        match self {
            Self::Gate(index) => format!("g{index}"),
            Self::Copy(index) => format!("c{index}"),
            Self::SecondCopy(index) => format!("r{index}"),
            Self::Policy(index) => format!("p{index}"),
            Self::Witness => "w".into(),
            Self::LastWitness => "v".into(),
        }
    }

    /// The same in every trace, since the apiserver keeps metrics for each name that it has seen.
    pub fn webhook_name(self) -> String {
        format!("{}{TRACE_DOMAIN}", self.id())
    }

    pub fn tag(self, condition: usize) -> String {
        format!("webhook-tap {} {condition}", self.id())
    }
}

#[derive(Clone)]
pub struct Rig {
    pub session: String,
    pub resources: Vec<Resource>,
    pub namespaces: BTreeSet<String>,
    /// Of the annotations that repeat an `env` value, which a webhook may then take out of `env`.
    pub echoing_keys: BTreeSet<String>,
    /// False if the label is left out, because it changed what the chain does.
    pub is_labelled: bool,
    pub has_policies: bool,
    /// Whether the apiserver's CEL has `format`.
    pub has_format: bool,
}

impl Rig {
    /// No name that anyone uses sorts before it.
    pub fn name(&self) -> String {
        let suffix = if self.is_labelled { "" } else { "-unlabelled" };
        format!("0--webhook-tap-{}{suffix}", self.session)
    }

    /// `None` is the one that shows when the apiserver has learnt of them all.
    pub fn policy_name(&self, index: Option<usize>) -> String {
        let suffix = index.map_or("last".into(), |index| index.to_string());
        format!("{}-{suffix}", self.name())
    }

    pub fn manager(&self, parts: &[Part]) -> String {
        let ids = parts.iter().map(|part| part.id() + ".");
        self.manager_start() + &ids.collect::<String>()
    }

    fn manager_start(&self) -> String {
        let mode = if self.is_labelled { 'l' } else { 'u' };
        format!("webhook-tap-{}{mode}.", self.session)
    }

    /// It cannot fail, whatever the request.
    fn selected(&self, part: Part) -> String {
        format!(
            "has(request.dryRun) && request.dryRun && has(request.options) && has(request.options.fieldManager) && \
             request.options.fieldManager.startsWith('{}') && request.options.fieldManager.contains('.{}.')",
            self.manager_start(),
            part.id()
        )
    }

    pub fn concerns(&self, webhook: &Registration) -> bool {
        self.resources
            .iter()
            .any(|resource| webhook.covers(resource))
    }

    pub fn copied_policies<'a>(&self, chain: &'a Chain) -> Vec<(usize, &'a BoundPolicy)> {
        let is_copied = |(_, bound): &(usize, &BoundPolicy)| {
            self.has_policies && bound.scopes.iter().all(|scope| self.concerns(scope))
        };
        chain
            .policies
            .iter()
            .enumerate()
            .filter(is_copied)
            .collect()
    }

    /// The versions stay, since they decide which one the webhook is sent.
    fn narrowed_rules(&self, webhook: &Registration) -> Vec<RuleWithOperations> {
        let mut narrowed = Vec::new();
        for resource in &self.resources {
            for rule in webhook.rules_for(resource) {
                let is_any = rule.api_groups.iter().flatten().any(|group| group == "*");
                let mut listed = rule.resources.iter().flatten();
                if !listed
                    .any(|name| [&resource.plural, "*"].contains(&name.trim_end_matches("/*")))
                {
                    continue;
                }
                narrowed.push(RuleWithOperations {
                    api_groups: if is_any {
                        Some(vec![resource.group.clone()])
                    } else {
                        rule.api_groups.clone()
                    },
                    resources: Some(vec![resource.plural.clone()]),
                    ..rule.clone()
                });
            }
        }
        narrowed
    }

    /// Narrows the selectors of a webhook or a binding to our own dry runs.
    fn narrow(&self, entry: &mut Value) {
        let (selector, key, values) = if self.is_labelled {
            ("objectSelector", LABEL, json!([self.session]))
        } else if self.namespaces.is_empty() {
            return;
        } else {
            (
                "namespaceSelector",
                labels::NAMESPACE_NAME,
                json!(self.namespaces),
            )
        };
        let mut terms = entry[selector].list("/matchExpressions").to_vec();
        terms.push(json!({"key": key, "operator": "In", "values": values}));
        entry[selector]["matchExpressions"] = terms.into();
    }

    /// One that is never called, since each of its conditions is false or fails.
    fn silent(&self, part: Part, values: &[String]) -> Value {
        let conditions = values.iter().enumerate().map(|(index, value)| {
            let expression = telling(&self.selected(part), value, &part.tag(index));
            json!({"name": format!("trace-{index}"), "expression": expression})
        });
        json!({
            "name": part.webhook_name(),
            "clientConfig": {"service": {"namespace": "default", "name": "webhook-tap-is-never-called"}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "matchConditions": conditions.collect::<Vec<_>>(),
        })
    }

    fn witnesses(&self, part: Part) -> impl Iterator<Item = Value> {
        [false, true]
            .into_iter()
            .filter_map(move |holds_credentials| {
                let is_seen =
                    |resource: &&Resource| names_credentials(&resource.kind) == holds_credentials;
                let rules: Vec<_> = self
                    .resources
                    .iter()
                    .filter(is_seen)
                    .map(rule_for)
                    .collect();
                let mut witness = self.silent(
                    part,
                    &[object_without_secrets(
                        holds_credentials,
                        &self.echoing_keys,
                        self.has_format,
                    )],
                );
                if holds_credentials {
                    witness["name"] = format!("secrets-{}", part.webhook_name()).into();
                }
                witness["matchPolicy"] = "Exact".into();
                witness["rules"] = json!(rules);
                (!rules.is_empty()).then_some(witness)
            })
    }

    fn like(&self, webhook: &Registration, mut entry: Value) -> Value {
        entry["rules"] = json!(self.narrowed_rules(webhook));
        entry["matchPolicy"] = if webhook.matches_exact_version {
            "Exact"
        } else {
            "Equivalent"
        }
        .into();
        entry["namespaceSelector"] = json!(LabelSelector::from(webhook.namespace_selector.clone()));
        entry["objectSelector"] = json!(LabelSelector::from(webhook.object_selector.clone()));
        entry
    }

    fn gate(&self, index: usize, webhook: &Registration) -> Value {
        let conditions = webhook.match_conditions.iter();
        // On lines of its own, since it may end in a comment.
        let mut values: Vec<_> = conditions
            .map(|one| format!("string(\n{}\n)", one.expression))
            .collect();
        if values.is_empty() {
            values.push("'true'".into());
        }
        self.like(webhook, self.silent(Part::Gate(index), &values))
    }

    /// At Fail, so that it shows the error that Ignore hides. Its gate has decided that it matches.
    fn copy(&self, part: Part, webhook: &Registration) -> Value {
        let copy = json!({
            "name": part.webhook_name(),
            "clientConfig": webhook.client_config,
            "admissionReviewVersions": webhook.review_versions,
            "sideEffects": webhook.side_effects,
            "timeoutSeconds": webhook.timeout_seconds,
            "failurePolicy": "Fail",
            "matchConditions": [{"name": "trace", "expression": self.selected(part)}],
        });
        self.like(webhook, copy)
    }

    /// The first round, the second, and then the validating webhooks as if they were mutating.
    fn stand_ins(&self, chain: &Chain) -> Vec<Value> {
        let (mut first, mut second, mut validating) = (Vec::new(), Vec::new(), Vec::new());
        let mut gates = Vec::new();
        for (index, webhook) in chain.webhooks.iter().enumerate() {
            if !self.concerns(webhook) {
                continue;
            }
            let is_mutating = webhook.webhook_type == WebhookType::Mutating;
            gates.push(self.gate(index, webhook));
            if webhook.takes_dry_runs() {
                let round = if is_mutating {
                    &mut first
                } else {
                    &mut validating
                };
                round.push(self.copy(Part::Copy(index), webhook));
                second.extend(
                    webhook
                        .is_reinvoked
                        .then(|| self.copy(Part::SecondCopy(index), webhook)),
                );
            }
        }
        // A gate ends the dry run, so it sees the work of whichever copies were asked for.
        [first, second, gates, validating].concat()
    }

    /// Its binding only warns, so that one dry run shows every policy's verdict.
    fn policy(
        &self,
        index: Option<usize>,
        mut spec: Value,
        mut binding: Value,
    ) -> [(Kind, Value); 2] {
        let name = &self.policy_name(index);
        let selected = self.selected(index.map_or(Part::LastWitness, Part::Policy));
        let mut conditions = spec.list("/matchConditions").to_vec();
        conditions.push(json!({"name": "webhook-tap-trace", "expression": selected}));
        let mut validations = spec.list("/validations").to_vec();
        validations.push(json!({"expression": "false", "message": EVALUATED}));
        spec["matchConditions"] = conditions.into();
        spec["validations"] = validations.into();
        spec["auditAnnotations"] = json!([]);
        // A policy with a missing parameter fails before its conditions are read, for anyone who meets its selectors.
        if self.is_labelled {
            spec["failurePolicy"] = "Fail".into();
        }
        self.narrow(&mut spec["matchConstraints"]);
        binding["policyName"] = name.as_str().into();
        binding["validationActions"] = json!(["Warn"]);
        [
            (
                kinds::POLICIES,
                self.object(kinds::POLICIES, name, "spec", spec),
            ),
            (
                kinds::POLICY_BINDINGS,
                self.object(kinds::POLICY_BINDINGS, name, "spec", binding),
            ),
        ]
    }

    fn object(&self, kind: Kind, name: &str, field: &str, content: Value) -> Value {
        let metadata = json!({
            "name": name,
            "labels": {COPY_LABEL: UndoKind::Trace, SESSION_LABEL: self.session},
            "annotations": {AKS_ENFORCER_OFF: "true"},
        });
        kind.labelled(json!({"metadata": metadata, field: content}))
    }

    /// In the order in which they are created.
    pub fn policy_objects(&self, chain: &Chain) -> Vec<(Kind, Value)> {
        let mut objects = Vec::new();
        for (index, bound) in self.copied_policies(chain) {
            let (spec, binding) = (bound.policy["spec"].clone(), bound.binding["spec"].clone());
            objects.extend(self.policy(Some(index), spec, binding));
        }
        if !objects.is_empty() {
            let rules: Vec<_> = self.resources.iter().map(rule_for).collect();
            let spec =
                json!({"matchConstraints": {"resourceRules": rules}, "failurePolicy": "Ignore"});
            objects.extend(self.policy(None, spec, json!({})));
        }
        objects
    }

    pub fn configurations(&self, chain: &Chain) -> [(Kind, Value); 2] {
        let mut mutating = self.stand_ins(chain);
        mutating.extend(self.witnesses(Part::Witness));
        let validating = self.witnesses(Part::LastWitness).collect();
        [(kinds::MUTATING, mutating), (kinds::VALIDATING, validating)].map(
            |(kind, mut webhooks)| {
                webhooks.iter_mut().for_each(|webhook| self.narrow(webhook));
                (
                    kind,
                    self.object(kind, &self.name(), "webhooks", webhooks.into()),
                )
            },
        )
    }

    pub fn unlabelled(&self) -> Self {
        Self {
            is_labelled: false,
            ..self.clone()
        }
    }

    /// It lists all that either rig may create.
    pub fn undo(&self, chain: &Chain, by: String) -> Undo {
        let mut undo = Undo::of_trace(&self.session, by);
        for rig in [self.clone(), self.unlabelled()] {
            let objects = rig.policy_objects(chain).into_iter();
            let policies = objects.map(|(kind, object)| kind.path("", object.name()));
            undo.copies.extend(
                [kinds::MUTATING, kinds::VALIDATING].map(|kind| kind.path("", &rig.name())),
            );
            undo.copies.extend(policies);
        }
        undo
    }
}

fn rule_for(resource: &Resource) -> Value {
    json!({
        "operations": ["CREATE", "UPDATE"],
        "apiGroups": [resource.group],
        "apiVersions": [resource.version],
        "resources": [resource.plural],
    })
}
