//! The verdict of each ValidatingAdmissionPolicy, read from the warnings of its copy.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use serde_json::Value;

use super::chain::{AdmissionChain, BoundPolicy};
use super::entry::TemporaryEntry;
use super::observe::{DryRunSender, RETRY_INTERVAL};
use super::request::TracedRequest;
use super::result::{StepType, TraceStep};
use super::temporary_policies::EVALUATED;
use crate::cluster::Polling;
use crate::explain::{PolicyMessage, Refusal};
use crate::record::finding_code::Fault;
use crate::record::{Effect, FailurePolicy};
use crate::util::json::Fields;
use crate::webhooks::ResourcesAndNamespaces;
use crate::webhooks::dry_run::DryRunResult;

/// How many policies one dry run evaluates, unless their warnings are too long for that.
const POLICIES_AT_ONCE: usize = 6;
/// The most characters in the warnings of one request.
const WARNINGS_LIMIT: usize = 4096;
/// What the apiserver cuts each warning to, once they are over that limit.
const CUT_WARNING_LENGTH: usize = 256;
/// The apiserver takes up new policies once a second, so asking sooner than this is in vain.
const POLICY_REFRESH: Duration = Duration::from_millis(1100);
/// How long after their creation the copies must be in force: a little longer than the webhooks.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(12);

impl BoundPolicy {
    /// Its step, before anything is known of it.
    pub fn step(&self) -> TraceStep {
        TraceStep {
            webhook: Some(self.name().into()),
            configuration: Some(self.binding.name().into()),
            ..TraceStep::new(StepType::Policy)
        }
    }

    /// The step, if its rules or selectors keep the object from it.
    pub fn excluded(
        &self,
        request: &TracedRequest,
        object: &Value,
        catalog: &ResourcesAndNamespaces,
    ) -> Option<TraceStep> {
        if !self.covers(request.resource()) {
            return Some(self.step().not_covering(request.resource()));
        }
        let write = request.dry_run.write(object);
        let reason = self
            .scopes
            .iter()
            .find_map(|scope| write.exclusion(catalog, scope))?;
        Some(self.step().skipped(reason))
    }

    /// Why it may have been skipped, although its rules and selectors seem to match.
    fn likely_exclusion(&self) -> String {
        let mut reasons = Vec::new();
        let conditions = self.policy.list("/spec/matchConditions");
        if !conditions.is_empty() {
            let names: Vec<_> = conditions.iter().map(|one| one.text("/name")).collect();
            reasons.push(format!(
                "its matchCondition {} is false",
                names.join(" or ")
            ));
        }
        if !self
            .policy
            .at("/spec/matchConstraints/excludeResourceRules")
            .is_null()
            || !self
                .binding
                .at("/spec/matchResources/excludeResourceRules")
                .is_null()
        {
            reasons.push("its excludeResourceRules cover it".into());
        }
        if !self.binding.at("/spec/paramRef").is_null() {
            reasons.push("its paramRef finds nothing".into());
        }
        if reasons.is_empty() {
            return "the names or versions in its rules do not match".into();
        }
        reasons.join(", or ")
    }

    fn has_action(&self, action: &str) -> bool {
        self.binding
            .list("/spec/validationActions")
            .contains(&action.into())
    }

    /// The step that the real policy would give, from what its copy said. `None` if the copy was
    /// not evaluated.
    fn verdict(&self, copy: &str, result: &DryRunResult) -> Option<TraceStep> {
        let failure_policy = self.scopes[0].policy;
        // A copy only warns, so it refuses only if it is misconfigured.
        if let Some(Refusal::PolicyDenied(denial)) = result.refusal()
            && denial.policy == copy
        {
            return Some(
                self.step()
                    .failed(None, failure_policy, denial.message.into()),
            );
        }
        let warnings = warnings_of(copy, result);
        if warnings.is_empty() {
            return None;
        }
        let mut step = self.step();
        let mut errors = Vec::new();
        let mut violations = Vec::new();
        for warning in warnings
            .iter()
            .filter(|warning| warning.message != EVALUATED)
        {
            let is_error = warning.is_expression_error();
            let is_ignored = is_error && failure_policy == FailurePolicy::Ignore;
            if self.has_action("Warn") && !is_ignored {
                step.warnings.push(warning.message.into());
            }
            if is_error {
                errors.push(warning.message);
            } else {
                violations.push(warning.message);
            }
        }
        if !violations.is_empty() {
            if self.has_action("Deny") {
                step = step.denied(
                    Fault::PolicyDenied,
                    [violations, errors].concat().join("; "),
                );
            } else if !self.has_action("Warn") {
                step.message = Some(format!("only audited: {}", violations.join("; ")));
            }
        } else if !errors.is_empty() {
            // Our own validation is missing if the policy failed before its validations.
            let failed_in_conditions = errors.len() == warnings.len();
            let cause = failed_in_conditions.then_some(Fault::MatchConditionFailed.into());
            step = step.failed(cause, failure_policy, errors.join("; "));
            if !self.has_action("Deny") {
                step.effect = Some(Effect::Admitted);
            }
        }
        Some(step)
    }
}

