//! Results as text, with bars.

use std::fmt::Write;

use super::{Measured, Results};
use crate::record::summary::listed;
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;

const WIDTH: f64 = 40.0;

/// Anything above zero is visible.
fn bar(share: f64) -> String {
    let eighths = (share.clamp(0.0, 1.0) * WIDTH * 8.0).ceil() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

fn shown(ms: Option<f64>) -> String {
    ms.map_or("-".into(), show_millis)
}

fn figures(measured: &Measured) -> String {
    let Measured {
        target,
        rate,
        sent,
        outcomes,
        causes,
        latency_ms: latency,
        ..
    } = measured;
    let causes = if causes.is_empty() {
        String::new()
    } else {
        format!(" ({})", listed(causes))
    };
    let percentiles = [
        ("p50", latency.p50),
        ("p90", latency.p90),
        ("p99", latency.p99),
        ("p99.9", latency.p999),
        ("max", latency.max),
    ];
    let percentiles = percentiles
        .map(|(name, ms)| format!("{name} {}", shown(ms)))
        .join("   ");
    format!(
        "{}\n  {} at {rate:.0}/s: {}{causes}\n  {percentiles}\n",
        printable(target),
        counted(*sent, "call"),
        listed(outcomes)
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

pub fn text(results: &Results) -> String {
    let mut out = String::new();
    for measured in [&results.overall].into_iter().chain(&results.compared) {
        let _ = writeln!(out, "{}\n{}", figures(measured), histogram(measured));
    }
    results
        .replicas
        .iter()
        .for_each(|replica| out += &figures(replica));
    if let Some(difference) = &results.difference {
        let verdict = match difference.uncertainty_ms {
            Some(margin) if difference.p50_ms.abs() <= margin => {
                format!(" ± {margin:.2} ms at 95% confidence, so no difference is shown")
            }
            Some(margin) => format!(
                " ± {margin:.2} ms at 95% confidence, so it is {}",
                if difference.p50_ms > 0.0 {
                    "slower"
                } else {
                    "faster"
                }
            ),
            None => ", from too few calls to say how sure that is".into(),
        };
        let _ = writeln!(
            out,
            "The second target's median differs by {:+.2} ms{verdict}.",
            difference.p50_ms
        );
    }
    if !results.sweep.is_empty() {
        let longest = results
            .sweep
            .iter()
            .filter_map(|step| step.latency_ms.p99)
            .fold(1.0, f64::max);
        let _ = writeln!(
            out,
            "{:>8} {:>9} {:>9} {:>7}  p99, on a log scale",
            "calls/s", "p50", "p99", "failed"
        );
        for step in &results.sweep {
            let share = step.latency_ms.p99.unwrap_or(0.0).ln_1p() / longest.ln_1p();
            let _ = writeln!(
                out,
                "{:>8.0} {:>9} {:>9} {:>7}  {}",
                step.rate,
                shown(step.latency_ms.p50),
                shown(step.latency_ms.p99),
                step.failed(),
                bar(share)
            );
        }
        out += &match (
            results.highest_rate,
            results
                .sweep
                .last()
                .is_some_and(|last| Some(last.rate) == results.highest_rate),
        ) {
            (None, _) => "\nEven the first rate did not fit the timeout.\n".into(),
            (Some(rate), true) => {
                format!("\nEvery rate fitted the timeout, up to --max-rate {rate}.\n")
            }
            (Some(rate), false) => {
                format!("\nThe highest rate that fitted the timeout is {rate} calls/s.\n")
            }
        };
    }
    out
}
