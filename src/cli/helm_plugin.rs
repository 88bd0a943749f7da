//! `webhook-tap helm-plugin`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::commands::inject::helm_plugin::{self, NAME, SCRIPT};

#[derive(clap::Args)]
pub struct Args {
    /// Write it here, for `helm plugin install` or for Helm 3 [default: among Helm 4's own plugins]
    folder: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let next = match &args.folder {
        Some(folder) => format!(
            "give Helm 3 --post-renderer {}, or `helm plugin install` it and give Helm 4",
            folder.join(SCRIPT).display()
        ),
        None => "give Helm 4".into(),
    };
    let folder = args.folder.map_or_else(helm_plugin::default_folder, Ok)?;
    helm_plugin::write(&folder)?;
    tracing::info!(
        "wrote the plugin to {}; {next} --post-renderer {NAME}, and each flag of `inject` as in \
         --post-renderer-args=--image=REF",
        folder.display()
    );
    Ok(ExitCode::SUCCESS)
}
