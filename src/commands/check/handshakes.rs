//! A TLS handshake with each replica, to see what it serves.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::timeout;

use super::certificate_faults::EXPIRING;
use super::survey::{Replica, Survey};
use crate::k8s::serving_certificate::stored_certificate;
use crate::k8s::{
    Cluster, Object, ObjectName, Registration, ServiceFields, ServiceReference, Tunnel,
};
use crate::net::target::Target;
use crate::record::{Cause, Failure};
use crate::tls::{Bundle, Identity, Served};
use crate::upstream::{dial, served_by};
use crate::util::units::show_duration;

const AT_ONCE: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(3);
/// A DaemonSet may have thousands.
pub const REPLICAS_TRIED: usize = 20;

pub enum Seen {
    Served(Served),
    Failed(Failure),
    /// Why not, and whether it was for want of a permission.
    NotTried(String, bool),
}

/// A pod's namespace and name, or a host; the port; and the name that is asked for.
type Place = (String, u16, String);

#[derive(Default)]
pub struct Handshakes {
    seen: HashMap<Place, Seen>,
    stored: BTreeMap<ServiceReference, Stored>,
}

/// The certificate that a webhook's pods are given.
pub struct Stored {
    pub secret: ObjectName,
    pub identity: Identity,
}

impl Handshakes {
    pub fn stored(&self, webhook: &Registration) -> Option<&Stored> {
        self.stored.get(&webhook.service()?)
    }

    /// A Secret is read only where it can tell something.
    fn is_in_doubt(&self, survey: &Survey, webhook: &Registration) -> bool {
        let bundle = Bundle::from_pem_as_go(&webhook.client_config.bundle());
        let (Ok(bundle), Ok(Target { host, .. })) = (bundle, webhook.destination()) else {
            return false;
        };
        let replicas = survey.replicas(webhook).unwrap_or_default();
        let outside =
            outside_address(survey, webhook).and_then(|target| self.of_address(&target, &host));
        let within = replicas
            .iter()
            .filter_map(|replica| self.of_replica(webhook, replica));
        within.chain(outside).any(|seen| match seen {
            Seen::Served(served) => [survey.now, survey.now + EXPIRING]
                .into_iter()
                .any(|at| bundle.verify_server(&served.chain(), &host, at).is_err()),
            Seen::NotTried(..) => survey.is_narrowed,
            Seen::Failed(_) => false,
        })
    }

    pub fn of_address(&self, target: &Target, name: &str) -> Option<&Seen> {
        self.seen
            .get(&(target.host.clone(), target.port, name.into()))
    }

    pub fn of_replica(&self, webhook: &Registration, replica: &Replica<'_>) -> Option<&Seen> {
        self.seen.get(&(
            replica.pod?.title(),
            replica.port,
            webhook.destination().ok()?.host,
        ))
    }
}

/// Where a webhook that is not behind pods of its own is dialled.
pub fn outside_address(survey: &Survey, webhook: &Registration) -> Option<Target> {
    let target = webhook.destination().ok()?;
    match survey.wiring(webhook) {
        None => Some(target),
        Some(wiring) => Some(Target {
            host: wiring.service.as_ref()?.external_name()?.into(),
            ..target
        }),
    }
}

#[tracing::instrument(skip_all)]
pub async fn shake_hands(cluster: &Cluster, survey: &Survey, progress: &ProgressBar) -> Handshakes {
    let mut places: HashMap<Place, Option<&Pod>> = HashMap::new();
    for (webhook, name) in survey
        .chosen
        .iter()
        .filter_map(|webhook| Some((webhook, webhook.destination().ok()?.host)))
    {
        places.extend(
            outside_address(survey, webhook)
                .map(|target| ((target.host, target.port, name.clone()), None)),
        );
        for replica in survey
            .replicas(webhook)
            .into_iter()
            .flatten()
            .take(REPLICAS_TRIED)
        {
            places.extend(
                replica
                    .pod
                    .map(|pod| ((pod.title(), replica.port, name.clone()), Some(pod))),
            );
        }
    }
    progress.set_length(places.len() as u64);
    let one = async |(place, pod): (Place, Option<&Pod>)| {
        let seen = match pod {
            Some(pod) => through_tunnel(cluster, pod, place.1, &place.2).await,
            None => {
                directly(
                    cluster,
                    &Target {
                        tls: true,
                        host: place.0.clone(),
                        port: place.1,
                    },
                    &place.2,
                )
                .await
            }
        };
        progress.inc(1);
        (place, seen)
    };
    let mut handshakes = Handshakes {
        seen: stream::iter(places)
            .map(one)
            .buffer_unordered(AT_ONCE)
            .collect()
            .await,
        stored: BTreeMap::new(),
    };
    let in_doubt = survey
        .chosen
        .iter()
        .filter(|webhook| handshakes.is_in_doubt(survey, webhook));
    let services: BTreeSet<ServiceReference> = in_doubt.filter_map(Registration::service).collect();
    let read = async |reference: ServiceReference| {
        let found = stored_certificate(cluster, &reference).await;
        let found = found.inspect_err(|why| tracing::debug!("no Secret to compare with: {why:#}"));
        found
            .ok()
            .map(|(secret, identity)| (reference, Stored { secret, identity }))
    };
    let stored: Vec<_> = stream::iter(services)
        .map(read)
        .buffered(AT_ONCE / 8)
        .collect()
        .await;
    handshakes.stored.extend(stored.into_iter().flatten());
    handshakes
}

async fn handshake(stream: impl crate::upstream::Stream, name: &str) -> Seen {
    match timeout(TIMEOUT, served_by(stream, name)).await {
        Ok(result) => result.map_or_else(Seen::Failed, Seen::Served),
        Err(_) => Seen::Failed(Cause::TlsHandshakeTimeout.because(format!(
            "the TLS handshake did not finish in {}",
            show_duration(TIMEOUT)
        ))),
    }
}

async fn through_tunnel(cluster: &Cluster, pod: &Pod, port: u16, name: &str) -> Seen {
    let Tunnel { stream, error } = match timeout(TIMEOUT, cluster.tunnel(pod, port)).await {
        Ok(Ok(tunnel)) => tunnel,
        Ok(Err(error)) => return Seen::NotTried(error.message, error.code == Some(403)),
        Err(_) => {
            return Seen::NotTried(
                "the apiserver's port-forward did not open in time".into(),
                false,
            );
        }
    };
    let seen = handshake(stream, name).await;
    // The container runtime has only prose for this.
    match timeout(if matches!(seen, Seen::Failed(_)) { TIMEOUT / 6 } else { Duration::ZERO }, error).await {
        Ok(Some(error)) if error.contains("connection refused") => {
            Seen::Failed(Cause::ConnectRefused.because(format!("nothing listens on its port {port} (a port-forward cannot see a listener on the pod's own address alone)")))
        }
        _ => seen,
    }
}

async fn directly(cluster: &Cluster, target: &Target, name: &str) -> Seen {
    if let Some(why) = cluster.why_not_dial(target).await {
        return Seen::NotTried(why, false);
    }
    let progress = std::sync::Mutex::default();
    match timeout(TIMEOUT, dial(target, &progress)).await {
        Ok(Ok(socket)) => handshake(socket, name).await,
        Ok(Err(failure)) => Seen::Failed(failure),
        Err(_) => Seen::Failed(
            crate::util::sync::lock(&progress)
                .timeout_cause()
                .because(format!("no connection in {}", show_duration(TIMEOUT))),
        ),
    }
}
