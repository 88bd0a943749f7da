//! `webhook-tap test`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::flags::TargetFlags;
use crate::commands::test::{self, CheckStatus, ContractCheck, TestOptions, junit, text};
use crate::load::UrlOrWebhook;
use crate::output::ResultFormat;
use crate::util::json_pointer::PointerPattern;

#[derive(clap::Args)]
#[command(mut_arg("no_dry_run", |flag| flag.hide(true)))]
pub struct Args {
    /// A URL, or a live webhook's name
    #[arg(value_name = "URL|WEBHOOK")]
    target: UrlOrWebhook,
    /// Reviews, captures or plain manifests to start from
    /// [default: what the webhook's rules match, or a built-in Pod]
    #[arg(long, short = 'f', value_name = "FILE", num_args = 1..)]
    review: Vec<PathBuf>,
    /// With a URL: the version of the reviews that are made here [default: v1, if it answers that]
    #[arg(long, value_name = "VERSION", value_parser = ["v1", "v1beta1"])]
    review_version: Option<String>,
    /// Leave out this check; repeatable
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    skip: Vec<ContractCheck>,
    /// A place in the object whose value is meant to vary, with * for one segment; repeatable
    #[arg(long, value_name = "POINTER", value_parser = PointerPattern::from_pointer)]
    ignore: Vec<PointerPattern>,
    /// Write the review of each failure to FOLDER/CHECK.json, which --review takes
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    #[command(flatten)]
    target_flags: TargetFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let options = TestOptions {
        target: args.target,
        reviews: args.review,
        review_version: args.review_version,
        skipped: args.skip,
        ignored: args.ignore,
        junit: args.junit,
        load: args.target_flags.into(),
    };
    let mut result = test::run(&options).await?;

    // The result is printed even if a file cannot be written.
    let saved = match &args.save {
        Some(folder) => test::save_reviews(folder, &result),
        None => Ok(()),
    };
    result.shorten_reviews();
    args.output
        .emit(&result, |style| text::render(&result, style))
        .await?;
    if let Some(path) = &options.junit {
        junit::write(path, &result)?;
    }
    saved?;
    Ok(match result.count(CheckStatus::Fail) {
        0 => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    })
}
