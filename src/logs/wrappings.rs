//! Taking the apiserver's lines out of the forms in which EKS, AKS and GKE export them.

use serde_json::{Value, json};

use crate::util::json::Fields;

/// Where an export has a list of entries.
const LISTS: [&str; 5] = ["events", "logEvents", "records", "entries", "items"];
/// Where an entry has a line as a string: in CloudWatch, in Azure's three forms, in Cloud Logging,
/// and in a container runtime's file.
const LINES: [&str; 7] = [
    "/message",
    "/@message",
    "/properties/log",
    "/log_s",
    "/Message",
    "/textPayload",
    "/log",
];
/// The columns of Azure's table `AKSAudit`, each with its field in an event.
const AKS_COLUMNS: [(&str, &str); 13] = [
    ("AuditId", "auditID"),
    ("Stage", "stage"),
    ("RequestUri", "requestURI"),
    ("Verb", "verb"),
    ("User", "user"),
    ("ImpersonatedUser", "impersonatedUser"),
    ("ObjectRef", "objectRef"),
    ("ResponseStatus", "responseStatus"),
    ("RequestObject", "requestObject"),
    ("ResponseObject", "responseObject"),
    ("RequestReceivedTime", "requestReceivedTimestamp"),
    ("StageReceivedTime", "stageTimestamp"),
    ("Annotations", "annotations"),
];

/// Adds the lines in this entry to `lines`, each as the apiserver wrote it.
pub fn unwrap(entry: &Value, lines: &mut Vec<String>) {
    let list = entry
        .as_array()
        .or_else(|| LISTS.iter().find_map(|key| entry[key].as_array()));
    if let Some(list) = list {
        for item in list {
            unwrap(item, lines);
        }
    } else if entry["auditID"].is_string() || entry.text("/apiVersion").starts_with("audit.k8s.io/")
    {
        lines.push(entry.to_string());
    } else if entry["AuditId"].is_string() {
        lines.push(from_aks_row(entry).to_string());
    } else if entry.text("/protoPayload/serviceName") == "k8s.io"
        || entry.text("/resource/type") == "k8s_cluster"
    {
        lines.push(from_gke_entry(entry).to_string());
    } else if let Some(line) = LINES.iter().find_map(|pointer| entry.at(pointer).as_str()) {
        lines.push(line.into());
    }
}

fn from_aks_row(row: &Value) -> Value {
    let field = |(column, field): &(&'static str, &'static str)| {
        let value = match row[column].as_str() {
            // `az monitor log-analytics query` gives each object as a string.
            Some(text) if text.starts_with('{') => serde_json::from_str(text).ok()?,
            Some("" | "None" | "skipped-too-big-size-object") => return None,
            _ => row.get(column)?.clone(),
        };
        Some((*field, value))
    };
    AKS_COLUMNS.iter().filter_map(field).collect()
}

fn from_gke_entry(entry: &Value) -> Value {
    let payload = &entry["protoPayload"];
    let is_last = entry.at("/operation/last") == true || entry["operation"].is_null();
    let is_dry_run = !entry["labels"]["command.gke.io/dryRun"].is_null();
    let verb = payload.text("/methodName").rsplit('.').next();
    // The status is gRPC's, where 0 is success and 4 a timeout.
    let code = match payload.at("/status/code").as_u64().unwrap_or(0) {
        0 => 200,
        4 => 504,
        2 | 13 | 14 => 500,
        _ => 400,
    };
    json!({
        "auditID": entry.at("/operation/id").as_str().unwrap_or(entry.text("/insertId")),
        "stage": if is_last { "ResponseComplete" } else { "ResponseStarted" },
        "requestURI": if is_dry_run { "?dryRun=All" } else { "" },
        "verb": verb,
        "user": {"username": payload.at("/authenticationInfo/principalEmail")},
        "objectRef": gke_object(payload.text("/resourceName")),
        "responseStatus": {"code": code, "message": payload.at("/status/message")},
        "requestObject": payload["request"],
        "responseObject": payload["response"],
        "requestReceivedTimestamp": entry["timestamp"],
        "annotations": entry["labels"],
    })
}

/// Reads a name such as `core/v1/namespaces/shop/pods/web/status`.
fn gke_object(resource_name: &str) -> Value {
    let parts: Vec<_> = resource_name.split('/').collect();
    let (group, version, namespace, rest) = match &parts[..] {
        [group, version, "namespaces", namespace, rest @ ..]
            if !matches!(rest, [] | ["status" | "finalize"]) =>
        {
            (group, version, Some(namespace), rest)
        }
        [group, version, rest @ ..] => (group, version, None, rest),
        _ => return Value::Null,
    };
    json!({
        "apiGroup": if *group == "core" { "" } else { group },
        "apiVersion": version,
        "namespace": namespace,
        "resource": rest.first(),
        "name": rest.get(1),
        "subresource": rest.get(2),
    })
}
