//! What a credential plugin prints, and the headers that a collector is sent.

use http::HeaderValue;

use super::SECRET;
use crate::cluster::plugin_answer;
use crate::telemetry::otlp_headers;
use crate::util::text::decode;

pub fn credentials(data: &[u8]) {
    let text = decode(data).replace('$', SECRET);
    match plugin_answer(&text) {
        Err(error) => assert!(!format!("{error:#}").contains(SECRET), "{error:#}"),
        Ok(credential) => {
            let header = credential.authorization.as_deref();
            assert!(header.is_some() || credential.certificate.is_some());
            assert!(header.is_none_or(|header| HeaderValue::from_str(header).is_ok()));
        }
    }

    let (headers, ignored) = otlp_headers(&text);
    let entries = text.split(',').filter(|entry| !entry.trim().is_empty());
    let usable = entries.count() - ignored.len();
    // A name that is given twice counts once.
    assert!((usable.min(1)..=usable).contains(&headers.len()));
}
