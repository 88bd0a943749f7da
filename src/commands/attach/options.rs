//! What the user asked of an attach.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::refusal::RuledOut;
use crate::cluster::{Labels, ObjectName};
use crate::net::Origin;
use crate::pods::spec::{OtlpExport, PodSettings};
use crate::record::TextPolicy;

/// How the apiserver's calls are led to the proxy. It is the value of `--via`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RedirectMethod {
    /// The webhook's `clientConfig` points at the proxy, and our CA is appended to its `caBundle`.
    ClientConfig,
    /// The webhook's Service gets a port that leads to the proxy, and `clientConfig` names it.
    Port,
    /// The selector of the webhook's Service selects the proxy.
    Service,
    /// A `matchCondition` skips the webhook, and a copy of it calls the proxy.
    Copy,
}

impl RedirectMethod {
    /// Whether the proxy stands behind the webhook's Service, and so must serve its certificate.
    pub fn uses_their_service(self) -> bool {
        matches!(self, Self::Port | Self::Service)
    }
}

/// The options of `attach`.
#[derive(Clone, Default)]
pub struct AttachOptions {
    /// The method that the user chose. Without one, the first that works is taken.
    pub method: Option<RedirectMethod>,
    /// The methods that this command has already tried in vain.
    pub ruled_out: Vec<RuledOut>,
    /// Present if the proxy runs in this process, and not in pods.
    pub local: Option<LocalProxyOptions>,
    pub pods: ProxyPodOptions,
    pub ttl: Duration,
    pub late_answer_grace: Duration,
    pub text_policy: TextPolicy,
    pub capture: crate::capture::CaptureOptions,
}

impl AttachOptions {
    /// Refuses options that are not safe together.
    pub fn validate(&self) -> Result<()> {
        if self.capture.file.is_some() && self.pods.host_network {
            bail!(
                "with --host-network, anything on the node could read the capture on its way out \
                 of the pod; leave one of them out"
            );
        }
        Ok(())
    }

    /// Whether the calls go to another server than the real webhook, such as one in a debugger.
    pub fn replaces_upstream(&self) -> bool {
        self.local
            .as_ref()
            .is_some_and(|local| local.upstream.is_some())
    }
}

/// The options of a proxy that runs in this process.
#[derive(Clone)]
pub struct LocalProxyOptions {
    /// Where the apiserver finds the proxy.
    pub advertised: Origin,
    /// Where the calls go, if not to the real webhook.
    pub upstream: Option<Origin>,
}

impl LocalProxyOptions {
    /// `advertise` is `HOST[:PORT]`. What it leaves out is taken from the address that is bound.
    pub fn new(
        bound: SocketAddr,
        advertise: Option<&str>,
        upstream: Option<Origin>,
    ) -> Result<Self> {
        let advertised = match advertise {
            Some(name) => parse_advertised(name, bound.port())?,
            None if bound.ip().is_unspecified() => bail!(
                "--local listens on every address, so give --advertise with the one by which the \
                 apiserver reaches this machine"
            ),
            None => Origin {
                tls: true,
                host: bound.ip().to_string(),
                port: bound.port(),
            },
        };
        Ok(Self {
            advertised,
            upstream,
        })
    }
}

fn parse_advertised(name: &str, default_port: u16) -> Result<Origin> {
    let has_port = name
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let url = if has_port {
        format!("https://{name}")
    } else {
        format!("https://{name}:{default_port}")
    };
    let (target, _) = Origin::parse_url(&url)
        .map_err(|_| anyhow!("--advertise {name}: give HOST or HOST:PORT"))?;
    Ok(target)
}

/// The options of proxies that run as pods.
#[derive(Clone, Default)]
pub struct ProxyPodOptions {
    pub replicas: u8,
    pub host_network: bool,
    /// The port to listen on, if not the webhook's own pod port.
    pub port: Option<u16>,
    /// The Secret with the webhook's certificate, if it is not to be found from its pods.
    pub tls_secret: Option<ObjectName>,
    /// Where the janitor pod runs, if the user said.
    pub janitor_namespace: Option<String>,
    /// The user's labels for every pod.
    pub labels: Labels,
    pub placement: PodSettings,
    pub otlp: OtlpExport,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advertised_address_falls_back_on_the_one_that_is_bound() {
        for (bound, advertise, expected) in [
            ("127.0.0.1:1", None, Some("127.0.0.1:1")),
            ("0.0.0.0:1", Some("laptop"), Some("laptop:1")),
            ("0.0.0.0:1", Some("laptop:2"), Some("laptop:2")),
            ("0.0.0.0:1", None, None),
        ] {
            let options = LocalProxyOptions::new(bound.parse().unwrap(), advertise, None);
            let advertised = options.ok().map(|options| options.advertised.authority());
            assert_eq!(advertised.as_deref(), expected, "{bound} {advertise:?}");
        }
    }
}
