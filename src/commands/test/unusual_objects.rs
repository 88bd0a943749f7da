//! The checks that ask only for an answer: to the plain review, and to those that authors forget.

use serde_json::Value;

use super::base_reviews::why_never_sent;
use super::checks::{CheckOutcome, SkipReason};
use super::client::{CallResult, TestClient};
use super::variants::{self, has_object};
use crate::record::Cause;
use crate::util::json::Fields;
use crate::util::units::show_size;

/// The size of the large object: the most that a ConfigMap or a Secret may hold.
const LARGE_OBJECT_BYTES: usize = 1 << 20;
/// How often the range is halved in the search for the size at which calls start to fail.
const HALVINGS: usize = 6;

/// The reason to skip a check that edits the object, for a review that has none.
pub fn no_object() -> CheckOutcome {
    SkipReason::NotApplicable
        .because("the review has no object with metadata; give one that has with --review")
}

/// `answers`: the plain review gets an answer that the apiserver takes.
pub fn answers(client: &TestClient<'_>, base: &Value, plain: &CallResult) -> CheckOutcome {
    let operation = base.text("/request/operation");
    let kind = base.text("/request/kind/kind");
    let what = format!("{operation} of {kind} in {}", base.text("/apiVersion"));
    if plain.is_answered() {
        CheckOutcome::Pass(format!("{what} {}", client.describe(plain)))
    } else {
        client.unanswered(&what, base, plain)
    }
}

/// Passes if the review is admitted or denied, unless the denial is a crash that the plain review
/// did not cause.
async fn expect_answer(
    client: &TestClient<'_>,
    what: &str,
    review: &Value,
    plain: &CallResult,
) -> CheckOutcome {
    let reply = client.send(review).await;
    let evidence = format!("{what} {}", client.describe(&reply));
    let outcome = if !reply.is_answered() {
        client.unanswered(what, review, &reply)
    } else if reply.is_caught_crash() && !plain.is_caught_crash() {
        CheckOutcome::fail("crashed", evidence.clone(), review)
    } else {
        return CheckOutcome::Pass(evidence);
    };
    if client
        .webhook()
        .is_some_and(|webhook| !webhook.match_conditions.is_empty())
    {
        return SkipReason::NotApplicable.because(format!(
            "{evidence}, but its matchConditions, which are not evaluated, \
             may keep such a review from it"
        ));
    }
    outcome
}

/// `sparse_object`: an object with no name, labels or annotations gets an answer.
pub async fn sparse(client: &TestClient<'_>, base: &Value, plain: &CallResult) -> CheckOutcome {
    if !has_object(base) {
        return no_object();
    }
    let is_sent = |review: &Value| why_never_sent(client.webhook(), review).is_none();
    let mut outcome = CheckOutcome::Pass("the plain review is as sparse as it can be".into());
    for (lack, review) in variants::sparse(base, is_sent) {
        outcome = expect_answer(client, &format!("an object {lack}"), &review, plain).await;
        if !outcome.is_pass() {
            break;
        }
    }
    outcome
}

/// `delete`: a review whose object is null gets an answer.
pub async fn delete(client: &TestClient<'_>, base: &Value, plain: &CallResult) -> CheckOutcome {
    let review = match base.text("/request/operation") {
        "DELETE" => base.clone(),
        _ if !base.text("/request/subResource").is_empty() => {
            return SkipReason::NotApplicable.because("a subresource cannot be deleted");
        }
        _ if !has_object(base) => return no_object(),
        _ => variants::deletion(base),
    };
    match why_never_sent(client.webhook(), &review) {
        Some(why) => SkipReason::NotApplicable.because(why),
        None => expect_answer(client, "a DELETE, whose object is null,", &review, plain).await,
    }
}

/// `bad_object`: an object that does not decode gets an answer.
pub async fn bad(client: &TestClient<'_>, base: &Value) -> CheckOutcome {
    let mut outcome = no_object();
    if !has_object(base) {
        return outcome;
    }
    for (pointer, review) in variants::unreadable(base) {
        let what = format!("an object with a string at {pointer}");
        let reply = client.send(&review).await;
        outcome = match reply.cause {
            // It never read that part, and its review is valid.
            Some(Cause::PatchDoesNotApply) => {
                CheckOutcome::Pass(format!("{what} got a valid review"))
            }
            _ if reply.is_answered() => {
                CheckOutcome::Pass(format!("{what} {}", client.describe(&reply)))
            }
            _ => return client.unanswered(&what, &review, &reply),
        };
    }
    outcome
}

/// `large_object`: an object of 1 MiB gets an answer.
pub async fn large(client: &TestClient<'_>, base: &Value) -> CheckOutcome {
    if !has_object(base) {
        return no_object();
    }
    let mut reply = client
        .send(&variants::padded(base, LARGE_OBJECT_BYTES))
        .await;
    if reply.is_answered() {
        return CheckOutcome::Pass(format!("an object of 1 MiB {}", client.describe(&reply)));
    }
    // Only a refusal is sure to leave the webhook able to answer smaller ones.
    let is_refusal = matches!(reply.cause, Some(Cause::HttpStatus | Cause::UidMismatch));
    let (mut answered, mut failed) = (0, LARGE_OBJECT_BYTES);
    let halvings = if is_refusal { HALVINGS } else { 0 };
    for _ in 0..halvings {
        let middle = (answered + failed) / 2;
        let smaller = client.send(&variants::padded(base, middle)).await;
        if smaller.cause == reply.cause {
            failed = middle;
            reply = smaller;
        } else {
            answered = middle;
        }
    }
    let what = format!("an object of {}", show_size(failed as u64));
    client.unanswered(&what, &variants::padded(base, failed), &reply)
}
