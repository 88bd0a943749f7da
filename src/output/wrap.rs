//! Fitting text to a terminal's width, with each command to copy kept on one line.

use std::sync::LazyLock;

use regex::Regex;
use textwrap::core::display_width;
use textwrap::{Options, WordSplitter};

/// A command is in backticks, or runs from a line's start or a colon to its end.
static COMMAND: LazyLock<Regex> = LazyLock::new(|| {
    let program = "(?:webhook-tap|kubectl|helm|echo) [a-z'-]";
    Regex::new(&format!(
        r"(`{program}[^`]*`[.,;]?)|(?:^|:)(?:\s|\x1b\[\d+m)*({program}.*)"
    ))
    .expect("the pattern is valid")
});

/// A line that is too long goes on a little further in. Colours take no room.
pub fn fitted_lines(text: &str, width: usize) -> String {
    let fit = |line: &str| {
        let Some(content) = line
            .strip_suffix('\n')
            .or(Some(line))
            .filter(|content| display_width(content) > width)
        else {
            return line.to_owned();
        };
        wrapped(content, width).join("\n") + &line[content.len()..]
    };
    text.split_inclusive('\n').map(fit).collect()
}

fn wrapped(line: &str, width: usize) -> Vec<String> {
    let mut rest = line.trim_start_matches(' ');
    let first = " ".repeat((line.len() - rest.len()).min(width / 2));
    let (further, mut lines) = (format!("{first}  "), Vec::<String>::new());
    while !rest.trim().is_empty() {
        let found = COMMAND.captures(rest);
        let command = found.and_then(|found| found.get(1).or(found.get(2)));
        let (start, end) = command.map_or((rest.len(), rest.len()), |command| {
            (command.start(), command.end())
        });
        let options = Options::new(width)
            .initial_indent(if lines.is_empty() { &first } else { &further })
            .subsequent_indent(&further)
            .word_splitter(WordSplitter::NoHyphenation);
        let prose = textwrap::wrap(rest[..start].trim(), options);
        lines.extend(
            prose
                .into_iter()
                .filter(|line| !line.trim().is_empty())
                .map(Into::into),
        );
        let command = &rest[start..end];
        match lines.last_mut() {
            _ if command.is_empty() => {}
            Some(last) if display_width(last) + 1 + display_width(command) <= width => {
                *last += &format!(" {command}")
            }
            Some(_) => lines.push(format!("{further}{command}")),
            None => lines.push(format!("{first}{command}")),
        }
        rest = &rest[end..];
    }
    lines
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
            assert_eq!(fitted_lines(text, 20), expected);
        }
    }
}
