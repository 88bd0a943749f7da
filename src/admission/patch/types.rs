//! Whether a patched object still decodes into its Go type.

use super::JsonPatch;
use super::apply::LazyNode;
use crate::admission::go_json::JsonCursor;
use crate::admission::go_type::{GoType, PathStep, TypeMismatch};
use crate::admission::object_types::ObjectType;
use crate::record::{Detail, RequestSummary};
use crate::util::json_pointer::JsonPointer;

/// What the apiserver does about a value of the wrong type that a patch leaves.
pub enum WrongType {
    /// It rejects the request, whatever the `failurePolicy`.
    Rejected(Detail),
    /// It admits a custom resource without the whole field of `metadata` that the value is in.
    MetadataDropped(Detail),
}

impl JsonPatch<'_> {
    /// Finds a value of the wrong type in `patched`, which this patch made of `original`.
    pub fn wrong_type(
        &self,
        request: &RequestSummary,
        original: &JsonCursor<'_>,
        patched: &LazyNode<'_>,
    ) -> Option<WrongType> {
        let ObjectType {
            go_type,
            is_built_in,
        } = ObjectType::of(request);
        // What the patch left in its place is not read, so the cost follows the patch's size. Nor is
        // a patch blamed for an object that was wrong before it, as one that `test` sends may be.
        let has_moved_values = self.moves_values() && go_type.check(&mut original.clone()).is_ok();
        let unread = if has_moved_values { "" } else { original.0 };
        let mismatch = check(&go_type, patched, unread).err()?;

        let steps = mismatch.steps.iter().rev();
        let pointer = JsonPointer::from_keys(steps.map(|step| match step {
            PathStep::Field(name) => (*name).to_owned(),
            PathStep::Key(key) => key.clone(),
            PathStep::Index(index) => index.to_string(),
        }));
        let TypeMismatch { found, wanted, .. } = mismatch;
        let detail = Detail::from(format!("the patch leaves {found} at "))
            .pointer(pointer.as_str())
            .then(format!(", which must be {wanted}"));
        Some(match mismatch.steps[..] {
            [.., PathStep::Field(field), PathStep::Field("metadata")] if !is_built_in => {
                WrongType::MetadataDropped(detail.then(format!(
                    "; the apiserver then drops all of a custom resource's metadata.{field}"
                )))
            }
            _ => WrongType::Rejected(detail),
        })
    }
}

/// Checks all of the node but the values that are slices of `unread`.
fn check(go_type: &GoType, node: &LazyNode<'_>, unread: &str) -> Result<(), TypeMismatch> {
    let is_unread = |node: &LazyNode<'_>| match node {
        LazyNode::Unparsed(json) => {
            let addresses = unread.as_bytes().as_ptr_range();
            addresses.contains(&json.text().as_ptr())
        }
        _ => false,
    };
    match (node, go_type) {
        (_, GoType::Any) | (LazyNode::Array(_), GoType::Bytes) => Ok(()),
        (LazyNode::Unparsed(json), _) => go_type.check(&mut json.cursor()),
        (LazyNode::Array(items), GoType::List(inner)) => {
            for (index, item) in items.iter().enumerate() {
                if !is_unread(item) {
                    let result = check(inner, item, unread);
                    result.map_err(|mismatch| mismatch.within(PathStep::Index(index)))?;
                }
            }
            Ok(())
        }
        (LazyNode::Object(members), GoType::Map(_) | GoType::Struct(_)) => {
            for (key, member) in members {
                if !is_unread(member) {
                    let result = check(go_type.member(key), member, unread);
                    result.map_err(|mismatch| mismatch.within(go_type.step_to(key)))?;
                }
            }
            Ok(())
        }
        (LazyNode::Array(_), _) => Err(go_type.mismatch("an array")),
        (LazyNode::Object(_), _) => Err(go_type.mismatch("an object")),
    }
}
