//! Edits that record how to take them back, in an annotation on the edited object. List items are
//! found by content rather than by position, so the record survives Kustomize, the apiserver's
//! defaults, and later edits to other fields.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::util::json::{Fields, includes};
use crate::webhooks::workload::WebhookWorkload;

/// The annotation that holds an object's `EditRecord`.
pub const ANNOTATION: &str = "webhook-tap/injected";
const VERSION: u32 = 1;

/// One step of an `EditPath`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Segment {
    Key(String),
    Index(usize),
    /// The list's last item that includes this.
    Item {
        with: Value,
    },
}

/// The way to an edited field, as the annotation stores it. It is no JSON Pointer, since that can
/// name a list's item only by its position.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EditPath(Vec<Segment>);

impl EditPath {
    /// One key from the object's root, or several with dots between them.
    pub fn of(keys: &str) -> Self {
        Self::default().key(keys)
    }

    fn of_template(workload: &WebhookWorkload) -> Self {
        if workload.object.kind() == "Pod" {
            Self::default()
        } else {
            Self::of("spec.template")
        }
    }

    pub fn of_pod(workload: &WebhookWorkload) -> Self {
        Self::of_template(workload).key("spec")
    }

    pub fn of_pod_annotation(workload: &WebhookWorkload, key: &str) -> Self {
        let annotations = Self::of_template(workload).key("metadata.annotations");
        annotations.then(Segment::Key(key.into()))
    }

    /// The container that serves the webhook.
    pub fn of_container(workload: &WebhookWorkload) -> Self {
        let containers = workload.pod().list("/containers");
        let list = if containers.contains(&workload.container) {
            "containers"
        } else {
            "initContainers"
        };
        let name = json!({"name": workload.container["name"]});
        Self::of_pod(workload).key(list).item(name)
    }

    /// One key further, or several with dots between them.
    pub fn key(&self, keys: &str) -> Self {
        let mut path = self.clone();
        for key in keys.split('.') {
            path.0.push(Segment::Key(key.into()));
        }
        path
    }

    pub fn index(&self, index: usize) -> Self {
        self.then(Segment::Index(index))
    }

    pub fn item(&self, with: Value) -> Self {
        self.then(Segment::Item { with })
    }

    fn then(&self, segment: Segment) -> Self {
        let mut path = self.clone();
        path.0.push(segment);
        path
    }

    fn split_last(&self) -> Option<(Self, &Segment)> {
        let (last, parent) = self.0.split_last()?;
        Some((Self(parent.to_vec()), last))
    }

    fn find<'a>(&self, object: &'a mut Value) -> Option<&'a mut Value> {
        let mut value = object;
        for segment in &self.0 {
            value = match segment {
                Segment::Key(key) => value.get_mut(key)?,
                _ => {
                    let position = segment.position_in(value)?;
                    value.get_mut(position)?
                }
            };
        }
        Some(value)
    }
}

impl Segment {
    fn position_in(&self, list: &Value) -> Option<usize> {
        let items = list.list("");
        match self {
            Self::Index(index) if *index < items.len() => Some(*index),
            Self::Item { with } => items.iter().rposition(|item| includes(item, with)),
            Self::Index(_) | Self::Key(_) => None,
        }
    }
}

/// One field that was set, or one item that was added.
#[derive(Serialize, Deserialize)]
struct Edit {
    /// The field, as it is found after the edit.
    at: EditPath,
    /// What it held before. It is a list of one, so that an absent value differs from null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    was: Option<[Value; 1]>,
}

/// The content of the annotation.
#[derive(Serialize, Deserialize)]
struct EditRecord {
    version: u32,
    /// Whether the whole object is ours.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    created: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    changes: Vec<Edit>,
}

impl EditRecord {
    fn read(object: &Value) -> Result<Option<Self>> {
        let Some(text) = object["metadata"]["annotations"][ANNOTATION].as_str() else {
            return Ok(None);
        };
        match serde_json::from_str::<Self>(text) {
            Ok(record) if record.version == VERSION => Ok(Some(record)),
            _ => bail!(
                "{} has an annotation {ANNOTATION} that is damaged or from a newer webhook-tap; \
                 upgrade, or start from the original manifest",
                object.title()
            ),
        }
    }

    fn write(&self, object: &mut Value) {
        object["metadata"]["annotations"][ANNOTATION] = json!(self).to_string().into();
    }
}

/// An object that is being edited, with the record of its edits.
pub struct Editor<'a> {
    object: &'a mut Value,
    edits: Vec<Edit>,
}

impl<'a> Editor<'a> {
    /// Adds to the record that the object already has.
    pub fn new(object: &'a mut Value) -> Result<Self> {
        let edits = EditRecord::read(object)?.map_or_else(Vec::new, |record| record.changes);
        Ok(Self { object, edits })
    }

    /// Sets a field, and makes the maps that lead to it.
    pub fn set(&mut self, path: &EditPath, value: Value) {
        if let Some((parent, Segment::Key(_))) = path.split_last() {
            self.ensure(&parent, json!({}));
        }
        self.replace(path, path.clone(), value);
    }

    /// Sets a field that the path finds by its very value, so that it has another path afterwards.
    pub fn replace(&mut self, before: &EditPath, after: EditPath, value: Value) {
        if let Some(slot) = before.find(self.object) {
            let was = Some([std::mem::replace(slot, value)]);
            self.edits.push(Edit { at: after, was });
        } else if let Some((parent, Segment::Key(key))) = before.split_last()
            && let Some(Value::Object(members)) = parent.find(self.object)
        {
            members.insert(key.clone(), value);
            self.edits.push(Edit {
                at: after,
                was: None,
            });
        }
    }

