//! Registered webhooks: what they match, their endpoints and certificates, dry runs that call them,
//! and the apiserver's metrics of them.

mod added_entry;
mod apiserver_metrics;
mod apiservers;
mod backend;
mod client_config;
pub mod dry_run;
pub mod handshake;
mod id;
pub mod index;
mod matching;
mod own_objects;
mod port_forward;
pub mod proxy_fit;
mod registration;
mod resources_and_namespaces;
mod safe_to_dial;
mod selector;
pub mod serving_certificate;
pub mod workload;

pub use added_entry::{AddedEntry, original_name};
pub use apiserver_metrics::{
    CallCounts, LatencyBucket, MetricsSnapshot, MetricsWindow, WebhookSeries, samples,
};
pub use apiservers::Apiservers;
pub use backend::ServiceBackend;
pub use client_config::ClientConfig;
pub use id::WebhookId;
pub use matching::{ConditionsResult, ObjectWrite, RequestAttributes, Requester};
pub use own_objects::{AKS_ENFORCER_OFF, COPY_LABEL, OwnObject, OwnWebhook};
pub use registration::{Registration, ServiceReference, TRACE_DOMAIN, WebhookConfiguration};
pub use resources_and_namespaces::ResourcesAndNamespaces;
pub use selector::WebhookSelector;
