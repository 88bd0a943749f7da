//! The records of the sidecars behind a Service.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use crate::pods::logs::Follower;

use crate::cluster::{Cluster, ObjectName, ServiceFields, suggest};
use crate::pods::PodFields;
use crate::record::{Filter, Record};
use crate::util::text::counted;
use crate::webhooks::{Registration, Selector};

pub struct Options {
    /// With none, all the webhooks that `service` serves.
    pub webhook: Option<Selector>,
    pub service: Option<ObjectName>,
    pub since: Duration,
    pub follow: bool,
    pub filter: Filter,
}

pub struct Tail {
    follower: Follower,
    pods: Vec<Pod>,
    wanted: Wanted,
}

struct Wanted {
    webhooks: Vec<Registration>,
    filter: Filter,
}

impl Tail {
    pub async fn start(cluster: &Cluster, options: Options) -> Result<Self> {
        let (mut webhooks, mut name) = (Vec::new(), options.service.unwrap_or_default());
        if let Some(selector) = &options.webhook {
            webhooks = selector.choose(&cluster.webhooks(Some(selector)).await?)?;
            name = selector.one_service(&webhooks)?.service;
        } else if name.namespace.is_empty() {
            cluster
                .client
                .default_namespace()
                .clone_into(&mut name.namespace);
        }
        let service = cluster.service(&name).await?;
        let selector = service
            .pod_selector()
            .map(|selector| selector.to_string())
            .with_context(|| {
                format!("the Service {name} has no selector, so it has no pods to follow")
            })?;
        let mut pods = cluster.pods_of(&service).await?;
        let total = pods.len();
        pods.retain(PodFields::has_sidecar);
        match (pods.len(), total) {
            (0, 1..) => bail!(
                "no pod behind the Service {name} has the sidecar; add it with `{}`",
                suggest("inject")
            ),
            (0, 0) if !options.follow => {
                bail!("the Service {name} has no pods; start its workload")
            }
            (with, _) if with < total => tracing::warn!(
                "only {with} of {} have the sidecar; calls to the others are not shown",
                counted(total, "pod")
            ),
            _ => tracing::info!(
                "reading {} behind the Service {name}",
                counted(total, "pod")
            ),
        }

        Ok(Self {
            follower: Follower::new(
                cluster,
                &name.namespace,
                &selector,
                Timestamp::now() - options.since,
            ),
            pods,
            wanted: Wanted {
                webhooks,
                filter: options.filter,
            },
        })
    }

    /// What has been logged so far. Call it once, before `next`.
    pub async fn backlog(&mut self) -> Result<Vec<Record>> {
        self.follower
            .backlog(&self.pods, |record| self.wanted.admits(record))
            .await
    }

    pub async fn next(&mut self) -> Vec<Record> {
        self.follower
            .next(|record| self.wanted.admits(record))
            .await
    }

    /// The failures that were still waiting for the kubelet to explain them.
    pub fn finish(mut self) -> Vec<Record> {
        self.follower.release(Duration::ZERO)
    }
}

impl Wanted {
    fn admits(&self, record: &Record) -> bool {
        // By path too, since a sidecar does not know the names of webhooks that register themselves.
        let is_call_to = |webhook: &Registration| {
            let same_path =
                |path: &str| path.trim_end_matches('/') == webhook.path().trim_end_matches('/');
            let mut names = record.webhook.iter().flat_map(|names| names.split(','));
            record.path.as_deref().is_none_or(same_path) || names.any(|name| name == webhook.name)
        };
        (self.webhooks.is_empty() || self.webhooks.iter().any(is_call_to))
            && self.filter.admits(record)
    }
}
