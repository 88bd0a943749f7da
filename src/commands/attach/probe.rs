//! Proof, before any traffic moves, that the proxy would work.
//!
//! Three temporary webhooks are called by dry runs to each apiserver: the real webhook directly, the
//! real webhook through the proxy, and the proxy's self-test. Calls must get as far through the
//! proxy as directly. The webhooks stay for the session, so that the self-test can be repeated.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};

use super::options::RedirectMethod;
use super::plan::AttachPlan;
use super::refusal::{ProxyUnreachable, RedirectObstacle};
use super::temporary_webhook::{self, REQUEST_TIMEOUT};
use crate::cluster::{ApiError, Cluster, Polling, kinds, suggest};
use crate::explain::{CallError, CallErrorKind, Refusal};
use crate::proxy::SelfTestAnswer;
use crate::record::Cause;
use crate::session::guard::SessionGuard;
use crate::session::propagation::Coverage;
use crate::tls::LEGACY_TLS_FEATURES;
use crate::webhooks::proxy_fit::{TlsIncompatibility, UnsupportedTlsStep};

/// The name of each temporary webhook, and of the case of dry run that calls it first.
const DIRECT: &str = "direct";
const PROXIED: &str = "proxied";
const SELF_TEST: &str = "self-test";

/// How the self-test is repeated while a new Service or configuration comes into force.
const SELF_TEST_POLLING: Polling =
    Polling::new(Duration::from_millis(150), Duration::from_secs(30));
/// How long it is repeated after an error that waiting for a Service would not mend.
const LASTING_ERROR_TIMEOUT: Duration = Duration::from_secs(3);
/// How it is repeated during the session, before the route counts as lost.
const LOST_ROUTE_POLLING: Polling =
    Polling::new(Duration::from_millis(300), Duration::from_secs(1));

/// How far a call got, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum AnswerQuality {
    NoAnswer,
    /// The webhook answered 401 or 403.
    Unauthorized,
    /// An answer that fails the call, as a conversion webhook gives to our review.
    BadAnswer,
    Answered,
}

impl AnswerQuality {
    fn of(error: Option<CallError<'_>>) -> Self {
        match error {
            None => Self::Answered,
            Some(error) if error.kind == CallErrorKind::Unauthorized => Self::Unauthorized,
            Some(error) if error.was_answered() => Self::BadAnswer,
            Some(_) => Self::NoAnswer,
        }
    }
}

/// What the self-test showed.
enum SelfTestResult {
    /// The apiserver reached the proxy, which may have found fault with the certificate it serves.
    Reached { certificate_fault: Option<String> },
    /// It did not. This is the error of the last dry run, if it had one.
    NotReached(Option<ApiError>),
}

/// What the proof showed.
pub enum RouteProof {
    Proven(Coverage),
    /// This method cannot work, but another may.
    Obstructed(RedirectObstacle),
}

/// Runs the proof on every apiserver. It returns an error if no other method is worth trying.
#[tracing::instrument(name = "probe", skip_all)]
pub async fn prove(guard: &SessionGuard, plan: &AttachPlan) -> Result<RouteProof> {
    let name = plan.probe_name();
    temporary_webhook::register(guard, kinds::MUTATING, &name, webhooks(plan))
        .await
        .context("cannot register the temporary webhook; if its path is the reason, use --local")?;
    let has_warned = Cell::new(false);
    let proof = async |apiserver: &Cluster| prove_on(apiserver, plan, &has_warned).await;
    let (results, coverage) = guard.apiservers.run(proof).await?;
    let passed = results
        .iter()
        .filter(|result| matches!(result, Ok(None)))
        .count();
    if 0 < passed && passed < results.len() {
        tracing::warn!("the proof holds on some of the apiservers, and fails on others");
    }
    let obstacles = results.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(match obstacles.into_iter().flatten().next() {
        Some(obstacle) => RouteProof::Obstructed(obstacle),
        None => RouteProof::Proven(coverage),
    })
}

