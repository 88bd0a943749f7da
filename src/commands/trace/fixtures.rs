//! Webhooks, policies and answers for the unit tests of this folder.

use std::time::Duration;

use serde_json::{Value, json};

use super::chain::{AdmissionChain, BoundPolicy};
use super::temporary_webhooks::TemporaryWebhooks;
use crate::cluster::ApiError;
use crate::cluster::kinds::{Kind, PODS};
use crate::webhooks::dry_run::DryRunResult;
use crate::webhooks::{Registration, WebhookConfiguration};

/// The rule for creations of one resource of the core group.
pub fn rule(resource: &str) -> Value {
    json!({
        "operations": ["CREATE"],
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": [resource],
    })
}

/// The webhook `a.example.com` for pods, with these fields set.
pub fn webhook(kind: Kind, fields: Value) -> Registration {
    let mut entry = json!({
        "name": "a.example.com",
        "clientConfig": {"url": "https://a.example.com"},
        "rules": [rule("pods")],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    });
    for (key, value) in fields.as_object().unwrap() {
        entry[key] = value.clone();
    }
    let configuration = json!({"metadata": {"name": "hooks"}, "webhooks": [entry]});
    let configuration = WebhookConfiguration::read(&kind.with_type_meta(configuration));
    configuration.unwrap().webhooks.remove(0)
}

/// The policy `p` for pods, with the binding `b`.
pub fn policy(action: &str, failure_policy: &str) -> BoundPolicy {
    let spec = json!({
        "failurePolicy": failure_policy,
        "matchConstraints": {"resourceRules": [rule("pods")]},
        "validations": [{"expression": "true"}],
    });
    let binding = json!({"policyName": "p", "validationActions": [action]});
    let policy = json!({"metadata": {"name": "p"}, "spec": spec});
    BoundPolicy::new(
        &policy,
        &json!({"metadata": {"name": "b"}, "spec": binding}),
    )
    .unwrap()
}

pub fn chain(webhooks: Vec<Registration>, policies: Vec<BoundPolicy>) -> AdmissionChain {
    AdmissionChain {
        webhooks,
        policies,
        ..AdmissionChain::default()
    }
}

/// The temporary webhooks of the session `s`, for pods in the namespace `shop`.
pub fn temporary_webhooks() -> TemporaryWebhooks {
    TemporaryWebhooks {
        session: "s".into(),
        resources: vec![PODS.served(true)],
        namespaces: ["shop".into()].into(),
        is_labelled: true,
        copies_policies: true,
        refused_policies: Default::default(),
        has_cel_format: true,
    }
}

pub fn api_error(code: u16, message: &str) -> ApiError {
    ApiError {
        code: Some(code),
        message: message.into(),
    }
}

pub fn result(object: Result<Value, ApiError>) -> DryRunResult {
    DryRunResult {
        object,
        warnings: Vec::new(),
        took: Duration::ZERO,
    }
}

/// The refusal for expressions with these tags and errors, as the apiserver words it.
pub fn failed_conditions(errors: &[(&str, &str)]) -> ApiError {
    let sentence =
        |(tag, error): &(&str, &str)| format!("expression 'x // {tag}' resulted in error: {error}");
    let mut list = errors.iter().map(sentence).collect::<Vec<_>>().join(", ");
    if errors.len() > 1 {
        list = format!("[{list}]");
    }
    api_error(403, &format!("pods \"web\" is forbidden: {list}"))
}
