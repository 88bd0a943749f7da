//! `webhook-tap top`

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::flags::ClusterFlags;
use crate::commands::top::text::{Frame, Size};
use crate::commands::top::{Report, Top};
use crate::output::stdout::{Document, print};
use crate::telemetry::style_of;
use crate::util::text::printable_json;
use crate::util::units::parse_duration;
use crate::webhooks::WebhookSelector;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// How soon a terminal's new size is noticed.
const REDRAW: Duration = Duration::from_millis(250);
/// How long a report may be overdue before the last one is marked as old.
const GRACE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// [mutating/|validating/][CONFIGURATION/]NAME, or a configuration's name [default: all]
    webhook: Option<WebhookSelector>,
    /// Print one window, and end
    #[arg(long)]
    once: bool,
    /// The length of a window. Each costs every apiserver one read of its /metrics
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = interval)]
    interval: Duration,
    /// json is a document a line, unless --once is given
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
    #[command(flatten)]
    cluster: ClusterFlags,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|interval| *interval >= SHORTEST_INTERVAL)
        .ok_or_else(|| "give 100ms or more: an apiserver's metrics are megabytes long".into())
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    let start = Top::start(cluster, args.webhook, args.interval);
    if args.once {
        let report = start.await?.once().await?;
        let document = match args.output {
            Document::Json => json_line(serde_json::to_string_pretty(&report)?),
            Document::Text => plain(&report),
        };
        args.output.print(document).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    let is_screen = args.output == Document::Text && std::io::stdout().is_terminal() && !is_dumb;
    let interrupted = super::interrupted()?;
    let show = async {
        if is_screen {
            refresh(start.await?, args.interval).await
        } else {
            stream(start.await?, args.output).await
        }
    };
    tokio::select! {
        result = show => result?,
        () = interrupted => {}
    }
    Ok(ExitCode::SUCCESS)
}

fn json_line(json: String) -> String {
    format!("{}\n", printable_json(&json))
}

fn plain(report: &Report) -> String {
    let style = style_of(&std::io::stdout());
    let frame = Frame {
        report,
        style,
        size: Size {
            width: style.width.unwrap_or(Size::UNLIMITED.width),
            ..Size::UNLIMITED
        },
        stale_for: None,
    };
    frame.lines().join("\n") + "\n"
}

async fn stream(mut top: Top, output: Document) -> Result<()> {
    loop {
        let report = top.next().await;
        let text = match output {
            Document::Json => json_line(serde_json::to_string(&report)?),
            Document::Text => plain(&report) + "\n",
        };
        if !print(text).await? {
            return Ok(());
        }
    }
}

/// Sets no mode of the terminal, so that however it ends there is nothing to restore, and the last
/// table stays to be copied from.
async fn refresh(mut top: Top, interval: Duration) -> Result<()> {
    // What was on the screen moves into the scrollback.
    print("\n".repeat(screen().height) + "\x1b[HMeasuring…\n").await?;
    let (mut latest, mut drawn) = (None::<(Report, Instant)>, Vec::new());
    loop {
        let mut next = std::pin::pin!(top.next());
        let report = loop {
            if let Some((report, arrived)) = &latest {
                let frame = Frame {
                    report,
                    style: style_of(&std::io::stdout()),
                    size: screen(),
                    stale_for: Some(arrived.elapsed()).filter(|age| *age > interval + GRACE),
                };
                let lines = frame.lines();
                if lines != drawn {
                    print(format!("\x1b[H{}\x1b[K\n\x1b[J", lines.join("\x1b[K\n"))).await?;
                    drawn = lines;
                }
            }
            if let Ok(report) = tokio::time::timeout(REDRAW, &mut next).await {
                break report;
            }
        };
        latest = Some((report, Instant::now()));
    }
}

/// Without the last column and the last line, where a terminal would wrap or scroll.
fn screen() -> Size {
    let size = terminal_size::terminal_size_of(std::io::stdout());
    let (width, height) = size.map_or((80, 24), |(width, height)| (width.0, height.0));
    Size {
        width: usize::from(width).max(3) - 1,
        height: usize::from(height).max(2) - 1,
    }
}
