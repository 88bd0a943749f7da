//! A report as text for a terminal.

use jiff::Timestamp;

use super::advice::Advice;
use super::requests::{Refusals, RequestLists};
use super::result::{CallReport, GroupTotals, UncheckedCalls};
use crate::output::records::describe_request;
use crate::output::table::table;
use crate::output::terminal::{BOLD, DIM, RED, Style, YELLOW};
use crate::record::summary::listed;
use crate::record::{Outcome, Record, RequestSummary};
use crate::util::text::{counted, printable, some_of};
use crate::util::units::show_millis;
use crate::view::call::time_of;
use crate::view::causes::{CauseSummary, NamedCount};
use crate::view::totals::CallTotals;

/// How many rows of a list a terminal gets. JSON and HTML have them all.
const MAX_ROWS: usize = 20;

pub fn text(report: &CallReport, style: Style) -> String {
    let mut out = overview(report, style);
    out += &failures(report, style);

    let unchecked_title = unchecked_title(&report.totals);
    if report.unchecked.is_empty() && report.totals.unknown_effect > 0 {
        out += &heading(&unchecked_title, style);
    }

    let mut by_webhook = group_rows(&report.webhooks);
    if by_webhook.len() > 1 {
        by_webhook.insert(0, totals_row("(all)", &report.totals));
    }
    let figures = "CALLS DENIED FAILED P50 P90 P99 P99.9 MAX";
    out += &section(
        "By webhook",
        &format!("WEBHOOK {figures}"),
        by_webhook,
        style,
    );
    let by_kind = group_rows(&report.kinds);
    out += &section("By kind", &format!("KIND {figures}"), by_kind, style);

    let columns = "NAMESPACE KIND NAME VERB USER WEBHOOK CAUSE CALLS LAST";
    let rows = report
        .unchecked
        .iter()
        .map(|one| unchecked_row(one, report));
    out += &section(&unchecked_title, columns, rows.collect(), style);

    if let Some(lists) = &report.requests {
        out += &request_sections(lists, report, style);
    }

    let senders = report.senders.iter();
    let rows = senders.map(|sender| vec![sender.user.to_owned(), sender.calls.to_string()]);
    out += &section("Who sends the most", "USER CALLS", rows.collect(), style);

    let columns = "TOOK TIME RESULT WEBHOOK OBJECT";
    let rows = report.slowest.iter().map(|call| slow_call_row(call.record));
    out += &section("Slowest calls", columns, rows.collect(), style);

    out.extend(
        report
            .advice
            .iter()
            .map(|advice| advice_lines(advice, style)),
    );

    if !report.caveats.is_empty() {
        out += &format!("\n{}\n", style.paint(YELLOW, &report.caveats.join("\n")));
    }
    if let Some(audit_log) = &report.audit_log {
        out += &(heading("From the audit log", style) + &text(audit_log, style));
    }
    out
}

fn advice_lines(advice: &Advice, style: Style) -> String {
    let mut out = heading(
        &printable(&format!("Advice for {}: {}", advice.webhook, advice.code)),
        style,
    );
    out += &format!("{}\n", printable(&advice.message));
    match (&advice.command, &advice.patch) {
        (Some(command), _) => out + &format!("  {}\n", printable(command)),
        (None, Some(patch)) => {
            out + &format!(
                "  As a strategic merge patch: {}\n",
                printable(&patch.to_string())
            )
        }
        (None, None) => out,
    }
}

fn refusal_section(
    title: &str,
    refusals: &[Refusals],
    report: &CallReport,
    style: Style,
) -> String {
    let rows = refusals.iter().map(|one| {
        let request = one.request;
        let why = [
            request.cause.map(|cause| cause.to_string()),
            request.message.clone(),
        ];
        vec![
            or_dash(request.namespace.as_ref()),
            or_dash(request.kind.as_ref()),
            or_dash(request.name.as_ref()),
            or_dash(request.user.as_ref()),
            or_dash(request.by.as_ref()),
            one.requests.to_string(),
            clock(one.last, report),
            why.into_iter().flatten().collect::<Vec<_>>().join(": "),
        ]
    });
    section(
        title,
        "NAMESPACE KIND NAME USER BY TIMES LAST WHY",
        rows.collect(),
        style,
    )
}

fn request_sections(lists: &RequestLists, report: &CallReport, style: Style) -> String {
    let changes = lists.changes.iter().map(|one| {
        let paths = some_of(&one.paths.iter().collect::<Vec<_>>(), 3);
        vec![
            one.webhook.clone(),
            one.calls.to_string(),
            describe(&one.example),
            paths,
        ]
    });
    let slow = lists.slow_requests.iter().map(|one| {
        let [took, mutating, validating] = [one.took_ms, one.mutating_ms, one.validating_ms]
            .map(|ms| or_dash(ms.map(show_millis)));
        vec![
            took,
            mutating,
            validating,
            clock(one.time, report),
            describe(&one.request),
            some_of(&one.webhooks, 3),
        ]
    });
    let mut out = refusal_section("Refused", &lists.refused, report, style);
    out += &refusal_section(
        "Failed a policy that only audits",
        &lists.policy_failures,
        report,
        style,
    );
    out += &section(
        "Who changed what",
        "WEBHOOK CALLS LAST PATHS",
        changes.collect(),
        style,
    );
    let columns = "TOOK MUTATING VALIDATING TIME OBJECT CALLED";
    out + &section("Slow requests", columns, slow.collect(), style)
}

fn describe(request: &RequestSummary) -> String {
    describe_request(&Record {
        request: request.clone(),
        ..Record::default()
    })
}

