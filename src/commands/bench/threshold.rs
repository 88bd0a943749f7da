//! `--fail-if 'p99>200ms'`

use std::str::FromStr;

use super::Measured;
use crate::util::units::{millis, parse_duration, show_millis};

#[derive(Clone, Debug)]
pub struct Threshold {
    text: String,
    figure: String,
    /// In milliseconds, calls, or percent.
    limit: f64,
    inclusive: bool,
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "write p50, p90, p99, p999 or max, then >, then a duration, as in 'p99>200ms'; or 'failed>1%'. Quote it, or the shell takes the >";
        let (figure, limit) = text
            .split_once('>')
            .map(|(figure, limit)| (figure.trim(), limit))
            .ok_or(FORM)?;
        let (inclusive, limit) = (limit.starts_with('='), limit.trim_start_matches('=').trim());
        let limit = match figure {
            "p50" | "p90" | "p99" | "p999" | "p99.9" | "max" => millis(parse_duration(limit)?),
            "failed" => limit
                .trim_end_matches('%')
                .parse()
                .ok()
                .filter(|limit: &f64| limit.is_finite())
                .ok_or(FORM)?,
            _ => return Err(FORM.into()),
        };
        Ok(Self {
            text: text.trim().into(),
            figure: figure.into(),
            limit,
            inclusive,
        })
    }
}

impl Threshold {
    pub fn is_about_failures(&self) -> bool {
        self.figure == "failed"
    }

    pub fn breach(&self, measured: &Measured) -> Option<String> {
        let (latency, failed) = (&measured.latency_ms, measured.failed() as f64);
        let value = match self.figure.as_str() {
            "failed" if self.text.ends_with('%') => 100.0 * failed / measured.sent as f64,
            "failed" => failed,
            "p50" => latency.p50?,
            "p90" => latency.p90?,
            "p99" => latency.p99?,
            "max" => latency.max?,
            _ => latency.p999?,
        };
        let shown = if self.is_about_failures() {
            format!("{failed} of {}", measured.sent)
        } else {
            show_millis(value)
        };
        (value > self.limit || (self.inclusive && value == self.limit)).then(|| {
            format!(
                "{} holds for {}: {} is {shown}",
                self.text, measured.target, self.figure
            )
        })
    }
}
