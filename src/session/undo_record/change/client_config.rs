//! A webhook's `clientConfig` pointed at the proxy, with a CA of ours appended to its bundle.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Edit, Place};
use crate::net::target::Target;
use crate::util::json::{Fields, includes, typed};
use crate::webhooks::{ClientConfig, WebhookId};

const CA_NAME: &[u8] = b"-----BEGIN CERTIFICATE-----";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Redirect {
    pub webhook: WebhookId,
    pub original: Value,
    /// A `service` or a `url`.
    pub ours: Value,
    /// In PEM.
    pub ca: String,
}

fn bundle_in(client_config: &Value) -> Vec<u8> {
    typed::<ClientConfig>(client_config).bundle()
}

/// The bundle's blocks and the text between them. Controllers that merge also re-encode, so our
/// CA is known by its content and not by its bytes.
fn without_ca(bundle: &[u8], ca: &str) -> Vec<u8> {
    let bare = |pem: &[u8]| -> Vec<u8> {
        pem.iter()
            .copied()
            .filter(|byte| !byte.is_ascii_whitespace())
            .collect()
    };
    let (ours, mut rest) = (bare(ca.as_bytes()), bundle.to_vec());
    for start in memchr::memmem::rfind_iter(bundle, CA_NAME) {
        let ends = (start + ours.len()..=rest.len().min(start + 2 * ours.len())).rev();
        let length = ends
            .into_iter()
            .find(|end| bare(&rest[start..*end]) == ours);
        length
            .into_iter()
            .for_each(|end| drop(rest.drain(start..end)));
    }
    rest
}

fn points_at(client_config: &Value, ours: &Value) -> bool {
    match ours["url"]
        .as_str()
        .and_then(|url| Target::parse_url(url).ok())
    {
        Some((ours, _)) => {
            Target::parse_url(client_config.text("/url")).is_ok_and(|(found, _)| found == ours)
        }
        None => includes(
            &client_config["service"],
            &json!({"namespace": ours.at("/service/namespace"), "name": ours.at("/service/name")}),
        ),
    }
}

fn point_at(client_config: &mut Value, destination: &Value) {
    if let Value::Object(members) = client_config {
        members.retain(|key, _| key != "url" && key != "service");
        members.extend(
            ["url", "service"]
                .into_iter()
                .filter_map(|key| Some((key.to_owned(), destination.get(key)?.clone()))),
        );
    }
}

impl Redirect {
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
    pub fn trust(&self, object: &mut Value) {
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

impl Edit for Redirect {
    fn place(&self) -> Place<'_> {
        Place::of_webhook(&self.webhook)
    }

    fn key(&self) -> &str {
        "caBundle"
    }

    fn make(&self, object: &mut Value) -> bool {
        self.trust(object);
        let is_unmoved = |config: &&mut Value| {
            points_at(config, &self.ours)
                || ["url", "service"]
                    .iter()
                    .all(|key| config[key] == self.original[key])
        };
        let config = self.client_config(object).filter(is_unmoved);
        config.map(|config| point_at(config, &self.ours)).is_some()
    }

    fn damage(&self, object: &Value) -> Option<&'static str> {
        let Some(entry) = self.webhook.entry(object) else {
            return Some("removed the webhook");
        };
        match self.their_bundle(object) {
            _ if !points_at(&entry["clientConfig"], &self.ours) => {
                Some("pointed the webhook away from the proxy")
            }
            Some((_, true)) => None,
            _ => Some(
                "took our CA out of caBundle, so that the apiserver called the proxy but no longer trusted it",
            ),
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