fn warnings_of<'a>(policy: &str, result: &'a DryRunResult) -> Vec<PolicyMessage<'a>> {
    let warnings = result.warnings.iter();
    warnings
        .filter_map(|warning| PolicyMessage::in_warning(warning))
        .filter(|warning| warning.policy == policy)
        .collect()
}

/// Whether the apiserver may have cut the warnings short, or dropped some.
fn may_lack_warnings(result: &DryRunResult) -> bool {
    let lengths = || {
        result
            .warnings
            .iter()
            .map(|warning| warning.chars().count())
    };
    lengths().any(|length| length == CUT_WARNING_LENGTH)
        || lengths().sum::<usize>() + CUT_WARNING_LENGTH > WARNINGS_LIMIT
}

/// A dry run through the real mutating webhooks and these temporary policies.
async fn evaluate(
    sender: DryRunSender<'_>,
    policies: impl IntoIterator<Item = TemporaryEntry>,
) -> Result<DryRunResult> {
    let entries = policies
        .into_iter()
        .chain([TemporaryEntry::FinalObjectReporter]);
    sender
        .send(sender.request.object(), &entries.collect::<Vec<_>>())
        .await
}

/// Waits until the apiserver evaluates the copies, and returns whether it came to.
async fn are_in_force(sender: DryRunSender<'_>, created: Instant) -> Result<bool> {
    let last_policy = sender.temporary.last_policy_name();
    tokio::time::sleep(POLICY_REFRESH.saturating_sub(created.elapsed())).await;
    let timeout = PROPAGATION_TIMEOUT.saturating_sub(created.elapsed());
    let attempt = async || {
        let result = evaluate(sender, []).await?;
        anyhow::Ok(warnings_of(&last_policy, &result).first().map(|_| ()))
    };
    let seen = Polling::new(RETRY_INTERVAL, timeout)
        .until_some(attempt)
        .await?;
    Ok(seen.is_some())
}

/// For each of these policies, a dry run that evaluated its copy.
async fn evaluate_batch(sender: DryRunSender<'_>, batch: &[usize]) -> Result<Vec<DryRunResult>> {
    let copies = batch.iter().copied().map(TemporaryEntry::PolicyCopy);
    let together = evaluate(sender, copies.clone()).await?;
    if batch.len() == 1 || !may_lack_warnings(&together) {
        return Ok(vec![together; batch.len()]);
    }
    try_join_all(copies.map(|copy| evaluate(sender, [copy]))).await
}

/// Gives each step the time of its policy's timer, if the apiserver's metrics can be read.
async fn add_times(sender: DryRunSender<'_>, steps: &mut [Option<TraceStep>]) -> Result<()> {
    let Ok(before) = sender.cluster.policy_times().await else {
        return Ok(());
    };
    evaluate(sender, [TemporaryEntry::PolicyTimers]).await?;
    let after = sender.cluster.policy_times().await.unwrap_or_default();
    for (index, step) in steps.iter_mut().enumerate() {
        let timer = sender.temporary.timer_name(index);
        if let (Some(step), Some(total)) = (step, after.get(&timer)) {
            let took_ms = total - before.get(&timer).unwrap_or(&0.0);
            step.took_ms = (took_ms > 0.0).then_some(took_ms);
        }
    }
    Ok(())
}

