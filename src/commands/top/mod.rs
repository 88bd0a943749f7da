//! `top`: what every webhook is doing now, from the apiservers' metrics.

mod listing;
mod row;
pub mod text;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;
use tokio::time::{Instant, sleep_until, timeout};

use crate::cluster::{Cluster, suggest};
use crate::util::text::{counted, shell_word, some_of};
use crate::webhooks::Apiservers;
use crate::webhooks::{CallCounts, MetricsWindow, TRACE_DOMAIN, WebhookSelector, WebhookSeries};
use listing::Listing;
pub use row::Row;

const LIST_AGAIN_AFTER: Duration = Duration::from_secs(30);
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long `--once` goes on after its interval, for an apiserver that is away or has restarted.
const LONGEST_EXTENSION: Duration = Duration::from_secs(30);

#[derive(Serialize)]
pub struct Report {
    pub time: jiff::Timestamp,
    /// The longest of the apiservers' windows.
    pub window_s: f64,
    /// How many the figures cover.
    pub apiservers: usize,
    pub apiservers_expected: Option<usize>,
    pub webhooks: Vec<Row>,
    pub not_checked: Vec<NotChecked>,
}

#[derive(Serialize)]
pub struct NotChecked {
    pub what: String,
    pub reason: String,
}

pub struct Top {
    cluster: Cluster,
    selector: Option<WebhookSelector>,
    interval: Duration,
    listing: Listing,
    apiservers: Apiservers,
    next_round: Instant,
}

impl Top {
    /// Makes the reads with which the first window starts.
    pub async fn start(
        cluster: Cluster,
        selector: Option<WebhookSelector>,
        interval: Duration,
    ) -> Result<Self> {
        if selector.as_ref().and_then(WebhookSelector::crd).is_some() {
            bail!("top shows admission webhooks only; for a conversion webhook, use check");
        }
        let listing = Listing::read(&cluster).await;
        if let Some(error) = listing.unanswered() {
            return Err(error.clone().into());
        }
        if let Some(selector) = selector.as_ref().filter(|_| listing.unlisted.is_empty()) {
            selector.choose(&listing.webhooks)?;
        }
        let started = Instant::now();
        let apiservers = Apiservers::find(&cluster).await?;
        Ok(Self {
            cluster,
            selector,
            interval,
            listing,
            apiservers,
            next_round: next_round_after(started, interval),
        })
    }

    /// The next window, which covers no apiserver if none answered.
    pub async fn next(&mut self) -> Report {
        self.apiservers.start_windows();
        self.round().await;
        self.report().await
    }

    /// One window, made longer if an apiserver has not yet been read at both ends of it.
    pub async fn once(&mut self) -> Result<Report> {
        self.round().await;
        let deadline = Instant::now() + LONGEST_EXTENSION;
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

    async fn report(&mut self) -> Report {
        let (time, windows) = (jiff::Timestamp::now(), self.apiservers.windows());
        if !windows.is_empty() {
            self.renew_listing(&windows).await;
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
        Report {
            time,
            window_s: row::rounded(longest.unwrap_or_default().as_secs_f64()),
            apiservers: windows.len(),
            apiservers_expected: is_known.then_some(expected),
            not_checked: self.not_checked(windows.len(), expected, &rows),
            webhooks: rows,
        }
    }

    async fn renew_listing(&mut self, windows: &[MetricsWindow]) {
        let is_news = |(series, activity): (&WebhookSeries, &CallCounts)| {
            activity.calls > 0
                && !is_ours(series)
                && self.listing.covers(series)
                && self.listing.registrations(series).is_empty()
        };
        let has_news = windows.iter().flat_map(|one| &one.webhooks).any(is_news);
        if (has_news || self.apiservers.has_lost_one() || self.listing.age() > LIST_AGAIN_AFTER)
            && let Ok(listing) = timeout(LIST_TIMEOUT, Listing::read(&self.cluster)).await
            && listing.unanswered().is_none()
        {
            self.listing = listing;
            let _ = timeout(LIST_TIMEOUT, self.apiservers.list_again()).await;
        }
    }

    /// A deleted webhook's series stays until the apiserver restarts, so an idle one needs its
    /// registration.
    fn shown(&self, windows: &[MetricsWindow]) -> BTreeSet<WebhookSeries> {
        if windows.is_empty() {
            return BTreeSet::new();
        }
        let registered = match &self.selector {
            Some(selector) => selector.choose(&self.listing.webhooks).unwrap_or_default(),
            None => self.listing.webhooks.clone(),
        };
        let is_shown = |(series, activity): &(&WebhookSeries, &CallCounts)| {
            let is_chosen = |selector: &WebhookSelector| selector.may_name(series);
            let is_active = activity.calls > 0 || activity.condition_errors > 0;
            (is_active || !self.listing.covers(series))
                && self.listing.registrations(series).is_empty()
                && self.selector.as_ref().is_none_or(is_chosen)
        };
        let others = windows.iter().flat_map(|one| &one.webhooks);
        let others = others.filter(is_shown).map(|(series, _)| series.clone());
        let all = registered.iter().map(WebhookSeries::from).chain(others);
        all.filter(|series| !is_ours(series)).collect()
    }

    fn row(&self, series: &WebhookSeries, windows: &[MetricsWindow]) -> Row {
        let mut row = Row::new(series, &self.listing.registrations(series), windows);
        let webhook = format!("{}/{}", series.webhook_type, series.name);
        let command = format!("check {} --probe", shell_word(&webhook));
        row.next = row.trouble.as_ref().map(|_| suggest(&command));
        row
    }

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

    fn not_checked(&self, seen: usize, expected: usize, rows: &[Row]) -> Vec<NotChecked> {
        let mut all = Vec::new();
        let mut add = |what: String, reason: String| all.push(NotChecked { what, reason });
        if seen < expected {
            let of_all = counted(expected, "apiserver");
            let what = format!("calls through {} of {of_all}", expected - seen);
            add(what, self.why_unread());
        }
        if self.apiservers.has_lost_one() {
            add(
                "calls around an apiserver's restart".into(),
                "one that was read before no longer answers, and its counts went with it".into(),
            );
        }
        if let Err(reason) = self.apiservers.listed() {
            add("whether there are more apiservers".into(), reason.into());
        }
        for (webhook_type, error) in &self.listing.unlisted {
            let what = format!("{webhook_type} webhooks' timeouts, and those never called");
            add(what, error.message.clone());
        }
        for row in rows.iter().filter(|row| row.configurations.len() > 1) {
            let places = some_of(&row.configurations, 4);
            add(
                format!("which {} the calls went to", row.webhook),
                format!("{places} each have one, and webhooks of one name share their metrics"),
            );
        }
        all
    }
}

fn is_ours(series: &WebhookSeries) -> bool {
    series.name.ends_with(TRACE_DOMAIN)
}

/// When to start the round after the one that has just ended. An apiserver that is slow to answer
/// still gets half an interval of rest.
fn next_round_after(started: Instant, interval: Duration) -> Instant {
    (started + interval).max(Instant::now() + interval / 2)
}
