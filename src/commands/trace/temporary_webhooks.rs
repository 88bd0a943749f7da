//! The temporary webhook configurations of a trace, planned from the chain. Nothing here does I/O.
//!
//! One mutating configuration sorts before all others. It has a match reporter and a copy for each
//! real webhook, and ends with an object reporter. A dry run names in its field manager the entries
//! that are to act on it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::admissionregistration::v1::RuleWithOperations;
use serde_json::{Value, json};

use super::cel::{encrypted_object, failing_expression};
use super::chain::AdmissionChain;
use super::entry::TemporaryEntry;
use crate::cluster::kinds::{self, Kind};
use crate::cluster::{ServedResource, labels};
use crate::record::{TRACE_PREFIX, WebhookType};
use crate::session::undo_record::{SESSION_LABEL, SessionKind, UndoPlan};
use crate::util::json::Fields;
use crate::webhooks::{COPY_LABEL, OwnObject, OwnWebhook, Registration};

/// The label on our dry runs that the temporary webhooks select. Its value is the session.
pub const TRACE_LABEL: &str = "webhook-tap/trace";

/// The plan of the webhook configurations and policies that a trace creates for a while.
#[derive(Clone)]
pub struct TemporaryWebhooks {
    /// The random id of this trace.
    pub session: String,
    /// The traced resources that some webhook or policy covers.
    pub resources: Vec<ServedResource>,
    /// The namespaces of the traced objects.
    pub namespaces: BTreeSet<String>,
    /// False if our label is left out, because it changed what the chain does.
    pub is_labelled: bool,
    /// False if the policies may not be copied.
    pub copies_policies: bool,
    /// The policies whose copy the apiserver refused, by index, each with the reason.
    pub refused_policies: BTreeMap<usize, String>,
    /// Whether the apiserver's CEL has `format`.
    pub has_cel_format: bool,
}

impl TemporaryWebhooks {
    /// The name of both configurations.
    pub fn name(&self) -> String {
        let suffix = if self.is_labelled { "" } else { "-unlabelled" };
        format!("{TRACE_PREFIX}{}{suffix}", self.session)
    }

    /// The same plan, for dry runs without our label.
    pub fn unlabelled(&self) -> Self {
        Self {
            is_labelled: false,
            ..self.clone()
        }
    }

    /// The field manager of a dry run on which these entries act.
    ///
    /// It may have only 128 characters. So the last two entries are named by their ids, and the
    /// copies before those by a bitmap in hex, after a `~`.
    pub fn field_manager(&self, entries: &[TemporaryEntry]) -> String {
        let mode = if self.is_labelled { 'l' } else { 'u' };
        let mut manager = format!("webhook-tap-{}{mode}.", self.session);
        let mut bitmap = Vec::<u8>::new();
        for (position, entry) in entries.iter().enumerate() {
            match entry.bit() {
                Some((digit, mask)) if position + 2 < entries.len() => {
                    bitmap.resize(bitmap.len().max(digit + 1), 0);
                    bitmap[digit] |= mask;
                }
                _ => manager += &format!("{}.", entry.id()),
            }
        }
        if !bitmap.is_empty() {
            manager.push('~');
            manager.extend(bitmap.iter().map(|digit| format!("{digit:x}")));
        }
        manager
    }

    /// The CEL expression for "this is a dry run of ours that chose the entry". It cannot fail,
    /// whatever the request.
    pub fn is_chosen(&self, entry: TemporaryEntry) -> String {
        let manager = "request.options.fieldManager";
        let mut is_named = format!("{manager}.contains('.{}.')", entry.id());
        if let Some((digit, mask)) = entry.bit() {
            let with_bit = (0..16_u8).filter(|value| value & mask != 0);
            let with_bit: String = with_bit.map(|value| format!("{value:x}")).collect();
            is_named = format!("({is_named} || {manager}.matches('~.{{{digit}}}[{with_bit}]'))");
        }
        format!(
            "has(request.dryRun) && request.dryRun && has(request.options) && has({manager}) && \
             {manager}.startsWith('{}') && {is_named}",
            self.field_manager(&[])
        )
    }

