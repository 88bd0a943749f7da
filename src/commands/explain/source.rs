//! Getting the text to explain: from the arguments, from the files that they name, or from stdin.

use std::ffi::OsString;
use std::io::{IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::TOO_MUCH_TEXT_FIX;
use crate::input;
use crate::output::print_notice;
use crate::util::text::decode;
use crate::util::units::show_size;

/// The most bytes that are read, from all sources together.
const MAX_TEXT: usize = 64 << 20;

/// The text that the command's arguments stand for.
pub fn read_text(arguments: &[OsString]) -> Result<String> {
    if arguments.is_empty() || arguments == ["-"] {
        let stdin = std::io::stdin();
        if stdin.is_terminal() {
            ensure!(
                !arguments.is_empty(),
                "there is no error to explain. Give it in single quotes, pipe it in \
                 (`kubectl apply -f FILE 2>&1 | webhook-tap explain`), or paste it into \
                 `webhook-tap explain -`"
            );
            print_notice("Paste the error, then press Enter and Ctrl-D.");
        }
        return read_at_most(stdin, "stdin", MAX_TEXT);
    }
    if arguments.iter().map(Path::new).all(names_a_file) {
        return read_files(arguments);
    }
    let words: Vec<_> = arguments
        .iter()
        .map(|word| word.to_string_lossy())
        .collect();
    Ok(words.join(" "))
}

/// Whether an argument is meant as a file. A mistyped name counts too, since as text it would pass
/// for a log without errors.
fn names_a_file(word: &Path) -> bool {
    let is_one_word = !word.to_string_lossy().contains([' ', '\n', ':']);
    let has_log_ending = ["log", "txt", "out", "json", "gz"]
        .iter()
        .any(|ending| word.extension() == Some(ending.as_ref()));
    word.exists()
        || (is_one_word && (has_log_ending || word.is_absolute() || word.starts_with(".")))
}

fn read_files(paths: &[OsString]) -> Result<String> {
    let mut text = String::new();
    for path in paths.iter().map(Path::new) {
        let name = path.display().to_string();
        let file = input::open(path).with_context(|| format!("cannot read {name}"))?;
        text += &read_at_most(file, &name, MAX_TEXT.saturating_sub(text.len()))?;
        text.push('\n');
    }
    Ok(text)
}

fn read_at_most(source: impl Read + 'static, name: &str, most: usize) -> Result<String> {
    let bytes = input::unpacked(source).and_then(|text| input::at_most(text, most));
    let Some(bytes) = bytes.with_context(|| format!("cannot read {name}"))? else {
        let limit = show_size(MAX_TEXT as u64);
        bail!("the text is over the limit of {limit}; {TOO_MUCH_TEXT_FIX}");
    };
    Ok(decode(&bytes).into_owned())
}
