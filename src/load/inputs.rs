//! The reviews to send: from review files, captures, or plain manifests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::admission::wrap;
use crate::capture::CaptureReader;
use crate::manifests::Manifests;
use crate::util::json::{Fields, weight};
use crate::util::text::counted;
use crate::util::text::plural_of;
use crate::util::units::show_size;

/// How much JSON is kept. Reviews are made ready beforehand, so that reading them never counts as
/// latency.
const MAX_REVIEW_BYTES: usize = 64 << 20;
/// How much memory the objects of dry runs may take, which are kept parsed.
const MAX_OBJECT_WEIGHT: usize = 64 << 20;

/// The reviews and manifests that the user gave. With none, a built-in Pod is sent.
#[derive(Default)]
pub struct ReviewInputs {
    /// Reviews, and objects that still need one around them. They are kept as JSON text, which
    /// takes a tenth of the memory.
    items: Vec<Box<str>>,
    bytes: usize,
    /// The namespace of the manifests that name none.
    namespace: Option<String>,
    /// Where the reviews come from, if that is more than the user's files.
    pub source: Option<String>,
    /// Whether a review holds a Secret or another credential that was read from the cluster.
    pub borrows_credentials: bool,
}

/// Whether an item is a review, and not an object that still needs one around it.
pub fn is_review(item: &Value) -> bool {
    item.kind().ends_with("Review") && item["request"].is_object()
}

/// A bare AdmissionRequest, as Kubewarden's fixtures are saved, becomes a review.
fn with_envelope(item: Value) -> Value {
    if item["kind"].is_object() && item["operation"].is_string() {
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": item})
    } else {
        item
    }
}

fn can_be_sent(item: &Value) -> bool {
    let has_type = !item.kind().is_empty() && !item.text("/apiVersion").is_empty();
    has_type && (item.kind() != "AdmissionReview" || is_review(item))
}

/// The built-in kinds that have no namespace, but for those that begin with `Cluster`.
const CLUSTER_SCOPED: &str = "APIService CSIDriver CSINode CertificateSigningRequest \
    CustomResourceDefinition DeviceClass FlowSchema GatewayClass IPAddress IngressClass \
    MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration Namespace \
    Node PersistentVolume PriorityClass PriorityLevelConfiguration ResourceSlice RuntimeClass \
    ServiceCIDR StorageClass ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding \
    ValidatingWebhookConfiguration VolumeAttachment VolumeAttributesClass";

/// Puts an object that names no namespace into this one. With no cluster to ask, whether its kind
/// has a namespace is guessed from the kind's name.
fn set_default_namespace(object: &mut Value, namespace: &str) {
    let kind = object.kind();
    let is_cluster_scoped = (kind.starts_with("Cluster") && kind != "Cluster")
        || CLUSTER_SCOPED.split(' ').any(|known| known == kind);
    let has_room = object["metadata"].is_object() || object["metadata"].is_null();
    if !is_cluster_scoped && has_room && object.namespace().is_empty() {
        object["metadata"]["namespace"] = namespace.into();
    }
}

