//! Edits that record how to take them back, in an annotation on the edited object. List items are
//! found by content rather than by position, so the record survives Kustomize, the apiserver's
//! defaults, and later edits to other fields.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::util::json::{Fields, includes};
use crate::webhooks::workload::Workload;

pub const ANNOTATION: &str = "webhook-tap/injected";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Step {
    Key(String),
    Index(usize),
    /// The list's item that includes this.
    Item {
        with: Value,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Path(Vec<Step>);

impl Path {
    pub fn of_pod(workload: &Workload) -> Self {
        Self::of(if workload.object.kind() == "Pod" {
            "spec"
        } else {
            "spec.template.spec"
        })
    }

    pub fn of_pod_annotation(workload: &Workload, key: &str) -> Self {
        let mut path = Self::of_pod(workload);
        path.0.pop();
        path = path.key("metadata.annotations");
        path.0.push(Step::Key(key.into()));
        path
    }

    pub fn of_container(workload: &Workload) -> Self {
        let is_main = workload
            .pod()
            .list("/containers")
            .contains(&workload.container);
        let list = if is_main {
            "containers"
        } else {
            "initContainers"
        };
        Self::of_pod(workload)
            .key(list)
            .item(json!({"name": workload.container["name"]}))
    }

    pub fn of(keys: &str) -> Self {
        Self::default().key(keys)
    }

    /// One key, or several with dots between them.
    pub fn key(&self, keys: &str) -> Self {
        Self(
            self.0
                .iter()
                .cloned()
                .chain(keys.split('.').map(|key| Step::Key(key.into())))
                .collect(),
        )
    }

    pub fn index(&self, index: usize) -> Self {
        Self([&self.0[..], &[Step::Index(index)]].concat())
    }

    pub fn item(&self, with: Value) -> Self {
        Self([&self.0[..], &[Step::Item { with }]].concat())
    }
}

fn position(list: &Value, step: &Step) -> Option<usize> {
    match step {
        Step::Key(_) => None,
        Step::Index(index) => Some(*index).filter(|index| *index < list.list("").len()),
        Step::Item { with } => list.list("").iter().rposition(|item| includes(item, with)),
    }
}

fn find<'a>(object: &'a mut Value, steps: &[Step]) -> Option<&'a mut Value> {
    steps.iter().try_fold(object, |value, step| match step {
        Step::Key(key) => value.get_mut(key),
        _ => position(value, step).and_then(|at| value.get_mut(at)),
    })
}

#[derive(Serialize, Deserialize)]
struct Change {
    /// As it is found after the change.
    at: Path,
    /// In a list of one, so that an absent value differs from null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    was: Option<[Value; 1]>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// The whole object is ours.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    created: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    changes: Vec<Change>,
}

pub struct Editor<'a> {
    object: &'a mut Value,
    changes: Vec<Change>,
}

impl<'a> Editor<'a> {
    /// Adds to the record that the object already has.
    pub fn new(object: &'a mut Value) -> Result<Self> {
        Ok(Self {
            changes: record_of(object)?
                .map(|record| record.changes)
                .unwrap_or_default(),
            object,
        })
    }

    pub fn set(&mut self, path: &Path, value: Value) {
        self.change(path, path.clone(), value);
    }

    /// For a change to the very thing that the path finds it by.
    pub fn change(&mut self, before: &Path, after: Path, value: Value) {
        let was = match (find(self.object, &before.0), before.0.split_last()) {
            (Some(slot), _) => Some([std::mem::replace(slot, value)]),
            (None, Some((Step::Key(key), parent))) => {
                let Some(Value::Object(members)) = find(self.object, parent) else {
                    return;
                };
                members.insert(key.clone(), value);
                None
            }
            (None, _) => return,
        };
        self.changes.push(Change { at: after, was });
    }

    /// `with` is the part of the item that tells it from the others.
    pub fn append(&mut self, list: &Path, item: Value, with: Value) {
        self.ensure(list, json!([]));
        if let Some(Value::Array(items)) = find(self.object, &list.0) {
            items.push(item);
            self.changes.push(Change {
                at: list.item(with),
                was: None,
            });
        }
    }

    fn ensure(&mut self, path: &Path, empty: Value) {
        if find(self.object, &path.0).is_none_or(|found| found.is_null()) {
            self.set(path, empty);
        }
    }

    pub fn finish(mut self) -> Result<()> {
        if !self.changes.is_empty() {
            self.ensure(&Path::of("metadata.annotations"), json!({}));
            if !self.object["metadata"]["annotations"].is_object() {
                bail!(
                    "{}: its metadata is missing, or metadata.annotations is not a map, so the change could not be undone; mend the manifest",
                    self.object.title().trim()
                );
            }
            annotate(
                self.object,
                Record {
                    version: VERSION,
                    created: false,
                    changes: self.changes,
                },
            );
        }
        Ok(())
    }
}

fn annotate(object: &mut Value, record: Record) {
    object["metadata"]["annotations"][ANNOTATION] = json!(record).to_string().into();
}

pub fn mark_as_created(mut object: Value) -> Value {
    annotate(
        &mut object,
        Record {
            version: VERSION,
            created: true,
            changes: Vec::new(),
        },
    );
    object
}

pub fn is_marked(object: &Value) -> bool {
    object["metadata"]["annotations"][ANNOTATION].is_string()
}

fn record_of(object: &Value) -> Result<Option<Record>> {
    let Some(text) = object["metadata"]["annotations"][ANNOTATION].as_str() else {
        return Ok(None);
    };
    match serde_json::from_str::<Record>(text) {
        Ok(record) if record.version == VERSION => Ok(Some(record)),
        _ => bail!(
            "{} has an annotation {ANNOTATION} that is damaged or from a newer webhook-tap; upgrade, or start from the original manifest",
            object.title()
        ),
    }
}

/// Takes our changes back. An object that we created becomes null.
pub fn undo(object: &mut Value) -> Result<()> {
    let Some(record) = record_of(object)? else {
        return Ok(());
    };
    if record.created {
        *object = Value::Null;
        return Ok(());
    }
    object["metadata"]["annotations"]
        .as_object_mut()
        .and_then(|annotations| annotations.shift_remove(ANNOTATION));
    for Change { at, was } in record.changes.into_iter().rev() {
        let Some((last, parent)) = at.0.split_last() else {
            continue;
        };
        // A list or map that we began stays if others have added to it since.
        let is_in_use = |value: &Value| {
            matches!(last, Step::Key(_))
                && (!value.list("").is_empty()
                    || value.as_object().is_some_and(|map| !map.is_empty()))
        };
        let Some(current) = find(object, &at.0).filter(|current| !is_in_use(current)) else {
            continue;
        };
        if let Some([was]) = was {
            *current = was;
            continue;
        }
        match (find(object, parent), last) {
            (Some(Value::Object(members)), Step::Key(key)) => drop(members.shift_remove(key)),
            (Some(list), step) => {
                drop(position(list, step).and_then(|at| Some(list.as_array_mut()?.remove(at))))
            }
            (None, _) => {}
        }
    }
    Ok(())
}
