//! Text, units, locks and JSON helpers. Nothing here knows what a webhook is.

pub mod json;
pub mod json_diff;
pub mod json_pointer;
pub mod memory_budget;
mod string_enum;
pub mod sync;
pub mod text;
pub mod units;
pub mod worker;

pub(crate) use string_enum::string_enum;
