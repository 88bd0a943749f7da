//! `webhook-tap version`

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::flags::default_image;
use crate::output::ResultFormat;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let version = env!("CARGO_PKG_VERSION");
    let target = env!("TARGET");
    let image = default_image();
    let result = json!({"version": version, "target": target, "image": image});
    let image = image.as_deref().unwrap_or("none");
    let text = |_| format!("webhook-tap {version}\ntarget: {target}\nimage: {image}\n");
    args.output.emit(&result, text).await?;
    Ok(ExitCode::SUCCESS)
}
