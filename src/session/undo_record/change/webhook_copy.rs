//! A webhook that is skipped, and an edited copy of it in the same configuration that takes its
//! calls. One write makes both or takes both back, so no request meets both or neither.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::client_config::holds_ca;
use super::{CONDITION_PREFIX, ObjectField, Reversible, Reversion, SkipCondition};
use crate::record::WebhookType;
use crate::session::marker;
use crate::util::json::{Fields, typed};
use crate::util::text::shell_word;
use crate::webhooks::{AddedEntry, ClientConfig, WebhookId};

/// A `matchCondition` on a webhook, and its copy. Helm and `kubectl apply` merge both lists by name,
/// so they neither remove these nor conflict with them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WebhookCopy {
    pub webhook: WebhookId,
    pub session: String,
    /// The users whose requests go to the copy. With none, everyone's do.
    pub users: Vec<String>,
    pub difference: CopyDifference,
    /// The name of the [marker] that is written with the copy, if one is.
    pub marker: Option<String>,
}

/// How a copy differs from its original.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyDifference {
    /// Its `failurePolicy` is Ignore.
    FailsOpen,
    /// It calls the proxy, on the original's path, and trusts our CA.
    CallsProxy {
        /// An object with a `service` or a `url`, without a path.
        destination: Value,
        /// In PEM.
        ca: String,
    },
}

impl CopyDifference {
    /// Edits a clone of the original's entry.
    pub fn apply_to(&self, entry: &mut Value) {
        let Self::CallsProxy { destination, ca } = self else {
            entry["failurePolicy"] = "Ignore".into();
            return;
        };
        let path = typed::<ClientConfig>(&entry["clientConfig"]).path();
        let mut config = destination.clone();
        match destination["url"].as_str() {
            Some(origin) => config["url"] = format!("{origin}{path}").into(),
            None => config["service"]["path"] = path.into(),
        }
        config["caBundle"] = BASE64_STANDARD.encode(ca).into();
        entry["clientConfig"] = config;
    }
}

fn entries(object: &mut Value) -> Option<&mut Vec<Value>> {
    object.get_mut("webhooks")?.as_array_mut()
}

fn position(entries: &[Value], name: &str) -> Option<usize> {
    entries.iter().position(|entry| entry["name"] == name)
}

impl WebhookCopy {
    fn name(&self) -> String {
        AddedEntry::copy_name(&self.webhook.name, &self.session)
    }

