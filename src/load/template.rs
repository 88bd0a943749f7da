//! A review that is ready to be sent many times.

use anyhow::{Context, Result};
use bytes::Bytes;
use serde_json::{Value, json};

use crate::admission::new_uid;
use crate::util::json::Fields;

/// A review that is serialised once, and gets a new uid for each call.
pub struct ReviewTemplate {
    text: Vec<u8>,
    uid_at: usize,
}

impl ReviewTemplate {
    /// An AdmissionReview is marked as a dry run or not, whichever it was before.
    pub fn new(mut review: Value, dry_run: bool) -> Result<Self> {
        let is_admission = review.kind() == "AdmissionReview";
        let request = review
            .get_mut("request")
            .filter(|request| request.is_object())
            .context("a review has no `request`")?;
        let uid = new_uid();
        request["uid"] = uid.as_str().into();
        if is_admission {
            set_dry_run(request, dry_run);
        }
        let text = review.to_string();
        Ok(Self {
            uid_at: text.find(&uid).context("the uid is not in the review")?,
            text: text.as_bytes().into(),
        })
    }

    /// A body with a new uid, and that uid.
    pub fn fresh(&self) -> (Bytes, String) {
        let mut text = self.text.clone();
        let uid = new_uid();
        text[self.uid_at..][..uid.len()].copy_from_slice(uid.as_bytes());
        (text.into(), uid)
    }
}

fn set_dry_run(request: &mut Value, dry_run: bool) {
    request["dryRun"] = dry_run.into();
    let Some(options) = request["options"].as_object_mut() else {
        return;
    };
    if dry_run {
        options.insert("dryRun".into(), json!(["All"]));
    } else {
        options.shift_remove("dryRun");
    }
}
