//! `top`: what every webhook is doing now, from the apiservers' metrics.

mod live;
mod registered;
mod row;
pub mod text;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;
use tokio::time::{Instant, sleep_until, timeout};

use crate::cluster::{Cluster, suggest};
use crate::output::NotChecked;
use crate::util::text::{counted, shell_word, some_of};

use crate::webhooks::{
    Apiservers, CallCounts, MetricsWindow, TRACE_DOMAIN, WebhookSelector, WebhookSeries,
};
pub use live::show_continuously;
use registered::RegisteredWebhooks;
use row::WebhookRow;

/// How often the webhook configurations are listed again.
const LIST_INTERVAL: Duration = Duration::from_secs(30);
/// How long a report may wait for that.
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long `--once` goes on after its interval, for an apiserver that is away or has restarted.
const MAX_EXTENSION: Duration = Duration::from_secs(30);

/// Every webhook's figures for one window. It is the JSON that `top` prints.
#[derive(Serialize)]
pub struct TopReport {
    pub time: jiff::Timestamp,
    /// The longest of the apiservers' windows.
    pub window_s: f64,
    /// How many apiservers the figures cover.
    pub apiservers: usize,
    /// How many there are, if that is known.
    pub apiservers_expected: Option<usize>,
    pub webhooks: Vec<WebhookRow>,
    pub not_checked: Vec<NotChecked>,
}

/// Reads the apiservers' metrics at each interval, and makes a report of each window.
pub struct TopSampler {
    cluster: Cluster,
    selector: Option<WebhookSelector>,
    interval: Duration,
    registered: RegisteredWebhooks,
    apiservers: Apiservers,
    next_round: Instant,
}

impl TopSampler {
    /// Makes the reads with which the first window starts.
    pub async fn start(
        cluster: Cluster,
        selector: Option<WebhookSelector>,
        interval: Duration,
    ) -> Result<Self> {
        if selector.as_ref().and_then(WebhookSelector::crd).is_some() {
            bail!("top shows admission webhooks only; for a conversion webhook, use check");
        }
        let registered = RegisteredWebhooks::read(&cluster).await;
        if let Some(error) = registered.unanswered() {
            return Err(error.clone().into());
        }
        if let Some(selector) = &selector
            && registered.unlisted.is_empty()
        {
            selector.choose(&registered.webhooks)?;
        }
        let started = Instant::now();
        let apiservers = Apiservers::find(&cluster).await?;
        Ok(Self {
            cluster,
            selector,
            interval,
            registered,
            apiservers,
            next_round: next_round_after(started, interval),
        })
    }

    /// The next window, which covers no apiserver if none answered.
    pub async fn next(&mut self) -> TopReport {
        self.apiservers.start_windows();
        self.round().await;
        self.report().await
    }

    /// One window, made longer if an apiserver has not yet been read at both ends of it.
    pub async fn once(&mut self) -> Result<TopReport> {
        self.round().await;
        let deadline = Instant::now() + MAX_EXTENSION;
        while self.apiservers.windows().len() < self.apiservers.found() && Instant::now() < deadline
        {
            self.next_round = self.next_round.min(deadline);
            self.round().await;
        }
        let report = self.report().await;
        if report.apiservers == 0 {
            bail!("{}", self.why_unread());
        }
        Ok(report)
    }

    async fn round(&mut self) {
        sleep_until(self.next_round).await;
        let started = Instant::now();
        self.apiservers.read().await;
        self.next_round = next_round_after(started, self.interval);
    }

    async fn report(&mut self) -> TopReport {
        let time = jiff::Timestamp::now();
        let windows = self.apiservers.windows();
        if !windows.is_empty() {
            self.list_again_if_due(&windows).await;
        }
        let shown = self.shown(&windows);
        let mut rows: Vec<_> = shown
            .iter()
            .map(|series| self.row(series, &windows))
            .collect();
        rows.sort_by(|a, b| {
            let by_cost = b.waited_ms_per_s.total_cmp(&a.waited_ms_per_s);
            by_cost.then(b.condition_errors.cmp(&a.condition_errors))
        });
        let longest = windows.iter().map(|window| window.length).max();
        let expected = self.apiservers.expected();
        let is_known = self.apiservers.listed().is_ok() || expected > windows.len();
        TopReport {
            time,
            window_s: row::rounded(longest.unwrap_or_default().as_secs_f64()),
            apiservers: windows.len(),
            apiservers_expected: if is_known { Some(expected) } else { None },
            not_checked: self.not_checked(windows.len(), expected, &rows),
            webhooks: rows,
        }
    }

