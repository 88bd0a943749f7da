//! Conditions and copies of ours that have no record, as when a backup that was taken during a
//! bypass is restored. Such a condition keeps a webhook switched off.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{
    CONDITION_PREFIX, Change, CopyDifference, SESSION_LABEL, SessionKind, SessionState, UndoPlan,
    UndoRecord, WebhookCopy,
};
use crate::cluster::{HasMetadata, kinds};
use crate::record::WebhookType;
use crate::webhooks::{AddedEntry, COPY_LABEL, WebhookConfiguration, WebhookId, original_name};

/// What a rebuilt record says of who began its session.
const UNKNOWN_USER: &str = "someone whose record is lost";

/// For each session that has left something and is not known, the record that would undo it. These
/// records are overdue.
pub fn rebuild_records(
    configurations: &[WebhookConfiguration],
    known_sessions: &[&str],
) -> Vec<UndoRecord> {
    let mut plans = BTreeMap::new();
    for configuration in configurations {
        let labels = configuration.labels();
        let mut skipped = Vec::new();
        match (labels.get(COPY_LABEL), labels.get(SESSION_LABEL)) {
            (Some(copy), Some(session)) if copy == SessionKind::Trace.as_str() => {
                let new_trace = || UndoPlan::of_trace(session, UNKNOWN_USER.into());
                let undo = plans.entry(session.as_str()).or_insert_with(new_trace);
                undo.copies
                    .push(configuration.kind.path("", configuration.name()));
            }
            (Some(_), Some(session)) => {
                skipped
                    .extend(original_of(configuration).map(|webhook| (session.as_str(), webhook)));
            }
            // A probe or a stand-in of ours skips nothing, and goes with its record.
            (Some(_), None) => {}
            (None, _) => skipped = skipped_in(configuration),
        }
        for (session, webhook) in skipped {
            let new_bypass = || UndoPlan::new(SessionKind::Bypass, session, UNKNOWN_USER);
            add_skipped(plans.entry(session).or_insert_with(new_bypass), webhook);
        }
    }
    plans.retain(|session, _| !known_sessions.contains(session));
    plans.into_values().map(overdue_record).collect()
}

/// Each session that has a condition or an entry in this configuration, with its webhook.
fn skipped_in(configuration: &WebhookConfiguration) -> Vec<(&str, WebhookId)> {
    let mut found: Vec<(&str, WebhookId)> = Vec::new();
    for webhook in &configuration.webhooks {
        let original = || WebhookId {
            name: original_name(&webhook.name).into(),
            ..webhook.into()
        };
        if let Some(added) = AddedEntry::of(&webhook.name) {
            let is_known = found.iter().any(|(session, _)| *session == added.session);
            if added.original.is_some() || !is_known {
                found.push((added.session, original()));
            }
            continue;
        }
        for condition in &webhook.match_conditions {
            if let Some(session) = condition.name.strip_prefix(CONDITION_PREFIX) {
                found.push((session, original()));
            }
        }
    }
    found
}

/// The webhook that a copy of ours was made from.
fn original_of(copy: &WebhookConfiguration) -> Option<WebhookId> {
    let (original, _) = copy.name().rsplit_once("--")?;
    let webhook_type = if copy.kind == kinds::MUTATING {
        WebhookType::Mutating
    } else {
        WebhookType::Validating
    };
    Some(WebhookId {
        webhook_type,
        configuration: original.into(),
        name: copy
            .webhooks
            .first()
            .map_or(original, |webhook| &webhook.name)
            .into(),
    })
}

/// Adds the condition on this webhook and both forms of a copy, whichever of them was found.
fn add_skipped(undo: &mut UndoPlan, webhook: WebhookId) {
    if undo.webhooks.contains(&webhook) {
        return;
    }
    let copy = undo.name_of_copy(&webhook.configuration);
    undo.copies.push(webhook.kind().path("", &copy));
    undo.webhooks.push(webhook.clone());
    undo.changes.push(Change::Copy(WebhookCopy {
        webhook,
        session: undo.session.clone(),
        users: Vec::new(),
        difference: CopyDifference::FailsOpen,
        marker: None,
    }));
}

fn overdue_record(undo: UndoPlan) -> UndoRecord {
    UndoRecord {
        metadata: ObjectMeta {
            name: Some(undo.object_name()),
            ..ObjectMeta::default()
        },
        state: SessionState::Switched,
        expires: Timestamp::now() - SignedDuration::from_secs(1),
        undo,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_condition_or_a_copy_with_no_record_gets_one() {
        let condition = json!({"name": format!("{CONDITION_PREFIX}1"), "expression": "false"});
        let labels = json!({COPY_LABEL: "true", SESSION_LABEL: "1"});
        let [original, copy] = [
            json!({
                "metadata": {"name": "hooks"},
                "webhooks": [{"name": "a", "matchConditions": [condition]}],
            }),
            json!({
                "metadata": {"name": "hooks--webhook-tap-1", "labels": labels},
                "webhooks": [{"name": "a"}],
            }),
        ]
        .map(|object| WebhookConfiguration::read(&kinds::MUTATING.with_type_meta(object)).unwrap());
        let both = [original, copy];
        for left in [&both[..1], &both[1..], &both] {
            let [UndoRecord { undo, .. }] = &rebuild_records(left, &["2"])[..] else {
                panic!()
            };
            assert_eq!(
                undo.copies,
                [kinds::MUTATING.path("", "hooks--webhook-tap-1")]
            );
            assert_eq!(undo.changes[0].target().name, "hooks");
            assert!(rebuild_records(left, &["1"]).is_empty());
        }
    }
}
