//! What an attach's pods may do. These rights are powerful, so every rule names its objects.

use serde_json::{Value, json};

use super::objects::metadata;
use super::plan::Plan;

use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::session::watch::places;

fn rule(kind: Kind, names: Value, verbs: &[&str]) -> Value {
    json!({
        "apiGroups": [kind.group],
        "resources": [kind.plural],
        "resourceNames": names,
        "verbs": verbs,
    })
}

/// A service account, with a role and a binding for each scope that has rules.
fn account(
    plan: &Plan,
    name: &str,
    cluster_wide: Vec<Value>,
    here: Vec<Value>,
) -> Vec<(Kind, Value)> {
    let namespace = plan.namespace.as_str();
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
        (kinds::ROLES, kinds::ROLE_BINDINGS, namespace, here),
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
    let labelled = |(kind, object): (Kind, Value)| (kind, kind.labelled(object));
    objects.into_iter().map(labelled).collect()
}

pub fn of_janitor(plan: &Plan, proxies: &[String]) -> Vec<(Kind, Value)> {
    let record = json!([plan.undo.record_name()]);
    let mut cluster_wide = vec![rule(kinds::VALIDATING, record, &["get", "patch", "delete"])];
    let mut here = vec![rule(kinds::PODS, json!(proxies), &["get", "delete"])];
    for place in places(&plan.undo.changes) {
        let rules = if place.namespace.is_empty() {
            &mut cluster_wide
        } else {
            &mut here
        };
        rules.push(rule(place.kind, json!([place.name]), &["get", "patch"]));
    }
    for place in places(&plan.undo.changes)
        .iter()
        .filter(|_| !plan.undo.copies.is_empty())
    {
        let copy = plan.undo.name_of_copy(place.name);
        cluster_wide.push(rule(place.kind, json!([copy]), &["get", "delete"]));
    }
    account(plan, &plan.name(), cluster_wide, here)
}

pub fn proxy_account(plan: &Plan) -> String {
    format!("{}-proxy", plan.name())
}

/// To watch the Secret whose key it serves anyway.
pub fn of_proxy(plan: &Plan) -> Vec<(Kind, Value)> {
    let Some(own) = plan
        .own_certificate
        .as_ref()
        .filter(|own| own.can_be_watched)
    else {
        return Vec::new();
    };
    let watch = rule(
        kinds::SECRETS,
        json!([own.secret]),
        &["get", "list", "watch"],
    );
    account(plan, &proxy_account(plan), Vec::new(), vec![watch])
}
