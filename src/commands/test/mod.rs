//! `test`: holding a webhook to the apiserver's contract, with dry runs that provoke the usual
//! bugs.

mod base_reviews;
mod checks;
mod client;
mod generated_values;
mod good_practices;
pub mod junit;
mod newer_fields;
mod pruning;
mod repeated_calls;
mod save;
mod shrink;
pub mod text;
mod unknown_fields;
mod unusual_objects;
mod variants;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;

use self::base_reviews::BaseReviews;
use self::checks::{CheckOutcome, SkipReason};
pub use self::checks::{CheckResult, CheckStatus, ContractCheck};
use self::client::TestClient;
pub use self::save::save_reviews;
#[cfg(any(test, fuzzing))]
pub use self::{
    newer_fields::fields_for,
    variants::{deletion, sparse, tagged, unreadable, with_labels_and_annotations},
};
use crate::load::{LoadOptions, LoadTarget, ReviewInputs, UrlOrWebhook};
use crate::output::progress_bar;
use crate::record::{Cause, Outcome};
use crate::util::json_pointer::{JsonPointer, PointerPattern, each_string_mut};
use crate::util::text::{capped, counted};

/// The most that is printed of a string in a review. Only a saved review is whole.
const MAX_STRING_BYTES: usize = 200;

/// Which webhook to test, and how.
pub struct TestOptions {
    pub target: UrlOrWebhook,
    /// The files of reviews, captures or manifests to start from.
    pub reviews: Vec<PathBuf>,
    /// The version of the reviews that are made for a URL, if the user chose one.
    pub review_version: Option<String>,
    pub skipped: Vec<ContractCheck>,
    /// The fields of the object whose values are meant to vary.
    pub ignored: Vec<PointerPattern>,
    /// Where the result will be written as JUnit XML.
    pub junit: Option<PathBuf>,
    pub load: LoadOptions,
}

/// The result of every check. It is the command's JSON.
#[derive(Serialize)]
pub struct TestResult {
    pub target: String,
    pub checks: Vec<CheckResult>,
}

impl TestResult {
    /// How many checks ended in this way.
    pub fn count(&self, status: CheckStatus) -> usize {
        self.checks
            .iter()
            .filter(|check| check.result == status)
            .count()
    }

    /// Cuts the long strings of each failure's review, such as the padding of a large object.
    pub fn shorten_reviews(&mut self) {
        for review in self
            .checks
            .iter_mut()
            .filter_map(|check| check.review.as_mut())
        {
            each_string_mut(review, &JsonPointer::default(), &mut |_, text| {
                *text = capped(text, MAX_STRING_BYTES);
            });
        }
    }
}

/// Tests the webhook. A failed check is a result, and not an error.
pub async fn run(options: &TestOptions) -> Result<TestResult> {
    let load = &options.load;
    ensure!(
        !load.no_dry_run,
        "`test` sends only dry runs; leave out --no-dry-run"
    );
    if let Some(path) = &options.junit {
        junit::check_path(path)?;
    }
    let inputs = ReviewInputs::read(&options.reviews)?.in_namespace(load.cluster.namespace.clone());
    let (target, reviews) = match &options.target {
        UrlOrWebhook::Url(address, path) => (
            load.at_url(address, path)?,
            BaseReviews::for_url(&inputs, options.review_version.as_deref())?,
        ),
        UrlOrWebhook::Webhook(selector) => {
            let (cluster, webhook) = load.webhook(selector).await?;
            let reviews = BaseReviews::for_webhook(&inputs, &cluster, &webhook, load).await?;
            (load.at_webhook(&cluster, &webhook).await?, reviews)
        }
    };
    Ok(TestResult {
        checks: run_checks(&target, reviews, options).await?,
        target: target.name,
    })
}

/// What the user agrees to, before a live webhook is tested.
fn describe_load(reviews: usize) -> String {
    format!(
        "about {} dry runs, {} at once at most, some of them malformed or of 1 MiB, \
         and about {} more for each failure",
        100 * reviews,
        repeated_calls::IN_FLIGHT,
        shrink::MAX_CALLS
    )
}

