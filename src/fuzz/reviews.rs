//! Reviews, answers and patches.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::admission::{RawJson, ReviewScanner, SentReview, Verdict, WebhookResponse, judge};
use crate::record::{MAX_MESSAGE, MAX_NAME, Outcome, TextPolicy};

const POD: &[u8] = include_bytes!("../../tests/samples/reviews/pod-create-generatename.json");
const REQUESTS: [&[u8]; 4] = [
    POD,
    include_bytes!("../../tests/samples/reviews/configmap-create-v1beta1.json"),
    include_bytes!("../../tests/samples/reviews/conversion-review.json"),
    include_bytes!("../../tests/samples/reviews/secret-create.json"),
];
const ELLIPSIS_BYTES: usize = '…'.len_utf8();

pub fn review(data: &[u8]) {
    let (whole, mut scanner) = (ReviewScanner::read(data), ReviewScanner::default());
    super::pieces(data).for_each(|piece| scanner.feed(piece));
    assert_eq!(scanner.finish(), whole);
    assert_eq!(whole.request.bytes, data.len() as u64);
    let text = crate::util::text::lossy(data);
    if let Ok(parsed) = serde_json::from_str::<Value>(&text) {
        assert_eq!(RawJson::parse(&text).ok().and_then(walked), Some(parsed));
    }
    // A patch is first tried on a body that nothing has checked.
    judged(
        data,
        &patching(data, br#"[{"op":"add","path":"/spec/containers/0/a"}]"#),
    );
    let request = whole.request;
    let names = [
        request.uid,
        request.name,
        request.namespace,
        request.kind,
        request.user,
    ];
    assert!(
        names
            .iter()
            .flatten()
            .all(|name| name.len() <= MAX_NAME + ELLIPSIS_BYTES)
    );
}

/// The value as skipping finds its parts. serde_json reads nothing deeper than this goes.
fn walked(json: RawJson<'_>) -> Option<Value> {
    fn within(json: RawJson<'_>, depth: u8) -> Option<Value> {
        let inner = |part| within(part, depth.checked_sub(1)?);
        if json.is_object() {
            let members = json.members();
            members
                .map(|(key, value)| Some((key, inner(value)?)))
                .collect()
        } else if json.is_array() {
            json.items().map(inner).collect()
        } else {
            serde_json::from_str(json.text()).ok()
        }
    }
    within(json, 128)
}

/// What comes before a NUL is the Content-Type.
pub fn answer(data: &[u8]) {
    let (content_type, body) = match data
        .iter()
        .position(|byte| *byte == 0)
        .filter(|_| data.starts_with(b"a"))
    {
        Some(end) => (
            Some(String::from_utf8_lossy(&data[..end]).into_owned()),
            &data[end + 1..],
        ),
        None => (None, data),
    };
    let gzip = body.starts_with(&[0x1f, 0x8b]);
    let answer = WebhookResponse {
        status: 200,
        content_type,
        gzip,
        body: body.to_vec().into(),
        ..WebhookResponse::default()
    };
    for request in REQUESTS {
        judged(request, &answer);
    }
    assert_eq!(
        judged(
            POD,
            &WebhookResponse {
                status: 500,
                ..answer
            }
        )
        .outcome,
        Outcome::Failed
    );
}

pub fn patch(data: &[u8]) {
    let answer = patching(POD, data);
    let verdict = judged(POD, &answer);
    assert_ne!(verdict.outcome, Outcome::Denied);
    // With a space before it, the request is no longer taken on trust.
    let careful = judged(&[b" ", POD].concat(), &answer);
    assert_eq!(
        (verdict.outcome, verdict.detail, verdict.notes),
        (careful.outcome, careful.detail, careful.notes)
    );
}

fn patching(request: &[u8], patch: &[u8]) -> WebhookResponse {
    let uid = ReviewScanner::read(request).request.uid;
    let response = json!({
        "uid": uid, "allowed": true, "patchType": "JSONPatch",
        "patch": BASE64_STANDARD.encode(patch),
    });
    let review: Value = json!({
        "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response,
    });
    WebhookResponse {
        status: 200,
        body: review.to_string().into(),
        ..WebhookResponse::default()
    }
}

fn judged(request: &[u8], answer: &WebhookResponse) -> Verdict {
    let review = ReviewScanner::read(request);
    let verdict = judge(
        &SentReview {
            review: &review,
            body: Some(request),
            webhook_type: None,
            from_apiserver: true,
            text_policy: TextPolicy::Keep,
        },
        answer,
    );
    assert_eq!(verdict.cause.is_some(), verdict.outcome == Outcome::Failed);
    // The proxy lets go of the request on this promise.
    assert!(answer.may_patch() || verdict.response.patch.is_empty());
    let mut texts = verdict
        .response
        .message
        .iter()
        .chain(&verdict.response.warnings);
    assert!(texts.all(|text| text.len() <= MAX_MESSAGE + ELLIPSIS_BYTES));
    assert!(
        verdict
            .detail
            .as_ref()
            .is_none_or(|detail| detail.len() <= 8 * MAX_MESSAGE)
    );
    verdict
}
