//! Taking secrets out of a review and its answer, for a capture. The same value always becomes the
//! same placeholder, so that two answers to one redacted request can be compared.
//!
//! JSON is rewritten as it is read. A tree of it would take up to a hundred times its size.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::placeholder::{Placeholder, REDACTED, REDACTED_BASE64};
use crate::admission::{RawJson, ReviewSummary};
use crate::record::Outcome;
use crate::redact::{FieldRule, LAST_APPLIED, ValueMatcher, Visibility, WITHHELD, is_compressed};
use crate::util::json_pointer::{JsonPointer, PointerPattern};

/// How many copies of the object may be nested in annotations. A deeper one is redacted unread.
const MAX_COPY_DEPTH: usize = 3;

/// What a capture holds of `env` values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EnvValues {
    /// Nothing, as in version 1.
    #[default]
    Redacted,
    /// A checksum of each that the webhook wrote.
    Checksums,
    /// The values themselves.
    Kept,
}

/// Redacts one review and then its answer, and remembers the values that it took out.
pub struct Redactor<'a> {
    rule: FieldRule<'a>,
    writes_checksums: bool,
    /// The values that were taken out, so that they are also taken out where they recur.
    removed: ValueMatcher,
    /// The placeholder for each `env` value of the answer.
    env_placeholders: HashMap<Box<str>, Placeholder>,
    pass: Pass,
    is_in_answer: bool,
    /// Whether a patch's `test` is being read, which must still hold for the redacted object.
    is_in_test: bool,
    /// How many annotations that hold a copy of the object surround what is being read.
    copy_depth: usize,
    /// Whether anything has been taken out.
    pub changed: bool,
}

/// One reading of a document. Only the output of the last is kept.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// Works out the checksums of an answer, while only the request's values are known.
    Checksums,
    /// Collects the secret values, so that each is known wherever it recurs.
    Collect,
    Write,
}

impl<'a> Redactor<'a> {
    /// A redactor with the default rule, which keeps nothing of `env` values.
    pub fn new(review: &ReviewSummary) -> Self {
        Self::with_options(review, &[], EnvValues::Redacted)
    }

    pub fn with_options(
        review: &ReviewSummary,
        also_secret: &'a [PointerPattern],
        env_values: EnvValues,
    ) -> Self {
        Self {
            rule: FieldRule {
                also_secret,
                shows_env: env_values == EnvValues::Kept,
                ..review.field_rule()
            },
            writes_checksums: env_values == EnvValues::Checksums,
            removed: ValueMatcher::default(),
            env_placeholders: HashMap::new(),
            pass: Pass::Write,
            is_in_test: false,
            is_in_answer: false,
            copy_depth: 0,
            changed: false,
        }
    }

    /// The redacted review, or `None` if it is not JSON.
    pub fn review(&mut self, review: &[u8]) -> Option<String> {
        self.is_in_answer = false;
        self.write_after(&[Pass::Collect], |redactor| {
            redactor.rewrite(review, ReviewPart::Review, Vec::new())
        })
    }

    /// The redacted patch or converted objects, or `None` if they are not JSON.
    pub fn changes(&mut self, changes: &str, outcome: Outcome) -> Option<String> {
        self.is_in_answer = true;
        let patch = RawJson::parse(changes).ok()?;
        self.write_after(&[Pass::Checksums, Pass::Collect], |redactor| {
            if outcome == Outcome::Converted {
                redactor.rewrite(changes.as_bytes(), ReviewPart::Objects, Vec::new())
            } else {
                redactor.patch(patch)
            }
        })
    }

