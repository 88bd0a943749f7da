//! `webhook-tap report`

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use crate::input;
use crate::output::stdout::{Document, table};
use crate::record::Outcome;
use crate::record::table::{BOLD, DIM, RED, Style, YELLOW, subject};
use crate::telemetry::style_of;
use crate::util::text::{counted, printable, printable_json, some_of};
use crate::util::units::show_millis;
use crate::view;
use crate::view::{Failures, Place, REPORT_FILE, Report, Tally, Totals};

/// A terminal gets this many rows of a list. JSON and HTML have them all.
const ROWS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Files of call records, plain or gzipped, also with the prefixes of `kubectl logs`; - is stdin
    #[arg(value_name = "LOG", default_value = "-")]
    logs: Vec<PathBuf>,
    /// Also write the report here, as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let html_problem = |path: &Path| format!("--html {}", path.display());
    if let Some(path) = &args.html {
        REPORT_FILE
            .check(path)
            .with_context(|| html_problem(path))?;
    }
    let (mut tally, mut without_records) = (Tally::default(), Vec::new());
    for path in &args.logs {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin {
            "stdin".into()
        } else {
            path.display().to_string()
        };
        if is_stdin && io::stdin().is_terminal() {
            tracing::info!("reading records from stdin; end with Ctrl-D");
        }
        let problem = || format!("cannot read {name}");
        let log = input::open(path).with_context(problem)?;
        if crate::commands::report::read(log, &mut tally).with_context(problem)? {
            without_records.push(name);
        }
    }
    let mut report = tally.report();
    if !without_records.is_empty() {
        let names = some_of(&without_records, 6);
        ensure!(
            report.totals.calls > 0,
            "no line of {names} is a call record; give the JSON that `proxy`, `attach` or `tail` wrote. If this is that, no call has come yet"
        );
        let caveat = format!("No line of {} is a call record.", printable(&names));
        report.caveats.push(caveat);
    }
    if let Some(path) = &args.html {
        let written = REPORT_FILE.replace(path, &view::report_page(&report)?);
        written.with_context(|| html_problem(path))?;
        tracing::info!("wrote {}", path.display());
    }
    let document = match args.output {
        Document::Text => text(&report, style_of(&io::stdout())),
        Document::Json => {
            report
                .caveats
                .iter()
                .for_each(|caveat| tracing::warn!("{caveat}"));
            format!(
                "{}\n",
                printable_json(&serde_json::to_string_pretty(&report)?)
            )
        }
    };
    args.output.print(document).await?;
    Ok(ExitCode::SUCCESS)
}

