//! The page's plots, as SVG. Only numbers and our own words go into them.

use std::ops::RangeInclusive;

use super::sweep::rounded;
use crate::util::units::show_millis;

/// The edges of the plotted area, in the SVG's own units.
const LEFT: f64 = 56.0;
const RIGHT: f64 = 500.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = 200.0;

/// The latency at a rate or a time.
pub struct LatencyPoint {
    pub x: f64,
    pub p50: Option<f64>,
    pub p99: Option<f64>,
    pub failed: u64,
    /// Whether it is a rate that did not hold.
    pub is_past_limit: bool,
}

impl LatencyPoint {
    fn is_bad(&self) -> bool {
        self.failed > 0 || self.is_past_limit
    }
}

/// The powers of ten that a latency axis spans. Plots that are compared share one.
pub struct LatencyAxis {
    lowest: f64,
    highest: f64,
}

fn power(ms: f64) -> f64 {
    ms.max(0.1).log10()
}

impl LatencyAxis {
    pub fn of<'a>(points: impl IntoIterator<Item = &'a LatencyPoint>) -> Self {
        let latencies = points.into_iter().flat_map(|point| [point.p50, point.p99]);
        let powers: Vec<_> = latencies.flatten().map(power).collect();
        let lowest = powers
            .iter()
            .copied()
            .reduce(f64::min)
            .unwrap_or(0.0)
            .floor();
        let highest = powers.into_iter().fold(lowest + 1.0, f64::max).ceil();
        Self { lowest, highest }
    }

    fn powers(&self) -> RangeInclusive<i32> {
        self.lowest as i32..=self.highest as i32
    }

    fn y_at(&self, ms: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * (power(ms) - self.lowest) / (self.highest - self.lowest)
    }
}

fn label(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{words}</text>")
}

fn grid_line(y: f64, words: &str) -> String {
    let line =
        format!("<line class=\"grid\" x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>");
    line + &label(LEFT - 6.0, y + 4.0, "end", words)
}

fn figure(title: &str, legend: &str, shapes: &str) -> String {
    format!(
        "<div><div class=\"title\"><h3>{title}</h3><span class=\"legend\">{legend}</span></div>\
         <svg viewBox=\"0 0 530 224\" role=\"img\" aria-label=\"{title}\">{shapes}</svg></div>\n"
    )
}

/// The least of 1, 2, 5, 10, 20 and so on that is no less than `value`.
fn round_step(value: f64) -> f64 {
    let power = 10_f64.powf(value.log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|digit| digit * power);
    steps
        .into_iter()
        .find(|step| *step >= value)
        .unwrap_or(10.0 * power)
}

/// A red band at each bad point, with its failures. It reaches back to the point before, for at most
/// a twentieth of the plot.
fn bad_marks(points: &[LatencyPoint], x_at: impl Fn(f64) -> f64) -> String {
    let mut marks = String::new();
    for (index, point) in points
        .iter()
        .enumerate()
        .filter(|(_, point)| point.is_bad())
    {
        let end = x_at(point.x);
        let before = x_at(index.checked_sub(1).map_or(0.0, |index| points[index].x));
        let start = before.max(end - (RIGHT - LEFT) / 20.0);
        let (width, height) = ((end - start).max(2.0), BOTTOM - TOP);
        marks += &format!(
            "<rect class=\"failed\" x=\"{start:.1}\" y=\"{TOP}\" width=\"{width:.1}\" height=\"{height}\"/>"
        );
        if point.failed > 0 {
            marks += &label(
                start + width / 2.0,
                TOP + 12.0 + 11.0 * (index % 2) as f64,
                "middle",
                &point.failed.to_string(),
            );
        }
    }
    marks
}

