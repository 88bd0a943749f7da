//! Changes to a live cluster that undo themselves. One run of `attach`, `bypass` or `trace` is a
//! session.
//!
//! A change left behind could block every write, so the way back comes first. The undo record is
//! written, and a janitor is running, before anything changes.

pub mod copies;
mod created;
pub mod guard;
pub mod janitor;
pub mod liveness;
pub mod marker;
pub mod owners;
pub mod propagation;
mod restore;
mod revert_object;
pub mod undo_record;
pub mod watch;
pub mod way_back;

pub use restore::restore_and_clean_up;
pub use revert_object::LateWrite;
