use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use crate::admission::{ReviewScanner, SentReview, WebhookResponse, judge};
use crate::record::TextPolicy;

const POD: &str = include_str!("../../../tests/samples/reviews/pod-create-generatename.json");
const APPLIES: &str = r#"{"op":"test","path":"/spec/containers/0/name","value":"web"}"#;
const FAILS: &str = r#"{"op":"remove","path":"/spec/containers/0/absent"}"#;

/// The cause, the note or else the outcome.
fn verdict(request: &str, steps: &[&str]) -> &'static str {
    let review = ReviewScanner::read(request.as_bytes());
    assert!(review.object_at.is_some(), "it must be read the quick way");
    let patch = BASE64_STANDARD.encode(format!("[ {} ]", steps.join(" , ")));
    let response = json!({
        "uid": review.request.uid, "allowed": true, "patchType": "JSONPatch", "patch": patch,
    });
    let body = json!({
        "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response,
    });
    let sent = SentReview {
        review: &review,
        body: Some(request.as_bytes()),
        webhook_type: None,
        from_apiserver: true,
        text_policy: TextPolicy::default(),
    };
    let answer = WebhookResponse {
        status: 200,
        body: body.to_string().into(),
        ..WebhookResponse::default()
    };
    let verdict = judge(&sent, &answer);
    let note = verdict.notes.first().map(|note| note.as_str());
    let cause = verdict.cause.map(|cause| cause.as_str());
    cause.or(note).unwrap_or(verdict.outcome.as_str())
}

#[test]
fn a_patch_is_never_blamed_for_a_request_that_is_not_json() {
    assert_eq!(verdict(POD, &[APPLIES]), "patched");
    assert_eq!(verdict(POD, &[FAILS]), "patch_does_not_apply");
    let misspelt = POD.replace("\"priority\":0", "\"priority\":zero");
    assert_eq!(verdict(&misspelt, &[FAILS]), "patch_not_checked");
    for end in ["\"containers\"", "\"dnsPolicy\"", "\"status\""] {
        let start = &POD[..POD.rfind(end).unwrap()];
        assert_eq!(verdict(start, &[APPLIES]), "patch_not_checked", "{end}");
    }
}

#[test]
fn steps_that_the_record_does_not_list_still_count() {
    for (last, expected) in [
        (APPLIES, "patched"),
        (FAILS, "patch_does_not_apply"),
        ("null", "patch_does_not_apply"),
        ("1", "invalid_patch"),
    ] {
        for before in [0, 99, 100, 150] {
            let steps = [vec![APPLIES; before], vec![last]].concat();
            assert_eq!(verdict(POD, &steps), expected, "{last} after {before}");
        }
    }
}

#[test]
fn a_path_leads_through_the_last_key_of_its_name_however_either_is_spelt() {
    let members = r#""a/b":{"c":{"d":1}},"a":{"b":{"c":{"d":2}}},"\u0061":{"b":{"c":{"d":3}}}"#;
    let request = POD.replace("\"status\":{}", members);
    for (path, value) in [("/a~1b/c/d", 1), ("/a/b/c/d", 3), (r"\/a\/b/c/d", 3)] {
        let step = format!(r#"{{"op":"test","path":"{path}","value":{value}}}"#);
        assert_eq!(verdict(&request, &[&step]), "patched", "{path}");
    }
}
