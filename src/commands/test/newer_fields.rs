//! Fields that a webhook's types may not know, and where in an object they go.
//!
//! A lost field proves little if what held it was overwritten on purpose. So each is planted beside
//! an old field with a value of ours, and counts as lost only where that one is still there.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::util::json::{Fields, includes};
use crate::util::json_pointer::JsonPointer;

/// A field that no release has. No policy can be about it, so only a decoder drops it.
const INVENTED_FIELD: &str = "fieldOfALaterRelease";
/// The name of the containers, volumes and other items that we add.
pub const OUR_NAME: &str = "webhook-tap-test";
/// How far below `spec` a pod template is looked for.
const MAX_TEMPLATE_DEPTH: usize = 6;
/// How many lists of a `spec` get an invented field.
const MAX_LISTS: usize = 4;

/// One step from a map to something inside it.
#[derive(Clone)]
enum LocationStep {
    /// The member with this key. If there is none, an empty map is added.
    Member(String),
    /// The item of this list that has all that the value has. If there is none, the value is added.
    Item(String, Value),
    /// Long-known fields that are set here. If they are gone, the whole map was overwritten.
    OldFields(Value),
}

/// The way to a map in an object. Unlike a JSON Pointer, it finds an item that has moved in its
/// list, and can make what is missing.
#[derive(Clone, Default)]
struct FieldLocation(Vec<LocationStep>);

/// A field to plant in an object, to see whether the webhook drops it.
pub struct NewerField {
    location: FieldLocation,
    key: &'static str,
    value: Value,
}

impl FieldLocation {
    fn at(pointer: &JsonPointer) -> Self {
        Self(
            pointer
                .keys()
                .into_iter()
                .map(LocationStep::Member)
                .collect(),
        )
    }

    fn then(&self, step: LocationStep) -> Self {
        Self([&self.0[..], &[step]].concat())
    }

    fn item(&self, list: &str, identity: Value) -> Self {
        self.then(LocationStep::Item(list.into(), identity))
    }

    fn security_context(&self) -> Self {
        let context = self.then(LocationStep::Member("securityContext".into()));
        context.then(LocationStep::OldFields(json!({"runAsGroup": 20417})))
    }

    /// The fields in `real`, and an invented one, all at this location.
    fn with(&self, real: &[(&'static str, Value)]) -> Vec<NewerField> {
        let all = real
            .iter()
            .cloned()
            .chain([(INVENTED_FIELD, json!("kept"))]);
        let field = |(key, value)| NewerField {
            location: self.clone(),
            key,
            value,
        };
        all.map(field).collect()
    }
}

impl NewerField {
    /// Whether no webhook would remove it on purpose. Without its `restartPolicy`, a sidecar
    /// is an init container that never ends.
    pub fn is_never_unwanted(&self) -> bool {
        self.key == "restartPolicy" || self.is_invented()
    }

    pub fn is_invented(&self) -> bool {
        self.key == INVENTED_FIELD
    }

    /// Makes the map that is to hold the field, and gives it with its pointer.
    pub fn prepare<'v>(&self, object: &'v mut Value) -> Option<(&'v mut Value, JsonPointer)> {
        let mut here = object;
        let mut pointer = JsonPointer::default();
        for step in &self.location.0 {
            match step {
                LocationStep::Member(key) => {
                    here = here.as_object_mut()?.entry(key).or_insert(json!({}));
                    pointer = pointer.child(key);
                }
                LocationStep::Item(list, identity) => {
                    let items = here.as_object_mut()?.entry(list).or_insert(json!([]));
                    let items = items.as_array_mut()?;
                    let found = items.iter().position(|item| includes(item, identity));
                    let index = found.unwrap_or(items.len());
                    if found.is_none() {
                        items.push(identity.clone());
                    }
                    here = &mut items[index];
                    pointer = pointer.child(list).child(index);
                }
                LocationStep::OldFields(old) => {
                    here.as_object_mut()?.extend(old.as_object()?.clone())
                }
            }
        }
        Some((here, pointer))
    }

    /// Sets the field, and gives its pointer. A value that is already there stays.
    pub fn plant(&self, object: &mut Value) -> Option<JsonPointer> {
        let (holder, pointer) = self.prepare(object)?;
        let member = holder
            .as_object_mut()?
            .entry(self.key)
            .or_insert(Value::Null);
        if member.is_null() {
            *member = self.value.clone();
        }
        Some(pointer.child(self.key))
    }

    /// Whether the patched object lacks the field, although what held it is still there.
    pub fn is_lost_in(&self, result: &Value) -> bool {
        let mut steps = self.location.0.iter();
        let holder = steps.try_fold(result, |here, step| step.follow(here));
        holder.is_some_and(|holder| holder.is_object() && holder[self.key].is_null())
    }
}

impl LocationStep {
    /// What this step leads to in an object that the webhook has patched.
    fn follow<'v>(&self, here: &'v Value) -> Option<&'v Value> {
        match self {
            Self::Member(key) => here.get(key),
            Self::Item(list, identity) => {
                let mut items = here[list].as_array()?.iter();
                // The webhook may well change the rest of an item of ours, such as its image.
                if identity["name"] == OUR_NAME {
                    items.find(|item| item["name"] == OUR_NAME)
                } else {
                    items.find(|item| includes(item, identity))
                }
            }
            Self::OldFields(old) => includes(here, old).then_some(here),
        }
    }
}

