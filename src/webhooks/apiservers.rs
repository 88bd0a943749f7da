//! The apiservers behind one address: reaching each, and subtracting its metrics from its own.
//!
//! A TCP balancer keeps a connection with one apiserver, so each is found by opening connections
//! until no new one turns up. They are told apart by their metrics.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::discovery::v1::EndpointSlice;

use super::{MetricsSnapshot, MetricsWindow};
use crate::cluster::{ApiError, Cluster};

/// The limit on one read of `/metrics`.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// After this long, a round opens no more connections to look for other apiservers.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to look for apiservers that have never been reached.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);
/// An apiserver has gone once it has missed this many rounds in which others answered.
const MAX_MISSED_ROUNDS: u32 = 3;
/// The age at which an apiserver's Lease no longer counts. A live apiserver renews its Lease
/// every 10 s, and a dead one's stays for an hour.
const LEASE_EXPIRY_SECONDS: i64 = 35;

/// Every apiserver behind the cluster's address, each with a connection of its own.
pub struct Apiservers {
    cluster: Cluster,
    /// How many the cluster says that it has, or why that is not known.
    listed: Result<usize, ApiError>,
    history: ReadHistory,
    searched_at: Option<Instant>,
    last_error: Option<ApiError>,
}

impl Apiservers {
    /// Finds the apiservers and reads each one's metrics, which starts the first window. It fails
    /// if none can be read, as without the permission to get `/metrics`.
    pub async fn find(cluster: &Cluster) -> Result<Self, ApiError> {
        let mut apiservers = Self {
            cluster: cluster.clone(),
            listed: count_listed(cluster).await,
            history: ReadHistory::default(),
            searched_at: None,
            last_error: None,
        };
        apiservers.read().await;
        match apiservers.last_error.take() {
            Some(error) if apiservers.history.reached().count() == 0 => Err(error),
            _ => Ok(apiservers),
        }
    }

    /// Reads each apiserver again, and returns the sum of what each has counted since its last
    /// window. The calls of one that misses a round are in the next window that it answers.
    ///
    /// It is `None` if no apiserver has been read at both ends.
    pub async fn next_window(&mut self) -> Option<MetricsWindow> {
        self.start_windows();
        self.read().await;
        self.windows().into_iter().reduce(MetricsWindow::plus)
    }

    /// Starts each apiserver's next window where its last one ended.
    pub fn start_windows(&mut self) {
        self.history.start_windows();
    }

    /// Makes one round of reads, which extends the current windows.
    ///
    /// The reads are made one at a time. Of two that overlap, the later to end may hold the lower
    /// counts, and would pass for another process.
    pub async fn read(&mut self) {
        self.history.round += 1;
        self.last_error = None;
        let known = self.history.apiservers.iter_mut();
        let connections: Vec<_> = known.filter_map(|one| one.connection.take()).collect();
        for connection in connections {
            self.read_through(connection).await;
        }
        self.search().await;
        self.history.end_round();
    }

    /// A window for each apiserver that was read in the last round and in an earlier one.
    pub fn windows(&self) -> Vec<MetricsWindow> {
        self.history.windows()
    }

    /// How many apiservers have been found and have not gone.
    pub fn found(&self) -> usize {
        self.history.apiservers.len()
    }

    /// How many apiservers there are at least. A balancer may hide some of them from us.
    pub fn expected(&self) -> usize {
        self.found().max(self.listed().unwrap_or(0))
    }

    /// How many apiservers the cluster lists, or why that is not known.
    pub fn listed(&self) -> Result<usize, &ApiError> {
        self.listed.as_ref().copied()
    }

    /// Asks the cluster again how many apiservers it has.
    pub async fn list_again(&mut self) {
        self.listed = count_listed(&self.cluster).await;
    }

    /// Whether an apiserver has restarted or gone since the windows began, with its counts.
    pub fn has_lost_one(&self) -> bool {
        self.history.has_lost_one
    }

    /// Why a read of the last round failed, if one did.
    pub fn last_error(&self) -> Option<&ApiError> {
        self.last_error.as_ref()
    }

    /// A client for each apiserver that answered in the last round. Requests that are sent
    /// through one of them, one after another, reach that apiserver while its connection lasts.
    pub fn connections(&self) -> impl Iterator<Item = &Cluster> {
        let reached = self.history.reached();
        reached.filter_map(|one| one.connection.as_ref())
    }

