//! The temporary copies of ValidatingAdmissionPolicies. Their bindings only warn, so that one dry
//! run shows the verdict of every policy. Nothing here does I/O.

use serde_json::{Value, json};

use super::chain::{AdmissionChain, BoundPolicy};
use super::entry::TemporaryEntry;
use super::temporary_webhooks::{TemporaryWebhooks, rule_for};
use crate::cluster::kinds::{Kind, POLICIES, POLICY_BINDINGS};
use crate::util::json::Fields;

/// The warning that a policy's copy gives whenever it is evaluated.
pub const EVALUATED: &str = "evaluated for webhook-tap";

impl TemporaryWebhooks {
    /// The name of the copy of the policy with this index, and of the copy's binding.
    pub fn policy_name(&self, index: usize) -> String {
        format!("{}-{index}", self.name())
    }

    /// The name of the policy that times the one with this index.
    pub fn timer_name(&self, index: usize) -> String {
        format!("{}-timer", self.policy_name(index))
    }

    /// The name of the policy that is created last. Once it warns, the apiserver has them all.
    pub fn last_policy_name(&self) -> String {
        format!("{}-last", self.name())
    }

    /// The policies that get a copy, each with its index.
    pub fn copied_policies<'a>(&self, chain: &'a AdmissionChain) -> Vec<(usize, &'a BoundPolicy)> {
        if !self.copies_policies {
            return Vec::new();
        }
        let policies = chain.policies.iter().enumerate();
        policies
            .filter(|(_, bound)| bound.scopes.iter().all(|scope| self.concerns(scope)))
            .collect()
    }

    /// All the policies and bindings that may be created.
    pub fn policy_objects(&self, chain: &AdmissionChain) -> Vec<(Kind, Value)> {
        let copied = self.copied_policies(chain).into_iter();
        let mut objects: Vec<_> = copied
            .flat_map(|(index, bound)| self.objects_for(index, bound))
            .collect();
        if !objects.is_empty() {
            objects.extend(self.last_policy());
        }
        objects
    }

    /// A policy's copy and its timer, each with a binding.
    pub fn objects_for(&self, index: usize, bound: &BoundPolicy) -> Vec<(Kind, Value)> {
        let (policy, binding) = (&bound.policy["spec"], &bound.binding["spec"]);
        let mut copy = warning_when_evaluated(policy.clone());
        // Fail shows the errors that Ignore hides. But a policy with a missing parameter fails
        // before its conditions are read, so only our label keeps that from others' requests.
        if self.is_labelled {
            copy["failurePolicy"] = "Fail".into();
        }
        let (copy_name, timer_name) = (self.policy_name(index), self.timer_name(index));
        [
            self.with_binding(
                &copy_name,
                TemporaryEntry::PolicyCopy(index),
                copy,
                binding.clone(),
            ),
            self.with_binding(
                &timer_name,
                TemporaryEntry::PolicyTimers,
                timer(policy),
                binding.clone(),
            ),
        ]
        .concat()
    }

    /// The policy that is created last, and its binding.
    pub fn last_policy(&self) -> Vec<(Kind, Value)> {
        let rules: Vec<_> = self.resources.iter().map(rule_for).collect();
        let policy =
            json!({"matchConstraints": {"resourceRules": rules}, "failurePolicy": "Ignore"});
        let entry = TemporaryEntry::FinalObjectReporter;
        self.with_binding(
            &self.last_policy_name(),
            entry,
            warning_when_evaluated(policy),
            json!({}),
        )
        .into()
    }

    /// Objects with these specs, changed to act only on the dry runs that choose `entry`, and to
    /// deny none.
    fn with_binding(
        &self,
        name: &str,
        entry: TemporaryEntry,
        mut policy: Value,
        mut binding: Value,
    ) -> [(Kind, Value); 2] {
        let mut conditions = policy.list("/matchConditions").to_vec();
        conditions.push(json!({"name": "webhook-tap-trace", "expression": self.is_chosen(entry)}));
        policy["matchConditions"] = conditions.into();
        policy["auditAnnotations"] = json!([]);
        policy["matchConstraints"] = self.narrowed(policy["matchConstraints"].take());
        let action = if entry == TemporaryEntry::PolicyTimers {
            "Audit"
        } else {
            "Warn"
        };
        binding["policyName"] = name.into();
        binding["validationActions"] = json!([action]);
        [(POLICIES, policy), (POLICY_BINDINGS, binding)]
            .map(|(kind, spec)| (kind, self.object(kind, name).spec(spec).build()))
    }
}

/// The policy with a last validation that always fails.
fn warning_when_evaluated(mut policy: Value) -> Value {
    let mut validations = policy.list("/validations").to_vec();
    validations.push(json!({"expression": "false", "message": EVALUATED}));
    policy["validations"] = validations.into();
    policy
}

/// The policy with each expression evaluated and then failing, since the apiserver times only the
/// validations that fail.
fn timer(policy: &Value) -> Value {
    let timed = policy
        .list("/matchConditions")
        .iter()
        .chain(policy.list("/validations"));
    let failing = |one: &Value| {
        // An expression gets lines of its own, since it may end in a comment.
        let expression = format!("(\n{}\n) && false", one.text("/expression"));
        json!({"expression": expression, "message": EVALUATED})
    };
    let mut timer = policy.clone();
    timer["validations"] = timed.map(failing).collect();
    timer["failurePolicy"] = "Ignore".into();
    warning_when_evaluated(timer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::trace::fixtures::{chain, policy, temporary_webhooks};

    #[test]
    fn a_copy_only_warns_and_without_the_label_it_keeps_its_failure_policy() {
        let real = chain(Vec::new(), vec![policy("Deny", "Ignore")]);
        let labelled = temporary_webhooks();
        for (planned, failure_policy) in [(labelled.unlabelled(), "Ignore"), (labelled, "Fail")] {
            let objects = planned.policy_objects(&real);
            assert_eq!(objects[0].1["spec"]["failurePolicy"], failure_policy);
            assert_eq!(
                objects[1].1["spec"],
                json!({"policyName": planned.policy_name(0), "validationActions": ["Warn"]})
            );
            assert_eq!(objects[5].1.name(), planned.last_policy_name());
        }
    }
}
