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
pub struct Counters {
    counts: BTreeMap<(String, bool), Counts>,
    /// When the apiserver started, which tells it from the others behind one address.
    pub apiserver: String,
}

impl Counters {
    fn parse(page: &str) -> Self {
        let started = page
            .lines()
            .find_map(|line| line.strip_prefix("process_start_time_seconds "));
        let mut counters = Self {
            apiserver: started.unwrap_or_default().into(),
            ..Self::default()
        };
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
                .counts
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
        self.counts
            .get(&(
                webhook.name.clone(),
                webhook.webhook_type == WebhookType::Mutating,
            ))
            .copied()
            .unwrap_or_default()
    }
}

impl Cluster {
    /// The mean time of each admission policy that has reported something, in milliseconds.
    pub async fn policy_times(&self) -> Result<BTreeMap<String, f64>, ApiError> {
        let page = self.send(Method::GET, "/metrics", None).await?;
        let mut totals = BTreeMap::<String, [f64; 2]>::new();
        for line in page.lines() {
            let Some(rest) =
                line.strip_prefix("apiserver_validating_admission_policy_check_duration_seconds_")
            else {
                continue;
            };
            let policy = rest
                .split_once("policy=\"")
                .and_then(|(_, rest)| rest.split('"').next());
            let value = rest
                .rsplit(' ')
                .next()
                .and_then(|value| value.parse::<f64>().ok());
            let part = ["sum{", "count{"]
                .iter()
                .position(|start| rest.starts_with(start));
            if let (Some(policy), Some(value), Some(part)) = (policy, value, part) {
                totals.entry(policy.into()).or_default()[part] += value;
            }
        }
        Ok(totals
            .into_iter()
            .map(|(policy, [sum, count])| (policy, 1000.0 * sum / count))
            .collect())
    }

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
