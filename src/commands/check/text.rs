//! A check's report for a terminal.

use std::collections::{BTreeMap, BTreeSet};

use super::finding::Severity;
use super::hop::{CheckedHop, HopStatus};
use super::report::{CheckReport, ProbeSummary, ReportedFinding, WebhookSummary};
use super::rules::matches::ObjectMatch;
use super::rules::sidecar::SidecarSummary;
use crate::output::table::table;
use crate::output::terminal::{BOLD, DIM, GREEN, RED, YELLOW};
use crate::output::{Style, Tone};
use crate::record::finding_code::{Code, Fault};
use crate::util::text::{counted, printable, some_of};
use crate::util::units::show_millis;

const MUTUAL_DEADLOCK: Code = Code::Fault(Fault::MutualDeadlock);
/// How many fixes are shown for one fault, where each of its webhooks has its own.
const MOST_FIXES: usize = 5;

/// The verdict, each fault once, and then the evidence. A webhook's path and its own row are shown
/// if it was named.
pub fn text(report: &CheckReport, style: Style) -> String {
    let faults = faults(&report.findings);
    let mut out = verdict(report, &faults, style);
    for fault in &faults {
        out += &fault_lines(fault, style);
    }
    if report.has_selector {
        out += &webhook_table(&report.webhooks, style);
    } else if !report.webhooks.is_empty() {
        out += &server_table(&report.webhooks, style);
    }
    let mut with_sidecar = BTreeSet::new();
    for webhook in &report.webhooks {
        if let Some(sidecar) = &webhook.sidecar
            && sidecar.injected > 0
            && (report.has_selector || with_sidecar.insert(&webhook.server))
        {
            let name = printable(&webhook.webhook);
            out += &format!("Sidecar of {name}: {}.\n\n", sidecar_state(sidecar));
        }
    }
    for matches in report.matches.chunk_by(|a, b| a.object == b.object) {
        out += &match_table(matches, style);
    }
    out.extend(report.probes.iter().map(probe_lines));
    if !report.probes.is_empty() {
        out.push('\n');
    }
    let is_faulty = |hop: &CheckedHop| matches!(hop.status, HopStatus::Broken | HopStatus::Suspect);
    let mut with_path = BTreeSet::new();
    for webhook in &report.webhooks {
        if report.has_selector
            || (webhook.hops.iter().any(is_faulty) && with_path.insert(&webhook.server))
        {
            out += &path_lines(webhook, style);
        }
    }
    out.extend(report.not_checked.iter().map(|entry| entry.line(style)));
    out.trim_end().to_owned() + "\n"
}

/// One thing to mend: the same root finding for each webhook that has it, and what follows from it.
struct GroupedFault<'a> {
    roots: Vec<&'a ReportedFinding>,
    effects: &'a [ReportedFinding],
}

fn faults(findings: &[ReportedFinding]) -> Vec<GroupedFault<'_>> {
    let mut faults = Vec::<GroupedFault<'_>>::new();
    let mut positions = BTreeMap::new();
    for chain in findings.chunk_by(|_, next| next.caused_by.is_some()) {
        let (root, effects) = (&chain[0], &chain[1..]);
        let (server, message) = &root.subject;
        // That fault lies between servers.
        let server = if root.code == MUTUAL_DEADLOCK {
            &None
        } else {
            server
        };
        let position = *positions
            .entry((root.code, root.severity, server, message))
            .or_insert(faults.len());
        match faults.get_mut(position) {
            Some(fault) => fault.roots.push(root),
            None => faults.push(GroupedFault {
                roots: vec![root],
                effects,
            }),
        }
    }
    faults.sort_by_key(|fault| fault.roots[0].severity);
    faults
}

fn verdict(report: &CheckReport, faults: &[GroupedFault<'_>], style: Style) -> String {
    let count = |severity| {
        faults
            .iter()
            .filter(|fault| fault.roots[0].severity == severity)
            .count()
    };
    let (errors, warnings) = (count(Severity::Error), count(Severity::Warning));
    let mut line = format!(
        "{}: {}, {}",
        counted(report.webhooks.len(), "webhook"),
        counted(errors, "error"),
        counted(warnings, "warning"),
    );
    if !report.not_checked.is_empty() {
        line += &format!(", {} not checked", report.not_checked.len());
    }
    let tone = match (errors, warnings + report.not_checked.len()) {
        (0, 0) => Tone::Good,
        (0, _) => Tone::Warning,
        _ => Tone::Bad,
    };
    format!("{}.\n\n", style.paint(tone.colour(), &line))
}

fn severity_label(finding: &ReportedFinding, style: Style) -> String {
    let colour = if finding.severity == Severity::Error {
        RED
    } else {
        YELLOW
    };
    style.paint(
        colour,
        &format!("{} {}", finding.severity, finding.code.as_str()),
    )
}

fn fault_lines(fault: &GroupedFault<'_>, style: Style) -> String {
    let first = fault.roots[0];
    let names = fault.roots.iter().filter_map(|root| root.webhook.as_ref());
    // A mutating and a validating webhook often share a name.
    let names: Vec<_> = names.collect::<BTreeSet<_>>().into_iter().collect();
    let about = match (&names[..], &first.configuration, &first.subject.0) {
        ([name], Some(configuration), _) if fault.roots.len() == 1 => {
            format!(" {name} (in {configuration})")
        }
        ([_, ..], _, Some(server)) if first.code != MUTUAL_DEADLOCK => {
            format!(" {server}, for {}", some_of(&names, 5))
        }
        _ => format!(" {}", some_of(&names, 5)),
    };
    let (_, message) = &first.subject;
    let mut out = format!(
        "{}{}\n  {}",
        severity_label(first, style),
        printable(about.trim_end()),
        printable(message)
    );
    // What a webhook's own finding adds, such as whom it blocks.
    let additions: BTreeSet<_> = fault
        .roots
        .iter()
        .map(|root| &root.message[message.len()..])
        .collect();
    out.extend(additions.into_iter().map(printable));
    out.push('\n');
    let fixes: BTreeSet<_> = fault.roots.iter().map(|root| &root.fix).collect();
    for fix in fixes.into_iter().take(MOST_FIXES) {
        out += &format!("  {} {}\n", style.paint(DIM, "fix:"), printable(fix));
    }
    for effect in fault.effects {
        out += &format!(
            "  so {}: {}\n",
            severity_label(effect, style),
            printable(&effect.message)
        );
    }
    out + "\n"
}

/// A row for each Service or host.
fn server_table(webhooks: &[WebhookSummary], style: Style) -> String {
    let mut by_server = BTreeMap::<_, Vec<_>>::new();
    for webhook in webhooks {
        by_server.entry(&webhook.server).or_default().push(webhook);
    }
    let row = |(server, served): (&String, Vec<&WebhookSummary>)| {
        let distinct = |values: BTreeSet<String>| values.into_iter().collect::<Vec<_>>().join(", ");
        vec![
            server.clone(),
            number_or_dash(served[0].ready),
            number_or_dash(served[0].restarts),
            distinct(
                served
                    .iter()
                    .map(|webhook| webhook.failure_policy.to_string())
                    .collect(),
            ),
            distinct(
                served
                    .iter()
                    .map(|webhook| webhook.webhook.clone())
                    .collect(),
            ),
        ]
    };
    table(
        &["TARGET", "READY", "RESTARTS", "POLICY", "WEBHOOKS"],
        by_server.into_iter().map(row),
        style,
    ) + "\n"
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
    lines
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