    /// Whether the webhook's rules cover one of the traced resources.
    pub fn concerns(&self, webhook: &Registration) -> bool {
        self.resources
            .iter()
            .any(|resource| webhook.covers(resource))
    }

    /// The mutating configuration and the validating one.
    pub fn configurations(&self, chain: &AdmissionChain) -> Vec<(Kind, Value)> {
        let mut mutating = self.entries_for(chain);
        mutating.push(self.object_reporter(TemporaryEntry::ObjectReporter));
        let validating = vec![self.object_reporter(TemporaryEntry::FinalObjectReporter)];
        let configuration = |kind, entries: Vec<OwnWebhook>| {
            let narrowed = entries
                .into_iter()
                .map(|entry| self.narrowed(entry.build()));
            let entries: Vec<_> = narrowed.collect();
            (
                kind,
                self.object(kind, &self.name()).webhooks(entries).build(),
            )
        };
        vec![
            configuration(kinds::MUTATING, mutating),
            configuration(kinds::VALIDATING, validating),
        ]
    }

    /// The undo plan, which lists all that may be created, with the label or without it.
    pub fn undo_plan(&self, chain: &AdmissionChain, by: String) -> UndoPlan {
        let mut undo = UndoPlan::of_trace(&self.session, by);
        for variant in [self.clone(), self.unlabelled()] {
            for kind in [kinds::MUTATING, kinds::VALIDATING] {
                undo.copies.push(kind.path("", &variant.name()));
            }
            for (kind, object) in variant.policy_objects(chain) {
                undo.copies.push(kind.path("", object.name()));
            }
        }
        undo
    }

    /// The start of one of our objects, with the labels that mark it as this trace's.
    pub fn object(&self, kind: Kind, name: &str) -> OwnObject {
        OwnObject::new(kind, name)
            .label(COPY_LABEL, SessionKind::Trace)
            .label(SESSION_LABEL, &self.session)
    }

    /// Narrows the selectors of a webhook or a policy to our own dry runs. Without the label, that
    /// is only to their namespaces, and the condition on the field manager does the rest.
    pub fn narrowed(&self, mut matching: Value) -> Value {
        let (selector, key, values) = if self.is_labelled {
            ("objectSelector", TRACE_LABEL, json!([self.session]))
        } else if self.namespaces.is_empty() {
            return matching;
        } else {
            (
                "namespaceSelector",
                labels::NAMESPACE_NAME,
                json!(self.namespaces),
            )
        };
        let mut terms = matching[selector].list("/matchExpressions").to_vec();
        terms.push(json!({"key": key, "operator": "In", "values": values}));
        matching[selector]["matchExpressions"] = terms.into();
        matching
    }

    /// The entries for the real webhooks, in the order in which they act.
    fn entries_for(&self, chain: &AdmissionChain) -> Vec<OwnWebhook> {
        let mut first_round = Vec::new();
        let mut second_round = Vec::new();
        let mut reporters = Vec::new();
        let mut validating = Vec::new();
        for (index, webhook) in chain.webhooks.iter().enumerate() {
            if !self.concerns(webhook) {
                continue;
            }
            reporters.push(self.match_reporter(index, webhook));
            if !webhook.takes_dry_runs() {
                continue;
            }
            let copy = self.copy(TemporaryEntry::WebhookCopy(index), webhook);
            match webhook.webhook_type {
                WebhookType::Mutating => first_round.push(copy),
                _ => validating.push(copy),
            }
            if webhook.is_reinvoked {
                second_round.push(self.copy(TemporaryEntry::ReinvocationCopy(index), webhook));
            }
        }
        // A reporter ends the dry run, so it must follow the copies whose work it is to see.
        let in_order = [first_round, second_round, reporters, validating];
        in_order.into_iter().flatten().collect()
    }

