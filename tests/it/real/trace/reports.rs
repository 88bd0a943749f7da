//! The object between steps is read exactly, however large it is and whatever webhooks do to it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::cluster::{TraceCluster, add, allowed, config_map, denied, pod};
use crate::support::assert_contains;

fn patched(patch: &Value) -> Value {
    let patch = BASE64_STANDARD.encode(patch.to_string());
    json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_hundred_variables_and_thirty_patches_keep_their_steps() {
    let cluster = TraceCluster::start();
    let label = |number: usize| {
        let resource = if number < 30 { "configmaps" } else { "pods" };
        cluster.hook(&format!("h{number}"), resource, move |_| {
            add(&format!("/metadata/labels/l{number}"), json!("x"))
        })
    };
    cluster
        .apiserver
        .register("mutating", "hooks", (0..=30).map(label).collect());
    let variable =
        |number| json!({"name": format!("V{number}"), "value": format!("{number:v>120}")});
    let mut large = pod();
    large["spec"]["containers"][0]["env"] = (0..100).map(variable).collect();
    let traced = cluster.trace(&large, "-o json");
    traced.assert_adds_up();
    assert_eq!(traced.steps(0), ["built-in patched", "h30 patched"]);

    let traced = cluster.trace(&config_map(json!({})), "-o json");
    traced.assert_adds_up();
    for number in 0..30 {
        let path = format!("/metadata/labels/l{number}");
        let expected = json!([{"op": "add", "path": path, "before": null, "after": "x"}]);
        assert_eq!(traced.step(&format!("h{number}"))["changes"], expected);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_large_object_a_large_patch_and_a_webhook_that_drops_managed_fields_keep_their_steps() {
    let cluster = TraceCluster::start();
    let edit = cluster.hook("edit", "configmaps", |request| {
        let data = &request["object"]["data"];
        let no_managers = json!({"op": "add", "path": "/metadata/managedFields", "value": []});
        let no_annotations = json!({"op": "add", "path": "/metadata/annotations", "value": {}});
        match data["do"].as_str() {
            Some("edit") => {
                let text = data["text"].as_str().unwrap();
                add("/data/text", text.replace('1', "2").into())
            }
            Some("grow") => add("/data/text", "é_%".repeat(5000).into()),
            Some("drop") => patched(&json!([no_managers])),
            Some("wipe") => patched(&json!([no_managers, no_annotations])),
            _ => allowed(),
        }
    });
    let undo = cluster.hook("undo", "configmaps", |_| {
        add("/data", json!({"text": "on"}))
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![edit, undo]);
    let trace = |data| cluster.trace(&config_map(data), "-o json");

    let half = "x".repeat(65_000);
    let edited = trace(json!({"do": "edit", "text": format!("{half}1{half}")}));
    edited.assert_adds_up();
    assert_eq!(edited.step("edit")["changes"][0]["path"], "/data/text");
    assert_eq!(edited.step("edit")["changes"][0]["after"], "[withheld]");
    let grown = trace(json!({"do": "grow"}));
    grown.assert_adds_up();
    assert_eq!(
        grown.step("edit")["changes"][0]["after"],
        "é_%".repeat(5000)
    );
    let dropped = trace(json!({"do": "drop"}));
    dropped.assert_adds_up();
    assert_eq!(
        dropped.steps(0),
        ["built-in allowed", "edit allowed", "undo patched"]
    );
    for (data, reason) in [
        (json!({"do": "wipe"}), "drops both"),
        (json!({"text": half.repeat(4)}), "too large"),
    ] {
        let found = trace(data).json();
        assert_eq!(found["objects"][0]["adds_up"], Value::Null);
        assert_contains(found["not_checked"].to_string(), &[reason]);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn webhooks_see_the_live_managers_and_a_value_that_only_a_refused_object_had() {
    let cluster = TraceCluster::start();
    cluster.apply(&config_map(json!({"a": "1"})));
    let managers = cluster.hook("managers", "configmaps", |request| {
        let entries = request["object"]["metadata"]["managedFields"].to_string();
        json!({"allowed": request["name"] == "sample" || entries.contains("kubectl")})
    });
    let inject = cluster.hook("inject", "pods", |_| {
        add(
            "/spec/containers/0/env",
            json!([{"name": "A", "value": "two words"}]),
        )
    });
    let sidecar = json!({"name": "proxy", "image": "proxy:1"});
    let more = cluster.hook("more", "pods", move |_| {
        add("/spec/containers/-", sidecar.clone())
    });
    cluster
        .apiserver
        .register("mutating", "hooks", vec![managers, inject, more]);
    let quote = cluster.hook("quote", "pods", |request| {
        let value = &request["object"]["spec"]["containers"][0]["env"][0]["value"];
        denied(&format!("{value} is right: {}", value == "two words"))
    });
    cluster
        .apiserver
        .register("validating", "hooks", vec![quote]);

    let updated = cluster.trace(&config_map(json!({"b": "2"})), "-o json");
    updated.assert_adds_up();
    assert_eq!(updated.step("managers")["outcome"], "allowed");
    let refused = cluster.trace(&pod(), "-o json");
    refused.assert_adds_up();
    assert_eq!(
        refused.step("quote")["message"],
        r#""[withheld]" is right: true"#
    );
}
