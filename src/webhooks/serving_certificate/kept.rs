//! The Secret in which a certificate is kept, and whether the proxy could serve what it holds.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::names::pair_among;
use super::{Source, volume};
use crate::cluster::ObjectName;
use crate::util::json::Fields;
use crate::webhooks::proxy_fit::Unfit;
use crate::webhooks::workload::Workload;

pub struct Kept {
    pub secret: ObjectName,
    /// Of the certificate and its key, if a volume names them.
    keys: Option<[String; 2]>,
}

impl Source {
    /// A projected volume may have several.
    pub fn secrets(&self, target: &Workload) -> Vec<Kept> {
        let (name, files) = match self {
            Self::Secret(secret) => {
                let secret = secret.clone();
                return vec![Kept { secret, keys: None }];
            }
            Self::Volume {
                name,
                certificate,
                key,
            } => (name, [certificate, key]),
        };
        let kept = |source: &Value| {
            let [certificate, key] = files.map(|file| match source.list("/items") {
                [] => Some(file.clone()),
                items => (items.iter())
                    .find(|item| item.text("/path") == file.as_str())
                    .map(|item| item.text("/key").to_owned()),
            });
            Some(Kept {
                secret: ObjectName {
                    namespace: target.namespace.clone(),
                    name: volume::secret_name(source).into(),
                },
                keys: Some([certificate?, key?]),
            })
        };
        let volume = volume::named(target, name).into_iter();
        let sources = volume.flat_map(volume::secret_sources);
        sources.filter_map(kept).collect()
    }
}

impl Kept {
    /// `secret` is that Secret, from a manifest or from the cluster.
    pub fn unfit(&self, secret: &Value) -> Option<Unfit> {
        let fields = ["data", "stringData"].map(|field| secret[field].as_object());
        let entries = fields.into_iter().flatten().flatten();
        let names: Vec<_> = entries.map(|(name, _)| name.as_str()).collect();
        let (certificate, key) = match &self.keys {
            Some([certificate, key]) => (certificate.as_str(), key.as_str()),
            None => pair_among(&names)?,
        };
        let value = |name: &str| match secret["stringData"][name].as_str() {
            Some(text) => Some(text.as_bytes().to_vec()),
            None => {
                let encoded = secret["data"][name].as_str()?.replace(['\r', '\n'], "");
                BASE64_STANDARD.decode(encoded).ok()
            }
        };
        Unfit::to_serve(&self.secret, &value(certificate)?, &value(key)?)
    }
}
