//! `--fail-if 'p99>200ms'`

use std::str::FromStr;

use super::Measurement;
use crate::record::summary::LatencyPercentiles;
use crate::util::units::{millis, parse_duration, show_millis};

const USAGE: &str = "write p50, p90, p99, p999 or max, then >, then a duration, as in \
    'p99>200ms'; or 'failed>1%'. Quote it, or the shell takes the >";

/// A limit on one figure, above which the run fails.
#[derive(Clone, Debug)]
pub struct FailCondition {
    /// The condition and its figure's name, as the user wrote them.
    text: String,
    name: String,
    figure: LimitedFigure,
    /// In the figure's unit.
    limit: f64,
    inclusive: bool,
}

/// The figure that a condition is about.
#[derive(Clone, Copy, Debug)]
enum LimitedFigure {
    /// A percentile or the maximum, in milliseconds.
    Latency(fn(&LatencyPercentiles) -> Option<f64>),
    FailedCalls,
    FailedPercent,
}

impl FromStr for FailCondition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, rest) = text.split_once('>').ok_or(USAGE)?;
        let limit = rest.trim_start_matches('=').trim();
        let figure = match name.trim() {
            "p50" => LimitedFigure::Latency(|latency| latency.p50),
            "p90" => LimitedFigure::Latency(|latency| latency.p90),
            "p99" => LimitedFigure::Latency(|latency| latency.p99),
            "p999" | "p99.9" => LimitedFigure::Latency(|latency| latency.p999),
            "max" => LimitedFigure::Latency(|latency| latency.max),
            "failed" if limit.ends_with('%') => LimitedFigure::FailedPercent,
            "failed" => LimitedFigure::FailedCalls,
            _ => return Err(USAGE.into()),
        };
        let limit = match figure {
            LimitedFigure::Latency(_) => millis(parse_duration(limit)?),
            _ => limit.trim_end_matches('%').parse().map_err(|_| USAGE)?,
        };
        if !limit.is_finite() {
            return Err(USAGE.into());
        }
        Ok(Self {
            text: text.trim().into(),
            name: name.trim().into(),
            figure,
            limit,
            inclusive: rest.starts_with('='),
        })
    }
}

impl FailCondition {
    pub fn is_about_failures(&self) -> bool {
        !matches!(self.figure, LimitedFigure::Latency(_))
    }

    /// A sentence with the figure, if the condition holds.
    pub fn breach(&self, measurement: &Measurement) -> Option<String> {
        let failed = measurement.failed() as f64;
        let value = match self.figure {
            LimitedFigure::Latency(pick) => pick(&measurement.latency_ms)?,
            LimitedFigure::FailedCalls => failed,
            LimitedFigure::FailedPercent => 100.0 * failed / measurement.sent as f64,
        };
        let holds = value > self.limit || (self.inclusive && value == self.limit);
        if !holds {
            return None;
        }
        let shown = if self.is_about_failures() {
            format!("{failed} of {}", measurement.sent)
        } else {
            show_millis(value)
        };
        let (text, name, target) = (&self.text, &self.name, &measurement.target);
        Some(format!("{text} holds for {target}: {name} is {shown}"))
    }
}
