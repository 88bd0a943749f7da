//! The apiserver's checks on an AdmissionReview's `response`, in its order.

use std::borrow::Cow;

use super::decode::{DecodedAnswer, ResultStatus};
use super::go_json::{JsonCursor, RawJson};
use super::go_type::go_bytes;
use super::patch::{JsonPatch, NOT_JSON, PatchError, WrongType};
use super::verdict::{JudgeError, MAX_WARNINGS, VerdictDraft};
use super::{ReviewType, SentReview, denial};
use crate::record::text_filter::WebhookText;
use crate::record::{Cause, Detail, Failure, KubeVersion, Note, Outcome, WebhookType};
use crate::util::text::lossy;

/// The fields of `response`, as Go decodes them.
#[derive(Default)]
struct AdmissionResponse<'a> {
    uid: Cow<'a, str>,
    allowed: Option<bool>,
    /// A key such as `Allowed`, which Go does not read.
    miscased_allowed: Option<String>,
    status: ResultStatus<'a>,
    warnings: Vec<WebhookText>,
    patch: Vec<u8>,
    patch_type: Option<Cow<'a, str>>,
    /// Why `patch` could not be decoded.
    bad_patch: Option<&'static str>,
}

impl<'a> AdmissionResponse<'a> {
    /// Reads one `response` object over the earlier ones. As in Go, null leaves a string or a
    /// boolean alone and clears everything else.
    fn merge(&mut self, object: RawJson<'a>) {
        object.each_member(|key, value| match key {
            "uid" if !value.is_null() => self.uid = value.string().unwrap_or_default(),
            "allowed" => self.allowed = value.literal().or(self.allowed),
            "status" if value.is_null() => self.status = ResultStatus::default(),
            "status" => self.status.merge(value),
            "patchType" => self.patch_type = value.string(),
            "patch" => match go_bytes(value) {
                Some(patch) => self.patch = patch,
                None if value.is_string() => {
                    self.bad_patch = Some("the patch is not standard base64 with padding");
                }
                None => {
                    self.bad_patch = Some("the patch is bare JSON, where base64 text is needed");
                }
            },
            "warnings" => {
                let texts = value.items().filter_map(RawJson::string);
                self.warnings = texts.take(MAX_WARNINGS).map(Into::into).collect();
            }
            _ if key.eq_ignore_ascii_case("allowed") => {
                self.miscased_allowed = Some(key.to_owned())
            }
            _ => {}
        });
    }

    /// The rules of v1 for `patch` and `patchType`.
    fn check_patch_fields(&self, mutating: bool) -> Result<(), JudgeError> {
        let problem = match (!self.patch.is_empty(), self.patch_type.as_deref()) {
            (false, None) => return Ok(()),
            (true, _) if !mutating => "a validating webhook returned a patch",
            _ if !mutating => "a validating webhook returned a patchType",
            (true, None) => "the answer has a patch but no patchType",
            (false, Some(_)) => "the answer has a patchType but no patch",
            (true, Some("")) => "the answer's patchType is empty",
            (true, Some(_)) => return Ok(()),
        };
        Err(Cause::InvalidPatch.because(problem).into())
    }
}

