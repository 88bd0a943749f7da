//! Reviews that differ from a plain one in one way.

use serde_json::{Map, Value, json};

use super::newer_fields::pod_specs;
use crate::util::json::Fields;
use crate::util::json_pointer::JsonPointer;

/// The pointer of the object in a review.
pub const OBJECT: &str = "/request/object";
/// The pointer of the old object in a review.
const OLD_OBJECT: &str = "/request/oldObject";
/// A string for a field whose type is not a string.
const UNREADABLE: &str = "not what its type says";
/// What a large object is filled with. It is valid base64 too.
const PADDING: &str = "eHh4";

/// Whether the review has an object with metadata. A DELETE has no object, and the options of an
/// `exec` have no metadata.
pub fn has_object(review: &Value) -> bool {
    review.at(OBJECT)["metadata"].is_object()
}

pub fn with_object(review: &Value, object: Value) -> Value {
    let mut review = review.clone();
    set(&mut review, "/request", "object", object);
    review
}

fn members<'v>(value: &'v mut Value, pointer: &str) -> Option<&'v mut Map<String, Value>> {
    value.pointer_mut(pointer)?.as_object_mut()
}

fn set(value: &mut Value, pointer: &str, key: &str, member: Value) {
    if let Some(members) = members(value, pointer) {
        members.insert(key.into(), member);
    }
}

fn remove(value: &mut Value, pointer: &JsonPointer) {
    let Some((parent, last)) = pointer.split_last() else {
        return;
    };
    match (value.pointer_mut(&parent), last.parse::<usize>()) {
        (Some(Value::Object(members)), _) => {
            members.shift_remove(&last);
        }
        (Some(Value::Array(items)), Ok(index)) if index < items.len() => {
            items.remove(index);
        }
        _ => {}
    }
}

/// Edits the old object alike, so that an update changes no more than it did.
fn edited(review: &Value, edit: impl Fn(&mut Value)) -> Value {
    let mut review = review.clone();
    for pointer in [OBJECT, OLD_OBJECT] {
        if let Some(object) = review
            .pointer_mut(pointer)
            .filter(|object| object.is_object())
        {
            edit(object);
        }
    }
    review
}

/// The review with this field taken out of the object and the old object.
pub fn without(review: &Value, pointer: &JsonPointer) -> Value {
    edited(review, |object| remove(object, pointer))
}

/// The pointers of the object's metadata, and of that of its pod templates.
fn metadata_pointers(object: &Value) -> Vec<JsonPointer> {
    let mut pointers = vec![JsonPointer::from_keys(["metadata"])];
    for spec in pod_specs(object) {
        if let Some((template, key)) = spec.split_last()
            && key == "spec"
        {
            pointers.push(template.child("metadata"));
        }
    }
    pointers.dedup();
    pointers
}

/// Gives a review of our own labels and annotations, so that only `sparse_object` tries their
/// absence.
pub fn with_labels_and_annotations(review: Value) -> Value {
    edited(&review, |object| {
        for pointer in metadata_pointers(object) {
            for map in ["labels", "annotations"] {
                if object.at(&pointer)[map]
                    .as_object()
                    .is_none_or(Map::is_empty)
                {
                    set(object, &pointer, map, json!({"webhook-tap/test": "true"}));
                }
            }
        }
    })
}

/// Reviews whose object lacks something, each with words for what it lacks. `is_sent` says whether
/// the webhook would still be called.
pub fn sparse(review: &Value, is_sent: impl Fn(&Value) -> bool) -> Vec<(&'static str, Value)> {
    let unlabelled = |review: &Value| {
        let map = JsonPointer::from_keys(["metadata", "labels"]);
        let labels = review.at(OBJECT).at(&map).as_object();
        let keys = labels.into_iter().flat_map(Map::keys);
        let mut review = review.clone();
        for pointer in std::iter::once(map.clone()).chain(keys.map(|key| map.child(key))) {
            let sparser = without(&review, &pointer);
            if is_sent(&sparser) {
                review = sparser;
            }
        }
        review
    };
    let unannotated = |review: &Value| {
        let pointers = metadata_pointers(review.at(OBJECT));
        pointers.iter().fold(review.clone(), |review, metadata| {
            without(&review, &metadata.child("annotations"))
        })
    };
    let mut variants = vec![
        ("with generateName and no name", unnamed(review)),
        ("with no annotations", unannotated(review)),
        ("with no labels", unlabelled(review)),
        (
            "with no name, labels or annotations",
            unlabelled(&unannotated(&unnamed(review))),
        ),
    ];
    variants.retain(|(_, variant)| variant != review);
    variants
}

