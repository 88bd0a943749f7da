//! A benchmark as one page, with no script. Whatever comes from a cluster or a file is escaped.

use std::path::Path;

use anyhow::Result;

use super::chart::{self, LatencyPoint};
use super::{BenchResult, Measurement, text};
use crate::output::FileKind;
use crate::output::page::{PageParts, element, escape, starts_like};

/// The file that `--html` names.
pub const FILE: FileKind = FileKind {
    name: "a benchmark's page",
    starts_like: |start| starts_like(start, "bench"),
};

pub fn write(path: &Path, result: &BenchResult) -> Result<()> {
    let parts = PageParts {
        name: "bench",
        body: &body(result),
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

fn body(result: &BenchResult) -> String {
    let made = jiff::Timestamp::now().strftime("%F %T UTC");
    let mut out = format!(
        "<header><h1>webhook-tap bench</h1><span class=\"dim\">{made}</span></header>\n\
         <ul id=\"caveats\" class=\"card\">{}</ul>\n",
        each("li", "", &text::caveats(result))
    );
    let summary = each("p", "finding", &text::conclusions(result))
        + &each("p", "dim", text::reviews_sent(result).as_slice());
    out += &element("section", "card", &summary);
    if let Some(comparison) = &result.baseline {
        let rows = comparison.figures.iter().map(|figure| figure.cells());
        let markup =
            table(["figure", "before", "now", ""], rows) + &each("p", "dim", &comparison.notes);
        out += &card("Against the baseline", &markup);
    }
    if !result.sweep.is_empty() {
        out += &of_sweep(result);
    }
    out.extend(result.targets().chain(&result.replicas).map(of_run));
    out
}

fn of_sweep(result: &BenchResult) -> String {
    let steps = text::steps(result);
    let points: Vec<_> = steps
        .iter()
        .map(|(step, _)| LatencyPoint {
            x: step.rate,
            p50: step.latency_ms.p50,
            p99: step.latency_ms.p99,
        })
        .collect();
    let plot = chart::latency("Latency against rate", "/s", &points, result.knee());
    let rows = table(
        text::STEP_COLUMNS,
        steps.into_iter().map(|(_, cells)| cells),
    );
    card(
        "The sweep",
        &element("div", "plots", &(plot + &element("div", "", &rows))),
    )
}

fn of_run(run: &Measurement) -> String {
    let points: Vec<_> = run
        .timeline
        .iter()
        .map(|interval| LatencyPoint {
            x: interval.until_s,
            p50: interval.p50_ms,
            p99: interval.p99_ms,
        })
        .collect();
    let plots = chart::histogram(&run.histogram)
        + &chart::latency("Latency of answered calls over time", " s", &points, None);
    card(
        &run.target,
        &(each("p", "", &text::figures(run)) + &element("div", "plots", &plots)),
    )
}
