//! Redaction. The input is an object, in which a secret is planted and then quoted.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::admission::redact_secret_values;
use crate::capture::Redactor;

/// Where the input says `$`, it quotes this.
const SECRET: &str = "Zq8\u{10ffff}LmT0pX";

pub fn redaction(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let secret = json!({"request": {"object": {"data": {"key": BASE64_STANDARD.encode(SECRET)}}}})
        .to_string();
    let mut message = text.replace('$', SECRET);
    redact_secret_values(secret.as_bytes(), &mut [&mut message]);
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
        let mut review =
            json!({"request": {"kind": {"kind": kind}, "object": object, "oldObject": object}});
        let bytes = review.to_string();
        let mut redactor = Redactor::new(&named, &review, bytes.as_bytes());
        redactor.review(&mut review);
        assert!(redactor.changed);
        assert!(text.contains("LmT0pX") || !review.to_string().contains(SECRET));
        let mut patch = json!([{"op": "add", "path": text, "value": format!("{text}{SECRET}")}]);
        redactor.patch(&mut patch);
        assert!(!patch[0]["value"].to_string().contains(SECRET));
    }
}
