//! Watching an attach that is in force, for whatever should end it.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::sleep;

use super::Ending;
use super::objects::UPSTREAM_CA;
use super::plan::Plan;
use crate::cluster::{ApiError, kinds};
use crate::session::guard::Guard;
use crate::session::liveness::is_alive;
use crate::session::undo_record::{Place, Step};
use crate::session::watch::{Damage, inspect_until, until_damaged};
use crate::tls::{Bundle, Current};
use crate::util::json::typed;
use crate::webhooks::{ClientConfig, WebhookId};

const LOOK: Duration = Duration::from_secs(1);

pub async fn until_reverted(guard: &Guard) -> Damage {
    let undo = &guard.entry.undo;
    let changes = [
        undo.changes_of(Step::Switch),
        undo.changes_of(Step::Preparation),
    ]
    .concat();
    until_damaged(guard, &changes, |change, object| change.damage(object)).await
}

/// For a session that someone else has restored.
pub async fn ended_by_others(guard: &Guard) -> Ending {
    fault(guard).await.map_or(Ending::Detached, Ending::Fault)
}

/// Has the proxy trust a CA that is rotated meanwhile, and ends if it cannot keep up.
pub async fn follow_rotation(
    guard: &Guard,
    plan: &Plan,
    local_bundle: Option<&Current<Bundle>>,
) -> Ending {
    if plan
        .own_certificate
        .as_ref()
        .is_some_and(|own| own.can_be_watched)
    {
        return std::future::pending().await;
    }
    let (webhook, mut trusted) = (WebhookId::from(plan.webhook()), plan.bundle());
    inspect_until(&guard.cluster, &[Place::of_webhook(&webhook)], async |_, object| {
        let bundle = match plan.undo.changes[0].as_redirect() {
            Some(redirect) => redirect.their_bundle(&object)?.0,
            None => typed::<ClientConfig>(&webhook.entry(&object)?["clientConfig"]).bundle(),
        };
        if bundle.trim_ascii() == trusted.trim_ascii() {
            return None;
        }
        match local_bundle {
            _ if plan.own_certificate.is_some() => {
                return Some(Ending::Fault("caBundle has changed, and the proxy cannot follow a rotation; attach again once it is over".into()));
            }
            Some(current) => current.offer("the webhook's caBundle", Bundle::from_pem(&bundle)),
            None => {
                if let Err(error) = send_to_pods(guard, plan, &bundle).await {
                    return Some(Ending::Fault(format!("the proxy cannot be given the new caBundle: {error}")));
                }
            }
        }
        trusted = bundle;
        None
    })
    .await
}

async fn send_to_pods(guard: &Guard, plan: &Plan, bundle: &[u8]) -> Result<(), ApiError> {
    let (cluster, namespace) = (&guard.cluster, &plan.namespace);
    let secret = json!({"data": {UPSTREAM_CA: BASE64_STANDARD.encode(bundle)}});
    cluster
        .patch(kinds::SECRETS, namespace, &plan.name(), &secret)
        .await?;
    // Any change to a pod has the kubelet refresh its volumes, which otherwise takes a minute.
    let touch = json!({"metadata": {"annotations": {"webhook-tap/refreshed": Timestamp::now()}}});
    for pod in plan
        .undo
        .proxies
        .iter()
        .filter_map(|path| path.rsplit('/').next())
    {
        let _ = cluster.patch(kinds::PODS, namespace, pod, &touch).await;
    }
    Ok(())
}

async fn fault(guard: &Guard) -> Option<String> {
    if let Some(reason) = guard.janitor.reason() {
        return Some(format!("the janitor restored, since {reason}"));
    }
    let undo = &guard.entry.undo;
    let mut alive = undo.proxies.is_empty();
    for path in &undo.proxies {
        alive = alive || is_alive(&guard.cluster, path).await;
    }
    match undo.created.iter().find(|path| path.ends_with("-janitor")) {
        _ if !alive => Some("the proxy has died".into()),
        Some(janitor) => {
            (!is_alive(&guard.cluster, janitor).await).then(|| "the janitor pod has gone".into())
        }
        // It also exits when it sees that the record has gone.
        None => (!guard.janitor.is_running() && !guard.is_ended().await)
            .then(|| "the janitor process has gone".into()),
    }
}

pub async fn until_broken(guard: &Guard) -> Ending {
    loop {
        sleep(LOOK).await;
        if let Some(fault) = fault(guard).await {
            return Ending::Fault(fault);
        }
        if guard.current().await.is_ok_and(|entry| entry.is_none()) {
            return ended_by_others(guard).await;
        }
    }
}
