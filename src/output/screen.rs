//! A terminal that is drawn over again and again, as `top` does.
//!
//! No mode of the terminal is set. So there is nothing to restore however the program ends, and
//! the last frame stays to be copied from.

use std::io::{self, IsTerminal};

use anyhow::Result;

use super::print;

const CURSOR_HOME: &str = "\x1b[H";
const ERASE_REST_OF_LINE: &str = "\x1b[K";
const ERASE_REST_OF_SCREEN: &str = "\x1b[J";

/// The columns and lines that a frame may fill.
#[derive(Clone, Copy)]
pub struct ScreenSize {
    pub width: usize,
    pub height: usize,
}

/// Whether stdout is a terminal that can move its cursor.
pub fn is_available() -> bool {
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    io::stdout().is_terminal() && !is_dumb
}

/// The terminal's size, less the last column and line, where it would wrap or scroll.
pub fn size() -> ScreenSize {
    let size = terminal_size::terminal_size_of(io::stdout());
    let (width, height) = size.map_or((80, 24), |(width, height)| (width.0, height.0));
    ScreenSize {
        width: usize::from(width).max(3) - 1,
        height: usize::from(height).max(2) - 1,
    }
}

/// Moves what is on the screen into the scrollback, so that the first frame erases nothing.
pub async fn scroll_away() -> Result<bool> {
    print("\n".repeat(size().height)).await
}

/// Replaces what is on the screen with these lines.
pub async fn draw(lines: &[String]) -> Result<bool> {
    let lines: String = lines
        .iter()
        .map(|line| format!("{line}{ERASE_REST_OF_LINE}\n"))
        .collect();
    print(format!("{CURSOR_HOME}{lines}{ERASE_REST_OF_SCREEN}")).await
}
