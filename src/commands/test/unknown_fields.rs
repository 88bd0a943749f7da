//! `keeps_unknown_fields`: a mutator that decodes into old types and writes them back strips the
//! fields that they lack.

use serde_json::Value;

use super::checks::{CheckOutcome, SkipReason};
use super::client::{CallResult, TestClient};
use super::newer_fields::{NewerField, fields_for};
use super::unusual_objects::no_object;
use super::variants::{OBJECT, has_object, with_object};
use crate::admission::is_built_in;
use crate::record::{Cause, Outcome};
use crate::util::json::Fields;
use crate::util::json_pointer::JsonPointer;
use crate::util::text::{counted, some_of};

/// A review with some newer fields planted in it, and what became of it.
struct PlantedReview<'f> {
    planted: Vec<(&'f NewerField, JsonPointer)>,
    review: Value,
    reply: CallResult,
}

impl<'f> PlantedReview<'f> {
    async fn of(client: &TestClient<'_>, base: &Value, fields: &'f [NewerField]) -> Self {
        let mut object = base.at(OBJECT).clone();
        let planted = fields
            .iter()
            .filter_map(|field| Some((field, field.plant(&mut object)?)));
        let planted = planted.collect();
        let review = with_object(base, object);
        let reply = client.send(&review).await;
        Self {
            planted,
            review,
            reply,
        }
    }

    fn lost(&self) -> impl Iterator<Item = &(&'f NewerField, JsonPointer)> {
        (self.planted.iter()).filter(|(field, _)| field.is_lost_in(&self.reply.object))
    }
}

/// The reason to skip a check of patches, if this webhook or review can have none.
pub fn cannot_patch(client: &TestClient<'_>, base: &Value) -> Option<CheckOutcome> {
    if client.is_validating() {
        return Some(SkipReason::NotApplicable.because("a validating webhook changes nothing"));
    }
    (!has_object(base)).then(no_object)
}

/// The reason to skip a check of patches when the webhook returned none.
pub fn no_patch() -> CheckOutcome {
    SkipReason::NotApplicable.because(
        "it returned no patch; if it mutates, give an object that it changes with --review",
    )
}

/// Runs the check.
pub async fn keeps_them(client: &TestClient<'_>, base: &Value, plain: &CallResult) -> CheckOutcome {
    if let Some(skipped) = cannot_patch(client, base) {
        return skipped;
    }
    if !plain.is_admitted() {
        return super::denied(client, plain);
    }
    let mut fields = fields_for(base.at(OBJECT));
    fields.retain(|field| {
        let pointer = field.plant(&mut base.at(OBJECT).clone());
        pointer.is_some_and(|pointer| client.schemas.keeps(base, &pointer))
    });
    if fields.is_empty() {
        return SkipReason::NotApplicable.because(match client.webhook() {
            Some(_) => "the apiserver prunes what its CRD's schema lacks, so no unknown field is known to reach it",
            None => "only its CRD says which fields reach it; test it by its name in a cluster",
        });
    }
    let together = PlantedReview::of(client, base, &fields).await;
    if together.reply.is_admitted() {
        return judge(client, base, &[together], fields.len()).await;
    }
    // A policy may forbid some of them, which must not hide the others.
    let mut admitted = Vec::new();
    for field in &fields {
        let alone = PlantedReview::of(client, base, std::slice::from_ref(field)).await;
        if alone.reply.is_admitted() {
            admitted.push(alone);
        } else if let (Some(cause), Some((_, pointer))) = (alone.reply.cause, alone.planted.first())
        {
            let mut without_it = base.at(OBJECT).clone();
            field.prepare(&mut without_it);
            let what = format!("an object with the unknown field {pointer}");
            if client
                .send(&with_object(base, without_it))
                .await
                .is_answered()
            {
                return client.unanswered(&what, &alone.review, &alone.reply);
            } else if cause == Cause::Timeout {
                break;
            }
        }
    }
    if admitted.is_empty() {
        let why = format!(
            "an object with newer fields {}",
            client.describe(&together.reply)
        );
        let skip = if together.reply.is_answered() {
            SkipReason::Denied
        } else {
            SkipReason::Unanswered
        };
        return skip.because(why);
    }
    judge(client, base, &admitted, fields.len()).await
}

/// Decides from the reviews that were admitted. `planted` is the number of fields that were tried.
async fn judge(
    client: &TestClient<'_>,
    base: &Value,
    admitted: &[PlantedReview<'_>],
    planted: usize,
) -> CheckOutcome {
    let mut lost = Vec::new();
    for sent in admitted {
        lost.extend(
            sent.lost()
                .map(|(field, pointer)| (*field, pointer.as_str(), sent)),
        );
    }
    lost.sort_by_key(|(field, ..)| field.is_invented());
    let pointers: Vec<_> = lost.iter().map(|(_, pointer, _)| *pointer).collect();
    let named = some_of(&pointers, 6);
    // Types that know every field of today's releases do no harm in any cluster yet.
    let has_real_fields = admitted
        .iter()
        .flat_map(|sent| &sent.planted)
        .any(|(field, _)| !field.is_invented());
    let is_custom = !is_built_in(
        base.text("/request/kind/group"),
        base.text("/request/kind/kind"),
    );
    if has_real_fields && !is_custom && lost.first().is_some_and(|(field, ..)| field.is_invented())
    {
        return CheckOutcome::Pass(format!(
            "it keeps today's fields, but will drop those of a later release: {named}"
        ));
    }
    if let Some((field, _, sent)) = lost.iter().find(|(field, ..)| field.is_never_unwanted()) {
        let alone = PlantedReview::of(client, base, std::slice::from_ref(*field)).await;
        let smallest = if alone.lost().next().is_some() {
            &alone.review
        } else {
            &sent.review
        };
        return CheckOutcome::fail(
            "field_removed",
            format!("its patch removes {named}"),
            smallest,
        );
    }
    if admitted
        .iter()
        .all(|sent| sent.reply.outcome != Outcome::Patched)
    {
        return no_patch();
    }
    let tried: usize = admitted.iter().map(|sent| sent.planted.len()).sum();
    let mut evidence = if lost.is_empty() {
        format!(
            "its patch dropped none of {}",
            counted(tried, "newer or invented field")
        )
    } else if !admitted
        .iter()
        .flat_map(|sent| &sent.planted)
        .any(|(field, _)| field.is_invented())
    {
        format!("it removes {named}, which may be on purpose")
    } else {
        format!("it keeps invented fields, so it is taken to remove {named} on purpose")
    };
    if tried < planted {
        evidence += &format!("; it did not admit {} more", planted - tried);
    }
    CheckOutcome::Pass(evidence)
}
