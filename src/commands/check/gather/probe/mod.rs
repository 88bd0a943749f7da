//! `--probe`: a dry run through the apiserver, beside direct calls to each server.

mod attempt;
mod conversion;
mod direct;
mod reach;

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::Value;

use crate::admission::text_filter_for;
use crate::cluster::{ApiError, Cluster};
use crate::commands::check::ProbeOptions;
use crate::commands::check::evidence::{
    DirectCall, DirectCalls, Evidence, ProbeResult, ShownError, is_slow,
};
use crate::explain::diagnose;
use crate::output::NotChecked;
use crate::record::{Cause, TextPolicy, WebhookType};
use crate::redact::TextFilter;
use crate::util::text::capped;
use crate::util::units::millis;
use crate::webhooks::dry_run::{DryRun, DryRunOptions};
use crate::webhooks::{Apiservers, CallCounts, MetricsSnapshot, Registration};
use attempt::ProbeRequestResult;
use conversion::ConversionProbe;
use reach::Reach;

/// Enough direct calls to see whether a server hangs up on each reused connection.
const FEWEST_CALLS_AFTER_A_FAILURE: u32 = 4;
/// How long the request that follows a lone timeout may take.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3);

/// How long the webhook must have no call after ours, for a counted one to be taken as ours.
const QUIET_TIME: Duration = Duration::from_millis(500);

/// What makes the apiserver call a webhook.
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
enum ProbeRequest<'a> {
    DryRun(DryRun),
    Lists(ConversionProbe<'a>),
}

/// Why a call could not be made, or was not seen to be made.
#[derive(Debug)]
struct NotCalled {
    reason: String,
    /// Whether that was for want of a permission.
    is_forbidden: bool,
}

impl NotCalled {
    fn because(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            is_forbidden: false,
        }
    }

    fn not_checked(self, what: String) -> NotChecked {
        NotChecked {
            refused: self.is_forbidden,
            ..NotChecked::new(what, self.reason)
        }
    }
}

/// A probe of one webhook that is under way.
struct Probe<'a> {
    cluster: &'a Cluster,
    /// A connection to each apiserver.
    apiservers: &'a [Cluster],
    evidence: &'a Evidence,
    webhook: &'a Registration,
    request: ProbeRequest<'a>,
    text_filter: TextFilter<'a>,
    result: ProbeResult,
    /// An error that names no webhook, and that no count shows to be this one's.
    unattributed: Option<ApiError>,
    not_checked: Vec<NotChecked>,
    /// The cluster's client does not know of a request that is lost on a connection of its own.
    lost_request: Option<String>,
}

/// A connection of its own to each apiserver, so that its counts are those of the one that gets a
/// request. Each has its own route to the webhooks.
pub async fn apiservers(cluster: &Cluster, evidence: &mut Evidence) -> Vec<Cluster> {
    match Apiservers::connect(cluster).await {
        Ok(all) if all.expected() > 1 => {
            if all.reached() < all.expected() {
                let reason = format!(
                    "only {} of {} could be reached",
                    all.reached(),
                    all.expected()
                );
                evidence
                    .not_checked
                    .push(NotChecked::new("the probe through every apiserver", reason));
            }
            all.connections().cloned().collect()
        }
        _ => vec![
            cluster
                .with_own_connection()
                .unwrap_or_else(|_| cluster.clone()),
        ],
    }
}

/// Probes one webhook, with the first of `objects` that it matches or else with a made-up one.
#[tracing::instrument(skip_all)]
pub async fn probe(
    cluster: &Cluster,
    apiservers: &[Cluster],
    webhook: &Registration,
    objects: &[Value],
    options: ProbeOptions,
    evidence: &mut Evidence,
) {
    let request = match choose_request(cluster, evidence, webhook, objects).await {
        Ok(request) => request,
        Err(why) => {
            evidence
                .not_checked
                .push(NotChecked::new(subject(webhook), why));
            return;
        }
    };
    let result = describe(&request, webhook, options.text_policy);
    let review = result.review.clone();
    let mut probe = Probe {
        cluster,
        apiservers,
        evidence,
        webhook,
        request,
        text_filter: text_filter_for(review.as_bytes(), result.text_policy),
        result,
        unattributed: None,
        not_checked: Vec::new(),
        lost_request: None,
    };
    probe.run(options.count).await;
    let Probe {
        result,
        not_checked,
        lost_request,
        ..
    } = probe;
    evidence.probes.insert(webhook.to_string(), result);
    evidence.not_checked.extend(not_checked);
    if evidence.lost_request.is_none() {
        evidence.lost_request = lost_request;
    }
}

fn subject(webhook: &Registration) -> String {
    format!("the probe of {webhook}")
}

