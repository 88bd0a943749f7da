//! The webhooks that are registered. The metrics lack their timeouts and configurations, and those
//! that were never called.

use std::time::{Duration, Instant};

use crate::cluster::{ApiError, Cluster, kinds};
use crate::record::WebhookType;
use crate::webhooks::{Registration, WebhookSeries};

/// The admission webhooks of the cluster, as last listed.
pub struct RegisteredWebhooks {
    pub webhooks: Vec<Registration>,
    /// The types whose configurations could not be listed.
    pub unlisted: Vec<(WebhookType, ApiError)>,

    read_at: Instant,
}

impl RegisteredWebhooks {
    pub async fn read(cluster: &Cluster) -> Self {
        let (mutating, validating) = tokio::join!(
            cluster.configurations_of(kinds::MUTATING),
            cluster.configurations_of(kinds::VALIDATING),
        );
        let mut webhooks = Vec::new();
        let mut unlisted = Vec::new();
        for (webhook_type, listed) in [
            (WebhookType::Mutating, mutating),
            (WebhookType::Validating, validating),
        ] {
            match listed {
                Ok(configurations) => webhooks.extend(Registration::all_in(&configurations)),
                Err(error) => unlisted.push((webhook_type, error)),
            }
        }
        Self {
            webhooks,
            unlisted,
            read_at: Instant::now(),
        }
    }

    pub fn age(&self) -> Duration {
        self.read_at.elapsed()
    }

    /// The error of a list request that got no answer, if there was one.
    pub fn unanswered(&self) -> Option<&ApiError> {
        let mut errors = self.unlisted.iter().map(|(_, error)| error);
        errors.find(|error| error.code.is_none())
    }

    /// Whether the webhooks of this type could be listed.
    pub fn covers(&self, series: &WebhookSeries) -> bool {
        let mut unlisted = self.unlisted.iter();
        !unlisted.any(|(webhook_type, _)| *webhook_type == series.webhook_type)
    }

    /// The webhooks whose calls this series counts.
    pub fn registrations(&self, series: &WebhookSeries) -> Vec<&Registration> {
        let is_its = |one: &&Registration| {
            one.name == series.name && one.webhook_type == series.webhook_type
        };
        self.webhooks.iter().filter(is_its).collect()
    }
}
