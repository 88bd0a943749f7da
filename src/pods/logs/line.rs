//! One line of a proxy's log, as the kubelet stamps it.

use jiff::Timestamp;

use crate::record::{Record, SCHEMA};
use crate::telemetry::WARNING_LABEL;

/// What a line of a proxy's log says.
pub enum LogLine<'a> {
    Record(Box<Record>),
    /// A record that cannot be read, most likely one of a later version.
    UnreadableRecord,
    Warning(&'a str),
    Other,
}

/// The kubelet's time on a line, and what the line says. It is `None` for a line without its end,
/// which was cut off and comes again after reconnecting.
pub fn parse(text: &str) -> Option<(Timestamp, LogLine<'_>)> {
    let (time, rest) = text.strip_suffix('\n')?.split_once(' ')?;
    let line = match serde_json::from_str::<Box<Record>>(rest) {
        Ok(record) if record.schema == SCHEMA => LogLine::Record(record),
        _ if rest.starts_with("{\"schema\"") => LogLine::UnreadableRecord,
        _ => rest
            .strip_prefix(WARNING_LABEL)
            .map_or(LogLine::Other, LogLine::Warning),
    };
    Some((time.parse().ok()?, line))
}
