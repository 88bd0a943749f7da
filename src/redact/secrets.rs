//! Withholding the secret values of objects that are in memory, from them and from text about them.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::fields::is_env_value;
use super::listed::{is_commonplace, is_listed};
use super::matcher::{Stretch, replace_words};
use super::passwords::passwords_in;
use super::{
    FieldRule, OBJECT_COPY_PATTERN, ValueMatcher, Visibility, WITHHELD, is_marker, shown_start,
};
use crate::util::json_diff::{ValueChange, scalars};
use crate::util::json_pointer::{JsonPointer, each_string_mut};

/// The secret values of some objects of one kind, with the rule that says where such values are.
pub struct Secrets<'a> {
    rule: FieldRule<'a>,
    values: ValueMatcher,
}

impl<'a> Secrets<'a> {
    pub fn of<'v>(rule: FieldRule<'a>, objects: impl IntoIterator<Item = &'v Value>) -> Self {
        let mut secrets = Self {
            rule: rule.clone(),
            values: ValueMatcher::default(),
        };
        for object in objects {
            secrets.add(rule.clone(), object);
        }
        secrets
    }

    /// Also looks for the values of an object that has another rule, such as a Secret beside these.
    pub fn add(&mut self, rule: FieldRule<'_>, object: &Value) {
        let metadata = &object["metadata"];
        let labels = metadata["labels"].as_object().into_iter().flatten();
        let mut names = vec![&metadata["name"], &metadata["namespace"]];
        names.extend(labels.map(|(_, value)| value));
        for (pointer, value) in scalars(object) {
            let Some(text) = value.as_str() else {
                continue;
            };
            let is_worth_finding = match rule.string_visibility(&pointer.keys(), text) {
                Visibility::Shown | Visibility::UnlistedWithKeys => false,
                // A variable that repeats the object's name gives nothing away.
                Visibility::EnvValue => !names.contains(&value),
                // Labels are ordinary words, which would be found in any sentence or path.
                Visibility::Unlisted => !pointer.is_within("/metadata/labels"),
                Visibility::Secret | Visibility::SecretBase64 => true,
            };
            if is_worth_finding && !is_marker(text) {
                self.values.add(text);
            }
        }
    }

    /// Also looks for what the object itself calls a password, in a field that the rule shows.
    pub fn add_passwords(&mut self, object: &Value) {
        for password in passwords_in(object, self.rule.shows_env) {
            self.values.add(password);
        }
    }

    /// Replaces each value of `SHORTEST_VALUE` bytes or more that the text repeats.
    pub fn redact_text(&self, text: &mut String) {
        if let Some(redacted) = self.values.replace(text, WITHHELD) {
            *text = redacted;
        }
    }

    /// As `redact_text`, and also replaces a short value that stands as a word of its own.
    pub fn redact_message(&self, text: &mut String) {
        self.redact_text(text);
        *text = replace_words(text, WITHHELD, |word| {
            word.parse::<u16>().is_err() && self.is_short_value(word)
        });
    }

    /// Whether the text is one of the short values, and not one that is everywhere by chance.
    fn is_short_value(&self, text: &str) -> bool {
        text.len() >= 3 && !is_commonplace(text) && self.values.is_short_value(text)
    }

    /// Redacts the strings in the part of an object that is at `pointer`. A string that holds a
    /// value goes whole, but for a flag's name or a URL's scheme.
    pub fn redact_value(&self, value: &mut Value, pointer: &JsonPointer) {
        static OBJECT_COPY: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(OBJECT_COPY_PATTERN).expect("the pattern is valid"));
        each_string_mut(value, pointer, &mut |pointer, text| {
            let keys = pointer.keys();
            let is_shown = self.rule.visibility(&keys) == Visibility::Shown;
            if !is_shown || is_marker(text) || OBJECT_COPY.is_match(text) {
                *text = WITHHELD.into();
                return;
            }
            let found = self.values.find(text);
            // The user asked for these, so only a copy of what is withheld elsewhere goes.
            if self.rule.shows_env && is_env_value(&keys) && !found.iter().any(Stretch::is_whole) {
                return;
            }
            let is_withheld = self.rule.string_visibility(&keys, text) != Visibility::Shown;
            // A name may share a part with a value by chance. Free text that does was made from it.
            let is_short_value = |word| self.is_short_value(word);
            let is_made_from_value = !is_listed(&keys, text)
                && (!found.is_empty() || text.split([' ', '=', ':', '@']).any(is_short_value));
            if is_withheld || is_made_from_value || found.iter().any(Stretch::is_whole) {
                let mut start = shown_start(text);
                if found
                    .iter()
                    .any(|stretch| stretch.range.start < start.len())
                {
                    start = "";
                }
                *text = format!("{start}{WITHHELD}");
            }
        });
    }

    /// Redacts both values of a change, and the keys in its path.
    pub fn redact_change(&self, change: &mut ValueChange) {
        self.redact_value(&mut change.before, &change.path);
        self.redact_value(&mut change.after, &change.path);
        let mut keys = change.path.keys();
        for key in &mut keys {
            self.redact_text(key);
        }
        // A webhook that does not escape a value spreads it over several keys.
        let mut path = JsonPointer::from_keys(keys).to_string();
        self.redact_text(&mut path);
        change.path = path
            .parse()
            .unwrap_or_else(|_| JsonPointer::from_keys([WITHHELD]));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn secrets_of(pod: &Value) -> Secrets<'static> {
        Secrets::of(FieldRule::for_kind("Pod"), [pod])
    }

    #[test]
    fn a_short_value_and_a_long_one_leave_a_message() {
        let values = ["zq9", "true", "s3cr3t-token"];
        let pod = json!({"env": values.map(|value| json!({"value": value}))});
        let mut message = r#"A=zq9 is true, and B is "s3cr3t-token"."#.to_owned();
        secrets_of(&pod).redact_message(&mut message);
        assert_eq!(message, r#"A=[withheld] is true, and B is "[withheld]"."#);
    }

    #[test]
    fn values_are_withheld_in_their_fields_and_where_they_recur() {
        let pod = |value: &str, argument: &str, copy: &str| {
            let env = json!([
                {"name": "A", "value": value},
                {"name": "B", "valueFrom": {"secretKeyRef": {"key": "k"}}},
            ]);
            json!({
                "metadata": {"labels": {"env": "prod"}, "annotations": {"last": copy}},
                "spec": {"containers": [{"env": env, "args": [argument]}]},
            })
        };
        let copy = r#"{"env":[{"value":"old"}]}"#;
        let mut object = pod("hunter2", "--password=hunter2", copy);
        secrets_of(&object).redact_value(&mut object, &JsonPointer::default());
        assert_eq!(object, pod(WITHHELD, "--password=[withheld]", WITHHELD));
    }

    #[test]
    fn a_string_that_shares_only_its_start_with_a_value_stays() {
        let folder = "/var/run/secrets/eks.amazonaws.com/serviceaccount";
        let token = format!("{folder}/token");
        let mut pod = json!({"env": [{"value": token}], "mountPath": folder, "a": token + "s/1"});
        secrets_of(&pod).redact_value(&mut pod, &JsonPointer::default());
        assert_eq!(
            (&pod["mountPath"], &pod["a"]),
            (&json!(folder), &json!(WITHHELD))
        );
    }

    #[test]
    fn a_value_is_found_in_a_path_whether_or_not_it_was_escaped() {
        let secrets = secrets_of(&json!({"env": [{"value": "hunter/2"}]}));
        for path in ["/a/hunter~12", "/a/hunter/2"] {
            let mut change = ValueChange::new(path.parse().unwrap(), &Value::Null, &json!(1));
            secrets.redact_change(&mut change);
            assert_eq!(change.path.to_string(), "/a/[withheld]");
        }
    }
}
