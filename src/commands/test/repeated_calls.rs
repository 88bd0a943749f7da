//! The checks that compare answers: `idempotent`, `deterministic` and `concurrent`.

use futures_util::future::join_all;
use serde_json::Value;

use super::checks::{CheckOutcome, SkipReason};
use super::client::{CallResult, TestClient};
use super::generated_values::{VaryingFields, changes};
use super::unknown_fields::{cannot_patch, no_patch};
use super::variants::{OBJECT, tagged, with_object};
use crate::record::Cause;
use crate::util::json::Fields;
use crate::util::json_diff::{Op, ValueChange};
use crate::util::json_pointer::JsonPointer;

/// How often the same review is sent to see whether its result varies.
const REPEATS: usize = 16;
/// How many calls `concurrent` has in flight together.
pub const IN_FLIGHT: usize = 8;
/// How often it does so.
const ROUNDS: usize = 4;

/// `first`, and the replies to the same review again.
async fn repeated(client: &TestClient<'_>, review: &Value, first: &CallResult) -> Vec<CallResult> {
    let mut replies = vec![first.clone()];
    let has_hung = |replies: &[CallResult]| {
        replies
            .iter()
            .any(|reply| reply.cause == Some(Cause::Timeout))
    };
    while replies.len() < REPEATS && !has_hung(&replies) {
        replies.push(client.send(review).await);
    }
    replies
}

fn varying_fields(client: &TestClient<'_>, replies: &[CallResult]) -> VaryingFields {
    let results: Vec<_> = replies.iter().map(|reply| &reply.object).collect();
    VaryingFields::among(&results, client.ignored)
}

fn same_verdict(a: &CallResult, b: &CallResult) -> bool {
    (a.is_admitted(), a.is_answered()) == (b.is_admitted(), b.is_answered())
}

fn pointers<'c>(changes: impl IntoIterator<Item = &'c ValueChange>) -> Vec<JsonPointer> {
    changes
        .into_iter()
        .map(|change| change.path.clone())
        .collect()
}

/// The reason to skip a check that does not hold to the letter, where the webhook is not at fault.
fn only_generated(paths: &str) -> CheckOutcome {
    SkipReason::GeneratedValues.because(format!(
        "nothing differs but what looks like a time or a random name, at {paths}; \
         if that is meant, name it with --ignore"
    ))
}

/// `idempotent`: sent its own result, the webhook changes nothing more.
pub async fn idempotent(client: &TestClient<'_>, base: &Value, plain: &CallResult) -> CheckOutcome {
    if let Some(skipped) = cannot_patch(client, base) {
        return skipped;
    }
    if !plain.is_admitted() {
        return super::denied(client, plain);
    }
    if plain.object == *base.at(OBJECT) {
        return no_patch();
    }
    let second = client.send(&with_object(base, plain.object.clone())).await;
    if !second.is_answered() {
        return client.unanswered("its own result", base, &second);
    }
    if !second.is_admitted() {
        return SkipReason::Denied.because(format!("its own result {}", client.describe(&second)));
    }
    let again = changes(&plain.object, &second.object, client.ignored);
    if again.is_empty() {
        return CheckOutcome::Pass("sent its own result, it changed nothing more".into());
    }
    let varying = if again.iter().any(|change| change.op == Op::Replace) {
        varying_fields(client, &repeated(client, base, plain).await)
    } else {
        VaryingFields::default()
    };
    let real = pointers(again.iter().filter(|change| !varying.explains(change)));
    if real.is_empty() {
        return only_generated(&client.describe_paths(&second, &pointers(&again)));
    }
    let evidence = format!(
        "sent its own result, it changed {}",
        client.describe_paths(&second, &real)
    );
    CheckOutcome::fail("changed_again", evidence, base)
}

/// `deterministic`: the same review always gets the same verdict and result.
pub async fn deterministic(
    client: &TestClient<'_>,
    base: &Value,
    plain: &CallResult,
) -> CheckOutcome {
    let replies = repeated(client, base, plain).await;
    if let Some(other) = replies.iter().find(|reply| !same_verdict(reply, plain)) {
        let (one, another) = (client.describe(plain), client.describe(other));
        let evidence = format!("one call {one}, and another with the same review {another}");
        return CheckOutcome::fail("verdict_varies", evidence, base);
    }
    if !plain.is_answered() {
        return SkipReason::Unanswered
            .because(format!("the plain review {}", client.describe(plain)));
    }
    let VaryingFields {
        generated,
        unexplained,
    } = varying_fields(client, &replies);
    if !unexplained.is_empty() {
        let paths = client.describe_paths(plain, &unexplained);
        let evidence =
            format!("the results of {REPEATS} calls with the same review differ at {paths}");
        return CheckOutcome::fail("result_varies", evidence, base);
    }
    if !generated.is_empty() {
        return only_generated(
            &client.describe_paths(plain, &generated.into_iter().collect::<Vec<_>>()),
        );
    }
    CheckOutcome::Pass(format!("{REPEATS} calls got the same result"))
}

