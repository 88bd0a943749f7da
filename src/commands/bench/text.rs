//! Results as text, with bars. The page takes its words from here.

use std::fmt::Write;
use std::time::Duration;

use super::backlog::is_growing;
use super::sweep::{Knee, Limit, by_rate, rounded};
use super::{Measured, Results};
use crate::record::summary::{Latency, listed};
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;

const WIDTH: f64 = 40.0;
pub const STEP_COLUMNS: [&str; 5] = ["calls/s", "p50", "p99", "failed", ""];

/// Anything above zero is visible.
fn bar(share: f64) -> String {
    let eighths = (share.clamp(0.0, 1.0) * WIDTH * 8.0).ceil() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

fn shown(ms: Option<f64>) -> String {
    ms.map_or("-".into(), show_millis)
}

fn percentiles(latency: &Latency) -> String {
    let all = [
        ("p50", latency.p50),
        ("p90", latency.p90),
        ("p99", latency.p99),
        ("p99.9", latency.p999),
        ("max", latency.max),
    ];
    all.map(|(name, ms)| format!("{name} {}", shown(ms)))
        .join("   ")
}

pub fn figures(measured: &Measured) -> Vec<String> {
    let (calls, outcomes) = (counted(measured.sent, "call"), listed(&measured.outcomes));
    let mut counts = format!("{calls} at {}/s: {outcomes}", rounded(measured.rate));
    if !measured.causes.is_empty() {
        counts += &format!(" ({})", listed(&measured.causes));
    }
    let answered = measured
        .answered_latency_ms
        .iter()
        .filter(|latency| latency.max.is_some());
    let answered =
        answered.map(|latency| format!("{}   of the answered calls", percentiles(latency)));
    [counts, percentiles(&measured.latency_ms)]
        .into_iter()
        .chain(answered)
        .collect()
}

fn headed_figures(measured: &Measured) -> String {
    format!(
        "{}\n  {}\n",
        printable(&measured.target),
        figures(measured).join("\n  ")
    )
}

fn histogram(measured: &Measured) -> String {
    let most = measured
        .histogram
        .iter()
        .map(|(_, calls)| *calls)
        .max()
        .unwrap_or(1)
        .max(1) as f64;
    measured
        .histogram
        .iter()
        .map(|(bound, calls)| {
            format!(
                "  ≤ {:>8} {calls:>8} {}\n",
                show_millis(*bound),
                bar(*calls as f64 / most)
            )
        })
        .collect()
}

pub fn sent(results: &Results) -> Option<String> {
    let reviews = results.reviews.as_ref()?;
    Some(format!(
        "Reviews: {} ({}).",
        listed(&reviews.kinds),
        reviews.source
    ))
}

/// The steps of a sweep from the lowest rate up, each with its `STEP_COLUMNS`.
pub fn steps(results: &Results) -> Vec<(&Measured, [String; 5])> {
    let cells = |step: &Measured| {
        let remark = match (step.limit, step.served_rate()) {
            (Some(Limit::Backlog), Some(served)) => {
                format!("backlog, {}/s served", rounded(served.max(0.0)))
            }
            (Some(limit), _) => limit.words().into(),
            _ if results.knee() == Some(step.rate) => "← the knee".into(),
            _ => String::new(),
        };
        let (p50, p99) = (shown(step.latency_ms.p50), shown(step.latency_ms.p99));
        [
            step.rate.to_string(),
            p50,
            p99,
            step.failed().to_string(),
            remark,
        ]
    };
    by_rate(&results.sweep)
        .into_iter()
        .map(|step| (step, cells(step)))
        .collect()
}

fn of_difference(results: &Results) -> Option<String> {
    let sides = [
        ("the first", &results.overall),
        ("the second", results.compared.as_ref()?),
    ];
    let Some(difference) = &results.difference else {
        let failing = sides.iter().filter(|(_, side)| side.mostly_failed());
        let why = match failing
            .map(|(name, _)| *name)
            .collect::<Vec<_>>()
            .join(" and ")
        {
            none if none.is_empty() => "the two never answered in the same part of the run".into(),
            failing => format!("most calls to {failing} target failed"),
        };
        return Some(format!("No difference is given, since {why}."));
    };
    let verdict = match difference.uncertainty_ms {
        Some(margin) => {
            let so = match difference.p50_ms {
                gap if gap.abs() <= margin => "no difference is shown",
                0.0.. => "it is slower",
                _ => "it is faster",
            };
            format!(" ± {margin:.2} ms at 95% confidence, so {so}")
        }
        None => ", from too few calls to say how sure that is".into(),
    };
    let any_failed = sides.iter().any(|(_, side)| side.failed() > 0);
    let basis = if any_failed {
        " Only answered calls are compared."
    } else {
        ""
    };
    Some(format!(
        "The second target's median differs by {:+.2} ms{verdict}.{basis}",
        difference.p50_ms
    ))
}

fn of_sweep(results: &Results) -> Option<String> {
    let beyond = Knee::of(&results.sweep).beyond;
    let beyond =
        beyond.and_then(|step| Some(format!("At {} calls/s {}.", step.rate, step.limit?.words())));
    Some(match (results.highest_rate, beyond) {
        (None, beyond) => format!("No rate held. {}", beyond?),
        (Some(rate), None) => {
            format!("Every rate held, up to {rate} calls/s. To find the knee, raise --max-rate.")
        }
        (Some(rate), Some(beyond)) if results.knee().is_some() => {
            format!("The highest rate that held is {rate} calls/s. {beyond}")
        }
        (Some(rate), Some(beyond)) => {
            format!("The webhook holds at least {rate} calls/s. {beyond}")
        }
    })
}

/// What the run comes to.
pub fn findings(results: &Results) -> Vec<String> {
    let against_baseline = results
        .baseline
        .as_ref()
        .map(|comparison| comparison.sentence());
    [of_difference(results), of_sweep(results), against_baseline]
        .into_iter()
        .flatten()
        .collect()
}

/// What to know before trusting the figures.
pub fn caveats(results: &Results) -> Vec<String> {
    let (run, last) = (
        &results.overall,
        results.sweep.last().unwrap_or(&results.overall),
    );
    let duration = run
        .timeline
        .last()
        .and_then(|end| Duration::try_from_secs_f64(end.until_s).ok());
    let growth = run.backlog_growth.filter(|growth| {
        results.sweep.is_empty() && is_growing(*growth, run.rate, duration.unwrap_or_default())
    });
    let first_failure = results
        .sweep
        .iter()
        .chain([run])
        .find_map(|step| step.first_failure.as_ref());
    let caveats = [
        (!run.kept_up).then(|| format!(
            "we could not keep up with {} calls/s: over 1% left more than 10 ms late, so part of the latency is ours",
            run.rate
        )),
        growth.map(|growth| format!(
            "the backlog grew by {} calls a second, so a longer run would be slower still; --sweep finds the rate that holds",
            rounded(growth)
        )),
        (run.held_back > run.sent / 100).then(|| format!(
            "{} waited over 10 ms for a connection behind slow answers, which is part of their latency",
            counted(run.held_back, "call")
        )),
        last.stopped.as_ref().map(|why| format!("stopped early: {why}")),
        first_failure.map(|failure| format!("the first failure was at {failure}")),
        (results.failed_open.filter(|count| *count > 0))
            .map(|count| format!("the apiserver counted {count} calls that failed open meanwhile")),
    ];
    caveats.into_iter().flatten().collect()
}

fn sweep_table(results: &Results) -> String {
    let p99 = |step: &Measured| step.latency_ms.p99.unwrap_or(0.0);
    let longest = results.sweep.iter().map(p99).fold(1.0, f64::max);
    let row = |[rate, p50, p99, failed, remark]: [String; 5], bar: &str| {
        let line = format!("{rate:>8} {p50:>9} {p99:>9} {failed:>7}  {bar:<20}  {remark}");
        format!("{}\n", line.trim_end())
    };
    let mut out = row(STEP_COLUMNS.map(String::from), "p99, on a log scale");
    for (step, cells) in steps(results) {
        out += &row(cells, &bar(0.5 * p99(step).ln_1p() / longest.ln_1p()));
    }
    out + "\n"
}

pub fn text(results: &Results) -> String {
    let mut out = String::new();
    for measured in [&results.overall].into_iter().chain(&results.compared) {
        let _ = writeln!(out, "{}\n{}", headed_figures(measured), histogram(measured));
    }
    out.extend(results.replicas.iter().map(headed_figures));
    if !results.sweep.is_empty() {
        out += &sweep_table(results);
    }
    let mut sentences = Vec::from_iter(sent(results));
    if let Some(comparison) = &results.baseline {
        let head = ["", "baseline", "now", ""].map(String::from);
        let rows = comparison.figures.iter().map(|figure| figure.cells());
        for [name, before, now, result] in [head].into_iter().chain(rows) {
            let _ = writeln!(
                out,
                "{}",
                format!("{name:>12} {before:>9} {now:>9}  {result}").trim_end()
            );
        }
        out.push('\n');
        sentences.extend_from_slice(&comparison.notes);
    }
    for sentence in sentences.iter().chain(&findings(results)) {
        let _ = writeln!(out, "{}", printable(sentence));
    }
    out
}
