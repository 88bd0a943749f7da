//! Logs of calls: what `report` makes of one, and each record as `tail` passes it on.

use std::io::Cursor;

use jiff::Timestamp;

use super::assert_printable;
use crate::commands::report::{CallReport, Logs, html};
use crate::output::Style;
use crate::pods::logs::line;
use crate::pods::logs::line::LogLine;
use crate::record::{Record, SCHEMA, TextPolicy};

pub fn logs(data: &[u8]) {
    let mut logs = Logs::new(TextPolicy::Guarded, None);
    if logs.read(Cursor::new(data.to_vec()), "log").is_ok() {
        logs.finish().unwrap();
        logs.report().iter().for_each(report);
    }
    for line in data.split(|byte| *byte == b'\n') {
        if let Ok(record) = serde_json::from_slice::<Record>(line) {
            passed_on(&record, 40 + data.len() % 100);
        }
        from_the_kubelet(&String::from_utf8_lossy(line));
    }
}

/// Half a line counts for nothing, and the kubelet's time is never taken from the text after it.
fn from_the_kubelet(text: &str) {
    assert!(line::parse(text).is_none());
    line::parse(&format!("{text}\n"));
    let stamped = format!("1970-01-01T00:00:00.000000000Z {text}\n");
    let (time, said) = line::parse(&stamped).expect("a whole line is read");
    assert_eq!(time, Timestamp::UNIX_EPOCH);
    let is_record =
        serde_json::from_str::<Record>(text).is_ok_and(|record| record.schema == SCHEMA);
    assert_eq!(matches!(said, LogLine::Record(_)), is_record);
}

fn report(report: &CallReport<'_>) {
    let totals = &report.totals;
    let by_outcome = totals.outcomes.values().copied();
    assert_eq!(by_outcome.fold(0, u64::saturating_add), totals.calls);
    for groups in [&report.webhooks, &report.kinds] {
        let calls = groups.iter().map(|group| group.totals.calls);
        assert_eq!(calls.fold(0, u64::saturating_add), totals.calls);
    }
    assert!(totals.admitted_unchecked <= totals.failed_open && totals.failed_open <= totals.calls);
    let ms = &totals.latency_ms;
    assert!(
        [ms.p50, ms.p90, ms.p99, ms.p999, ms.max]
            .iter()
            .flatten()
            .is_sorted()
    );
    assert!(report.from <= report.to);

    // Nothing in a log can end the element that holds the data, or open another.
    let page = html::page(report).unwrap();
    let (_, rest) = page.split_once(r#" id="data">"#).unwrap();
    let (json, rest) = rest.split_once('<').unwrap();
    assert!(rest.starts_with("/script>"));
    let shown: serde_json::Value = serde_json::from_str(json).unwrap();
    assert_eq!(shown["calls"], totals.calls);
}

fn passed_on(record: &Record, width: usize) {
    let style = Style {
        colour: false,
        width: Some(width),
    };
    assert_printable(&crate::output::records::row(record, style));

    let mut line = Vec::new();
    record.write_json(&mut line);
    let line = String::from_utf8(line).unwrap();
    assert_printable(&line);
    assert_eq!(line.lines().count(), 1);
    let again: Record = serde_json::from_str(&line).expect("a written record can be read");
    assert_eq!(
        (again.time, again.outcome, again.cause, &again.request),
        (record.time, record.outcome, record.cause, &record.request)
    );
}
