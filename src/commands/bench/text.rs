//! A benchmark as text, with bars. The page takes its words from here.

use std::fmt::Write;
use std::time::Duration;

use super::backlog::is_growing;
use super::sweep::{Knee, StepFailure, by_rate, rounded};
use super::{BenchResult, Measurement};
use crate::record::summary::{LatencyPercentiles, listed};
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;

/// The columns of a full bar.
const BAR_WIDTH: f64 = 40.0;
/// The titles of a sweep's table.
pub const STEP_COLUMNS: [&str; 5] = ["calls/s", "p50", "p99", "failed", ""];

/// A bar of this share of the full width. Anything above zero is visible.
fn bar(share: f64) -> String {
    let eighths = (share.clamp(0.0, 1.0) * BAR_WIDTH * 8.0).ceil() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

fn shown(ms: Option<f64>) -> String {
    ms.map_or("-".into(), show_millis)
}

fn percentiles(latency: &LatencyPercentiles) -> String {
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

/// The lines that give a measurement's outcomes and percentiles.
pub fn figures(measurement: &Measurement) -> Vec<String> {
    let calls = counted(measurement.sent, "call");
    let outcomes = listed(&measurement.outcomes);
    let mut counts = format!("{calls} at {}/s: {outcomes}", rounded(measurement.rate));
    if !measurement.causes.is_empty() {
        counts += &format!(" ({})", listed(&measurement.causes));
    }
    let mut lines = vec![counts, percentiles(&measurement.latency_ms)];
    match &measurement.answered_latency_ms {
        Some(answered) if answered.max.is_some() => {
            lines.push(format!("{}   of the answered calls", percentiles(answered)))
        }
        Some(_) => lines[1] += "   until they failed",
        None => {}
    }
    lines
}

fn headed_figures(measurement: &Measurement) -> String {
    format!(
        "{}\n  {}\n",
        printable(&measurement.target),
        figures(measurement).join("\n  ")
    )
}

fn histogram(measurement: &Measurement) -> String {
    let most = measurement
        .histogram
        .iter()
        .map(|(_, calls)| *calls)
        .max()
        .unwrap_or(1)
        .max(1) as f64;
    measurement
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

/// A sentence that says which reviews were sent.
pub fn reviews_sent(result: &BenchResult) -> Option<String> {
    let reviews = result.reviews.as_ref()?;
    Some(format!(
        "Reviews: {} ({}).",
        listed(&reviews.kinds),
        reviews.source
    ))
}

/// The steps of a sweep from the lowest rate up, each with its `STEP_COLUMNS`.
pub fn steps(result: &BenchResult) -> Vec<(&Measurement, [String; 5])> {
    let cells = |step: &Measurement| {
        let remark = match (step.limit, step.served_rate()) {
            (Some(StepFailure::Backlog), Some(served)) => {
                format!("backlog, {}/s served", rounded(served.max(0.0)))
            }
            (Some(limit), _) => limit.meaning().into(),
            _ if result.knee() == Some(step.rate) => "← the knee".into(),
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
    by_rate(&result.sweep)
        .into_iter()
        .map(|step| (step, cells(step)))
        .collect()
}

fn of_difference(result: &BenchResult) -> Option<String> {
    let sides = [
        ("the first", &result.overall),
        ("the second", result.compared.as_ref()?),
    ];
    let Some(difference) = &result.difference else {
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

fn of_sweep(result: &BenchResult) -> Option<String> {
    let beyond = Knee::of(&result.sweep).beyond;
    let beyond = beyond.and_then(|step| {
        Some(format!(
            "At {} calls/s {}.",
            step.rate,
            step.limit?.meaning()
        ))
    });
    Some(match (result.highest_rate, beyond) {
        (None, beyond) => format!("No rate held. {}", beyond?),
        (Some(rate), None) => {
            format!("Every rate held, up to {rate} calls/s. To find the knee, raise --max-rate.")
        }
        (Some(rate), Some(beyond)) if result.knee().is_some() => {
            format!("The highest rate that held is {rate} calls/s. {beyond}")
        }
        (Some(rate), Some(beyond)) => {
            format!("The webhook holds at least {rate} calls/s. {beyond}")
        }
    })
}

/// A sentence each for the comparison, the sweep and the baseline, if the run has them.
pub fn conclusions(result: &BenchResult) -> Vec<String> {
    let against_baseline = result
        .baseline
        .as_ref()
        .map(|comparison| comparison.sentence());
    [of_difference(result), of_sweep(result), against_baseline]
        .into_iter()
        .flatten()
        .collect()
}

/// What to know before trusting the figures.
pub fn caveats(result: &BenchResult) -> Vec<String> {
    let run = &result.overall;
    let mut caveats = Vec::new();
    if !run.kept_up {
        caveats.push(format!(
            "we could not keep up with {} calls/s: over 1% left more than 10 ms late, \
             so part of the latency is ours",
            run.rate
        ));
    }
    let seconds = run.timeline.last().map_or(0.0, |end| end.until_s);
    let duration = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    if let Some(growth) = run.backlog_growth
        && result.sweep.is_empty()
        && is_growing(growth, run.rate, duration)
    {
        caveats.push(format!(
            "the backlog grew by {} calls a second, so a longer run would be slower still; \
             --sweep finds the rate that holds",
            rounded(growth)
        ));
    }
    if run.held_back > run.sent / 100 {
        caveats.push(format!(
            "{} waited over 10 ms for a connection behind slow answers, \
             which is part of their latency",
            counted(run.held_back, "call")
        ));
    }
    if let Some(why) = &result.sweep.last().unwrap_or(run).stopped {
        caveats.push(format!("stopped early: {why}"));
    }
    let mut steps = result.sweep.iter().chain([run]);
    if let Some(failure) = steps.find_map(|step| step.first_failure.as_ref()) {
        caveats.push(format!("the first failure was at {failure}"));
    }
    if let Some(count @ 1..) = result.failed_open {
        caveats.push(format!(
            "the apiserver counted {count} calls that failed open meanwhile"
        ));
    }
    caveats.extend_from_slice(&result.other_webhooks);
    caveats
}

fn sweep_table(result: &BenchResult) -> String {
    let p99 = |step: &Measurement| step.latency_ms.p99.unwrap_or(0.0);
    let longest = result.sweep.iter().map(p99).fold(1.0, f64::max);
    let row = |[rate, p50, p99, failed, remark]: [String; 5], bar: &str| {
        let line = format!("{rate:>8} {p50:>9} {p99:>9} {failed:>7}  {bar:<20}  {remark}");
        format!("{}\n", line.trim_end())
    };
    let mut out = row(STEP_COLUMNS.map(String::from), "p99, on a log scale");
    for (step, cells) in steps(result) {
        out += &row(cells, &bar(0.5 * p99(step).ln_1p() / longest.ln_1p()));
    }
    out + "\n"
}

pub fn text(result: &BenchResult) -> String {
    let mut out = String::new();
    for measurement in result.targets() {
        let _ = writeln!(
            out,
            "{}\n{}",
            headed_figures(measurement),
            histogram(measurement)
        );
    }
    out.extend(result.replicas.iter().map(headed_figures));
    if !result.sweep.is_empty() {
        out += &sweep_table(result);
    }
    let mut sentences = Vec::new();
    sentences.extend(reviews_sent(result));
    if let Some(comparison) = &result.baseline {
        let head = ["", "baseline", "now", ""].map(String::from);
        let rows = comparison.figures.iter().map(|figure| figure.cells());
        for [name, before, now, verdict] in [head].into_iter().chain(rows) {
            let _ = writeln!(
                out,
                "{}",
                format!("{name:>12} {before:>9} {now:>9}  {verdict}").trim_end()
            );
        }
        out.push('\n');
        sentences.extend_from_slice(&comparison.notes);
    }
    for sentence in sentences.iter().chain(&conclusions(result)) {
        let _ = writeln!(out, "{}", printable(sentence));
    }
    out
}
