//! What the calls of `--probe` show.

mod failure;
mod refusal;

use super::route::RouteFacts;
use super::throttling;
use crate::commands::check::evidence::{DirectCall, Evidence, ProbeResult, is_slow};
use crate::commands::check::finding::{EvidenceKind, Finding, Findings, Severity};
use crate::commands::check::fix::Fix;
use crate::record::Cause;
use crate::record::finding_code::Fault;
use crate::util::units::show_millis;
use crate::webhooks::Registration;

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    let Some(probe) = evidence.probe(webhook) else {
        return Findings::default();
    };
    let calls = &probe.via_apiserver;
    let route = RouteFacts::of(evidence, webhook);
    let mut found = Vec::new();
    if calls.failed_ms.is_empty() {
        let finding = failing_replica(&route, probe).or_else(|| slow_answers(&route, probe));
        found.extend(finding.map(|finding| Finding {
            fails_despite_ignore: probe.direct_failures().any(DirectCall::has_unusable_patch),
            ..finding
        }));
    } else {
        found.push(Finding {
            fails_despite_ignore: calls.last_error.is_some(),
            ..failure::cause(&route, probe)
        });
    }
    match &probe.object {
        Some(object) => found.extend(refusal::cause(&route, probe, object)),
        None if calls.sent() == 0 => found.extend(refused_empty_object(webhook, probe)),
        None => {}
    }
    let found = found
        .into_iter()
        .map(|finding| finding.based_on(EvidenceKind::Probe));
    found.collect::<Vec<_>>().into()
}

/// The apiserver's calls were answered, but one replica fails a direct call that another answers.
fn failing_replica(route: &RouteFacts<'_>, probe: &ProbeResult) -> Option<Finding> {
    let sound = &probe
        .direct
        .iter()
        .find(|server| server.failure().is_none())?
        .server;
    let (failing, call) = probe
        .direct
        .iter()
        .find_map(|server| Some((&server.server, server.failure()?)))?;
    let cause = call.verdict.cause?;
    if cause == Cause::Timeout {
        let how = format!("does not answer in time on {failing}, while {sound} does");
        return Some(slow_webhook(route, Severity::Error, &how, None));
    }
    let detail = call.verdict.detail.as_deref().unwrap_or_default();
    let message = format!(
        "{sound} answers a direct call well, but {failing} does not ({detail}), so the calls that \
         reach it fail"
    );
    Some(Finding::error(
        cause,
        route.webhook,
        message,
        Fix::RestartReplica(failing.clone()),
    ))
}

/// The calls were answered, but slowly, or much more slowly by one replica.
fn slow_answers(route: &RouteFacts<'_>, probe: &ProbeResult) -> Option<Finding> {
    let sound = probe
        .direct
        .iter()
        .filter(|server| server.failure().is_none());
    let direct_ms = sound.map(|server| server.quickest_ms());
    let via_apiserver_ms = probe.via_apiserver.answered_ms.iter().flatten().copied();
    let slowest_ms = via_apiserver_ms.chain(direct_ms).reduce(f64::max)?;
    if !is_slow(slowest_ms, route.webhook) && probe.uneven_servers().is_none() {
        return None;
    }
    let how = format!(
        "takes {} to answer{}",
        show_millis(slowest_ms),
        comparison_of_servers(probe)
    );
    Some(slow_webhook(route, Severity::Warning, &how, None))
}

/// A clause that names the server which is much slower than the quickest, if one is.
fn comparison_of_servers(probe: &ProbeResult) -> String {
    let Some((slowest, quickest)) = probe.uneven_servers() else {
        return String::new();
    };
    format!(
        " ({} takes {}, where {} takes {})",
        slowest.server,
        show_millis(slowest.quickest_ms()),
        quickest.server,
        show_millis(quickest.quickest_ms())
    )
}

/// `how` says what the webhook does once it has connected, and `seen` which calls failed.
fn slow_webhook(
    route: &RouteFacts<'_>,
    severity: Severity,
    how: &str,
    seen: Option<&str>,
) -> Finding {
    let webhook = route.webhook;
    let mut message = format!(
        "the time goes inside the webhook, which connects and then {how}, with a timeout of {} s",
        webhook.timeout_seconds
    );
    if let Some(seen) = seen {
        message += &format!("; {seen}");
    }
    message += &throttling::notes_on_slowness(route.evidence, webhook);
    Finding::new(
        severity,
        Fault::SlowWebhook,
        webhook,
        message,
        Fix::FindWhatItWaitsFor,
    )
}

/// Only a warning: a conversion webhook may refuse an object that we made up, and convert real
/// ones.
fn refused_empty_object(webhook: &Registration, probe: &ProbeResult) -> Option<Finding> {
    probe.direct_failures().find_map(|call| {
        let cause = call.verdict.cause?;
        let detail = call.verdict.detail.as_ref()?;
        let message = format!("a direct call with an empty object fails: {detail}");
        Some(Finding::warning(
            cause,
            webhook,
            message,
            Fix::ForCause(cause),
        ))
    })
}
