//! What follows from an object's steps. Nothing here does I/O.

use serde::Serialize;
use serde_json::Value;

use super::differences::TOKEN_VOLUME;
use super::result::{StepType, TraceStep};
use crate::explain::{complains_of_field, complains_of_parent};
use crate::output::changes::summary;
use crate::util::json::Fields;
use crate::util::json_diff::{Op, ValueChange, item_by_item};
use crate::util::string_enum;
use crate::util::text::{counted, some_of};

string_enum! {
    /// The sort of thing that a trace can conclude.
    TraceFindingCode {
        /// The apiserver refuses what a mutator wrote.
        InvalidAfterMutation = "invalid_after_mutation",
        /// A mutator makes a ReplicaSet's template differ from its Deployment's.
        ChildDiffers = "child_differs",
        /// A mutator changes its own result again.
        NotIdempotent = "not_idempotent",
        /// A label or an annotation would have an effect on the pod's template, and is on the workload.
        NotOnTemplate = "not_on_template",
        /// Running pods lack what a mutator gives a new one.
        MissingFromPods = "missing_from_pods",
    }
}

/// One conclusion about an object.
#[derive(Serialize)]
pub struct TraceFinding {
    pub code: TraceFindingCode,
    /// The webhook or policy that it is about.
    pub webhook: Option<String>,
    pub message: String,
    pub next: String,
    /// The running pods that it is about.
    pub pods: Vec<String>,
}

impl TraceFinding {
    fn of(code: TraceFindingCode, step: &TraceStep, what_it_does: &str, next: &str) -> Self {
        Self {
            code,
            webhook: step.webhook.clone(),
            message: format!("{} {what_it_does}", step.name()),
            next: next.into(),
            pods: Vec::new(),
        }
    }
}

fn paths(changes: &[ValueChange]) -> String {
    some_of(
        &changes
            .iter()
            .map(|change| &change.path)
            .collect::<Vec<_>>(),
        3,
    )
}

/// The mutators whose changes the apiserver's own refusal complains of.
pub fn invalid_after_mutation(steps: &[TraceStep], operation: &str) -> Vec<TraceFinding> {
    let refusal = steps
        .iter()
        .find(|step| step.step_type == StepType::BuiltIn && step.rejects());
    let Some(message) = refusal.and_then(|step| step.message.as_deref()) else {
        return Vec::new();
    };
    let is_in_a_name = |c: char| c.is_alphanumeric() || "-.".contains(c);
    let words: Vec<_> = message.split(|c| !is_in_a_name(c)).collect();
    let is_complained_of = |change: &ValueChange| {
        let keys = change.path.keys();
        complains_of_field(message, &keys, change.op == Op::Remove)
            || (operation == "UPDATE" && complains_of_parent(message, &keys))
            // A quota and Pod Security name a container or a volume, and no field.
            || change.after["name"].as_str().is_some_and(|name| words.contains(&name))
    };
    let next = match operation {
        "UPDATE" => "Limit it to CREATE, or have it leave this field alone in an update.",
        _ => "Mend what it writes, or exempt this object from it.",
    };
    let finding = |step: &TraceStep| {
        let mut changes = item_by_item(&step.changes);
        changes.retain(is_complained_of);
        let what = format!(
            "wrote what the apiserver refuses: {}, at {}.",
            summary(&changes),
            paths(&changes)
        );
        (!changes.is_empty())
            .then(|| TraceFinding::of(TraceFindingCode::InvalidAfterMutation, step, &what, next))
    };
    steps
        .iter()
        .filter(|step| step.is_mutation())
        .filter_map(finding)
        .collect()
}

/// The mutators that change what they have already changed.
pub fn not_idempotent(steps: &[TraceStep]) -> Vec<TraceFinding> {
    let finding = |step: &TraceStep| {
        let what = format!(
            "changes its own result again, at {}. An object that it sees twice, as in an update, never settles.",
            paths(&step.changes_again)
        );
        let next = "Have it leave alone what it has already changed.";
        TraceFinding::of(TraceFindingCode::NotIdempotent, step, &what, next)
    };
    steps
        .iter()
        .filter(|step| !step.changes_again.is_empty())
        .map(finding)
        .collect()
}

/// The mutators that make a ReplicaSet's template differ from its Deployment's. `lasting` is what
/// has changed in the end, since a later step may undo a change.
pub fn child_differs(steps: &[TraceStep], lasting: &[ValueChange]) -> Vec<TraceFinding> {
    let is_in_template = |change: &ValueChange| change.path.is_within("/spec/template");
    if !lasting.iter().any(is_in_template) {
        return Vec::new();
    }
    let finding = |step: &TraceStep| {
        let mut changes = step.changes.clone();
        changes.retain(is_in_template);
        let what = format!(
            "makes the ReplicaSet's template differ from its Deployment's, at {}. The controller then \
             finds no ReplicaSet that matches, and makes another, without end.",
            paths(&changes)
        );
        let next = "Drop replicasets from its rules.";
        (!changes.is_empty())
            .then(|| TraceFinding::of(TraceFindingCode::ChildDiffers, step, &what, next))
    };
    steps
        .iter()
        .filter(|step| step.is_mutation())
        .filter_map(finding)
        .collect()
}

