//! Fields that a webhook's types may not know, and where in an object they go.
//!
//! A lost field proves little if what held it was overwritten on purpose. So each is planted beside
//! an old field with a value of ours, and counts as lost only where that one is still there.

use serde_json::{Value, json};

use crate::util::json::{Fields, includes};
use crate::util::json_diff::{child, steps};

/// No policy can be about it, so only a decoder drops it.
const INVENTED: &str = "fieldOfALaterRelease";
const OURS: &str = "webhook-tap-test";
const DEEPEST_TEMPLATE: usize = 6;
const MOST_LISTS: usize = 4;

#[derive(Clone)]
enum Step {
    Member(String),
    /// The item of this list that has all that the value has. If there is none, the value is added.
    Item(String, Value),
    /// Old fields that are set here.
    Witness(Value),
}

#[derive(Clone, Default)]
struct Place(Vec<Step>);

pub struct Field {
    place: Place,
    key: &'static str,
    value: Value,
}

impl Place {
    fn at(pointer: &str) -> Self {
        Self(steps(pointer).into_iter().map(Step::Member).collect())
    }

    fn then(&self, step: Step) -> Self {
        Self([&self.0[..], &[step]].concat())
    }

    fn item(&self, list: &str, identity: Value) -> Self {
        self.then(Step::Item(list.into(), identity))
    }

    fn security_context(&self) -> Self {
        let context = self.then(Step::Member("securityContext".into()));
        context.then(Step::Witness(json!({"runAsGroup": 20417})))
    }

    /// The members of `real`, and an invented one.
    fn with(&self, real: &[(&'static str, Value)]) -> Vec<Field> {
        let all = real.iter().cloned().chain([(INVENTED, json!("kept"))]);
        let field = |(key, value)| Field {
            place: self.clone(),
            key,
            value,
        };
        all.map(field).collect()
    }
}

impl Field {
    /// Whether no webhook would remove it on purpose. Without its `restartPolicy`, a sidecar
    /// is an init container that never ends.
    pub fn is_never_unwanted(&self) -> bool {
        self.key == "restartPolicy" || self.is_invented()
    }

    pub fn is_invented(&self) -> bool {
        self.key == INVENTED
    }

    /// Makes what is to hold it, and gives that with its pointer.
    pub fn prepare<'v>(&self, object: &'v mut Value) -> Option<(&'v mut Value, String)> {
        let (mut here, mut pointer) = (object, String::new());
        for step in &self.place.0 {
            match step {
                Step::Member(key) => {
                    here = here.as_object_mut()?.entry(key).or_insert(json!({}));
                    pointer = child(&pointer, key);
                }
                Step::Item(list, identity) => {
                    let items = here.as_object_mut()?.entry(list).or_insert(json!([]));
                    let items = items.as_array_mut()?;
                    let found = items.iter().position(|item| includes(item, identity));
                    let index = found.unwrap_or(items.len());
                    items.extend(found.is_none().then(|| identity.clone()));
                    here = &mut items[index];
                    pointer = format!("{}/{index}", child(&pointer, list));
                }
                Step::Witness(old) => here.as_object_mut()?.extend(old.as_object()?.clone()),
            }
        }
        Some((here, pointer))
    }

    /// Gives its pointer. A value that is already there stays.
    pub fn plant(&self, object: &mut Value) -> Option<String> {
        let (holder, pointer) = self.prepare(object)?;
        let member = holder
            .as_object_mut()?
            .entry(self.key)
            .or_insert(Value::Null);
        if member.is_null() {
            *member = self.value.clone();
        }
        Some(child(&pointer, self.key))
    }

    pub fn is_lost_in(&self, result: &Value) -> bool {
        let holder = self
            .place
            .0
            .iter()
            .try_fold(result, |here, step| match step {
                Step::Member(key) => here.get(key),
                Step::Item(list, identity) => {
                    // The webhook may well change our item's image, say.
                    let name = identity.get("name").map(|name| json!({"name": name}));
                    let wanted = name
                        .as_ref()
                        .filter(|_| identity["name"] == OURS)
                        .unwrap_or(identity);
                    here[list]
                        .as_array()?
                        .iter()
                        .find(|item| includes(item, wanted))
                }
                Step::Witness(old) => includes(here, old).then_some(here),
            });
        holder.is_some_and(|holder| holder.is_object() && holder[self.key].is_null())
    }
}

/// The pointers of a Pod's spec, or of those of the pod templates in any kind.
pub fn pod_specs(object: &Value) -> Vec<String> {
    fn search(value: &Value, pointer: String, depth: usize) -> Vec<String> {
        if value["containers"][0]["name"].is_string() {
            return vec![pointer];
        }
        let members = value
            .as_object()
            .filter(|_| depth > 0)
            .into_iter()
            .flatten();
        let within =
            members.flat_map(|(key, member)| search(member, child(&pointer, key), depth - 1));
        within.take(2).collect()
    }
    search(&object["spec"], "/spec".into(), DEEPEST_TEMPLATE)
}

/// The most harmful to lose comes first.
pub fn fields_for(object: &Value) -> Vec<Field> {
    let specs = pod_specs(object);
    let mut fields: Vec<_> = specs
        .iter()
        .flat_map(|spec| in_pod_spec(object, spec))
        .collect();
    let mut levels = vec![String::new(), "/metadata".into(), "/spec".into()];
    for spec in &specs {
        let around = spec.match_indices('/').map(|(at, _)| &spec[..at]);
        levels.extend(around.flat_map(|level| [level.to_owned(), child(level, "metadata")]));
    }
    levels.sort();
    levels.dedup();
    let has_members = |level: &str| {
        object
            .at(level)
            .as_object()
            .is_some_and(|map| !map.is_empty())
    };
    levels.retain(|level| has_members(level) && !specs.contains(level));
    fields.extend(levels.iter().flat_map(|level| Place::at(level).with(&[])));
    if !specs.iter().any(|spec| spec == "/spec") {
        let members = object["spec"].as_object().into_iter().flatten();
        let lists = members
            .filter(|(_, list)| list[0].is_object())
            .take(MOST_LISTS);
        let firsts = lists.map(|(key, list)| Place::at("/spec").item(key, list[0].clone()));
        fields.extend(firsts.flat_map(|first| first.with(&[])));
    }
    fields
}

fn in_pod_spec(object: &Value, pointer: &str) -> Vec<Field> {
    let (pod, first) = (Place::at(pointer), &object.at(pointer)["containers"][0]);
    // What a policy let through in the first container, it will in this one.
    let mut sidecar = json!({"name": OURS});
    for key in ["image", "resources", "securityContext"] {
        if let Some(value) = first.get(key) {
            sidecar[key] = value.clone();
        }
    }
    let named = pod.item("containers", json!({"name": first["name"]}));
    let container = named.then(Step::Witness(
        json!({"terminationMessagePath": "/dev/webhook-tap"}),
    ));
    let mount = json!({"name": OURS, "mountPath": "/webhook-tap", "readOnly": true});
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
        (pod.item("volumes", json!({"name": OURS})))
            .with(&[("image", json!({"reference": first["image"]}))]),
        (named.item("volumeMounts", mount)).with(&[("recursiveReadOnly", json!("IfPossible"))]),
        named.item("env", json!({"name": OURS})).with(&[]),
        (pod.item("tolerations", json!({"key": OURS, "operator": "Exists"}))).with(&[]),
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
        lost.map(|(_, pointer)| pointer).collect()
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
        assert_eq!(found, [format!("/spec/ports/0/{INVENTED}")]);
    }
}
