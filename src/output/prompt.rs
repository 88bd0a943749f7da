//! Asking the user before a command changes a cluster or puts load on it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};

use super::style_of;
use crate::util::text::printable_lines;

/// Why a command may not go on. The caller adds what was therefore not done.
#[derive(Debug, thiserror::Error)]
pub enum NotConfirmed {
    #[error("there is no terminal to ask on; add --yes if that is what you want")]
    NoTerminal,
    #[error("the answer was not yes")]
    Declined,
    #[error("cannot ask on the terminal: {0}; add --yes if that is what you want")]
    Io(io::Error),
}

/// Asks a question that is answered by yes or no, on the terminal itself, since stdin may hold a
/// manifest.
pub fn confirm(question: &str) -> Result<(), NotConfirmed> {
    // A script may have a controlling terminal that nobody watches.
    if !io::stdin().is_terminal() && !io::stderr().is_terminal() {
        return Err(NotConfirmed::NoTerminal);
    }
    let Ok(terminal) = File::options().read(true).write(true).open("/dev/tty") else {
        return Err(NotConfirmed::NoTerminal);
    };
    let answer = ask(&terminal, question).map_err(NotConfirmed::Io)?;
    if is_yes(&answer) {
        Ok(())
    } else {
        Err(NotConfirmed::Declined)
    }
}

fn ask(mut terminal: &File, question: &str) -> io::Result<String> {
    let prompt = style_of(terminal).fit(format!("{} [y/N]", printable_lines(question)));
    write!(terminal, "{prompt} ")?;
    let mut answer = String::new();
    BufReader::new(terminal).read_line(&mut answer)?;
    Ok(answer)
}

fn is_yes(answer: &str) -> bool {
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_yes_in_any_case_is_consent() {
        for answer in ["y\n", "Y\n", "yes\r\n", " YES \n"] {
            assert!(is_yes(answer), "{answer:?}");
        }
        for answer in ["", "\n", "n\n", "yesterday\n"] {
            assert!(!is_yes(answer), "{answer:?}");
        }
    }
}
