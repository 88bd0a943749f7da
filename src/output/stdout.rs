//! TRANSITIONAL: this whole file goes. Use the names in `output` and `output::table`.

pub use super::table::table_within;
use super::terminal::{BOLD, CYAN, Colour, DIM, GREEN, RED, YELLOW};
pub use super::{RecordPrinter as Records, ResultFormat as Document, print, progress_bar};
use super::{Style, style_of};

impl Document {
    pub async fn print(self, document: String) -> anyhow::Result<bool> {
        match self {
            Self::Text => print(style_of(&std::io::stdout()).fit(document)).await,
            Self::Json => print(document).await,
        }
    }
}

impl Style {
    pub fn header(self) -> String {
        super::records::header(self)
    }

    pub fn row(self, record: &crate::record::Record) -> String {
        super::records::row(record, self)
    }
}

pub fn table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    super::table::table(titles, rows, style_of(&std::io::stdout()))
}

pub trait IntoColour {
    fn into_colour(self) -> Colour;
}

impl IntoColour for Colour {
    fn into_colour(self) -> Colour {
        self
    }
}

impl IntoColour for &str {
    fn into_colour(self) -> Colour {
        match self {
            "31" => RED,
            "32" => GREEN,
            "33" => YELLOW,
            "36" => CYAN,
            "2" => DIM,
            "1" => BOLD,
            _ => Colour::new(),
        }
    }
}
