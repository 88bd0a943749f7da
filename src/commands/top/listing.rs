//! What the metrics do not say: which webhooks are registered, and how many apiservers there are.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::discovery::v1::EndpointSlice;

use crate::cluster::{ApiError, Cluster, kinds};
use crate::record::WebhookType;
use crate::webhooks::{Registration, Series};

/// An apiserver renews its Lease every 10 s, and a dead one's stays for an hour.
const LEASE_LAPSES_AFTER_SECONDS: i64 = 35;

pub struct Listing {
    pub webhooks: Vec<Registration>,
    /// The types whose configurations could not be listed.
    pub unlisted: Vec<(WebhookType, ApiError)>,
    pub apiservers: Result<usize, String>,
    read_at: Instant,
}

impl Listing {
    pub async fn read(cluster: &Cluster) -> Self {
        let (mutating, validating, apiservers) = tokio::join!(
            cluster.configurations_of(kinds::MUTATING),
            cluster.configurations_of(kinds::VALIDATING),
            count_apiservers(cluster),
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
            apiservers,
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

    pub fn covers(&self, series: &Series) -> bool {
        let mut unlisted = self.unlisted.iter();
        !unlisted.any(|(webhook_type, _)| *webhook_type == series.webhook_type)
    }

    pub fn registrations(&self, series: &Series) -> Vec<&Registration> {
        let is_its = |one: &&Registration| {
            one.name == series.name && one.webhook_type == series.webhook_type
        };
        self.webhooks.iter().filter(is_its).collect()
    }
}

async fn count_apiservers(cluster: &Cluster) -> Result<usize, String> {
    let (leases, slices) = tokio::join!(
        cluster.list::<Lease>(
            "kube-system",
            "apiserver.kubernetes.io/identity=kube-apiserver"
        ),
        cluster.list::<EndpointSlice>("default", "kubernetes.io/service-name=kubernetes"),
    );
    let renewal = |lease: &Lease| Some(lease.spec.as_ref()?.renew_time.as_ref()?.0.as_second());
    let renewals: Vec<_> = leases.iter().flatten().filter_map(renewal).collect();
    // There is a slice for each address family.
    let endpoints = slices.iter().flatten().map(endpoints_in).max();
    match (live_leases(&renewals).max(endpoints.unwrap_or(0)), leases) {
        (0, Err(error)) => Err(error.message),
        (0, Ok(_)) => Err("the cluster lists no Lease or endpoint of theirs".into()),
        (count, _) => Ok(count),
    }
}

/// The field's type differs between the versions of the API that this builds against.
fn endpoints_in(slice: &EndpointSlice) -> usize {
    serde_json::json!(slice.endpoints)
        .as_array()
        .map_or(0, Vec::len)
}

/// Against the newest renewal, since our own clock may be off.
fn live_leases(renewals: &[i64]) -> usize {
    let newest = renewals.iter().max().copied().unwrap_or(0);
    let is_live = |renewed: &&i64| newest - **renewed <= LEASE_LAPSES_AFTER_SECONDS;
    renewals.iter().filter(is_live).count()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_lease_that_is_no_longer_renewed_is_no_apiserver() {
        assert_eq!(super::live_leases(&[1000, 991, 400]), 2);
    }
}
