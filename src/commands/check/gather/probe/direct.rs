//! Calls to each replica that go round the apiserver.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::Value;

use crate::admission::{Answer, Verdict};
use crate::cluster::{Cluster, Object};
use crate::commands::check::handshakes::outside_address;
use crate::commands::check::hops::{self, Hop};
use crate::commands::check::slowness::is_slow;
use crate::commands::check::survey::Survey;
use crate::record::{Cause, Detail, Failure, TextPolicy};
use crate::tls::{Bundle, ClientTls, Current, Verification};
use crate::upstream::ReviewClient;
use crate::util::json::Fields;
use crate::util::units::millis;
use crate::webhooks::Registration;

const REPLICAS_CALLED: usize = 10;

pub struct Replica {
    /// `pod web-0`, or an address.
    pub place: String,
    /// One after another. A call goes over the last one's connection if that one got an answer.
    pub calls: Vec<Call>,
}

#[derive(Default)]
pub struct Call {
    pub took_ms: f64,
    pub verdict: Verdict,
}

pub struct Caller {
    pub place: String,
    client: ReviewClient,
}

impl Replica {
    pub fn failure(&self) -> Option<&Call> {
        self.calls.iter().find(|call| call.verdict.cause.is_some())
    }

    pub fn fails_in_tls(&self) -> bool {
        let cause = self.failure().and_then(|call| call.verdict.cause);
        cause.is_some_and(|cause| hops::of(cause.into()) == Some(Hop::Tls))
    }

    pub fn quickest_ms(&self) -> f64 {
        self.calls
            .iter()
            .map(|call| call.took_ms)
            .fold(f64::INFINITY, f64::min)
    }
}

impl Caller {
    pub async fn call(&self, review: &str) -> Call {
        let start = Instant::now();
        let answer = self.client.send(review.to_owned().into()).await;
        let took_ms = millis(start.elapsed());
        let answer = answer.and_then(|answer| named_by_proxy(&answer).map_or(Ok(answer), Err));
        Call {
            took_ms,
            verdict: self.client.judge(review.as_bytes(), answer.as_ref()),
        }
    }
}

/// The error says why there is no such way.
pub async fn callers(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
    text_policy: TextPolicy,
) -> Result<Vec<Caller>, String> {
    let destination = webhook.destination().map_err(|error| error.to_string())?;
    let mut targets = Vec::new();
    if let Some(target) = outside_address(survey, webhook) {
        cluster.why_not_dial(&target).await.map_or(Ok(()), Err)?;
        targets.push((target.authority(), target));
    }
    let replicas = survey.replicas(webhook).into_iter().flatten();
    for (pod, port) in replicas
        .filter_map(|replica| Some((replica.pod?, replica.port)))
        .take(REPLICAS_CALLED)
    {
        cluster
            .tunnel(pod, port)
            .await
            .map_err(|error| error.message)?;
        let target = cluster
            .forward_to_pod(pod, port)
            .map_err(|error| error.to_string())?;
        targets.push((format!("pod {}", pod.name()), target));
    }
    if targets.is_empty() {
        return Err("it has no ready pod".into());
    }
    let bundle = Bundle::from_pem_as_go(&webhook.client_config.bundle());
    let tls = ClientTls {
        server_name: (destination.host.clone().try_into()).map_err(|_| "its name is not valid")?,
        verification: Verification::Enforce(Current::fixed(
            bundle.unwrap_or_else(|_| Bundle::system()),
        )),
        identity: None,
    };
    let (host, timeout) = (
        destination.authority(),
        Duration::from_secs(webhook.timeout_seconds),
    );
    let caller = |(place, target)| Caller {
        place,
        client: ReviewClient::new(
            target,
            Some(tls.clone()),
            &host,
            &webhook.path(),
            timeout,
            Some(webhook.webhook_type),
        )
        .with_text_policy(text_policy),
    };
    Ok(targets.into_iter().map(caller).collect())
}

/// Up to `count` calls to each, and no more once one has been slow.
pub async fn call_each(
    callers: &[Caller],
    webhook: &Registration,
    count: u32,
    review: impl Fn() -> String,
) -> Vec<Replica> {
    let one = async |caller: &Caller| {
        let mut calls = Vec::<Call>::new();
        let is_telling = |call: &Call| {
            is_slow(call.took_ms, webhook)
                || (call.took_ms > 1000.0 && call.verdict.cause.is_some())
        };
        while calls.len() < count as usize && !calls.last().is_some_and(is_telling) {
            calls.push(caller.call(&review()).await);
        }
        Replica {
            place: caller.place.clone(),
            calls,
        }
    };
    join_all(callers.iter().map(one)).await
}

/// Our proxy's own 502 says what went wrong behind it.
fn named_by_proxy(answer: &Answer) -> Option<Failure> {
    let status: Value = serde_json::from_slice(&answer.body)
        .ok()
        .filter(|_| answer.status == 502)?;
    let (cause, detail) = status
        .text("/message")
        .strip_prefix("webhook-tap: ")?
        .split_once(": ")?;
    let detail = Detail::from("the proxy in front of it says: ").prose(detail);
    Some(cause.parse::<Cause>().ok()?.quoting(detail))
}
