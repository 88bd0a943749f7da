//! What a command could not look at. That is reported as such, and never as healthy or as zero.

use std::fmt;

use serde::Serialize;

use super::terminal::{Style, YELLOW};
use crate::util::text::printable;

const LABEL: &str = "not checked:";

/// One thing that a command could not check, and why. It is an entry of `not_checked` in JSON.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct NotChecked {
    pub what: String,
    pub reason: String,
    /// Whether a permission was missing.
    pub refused: bool,
    /// Whether a request did not get through.
    pub failed: bool,
}

impl NotChecked {
    /// Something that was left out although no request was refused or lost.
    pub fn new(what: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            reason: reason.into(),
            refused: false,
            failed: false,
        }
    }

    /// Something that this user has no permission to see.
    pub fn refused(what: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            refused: true,
            ..Self::new(what, reason)
        }
    }

    /// Something whose request did not get through.
    pub fn failed(what: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            failed: true,
            ..Self::new(what, reason)
        }
    }

    /// The entry as a line for a terminal, with its line break.
    pub fn line(&self, style: Style) -> String {
        let label = style.paint(YELLOW, LABEL);
        let (what, reason) = (printable(&self.what), printable(&self.reason));
        format!("{label} {what}: {reason}\n")
    }
}

impl fmt::Display for NotChecked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{LABEL} {}: {}", self.what, self.reason)
    }
}
