//! The apiserver's own metrics of webhook calls.
//!
//! One read of `/metrics` covers one apiserver since its start, and a series appears with its
//! first call.

mod call_counts;
mod text;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};

use super::Registration;
use crate::cluster::{ApiError, Cluster};
use crate::output::NotChecked;
use crate::record::WebhookType;
use crate::util::text::{capped, lossy};
use crate::util::units::show_size;
pub use call_counts::{CallCounts, LatencyBucket};
pub use text::samples;

/// The most that is read of `/metrics`, after decompression.
const MAX_PAGE_SIZE: u64 = 256 << 20;
/// The metric that tells most apiserver processes apart.
const START_TIME: &str = "process_start_time_seconds";
/// A label that names the apiserver. It is only on the metrics of some configuration files, such as
/// the one for encryption.
const IDENTITY_LABEL: &str = "apiserver_id_hash";
/// The metric of each admission plugin that has webhooks or policies from the apiserver's disk.
const LOADED_FROM_DISK: &str = "apiserver_manifest_admission_config_controller_last_config_info";
/// Counters that tell apart two apiservers that started at the same time. They only rise, and no
/// apiserver is ahead of another in every series.
const EVER_RISING: [&str; 2] = ["apiserver_request_total", "process_cpu_seconds_total"];

/// The labels by which the metrics identify a webhook. They do not name its configuration, so
/// webhooks of one name and type share a series.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WebhookSeries {
    pub name: String,
    pub webhook_type: WebhookType,
}

impl From<&Registration> for WebhookSeries {
    fn from(webhook: &Registration) -> Self {
        Self {
            name: webhook.name.clone(),
            webhook_type: webhook.webhook_type,
        }
    }
}

/// One read of one apiserver's counters. [`super::Apiservers`] pairs such reads.
pub struct MetricsSnapshot {
    webhooks: BTreeMap<WebhookSeries, CallCounts>,
    /// When the apiserver started, which tells it from most others behind one address.
    pub apiserver: String,
    identity: Option<String>,
    ever_rising: HashMap<String, f64>,
    pub read_at: Instant,
    /// The admission plugins that load webhooks or policies from disk, which no list shows.
    pub plugins_from_disk: BTreeSet<String>,
}

/// The calls to each webhook between two snapshots, on one apiserver or summed over several.
#[derive(Clone, Debug, Default)]
pub struct MetricsWindow {
    pub length: Duration,
    pub webhooks: BTreeMap<WebhookSeries, CallCounts>,
}

impl MetricsSnapshot {
    pub fn parse(page: &str, read_at: Instant) -> Self {
        let mut snapshot = Self {
            webhooks: BTreeMap::new(),
            apiserver: String::new(),
            identity: None,
            ever_rising: HashMap::new(),
            read_at,
            plugins_from_disk: samples(page, |line| line.starts_with(LOADED_FROM_DISK))
                .map(|sample| sample.label("plugin").into())
                .collect(),
        };
        let is_wanted = |line: &str| {
            let of_webhooks = [
                "apiserver_admission_webhook_",
                "apiserver_admission_match_condition_evaluation_errors_total",
            ];
            let mut starts = of_webhooks.iter().chain(&EVER_RISING).chain(&[START_TIME]);
            starts.any(|start| line.starts_with(start))
        };
        for sample in samples(page, is_wanted) {
            if sample.name == START_TIME {
                snapshot.apiserver = sample.value.to_string();
            } else if EVER_RISING.contains(&sample.name) {
                snapshot
                    .ever_rising
                    .insert(sample.series.into(), sample.value);
            } else if let Some(metric) = sample.name.strip_prefix("apiserver_admission_")
                && sample.label("kind") != "policy"
            {
                let series = WebhookSeries {
                    name: super::original_name(sample.label("name")).into(),
                    webhook_type: match sample.label("type") {
                        "admit" => WebhookType::Mutating,
                        _ => WebhookType::Validating,
                    },
                };
                let counts = snapshot.webhooks.entry(series).or_default();
                counts.add_sample(metric, &sample);
            }
        }
        let identified = samples(page, |line| line.contains(IDENTITY_LABEL)).next();
        snapshot.identity = identified.map(|sample| sample.label(IDENTITY_LABEL).into());
        snapshot
    }

    /// A snapshot with no counters, of the apiserver that gives this address as its own.
    pub(super) fn of_address(address: &str) -> Self {
        Self {
            identity: Some(address.into()),
            ..Self::parse("", Instant::now())
        }
    }

