//! Redaction for a capture, on objects that are costly to hold as a tree or to search.

use serde_json::{Value, json};

use super::capped;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, OK_JSON, Webhook};
use crate::support::{http::with_length, wait_until};

fn update_of(object: &str) -> Vec<u8> {
    let request = json!({"uid": "1", "kind": {"kind": "Widget"}, "object": "$", "oldObject": "$"});
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    review.to_string().replace("\"$\"", object).into()
}

#[test]
fn objects_of_tiny_arrays_or_of_many_values_are_captured_whole() {
    let answer = json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": "1", "allowed": true},
    });
    let answer = with_length(OK_JSON, answer.to_string().as_bytes());
    let webhook = Webhook::start(move |_| vec![Act::Send(answer.clone())]).forgetful();
    let proxy = capped(Proxy::to(&webhook.url()).args(&["--capture", "calls.cap"]));

    let arrays = format!("{{\"spec\":[{}[0]]}}", "[0],".repeat(350_000));
    let env: Value = (0..20_000)
        .map(|number| json!({"value": format!("hunter2-{number}")}))
        .collect();
    let values = json!({"metadata": {"annotations": {"note": env.to_string()}}, "env": env});
    for object in [&arrays, &values.to_string()] {
        assert_eq!(proxy.client().review(&update_of(object)).status(), 200);
    }
    let capture = || std::fs::read_to_string(proxy.path("calls.cap")).unwrap();
    wait_until("both calls are captured", || {
        capture().matches('\n').count() == 3
    });
    let capture = capture();
    assert_eq!(capture.matches(&arrays).count(), 2);
    assert!(!capture.contains("hunter2"));
}
