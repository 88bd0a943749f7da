//! One change to one object, as pure functions: make it, see whether it holds, take it back.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::k8s::kinds::{self, Kind};
use crate::k8s::{ClientConfig, MANAGER, WebhookId};
use crate::util::json::{Fields, includes, typed};
use crate::util::text::shell_word;

pub const SESSION_LABEL: &str = "webhook-tap/session";
fn bundle_in(client_config: &Value) -> Vec<u8> {
    typed::<ClientConfig>(client_config).bundle()
}

const CA_NAME: &[u8] = b"-----BEGIN CERTIFICATE-----";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    /// `ours` holds a `service` or a `url`, and `ca` is the PEM that is appended to the bundle.
    ClientConfig {
        webhook: WebhookId,
        original: Value,
        ours: Value,
        ca: String,
    },
    Selector {
        namespace: String,
        service: String,
        original: Value,
        session: String,
    },
    /// From Fail to Ignore, in the configuration that has this uid.
    FailurePolicy { webhook: WebhookId, uid: String },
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
        .and_then(|url| crate::net::target::Target::parse_url(url).ok())
    {
        Some((ours, _)) => crate::net::target::Target::parse_url(client_config.text("/url"))
            .is_ok_and(|(found, _)| found == ours),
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

impl Change {
    /// The kind, namespace and name of the object.
    pub fn object(&self) -> (Kind, &str, &str) {
        match self {
            Self::ClientConfig { webhook, .. } | Self::FailurePolicy { webhook, .. } => {
                (webhook.kind(), "", &webhook.configuration)
            }
            Self::Selector {
                namespace, service, ..
            } => (kinds::SERVICES, namespace, service),
        }
    }

    /// The part of the object that has to be written.
    pub fn field(&self) -> &'static str {
        match self.object().0 {
            kinds::SERVICES => "/spec/selector",
            kinds::CRDS => "/spec/conversion",
            _ => "/webhooks",
        }
    }

    pub fn title(&self) -> String {
        let (kind, namespace, name) = self.object();
        json!({"kind": kind.kind, "metadata": {"namespace": namespace, "name": name}}).title()
    }

    fn client_config<'a>(&self, object: &'a mut Value) -> Option<&'a mut Value> {
        let Self::ClientConfig { webhook, .. } = self else {
            return None;
        };
        webhook.entry(object)?.get_mut("clientConfig")
    }

    /// The bundle as others have made it, and whether our CA is in it too.
    pub fn their_bundle(&self, object: &Value) -> Option<(Vec<u8>, bool)> {
        let Self::ClientConfig { ca, .. } = self else {
            return None;
        };
        let bundle = bundle_in(self.client_config(&mut object.clone())?);
        let theirs = without_ca(&bundle, ca);
        Some((theirs.clone(), theirs != bundle))
    }

    /// Appends our CA, which moves no traffic yet.
    pub fn trust(&self, object: &mut Value) {
        if let (Self::ClientConfig { ca, .. }, Some((mut bundle, false))) =
            (self, self.their_bundle(object))
            && let Some(config) = self.client_config(object)
        {
            bundle.extend(bundle.last().filter(|last| **last != b'\n').map(|_| b'\n'));
            config["caBundle"] = BASE64_STANDARD
                .encode([&bundle, ca.as_bytes()].concat())
                .into();
        }
    }

    /// False if the object is no longer as it was when the change was planned.
    pub fn make(&self, object: &mut Value) -> bool {
        self.trust(object);
        match self {
            Self::ClientConfig { original, ours, .. } => {
                let unmoved = self.client_config(object).filter(|config| {
                    ["url", "service"]
                        .iter()
                        .all(|key| config[key] == original[key])
                });
                unmoved.map(|config| point_at(config, ours)).is_some()
            }
            Self::Selector {
                original, session, ..
            } => {
                let unmoved = object
                    .pointer_mut("/spec/selector")
                    .filter(|selector| *selector == original);
                unmoved
                    .map(|selector| *selector = json!({SESSION_LABEL: session}))
                    .is_some()
            }
            Self::FailurePolicy { webhook, .. } => webhook
                .entry(object)
                .map(|entry| entry["failurePolicy"] = "Ignore".into())
                .is_some(),
        }
    }

    /// What someone else has done to the change, if it no longer holds in full.
    pub fn damage(&self, object: &Value) -> Option<&'static str> {
        let mut copy = object.clone();
        match self {
            _ if object.is_null() => Some("deleted it"),
            Self::ClientConfig { ours, .. } => {
                match (
                    self.client_config(&mut copy)
                        .map(|config| points_at(config, ours)),
                    self.their_bundle(object),
                ) {
                    (Some(true), Some((_, true))) => None,
                    (Some(true), _) => Some(
                        "took our CA out of caBundle, so that the apiserver called the proxy but no longer trusted it",
                    ),
                    (Some(false), _) => Some("pointed the webhook away from the proxy"),
                    (None, _) => Some("removed the webhook"),
                }
            }
            Self::Selector { session, .. } => (*object.at("/spec/selector")
                != json!({SESSION_LABEL: session}))
            .then_some("changed the selector"),
            Self::FailurePolicy { webhook, uid } => {
                let key = format!("k:{}", json!({"name": webhook.name}));
                let claims = |entry: &Value| {
                    entry["manager"] != MANAGER
                        && entry["fieldsV1"]["f:webhooks"][&key]["f:failurePolicy"].is_object()
                };
                match webhook.entry(&mut copy) {
                    None => Some("removed the webhook"),
                    _ if object.at("/metadata/uid") != uid => Some("made the configuration anew"),
                    Some(entry)
                        if entry["failurePolicy"] != "Ignore"
                            || object.list("/metadata/managedFields").iter().any(claims) =>
                    {
                        Some("set failurePolicy itself")
                    }
                    Some(_) => None,
                }
            }
        }
    }

    /// Takes back whatever of ours is still there, and nothing of anyone else's.
    pub fn undo(&self, object: &mut Value) {
        match self {
            Self::ClientConfig { original, ours, .. } => {
                let bundle = self.their_bundle(object);
                let Some(config) = self.client_config(object) else {
                    return;
                };
                if points_at(config, ours) {
                    point_at(config, original);
                }
                match (bundle, config.as_object_mut()) {
                    (Some((rest, true)), Some(config)) if rest.is_empty() => {
                        drop(config.shift_remove("caBundle"))
                    }
                    (Some((rest, true)), _)
                        if rest.trim_ascii() == bundle_in(original).trim_ascii() =>
                    {
                        config["caBundle"] = original["caBundle"].clone()
                    }
                    (Some((rest, true)), _) => {
                        config["caBundle"] = BASE64_STANDARD.encode(rest).into()
                    }
                    _ => {}
                }
            }
            Self::Selector {
                original, session, ..
            } => {
                let Some(selector) = object
                    .pointer_mut("/spec/selector")
                    .filter(|selector| selector[SESSION_LABEL] == *session)
                else {
                    return;
                };
                // A merge may have put its owner's keys back beside ours.
                let theirs = selector
                    .as_object()
                    .into_iter()
                    .flatten()
                    .filter(|(key, _)| *key != SESSION_LABEL);
                *selector = original
                    .as_object()
                    .into_iter()
                    .flatten()
                    .chain(theirs)
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect();
            }
            Self::FailurePolicy { webhook, .. } => {
                if self.damage(object).is_none()
                    && let Some(entry) = webhook.entry(object)
                {
                    entry["failurePolicy"] = "Fail".into();
                }
            }
        }
    }

    /// `kubectl` is the command with any flags that pick the cluster.
    pub fn undo_by_hand(&self, kubectl: &str) -> String {
        match self {
            Self::ClientConfig {
                webhook, original, ..
            } => {
                let mut config = json!({"url": original["url"], "service": original["service"], "caBundle": original["caBundle"]});
                if config["service"].is_object() {
                    config["service"]["path"] = original.at("/service/path").clone();
                }
                webhook.patch_command(kubectl, json!({"clientConfig": config}))
            }
            Self::Selector {
                namespace,
                service,
                original,
                ..
            } => {
                let patch = json!([{"op": "replace", "path": "/spec/selector", "value": original}])
                    .to_string();
                format!(
                    "{kubectl} patch service {} -n {} --type json -p {}",
                    shell_word(service),
                    shell_word(namespace),
                    shell_word(&patch)
                )
            }
            Self::FailurePolicy { webhook, .. } => {
                webhook.patch_command(kubectl, json!({"failurePolicy": "Fail"}))
            }
        }
    }
}
