//! What each replica serves, against `caBundle`, the name and the apiserver's clock.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use indicatif::ProgressBar;
use jiff::SignedDuration;
use serde_json::Value;
use tokio::time::timeout;

use super::report::{Report, Severity};
use super::survey::{Replica, Survey};
use crate::k8s::{Cluster, Registration, Tunnel, bundle_in};
use crate::net::target::Target;
use crate::record::finding_code::Fault;
use crate::record::{Cause, Failure};
use crate::tls::{Bundle, Served};
use crate::upstream::{dial, served_by};
use crate::util::json::Fields;
use crate::util::text::some_of;
use crate::util::units::show_duration;

const AT_ONCE: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(3);
const EXPIRING: SignedDuration = SignedDuration::from_hours(14 * 24);
/// A DaemonSet may have thousands.
const REPLICAS_TRIED: usize = 20;
const OUR_VIEW: &str = "this is our view from this machine, not the apiserver's";

pub enum Seen {
    Served(Served),
    Failed(Failure),
    /// Why not, and whether it was for want of a permission.
    NotTried(String, bool),
}

/// A pod's namespace and name, or a host; the port; and the name that is asked for.
type Place = (String, u16, String);

pub struct Handshakes(HashMap<Place, Seen>);

impl Handshakes {
    pub fn of_replica(&self, webhook: &Registration, replica: &Replica<'_>) -> Option<&Seen> {
        self.0.get(&(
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
            host: wiring
                .service
                .as_ref()?
                .at("/spec/externalName")
                .as_str()?
                .into(),
            ..target
        }),
    }
}