fn overview(report: &CallReport, style: Style) -> String {
    let mut out = style.paint(BOLD, &counted(report.totals.calls, "call"));
    if let Some(lists) = &report.requests {
        out += &format!(" seen in {}", counted(lists.requests, "request"));
    }
    if let (Some(from), Some(to)) = (report.from, report.to) {
        out += &format!(" from {from:.0} to {to:.0}");
    }
    if !report.totals.outcomes.is_empty() {
        out += &format!(": {}", listed(&report.totals.outcomes));
    }
    if !report.notes.is_empty() {
        out += &format!("\nNotes: {}", listed(report.notes));
    }
    out + "\n"
}

fn heading(title: &str, style: Style) -> String {
    format!("\n{}\n", style.paint(BOLD, title))
}

/// A table under a heading, or nothing if it has no rows. Spaces part the names in `columns`.
fn section(title: &str, columns: &str, rows: Vec<Vec<String>>, style: Style) -> String {
    let count = rows.len();
    if count == 0 {
        return String::new();
    }
    let columns: Vec<_> = columns.split(' ').collect();
    let mut out = heading(title, style) + &table(&columns, rows.into_iter().take(MAX_ROWS), style);
    if count > MAX_ROWS {
        out += &format!("and {} more: see -o json or --html\n", count - MAX_ROWS);
    }
    out
}

fn failures(report: &CallReport, style: Style) -> String {
    let mut out = String::new();
    if !report.failures.is_empty() {
        out += &heading("Why calls failed", style);
    }
    if let Some(pod) = &report.failing_pod {
        out += &format!("{}\n", style.paint(YELLOW, &printable(&pod.message)));
    }
    for summary in &report.failures {
        out += &cause(summary, report, style);
    }
    out
}

fn cause(summary: &CauseSummary, report: &CallReport, style: Style) -> String {
    let name = style.paint(RED, summary.cause.as_str());
    let calls = counted(summary.calls, "call");
    let mut out = format!("{name}, {calls}: {}\n", summary.meaning);
    let ends = [summary.period.first, summary.period.last].into_iter();
    let mut times: Vec<_> = ends.flatten().map(|time| clock(time, report)).collect();
    times.dedup();
    for (label, line) in [
        ("when:", times.join(" to ").as_str()),
        ("webhooks:", &first_names(&summary.webhooks)),
        ("pods:", &first_names(&summary.pods)),
        ("seen:", summary.example.unwrap_or_default()),
        ("next:", summary.next),
    ] {
        if !line.is_empty() {
            out += &format!("  {} {}\n", style.paint(DIM, label), printable(line));
        }
    }
    out
}

fn first_names(counts: &[NamedCount]) -> String {
    let with_calls = |count: &NamedCount| format!("{} ({})", count.name, count.calls);
    some_of(&counts.iter().map(with_calls).collect::<Vec<_>>(), 3)
}

/// A time in UTC, with its date if the log spans days.
fn clock(time: Timestamp, report: &CallReport) -> String {
    let day = |time: Option<Timestamp>| time.map(|time| time.as_second().div_euclid(86_400));
    if time == Timestamp::UNIX_EPOCH {
        "-".into()
    } else if day(report.from) == day(report.to) {
        time.strftime("%H:%M:%SZ").to_string()
    } else {
        format!("{time:.0}")
    }
}

fn unchecked_title(totals: &CallTotals) -> String {
    let known = counted(totals.admitted_unchecked, "call");
    let state = match (totals.admitted_unchecked, totals.unknown_effect) {
        (_, 0) => format!("{known} failed open"),
        (0, unknown) => format!("unknown, up to {}", counted(unknown, "call")),
        (_, unknown) => format!("{known} failed open, and up to {unknown} more"),
    };
    format!("Admitted unchecked: {state}")
}

fn or_dash(cell: Option<impl ToString>) -> String {
    cell.map_or("-".into(), |cell| cell.to_string())
}

fn group_rows(groups: &[GroupTotals]) -> Vec<Vec<String>> {
    let row = |group: &GroupTotals| totals_row(group.name, &group.totals);
    groups.iter().map(row).collect()
}

fn totals_row(name: &str, totals: &CallTotals) -> Vec<String> {
    let count = |outcome| totals.outcomes.get(&outcome).copied().unwrap_or(0);
    let mut row = vec![
        name.to_owned(),
        totals.calls.to_string(),
        count(Outcome::Denied).to_string(),
        count(Outcome::Failed).to_string(),
    ];
    let ms = &totals.latency_ms;
    row.extend([ms.p50, ms.p90, ms.p99, ms.p999, ms.max].map(|ms| or_dash(ms.map(show_millis))));
    row
}

fn unchecked_row(calls: &UncheckedCalls, report: &CallReport) -> Vec<String> {
    let request = calls.object;
    let kind = match (&request.kind, &request.subresource) {
        (Some(kind), Some(subresource)) => format!("{kind}/{subresource}"),
        (kind, subresource) => or_dash(kind.as_ref().or(subresource.as_ref())),
    };
    vec![
        or_dash(request.namespace.as_ref()),
        kind,
        or_dash(request.name.as_ref()),
        or_dash(request.operation.as_ref()),
        or_dash(request.user.as_ref()),
        or_dash(request.webhook.as_ref()),
        or_dash(request.cause),
        calls.calls.to_string(),
        or_dash(calls.period.last.map(|time| clock(time, report))),
    ]
}

fn slow_call_row(record: &Record) -> Vec<String> {
    let result = match record.cause {
        Some(cause) => cause.to_string(),
        None => record.outcome.to_string(),
    };
    vec![
        show_millis(record.timing.total_ms),
        or_dash(time_of(record).map(|time| format!("{time:.3}"))),
        result,
        or_dash(record.webhook.as_ref().or(record.path.as_ref())),
        describe_request(record),
    ]
}
