//! Noticing that the apiserver counts calls to a webhook while its sidecars see none, so that an
//! empty `tail` is not taken for a quiet webhook.

use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use tokio::time::sleep;

use crate::cluster::{Cluster, suggest};
use crate::pods::PodFields;
use crate::pods::logs::has_recent_review;
use crate::util::text::counted;
use crate::webhooks::{Apiservers, Registration};

/// The first time over which calls are counted. Each next one is twice as long, since a page of
/// metrics costs the apiserver something.
const FIRST_WINDOW: Duration = Duration::from_secs(2);
const LONGEST_WINDOW: Duration = Duration::from_secs(120);
/// How long a call's record may take to reach the log.
const LOG_DELAY: Duration = Duration::from_secs(1);

/// The webhooks of one Service, whose calls its sidecars should see.
pub struct ExpectedCalls {
    pub cluster: Cluster,
    pub service: Service,
    pub webhooks: Vec<Registration>,
}

impl ExpectedCalls {
    /// Looks once.
    pub async fn warn_if_missed(&self) {
        self.look(FIRST_WINDOW).await;
    }

    /// Looks again and again, until it has warned.
    pub async fn keep_looking(&self) {
        let mut window = FIRST_WINDOW;
        while !self.look(window).await {
            sleep(window).await;
            window = LONGEST_WINDOW.min(window * 2);
        }
    }

    /// Returns whether it warned.
    async fn look(&self, window: Duration) -> bool {
        let Some(calls) = self.missed_calls(window).await else {
            return false;
        };
        tracing::warn!(
            "the apiserver counted {}, and no sidecar saw any: they go round the sidecars, or do \
             not get through. `{}` says which",
            counted(calls, "call"),
            suggest("check --probe")
        );
        true
    }

    /// `None` if no call was missed, or if that cannot be told.
    async fn missed_calls(&self, window: Duration) -> Option<u64> {
        if self.webhooks.is_empty() || self.sidecars_saw_a_call(window).await? {
            return None;
        }
        let start = tokio::time::Instant::now();
        let mut apiservers = Apiservers::find(&self.cluster).await.ok()?;
        sleep(window).await;
        let calls = apiservers.next_window().await?.total(&self.webhooks).calls;
        if calls == 0 {
            return None;
        }
        sleep(LOG_DELAY).await;
        if self
            .sidecars_saw_a_call(start.elapsed() + LOG_DELAY)
            .await?
        {
            None
        } else {
            Some(calls)
        }
    }

    async fn sidecars_saw_a_call(&self, within: Duration) -> Option<bool> {
        let pods = self.cluster.pods_of(&self.service).await.ok()?;
        for pod in pods
            .iter()
            .filter(|pod| pod.has_sidecar() && pod.phase() == "Running")
        {
            if has_recent_review(&self.cluster, pod, within).await.ok()? {
                return Some(true);
            }
        }
        Some(false)
    }
}
