//! A JSON Patch, and what becomes of an object under it.

mod apply;
#[cfg(test)]
mod tests;
mod types;

use std::iter::from_fn;

use serde_json::Value;

use super::go_json::{JsonCursor, RawJson};
use super::verdict::MAX_PATCH_STEPS;
use crate::record::text_filter::WebhookText;
use crate::record::{Detail, MAX_NAME};
use crate::util::text::capped;
use apply::{LazyNode, PatchApplier};
pub use apply::{NOT_JSON, PatchError};
pub use types::WrongType;

/// A JSON Patch that is a list of operations, whether or not each is valid.
pub struct JsonPatch<'a> {
    /// The operations that a record lists.
    first: Vec<PatchOperation<'a>>,
    /// The others, which are read as they are applied, since there may be millions.
    rest: JsonCursor<'a>,
}

/// One operation. Of a repeated key the last counts, and what is absent is null.
#[derive(Clone, Copy)]
struct PatchOperation<'a> {
    op: RawJson<'a>,
    path: RawJson<'a>,
    from: RawJson<'a>,
    value: RawJson<'a>,
}

impl<'a> PatchOperation<'a> {
    /// Takes the next item, unless it is neither an object nor null.
    fn read(items: &mut JsonCursor<'a>) -> Option<Self> {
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

impl<'a> JsonPatch<'a> {
    /// Reads a patch. The error says why the apiserver could not.
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let json =
            RawJson::parse(text).map_err(|why| format!("the decoded patch is not JSON: {why}"))?;
        let mut rest = json.items();
        let first = from_fn(|| PatchOperation::read(&mut rest)).take(MAX_PATCH_STEPS);
        let first = first.collect();
        let well_formed = (json.is_array() || json.is_null())
            && rest.clone().all(|step| step.is_object() || step.is_null());
        if !well_formed {
            return Err("the decoded patch is not an array of operations".into());
        }
        Ok(Self { first, rest })
    }

    /// The `op` and `path` of the operations that a record lists.
    pub fn steps(&self) -> Vec<(WebhookText, WebhookText)> {
        self.first.iter().map(PatchOperation::op_and_path).collect()
    }

    fn operations(&self) -> impl Iterator<Item = PatchOperation<'a>> {
        let mut rest = self.rest.clone();
        let first = self.first.iter().copied();
        first.chain(from_fn(move || PatchOperation::read(&mut rest)))
    }

    /// Whether a value of the object may end up in a field of another type.
    fn moves_values(&self) -> bool {
        self.operations().any(|step| !step.from.is_null())
    }

    /// Applies the patch to the object that the cursor is at.
    pub fn apply(&self, mut object: JsonCursor<'a>) -> Result<LazyNode<'a>, PatchError> {
        let mut applier = PatchApplier::default();
        let paths = self
            .first
            .iter()
            .map(|step| step.path.text().trim_matches('"'));
        let mut root = applier.begin(&mut object, paths)?;
        for (number, step) in (1..).zip(self.operations()) {
            applier
                .step(&mut root, &step)
                .map_err(|error| match error {
                    PatchError::Fails(why) => {
                        let (op, path) = step.op_and_path();
                        let detail = Detail::from(format!("operation {number} of the patch, "))
                            .prose(op)
                            .then(" ")
                            .pointer(path)
                            .then(", ");
                        PatchError::Fails(detail.then(why))
                    }
                    skipped => skipped,
                })?;
        }
        applier.end(root)
    }
}

/// The object as the apiserver would have it after the patch.
pub fn patched_object(object: &Value, patch: &Value) -> Option<Value> {
    fn value_of(node: LazyNode<'_>) -> Option<Value> {
        match node {
            LazyNode::Unparsed(json) => serde_json::from_str(json.text()).ok(),
            LazyNode::Object(members) => members
                .into_iter()
                .map(|(key, member)| Some((key.into_owned(), value_of(member)?)))
                .collect(),
            LazyNode::Array(items) => items.into_iter().map(value_of).collect(),
        }
    }
    let (object, patch) = (object.to_string(), patch.to_string());
    value_of(
        JsonPatch::parse(&patch)
            .ok()?
            .apply(RawJson::parse(&object).ok()?.cursor())
            .ok()?,
    )
}
