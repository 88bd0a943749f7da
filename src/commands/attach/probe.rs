//! Proof, before any traffic moves, that the proxy would work.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use serde_json::{Value, json};

use super::tls_support;
use super::options::Via;
use super::plan::Plan;
use super::temporary_webhook::{self, REQUEST_TIMEOUT, webhook};
use crate::cluster::kinds;
use crate::cluster::suggest;
use crate::proxy::SELF_TEST_PASSED;
use crate::record::Cause;
use crate::session::guard::Guard;
use crate::tls::BEYOND_US;

/// A new Service needs a moment, and a new configuration or EndpointSlice a shorter one.
const TIMEOUT_IN_CLUSTER: Duration = Duration::from_secs(20);
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

/// The apiserver does not get through to the proxy this way, but may by another.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotThisWay(pub String);

/// How far a call got, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Reach {
    NoAnswer,
    /// The webhook answered 401 or 403.
    Unauthorised,
    /// An answer that fails the call, as a conversion webhook gives to our review.
    BadAnswer,
    Answered,
}

/// The apiserver has only prose for this.
fn reach(error: &str, case: &str) -> Reach {
    let Some((_, why)) = error.split_once(&format!("failed calling webhook \"{case}.probe."))
    else {
        return Reach::Answered;
    };
    let unanswered = [
        "Post \"",
        "webhook-tap: ",
        "could not get REST client",
        "reading response body",
    ];
    let unauthorised = [
        "provide credentials",
        "webhook: unknown",
        "Unauthorized",
        "Forbidden",
        "forbidden",
    ];
    match () {
        () if unanswered.iter().any(|mark| why.contains(mark)) => Reach::NoAnswer,
        () if unauthorised.iter().any(|mark| why.contains(mark)) || why.contains("(post") => {
            Reach::Unauthorised
        }
        () => Reach::BadAnswer,
    }
}

fn webhooks(plan: &Plan) -> Vec<Value> {
    let theirs = json!(plan.webhook().client_config);
    let ours = |path: &str| {
        let mut config = theirs.clone();
        if plan.way.via == Via::Port {
            config["service"]["port"] = plan.front_port().into();
            config["service"]["path"] = path.into();
        } else {
            config = plan.trusted_client_config(path);
        }
        config
    };
    // The self-test comes last and always fails, so that no other webhook sees these objects.
    vec![
        webhook(plan, "direct", &theirs, &["direct"]),
        webhook(plan, "proxied", &ours(&plan.webhook().path()), &["proxied"]),
        webhook(
            plan,
            "self-test",
            &ours(&plan.self_test_path()),
            &["direct", "proxied", "self-test"],
        ),
    ]
}

/// The error that a dry run of this case gets. It is empty if there is none.
async fn error_of(guard: &Guard, plan: &Plan, case: &str) -> String {
    let result = temporary_webhook::dry_run(&guard.cluster, plan, case, REQUEST_TIMEOUT).await;
    result.err().map(|error| error.message).unwrap_or_default()
}

/// What the proxy says of itself, once the apiserver gets through to it.
async fn self_test(guard: &Guard, plan: &Plan) -> Result<String> {
    let start = Instant::now();
    loop {
        tokio::time::sleep(Duration::from_millis(150)).await;
        let error = error_of(guard, plan, "self-test").await;
        if error.contains(SELF_TEST_PASSED) {
            return Ok(error);
        }
        // Before 1.34, an apiserver that routes by endpoints does not read EndpointSlices.
        let ignores_slice = plan.way.via == Via::Port && error.contains("no endpoints available");
        let is_final = plan.options.local.is_some() || ignores_slice || error.contains("x509: ");
        let timeout = if is_final && error.contains("self-test.probe") {
            SHORT_TIMEOUT
        } else {
            TIMEOUT_IN_CLUSTER
        };
        if start.elapsed() < timeout {
            continue;
        }
        let failure = format!(
            "the apiserver cannot reach or does not trust the proxy, so no traffic was moved. It says: {error}"
        );
        match plan.way.via {
            Via::Port if error.contains("x509: ") => {
                bail!("{failure}; name the Secret of the webhook's certificate with --tls-secret")
            }
            Via::Port => bail!(NotThisWay(failure)),
            _ => bail!("{failure}. {}", advice(plan)),
        }
    }
}

