//! The apiservers behind one address: reaching each, and pairing its reads.

use std::time::{Duration, Instant};

use super::{Counters, Window};
use crate::cluster::{ApiError, Cluster};

const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// After this long, a round makes no new connection to look for others.
const LONGEST_SEARCH: Duration = Duration::from_secs(10);
const SEARCH_AGAIN_AFTER: Duration = Duration::from_secs(30);
/// An apiserver that this many rounds did not find, while others answered, has gone.
const MOST_MISSED_ROUNDS: u32 = 3;

struct Apiserver {
    /// The window's start, once there is a later read.
    baseline: Option<Counters>,
    latest: Counters,
    /// The one that last reached it. A TCP balancer keeps it there.
    connection: Option<Cluster>,
    first_round: u64,
    last_round: u64,
    missed_rounds: u32,
}

#[derive(Default)]
pub struct Apiservers {
    known: Vec<Apiserver>,
    round: u64,
    searched_at: Option<Instant>,
    /// Whether one restarted or left since the window began.
    pub has_lost_one: bool,
    /// The last one of this round.
    pub error: Option<ApiError>,
}

impl Apiservers {
    /// Reads each apiserver once more. `listed` is how many the cluster says that it has.
    ///
    /// One read at a time: of two that overlap, the later to end may hold the lower counts, and
    /// would pass for another process.
    pub async fn read(&mut self, cluster: &Cluster, listed: Option<usize>) {
        (self.round, self.error) = (self.round + 1, None);
        let connections = self
            .known
            .iter_mut()
            .filter_map(|one| one.connection.take());
        for connection in connections.collect::<Vec<_>>() {
            self.read_through(connection).await;
        }
        self.search(cluster, listed).await;
        if self.has_answer() {
            self.forget_the_gone();
        }
    }

    /// Makes new connections, each of which a balancer may give to another apiserver.
    async fn search(&mut self, cluster: &Cluster, listed: Option<usize>) {
        let start = Instant::now();
        let is_due = (self.searched_at).is_none_or(|then| start - then > SEARCH_AGAIN_AFTER);
        let mut in_vain = 0;
        loop {
            let reached = self.reached().count();
            let tries = tries(reached, self.known.len(), listed, is_due);
            let is_refused = (self.error.as_ref())
                .is_some_and(|error| error.code.is_some_and(|code| code < 500));
            if in_vain >= tries || is_refused || start.elapsed() > LONGEST_SEARCH {
                break;
            }
            match cluster.with_own_connection() {
                Ok(connection) => self.read_through(connection).await,
                Err(error) => self.fail(format!("{error:#}")),
            }
            let has_found_one = self.reached().count() > reached;
            in_vain = if has_found_one { 0 } else { in_vain + 1 };
        }
        if is_due {
            self.searched_at = Some(start);
        }
    }

    async fn read_through(&mut self, connection: Cluster) {
        // Later, the next round is the retry, and the table says meanwhile that there is no answer.
        let reader = if self.known.is_empty() {
            connection.clone()
        } else {
            connection.without_retries()
        };
        match tokio::time::timeout(READ_TIMEOUT, reader.counters()).await {
            Ok(Ok(counters)) => self.note(counters, Some(connection)),
            Ok(Err(error)) => self.error = Some(error),
            Err(_) => self.fail("the apiserver did not send its metrics in time".into()),
        }
    }

    fn fail(&mut self, message: String) {
        self.error = Some(ApiError {
            code: None,
            message,
        });
    }

    fn note(&mut self, counters: Counters, connection: Option<Cluster>) {
        let mut known = self.known.iter_mut();
        match known.find(|one| counters.since(&one.latest).is_some()) {
            Some(one) => {
                let earlier = std::mem::replace(&mut one.latest, counters);
                one.baseline.get_or_insert(earlier);
                (one.connection, one.last_round, one.missed_rounds) = (connection, self.round, 0);
            }
            None => self.known.push(Apiserver {
                baseline: None,
                latest: counters,
                connection,
                first_round: self.round,
                last_round: self.round,
                missed_rounds: 0,
            }),
        }
    }

