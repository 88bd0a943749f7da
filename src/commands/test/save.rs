//! `--save`: a file with the review of each failure, which `--review` takes.

use std::path::Path;

use anyhow::{Context, Result};

use super::TestResult;
use crate::output::FileKind;

/// The uid that tells a review that we saved from the user's own. Whatever sends the review gives
/// it a new one.
const SAVED_UID: &str = "saved-by-webhook-tap-test";
/// The only kind of existing file that is overwritten.
const SAVED_REVIEW: FileKind = FileKind {
    name: "a review that `test` saved",
    starts_like: |start| start.contains(SAVED_UID),
};

/// Writes `CHECK.json` in the folder for each check that failed.
pub fn save_reviews(folder: &Path, result: &TestResult) -> Result<()> {
    for check in &result.checks {
        let Some(mut review) = check.review.clone() else {
            continue;
        };
        if let Some(request) = review["request"].as_object_mut() {
            request.shift_insert(0, "uid".into(), SAVED_UID.into());
        }
        let path = folder.join(format!("{}.json", check.name));
        let about = || format!("--save {}", path.display());
        std::fs::create_dir_all(folder).with_context(about)?;
        SAVED_REVIEW
            .replace(&path, &format!("{review:#}\n"))
            .with_context(about)?;
        tracing::info!("saved {}", path.display());
    }
    Ok(())
}
