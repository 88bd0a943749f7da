//! What the user asked of an attach.

use std::time::Duration;

use crate::cluster::ObjectName;
use crate::net::target::Target;
use crate::pods::spec::{Otlp, Placement};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    ClientConfig,
    Port,
    Service,
    Copy,
}

impl Via {
    /// Whether the proxy stands behind the webhook's Service, and so must serve its certificate.
    pub fn uses_their_service(self) -> bool {
        matches!(self, Self::Port | Self::Service)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Closed {
    pub ways: Vec<Via>,
    pub reason: String,
}

/// The proxy runs in this process.
#[derive(Clone)]
pub struct Local {
    /// Where the apiserver finds it.
    pub advertised: Target,
    pub upstream: Option<Target>,
}

#[derive(Clone, Default)]
pub struct Options {
    pub via: Option<Via>,
    /// The ways that this command has tried and found closed.
    pub closed: Vec<Closed>,
    pub local: Option<Local>,
    pub pods: PodOptions,
    pub ttl: Duration,
    pub late_answer_grace: Duration,
    pub text_policy: crate::record::TextPolicy,
    pub capture: crate::capture::Options,
}

#[derive(Clone, Default)]
pub struct PodOptions {
    pub replicas: u8,
    pub host_network: bool,
    pub port: Option<u16>,
    pub tls_secret: Option<ObjectName>,
    pub placement: Placement,
    pub otlp: Otlp,
}