/// The pointers of a Pod's spec, or of those of the first two pod templates in any kind.
pub fn pod_specs(object: &Value) -> Vec<JsonPointer> {
    fn search(value: &Value, pointer: JsonPointer, depth: usize) -> Vec<JsonPointer> {
        if value["containers"][0]["name"].is_string() {
            return vec![pointer];
        }
        if depth == MAX_TEMPLATE_DEPTH {
            return Vec::new();
        }
        let members = value.as_object().into_iter().flatten();
        let within =
            members.flat_map(|(key, member)| search(member, pointer.child(key), depth + 1));
        within.take(2).collect()
    }
    search(&object["spec"], JsonPointer::from_keys(["spec"]), 0)
}

/// The fields to plant in this object, with the most harmful to lose first.
pub fn fields_for(object: &Value) -> Vec<NewerField> {
    let specs = pod_specs(object);
    let mut fields: Vec<_> = specs
        .iter()
        .flat_map(|spec| in_pod_spec(object, spec))
        .collect();

    // The object, its metadata and its spec get an invented field, and so does each level on the
    // way to a pod template.
    let root = JsonPointer::default();
    let top_spec = root.child("spec");
    let mut levels = BTreeSet::from([root.child("metadata"), top_spec.clone(), root]);
    for spec in &specs {
        let keys = spec.keys();
        for depth in 0..keys.len() {
            let level = JsonPointer::from_keys(&keys[..depth]);
            levels.extend([level.child("metadata"), level]);
        }
    }
    for level in &levels {
        let has_members = object
            .at(level)
            .as_object()
            .is_some_and(|map| !map.is_empty());
        if has_members && !specs.contains(level) {
            fields.extend(FieldLocation::at(level).with(&[]));
        }
    }
    if !specs.contains(&top_spec) {
        let members = object["spec"].as_object().into_iter().flatten();
        let lists = members.filter(|(_, list)| list[0].is_object());
        for (key, list) in lists.take(MAX_LISTS) {
            let first_item = FieldLocation::at(&top_spec).item(key, list[0].clone());
            fields.extend(first_item.with(&[]));
        }
    }
    fields
}

