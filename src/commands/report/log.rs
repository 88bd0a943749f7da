//! Finding the records in a log.

use std::io::Read;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::passages;
use crate::record::{Cause, Effect, Note, Outcome, Phase, Record, SCHEMA, WebhookType, table};
use crate::util::text::lossy;
use crate::view::Tally;

/// Adds a log's records to `tally`, and counts the lines that are none. A file of another kind is
/// an error. Returns whether it has text but no record, as the log of an idle proxy has.
pub fn read(log: impl Read + 'static, tally: &mut Tally) -> Result<bool> {
    let (mut has_text, mut has_records, mut mistake) = (false, false, None);
    passages::for_each(log, |passage| {
        has_text = true;
        let Some(passage) = passage.map(lossy) else {
            mistake.get_or_insert(TOO_LONG);
            return tally.skip(None);
        };
        let mut take = |parsed: Result<Record, Option<u64>>| match parsed {
            Ok(mut record) => {
                record.pod = (record.pod).or_else(|| pod_in_prefix(&passage).map(str::to_owned));
                has_records = true;
                tally.add(record);
            }
            Err(newer_schema) => {
                if !has_records && mistake.is_none() {
                    mistake = newer_schema.map(|_| NEWER).or_else(|| other_kind(&passage));
                }
                tally.skip(newer_schema);
            }
        };
        // No prefix that kubectl or a container runtime adds has a brace in it.
        let json = passage.find('{').map_or("", |start| &passage[start..]);
        match parse(json) {
            Err(None) => objects_in(json).for_each(|object| take(parse(object))),
            parsed => take(parsed),
        }
    })?;
    match mistake {
        Some(mistake) if !has_records => bail!("it holds no call record: {mistake}"),
        _ => Ok(has_text && !has_records),
    }
}

/// `kubectl logs --prefix` starts each line with `[pod/NAME/CONTAINER]`.
fn pod_in_prefix(line: &str) -> Option<&str> {
    Some(line.strip_prefix("[pod/")?.split_once('/')?.0)
}

const TOO_LONG: &str =
    "it has a line of over 1 MiB; if that is a JSON array, unpack it with `jq -c '.[]'`";
const NEWER: &str = "its records have a newer schema; upgrade webhook-tap";

/// What a line shows its file to be, with the next step.
fn other_kind(line: &str) -> Option<&'static str> {
    if crate::capture::version_of(line).is_some() {
        Some("it is a capture, which `replay` and `bench` read; give the file that --log wrote")
    } else if table::is_line(line) {
        Some("it is a table of calls; write the log with `-o json`")
    } else if line.contains('\0') {
        Some(
            "it is an archive, other binary data, or UTF-16 with no BOM; give UTF-8 text, plain or gzipped",
        )
    } else if line.contains(r#"{\"schema\":"#) {
        Some("its records are quoted inside other JSON; unwrap them, as with `jq -r .log`")
    } else {
        None
    }
}

/// The objects on one line, as in an array. Text that is no JSON comes last, as one piece.
fn objects_in(line: &str) -> impl Iterator<Item = &str> {
    let mut left = Some(line);
    std::iter::from_fn(move || {
        let text = left.take()?;
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
        let Some(Ok(object)) = values.next() else {
            return Some(text);
        };
        let rest = text[values.byte_offset()..].trim_start_matches([',', ']', ' ', '\r']);
        left = Some(rest).filter(|rest| !rest.is_empty());
        Some(object.get())
    })
}

/// The error is the object's schema, if that is newer than ours.
fn parse(json: &str) -> Result<Record, Option<u64>> {
    if let Ok(record @ Record { schema: SCHEMA, .. }) = serde_json::from_str(json) {
        return Ok(record);
    }
    let mut value: Value = serde_json::from_str(json).map_err(|_| None)?;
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
