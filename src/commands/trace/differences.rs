//! Which differences between two states of an object are anyone's doing.

use serde_json::Value;

use crate::util::json::Fields;
use crate::util::json_diff::{Op, ValueChange, changes};
use crate::util::json_pointer::{JsonPointer, each_string_mut};

/// The start of the name of a pod's volume for its token. The rest is random.
pub const TOKEN_VOLUME: &str = "kube-api-access-";

/// What the apiserver fills in for every kind.
const BOOKKEEPING: [&str; 6] = [
    "/status",
    "/metadata/uid",
    "/metadata/creationTimestamp",
    "/metadata/generation",
    "/metadata/name",
    "/metadata/selfLink",
];

/// What the apiserver sets for one kind, between the mutating webhooks and the validating ones.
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

/// The changes between two states of an object, without the apiserver's bookkeeping, and without
/// the empty values that Go's types add and drop.
pub fn meaningful_changes(before: &Value, after: &Value) -> Vec<ValueChange> {
    let is_empty = |value: &Value| match value {
        Value::Object(members) => members.is_empty(),
        Value::Array(items) => items.is_empty(),
        other => other.is_null() || other == "",
    };
    let is_dropped_zero = |change: &ValueChange| {
        change.op == Op::Remove && (change.before == false || change.before == 0)
    };
    let mut made = changes(before, after);
    made.retain(|change| {
        let is_nothing = is_empty(&change.before) && is_empty(&change.after);
        let is_bookkeeping = BOOKKEEPING.iter().any(|path| change.path.is_within(path));
        !(is_nothing || is_bookkeeping || is_dropped_zero(change))
    });
    made
}

/// Whether the apiserver itself sets this field after the mutating webhooks.
pub fn is_set_after_mutation(kind: &str, change: &ValueChange) -> bool {
    let paths = AFTER_MUTATION.iter().filter(|(listed, _)| *listed == kind);
    paths
        .flat_map(|(_, paths)| *paths)
        .any(|path| change.path.is_within(path))
}

/// The name of the volume that the apiserver gives a pod for its token.
fn token_volume(pod: &Value) -> Option<&str> {
    let mut names = pod
        .list("/spec/volumes")
        .iter()
        .map(|volume| volume.text("/name"));
    names.find(|name| name.starts_with(TOKEN_VOLUME))
}

/// The object with its token's volume named as in `earlier`, another result of the same request.
pub fn with_token_volume_of(earlier: &Value, mut object: Value) -> Value {
    if let (Some(wanted), Some(name)) = (
        token_volume(earlier),
        token_volume(&object).map(String::from),
    ) {
        each_string_mut(&mut object, &JsonPointer::default(), &mut |_, text| {
            if *text == name {
                *text = wanted.into();
            }
        });
    }
    object
}

/// The changes without those that also show between two runs of the same request.
pub fn without_noise(mut made: Vec<ValueChange>, noise: &[ValueChange]) -> Vec<ValueChange> {
    made.retain(|change| !noise.iter().any(|noisy| change.path.is_within(&noisy.path)));
    made
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn paths(changes: &[ValueChange]) -> Vec<&str> {
        changes.iter().map(|change| change.path.as_str()).collect()
    }

    #[test]
    fn bookkeeping_and_gos_empty_values_are_nobodys_doing() {
        let before = json!({"spec": {"hostNetwork": false, "paused": true}});
        let after = json!({
            "metadata": {"uid": "u", "namespace": "n"},
            "spec": {"resources": {}},
            "status": {"phase": "Pending"},
        });
        let made = meaningful_changes(&before, &after);
        assert_eq!(paths(&made), ["/metadata/namespace", "/spec/paused"]);
    }

    #[test]
    fn noise_hides_its_own_field_and_not_one_whose_name_starts_alike() {
        let made = changes(&json!({}), &json!({"at": 1, "attempt": 1}));
        let noise = changes(&json!({"at": 1}), &json!({"at": 2}));
        assert_eq!(paths(&without_noise(made, &noise)), ["/attempt"]);
    }
}