    /// Opens new connections, each of which a balancer may give to another apiserver.
    async fn search(&mut self) {
        let start = Instant::now();
        let is_due = self
            .searched_at
            .is_none_or(|then| start - then > SEARCH_INTERVAL);
        let mut fruitless = 0;
        while start.elapsed() <= SEARCH_TIMEOUT {
            let reached = self.history.reached().count();
            let limit = max_fruitless_dials(reached, self.found(), self.listed().ok(), is_due);
            let is_refused = matches!(
                self.last_error,
                Some(ApiError {
                    code: Some(..500),
                    ..
                })
            );
            if fruitless >= limit || is_refused {
                break;
            }
            match self.cluster.with_own_connection() {
                Ok(connection) => self.read_through(connection).await,
                Err(error) => self.last_error = Some(ApiError::unanswered(format!("{error:#}"))),
            }
            if self.history.reached().count() > reached {
                fruitless = 0;
            } else {
                fruitless += 1;
            }
        }
        if is_due {
            self.searched_at = Some(start);
        }
    }

    async fn read_through(&mut self, connection: Cluster) {
        // Once an apiserver is known, the next round is the retry.
        let reader = if self.found() == 0 {
            connection.clone()
        } else {
            connection.without_retries()
        };
        match tokio::time::timeout(READ_TIMEOUT, reader.metrics_snapshot()).await {
            Ok(Ok(snapshot)) => self.history.add(snapshot, Some(connection)),
            Ok(Err(error)) => self.last_error = Some(error),
            Err(_) => {
                let message = "the apiserver did not send its metrics in time";
                self.last_error = Some(ApiError::unanswered(message));
            }
        }
    }
}

/// One kube-apiserver process, and what has been read from it.
struct Apiserver {
    /// The start of its current window, once there is a later snapshot.
    baseline: Option<MetricsSnapshot>,
    latest: MetricsSnapshot,
    /// The client that last reached it.
    connection: Option<Cluster>,
    first_round: u64,
    last_round: u64,
    missed_rounds: u32,
}

/// The snapshots that have been read, sorted by the apiserver that each came from.
#[derive(Default)]
struct ReadHistory {
    apiservers: Vec<Apiserver>,
    round: u64,
    has_lost_one: bool,
}

impl ReadHistory {
    fn add(&mut self, snapshot: MetricsSnapshot, connection: Option<Cluster>) {
        let mut known = self.apiservers.iter_mut();
        match known.find(|one| snapshot.since(&one.latest).is_some()) {
            Some(same) => {
                let earlier = std::mem::replace(&mut same.latest, snapshot);
                same.baseline.get_or_insert(earlier);
                same.connection = connection;
                same.last_round = self.round;
                same.missed_rounds = 0;
            }
            None => self.apiservers.push(Apiserver {
                baseline: None,
                latest: snapshot,
                connection,
                first_round: self.round,
                last_round: self.round,
                missed_rounds: 0,
            }),
        }
    }

    /// Forgets the apiservers that have gone. One that did not answer is forgotten at once if a
    /// process that started later has just turned up. A round with no answer at all shows nothing.
    fn end_round(&mut self) {
        if self.reached().count() == 0 {
            return;
        }
        let round = self.round;
        let count_before = self.apiservers.len();
        let new = self
            .apiservers
            .iter()
            .filter(|one| one.first_round == round);
        let mut new_start_times: Vec<f64> = new.map(|one| one.latest.start_time()).collect();
        self.apiservers.retain_mut(|one| {
            if one.last_round == round {
                return true;
            }
            let started_later = |start: &f64| *start >= one.latest.start_time();
            if let Some(successor) = new_start_times.iter().position(started_later) {
                new_start_times.remove(successor);
                return false;
            }
            one.missed_rounds += 1;
            one.missed_rounds < MAX_MISSED_ROUNDS
        });
        self.has_lost_one |= self.apiservers.len() < count_before;
    }

    /// The apiservers that answered in this round.
    fn reached(&self) -> impl Iterator<Item = &Apiserver> {
        let all = self.apiservers.iter();
        all.filter(|one| one.last_round == self.round)
    }

    fn windows(&self) -> Vec<MetricsWindow> {
        self.reached()
            .filter(|one| one.first_round < self.round)
            .filter_map(|one| one.latest.since(one.baseline.as_ref()?))
            .collect()
    }

