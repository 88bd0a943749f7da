//! Redaction. The input is an object, in which a secret is planted and then quoted.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::admission::{ReviewScanner, redact_credentials};
use crate::capture::{Checksummer, Redactor};
use crate::record::Outcome;
use crate::redact::FieldRule;

/// Where the input says `$`, it quotes this.
const SECRET: &str = "Zq8\u{10ffff}LmT0pX";

pub fn redaction(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let secret = json!({"request": {"object": {"data": {"key": BASE64_STANDARD.encode(SECRET)}}}})
        .to_string();
    let mut message = text.replace('$', SECRET);
    redact_credentials(secret.as_bytes(), &mut [&mut message]);
    assert!(!message.contains(SECRET));

    let Ok(Value::Object(mut object)) = serde_json::from_slice(data) else {
        return;
    };
    let named = object
        .keys()
        .take(1)
        .filter_map(|key| key.parse().ok())
        .collect::<Vec<_>>();
    object.insert("env".into(), json!([{"name": "TOKEN", "value": SECRET}]));
    for kind in ["Pod", "Secret", "PodExecOptions"] {
        let request = json!({"kind": {"kind": kind}, "object": object, "oldObject": object});
        let review = json!({
            "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request,
        });
        let review = review.to_string();
        let rule = FieldRule {
            also_secret: &named,
            ..ReviewScanner::read(review.as_bytes()).field_rule()
        };
        let mut redactor = Redactor::with_rule(rule, Some(Checksummer::Digest));
        let Some(redacted) = redactor.review(review.as_bytes()) else {
            // Only depth can stop it, and a capture that deep could not be read either.
            return assert!(serde_json::from_str::<Value>(&review).is_err());
        };
        assert!(redactor.changed);
        assert!(serde_json::from_str::<Value>(&redacted).is_ok());
        assert!(text.contains("LmT0pX") || !redacted.contains(SECRET));
        let patch = json!([{"op": "add", "path": text, "value": format!("{text}{SECRET}")}]);
        let patch = redactor
            .changes(&patch.to_string(), Outcome::Patched)
            .unwrap();
        let patch: Value = serde_json::from_str(&patch).unwrap();
        assert!(!patch[0]["value"].to_string().contains(SECRET));
    }
}