/// The error says why no request can be made.
async fn choose_request<'a>(
    cluster: &Cluster,
    evidence: &'a Evidence,
    webhook: &'a Registration,
    objects: &[Value],
) -> Result<ProbeRequest<'a>, String> {
    let catalog = &evidence.catalog;
    if webhook.webhook_type == WebhookType::Conversion {
        return ConversionProbe::of(catalog, webhook).map(ProbeRequest::Lists);
    }
    if !webhook.takes_dry_runs() {
        return Err(format!(
            "its sideEffects is {:?}, so the apiserver refuses dry runs for it",
            webhook.side_effects
        ));
    }
    let mut first_exclusion = None;
    for object in objects {
        let exclusion = match DryRun::of_manifest(cluster, catalog, object.clone()).await {
            Ok(dry_run) => match dry_run.exclusion(catalog, webhook) {
                None => return Ok(ProbeRequest::DryRun(dry_run)),
                Some(why) => why,
            },
            Err(why) => why,
        };
        first_exclusion.get_or_insert(exclusion);
    }
    if let Some(why) = first_exclusion {
        return Err(format!("it is not called for the object given: {why}"));
    }
    let made_up = DryRun::for_webhook(cluster, catalog, webhook).await?;
    Ok(ProbeRequest::DryRun(made_up))
}

/// The result of a probe with this request, before any call.
fn describe(
    request: &ProbeRequest<'_>,
    webhook: &Registration,
    text_policy: TextPolicy,
) -> ProbeResult {
    match request {
        ProbeRequest::DryRun(dry_run) => ProbeResult {
            title: format!("a dry-run {}", dry_run.title()),
            object: Some(dry_run.object.clone()),
            is_incomplete_object: dry_run.is_incomplete_probe(),
            review: dry_run.review(webhook.review_version()),
            text_policy: if dry_run.is_empty_probe() {
                TextPolicy::Keep
            } else {
                text_policy
            },
            ..ProbeResult::default()
        },
        ProbeRequest::Lists(conversion) => ProbeResult {
            title: "a list in each served version".into(),
            review: conversion.review(""),
            text_policy,
            ..ProbeResult::default()
        },
    }
}

