//! Registered webhooks: what they match, their endpoints and certificates, dry runs that call them,
//! and the apiserver's metrics of them.

mod apiserver_metrics;
mod apiservers;
mod backend;
pub mod dry_run;
pub mod handshake;
mod id;
mod matching;
pub mod proxy_fit;
mod registration;
mod resources_and_namespaces;
mod selector;
pub mod serving_certificate;
pub mod workload;

pub use apiserver_metrics::{Activity, Bounds, Counters, Series, Window, samples};
pub use apiservers::Apiservers;
pub use backend::{Backend, Tunnel};
pub use id::WebhookId;
pub use matching::{Attributes, Write};
pub use registration::{
    AKS_ENFORCER_OFF, COPY_LABEL, ClientConfig, Configuration, Registration, ServiceReference,
    TRACE_DOMAIN,
};
pub use resources_and_namespaces::Catalog;
pub use selector::Selector;
