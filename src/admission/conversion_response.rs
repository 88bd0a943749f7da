//! The apiserver's checks on a ConversionReview's `response`.

use std::borrow::Cow;

use super::SentReview;
use super::decode::{DecodedAnswer, ResultStatus};
use super::go_json::RawJson;
use super::verdict::{JudgeError, VerdictDraft};
use crate::record::{Cause, Detail, Note, Outcome};
use crate::util::text::{capped, counted, lossy};

/// Judges the response to a ConversionReview.
pub fn judge(
    sent: &SentReview<'_>,
    decoded: &DecodedAnswer<'_>,
    draft: &mut VerdictDraft,
) -> Result<Outcome, JudgeError> {
    let mut uid = Cow::from("");
    let mut result = ResultStatus::default();
    let mut converted = RawJson::NULL;
    for response in &decoded.responses {
        response.each_member(|key, value| match key {
            "uid" if !value.is_null() => uid = value.string().unwrap_or_default(),
            "result" => result.merge(value),
            "convertedObjects" => converted = value,
            _ => {}
        });
    }
    draft.code = result.code;
    draft.text.message = result.text().map(Into::into);

    decoded.require_type()?;
    decoded.require_response()?;
    decoded.require_uid(sent.review.request.uid.as_deref(), &uid)?;
    let failed = |detail: Detail| JudgeError::from(Cause::ConversionFailed.quoting(detail));
    if result.status != "Success" {
        let detail = Detail::from("result.status is ").quoted(result.status);
        return Err(failed(detail.then(", not \"Success\"")));
    }
    let expected = sent.review.request.objects.unwrap_or(0);
    let returned = converted.items().count();
    if returned != expected {
        return Err(failed(
            format!(
                "the webhook returned {} for {expected}",
                counted(returned, "object")
            )
            .into(),
        ));
    }

    let body = sent.body.map(lossy);
    let mut originals = Vec::new();
    match body.as_deref().map(RawJson::parse) {
        Some(Ok(review)) => originals.extend(review.get("request").get("objects").items()),
        _ => draft.note(
            Note::AnswerNotChecked,
            "the objects' names were not compared: the request did not fit in --check-memory",
        ),
    }
    let wanted = sent
        .review
        .desired_api_version
        .as_deref()
        .unwrap_or_default();
    let problem = converted.items().enumerate().find_map(|(index, object)| {
        compare(object, originals.get(index).copied(), wanted)
            .map(|what| Detail::from(format!("object {index} ")).then(what))
    });
    if let Some(problem) = problem {
        return Err(failed(problem));
    }
    draft.changes = Some(converted.text().to_owned());
    Ok(Outcome::Converted)
}

/// What the apiserver would object to in one converted object, if anything.
fn compare(converted: RawJson<'_>, original: Option<RawJson<'_>>, wanted: &str) -> Option<Detail> {
    let text =
        |object: RawJson<'_>, key| capped(&object.get(key).string().unwrap_or_default(), 256);
    let version = text(converted, "apiVersion");
    if version != wanted {
        return Some(
            Detail::from("has apiVersion ")
                .quoted(version)
                .then(format!(", not {wanted:?}")),
        );
    }
    let original = original?;
    let metadata = (original.get("metadata"), converted.get("metadata"));
    let fields = [
        ("kind", (original, converted)),
        ("name", metadata),
        ("namespace", metadata),
        ("uid", metadata),
    ];
    for (key, (before, after)) in fields {
        let (before, after) = (text(before, key), text(after, key));
        if before != after {
            return Some(
                Detail::from(format!("changed its {key} from {before:?} to ")).quoted(after),
            );
        }
    }
    for key in ["labels", "annotations"] {
        let map = metadata.1.get(key);
        let is_map = map.is_null() || map.is_object();
        if !is_map || !map.members().all(|(_, value)| value.is_string()) {
            return Some(format!("has {key} that are not a map of strings").into());
        }
    }
    None
}
