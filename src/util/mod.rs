//! Text, units, locks and JSON helpers. Nothing here knows what a webhook is.

pub mod json;
pub mod memory_budget;
pub mod sync;
pub mod text;
pub mod units;
