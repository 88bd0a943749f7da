//! A dry run through the apiserver beside direct calls, which shows the hop that fails.

mod attempt;
mod conversion;
mod direct;
mod refusal;
mod route;
mod verdict;

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::Value;

use super::hops::{self, Hop};
use super::report::{Finding, Probed, Report, Severity};
use super::slowness::is_slow;
use super::survey::Survey;
use crate::admission::gate_for;
use crate::cluster::{ApiError, Cluster};
use crate::record::{Cause, Gate, Note, TextPolicy, WebhookType};
use crate::util::text::capped;
use crate::util::units::millis;
use crate::webhooks::Registration;
use crate::webhooks::dry_run::DryRun;
use attempt::Attempt;
use conversion::Conversion;
use direct::{Call, Replica};
pub use route::{Scene, on_the_way};
use verdict::Through;

/// Enough to see whether it hangs up on each reused connection.
const FEWEST_DIRECT_CALLS: u32 = 4;
const SECOND_LOOK: Duration = Duration::from_secs(3);

pub struct Options<'a> {
    pub objects: &'a [Value],
    pub count: u32,
    pub text_policy: TextPolicy,
}

enum Request<'a> {
    DryRun(DryRun),
    Lists(Conversion<'a>),
}

struct Probe<'a> {
    cluster: &'a Cluster,
    survey: &'a Survey,
    scene: Scene<'a>,
    request: Request<'a>,
    through: Through,
    /// Of the last request that the webhook answered.
    refusal: Option<ApiError>,
    unclaimed: Option<String>,
    /// A request on a connection of its own that did not get through.
    lost: Option<String>,
    slowest_ms: f64,
}

#[tracing::instrument(skip_all)]
pub async fn probe(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
    options: &Options<'_>,
    report: &mut Report,
) {
    let what = format!("the probe of {webhook}");
    let request = match choose(cluster, survey, webhook, options.objects).await {
        Ok(request) => request,
        Err(why) => return report.skip(what, why, false),
    };
    let (title, review, text_policy) = match &request {
        Request::DryRun(dry_run) => {
            let policy = if dry_run.is_empty_probe() {
                TextPolicy::Keep
            } else {
                options.text_policy
            };
            (
                format!("a dry-run {}", dry_run.title()),
                dry_run.review(webhook.review_version()),
                policy,
            )
        }
        Request::Lists(conversion) => (
            "a list in each served version".into(),
            conversion.review(""),
            options.text_policy,
        ),
    };
    let gate = gate_for(review.as_bytes(), text_policy);
    let mut probe = Probe {
        cluster,
        survey,
        scene: Scene::of(survey, webhook),
        request,
        through: Through::default(),
        refusal: None,
        unclaimed: None,
        lost: None,
        slowest_ms: 0.0,
    };
    for _ in 0..options.count {
        if let Err((why, refused)) = probe.attempt(gate).await {
            report.skip(what.clone(), why, refused);
            break;
        }
    }
    let mut direct = probe
        .call_directly(options.count, text_policy)
        .await
        .unwrap_or_else(|why| {
            if !probe.through.failed_ms.is_empty() {
                report.skip(
                    format!("a direct call to {webhook}"),
                    &why,
                    why.starts_with("permission denied"),
                );
            }
            Vec::new()
        });
    if report.is_beyond_proxy(webhook) {
        direct.retain(|replica| !replica.fails_in_tls());
    }
    if probe.needs_second_look(&direct) {
        let _ = tokio::time::timeout(SECOND_LOOK, probe.attempt(gate)).await;
    }
    if let Err(why) = probe.claim_unnamed_error(&direct, gate) {
        report.skip(what, why, false);
    }
    report.note_lost_request(probe.lost.take());
    probe.conclude(title, &direct, gate, report);
}

