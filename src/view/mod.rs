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

// TRANSITIONAL: use commands::report::{ReportBuilder, html::page}
#[cfg(any(test, fuzzing))]
pub use crate::commands::report::{ReportBuilder as Tally, html::page as report_page};

/// The name of the row that takes all that a full list has no room for.
pub const OTHERS: &str = "(others)";