/// The fields that recent releases of Kubernetes added to a pod's spec.
fn in_pod_spec(object: &Value, pointer: &JsonPointer) -> Vec<NewerField> {
    let pod = FieldLocation::at(pointer);
    let first = &object.at(pointer)["containers"][0];
    // What a policy let through in the first container, it will in this one.
    let mut sidecar = json!({"name": OUR_NAME});
    for key in ["image", "resources", "securityContext"] {
        if let Some(value) = first.get(key) {
            sidecar[key] = value.clone();
        }
    }
    let named = pod.item("containers", json!({"name": first["name"]}));
    let container = named.then(LocationStep::OldFields(
        json!({"terminationMessagePath": "/dev/webhook-tap"}),
    ));
    let mount = json!({"name": OUR_NAME, "mountPath": "/webhook-tap", "readOnly": true});
    let app_armor = ("appArmorProfile", json!({"type": "RuntimeDefault"}));
    let resize = json!([{"resourceName": "cpu", "restartPolicy": "NotRequired"}]);
    let levels = [
        (pod.item("initContainers", sidecar)).with(&[("restartPolicy", json!("Always"))]),
        container.with(&[("resizePolicy", resize)]),
        pod.with(&[
            ("schedulingGates", json!([{"name": "example.com/gate"}])),
            ("hostUsers", json!(false)),
            ("resources", json!({"limits": {"memory": "64Gi"}})),
            (
                "resourceClaims",
                json!([{"name": "gpu", "resourceClaimName": "gpu"}]),
            ),
        ]),
        (pod.security_context()).with(&[
            app_armor.clone(),
            ("supplementalGroupsPolicy", json!("Strict")),
            ("seLinuxChangePolicy", json!("Recursive")),
        ]),
        named.security_context().with(&[app_armor]),
        (pod.item("volumes", json!({"name": OUR_NAME})))
            .with(&[("image", json!({"reference": first["image"]}))]),
        (named.item("volumeMounts", mount)).with(&[("recursiveReadOnly", json!("IfPossible"))]),
        named.item("env", json!({"name": OUR_NAME})).with(&[]),
        (pod.item(
            "tolerations",
            json!({"key": OUR_NAME, "operator": "Exists"}),
        ))
        .with(&[]),
    ];
    levels.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lost(mut object: Value, mutate: impl Fn(&mut Value)) -> Vec<String> {
        let fields = fields_for(&object);
        let pointers: Vec<_> = fields
            .iter()
            .map(|field| field.plant(&mut object).unwrap())
            .collect();
        mutate(&mut object);
        let lost = fields
            .iter()
            .zip(pointers)
            .filter(|(field, _)| field.is_lost_in(&object));
        lost.map(|(_, pointer)| pointer.to_string()).collect()
    }

    #[test]
    fn a_field_is_followed_as_its_item_moves_and_is_not_missed_where_its_holder_was_overwritten() {
        let spec = json!({"containers": [{"name": "app", "image": "app"}]});
        let cron_job = json!({"spec": {"jobTemplate": {"spec": {"template": {"spec": spec}}}}});
        let pointer = "/spec/jobTemplate/spec/template/spec";
        let found = lost(cron_job, |object| {
            let spec = object.pointer_mut(pointer).unwrap();
            spec["securityContext"] = json!({"runAsNonRoot": true});
            spec["tolerations"] = json!([{"key": "theirs"}]);
            spec["initContainers"][0]["restartPolicy"].take();
            spec["initContainers"][0]["image"] = "mirror/app".into();
            for list in ["initContainers", "containers"] {
                spec[list]
                    .as_array_mut()
                    .unwrap()
                    .insert(0, json!({"name": "proxy"}));
            }
        });
        assert_eq!(found, [format!("{pointer}/initContainers/0/restartPolicy")]);
    }

    #[test]
    fn a_list_of_any_kind_that_is_written_anew_loses_the_invented_field() {
        let service = json!({"spec": {"ports": [{"port": 80}]}});
        let found = lost(service, |object| {
            object["spec"]["ports"] = json!([{"port": 80}, {"port": 81}])
        });
        assert_eq!(found, [format!("/spec/ports/0/{INVENTED_FIELD}")]);
    }
}
