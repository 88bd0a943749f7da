//! The live view, and the sums and scripts that it shares with the page of `report`.

pub mod call;
pub mod causes;
mod examples;
mod live;
pub mod page;
mod recent;
pub mod timeline;
pub mod totals;

pub use live::{LiveAddress, LiveView};

/// The name of the row that takes all that a full list has no room for.
pub const OTHERS: &str = "(others)";