#[tracing::instrument(skip_all)]
pub async fn shake_hands(cluster: &Cluster, survey: &Survey, progress: &ProgressBar) -> Handshakes {
    let mut places: HashMap<Place, Option<&Value>> = HashMap::new();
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
    let one = async |(place, pod): (Place, Option<&Value>)| {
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
    Handshakes(
        stream::iter(places)
            .map(one)
            .buffer_unordered(AT_ONCE)
            .collect()
            .await,
    )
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

async fn through_tunnel(cluster: &Cluster, pod: &Value, port: u16, name: &str) -> Seen {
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

fn bundle(survey: &Survey, webhook: &Registration, report: &mut Report) -> Option<Bundle> {
    const FIX: &str = "run whatever fills it in (cert-manager's injector, or the chart's patch job), rather than delete the webhook";
    let pem = bundle_in(&webhook.spec["clientConfig"]);
    match Bundle::from_pem_as_go(&pem) {
        _ if pem.is_empty() && webhook.service().is_none() => Some(Bundle::system()),
        _ if pem.is_empty() => {
            report.error(
                Fault::CaBundleInvalid,
                webhook,
                "caBundle is empty, so the apiserver trusts only the system's roots, which sign no .svc name".into(),
                FIX,
            );
            Some(Bundle::system())
        }
        Err(why) => {
            report.error(
                Fault::CaBundleInvalid,
                webhook,
                format!("caBundle is not usable, so nothing is dialled: {why:#}"),
                FIX,
            );
            None
        }
        Ok(bundle) => match bundle.expires() {
            Some(end) if end < survey.now => {
                report.error(
                    Cause::CertExpired,
                    webhook,
                    format!("every CA in caBundle has expired, the last at {end}"),
                    Cause::CertExpired.next_step(),
                );
                None
            }
            end => {
                if let Some(end) = end.filter(|end| end.duration_since(survey.now) < EXPIRING) {
                    report.warn(
                        Fault::CertExpiring,
                        webhook,
                        format!("the last CA in caBundle expires at {end}"),
                        "renew the CA, and put the new one in caBundle",
                    );
                }
                Some(bundle)
            }
        },
    }
}

pub fn check(
    survey: &Survey,
    webhook: &Registration,
    handshakes: &Handshakes,
    report: &mut Report,
) {
    let (bundle, Ok(Target { host: name, .. })) =
        (bundle(survey, webhook, report), webhook.destination())
    else {
        return;
    };
    let outside = outside_address(survey, webhook);
    let mut seen = Vec::from_iter(outside.iter().map(|target| {
        (
            target.authority(),
            handshakes
                .0
                .get(&(target.host.clone(), target.port, name.clone())),
        )
    }));
    let replicas = survey.replicas(webhook).unwrap_or_default();
    seen.extend(replicas.iter().map(|replica| {
        (
            replica
                .pod
                .map_or(replica.address.into(), |pod| format!("pod {}", pod.name())),
            handshakes.of_replica(webhook, replica),
        )
    }));

    let (mut passed, mut failed, mut soonest) =
        (Vec::new(), Vec::<(Failure, Vec<String>)>::new(), None);
    let what = format!("TLS of {}", survey.row(webhook).target);
    for (place, seen) in seen {
        let verdict = match (seen, &bundle) {
            (Some(Seen::Served(served)), Some(bundle)) => bundle
                .verify_server(&served.chain(), &name, survey.now)
                .map(|()| served.expires),
            (Some(Seen::Served(_)), None) => continue,
            (Some(Seen::Failed(failure)), _) => Err(failure.clone()),
            (Some(Seen::NotTried(why, refused)), _) => {
                report.skip(what.clone(), why, *refused);
                continue;
            }
            (None, _) => {
                report.skip(what.clone(), format!("an endpoint is no pod that we can read, or is past the first {REPLICAS_TRIED}; cluster addresses are never dialled from here"), false);
                continue;
            }
        };
        match verdict {
            Ok(expires) => {
                soonest = soonest.into_iter().chain([(expires, place.clone())]).min();
                passed.push(place);
            }
            // The apiserver may have a client certificate, and more ciphers than we do.
            Err(failure)
                if failure.cause == Cause::TlsClientCertRequired || failure.is_our_limit() =>
            {
                report.skip(what.clone(), failure.to_string(), false)
            }
            Err(failure) => match failed
                .iter_mut()
                .find(|(earlier, _)| earlier.cause == failure.cause)
            {
                Some((_, places)) => places.push(place),
                None => failed.push((failure, vec![place])),
            },
        }
    }

    let view = if outside.is_some() {
        format!(" ({OUR_VIEW})")
    } else {
        String::new()
    };
    if let (Some((failure, places)), [_, ..]) = (failed.first(), &passed[..]) {
        let message = format!(
            "{} passes, but {} fails with {}, so some calls fail and others do not",
            some_of(&passed, 3),
            some_of(places, 3),
            failure.cause
        );
        report.error(
            Fault::ReplicasDisagree,
            webhook,
            message,
            "give every replica the same certificate source, then restart those that differ",
        );
    }
    for (Failure { cause, detail }, places) in failed {
        // That this machine cannot reach a host says little of whether the control plane can.
        let is_only_ours = matches!(
            cause,
            Cause::DnsFailed | Cause::ConnectTimeout | Cause::ConnectFailed
        ) && outside.as_ref().is_some_and(|target| !target.is_loopback());
        let fix = if is_only_ours {
            format!("see what the apiserver gets: webhook-tap check {webhook} --probe")
        } else {
            cause.next_step().into()
        };
        report.add(
            if is_only_ours {
                Severity::Warning
            } else {
                Severity::Error
            },
            cause,
            Some(webhook),
            format!("{}: {detail}{view}", some_of(&places, 3)),
            fix,
        );
    }
    if let Some((end, place)) = soonest.filter(|(end, _)| end.duration_since(survey.now) < EXPIRING)
    {
        let message = format!(
            "the certificate of {place} expires at {end}, in {}{view}",
            show_duration(end.duration_since(survey.now).unsigned_abs())
        );
        report.warn(
            Fault::CertExpiring,
            webhook,
            message,
            "check that something renews it, and that the webhook reloads it",
        );
    }
}
