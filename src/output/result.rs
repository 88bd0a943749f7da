//! A command's result on stdout, as JSON or as text.

use std::io;

use anyhow::Result;
use serde::Serialize;

use super::{Style, print, style_of};
use crate::util::text::printable_json;

/// The value of `--output` for a command that prints a result, and not a stream of records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResultFormat {
    Text,
    Json,
}

impl ResultFormat {
    /// Prints the result as indented JSON, or else prints what `text` makes of it, wrapped to the
    /// terminal. Returns false if the reader has gone.
    pub async fn emit(
        self,
        result: &impl Serialize,
        text: impl FnOnce(Style) -> String,
    ) -> Result<bool> {
        self.emit_with(|| serde_json::to_string_pretty(result), text)
            .await
    }

    /// As `emit`, with the JSON on one line, for one result of many, or one that goes to a log.
    pub async fn emit_line(
        self,
        result: &impl Serialize,
        text: impl FnOnce(Style) -> String,
    ) -> Result<bool> {
        self.emit_with(|| serde_json::to_string(result), text).await
    }

    async fn emit_with(
        self,
        json: impl FnOnce() -> serde_json::Result<String>,
        text: impl FnOnce(Style) -> String,
    ) -> Result<bool> {
        let output = match self {
            Self::Json => format!("{}\n", printable_json(&json()?)),
            Self::Text => {
                let style = style_of(&io::stdout());
                style.fit(text(style))
            }
        };
        print(output).await
    }
}