    /// An entry that calls the webhook. It has none of the webhook's conditions, since the match
    /// reporter has shown that they hold.
    fn copy(&self, entry: TemporaryEntry, webhook: &Registration) -> OwnWebhook {
        let condition = json!({"name": "trace", "expression": self.is_chosen(entry)});
        OwnWebhook::calling(&entry.webhook_name(), webhook)
            .field("matchConditions", [condition])
            .field("rules", self.narrowed_rules(webhook))
            .selecting_like(webhook)
    }

    fn match_reporter(&self, index: usize, webhook: &Registration) -> OwnWebhook {
        // An expression gets lines of its own, since it may end in a comment.
        let mut values: Vec<_> = webhook
            .match_conditions
            .iter()
            .map(|condition| format!("string(\n{}\n)", condition.expression))
            .collect();
        if values.is_empty() {
            values.push("'true'".into());
        }
        self.reporter(TemporaryEntry::MatchReporter(index), &values)
            .field("rules", self.narrowed_rules(webhook))
            .selecting_like(webhook)
    }

    fn object_reporter(&self, entry: TemporaryEntry) -> OwnWebhook {
        let rules: Vec<_> = self.resources.iter().map(rule_for).collect();
        self.reporter(entry, &[encrypted_object(self.has_cel_format)])
            .field("matchPolicy", "Exact")
            .field("rules", rules)
    }

    /// An entry that reports the values of these CEL expressions. It is never called, since each of
    /// its conditions is false or fails.
    fn reporter(&self, entry: TemporaryEntry, values: &[String]) -> OwnWebhook {
        let conditions = values.iter().enumerate().map(|(index, value)| {
            let expression = failing_expression(&self.is_chosen(entry), value, &entry.tag(index));
            json!({"name": format!("trace-{index}"), "expression": expression})
        });
        let service = json!({"namespace": "default", "name": "webhook-tap-is-never-called"});
        OwnWebhook::new(&entry.webhook_name(), json!({"service": service}))
            .field("matchConditions", conditions.collect::<Vec<_>>())
    }

    /// The webhook's rules, cut down to the traced resources. The versions stay, since they decide
    /// which one the webhook is sent.
    fn narrowed_rules(&self, webhook: &Registration) -> Vec<RuleWithOperations> {
        let mut narrowed = Vec::new();
        for resource in &self.resources {
            let is_it =
                |name: &String| [&resource.plural, "*"].contains(&name.trim_end_matches("/*"));
            for rule in webhook.rules_for(resource) {
                if !rule.resources.iter().flatten().any(is_it) {
                    continue;
                }
                let mut rule = rule.clone();
                rule.resources = Some(vec![resource.plural.clone()]);
                if rule.api_groups.iter().flatten().any(|group| group == "*") {
                    rule.api_groups = Some(vec![resource.group.clone()]);
                }
                narrowed.push(rule);
            }
        }
        narrowed
    }
}

