//! What commands put out: text for a terminal, tables, pages and files.

pub mod changes;
mod file;
pub mod page;
pub mod stdout;

pub use file::FileKind;