impl ReviewInputs {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut inputs = Self::default();
        for path in paths {
            if !inputs.add_file(path)? {
                tracing::warn!(
                    "only the first {} are sent: they reach the limit of {} in {}",
                    counted(inputs.items.len(), "review"),
                    show_size(MAX_REVIEW_BYTES as u64),
                    path.display()
                );
                break;
            }
        }
        Ok(inputs)
    }

    /// Adds a file's reviews, and returns whether there was room for all of them.
    fn add_file(&mut self, path: &Path) -> Result<bool> {
        // A pipe cannot be read twice, so it is taken for manifests.
        let mut capture = if path.is_file() {
            CaptureReader::open(path)?
        } else {
            None
        };
        let items: Box<dyn Iterator<Item = Result<Value>>> = match &mut capture {
            Some(reader) => {
                let calls = std::iter::from_fn(|| reader.next_call().transpose());
                Box::new(calls.map(|call| Ok(call?.request)))
            }
            None => Box::new(
                Manifests::read(&[path.into()])?
                    .objects()
                    .into_iter()
                    .map(Ok),
            ),
        };
        let unusable = || {
            format!(
                "{} is not a review with a `request`, a capture with calls, \
                 or a manifest with apiVersion and kind; give one of those",
                path.display()
            )
        };
        let before = self.items.len();
        let mut has_room = true;
        for item in items {
            let item = with_envelope(item?);
            ensure!(can_be_sent(&item), unusable());
            let text = item.to_string();
            has_room = self.bytes + text.len() <= MAX_REVIEW_BYTES || self.items.is_empty();
            if !has_room {
                break;
            }
            self.bytes += text.len();
            self.items.push(text.as_str().into());
        }
        if let Some(reader) = &capture {
            reader.warn_of_skipped();
        }
        ensure!(!has_room || self.items.len() > before, unusable());
        Ok(has_room)
    }

    pub fn in_namespace(self, namespace: Option<String>) -> Self {
        Self { namespace, ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn push(&mut self, item: &Value) {
        self.items.push(item.to_string().into());
    }

    pub fn source(&self) -> String {
        let plain = if self.is_empty() {
            "the built-in Pod"
        } else {
            "from --review"
        };
        self.source.clone().unwrap_or(plain.into())
    }

    pub fn describe(&self) -> ReviewCounts {
        ReviewCounts::new(self.reviews("v1"), self.source())
    }

    /// The bytes of the longest item.
    pub fn largest(&self) -> usize {
        self.items.iter().map(|item| item.len()).max().unwrap_or(0)
    }

    /// Each review or manifest. One that is too deep to read back is null, which `ReviewTemplate`
    /// refuses.
    pub fn parsed(&self) -> impl Iterator<Item = Value> {
        let parse = |text: &str| serde_json::from_str(text).unwrap_or_default();
        self.items.iter().map(move |text| parse(text))
    }

    /// Each item as a review. `version` is that of the reviews that are made here.
    pub fn reviews(&self, version: &str) -> impl Iterator<Item = Value> {
        let built_in = if self.is_empty() {
            Some(built_in_pod())
        } else {
            None
        };
        let items = self.parsed().chain(built_in);
        items.map(move |item| self.review_of(item, version))
    }

    pub fn review_of(&self, mut item: Value, version: &str) -> Value {
        if is_review(&item) || item.is_null() {
            return item;
        }
        set_default_namespace(&mut item, self.namespace.as_deref().unwrap_or("default"));
        wrap(&item, "CREATE", &plural_of(item.kind()), version)
    }

    /// The objects themselves, for the apiserver to build its own reviews.
    pub fn objects(&self) -> Vec<Value> {
        let all = self.parsed().map(|mut item| {
            if is_review(&item) {
                item["request"]["object"].take()
            } else {
                item
            }
        });
        let mut objects = Vec::new();
        let mut total = 0;
        for object in all.filter(Value::is_object) {
            if total > MAX_OBJECT_WEIGHT {
                tracing::warn!(
                    "only the first {} are sent: they reach the limit of about 300,000 values",
                    counted(objects.len(), "object")
                );
                break;
            }
            total += weight(&object);
            objects.push(object);
        }
        objects
    }
}

fn built_in_pod() -> Value {
    let container = json!({
        "name": "app", "image": "registry.example.com/shop/app:1.0",
        "ports": [{"containerPort": 8080, "protocol": "TCP"}],
        "resources": {
            "requests": {"cpu": "100m", "memory": "128Mi"},
            "limits": {"memory": "128Mi"},
        },
        "securityContext": crate::pods::spec::security_context(None),
    });
    json!({
        "kind": "Pod", "apiVersion": "v1",
        "metadata": {"name": "webhook-tap-bench", "labels": {"app": "bench"}},
        "spec": {"containers": [container]},
    })
}

/// Which reviews a benchmark sent, and where they came from.
#[derive(Serialize, Deserialize)]
pub struct ReviewCounts {
    /// How many different reviews there are of each, as in `CREATE Pod`.
    pub kinds: BTreeMap<String, u64>,
    pub source: String,
}

impl ReviewCounts {
    pub fn new(reviews: impl Iterator<Item = Value>, source: String) -> Self {
        let mut kinds = BTreeMap::new();
        for review in reviews {
            let name = match review.text("/request/operation") {
                "" => review.kind().into(),
                operation => format!("{operation} {}", review.text("/request/kind/kind")),
            };
            *kinds.entry(name).or_default() += 1;
        }
        Self { kinds, source }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_gives_its_resource_name() {
        for (kind, resource) in [
            ("Pod", "pods"),
            ("Endpoints", "endpoints"),
            ("Ingress", "ingresses"),
            ("NetworkPolicy", "networkpolicies"),
            ("Gateway", "gateways"),
        ] {
            assert_eq!(plural_of(kind), resource);
        }
    }
}