/// The error with which this apiserver keeps failing to call the proxy's self-test, if it does.
pub async fn lost_route(apiserver: &Cluster, plan: &AttachPlan) -> Option<ApiError> {
    let attempt = async || match send(apiserver, plan, SELF_TEST).await {
        Some(error)
            if SelfTestAnswer::quoted_in(&error.message).is_none()
                && call_error(Some(&error), SELF_TEST).is_some() =>
        {
            Err(error)
        }
        _ => Ok(()),
    };
    LOST_ROUTE_POLLING.until_ok(attempt).await.err()
}

/// Runs the proof on one apiserver. `has_warned` says whether the user knows that the webhook fails.
async fn prove_on(
    cluster: &Cluster,
    plan: &AttachPlan,
    has_warned: &Cell<bool>,
) -> Result<Option<RedirectObstacle>> {
    let certificate_fault = match self_test(cluster, plan).await {
        SelfTestResult::Reached { certificate_fault } => certificate_fault,
        SelfTestResult::NotReached(error) => return judge_unreachable(plan, error).map(Some),
    };
    let direct = send(cluster, plan, DIRECT).await;
    let proxied = send(cluster, plan, PROXIED).await;
    let direct = call_error(direct.as_ref(), DIRECT);
    let proxied = call_error(proxied.as_ref(), PROXIED);
    if let Some(obstacle) = judge(plan, certificate_fault.as_deref(), direct, proxied)? {
        return Ok(Some(obstacle));
    }
    if let Some(error) = direct
        && !error.was_answered()
        && !has_warned.replace(true)
    {
        tracing::warn!("the webhook is failing already: {}", error.text);
    }
    Ok(None)
}

fn webhooks(plan: &AttachPlan) -> Vec<Value> {
    let webhook = plan.state.webhook();
    let theirs = json!(webhook.client_config);
    let ours = |path: &str| {
        if plan.redirect.method != RedirectMethod::Port {
            return plan.trusted_client_config(path);
        }
        let mut config = theirs.clone();
        config["service"]["port"] = plan.service_port().into();
        config["service"]["path"] = path.into();
        config
    };
    // The self-test comes last and always fails, so that no other webhook sees these objects.
    let every_case = [DIRECT, PROXIED, SELF_TEST];
    vec![
        temporary_webhook::entry(plan, DIRECT, &theirs, &[DIRECT]),
        temporary_webhook::entry(plan, PROXIED, &ours(&webhook.path()), &[PROXIED]),
        temporary_webhook::entry(plan, SELF_TEST, &ours(&plan.self_test_path()), &every_case),
    ]
}

/// Sends a dry run of this case, and returns its error.
async fn send(cluster: &Cluster, plan: &AttachPlan, case: &str) -> Option<ApiError> {
    temporary_webhook::dry_run(cluster, plan, case, REQUEST_TIMEOUT)
        .await
        .err()
}

/// The error of the call to this temporary webhook, if that call is what failed the dry run.
fn call_error<'a>(error: Option<&'a ApiError>, name: &str) -> Option<CallError<'a>> {
    match error?.refusal() {
        Refusal::CallFailed { webhook, error } if webhook == temporary_webhook::full_name(name) => {
            Some(error)
        }
        _ => None,
    }
}