    /// The note that webhooks or policies from disk were not checked, if there are any.
    pub fn note_on_disk_plugins(&self) -> Option<NotChecked> {
        if self.plugins_from_disk.is_empty() {
            return None;
        }
        let plugins: Vec<_> = self.plugins_from_disk.iter().cloned().collect();
        Some(NotChecked::new(
            format!(
                "what the apiserver loads from its disk for {}",
                plugins.join(" and ")
            ),
            "those static webhooks and policies act first and are in no list; \
             the apiserver's --admission-control-config-file names their manifests",
        ))
    }

    /// When the apiserver started, in seconds since the epoch.
    pub(super) fn start_time(&self) -> f64 {
        self.apiserver.parse().unwrap_or(0.0)
    }

    /// The webhook's calls since the apiserver's start.
    pub fn of(&self, webhook: &Registration) -> CallCounts {
        self.webhooks
            .get(&webhook.into())
            .cloned()
            .unwrap_or_default()
    }

    /// The calls since an earlier snapshot. It is `None` unless both are of one process, as two
    /// reads through [`Cluster::with_own_connection`] usually are.
    pub fn since(&self, earlier: &Self) -> Option<MetricsWindow> {
        let identities = self.identity.as_ref().zip(earlier.identity.as_ref());
        let has_risen = |(series, before): (&String, &f64)| {
            self.ever_rising
                .get(series)
                .is_some_and(|now| now >= before)
        };
        let is_same_process = self.apiserver == earlier.apiserver
            && identities.is_none_or(|(now, before)| now == before)
            && earlier.ever_rising.iter().all(has_risen)
            && (earlier.webhooks.keys()).all(|series| self.webhooks.contains_key(series));
        if !is_same_process {
            return None;
        }
        let unused = CallCounts::default();
        let change = |(series, now): (&WebhookSeries, &CallCounts)| {
            let before = earlier.webhooks.get(series).unwrap_or(&unused);
            Some((series.clone(), now.since(before)?))
        };
        Some(MetricsWindow {
            length: self.read_at.saturating_duration_since(earlier.read_at),
            webhooks: self.webhooks.iter().map(change).collect::<Option<_>>()?,
        })
    }
}

impl MetricsWindow {
    pub fn of(&self, series: &WebhookSeries) -> CallCounts {
        self.webhooks.get(series).cloned().unwrap_or_default()
    }

    /// The counts of these webhooks together. Webhooks of one name and type share a series, which
    /// is counted once.
    pub fn total<'a>(&self, webhooks: impl IntoIterator<Item = &'a Registration>) -> CallCounts {
        let series: BTreeSet<WebhookSeries> = webhooks.into_iter().map(Into::into).collect();
        let counts = series.iter().map(|series| self.of(series));
        counts.fold(CallCounts::default(), |sum, counts| sum.plus(&counts))
    }

    /// The sum of two apiservers' windows over about the same time.
    pub(super) fn plus(mut self, other: Self) -> Self {
        self.length = self.length.max(other.length);
        for (series, counts) in other.webhooks {
            let sum = self.webhooks.entry(series).or_default();
            *sum = sum.plus(&counts);
        }
        self
    }
}

/// The time that each admission policy's failed validations have taken in all, in milliseconds. The
/// apiserver does not time those that pass.
fn policy_times(page: &str) -> BTreeMap<String, f64> {
    const METRIC: &str = "apiserver_validating_admission_policy_check_duration_seconds_sum";
    let mut totals = BTreeMap::<String, f64>::new();
    for sample in samples(page, |line| line.starts_with(METRIC)) {
        *totals.entry(sample.label("policy").into()).or_default() += 1000.0 * sample.value;
    }
    totals
}

/// The text of the answer, or why it is not an apiserver's metrics.
fn decode_page(answer: &http::Response<bytes::Bytes>) -> Result<String, String> {
    let encoding = answer.headers().get(CONTENT_ENCODING);
    let body: Box<dyn Read> = if encoding.is_some_and(|encoding| encoding == "gzip") {
        Box::new(GzDecoder::new(&answer.body()[..]))
    } else {
        Box::new(&answer.body()[..])
    };
    let mut page = Vec::new();
    let length = body.take(MAX_PAGE_SIZE).read_to_end(&mut page);
    if length.map_err(|error| error.to_string())? as u64 == MAX_PAGE_SIZE {
        return Err(format!("it is over {}", show_size(MAX_PAGE_SIZE)));
    }
    let page = lossy(&page).into_owned();
    match answer.status() {
        status if !status.is_success() => Err(format!("{status}: {}", capped(page.trim(), 200))),
        _ if page.lines().any(|line| line.starts_with("apiserver_")) => Ok(page),
        _ => Err("it holds none of an apiserver's; does a proxy answer in its place?".into()),
    }
}

