//! Taking secrets out of a review and its answer, for a capture. The same value always becomes the
//! same placeholder, so that two answers to one redacted request can be compared.
//!
//! JSON is rewritten as it is read. A tree of it would take up to a hundred times its size.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::checksum::Checksummer;
use super::placeholder::{Placeholder, REDACTED, REDACTED_BASE64};
use crate::admission::{
    MAX_COPY_DEPTH, RawJson, ReviewSummary, is_annotation, is_json_container, withheld_values,
};
use crate::record::Outcome;
use crate::redact::{
    FieldRule, LAST_APPLIED, Visibility, WITHHELD, WithheldValues, is_compressed, shown_start,
};
use crate::util::json_pointer::JsonPointer;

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
    /// How the values that the webhook wrote get checksums, if they do.
    checksummer: Option<Checksummer>,
    from_request: WithheldValues,
    from_answer: WithheldValues,
    /// Whether an answer is read only to gather its values, so that each is known wherever it recurs.
    is_gathering: bool,
    is_in_answer: bool,
    /// Whether a patch's `test` is being read, which must still hold for the redacted object.
    is_in_test: bool,
    /// How many annotations that hold JSON surround what is being read.
    copy_depth: usize,
    /// Whether anything has been taken out.
    pub changed: bool,
}

impl<'a> Redactor<'a> {
    /// A redactor with the default rule, which writes no checksums.
    pub fn new(review: &ReviewSummary) -> Self {
        Self::with_rule(review.field_rule(), None)
    }

    pub fn with_rule(rule: FieldRule<'a>, checksummer: Option<Checksummer>) -> Self {
        Self {
            rule,
            checksummer,
            from_request: WithheldValues::default(),
            from_answer: WithheldValues::default(),
            is_gathering: false,
            is_in_test: false,
            is_in_answer: false,
            copy_depth: 0,
            changed: false,
        }
    }

    /// Learns the review's values, which are then taken out of all that follows.
    pub fn read_values(&mut self, review: &[u8]) {
        self.from_request = withheld_values(review, &self.rule);
    }

    /// The redacted review, or `None` if it is not JSON.
    pub fn review(&mut self, review: &[u8]) -> Option<String> {
        self.is_in_answer = false;
        self.read_values(review);
        self.rewrite(review, ReviewPart::Review, Vec::new())
    }

    /// The redacted patch or converted objects, or `None` if they are not JSON.
    pub fn changes(&mut self, changes: &str, outcome: Outcome) -> Option<String> {
        self.is_in_answer = true;
        let patch = RawJson::parse(changes).ok()?;
        let mut read = |is_gathering| {
            self.is_gathering = is_gathering;
            if outcome == Outcome::Converted {
                self.rewrite(changes.as_bytes(), ReviewPart::Objects, Vec::new())
            } else {
                self.patch(patch)
            }
        };
        read(true);
        read(false)
    }

