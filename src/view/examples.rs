//! A few calls that stand for a slice of time: the slowest of each result.

use std::cmp::Reverse;

use crate::record::Record;
use crate::record::summary::micros;

/// How many calls are kept for one slice.
const MAX_EXAMPLES: usize = 6;
/// The largest record that is kept. The proxy's are far smaller, but a log may come from anywhere.
const MAX_RECORD_BYTES: usize = 32 << 10;

/// The calls that a slice of the report's chart opens.
#[derive(Clone, Default)]
pub struct ExampleCalls(Vec<Record>);

impl ExampleCalls {
    /// Keeps the call if there is room, or if it shows more than one that is kept.
    pub fn offer(&mut self, record: &Record) {
        let is_small =
            || serde_json::to_vec(record).is_ok_and(|json| json.len() <= MAX_RECORD_BYTES);
        if self.0.len() < MAX_EXAMPLES {
            if is_small() {
                self.0.push(record.clone());
            }
        } else if let Some(index) = self.displaced_by(record)
            && is_small()
        {
            self.0[index] = record.clone();
        }
    }

    /// The index of the fastest call with the commonest result, unless that is the new call.
    fn displaced_by(&self, new: &Record) -> Option<usize> {
        let all = || self.0.iter().chain([new]);
        let result = |record: &Record| (record.outcome, record.cause, record.effect);
        let redundancy = |record: &Record| {
            let alike = all().filter(|other| result(other) == result(record));
            let took = micros(record.timing.total_ms);
            (alike.count(), record.cause.is_none(), Reverse(took))
        };
        let ranked = all().map(redundancy).enumerate();
        let (index, _) = ranked.max_by_key(|(_, redundancy)| *redundancy)?;
        if index < self.0.len() {
            Some(index)
        } else {
            None
        }
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.0.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Cause;

    #[test]
    fn slow_calls_displace_fast_ones_but_not_a_lone_failure() {
        let mut examples = ExampleCalls::default();
        for ms in 0..100 {
            let mut record = Record::default();
            record.timing.total_ms = f64::from(ms);
            record.cause = (ms == 20).then_some(Cause::Timeout);
            examples.offer(&record);
        }
        let mut kept: Vec<_> = examples
            .records()
            .map(|record| record.timing.total_ms as u32)
            .collect();
        kept.sort_unstable();
        assert_eq!(kept, [20, 95, 96, 97, 98, 99]);
    }
}