fn text(report: &Report, style: Style) -> String {
    let mut out = style.paint(BOLD, &counted(report.totals.calls, "call"));
    if let (Some(from), Some(to)) = (report.from, report.to) {
        out += &format!(" from {from:.0} to {to:.0}");
    }
    let outcomes = report
        .totals
        .outcomes
        .iter()
        .map(|(outcome, count)| format!("{count} {outcome}"));
    let notes = report
        .notes
        .iter()
        .map(|(note, count)| format!("{count} {note}"));
    for (lead, words) in [
        (": ", outcomes.collect::<Vec<_>>()),
        ("\nNotes: ", notes.collect()),
    ] {
        if !words.is_empty() {
            out += &format!("{lead}{}", words.join(", "));
        }
    }
    out.push('\n');
    if !report.failures.is_empty() {
        out += &format!("\n{}\n", style.paint(BOLD, "Why calls failed"));
    }
    if let Some(pod) = &report.failing_pod {
        out += &format!("{}\n", style.paint(YELLOW, &printable(&pod.message)));
    }
    for failure in &report.failures {
        out += &cause(failure, report, style);
    }

    if report.unchecked.is_empty() && report.totals.unknown_effect > 0 {
        out += &format!(
            "\n{}\n",
            style.paint(BOLD, &unchecked_title(&report.totals))
        );
    }

    let mut section = |title: &str, titles: &[&str], rows: Vec<Vec<String>>| {
        let count = rows.len();
        if count > 0 {
            out += &format!(
                "\n{}\n{}",
                style.paint(BOLD, title),
                table(titles, rows.into_iter().take(ROWS))
            );
        }
        if count > ROWS {
            out += &format!("and {} more: see -o json or --html\n", count - ROWS);
        }
    };
    let or_dash = |text: Option<&str>| text.unwrap_or("-").to_owned();
    for (title, column, groups) in [
        ("By webhook", "WEBHOOK", &report.webhooks),
        ("By kind", "KIND", &report.kinds),
    ] {
        let all = (column == "WEBHOOK" && groups.len() > 1).then(|| row("(all)", &report.totals));
        let rows = all
            .into_iter()
            .chain(groups.iter().map(|group| row(group.name, &group.totals)))
            .collect();
        section(
            title,
            &[
                column, "CALLS", "DENIED", "FAILED", "P50", "P90", "P99", "P99.9", "MAX",
            ],
            rows,
        );
    }
    let unchecked = report.unchecked.iter().map(|entry| {
        let it = entry.object;
        let kind = [it.kind.as_deref(), it.subresource.as_deref()];
        let kind = kind
            .into_iter()
            .flatten()
            .map(str::to_owned)
            .reduce(|kind, part| kind + "/" + &part);
        let mut cells = [
            &it.namespace,
            &kind,
            &it.name,
            &it.operation,
            &it.user,
            &it.webhook,
        ]
        .map(|cell| or_dash(cell.as_deref()))
        .to_vec();
        cells.extend([
            or_dash(it.cause.map(|cause| cause.as_str())),
            entry.calls.to_string(),
            or_dash(entry.period.last.map(|time| clock(time, report)).as_deref()),
        ]);
        cells
    });
    section(
        &unchecked_title(&report.totals),
        &[
            "NAMESPACE",
            "KIND",
            "NAME",
            "VERB",
            "USER",
            "WEBHOOK",
            "CAUSE",
            "CALLS",
            "LAST",
        ],
        unchecked.collect(),
    );
    let senders = report
        .senders
        .iter()
        .map(|sender| vec![sender.user.to_owned(), sender.calls.to_string()]);
    section("Who sends the most", &["USER", "CALLS"], senders.collect());
    let slowest = report.slowest.iter().map(|call| call.record).map(|record| {
        vec![
            show_millis(record.timing.total_ms),
            if record.time.as_second() == 0 {
                or_dash(None)
            } else {
                format!("{:.3}", record.time)
            },
            record
                .cause
                .map_or(record.outcome.as_str(), |cause| cause.as_str())
                .to_owned(),
            or_dash(record.webhook.as_deref().or(record.path.as_deref())),
            subject(record),
        ]
    });
    section(
        "Slowest calls",
        &["TOOK", "TIME", "RESULT", "WEBHOOK", "OBJECT"],
        slowest.collect(),
    );
    if !report.caveats.is_empty() {
        out += &format!("\n{}\n", style.paint(YELLOW, &report.caveats.join("\n")));
    }
    out
}

fn cause(failure: &Failures, report: &Report, style: Style) -> String {
    let name = style.paint(RED, failure.cause.as_str());
    let mut out = format!(
        "{name}, {}: {}\n",
        counted(failure.calls, "call"),
        failure.meaning
    );
    let ends = [failure.period.first, failure.period.last];
    let mut times: Vec<_> = ends
        .into_iter()
        .flatten()
        .map(|time| clock(time, report))
        .collect();
    times.dedup();
    let places = |places: &[Place]| {
        let named = places
            .iter()
            .map(|place| format!("{} ({})", place.name, place.calls));
        some_of(&named.collect::<Vec<_>>(), 3)
    };
    for (label, line) in [
        ("when:", times.join(" to ").as_str()),
        ("webhooks:", &places(&failure.webhooks)),
        ("pods:", &places(&failure.pods)),
        ("seen:", failure.example.unwrap_or_default()),
        ("next:", failure.next),
    ] {
        if !line.is_empty() {
            out += &format!("  {} {}\n", style.paint(DIM, label), printable(line));
        }
    }
    out
}

/// In UTC, and with the date if the log spans days.
fn clock(time: Timestamp, report: &Report) -> String {
    let day = |time: Option<Timestamp>| time.map(|time| time.as_second().div_euclid(86_400));
    if day(report.from) == day(report.to) {
        time.strftime("%H:%M:%SZ").to_string()
    } else {
        format!("{time:.0}")
    }
}

fn unchecked_title(totals: &Totals) -> String {
    let known = counted(totals.admitted_unchecked, "call");
    let state = match (totals.admitted_unchecked, totals.unknown_effect) {
        (_, 0) => format!("{known} failed open"),
        (0, unknown) => format!("unknown, up to {}", counted(unknown, "call")),
        (_, unknown) => format!("{known} failed open, and up to {unknown} more"),
    };
    format!("Admitted unchecked: {state}")
}

fn row(name: &str, totals: &Totals) -> Vec<String> {
    let count = |outcome| totals.outcomes.get(&outcome).copied().unwrap_or(0);
    let counts = [totals.calls, count(Outcome::Denied), count(Outcome::Failed)]
        .map(|count| count.to_string());
    let ms = &totals.latency_ms;
    let times = [ms.p50, ms.p90, ms.p99, ms.p999, ms.max]
        .map(|ms| ms.map_or_else(|| "-".to_owned(), show_millis));
    [name.to_owned()]
        .into_iter()
        .chain(counts)
        .chain(times)
        .collect()
}