    /// A message without the values that have been taken out so far.
    pub fn text(&self, text: &str) -> String {
        let text = self.from_request.redact_message(text, REDACTED);
        self.from_answer.redact_message(&text, REDACTED)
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
                let text = serde_json::to_string(&self.key(&text, &[])).ok()?;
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
                    serde_json::to_string(&self.withhold(&text, &[], Visibility::Secret)).ok()?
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

    /// Redacts a path, or a key of the map that `keys` lead to. One that equals a value does so by
    /// chance, unless the webhook wrote it about credentials.
    fn key<'t>(&mut self, key: &'t str, keys: &[String]) -> Cow<'t, str> {
        if self.is_in_answer && self.rule.shows_only_listed {
            return self.text(key).into();
        }
        // `managedFields` names an item of a list by its value, or by those of some of its fields.
        if let Some((kind @ ("k" | "v"), item)) = key.split_once(':')
            && self.rule.withholds_free_text
            && self.copy_depth < MAX_COPY_DEPTH
            && keys.iter().any(|key| key == "fieldsV1")
        {
            let mut field = Vec::new();
            if kind == "v" {
                field.extend(keys.last().map(|list| list.replacen("f:", "", 1)));
            }
            let item = self.json_text(item, field);
            return format!("{kind}:{}", item.unwrap_or(REDACTED.into())).into();
        }
        key.into()
    }

    /// Redacts the string that these keys lead to.
    fn string<'t>(&mut self, text: &'t str, keys: &[String]) -> Cow<'t, str> {
        let is_annotation = is_annotation(keys) && self.rule.visibility(keys) == Visibility::Shown;
        // In an annotation, kubectl keeps a copy of the whole object, and injectors their settings.
        if is_annotation {
            let is_json = is_json_container(text);
            if is_json
                && self.copy_depth < MAX_COPY_DEPTH
                && let Some(json) = self.json_text(text, Vec::new())
            {
                return json;
            }
            let is_unread_copy = is_compressed(text)
                || (is_json && self.copy_depth == MAX_COPY_DEPTH)
                || keys.last().is_some_and(|key| key == LAST_APPLIED);
            if is_unread_copy {
                return self.withhold(text, keys, Visibility::Secret);
            }
        }
        let may_repeat_value = is_annotation || self.is_in_answer || self.copy_depth > 0;
        match self.rule.string_visibility(keys, text) {
            Visibility::Shown if may_repeat_value => self.without_repeated_values(text),
            Visibility::Shown => text.into(),
            // A webhook could not decode a placeholder as a time.
            Visibility::Unlisted if is_time(text) => text.into(),
            visibility => self.withhold(text, keys, visibility),
        }
    }

    /// Redacts the number that these keys lead to. `None` if it may be shown.
    fn number(&mut self, number: impl ToString, keys: &[String]) -> Option<serde_json::Value> {
        let visibility = self.rule.number_visibility(keys);
        if visibility == Visibility::Shown {
            return None;
        }
        self.changed = true;
        // Only a request is sent again, and so must keep its types.
        if self.rule.withholds_free_text && self.checksummer_for(visibility).is_some() {
            return Some(self.withhold(&number.to_string(), keys, visibility).into());
        }
        Some(0.into())
    }

    /// A string that may be shown, or its placeholder if it holds a value that may not.
    fn without_repeated_values<'t>(&mut self, text: &'t str) -> Cow<'t, str> {
        if self.is_gathering || self.from_request.is_shown(text) {
            return text.into();
        }
        if !self.rule.withholds_free_text {
            // Versions 1 and 2 of the format kept the text around the value.
            let masked = self.from_answer.mask(text, REDACTED);
            return masked.map_or(text.into(), Cow::Owned);
        }
        if self.from_request.are_in(text) || self.from_answer.are_in(text) {
            return self.placeholder(text, Visibility::Unlisted).into();
        }
        text.into()
    }

    /// Redacts JSON that a string holds. With nothing to take out, it stays as it was written.
    fn json_text<'t>(&mut self, text: &'t str, keys: Vec<String>) -> Option<Cow<'t, str>> {
        let changed_before = std::mem::take(&mut self.changed);
        self.copy_depth += 1;
        let copy = self.rewrite(text.as_bytes(), ReviewPart::Object, keys);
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

    /// Gives the placeholder for a value that may not be shown, and remembers the value.
    fn withhold<'t>(
        &mut self,
        text: &'t str,
        keys: &[String],
        visibility: Visibility,
    ) -> Cow<'t, str> {
        if matches!(text, "" | WITHHELD) {
            return text.into();
        }
        if self.is_gathering && !self.from_request.is_shown(text) {
            self.from_answer.add(keys, text, visibility);
        }
        self.placeholder(text, visibility).into()
    }

    fn placeholder(&mut self, text: &str, visibility: Visibility) -> String {
        let is_free_text = visibility == Visibility::Unlisted && !self.rule.shows_only_listed;
        let start = if is_free_text { shown_start(text) } else { "" };
        let placeholder = match self.checksummer_for(visibility) {
            // The request's values stay out of one checksum, since a replay sends placeholders.
            Some(checksummer) => {
                let masked = if self.from_request.is_value(text) {
                    Some(REDACTED.into())
                } else {
                    self.from_request.mask(text, REDACTED)
                };
                let masked = masked.as_deref().unwrap_or(text);
                format!("{start}{}", Placeholder::of(text, masked, checksummer))
            }
            None if text == REDACTED => text.into(),
            None if visibility == Visibility::SecretBase64 => REDACTED_BASE64.into(),
            None => format!("{start}{REDACTED}"),
        };
        self.changed |= placeholder != text;
        placeholder
    }

    /// How the value that is being read gets a checksum. Credentials and named fields get none.
    fn checksummer_for(&self, visibility: Visibility) -> Option<&Checksummer> {
        let is_compared = matches!(visibility, Visibility::EnvValue | Visibility::Unlisted)
            && !self.rule.shows_only_listed
            && (self.rule.withholds_free_text || self.copy_depth == 0);
        let is_set_by_webhook = self.is_in_answer && !self.is_in_test;
        if is_compared && is_set_by_webhook {
            self.checksummer.as_ref()
        } else {
            None
        }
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
    UserInfo,
    /// A conversion's list of objects.
    Objects,
    /// An object or the user's extras, or anything in them.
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

    fn number<E: serde::de::Error>(
        mut self,
        number: impl Serialize + ToString + Copy,
    ) -> Result<(), E> {
        if self.part == ReviewPart::Object
            && let Some(placeholder) = self.redactor.number(number, self.keys)
        {
            return self.write(placeholder);
        }
        self.write(number)
    }

    /// Reads the member or item with this key or index.
    fn descend<T>(&mut self, key: String, read: impl FnOnce(Rewriter<'_, 'a>) -> T) -> T {
        let depth = self.keys.len();
        let part = match (self.part, key.as_str()) {
            (ReviewPart::Review, "request") => ReviewPart::Request,
            (ReviewPart::Request, "objects") => ReviewPart::Objects,
            (ReviewPart::Request, "object" | "oldObject") => ReviewPart::Object,
            (ReviewPart::Request, "userInfo") => ReviewPart::UserInfo,
            // An authenticator may put a token among the user's extras.
            (ReviewPart::UserInfo, "extra") => ReviewPart::Object,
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
            let name = self.redactor.key(&key, self.keys);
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

    /// The redacted object, and the redacted value that a patch adds at the path.
    fn redacted(kind: &str, object: Value, path: &str, value: &str) -> (Value, Value) {
        let request = json!({"kind": {"kind": kind}, "object": object});
        let review = json!({
            "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request,
        });
        let review = review.to_string();
        let rule = ReviewScanner::read(review.as_bytes()).field_rule();
        let mut redactor = Redactor::with_rule(rule, Some(Checksummer::KeyMissing));
        let review = redactor.review(review.as_bytes()).unwrap();
        let patch = json!([{"op": "add", "path": path, "value": value}]);
        let patch = redactor.changes(&patch.to_string(), Outcome::Patched);
        let parsed = |json: &str| serde_json::from_str::<Value>(json).unwrap();
        (
            parsed(&review)["request"]["object"].take(),
            parsed(&patch.unwrap())[0]["value"].take(),
        )
    }

    #[test]
    fn a_listed_field_that_holds_a_value_in_base64_goes_whole() {
        let object = json!({"spec": {"env": {"PASSWORD": "hunter2xy"}}});
        let (_, value) = redacted("Widget", object, "/name", "x/aHVudGVyMnh5");
        assert_eq!(value, "REDACTED:?+1=?");
    }

    #[test]
    fn a_value_at_a_malformed_path_is_redacted() {
        assert_eq!(redacted("Widget", json!({}), "/name", "web").1, "web");
        assert_eq!(redacted("Widget", json!({}), "/name~", "web").1, REDACTED);
    }

    #[test]
    fn values_in_the_keys_of_managed_fields_and_numbers_named_secret_are_redacted() {
        let object = |word: &str, pin: u32| {
            let fields = json!({
                "f:words": {format!("v:\"{word}\""): {}}, "f:env": {r#"k:{"name":"web"}"#: {}},
            });
            json!({
                "metadata": {"managedFields": [{"manager": "helm", "fieldsV1": fields}]},
                "spec": {"words": [word], "pin": pin, "maxTokens": 4096},
            })
        };
        let (left, _) = redacted("Widget", object("swordfish", 4938), "/a", "");
        assert_eq!(left, object(REDACTED, 0));
    }

    #[test]
    fn a_schema_stays_whole_under_a_property_named_env() {
        let env = json!({"type": "array", "maxItems": 5, "description": "The variables."});
        let schema = json!({"openAPIV3Schema": {"properties": {"env": env}}});
        let crd = json!({"spec": {"versions": [{"schema": schema}]}});
        assert_eq!(
            redacted("CustomResourceDefinition", crd.clone(), "/a", "").0,
            crd
        );
    }
}
