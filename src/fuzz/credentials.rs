//! What a credential plugin prints, the kuberc that lets it run, and the headers that a collector
//! is sent.

use std::path::PathBuf;

use http::HeaderValue;

use super::SECRET;
use crate::cluster::{kuberc_policy, plugin_answer};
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

/// A plugin runs only where there is no policy, or the policy allows all, or its list names it.
pub fn kuberc(data: &[u8]) {
    for preferences in crate::yaml::documents(&decode(data)).unwrap_or_default() {
        let find_program = |command: &str| Some(PathBuf::from(command));
        if kuberc_policy(&preferences, "plugin", find_program).is_err() {
            continue;
        }
        let policy = &preferences["credentialPluginPolicy"];
        let allowlist = &preferences["credentialPluginAllowlist"];
        if policy == "Allowlist" {
            let mut entries = allowlist.as_array().unwrap().iter();
            assert!(entries.any(|entry| entry.to_string().contains("plugin")));
        } else {
            assert!(policy.is_null() || policy == "" || policy == "AllowAll");
            assert!(allowlist.is_null());
        }
    }
}
