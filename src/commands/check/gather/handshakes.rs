//! A TLS handshake with each replica, to see what it serves.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures_util::stream::{self, StreamExt};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::Pod;

use super::certificate_faults::EXPIRING;
use super::survey::{Replica, Survey};
use crate::cluster::{Cluster, Object, ObjectName, ServiceFields};
use crate::net::target::Target;
use crate::tls::{Bundle, Identity};
use crate::webhooks::handshake::Server;
pub use crate::webhooks::handshake::{REPLICAS_TRIED, Seen};
use crate::webhooks::serving_certificate::stored_certificate;
use crate::webhooks::{Registration, ServiceReference};

const AT_ONCE: usize = 64;

/// A pod's namespace and name, or a host; the port; and the name that is asked for.
type Place = (String, u16, String);

#[derive(Default)]
pub struct Handshakes {
    seen: HashMap<Place, Seen>,
    stored: BTreeMap<ServiceReference, Stored>,
    /// The apiserver's minor version.
    pub minor: Option<u32>,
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
            Seen::Served(served) | Seen::BeyondUs(_, Some(served)) => {
                [survey.now, survey.now + EXPIRING]
                    .into_iter()
                    .any(|at| bundle.verify_server(&served.chain(), &host, at).is_err())
            }
            Seen::NotTried(..) => survey.is_narrowed,
            Seen::Failed(_) | Seen::BeyondUs(_, None) => false,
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
    let minor = cluster.minor_version().await;
    let one = async |(place, pod): (Place, Option<&Pod>)| {
        let address = Target {
            tls: true,
            host: place.0.clone(),
            port: place.1,
        };
        let server = pod.map_or(Server::Address(&address), |pod| Server::Pod(pod, place.1));
        let seen = cluster.handshake(server, &place.2, minor).await;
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
        minor,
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
