//! The apiserver's checks on an AdmissionReview's `response`, in its order.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};

use super::envelope::{Envelope, Status};
use super::go_json::Json;
use super::patch::{self, Unapplied};
use super::verdict::{Draft, MAX_PATCH_STEPS, MAX_WARNINGS, Stop};
use super::{Question, ReviewType, denial};
use crate::record::gate::WebhookText;
use crate::record::{Cause, Detail, Failure, Note, Outcome, Version, WebhookType};
use crate::util::text::lossy;

/// Go demands padding, but not that the unused bits are zero.
const GO_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);

#[derive(Default)]
struct Response<'a> {
    uid: Cow<'a, str>,
    allowed: Option<bool>,
    miscased_allowed: Option<String>,
    status: Status<'a>,
    warnings: Vec<WebhookText>,
    patch: Vec<u8>,
    patch_type: Option<Cow<'a, str>>,
    bad_patch: Option<&'static str>,
}

impl<'a> Response<'a> {
    /// As in Go, null leaves a string or a boolean alone and clears everything else.
    fn merge(&mut self, object: Json<'a>) {
        object.each_member(|key, value| match key {
            "uid" if !value.is_null() => self.uid = value.string().unwrap_or_default(),
            "allowed" => self.allowed = value.literal().or(self.allowed),
            "status" if value.is_null() => self.status = Status::default(),
            "status" => self.status.merge(value),
            "patchType" => self.patch_type = value.string(),
            "patch" => match go_bytes(value) {
                Ok(patch) => self.patch = patch,
                Err(problem) => self.bad_patch = Some(problem),
            },
            "warnings" => {
                self.warnings.clear();
                value.each_item(|warning| {
                    if self.warnings.len() < MAX_WARNINGS {
                        self.warnings
                            .extend(warning.string().map(WebhookText::from));
                    }
                });
            }
            _ if key.eq_ignore_ascii_case("allowed") => {
                self.miscased_allowed = Some(key.to_owned())
            }
            _ => {}
        });
    }

    fn check_patch_fields(&self, mutating: bool) -> Result<(), Stop> {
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

/// A Go `[]byte`: base64 that may be broken into lines, or an array of byte values.
fn go_bytes(value: Json<'_>) -> Result<Vec<u8>, &'static str> {
    if let Some(text) = value.string() {
        let joined = text.replace(['\r', '\n'], "");
        return GO_BASE64
            .decode(joined)
            .map_err(|_| "the patch is not standard base64 with padding");
    }
    let mut bytes = (value.is_array() || value.is_null()).then(Vec::new);
    value.each_item(
        |item| match (item.literal().or(item.is_null().then_some(0)), &mut bytes) {
            (Some(byte), Some(bytes)) => bytes.push(byte),
            _ => bytes = None,
        },
    );
    bytes.ok_or("the patch is bare JSON, where base64 text is needed")
}

pub fn judge(
    question: &Question<'_>,
    sent: ReviewType,
    envelope: &Envelope<'_>,
    draft: &mut Draft,
) -> Result<Outcome, Stop> {
    let mut response = Response::default();
    envelope
        .responses
        .iter()
        .for_each(|object| response.merge(*object));
    draft.code = response.status.code;
    draft.said.message = response.status.text().map(Into::into);
    draft.said.warnings = std::mem::take(&mut response.warnings);

    let mutating = question.webhook_type != Some(WebhookType::Validating);
    let checks = || {
        if let Some(problem) = response.bad_patch {
            return Err(Cause::InvalidPatch.because(problem).into());
        }
        envelope.require_response()?;
        envelope.require_uid(question.review.request.uid.as_deref(), &response.uid)?;
        envelope.require_type()?;
        if sent.beta {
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
            let patch_type = response.patch_type.as_deref().filter(|_| !sent.beta);
            judge_patch(question, &response.patch, patch_type, draft)
        }
        Some(true) => Ok(Outcome::Allowed),
        stated => {
            if let Some((note, why)) = denial::doubt(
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

fn undecodable(why: &str, draft: &mut Draft) -> Failure {
    draft.notes.push(Note::UndecodablePatch);
    Cause::InvalidPatch.because(format!(
        "{why}; failurePolicy Ignore covers this only from Kubernetes {}",
        Version::IGNORES_UNDECODABLE_PATCHES
    ))
}

fn judge_patch(
    question: &Question<'_>,
    patch: &[u8],
    patch_type: Option<&str>,
    draft: &mut Draft,
) -> Result<Outcome, Stop> {
    let text = lossy(patch);
    let patch = patch::Patch::parse(&text).map_err(|why| undecodable(&why, draft))?;
    draft.changes = Some(text.to_string());
    draft.said.patch = patch.steps(MAX_PATCH_STEPS);
    if draft.said.patch.is_empty() {
        return Ok(Outcome::Allowed);
    }
    if !question.review.has_object {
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
    let body = question.body.map(lossy);
    let applied = match body.as_deref().map(Json::parse) {
        None => Err(Unapplied::NotChecked(
            "the request did not fit in --check-memory",
        )),
        Some(Err(_)) => Err(Unapplied::NotChecked("the request is not valid JSON")),
        Some(Ok(review)) => patch.apply(review.get("request").get("object")).map(drop),
    };
    match applied {
        Ok(()) => {}
        Err(Unapplied::Fails(why)) => return Err(Cause::PatchDoesNotApply.quoting(why).into()),
        Err(Unapplied::NotChecked(why)) => draft.note(
            Note::PatchNotChecked,
            format!("the patch was not tried on the object: {why}"),
        ),
    }
    Ok(Outcome::Patched)
}
