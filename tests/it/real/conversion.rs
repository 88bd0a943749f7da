//! Conversion webhooks: the record's verdict against a real apiserver's.

use serde_json::{Value, json};

use crate::support::apiserver::{Apiserver, by_service};
use crate::support::http::with_length;
use crate::support::pki::CA;
use crate::support::process::Process;
use crate::support::proxy::{Proxy, word};
use crate::support::wait_until;
use crate::support::webhook::{Act, OK_JSON, Webhook, review_with};

/// The name of an object, the outcome or cause that its conversion is recorded with, and how the
/// webhook spoils its answer for it.
type Fault = (&'static str, &'static str, fn(&mut Value));

const FAULTS: [Fault; 10] = [
    ("good", "converted", |_| {}),
    ("failure", "conversion_failed", |review| {
        review["response"]["result"] = json!({"status": "Failure", "message": "cannot"})
    }),
    ("no-result", "conversion_failed", |review| {
        review["response"]["result"] = Value::Null
    }),
    ("none", "conversion_failed", |review| {
        review["response"]["convertedObjects"] = json!([])
    }),
    ("version", "conversion_failed", |review| {
        review["response"]["convertedObjects"][0]["apiVersion"] = "example.com/v9".into()
    }),
    ("kind", "conversion_failed", |review| {
        review["response"]["convertedObjects"][0]["kind"] = "Gadget".into()
    }),
    ("renamed", "conversion_failed", |review| {
        review["response"]["convertedObjects"][0]["metadata"]["name"] = "other".into()
    }),
    ("labels", "conversion_failed", |review| {
        review["response"]["convertedObjects"][0]["metadata"]["labels"] = json!({"a": 1})
    }),
    ("uid", "uid_mismatch", |review| {
        review["response"]["uid"] = "nope".into()
    }),
    ("untyped", "wrong_review_type", |review| {
        review["kind"] = Value::Null
    }),
];

/// Creates widgets.example.com, whose versions v1 and v2 are converted by a webhook on this port.
fn create_crd(apiserver: &Apiserver, port: u16) {
    let version = |name, storage| {
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        json!({"name": name, "served": true, "storage": storage, "schema": schema})
    };
    let webhook = json!({
        "conversionReviewVersions": ["v1"],
        "clientConfig": by_service(port, "/convert", &CA.chain),
    });
    let spec = json!({
        "group": "example.com",
        "scope": "Namespaced",
        "names": {"plural": "widgets", "kind": "Widget"},
        "versions": [version("v1", true), version("v2", false)],
        "conversion": {"strategy": "Webhook", "webhook": webhook},
    });
    let crd = json!({"metadata": {"name": "widgets.example.com"}, "spec": spec});
    apiserver.create(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        &crd,
    );
}

#[test]
#[ignore = "needs kube-apiserver: run scripts/test"]
fn a_conversion_fails_in_the_record_exactly_when_it_fails_in_the_apiserver_and_can_be_attached() {
    let apiserver = Apiserver::start(&[]);
    let webhook = Webhook::start(|request| {
        let sent = request.json()["request"].clone();
        let mut object = sent["objects"][0].clone();
        object["apiVersion"] = sent["desiredAPIVersion"].clone();
        let fault = FAULTS
            .iter()
            .find(|(name, ..)| object["metadata"]["name"] == *name)
            .unwrap_or(&FAULTS[0])
            .2;
        let answer = review_with(
            request,
            json!({"convertedObjects": [object], "result": {"status": "Success"}}),
        );
        let mut review = serde_json::from_slice(&answer).unwrap();
        fault(&mut review);
        vec![Act::Send(with_length(
            OK_JSON,
            review.to_string().as_bytes(),
        ))]
    });
    let proxy = Proxy::to(&webhook.url()).start();
    create_crd(&apiserver, proxy.port);
    let widgets = |version| format!("/apis/example.com/{version}/namespaces/default/widgets");
    wait_until("the resource is served", || {
        apiserver
            .request("GET", &widgets("v1"), &Value::Null)
            .status()
            == 200
    });

    let crd = || {
        apiserver.get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com")
            ["spec"]
            .take()
    };
    let before = crd();
    let mut attach = Process::start(
        &mut apiserver.webhook_tap("attach conversion/widgets.example.com --local 127.0.0.1:0"),
    );
    attach.stderr.wait_for("attached until");

    for (name, expected, _) in FAULTS {
        let widget =
            json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": name}});
        apiserver.create(&widgets("v1"), &widget);
        let read = apiserver.request("GET", &format!("{}/{name}", widgets("v2")), &Value::Null);
        assert_eq!(
            read.status(),
            if expected == "converted" { 200 } else { 500 },
            "{name}: {}",
            read.text()
        );
        let find = || {
            proxy
                .records()
                .into_iter()
                .find(|record| record["request"]["name"] == name)
        };
        wait_until("the call is recorded", || find().is_some());
        let record = find().unwrap();
        let effect = if expected == "converted" {
            "admitted"
        } else {
            "rejected"
        };
        assert_eq!(
            (word(&record), &record["effect"], &record["type"]),
            (expected, &json!(effect), &json!("conversion"))
        );
    }
    attach.signal(rustix::process::Signal::INT);
    assert_eq!((attach.exit_code(), crd()), (Some(0), before));
    assert!(attach.stdout.text().contains("conversion_failed"));
}
