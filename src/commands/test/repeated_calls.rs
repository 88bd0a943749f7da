//! The checks that compare answers: `idempotent`, `deterministic` and `concurrent`.

use futures_util::future::join_all;
use serde_json::Value;

use super::client::{Caller, Reply};
use super::checks::{Finding, Skip};
use super::generated_values::{Variation, changes};
use super::unknown_fields::{cannot_patch, no_patch};
use super::variants::{OBJECT, marked, with_object};
use crate::record::Cause;
use crate::util::json::Fields;
use crate::util::json_diff::{Change, Op};
use crate::util::json_pointer::JsonPointer;

const REPEATS: usize = 16;
pub const IN_FLIGHT: usize = 8;
const ROUNDS: usize = 4;

/// `first`, and the replies to the same review again.
async fn repeated(caller: &Caller<'_>, review: &Value, first: &Reply) -> Vec<Reply> {
    let mut replies = vec![first.clone()];
    let has_hung = |replies: &[Reply]| {
        replies
            .iter()
            .any(|reply| reply.cause == Some(Cause::Timeout))
    };
    while replies.len() < REPEATS && !has_hung(&replies) {
        replies.push(caller.ask(review).await);
    }
    replies
}

fn variation(caller: &Caller<'_>, replies: &[Reply]) -> Variation {
    let results: Vec<_> = replies.iter().map(|reply| &reply.object).collect();
    Variation::among(&results, caller.ignored)
}

fn same_verdict(a: &Reply, b: &Reply) -> bool {
    (a.is_admitted(), a.is_answered()) == (b.is_admitted(), b.is_answered())
}

fn pointers<'c>(changes: impl IntoIterator<Item = &'c Change>) -> Vec<JsonPointer> {
    changes
        .into_iter()
        .map(|change| change.path.clone())
        .collect()
}

/// The check does not hold to the letter, and the webhook is not at fault.
fn only_generated(places: &str) -> Finding {
    Skip::GeneratedValues.because(format!(
        "nothing differs but what looks like a time or a random name, at {places}; if that is meant, name it with --ignore"
    ))
}

pub async fn idempotent(caller: &Caller<'_>, base: &Value, plain: &Reply) -> Finding {
    if let Some(skipped) = cannot_patch(caller, base) {
        return skipped;
    }
    if !plain.is_admitted() {
        return super::denied(caller, plain);
    }
    if plain.object == *base.at(OBJECT) {
        return no_patch();
    }
    let second = caller.ask(&with_object(base, plain.object.clone())).await;
    if !second.is_answered() {
        return caller.unanswered("its own result", base, &second);
    }
    if !second.is_admitted() {
        return Skip::Denied.because(format!("its own result {}", caller.describe(&second)));
    }
    let again = changes(&plain.object, &second.object, caller.ignored);
    if again.is_empty() {
        return Finding::Pass("sent its own result, it changed nothing more".into());
    }
    let variation = if again.iter().any(|change| change.op == Op::Replace) {
        variation(caller, &repeated(caller, base, plain).await)
    } else {
        Variation::default()
    };
    let real = pointers(again.iter().filter(|change| !variation.explains(change)));
    if real.is_empty() {
        return only_generated(&caller.places(&second, &pointers(&again)));
    }
    let evidence = format!(
        "sent its own result, it changed {}",
        caller.places(&second, &real)
    );
    Finding::fail("changed_again", evidence, base)
}

pub async fn deterministic(caller: &Caller<'_>, base: &Value, plain: &Reply) -> Finding {
    let replies = repeated(caller, base, plain).await;
    if let Some(other) = replies.iter().find(|reply| !same_verdict(reply, plain)) {
        let (one, another) = (caller.describe(plain), caller.describe(other));
        let evidence = format!("one call {one}, and another with the same review {another}");
        return Finding::fail("verdict_varies", evidence, base);
    }
    if !plain.is_answered() {
        return Skip::Unanswered.because(format!("the plain review {}", caller.describe(plain)));
    }
    let Variation {
        generated,
        unexplained,
    } = variation(caller, &replies);
    if !unexplained.is_empty() {
        let places = caller.places(plain, &unexplained);
        let evidence =
            format!("the results of {REPEATS} calls with the same review differ at {places}");
        return Finding::fail("result_varies", evidence, base);
    }
    if !generated.is_empty() {
        return only_generated(&caller.places(plain, &Vec::from_iter(generated)));
    }
    Finding::Pass(format!("{REPEATS} calls got the same result"))
}

