//! `webhook-tap demo`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::commands::demo::Demo;
use crate::telemetry::{Format, Log, Telemetry};
use crate::view::LiveView;

#[derive(clap::Args)]
pub struct Args {
    /// Go through the cases once, and exit
    #[arg(long)]
    once: bool,
    /// The records' format [default: table on a terminal, json otherwise]
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(args: Args, telemetry: &mut Telemetry) -> Result<ExitCode> {
    let interrupted = super::interrupted()?;
    let live = LiveView::on_free_port()?;
    let recorder = telemetry.recorder(
        Some(Log::stdout(args.output)?),
        Duration::from_secs(1),
        live.listeners(),
    )?;
    let demo = Demo::start(telemetry, recorder)?;
    tracing::info!(
        "a stand-in apiserver calls an unreliable webhook through the real proxy at {}",
        demo.address
    );
    if !args.once {
        tracing::info!("press Ctrl-C to stop");
    }
    tokio::select! {
        result = demo.play(args.once) => result?,
        () = interrupted => {}
    }
    demo.stop().await;
    Ok(ExitCode::SUCCESS)
}
