//! A check's report for a terminal.

use super::finding::Severity;
use super::hop::{CheckedHop, HopStatus};
use super::report::{CheckReport, ProbeSummary, ReportedFinding, WebhookSummary};
use super::rules::matches::ObjectMatch;
use super::rules::sidecar::SidecarSummary;
use crate::output::Style;
use crate::output::table::table;
use crate::output::terminal::{BOLD, DIM, GREEN, RED, YELLOW};
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;

/// The whole report. A webhook's sidecar and path are shown if it was named, or if they matter.
pub fn text(report: &CheckReport, style: Style) -> String {
    let mut out = String::new();
    if !report.webhooks.is_empty() {
        out += &webhook_table(&report.webhooks, style);
    }
    for webhook in &report.webhooks {
        if let Some(sidecar) = &webhook.sidecar
            && (report.has_selector || sidecar.injected > 0)
        {
            let name = printable(&webhook.webhook);
            out += &format!("Sidecar of {name}: {}.\n\n", sidecar_state(sidecar));
        }
    }
    for matches in report.matches.chunk_by(|a, b| a.object == b.object) {
        out += &match_table(matches, style);
    }
    for probe in &report.probes {
        out += &probe_lines(probe);
    }
    let is_faulty = |hop: &CheckedHop| matches!(hop.status, HopStatus::Broken | HopStatus::Suspect);
    for webhook in &report.webhooks {
        if report.has_selector || webhook.hops.iter().any(is_faulty) {
            out += &path_lines(webhook, style);
        }
    }
    for finding in &report.findings {
        out += &finding_lines(finding, style);
    }
    for entry in &report.not_checked {
        out += &entry.line(style);
    }
    out + &totals(report)
}

fn webhook_table(webhooks: &[WebhookSummary], style: Style) -> String {
    let titles = [
        "WEBHOOK", "TYPE", "POLICY", "TIMEOUT", "TARGET", "READY", "RESTARTS",
    ];
    let rows = webhooks.iter().map(|webhook| {
        vec![
            webhook.webhook.clone(),
            webhook.webhook_type.to_string(),
            webhook.failure_policy.to_string(),
            format!("{}s", webhook.timeout_seconds),
            webhook.target.clone(),
            number_or_dash(webhook.ready),
            number_or_dash(webhook.restarts),
        ]
    });
    table(&titles, rows, style) + "\n"
}

fn number_or_dash(number: Option<impl ToString>) -> String {
    number.map_or("-".into(), |number| number.to_string())
}

fn sidecar_state(sidecar: &SidecarSummary) -> String {
    let pods = format!(
        "in {} of {}",
        sidecar.injected,
        counted(sidecar.pods, "pod")
    );
    if sidecar.injected == 0 {
        return format!("not in the path, and {pods}");
    }
    let path = match sidecar.in_path {
        Some(true) => "in the path",
        Some(false) => "NOT in the path of every call",
        None => "path not checked",
    };
    let certificate = match sidecar.has_certificate {
        Some(true) => "has its certificate",
        Some(false) => "has NO certificate",
        None => "certificate not checked",
    };
    format!("{pods}, {path}, {certificate}")
}

/// The webhooks that one object meets or may meet, in order, and then the others.
fn match_table(matches: &[ObjectMatch], style: Style) -> String {
    let mut sorted: Vec<_> = matches.iter().collect();
    sorted.sort_by_key(|one| one.matches == Some(false));
    let mut called = 0;
    let mut rows = Vec::new();
    for one in sorted {
        let position = match one.matches {
            Some(true) => {
                called += 1;
                called.to_string()
            }
            Some(false) => "no".into(),
            None => "maybe".into(),
        };
        let note = one.reason.clone().unwrap_or_default();
        rows.push(vec![
            position,
            one.webhook.clone(),
            one.webhook_type.to_string(),
            note,
        ]);
    }
    let heading = style.paint(BOLD, &printable(&matches[0].object));
    let table = table(&["CALLED", "WEBHOOK", "TYPE", "NOTE"], rows, style);
    format!("{heading}\n{table}\n")
}

fn probe_lines(probe: &ProbeSummary) -> String {
    let summary = format!(
        "Probed {} with {}: {} of {} failed, slowest {}. Nothing was stored.",
        probe.webhook,
        probe.request,
        probe.failed,
        counted(probe.sent, "call"),
        show_millis(probe.slowest_ms)
    );
    let mut lines = format!("{}\n", printable(&summary));
    if let Some(refusal) = &probe.refusal {
        lines += &format!("  The dry run was refused: {}\n", printable(refusal));
    }
    lines + "\n"
}

fn path_lines(webhook: &WebhookSummary, style: Style) -> String {
    let marked = |checked: &CheckedHop| {
        let (mark, colour) = match checked.status {
            HopStatus::Ok => ("✓", GREEN),
            HopStatus::Broken => ("✗", RED),
            HopStatus::Suspect => ("?", YELLOW),
            HopStatus::NotChecked => ("-", DIM),
        };
        style.paint(colour, &format!("{mark}{}", checked.hop))
    };
    let hops: Vec<_> = webhook.hops.iter().map(marked).collect();
    let legend = style.paint(DIM, "(✓ good, ✗ broken, ? suspect, - not checked)");
    let name = printable(&webhook.webhook);
    format!("The path to {name} {legend}\n  {}\n\n", hops.join(" "))
}

/// A finding that follows from another stands indented under it, with no fix of its own.
fn finding_lines(finding: &ReportedFinding, style: Style) -> String {
    let colour = if finding.severity == Severity::Error {
        RED
    } else {
        YELLOW
    };
    let label = format!("{} {}", finding.severity, finding.code.as_str());
    let mut heading = style.paint(colour, &label);
    let message = printable(&finding.message);
    if finding.caused_by.is_some() {
        return format!("  so {heading}: {message}\n\n");
    }
    if let (Some(webhook), Some(configuration)) = (&finding.webhook, &finding.configuration) {
        heading += &format!(" {} (in {})", printable(webhook), printable(configuration));
    }
    let fix = printable(&finding.fix);
    format!(
        "{heading}\n  {message}\n  {} {fix}\n\n",
        style.paint(DIM, "fix:")
    )
}

fn totals(report: &CheckReport) -> String {
    let mut line = format!(
        "{}: {}, {}",
        counted(report.webhooks.len(), "webhook"),
        counted(report.count(Severity::Error), "error"),
        counted(report.count(Severity::Warning), "warning"),
    );
    if !report.not_checked.is_empty() {
        line += &format!(", {} not checked", report.not_checked.len());
    }
    line + ".\n"
}