    /// The text without the values that have been taken out so far.
    pub fn text<'t>(&mut self, text: &'t str) -> Cow<'t, str> {
        if self.pass != Pass::Write {
            return text.into();
        }
        let replaced = self.removed.replace(text, REDACTED);
        self.changed |= replaced.is_some();
        replaced.map_or(text.into(), Cow::Owned)
    }

    fn write_after(
        &mut self,
        passes: &[Pass],
        read: impl Fn(&mut Self) -> Option<String>,
    ) -> Option<String> {
        let is_json = passes.iter().all(|pass| {
            self.pass = *pass;
            read(self).is_some()
        });
        self.pass = Pass::Write;
        if is_json { read(self) } else { None }
    }

    fn patch(&mut self, patch: RawJson<'_>) -> Option<String> {
        let operations = patch.items().map(|operation| self.operation(operation));
        let operations: Option<Vec<_>> = operations.collect();
        Some(format!("[{}]", operations?.join(",")))
    }

    fn operation(&mut self, operation: RawJson<'_>) -> Option<String> {
        self.is_in_test = operation.get("op").string().as_deref() == Some("test");
        let mut members = Vec::new();
        for key in ["op", "path", "from"] {
            if let Some(text) = operation.get(key).string() {
                let text = serde_json::to_string(&self.key(&text)).ok()?;
                members.push(format!("\"{key}\":{text}"));
            }
        }
        if let Some((_, value)) = operation.members().filter(|(key, _)| key == "value").last() {
            let path = operation.get("path").string().unwrap_or_default();
            let value = match path.parse::<JsonPointer>() {
                Ok(path) => {
                    self.rewrite(value.text().as_bytes(), ReviewPart::Object, path.keys())?
                }
                // The apiserver accepts some such paths, and we cannot tell where they lead.
                Err(_) => {
                    let text = value.string().unwrap_or(value.text().into());
                    serde_json::to_string(self.replace(&text, REDACTED)).ok()?
                }
            };
            members.push(format!("\"value\":{value}"));
        }
        Some(format!("{{{}}}", members.join(",")))
    }

    fn rewrite(&mut self, json: &[u8], part: ReviewPart, mut keys: Vec<String>) -> Option<String> {
        let mut out = Vec::new();
        let mut reader = serde_json::Deserializer::from_slice(json);
        let rewriter = Rewriter {
            redactor: self,
            out: &mut out,
            keys: &mut keys,
            part,
        };
        rewriter.deserialize(&mut reader).ok()?;
        reader.end().ok()?;
        String::from_utf8(out).ok()
    }

    /// Redacts a key or a path. One that equals a value does so by chance, unless the webhook wrote
    /// it about credentials.
    fn key<'t>(&mut self, key: &'t str) -> Cow<'t, str> {
        if self.is_in_answer && self.rule.shows_only_listed {
            self.text(key)
        } else {
            key.into()
        }
    }

    /// Redacts the string that these keys lead to.
    fn string<'t>(&mut self, text: &'t str, keys: &[String]) -> Cow<'t, str> {
        let is_set_by_webhook = self.is_in_answer && !self.is_in_test && self.copy_depth == 0;
        match (self.rule.visibility(keys), keys) {
            (Visibility::Shown, [.., map, key]) if map == "annotations" => {
                self.annotation(key, text)
            }
            (Visibility::Shown, _) if self.is_in_answer => self.text(text),
            (Visibility::Shown, _) => text.into(),
            // A webhook could not decode a placeholder as a time.
            (Visibility::Unlisted, _) if is_time(text) => text.into(),
            (Visibility::EnvValue, _) if self.writes_checksums && is_set_by_webhook => {
                self.env_value_with_checksum(text)
            }
            (Visibility::SecretBase64, _) => self.replace(text, REDACTED_BASE64).into(),
            _ => self.replace(text, REDACTED).into(),
        }
    }

    /// The request's values stay out of the checksum, since a replay sends placeholders for them.
    fn env_value_with_checksum<'t>(&mut self, text: &'t str) -> Cow<'t, str> {
        if self.pass == Pass::Checksums && !matches!(text, "" | WITHHELD) {
            let placeholder = if self.removed.is_short_value(text) {
                Placeholder::Copy
            } else {
                let masked = self.removed.replace(text, REDACTED);
                Placeholder::of(masked.as_deref().unwrap_or(text))
            };
            self.env_placeholders.insert(text.into(), placeholder);
        }
        let plain = self.replace(text, REDACTED);
        match self.env_placeholders.get(text) {
            Some(placeholder) => placeholder.to_string().into(),
            None => plain.into(),
        }
    }

    /// Redacts an annotation, in which kubectl and other tools keep a copy of the whole object.
    fn annotation<'t>(&mut self, key: &str, text: &'t str) -> Cow<'t, str> {
        let is_object = text.trim_start().starts_with('{');
        if is_compressed(text) || (is_object && self.copy_depth == MAX_COPY_DEPTH) {
            return self.replace(text, REDACTED).into();
        }
        let copy = if is_object {
            self.object_copy(text)
        } else {
            None
        };
        match copy {
            Some(copy) if key == LAST_APPLIED => copy,
            Some(copy) => self.text(&copy).into_owned().into(),
            None if key == LAST_APPLIED => self.replace(text, REDACTED).into(),
            None => self.text(text),
        }
    }

    /// Redacts a copy of the object. One with nothing to take out stays as it was written.
    fn object_copy<'t>(&mut self, text: &'t str) -> Option<Cow<'t, str>> {
        let changed_before = std::mem::take(&mut self.changed);
        self.copy_depth += 1;
        let copy = self.rewrite(text.as_bytes(), ReviewPart::Object, Vec::new());
        self.copy_depth -= 1;
        let is_copy_changed = self.changed;
        self.changed |= changed_before;
        let copy = copy?;
        Some(if is_copy_changed {
            copy.into()
        } else {
            text.into()
        })
    }

    /// Gives the placeholder for a whole value, and remembers the value.
    fn replace<'t>(&mut self, text: &'t str, placeholder: &'static str) -> &'t str {
        if matches!(text, "" | REDACTED | REDACTED_BASE64 | WITHHELD) {
            return text;
        }
        self.changed = true;
        if self.pass == Pass::Collect {
            self.removed.add(text);
        }
        placeholder
    }
}

/// Whether the text is a time in the one form that Kubernetes writes, which has no room for more.
fn is_time(text: &str) -> bool {
    text.len() == "2006-01-02T15:04:05Z".len() && text.parse::<jiff::Timestamp>().is_ok()
}

