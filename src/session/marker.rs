//! A webhook entry that shows whether an apiserver admits by the write that added it.
//!
//! It matches only our own labelled dry run of a ConfigMap, and fails that with a `matchCondition`
//! that cannot be evaluated. So it is never called, and needs no server.

use std::time::Duration;

use serde_json::{Value, json};

use crate::cluster::{Cluster, kinds};
use crate::explain::Refusal;
use crate::record::PROBE_NAME;
use crate::util::json::Fields;
use crate::webhooks::OwnWebhook;
use crate::webhooks::dry_run::{DryRun, DryRunOptions};

/// The label of the dry run, whose value is the marker's name.
const LABEL: &str = "webhook-tap/marker";
/// An expression that fails for want of a key.
const FAILING_EXPRESSION: &str = "object.metadata.labels['webhook-tap/absent'] == ''";
/// The timeout of the dry run. It cuts short a hanging webhook that is called first.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// The rule of a webhook that is asked about our dry runs.
pub fn config_map_rule() -> Value {
    json!({
        "operations": ["CREATE"],
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["configmaps"],
    })
}

/// The marker of this name. An entry must have a `clientConfig`, so it borrows its neighbour's.
pub fn entry(name: &str, neighbour: &Value) -> Value {
    let condition = json!({"name": LABEL, "expression": FAILING_EXPRESSION});
    OwnWebhook::new(name, &neighbour["clientConfig"])
        .field("rules", [config_map_rule()])
        .field("objectSelector", json!({"matchLabels": {LABEL: name}}))
        .field("matchConditions", [condition])
        .field("timeoutSeconds", 1)
        .build()
}

/// Whether this apiserver has the marker in force. `None` if the dry run does not tell, as when the
/// user may not send it, or another webhook stops it first. `skipped` are the names of the webhooks
/// that nobody is sent to while the marker is there.
pub async fn is_in_force(cluster: &Cluster, name: &str, skipped: &[&str]) -> Option<bool> {
    // AKS keeps every webhook out of the system's namespaces.
    let namespace = match cluster.default_namespace() {
        system if system.starts_with("kube-") => "default",
        other => other,
    };
    let metadata = json!({"name": PROBE_NAME, "namespace": namespace, "labels": {LABEL: name}});
    let config_map = kinds::CONFIG_MAPS.with_type_meta(json!({"metadata": metadata}));
    let options = DryRunOptions {
        timeout: Some(REQUEST_TIMEOUT),
        may_retry: true,
        ..DryRunOptions::default()
    };
    let dry_run = DryRun::create(kinds::CONFIG_MAPS, config_map);
    match dry_run.submit(cluster, options).await.object {
        Ok(admitted) if admitted.at("/metadata/labels")[LABEL] == name => Some(false),
        Ok(_) => None,
        Err(error) => match error.refusal() {
            Refusal::MatchConditionFailed(errors) => errors.error(FAILING_EXPRESSION).map(|_| true),
            Refusal::CallFailed { webhook, .. } if skipped.contains(&webhook) => Some(false),
            _ => None,
        },
    }
}
