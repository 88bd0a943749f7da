//! The verdict of each ValidatingAdmissionPolicy, read from the warnings of its copy.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use serde_json::Value;

use super::chain::{BoundPolicy, Chain, for_other_kinds};
use super::result::{Step, StepType};
use super::temporary_webhooks::{EVALUATED, Part};
use super::observe::Sender;
use super::request::{Answer, Subject};
use crate::cluster::Resource;
use crate::record::finding_code::Fault;
use crate::record::{Effect, FailurePolicy};
use crate::util::json::Fields;
use crate::webhooks::Catalog;

/// The apiserver drops warnings beyond 4,096 characters.
const AT_ONCE: usize = 6;
/// It takes up new policies once a second.
const REFRESH: Duration = Duration::from_millis(1100);
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(100);

impl BoundPolicy {
    pub fn step(&self) -> Step {
        Step {
            webhook: Some(self.policy.name().into()),
            configuration: Some(self.binding.name().into()),
            ..Step::new(StepType::Policy)
        }
    }

    pub fn covers(&self, resource: &Resource) -> bool {
        self.scopes.iter().all(|scope| scope.covers(resource))
    }

    /// The step, if its rules or selectors keep the object from it.
    pub fn excluded(&self, subject: &Subject, object: &Value, catalog: &Catalog) -> Option<Step> {
        if !self.covers(&subject.resource) {
            return Some(for_other_kinds(self.step(), subject));
        }
        let mut scopes = self.scopes.iter();
        let reason = scopes.find_map(|scope| subject.write(object).exclusion(catalog, scope))?;
        Some(self.step().skipped(reason))
    }

    fn other_exclusion(&self) -> String {
        let conditions = self.policy.list("/spec/matchConditions").iter();
        let names: Vec<_> = conditions
            .map(|condition| condition.text("/name"))
            .collect();
        let excludes = [
            self.policy.at("/spec/matchConstraints"),
            self.binding.at("/spec/matchResources"),
        ]
        .map(|matching| !matching["excludeResourceRules"].is_null());
        let suspects = [
            (!names.is_empty())
                .then(|| format!("its matchCondition {} is false", names.join(" or "))),
            excludes
                .contains(&true)
                .then(|| "its excludeResourceRules cover it".into()),
            self.binding["spec"]
                .get("paramRef")
                .map(|_| "its paramRef finds nothing".into()),
        ];
        match suspects.into_iter().flatten().collect::<Vec<_>>() {
            suspects if suspects.is_empty() => {
                "the names or versions in its rules do not match".into()
            }
            suspects => suspects.join(", or "),
        }
    }

    /// `None` if its copy was not evaluated.
    fn verdict(&self, copy: &str, answer: &Answer) -> Option<Step> {
        let policy = self.scopes[0].policy;
        let denial = format!("ValidatingAdmissionPolicy '{copy}' ");
        if let Some((_, rest)) = answer
            .refusal()
            .and_then(|refusal| refusal.split_once(&denial))
        {
            let message = rest
                .split_once("denied request: ")
                .map_or(rest, |(_, words)| words);
            return Some(self.step().failed(None, policy, message.into()));
        }
        let mut reports = reports(copy, answer);
        let (count, step) = (reports.len(), self.step());
        reports.retain(|report| report != EVALUATED);
        if reports.is_empty() {
            return (count > 0).then_some(step);
        }
        let does = |action: &str| {
            self.binding
                .list("/spec/validationActions")
                .contains(&action.into())
        };
        let is_error = |report: &String| {
            report.contains("' resulted in error: ") || report.starts_with("compilation")
        };
        let (errors, violations): (Vec<_>, Vec<_>) = reports.iter().cloned().partition(is_error);
        if policy == FailurePolicy::Ignore {
            reports.clone_from(&violations);
        }
        let step = Step {
            warnings: if does("Warn") { reports } else { Vec::new() },
            ..step
        };
        let in_conditions = count == errors.len();
        let cause = in_conditions.then_some(Fault::MatchConditionFailed.into());
        Some(match violations.is_empty() {
            false if does("Deny") => step.denied(
                Fault::PolicyDenied,
                [violations, errors].concat().join("; "),
            ),
            false if does("Warn") => step,
            false => Step {
                message: Some(format!("only audited: {}", violations.join("; "))),
                ..step
            },
            true if does("Deny") => step.failed(cause, policy, errors.join("; ")),
            true => Step {
                effect: Some(Effect::Admitted),
                ..step.failed(cause, policy, errors.join("; "))
            },
        })
    }
}

fn reports(copy: &str, answer: &Answer) -> Vec<String> {
    let start =
        format!("Validation failed for ValidatingAdmissionPolicy '{copy}' with binding '{copy}': ");
    let warnings = answer.warnings.iter();
    warnings
        .filter_map(|warning| Some(warning.strip_prefix(&start)?.into()))
        .collect()
}

/// `None` if the copies were never seen to be in force. The real mutating webhooks are called on the way.
async fn evaluate(sender: Sender<'_>, batch: &[usize], created: Instant) -> Result<Option<Answer>> {
    let parts: Vec<_> = batch
        .iter()
        .map(|index| Part::Policy(*index))
        .chain([Part::LastWitness])
        .collect();
    tokio::time::sleep(REFRESH.saturating_sub(created.elapsed())).await;
    loop {
        let is_last_try = created.elapsed() > PATIENCE;
        let answer = sender.send(&sender.subject.object, &parts).await?;
        if !reports(&sender.rig.policy_name(None), &answer).is_empty() {
            return Ok(Some(answer));
        }
        if is_last_try {
            return Ok(None);
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// A step for each policy whose verdict can be had. `object` is what the mutating webhooks left.
/// The copies were made at `created`, and are asked only if a request gets as far as them.
pub async fn steps(
    sender: Sender<'_>,
    chain: &Chain,
    catalog: &Catalog,
    object: &Value,
    created: Option<Instant>,
) -> Result<Vec<Option<Step>>> {
    let (rig, subject) = (sender.rig, sender.subject);
    let local = |bound: &BoundPolicy| bound.excluded(subject, object, catalog);
    let mut steps: Vec<_> = chain.policies.iter().map(local).collect();
    let Some(created) = created.filter(|_| rig.has_policies) else {
        return Ok(steps);
    };
    // Without the namespace's labels, only the apiserver can tell that a policy is skipped.
    let is_open = |index: &usize| {
        steps[*index].is_none()
            || (catalog.namespaces.is_none() && chain.policies[*index].covers(&subject.resource))
    };
    let open: Vec<_> = (0..steps.len()).filter(is_open).collect();
    let answers = try_join_all(
        open.chunks(AT_ONCE)
            .map(|batch| evaluate(sender, batch, created)),
    )
    .await?;
    let times = if answers.iter().any(Option::is_some) {
        sender.cluster.policy_times().await.unwrap_or_default()
    } else {
        Default::default()
    };
    for (batch, answer) in open.chunks(AT_ONCE).zip(answers) {
        for (&index, answer) in batch.iter().zip(answer.iter().cycle()) {
            let (bound, copy) = (&chain.policies[index], rig.policy_name(Some(index)));
            let timed = |step| Step {
                took_ms: times.get(&copy).copied(),
                ..step
            };
            let verdict = bound
                .verdict(&copy, answer)
                .map(timed)
                .or(steps[index].take());
            steps[index] = verdict.or_else(|| Some(bound.step().skipped(bound.other_exclusion())));
        }
    }
    Ok(steps)
}
