//! Applying the rule for secrets to all that a trace prints of one object.

use serde_json::Value;

use super::TraceOptions;
use super::result::{ObjectTrace, StepType};
use crate::output::NotChecked;
use crate::redact::{FieldRule, Secrets, TextFilter, WithholdReason, names_credentials};
use crate::util::json::Fields;

/// The objects whose secret values a trace may repeat, beside the object after each step.
pub struct SecretSources<'a> {
    /// The object as the user gave it, and the live one that it updates.
    pub submitted: Vec<&'a Value>,
    /// The baseline's result, or null.
    pub admitted: &'a Value,
    /// The Secrets and the like in the same files.
    pub credentials: &'a [Value],
}

impl SecretSources<'_> {
    /// All free text that the user gave is secret. What webhooks add is what a trace is to show, so
    /// of that only `env` values and passwords are.
    fn secrets(&self, kind: &str, after_steps: &[Value], shows_env: bool) -> Secrets<'static> {
        let rule = FieldRule {
            shows_env,
            ..FieldRule::for_kind(kind)
        };
        let mut secrets = Secrets::of(rule.clone(), []);
        for object in after_steps.iter().chain([self.admitted]) {
            secrets.add(rule.clone(), object);
            secrets.add_passwords(object);
        }
        let with_free_text = FieldRule {
            withholds_free_text: true,
            ..rule
        };
        for object in &self.submitted {
            secrets.add(with_free_text.clone(), object);
            secrets.add_passwords(object);
        }
        for object in self.credentials {
            // A Secret's annotations, such as its Helm release, are on the objects beside it too.
            let rule = FieldRule {
                shows_only_listed: object.kind() != "Secret",
                ..FieldRule::for_kind(object.kind())
            };
            secrets.add(rule, object);
        }
        secrets
    }
}

/// Withholds the secret values from the trace and from the notes about it.
pub fn redact(
    trace: &mut ObjectTrace,
    notes: &mut [NotChecked],
    sources: &SecretSources<'_>,
    options: &TraceOptions,
) {
    let steps = trace.steps.iter_mut();
    let states: Vec<_> = steps.filter_map(|step| step.object_after.take()).collect();
    let secrets = sources.secrets(&trace.kind, &states, options.keep_env);

    // A webhook can quote a credential in any encoding, so its words about one are withheld whole.
    // The apiserver's own words quote no value in a form that we would miss.
    let withholds_webhook_text = names_credentials(&trace.kind) && !options.keep_messages;
    let redact_message = |text: &mut String, is_built_in: bool| {
        if withholds_webhook_text && !is_built_in {
            *text = TextFilter::Closed(WithholdReason::Credentials).prose(text.as_str());
        }
        secrets.redact_message(text);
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
    for difference in &mut trace.live_differences {
        secrets.redact_change(&mut difference.change);
    }
    for finding in &mut trace.findings {
        secrets.redact_text(&mut finding.message);
    }
    for step in &mut trace.steps {
        for change in &mut step.changes {
            secrets.redact_change(change);
        }
        if let Some(reason) = &mut step.reason {
            secrets.redact_text(reason);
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
        redacted_beside(&Value::Null, &[], object, warning)
    }

    fn redacted_beside(
        submitted: &Value,
        credentials: &[Value],
        object: &Value,
        warning: &str,
    ) -> ObjectTrace {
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
            assumed: false,
            findings: Vec::new(),
            live_differences: Vec::new(),
            result: Effect::Admitted,
            message: None,
            took_ms: 0.0,
            changes: Vec::new(),
            adds_up: None,
            steps: vec![step],
            field: None,
            trace_id: None,
        };
        let sources = SecretSources {
            submitted: vec![submitted],
            admitted: &Value::Null,
            credentials,
        };
        redact(&mut trace, &mut [], &sources, &TraceOptions::default());
        trace
    }

    #[test]
    fn a_short_value_and_a_long_one_leave_a_message() {
        let values = ["zq9", "true", "s3cr3t-token"].map(|value| json!({"value": value}));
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
    fn the_users_text_and_secrets_are_withheld_and_a_webhooks_own_text_is_shown() {
        let submitted = json!({"metadata": {"annotations": {"note": "open sesame"}}});
        let secret = json!({
            "kind": "Secret",
            "metadata": {"annotations": {"release": "shop-front"}},
            "stringData": {"a": "hunter2", "pin": "4938"},
        });
        let object = |[copy, image, pin, token]: [&str; 4]| {
            let arguments = ["proxy", "--mode=shop-front", "--token", token];
            json!({"copy": copy, "image": image, "code": pin, "args": arguments})
        };
        let added = object(["was: open sesame", "app:hunter2", "4938", "abcdefgh"]);
        assert_eq!(
            redacted_beside(&submitted, &[secret], &added, "").steps[0].changes,
            changes(&json!({}), &object([WITHHELD; 4]))
        );
    }
}
