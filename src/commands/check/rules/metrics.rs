//! What the apiserver's metrics show: failing now, having failed once, and being slow.

use std::time::Duration;

use super::report::{Finding, Report, Severity};
use super::slowness::is_slow;
use super::survey::Survey;
use crate::cluster::{Cluster, suggest};
use crate::record::FailurePolicy;
use crate::record::finding_code::Fault;
use crate::util::text::counted;
use crate::util::units::{show_duration, show_millis};
use crate::webhooks::{Registration, Window};

const WINDOW: Duration = Duration::from_secs(2);

/// Two reads of one apiserver, if a chosen webhook has ever failed.
pub async fn watch(cluster: &Cluster, survey: &Survey) -> Option<Window> {
    let has_failed = |webhook| {
        survey
            .activity(webhook)
            .is_some_and(|all| all.failed + all.condition_errors > 0)
    };
    if !survey.chosen.iter().any(has_failed) {
        return None;
    }
    let cluster = cluster.with_own_connection().ok()?;
    let before = cluster.counters().await.ok()?;
    tokio::time::sleep(WINDOW).await;
    cluster.counters().await.ok()?.since(&before)
}

pub fn check(survey: &Survey, webhook: &Registration, report: &mut Report) {
    let Some(all) = survey.activity(webhook) else {
        return;
    };
    let (recent, window) = (
        survey.recent_activity(webhook).unwrap_or_default(),
        show_duration(WINDOW),
    );
    let probe = suggest(&format!("check {webhook} --probe"));
    let mut add = |severity, fault: Fault, message, fix: String| {
        report.findings.push(Finding {
            is_symptom: fault == Fault::FailingOpen,
            is_provisional: true,
            ..Finding::new(severity, fault, Some(webhook), message, fix)
        })
    };
    let share =
        |failed: u64, calls: u64| format!("{failed} of {}", counted(calls.max(failed), "call"));
    if recent.failed_open > 0 {
        let message = format!(
            "it is failing open now: {} in {window} on one apiserver",
            share(recent.failed_open, recent.calls)
        );
        add(
            Severity::Error,
            Fault::FailingOpen,
            message,
            format!("see why: {probe}"),
        );
    } else if all.failed_open > 0 && webhook.policy == FailurePolicy::Ignore {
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
            "{} failed open on one apiserver since its start, and those objects were admitted without it; {now}",
            share(all.failed_open, all.calls)
        );
        add(
            severity,
            Fault::FailingOpen,
            message,
            format!("see whether it fails now, and why: {probe}"),
        );
    }
    if recent.condition_errors > 0 {
        let message = format!(
            "its matchConditions could not be evaluated {} in {window}",
            counted(recent.condition_errors, "time")
        );
        add(
            Severity::Error,
            Fault::MatchConditionFailed,
            message,
            "see which, for an object that it should cover: webhook-tap trace -f FILE".into(),
        );
    }
    // A call that never arrives takes its whole timeout too.
    if let Some(mean_ms) = all
        .latency
        .mean_ms()
        .filter(|mean_ms| all.failed == 0 && is_slow(*mean_ms, webhook))
    {
        let message = format!(
            "its {} on one apiserver took {} on average, of a timeout of {} s",
            counted(all.calls, "call"),
            show_millis(mean_ms),
            webhook.timeout_seconds
        );
        add(
            Severity::Warning,
            Fault::SlowWebhook,
            message,
            format!("compare its replicas: {probe}"),
        );
    }
}

/// Calls that are refused now, with no cause found, must not pass for health.
pub fn note_unexplained(survey: &Survey, webhook: &Registration, report: &mut Report) {
    let failed = survey
        .recent_activity(webhook)
        .map_or(0, |recent| recent.failed - recent.failed_open);
    let is_explained =
        |finding: &Finding| finding.is_about(webhook) && finding.severity == Severity::Error;
    if failed > 0 && !report.findings.iter().any(is_explained) {
        let what = format!(
            "why {} to {webhook} failed in {}",
            counted(failed, "call"),
            show_duration(WINDOW)
        );
        report.skip_as_failed(
            what,
            format!(
                "see the calls themselves: {}",
                suggest(&format!("attach {webhook}"))
            ),
        );
    }
}
