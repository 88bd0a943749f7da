//! What the apiserver's metrics show: failing now, having failed once, and being slow.

use super::throttling;
use crate::commands::check::evidence::{Evidence, WATCH_TIME};
use crate::commands::check::finding::{EvidenceKind, Finding, Findings, Severity};
use crate::commands::check::fix::{Fix, FollowUpCommand, FollowUpQuestion};
use crate::record::FailurePolicy;
use crate::record::finding_code::Fault;
use crate::util::text::counted;
use crate::util::units::{show_duration, show_millis};
use crate::webhooks::{CallCounts, Registration};

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    let Some(total) = evidence.total_calls(webhook) else {
        return Findings::default();
    };
    let recent = evidence.recent_calls(webhook).unwrap_or_default();
    let found = [
        failing_open(evidence, webhook, &total, &recent).map(|finding| finding.symptom_at(&[])),
        failing_conditions(webhook, &recent),
        slow_on_average(evidence, webhook, &total),
    ];
    let found = found
        .into_iter()
        .flatten()
        .map(|finding| finding.based_on(EvidenceKind::Metrics));
    found.collect::<Vec<_>>().into()
}

/// As in "2 of 5 calls".
fn share_failed_open(activity: &CallCounts) -> String {
    let calls = activity.calls.max(activity.failed_open);
    format!("{} of {}", activity.failed_open, counted(calls, "call"))
}

fn failing_open(
    evidence: &Evidence,
    webhook: &Registration,
    total: &CallCounts,
    recent: &CallCounts,
) -> Option<Finding> {
    if recent.failed_open > 0 {
        let apiservers = match evidence.recent_calls.as_ref()?.apiservers {
            1 => "one apiserver".into(),
            count => counted(count, "apiserver"),
        };
        let message = format!(
            "it is failing open now: {} in {} on {apiservers}",
            share_failed_open(recent),
            show_duration(WATCH_TIME)
        );
        let fix = Fix::investigate(
            FollowUpQuestion::WhyItFails,
            FollowUpCommand::Probe,
            webhook,
        );
        return Some(Finding::error(Fault::FailingOpen, webhook, message, fix));
    }
    if total.failed_open == 0 || webhook.policy != FailurePolicy::Ignore {
        return None;
    }
    let (severity, now) = match recent.calls {
        0 => (
            Severity::Warning,
            "whether it still fails is not known, since no call came meanwhile".into(),
        ),
        calls => (
            Severity::Info,
            format!(
                "that is over, since the last {} got an answer",
                counted(calls, "call")
            ),
        ),
    };
    let message = format!(
        "{} failed open on one apiserver since its start, and those objects were admitted without \
         it; {now}",
        share_failed_open(total)
    );
    let fix = Fix::investigate(
        FollowUpQuestion::WhetherItFailsNow,
        FollowUpCommand::Probe,
        webhook,
    );
    Some(Finding::new(
        severity,
        Fault::FailingOpen,
        webhook,
        message,
        fix,
    ))
}

fn failing_conditions(webhook: &Registration, recent: &CallCounts) -> Option<Finding> {
    if recent.condition_errors == 0 {
        return None;
    }
    let message = format!(
        "its matchConditions could not be evaluated {} in {}",
        counted(recent.condition_errors, "time"),
        show_duration(WATCH_TIME)
    );
    Some(Finding::error(
        Fault::MatchConditionFailed,
        webhook,
        message,
        Fix::TraceMatchConditions,
    ))
}

fn slow_on_average(
    evidence: &Evidence,
    webhook: &Registration,
    total: &CallCounts,
) -> Option<Finding> {
    let mean_ms = evidence.slow_mean_ms(webhook)?;
    let message = format!(
        "its {} on one apiserver took {} on average, of a timeout of {} s{}",
        counted(total.calls, "call"),
        show_millis(mean_ms),
        webhook.timeout_seconds,
        throttling::notes_on_slowness(evidence, webhook)
    );
    let fix = Fix::investigate(
        FollowUpQuestion::WhichReplicaIsSlow,
        FollowUpCommand::Probe,
        webhook,
    );
    Some(Finding::warning(Fault::SlowWebhook, webhook, message, fix))
}
