//! Who set one field.

use serde_json::Value;

use super::result::{FieldChange, FieldHistory, TraceStep};
use crate::util::json_diff::origins;
use crate::util::json_pointer::JsonPointer;

/// What stands in `earlier` for the field that `last` has at `path`. A container is followed by
/// its name, since a sidecar that is put before it changes its index.
pub fn counterpart<'a>(earlier: &'a Value, last: &Value, path: &[String]) -> &'a Value {
    let Some((key, rest)) = path.split_first() else {
        return earlier;
    };
    let index = key.parse::<usize>().ok();
    match (earlier, last, index) {
        (Value::Array(old), Value::Array(new), Some(index)) if index < new.len() => {
            let origin = origins(old, new)[index];
            origin.map_or(&Value::Null, |origin| {
                counterpart(&old[origin], &new[index], rest)
            })
        }
        (Value::Array(_), _, Some(index)) => counterpart(&earlier[index], &Value::Null, rest),
        _ => counterpart(&earlier[key], &last[key], rest),
    }
}

/// The steps that changed the field. `pointer` is its place in the object after the last step.
pub fn of(pointer: &JsonPointer, submitted: &Value, steps: &[TraceStep]) -> FieldHistory {
    let last = steps
        .iter()
        .rev()
        .find_map(|step| step.object_after.as_ref());
    in_object(last.unwrap_or(submitted), pointer, submitted, steps)
}

/// The steps that changed the field that `last` has at `pointer`.
pub fn in_object(
    last: &Value,
    pointer: &JsonPointer,
    submitted: &Value,
    steps: &[TraceStep],
) -> FieldHistory {
    let states = steps
        .iter()
        .filter_map(|step| Some((step, step.object_after.as_ref()?)));
    let path = pointer.keys();
    // The apiserver writes a struct that nobody has set as an empty map.
    let value_in = |object| match counterpart(object, last, &path) {
        Value::Object(members) if members.is_empty() => Value::Null,
        value => value.clone(),
    };
    let mut value = value_in(submitted);
    let mut set_by = Vec::new();
    for (step, object) in states {
        let after = value_in(object);
        if after != value {
            set_by.push(FieldChange {
                webhook: step.webhook.clone(),
                step_type: step.step_type,
                before: std::mem::replace(&mut value, after.clone()),
                after,
            });
        }
    }
    FieldHistory {
        path: pointer.clone(),
        submitted: value_in(submitted),
        set_by,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::commands::trace::result::StepType;

    /// The history of a field, as JSON, when each of these webhooks leaves its object.
    fn set_by(pointer: &str, submitted: Value, states: &[(&str, Value)]) -> Value {
        let step = |(name, object): &(&str, Value)| TraceStep {
            webhook: Some(name.to_string()),
            object_after: Some(object.clone()),
            ..TraceStep::new(StepType::Mutating)
        };
        let steps: Vec<_> = states.iter().map(step).collect();
        json!(of(&pointer.parse().unwrap(), &submitted, &steps).set_by)
    }

    #[test]
    fn a_container_is_followed_when_another_is_put_before_it() {
        let app = |cpu| json!({"name": "app", "cpu": cpu});
        let proxy = json!({"name": "proxy", "cpu": 9});
        let states = [
            ("inject", json!([proxy, app(1)])),
            ("size", json!([proxy, app(2)])),
        ];
        assert_eq!(
            set_by("/1/cpu", json!([app(1)]), &states),
            json!([{"webhook": "size", "type": "mutating", "before": 1, "after": 2}])
        );
        assert_eq!(
            set_by("/0/cpu", json!([app(1)]), &states),
            json!([{"webhook": "inject", "type": "mutating", "before": null, "after": 9}])
        );
    }

    #[test]
    fn an_empty_struct_is_unset_and_a_removal_is_a_change() {
        let states = [
            ("defaults", json!({"a/b": {}})),
            ("set", json!({"a/b": 1})),
            ("unset", json!({})),
        ];
        assert_eq!(
            set_by("/a~1b", json!({}), &states),
            json!([
                {"webhook": "set", "type": "mutating", "before": null, "after": 1},
                {"webhook": "unset", "type": "mutating", "before": 1, "after": null},
            ])
        );
    }
}
