//! The checks that ask only for an answer: to the plain review, and to those that authors forget.

use serde_json::Value;

use super::client::{Caller, Reply};
use super::checks::{Finding, Skip};
use super::base_reviews::exclusion;
use super::variants::{self, has_object};
use crate::record::Cause;
use crate::util::json::Fields;
use crate::util::units::show_size;

const LARGE: usize = 1 << 20;
/// Of the size at which it starts to fail.
const HALVINGS: usize = 6;

pub fn no_object() -> Finding {
    Skip::NotApplicable
        .because("the review has no object with metadata; give one that has with --review")
}

pub fn answers(caller: &Caller<'_>, base: &Value, plain: &Reply) -> Finding {
    let (operation, kind) = (
        base.text("/request/operation"),
        base.text("/request/kind/kind"),
    );
    let what = format!("{operation} of {kind} in {}", base.text("/apiVersion"));
    if plain.is_answered() {
        Finding::Pass(format!("{what} {}", caller.describe(plain)))
    } else {
        caller.unanswered(&what, base, plain)
    }
}

/// A denial copes, unless it is a crash that the plain review did not cause.
async fn copes(caller: &Caller<'_>, what: &str, review: &Value, plain: &Reply) -> Finding {
    let reply = caller.ask(review).await;
    let evidence = format!("{what} {}", caller.describe(&reply));
    let finding = match reply.is_answered() {
        true if reply.is_caught_crash() && !plain.is_caught_crash() => {
            Finding::fail("crashed", evidence.clone(), review)
        }
        true => return Finding::Pass(evidence),
        false => caller.unanswered(what, review, &reply),
    };
    match caller.webhook() {
        Some(webhook) if !webhook.match_conditions.is_empty() => Skip::NotApplicable.because(format!(
            "{evidence}, but its matchConditions, which are not evaluated, may keep such a review from it"
        )),
        _ => finding,
    }
}

pub async fn sparse(caller: &Caller<'_>, base: &Value, plain: &Reply) -> Finding {
    if !has_object(base) {
        return no_object();
    }
    let is_sent = |review: &Value| exclusion(caller.webhook(), review).is_none();
    let mut finding = Finding::Pass("the plain review is as sparse as it can be".into());
    for (lack, review) in variants::sparse(base, is_sent) {
        finding = copes(caller, &format!("an object {lack}"), &review, plain).await;
        if !finding.holds() {
            break;
        }
    }
    finding
}

pub async fn delete(caller: &Caller<'_>, base: &Value, plain: &Reply) -> Finding {
    let review = match base.text("/request/operation") {
        "DELETE" => base.clone(),
        _ if !base.text("/request/subResource").is_empty() => {
            return Skip::NotApplicable.because("a subresource cannot be deleted");
        }
        _ if !has_object(base) => return no_object(),
        _ => variants::deletion(base),
    };
    match exclusion(caller.webhook(), &review) {
        Some(why) => Skip::NotApplicable.because(why),
        None => copes(caller, "a DELETE, whose object is null,", &review, plain).await,
    }
}

pub async fn bad(caller: &Caller<'_>, base: &Value) -> Finding {
    let mut finding = no_object();
    if !has_object(base) {
        return finding;
    }
    for (place, review) in variants::unreadable(base) {
        let (what, reply) = (
            format!("an object with a string at {place}"),
            caller.ask(&review).await,
        );
        finding = match reply.cause {
            // It never read that part, and its review is valid.
            Some(Cause::PatchDoesNotApply) => Finding::Pass(format!("{what} got a valid review")),
            _ if reply.is_answered() => {
                Finding::Pass(format!("{what} {}", caller.describe(&reply)))
            }
            _ => return caller.unanswered(&what, &review, &reply),
        };
    }
    finding
}

pub async fn large(caller: &Caller<'_>, base: &Value) -> Finding {
    if !has_object(base) {
        return no_object();
    }
    let mut reply = caller.ask(&variants::padded(base, LARGE)).await;
    if reply.is_answered() {
        return Finding::Pass(format!("an object of 1 MiB {}", caller.describe(&reply)));
    }
    // Only a refusal is sure to leave the webhook able to answer smaller ones.
    let is_refusal = matches!(reply.cause, Some(Cause::HttpStatus | Cause::UidMismatch));
    let (mut answered, mut failed) = (0, LARGE);
    for _ in (0..HALVINGS).filter(|_| is_refusal) {
        let middle = (answered + failed) / 2;
        match caller.ask(&variants::padded(base, middle)).await {
            smaller if smaller.cause == reply.cause => (failed, reply) = (middle, smaller),
            _ => answered = middle,
        }
    }
    let what = format!("an object of {}", show_size(failed as u64));
    caller.unanswered(&what, &variants::padded(base, failed), &reply)
}
