//! `top` without `--once`: one report after another, drawn over the last or printed below it.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::text::{self, TopFrame};
use super::{TopReport, TopSampler};
use crate::output::{ResultFormat, screen, style_of};

/// How often a frame is laid out again, which is how a terminal's new size is noticed.
const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
/// How long a report may be overdue before the last one is marked as old.
const STALE_AFTER: Duration = Duration::from_secs(3);

/// Shows a report of each window, until the reader has gone.
pub async fn show_continuously(mut sampler: TopSampler, format: ResultFormat) -> Result<()> {
    if format == ResultFormat::Text && screen::is_available() {
        return draw_continuously(sampler).await;
    }
    loop {
        let report = sampler.next().await;
        let as_text = |style| text::render(&report, style) + "\n";
        if !format.emit_line(&report, as_text).await? {
            return Ok(());
        }
    }
}

async fn draw_continuously(mut sampler: TopSampler) -> Result<()> {
    let stale_after = sampler.interval + STALE_AFTER;
    let mut drawn = vec!["Measuring…".to_owned()];
    screen::scroll_away().await?;
    screen::draw(&drawn).await?;
    let mut report = sampler.next().await;
    loop {
        let arrived = Instant::now();
        let mut next = std::pin::pin!(sampler.next());
        report = loop {
            let lines = frame_lines(&report, arrived.elapsed(), stale_after);
            if lines != drawn {
                screen::draw(&lines).await?;
                drawn = lines;
            }
            if let Ok(report) = tokio::time::timeout(REDRAW_INTERVAL, &mut next).await {
                break report;
            }
        };
    }
}

fn frame_lines(report: &TopReport, age: Duration, stale_after: Duration) -> Vec<String> {
    let frame = TopFrame {
        report,
        style: style_of(&std::io::stdout()),
        size: screen::size(),
        stale_for: if age > stale_after { Some(age) } else { None },
    };
    frame.lines()
}
