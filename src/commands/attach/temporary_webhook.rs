//! Webhooks of ours that match only our own labelled dry runs of a ConfigMap.

use std::time::Duration;

use anyhow::Result;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::plan::Plan;
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::{ApiError, Cluster, Labels};
use crate::record::PROBE_NAME;
use crate::session::guard::Guard;
use crate::webhooks::AKS_ENFORCER_OFF;

const LABEL: &str = "webhook-tap/probe";
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// It cuts short a hanging webhook that is called before ours.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

fn labels(plan: &Plan, case: &str) -> Labels {
    [(LABEL.into(), format!("{}-{case}", plan.undo.session))].into()
}

/// `NAME.probe.webhook-tap.invalid`, called for the dry runs of these cases.
pub fn webhook(plan: &Plan, name: &str, client_config: &Value, cases: &[&str]) -> Value {
    let values: Vec<String> = cases
        .iter()
        .flat_map(|case| labels(plan, case).into_values())
        .collect();
    json!({
        "name": format!("{name}.probe.webhook-tap.invalid"),
        "clientConfig": client_config,
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}],
        "objectSelector": {"matchExpressions": [{"key": LABEL, "operator": "In", "values": values}]},
        "admissionReviewVersions": [plan.webhook().review_version()],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "timeoutSeconds": CALL_TIMEOUT.as_secs(),
    })
}

pub async fn register(guard: &Guard, kind: Kind, name: &str, webhooks: Vec<Value>) -> Result<()> {
    let metadata = json!({
        "name": name,
        "annotations": {AKS_ENFORCER_OFF: "true"},
        "ownerReferences": [guard.entry.owner_reference()],
    });
    let configuration = kind.labelled(json!({"metadata": metadata, "webhooks": webhooks}));
    guard.cluster.create(kind, &configuration).await?;
    Ok(())
}

/// The apiserver gives it up after `timeout`.
pub async fn dry_run(
    cluster: &Cluster,
    plan: &Plan,
    case: &str,
    timeout: Duration,
) -> Result<(), ApiError> {
    let metadata =
        json!({"name": PROBE_NAME, "namespace": plan.namespace, "labels": labels(plan, case)});
    let query = format!("&dryRun=All&timeout={}us", timeout.as_micros());
    let object = json!({"metadata": metadata});
    let sent = cluster
        .create_with::<IgnoredAny>(kinds::CONFIG_MAPS, &object, &query)
        .await;
    sent.map(drop)
}
