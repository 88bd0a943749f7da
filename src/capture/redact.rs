//! Taking secrets out of a review and its answer. The same value always becomes the same
//! placeholder, so that two answers to one redacted request can be compared.
//!
//! JSON is rewritten as it is read. A tree of it would take up to a hundred times its size.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::echoes::{Echoes, SHORTEST};
use super::marks::{Mark, PLACEHOLDER, PLACEHOLDER_AS_BASE64};
use super::rules::{EnvValues, FieldPath, Rule, Rules};
use crate::admission::{Json, Review};
use crate::record::Outcome;
use crate::record::gate::WITHHELD;
use crate::util::json_diff::steps;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// How gzip and zip start in base64. Rancher and others keep a copy of the object in that form.
const PACKED: [&str; 2] = ["H4sI", "UEsDB"];
/// A copy of the object may hold an earlier copy. Deeper ones are blanked unread.
const DEEPEST_COPY: usize = 3;

pub struct Redactor<'a> {
    rules: Rules<'a>,
    /// What was taken out, so that it is also taken out where it recurs.
    removed: Echoes,
    /// What was too short for that, and is known only as a whole value.
    removed_short: HashSet<Box<str>>,
    /// For the `env` values of the answer.
    marks: HashMap<Box<str>, Mark>,
    pass: Pass,
    is_in_answer: bool,
    /// A patch's `test` must still hold for the redacted object.
    is_in_test: bool,
    copy_depth: usize,
    pub changed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// Over an answer, while only the request's values are known.
    Marking,
    /// So that each value is known when its echo is met.
    Gathering,
    Writing,
}

impl<'a> Redactor<'a> {
    pub fn new(named: &'a [FieldPath], review: &Review) -> Self {
        Self {
            rules: Rules {
                named,
                kind: review.request.kind.clone().unwrap_or_default(),
                only_known_safe: review.reason_to_withhold().is_some(),
                env_values: EnvValues::Redacted,
            },
            removed: Echoes::default(),
            removed_short: HashSet::new(),
            marks: HashMap::new(),
            pass: Pass::Writing,
            is_in_test: false,
            is_in_answer: false,
            copy_depth: 0,
            changed: false,
        }
    }

    /// Nothing in an object that holds credentials is kept, or gets a checksum.
    pub fn with_env(mut self, env_values: EnvValues) -> Self {
        if !self.rules.only_known_safe {
            self.rules.env_values = env_values;
        }
        self
    }

    /// Takes out only the places that are known to be secret. Nothing that it gives may be stored.
    pub fn for_comparing(mut self) -> Self {
        self.rules.only_known_safe = false;
        self
    }

    /// `None` if the review is not JSON.
    pub fn review(&mut self, review: &[u8]) -> Option<String> {
        self.is_in_answer = false;
        let read = |redactor: &mut Self| redactor.rewrite(review, Place::Review, Vec::new());
        self.write_after(&[Pass::Gathering], read)
    }

    /// A patch, or converted objects.
    pub fn changes(&mut self, changes: &str, outcome: Outcome) -> Option<String> {
        self.is_in_answer = true;
        let patch = Json::parse(changes).ok()?;
        self.write_after(
            &[Pass::Marking, Pass::Gathering],
            |redactor| match outcome {
                Outcome::Converted => {
                    redactor.rewrite(changes.as_bytes(), Place::Objects, Vec::new())
                }
                _ => redactor.patch(patch),
            },
        )
    }