/// Runs each check on each base review. It is an error only if the webhook cannot be reached.
async fn run_checks(
    target: &LoadTarget,
    mut reviews: BaseReviews,
    options: &TestOptions,
) -> Result<Vec<CheckResult>> {
    let mut client = TestClient::connect(target, &options.ignored).await?;
    client.schemas = std::mem::take(&mut reviews.schemas);
    reviews.settle_version(&client).await;
    let progress = progress_bar(ContractCheck::ALL.len() as u64);
    let mut bases: Vec<&Value> = reviews.all.iter().collect();
    let mut checks = Vec::new();
    for check in ContractCheck::ALL {
        progress.set_message(check.as_str());
        let mut outcomes = Vec::new();
        if options.skipped.contains(&check) {
            outcomes.push((
                &Value::Null,
                SkipReason::Requested.because("--skip names it"),
            ));
        } else {
            for base in &bases {
                let outcome = run_check(check, &client, base).await;
                // In TLS 1.3 that demand comes only after the handshake.
                let cause = outcome.failure().and_then(|failure| failure.cause);
                ensure!(
                    cause != Some(Cause::TlsClientCertRequired),
                    "cannot reach {}: it demands a client certificate; \
                     test it through `proxy --upstream-client-cert`",
                    target.name
                );
                let is_enough = outcome.failure().is_some() && check != ContractCheck::Answers;
                outcomes.push((*base, outcome));
                if is_enough {
                    break;
                }
            }
            // The later checks use only the reviews that get an answer.
            if check == ContractCheck::Answers {
                let passed = outcomes.iter().filter(|(_, outcome)| outcome.is_pass());
                bases = passed.map(|(base, _)| *base).collect();
            }
        }
        checks.push(conclude(check, &client, outcomes).await);
        progress.inc(1);
    }
    Ok(checks)
}

/// One check on one base review. The plain review goes first each time, so that a webhook which an
/// earlier check brought down is not blamed for this one.
async fn run_check(check: ContractCheck, client: &TestClient<'_>, base: &Value) -> CheckOutcome {
    let plain = client.send(base).await;
    if !plain.is_answered()
        && !matches!(check, ContractCheck::Answers | ContractCheck::Deterministic)
    {
        let why = format!("the plain review {}", client.describe(&plain));
        return SkipReason::Unanswered.because(why);
    }
    let outcome = match check {
        ContractCheck::Answers => return unusual_objects::answers(client, base, &plain),
        ContractCheck::KeepsUnknownFields => unknown_fields::keeps_them(client, base, &plain).await,
        ContractCheck::KeepsListItems => {
            good_practices::keeps_list_items(client, base, &plain).await
        }
        ContractCheck::MirrorPod => good_practices::mirror_pod(client, base, &plain).await,
        ContractCheck::Idempotent => repeated_calls::idempotent(client, base, &plain).await,
        ContractCheck::SparseObject => unusual_objects::sparse(client, base, &plain).await,
        ContractCheck::Delete => unusual_objects::delete(client, base, &plain).await,
        ContractCheck::BadObject => unusual_objects::bad(client, base).await,
        ContractCheck::Deterministic => repeated_calls::deterministic(client, base, &plain).await,
        ContractCheck::Concurrent => repeated_calls::concurrent(client, base, &plain).await,
        ContractCheck::LargeObject => unusual_objects::large(client, base).await,
    };
    // A failure is real whatever the verdict, but a denial may come before the code that has a bug.
    if outcome.is_pass() && plain.outcome == Outcome::Denied {
        return denied(client, &plain);
    }
    outcome
}

/// The reason to skip a check when the plain review is denied.
fn denied(client: &TestClient<'_>, plain: &client::CallResult) -> CheckOutcome {
    SkipReason::Denied.because(format!(
        "the plain review {}; give one that it allows with --review",
        client.describe(plain)
    ))
}

/// Makes one result of a check's outcomes. A failure on any review decides, and otherwise a pass on
/// any.
async fn conclude(
    check: ContractCheck,
    client: &TestClient<'_>,
    outcomes: Vec<(&Value, CheckOutcome)>,
) -> CheckResult {
    let total = outcomes.len();
    let (mut passes, mut skips) = (Vec::new(), Vec::new());
    for (base, outcome) in outcomes {
        match outcome {
            CheckOutcome::Fail(failure) => {
                let smallest = shrink::smallest(check, client, base, failure).await;
                return CheckResult::failed(check, smallest);
            }
            CheckOutcome::Pass(evidence) => passes.push(evidence),
            CheckOutcome::Skipped(skip, why) => skips.push((skip, why)),
        }
    }
    let held_for = format!(
        "it held for {} of {}",
        passes.len(),
        counted(total, "review")
    );
    match (passes.first(), skips.into_iter().min_by_key(|skip| skip.0)) {
        (Some(evidence), None) if total == 1 => CheckResult::passed(check, evidence.clone()),
        (Some(evidence), None) => {
            CheckResult::passed(check, format!("{held_for}; for one, {evidence}"))
        }
        (Some(_), Some((_, why))) => {
            CheckResult::passed(check, format!("{held_for}; for another, {why}"))
        }
        (None, Some((skip, why))) => CheckResult::skipped(check, skip, why),
        (None, None) => {
            let why = "no plain review got an answer that the apiserver accepts";
            CheckResult::skipped(check, SkipReason::Unanswered, why.into())
        }
    }
}
