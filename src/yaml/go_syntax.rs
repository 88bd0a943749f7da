//! What go-yaml reads and the YAML 1.2 parser refuses, spelled so that both read the same.

use std::borrow::Cow;
use std::ops::Range;

use granit_parser::{ErrorKind, Event, Parser, StructureStyle};

/// The byte order mark.
const BOM: &str = "\u{feff}";
/// Each respelling costs a pass over the text. Past this many bytes, the parser's error stands.
const MAX_RESCANNED: usize = 16 << 20;

/// YAML text that has been edited so that our parser reads what go-yaml read from the original.
pub struct RespelledText<'a> {
    pub text: Cow<'a, str>,
    /// What each change replaced, and the length of its replacement, in the order made.
    changes: Vec<(Range<usize>, usize)>,
}

impl<'a> RespelledText<'a> {
    pub fn of(text: &'a str) -> Self {
        let mut respelled = Self {
            text: text.into(),
            changes: Vec::new(),
        };
        while respelled.changes.len() * text.len() <= MAX_RESCANNED
            && let Some((range, spelling)) = first_difference(&respelled.text)
        {
            let text = respelled.text.to_mut();
            text.replace_range(range.clone(), &spelling);
            respelled.changes.push((range, spelling.len()));
        }
        respelled
    }

    /// Where an offset in the respelled text stands in the original.
    pub fn original_offset(&self, offset: usize) -> usize {
        let changes = self.changes.iter().rev();
        changes.fold(offset, |offset, (replaced, length)| {
            match offset.checked_sub(replaced.start + length) {
                Some(past) => replaced.end + past,
                None => offset.min(replaced.start),
            }
        })
    }
}

/// The first range that our parser would read otherwise than go-yaml, and what to write there.
fn first_difference(text: &str) -> Option<(Range<usize>, String)> {
    if text.starts_with("---#") {
        return Some((3..3, " ".into()));
    }
    // kubectl cuts the file after each marker's line, so a mark there begins a stream.
    if let Some((marker, rest)) = text.split_once('\n')
        && marker.starts_with("---")
        && rest.starts_with(BOM)
    {
        let start = marker.len() + 1;
        return Some((start..start + BOM.len(), String::new()));
    }
    let mut open = Vec::new();
    let error = Parser::new_from_str(text).find_map(|event| {
        match event {
            Ok((Event::MappingStart(style, ..) | Event::SequenceStart(style, ..), _)) => {
                open.push(style)
            }
            Ok((Event::MappingEnd | Event::SequenceEnd, _)) => {
                open.pop();
            }
            Ok(_) => {}
            Err(error) => return Some(error),
        }
        None
    })?;
    let at = error.marker().byte_offset()?;
    let (before, rest) = text.split_at_checked(at)?;
    match error.kind() {
        ErrorKind::PlainScalarStartsWithDashFlowIndicator if rest.starts_with('-') => {
            Some((at..at + 1, "'-'".into()))
        }
        ErrorKind::CommentNotSeparated if rest.starts_with('#') => Some((at..at, " ".into())),
        ErrorKind::TabInBlockIndentation if open.last() == Some(&StructureStyle::Flow) => {
            let start = before.trim_end_matches([' ', '\t']).len();
            let is_tabbed = before[start..].contains('\t');
            is_tabbed.then(|| (start..at, " ".repeat(at - start)))
        }
        ErrorKind::UnknownQuotedScalarEscape => {
            let mut escapes = rest.match_indices('\\').map(|(offset, _)| offset);
            let quote = loop {
                let offset = escapes.next()?;
                match rest[offset + 1..].chars().next()? {
                    '\'' => break at + offset,
                    '\\' => {
                        escapes.next();
                    }
                    _ => {}
                }
            };
            Some((quote..quote + 2, "\\x27".into()))
        }
        // An anchor's name ends at a colon, as in `*key: value`.
        _ if rest.starts_with('*') => {
            let alias = rest.split(char::is_whitespace).next()?;
            let colon = at + alias.strip_suffix(':')?.len();
            Some((colon..colon, " ".into()))
        }
        _ => None,
    }
}
