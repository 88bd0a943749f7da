//! The apiservers behind one address: reaching each, and subtracting its metrics from its own.
//!
//! A TCP balancer keeps a connection with one apiserver, so each is found by opening connections
//! until no new one turns up. They are told apart by their metrics, or for a user who may not read
//! those by the address that each gives as its own.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::Value;

use super::{MetricsSnapshot, MetricsWindow};
use crate::cluster::{ApiError, Cluster, if_permitted};
use crate::util::json::Fields;

/// The limit on one read of `/metrics`.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// After this long, a round opens no more connections to look for other apiservers.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to look for apiservers that have never been reached.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);
/// An apiserver has gone once it has missed this many rounds in which others answered.
const MAX_MISSED_ROUNDS: u32 = 3;
/// The most connections that are kept to apiservers that cannot be told apart.
const MAX_SPARES: usize = 6;
/// The age at which an apiserver's Lease no longer counts. A live apiserver renews its Lease
/// every 10 s, and a dead one's stays for an hour.
const LEASE_EXPIRY_SECONDS: i64 = 35;

/// What names one apiserver among the [`Apiservers`], or one of their spare connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ApiserverId(u64);

/// Every apiserver behind the cluster's address, each with a connection of its own.
pub struct Apiservers {
    cluster: Cluster,
    /// How many the cluster says that it has, or why that is not known.
    listed: Result<usize, ApiError>,
    has_metrics: bool,
    history: ReadHistory,
    /// More connections, kept if there are no metrics and all apiservers give the same address, as
    /// some managed ones do. Each may lead to an apiserver that cannot be told from the others.
    spares: Vec<(ApiserverId, Connection)>,
    searched_at: Option<Instant>,
    last_error: Option<ApiError>,
}

impl Apiservers {
    /// Finds the apiservers and reads each one's metrics, which starts the first window. It fails
    /// if none can be read, as without the permission to get `/metrics`.
    pub async fn find(cluster: &Cluster) -> Result<Self, ApiError> {
        Self::start(cluster, true).await
    }

    /// As `find`, for a command that can do without the metrics. It fails only if no apiserver
    /// answers.
    pub async fn connect(cluster: &Cluster) -> Result<Self, ApiError> {
        match Self::find(cluster).await {
            Err(error) if error.code.is_some() => Self::start(cluster, false).await,
            found => found,
        }
    }

