//! Keeping a Secret's values and `env` values out of what a trace prints.

use std::collections::HashSet;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use serde_json::Value;

use super::result::{Step, StepType, Traced};
use super::cel::{COPY, ENV_NAMES, is_mark, mark_of};
use crate::capture::Echoes;
use crate::record::Gate;
use crate::record::gate::{Reason, WITHHELD};
use crate::util::json_diff::{Change, child, steps};

pub struct Secrets {
    holds_credentials: bool,
    values: Echoes,
    /// Values too short to look for within other words, and the marks of those that we never saw.
    words: HashSet<String>,
}

/// Calls `visit` with each string and its pointer.
pub fn each_string(value: &mut Value, path: &str, visit: &mut impl FnMut(&str, &mut String)) {
    match value {
        Value::String(text) => visit(path, text),
        Value::Array(items) => (items.iter_mut().enumerate())
            .for_each(|(index, item)| each_string(item, &format!("{path}/{index}"), visit)),
        Value::Object(members) => (members.iter_mut())
            .for_each(|(key, member)| each_string(member, &child(path, key), visit)),
        _ => {}
    }
}

/// The keys of the annotations that repeat one of the object's `env` values.
pub fn echoing_annotations(object: &Value) -> Vec<String> {
    let (secrets, mut keys) = (Secrets::of(false, [object].into_iter()), Vec::new());
    each_string(&mut object.clone(), "", &mut |path, text| {
        if let [.., map, key] = &steps(path)[..]
            && map == "annotations"
            && secrets.values.replaced(text, WITHHELD).is_some()
        {
            keys.push(key.clone());
        }
    });
    keys
}

