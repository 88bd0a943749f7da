//! The page's plots, as SVG. Only numbers and our own words go into them.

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

/// A plot of p50 and p99. Latency is on a log scale, since an overload multiplies it.
pub fn latency(title: &str, unit: &str, points: &[LatencyPoint], knee: Option<f64>) -> String {
    let power = |ms: f64| ms.max(0.1).log10();
    let powers = || {
        points
            .iter()
            .flat_map(|point| [point.p50, point.p99])
            .flatten()
            .map(power)
    };
    let Some(lowest) = powers().reduce(f64::min).map(f64::floor) else {
        return String::new();
    };
    let highest = powers().fold(lowest + 1.0, f64::max).ceil();
    let widest = points.iter().map(|point| point.x).fold(0.001, f64::max);
    let x_at = |x: f64| LEFT + (RIGHT - LEFT) * x / widest;
    let y_at = |ms: f64| BOTTOM - (BOTTOM - TOP) * (power(ms) - lowest) / (highest - lowest);

    let mut shapes = String::new();
    for ms in (lowest as i32..=highest as i32).map(|power| 10_f64.powi(power)) {
        shapes += &grid_line(y_at(ms), &show_millis(ms));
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
        let (mut line, mut dots) = (String::new(), String::new());
        for point in points {
            let Some(ms) = (if name == "p50" { point.p50 } else { point.p99 }) else {
                continue;
            };
            let (x, y) = (x_at(point.x), y_at(ms));
            let tip = format!("{name} {} at {}{unit}", show_millis(ms), rounded(point.x));
            line += &format!("{x:.1},{y:.1} ");
            dots += &format!(
                "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"2.5\"><title>{tip}</title></circle>"
            );
        }
        shapes += &format!("<g class=\"{name}\"><polyline points=\"{line}\"/>{dots}</g>");
    }
    figure(
        title,
        "<i class=\"p50\"></i>p50<i class=\"p99\"></i>p99",
        &shapes,
    )
}

/// A plot of the calls in each bucket of latency.
pub fn histogram(buckets: &[(f64, u64)]) -> String {
    let Some(most) = buckets.iter().map(|(_, calls)| *calls).max() else {
        return String::new();
    };
    let width = (RIGHT - LEFT) / buckets.len().max(6) as f64;
    let mut shapes = grid_line(BOTTOM, "0") + &grid_line(TOP, &most.to_string());
    for (index, (bound, calls)) in buckets.iter().enumerate() {
        // Anything above zero is visible.
        let height = ((BOTTOM - TOP) * *calls as f64 / most.max(1) as f64).ceil();
        let (x, y, bar) = (LEFT + width * index as f64, BOTTOM - height, width - 2.0);
        let bound = format!("≤ {}", show_millis(*bound));
        shapes += &format!(
            "<rect x=\"{x:.1}\" y=\"{y}\" width=\"{bar:.1}\" height=\"{height}\">\
             <title>{calls} in {bound}</title></rect>"
        );
        if index % buckets.len().div_ceil(7) == 0 {
            shapes += &label(x + bar / 2.0, BOTTOM + 16.0, "middle", &bound);
        }
    }
    figure("Calls by latency", "", &shapes)
}
