//! Finding the records and the audit events in a log.

use std::io::Read;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Logs;
use crate::logs::{EntryKind, chunks};
use crate::output::records::is_table_line;
use crate::record::{Cause, Effect, Note, Outcome, Phase, Record, SCHEMA, WebhookType};
use crate::util::text::lossy;

/// What a file turns out to be, if it is not a log of records.
#[derive(Debug, PartialEq, thiserror::Error)]
enum WrongFile {
    #[error("it has a line of over 16 MiB; if that is a JSON array, unpack it with `jq -c '.[]'`")]
    LongLine,
    #[error("its records have a newer schema; upgrade webhook-tap")]
    NewerSchema,
    #[error("it is a capture, which `replay` and `bench` read; give the file that --log wrote")]
    Capture,
    #[error("it is a table of calls; write the log with `-o json`")]
    Table,
    #[error(
        "it is an archive, other binary data, or UTF-16 with no BOM; \
         give UTF-8 text, plain or gzipped"
    )]
    Binary,
    #[error("it is a table of comma-separated values; export the audit log as JSON")]
    Csv,
    #[error("its records are quoted inside other JSON; unwrap them, as with `jq -r .log`")]
    QuotedRecords,
}

/// What a piece of a log is.
enum LogEntry {
    Record(Box<Record>),
    /// A record of this schema, which is newer than ours.
    NewerSchema(u64),
    Other,
}

/// What a log held.
#[derive(Debug, PartialEq)]
pub enum LogContent {
    Nothing,
    /// Text but no record, as the log of an idle proxy has.
    OnlyText,
    /// Lines that klog wrote, as the apiserver's own log has.
    ApiserverLog,
    /// Records or audit events.
    Records,
}

/// What has been seen of one log so far.
#[derive(Default)]
struct LogReader {
    has_text: bool,
    has_records: bool,
    has_audit_events: bool,
    klog_lines: u64,
    wrong_file: Option<WrongFile>,
}

/// Adds a log's calls to `logs`, and counts the lines that hold none. A file of another kind is an error.
pub fn read(log: impl Read + 'static, logs: &mut Logs) -> Result<LogContent> {
    let mut reader = LogReader::default();
    chunks::for_each(log, |chunk| reader.read(chunk, logs))?;
    if reader.has_records {
        logs.of_proxy.skip_lines(reader.klog_lines);
    }
    match reader.wrong_file {
        _ if reader.has_records || reader.has_audit_events => Ok(LogContent::Records),
        _ if reader.klog_lines > 0 => Ok(LogContent::ApiserverLog),
        Some(wrong_file) => bail!("it holds no call record: {wrong_file}"),
        None if reader.has_text => Ok(LogContent::OnlyText),
        None => Ok(LogContent::Nothing),
    }
}

impl LogReader {
    fn read(&mut self, chunk: Option<&[u8]>, logs: &mut Logs) -> Result<()> {
        self.has_text = true;
        let Some(chunk) = chunk.map(lossy) else {
            self.wrong_file.get_or_insert(WrongFile::LongLine);
            logs.of_proxy.skip_lines(1);
            return Ok(());
        };
        // No prefix that kubectl or a container runtime adds has a brace in it.
        let json = chunk.find('{').map_or("", |start| &chunk[start..]);
        let kind = if json.starts_with(r#"{"schema":"#) {
            EntryKind::Other
        } else {
            logs.read_entry(&chunk)?
        };
        match kind {
            EntryKind::AuditLog => self.has_audit_events = true,
            EntryKind::ApiserverLog => self.klog_lines += 1,
            EntryKind::Other => match parse(json) {
                LogEntry::Other => {
                    objects_in(json).try_for_each(|object| self.add(parse(object), &chunk, logs))?
                }
                parsed => self.add(parsed, &chunk, logs)?,
            },
        }
        Ok(())
    }

    fn add(&mut self, entry: LogEntry, chunk: &str, logs: &mut Logs) -> Result<()> {
        match entry {
            LogEntry::Record(mut record) => {
                if record.pod.is_none() {
                    record.pod = pod_in_prefix(chunk).map(str::to_owned);
                }
                self.has_records = true;
                return logs.add_record(*record);
            }
            LogEntry::NewerSchema(schema) => {
                self.wrong_file.get_or_insert(WrongFile::NewerSchema);
                logs.of_proxy.skip_newer_record(schema);
            }
            LogEntry::Other => {
                if !self.has_records && self.wrong_file.is_none() {
                    self.wrong_file = WrongFile::shown_by(chunk);
                }
                logs.of_proxy.skip_lines(1);
            }
        }
        Ok(())
    }
}

/// The pod in the `[pod/NAME/CONTAINER]` with which `kubectl logs --prefix` starts each line.
fn pod_in_prefix(line: &str) -> Option<&str> {
    Some(line.strip_prefix("[pod/")?.split_once('/')?.0)
}

impl WrongFile {
    fn shown_by(line: &str) -> Option<Self> {
        if crate::capture::version_of(line).is_some() {
            Some(Self::Capture)
        } else if is_table_line(line) {
            Some(Self::Table)
        } else if line.contains('\0') {
            Some(Self::Binary)
        } else if line.contains("AuditId") || line.contains("protoPayload.") {
            Some(Self::Csv)
        } else if line.contains(r#"{\"schema\":"#) {
            Some(Self::QuotedRecords)
        } else {
            None
        }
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

fn parse(json: &str) -> LogEntry {
    if let Ok(record) = serde_json::from_str::<Box<Record>>(json)
        && record.schema == SCHEMA
    {
        return LogEntry::Record(record);
    }
    let Ok(mut value) = serde_json::from_str::<Value>(json) else {
        return LogEntry::Other;
    };
    match value["schema"].as_u64() {
        Some(schema) if schema == u64::from(SCHEMA) => {
            drop_unknown(&mut value);
            Box::deserialize(value).map_or(LogEntry::Other, LogEntry::Record)
        }
        Some(schema) if schema > u64::from(SCHEMA) => LogEntry::NewerSchema(schema),
        _ => LogEntry::Other,
    }
}

/// Removes the nulls and the words that this version does not know. A schema allows null for any
/// field, and its lists of words may grow. Such a call still counts.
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
