//! Who set one field.

use serde_json::Value;

use super::result::{FieldChange, FieldHistory, Step};
use crate::util::json_diff::{origins, steps};

/// What stands in `earlier` for the field that `last` has at `path`. A container is followed by
/// its name, since a sidecar that is put before it changes its index.
fn counterpart<'a>(earlier: &'a Value, last: &Value, path: &[String]) -> &'a Value {
    let Some((step, rest)) = path.split_first() else {
        return earlier;
    };
    let index = step.parse::<usize>().ok();
    match (earlier, last, index) {
        (Value::Array(old), Value::Array(new), Some(index)) if index < new.len() => {
            let origin = origins(old, new)[index];
            origin.map_or(&Value::Null, |origin| {
                counterpart(&old[origin], &new[index], rest)
            })
        }
        (Value::Array(_), _, Some(index)) => counterpart(&earlier[index], &Value::Null, rest),
        _ => counterpart(&earlier[step], &last[step], rest),
    }
}

pub fn history(pointer: &str, submitted: &Value, chain: &[Step]) -> FieldHistory {
    let changed = || {
        chain
            .iter()
            .filter_map(|step| Some((step, step.left.as_ref()?)))
    };
    let last = changed().next_back().map_or(submitted, |(_, left)| left);
    let path = steps(pointer);
    // The apiserver writes a struct that nobody has set as an empty map.
    let value_in = |object| match counterpart(object, last, &path) {
        Value::Object(members) if members.is_empty() => Value::Null,
        value => value.clone(),
    };
    let (mut value, mut set_by) = (value_in(submitted), Vec::new());
    for (step, left) in changed() {
        let after = value_in(left);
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
        path: pointer.into(),
        submitted: value_in(submitted),
        set_by,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::commands::trace::StepType;

    #[test]
    fn a_container_is_followed_when_another_is_put_before_it() {
        let (app, proxy) = (
            |cpu| json!({"name": "app", "cpu": cpu}),
            json!({"name": "proxy", "cpu": 9}),
        );
        let chain = [
            ("inject", json!([proxy, app(1)])),
            ("size", json!([proxy, app(2)])),
        ];
        let chain = chain.map(|(name, left)| Step {
            webhook: Some(name.into()),
            left: Some(left),
            ..Step::new(StepType::Mutating)
        });
        let set_by = history("/1/cpu", &json!([app(1)]), &chain).set_by;
        let expected = json!([{"webhook": "size", "type": "mutating", "before": 1, "after": 2}]);
        assert_eq!(json!(set_by), expected);
    }
}