/// Judges the response to an AdmissionReview.
pub fn judge(
    sent: &SentReview<'_>,
    review_type: ReviewType,
    decoded: &DecodedAnswer<'_>,
    draft: &mut VerdictDraft,
) -> Result<Outcome, JudgeError> {
    let mut response = AdmissionResponse::default();
    for object in &decoded.responses {
        response.merge(*object);
    }
    draft.code = response.status.code;
    draft.text.message = response.status.text().map(Into::into);
    draft.text.warnings = std::mem::take(&mut response.warnings);

    let mutating = sent.webhook_type != Some(WebhookType::Validating);
    let checks = || {
        if let Some(problem) = response.bad_patch {
            return Err(Cause::InvalidPatch.because(problem).into());
        }
        decoded.require_response()?;
        decoded.require_uid(sent.review.request.uid.as_deref(), &response.uid)?;
        decoded.require_type()?;
        if review_type.beta {
            Ok(())
        } else {
            response.check_patch_fields(mutating)
        }
    };
    checks().inspect_err(|_| {
        if response.allowed == Some(false) {
            draft.notes.push(Note::DiscardedDenial);
        }
    })?;

    match response.allowed {
        Some(true) if mutating && !response.patch.is_empty() => {
            // v1beta1 takes any patch for a JSON Patch.
            let patch_type = if review_type.beta {
                None
            } else {
                response.patch_type.as_deref()
            };
            judge_patch(sent, &response.patch, patch_type, draft)
        }
        Some(true) => Ok(Outcome::Allowed),
        stated => {
            if let Some((note, why)) = denial::accident_note(
                stated.is_some(),
                response.miscased_allowed.as_deref(),
                &response.status,
            ) {
                draft.note(note, why);
            }
            Ok(Outcome::Denied)
        }
    }
}

/// The failure for a patch that is not a list of operations.
fn undecodable(why: &str, draft: &mut VerdictDraft) -> Failure {
    draft.notes.push(Note::UndecodablePatch);
    Cause::InvalidPatch.because(format!(
        "{why}; failurePolicy Ignore covers this only from Kubernetes {}",
        KubeVersion::IGNORES_UNDECODABLE_PATCHES
    ))
}

fn judge_patch(
    sent: &SentReview<'_>,
    patch: &[u8],
    patch_type: Option<&str>,
    draft: &mut VerdictDraft,
) -> Result<Outcome, JudgeError> {
    let text = lossy(patch);
    let patch = JsonPatch::parse(&text).map_err(|why| undecodable(&why, draft))?;
    draft.changes = Some(text.to_string());
    draft.text.patch = patch.steps();
    if draft.text.patch.is_empty() {
        return Ok(Outcome::Allowed);
    }
    if !sent.review.has_object {
        return Err(Cause::PatchDoesNotApply
            .because("the webhook returned a patch, but this operation has no object to change")
            .into());
    }
    if let Some(other) = patch_type.filter(|name| *name != "JSONPatch") {
        let detail = Detail::from("the patchType is ")
            .quoted(other)
            .then(", and only \"JSONPatch\" is supported");
        return Err(Cause::InvalidPatch.quoting(detail).into());
    }
    match try_patch(sent, &patch) {
        Ok(None) => {}
        Ok(Some(WrongType::MetadataDropped(why))) => draft.note(Note::MetadataDropped, why),
        Ok(Some(WrongType::Rejected(why))) | Err(PatchError::Fails(why)) => {
            return Err(Cause::PatchDoesNotApply.quoting(why).into());
        }
        Err(PatchError::NotChecked(why)) => draft.note(
            Note::PatchNotChecked,
            format!("the patch was not tried on the object: {why}"),
        ),
    }
    Ok(Outcome::Patched)
}

/// Applies the patch to the request's object and decodes the result, as the apiserver will.
fn try_patch(
    sent: &SentReview<'_>,
    patch: &JsonPatch<'_>,
) -> Result<Option<WrongType>, PatchError> {
    let too_large = PatchError::NotChecked("the request did not fit in --check-memory");
    let body = sent.body.ok_or(too_large)?;
    let try_on = |object: JsonCursor<'_>| -> Result<_, PatchError> {
        let patched = patch.apply(object.clone())?;
        Ok(patch.wrong_type(&sent.review.request, &object, &patched))
    };
    // The apiserver writes valid JSON, so all of it is read only before a patch is blamed.
    let from_object = sent.review.object_at.and_then(|at| body.get(at..));
    if from_object.is_some_and(|rest| matches!(try_on(JsonCursor(&lossy(rest))), Ok(None))) {
        return Ok(None);
    }
    let text = lossy(body);
    let request = RawJson::parse(&text).map_err(|_| NOT_JSON)?.get("request");
    try_on(request.get("object").cursor())
}