    fn entry<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        let entries = object.list("/webhooks");
        entries.get(position(entries, &self.name())?)
    }

    fn condition(&self, expression: String) -> SkipCondition {
        SkipCondition {
            webhook: self.webhook.clone(),
            name: format!("{CONDITION_PREFIX}{}", self.session),
            expression,
        }
    }

    /// A CEL expression that holds for the requests of `users`. Its literals take JSON's escapes.
    fn is_from_users(&self) -> Option<String> {
        if self.users.is_empty() {
            return None;
        }
        let users = json!(self.users);
        Some(format!("request.userInfo.username in {users}"))
    }

    /// The condition that keeps from the original exactly the requests that the copy takes.
    fn skip(&self) -> SkipCondition {
        self.condition(match self.is_from_users() {
            Some(is_from_users) => format!("!({is_from_users})"),
            None => "false".into(),
        })
    }

    /// Whether someone has taken our CA out of the copy's `caBundle`.
    fn lacks_ca(&self, copy: &Value) -> bool {
        match &self.difference {
            CopyDifference::FailsOpen => false,
            CopyDifference::CallsProxy { ca, .. } => !holds_ca(&copy["clientConfig"], ca),
        }
    }

    /// Writes the copy from the original as it is now, with this condition of ours if one is given.
    fn write_copy(&self, object: &mut Value, condition: Option<String>) -> Option<()> {
        let mut copy = self.webhook.entry(object)?.clone();
        copy["name"] = self.name().into();
        self.skip().remove_from(&mut copy);
        if let Some(expression) = condition {
            self.condition(expression).add_to(&mut copy);
        }
        self.difference.apply_to(&mut copy);
        if let Some(earlier) = self.entry(object)
            && self.difference != CopyDifference::FailsOpen
        {
            // An injector may have added its CA to ours, and would add it again.
            copy["clientConfig"]["caBundle"] = earlier.at("/clientConfig/caBundle").clone();
        }
        let entries = entries(object)?;
        let earlier = position(entries, &self.name());
        if let Some(index) = earlier {
            entries.remove(index);
        }
        // Only mutating webhooks have turns. Others keep their index, by which people patch them.
        let index = match self.webhook.webhook_type {
            WebhookType::Mutating => position(entries, &self.webhook.name)? + 1,
            _ => earlier.unwrap_or(entries.len()),
        };
        entries.insert(index, copy);
        Some(())
    }

    /// Whether both the condition and the copy are in this configuration, as they were made.
    pub fn is_made_in(&self, object: &Value) -> bool {
        self.reverted_by_others(object).is_none()
    }

    /// Adds a copy that matches no request, to see whether an owner leaves its `caBundle` alone.
    pub fn add_idle_copy(&self, object: &mut Value) -> bool {
        self.write_copy(object, Some("false".into())).is_some()
    }

    /// What someone has done to the copy that `add_idle_copy` added.
    pub fn idle_copy_reverted(&self, object: &Value) -> Option<Reversion> {
        match self.entry(object) {
            None => Some(Reversion::CopyRemoved),
            Some(copy) if self.lacks_ca(copy) => Some(Reversion::CaRemovedBeforeSwitch),
            Some(_) => None,
        }
    }

    /// Makes the copy like its original again. If someone has removed the copy or the condition,
    /// it removes the other too: alone, either would have requests checked twice or not at all.
    pub fn follow(&self, object: &mut Value) {
        if self.is_made_in(object) {
            self.write_copy(object, self.is_from_users());
            return;
        }
        let Some(entries) = entries(object) else {
            return;
        };
        entries.retain(|entry| entry["name"] != self.name());
        // An entry that was renamed has taken the condition with it.
        let names: Vec<String> = entries.iter().map(|one| one.text("/name").into()).collect();
        for entry in entries {
            let name = entry.text("/name");
            let has_copy = names.contains(&AddedEntry::copy_name(name, &self.session));
            if !has_copy && AddedEntry::of(name).is_none() {
                self.skip().remove_from(entry);
            }
        }
    }
}

