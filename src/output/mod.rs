//! Everything that a command puts out: text and tables for a terminal, JSON, pages and files.

pub mod changes;
mod file;
mod not_checked;
pub mod page;
mod prompt;
pub mod records;
mod result;
pub mod screen;
pub mod table;
pub mod terminal;
mod tone;
pub mod wrap;

pub use file::FileKind;
pub use not_checked::NotChecked;
pub use prompt::confirm;
pub use records::{RecordFormat, RecordPrinter};
pub use result::ResultFormat;
pub use terminal::{Style, print, print_error, print_notice, progress_bar, style_of};
pub use tone::Tone;
