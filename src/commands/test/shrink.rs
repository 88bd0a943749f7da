//! Finding the smallest review that still provokes a fault.
//!
//! It is the base review that shrinks, and the whole check is run again on it. The plain review must
//! then still be answered, so the fault stays the check's own.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::client::{Caller, redacted};
use super::checks::{Check, Fault, Finding};
use super::base_reviews::exclusion;
use super::variants::{OBJECT, without};
use crate::record::Cause;
use crate::util::json::Fields;
use crate::util::json_diff::{child, steps};

/// No further attempt starts after either.
pub const MOST_CALLS: usize = 150;
const LONGEST: Duration = Duration::from_secs(20);

struct Search<'a> {
    check: Check,
    caller: &'a Caller<'a>,
    base: Value,
    fault: Fault,
    last_call: usize,
    deadline: Instant,
}

impl Search<'_> {
    fn is_spent(&self) -> bool {
        self.caller.calls() >= self.last_call || Instant::now() >= self.deadline
    }

    /// Takes `candidate` for the base, if it provokes the same fault.
    async fn try_base(&mut self, candidate: Value) -> bool {
        if candidate == self.base {
            return true;
        }
        if self.is_spent() || exclusion(self.caller.webhook(), &candidate).is_some() {
            return false;
        }
        match super::run(self.check, self.caller, &candidate).await {
            Finding::Fail(fault) if fault.code == self.fault.code => {
                (self.base, self.fault) = (candidate, fault);
                true
            }
            _ => false,
        }
    }

    async fn remove_part_by_part(&mut self) {
        let mut open = parts(self.base.at(OBJECT), "");
        while let Some(pointer) = open.pop().filter(|_| !self.is_spent()) {
            if is_needed(&pointer) || !self.try_base(without(&self.base, &pointer)).await {
                open.extend(parts(self.base.at(OBJECT), &pointer));
            }
        }
    }
}

/// The fault with its smallest review, which holds no secret value.
pub async fn smallest(check: Check, caller: &Caller<'_>, base: &Value, fault: Fault) -> Fault {
    let calls = if may_provoke_again(fault.cause, caller.webhook().is_some()) {
        MOST_CALLS
    } else {
        0
    };
    let mut search = Search {
        check,
        caller,
        base: base.clone(),
        fault,
        last_call: caller.calls() + calls,
        deadline: Instant::now() + LONGEST,
    };
    let is_redacted = search.try_base(redacted(base)).await;
    let is_bare = search.try_base(bare(&search.base)).await;
    if !is_bare && !matches!(check, Check::Concurrent | Check::LargeObject) {
        search.remove_part_by_part().await;
    }
    let mut fault = search.fault;
    if !is_redacted && redacted(&search.base) != search.base {
        fault.review = redacted(&fault.review);
        fault.evidence += " (values are redacted from the review, which may then not provoke it)";
    }
    fault
}

/// A hang costs the whole timeout each time, and a live webhook that hung up may have crashed.
fn may_provoke_again(cause: Option<Cause>, is_live: bool) -> bool {
    match cause {
        Some(Cause::Timeout) => false,
        Some(Cause::EofBeforeResponse | Cause::EofInResponse | Cause::ConnectionReset) => !is_live,
        _ => true,
    }
}

/// In order, so that taking them from the end leaves the indexes of the rest as they are.
fn parts(object: &Value, pointer: &str) -> Vec<String> {
    match object.at(pointer) {
        Value::Object(members) => members.keys().map(|key| child(pointer, key)).collect(),
        Value::Array(items) => (0..items.len())
            .map(|index| format!("{pointer}/{index}"))
            .collect(),
        _ => Vec::new(),
    }
}

/// What an object needs to be of its kind still.
fn is_needed(pointer: &str) -> bool {
    let path = steps(pointer);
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

/// With only what is needed. Most faults survive that, which saves trying each part.
fn bare(review: &Value) -> Value {
    let (mut open, mut bare) = (parts(review.at(OBJECT), ""), review.clone());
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
