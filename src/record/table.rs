//! TRANSITIONAL: this whole file goes. Use `output::{terminal, records, table}`.

pub use crate::output::Style;
pub use crate::output::records::{describe_request as subject, is_table_line as is_line};
pub use crate::output::table::pad_or_cut as fitted;

pub const RED: &str = "31";
pub const GREEN: &str = "32";
pub const YELLOW: &str = "33";
pub const CYAN: &str = "36";
pub const DIM: &str = "2";
pub const BOLD: &str = "1";
