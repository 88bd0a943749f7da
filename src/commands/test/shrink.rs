//! Finding the smallest review that still makes a check fail.
//!
//! It is the base review that shrinks, and the whole check is run again on it. The plain review
//! must
//! then still be answered, so the failure stays the check's own.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::base_reviews::why_never_sent;
use super::checks::{CheckFailure, CheckOutcome, ContractCheck};
use super::client::{TestClient, redacted};
use super::variants::{OBJECT, without};
use crate::record::Cause;
use crate::util::json::Fields;
use crate::util::json_pointer::JsonPointer;

/// No further attempt starts after this many calls.
pub const MAX_CALLS: usize = 150;
/// No further attempt starts after this long.
const TIME_LIMIT: Duration = Duration::from_secs(20);

/// The search for a smaller base review, with the smallest so far and its failure.
struct Shrinker<'a> {
    check: ContractCheck,
    client: &'a TestClient<'a>,
    base: Value,
    failure: CheckFailure,
    last_call: usize,
    deadline: Instant,
}

impl Shrinker<'_> {
    fn is_spent(&self) -> bool {
        self.client.calls() >= self.last_call || Instant::now() >= self.deadline
    }

    /// Takes `candidate` for the base, if it provokes the same failure.
    async fn try_base(&mut self, candidate: Value) -> bool {
        if candidate == self.base {
            return true;
        }
        if self.is_spent() || why_never_sent(self.client.webhook(), &candidate).is_some() {
            return false;
        }
        match super::run_check(self.check, self.client, &candidate).await {
            CheckOutcome::Fail(failure) if failure.code == self.failure.code => {
                self.base = candidate;
                self.failure = failure;
                true
            }
            _ => false,
        }
    }

    async fn remove_part_by_part(&mut self) {
        let mut open = parts(self.base.at(OBJECT), &JsonPointer::default());
        while !self.is_spent()
            && let Some(pointer) = open.pop()
        {
            if is_needed(&pointer) || !self.try_base(without(&self.base, &pointer)).await {
                open.extend(parts(self.base.at(OBJECT), &pointer));
            }
        }
    }
}

/// The failure with its smallest review, which holds no secret value.
pub async fn smallest(
    check: ContractCheck,
    client: &TestClient<'_>,
    base: &Value,
    failure: CheckFailure,
) -> CheckFailure {
    let calls = if may_provoke_again(failure.cause, client.webhook().is_some()) {
        MAX_CALLS
    } else {
        0
    };
    let mut shrinker = Shrinker {
        check,
        client,
        base: base.clone(),
        failure,
        last_call: client.calls() + calls,
        deadline: Instant::now() + TIME_LIMIT,
    };
    let is_redacted = shrinker.try_base(redacted(base)).await;
    let is_bare = shrinker.try_base(bare(&shrinker.base)).await;
    if !is_bare
        && !matches!(
            check,
            ContractCheck::Concurrent | ContractCheck::LargeObject
        )
    {
        shrinker.remove_part_by_part().await;
    }
    let mut failure = shrinker.failure;
    if !is_redacted && redacted(&shrinker.base) != shrinker.base {
        failure.review = redacted(&failure.review);
        failure.evidence += " (values are redacted from the review, which may then not provoke it)";
    }
    failure
}

/// Whether the failure may be repeated. A hang costs the whole timeout each time, and a live
/// webhook that hung up may have crashed.
fn may_provoke_again(cause: Option<Cause>, is_live: bool) -> bool {
    match cause {
        Some(Cause::Timeout) => false,
        Some(Cause::EofBeforeResponse | Cause::EofInResponse | Cause::ConnectionReset) => !is_live,
        _ => true,
    }
}

/// The members or items at the pointer. They are in order, so that taking them from the end leaves
/// the indexes of the rest as they are.
fn parts(object: &Value, pointer: &JsonPointer) -> Vec<JsonPointer> {
    match object.at(pointer) {
        Value::Object(members) => members.keys().map(|key| pointer.child(key)).collect(),
        Value::Array(items) => (0..items.len()).map(|index| pointer.child(index)).collect(),
        _ => Vec::new(),
    }
}

/// Whether an object needs this field to be of its kind still.
fn is_needed(pointer: &JsonPointer) -> bool {
    let path = pointer.keys();
    match path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [.., "labels" | "annotations", _] => false,
        ["apiVersion" | "kind" | "metadata"] | ["metadata", "generateName" | "namespace"] => true,
        [
            ..,
            "spec" | "template" | "jobTemplate" | "containers" | "name" | "image",
        ] => true,
        [.., "containers", "0"] => true,
        _ => false,
    }
}

/// The review with only the fields that are needed. Most failures survive that, which saves trying
/// each part.
fn bare(review: &Value) -> Value {
    let mut open = parts(review.at(OBJECT), &JsonPointer::default());
    let mut bare = review.clone();
    while let Some(pointer) = open.pop() {
        if is_needed(&pointer) {
            open.extend(parts(review.at(OBJECT), &pointer));
        } else {
            bare = without(&bare, &pointer);
        }
    }
    bare
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bare_pod_is_still_a_pod() {
        let container = |name: &str| json!({"name": name, "image": "i", "args": ["a"]});
        let pod = json!({
            "kind": "Pod", "metadata": {"name": "p", "labels": {"name": "p"}}, "status": {},
            "spec": {"containers": [container("a"), container("b"), container("c")], "hostPID": true},
        });
        let spec = json!({"containers": [{"name": "a", "image": "i"}]});
        assert_eq!(
            bare(&json!({"request": {"object": pod}})).at(OBJECT),
            &json!({"kind": "Pod", "metadata": {"name": "p"}, "spec": spec})
        );
    }
}
