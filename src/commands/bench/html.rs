//! A benchmark as one page, with no script. Whatever comes from a cluster or a file is escaped.

use std::path::Path;

use anyhow::Result;

use super::chart::{self, LatencyAxis, LatencyPoint};
use super::{BenchResult, BenchVerdict, Measurement, text};
use crate::output::page::{PageParts, element, escape, opening, starts_like};
use crate::output::{FileKind, Tone};
use crate::util::text::counted;

/// The file that `--html` names.
pub const FILE: FileKind = FileKind {
    name: "a benchmark's page",
    starts_like: |start| starts_like(start, "bench"),
};

pub fn write(path: &Path, result: &BenchResult, verdict: &BenchVerdict) -> Result<()> {
    let parts = PageParts {
        name: "bench",
        body: &body(result, verdict),
        style: include_str!("page.css"),
        script: None,
        connect: "'none'",
    };
    FILE.replace(path, &parts.assemble().html)?;
    tracing::info!("wrote {}", path.display());
    Ok(())
}

/// An element for each line of text.
fn each(tag: &str, class: &str, lines: &[String]) -> String {
    lines
        .iter()
        .map(|line| element(tag, class, &escape(line)))
        .collect::<String>()
}

fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let head = element("tr", "", &each("th", "", &head.map(String::from)));
    let rows = rows
        .into_iter()
        .map(|row| element("tr", "", &each("td", "", &row)));
    element("table", "", &(head + &rows.collect::<String>()))
}

fn card(title: &str, markup: &str) -> String {
    element(
        "section",
        "card",
        &(element("h2", "", &escape(title)) + markup),
    )
}

fn verdict_card(result: &BenchResult, verdict: &BenchVerdict) -> (Tone, String) {
    let run = &result.overall;
    let (tone, word, reason) = match verdict {
        BenchVerdict::Passed => {
            let calls = counted(run.sent, "call");
            (
                Tone::Good,
                "Passed",
                format!("{} of {calls} failed", run.failed()),
            )
        }
        BenchVerdict::Failed(reasons) => (Tone::Bad, "Failed", reasons.join("; ")),
        BenchVerdict::Inconclusive(why) => (Tone::Warning, "Inconclusive", why.clone()),
    };
    let markup = element("p", "", &format!("<b>{word}:</b> {}", escape(&reason)))
        + &each("p", "", &text::conclusions(result))
        + &each("p", "dim", text::reviews_sent(result).as_slice());
    (tone, markup)
}

fn body(result: &BenchResult, verdict: &BenchVerdict) -> String {
    let about = format!(
        "{}, {}",
        result.overall.target,
        jiff::Timestamp::now().strftime("%F %T UTC")
    );
    let (tone, markup) = verdict_card(result, verdict);
    let mut out = opening("bench", &about, tone, &markup);
    out += &format!(
        "<ul id=\"caveats\" class=\"card\">{}</ul>\n",
        each("li", "", &text::caveats(result))
    );
    if let Some(comparison) = &result.baseline {
        let rows = comparison.figures.iter().map(|figure| figure.cells());
        let markup =
            table(["figure", "before", "now", ""], rows) + &each("p", "dim", &comparison.notes);
        out += &card("Against the baseline", &markup);
    }
    if !result.sweep.is_empty() {
        out += &of_sweep(result);
    }
    let runs: Vec<_> = result.targets().chain(&result.replicas).collect();
    let timelines: Vec<_> = runs.iter().map(|run| timeline(run)).collect();
    let axis = LatencyAxis::of(timelines.iter().flatten());
    let mut bounds: Vec<_> = runs
        .iter()
        .flat_map(|run| answered_buckets(run))
        .map(|(bound, _)| *bound)
        .collect();
    bounds.sort_by(f64::total_cmp);
    bounds.dedup();
    for (run, points) in runs.into_iter().zip(&timelines) {
        let plots = chart::latency("Latency over time", " s", points, &axis, None)
            + &chart::histogram(answered_buckets(run), &bounds);
        out += &card(
            &run.target,
            &(each("p", "", &text::figures(run)) + &element("div", "plots", &plots)),
        );
    }
    out
}

fn of_sweep(result: &BenchResult) -> String {
    let steps = text::steps(result);
    let points: Vec<_> = steps
        .iter()
        .map(|(step, _)| LatencyPoint {
            x: step.rate,
            p50: step.answered_latency().p50,
            p99: step.answered_latency().p99,
            failed: step.failed(),
            is_past_limit: step.limit.is_some(),
        })
        .collect();
    let plot = chart::latency(
        "Latency against rate",
        "/s",
        &points,
        &LatencyAxis::of(&points),
        result.knee(),
    );
    let rows = table(
        text::STEP_COLUMNS,
        steps.into_iter().map(|(_, cells)| cells),
    );
    card(
        "The sweep",
        &element("div", "plots", &(plot + &element("div", "", &rows))),
    )
}

fn answered_buckets(run: &Measurement) -> &[(f64, u64)] {
    run.answered_histogram.as_ref().unwrap_or(&run.histogram)
}

/// The intervals of a run, up to where it ended if it was stopped early.
fn timeline(run: &Measurement) -> Vec<LatencyPoint> {
    let end = if run.stopped.is_some() {
        run.sent as f64 / run.rate
    } else {
        f64::INFINITY
    };
    let with_calls = run
        .timeline
        .iter()
        .filter(|interval| interval.p50_ms.is_some() || interval.failed > 0);
    let points = with_calls.map(|interval| LatencyPoint {
        x: interval.until_s.min(end),
        p50: interval.p50_ms,
        p99: interval.p99_ms,
        failed: interval.failed,
        is_past_limit: false,
    });
    points.collect()
}
