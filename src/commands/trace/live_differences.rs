//! Where a live object differs from its manifest, and who made it so.
//!
//! A change that is already stored is in no trace of an update. So the manifest is traced as it is,
//! and each difference is laid to the step that makes it again, or else to its field manager.

use serde::Serialize;
use serde_json::Value;

use super::differences::{is_set_after_mutation, meaningful_changes};
use super::field_history::{self, counterpart};
use super::result::{StepType, TraceStep, author};
use crate::manifests::apply::last_applied;
use crate::redact::LAST_APPLIED;
use crate::util::json::{Fields, includes};
use crate::util::json_diff::{ValueChange, item_by_item};
use crate::webhooks::dry_run::DryRun;

/// One field in which the live object, as `after`, differs from the manifest, as `before`.
#[derive(Clone, Serialize)]
pub struct LiveDifference {
    #[serde(flatten)]
    pub change: ValueChange,
    /// The webhook or policy that sets it.
    pub webhook: Option<String>,
    /// The type of the step that sets it, or `None` if admission does not.
    #[serde(rename = "type")]
    pub step_type: Option<StepType>,
    /// Otherwise, the field managers that own it.
    pub managers: Vec<String>,
    /// Whether a step gives exactly the live value.
    #[serde(skip)]
    is_reproduced: bool,
}

impl LiveDifference {
    /// Who made it, as far as that is known.
    pub fn author(&self) -> String {
        match self.step_type {
            Some(step_type) => author(self.webhook.as_deref(), step_type).into(),
            None if self.managers.is_empty() => {
                "an unknown writer, such as an earlier webhook".into()
            }
            None => format!("the field manager {}", self.managers.join(" and ")),
        }
    }
}

/// The differences between a manifest and its live object, while their authors are looked for.
pub struct LiveComparison<'a> {
    manifest: &'a Value,
    /// The update that applying the manifest makes.
    update: &'a DryRun,
    live: &'a Value,
    differences: Vec<LiveDifference>,
}

impl<'a> LiveComparison<'a> {
    pub fn new(manifest: &'a Value, update: &'a DryRun, live: &'a Value) -> Self {
        let mut changes = item_by_item(&meaningful_changes(manifest, live));
        changes.retain(|change| {
            change
                .path
                .keys()
                .last()
                .is_none_or(|key| key != LAST_APPLIED)
        });
        let unexplained = |change| LiveDifference {
            change,
            webhook: None,
            step_type: None,
            managers: Vec::new(),
            is_reproduced: false,
        };
        let differences = changes.into_iter().map(unexplained).collect();
        Self {
            manifest,
            update,
            live,
            differences,
        }
    }

    /// Whether some difference is neither made by a step so far, nor owned by a field manager.
    pub fn has_open_differences(&self) -> bool {
        let mut all = self.differences.iter();
        all.any(|one| !one.is_reproduced && self.managers_of(&one.change).is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.differences.is_empty()
    }

    /// Lays differences to these steps, which the manifest went through.
    pub fn lay_to(&mut self, steps: &[TraceStep]) {
        for difference in self.differences.iter_mut().filter(|one| !one.is_reproduced) {
            let change = &difference.change;
            let history =
                field_history::in_object(self.live, &change.path, self.manifest, steps).set_by;
            // What a webhook adds gets its defaults later, and is still the webhook's.
            let by_mutator = history
                .iter()
                .rfind(|one| one.step_type != StepType::BuiltIn);
            if let (Some(author), Some(last)) = (by_mutator.or(history.last()), history.last()) {
                difference.webhook = author.webhook.clone();
                difference.step_type = Some(author.step_type);
                difference.is_reproduced = last.after == change.after;
            }
        }
    }

    /// The differences, without those that are only the user's edits of the manifest.
    pub fn finish(mut self) -> Vec<LiveDifference> {
        let last_applied = last_applied(self.live);
        let mut differences = std::mem::take(&mut self.differences);
        differences.retain_mut(|difference| {
            if difference.is_reproduced {
                return true;
            }
            let change = &difference.change;
            let value_in = |object| counterpart(object, self.live, &change.path.keys());
            let is_edit = *value_in(&self.update.object) != change.after
                && (last_applied.is_null() || value_in(&last_applied) != value_in(self.manifest));
            difference.managers = self.managers_of(change);
            if !difference.managers.is_empty() {
                (difference.webhook, difference.step_type) = (None, None);
            } else if difference.step_type.is_none()
                && is_set_after_mutation(self.live.kind(), change)
            {
                difference.step_type = Some(StepType::BuiltIn);
            }
            !is_edit
        });
        differences
    }

    fn managers_of(&self, change: &ValueChange) -> Vec<String> {
        let entries = self.update.managed_fields.iter();
        let owners =
            entries.filter(|entry| owns(&entry["fieldsV1"], self.live, &change.path.keys()));
        owners.map(|entry| entry.text("/manager").into()).collect()
    }
}

/// Whether a field manager's set of fields has the one at `keys` in `value`.
fn owns(fields: &Value, value: &Value, keys: &[String]) -> bool {
    let Some(members) = fields.as_object() else {
        return false;
    };
    // A list or a map that is owned as a whole has no members in the set.
    let (Some((key, rest)), false) = (keys.split_first(), members.is_empty()) else {
        return true;
    };
    let Some(item) = key.parse::<usize>().ok().and_then(|index| value.get(index)) else {
        return owns(&fields[format!("f:{key}")], &value[key], rest);
    };
    members.iter().any(|(name, fields)| {
        let identity = name.strip_prefix("k:").or(name.strip_prefix("v:"));
        let identity = identity.and_then(|text| serde_json::from_str(text).ok());
        identity.is_some_and(|identity| includes(item, &identity)) && owns(fields, item, rest)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_item_is_found_in_a_field_set_by_its_key() {
        let fields = json!({"f:ports": {r#"k:{"port":80}"#: {"f:name": {}}}, "f:args": {}});
        let value =
            json!({"ports": [{"port": 9, "name": "a"}, {"port": 80, "name": "b"}], "args": ["x"]});
        for (path, expected) in [
            ("ports/1/name", true),
            ("ports/0/name", false),
            ("ports/1/port", false),
            ("args/0", true),
        ] {
            let keys: Vec<_> = path.split('/').map(String::from).collect();
            assert_eq!(owns(&fields, &value, &keys), expected, "{path}");
        }
    }
}
