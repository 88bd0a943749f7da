//! The cluster's objects, as far as the rules need them.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::Value;

use crate::cluster::{ApiError, HasMetadata, ObjectName, ServedResource, other_writers};
use crate::util::json::Fields;
use crate::webhooks::{Registration, WebhookConfiguration};

/// The annotation that asks cert-manager to put a Certificate's CA in `caBundle`.
pub const INJECT_CA_FROM: &str = "cert-manager.io/inject-ca-from";
/// The one that asks for the CA in a Secret.
pub const INJECT_CA_FROM_SECRET: &str = "cert-manager.io/inject-ca-from-secret";
/// The annotation without which cert-manager reads no CA from a Secret.
pub const ALLOW_INJECTION: &str = "cert-manager.io/allow-direct-injection";
/// A write to a configuration counts as recent for this long.
pub const RECENT_WRITE: SignedDuration = SignedDuration::from_mins(10);

/// A webhook's Service, with its EndpointSlices and pods. Each is `None` if it was not read.
#[derive(Default)]
pub struct ServiceObjects {
    pub is_missing: bool,
    pub service: Option<Service>,
    pub slices: Option<Vec<EndpointSlice>>,
    pub pods: Option<Vec<Pod>>,
}

/// One ready endpoint of a Service port.
#[derive(Clone, Copy)]
pub struct ReadyEndpoint<'a> {
    pub address: &'a str,
    pub port: u16,
    pub pod: Option<&'a Pod>,
}

/// The objects in a webhook's namespace that can explain why it is down.
#[derive(Default)]
pub struct NamespaceObjects {
    /// Deployments, StatefulSets and DaemonSets, then pods. `None` unless all could be read.
    pub workloads: Option<Vec<Value>>,
    pub warning_events: Vec<Value>,
    pub jobs: Option<Vec<Value>>,
}

impl NamespaceObjects {
    pub fn latest_warning(&self, is_wanted: impl Fn(&Value) -> bool) -> Option<&Value> {
        let time = |event: &&Value| {
            let times = ["/lastTimestamp", "/eventTime", "/series/lastObservedTime"];
            times.map(|at| event.text(at).to_owned()).into_iter().max()
        };
        self.warning_events
            .iter()
            .filter(|event| is_wanted(event))
            .max_by_key(time)
    }
}

/// The names and readiness of a Node.
pub struct NodeSummary {
    pub name: String,
    pub addresses: Vec<String>,
    pub is_unready: bool,
}

/// An APIService that a Service in the cluster serves.
pub struct AggregatedApi {
    pub name: String,
    /// As `NAMESPACE/NAME`.
    pub service: String,
    pub listing: ApiListing,
}

/// What came of asking an aggregated API for its resources.
pub enum ApiListing {
    /// It was not asked, because its condition `Available` says this.
    Unavailable {
        reason: String,
        message: String,
    },
    TimedOut,
    Failed(ApiError),
    /// It lists this many.
    Resources(usize),
}

/// A write that applying the objects of `-f` would make, or would have a controller make.
pub struct ManifestWrite {
    /// As in "CREATE of Pod shop/web".
    pub title: String,
    pub resource: ServedResource,
    pub object: Value,
    pub live: LiveObject,
}

/// The object in the cluster that a manifest would update.
pub enum LiveObject {
    Absent,
    Present(Value),
    Unreadable,
}

/// The Certificate whose CA cert-manager is asked to inject.
pub fn injected_certificate(configuration: &WebhookConfiguration) -> Option<ObjectName> {
    named_by(configuration, INJECT_CA_FROM)
}

/// The Secret whose CA cert-manager is asked to inject.
pub fn injected_secret(configuration: &WebhookConfiguration) -> Option<ObjectName> {
    named_by(configuration, INJECT_CA_FROM_SECRET)
}

fn named_by(configuration: &WebhookConfiguration, annotation: &str) -> Option<ObjectName> {
    let name: ObjectName = configuration.annotation(annotation)?.parse().ok()?;
    (!name.namespace.is_empty()).then_some(name)
}

/// Whether cert-manager can take a CA from a Secret.
#[derive(Clone, Copy)]
pub enum InjectedSecret {
    Absent,
    NotAllowed,
    WithoutCa,
    Ready,
}

impl InjectedSecret {
    pub fn of(secret: &Value) -> Self {
        if secret.is_null() {
            Self::Absent
        } else if secret["metadata"]["annotations"][ALLOW_INJECTION] != "true" {
            Self::NotAllowed
        } else if secret["data"]["ca.crt"].text("").is_empty() {
            Self::WithoutCa
        } else {
            Self::Ready
        }
    }
}

/// The field managers, other than ours, that have written a configuration lately.
pub fn recent_writers(
    configuration: &WebhookConfiguration,
    now: Timestamp,
) -> impl Iterator<Item = &str> {
    let writers = other_writers(&configuration.metadata);
    let recent = writers.filter(move |(_, entry)| {
        let time = entry.time.as_ref();
        time.is_some_and(|time| now.duration_since(time.0) < RECENT_WRITE)
    });
    recent.map(|(name, _)| name)
}

pub fn object_name(object: &impl HasMetadata) -> ObjectName {
    ObjectName {
        namespace: object.namespace().into(),
        name: object.name().into(),
    }
}

/// What a webhook is called at: `NAMESPACE/SERVICE:PORT`, or its URL.
pub fn target_name(webhook: &Registration) -> String {
    match webhook.service() {
        Some(reference) => format!("{}:{}", reference.service, reference.port),
        None => webhook.url().unwrap_or_default().into(),
    }
}