async fn choose<'a>(
    cluster: &Cluster,
    survey: &'a Survey,
    webhook: &'a Registration,
    objects: &[Value],
) -> Result<Request<'a>, String> {
    if webhook.webhook_type == WebhookType::Conversion {
        return Conversion::of(survey, webhook).map(Request::Lists);
    }
    if !webhook.takes_dry_runs() {
        return Err(format!(
            "its sideEffects is {:?}, so the apiserver refuses dry runs for it",
            webhook.side_effects
        ));
    }
    let mut exclusion = None;
    for object in objects {
        match DryRun::given(cluster, &survey.catalog, object.clone()).await {
            Err(why) => exclusion = exclusion.or(Some(why)),
            Ok(request) => match request.exclusion(&survey.catalog, webhook) {
                None => return Ok(Request::DryRun(request)),
                found => exclusion = exclusion.or(found),
            },
        }
    }
    match exclusion {
        Some(why) => Err(format!("it is not called for the object given: {why}")),
        None => DryRun::for_webhook(cluster, &survey.catalog, webhook)
            .await
            .map(Request::DryRun),
    }
}

/// One that the apiserver takes for an error of its own, at least on some versions.
fn has_unusable_patch(call: &Call) -> bool {
    call.verdict.cause == Some(Cause::PatchDoesNotApply)
        || call.verdict.notes.contains(&Note::UndecodablePatch)
}

