//! Which records to show.

use std::time::Duration;

use crate::record::{Outcome, Record};
use crate::util::units::{millis, parse_duration};

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Filters, which must all hold")]
pub struct Filter {
    /// Only calls that failed
    #[arg(long)]
    failed: bool,
    /// Only calls with this outcome; repeatable
    #[arg(long, value_name = "OUTCOME")]
    outcome: Vec<Outcome>,
    /// Only calls that took longer
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slower_than: Option<Duration>,
    /// Only objects of this kind or resource, such as Pod or pods; repeatable
    #[arg(long)]
    kind: Vec<String>,
    /// Only objects in this namespace; repeatable
    #[arg(long, value_name = "NAMESPACE")]
    object_namespace: Vec<String>,
    /// Only requests by this user; repeatable
    #[arg(long)]
    user: Vec<String>,
}

impl Filter {
    pub fn admits(&self, record: &Record) -> bool {
        let request = &record.request;
        let among = |wanted: &[String], value: &Option<String>| {
            wanted.is_empty()
                || value.as_ref().is_some_and(|value| wanted.iter().any(|one| one.eq_ignore_ascii_case(value)))
        };
        (!self.failed || record.outcome == Outcome::Failed)
            && (self.outcome.is_empty() || self.outcome.contains(&record.outcome))
            && self.slower_than.is_none_or(|limit| record.timing.total_ms > millis(limit))
            && (among(&self.kind, &request.kind) || among(&self.kind, &request.resource))
            && among(&self.object_namespace, &request.namespace)
            && among(&self.user, &request.user)
    }
}
