//! The words in a record. `report` drops one that it does not know, and prints the others back.

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::released;
use crate::support::problems_in;
use crate::support::process::{run, webhook_tap};

fn survives_a_report(line: &str) -> Result<(), String> {
    let (field, word) = line.split_once(' ').unwrap();
    let mut record = json!({"schema": 1, "outcome": "denied", "timing": {"total_ms": 1}});
    record[field] = match field {
        "notes" => json!([word]),
        _ => json!(word),
    };
    let log = NamedTempFile::new().unwrap();
    std::fs::write(&log, record.to_string()).unwrap();
    let report = run(webhook_tap().args(["report", "-o", "json"]).arg(log.path()));
    let report: Value = serde_json::from_str(&report).unwrap();
    let is_listed = report["slowest"][0][field] == record[field];
    // A failed handshake is counted, but has no latency to be listed by.
    let is_handshake = line == "phase accept" && report["slowest"] == json!([]);
    if is_listed || is_handshake {
        Ok(())
    } else {
        Err(format!("{line} is not known"))
    }
}

#[test]
fn every_cause_note_and_other_word_of_a_record_is_known() {
    let problems = problems_in(&released("words of a record"), |line| {
        survives_a_report(line)
    });
    assert!(problems.is_empty(), "{problems}");
    assert!(survives_a_report("cause never_released").is_err());
}