/// The dots of one percentile, and a line that breaks where no call was answered.
fn series(name: &str, places: &[(&LatencyPoint, Option<(f64, f64)>)]) -> String {
    let mut shapes = String::new();
    for unbroken in places.split(|(point, place)| place.is_none() && point.is_bad()) {
        let dots: Vec<_> = unbroken.iter().filter_map(|(_, place)| *place).collect();
        if !dots.is_empty() {
            let line: String = dots
                .iter()
                .map(|(x, y)| format!("{x:.1},{y:.1} "))
                .collect();
            shapes += &format!("<polyline points=\"{line}\"/>");
        }
        shapes.extend(
            dots.iter()
                .map(|(x, y)| format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"2.5\"/>")),
        );
    }
    format!("<g class=\"{name}\">{shapes}</g>")
}

/// A plot of p50 and p99. Latency is on a log scale, since an overload multiplies it.
pub fn latency(
    title: &str,
    unit: &str,
    points: &[LatencyPoint],
    axis: &LatencyAxis,
    knee: Option<f64>,
) -> String {
    let widest = points.iter().map(|point| point.x).fold(0.001, f64::max);
    let x_at = |x: f64| LEFT + (RIGHT - LEFT) * x / widest;
    let mut shapes = bad_marks(points, x_at);
    for ms in axis.powers().map(|power| 10_f64.powi(power)) {
        shapes += &grid_line(axis.y_at(ms), &show_millis(ms));
    }
    let step = round_step(widest / 6.0);
    for x in (0..=(widest / step) as u32).map(|tick| rounded(f64::from(tick) * step)) {
        shapes += &label(x_at(x), BOTTOM + 16.0, "middle", &format!("{x}{unit}"));
    }
    if let Some(rate) = knee {
        let (x, above) = (x_at(rate), TOP - 6.0);
        shapes += &format!(
            "<line class=\"limit\" x1=\"{x:.1}\" x2=\"{x:.1}\" y1=\"{TOP}\" y2=\"{BOTTOM}\"/>\
             <text class=\"limit\" x=\"{x:.1}\" y=\"{above}\" text-anchor=\"middle\">\
             knee: {rate}{unit}</text>"
        );
    }
    for name in ["p99", "p50"] {
        let place = |point: &LatencyPoint| {
            let ms = if name == "p50" { point.p50 } else { point.p99 };
            ms.map(|ms| (x_at(point.x), axis.y_at(ms)))
        };
        shapes += &series(
            name,
            &points
                .iter()
                .map(|point| (point, place(point)))
                .collect::<Vec<_>>(),
        );
    }
    let mut legend = "<i class=\"p50\"></i>p50<i class=\"p99\"></i>p99".to_owned();
    if points.iter().any(|point| point.is_past_limit) {
        legend += "<i class=\"failed\"></i>did not hold";
    } else if points.iter().any(LatencyPoint::is_bad) {
        legend += "<i class=\"failed\"></i>failed calls";
    }
    figure(&format!("{title}, log scale"), &legend, &shapes)
}

/// A plot of the calls in each bucket of latency. `bounds` are those of every plot that it is compared with.
pub fn histogram(buckets: &[(f64, u64)], bounds: &[f64]) -> String {
    let Some(most) = buckets.iter().map(|(_, calls)| *calls).max() else {
        return String::new();
    };
    let width = (RIGHT - LEFT) / bounds.len().max(6) as f64;
    let mut shapes = grid_line(BOTTOM, "0");
    for (index, bound) in bounds.iter().enumerate() {
        let x = LEFT + width * index as f64;
        let (bar, middle) = (width - 2.0, x + width / 2.0 - 1.0);
        if let Some((_, calls)) = buckets
            .iter()
            .find(|(own, calls)| own == bound && *calls > 0)
        {
            // Anything above zero is visible.
            let height = ((BOTTOM - TOP) * *calls as f64 / most as f64).ceil();
            let y = BOTTOM - height;
            shapes +=
                &format!("<rect x=\"{x:.1}\" y=\"{y}\" width=\"{bar:.1}\" height=\"{height}\"/>");
            shapes += &label(middle, y - 4.0, "middle", &calls.to_string());
        }
        if index % bounds.len().div_ceil(7) == 0 {
            shapes += &label(
                middle,
                BOTTOM + 16.0,
                "middle",
                &format!("≤ {}", show_millis(*bound)),
            );
        }
    }
    figure("Answered calls by latency, log scale", "", &shapes)
}
