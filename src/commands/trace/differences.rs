//! Which differences between two states of an object are anyone's doing.

use serde_json::Value;

use crate::util::json_diff::{Change, Op, changes, is_within};

/// What the apiserver fills in for every kind.
const BOOKKEEPING: [&str; 6] = [
    "/status",
    "/metadata/uid",
    "/metadata/creationTimestamp",
    "/metadata/generation",
    "/metadata/name",
    "/metadata/selfLink",
];

/// What it sets for one kind, between the mutating webhooks and the validating ones.
const AFTER_MUTATION: [(&str, &[&str]); 7] = [
    ("Service", &["/spec"]),
    (
        "Job",
        &[
            "/spec/selector",
            "/spec/template/metadata/labels",
            "/metadata/labels",
        ],
    ),
    (
        "Namespace",
        &[
            "/spec/finalizers",
            "/metadata/labels/kubernetes.io~1metadata.name",
        ],
    ),
    (
        "DaemonSet",
        &["/metadata/annotations/deprecated.daemonset.template.generation"],
    ),
    (
        "PersistentVolumeClaim",
        &["/spec/dataSource", "/spec/dataSourceRef"],
    ),
    ("CertificateSigningRequest", &["/spec"]),
    (
        "Pod",
        &["/spec/affinity", "/spec/topologySpreadConstraints"],
    ),
];

/// Without bookkeeping, and without the empty values that Go's types add and drop.
pub fn by_the_apiserver(before: &Value, after: &Value) -> Vec<Change> {
    let is_empty = |value: &Value| match value {
        Value::Object(members) => members.is_empty(),
        Value::Array(items) => items.is_empty(),
        other => other.is_null() || other == "",
    };
    let is_dropped_zero =
        |change: &Change| change.op == Op::Remove && (change.before == false || change.before == 0);
    let mut made = changes(before, after);
    made.retain(|change| {
        let is_nothing = is_empty(&change.before) && is_empty(&change.after);
        let is_bookkeeping = BOOKKEEPING.iter().any(|path| is_within(&change.path, path));
        !(is_nothing || is_bookkeeping || is_dropped_zero(change))
    });
    made
}

pub fn is_set_after_mutation(kind: &str, change: &Change) -> bool {
    let paths = AFTER_MUTATION.iter().filter(|(listed, _)| *listed == kind);
    (paths.flat_map(|(_, paths)| *paths)).any(|path| is_within(&change.path, path))
}

/// Leaves out what also differs between two runs of the same thing.
pub fn without(mut made: Vec<Change>, noise: &[Change]) -> Vec<Change> {
    made.retain(|change| {
        !noise
            .iter()
            .any(|noisy| is_within(&change.path, &noisy.path))
    });
    made
}
