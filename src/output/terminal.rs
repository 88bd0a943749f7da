//! Writing to stdout and stderr, in the colours and the width that each can show.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anstream::stream::RawStream;
use anstream::{AutoStream, ColorChoice};
use anstyle::AnsiColor;
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::io::AsyncWriteExt;

use super::wrap::wrap_lines;
use crate::util::text::printable_lines;

/// A colour or a weight of text.
pub type Colour = anstyle::Style;

pub const RED: Colour = AnsiColor::Red.on_default();
pub const GREEN: Colour = AnsiColor::Green.on_default();
pub const YELLOW: Colour = AnsiColor::Yellow.on_default();
pub const CYAN: Colour = AnsiColor::Cyan.on_default();
pub const DIM: Colour = Colour::new().dimmed();
pub const BOLD: Colour = Colour::new().bold();

/// What a stream can show. The default is plain text of any width, as a pipe takes it.
#[derive(Clone, Copy, Default)]
pub struct Style {
    pub colour: bool,
    /// The number of columns, if the stream is a terminal.
    pub width: Option<usize>,
}

/// What this stream can show. anstream reads `NO_COLOR`, `CLICOLOR`, `CLICOLOR_FORCE` and `TERM`.
pub fn style_of(stream: &(impl RawStream + AsFd)) -> Style {
    Style {
        colour: AutoStream::choice(stream) != ColorChoice::Never,
        width: terminal_size::terminal_size_of(stream).map(|(width, _)| width.0.into()),
    }
}

impl Style {
    /// The text in this colour, if the stream shows colours.
    pub fn paint(self, colour: Colour, text: &str) -> String {
        if self.colour {
            format!("{colour}{text}{colour:#}")
        } else {
            text.to_owned()
        }
    }

    /// The text with its long lines wrapped, if the stream has a width.
    pub fn fit(self, text: String) -> String {
        match self.width {
            Some(width) => wrap_lines(&text, width),
            None => text,
        }
    }
}

/// Writes to stdout. Returns false if the reader has gone, as `head` does, which is no error.
pub async fn print(text: impl AsRef<[u8]>) -> Result<bool> {
    let mut stdout = tokio::io::stdout();
    let write = async {
        stdout.write_all(text.as_ref()).await?;
        stdout.flush().await
    };
    match write.await {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(error).context("cannot write the output"),
    }
}

/// Writes a paragraph to stderr at once, such as the plan that a question refers to.
pub fn print_notice(text: &str) {
    print_to_stderr(printable_lines(text));
}

/// Writes the error that ends a command to stderr, with its causes.
pub fn print_error(error: &anyhow::Error) {
    let label = style_of(&io::stderr()).paint(RED, "error:");
    let message = printable_lines(&format!("{error:#}"));
    print_to_stderr(format!("{label} {message}"));
}

fn print_to_stderr(text: String) {
    let mut stderr = io::stderr();
    let text = style_of(&stderr).fit(text);
    // There is nowhere left to report that stderr is closed.
    let _ = writeln!(stderr, "{text}");
}

/// A progress bar on stderr, if that is a terminal. It clears itself when it is dropped.
pub fn progress_bar(length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} {bar:30} {pos}/{len}")
        .expect("the template is valid");
    let bar = ProgressBar::new(length)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(150));
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stream_with_colours_gets_escape_codes() {
        let coloured = Style {
            colour: true,
            width: None,
        };
        assert_eq!(coloured.paint(RED, "a"), "\x1b[31ma\x1b[0m");
        assert_eq!(Style::default().paint(RED, "a"), "a");
    }
}