/// A review with a random tag that tells it from the others, and the reply that it gets with no
/// other in flight.
struct TaggedReview {
    tag: String,
    review: Value,
    alone: CallResult,
}

impl TaggedReview {
    async fn new(client: &TestClient<'_>, base: &Value, is_thorough: bool) -> Self {
        let tag = format!("tap{:08x}", fastrand::u32(..));
        let review = tagged(base, &tag, is_thorough);
        let alone = client.send(&review).await;
        Self { tag, review, alone }
    }
}

/// How the webhook behaves one call at a time. What differs even then says nothing about calls in
/// flight together.
struct SerialBaseline<'c> {
    calls: &'c [TaggedReview],
    /// Whether an answer had the tag of another call.
    keeps_state: bool,
    /// Whether the same review always got the same verdict and result, but for generated values.
    is_steady: bool,
    varying: VaryingFields,
}

impl<'c> SerialBaseline<'c> {
    async fn measure(client: &TestClient<'_>, calls: &'c [TaggedReview]) -> Self {
        let keeps_state = calls
            .iter()
            .any(|call| has_other_tag(calls, call, &call.alone));
        let first = &calls[0];
        let repeats = repeated(client, &first.review, &first.alone).await;
        let varying = varying_fields(client, &repeats);
        let is_steady = !keeps_state
            && varying.unexplained.is_empty()
            && repeats
                .iter()
                .all(|reply| same_verdict(reply, &first.alone));
        Self {
            calls,
            keeps_state,
            is_steady,
            varying,
        }
    }

    /// How the reply shows that the webhook mixed this call up with another, if it does.
    fn mix_up(
        &self,
        client: &TestClient<'_>,
        call: &TaggedReview,
        reply: &CallResult,
    ) -> Option<String> {
        if !self.keeps_state && has_other_tag(self.calls, call, reply) {
            return Some("got an answer that was made from another's object".to_owned());
        }
        if reply.cause == Some(Cause::UidMismatch) {
            return Some(client.describe(reply));
        }
        let is_garbled = matches!(
            reply.cause,
            Some(Cause::UndecodableReview | Cause::InvalidPatch | Cause::PatchDoesNotApply)
        );
        if !self.is_steady || !(reply.is_answered() || is_garbled) {
            return None;
        }
        if !same_verdict(reply, &call.alone) {
            let (now, alone) = (client.describe(reply), client.describe(&call.alone));
            return Some(format!("{now}, though alone it {alone}"));
        }
        let differences = changes(&call.alone.object, &reply.object, client.ignored);
        let real = pointers(
            differences
                .iter()
                .filter(|change| !self.varying.explains(change)),
        );
        if real.is_empty() {
            return None;
        }
        let paths = client.describe_paths(reply, &real);
        Some(format!("got another result than alone, at {paths}"))
    }
}

fn has_other_tag(calls: &[TaggedReview], own: &TaggedReview, reply: &CallResult) -> bool {
    calls
        .iter()
        .any(|other| other.tag != own.tag && reply.mentions(&other.tag))
}

/// `concurrent`: each of several calls in flight together gets its own answer.
pub async fn concurrent(client: &TestClient<'_>, base: &Value, plain: &CallResult) -> CheckOutcome {
    // A policy may deny an image that it does not know.
    let is_thorough = same_verdict(&TaggedReview::new(client, base, true).await.alone, plain);
    let mut calls = Vec::new();
    for _ in 0..IN_FLIGHT {
        let call = TaggedReview::new(client, base, is_thorough).await;
        if !call.alone.is_answered() {
            let why = format!(
                "a review with another name {}",
                client.describe(&call.alone)
            );
            return SkipReason::Unanswered.because(why);
        }
        calls.push(call);
    }
    let baseline = SerialBaseline::measure(client, &calls).await;
    for _ in 0..ROUNDS {
        let replies = join_all(calls.iter().map(|call| client.send(&call.review))).await;
        let mut pairs = calls.iter().zip(&replies);
        if let Some((call, what)) =
            pairs.find_map(|(call, reply)| Some((call, baseline.mix_up(client, call, reply)?)))
        {
            let evidence = format!("of {IN_FLIGHT} calls in flight together, one {what}");
            return CheckOutcome::fail("answers_mixed", evidence, &call.review);
        }
        if let Some(dropped) = replies.iter().find(|reply| !reply.is_answered()) {
            return SkipReason::Unanswered.because(format!(
                "of {IN_FLIGHT} calls in flight together, one {}; \
                 `bench` shows what load it takes",
                client.describe(dropped)
            ));
        }
    }
    CheckOutcome::Pass(format!(
        "{ROUNDS} rounds of {IN_FLIGHT} calls at once each got their own answer"
    ))
}
