//! `tail`: the records of the sidecars behind a Service.

mod missed_calls;

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use crate::cluster::{Cluster, ObjectName, ServiceFields, suggest};
use crate::output::{RecordFormat, RecordPrinter};
use crate::pods::PodFields;
use crate::pods::logs::LogFollower;
use crate::record::{Record, RecordFilter};
use crate::util::text::counted;
use crate::view::LiveView;
use crate::webhooks::{Registration, WebhookSelector};
use missed_calls::ExpectedCalls;

/// How long the last records may take to be printed after Ctrl-C.
const LAST_PRINT_TIMEOUT: Duration = Duration::from_secs(1);

/// Whose records `tail` prints, and which of them.
pub struct TailOptions {
    /// With none, all the webhooks that `service` serves.
    pub webhook: Option<WebhookSelector>,
    pub service: Option<ObjectName>,
    pub since: Duration,
    pub follow: bool,
    pub filter: RecordFilter,
    pub format: Option<RecordFormat>,
}

/// The logs of the sidecars behind one Service.
pub struct SidecarLogs {
    follower: LogFollower,
    pods: Vec<Pod>,
    /// The webhooks whose calls are printed. With none, all calls are.
    webhooks: Vec<Registration>,
    expected: ExpectedCalls,
    options: TailOptions,
}

impl SidecarLogs {
    /// Finds the Service and those of its pods that have the sidecar.
    pub async fn find(cluster: &Cluster, options: TailOptions) -> Result<Self> {
        let mut webhooks = Vec::new();
        let mut name = options.service.clone().unwrap_or_default();
        if let Some(selector) = &options.webhook {
            webhooks = selector.choose(&cluster.webhooks(Some(selector)).await?)?;
            name = selector.one_service(&webhooks)?.service;
        } else if name.namespace.is_empty() {
            name.namespace = cluster.default_namespace().into();
        }
        let service = cluster.service(&name).await?;
        let Some(selector) = service.pod_selector() else {
            bail!("the Service {name} has no selector, so it has no pods to follow");
        };
        let pods = with_sidecar(cluster.pods_of(&service).await?, &name, options.follow)?;
        let since = Timestamp::now() - options.since;
        // A user who may not list the webhooks can still follow a Service.
        let mut called = webhooks.clone();
        if called.is_empty() {
            called = cluster.webhooks(None).await.unwrap_or_default();
            called.retain(|webhook| webhook.service().is_some_and(|to| to.service == name));
        }
        Ok(Self {
            expected: ExpectedCalls {
                cluster: cluster.clone(),
                service,
                webhooks: called,
            },
            follower: LogFollower::new(cluster, &name.namespace, &selector.to_string(), since),
            pods,
            webhooks,
            options,
        })
    }

    /// Prints what has been logged so far, and with `follow` all that comes, until the reader goes
    /// or the user interrupts. Until the past has been printed, a signal ends the process.
    pub async fn print<F: Future<Output = ()>>(
        mut self,
        live: &LiveView,
        listen_for_interrupt: impl FnOnce() -> Result<F>,
    ) -> Result<()> {
        let wanted = |record: &Record| {
            let mut webhooks = self.webhooks.iter();
            (self.webhooks.is_empty() || webhooks.any(|webhook| is_call_to(webhook, record)))
                && self.options.filter.admits(record)
        };
        let mut printer = RecordPrinter::new(self.options.format);
        let past = self.follower.read_past(&self.pods, wanted).await?;
        let has_reader = printer.print(live.show(&past)).await?;
        if !has_reader {
            return Ok(());
        }
        if !self.options.follow {
            if past.is_empty() {
                self.expected.warn_if_missed().await;
            }
            return Ok(());
        }
        let missed_calls = async {
            self.expected.keep_looking().await;
            std::future::pending().await
        };
        let follow = async {
            loop {
                let records = self.follower.next(wanted).await;
                if !printer.print(live.show(&records)).await? {
                    return Ok(());
                }
            }
        };
        tokio::select! {
            result = follow => return result,
            () = missed_calls => {}
            () = listen_for_interrupt()? => {}
        }
        // These failures were still waiting for the kubelet to explain them.
        let held = self.follower.release(Duration::ZERO);
        let _ = tokio::time::timeout(LAST_PRINT_TIMEOUT, printer.print(&held)).await;
        Ok(())
    }
}

/// Those of a Service's pods that have the sidecar. A Service with no pods can still be followed.
fn with_sidecar(mut pods: Vec<Pod>, service: &ObjectName, follow: bool) -> Result<Vec<Pod>> {
    let total = pods.len();
    pods.retain(PodFields::has_sidecar);
    if total > 0 && pods.is_empty() {
        let inject = suggest("inject");
        bail!("no pod behind the Service {service} has the sidecar; add it with `{inject}`");
    }
    if total == 0 && !follow {
        bail!("the Service {service} has no pods; start its workload");
    }
    let all = counted(total, "pod");
    if pods.len() < total {
        let some = pods.len();
        tracing::warn!("only {some} of {all} have the sidecar; calls to the others are not shown");
    } else {
        tracing::info!("reading {all} behind the Service {service}");
    }
    Ok(pods)
}

/// Whether the record is of a call to this webhook. The path counts too, since a sidecar does not
/// know the names of webhooks that register themselves.
fn is_call_to(webhook: &Registration, record: &Record) -> bool {
    let same_path = |path: &str| path.trim_end_matches('/') == webhook.path().trim_end_matches('/');
    let mut names = record.webhook.iter().flat_map(|names| names.split(','));
    record.path.as_deref().is_none_or(same_path) || names.any(|name| name == webhook.name)
}
