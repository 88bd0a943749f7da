//! What is kept out of every output.
//!
//! - `FieldRule` says which fields of an object may be shown.
//! - `ValueMatcher` finds the values of the other fields where text repeats them.
//! - `WITHHELD` stands in the place of each.
//! - `Secrets` applies all three to objects that are in memory. A capture streams instead.
//! - `TextFilter` withholds a webhook's text whole, where searching it would not be enough.

mod fields;
mod matcher;
mod secrets;

pub use crate::record::text_filter::{TextFilter, WITHHELD, WithholdReason, is_marker};
pub use fields::{
    FieldRule, LAST_APPLIED, OBJECT_COPY_PATTERN, Visibility, is_compressed, names_credentials,
};
pub use matcher::{FragmentSearch, SHORTEST_VALUE, ValueMatcher};
pub use secrets::Secrets;
