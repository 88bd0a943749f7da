//! Two objects, one after the other: comparing and merging them, and what `trace`, `bench` and
//! `test` make of them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::admission::wrap;
use crate::commands::test::{
    deletion, fields_for, sparse, tagged, unreadable, with_labels_and_annotations,
};
use crate::commands::trace::{OneTimePad, restore_rounded_numbers};
use crate::load::before_mutation;
use crate::manifests::apply::applied;
use crate::util::json::Fields;
use crate::util::json_diff::{Op, changes, merge_patch};
use crate::util::json_pointer::JsonPointer;

pub fn objects(data: &[u8]) {
    let mut values = super::values(data);
    let Some(first) = values.next() else { return };
    let second = values.next().unwrap_or_default();
    differences(&first, &second);
    encrypted_and_restored(&first, &second);
    if first["metadata"].is_object() {
        merges(&first, &second);
        contract_reviews(&first);
    }
}

/// Every scalar by its pointer. The differ has such a function too, and is what is checked here.
fn scalars(value: &Value) -> BTreeMap<JsonPointer, &Value> {
    let mut found = BTreeMap::new();
    let mut open = vec![(JsonPointer::default(), value)];
    while let Some((at, value)) = open.pop() {
        match value {
            Value::Null => {}
            Value::Object(members) => {
                open.extend(members.iter().map(|(key, member)| (at.child(key), member)));
            }
            Value::Array(items) => {
                let items = items.iter().enumerate();
                open.extend(items.map(|(index, item)| (at.child(index), item)));
            }
            _ => {
                found.insert(at, value);
            }
        }
    }
    found
}

fn differences(before: &Value, after: &Value) {
    let found = changes(before, after);
    assert!(!found.is_empty() || scalars(before) == scalars(after));
    for change in found.iter().filter(|change| change.op != Op::Remove) {
        assert_eq!(*after.at(&change.path), change.after, "{change:?}");
    }

    let mut patched = before.clone();
    merge(&mut patched, &merge_patch(before, after));
    assert_eq!(scalars(&patched), scalars(after));
}

/// RFC 7386.
fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(members) = patch else {
        return target.clone_from(patch);
    };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, member) in members {
        merge(&mut target[key], member);
    }
}

fn encrypted_and_restored(object: &Value, other: &Value) {
    let text = object.to_string();
    let pad = OneTimePad::random(text.len() / 100 + 1);
    let read = pad.decrypt(&pad.encrypt(&text)).unwrap();
    assert_eq!(read.trim_end(), text);

    let mut seen = object.clone();
    restore_rounded_numbers(&mut seen, other);
    for (at, value) in scalars(object) {
        assert!(value.is_f64() || seen.pointer(&at) == Some(value));
    }
}

/// Whatever the cluster holds, what a manifest sets is sent.
fn merges(manifest: &Value, live: &Value) {
    let wanted = scalars(manifest);
    let result = applied(live, manifest, &Value::Null);
    let is_in_list =
        |at: &str| (at.match_indices('/')).any(|(end, _)| manifest.at(&at[..end]).is_array());
    for (at, value) in wanted.iter().filter(|(at, _)| !is_in_list(at)) {
        assert_eq!(result.at(at), *value, "{at}");
    }

    let Some(defaulted) = before_mutation(manifest, live) else {
        return;
    };
    let is_replaced =
        |at: &str| at.starts_with("/stringData") || at.starts_with("/metadata/managedFields");
    for (at, value) in wanted
        .iter()
        .filter(|(at, value)| value.is_string() && !is_replaced(at))
    {
        assert_eq!(defaulted.at(at), *value, "{at}");
    }
}

/// A webhook must not be blamed for what the test itself did to a review.
fn contract_reviews(object: &Value) {
    for field in fields_for(object) {
        let mut planted = object.clone();
        if let Some(at) = field.plant(&mut planted) {
            assert!(
                !planted.at(&at).is_null() && !field.is_lost_in(&planted),
                "{at}"
            );
        }
    }

    let review = with_labels_and_annotations(wrap(object, "CREATE", "things", "v1"));
    let deleted = deletion(&review);
    assert!(deleted.at("/request/object").is_null() && !deleted.text("/request/name").is_empty());
    let mut variants = vec![deleted, tagged(&review, "1", true)];
    variants.extend(
        sparse(&review, |_| true)
            .into_iter()
            .map(|(_, variant)| variant),
    );
    for (at, variant) in unreadable(&review) {
        assert!(variant.at("/request/object").at(&at).is_string(), "{at}");
        variants.push(variant);
    }
    for variant in variants {
        assert_eq!(variant.at("/request/kind"), review.at("/request/kind"));
    }
}
