//! Telling an earlier log from a file that `--log` must leave alone.

use crate::output::{FileKind, records};

/// What `--log` may append to.
pub const LOG_FILE: FileKind = FileKind {
    name: "a log of calls",
    starts_like: is_log,
};

/// How each record starts in JSON.
const RECORD_START: &str = r#"{"schema":"#;

/// Whether the start of a file is that of a log. Any line will do, since a rotation can cut the
/// first, and diagnostics may come before it.
fn is_log(start: &str) -> bool {
    let start = start.trim_start_matches('\u{feff}');
    let is_blank_or_torn = RECORD_START.starts_with(start.trim());
    is_blank_or_torn
        || start
            .lines()
            .any(|line| is_record(line) || records::is_table_line(line))
}

/// Whether a line is a record, perhaps after the prefix or timestamp that `kubectl logs` adds.
fn is_record(line: &str) -> bool {
    let Some((prefix, rest)) = line.split_once(RECORD_START) else {
        return false;
    };
    let is_digit = |c: char| c.is_ascii_digit();
    let is_from_kubectl = prefix.starts_with("[pod/") || prefix.starts_with(is_digit);
    (prefix.is_empty() || is_from_kubectl) && rest.trim_start().starts_with(is_digit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::Style;
    use crate::record::Record;

    #[test]
    fn whatever_the_proxy_may_have_left_is_a_log() {
        let (style, mut json) = (Style::default(), Vec::new());
        Record::default().write_json(&mut json);
        let json = String::from_utf8(json).unwrap();
        for log in [
            &json[..],
            &json[..4],
            "\n",
            &format!("{}{json}", &json[30..]),
            &format!("[pod/a/b] {json}"),
            &records::header(style),
            &records::row(&Record::default(), style),
        ] {
            assert!(is_log(log), "{log}");
        }
        for other in [
            "{}",
            r#"{"schema":{"type":"object"}}"#,
            "12:00:00.000  started",
            &format!("data:\n  sample: {json}"),
            &format!("<script>[{json}"),
        ] {
            assert!(!is_log(other), "{other}");
        }
    }
}
