//! `report`: what the records in logs add up to.

mod passages;
mod source;

pub use source::read;