impl Probe<'_> {
    async fn run(&mut self, count: u32) {
        let webhook = self.webhook;
        for apiserver in self.apiservers {
            for _ in 0..count {
                if let Err(why) = self.send_request(apiserver).await {
                    self.not_checked.push(why.not_checked(subject(webhook)));
                    break;
                }
            }
        }
        let answered = self.result.via_apiserver.answered_ms.len();
        self.result.is_answered_everywhere = answered == self.apiservers.len() * count as usize;
        match self.call_directly(count).await {
            Ok(direct) => self.result.direct = direct,
            // Direct calls are missed only where there is a failure to explain.
            Err(_) if self.result.via_apiserver.failed_ms.is_empty() => {}
            Err(why) => self
                .not_checked
                .push(why.not_checked(format!("a direct call to {webhook}"))),
        }
        if self.evidence.needs_tls_that_we_lack(webhook) {
            self.result.direct.retain(|server| !server.fails_in_tls());
        }
        if self.may_have_met_a_busy_moment() {
            // Only an answer adds to what is known, and `send_request` notes that.
            let connection = self
                .cluster
                .with_own_connection()
                .unwrap_or_else(|_| self.cluster.clone());
            let _ = tokio::time::timeout(RETRY_TIMEOUT, self.send_request(&connection)).await;
        }
        if let Some(error) = self.unattributed.take() {
            self.attribute(error);
        }
    }

    /// Sends one request through the apiserver, and notes what it shows of the webhook.
    async fn send_request(&mut self, cluster: &Cluster) -> Result<(), NotCalled> {
        let before = self.read_metrics(cluster).await;
        let start = Instant::now();
        let mut reach = Reach::Yes;
        let error = match &mut self.request {
            ProbeRequest::DryRun(dry_run) => {
                let result = dry_run
                    .submit(cluster, DryRunOptions::default())
                    .await
                    .object;
                reach = reach::of(self.evidence, self.webhook, dry_run, &result);
                result.err()
            }
            ProbeRequest::Lists(conversion) => {
                let listed = conversion.list(cluster).await;
                if listed.is_ok() && !conversion.has_stored_object() {
                    return Err(NotCalled::because(
                        "no object is stored, so the apiserver has nothing to convert",
                    ));
                }
                listed.err()
            }
        };
        let request_ms = millis(start.elapsed());
        if self.lost_request.is_none() {
            self.lost_request = cluster.lost_request();
        }
        let after = self.read_metrics(cluster).await;
        let mut counted = self.counted(before.as_ref(), after.as_ref());
        let most_calls = 1 + u64::from(self.webhook.is_reinvoked);
        let is_only_ours = counted
            .as_ref()
            .is_some_and(|counted| counted.calls <= most_calls);
        if reach == Reach::Unknown && counted.as_ref().is_some_and(|counted| counted.calls > 0) {
            tokio::time::sleep(QUIET_TIME).await;
            let later = self.counted(after.as_ref(), self.read_metrics(cluster).await.as_ref());
            if !is_only_ours || later.is_none_or(|later| later.calls > 0) {
                counted = None;
            }
        }
        let own_ms = match &counted {
            Some(counted) if is_only_ours => counted.latency.mean_ms(),
            _ => None,
        };
        let took_ms = own_ms.unwrap_or(request_ms);
        match attempt::judge(
            self.webhook,
            reach,
            error,
            counted.as_ref(),
            request_ms,
            self.text_filter,
        ) {
            ProbeRequestResult::NotCalled(why) => return Err(why),
            ProbeRequestResult::Unattributed(error) => self.unattributed = Some(error),
            ProbeRequestResult::Answered(refusal) => {
                self.result.via_apiserver.answered_ms.push(own_ms);
                self.result.refusal = refusal.map(|error| {
                    let shown = error.shown(self.text_filter);
                    ShownError::new(error, &shown)
                });
            }
            ProbeRequestResult::Failed(error) => self.note_failure(took_ms, error),
        }
        self.result.slowest_ms = self.result.slowest_ms.max(took_ms);
        Ok(())
    }

    fn counted(
        &self,
        before: Option<&MetricsSnapshot>,
        after: Option<&MetricsSnapshot>,
    ) -> Option<CallCounts> {
        Some(after?.since(before?)?.of(&self.webhook.into()))
    }

    /// `None` if they cannot be read, or do not count this kind of webhook by name.
    async fn read_metrics(&self, cluster: &Cluster) -> Option<MetricsSnapshot> {
        if matches!(self.request, ProbeRequest::Lists(_)) || self.evidence.metrics.is_none() {
            return None;
        }
        cluster.metrics_snapshot().await.ok()
    }

    fn note_failure(&mut self, took_ms: f64, error: Option<ApiError>) {
        let calls = &mut self.result.via_apiserver;
        calls.failed_ms.push(took_ms);
        if let Some(error) = error {
            let shown = self.text_filter.prose(error.message.as_str());
            calls.last_error = Some(ShownError::new(error, &shown));
        }
    }

    /// How many direct calls to each server could add to what is known.
    fn direct_calls_needed(&self, count: u32) -> u32 {
        let calls = &self.result.via_apiserver;
        let endpoints = self.evidence.endpoints(self.webhook).unwrap_or_default();
        let is_slow_and_untimed =
            calls.answered_ms.contains(&None) && is_slow(self.result.slowest_ms, self.webhook);
        if !calls.failed_ms.is_empty() || self.unattributed.is_some() {
            count.max(FEWEST_CALLS_AFTER_A_FAILURE)
        } else if matches!(self.request, ProbeRequest::Lists(_)) {
            1
        } else if calls.sent() == 0 {
            0
        } else if endpoints.len() > 1 {
            // To compare their times. The first call to each also opens the port-forward.
            2
        } else if self.result.refusal.is_some() || is_slow_and_untimed {
            1
        } else {
            0
        }
    }

    async fn call_directly(&self, count: u32) -> Result<Vec<DirectCalls>, NotCalled> {
        let count = self.direct_calls_needed(count);
        if count == 0 {
            return Ok(Vec::new());
        }
        let webhook = self.webhook;
        let clients = direct::clients(
            self.cluster,
            self.evidence,
            webhook,
            self.result.text_policy,
        )
        .await?;
        let calls = clients.iter().map(async |client| match &self.request {
            ProbeRequest::DryRun(dry_run) => client.repeat(dry_run, webhook, count).await,
            ProbeRequest::Lists(conversion) => conversion.call(client).await,
        });
        Ok(join_all(calls).await)
    }

    /// One timeout beside quick direct calls may have been a busy moment, and no firewall.
    fn may_have_met_a_busy_moment(&self) -> bool {
        let ProbeResult {
            via_apiserver,
            direct,
            ..
        } = &self.result;
        let is_quick = |server: &DirectCalls| {
            server.failure().is_none() && server.quickest_ms() < millis(RETRY_TIMEOUT) / 3.0
        };
        let is_lone_timeout =
            via_apiserver.sent() == 1 && via_apiserver.has_timed_out(self.webhook);
        is_lone_timeout && !direct.is_empty() && direct.iter().all(is_quick)
    }

    /// The error for an unusable patch may name no webhook, so this one's own patch decides.
    fn attribute(&mut self, error: ApiError) {
        let diagnoses = diagnose(&error.message);
        let is_undecodable = diagnoses
            .first()
            .is_some_and(|first| first.causes == [Cause::InvalidPatch.into()]);
        let fails_likewise = |call: &DirectCall| {
            call.has_unusable_patch()
                && (call.verdict.cause == Some(Cause::InvalidPatch)) == is_undecodable
        };
        if self.result.direct_failures().any(fails_likewise) {
            return self.note_failure(self.result.slowest_ms, Some(error));
        }
        let why = format!(
            "the request fails with an error that names no webhook, and webhook-tap trace shows \
             whose it is: {}",
            capped(&self.text_filter.prose(error.message), 300)
        );
        self.not_checked
            .push(NotChecked::new(subject(self.webhook), why));
    }
}
