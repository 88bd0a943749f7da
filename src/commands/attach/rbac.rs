//! The RBAC objects of an attach's pods. Their permissions are powerful, so every rule names its
//! objects.

use serde_json::{Value, json};

use super::objects::metadata;
use super::plan::AttachPlan;

use crate::cluster::kinds::{self, Kind};
use crate::session::undo_record::targets;

fn rule(kind: Kind, names: Value, verbs: &[&str]) -> Value {
    json!({
        "apiGroups": [kind.group],
        "resources": [kind.plural],
        "resourceNames": names,
        "verbs": verbs,
    })
}

/// A service account in `namespace`, with a role and a binding for each scope that has rules. The
/// namespaced ones hold where the proxies are.
fn account(
    plan: &AttachPlan,
    name: &str,
    namespace: &str,
    cluster_wide: Vec<Value>,
    namespaced: Vec<Value>,
) -> Vec<(Kind, Value)> {
    let mut objects = vec![(
        kinds::SERVICE_ACCOUNTS,
        json!({"metadata": metadata(name, namespace)}),
    )];
    for (role, binding, scope, rules) in [
        (
            kinds::CLUSTER_ROLES,
            kinds::CLUSTER_ROLE_BINDINGS,
            "",
            cluster_wide,
        ),
        (
            kinds::ROLES,
            kinds::ROLE_BINDINGS,
            &plan.namespace,
            namespaced,
        ),
    ] {
        if rules.is_empty() {
            continue;
        }
        let metadata = metadata(name, scope);
        let subjects = json!([{"kind": "ServiceAccount", "name": name, "namespace": namespace}]);
        let reference = json!({"apiGroup": role.group, "kind": role.kind, "name": name});
        objects.push((role, json!({"metadata": metadata, "rules": rules})));
        objects.push((
            binding,
            json!({"metadata": metadata, "roleRef": reference, "subjects": subjects}),
        ));
    }
    let complete = |(kind, object): (Kind, Value)| (kind, kind.with_type_meta(object));
    objects.into_iter().map(complete).collect()
}

/// The janitor's account. It may undo the session's changes and delete its proxies and its record.
pub fn of_janitor(plan: &AttachPlan, proxies: &[String]) -> Vec<(Kind, Value)> {
    let record = json!([plan.undo.record_name()]);
    let mut cluster_wide = vec![rule(kinds::VALIDATING, record, &["get", "patch", "delete"])];
    let mut namespaced = vec![rule(kinds::PODS, json!(proxies), &["get", "delete"])];
    let changed = targets(&plan.undo.changes);
    for target in &changed {
        let rules = if target.namespace.is_empty() {
            &mut cluster_wide
        } else {
            &mut namespaced
        };
        rules.push(rule(target.kind, json!([target.name]), &["get", "patch"]));
    }
    if !plan.undo.copies.is_empty() {
        for target in &changed {
            let copy = plan.undo.name_of_copy(target.name);
            cluster_wide.push(rule(target.kind, json!([copy]), &["get", "delete"]));
        }
    }
    account(
        plan,
        &plan.name(),
        plan.janitor_namespace(),
        cluster_wide,
        namespaced,
    )
}

/// The name of the proxies' service account.
pub fn proxy_account(plan: &AttachPlan) -> String {
    format!("{}-proxy", plan.name())
}

/// The proxies' account, if they need one. It may watch the Secret whose key they serve anyway.
pub fn of_proxy(plan: &AttachPlan) -> Vec<(Kind, Value)> {
    let Some(own) = plan.watched_certificate() else {
        return Vec::new();
    };
    let watch = rule(
        kinds::SECRETS,
        json!([own.secret]),
        &["get", "list", "watch"],
    );
    account(
        plan,
        &proxy_account(plan),
        &plan.namespace,
        Vec::new(),
        vec![watch],
    )
}
