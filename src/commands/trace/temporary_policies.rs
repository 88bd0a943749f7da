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

    /// The policies and bindings, in the order in which they are created.
    pub fn policy_objects(&self, chain: &AdmissionChain) -> Vec<(Kind, Value)> {
        let mut objects = Vec::new();
        for (index, bound) in self.copied_policies(chain) {
            objects.extend(self.policy_and_binding(
                &self.policy_name(index),
                TemporaryEntry::PolicyCopy(index),
                bound.policy["spec"].clone(),
                bound.binding["spec"].clone(),
            ));
        }
        if !objects.is_empty() {
            let rules: Vec<_> = self.resources.iter().map(rule_for).collect();
            objects.extend(self.policy_and_binding(
                &self.last_policy_name(),
                TemporaryEntry::FinalObjectReporter,
                json!({"matchConstraints": {"resourceRules": rules}, "failurePolicy": "Ignore"}),
                json!({}),
            ));
        }
        objects
    }

    /// Objects with these specs, changed to warn on the dry runs that choose `entry`.
    fn policy_and_binding(
        &self,
        name: &str,
        entry: TemporaryEntry,
        mut policy: Value,
        mut binding: Value,
    ) -> [(Kind, Value); 2] {
        let mut conditions = policy.list("/matchConditions").to_vec();
        conditions.push(json!({"name": "webhook-tap-trace", "expression": self.is_chosen(entry)}));
        let mut validations = policy.list("/validations").to_vec();
        validations.push(json!({"expression": "false", "message": EVALUATED}));
        policy["matchConditions"] = conditions.into();
        policy["validations"] = validations.into();
        policy["auditAnnotations"] = json!([]);
        policy["matchConstraints"] = self.narrowed(policy["matchConstraints"].take());
        // Fail shows the errors that Ignore hides. But a policy with a missing parameter fails
        // before its conditions are read, so only our label keeps that from others' requests.
        if self.is_labelled {
            policy["failurePolicy"] = "Fail".into();
        }
        binding["policyName"] = name.into();
        binding["validationActions"] = json!(["Warn"]);
        [(POLICIES, policy), (POLICY_BINDINGS, binding)]
            .map(|(kind, spec)| (kind, self.object(kind, name).spec(spec).build()))
    }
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
            assert_eq!(objects[3].1.name(), planned.last_policy_name());
        }
    }
}
