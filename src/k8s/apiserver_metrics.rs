//! The apiserver's own counts of webhook calls. They are one apiserver's, since its start.

use std::collections::BTreeMap;

use http::Method;

use super::{ApiError, Cluster, Registration};
use crate::record::WebhookType;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub calls: u64,
    pub failed_open: u64,
}

/// By webhook name, and whether it is a mutating one. The metrics do not name the configuration.
#[derive(Default)]
pub struct Counters(BTreeMap<(String, bool), Counts>);

impl Counters {
    fn parse(page: &str) -> Self {
        let mut counters = Self::default();
        for line in page
            .lines()
            .filter_map(|line| line.strip_prefix("apiserver_admission_webhook_"))
        {
            let Some((metric, (labels, value))) = line
                .split_once('{')
                .and_then(|(metric, rest)| Some((metric, rest.rsplit_once("} ")?)))
            else {
                continue;
            };
            let label = |key: &str| {
                labels
                    .split(',')
                    .find_map(|pair| {
                        pair.strip_prefix(key)?
                            .strip_prefix("=\"")?
                            .strip_suffix('"')
                    })
                    .unwrap_or_default()
            };
            let counts = counters
                .0
                .entry((label("name").into(), label("type") == "admit"))
                .or_default();
            *match metric {
                "request_total" => &mut counts.calls,
                "fail_open_count" => &mut counts.failed_open,
                _ => continue,
            } += value.parse::<f64>().unwrap_or(0.0) as u64;
        }
        counters
    }

    pub fn of(&self, webhook: &Registration) -> Counts {
        self.0
            .get(&(
                webhook.name.clone(),
                webhook.webhook_type == WebhookType::Mutating,
            ))
            .copied()
            .unwrap_or_default()
    }
}

impl Cluster {
    pub async fn counters(&self) -> Result<Counters, ApiError> {
        self.send(Method::GET, "/metrics", None)
            .await
            .map(|page| Counters::parse(&page))
            .map_err(|mut error| {
                if error.code == Some(403) {
                    error.message =
                        "permission denied: grant the verb get on the non-resource URL /metrics"
                            .into();
                }
                error
            })
    }
}
