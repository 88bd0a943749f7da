//! A webhook's `clientConfig` pointed at the proxy, with a CA of ours appended to its bundle.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ObjectField, Reversible, Reversion};
use crate::net::Origin;
use crate::util::json::{Fields, includes, typed};
use crate::webhooks::{ClientConfig, WebhookId};

/// The line that starts a certificate in PEM.
const PEM_HEADER: &[u8] = b"-----BEGIN CERTIFICATE-----";

/// A webhook's `clientConfig` pointed at the proxy, with our CA appended to its `caBundle`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClientConfigChange {
    pub webhook: WebhookId,
    /// The whole `clientConfig` as it was.
    pub original: Value,
    /// Where the proxy is: an object with a `service` or a `url`.
    pub ours: Value,
    /// Our CA, in PEM.
    pub ca: String,
}

fn bundle_in(client_config: &Value) -> Vec<u8> {
    typed::<ClientConfig>(client_config).ca_bundle_bytes()
}

/// The bundle with every occurrence of our CA cut out. Controllers that merge bundles also
/// re-encode them, so whitespace is ignored in looking for it.
fn without_ca(bundle: &[u8], ca: &str) -> Vec<u8> {
    let without_whitespace = |pem: &[u8]| -> Vec<u8> {
        pem.iter()
            .copied()
            .filter(|byte| !byte.is_ascii_whitespace())
            .collect()
    };
    let ours = without_whitespace(ca.as_bytes());
    let mut rest = bundle.to_vec();
    for start in memchr::memmem::rfind_iter(bundle, PEM_HEADER) {
        // The longest match also takes the line break after the certificate.
        let ends = start + ours.len()..=rest.len().min(start + 2 * ours.len());
        if let Some(end) = ends
            .rev()
            .find(|end| without_whitespace(&rest[start..*end]) == ours)
        {
            rest.drain(start..end);
        }
    }
    rest
}

/// Whether the `caBundle` of this `clientConfig` holds the CA.
pub(super) fn holds_ca(client_config: &Value, ca: &str) -> bool {
    let bundle = bundle_in(client_config);
    without_ca(&bundle, ca) != bundle
}

/// Whether the `clientConfig` names the host or the Service in `ours`, whatever its path.
fn points_at(client_config: &Value, ours: &Value) -> bool {
    if let Ok((ours, _)) = Origin::parse_url(ours.text("/url")) {
        return Origin::parse_url(client_config.text("/url")).is_ok_and(|(found, _)| found == ours);
    }
    let service = &ours["service"];
    let name = json!({"namespace": service["namespace"], "name": service["name"]});
    includes(&client_config["service"], &name)
}

/// Gives the `clientConfig` the `url` or the `service` of `destination`.
fn point_at(client_config: &mut Value, destination: &Value) {
    let Value::Object(members) = client_config else {
        return;
    };
    for key in ["url", "service"] {
        members.shift_remove(key);
        if let Some(value) = destination.get(key) {
            members.insert(key.into(), value.clone());
        }
    }
}

impl ClientConfigChange {
    fn client_config<'a>(&self, object: &'a mut Value) -> Option<&'a mut Value> {
        self.webhook.entry_mut(object)?.get_mut("clientConfig")
    }

    /// The bundle as others have made it, and whether our CA is in it too.
    pub fn their_bundle(&self, object: &Value) -> Option<(Vec<u8>, bool)> {
        let bundle = bundle_in(self.webhook.entry(object)?.get("clientConfig")?);
        let theirs = without_ca(&bundle, &self.ca);
        let has_ours = theirs != bundle;
        Some((theirs, has_ours))
    }

    /// Appends our CA, which moves no traffic yet.
    pub fn append_ca(&self, object: &mut Value) {
        if let Some((mut bundle, false)) = self.their_bundle(object)
            && let Some(config) = self.client_config(object)
        {
            if bundle.last().is_some_and(|last| *last != b'\n') {
                bundle.push(b'\n');
            }
            bundle.extend(self.ca.as_bytes());
            config["caBundle"] = BASE64_STANDARD.encode(bundle).into();
        }
    }
}

impl Reversible for ClientConfigChange {
    fn target(&self) -> ObjectField<'_> {
        ObjectField::of_webhook(&self.webhook)
    }

    fn managed_field(&self) -> &str {
        "caBundle"
    }

    fn make(&self, object: &mut Value) -> bool {
        self.append_ca(object);
        let Some(config) = self.client_config(object) else {
            return false;
        };
        let is_original = ["url", "service"]
            .iter()
            .all(|key| config[key] == self.original[key]);
        if !is_original && !points_at(config, &self.ours) {
            return false;
        }
        point_at(config, &self.ours);
        true
    }

    fn reverted_by_others(&self, object: &Value) -> Option<Reversion> {
        let Some(entry) = self.webhook.entry(object) else {
            return Some(Reversion::WebhookRemoved);
        };
        if !points_at(&entry["clientConfig"], &self.ours) {
            return Some(Reversion::ClientConfigChanged);
        }
        match self.their_bundle(object) {
            Some((_, true)) => None,
            _ => Some(Reversion::CaRemoved),
        }
    }

    fn undo(&self, object: &mut Value) {
        let bundle = self.their_bundle(object);
        let Some(config) = self.client_config(object) else {
            return;
        };
        if points_at(config, &self.ours) {
            let path = config.at("/service/path").clone();
            point_at(config, &self.original);
            // Someone has changed the path meanwhile.
            if path != *self.ours.at("/service/path") && config["service"].is_object() {
                config["service"]["path"] = path;
            }
        }
        let (Some((theirs, true)), Some(config)) = (bundle, config.as_object_mut()) else {
            return;
        };
        if theirs.is_empty() {
            config.shift_remove("caBundle");
        } else if theirs.trim_ascii() == bundle_in(&self.original).trim_ascii() {
            config["caBundle"] = self.original["caBundle"].clone();
        } else {
            config["caBundle"] = BASE64_STANDARD.encode(theirs).into();
        }
    }

    fn undo_by_hand(&self) -> String {
        let original = &self.original;
        let mut config = json!({
            "url": original["url"],
            "service": original["service"],
            "caBundle": original["caBundle"],
        });
        if config["service"].is_object() {
            config["service"]["path"] = original.at("/service/path").clone();
        }
        self.webhook.patch_command(json!({"clientConfig": config}))
    }
}
