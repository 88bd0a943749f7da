//! Whether the apiserver can connect to a webhook's pods, seen by a GET through `services/proxy`.
//!
//! That takes the same tunnel and firewall as a call, and writes nothing. It goes to a pod's address
//! and not to the Service's, and verifies no certificate.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use http::Method;
use tokio::time::timeout;

use super::handshakes::{Handshakes, Seen};
use super::probe::{Scene, on_the_way};
use super::report::{Finding, Report, Severity};
use super::survey::Survey;
use crate::cluster::{ApiError, Cluster, kinds, suggest};
use crate::record::Cause;
use crate::record::finding_code::Fault;
use crate::tls::{Bundle, ClientTls, Current, Verification};
use crate::upstream::ReviewClient;
use crate::webhooks::{Activity, Registration, ServiceReference};

const AT_ONCE: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(3);
/// No handler is behind it, so any server answers at once.
const PATH: &str = "/webhook-tap-check";
const UNREACHED: &str = "error trying to reach service: ";

pub enum Reach {
    Reached,
    /// With the apiserver's words, unless it was still trying when we gave up.
    Failed(Option<String>),
    Unknown(String),
}

fn reach_of(answer: Result<String, ApiError>) -> Reach {
    let Err(ApiError { code, message }) = answer else {
        return Reach::Reached;
    };
    let is_apiservers = [
        "services \"",
        "endpoints",
        "service port",
        "address not allowed",
    ];
    match message.split_once(UNREACHED) {
        // The pod itself turned it away, for want of a client certificate.
        Some((_, words)) if words.contains("remote error: tls") => Reach::Reached,
        Some((_, words)) => Reach::Failed(Some(words.into())),
        None if code == Some(403) && message.contains("services/proxy") => {
            Reach::Unknown("permission denied: grant the verb get on services/proxy".into())
        }
        None if code.is_none() || is_apiservers.iter().any(|words| message.contains(words)) => {
            Reach::Unknown(message)
        }
        None => Reach::Reached,
    }
}

/// A server that is too busy to answer anyone looks like a firewall.
async fn answers_directly(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
) -> Option<()> {
    let host = webhook.destination().ok()?.host;
    for replica in survey.replicas(webhook)? {
        let tls = ClientTls {
            server_name: host.clone().try_into().ok()?,
            verification: Verification::Report(Current::fixed(Bundle::system())),
            identity: None,
        };
        let target = cluster.forward_to_pod(replica.pod?, replica.port).ok()?;
        let client = ReviewClient::new(target, Some(tls), &host, PATH, TIMEOUT, None);
        client.send(Default::default()).await.ok()?;
    }
    Some(())
}

/// Only where every replica gave the same handshake, since otherwise the result tells nothing of the route.
pub async fn ask(
    cluster: &Cluster,
    survey: &Survey,
    handshakes: &Handshakes,
) -> BTreeMap<ServiceReference, Reach> {
    let is_telling = |webhook: &&Registration| {
        let replicas = survey.replicas(webhook).unwrap_or_default();
        let seen = || {
            replicas
                .iter()
                .map(|replica| handshakes.of_replica(webhook, replica))
        };
        let is_refused = |seen: Option<&Seen>| matches!(seen, Some(Seen::Failed(failure)) if failure.cause == Cause::ConnectRefused);
        let is_open =
            |seen: Option<&Seen>| matches!(seen, Some(Seen::Served(_) | Seen::BeyondUs(..)));
        !replicas.is_empty() && (seen().all(is_open) || seen().all(is_refused))
    };
    let chosen = survey.chosen.iter().filter(is_telling);
    let by_port: BTreeMap<_, _> = chosen
        .filter_map(|webhook| Some((webhook.service()?, webhook)))
        .collect();
    let once = cluster.without_retries();
    let one = async |(reference, webhook): (ServiceReference, &Registration)| {
        let ServiceReference { service, port } = &reference;
        let collection = kinds::SERVICES.path(&service.namespace, "");
        let path = format!("{collection}/https:{}:{port}/proxy{PATH}", service.name);
        let reach = match timeout(TIMEOUT, once.send(Method::GET, &path, None)).await {
            Ok(answer) => reach_of(answer),
            Err(_) if answers_directly(cluster, survey, webhook).await.is_some() => {
                Reach::Failed(None)
            }
            Err(_) => Reach::Unknown("its pods answer neither the apiserver nor us".into()),
        };
        (reference, reach)
    };
    stream::iter(by_port)
        .map(one)
        .buffer_unordered(AT_ONCE)
        .collect()
        .await
}

pub fn check(survey: &Survey, webhook: &Registration, report: &mut Report) {
    let is_refused = |finding: &Finding| {
        finding.is_about(webhook) && finding.code == Cause::ConnectRefused.into()
    };
    let words = match survey.reach(webhook) {
        None => return,
        // It listens on the pod's own address, which a port-forward cannot see.
        Some(Reach::Reached) => return report.withdraw_refusal(webhook),
        Some(Reach::Unknown(why)) => {
            let what = format!("the apiserver's route to {}", survey.row(webhook).target);
            return report.skip(what, why, false);
        }
        Some(Reach::Failed(_)) if report.findings.iter().any(is_refused) => return,
        Some(Reach::Failed(words)) => words.as_deref(),
    };
    let was_answered = |activity: Activity| activity.calls > activity.failed + activity.cancelled();
    if survey.recent_activity(webhook).is_some_and(was_answered) {
        return;
    }
    let seen = words.map_or("got no answer in 3 s".into(), |words| {
        format!("failed: {words}")
    });
    let mut finding = on_the_way(
        &Scene::of(survey, webhook),
        words,
        &format!("a GET through its service proxy {seen}"),
    );
    // NO_PROXY may name the Service, and not its pods' addresses.
    if finding.code == Fault::ApiserverProxy.into()
        || survey.activity(webhook).is_some_and(was_answered)
    {
        finding.severity = Severity::Warning;
        finding.fix = format!(
            "see whether a real call gets through: {}",
            suggest(&format!("check {webhook} --probe"))
        );
    }
    finding.is_provisional = true;
    report.findings.push(finding);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_apiservers_own_dial_error_counts_against_the_route() {
        for (code, message, expected) in [
            (404, "404 page not found", "reached"),
            (
                503,
                "error trying to reach service: remote error: tls: certificate required",
                "reached",
            ),
            (
                503,
                "error trying to reach service: No agent available",
                "No agent available",
            ),
            (
                503,
                "no endpoints available for service \"https:a:443\"",
                "unknown",
            ),
            (403, "cannot get resource \"services/proxy\"", "unknown"),
        ] {
            let found = match reach_of(Err(ApiError {
                code: Some(code),
                message: message.into(),
            })) {
                Reach::Reached => "reached".into(),
                Reach::Failed(words) => words.unwrap(),
                Reach::Unknown(_) => "unknown".into(),
            };
            assert_eq!(found, expected);
        }
    }
}
