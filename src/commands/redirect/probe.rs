//! Proof, before any traffic moves, that the proxy would work. A temporary configuration matches
//! only our own labelled dry runs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::guard::Guard;
use super::options::Via;
use super::plan::Plan;
use crate::k8s::kinds;
use crate::proxy::SELF_TEST_PASSED;

const LABEL: &str = "webhook-tap/probe";
const CALL_TIMEOUT: u64 = 2;
/// A new Service needs a moment, and a new configuration a shorter one.
const TIMEOUT_IN_CLUSTER: Duration = Duration::from_secs(20);
const TIMEOUT_LOCAL: Duration = Duration::from_secs(3);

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

fn configuration(guard: &Guard, plan: &Plan) -> Value {
    let webhook = |name: &str, client_config: Value, cases: &[&str]| {
        let values: Vec<String> = cases
            .iter()
            .map(|case| format!("{}-{case}", plan.undo.session))
            .collect();
        json!({
            "name": format!("{name}.probe.webhook-tap.invalid"),
            "clientConfig": client_config,
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}],
            "objectSelector": {"matchExpressions": [{"key": LABEL, "operator": "In", "values": values}]},
            "admissionReviewVersions": [plan.webhook().review_version()],
            "sideEffects": "None", "failurePolicy": "Fail", "timeoutSeconds": CALL_TIMEOUT,
        })
    };
    let ours = |path: &str| {
        let mut config = plan.client_config(path);
        config["caBundle"] = BASE64_STANDARD.encode(&plan.generated.ca).into();
        config
    };
    // The self-test comes last and always fails, so that no other webhook sees these objects.
    kinds::MUTATING.labelled(json!({
        "metadata": {"name": plan.probe_name(), "ownerReferences": [guard.entry.owner_reference()]},
        "webhooks": [
            webhook("direct", json!(plan.webhook().client_config), &["direct"]),
            webhook("proxied", ours(&plan.webhook().path()), &["proxied"]),
            webhook("self-test", ours(&plan.self_test_path()), &["direct", "proxied", "self-test"]),
        ],
    }))
}

/// The error that a dry run with this label gets. It is empty if there is none.
async fn dry_run(guard: &Guard, plan: &Plan, case: &str) -> String {
    let object = json!({"metadata": {"name": crate::record::PROBE_NAME, "namespace": plan.namespace, "labels": {LABEL: format!("{}-{case}", plan.undo.session)}}});
    // The timeout cuts short a hanging webhook that is called before our configuration is in force.
    let query = format!("&dryRun=All&timeout={}s", 2 * CALL_TIMEOUT + 1);
    guard
        .cluster
        .create_with::<Value>(kinds::CONFIG_MAPS, &object, &query)
        .await
        .err()
        .map(|error| error.message)
        .unwrap_or_default()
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

#[tracing::instrument(name = "probe", skip_all)]
pub async fn prove(guard: &Guard, plan: &Plan) -> Result<()> {
    let created = guard
        .cluster
        .create(kinds::MUTATING, &configuration(guard, plan))
        .await;
    created
        .context("cannot register the temporary webhook; if its path is the reason, use --local")?;
    let timeout = if plan.options.local.is_some() {
        TIMEOUT_LOCAL
    } else {
        TIMEOUT_IN_CLUSTER
    };
    let start = Instant::now();
    let self_test = loop {
        tokio::time::sleep(Duration::from_millis(150)).await;
        match dry_run(guard, plan, "self-test").await {
            error if error.contains(SELF_TEST_PASSED) => break error,
            _ if start.elapsed() < timeout => {}
            error if !error.contains("self-test.probe") && start.elapsed() < TIMEOUT_IN_CLUSTER => {
            }
            error => bail!(
                "the apiserver cannot reach or does not trust the proxy, so no traffic was moved. It says: {error}. {}",
                advice(plan)
            ),
        }
    };

    let (direct, proxied) = tokio::join!(
        dry_run(guard, plan, "direct"),
        dry_run(guard, plan, "proxied")
    );
    let (needed, reached) = (reach(&direct, "direct"), reach(&proxied, "proxied"));
    // Behind the webhook's own name the apiserver will send its token again, and a debugger may
    // be stopped at a breakpoint.
    let is_excused = (plan.way.via == Via::Service && reached == Reach::Unauthorised)
        || (plan
            .options
            .local
            .as_ref()
            .is_some_and(|local| local.upstream.is_some())
            && proxied.contains("deadline exceeded"));
    if reached < needed && !is_excused {
        bail!(
            "the webhook answers the apiserver directly, but not through the proxy, so no traffic was moved. Through the proxy: {proxied}. \
             The apiserver may present credentials that the proxy lacks, or something keeps the proxy from the webhook; the sidecar (`webhook-tap inject`) may work"
        );
    }
    if let Some((_, fault)) = self_test
        .split_once(", but ")
        .filter(|_| plan.way.via == Via::Service && needed > Reach::NoAnswer)
    {
        bail!(
            "the apiserver would not trust the certificate that was found for the webhook, so no traffic was moved: {fault}; name its Secret with --tls-secret"
        );
    }
    if needed == Reach::NoAnswer {
        tracing::warn!(
            "the webhook is failing already: {}",
            direct
                .split_once("invalid\": ")
                .map_or(&*direct, |(_, why)| why)
        );
    }
    Ok(guard
        .cluster
        .delete(&kinds::MUTATING.path("", &plan.probe_name()))
        .await?)
}

fn advice(plan: &Plan) -> String {
    match plan.options.local {
        Some(_) => "Give --advertise with the name by which the apiserver knows this machine, or run the proxy in the cluster with --image".into(),
        None => format!("A firewall or NetworkPolicy may shut pod port {}, which would stop the webhook too; try --host-network, --port or --namespace", plan.pod_port()),
    }
}