    /// Lists the webhooks again if the list is old, or if the metrics show that something has
    /// changed.
    async fn list_again_if_due(&mut self, windows: &[MetricsWindow]) {
        let is_unknown = |(series, counts): (&WebhookSeries, &CallCounts)| {
            counts.calls > 0
                && !is_of_trace(series)
                && self.registered.covers(series)
                && self.registered.registrations(series).is_empty()
        };
        let has_unknown = windows.iter().flat_map(|one| &one.webhooks).any(is_unknown);
        if (has_unknown || self.apiservers.has_lost_one() || self.registered.age() > LIST_INTERVAL)
            && let Ok(registered) =
                timeout(LIST_TIMEOUT, RegisteredWebhooks::read(&self.cluster)).await
            && registered.unanswered().is_none()
        {
            self.registered = registered;
            let _ = timeout(LIST_TIMEOUT, self.apiservers.list_again()).await;
        }
    }

    /// The series that get a row. A deleted webhook's series stays until the apiserver restarts, so
    /// an idle one is shown only if it is registered.
    fn shown(&self, windows: &[MetricsWindow]) -> BTreeSet<WebhookSeries> {
        if windows.is_empty() {
            return BTreeSet::new();
        }
        let chosen = match &self.selector {
            Some(selector) => selector
                .choose(&self.registered.webhooks)
                .unwrap_or_default(),
            None => self.registered.webhooks.clone(),
        };
        let is_shown = |(series, counts): &(&WebhookSeries, &CallCounts)| {
            let is_active = counts.calls > 0 || counts.condition_errors > 0;
            (is_active || !self.registered.covers(series))
                && self.registered.registrations(series).is_empty()
        };
        let others = windows.iter().flat_map(|one| &one.webhooks);
        let mut others: Vec<_> = others.filter(is_shown).map(|(series, _)| series).collect();
        if let Some(selector) = &self.selector {
            others = selector.choose_series(&others);
        }
        if self.selector.is_some() && !chosen.is_empty() {
            others.retain(|series| chosen.iter().any(|one| one.name == series.name));
        }
        let others = others.into_iter().cloned();
        let all = chosen.iter().map(WebhookSeries::from).chain(others);
        all.filter(|series| !is_of_trace(series)).collect()
    }

    fn row(&self, series: &WebhookSeries, windows: &[MetricsWindow]) -> WebhookRow {
        let mut row = WebhookRow::new(series, &self.registered.registrations(series), windows);
        let webhook = format!("{}/{}", series.webhook_type, series.name);
        let command = format!("check {} --probe", shell_word(&webhook));
        if row.trouble.is_some() {
            row.next = Some(suggest(&command));
        }
        row
    }

    /// Why some apiserver has no window.
    fn why_unread(&self) -> String {
        match self.apiservers.last_error() {
            Some(error) => error.message.clone(),
            None if self.apiservers.windows().len() < self.apiservers.found() => {
                "a window takes two reads of one process, and there has been only one".into()
            }
            None => "new connections to this address reached no other; \
                     give an apiserver's own address with --server to see it"
                .into(),
        }
    }

    fn not_checked(&self, seen: usize, expected: usize, rows: &[WebhookRow]) -> Vec<NotChecked> {
        let mut all = Vec::new();
        if seen < expected {
            let of_all = counted(expected, "apiserver");
            let what = format!("calls through {} of {of_all}", expected - seen);
            all.push(match self.apiservers.last_error() {
                Some(error) => error.left_unchecked(what),
                None => NotChecked::new(what, self.why_unread()),
            });
        }
        if self.apiservers.has_lost_one() {
            all.push(NotChecked::new(
                "calls around an apiserver's restart",
                "one that was read before no longer answers, and its counts went with it",
            ));
        }
        if let Err(error) = self.apiservers.listed() {
            all.push(error.left_unchecked("whether there are more apiservers"));
        }
        for (webhook_type, error) in &self.registered.unlisted {
            let what = format!("{webhook_type} webhooks' timeouts, and those never called");
            all.push(error.left_unchecked(what));
        }
        for row in rows.iter().filter(|row| row.configurations.len() > 1) {
            let names = some_of(&row.configurations, 4);
            all.push(NotChecked::new(
                format!("which {} the calls went to", row.webhook),
                format!("{names} each have one, and webhooks of one name share their metrics"),
            ));
        }
        all
    }
}

/// Whether the series is that of a temporary webhook of `trace`.
fn is_of_trace(series: &WebhookSeries) -> bool {
    series.name.ends_with(TRACE_DOMAIN)
}

/// When to start the round after the one that has just ended. An apiserver that is slow to answer
/// still gets half an interval of rest.
fn next_round_after(started: Instant, interval: Duration) -> Instant {
    (started + interval).max(Instant::now() + interval / 2)
}
