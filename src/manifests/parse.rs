//! Cutting a file into documents, and parsing each as kubectl would.

use serde_json::Value;

use super::{BOM, MAX_DOCUMENT_WEIGHT};
use crate::util::json::{weight, weight_of_text};
use crate::yaml;

/// Without the byte order marks that joining files leaves between documents.
pub fn unmarked(piece: &str) -> &str {
    piece.trim_matches(|c: char| c.is_whitespace() || BOM.contains(c))
}

/// One document, as JSON or else as YAML.
pub fn parse(piece: &str) -> Result<Value, yaml::Error> {
    // Neither parser can be stopped within one long `[…]`.
    if weight_of_text(piece.as_bytes()) > MAX_DOCUMENT_WEIGHT {
        return Err(yaml::Error::TooComplex);
    }
    let value = parse_json_or_yaml(piece)?;
    if weight(&value) > MAX_DOCUMENT_WEIGHT {
        return Err(yaml::Error::TooComplex);
    }
    Ok(value)
}

fn parse_json_or_yaml(piece: &str) -> Result<Value, yaml::Error> {
    // Directives come before the marker of the document that they belong to.
    let is_directive = piece
        .split(['\r', '\n'])
        .all(|line| line.starts_with(['%', '#']) || line.trim().is_empty());
    match serde_json::from_str(unmarked(piece)) {
        Ok(value) => Ok(value),
        Err(_) if is_directive => Ok(Value::Null),
        Err(_) => match <[Value; 1]>::try_from(yaml::documents_within(piece, MAX_DOCUMENT_WEIGHT)?)
        {
            Ok([value]) => Ok(value),
            Err(none) if none.is_empty() => Ok(Value::Null),
            Err(_) => Err(yaml::Error::Syntax(
                "two documents have no `---` line between them".into(),
            )),
        },
    }
}

/// Cuts before each `---` line, or between JSON values that follow one another.
pub fn split(text: &str) -> impl Iterator<Item = &str> {
    let spaced = text.replace(BOM, &" ".repeat(BOM.len()));
    let mut values =
        serde_json::Deserializer::from_str(&spaced).into_iter::<serde::de::IgnoredAny>();
    let mut cuts = Vec::new();
    let is_json = loop {
        match values.next() {
            Some(Ok(_)) => {
                cuts.push(text.len() - spaced[values.byte_offset()..].trim_start().len())
            }
            ended => break ended.is_none(),
        }
    };
    if !is_json {
        let marker_line = |(at, marker): (usize, &str)| {
            let before = text[..at].trim_end_matches(BOM);
            let next = text[at + marker.len()..].chars().next();
            let is_marker = (before.is_empty() || before.ends_with('\n'))
                && next.is_none_or(|next| next.is_whitespace() || next == '#');
            is_marker.then_some(before.len())
        };
        cuts = text.match_indices("---").filter_map(marker_line).collect();
    }
    let mut start = 0;
    cuts.into_iter()
        .chain([text.len()])
        .map(move |end| &text[std::mem::replace(&mut start, end)..end])
        .filter(|piece| !piece.is_empty())
}
