//! Two of Kubernetes' good practices for mutating webhooks: `keeps_list_items` and `mirror_pod`.

use serde_json::{Value, json};

use super::checks::{CheckOutcome, SkipReason};
use super::client::{CallResult, TestClient};
use super::generated_values::changes;
use super::newer_fields::{OUR_NAME, pod_specs};
use super::unknown_fields::{cannot_patch, no_patch};
use super::variants::{OBJECT, with_object};
use crate::record::Outcome;
use crate::util::json::{Fields, includes};
use crate::util::json_pointer::JsonPointer;
use crate::util::text::counted;

const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

/// An item of ours in one list of the object, and what tells it from the others there.
struct PlantedItem {
    list: JsonPointer,
    identity: Value,
}

/// Why a check of what a patch keeps cannot be made with this review.
fn has_no_patch(client: &TestClient<'_>, base: &Value, plain: &CallResult) -> Option<CheckOutcome> {
    cannot_patch(client, base).or_else(|| match plain.outcome {
        Outcome::Patched => None,
        Outcome::Allowed => Some(no_patch()),
        _ => Some(super::denied(client, plain)),
    })
}

fn not_admitted(client: &TestClient<'_>, what: &str, reply: &CallResult) -> CheckOutcome {
    let skip = if reply.is_answered() {
        SkipReason::Denied
    } else {
        SkipReason::Unanswered
    };
    skip.because(format!("{what} {}", client.describe(reply)))
}

/// Adds an item to each list that injectors write to.
fn plant_items(client: &TestClient<'_>, base: &Value, object: &mut Value) -> Vec<PlantedItem> {
    let named = json!({"name": OUR_NAME});
    let mut planted = Vec::new();
    for spec in pod_specs(object) {
        let container = spec.child("containers").child(0);
        let image = object.at(&container)["image"].clone();
        for (holder, key, item) in [
            (
                &spec,
                "initContainers",
                json!({"name": OUR_NAME, "image": image}),
            ),
            (&spec, "volumes", json!({"name": OUR_NAME, "emptyDir": {}})),
            (
                &spec,
                "tolerations",
                json!({"key": OUR_NAME, "operator": "Exists"}),
            ),
            (&spec, "imagePullSecrets", named.clone()),
            (
                &container,
                "env",
                json!({"name": OUR_NAME, "value": "kept"}),
            ),
            (
                &container,
                "volumeMounts",
                json!({"name": OUR_NAME, "mountPath": "/webhook-tap"}),
            ),
        ] {
            let list = holder.child(key);
            if client.schemas.keeps(base, &list) {
                let identity = if key == "tolerations" {
                    json!({"key": OUR_NAME})
                } else {
                    named.clone()
                };
                let items: Vec<_> = object.list(&list).iter().cloned().chain([item]).collect();
                list.write(object, &items.into());
                planted.push(PlantedItem { list, identity });
            }
        }
    }
    planted
}

impl PlantedItem {
    /// Whether the list was written anew without it. A webhook that only takes items out means to.
    fn is_overwritten(&self, sent: &Value, result: &Value) -> bool {
        // A sidecar may have been put before the container that holds the list.
        let list = match &self.list.keys()[..] {
            [spec @ .., containers, _, key] if containers == "containers" => {
                let containers = JsonPointer::from_keys(spec).child("containers");
                let name = &sent.list(&containers)[0]["name"];
                let own = result
                    .list(&containers)
                    .iter()
                    .find(|container| container["name"] == *name);
                own.map_or(&[][..], |container| container[key].list(""))
            }
            _ => result.list(&self.list),
        };
        let before = sent.list(&self.list);
        !list.iter().any(|item| includes(item, &self.identity))
            && list.iter().any(|item| !before.contains(item))
    }
}

pub async fn keeps_list_items(
    client: &TestClient<'_>,
    base: &Value,
    plain: &CallResult,
) -> CheckOutcome {
    if let Some(skipped) = has_no_patch(client, base, plain) {
        return skipped;
    }
    let mut object = base.at(OBJECT).clone();
    let planted = plant_items(client, base, &mut object);
    if planted.is_empty() {
        return SkipReason::NotApplicable
            .because("the object has no pod spec whose lists are known to reach it");
    }
    let review = with_object(base, object);
    let reply = client.send(&review).await;
    if !reply.is_admitted() {
        return not_admitted(client, "an object with an item in each list", &reply);
    }
    let lost = planted
        .iter()
        .filter(|item| item.is_overwritten(review.at(OBJECT), &reply.object));
    let lost: Vec<_> = lost.map(|item| item.list.clone()).collect();
    if lost.is_empty() {
        return CheckOutcome::Pass(format!(
            "its patch overwrote none of {}",
            counted(planted.len(), "list")
        ));
    }
    let evidence = format!(
        "its patch overwrites the items in {}",
        client.describe_paths(&reply, &lost)
    );
    CheckOutcome::fail("items_replaced", evidence, &review)
}

pub async fn mirror_pod(client: &TestClient<'_>, base: &Value, plain: &CallResult) -> CheckOutcome {
    if let Some(skipped) = has_no_patch(client, base, plain) {
        return skipped;
    }
    let mut pod = base.at(OBJECT).clone();
    if pod.kind() != "Pod" || base.text("/request/operation") != "CREATE" {
        return SkipReason::NotApplicable.because("the review is not the creation of a Pod");
    }
    if client
        .webhook()
        .is_some_and(|webhook| !webhook.match_conditions.is_empty())
    {
        return SkipReason::NotApplicable
            .because("its matchConditions may keep mirror pods from it");
    }
    JsonPointer::from_keys(["metadata", "annotations", MIRROR_ANNOTATION])
        .write(&mut pod, &"5d4f8c7b9d".into());
    JsonPointer::from_keys(["spec", "nodeName"]).write(&mut pod, &OUR_NAME.into());
    // A mirror pod is its Node's, and can have no service account.
    if let Some(spec) = pod["spec"].as_object_mut() {
        spec.retain(|key, _| !key.starts_with("serviceAccount"));
    }
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": OUR_NAME, "uid": OUR_NAME, "controller": true});
    JsonPointer::from_keys(["metadata", "ownerReferences"]).write(&mut pod, &json!([owner]));
    let mut review = with_object(base, pod);
    review["request"]["userInfo"] =
        json!({"username": format!("system:node:{OUR_NAME}"), "groups": ["system:nodes"]});
    let reply = client.send(&review).await;
    if !reply.is_admitted() {
        return not_admitted(client, "a mirror pod", &reply);
    }
    let changed = changes(review.at(OBJECT), &reply.object, client.ignored).into_iter();
    let (in_spec, others): (Vec<_>, Vec<_>) = changed
        .map(|change| change.path)
        .partition(|path| path.is_within("/spec"));
    match (&in_spec[..], &others[..]) {
        ([], []) => CheckOutcome::Pass("it left a mirror pod alone".into()),
        ([], _) => CheckOutcome::Pass("it changed only the metadata of a mirror pod".into()),
        _ => {
            let evidence = format!(
                "it changes {} of a mirror pod",
                client.describe_paths(&reply, &in_spec)
            );
            CheckOutcome::fail("mirror_pod_changed", evidence, &review)
        }
    }
}
