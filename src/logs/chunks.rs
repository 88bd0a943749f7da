//! Cutting a log into the chunks that may be entries: lines, and objects that are indented.

use std::io::{self, Read};

use crate::input::{Line, Lines};

/// The longest chunk that is read. An audit event may hold a large object twice, and a cloud may
/// put a batch of events on one line.
const MAX_CHUNK_BYTES: usize = 16 << 20;
/// The lines with which a cloud's export, or an EventList, starts its list of entries.
const LIST_OPENINGS: [&[u8]; 5] = [
    br#""events": ["#,
    br#""logEvents": ["#,
    br#""records": ["#,
    br#""entries": ["#,
    br#""items": ["#,
];

/// Calls `each` with every chunk that is not blank, or with `None` for one that is too long.
pub fn for_each<E: From<io::Error>>(
    log: impl Read + 'static,
    mut each: impl FnMut(Option<&[u8]>) -> Result<(), E>,
) -> Result<(), E> {
    let mut lines = Lines::of(log, MAX_CHUNK_BYTES)?;
    let mut object: Option<IndentedObject> = None;
    // The indent of the object that holds the list which is being read.
    let mut list_holder = None;
    while let Some(line) = lines.read()? {
        let Line::Text(line) = line else {
            each(None)?;
            continue;
        };
        let text = line.trim_ascii();
        let indent = line.len() - line.trim_ascii_start().len();
        if text.is_empty() {
            continue;
        }
        if let Some(open) = &mut object {
            let is_inside = indent > open.indent;
            let is_closing = text.starts_with(b"}");
            // Such a list may have any length, so its entries are read one by one.
            let is_own_field = *open.field_indent.get_or_insert(indent) == indent;
            if is_inside && is_own_field && list_holder.is_none() && LIST_OPENINGS.contains(&text) {
                list_holder = Some(open.indent);
                object = None;
                continue;
            }
            if (is_inside || is_closing) && open.text.len() <= MAX_CHUNK_BYTES {
                open.text.extend(text);
            }
            if is_inside {
                continue;
            }
            // Any other line ends it too, so that an object that was cut short costs only itself.
            each(open.text_if_whole())?;
            object = None;
            if is_closing {
                continue;
            }
        }
        match text {
            b"[" | b"]" => {}
            b"{" => {
                let text = text.into();
                object = Some(IndentedObject {
                    indent,
                    field_indent: None,
                    text,
                });
            }
            _ if list_holder.is_some_and(|holder| indent > holder) && !text.starts_with(b"{") => {}
            b"}" | b"}," if list_holder.take().is_some() => {}
            _ => each(Some(text))?,
        }
    }
    if let Some(open) = object {
        each(open.text_if_whole())?;
    }
    Ok(())
}

/// The lines so far of a JSON object that is spread over several.
struct IndentedObject {
    indent: usize,
    field_indent: Option<usize>,
    text: Vec<u8>,
}

impl IndentedObject {
    fn text_if_whole(&self) -> Option<&[u8]> {
        (self.text.len() <= MAX_CHUNK_BYTES).then_some(&self.text)
    }
}
