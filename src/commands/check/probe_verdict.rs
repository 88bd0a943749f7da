//! What a probe's results show.

use std::time::Duration;

use super::report::{Probed, Report};
use super::survey::Survey;
use crate::explain::{Diagnosis, diagnose};
use crate::k8s::{ApiError, Counts, Registration, suggest};
use crate::record::finding_code::{Code, Fault};
use crate::record::{Cause, Failure, FailurePolicy, Gate, WebhookType};
use crate::util::text::{capped, counted};

#[derive(Debug, PartialEq)]
pub enum Attempt {
    Answered,
    /// With the apiserver's error, which the policy Ignore hides.
    Failed(Option<String>),
    Prevented(String, bool),
}

/// `counts` are the apiserver's, from before and after the request.
pub fn judge(
    webhook: &Registration,
    error: Option<ApiError>,
    counts: Option<(Counts, Counts)>,
    took: Duration,
    gate: Gate<'_>,
) -> Attempt {
    let timed_out = took >= Duration::from_secs(webhook.timeout_seconds);
    let change = counts.map(|(before, after)| {
        (
            after.calls > before.calls,
            after.failed_open > before.failed_open,
        )
    });
    let diagnosis = error
        .as_ref()
        .and_then(|error| diagnose(&error.message).into_iter().next());
    let is_ours = diagnosis.as_ref().is_some_and(|found| {
        found
            .webhook
            .as_ref()
            .map_or(change.is_none_or(|(called, _)| called), |name| {
                *name == webhook.name
            })
            || webhook.webhook_type == WebhookType::Conversion
    });
    let is_denial = diagnosis.as_ref().is_some_and(Diagnosis::is_denial);
    match (error, change) {
        (_, Some((_, true))) => Attempt::Failed(None),
        (Some(_), _) if is_ours && is_denial => Attempt::Answered,
        (Some(error), _) if is_ours => Attempt::Failed(Some(error.message)),
        (_, Some((true, _))) => Attempt::Answered,
        (Some(error), _) => match diagnosis.and_then(|found| found.webhook) {
            Some(other) => Attempt::Prevented(format!("an earlier webhook, {other}, stops the request first: {}", capped(&error.shown(gate), 300)), false),
            None => Attempt::Prevented(format!("the request does not get as far as the webhook: {}", capped(&error.shown(gate), 300)), error.code == Some(403)),
        },
        (None, Some(_)) => Attempt::Prevented("the apiserver did not call it for this request; its matchConditions or an earlier mutation may exclude it, so give another with -f".into(), false),
        (None, None) if webhook.policy == FailurePolicy::Fail => Attempt::Answered,
        (None, None) if timed_out => Attempt::Failed(None),
        (None, None) => Attempt::Prevented("under Ignore only the apiserver's metrics show a failure: grant the verb get on the non-resource URL /metrics".into(), true),
    }
}

pub fn conclude(
    survey: &Survey,
    webhook: &Registration,
    probed: &Probed,
    error: Option<&str>,
    gate: Gate<'_>,
    direct: Result<Option<Failure>, String>,
    report: &mut Report,
) {
    let said = error.map_or(
        format!(
            " open, the slowest request taking {}",
            crate::util::units::show_millis(probed.slowest_ms)
        ),
        |error| format!(": {}", capped(&gate.prose(error), 600)),
    );
    let through = format!(
        "through the apiserver, {} of {} failed{said}",
        probed.failed,
        counted(probed.sent, "call")
    );
    let causes = error
        .and_then(|error| diagnose(error).into_iter().next())
        .map(|found| found.causes)
        .unwrap_or_default();
    let on_the_way = |code: &Code| {
        use Cause::{
            ConnectFailed, ConnectRefused, ConnectTimeout, DnsFailed, HttpInsteadOfHttps,
            TlsHandshakeClosed, TlsHandshakeTimeout,
        };
        matches!(
            code,
            Code::Fault(Fault::UnreachableFromApiserver)
                | Code::Cause(
                    ConnectFailed
                        | ConnectRefused
                        | ConnectTimeout
                        | DnsFailed
                        | HttpInsteadOfHttps
                        | TlsHandshakeClosed
                        | TlsHandshakeTimeout
                )
        )
    };
    let see_calls = format!("see each call: {}", suggest(&format!("attach {webhook}")));
    let likeliest = causes.first().copied().unwrap_or(Fault::FailingOpen.into());
    match direct {
        Ok(Some(Failure { cause, detail, .. })) => report.error(
            cause,
            webhook,
            format!("the webhook itself is at fault, since a direct call fails too ({detail}); {through}"),
            cause.next_step(),
        ),
        Ok(None) if error.is_none() || causes.iter().any(on_the_way) => {
            let port = survey.replicas(webhook).and_then(|replicas| Some(replicas.first()?.port));
            let place = port.map_or_else(|| survey.row(webhook).target, |port| format!("pod port {port}"));
            let reach = if probed.failed < probed.sent { "does not always reach" } else { "cannot reach" };
            let fix = format!(
                "let the control plane reach {place}{}: look at its firewall or security group, NetworkPolicies, a mesh sidecar, and the apiserver's HTTPS_PROXY",
                if port.is_some() { " (the targetPort, not the Service's port)" } else { "" },
            );
            report.error(
                Fault::UnreachableFromApiserver,
                webhook,
                format!("the webhook answers directly, but the apiserver {reach} {place}; {through}"),
                fix,
            );
        }
        Ok(None) => {
            report.error(likeliest, webhook, format!("a direct call is answered well, but {through}"), see_calls)
        }
        Err(why) => {
            report.skip(format!("a direct call to {webhook}"), &why, why.starts_with("permission denied"));
            let doubt = if causes.len() > 1 {
                ", and with no direct call to compare, this is only the likeliest cause"
            } else {
                ""
            };
            report.error(likeliest, webhook, format!("{through}{doubt}"), see_calls);
        }
    }
}
