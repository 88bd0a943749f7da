//! Holding a webhook to the apiserver's contract, with dry runs that provoke the usual bugs.

mod client;
mod checks;
mod generated_values;
pub mod junit;
mod newer_fields;
mod repeated_calls;
mod base_reviews;
mod shrink;
pub mod text;
mod unknown_fields;
mod unusual_objects;
mod variants;

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use serde_json::Value;

use self::client::Caller;
pub use self::checks::{Check, Checked, Grade};
use self::checks::{Finding, Skip};
pub use self::base_reviews::Reviews;
#[cfg(any(test, fuzzing))]
pub use self::{
    newer_fields::fields_for,
    variants::{deletion, furnished, marked, sparse, unreadable},
};
use crate::load::destination::Destination;
use crate::record::{Cause, Outcome};
use crate::util::json_pointer::PointerPattern;
use crate::util::text::counted;

pub struct Options {
    pub skipped: Vec<Check>,
    pub ignored: Vec<PointerPattern>,
}

/// What the user agrees to, before a live webhook is tested.
fn load_of(reviews: usize) -> String {
    format!(
        "about {} dry runs, {} at once at most, some of them malformed or of 1 MiB, and about {} more for each failure",
        100 * reviews,
        repeated_calls::IN_FLIGHT,
        shrink::MOST_CALLS
    )
}

/// It is an error only if the destination cannot be reached.
pub async fn examine(
    destination: &Destination,
    mut reviews: Reviews,
    options: &Options,
    progress: &ProgressBar,
) -> Result<Vec<Checked>> {
    let caller = Caller::connect(destination, &options.ignored).await?;
    reviews.settle_version(&caller).await;
    progress.set_length(Check::ALL.len() as u64);
    let (mut bases, mut checks) = (Vec::from_iter(&reviews.all), Vec::new());
    for check in Check::ALL {
        progress.set_message(check.as_str());
        let mut findings = Vec::new();
        if options.skipped.contains(&check) {
            findings.push((&Value::Null, Skip::Asked.because("--skip names it")));
        } else {
            for base in &bases {
                let finding = run(check, &caller, base).await;
                // In TLS 1.3 that demand comes only after the handshake.
                let cause = finding.fault().and_then(|fault| fault.cause);
                ensure!(
                    cause != Some(Cause::TlsClientCertRequired),
                    "cannot reach {}: it demands a client certificate; test it through `proxy --upstream-client-cert`",
                    destination.name
                );
                let is_enough = finding.fault().is_some() && check != Check::Answers;
                findings.push((*base, finding));
                if is_enough {
                    break;
                }
            }
            if check == Check::Answers {
                let passed = findings.iter().filter(|(_, finding)| finding.holds());
                bases = passed.map(|(base, _)| *base).collect();
            }
        }
        checks.push(conclude(check, &caller, findings).await);
        progress.inc(1);
    }
    Ok(checks)
}

/// One check on one base review. The plain review goes first each time, so that a webhook which an
/// earlier check brought down is not blamed for this one.
async fn run(check: Check, caller: &Caller<'_>, base: &Value) -> Finding {
    let plain = caller.ask(base).await;
    if !plain.is_answered() && !matches!(check, Check::Answers | Check::Deterministic) {
        let why = format!("the plain review {}", caller.describe(&plain));
        return Skip::Unanswered.because(why);
    }
    let finding = match check {
        Check::Answers => return unusual_objects::answers(caller, base, &plain),
        Check::KeepsUnknownFields => unknown_fields::keeps_them(caller, base, &plain).await,
        Check::Idempotent => repeated_calls::idempotent(caller, base, &plain).await,
        Check::SparseObject => unusual_objects::sparse(caller, base, &plain).await,
        Check::Delete => unusual_objects::delete(caller, base, &plain).await,
        Check::BadObject => unusual_objects::bad(caller, base).await,
        Check::Deterministic => repeated_calls::deterministic(caller, base, &plain).await,
        Check::Concurrent => repeated_calls::concurrent(caller, base, &plain).await,
        Check::LargeObject => unusual_objects::large(caller, base).await,
    };
    // A fault is real whatever the verdict, but a denial may come before the code that has one.
    if finding.holds() && plain.outcome == Outcome::Denied {
        return denied(caller, &plain);
    }
    finding
}

fn denied(caller: &Caller<'_>, plain: &client::Reply) -> Finding {
    Skip::Denied.because(format!(
        "the plain review {}; give one that it allows with --review",
        caller.describe(plain)
    ))
}

/// A failure on any review decides, and otherwise a pass on any.
async fn conclude(check: Check, caller: &Caller<'_>, findings: Vec<(&Value, Finding)>) -> Checked {
    let total = findings.len();
    let (mut passes, mut skips) = (Vec::new(), Vec::new());
    for (base, finding) in findings {
        match finding {
            Finding::Fail(fault) => {
                let smallest = shrink::smallest(check, caller, base, fault).await;
                return Checked::failed(check, smallest);
            }
            Finding::Pass(evidence) => passes.push(evidence),
            Finding::Skipped(skip, why) => skips.push((skip, why)),
        }
    }
    let held_for = format!(
        "it held for {} of {}",
        passes.len(),
        counted(total, "review")
    );
    match (passes.first(), skips.into_iter().min_by_key(|skip| skip.0)) {
        (Some(evidence), None) if total == 1 => Checked::passed(check, evidence.clone()),
        (Some(evidence), None) => {
            Checked::passed(check, format!("{held_for}; for one, {evidence}"))
        }
        (Some(_), Some((_, why))) => {
            Checked::passed(check, format!("{held_for}; for another, {why}"))
        }
        (None, Some((skip, why))) => Checked::skipped(check, skip, why),
        (None, None) => {
            let why = "no plain review got an answer that the apiserver accepts";
            Checked::skipped(check, Skip::Unanswered, why.into())
        }
    }
}