/// Repeats the self-test until the apiserver gets through to the proxy, or plainly will not.
async fn self_test(cluster: &Cluster, plan: &AttachPlan) -> SelfTestResult {
    let mut failing_since = None;
    let attempt = async || {
        let error = send(cluster, plan, SELF_TEST).await;
        // The proxy answers with an error of its own, whose message the apiserver passes on.
        let answer = error
            .as_ref()
            .and_then(|error| SelfTestAnswer::quoted_in(&error.message));
        if let Some(SelfTestAnswer { certificate_fault }) = answer {
            return Ok(SelfTestResult::Reached { certificate_fault });
        }
        let is_lasting =
            call_error(error.as_ref(), SELF_TEST).is_some_and(|error| is_lasting(plan, error));
        if is_lasting
            && failing_since.get_or_insert_with(Instant::now).elapsed() >= LASTING_ERROR_TIMEOUT
        {
            return Ok(SelfTestResult::NotReached(error));
        }
        Err(error)
    };
    SELF_TEST_POLLING
        .until_ok(attempt)
        .await
        .unwrap_or_else(SelfTestResult::NotReached)
}

/// Whether the self-test's error has another cause than a Service that is still new.
fn is_lasting(plan: &AttachPlan, error: CallError<'_>) -> bool {
    // Before 1.34, an apiserver that routes by endpoints does not read EndpointSlices.
    let ignores_slice =
        plan.redirect.method == RedirectMethod::Port && error.kind == CallErrorKind::NoEndpoints;
    plan.options.local.is_some() || ignores_slice || error.kind == CallErrorKind::Certificate
}

/// What follows from a self-test that never reached the proxy.
fn judge_unreachable(plan: &AttachPlan, error: Option<ApiError>) -> Result<RedirectObstacle> {
    let kind = call_error(error.as_ref(), SELF_TEST).map(|error| error.kind);
    let unreachable = ProxyUnreachable(error.map(|error| error.message).unwrap_or_default());
    match plan.redirect.method {
        RedirectMethod::Port if kind == Some(CallErrorKind::Certificate) => {
            bail!("{unreachable}; name the Secret of the webhook's certificate with --tls-secret")
        }
        RedirectMethod::Port => Ok(RedirectObstacle::ProxyUnreachable(unreachable)),
        _ if plan.options.local.is_some() => bail!(
            "{unreachable}. Give --advertise with the name by which the apiserver knows this \
             machine, or run the proxy in the cluster with --image"
        ),
        _ => bail!(
            "{unreachable}. A firewall or NetworkPolicy may shut pod port {}, which would stop the \
             webhook too; try --host-network, --port or --namespace",
            plan.pod_port()
        ),
    }
}

/// Compares the direct call with the one through the proxy. Each is given by its error.
fn judge(
    plan: &AttachPlan,
    certificate_fault: Option<&str>,
    direct: Option<CallError<'_>>,
    proxied: Option<CallError<'_>>,
) -> Result<Option<RedirectObstacle>> {
    let method = plan.redirect.method;
    let needed = AnswerQuality::of(direct);
    if let Some(error) = proxied {
        // Whatever fails the direct call may pass, and a TLS that the proxy lacks would not.
        if needed == AnswerQuality::NoAnswer
            && error.kind == CallErrorKind::Proxy(Cause::TlsIncompatible)
            && let Some(unfit) = unsupported_tls(error)
        {
            return Err(unfit.into());
        }
        let is_at_breakpoint =
            plan.options.replaces_upstream() && error.kind == CallErrorKind::Timeout;
        if AnswerQuality::of(proxied) < needed && !is_at_breakpoint {
            match (method, error.kind) {
                // Behind the webhook's own name and port, the apiserver will send its token again.
                (RedirectMethod::Service, CallErrorKind::Unauthorized) => {}
                (RedirectMethod::Port, CallErrorKind::Unauthorized) => {
                    return Ok(Some(RedirectObstacle::NoCredentialsOnNewPort));
                }
                _ => return Err(answers_only_directly(plan, error)),
            }
        }
    }
    if let Some(fault) = certificate_fault
        && method == RedirectMethod::Service
        && needed > AnswerQuality::NoAnswer
    {
        bail!(
            "the apiserver would not trust the certificate that was found for the webhook, so no \
             traffic was moved: {fault}; name its Secret with --tls-secret"
        );
    }
    Ok(None)
}