    /// Cleans text that may quote what was taken out.
    pub fn without_echoes<'t>(&mut self, text: &'t str) -> Cow<'t, str> {
        if self.pass != Pass::Writing {
            return text.into();
        }
        let replaced = self.removed.replaced(text, PLACEHOLDER);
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
        self.pass = Pass::Writing;
        is_json.then(|| read(self))?
    }

    fn patch(&mut self, patch: Json<'_>) -> Option<String> {
        let operations = patch.items().map(|operation| self.operation(operation));
        let operations: Option<Vec<_>> = operations.collect();
        Some(format!("[{}]", operations?.join(",")))
    }

    fn operation(&mut self, operation: Json<'_>) -> Option<String> {
        self.is_in_test = operation.get("op").string().as_deref() == Some("test");
        let mut members = Vec::new();
        for key in ["op", "path", "from"] {
            if let Some(text) = operation.get(key).string() {
                let text = serde_json::to_string(&self.name(&text)).ok()?;
                members.push(format!("\"{key}\":{text}"));
            }
        }
        let mut value = None;
        operation.each_member(|key, member| value = (key == "value").then_some(member).or(value));
        if let Some(value) = value {
            let path = steps(&operation.get("path").string().unwrap_or_default());
            let rule = (1..=path.len()).fold(self.rules.at_root(), |around, depth| {
                self.rules.at(&path[..depth], around)
            });
            let value = self.rewrite(value.text().as_bytes(), Place::Object(rule), path)?;
            members.push(format!("\"value\":{value}"));
        }
        Some(format!("{{{}}}", members.join(",")))
    }

    fn rewrite(&mut self, json: &[u8], place: Place, mut path: Vec<String>) -> Option<String> {
        let (mut out, mut reader) = (Vec::new(), serde_json::Deserializer::from_slice(json));
        let rewriter = Rewriter {
            redactor: self,
            out: &mut out,
            path: &mut path,
            place,
        };
        rewriter.deserialize(&mut reader).ok()?;
        reader.end().ok()?;
        String::from_utf8(out).ok()
    }

    /// A key or a path. In other objects than credentials, one that equals a value does so by chance.
    fn name<'t>(&mut self, name: &'t str) -> Cow<'t, str> {
        if self.is_in_answer && self.rules.only_known_safe {
            self.without_echoes(name)
        } else {
            name.into()
        }
    }

    fn string<'t>(&mut self, text: &'t str, path: &[String], rule: Rule) -> Cow<'t, str> {
        match (rule, path) {
            (Rule::Keep, [.., map, key]) if map == "annotations" => self.annotation(key, text),
            (Rule::Keep, _) if self.is_in_answer => self.without_echoes(text),
            (Rule::Keep, _) => text.into(),
            // A webhook could not decode a placeholder as a time.
            (Rule::Doubt, _) if is_time(text) => text.into(),
            (Rule::Checksum, _)
                if self.is_in_answer && !self.is_in_test && self.copy_depth == 0 =>
            {
                self.written_env(text)
            }
            _ => self.blank(text, rule).into(),
        }
    }

    /// The request's values stay out of the checksum, since a replay sends placeholders for them.
    fn written_env<'t>(&mut self, text: &'t str) -> Cow<'t, str> {
        if self.pass == Pass::Marking && !matches!(text, "" | WITHHELD) {
            let masked = self.removed.replaced(text, PLACEHOLDER);
            let mark = if self.removed_short.contains(text) {
                Mark::Copy
            } else {
                Mark::of(masked.as_deref().unwrap_or(text))
            };
            self.marks.insert(text.into(), mark);
        }
        let blank = self.blank(text, Rule::Blank);
        let mark = self.marks.get(text);
        mark.map_or(blank.into(), |mark| mark.to_string().into())
    }

    /// kubectl and other tools keep a copy of the whole object in an annotation.
    fn annotation<'t>(&mut self, key: &str, text: &'t str) -> Cow<'t, str> {
        let is_object = text.trim_start().starts_with('{');
        let is_unreadable = PACKED.iter().any(|start| text.starts_with(start))
            || (is_object && self.copy_depth == DEEPEST_COPY);
        if is_unreadable {
            return self.blank(text, Rule::Blank).into();
        }
        match is_object.then(|| self.copy(text)).flatten() {
            Some(copy) if key == LAST_APPLIED => copy,
            Some(copy) => self.without_echoes(&copy).into_owned().into(),
            None if key == LAST_APPLIED => self.blank(text, Rule::Blank).into(),
            None => self.without_echoes(text),
        }
    }

    /// A copy with nothing to take out stays as it was written.
    fn copy<'t>(&mut self, text: &'t str) -> Option<Cow<'t, str>> {
        let changed_before = std::mem::take(&mut self.changed);
        self.copy_depth += 1;
        let root = Place::Object(self.rules.at_root());
        let copy = self.rewrite(text.as_bytes(), root, Vec::new());
        self.copy_depth -= 1;
        let copy = copy.map(|copy| {
            if self.changed {
                copy.into()
            } else {
                text.into()
            }
        });
        self.changed |= changed_before;
        copy
    }

    fn blank<'t>(&mut self, text: &'t str, rule: Rule) -> &'t str {
        if matches!(text, "" | PLACEHOLDER | PLACEHOLDER_AS_BASE64 | WITHHELD) {
            return text;
        }
        self.changed = true;
        let is_base64 = rule == Rule::BlankAsBase64;
        if self.pass == Pass::Gathering {
            self.removed.remember(text.as_bytes());
            // A switch is no secret, and many variables share one by chance.
            if (2..SHORTEST).contains(&text.len()) && text.parse::<bool>().is_err() {
                self.removed_short.insert(text.into());
            }
            if is_base64 && let Ok(plain) = BASE64_STANDARD.decode(text) {
                self.removed.remember(plain.trim_ascii());
            }
        }
        if is_base64 {
            PLACEHOLDER_AS_BASE64
        } else {
            PLACEHOLDER
        }
    }
}