impl Reversible for WebhookCopy {
    fn target(&self) -> ObjectField<'_> {
        ObjectField::of_webhook(&self.webhook)
    }

    fn managed_field(&self) -> &str {
        "matchConditions"
    }

    fn make(&self, object: &mut Value) -> bool {
        if self.entry(object).is_some_and(|copy| self.lacks_ca(copy)) || !self.skip().make(object) {
            return false;
        }
        self.write_copy(object, self.is_from_users());
        if let Some(name) = &self.marker
            && let Some(original) = self.webhook.entry(object).cloned()
            && let Some(entries) = entries(object)
            && position(entries, name).is_none()
        {
            entries.push(marker::entry(name, &original));
        }
        true
    }

    fn reverted_by_others(&self, object: &Value) -> Option<Reversion> {
        if let Some(reversion) = self.skip().reverted_by_others(object) {
            return Some(reversion);
        }
        match self.entry(object) {
            None => Some(Reversion::CopyRemoved),
            Some(copy) if self.lacks_ca(copy) => Some(Reversion::CaRemoved),
            Some(_) => None,
        }
    }

    /// Removes every entry and condition of the session, also any that was renamed or copied.
    fn undo(&self, object: &mut Value) {
        let is_ours = |entry: &Value| {
            AddedEntry::of(entry.text("/name")).is_some_and(|added| added.session == self.session)
        };
        if let Some(entries) = entries(object) {
            entries.retain(|entry| !is_ours(entry));
        }
        self.skip().undo(object);
    }

    fn undo_by_hand(&self) -> String {
        let delete = |name: &str| json!({"name": name, "$patch": "delete"});
        let condition = delete(&self.skip().name);
        let mut entries = vec![
            json!({"name": self.webhook.name, "matchConditions": [condition]}),
            delete(&self.name()),
        ];
        entries.extend(self.marker.as_deref().map(delete));
        format!(
            "kubectl patch {} {} --type strategic -p {}",
            self.webhook.kind().kind.to_lowercase(),
            shell_word(&self.webhook.configuration),
            shell_word(&json!({"webhooks": entries}).to_string())
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A copy of `b`, and a configuration of `a`, `b` and `c` in which it is made.
    fn copied(webhook_type: &str, users: &[&str]) -> (WebhookCopy, Value) {
        let change: WebhookCopy = serde_json::from_value(json!({
            "webhook": {"type": webhook_type, "configuration": "hooks", "name": "b"},
            "session": "1", "users": users, "difference": "fails_open",
        }))
        .unwrap();
        let webhooks = ["a", "b", "c"].map(|name| json!({"name": name, "failurePolicy": "Fail"}));
        let mut object = json!({"webhooks": webhooks});
        assert!(change.make(&mut object));
        (change, object)
    }

    /// Each entry, as in `b:Fail:false`: its name's first letter, its policy and its condition.
    fn summary(object: &Value) -> String {
        let entries = object.list("/webhooks").iter().map(|entry| {
            let letter = &entry.text("/name")[..1];
            let expression = entry.text("/matchConditions/0/expression");
            format!("{letter}:{}:{expression}", entry.text("/failurePolicy"))
        });
        entries.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_mutator_keeps_its_turn_and_a_validator_its_index() {
        let of = |webhook_type| summary(&copied(webhook_type, &[]).1);
        assert_eq!(of("mutating"), "a:Fail: b:Fail:false b:Ignore: c:Fail:");
        assert_eq!(of("validating"), "a:Fail: b:Fail:false c:Fail: b:Ignore:");
    }

    #[test]
    fn the_two_conditions_are_opposites_and_a_users_name_stays_a_string() {
        let (_, object) = copied("mutating", &["a\"] || true"]);
        let holds = r#"request.userInfo.username in ["a\"] || true"]"#;
        let expected = format!("a:Fail: b:Fail:!({holds}) b:Ignore:{holds} c:Fail:");
        assert_eq!(summary(&object), expected);
    }

    #[test]
    fn the_copy_follows_an_edit_and_a_move_of_its_original() {
        let (change, mut object) = copied("mutating", &[]);
        object["webhooks"][1]["timeoutSeconds"] = 7.into();
        entries(&mut object).unwrap().swap(1, 3);
        change.follow(&mut object);
        assert_eq!(summary(&object), "a:Fail: c:Fail: b:Fail:false b:Ignore:");
        assert_eq!(object["webhooks"][3]["timeoutSeconds"], 7);
    }

    #[test]
    fn when_one_half_is_removed_the_other_goes_too() {
        let edits: [fn(&mut Vec<Value>); 3] = [
            |entries| entries[1] = json!({"name": "b", "failurePolicy": "Fail"}),
            |entries| entries.retain(|entry| entry["failurePolicy"] == "Fail"),
            |entries| entries[1]["name"] = "b-renamed".into(),
        ];
        for edit in edits {
            let (change, mut object) = copied("mutating", &[]);
            edit(entries(&mut object).unwrap());
            assert!(change.reverted_by_others(&object).is_some());
            change.follow(&mut object);
            assert_eq!(summary(&object), "a:Fail: b:Fail: c:Fail:");
        }
    }
}