impl Cluster {
    /// The text of `/metrics`, and when it arrived.
    async fn metrics(&self) -> Result<(String, Instant), ApiError> {
        let request = http::Request::get("/metrics").header(ACCEPT_ENCODING, "gzip");
        let answer = self.fetch(request).await?;
        let read_at = Instant::now();
        let code = answer.status().as_u16();
        let page = decode_page(&answer).map_err(|why| ApiError {
            code: Some(code),
            message: match code {
                401 => "the apiserver does not accept these credentials; log in again".into(),
                403 => {
                    "permission denied: grant the verb get on the non-resource URL /metrics".into()
                }
                _ => format!("cannot read the apiserver's /metrics: {why}"),
            },
        })?;
        Ok((page, read_at))
    }

    /// The time of each admission policy's failed validations so far, in milliseconds.
    pub async fn policy_times(&self) -> Result<BTreeMap<String, f64>, ApiError> {
        Ok(policy_times(&self.metrics().await?.0))
    }

    /// Reads the counters of whichever apiserver this client reaches.
    pub async fn metrics_snapshot(&self) -> Result<MetricsSnapshot, ApiError> {
        let (page, read_at) = self.metrics().await?;
        Ok(MetricsSnapshot::parse(&page, read_at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(started: u32, rest: &str) -> MetricsSnapshot {
        let rest = rest.replace('@', "apiserver_admission_");
        MetricsSnapshot::parse(&format!("{START_TIME} {started}\n{rest}"), Instant::now())
    }

    #[test]
    fn a_window_tells_denials_failures_and_cancelled_calls_apart() {
        let before =
            r#"@webhook_request_total{code="200",name="a",rejected="false",type="admit"} 90"#;
        let after = r#"@webhook_request_total{code="200",name="a",rejected="false",type="admit"} 100
@webhook_request_total{code="403",name="a",rejected="true",type="admit"} 1
@webhook_request_total{code="503",name="a",rejected="true",type="admit"} 2
@webhook_request_total{code="503",name="a",rejected="false",type="admit"} 12
@webhook_request_total{code="200",name="a",rejected="false",type="validating"} 7
@webhook_rejection_count{error_type="no_error",name="a",type="admit"} 1
@webhook_rejection_count{error_type="calling_webhook_error",name="a",type="admit"} 2
@webhook_fail_open_count{name="a",type="admit"} 4
@match_condition_evaluation_errors_total{kind="webhook",name="a",type="admit"} 3
@match_condition_evaluation_errors_total{kind="policy",name="a",type="admit"} 50"#;
        let window = read(1, after).since(&read(1, before)).unwrap();
        let seen = window.of(&WebhookSeries {
            name: "a".into(),
            webhook_type: WebhookType::Mutating,
        });
        let outcomes = (seen.denied, seen.failed, seen.failed_open, seen.cancelled());
        assert_eq!((seen.calls, seen.condition_errors), (25, 3));
        assert_eq!(outcomes, (1, 6, 4, 8));
    }

    #[test]
    fn windows_of_two_apiservers_add_up_and_a_shared_name_counts_once() {
        let calls = |count| format!("@webhook_request_total{{name=\"a\"}} {count}");
        let window = |started, before, now| {
            let earlier = read(started, &calls(before));
            read(started, &calls(now)).since(&earlier).unwrap()
        };
        let entries =
            serde_json::json!({"webhooks": [{"name": "a"}, {"name": "a"}, {"name": "b"}]});
        let configuration = crate::cluster::kinds::VALIDATING.with_type_meta(entries);
        let webhooks = Registration::in_manifests(&[configuration]);
        let sum = window(1, 5000, 5002).plus(window(2, 10, 13));
        assert_eq!(sum.total(&webhooks).calls, 5);
    }

    #[test]
    fn reads_of_two_processes_give_no_window() {
        let calls = |count| format!("@webhook_request_total{{name=\"a\"}} {count}");
        let gets = |count| format!("apiserver_request_total{{verb=\"GET\"}} {count}");
        let named = |name| format!("x_info{{apiserver_id_hash=\"{name}\"}} 1");
        let follows = |now: &str, before: &str| read(1, now).since(&read(1, before)).is_some();
        assert!(follows(&calls(5), &calls(5)) && follows(&gets(6), &gets(5)));
        assert!(follows(&named("a"), "") && follows(&named("a"), &named("a")));
        assert!(read(2, &calls(5)).since(&read(1, &calls(5))).is_none());
        assert!(!follows(&calls(4), &calls(5)) && !follows("", &calls(5)));
        assert!(!follows(&gets(4), &gets(5)) && !follows("", &gets(5)));
        assert!(!follows(&named("a"), &named("b")));
    }

    #[test]
    fn a_page_that_is_not_an_apiservers_is_no_count_of_zero() {
        let page = |text: &'static str| decode_page(&http::Response::new(text.into()));
        assert!(page("apiserver_request_total 1").is_ok());
        assert!(page("<html>Sign in</html>").is_err());
    }
}
