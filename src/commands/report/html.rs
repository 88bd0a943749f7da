//! A report as one page, which holds its JSON and the script that shows it.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::CallReport;
use crate::output::FileKind;
use crate::output::page::starts_like;
use crate::view;
use crate::view::call::RecordWithAdvice;

/// The file that `--html` names.
pub const FILE: FileKind = FileKind {
    name: "a report's page",
    starts_like: |start| starts_like(start, "report"),
};

/// The JSON in the page: that of `-o json`, and the calls that its chart opens.
#[derive(Serialize)]
struct PageData<'a> {
    #[serde(flatten)]
    report: &'a CallReport<'a>,
    examples: &'a [RecordWithAdvice<'a>],
}

pub fn page(report: &CallReport) -> serde_json::Result<String> {
    let examples = &report.examples;
    let json = serde_json::to_string(&PageData { report, examples })?;
    Ok(view::page::report(&json).html)
}

pub fn write(path: &Path, report: &CallReport) -> Result<()> {
    FILE.replace(path, &page(report)?)?;
    tracing::info!("wrote {}", path.display());
    Ok(())
}