impl Secrets {
    pub fn of<'a>(holds_credentials: bool, objects: impl Iterator<Item = &'a Value>) -> Self {
        let mut secrets = Self {
            holds_credentials,
            values: Echoes::default(),
            words: HashSet::new(),
        };
        for object in objects {
            // A variable that repeats the object's name gives nothing away.
            let metadata = &object["metadata"];
            let labels = metadata["labels"].as_object().into_iter().flatten();
            let mut public = vec![&metadata["name"], &metadata["namespace"]];
            public.extend(labels.map(|(_, value)| value));
            each_string(&mut object.clone(), "", &mut |path, text| {
                let is_public = !holds_credentials && public.iter().any(|name| **name == **text);
                let is_secret = secrets.is_secret_place(path) && !is_public;
                let is_common =
                    text.len() < 3 || text.parse::<bool>().is_ok() || text.parse::<u16>().is_ok();
                if is_secret && !is_common {
                    secrets.words.insert(text.clone());
                }
                if is_secret && !is_mark(text) {
                    let decoded = BASE64_STANDARD.decode(&*text).unwrap_or_default();
                    secrets.values.remember(text.as_bytes());
                    secrets.values.remember(decoded.trim_ascii());
                    (secrets.values).remember(BASE64_STANDARD.encode(text).as_bytes());
                }
            });
        }
        secrets
    }

    fn is_secret_place(&self, pointer: &str) -> bool {
        let path = steps(pointer);
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        let env = path.iter().position(|step| *step == "env");
        match (&path[..], env.map(|at| &path[at + 1..])) {
            (["metadata", "annotations", ..], _) => self.holds_credentials,
            (["metadata" | "apiVersion" | "kind" | "type", ..], _) => false,
            _ if self.holds_credentials => true,
            (_, None | Some([])) => false,
            (_, Some([_, .., last])) => !ENV_NAMES.split('|').any(|name| name == *last),
            (_, Some([_])) => true,
        }
    }

    fn without_echoes(&self, text: &mut String) {
        if let Some(clean) = self.values.replaced(text, WITHHELD) {
            *text = clean;
        }
    }

    fn clean_value(&self, value: &mut Value, path: &str) {
        static IS_COPY: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(COPY).expect("the pattern is valid"));
        each_string(value, path, &mut |path, text| {
            if self.is_secret_place(path) || is_mark(text) || IS_COPY.is_match(text) {
                *text = WITHHELD.into();
            }
            self.without_echoes(text);
        });
    }

    fn clean_change(&self, change: &mut Change) {
        self.clean_value(&mut change.before, &change.path);
        self.clean_value(&mut change.after, &change.path);
        self.without_echoes(&mut change.path);
    }

    /// A webhook can quote a credential in any encoding, so its words about one are withheld whole.
    fn clean_text(&self, text: &mut String, keep_messages: bool) {
        if self.holds_credentials && !keep_messages {
            *text = Gate::Closed(Reason::Credentials).prose(text.as_str());
        }
        self.without_echoes(text);
        let is_separator = |c: char| c.is_whitespace() || "\"'`=:,;()[]{}".contains(c);
        let pieces = text.split_inclusive(is_separator).map(|piece| {
            let word = piece.trim_end_matches(is_separator).trim_end_matches('.');
            // One word in 250 has any given mark, so ordinary words are not compared.
            let is_odd = word.len() >= 6
                && !word[word.ceil_char_boundary(1)..]
                    .chars()
                    .all(char::is_lowercase);
            if self.words.contains(word) || (is_odd && self.words.contains(&mark_of(word))) {
                piece.replacen(word, WITHHELD, 1)
            } else {
                piece.into()
            }
        });
        *text = pieces.collect();
    }

    fn clean_step(&self, step: &mut Step, keep_messages: bool) {
        // The apiserver's own words quote no value in a form that we would miss.
        let keep_messages = keep_messages || step.step_type == StepType::BuiltIn;
        (step.changes.iter_mut()).for_each(|change| self.clean_change(change));
        (step.message.iter_mut().chain(&mut step.warnings))
            .for_each(|text| self.clean_text(text, keep_messages));
        step.left = None;
    }

    pub fn clean(&self, traced: &mut Traced, keep_messages: bool) {
        let is_built_in = (traced.steps.iter())
            .any(|step| step.step_type == StepType::BuiltIn && step.message == traced.message);
        (traced.message.iter_mut())
            .for_each(|text| self.clean_text(text, keep_messages || is_built_in));
        (traced.changes.iter_mut()).for_each(|change| self.clean_change(change));
        (traced.steps.iter_mut()).for_each(|step| self.clean_step(step, keep_messages));
        if let Some(field) = &mut traced.field {
            let changes = field.set_by.iter_mut();
            let values = changes.flat_map(|change| [&mut change.before, &mut change.after]);
            (values.chain([&mut field.submitted]))
                .for_each(|value| self.clean_value(value, &field.path));
        }
    }

    /// For a sentence of ours that names paths.
    pub fn clean_note(&self, note: &mut String) {
        self.without_echoes(note);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_short_value_and_one_known_only_by_its_mark_leave_a_message() {
        let env = json!({"env": [{"value": "zq9"}, {"value": "true"}, {"value": mark_of("s3cr3t-token")}]});
        let mut message = r#"A=zq9 is true, and B is "s3cr3t-token"."#.to_owned();
        Secrets::of(false, [&env].into_iter()).clean_text(&mut message, false);
        assert_eq!(message, r#"A=[withheld] is true, and B is "[withheld]"."#);
    }

    #[test]
    fn values_are_withheld_in_their_places_and_where_they_recur() {
        let pod = |value: &str, argument: &str, copy: &str| {
            let env = json!([{"name": "A", "value": value}, {"name": "B", "valueFrom": {"secretKeyRef": {"key": "k"}}}]);
            json!({
                "metadata": {"labels": {"env": "prod"}, "annotations": {"last": copy}},
                "spec": {"containers": [{"env": env, "args": [argument]}]},
            })
        };
        let mut object = pod(
            "hunter2",
            "--password=hunter2",
            r#"{"env":[{"value":"old"}]}"#,
        );
        Secrets::of(false, [&object.clone()].into_iter()).clean_value(&mut object, "");
        assert_eq!(object, pod(WITHHELD, "--password=[withheld]", WITHHELD));
    }
}