/// The finding that a mutator would change the pod if its template had these keys of the workload.
pub fn not_on_template(step: &TraceStep, keys: &[String], workload: &Value) -> TraceFinding {
    let what = format!(
        "would change the pod ({}) if its template had {}. That is only on the {} itself, so the pod lacks it.",
        summary(&step.changes),
        some_of(keys, 4),
        workload.kind(),
    );
    let next = "Move it to the metadata of the pod's template.";
    TraceFinding::of(TraceFindingCode::NotOnTemplate, step, &what, next)
}

/// For each mutator, the running pods that lack something which it adds. `new_pod` is another result
/// of the same request: what even that lacks has a random name, or is taken out again.
pub fn missing_from_pods(
    steps: &[TraceStep],
    new_pod: &Value,
    pods: &[Value],
    restart: &str,
) -> Vec<TraceFinding> {
    let finding = |step: &TraceStep| {
        let object = step.object_after.as_ref()?;
        let is_lacked_by = |pod, change: &ValueChange| lacks(pod, object, &change.path.keys());
        let mut added = item_by_item(&step.changes);
        added.retain(|change| {
            change.op == Op::Add
                && !change.after.text("/name").starts_with(TOKEN_VOLUME)
                && !is_lacked_by(new_pod, change)
                && pods.iter().any(|pod| is_lacked_by(pod, change))
        });
        let lacking = pods
            .iter()
            .filter(|pod| added.iter().any(|change| is_lacked_by(pod, change)));
        let names: Vec<_> = lacking.map(|pod| pod.name().to_owned()).collect();
        let what = format!(
            "gives a new pod what is missing from {} of {}: {}. They are {}.",
            names.len(),
            counted(pods.len(), "running pod"),
            summary(&added),
            some_of(&names, 5),
        );
        let finding = TraceFinding::of(TraceFindingCode::MissingFromPods, step, &what, restart);
        (!names.is_empty()).then_some(TraceFinding {
            pods: names,
            ..finding
        })
    };
    steps
        .iter()
        .filter(|step| step.is_mutation())
        .filter_map(finding)
        .collect()
}

/// Whether `value` has nothing in the place that `model` has at `keys`. A list's item is known by
/// its name. If the item that the place is in is absent, `value` is of another template.
fn lacks(value: &Value, model: &Value, keys: &[String]) -> bool {
    let Some((key, rest)) = keys.split_first() else {
        return value.is_null();
    };
    let Some(item) = key.parse::<usize>().ok().and_then(|index| model.get(index)) else {
        return lacks(&value[key], &model[key], rest);
    };
    let is_same = |other: &&Value| match item.get("name") {
        Some(name) => other["name"] == *name,
        None => *other == item,
    };
    match value.list("").iter().find(is_same) {
        Some(found) => lacks(found, item, rest),
        None => rest.is_empty(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::record::finding_code::Fault;
    use crate::util::json_diff::changes;

    fn mutator(name: &str, before: &Value, after: &Value) -> TraceStep {
        let step = TraceStep {
            webhook: Some(name.into()),
            ..TraceStep::new(StepType::Mutating)
        };
        step.patched(changes(before, after), after)
    }

    fn pod(name: &str, containers: &[&str], volume: &str) -> Value {
        let containers: Vec<_> = containers
            .iter()
            .map(|name| json!({"name": name}))
            .collect();
        json!({"metadata": {"name": name}, "spec": {"containers": containers, "volumes": [{"name": volume}]}})
    }

    #[test]
    fn a_pod_misses_a_container_but_not_a_volume_whose_name_is_random() {
        let injected = |name, volume| pod(name, &["proxy", "app"], volume);
        let before = json!({"metadata": {"name": ""}, "spec": {"containers": [{"name": "app"}]}});
        let steps = [mutator("mesh", &before, &injected("", "x1"))];
        let pods = [injected("a", "x2"), pod("b", &["app"], "x3")];
        let found = missing_from_pods(&steps, &injected("", "x4"), &pods, "");
        assert_eq!(found[0].pods, ["b"]);
        assert!(missing_from_pods(&steps, &injected("", "x4"), &pods[..1], "").is_empty());
    }

    #[test]
    fn only_the_mutator_whose_container_a_quota_names_is_blamed() {
        let states = [&["app"][..], &["app", "log"], &["app", "log", "init"]]
            .map(|names| pod("", names, "v"));
        let message = "failed quota: q: must specify limits.cpu for: init";
        let steps = [
            mutator("logs", &states[0], &states[1]),
            mutator("secrets", &states[1], &states[2]),
            TraceStep::new(StepType::BuiltIn).denied(Fault::PolicyDenied, message.into()),
        ];
        let found = invalid_after_mutation(&steps, "CREATE");
        assert_eq!(
            found
                .iter()
                .map(|one| one.webhook.as_deref())
                .collect::<Vec<_>>(),
            [Some("secrets")]
        );
    }
}
