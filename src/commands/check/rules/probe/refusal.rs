//! A dry run that was refused although the webhook answered it.

use serde_json::Value;

use super::direct::Call;
use super::route::Scene;
use crate::admission::patched_object;
use crate::cluster::ApiError;
use crate::commands::check::report::Finding;
use crate::record::finding_code::Fault;
use crate::record::{Cause, Gate, Note};
use crate::util::json_diff::{Change, Op, changes, steps};
use crate::util::text::{capped, some_of};

/// As validation writes a field: `spec.containers[0].image`.
fn field_path(steps: &[String]) -> String {
    let step = |step: &String| match step.parse::<usize>() {
        Ok(index) => format!("[{index}]"),
        Err(_) => format!(".{step}"),
    };
    steps
        .iter()
        .map(step)
        .collect::<String>()
        .trim_start_matches('.')
        .into()
}

/// Whether validation complains of the field that was changed, or of the lack of one that was removed.
fn is_complained_of(change: &Change, error: &str) -> bool {
    let path = steps(&change.path);
    let Some((name, parent)) = path.split_last() else {
        return false;
    };
    let is_missed = change.op == Op::Remove
        && error.contains(&field_path(parent))
        && error.contains(name.as_str());
    is_missed
        || [":", ".", "["]
            .iter()
            .any(|end| error.contains(&(field_path(&path) + end)))
}

/// `direct` is what the webhook said of `object` when it was asked directly.
pub fn finding(
    scene: &Scene<'_>,
    error: &ApiError,
    object: &Value,
    direct: Option<&Call>,
    gate: Gate<'_>,
) -> Option<Finding> {
    let shown = capped(&error.shown(gate), 600);
    let reading = scene
        .read(&error.message)
        .filter(|found| found.is_denial() && found.webhook.as_ref() == Some(&scene.webhook.name));
    let verdict = direct.map(|call| &call.verdict);
    if let Some(reading) = reading {
        let noted = |note| verdict.filter(|verdict| verdict.notes.contains(&note));
        if let Some(verdict) = noted(Note::AccidentalDenial) {
            let message = format!("{}: {shown}", verdict.detail.as_deref().unwrap_or_default());
            return Some(scene.error(
                Fault::AccidentalDenial,
                message,
                "make it answer with `allowed`, in lower case",
            ));
        }
        let is_internal = reading.causes[0] == Fault::InternalErrorAsDenial.into()
            || noted(Note::InternalErrorAsDenial).is_some();
        let message = format!(
            "its denial looks like an error inside the webhook, and not like a policy's decision: {shown}"
        );
        return is_internal.then(|| {
            scene.error(
                Fault::InternalErrorAsDenial,
                message,
                "read its log; changing your object will not help",
            )
        });
    }
    let patch = serde_json::from_str(verdict?.changes.as_ref()?)
        .ok()
        .filter(|_| error.code == Some(422))?;
    let mut made = changes(object, &patched_object(object, &patch)?);
    made.retain(|change| is_complained_of(change, &error.message));
    let did = |change: &Change| match change.op {
        Op::Remove => format!("removes {}", gate.pointer(change.path.as_str())),
        _ => format!("sets {}", gate.pointer(change.path.as_str())),
    };
    let fix = match made.first()?.op {
        Op::Remove => {
            "upgrade it: a webhook built on API types that predate a field drops that field"
        }
        _ => "mend its patch",
    };
    let message = format!(
        "its patch {}, and the object is then invalid: {shown}",
        some_of(&made.iter().map(did).collect::<Vec<_>>(), 3)
    );
    Some(scene.error(Cause::InvalidPatch, message, fix))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_is_blamed_only_for_the_field_that_validation_names() {
        let error = "spec.initContainers[0].readinessProbe: Forbidden: may not be set for init containers without restartPolicy=Always";
        let pod = |container| json!({"spec": {"initContainers": [container]}});
        let before = pod(json!({"name": "a", "restartPolicy": "Always", "image": "1"}));
        for (after, is_blamed) in [
            (json!({"name": "a", "image": "1"}), true),
            (
                json!({"name": "a", "restartPolicy": "Always", "image": "1", "readinessProbe": {}}),
                true,
            ),
            (
                json!({"name": "a", "restartPolicy": "Always", "image": "2"}),
                false,
            ),
            (json!({"name": "a", "restartPolicy": "Always"}), false),
        ] {
            assert_eq!(
                is_complained_of(&changes(&before, &pod(after))[0], error),
                is_blamed
            );
        }
    }
}
