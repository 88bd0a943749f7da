//! What the metrics do not say: which webhooks are registered, and how many apiservers there are.

use std::time::{Duration, Instant};

use crate::cluster::{ApiError, Cluster, kinds};
use crate::record::WebhookType;
use crate::webhooks::{Registration, WebhookSeries};

pub struct Listing {
    pub webhooks: Vec<Registration>,
    /// The types whose configurations could not be listed.
    pub unlisted: Vec<(WebhookType, ApiError)>,

    read_at: Instant,
}

impl Listing {
    pub async fn read(cluster: &Cluster) -> Self {
        let (mutating, validating) = tokio::join!(
            cluster.configurations_of(kinds::MUTATING),
            cluster.configurations_of(kinds::VALIDATING),
        );
        let (mut webhooks, mut unlisted) = (Vec::new(), Vec::new());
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

    /// The error of a read that never got an answer.
    pub fn unanswered(&self) -> Option<&ApiError> {
        let mut errors = self.unlisted.iter().map(|(_, error)| error);
        errors.find(|error| error.code.is_none())
    }

    pub fn covers(&self, series: &WebhookSeries) -> bool {
        let mut unlisted = self.unlisted.iter();
        !unlisted.any(|(webhook_type, _)| *webhook_type == series.webhook_type)
    }

    pub fn registrations(&self, series: &WebhookSeries) -> Vec<&Registration> {
        let is_its = |one: &&Registration| {
            one.name == series.name && one.webhook_type == series.webhook_type
        };
        self.webhooks.iter().filter(is_its).collect()
    }
}