#[tracing::instrument(name = "probe", skip_all)]
pub async fn prove(guard: &Guard, plan: &Plan) -> Result<()> {
    let registered =
        temporary_webhook::register(guard, kinds::MUTATING, &plan.probe_name(), webhooks(plan))
            .await;
    registered
        .context("cannot register the temporary webhook; if its path is the reason, use --local")?;
    let self_test = self_test(guard, plan).await?;
    let (direct, proxied) = tokio::join!(
        error_of(guard, plan, "direct"),
        error_of(guard, plan, "proxied")
    );
    judge(plan, &self_test, &direct, &proxied)?;
    if reach(&direct, "direct") == Reach::NoAnswer {
        let why = direct
            .split_once("invalid\": ")
            .map_or(&*direct, |(_, why)| why);
        tracing::warn!("the webhook is failing already: {why}");
    }
    Ok(guard
        .cluster
        .delete(&kinds::MUTATING.path("", &plan.probe_name()))
        .await?)
}

fn judge(plan: &Plan, self_test: &str, direct: &str, proxied: &str) -> Result<()> {
    let (needed, reached) = (reach(direct, "direct"), reach(proxied, "proxied"));
    // Behind the webhook's own name and port the apiserver will send its token again.
    let lacks_token = reached == Reach::Unauthorised;
    let in_debugger = plan
        .options
        .local
        .as_ref()
        .is_some_and(|local| local.upstream.is_some());
    let is_at_breakpoint = in_debugger && proxied.contains("deadline exceeded");
    // Whatever fails the direct call may pass, and this would not.
    let unfit =
        tls_support::in_probe(proxied).filter(|unfit| unfit.failure.cause == Cause::TlsIncompatible);
    if let Some(unfit) = unfit.filter(|_| needed == Reach::NoAnswer) {
        return Err(unfit.into());
    }
    match plan.way.via {
        _ if reached >= needed || is_at_breakpoint => {}
        Via::Service if lacks_token => {}
        Via::Port if lacks_token => bail!(NotThisWay(
            "the apiserver does not send the webhook's credentials to another port".into()
        )),
        _ => return Err(only_directly(plan, proxied)),
    }
    match self_test.split_once(", but ") {
        Some((_, fault)) if plan.way.via == Via::Service && needed > Reach::NoAnswer => bail!(
            "the apiserver would not trust the certificate that was found for the webhook, so no traffic was moved: {fault}; name its Secret with --tls-secret"
        ),
        _ => Ok(()),
    }
}

fn only_directly(plan: &Plan, proxied: &str) -> anyhow::Error {
    const SEEN: &str = "the webhook answers the apiserver directly, but not through the proxy, so no traffic was moved";
    if let Some(unfit) = tls_support::in_probe(proxied) {
        return anyhow!("{SEEN}: {}. {}", unfit.reason(), unfit.next_step());
    }
    // Some servers refuse a hello without saying that they share nothing with it.
    let is_in_tls = ["tls_handshake_closed", "tls_alert"].map(|code| proxied.contains(code));
    let guess = if is_in_tls.contains(&true) {
        format!(
            "It may have only {BEYOND_US}, which the proxy lacks, or something keeps the proxy from it; `{}` tells which, and `{}` needs no proxy",
            suggest(&format!("check {}", plan.webhook())),
            suggest("top")
        )
    } else {
        "The apiserver may present credentials that the proxy lacks, or something keeps the proxy from the webhook; the sidecar (`webhook-tap inject`) may work".into()
    };
    anyhow!("{SEEN}. Through the proxy: {proxied}. {guess}")
}

fn advice(plan: &Plan) -> String {
    match plan.options.local {
        Some(_) => "Give --advertise with the name by which the apiserver knows this machine, or run the proxy in the cluster with --image".into(),
        None => format!("A firewall or NetworkPolicy may shut pod port {}, which would stop the webhook too; try --host-network, --port or --namespace", plan.pod_port()),
    }
}
