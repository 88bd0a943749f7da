//! Undo records that this build did not write.

use serde_json::{Value, json};

use super::{MUTATING, for_each};
use crate::support::apiserver::Apiserver;
use crate::support::in_repository;
use crate::support::process::{Process, run};
use crate::support::registered_webhook::{CONFIGURATIONS, status};

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn of_what_a_record_lists_only_what_it_owns_is_deleted() {
    let apiserver = Apiserver::start(&[]);
    let create = |collection: &str, metadata: Value| {
        let path = format!("{collection}/{}", metadata["name"].as_str().unwrap());
        apiserver.create(collection, &json!({"metadata": metadata}));
        path
    };
    let cases = [("detach", "0a1b2c3d"), ("janitor", "4e5f6a7b")];
    for_each(&cases, |&(restorer, session)| {
        let namespace = create("/api/v1/namespaces", json!({"name": restorer}));
        let collection = format!("{namespace}/configmaps");
        let another_owner =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "a", "uid": "another"});
        let theirs = [
            create(&collection, json!({"name": "settings"})),
            create(
                &collection,
                json!({"name": format!("webhook-tap-{session}"), "ownerReferences": [another_owner]}),
            ),
            create(
                CONFIGURATIONS,
                json!({"name": format!("policy-{restorer}")}),
            ),
            namespace,
        ];
        let probe = format!("0-webhook-tap-{session}");
        let mut listed = theirs.to_vec();
        listed.extend([
            format!("{collection}/"),
            format!("{collection}?labelSelector=!a"),
            collection,
            format!("{MUTATING}/{probe}"),
        ]);
        let name = format!("{restorer}.example.com");
        let webhook = json!({"type": "validating", "configuration": "absent", "name": name});
        let undo = json!({
            "version": 2, "kind": "attach", "session": session, "by": "admin", "webhooks": [webhook],
            "service": null, "changes": [], "proxies": listed, "created": listed, "copies": listed,
        });
        let name = format!("webhook-tap-attach-{restorer}");
        let annotations =
            json!({"webhook-tap/undo": undo.to_string(), "webhook-tap/state": "switched"});
        let labels = json!({"webhook-tap/undo": "attach"});
        let record = create(
            CONFIGURATIONS,
            json!({"name": name, "labels": labels, "annotations": annotations}),
        );
        // As the first release made it: with an owner, and no label.
        let owner = json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
            "name": name, "uid": apiserver.get(&record)["metadata"]["uid"],
        });
        let probe = create(MUTATING, json!({"name": probe, "ownerReferences": [owner]}));
        let before = theirs.each_ref().map(|path| apiserver.get(path));

        let mut process = Process::start(&mut apiserver.webhook_tap(&match restorer {
            "detach" => "detach detach.example.com".into(),
            _ => format!("janitor --in-cluster --record {name} --session {session}"),
        }));
        assert_eq!(process.exit_code(), Some(0), "{}", process.stderr.text());
        assert_eq!(theirs.map(|path| apiserver.get(&path)), before);
        for path in [probe, record] {
            assert_eq!(apiserver.get(&path)["code"], 404, "{path}");
        }
    });
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn records_of_version_3_are_undone_and_so_are_their_changes_if_the_records_are_lost() {
    let apiserver = Apiserver::start(&[]);
    let (sample, path) = (
        in_repository("tests/samples/formats/undo-v3.json"),
        format!("{MUTATING}/sample"),
    );
    for are_lost in [false, true] {
        run(apiserver.kubectl("create -f").arg(&sample));
        if are_lost {
            apiserver.request("DELETE", CONFIGURATIONS, &Value::Null);
        }
        assert_eq!(status(&apiserver).len(), 2);
        run(&mut apiserver.webhook_tap("detach --all"));
        let webhooks = apiserver.get(&path)["webhooks"].take();
        let entries = webhooks.as_array().unwrap().iter();
        let left: Value = entries
            .map(|entry| json!([entry["name"], entry["matchConditions"]]))
            .collect();
        let their_own = json!([{"name": "their-own", "expression": "true"}]);
        assert_eq!(
            left,
            json!([
                ["attached.example.com", null],
                ["bypassed.example.com", their_own]
            ])
        );
        assert!(status(&apiserver).is_empty());
        apiserver.request("DELETE", &path, &Value::Null);
    }
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn records_of_version_2_are_listed_and_undone() {
    let apiserver = Apiserver::start(&[]);
    let sample = in_repository("tests/samples/formats/undo-v2.json");
    run(apiserver.kubectl("create -f").arg(sample));
    let listed = status(&apiserver)
        .into_iter()
        .map(|entry| json!([entry["kind"], entry["webhook"]]));
    assert_eq!(
        listed.collect::<Value>(),
        json!([
            ["attach", "attached.example.com"],
            ["bypass", "bypassed.example.com"]
        ])
    );

    run(&mut apiserver.webhook_tap("detach --all"));
    let left = apiserver.get(CONFIGURATIONS)["items"].take();
    assert_eq!(left.as_array().unwrap().len(), 1, "{left}");
    let [attached, bypassed] = [0, 1].map(|index| &left[0]["webhooks"][index]);
    assert_eq!(
        attached["clientConfig"]["service"],
        json!({"namespace": "default", "name": "sample", "path": "/hook", "port": 443})
    );
    assert_eq!(
        bypassed["matchConditions"],
        json!([{"name": "their-own", "expression": "true"}])
    );
    assert_eq!(
        apiserver.get("/api/v1/namespaces/default/services/sample")["spec"]["ports"],
        json!([{"name": "https", "protocol": "TCP", "port": 443, "targetPort": 443}])
    );
}
