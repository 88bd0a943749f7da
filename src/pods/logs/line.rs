//! One line of a proxy's log, as the kubelet stamps it.

use jiff::Timestamp;

use crate::record::{Record, SCHEMA};

pub enum Line<'a> {
    Record(Box<Record>),
    /// Most likely one of a later version.
    UnreadableRecord,
    Warning(&'a str),
    Other,
}

/// `None` for a line without its end, which was cut off and comes again after reconnecting.
pub fn parse(text: &str) -> Option<(Timestamp, Line<'_>)> {
    let (time, rest) = text.strip_suffix('\n')?.split_once(' ')?;
    let line = match serde_json::from_str::<Box<Record>>(rest) {
        Ok(record) if record.schema == SCHEMA => Line::Record(record),
        _ if rest.starts_with("{\"schema\"") => Line::UnreadableRecord,
        _ => rest
            .strip_prefix("warning: ")
            .map_or(Line::Other, Line::Warning),
    };
    Some((time.parse().ok()?, line))
}
