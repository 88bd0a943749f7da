//! The apiserver's checks on a ConversionReview's `response`.

use std::borrow::Cow;

use super::SentReview;
use super::envelope::{Envelope, Status};
use super::go_json::RawJson;
use super::verdict::{Draft, Stop};
use crate::record::{Cause, Detail, Note, Outcome};
use crate::util::text::{capped, counted, lossy};

pub fn judge(
    sent: &SentReview<'_>,
    envelope: &Envelope<'_>,
    draft: &mut Draft,
) -> Result<Outcome, Stop> {
    let (mut uid, mut result, mut converted) = (Cow::from(""), Status::default(), RawJson::NULL);
    for response in &envelope.responses {
        response.each_member(|key, value| match key {
            "uid" if !value.is_null() => uid = value.string().unwrap_or_default(),
            "result" => result.merge(value),
            "convertedObjects" => converted = value,
            _ => {}
        });
    }
    draft.code = result.code;
    draft.text.message = result.text().map(Into::into);

    envelope.require_type()?;
    envelope.require_response()?;
    envelope.require_uid(sent.review.request.uid.as_deref(), &uid)?;
    let failed = |detail: Detail| Stop::from(Cause::ConversionFailed.quoting(detail));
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
            "the objects' names were not compared: the request did not fit in --check-memory"
                .into(),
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
    draft.changes = problem.is_none().then(|| converted.text().to_owned());
    problem.map_or(Ok(Outcome::Converted), |problem| Err(failed(problem)))
}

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
    let changed = fields.into_iter().find_map(|(key, (before, after))| {
        let (before, after) = (text(before, key), text(after, key));
        (before != after)
            .then(|| Detail::from(format!("changed its {key} from {before:?} to ")).quoted(after))
    });
    changed.or_else(|| {
        ["labels", "annotations"].into_iter().find_map(|key| {
            let map = metadata.1.get(key);
            let mut all_text = map.is_null() || map.is_object();
            map.each_member(|_, value| all_text &= value.is_string());
            (!all_text).then(|| format!("has {key} that are not a map of strings").into())
        })
    })
}
