//! `webhook-tap check`

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::flags::ClusterFlags;
use crate::commands::check::{
    self, Finding, ProbeOptions, Report, Row, Severity, Sidecars, Status,
};
use crate::manifests::Manifests;
use crate::output::stdout::{Document, progress_bar, table};
use crate::record::TextPolicy;
use crate::record::table::{BOLD, DIM, GREEN, RED, Style, YELLOW};
use crate::telemetry::style_of;
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;
use crate::webhooks::Selector;

/// No error was found, but something that it needed to read was refused or did not get through.
const INCOMPLETE: u8 = 3;

#[derive(clap::Args)]
pub struct Args {
    /// [mutating/|validating/][CONFIGURATION/]NAME, a configuration's name, or conversion/CRD [default: all]
    webhook: Option<Selector>,
    /// Also send a server-side dry run that each webhook matches, and compare it with direct calls
    #[arg(long)]
    probe: bool,
    /// Probe this many times, to catch a fault that comes and goes
    #[arg(long, default_value = "1", requires = "probe", value_parser = clap::value_parser!(u32).range(1..=1000))]
    count: u32,
    /// Keep the webhook's text for Secrets, tokens and unreadable reviews too. It may quote them
    #[arg(long, requires = "probe")]
    keep_messages: bool,
    /// Say which webhooks these objects meet, and probe with them; - is stdin
    #[arg(long, short, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// The namespace of the objects in -f that name none [default: the context's]
    #[arg(long, short, value_name = "NAME", requires = "filename", value_parser = super::trace::name)]
    namespace: Option<String>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut objects = Manifests::read(&args.filename)?.objects();
    if let Some(namespace) = &args.namespace {
        check::default_namespace(&mut objects, namespace);
    }
    if objects.is_empty() && !args.filename.is_empty() {
        bail!("-f holds no object; give a manifest");
    }
    let (cluster, progress) = (args.cluster.connect().await?, progress_bar(0));
    let (survey, mut report) = check::check(&cluster, args.webhook.as_ref(), &progress).await?;
    check::matches(&cluster, &survey, &objects, &mut report).await?;
    let options = ProbeOptions {
        objects: &objects,
        count: args.count,
        text_policy: TextPolicy::from_flags(args.keep_messages, false),
    };
    // One at a time, so that a slow webhook is not made to fail by our own load.
    for webhook in survey.chosen.iter().filter(|_| args.probe) {
        progress.set_message(format!("probing {}", printable(&webhook.name)));
        check::probe(&cluster, &survey, webhook, &options, &mut report).await;
    }
    check::conclude(&cluster, &survey, &mut report).await;
    progress.finish_and_clear();
    report.note_lost_request(cluster.lost_request());
    let document = match args.output {
        Document::Json => format!(
            "{}\n",
            crate::util::text::printable_json(&serde_json::to_string_pretty(&report)?)
        ),
        Document::Text => text(&report, survey.is_narrowed, style_of(&std::io::stdout())),
    };
    args.output.print(document).await?;
    Ok(match report.is_incomplete() {
        _ if report.has_error() => ExitCode::FAILURE,
        true => ExitCode::from(INCOMPLETE),
        false => ExitCode::SUCCESS,
    })
}

fn sidecar_summary(found: &Sidecars) -> String {
    let place = format!("in {} of {}", found.injected, counted(found.pods, "pod"));
    let path = match found.in_path {
        _ if found.injected == 0 => return format!("not in the path, and {place}"),
        Some(true) => "in the path",
        Some(false) => "NOT in the path of every call",
        None => "path not checked",
    };
    let certificate = match found.has_certificate {
        Some(true) => "has its certificate",
        Some(false) => "has NO certificate",
        None => "certificate not checked",
    };
    format!("{place}, {path}, {certificate}")
}

fn path_of(row: &Row, style: Style) -> String {
    let hops = row.hops.iter().map(|checked| {
        let (mark, colour) = match checked.status {
            Status::Ok => ("✓", GREEN),
            Status::Broken => ("✗", RED),
            Status::Suspect => ("?", YELLOW),
            Status::NotChecked => ("-", DIM),
        };
        style.paint(colour, &format!("{mark}{}", checked.hop))
    });
    let legend = style.paint(DIM, "(✓ good, ✗ broken, ? suspect, - not checked)");
    format!(
        "The path to {} {legend}\n  {}\n\n",
        printable(&row.webhook),
        hops.collect::<Vec<_>>().join(" ")
    )
}

