//! What is kept out of every output.
//!
//! - `FieldRule` says which fields of an object may be shown.
//! - `ValueMatcher` finds the values of the other fields where text repeats them.
//! - `WITHHELD` stands in the place of each.
//! - `Secrets` applies all three to objects that are in memory. A review is streamed instead,
//!   and `WithheldValues` remembers what was taken out of it.
//! - `TextFilter` withholds a webhook's text whole, where searching it would not be enough.

mod escapes;
mod fields;
mod listed;
mod matcher;
mod passwords;
mod secrets;
mod url;
mod withheld_values;

pub use crate::record::text_filter::{TextFilter, WITHHELD, WithholdReason, is_marker};
pub use escapes::unescaped_forms;
pub use fields::{
    FieldRule, LAST_APPLIED, OBJECT_COPY_PATTERN, Visibility, is_compressed, names_credentials,
};
pub use listed::shown_start;
pub use matcher::{FragmentSearch, SHORTEST_VALUE, ValueMatcher};
pub use secrets::Secrets;
pub use url::without_url_secrets;
pub use withheld_values::{SHORTEST_WORD, WithheldValues};
