//! The files that users name: reading them within a bound, and writing over none of another kind.

pub mod input;
mod output;
pub mod page;

pub use output::FileKind;
