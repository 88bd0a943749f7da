//! Who sends the most, among any number of users, in bounded memory.

use std::collections::HashMap;

use serde::Serialize;

const TRACKED: usize = 8192;

#[derive(Default)]
pub struct Senders {
    counts: HashMap<String, Count>,
    /// The most calls that a user who is not tracked can have sent.
    floor: u64,
}

struct Count {
    seen: u64,
    /// The floor when tracking began, so that a newcomer is not always the first to go.
    missed: u64,
}

#[derive(Serialize)]
pub struct Sender<'a> {
    pub user: &'a str,
    pub calls: u64,
}

impl Senders {
    pub fn add(&mut self, user: &str) {
        if let Some(count) = self.counts.get_mut(user) {
            count.seen += 1;
            return;
        }
        if self.counts.len() == TRACKED {
            let mut bounds: Vec<u64> = self
                .counts
                .values()
                .map(|count| count.seen + count.missed)
                .collect();
            self.floor = *bounds.select_nth_unstable(TRACKED / 2).1;
            self.counts
                .retain(|_, count| count.seen + count.missed > self.floor);
        }
        self.counts.insert(
            user.to_owned(),
            Count {
                seen: 1,
                missed: self.floor,
            },
        );
    }

    /// By how much a count may be too low.
    pub fn error(&self) -> u64 {
        self.floor
    }

    pub fn top(&self, count: usize) -> Vec<Sender<'_>> {
        let mut all: Vec<_> = self
            .counts
            .iter()
            .map(|(user, count)| Sender {
                user,
                calls: count.seen,
            })
            .collect();
        all.sort_unstable_by_key(|sender| (std::cmp::Reverse(sender.calls), sender.user));
        all.truncate(count);
        all
    }
}