impl Probe<'_> {
    /// One request through the apiserver. The error says why the webhook was not seen to be called.
    async fn attempt(&mut self, gate: Gate<'_>) -> Result<(), (String, bool)> {
        let (cluster, webhook) = (self.cluster, self.scene.webhook);
        // One connection, so that the counts are those of the apiserver that gets the request.
        let cluster = &cluster
            .with_own_connection()
            .unwrap_or_else(|_| cluster.clone());
        let is_counted =
            matches!(self.request, Request::DryRun(_)) && self.survey.counters.is_some();
        let read = async || {
            if is_counted {
                cluster.counters().await.ok()
            } else {
                None
            }
        };
        let (before, start) = (read().await, Instant::now());
        let error = match &mut self.request {
            Request::DryRun(dry_run) => dry_run.send(cluster).await.err(),
            Request::Lists(conversion) => match conversion.list(cluster).await {
                Ok(()) if !conversion.has_stored_object() => {
                    return Err((
                        "no object is stored, so the apiserver has nothing to convert".into(),
                        false,
                    ));
                }
                listed => listed.err(),
            },
        };
        let request_ms = millis(start.elapsed());
        self.lost = self.lost.take().or(cluster.lost_request());
        let window = (before.zip(read().await)).and_then(|(before, after)| after.since(&before));
        let counted = window.map(|window| window.of(&webhook.into()));
        let own_ms = counted
            .as_ref()
            .and_then(|counted| counted.latency.mean_ms());
        match attempt::judge(webhook, error.as_ref(), counted.as_ref(), request_ms, gate) {
            Attempt::Prevented(why, refused) => return Err((why, refused)),
            Attempt::Unclaimed(words) => self.unclaimed = Some(words),
            Attempt::Answered => {
                self.through.answered_ms.push(own_ms);
                self.refusal = error;
            }
            Attempt::Failed(words) => self.note_failure(own_ms.unwrap_or(request_ms), words, gate),
        }
        self.slowest_ms = self.slowest_ms.max(own_ms.unwrap_or(request_ms));
        Ok(())
    }

    fn note_failure(&mut self, took_ms: f64, words: Option<String>, gate: Gate<'_>) {
        self.through.failed_ms.push(took_ms);
        if let Some(words) = words {
            let shown = capped(&gate.prose(words.as_str()), 600);
            self.through.error = Some((words, shown));
        }
    }

    /// None are made where they could add nothing.
    async fn call_directly(
        &self,
        count: u32,
        text_policy: TextPolicy,
    ) -> Result<Vec<Replica>, String> {
        let webhook = self.scene.webhook;
        let has_failed = !self.through.failed_ms.is_empty() || self.unclaimed.is_some();
        let has_several = self
            .survey
            .replicas(webhook)
            .is_some_and(|replicas| replicas.len() > 1);
        let is_untimed =
            self.through.answered_ms.contains(&None) && is_slow(self.slowest_ms, webhook);
        let count = match &self.request {
            _ if has_failed => count.max(FEWEST_DIRECT_CALLS),
            Request::Lists(_) => 1,
            _ if self.through.sent() == 0 => return Ok(Vec::new()),
            // The first call to each also opens the port-forward.
            _ if has_several => 2,
            _ if self.refusal.is_some() || is_untimed => 1,
            _ => return Ok(Vec::new()),
        };
        let callers = direct::callers(self.cluster, self.survey, webhook, text_policy).await?;
        Ok(match &self.request {
            Request::DryRun(dry_run) => {
                direct::call_each(&callers, webhook, count, || {
                    dry_run.review(webhook.review_version())
                })
                .await
            }
            Request::Lists(conversion) => {
                join_all(callers.iter().map(|caller| conversion.call(caller))).await
            }
        })
    }

    /// One timeout beside a quick direct call may have been a busy moment, and no firewall.
    fn needs_second_look(&self, direct: &[Replica]) -> bool {
        let is_quick = |replica: &Replica| {
            replica.failure().is_none() && replica.quickest_ms() < millis(SECOND_LOOK) / 3.0
        };
        let is_lone_timeout = self.through.sent() == 1 && self.through.has_timed_out(&self.scene);
        is_lone_timeout && !direct.is_empty() && direct.iter().all(is_quick)
    }

    /// The error for an unusable patch may name no webhook, so this one's own patch decides.
    fn claim_unnamed_error(&mut self, direct: &[Replica], gate: Gate<'_>) -> Result<(), String> {
        let Some(words) = self.unclaimed.take() else {
            return Ok(());
        };
        let mut failures = direct.iter().filter_map(Replica::failure);
        let reading = self.scene.read(&words);
        let is_of_decoding =
            reading.is_some_and(|found| found.causes == [Cause::InvalidPatch.into()]);
        let fits =
            |call: &Call| (call.verdict.cause == Some(Cause::InvalidPatch)) == is_of_decoding;
        if failures.any(|call| has_unusable_patch(call) && fits(call)) {
            self.note_failure(self.slowest_ms, Some(words), gate);
            return Ok(());
        }
        Err(format!(
            "the request fails with an error that names no webhook, and webhook-tap trace shows whose it is: {}",
            capped(&gate.prose(words), 300)
        ))
    }

    fn conclude(&self, title: String, direct: &[Replica], gate: Gate<'_>, report: &mut Report) {
        let (scene, through) = (&self.scene, &self.through);
        let first_call = direct.first().and_then(|replica| replica.calls.first());
        let mut findings = verdict::findings(scene, through, direct);
        let mut failures = direct.iter().filter_map(Replica::failure);
        // What the apiserver did counts first.
        let escapes_ignore = through.error.is_some()
            || (through.failed_ms.is_empty() && failures.any(has_unusable_patch));
        for finding in &mut findings {
            finding.escapes_ignore = escapes_ignore;
        }
        match (&self.request, &self.refusal) {
            (Request::DryRun(dry_run), Some(error)) => findings.extend(
                refusal::finding(scene, error, &dry_run.object, first_call, gate).map(|finding| {
                    Finding {
                        escapes_ignore: true,
                        ..finding
                    }
                }),
            ),
            // It may refuse an object that we made up, and still convert real ones.
            (Request::Lists(_), _) if through.sent() == 0 => {
                findings.extend(direct.iter().find_map(|replica| {
                    let verdict = &replica.failure()?.verdict;
                    let message = format!(
                        "a direct call with an empty object fails: {}",
                        verdict.detail.as_ref()?
                    );
                    Some(Finding::new(
                        Severity::Warning,
                        verdict.cause?,
                        Some(scene.webhook),
                        message,
                        verdict.cause?.next_step(),
                    ))
                }))
            }
            _ => {}
        }
        let passed: &[Hop] = if !through.answered_ms.is_empty() {
            &hops::ALL[..]
        } else if direct.iter().any(|replica| replica.failure().is_none()) {
            &[Hop::Port, Hop::Tls, Hop::Path, Hop::Handler, Hop::Answer]
        } else {
            &[]
        };
        let probed = (through.sent() > 0).then(|| Probed {
            webhook: scene.webhook.name.clone(),
            request: title,
            sent: through.sent(),
            failed: through.failed_ms.len(),
            slowest_ms: self.slowest_ms,
            refusal: self
                .refusal
                .as_ref()
                .map(|error| capped(&error.shown(gate), 600)),
        });
        report.add_probe(scene.webhook, probed, findings, passed);
    }
}
