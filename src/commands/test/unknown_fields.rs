//! `keeps_unknown_fields`: a mutator that decodes into old types, and writes them back, strips the rest.

use serde_json::Value;

use super::client::{Caller, Reply};
use super::checks::{Finding, Skip};
use super::newer_fields::{Field, fields_for};
use super::unusual_objects::no_object;
use super::variants::{OBJECT, has_object, with_object};
use crate::record::{Cause, Outcome};
use crate::util::json::Fields;
use crate::util::text::{counted, some_of};

/// A review with some fields planted, and its reply.
struct Trial<'f> {
    planted: Vec<(&'f Field, String)>,
    review: Value,
    reply: Reply,
}

impl<'f> Trial<'f> {
    async fn of(caller: &Caller<'_>, base: &Value, fields: &'f [Field]) -> Self {
        let mut object = base.at(OBJECT).clone();
        let planted = fields
            .iter()
            .filter_map(|field| Some((field, field.plant(&mut object)?)));
        let planted = planted.collect();
        let review = with_object(base, object);
        let reply = caller.ask(&review).await;
        Self {
            planted,
            review,
            reply,
        }
    }

    fn lost(&self) -> impl Iterator<Item = &(&'f Field, String)> {
        (self.planted.iter()).filter(|(field, _)| field.is_lost_in(&self.reply.object))
    }
}

pub fn cannot_patch(caller: &Caller<'_>, base: &Value) -> Option<Finding> {
    if caller.is_validating() {
        return Some(Skip::NotApplicable.because("a validating webhook changes nothing"));
    }
    (!has_object(base)).then(no_object)
}

pub fn no_patch() -> Finding {
    Skip::NotApplicable.because(
        "it returned no patch; if it mutates, give an object that it changes with --review",
    )
}

pub async fn keeps_them(caller: &Caller<'_>, base: &Value, plain: &Reply) -> Finding {
    if let Some(skipped) = cannot_patch(caller, base) {
        return skipped;
    }
    if !plain.is_admitted() {
        return super::denied(caller, plain);
    }
    let fields = fields_for(base.at(OBJECT));
    let together = Trial::of(caller, base, &fields).await;
    if together.reply.is_admitted() {
        return judge(caller, base, &[together], fields.len()).await;
    }
    // A policy may forbid some of them, which must not hide the others.
    let mut admitted = Vec::new();
    for field in &fields {
        let alone = Trial::of(caller, base, std::slice::from_ref(field)).await;
        if alone.reply.is_admitted() {
            admitted.push(alone);
        } else if let (Some(cause), Some((_, pointer))) = (alone.reply.cause, alone.planted.first())
        {
            let mut without_it = base.at(OBJECT).clone();
            field.prepare(&mut without_it);
            let what = format!("an object with the unknown field {pointer}");
            if caller
                .ask(&with_object(base, without_it))
                .await
                .is_answered()
            {
                return caller.unanswered(&what, &alone.review, &alone.reply);
            } else if cause == Cause::Timeout {
                break;
            }
        }
    }
    if admitted.is_empty() {
        let why = format!(
            "an object with newer fields {}",
            caller.describe(&together.reply)
        );
        let skip = if together.reply.is_answered() {
            Skip::Denied
        } else {
            Skip::Unanswered
        };
        return skip.because(why);
    }
    judge(caller, base, &admitted, fields.len()).await
}

async fn judge(
    caller: &Caller<'_>,
    base: &Value,
    admitted: &[Trial<'_>],
    planted: usize,
) -> Finding {
    let mut lost = Vec::new();
    for trial in admitted {
        lost.extend(
            trial
                .lost()
                .map(|(field, pointer)| (*field, pointer.as_str(), trial)),
        );
    }
    lost.sort_by_key(|(field, ..)| field.is_invented());
    let pointers: Vec<_> = lost.iter().map(|(_, pointer, _)| *pointer).collect();
    let named = some_of(&pointers, 6);
    if let Some((field, _, trial)) = lost.iter().find(|(field, ..)| field.is_never_unwanted()) {
        let alone = Trial::of(caller, base, std::slice::from_ref(*field)).await;
        let smallest = if alone.lost().next().is_some() {
            &alone.review
        } else {
            &trial.review
        };
        return Finding::fail(
            "field_removed",
            format!("its patch removes {named}"),
            smallest,
        );
    }
    if admitted
        .iter()
        .all(|trial| trial.reply.outcome != Outcome::Patched)
    {
        return no_patch();
    }
    let tried: usize = admitted.iter().map(|trial| trial.planted.len()).sum();
    let mut evidence = if lost.is_empty() {
        format!(
            "its patch dropped none of {}",
            counted(tried, "newer or invented field")
        )
    } else {
        format!("it keeps invented fields, so it is taken to remove {named} on purpose")
    };
    if tried < planted {
        evidence += &format!("; it did not admit {} more", planted - tried);
    }
    Finding::Pass(evidence)
}
