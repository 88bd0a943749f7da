//! TRANSITIONAL: this whole file goes. Use `output::wrap::wrap_lines`.

pub use crate::output::wrap::wrap_lines as fitted_lines;
