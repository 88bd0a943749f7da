//! A step's time, as the difference between dry runs with it and without it, and how exact that is.

use super::result::TraceStep;
use crate::util::units::show_millis;

/// No time that is a difference between two requests is more exact than this.
const LEAST_MARGIN_MS: f64 = 1.0;

/// The times of dry runs that differ only in whether they call one webhook.
#[derive(Default)]
pub struct TimeSamples {
    pub with_call: Vec<f64>,
    pub without_call: Vec<f64>,
}

/// The least of some times, and how far the next is from it. Delays only ever add, so the least is
/// the best estimate.
fn least_and_gap(times: &[f64]) -> (f64, f64) {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    match sorted[..] {
        [least, next, ..] => (least, next - least),
        [only] => (only, only),
        [] => (0.0, 0.0),
    }
}

impl TimeSamples {
    /// The webhook's time, and its margin.
    pub fn estimate(&self) -> (f64, f64) {
        let (with_call, one_gap) = least_and_gap(&self.with_call);
        let (without_call, other_gap) = least_and_gap(&self.without_call);
        let margin = one_gap.max(other_gap).max(LEAST_MARGIN_MS);
        ((with_call - without_call).max(0.0), margin)
    }

    /// Whether more samples would not be worth their calls.
    pub fn are_enough(&self) -> bool {
        let (took_ms, margin_ms) = self.estimate();
        match self.with_call.len() {
            0 | 1 => false,
            2 | 3 => margin_ms <= (took_ms / 5.0).max(3.0),
            _ => true,
        }
    }
}

impl TraceStep {
    /// Its time, in no more digits than are known: `7 ms`, `~40 ms` or `<3 ms`.
    pub fn shown_time(&self) -> Option<String> {
        let took_ms = self.took_ms?;
        let Some(margin_ms) = self.margin_ms else {
            return Some(if took_ms < 0.1 {
                "<0.1 ms".into()
            } else {
                show_millis(took_ms)
            });
        };
        let unit = 10_f64.powf(margin_ms.log10().floor());
        let whole = |ms: f64| show_millis(ms).replace(".0 ms", " ms");
        Some(if took_ms <= margin_ms {
            format!("<{}", whole(((took_ms + margin_ms) / unit).ceil() * unit))
        } else {
            let about = if margin_ms > (took_ms / 10.0).max(2.0) {
                "~"
            } else {
                ""
            };
            format!("{about}{}", whole((took_ms / unit).round() * unit))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::trace::result::StepType;

    fn shown(with_call: &[f64], without_call: &[f64]) -> String {
        let samples = TimeSamples {
            with_call: with_call.into(),
            without_call: without_call.into(),
        };
        let (took_ms, margin_ms) = samples.estimate();
        let mut step = TraceStep::new(StepType::Mutating);
        (step.took_ms, step.margin_ms) = (Some(took_ms), Some(margin_ms));
        step.shown_time().unwrap()
    }

    #[test]
    fn a_time_has_no_more_digits_than_the_samples_agree_on() {
        assert_eq!(shown(&[37.3, 90.0, 37.9], &[30.1, 30.4]), "7 ms");
        assert_eq!(shown(&[73.0, 90.0], &[30.0, 31.0]), "~40 ms");
        assert_eq!(shown(&[33.0, 34.0], &[30.0, 52.0]), "<30 ms");
        assert_eq!(shown(&[30.0, 30.1], &[30.2, 30.3]), "<1 ms");
    }
}
