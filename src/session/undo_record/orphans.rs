//! Conditions and copies of ours that have no record, as when a backup that was taken during a
//! bypass is restored. Such a condition keeps a webhook switched off.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::{CONDITION_PREFIX, Change, Entry, Kind, SESSION_LABEL, SkipCondition, State, Undo};
use crate::cluster::{Object, kinds};
use crate::record::WebhookType;
use crate::webhooks::{COPY_LABEL, Configuration, WebhookId};

const UNKNOWN: &str = "someone whose record is lost";

/// Each session that has left something here, with the original webhook that it concerns.
fn remains(configuration: &Configuration) -> Vec<(&str, WebhookId)> {
    let labels = configuration.labels();
    let Some(session) = labels
        .get(SESSION_LABEL)
        .filter(|_| labels.contains_key(COPY_LABEL))
    else {
        let conditions = configuration.webhooks.iter().flat_map(|webhook| {
            let names = webhook
                .match_conditions
                .iter()
                .map(|condition| &condition.name);
            names.filter_map(move |name| {
                Some((name.strip_prefix(CONDITION_PREFIX)?, webhook.into()))
            })
        });
        return conditions.collect();
    };
    let Some((original, _)) = configuration.name().rsplit_once("--") else {
        return Vec::new();
    };
    let first = configuration.webhooks.first();
    let id = WebhookId {
        webhook_type: if configuration.kind == kinds::MUTATING {
            WebhookType::Mutating
        } else {
            WebhookType::Validating
        },
        configuration: original.into(),
        name: first.map_or(original, |webhook| &webhook.name).into(),
    };
    vec![(session, id)]
}

fn lost_traces(configurations: &[&Configuration], known_sessions: &[&str]) -> Vec<Undo> {
    let mut found = BTreeMap::new();
    for configuration in configurations {
        let session = configuration.labels().get(SESSION_LABEL);
        if let Some(session) = session.filter(|session| !known_sessions.contains(&session.as_str()))
        {
            let undo = found
                .entry(session)
                .or_insert_with(|| Undo::of_trace(session, UNKNOWN.into()));
            undo.copies
                .push(configuration.kind.path("", configuration.name()));
        }
    }
    found.into_values().collect()
}

/// For each such session, the record that would undo it. They count as overdue.
pub fn find(configurations: &[Configuration], known_sessions: &[&str]) -> Vec<Entry> {
    let (of_traces, others): (Vec<_>, Vec<_>) = configurations.iter().partition(|configuration| {
        configuration
            .labels()
            .get(COPY_LABEL)
            .is_some_and(|label| label == Kind::Trace.as_str())
    });
    let mut found = lost_traces(&of_traces, known_sessions);
    for (session, webhook) in others.into_iter().flat_map(remains) {
        if known_sessions.contains(&session) {
            continue;
        }
        let place = found
            .iter()
            .position(|undo| undo.session == session)
            .unwrap_or_else(|| {
                found.push(Undo::new(
                    Kind::Bypass,
                    session.into(),
                    UNKNOWN.into(),
                    Vec::new(),
                    Vec::new(),
                ));
                found.len() - 1
            });
        let undo = &mut found[place];
        if undo.webhooks.contains(&webhook) {
            continue;
        }
        let copy = webhook
            .kind()
            .path("", &undo.name_of_copy(&webhook.configuration));
        undo.copies.push(copy);
        undo.webhooks.push(webhook.clone());
        let name = format!("{CONDITION_PREFIX}{session}");
        undo.changes.push(Change::MatchCondition(SkipCondition {
            webhook,
            name,
            expression: String::new(),
        }));
    }
    let as_entry = |undo: Undo| Entry {
        metadata: ObjectMeta {
            name: Some(undo.object_name()),
            ..ObjectMeta::default()
        },
        state: State::Switched,
        expires: Timestamp::now() - jiff::SignedDuration::from_secs(1),
        undo,
    };
    found.into_iter().map(as_entry).collect()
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
        .map(|object| Configuration::read(&kinds::MUTATING.labelled(object)).unwrap());
        let both = [original, copy];
        for left in [&both[..1], &both[1..], &both] {
            let [Entry { undo, .. }] = &find(left, &["2"])[..] else {
                panic!()
            };
            assert_eq!(
                undo.copies,
                [kinds::MUTATING.path("", "hooks--webhook-tap-1")]
            );
            assert_eq!(undo.changes[0].place().name, "hooks");
            assert!(find(left, &["1"]).is_empty());
        }
    }
}
