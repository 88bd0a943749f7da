//! A few calls that stand for a slice of time: the slowest of each result.

use crate::record::Record;

const KEPT: usize = 6;
/// The proxy's records are far smaller, but a log may come from anywhere.
const LARGEST_JSON: usize = 32 << 10;

#[derive(Clone, Default)]
pub struct Examples(Vec<Record>);

impl Examples {
    pub fn offer(&mut self, record: &Record) {
        let place = match self.0.len() {
            KEPT => self.displaced_by(record),
            free => Some(free),
        };
        let is_small = || serde_json::to_vec(record).is_ok_and(|json| json.len() <= LARGEST_JSON);
        match place.filter(|_| is_small()) {
            Some(place) if place < self.0.len() => self.0[place] = record.clone(),
            Some(_) => self.0.push(record.clone()),
            None => {}
        }
    }

    /// The place of the fastest call with the commonest result, unless that is the newcomer.
    fn displaced_by(&self, newcomer: &Record) -> Option<usize> {
        let all = || self.0.iter().chain([newcomer]);
        let result = |record: &Record| (record.outcome, record.cause, record.effect);
        let spareness = |record: &Record| {
            let alike = all().filter(|other| result(other) == result(record));
            let micros = crate::record::summary::micros(record.timing.total_ms);
            (alike.count(), record.cause.is_none(), u64::MAX - micros)
        };
        let sparest = all().map(spareness).enumerate().max_by_key(|(_, key)| *key);
        sparest
            .map(|(place, _)| place)
            .filter(|place| *place < KEPT)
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
        let mut examples = Examples::default();
        for ms in 0..100 {
            let mut record = Record::default();
            record.timing.total_ms = f64::from(ms);
            record.cause = (ms == 20).then_some(Cause::Timeout);
            examples.offer(&record);
        }
        let mut kept: Vec<_> = (examples.records())
            .map(|record| record.timing.total_ms as u32)
            .collect();
        kept.sort_unstable();
        assert_eq!(kept, [20, 95, 96, 97, 98, 99]);
    }
}