    fn start_windows(&mut self) {
        self.has_lost_one = false;
        for one in &mut self.apiservers {
            // One whose window has not been reported yet keeps its start.
            if one.first_round < one.last_round {
                one.baseline = None;
            }
        }
    }
}

/// How many new connections in a row may find no other apiserver before the search ends.
fn max_fruitless_dials(reached: usize, found: usize, listed: Option<usize>, is_due: bool) -> usize {
    let expected = found.max(listed.unwrap_or(1));
    if reached == 0 {
        2
    } else if reached < found || (is_due && reached < expected) {
        // A balancer that picks at random hides the last one from this many about once in fifty.
        4 * expected
    } else if !is_due {
        0
    } else if listed.is_some() {
        // The list may be short: apiservers on one host share a Lease, and one endpoint may be a
        // balancer.
        3
    } else {
        6
    }
}

/// Counts the apiservers by their identity Leases and by the endpoints of the `kubernetes` Service.
async fn count_listed(cluster: &Cluster) -> Result<usize, ApiError> {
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
    let endpoints = slices
        .iter()
        .flatten()
        .map(|slice| slice.endpoints.len())
        .max();
    match (
        count_live_leases(&renewals).max(endpoints.unwrap_or(0)),
        leases,
    ) {
        (0, Err(error)) => Err(error),
        (0, Ok(_)) => Err(ApiError {
            code: Some(404),
            message: "the cluster lists no Lease or endpoint of theirs".into(),
        }),
        (count, _) => Ok(count),
    }
}

/// Ages are measured from the newest renewal, since our own clock may be off.
fn count_live_leases(renewals: &[i64]) -> usize {
    let newest = renewals.iter().max().copied().unwrap_or(0);
    let is_live = |renewed: &&i64| newest - **renewed <= LEASE_EXPIRY_SECONDS;
    renewals.iter().filter(is_live).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each read is an apiserver's start time and its count of calls. Returns each window's calls.
    fn round(history: &mut ReadHistory, reads: &[(u32, u32)]) -> Vec<u64> {
        history.start_windows();
        history.round += 1;
        for (started, calls) in reads {
            let page = format!(
                "process_start_time_seconds {started}\n\
                 apiserver_admission_webhook_request_total{{name=\"a\"}} {calls}"
            );
            history.add(MetricsSnapshot::parse(&page, Instant::now()), None);
        }
        history.end_round();
        let calls = |window: &MetricsWindow| window.webhooks.values().map(|one| one.calls).sum();
        history.windows().iter().map(calls).collect()
    }

    #[test]
    fn each_call_is_counted_once_in_whatever_order_the_reads_land() {
        let all = &mut ReadHistory::default();
        assert!(round(all, &[(1, 100), (2, 5000), (1, 101)]).is_empty());
        assert_eq!(round(all, &[(2, 5002), (2, 5003), (1, 104)]), [4, 3]);
        assert_eq!(round(all, &[(2, 5004)]), [1]);
        assert_eq!(all.apiservers.len(), 2);
        assert_eq!(round(all, &[(1, 110), (2, 5004)]), [6, 0]);
    }

    #[test]
    fn an_apiserver_that_misses_its_first_window_loses_no_call() {
        let all = &mut ReadHistory::default();
        round(all, &[(1, 100), (1, 101), (2, 7)]);
        assert_eq!(round(all, &[(2, 7)]), [0]);
        assert_eq!(round(all, &[(1, 104), (2, 7)]), [4, 0]);
    }

    #[test]
    fn a_restart_gives_no_window_until_the_new_process_is_read_again() {
        let all = &mut ReadHistory::default();
        round(all, &[(1, 100)]);
        assert!(round(all, &[(9, 700)]).is_empty() && all.has_lost_one);
        assert_eq!(round(all, &[(9, 702)]), [2]);
        assert_eq!(all.apiservers.len(), 1);
    }

    #[test]
    fn once_all_are_found_a_round_makes_no_new_connection() {
        assert_eq!(max_fruitless_dials(3, 3, Some(3), false), 0);
        assert_eq!(max_fruitless_dials(1, 1, Some(3), false), 0);
        assert_eq!(max_fruitless_dials(1, 1, Some(3), true), 12);
        assert_eq!(max_fruitless_dials(1, 2, None, false), 8);
    }

    #[test]
    fn a_lease_that_is_no_longer_renewed_is_no_apiserver() {
        assert_eq!(count_live_leases(&[1000, 991, 400]), 2);
    }
}