    /// Adds an item to a list. `with` is the part of the item that tells it from the others.
    pub fn append(&mut self, list: &EditPath, item: Value, with: Value) {
        self.ensure(list, json!([]));
        if let Some(Value::Array(items)) = list.find(self.object) {
            items.push(item);
            let at = list.item(with);
            self.edits.push(Edit { at, was: None });
        }
    }

    /// Adds an item that is told from the others by its name.
    pub fn append_named(&mut self, list: &EditPath, item: Value) {
        let with = json!({"name": item["name"]});
        self.append(list, item, with);
    }

    fn ensure(&mut self, path: &EditPath, empty: Value) {
        if path.find(self.object).is_none_or(|found| found.is_null()) {
            self.set(path, empty);
        }
    }

    /// Writes the record into the object's annotation.
    pub fn finish(mut self) -> Result<()> {
        if self.edits.is_empty() {
            return Ok(());
        }
        if self.object["metadata"].is_object() {
            self.ensure(&EditPath::of("metadata.annotations"), json!({}));
        }
        if !self.object["metadata"]["annotations"].is_object() {
            bail!(
                "{}: its metadata is missing, or metadata.annotations is not a map, so the change \
                 could not be undone; mend the manifest",
                self.object.title().trim()
            );
        }
        let record = EditRecord {
            version: VERSION,
            created: false,
            changes: self.edits,
        };
        record.write(self.object);
        Ok(())
    }
}

/// Marks a whole object as ours, so that `undo` deletes it.
pub fn mark_as_created(mut object: Value) -> Value {
    let record = EditRecord {
        version: VERSION,
        created: true,
        changes: Vec::new(),
    };
    record.write(&mut object);
    object
}

/// Whether `inject` has edited or created this object.
pub fn is_marked(object: &Value) -> bool {
    object["metadata"]["annotations"][ANNOTATION].is_string()
}

/// Takes our edits back. An object that we created becomes null.
pub fn undo(object: &mut Value) -> Result<()> {
    let Some(record) = EditRecord::read(object)? else {
        return Ok(());
    };
    if record.created {
        *object = Value::Null;
        return Ok(());
    }
    if let Some(annotations) = object["metadata"]["annotations"].as_object_mut() {
        annotations.shift_remove(ANNOTATION);
    }
    for edit in record.changes.into_iter().rev() {
        take_back(object, edit);
    }
    Ok(())
}

fn take_back(object: &mut Value, Edit { at, was }: Edit) {
    let Some((parent, last)) = at.split_last() else {
        return;
    };
    let Some(current) = at.find(object) else {
        return;
    };
    // A list or map that we began stays if others have added to it since.
    let has_members = current.as_object().is_some_and(|map| !map.is_empty());
    if matches!(last, Segment::Key(_)) && (has_members || !current.list("").is_empty()) {
        return;
    }
    if let Some([was]) = was {
        *current = was;
        return;
    }
    let Some(parent) = parent.find(object) else {
        return;
    };
    if let (Segment::Key(key), Some(members)) = (last, parent.as_object_mut()) {
        members.shift_remove(key);
    } else if let (Some(position), Some(items)) = (last.position_in(parent), parent.as_array_mut())
    {
        items.remove(position);
    }
}

/// Makes the edits that `edited` records on another copy of the same object, such as the manifest
/// that kubectl last applied.
pub fn repeat_edits(edited: &Value, other: &mut Value) -> Result<()> {
    let edits = EditRecord::read(edited)?.map_or_else(Vec::new, |record| record.changes);
    let mut edited = edited.clone();
    let mut editor = Editor::new(other)?;
    for Edit { at, was } in edits {
        let (Some(value), Some((parent, last))) = (at.find(&mut edited), at.split_last()) else {
            continue;
        };
        match (last, was) {
            (Segment::Item { with }, None) => editor.append(&parent, value.clone(), with.clone()),
            (Segment::Item { .. }, Some([was])) => {
                editor.replace(&parent.item(was), at.clone(), value.clone());
            }
            // The later edits make the lists and maps that they need.
            _ if value.is_array() || value.is_object() => {}
            _ => editor.set(&at, value.clone()),
        }
    }
    editor.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(mut object: Value) -> Value {
        let mut editor = Editor::new(&mut object).unwrap();
        let words = EditPath::of("spec.args");
        editor.replace(&words.index(0), words.item("new".into()), "new".into());
        editor.append_named(&EditPath::of("spec.deep.list"), json!({"name": "ours"}));
        editor.set(&EditPath::of("spec.port"), 2.into());
        editor.finish().unwrap();
        object
    }

    fn original() -> Value {
        json!({"metadata": {"name": "a"}, "spec": {"args": ["old"], "port": 1}})
    }

    #[test]
    fn undo_gives_the_original_back_and_keeps_what_others_added() {
        let mut object = edited(original());
        assert_eq!(object["spec"]["deep"]["list"][0]["name"], "ours");
        let mut shared = object.clone();
        undo(&mut object).unwrap();
        assert_eq!(object, original());

        let list = shared["spec"]["deep"]["list"].as_array_mut().unwrap();
        list.insert(0, json!({"name": "theirs"}));
        undo(&mut shared).unwrap();
        assert_eq!(shared["spec"]["deep"]["list"], json!([{"name": "theirs"}]));
    }

    #[test]
    fn edits_are_repeated_on_a_copy_that_lacks_the_defaults() {
        let bare = json!({"metadata": {"name": "a"}, "spec": {"args": ["other", "old"]}});
        let mut copy = bare.clone();
        repeat_edits(&edited(original()), &mut copy).unwrap();
        let expected =
            json!({"args": ["other", "new"], "deep": {"list": [{"name": "ours"}]}, "port": 2});
        assert_eq!(copy["spec"], expected);
        undo(&mut copy).unwrap();
        assert_eq!(copy, bare);
    }
}
