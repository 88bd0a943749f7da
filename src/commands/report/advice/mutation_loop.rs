//! An object, or a workload's revisions, written again and again between a webhook and a controller.

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};

use super::{Advice, AdviceCode, is_routine};
use crate::record::{Outcome, Record};
use crate::util::text::some_of;
use crate::view::call::{capped_name, time_of, webhook_of};

/// How many patched writes in a row make a loop, and the longest pause between two of them.
const LEAST_WRITES: u64 = 20;
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_secs(30);
/// How many objects are watched at one time.
const MAX_WATCHED: usize = 10_000;
/// What a controller makes anew when it does not find its template in one. Their names end in a hash.
const REVISIONS: [&str; 2] = ["replicasets", "controllerrevisions"];

/// One user's writes of one object, through one webhook.
#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
struct RewrittenObject {
    webhook: String,
    resource: String,
    /// With its namespace. For revisions it is their workload's.
    name: String,
    user: String,
    is_revision: bool,
}

/// Patched writes with no long pause between them.
struct WriteStreak {
    writes: u64,
    first: Timestamp,
    last: Timestamp,
    configuration: Option<String>,
    path: Option<String>,
}

/// Counts the patched writes of each object.
#[derive(Default)]
pub struct RewriteCounter {
    streaks: HashMap<RewrittenObject, WriteStreak>,
    /// How many objects found no room since the last clearing.
    turned_away: usize,
}

impl RewrittenObject {
    fn of(record: &Record) -> Option<Self> {
        let request = &record.request;
        let (resource, name) = (request.resource.as_deref()?, request.name.as_deref()?);
        let is_ordinary = request
            .subresource
            .as_ref()
            .is_some_and(|name| !name.is_empty())
            || is_routine(request.group.as_deref().unwrap_or_default(), resource);
        if record.outcome != Outcome::Patched || request.dry_run == Some(true) || is_ordinary {
            return None;
        }
        let (name, is_revision) = match request.operation.as_deref()? {
            "UPDATE" => (name, false),
            "CREATE" if REVISIONS.contains(&resource) => (name.rsplit_once('-')?.0, true),
            _ => return None,
        };
        let name = format!(
            "{}/{name}",
            request.namespace.as_deref().unwrap_or_default()
        );
        Some(Self {
            webhook: webhook_of(record).into(),
            resource: capped_name(resource).into(),
            name: capped_name(name.trim_start_matches('/')).into(),
            user: capped_name(request.user.as_deref()?).into(),
            is_revision,
        })
    }
}

impl WriteStreak {
    fn is_loop(&self) -> bool {
        self.writes >= LEAST_WRITES
    }

    fn is_near(&self, time: Timestamp) -> bool {
        time.duration_since(self.last) <= LONGEST_PAUSE
            && self.first.duration_since(time) <= LONGEST_PAUSE
    }
}

impl RewriteCounter {
    pub fn add(&mut self, record: &Record) {
        let (Some(object), Some(time)) = (RewrittenObject::of(record), time_of(record)) else {
            return;
        };
        match self.streaks.get_mut(&object) {
            Some(streak) if streak.is_near(time) => {
                streak.writes += 1;
                (streak.first, streak.last) = (streak.first.min(time), streak.last.max(time));
            }
            Some(streak) if streak.is_loop() => {}
            Some(streak) => (streak.writes, streak.first, streak.last) = (1, time, time),
            None => self.watch(object, time, record),
        }
    }

    fn watch(&mut self, object: RewrittenObject, time: Timestamp, record: &Record) {
        if self.streaks.len() < MAX_WATCHED {
            let streak = WriteStreak {
                writes: 1,
                first: time,
                last: time,
                configuration: record
                    .configuration
                    .as_deref()
                    .map(|name| capped_name(name).into()),
                path: record
                    .response
                    .patch
                    .first()
                    .map(|step| capped_name(&step.path).into()),
            };
            self.streaks.insert(object, streak);
            return;
        }
        // Clearing looks at every object, so it is done only now and then.
        self.turned_away += 1;
        if self.turned_away >= MAX_WATCHED / 100 {
            self.turned_away = 0;
            self.streaks.retain(|_, streak| {
                streak.is_loop() || (streak.writes > 1 && streak.is_near(time))
            });
        }
    }

    /// One piece for each webhook, about its longest loop. `calls_of` gives all of a webhook's calls.
    pub fn advice(&self, calls_of: impl Fn(&str) -> u64) -> Vec<Advice> {
        let mut by_webhook = BTreeMap::<_, Vec<_>>::new();
        for (object, streak) in self.streaks.iter().filter(|(_, streak)| streak.is_loop()) {
            by_webhook
                .entry(&object.webhook)
                .or_default()
                .push((object, streak));
        }
        let advise = |(webhook, mut loops): (&String, Vec<(&RewrittenObject, &WriteStreak)>)| {
            loops.sort_by_key(|(object, streak)| (std::cmp::Reverse(streak.writes), *object));
            let calls: u64 = loops.iter().map(|(_, streak)| streak.writes).sum();
            let (object, streak) = loops[0];
            let mut message = message(object, streak);
            let others: Vec<_> = loops[1..].iter().map(|(object, _)| &object.name).collect();
            if !others.is_empty() {
                message += &format!(" The same goes for {}.", some_of(&others, 3));
            }
            Advice {
                code: AdviceCode::MutationLoop,
                webhook: webhook.clone(),
                configuration: streak.configuration.clone(),
                calls,
                share: calls as f64 / calls_of(webhook).max(calls) as f64,
                message,
                patch: None,
                command: None,
            }
        };
        by_webhook.into_iter().map(advise).collect()
    }
}

fn message(object: &RewrittenObject, streak: &WriteStreak) -> String {
    let RewrittenObject {
        resource,
        name,
        user,
        ..
    } = object;
    let WriteStreak {
        writes,
        first,
        last,
        ..
    } = streak;
    let at = streak
        .path
        .as_ref()
        .map(|path| format!(", at {path}"))
        .unwrap_or_default();
    if object.is_revision {
        format!(
            "{user} created {writes} {resource} for {name} from {first:.0} to {last:.0}, and the webhook \
             changed each{at}. None then matches its workload, so the controller makes another. Take \
             {resource} out of the webhook's rules."
        )
    } else {
        format!(
            "{user} updated {resource} {name} {writes} times from {first:.0} to {last:.0}, and the webhook \
             changed it each time{at}. They seem to undo each other: have the writer leave that field \
             alone, or the webhook act only on CREATE."
        )
    }
}
