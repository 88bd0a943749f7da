//! Which records to show.

use std::time::Duration;

use crate::record::{Outcome, Record};
use crate::util::units::millis;

/// The conditions on the records to show. A record must meet every field that is set, and any one
/// item of a list.
#[derive(Clone, Default)]
pub struct RecordFilter {
    pub failed: bool,
    pub outcomes: Vec<Outcome>,
    pub slower_than: Option<Duration>,
    pub kinds: Vec<String>,
    pub namespaces: Vec<String>,
    pub users: Vec<String>,
}

impl RecordFilter {
    /// Whether the record meets the conditions.
    pub fn admits(&self, record: &Record) -> bool {
        let request = &record.request;
        let among = |wanted: &[String], value: &Option<String>| {
            wanted.is_empty()
                || value
                    .as_ref()
                    .is_some_and(|value| wanted.iter().any(|one| one.eq_ignore_ascii_case(value)))
        };
        (!self.failed || record.outcome == Outcome::Failed)
            && (self.outcomes.is_empty() || self.outcomes.contains(&record.outcome))
            && self
                .slower_than
                .is_none_or(|limit| record.timing.total_ms > millis(limit))
            && (among(&self.kinds, &request.kind) || among(&self.kinds, &request.resource))
            && among(&self.namespaces, &request.namespace)
            && among(&self.users, &request.user)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_must_meet_every_field_and_any_item_of_a_list() {
        let mut record = Record::default();
        record.request.kind = Some("Pod".into());
        record.request.resource = Some("pods".into());
        let of_kinds = |kinds: &[&str], failed| RecordFilter {
            kinds: kinds.iter().map(ToString::to_string).collect(),
            failed,
            ..RecordFilter::default()
        };
        assert!(of_kinds(&[], false).admits(&record));
        assert!(of_kinds(&["Secret", "PODS"], false).admits(&record));
        assert!(!of_kinds(&["Secret"], false).admits(&record));
        assert!(!of_kinds(&["Pod"], true).admits(&record));
    }
}
