//! Finding the records in a log.

use std::io::{self, Read};

use serde::Deserialize;
use serde_json::Value;

use super::{Tally, line_reader};
use crate::record::{Cause, Effect, Note, Outcome, Phase, Record, SCHEMA, WebhookType};

/// Adds a log's records to `tally`, and counts the lines that are none.
pub fn read(log: impl Read, tally: &mut Tally) -> io::Result<()> {
    line_reader::for_each(log, |line| match line.map(<[u8]>::trim_ascii) {
        Some([]) => {}
        line => match line.ok_or(None).and_then(parse) {
            Ok(record) => tally.add(record),
            Err(newer_schema) => tally.skip(newer_schema),
        },
    })
}

/// The error is the line's schema, if that is newer than ours.
fn parse(line: &[u8]) -> Result<Record, Option<u64>> {
    // No prefix that kubectl or a container runtime adds has a brace in it.
    let json = &line[memchr::memchr(b'{', line).ok_or(None)?..];
    let json = String::from_utf8_lossy(json);
    if let Ok(record @ Record { schema: SCHEMA, .. }) = serde_json::from_str(&json) {
        return Ok(record);
    }
    let mut value: Value = serde_json::from_str(&json).map_err(|_| None)?;
    match value["schema"].as_u64() {
        Some(schema) if schema == u64::from(SCHEMA) => {
            drop_unknown(&mut value);
            Record::deserialize(value).map_err(|_| None)
        }
        schema => Err(schema.filter(|schema| *schema > u64::from(SCHEMA))),
    }
}

/// A schema allows null for any field, and its lists of words may grow. Such a call still counts.
fn drop_unknown(value: &mut Value) {
    let Some(fields) = value.as_object_mut() else {
        return;
    };
    fields.retain(|name, value| {
        drop_unknown(value);
        match (name.as_str(), value) {
            (_, Value::Null) => false,
            ("outcome", word) => Outcome::deserialize(&*word).is_ok(),
            ("effect", word) => Effect::deserialize(&*word).is_ok(),
            ("cause", word) => Cause::deserialize(&*word).is_ok(),
            ("phase", word) => Phase::deserialize(&*word).is_ok(),
            ("type", word) => WebhookType::deserialize(&*word).is_ok(),
            ("notes", Value::Array(notes)) => {
                notes.retain(|word| Note::deserialize(word).is_ok());
                true
            }
            _ => true,
        }
    });
}
