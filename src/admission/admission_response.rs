//! The apiserver's checks on an AdmissionReview's `response`, in its order.

use std::borrow::Cow;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::{self, GeneralPurposeConfig};

use super::envelope::{Envelope, Status};
use super::go_json::{Cursor, RawJson};
use super::patch::{NOT_JSON, Patch, Unapplied};
use super::verdict::{Draft, MAX_WARNINGS, Stop};
use super::{ReviewType, SentReview, denial};
use crate::record::gate::WebhookText;
use crate::record::{Cause, Detail, Failure, Note, Outcome, Version, WebhookType};
use crate::util::text::lossy;

/// Go demands padding, but not that the unused bits are zero.
const GO_BASE64: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static BASE64: LazyLock<engine::Simd> = LazyLock::new(|| engine::Simd::standard(GO_BASE64));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static BASE64: LazyLock<engine::GeneralPurpose> =
    LazyLock::new(|| engine::GeneralPurpose::new(&base64::alphabet::STANDARD, GO_BASE64));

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
    fn merge(&mut self, object: RawJson<'a>) {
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
                let texts = value.items().filter_map(RawJson::string);
                self.warnings = texts.take(MAX_WARNINGS).map(Into::into).collect();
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
fn go_bytes(value: RawJson<'_>) -> Result<Vec<u8>, &'static str> {
    if let Some(text) = value.string() {
        return BASE64
            .decode(&*text)
            .or_else(|_| BASE64.decode(text.replace(['\r', '\n'], "")))
            .map_err(|_| "the patch is not standard base64 with padding");
    }
    let bytes = value
        .items()
        .map(|item| item.literal().or(item.is_null().then_some(0)));
    (value.is_array() || value.is_null())
        .then(|| bytes.collect())
        .flatten()
        .ok_or("the patch is bare JSON, where base64 text is needed")
}

pub fn judge(
    sent: &SentReview<'_>,
    review_type: ReviewType,
    envelope: &Envelope<'_>,
    draft: &mut Draft,
) -> Result<Outcome, Stop> {
    let mut response = Response::default();
    envelope
        .responses
        .iter()
        .for_each(|object| response.merge(*object));
    draft.code = response.status.code;
    draft.text.message = response.status.text().map(Into::into);
    draft.text.warnings = std::mem::take(&mut response.warnings);

    let mutating = sent.webhook_type != Some(WebhookType::Validating);
    let checks = || {
        if let Some(problem) = response.bad_patch {
            return Err(Cause::InvalidPatch.because(problem).into());
        }
        envelope.require_response()?;
        envelope.require_uid(sent.review.request.uid.as_deref(), &response.uid)?;
        envelope.require_type()?;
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
            let patch_type = response.patch_type.as_deref().filter(|_| !review_type.beta);
            judge_patch(sent, &response.patch, patch_type, draft)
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
    sent: &SentReview<'_>,
    patch: &[u8],
    patch_type: Option<&str>,
    draft: &mut Draft,
) -> Result<Outcome, Stop> {
    let text = lossy(patch);
    let patch = Patch::parse(&text).map_err(|why| undecodable(&why, draft))?;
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
        Ok(()) => {}
        Err(Unapplied::Fails(why)) => return Err(Cause::PatchDoesNotApply.quoting(why).into()),
        Err(Unapplied::NotChecked(why)) => draft.note(
            Note::PatchNotChecked,
            format!("the patch was not tried on the object: {why}"),
        ),
    }
    Ok(Outcome::Patched)
}

fn try_patch(sent: &SentReview<'_>, patch: &Patch<'_>) -> Result<(), Unapplied> {
    let too_large = Unapplied::NotChecked("the request did not fit in --check-memory");
    let body = sent.body.ok_or(too_large)?;
    // The apiserver writes valid JSON, so all of it is read only before a patch is blamed.
    let from_object = sent.review.object_at.and_then(|at| body.get(at..));
    if from_object.is_some_and(|rest| patch.apply(Cursor(&lossy(rest))).is_ok()) {
        return Ok(());
    }
    let text = lossy(body);
    let request = RawJson::parse(&text).map_err(|_| NOT_JSON)?.get("request");
    patch.apply(request.get("object").cursor()).map(drop)
}