/// A review that can be told from the others, and the reply that it gets with none in flight.
struct Marked {
    mark: String,
    review: Value,
    alone: Reply,
}

impl Marked {
    async fn new(caller: &Caller<'_>, base: &Value, is_thorough: bool) -> Self {
        let mark = format!("tap{:08x}", fastrand::u32(..));
        let review = marked(base, &mark, is_thorough);
        let alone = caller.ask(&review).await;
        Self {
            mark,
            review,
            alone,
        }
    }
}

pub async fn concurrent(caller: &Caller<'_>, base: &Value, plain: &Reply) -> Finding {
    // A policy may deny an image that it does not know.
    let is_thorough = same_verdict(&Marked::new(caller, base, true).await.alone, plain);
    let mut calls = Vec::new();
    for _ in 0..IN_FLIGHT {
        let call = Marked::new(caller, base, is_thorough).await;
        if !call.alone.is_answered() {
            let why = format!(
                "a review with another name {}",
                caller.describe(&call.alone)
            );
            return Skip::Unanswered.because(why);
        }
        calls.push(call);
    }
    let names_another = |own: &Marked, reply: &Reply| {
        (calls.iter()).any(|other| other.mark != own.mark && reply.mentions(&other.mark))
    };
    // What differs even one call at a time says nothing about calls in flight together.
    let keeps_state = calls.iter().any(|call| names_another(call, &call.alone));
    let repeats = repeated(caller, &calls[0].review, &calls[0].alone).await;
    let variation = variation(caller, &repeats);
    let is_steady = !keeps_state
        && variation.unexplained.is_empty()
        && repeats
            .iter()
            .all(|reply| same_verdict(reply, &calls[0].alone));
    let mix_up = |call: &Marked, reply: &Reply| {
        if !keeps_state && names_another(call, reply) {
            return Some("got an answer that was made from another's object".to_owned());
        }
        if reply.cause == Some(Cause::UidMismatch) {
            return Some(caller.describe(reply));
        }
        let is_garbled = matches!(
            reply.cause,
            Some(Cause::UndecodableReview | Cause::InvalidPatch | Cause::PatchDoesNotApply)
        );
        if !is_steady || !(reply.is_answered() || is_garbled) {
            return None;
        }
        if !same_verdict(reply, &call.alone) {
            let (now, alone) = (caller.describe(reply), caller.describe(&call.alone));
            return Some(format!("{now}, though alone it {alone}"));
        }
        let differences = changes(&call.alone.object, &reply.object, caller.ignored);
        let real = pointers(
            differences
                .iter()
                .filter(|change| !variation.explains(change)),
        );
        (!real.is_empty()).then(|| {
            format!(
                "got another result than alone, at {}",
                caller.places(reply, &real)
            )
        })
    };
    for _ in 0..ROUNDS {
        let replies = join_all(calls.iter().map(|call| caller.ask(&call.review))).await;
        let mut pairs = calls.iter().zip(&replies);
        if let Some((call, what)) =
            pairs.find_map(|(call, reply)| Some((call, mix_up(call, reply)?)))
        {
            let evidence = format!("of {IN_FLIGHT} calls in flight together, one {what}");
            return Finding::fail("answers_mixed", evidence, &call.review);
        }
        if let Some(dropped) = replies.iter().find(|reply| !reply.is_answered()) {
            return Skip::Unanswered.because(format!(
                "of {IN_FLIGHT} calls in flight together, one {}; `bench` shows what load it takes",
                caller.describe(dropped)
            ));
        }
    }
    Finding::Pass(format!(
        "{ROUNDS} rounds of {IN_FLIGHT} calls at once each got their own answer"
    ))
}
