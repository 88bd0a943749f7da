//! `webhook-tap test`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::flags::TargetFlags;
use crate::commands::test;
use crate::commands::test::junit;
use crate::commands::test::text::{count, text};
use crate::commands::test::{Check, Checked, Grade, Options, Reviews};
use crate::load::{Guards, Inputs, Where};
use crate::output::FileKind;
use crate::output::stdout::{Document, progress_bar};
use crate::util::json_pointer::PointerPattern;
use crate::util::text::{capped, printable_json};

/// Tells a review that we saved from the user's own. Whatever sends it gives it a new one.
const SAVED_UID: &str = "saved-by-webhook-tap-test";
const SAVED_REVIEW: FileKind = FileKind {
    name: "a review that `test` saved",
    starts_like: |start| start.contains(SAVED_UID),
};
/// Only a saved review is whole.
const LONGEST_STRING: usize = 200;

#[derive(clap::Args)]
#[command(mut_arg("no_dry_run", |flag| flag.hide(true)))]
pub struct Args {
    /// A URL, or a live webhook's name
    #[arg(value_name = "URL|WEBHOOK")]
    target: Where,
    /// Reviews, captures or plain manifests to start from [default: what the webhook's rules match, or a built-in Pod]
    #[arg(long, short = 'f', value_name = "FILE", num_args = 1..)]
    review: Vec<PathBuf>,
    /// With a URL: the version of the reviews that are made here [default: v1, if it answers that]
    #[arg(long, value_name = "VERSION", value_parser = ["v1", "v1beta1"])]
    review_version: Option<String>,
    /// Leave out this check; repeatable
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    skip: Vec<Check>,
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
    output: Document,
    #[command(flatten)]
    target_flags: TargetFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let guards = Guards::from(args.target_flags);
    ensure!(
        !guards.no_dry_run,
        "`test` sends only dry runs; leave out --no-dry-run"
    );
    let about_junit = |path: &Path| format!("--junit {}", path.display());
    if let Some(path) = &args.junit {
        junit::FILE.check(path).with_context(|| about_junit(path))?;
    }
    let inputs = Inputs::read(&args.review)?.in_namespace(guards.cluster.namespace.clone());
    let (destination, reviews) = match &args.target {
        Where::Url(target, path) => (
            guards.at_url(target, path)?,
            Reviews::for_url(&inputs, args.review_version.as_deref())?,
        ),
        Where::Webhook(selector) => {
            let (cluster, webhook) = guards.webhook(selector).await?;
            let reviews = Reviews::for_webhook(&inputs, &cluster, &webhook, &guards).await?;
            (guards.at_webhook(&cluster, &webhook).await?, reviews)
        }
    };
    let options = Options {
        skipped: args.skip,
        ignored: args.ignore,
    };
    let mut checks = test::examine(&destination, reviews, &options, &progress_bar(0)).await?;

    // The results are printed even if a file cannot be written.
    let saved = args.save.map_or(Ok(()), |folder| save(&folder, &checks));
    let shown = checks.iter_mut().filter_map(|check| check.review.as_mut());
    shown.for_each(cut_long_strings);
    let document = match args.output {
        Document::Json => {
            let document = json!({"target": destination.name, "checks": checks});
            format!(
                "{}\n",
                printable_json(&serde_json::to_string_pretty(&document)?)
            )
        }
        Document::Text => text(&checks),
    };
    args.output.print(document).await?;
    if let Some(path) = &args.junit {
        let document = junit::document(&destination.name, &checks);
        (junit::FILE.replace(path, &document)).with_context(|| about_junit(path))?;
    }
    saved?;
    Ok(match count(&checks, Grade::Fail) {
        0 => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    })
}

fn save(folder: &Path, checks: &[Checked]) -> Result<()> {
    for check in checks {
        let Some(mut review) = check.review.clone() else {
            continue;
        };
        if let Some(request) = review["request"].as_object_mut() {
            request.shift_insert(0, "uid".into(), SAVED_UID.into());
        }
        let path = folder.join(format!("{}.json", check.name));
        let about = || format!("--save {}", path.display());
        std::fs::create_dir_all(folder).with_context(about)?;
        (SAVED_REVIEW.replace(&path, &format!("{review:#}\n"))).with_context(about)?;
        tracing::info!("saved {}", path.display());
    }
    Ok(())
}

fn cut_long_strings(value: &mut Value) {
    match value {
        Value::String(text) => *text = capped(text, LONGEST_STRING),
        Value::Array(items) => items.iter_mut().for_each(cut_long_strings),
        Value::Object(members) => members.values_mut().for_each(cut_long_strings),
        _ => {}
    }
}