/// The part of a review that a JSON value is.
#[derive(Clone, Copy, PartialEq)]
enum ReviewPart {
    Review,
    Request,
    /// A conversion's list of objects.
    Objects,
    /// An object, or anything in one.
    Object,
    /// The rest of the review: who asked for what.
    Other,
}

/// A serde visitor that writes the value that it reads to `out`, redacted.
struct Rewriter<'r, 'a> {
    redactor: &'r mut Redactor<'a>,
    out: &'r mut Vec<u8>,
    /// The keys that lead to the value, from the top of its object.
    keys: &'r mut Vec<String>,
    part: ReviewPart,
}

impl<'a> Rewriter<'_, 'a> {
    fn visibility(&self) -> Visibility {
        match self.part {
            ReviewPart::Object => self.redactor.rule.visibility(self.keys),
            _ => Visibility::Shown,
        }
    }

    fn write<E: serde::de::Error>(&mut self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut *self.out, &value).map_err(E::custom)
    }

    fn number<E: serde::de::Error>(mut self, number: impl Serialize) -> Result<(), E> {
        if self.visibility() == Visibility::Shown {
            return self.write(number);
        }
        self.redactor.changed = true;
        self.write(0)
    }

    /// Reads the member or item with this key or index.
    fn descend<T>(&mut self, key: String, read: impl FnOnce(Rewriter<'_, 'a>) -> T) -> T {
        let depth = self.keys.len();
        let part = match (self.part, key.as_str()) {
            (ReviewPart::Review, "request") => ReviewPart::Request,
            (ReviewPart::Request, "objects") => ReviewPart::Objects,
            (ReviewPart::Request, "object" | "oldObject") => ReviewPart::Object,
            (ReviewPart::Objects, _) => ReviewPart::Object,
            (ReviewPart::Object, _) => {
                self.keys.push(key);
                ReviewPart::Object
            }
            _ => ReviewPart::Other,
        };
        let result = read(Rewriter {
            redactor: self.redactor,
            out: self.out,
            keys: self.keys,
            part,
        });
        self.keys.truncate(depth);
        result
    }

    fn close(self, bracket: u8) {
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for Rewriter<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, reader: D) -> Result<(), D::Error> {
        if self.visibility() == Visibility::UnlistedWithKeys {
            reader.deserialize_ignored_any(IgnoredAny)?;
            self.redactor.changed = true;
            return self.write(());
        }
        reader.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Rewriter<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: serde::de::Error>(mut self) -> Result<(), E> {
        self.write(())
    }

    fn visit_bool<E: serde::de::Error>(mut self, flag: bool) -> Result<(), E> {
        self.write(flag)
    }

    fn visit_u64<E: serde::de::Error>(self, number: u64) -> Result<(), E> {
        self.number(number)
    }

    fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<(), E> {
        self.number(number)
    }

    fn visit_f64<E: serde::de::Error>(self, number: f64) -> Result<(), E> {
        self.number(number)
    }

    fn visit_str<E: serde::de::Error>(mut self, text: &str) -> Result<(), E> {
        let text = match self.part {
            ReviewPart::Object => self.redactor.string(text, self.keys),
            _ => text.into(),
        };
        self.write(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        self.out.push(b'[');
        for index in 0_usize.. {
            match self.descend(index.to_string(), |item| items.next_element_seed(item))? {
                Some(()) => self.out.push(b','),
                None => break,
            }
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        self.out.push(b'{');
        while let Some(key) = members.next_key::<String>()? {
            let name = self.redactor.key(&key);
            self.write::<A::Error>(name)?;
            self.out.push(b':');
            self.descend(key, |member| members.next_value_seed(member))?;
            self.out.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::admission::ReviewScanner;

    fn redacted_value(object: Value, path: &str, value: &str) -> Value {
        let request = json!({"kind": {"kind": "Widget"}, "object": object});
        let review = json!({
            "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request,
        });
        let review = review.to_string();
        let summary = ReviewScanner::read(review.as_bytes());
        let mut redactor = Redactor::with_options(&summary, &[], EnvValues::Checksums);
        redactor.review(review.as_bytes()).unwrap();
        let patch = json!([{"op": "add", "path": path, "value": value}]);
        let patch = redactor.changes(&patch.to_string(), Outcome::Patched);
        serde_json::from_str::<Value>(&patch.unwrap()).unwrap()[0]["value"].take()
    }

    #[test]
    fn a_value_from_a_map_of_variables_is_found_in_base64() {
        let object = json!({"spec": {"env": {"PASSWORD": "hunter2"}}});
        assert_eq!(redacted_value(object, "/a", "x aHVudGVyMg=="), "x REDACTED");
    }

    #[test]
    fn a_value_at_a_malformed_path_is_redacted() {
        assert_eq!(redacted_value(json!({}), "/a", "text"), "text");
        assert_eq!(redacted_value(json!({}), "/a~", "text"), REDACTED);
    }
}