/// In the one form that Kubernetes writes, which has no room for anything else.
fn is_time(text: &str) -> bool {
    text.len() == "2006-01-02T15:04:05Z".len() && text.parse::<jiff::Timestamp>().is_ok()
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Review,
    Request,
    Objects,
    /// The rest of the review: who asked for what.
    Envelope,
    Object(Rule),
}

/// Writes the value that it reads to `out`, redacted.
struct Rewriter<'r, 'a> {
    redactor: &'r mut Redactor<'a>,
    out: &'r mut Vec<u8>,
    /// Within the object.
    path: &'r mut Vec<String>,
    place: Place,
}

impl<'a> Rewriter<'_, 'a> {
    fn write<E: serde::de::Error>(&mut self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut *self.out, &value).map_err(E::custom)
    }

    fn number<E: serde::de::Error>(mut self, number: impl Serialize) -> Result<(), E> {
        if matches!(self.place, Place::Object(rule) if rule != Rule::Keep) {
            self.redactor.changed = true;
            return self.write(0);
        }
        self.write(number)
    }

    /// Reads the member or item at `step`.
    fn descend<T>(&mut self, step: String, read: impl FnOnce(Rewriter<'_, 'a>) -> T) -> T {
        let (depth, root) = (self.path.len(), self.redactor.rules.at_root());
        let place = match (self.place, step.as_str()) {
            (Place::Review, "request") => Place::Request,
            (Place::Request, "objects") => Place::Objects,
            (Place::Request, "object" | "oldObject") | (Place::Objects, _) => Place::Object(root),
            (Place::Object(around), _) => {
                self.path.push(step);
                Place::Object(self.redactor.rules.at(self.path, around))
            }
            _ => Place::Envelope,
        };
        let result = read(Rewriter {
            redactor: self.redactor,
            out: self.out,
            path: self.path,
            place,
        });
        self.path.truncate(depth);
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
        if self.place == Place::Object(Rule::Drop) {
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
        let text = match self.place {
            Place::Object(rule) => self.redactor.string(text, self.path, rule),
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
            let name = self.redactor.name(&key);
            self.write::<A::Error>(name)?;
            self.out.push(b':');
            self.descend(key, |member| members.next_value_seed(member))?;
            self.out.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}
