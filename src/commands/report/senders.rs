//! Who sends the most, among any number of users, in bounded memory.

use std::collections::HashMap;

use serde::Serialize;

/// How many users are tracked at once. At that, the half with the fewest calls is forgotten.
const MAX_USERS: usize = 8192;

/// Adds up calls by the user who made the request.
#[derive(Default)]
pub struct CallsByUser {
    counts: HashMap<String, UserCount>,
    /// The most calls that a user who is not tracked can have sent.
    floor: u64,
}

/// The calls of one tracked user.
struct UserCount {
    seen: u64,
    /// The floor when tracking began, so that a newcomer is not always the first to go.
    missed: u64,
}

/// A user and their calls, as JSON gives them.
#[derive(Serialize)]
pub struct UserCalls<'a> {
    pub user: &'a str,
    pub calls: u64,
}

impl CallsByUser {
    pub fn add(&mut self, user: &str) {
        if let Some(count) = self.counts.get_mut(user) {
            count.seen += 1;
            return;
        }
        if self.counts.len() == MAX_USERS {
            let mut bounds: Vec<u64> = self
                .counts
                .values()
                .map(|count| count.seen + count.missed)
                .collect();
            self.floor = *bounds.select_nth_unstable(MAX_USERS / 2).1;
            self.counts
                .retain(|_, count| count.seen + count.missed > self.floor);
        }
        self.counts.insert(
            user.to_owned(),
            UserCount {
                seen: 1,
                missed: self.floor,
            },
        );
    }

    /// By how much a count may be too low.
    pub fn max_error(&self) -> u64 {
        self.floor
    }

    /// The users with the most calls, the busiest first.
    pub fn top(&self, count: usize) -> Vec<UserCalls<'_>> {
        let mut all: Vec<_> = self
            .counts
            .iter()
            .map(|(user, count)| UserCalls {
                user,
                calls: count.seen,
            })
            .collect();
        all.sort_unstable_by_key(|sender| (std::cmp::Reverse(sender.calls), sender.user));
        all.truncate(count);
        all
    }
}