/// One that follows from another stands indented under it.
fn described(finding: &Finding, style: Style) -> String {
    let colour = if finding.severity == Severity::Error {
        RED
    } else {
        YELLOW
    };
    let label = style.paint(
        colour,
        &format!("{} {}", finding.severity, finding.code.as_str()),
    );
    let (message, fix) = (printable(&finding.message), printable(&finding.fix));
    if finding.caused_by.is_some() {
        return format!("  so {label}: {message}\n\n");
    }
    let subject = finding.webhook.iter().zip(&finding.configuration);
    let subject: String = subject
        .map(|(webhook, configuration)| format!(" {webhook} (in {configuration})"))
        .collect();
    format!(
        "{label}{}\n  {message}\n  {} {fix}\n\n",
        printable(&subject),
        style.paint(DIM, "fix:")
    )
}

fn text(report: &Report, is_narrowed: bool, style: Style) -> String {
    fn known(number: Option<impl ToString>) -> String {
        number.map_or("-".into(), |number| number.to_string())
    }
    let mut out = String::new();
    if !report.webhooks.is_empty() {
        let rows = report.webhooks.iter().map(|row| {
            let timeout = format!("{}s", row.timeout_seconds);
            vec![
                row.webhook.clone(),
                row.webhook_type.to_string(),
                row.failure_policy.to_string(),
                timeout,
                row.target.clone(),
                known(row.ready),
                known(row.restarts),
            ]
        });
        out += &(table(
            &[
                "WEBHOOK", "TYPE", "POLICY", "TIMEOUT", "TARGET", "READY", "RESTARTS",
            ],
            rows,
        ) + "\n");
    }
    for row in &report.webhooks {
        if let Some(found) = row
            .sidecar
            .as_ref()
            .filter(|found| is_narrowed || found.injected > 0)
        {
            let _ = writeln!(
                out,
                "Sidecar of {}: {}.\n",
                printable(&row.webhook),
                sidecar_summary(found)
            );
        }
    }
    for matches in report.matches.chunk_by(|a, b| a.object == b.object) {
        let mut number = 0;
        let (excluded, possible): (Vec<_>, Vec<_>) =
            matches.iter().partition(|one| one.matches == Some(false));
        let rows = possible.iter().chain(&excluded).map(|one| {
            number += usize::from(one.matches == Some(true));
            let order = match one.matches {
                Some(true) => number.to_string(),
                Some(false) => "no".into(),
                None => "maybe".into(),
            };
            vec![
                order,
                one.webhook.clone(),
                one.webhook_type.to_string(),
                one.reason.clone().unwrap_or_default(),
            ]
        });
        let _ = writeln!(
            out,
            "{}\n{}",
            style.paint(BOLD, &printable(&matches[0].object)),
            table(&["CALLED", "WEBHOOK", "TYPE", "NOTE"], rows)
        );
    }
    for probe in &report.probes {
        let (sent, slowest) = (counted(probe.sent, "call"), show_millis(probe.slowest_ms));
        let summary = format!(
            "Probed {} with {}: {} of {sent} failed, slowest {slowest}. Nothing was stored.",
            probe.webhook, probe.request, probe.failed
        );
        let refusal = probe
            .refusal
            .iter()
            .map(|refusal| format!("  The dry run was refused: {}\n", printable(refusal)));
        let _ = writeln!(
            out,
            "{}\n{}",
            printable(&summary),
            refusal.collect::<String>()
        );
    }
    let has_fault = |row: &&Row| {
        row.hops
            .iter()
            .any(|hop| matches!(hop.status, Status::Broken | Status::Suspect))
    };
    for row in report
        .webhooks
        .iter()
        .filter(|row| is_narrowed || has_fault(row))
    {
        out += &path_of(row, style);
    }
    out.extend(
        report
            .findings
            .iter()
            .map(|finding| described(finding, style)),
    );
    for entry in &report.not_checked {
        let _ = writeln!(
            out,
            "{} {}: {}",
            style.paint(YELLOW, "not checked:"),
            printable(&entry.what),
            printable(&entry.reason)
        );
    }
    let count = |severity| {
        counted(
            report
                .findings
                .iter()
                .filter(|finding| finding.severity == severity)
                .count(),
            severity.as_str(),
        )
    };
    let gaps = if report.not_checked.is_empty() {
        String::new()
    } else {
        format!(", {} not checked", report.not_checked.len())
    };
    out + &format!(
        "{}: {}, {}{gaps}.\n",
        counted(report.webhooks.len(), "webhook"),
        count(Severity::Error),
        count(Severity::Warning)
    )
}