    /// One that is missing goes at once if a process that started later has just turned up.
    fn forget_the_gone(&mut self) {
        let started = |one: &Apiserver| one.latest.apiserver.parse().unwrap_or(0.0);
        let (round, before) = (self.round, self.known.len());
        let newcomers = self.known.iter().filter(|one| one.first_round == round);
        let mut successors: Vec<f64> = newcomers.map(started).collect();
        self.known.retain_mut(|one| {
            if one.last_round == round {
                return true;
            }
            one.missed_rounds += 1;
            let successor = successors.iter().position(|start| *start >= started(one));
            let is_replaced = successor.map(|index| successors.remove(index)).is_some();
            !is_replaced && one.missed_rounds < MOST_MISSED_ROUNDS
        });
        self.has_lost_one |= self.known.len() < before;
    }

    fn reached(&self) -> impl Iterator<Item = &Apiserver> {
        self.known.iter().filter(|one| one.last_round == self.round)
    }

    pub fn has_answer(&self) -> bool {
        self.reached().next().is_some()
    }

    /// How many there are at least.
    pub fn count(&self) -> usize {
        self.known.len()
    }

    /// One for each apiserver that was read in this round and in an earlier one.
    pub fn windows(&self) -> Vec<Window> {
        self.reached()
            .filter(|one| one.first_round < self.round)
            .filter_map(|one| one.latest.since(one.baseline.as_ref()?))
            .collect()
    }

    /// Each of the next windows starts where the last one of its apiserver ended.
    pub fn start_windows(&mut self) {
        self.has_lost_one = false;
        let round = self.round;
        for one in self.known.iter_mut().filter(|one| one.first_round < round) {
            one.baseline = None;
        }
    }
}

/// How many new connections in a row may find no other apiserver before the search ends.
fn tries(reached: usize, known: usize, listed: Option<usize>, is_due: bool) -> usize {
    let expected = known.max(listed.unwrap_or(1));
    match listed {
        _ if reached == 0 => 2,
        // A balancer that picks at random hides the last one from this many about once in fifty.
        _ if reached < known || (is_due && reached < expected) => 4 * expected,
        _ if !is_due => 0,
        // Apiservers on one host share a Lease, and one endpoint may be a balancer.
        Some(_) => 3,
        None => 6,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each read is an apiserver's start time and its count of calls. Gives the windows' counts.
    fn round(apiservers: &mut Apiservers, reads: &[(u32, u32)]) -> Vec<u64> {
        apiservers.start_windows();
        apiservers.round += 1;
        for (started, calls) in reads {
            let page = format!(
                "process_start_time_seconds {started}\n\
                 apiserver_admission_webhook_request_total{{name=\"a\"}} {calls}"
            );
            apiservers.note(Counters::parse(&page, Instant::now()), None);
        }
        apiservers.forget_the_gone();
        let calls = |window: &Window| window.webhooks.values().map(|seen| seen.calls).sum();
        apiservers.windows().iter().map(calls).collect()
    }

    #[test]
    fn each_call_is_counted_once_in_whatever_order_the_reads_land() {
        let all = &mut Apiservers::default();
        assert!(round(all, &[(1, 100), (2, 5000), (1, 101)]).is_empty());
        assert_eq!(round(all, &[(2, 5002), (2, 5003), (1, 104)]), [4, 3]);
        assert_eq!((round(all, &[(2, 5004)]), all.count()), (vec![1], 2));
        assert_eq!(round(all, &[(1, 110), (2, 5004)]), [6, 0]);
    }

    #[test]
    fn a_restart_gives_no_window_until_the_new_process_is_read_again() {
        let all = &mut Apiservers::default();
        round(all, &[(1, 100)]);
        assert!(round(all, &[(9, 700)]).is_empty() && all.has_lost_one);
        assert_eq!((round(all, &[(9, 702)]), all.count()), (vec![2], 1));
    }

    #[test]
    fn once_all_are_found_a_round_makes_no_new_connection() {
        assert_eq!(tries(3, 3, Some(3), false), 0);
        assert_eq!(tries(1, 1, Some(3), false), 0);
        assert_eq!(tries(1, 1, Some(3), true), 12);
        assert_eq!(tries(1, 2, None, false), 8);
    }
}
