//! Watching an attach that is in force, for whatever should end it.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::json;
use tokio::time::sleep;

use super::local::LocalProxy;
use super::objects::{JANITOR_POD_SUFFIX, UPSTREAM_CA_KEY};
use super::outcome::{AttachEnd, AttachFault};
use super::plan::AttachPlan;
use super::route_watch;
use super::separate_copy::{CopyDeleted, SeparateCopy};
use crate::cluster::{ApiError, Cluster, kinds};
use crate::session::copies::CopyFollower;
use crate::session::guard::SessionGuard;
use crate::session::liveness::is_alive;
use crate::session::propagation::Coverage;
use crate::session::undo_record::{ChangePhase, ObjectField, targets};
use crate::session::watch::{RevertedChange, watch_until};
use crate::util::json::typed;
use crate::webhooks::{ClientConfig, WebhookId};

/// The pause between two checks of the proxies, the janitors and the record.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What was seen that ends an attach.
pub enum EndTrigger {
    /// A change no longer holds, because of a controller or because someone is restoring.
    Reverted(RevertedChange),
    /// A copy has gone, by mistake or because someone is restoring.
    CopyDeleted(CopyDeleted),
    /// Something whose meaning is plain already.
    End(AttachEnd),
}

/// Keeps the copies and the proxy's trust roots up to date, until the attach must end.
pub async fn until_end(
    guard: &SessionGuard,
    plan: &AttachPlan,
    local: Option<&LocalProxy>,
    separate_copy: Option<SeparateCopy<'_>>,
    proven_on: Coverage,
) -> EndTrigger {
    tokio::select! {
        biased;
        () = sleep(plan.options.ttl) => EndTrigger::End(AttachEnd::Expired),
        trigger = watch_changes(guard, separate_copy) => trigger,
        fault = follow_ca_bundle(&guard.cluster, plan, local) => EndTrigger::End(AttachEnd::Fault(fault)),
        end = until_unhealthy(guard) => EndTrigger::End(end),
        end = until_route_is_lost(guard, plan, proven_on) => EndTrigger::End(end),
    }
}

/// Ends when an apiserver cannot reach the proxy, with the cause of that if there is one to be seen.
async fn until_route_is_lost(
    guard: &SessionGuard,
    plan: &AttachPlan,
    proven_on: Coverage,
) -> AttachEnd {
    let error = route_watch::until_unreachable(guard, plan, proven_on).await;
    if let Some(end) = ended_by_others(guard).await {
        return end;
    }
    let fault = find_fault(guard).await;
    AttachEnd::Fault(fault.unwrap_or(AttachFault::RouteLost(error.message)))
}

/// Keeps each copy like its original, until a change is reverted or a copy is deleted.
async fn watch_changes(
    guard: &SessionGuard,
    mut separate_copy: Option<SeparateCopy<'_>>,
) -> EndTrigger {
    let mut copies = CopyFollower::default();
    let changes = guard
        .record
        .undo
        .changes_in(&[ChangePhase::Switch, ChangePhase::Preparation]);
    watch_until(
        &guard.cluster,
        &targets(&changes),
        async |target, object| {
            let reverted = RevertedChange::all_in(&guard.record, target, &object);
            if let Some(reverted) = reverted.into_iter().next() {
                return Some(EndTrigger::Reverted(reverted));
            }
            copies.follow(guard, target, &object).await;
            let followed = separate_copy
                .as_mut()?
                .follow(&guard.cluster, &object)
                .await;
            followed.err().map(EndTrigger::CopyDeleted)
        },
    )
    .await
}

/// Has the proxy trust a CA that is rotated meanwhile, and ends if it cannot keep up.
async fn follow_ca_bundle(
    cluster: &Cluster,
    plan: &AttachPlan,
    local: Option<&LocalProxy>,
) -> AttachFault {
    if plan.watched_certificate().is_some() && plan.state.trust_roots_file.is_some() {
        // That proxy follows the rotation itself, by the webhook's Secret.
        return std::future::pending().await;
    }
    let webhook = WebhookId::from(plan.state.webhook());
    let mut trusted = plan.state.webhook().client_config.ca_bundle_bytes();
    watch_until(
        cluster,
        &[ObjectField::of_webhook(&webhook)],
        async |_, object| {
            let bundle = match plan.undo.changes[0].as_client_config() {
                Some(change) => change.their_bundle(&object)?.0,
                None => typed::<ClientConfig>(&webhook.entry(&object)?["clientConfig"])
                    .ca_bundle_bytes(),
            };
            if bundle.trim_ascii() == trusted.trim_ascii() {
                return None;
            }
            trusted = bundle;
            trust_ca_bundle(cluster, plan, local, &trusted).await.err()
        },
    )
    .await
}

