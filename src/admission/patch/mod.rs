//! A JSON Patch, and what becomes of an object under it.

mod apply;
#[cfg(test)]
mod tests;

use std::iter::from_fn;

use serde_json::Value;

use super::go_json::{Cursor, RawJson};
use super::verdict::MAX_PATCH_STEPS;
use crate::record::gate::WebhookText;
use crate::record::{Detail, MAX_NAME};
use crate::util::text::capped;
pub use apply::{NOT_JSON, Unapplied};
use apply::{Node, Run};

pub struct Patch<'a> {
    /// Those that a record lists. The rest are read as they are applied, since there may be millions.
    first: Vec<Step<'a>>,
    rest: Cursor<'a>,
}

/// One operation. Of a repeated key the last counts, and what is absent is null.
#[derive(Clone, Copy)]
struct Step<'a> {
    op: RawJson<'a>,
    path: RawJson<'a>,
    from: RawJson<'a>,
    value: RawJson<'a>,
}

impl<'a> Step<'a> {
    /// Takes the next item, unless it is neither an object nor null.
    fn read(items: &mut Cursor<'a>) -> Option<Self> {
        let [mut op, mut path, mut from, mut value] = [RawJson::NULL; 4];
        if items.pass('{') {
            while !items.pass('}') {
                let (key, member) = (items.next()?.string()?, items.next()?);
                match &*key {
                    "op" => op = member,
                    "path" => path = member,
                    "from" => from = member,
                    "value" => value = member,
                    _ => {}
                }
            }
        } else if items.0.starts_with("null") {
            items.next();
        } else {
            return None;
        }
        Some(Self {
            op,
            path,
            from,
            value,
        })
    }

    fn op_and_path(&self) -> (WebhookText, WebhookText) {
        let text =
            |json: RawJson<'_>| capped(&json.string().unwrap_or_default(), 2 * MAX_NAME).into();
        (text(self.op), text(self.path))
    }
}

impl<'a> Patch<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let json =
            RawJson::parse(text).map_err(|why| format!("the decoded patch is not JSON: {why}"))?;
        let mut rest = json.items();
        let first = from_fn(|| Step::read(&mut rest)).take(MAX_PATCH_STEPS);
        let first = first.collect();
        let well_formed = (json.is_array() || json.is_null())
            && rest.clone().all(|step| step.is_object() || step.is_null());
        well_formed
            .then_some(Self { first, rest })
            .ok_or_else(|| "the decoded patch is not an array of operations".into())
    }

    /// The `op` and `path` of those that a record lists.
    pub fn steps(&self) -> Vec<(WebhookText, WebhookText)> {
        self.first.iter().map(Step::op_and_path).collect()
    }

    pub fn apply(&self, mut object: Cursor<'a>) -> Result<Node<'a>, Unapplied> {
        let mut run = Run::default();
        let paths = self
            .first
            .iter()
            .map(|step| step.path.text().trim_matches('"'));
        let mut root = run.begin(&mut object, paths)?;
        let mut rest = self.rest.clone();
        let steps = self.first.iter().copied();
        let steps = steps.chain(from_fn(|| Step::read(&mut rest)));
        for (number, step) in (1..).zip(steps) {
            run.step(&mut root, &step).map_err(|error| match error {
                Unapplied::Fails(why) => {
                    let (op, path) = step.op_and_path();
                    let detail = Detail::from(format!("operation {number} of the patch, "))
                        .prose(op)
                        .then(" ")
                        .pointer(path)
                        .then(", ");
                    Unapplied::Fails(detail.then(why))
                }
                skipped => skipped,
            })?;
        }
        run.end(root)
    }
}

/// The object as the apiserver would have it after the patch.
pub fn patched_object(object: &Value, patch: &Value) -> Option<Value> {
    fn value_of(node: Node<'_>) -> Option<Value> {
        match node {
            Node::Closed(json) => serde_json::from_str(json.text()).ok(),
            Node::Object(members) => members
                .into_iter()
                .map(|(key, member)| Some((key.into_owned(), value_of(member)?)))
                .collect(),
            Node::Array(items) => items.into_iter().map(value_of).collect(),
        }
    }
    let (object, patch) = (object.to_string(), patch.to_string());
    value_of(
        Patch::parse(&patch)
            .ok()?
            .apply(RawJson::parse(&object).ok()?.cursor())
            .ok()?,
    )
}
