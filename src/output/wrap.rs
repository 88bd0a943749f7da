//! Wrapping text to a terminal's width. textwrap wraps the prose, and a command stays on one line
//! so that it can be copied.

use std::sync::LazyLock;

use regex::Regex;
use textwrap::core::display_width;
use textwrap::{Options, WordSplitter};

/// A command in a line of text. It is in backticks, or runs from the line's start or a colon to
/// the line's end.
static COMMAND: LazyLock<Regex> = LazyLock::new(|| {
    let program = "(?:webhook-tap|kubectl|helm|echo) [a-z'-]";
    Regex::new(&format!(
        r"(`{program}[^`]*`[.,;]?)|(?:^|:)(?:\s|\x1b\[\d+m)*({program}.*)"
    ))
    .expect("the pattern is valid")
});

/// Wraps each line that is wider than `width`, and indents its rest. Colours take no room.
pub fn wrap_lines(text: &str, width: usize) -> String {
    let wrap = |line: &str| {
        if display_width(line) > width {
            wrap_line(line, width).join("\n")
        } else {
            line.to_owned()
        }
    };
    text.split('\n').map(wrap).collect::<Vec<_>>().join("\n")
}

fn wrap_line(line: &str, width: usize) -> Vec<String> {
    let mut rest = line.trim_start_matches(' ');
    let first_indent = " ".repeat((line.len() - rest.len()).min(width / 2));
    let later_indent = format!("{first_indent}  ");
    let next_indent = |lines: &[String]| match lines {
        [] => &first_indent,
        _ => &later_indent,
    };
    let mut lines = Vec::new();
    while !rest.trim().is_empty() {
        let (prose, command, after) = split_at_command(rest);
        rest = after;
        let options = Options::new(width)
            .initial_indent(next_indent(&lines))
            .subsequent_indent(&later_indent)
            .word_splitter(WordSplitter::NoHyphenation);
        for wrapped in textwrap::wrap(prose.trim(), options) {
            if !wrapped.trim().is_empty() {
                lines.push(wrapped.into_owned());
            }
        }
        if command.is_empty() {
            continue;
        }
        match lines.last_mut() {
            Some(last) if display_width(last) + 1 + display_width(command) <= width => {
                *last += &format!(" {command}");
            }
            _ => lines.push(format!("{}{command}", next_indent(&lines))),
        }
    }
    lines
}

/// The text before its first command, the command, and the text after it.
fn split_at_command(text: &str) -> (&str, &str, &str) {
    let found = COMMAND.captures(text);
    match found.and_then(|found| found.get(1).or(found.get(2))) {
        Some(command) => (
            &text[..command.start()],
            command.as_str(),
            &text[command.end()..],
        ),
        None => (text, "", ""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prose_is_wrapped_and_a_command_is_not() {
        for (text, expected) in [
            ("short\n\n", "short\n\n"),
            (
                "  one two three four five six\n",
                "  one two three four\n    five six\n",
            ),
            (
                "\x1b[31mone two three four\x1b[0m",
                "\x1b[31mone two three four\x1b[0m",
            ),
            (
                "fix: scale it: kubectl scale deploy/a --replicas 2",
                "fix: scale it:\n  kubectl scale deploy/a --replicas 2",
            ),
            (
                "run `webhook-tap detach --all`, or wait",
                "run\n  `webhook-tap detach --all`,\n  or wait",
            ),
            (
                "  kubectl delete --raw /apis/a/b",
                "  kubectl delete --raw /apis/a/b",
            ),
            ("日本語日本語日本語日本語", "日本語日本語日本語\n  日本語"),
        ] {
            assert_eq!(wrap_lines(text, 20), expected);
        }
    }
}