/// The rule for creations and updates of exactly this resource.
pub fn rule_for(resource: &ServedResource) -> Value {
    json!({
        "operations": ["CREATE", "UPDATE"],
        "apiGroups": [resource.group],
        "apiVersions": [resource.version],
        "resources": [resource.plural],
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::kinds::{MUTATING, VALIDATING};
    use crate::commands::trace::fixtures::{chain, policy, rule, temporary_webhooks, webhook};

    fn mutating_entries(planned: &TemporaryWebhooks, webhooks: Vec<Registration>) -> Vec<Value> {
        let configurations = planned.configurations(&chain(webhooks, Vec::new()));
        configurations[0].1.list("/webhooks").to_vec()
    }

    #[test]
    fn copies_act_in_the_apiservers_order_and_only_where_they_may_be_called() {
        let entries = mutating_entries(
            &temporary_webhooks(),
            vec![
                webhook(MUTATING, json!({"reinvocationPolicy": "IfNeeded"})),
                webhook(MUTATING, json!({"rules": [rule("secrets")]})),
                webhook(MUTATING, json!({"sideEffects": "Some"})),
                webhook(MUTATING, json!({})),
                webhook(VALIDATING, json!({})),
            ],
        );
        let ids: Vec<_> = entries
            .iter()
            .map(|entry| {
                entry
                    .text("/name")
                    .trim_end_matches(crate::webhooks::TRACE_DOMAIN)
            })
            .collect();
        assert_eq!(ids, ["c0", "c3", "r0", "g0", "g2", "g3", "g4", "c4", "w"]);
    }

    #[test]
    fn every_entry_matches_only_our_own_dry_runs() {
        let labelled = temporary_webhooks();
        for (planned, selector, key, value) in [
            (
                labelled.unlabelled(),
                "namespaceSelector",
                labels::NAMESPACE_NAME,
                "shop",
            ),
            (labelled, "objectSelector", TRACE_LABEL, "s"),
        ] {
            let ours = json!({"key": key, "operator": "In", "values": [value]});
            let manager = format!("startsWith('{}')", planned.field_manager(&[]));
            let real = chain(vec![webhook(MUTATING, json!({}))], Vec::new());
            for (_, configuration) in planned.configurations(&real) {
                assert!(!configuration.list("/webhooks").is_empty());
                for entry in configuration.list("/webhooks") {
                    assert!(entry[selector].list("/matchExpressions").contains(&ours));
                    assert!(
                        entry
                            .text("/matchConditions/0/expression")
                            .contains(&manager)
                    );
                }
            }
        }
    }

    #[test]
    fn a_catch_all_rule_is_narrowed_and_keeps_its_versions() {
        let all = json!({
            "operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"],
        });
        let webhooks = vec![webhook(MUTATING, json!({"rules": [all]}))];
        let rule = &mutating_entries(&temporary_webhooks(), webhooks)[0]["rules"][0];
        assert_eq!(
            json!([rule["apiGroups"], rule["apiVersions"], rule["resources"]]),
            json!([[""], ["*"], ["pods"]])
        );
    }

    #[test]
    fn choosing_one_entry_does_not_choose_another_whose_id_starts_alike() {
        let planned = temporary_webhooks();
        let manager = planned.field_manager(&[TemporaryEntry::WebhookCopy(12)]);
        assert_eq!(manager, "webhook-tap-sl.c12.");
        let is_chosen = planned.is_chosen(TemporaryEntry::WebhookCopy(1));
        assert!(is_chosen.contains("contains('.c1.')"));
    }

    #[test]
    fn a_field_manager_has_room_for_a_hundred_copies() {
        use TemporaryEntry::{ObjectReporter, ReinvocationCopy, WebhookCopy};
        let planned = temporary_webhooks();
        let few = [
            WebhookCopy(0),
            ReinvocationCopy(3),
            WebhookCopy(4),
            ObjectReporter,
        ];
        assert_eq!(planned.field_manager(&few), "webhook-tap-sl.c4.w.~18");
        let is_chosen = planned.is_chosen(ReinvocationCopy(3));
        assert!(is_chosen.ends_with("matches('~.{1}[89abcdef]'))"));
        let many: Vec<_> = (0..100).map(WebhookCopy).collect();
        assert!(planned.field_manager(&many).len() < 100);
    }

    #[test]
    fn the_undo_plan_lists_every_object_that_may_be_created() {
        let real = chain(
            vec![webhook(MUTATING, json!({}))],
            vec![policy("Deny", "Fail")],
        );
        let labelled = temporary_webhooks();
        let undo = labelled.undo_plan(&real, "me".into());
        assert_eq!(undo.copies.len(), 16);
        for planned in [labelled.unlabelled(), labelled] {
            let objects = [planned.configurations(&real), planned.policy_objects(&real)];
            for (kind, object) in objects.concat() {
                assert!(undo.copies.contains(&kind.path("", object.name())));
            }
        }
    }
}
