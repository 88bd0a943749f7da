//! Applying the rule for secrets to all that a trace prints of one object.

use serde_json::Value;

use super::checksum_marker::marker_for;
use super::result::{ObjectTrace, StepType};
use crate::output::NotChecked;
use crate::redact::{FieldRule, Secrets, TextFilter, WithholdReason, names_credentials};
use crate::util::json_diff::scalars;

/// The keys of the annotations that repeat one of the object's secret values.
pub fn secret_annotations(object: &Value) -> Vec<String> {
    let secrets = Secrets::of(FieldRule::default(), [object]);
    let mut keys = Vec::new();
    for (pointer, value) in scalars(object) {
        if let [.., map, key] = &pointer.keys()[..]
            && map == "annotations"
            && value.as_str().is_some_and(|text| secrets.are_in(text))
        {
            keys.push(key.clone());
        }
    }
    keys
}

/// Withholds the secret values of `objects`, and of the object after each step, from the trace and
/// from the notes about it.
pub fn redact<'a>(
    trace: &mut ObjectTrace,
    notes: &mut [NotChecked],
    objects: impl IntoIterator<Item = &'a Value>,
    keep_messages: bool,
) {
    let steps = trace.steps.iter_mut();
    let mut states: Vec<_> = steps.filter_map(|step| step.object_after.take()).collect();
    states.extend(objects.into_iter().cloned());
    let secrets = Secrets::of(FieldRule::for_kind(&trace.kind), &states);

    // A webhook can quote a credential in any encoding, so its words about one are withheld whole.
    // The apiserver's own words quote no value in a form that we would miss.
    let withholds_webhook_text = names_credentials(&trace.kind) && !keep_messages;
    let redact_message = |text: &mut String, is_built_in: bool| {
        if withholds_webhook_text && !is_built_in {
            *text = TextFilter::Closed(WithholdReason::Credentials).prose(text.as_str());
        }
        secrets.redact_message(text, marker_for);
    };

    let is_refused_by_built_in = trace
        .steps
        .iter()
        .any(|step| step.step_type == StepType::BuiltIn && step.message == trace.message);
    if let Some(message) = &mut trace.message {
        redact_message(message, is_refused_by_built_in);
    }
    for change in &mut trace.changes {
        secrets.redact_change(change);
    }
    for step in &mut trace.steps {
        for change in &mut step.changes {
            secrets.redact_change(change);
        }
        for text in step.message.iter_mut().chain(&mut step.warnings) {
            redact_message(text, step.step_type == StepType::BuiltIn);
        }
    }
    if let Some(field) = &mut trace.field {
        secrets.redact_value(&mut field.submitted, &field.path);
        for change in &mut field.set_by {
            secrets.redact_value(&mut change.before, &field.path);
            secrets.redact_value(&mut change.after, &field.path);
        }
    }
    for note in notes {
        secrets.redact_text(&mut note.what);
        secrets.redact_text(&mut note.reason);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::commands::trace::result::TraceStep;
    use crate::record::Effect;
    use crate::redact::WITHHELD;
    use crate::util::json_diff::changes;

    /// The redacted trace of a pod that one step made `object`, with this warning.
    fn redacted(object: &Value, warning: &str) -> ObjectTrace {
        let mut step =
            TraceStep::new(StepType::Mutating).patched(changes(&json!({}), object), object);
        step.warnings.push(warning.into());
        let mut trace = ObjectTrace {
            kind: "Pod".into(),
            namespace: None,
            name: "web".into(),
            operation: "CREATE",
            user: None,
            owner: None,
            result: Effect::Admitted,
            message: None,
            took_ms: 0.0,
            changes: Vec::new(),
            adds_up: None,
            steps: vec![step],
            field: None,
            trace_id: None,
        };
        redact(&mut trace, &mut [], [], false);
        trace
    }

    #[test]
    fn a_short_value_and_one_known_only_by_its_marker_leave_a_message() {
        let values =
            ["zq9", "true", &marker_for("s3cr3t-token")].map(|value| json!({"value": value}));
        let trace = redacted(
            &json!({"env": values}),
            r#"A=zq9 is true, and B is "s3cr3t-token"."#,
        );
        assert_eq!(
            trace.steps[0].warnings,
            [r#"A=[withheld] is true, and B is "[withheld]"."#]
        );
    }

    #[test]
    fn values_are_withheld_in_their_places_and_where_they_recur() {
        let pod = |value: &str, argument: &str, copy: &str| {
            let env = json!([
                {"name": "A", "value": value},
                {"name": "B", "valueFrom": {"secretKeyRef": {"key": "k"}}},
            ]);
            json!({
                "metadata": {"labels": {"env": "prod"}, "annotations": {"last": copy}},
                "spec": {"containers": [{"env": env, "args": [argument]}]},
            })
        };
        let object = pod(
            "hunter2",
            "--password=hunter2",
            r#"{"env":[{"value":"old"}]}"#,
        );
        let expected = pod(WITHHELD, "--password=[withheld]", WITHHELD);
        assert_eq!(
            redacted(&object, "").steps[0].changes,
            changes(&json!({}), &expected)
        );
    }

    #[test]
    fn an_annotation_that_repeats_an_env_value_is_secret() {
        let object = json!({
            "metadata": {"annotations": {"url": "db://hunter2", "team": "shop"}},
            "spec": {"env": [{"name": "A", "value": "hunter2"}]},
        });
        assert_eq!(secret_annotations(&object), ["url"]);
    }
}
