//! Cutting a log into the chunks that may be records: lines, and objects that `jq` has indented.

use std::io::{self, Read};

use crate::input::{Line, Lines};

/// The longest chunk that is read. It is far above the largest record that the proxy writes.
const MAX_CHUNK_BYTES: usize = 1 << 20;

/// Calls `each` with every chunk that is not blank, or with `None` for one that is too long.
pub fn for_each(log: impl Read + 'static, mut each: impl FnMut(Option<&[u8]>)) -> io::Result<()> {
    let mut lines = Lines::of(log, MAX_CHUNK_BYTES)?;
    let mut object: Option<IndentedObject> = None;
    while let Some(line) = lines.read()? {
        let Line::Text(line) = line else {
            each(None);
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
            if (is_inside || is_closing) && open.text.len() <= MAX_CHUNK_BYTES {
                open.text.extend(text);
            }
            if is_inside {
                continue;
            }
            // Any other line ends it too, so that an object that was cut short costs only itself.
            each(open.text_if_whole());
            object = None;
            if is_closing {
                continue;
            }
        }
        match text {
            b"[" | b"]" => {}
            b"{" => {
                let text = text.into();
                object = Some(IndentedObject { indent, text });
            }
            _ => each(Some(text)),
        }
    }
    if let Some(open) = object {
        each(open.text_if_whole());
    }
    Ok(())
}

/// The lines so far of a JSON object that is spread over several.
struct IndentedObject {
    indent: usize,
    text: Vec<u8>,
}

impl IndentedObject {
    fn text_if_whole(&self) -> Option<&[u8]> {
        (self.text.len() <= MAX_CHUNK_BYTES).then_some(&self.text)
    }
}
