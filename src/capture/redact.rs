//! Taking secrets out of a review and its answer. The same value always becomes the same
//! placeholder, so that two answers to one redacted request can be compared.

use std::collections::BTreeSet;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use crate::admission::redact_secret_values;
use crate::util::json::Fields;

const PLACEHOLDER: &str = "REDACTED";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Shorter values, such as `true` or `8080`, occur anywhere by chance.
const SHORTEST_ECHO: usize = 6;
const MOST_ECHOES: usize = 2000;

/// A place in an object, in which `*` stands for any key or index.
#[derive(Clone, Debug)]
pub struct FieldPath(Vec<String>);

fn steps(pointer: &str) -> Vec<String> {
    pointer
        .split('/')
        .skip(1)
        .map(|step| step.replace("~1", "/").replace("~0", "~"))
        .collect()
}

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let mut path = if text.starts_with('/') {
            steps(text)
        } else {
            text.split(['.', '[', ']']).map(Into::into).collect()
        };
        path.retain(|step| !step.is_empty() && step != "$");
        for prefix in ["request", "object"] {
            path.drain(..usize::from(path.len() > 1 && path[0] == prefix));
        }
        if path.is_empty() {
            Err(
                "give a path within the object, such as /spec/token or /spec/users/*/password"
                    .into(),
            )
        } else {
            Ok(Self(path))
        }
    }
}

pub struct Redactor<'a> {
    named: &'a [FieldPath],
    kind: String,
    /// The request as it came, if it is about a Secret.
    secret_review: Option<&'a [u8]>,
    /// What was taken out, so that it is also taken out where it recurs.
    removed: BTreeSet<String>,
    pub changed: bool,
}

impl<'a> Redactor<'a> {
    pub fn new(named: &'a [FieldPath], review: &Value, bytes: &'a [u8]) -> Self {
        let kind = review.text("/request/kind/kind").to_owned();
        Self {
            named,
            secret_review: (kind == "Secret").then_some(bytes),
            kind,
            removed: BTreeSet::new(),
            changed: false,
        }
    }

    pub fn review(&mut self, review: &mut Value) {
        // Twice, so that a value is known by the time that its echo is met.
        for _ in 0..2 {
            for pointer in ["/request/object", "/request/oldObject"] {
                review
                    .pointer_mut(pointer)
                    .into_iter()
                    .for_each(|object| self.object(object));
            }
            review
                .pointer_mut("/request/objects")
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten()
                .for_each(|object| self.object(object));
        }
    }

    pub fn object(&mut self, object: &mut Value) {
        self.walk(&mut Vec::new(), object);
    }

    pub fn patch(&mut self, patch: &mut Value) {
        for operation in patch.as_array_mut().into_iter().flatten() {
            let mut path = steps(operation.text("/path"));
            if let Some(value) = operation.get_mut("value") {
                self.walk(&mut path, value);
                each_string(value, &mut |text| self.echoes(text));
            }
        }
    }

    /// Cleans text that may quote what was taken out.
    pub fn echoes(&mut self, text: &mut String) {
        let before = text.clone();
        // The longest first, since one value may hold another.
        let mut found: Vec<&String> = self
            .removed
            .iter()
            .filter(|value| text.contains(*value))
            .collect();
        found.sort_by_key(|value| std::cmp::Reverse(value.len()));
        found
            .into_iter()
            .for_each(|value| *text = text.replace(value, PLACEHOLDER));
        if let Some(review) = self.secret_review.filter(|_| !is_placeholder(text)) {
            redact_secret_values(review, &mut [text]);
            *text = text.replace("[redacted]", PLACEHOLDER);
        }
        self.changed |= *text != before;
    }

    fn walk(&mut self, path: &mut Vec<String>, value: &mut Value) {
        let is_named = |FieldPath(named): &FieldPath| {
            named.len() <= path.len()
                && named
                    .iter()
                    .zip(path.iter())
                    .all(|(want, step)| want == "*" || want == step)
        };
        let is_secret_data =
            self.kind == "Secret" && path.first().is_some_and(|first| first == "data");
        let is_sensitive = match path.as_slice() {
            [.., list, _, field] if list == "env" && field == "value" => true,
            [first, ..] => {
                is_secret_data
                    || (self.kind == "Secret" && first == "stringData")
                    || (self.kind == "PodExecOptions" && first == "command")
            }
            [] => false,
        };
        if is_sensitive || self.named.iter().any(is_named) {
            return self.blank(value, is_secret_data);
        }
        let mut descend = |step: String, inner: &mut Value| {
            path.push(step);
            self.walk(path, inner);
            path.pop();
        };
        match value {
            Value::Object(members) => members
                .iter_mut()
                .for_each(|(key, member)| descend(key.clone(), member)),
            Value::Array(items) => items
                .iter_mut()
                .enumerate()
                .for_each(|(index, item)| descend(index.to_string(), item)),
            Value::String(text) if matches!(path.as_slice(), [.., map, _] if map == "annotations") => {
                self.annotation(path.last().is_some_and(|key| key == LAST_APPLIED), text)
            }
            _ => {}
        }
    }

    /// kubectl and other tools keep a copy of the whole object in an annotation.
    fn annotation(&mut self, is_last_applied: bool, text: &mut String) {
        match serde_json::from_str::<Value>(text) {
            Ok(original @ Value::Object(_)) => {
                let mut copy = original.clone();
                self.object(&mut copy);
                if copy != original {
                    *text = copy.to_string();
                }
                if !is_last_applied {
                    self.echoes(text);
                }
            }
            _ if is_last_applied => self.blank_text(text, false),
            _ => self.echoes(text),
        }
    }

    /// Keeps the shape, so that a webhook can still decode the object.
    fn blank(&mut self, value: &mut Value, as_base64: bool) {
        match value {
            Value::Object(members) => members
                .values_mut()
                .for_each(|member| self.blank(member, as_base64)),
            Value::Array(items) => items
                .iter_mut()
                .for_each(|item| self.blank(item, as_base64)),
            Value::String(text) => self.blank_text(text, as_base64),
            Value::Number(_) => (*value, self.changed) = (0.into(), true),
            _ => {}
        }
    }

    fn blank_text(&mut self, text: &mut String, as_base64: bool) {
        if text.is_empty() || is_placeholder(text) {
            return;
        }
        let original = std::mem::replace(
            text,
            if as_base64 {
                BASE64_STANDARD.encode(PLACEHOLDER)
            } else {
                PLACEHOLDER.into()
            },
        );
        self.removed.extend(
            (original.len() >= SHORTEST_ECHO && self.removed.len() < MOST_ECHOES)
                .then_some(original),
        );
        self.changed = true;
    }
}

fn is_placeholder(text: &str) -> bool {
    text == PLACEHOLDER || text == BASE64_STANDARD.encode(PLACEHOLDER)
}

fn each_string(value: &mut Value, visit: &mut dyn FnMut(&mut String)) {
    match value {
        Value::Object(members) => members
            .values_mut()
            .for_each(|member| each_string(member, visit)),
        Value::Array(items) => items.iter_mut().for_each(|item| each_string(item, visit)),
        Value::String(text) => visit(text),
        _ => {}
    }
}
