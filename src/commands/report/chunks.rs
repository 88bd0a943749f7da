//! Cutting a log into the passages that may be records: lines, and objects that `jq` has indented.

use std::io::{self, Read};

use crate::input::{Line, Lines};

/// Far above the largest record that the proxy writes.
const LONGEST: usize = 1 << 20;

/// Calls `each` with every passage that is not blank, or with `None` for one that is too long.
pub fn for_each(log: impl Read + 'static, mut each: impl FnMut(Option<&[u8]>)) -> io::Result<()> {
    let mut lines = Lines::of(log, LONGEST)?;
    let mut object: Option<Indented> = None;
    while let Some(line) = lines.read()? {
        let Line::Text(line) = line else {
            each(None);
            continue;
        };
        let (text, indent) = (
            line.trim_ascii(),
            line.len() - line.trim_ascii_start().len(),
        );
        if text.is_empty() {
            continue;
        }
        if let Some(open) = &mut object {
            let (is_inside, is_closing) = (indent > open.indent, text.starts_with(b"}"));
            if (is_inside || is_closing) && open.text.len() <= LONGEST {
                open.text.extend(text);
            }
            if is_inside {
                continue;
            }
            // Any other line ends it too, so that an object that was cut short costs only itself.
            each(open.whole());
            object = None;
            if is_closing {
                continue;
            }
        }
        match text {
            b"[" | b"]" => {}
            b"{" => {
                let text = text.into();
                object = Some(Indented { indent, text });
            }
            _ => each(Some(text)),
        }
    }
    object.iter().for_each(|open| each(open.whole()));
    Ok(())
}

struct Indented {
    indent: usize,
    text: Vec<u8>,
}

impl Indented {
    fn whole(&self) -> Option<&[u8]> {
        (self.text.len() <= LONGEST).then_some(&self.text)
    }
}
