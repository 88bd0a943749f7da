//! The command line that is being typed.

use serde::{Deserialize, Serialize};

/// The character that the completion scripts put at the cursor. No shell lets it be typed.
const CURSOR: char = '\0';

/// The words after the program's name, split at the one that is being completed.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct TypedLine {
    pub before: Vec<String>,
    /// The word that is being completed, up to the cursor.
    pub current: String,
    pub after: Vec<String>,
}

impl TypedLine {
    /// The line as kubectl gives it, whose scripts have split and expanded the words.
    pub fn ending_with(mut words: Vec<String>) -> Option<Self> {
        Some(Self {
            current: words.pop()?,
            before: words,
            after: Vec::new(),
        })
    }

    /// The line from the text as it was typed, where a quote may still be open. Nothing in it is
    /// run.
    pub fn split(text: &str) -> Option<Self> {
        let mut closed = ["", "'", "\""].into_iter();
        let words = closed.find_map(|quote| shlex::split(&format!("{text}{quote}")))?;
        let words = words.get(1..)?;
        let at = words.iter().position(|word| word.contains(CURSOR))?;
        Some(Self {
            before: words[..at].iter().map(|word| expanded(word)).collect(),
            current: words[at].split(CURSOR).next()?.into(),
            after: words[at + 1..].iter().map(|word| expanded(word)).collect(),
        })
    }

    /// The arguments as clap takes them, ending with this in place of the current word.
    pub fn up_to<'a>(&'a self, current: &'a str) -> impl Iterator<Item = &'a str> {
        let before = self.before.iter().map(String::as_str);
        [super::PROGRAM].into_iter().chain(before).chain([current])
    }

    /// The current word's `--flag=`, which may be empty, and the rest.
    pub fn flag_and_value(&self) -> (&str, &str) {
        match self.current.find('=') {
            Some(equals) if self.current.starts_with('-') => self.current.split_at(equals + 1),
            _ => ("", &self.current),
        }
    }
}

/// The word with `~` and variables expanded.
fn expanded(word: &str) -> String {
    let variable = |name: &str| std::env::var(name).ok();
    shellexpand::full_with_context_no_errors(word, || variable("HOME"), variable).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_split_as_a_shell_splits_them() {
        for (text, before, current, after) in [
            ("tap \0", "", "", ""),
            ("tap attach --dry\0", "attach", "--dry", ""),
            (
                "tap a --context='b c' d\\ e \0",
                "a|--context=b c|d e",
                "",
                "",
            ),
            ("tap check \"pol\0", "check", "pol", ""),
            ("tap check po\0licy --as me", "check", "po", "--as|me"),
            ("tap '$(id)' \0", "$(id)", "", ""),
        ] {
            let line = TypedLine::split(text).unwrap();
            let found = [line.before.join("|"), line.current, line.after.join("|")];
            assert_eq!(found, [before, current, after], "{text}");
        }
        for text in ["", "tap\0", "tap check"] {
            assert_eq!(TypedLine::split(text), None, "{text}");
        }
    }
}