/// Gives the proxy a new `caBundle`.
async fn trust_ca_bundle(
    cluster: &Cluster,
    plan: &AttachPlan,
    local: Option<&LocalProxy>,
    bundle: &[u8],
) -> Result<(), AttachFault> {
    if plan.own_certificate.is_some() && plan.watched_certificate().is_none() {
        return Err(AttachFault::CannotFollowRotation);
    }
    let config = ClientConfig {
        ca_bundle: Some(BASE64_STANDARD.encode(bundle)),
        ..ClientConfig::default()
    };
    let Some(pem) = config
        .trust_roots_file()
        .map_err(AttachFault::CaBundleCorrupted)?
    else {
        // An upgrade often empties it for a moment, until an injector fills it in again.
        tracing::warn!("caBundle is now empty, so the proxy keeps trusting the last one");
        return Ok(());
    };
    match local {
        Some(local) => local.trust(&pem),
        None => send_to_pods(cluster, plan, &pem)
            .await
            .map_err(AttachFault::CaBundleNotDelivered)?,
    }
    Ok(())
}

async fn send_to_pods(cluster: &Cluster, plan: &AttachPlan, pem: &str) -> Result<(), ApiError> {
    let secret = json!({"data": {UPSTREAM_CA_KEY: BASE64_STANDARD.encode(pem)}});
    cluster
        .patch(kinds::SECRETS, &plan.namespace, &plan.name(), &secret)
        .await?;
    // Any change to a pod has the kubelet refresh its volumes, which otherwise takes a minute.
    let touch = json!({"metadata": {"annotations": {"webhook-tap/refreshed": Timestamp::now()}}});
    for pod in plan.proxy_pod_names() {
        let _ = cluster
            .patch(kinds::PODS, &plan.namespace, &pod, &touch)
            .await;
    }
    Ok(())
}

/// Ends when a proxy, a janitor or the record has gone.
async fn until_unhealthy(guard: &SessionGuard) -> AttachEnd {
    loop {
        sleep(HEALTH_CHECK_INTERVAL).await;
        if let Some(fault) = find_fault(guard).await {
            return AttachEnd::Fault(fault);
        }
        if matches!(guard.current_record().await, Ok(None)) {
            return why_others_ended(guard).await;
        }
    }
}

/// How the attach ended, if `detach` or a janitor has begun to restore it.
pub async fn ended_by_others(guard: &SessionGuard) -> Option<AttachEnd> {
    if guard.is_ended().await {
        Some(why_others_ended(guard).await)
    } else {
        None
    }
}

/// The fault that made a janitor restore, if there is one to be seen.
async fn why_others_ended(guard: &SessionGuard) -> AttachEnd {
    find_fault(guard)
        .await
        .map_or(AttachEnd::Detached, AttachEnd::Fault)
}

async fn find_fault(guard: &SessionGuard) -> Option<AttachFault> {
    if guard.janitor.found_command_silent() {
        return Some(AttachFault::CommandWasSilent);
    }
    let undo = &guard.record.undo;
    let mut has_proxy = undo.proxies.is_empty();
    for path in &undo.proxies {
        has_proxy = has_proxy || is_alive(&guard.cluster, path).await;
    }
    if !has_proxy {
        return Some(AttachFault::ProxyDied);
    }
    if let Some(pod) = undo
        .created
        .iter()
        .find(|path| path.ends_with(JANITOR_POD_SUFFIX))
    {
        let is_gone = !is_alive(&guard.cluster, pod).await;
        return is_gone.then_some(AttachFault::JanitorPodGone);
    }
    // The process also exits, with nothing wrong, when it sees that the record has gone.
    let is_gone = !guard.janitor.is_running() && !guard.is_ended().await;
    is_gone.then_some(AttachFault::JanitorProcessGone)
}
