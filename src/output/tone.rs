//! Whether a result is good or bad, which a terminal and a page show in the same colours.

use super::terminal::{Colour, GREEN, RED, YELLOW};

/// How a verdict reads. Worse ones sort later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Good,
    Warning,
    Bad,
}

impl Tone {
    pub fn colour(self) -> Colour {
        match self {
            Self::Good => GREEN,
            Self::Warning => YELLOW,
            Self::Bad => RED,
        }
    }

    /// Its class in a page's style.
    pub fn class(self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Warning => "doubtful",
            Self::Bad => "bad",
        }
    }
}
