//! Webhooks of ours that match only our own labelled dry runs of a ConfigMap.
//!
//! Each dry run is labelled with the session and a case, by which it chooses the webhooks to call.

use std::time::Duration;

use serde_json::{Value, json};

use super::plan::AttachPlan;
use crate::cluster::kinds::{self, Kind};
use crate::cluster::{ApiError, Cluster};
use crate::record::PROBE_NAME;
use crate::session::guard::SessionGuard;
use crate::session::marker::config_map_rule;
use crate::webhooks::dry_run::{DryRun, DryRunOptions};
use crate::webhooks::{COPY_LABEL, OwnObject, OwnWebhook};

/// The label of our dry runs.
const CASE_LABEL: &str = "webhook-tap/probe";
/// The `timeoutSeconds` of a temporary webhook.
const CALL_TIMEOUT_SECONDS: u64 = 2;
/// The usual timeout of a whole dry run. It cuts short a hanging webhook that is called before ours.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

fn label_value(plan: &AttachPlan, case: &str) -> String {
    format!("{}-{case}", plan.undo.session)
}

/// The name under which the apiserver knows a temporary webhook.
pub fn full_name(name: &str) -> String {
    format!("{name}.probe.webhook-tap.invalid")
}

/// A webhook that is called for the dry runs of these cases.
pub fn entry(plan: &AttachPlan, name: &str, client_config: &Value, cases: &[&str]) -> Value {
    let values: Vec<String> = cases.iter().map(|case| label_value(plan, case)).collect();
    let selector = json!({"key": CASE_LABEL, "operator": "In", "values": values});
    OwnWebhook::new(&full_name(name), client_config)
        .field("rules", [config_map_rule()])
        .field("objectSelector", json!({"matchExpressions": [selector]}))
        .field(
            "admissionReviewVersions",
            [plan.state.webhook().review_version()],
        )
        .field("timeoutSeconds", CALL_TIMEOUT_SECONDS)
        .build()
}

/// Creates a configuration of these webhooks, which the undo record owns and listings leave out.
pub async fn register(
    guard: &SessionGuard,
    kind: Kind,
    name: &str,
    webhooks: Vec<Value>,
) -> Result<(), ApiError> {
    let configuration = OwnObject::new(kind, name)
        .label(COPY_LABEL, "true")
        .owned_by(guard.record.owner_reference())
        .webhooks(webhooks);
    guard.cluster.create(kind, &configuration.build()).await?;
    Ok(())
}

/// Sends a dry run of this case. The apiserver gives it up after `timeout`.
pub async fn dry_run(
    cluster: &Cluster,
    plan: &AttachPlan,
    case: &str,
    timeout: Duration,
) -> Result<(), ApiError> {
    let config_map = kinds::CONFIG_MAPS.with_type_meta(json!({"metadata": {
        "name": PROBE_NAME,
        "namespace": plan.namespace,
        "labels": {CASE_LABEL: label_value(plan, case)},
    }}));
    let options = DryRunOptions {
        timeout: Some(timeout),
        may_retry: true,
        ..DryRunOptions::default()
    };
    DryRun::create(kinds::CONFIG_MAPS, config_map)
        .submit(cluster, options)
        .await
        .object?;
    Ok(())
}