/// The refusal, if the proxy answered that it cannot speak the webhook's TLS.
fn unsupported_tls(error: CallError<'_>) -> Option<TlsIncompatibility> {
    let CallErrorKind::Proxy(cause @ (Cause::TlsIncompatible | Cause::CertInvalid)) = error.kind
    else {
        return None;
    };
    Some(TlsIncompatibility {
        unable: UnsupportedTlsStep::Speak,
        subject: "the webhook".into(),
        failure: cause.because(error.proxy_detail()?),
    })
}

fn answers_only_directly(plan: &AttachPlan, proxied: CallError<'_>) -> anyhow::Error {
    let seen = "the webhook answers the apiserver directly, but not through the proxy, so no \
                traffic was moved";
    if let Some(unfit) = unsupported_tls(proxied) {
        return anyhow!("{seen}: {}. {}", unfit.reason(), unfit.next_step());
    }
    let guess = match proxied.kind {
        // Some servers refuse a ClientHello without saying that they share nothing with it.
        CallErrorKind::Proxy(Cause::TlsHandshakeClosed | Cause::TlsAlert) => format!(
            "It may have only {LEGACY_TLS_FEATURES}, which the proxy lacks, or something keeps the \
             proxy from it; `{}` tells which, and `{}` needs no proxy",
            suggest(&format!("check {}", plan.state.webhook())),
            suggest("top")
        ),
        _ => "The apiserver may present credentials that the proxy lacks, or something keeps the \
              proxy from the webhook; the sidecar (`webhook-tap inject`) may work"
            .into(),
    };
    anyhow!("{seen}. Through the proxy: {}. {guess}", proxied.text)
}

#[cfg(test)]
mod tests {
    use super::CallErrorKind::{BadAnswer, ConnectionRefused, Proxy, Timeout, Unauthorized};
    use super::*;
    use crate::commands::attach::plan_tests::{GATEKEEPER, IN_DEBUGGER, LOCAL, VIA_SERVICE, plan};

    fn failed(kind: CallErrorKind) -> Option<CallError<'static>> {
        let text = "webhook-tap: tls_incompatible: no shared cipher";
        Some(CallError { kind, text })
    }

    #[test]
    fn a_call_must_get_as_far_through_the_proxy_as_directly() {
        let (passes, refused) = (Some(None), None);
        let needs_another_method = Some(Some(RedirectObstacle::NoCredentialsOnNewPort));
        let not_connected = failed(Proxy(Cause::ConnectRefused));
        let cases = [
            (LOCAL, None, None, &passes),
            (LOCAL, None, not_connected, &refused),
            (LOCAL, failed(BadAnswer), failed(BadAnswer), &passes),
            (LOCAL, failed(BadAnswer), failed(Unauthorized), &refused),
            (LOCAL, failed(ConnectionRefused), not_connected, &passes),
            (
                LOCAL,
                failed(ConnectionRefused),
                failed(Proxy(Cause::TlsIncompatible)),
                &refused,
            ),
            (LOCAL, None, failed(Timeout), &refused),
            (IN_DEBUGGER, None, failed(Timeout), &passes),
            (VIA_SERVICE, None, failed(Unauthorized), &passes),
            (
                GATEKEEPER,
                None,
                failed(Unauthorized),
                &needs_another_method,
            ),
        ];
        for (row, (edit, direct, proxied, expected)) in cases.into_iter().enumerate() {
            let verdict = judge(&plan(&[edit]).unwrap(), None, direct, proxied);
            assert_eq!(verdict.ok(), *expected, "row {row}");
        }
    }

    #[test]
    fn a_service_is_not_repointed_at_a_bad_certificate_unless_calls_fail_already() {
        let plan = plan(&[VIA_SERVICE]).unwrap();
        assert!(judge(&plan, Some("it has expired"), None, None).is_err());
        assert!(judge(&plan, Some("it has expired"), failed(Timeout), None).is_ok());
    }
}