/// The review with a `generateName` in the place of its name. Only a creation can lack a name.
fn unnamed(review: &Value) -> Value {
    let name = review.at(OBJECT).name();
    let is_creation = review.text("/request/operation") == "CREATE"
        && review.text("/request/subResource").is_empty();
    if !is_creation || name.is_empty() {
        return review.clone();
    }
    let mut review = edited(review, |object| {
        remove(object, &JsonPointer::from_keys(["metadata", "name"]));
        set(
            object,
            "/metadata",
            "generateName",
            format!("{name}-").into(),
        );
    });
    remove(&mut review, &JsonPointer::from_keys(["request", "name"]));
    review
}

/// The review of deleting this review's object.
pub fn deletion(review: &Value) -> Value {
    let mut object = review.at(OBJECT).clone();
    let mut review = with_object(review, Value::Null);
    if object.name().is_empty() {
        let name = format!("{}x7k2p", object.text("/metadata/generateName"));
        set(&mut object, "/metadata", "name", name.into());
    }
    let options =
        json!({"kind": "DeleteOptions", "apiVersion": "meta.k8s.io/v1", "dryRun": ["All"]});
    set(&mut review, "/request", "name", object.name().into());
    set(&mut review, "/request", "operation", "DELETE".into());
    set(&mut review, "/request", "oldObject", object);
    set(&mut review, "/request", "options", options);
    review
}

/// Reviews whose object does not decode, each with the field that holds a string where its type has
/// none.
pub fn unreadable(review: &Value) -> Vec<(JsonPointer, Value)> {
    let object = review.at(OBJECT);
    let root = JsonPointer::default();
    let outer = match object.kind() {
        "ConfigMap" | "Secret" => (root, "data"),
        _ if object["spec"].is_object() => (root, "spec"),
        _ => (root.child("metadata"), "generation"),
    };
    let inner = pod_specs(object)
        .into_iter()
        .take(1)
        .map(|spec| (spec, "containers"));
    let spoiled = |(parent, key): (JsonPointer, &str)| {
        let mut object = object.clone();
        set(&mut object, &parent, key, UNREADABLE.into());
        (parent.child(key), with_object(review, object))
    };
    inner.chain([outer]).map(spoiled).collect()
}

/// The review with this many more bytes. They go where the kind keeps bulk, and otherwise into an
/// annotation.
pub fn padded(review: &Value, bytes: usize) -> Value {
    let mut object = review.at(OBJECT).clone();
    let (parent, map) = match object.kind() {
        "ConfigMap" | "Secret" => (JsonPointer::default(), "data"),
        _ => (JsonPointer::from_keys(["metadata"]), "annotations"),
    };
    if !object.at(&parent)[map].is_object() {
        set(&mut object, &parent, map, json!({}));
    }
    let padding = PADDING.repeat(bytes / PADDING.len());
    set(
        &mut object,
        &parent.child(map),
        "webhook-tap-padding",
        padding.into(),
    );
    with_object(review, object)
}

/// Whether the text is what `padded` adds.
pub fn is_padding(text: &str) -> bool {
    !text.is_empty() && text.trim_start_matches(PADDING).is_empty()
}

/// The review with `tag` in its name, and if `is_thorough`, in what else a patch is usually made
/// from.
pub fn tagged(review: &Value, tag: &str, is_thorough: bool) -> Value {
    let append = |value: &mut Value, pointer: &str| {
        if let Some(Value::String(text)) = value.pointer_mut(pointer)
            && !text.is_empty()
            && !text.contains('@')
        {
            *text = format!("{text}-{tag}");
        }
    };
    let mut review = edited(review, |object| {
        append(object, "/metadata/name");
        append(object, "/metadata/generateName");
        if is_thorough {
            set(object, "/metadata/labels", "webhook-tap/call", tag.into());
            for spec in pod_specs(object) {
                append(object, &format!("{spec}/containers/0/name"));
                append(object, &format!("{spec}/containers/0/image"));
            }
        }
    });
    append(&mut review, "/request/name");
    review
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::wrap;

    fn review(operation: &str) -> Value {
        let metadata = json!({"name": "a", "labels": {"inject": "yes", "app": "a"}});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        wrap(&object, operation, "configmaps", "v1")
    }

    #[test]
    fn a_sparse_update_keeps_its_name_and_the_labels_that_select_it() {
        let is_sent = |review: &Value| review.at(OBJECT).text("/metadata/labels/inject") == "yes";
        let variants = sparse(&review("UPDATE"), is_sent);
        assert!(!variants.is_empty());
        for (_, variant) in variants {
            let expected = json!({"name": "a", "labels": {"inject": "yes"}});
            assert_eq!(variant.at(OBJECT)["metadata"], expected);
            assert_eq!(variant.at(OLD_OBJECT)["metadata"], expected);
        }
    }

    #[test]
    fn the_sparsest_creation_has_only_generate_name() {
        let (_, sparsest) = sparse(&review("CREATE"), |_| true).pop().unwrap();
        assert_eq!(
            sparsest.at(OBJECT)["metadata"],
            json!({"generateName": "a-"})
        );
        assert!(sparsest.at("/request/name").is_null());
    }
}
