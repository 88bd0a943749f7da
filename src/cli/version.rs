//! `webhook-tap version`

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::flags::default_image;
use crate::output::stdout::{Document, print};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (version, target, image) = (env!("CARGO_PKG_VERSION"), env!("TARGET"), default_image());
    let text = match args.output {
        Document::Json => {
            let document = json!({"version": version, "target": target, "image": image});
            format!("{document:#}\n")
        }
        Document::Text => {
            let image = image.as_deref().unwrap_or("none");
            format!("webhook-tap {version}\ntarget: {target}\nimage: {image}\n")
        }
    };
    print(text).await?;
    Ok(ExitCode::SUCCESS)
}