    async fn start(cluster: &Cluster, has_metrics: bool) -> Result<Self, ApiError> {
        let mut apiservers = Self {
            cluster: cluster.clone(),
            listed: count_listed(cluster).await,
            has_metrics,
            history: ReadHistory::default(),
            spares: Vec::new(),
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
        let mut has_moved = false;
        for connection in connections {
            self.read_through(connection.client.clone()).await;
            has_moved |= connection.has_moved();
        }
        let unused = self.search().await;
        self.history.end_round();
        if self.has_metrics || self.found() > 1 {
            self.spares.clear();
        } else {
            self.keep_spares(unused, has_moved).await;
        }
    }

    /// Keeps connections that seem to lead to the one apiserver, but may lead to others.
    async fn keep_spares(&mut self, mut unused: Vec<Cluster>, has_moved: bool) {
        // The one address may stand for several apiservers, so another connection is another id.
        let id = self.history.new_id();
        for one in &mut self.history.apiservers {
            if !unused.is_empty() || has_moved {
                one.id = id;
            }
        }
        // A spare that has connected again may lead elsewhere, so it gets a new id.
        let moved = self.spares.extract_if(.., |(_, spare)| spare.has_moved());
        unused.extend(moved.map(|(_, spare)| spare.client));
        for client in unused.into_iter().take(MAX_SPARES - self.spares.len()) {
            if advertised_address(&client.without_retries()).await.is_ok() {
                self.spares
                    .push((self.history.new_id(), Connection::of(client)));
            }
        }
    }

    /// A window for each apiserver that was read in the last round and in an earlier one.
    pub fn windows(&self) -> Vec<MetricsWindow> {
        if self.has_metrics {
            self.history.windows()
        } else {
            Vec::new()
        }
    }

    /// Whether the metrics are read. If not, there are no windows.
    pub fn has_metrics(&self) -> bool {
        self.has_metrics
    }

    /// How many different apiservers answered in the last round.
    pub fn reached(&self) -> usize {
        self.history.reached().count()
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

    /// A client for each apiserver that answered in the last round, and for each spare connection.
    /// Its requests take turns, and reach that apiserver while the connection lasts.
    pub fn connections(&self) -> impl Iterator<Item = &Cluster> {
        self.identified().map(|(_, connection)| &connection.client)
    }

    /// The id of each of the `connections`.
    pub fn ids(&self) -> Vec<ApiserverId> {
        self.identified().map(|(id, _)| id).collect()
    }

    /// Does the work on all `connections` at once. A result is left out if its connection was
    /// opened again, since it may then be another apiserver's. After a `read` it can be repeated.
    pub async fn on_each<T>(&self, work: impl AsyncFn(&Cluster) -> T) -> Vec<(ApiserverId, T)> {
        let mut working = Vec::new();
        for client in self.connections() {
            working.push(work(client));
        }
        let results = self.identified().zip(join_all(working).await);
        results
            .filter(|((_, connection), _)| !connection.has_moved())
            .map(|((id, _), result)| (id, result))
            .collect()
    }

    fn identified(&self) -> std::vec::IntoIter<(ApiserverId, &Connection)> {
        let reached = self.history.reached();
        let reached = reached.filter_map(|one| Some((one.id, one.connection.as_ref()?)));
        let spares = self.spares.iter().map(|(id, spare)| (*id, spare));
        reached.chain(spares).collect::<Vec<_>>().into_iter()
    }

    /// Opens new connections, each of which a balancer may give to another apiserver. Returns the
    /// clients that it has no use for.
    async fn search(&mut self) -> Vec<Cluster> {
        let mut unused = Vec::new();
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
                Ok(client) => unused.extend(self.read_through(client).await),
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
        unused
    }

    /// Notes which apiserver this client reaches. Returns the client that it takes the place of.
    async fn read_through(&mut self, client: Cluster) -> Option<Cluster> {
        // Once an apiserver is known, the next round is the retry.
        let reader = if self.found() == 0 {
            client.clone()
        } else {
            client.without_retries()
        };
        let has_metrics = self.has_metrics;
        let read = async {
            if has_metrics {
                return reader.metrics_snapshot().await;
            }
            Ok(MetricsSnapshot::of_address(
                &advertised_address(&reader).await?,
            ))
        };
        let late = |_| {
            Err(ApiError::unanswered(
                "the apiserver did not send its metrics in time",
            ))
        };
        match tokio::time::timeout(READ_TIMEOUT, read)
            .await
            .unwrap_or_else(late)
        {
            Ok(snapshot) => {
                let replaced = self.history.add(snapshot, Some(Connection::of(client)));
                replaced.map(|connection| connection.client)
            }
            Err(error) => {
                self.last_error = Some(error);
                None
            }
        }
    }
}

/// The address that the apiserver gives as its own, which every user may read.
async fn advertised_address(client: &Cluster) -> Result<String, ApiError> {
    let versions: Value = if_permitted(client.read("/api").await)?;
    Ok(versions
        .text("/serverAddressByClientCIDRs/0/serverAddress")
        .into())
}

/// A client with a connection of its own, to an apiserver that it has just reached.
struct Connection {
    client: Cluster,
    times_connected: u64,
}

impl Connection {
    fn of(client: Cluster) -> Self {
        Self {
            times_connected: client.times_connected(),
            client,
        }
    }

    /// Whether the client has connected again, and so may have reached another apiserver.
    fn has_moved(&self) -> bool {
        self.client.times_connected() != self.times_connected
    }
}

/// One kube-apiserver process, and what has been read from it.
struct Apiserver {
    id: ApiserverId,
    /// The start of its current window, once there is a later snapshot.
    baseline: Option<MetricsSnapshot>,
    latest: MetricsSnapshot,
    /// The client that last reached it.
    connection: Option<Connection>,
    first_round: u64,
    last_round: u64,
    missed_rounds: u32,
}

/// The snapshots that have been read, sorted by the apiserver that each came from.
#[derive(Default)]
struct ReadHistory {
    apiservers: Vec<Apiserver>,
    round: u64,
    ids_given: u64,
    has_lost_one: bool,
}

impl ReadHistory {
    /// Returns the connection that the apiserver had until now, if it had one.
    fn add(
        &mut self,
        snapshot: MetricsSnapshot,
        connection: Option<Connection>,
    ) -> Option<Connection> {
        let mut known = self.apiservers.iter_mut();
        if let Some(same) = known.find(|one| snapshot.since(&one.latest).is_some()) {
            let earlier = std::mem::replace(&mut same.latest, snapshot);
            same.baseline.get_or_insert(earlier);
            same.last_round = self.round;
            same.missed_rounds = 0;
            return std::mem::replace(&mut same.connection, connection);
        }
        let id = self.new_id();
        self.apiservers.push(Apiserver {
            id,
            baseline: None,
            latest: snapshot,
            connection,
            first_round: self.round,
            last_round: self.round,
            missed_rounds: 0,
        });
        None
    }

    fn new_id(&mut self) -> ApiserverId {
        self.ids_given += 1;
        ApiserverId(self.ids_given)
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