/// For each policy of the chain, its step if that can be had. `object` is what the mutating
/// webhooks left. `created` is when the copies were made, or `None` if no request gets to them.
pub async fn steps(
    sender: DryRunSender<'_>,
    chain: &AdmissionChain,
    catalog: &ResourcesAndNamespaces,
    object: &Value,
    created: Option<Instant>,
) -> Result<Vec<Option<TraceStep>>> {
    let excluded = |bound: &BoundPolicy| bound.excluded(sender.request, object, catalog);
    let mut steps: Vec<_> = chain.policies.iter().map(excluded).collect();
    let (Some(created), true) = (created, sender.temporary.copies_policies) else {
        return Ok(steps);
    };
    // Without the namespace's labels, only the apiserver can tell that a policy is skipped.
    let is_undecided = |index: &usize| {
        let is_covered = chain.policies[*index].covers(sender.request.resource());
        let has_copy = !sender.temporary.refused_policies.contains_key(index);
        has_copy && (steps[*index].is_none() || (catalog.namespaces.is_none() && is_covered))
    };
    let undecided: Vec<_> = (0..steps.len()).filter(is_undecided).collect();
    if undecided.is_empty() || !are_in_force(sender, created).await? {
        return Ok(steps);
    }
    let batches = undecided.chunks(POLICIES_AT_ONCE);
    let results = try_join_all(batches.map(|batch| evaluate_batch(sender, batch))).await?;
    for (index, result) in undecided.into_iter().zip(results.concat()) {
        let bound = &chain.policies[index];
        // The apiserver reports only one of the copies that cannot find their parameters.
        let may_be_hidden = bound.binding.at("/spec/paramRef/parameterNotFoundAction") == "Deny"
            && matches!(result.refusal(), Some(Refusal::PolicyDenied(_)));
        if let Some(step) = bound.verdict(&sender.temporary.policy_name(index), &result) {
            steps[index] = Some(step);
        } else if steps[index].is_none() && !may_lack_warnings(&result) && !may_be_hidden {
            steps[index] = Some(bound.step().skipped(bound.likely_exclusion()));
        }
    }
    add_times(sender, &mut steps).await?;
    Ok(steps)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::commands::trace::fixtures::{policy, result};

    const ERROR: &str = "expression 'x' resulted in error: no such key: y";

    /// The outcome, the effect, the cause and the number of warnings.
    fn verdict(action: &str, failure_policy: &str, messages: &[&str]) -> Value {
        let mut result = result(Ok(json!({})));
        let start = "Validation failed for ValidatingAdmissionPolicy 'copy' with binding 'copy'";
        result.warnings = messages
            .iter()
            .map(|message| format!("{start}: {message}"))
            .collect();
        let step = policy(action, failure_policy).verdict("copy", &result);
        json!(step.map(|step| json!([step.outcome, step.effect, step.cause, step.warnings.len()])))
    }

    #[test]
    fn a_violation_has_the_effect_of_the_real_bindings_action() {
        for (action, expected) in [
            ("Deny", json!(["denied", "rejected", "policy_denied", 0])),
            ("Warn", json!(["allowed", "admitted", null, 1])),
            ("Audit", json!(["allowed", "admitted", null, 0])),
        ] {
            assert_eq!(verdict(action, "Fail", &["too big", EVALUATED]), expected);
        }
    }

    #[test]
    fn an_error_follows_the_real_failure_policy() {
        for (action, failure_policy, expected) in [
            ("Deny", "Fail", json!(["failed", "rejected", null, 0])),
            ("Deny", "Ignore", json!(["failed", "failed_open", null, 0])),
            ("Warn", "Fail", json!(["failed", "admitted", null, 1])),
            ("Warn", "Ignore", json!(["failed", "admitted", null, 0])),
        ] {
            assert_eq!(
                verdict(action, failure_policy, &[ERROR, EVALUATED]),
                expected
            );
        }
        assert_eq!(
            verdict("Deny", "Fail", &[ERROR])[2],
            "match_condition_failed"
        );
    }

    #[test]
    fn a_copy_that_says_nothing_was_not_evaluated() {
        assert_eq!(verdict("Deny", "Fail", &[]), Value::Null);
        assert_eq!(verdict("Deny", "Fail", &[EVALUATED])[0], "allowed");
    }
}
