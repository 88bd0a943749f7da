//! Changes to a live cluster that undo themselves: a redirect through the proxy, and a bypass.
//!
//! A change left behind could block every write, so the way back comes first. The undo record is
//! written, and a janitor is running, before anything changes.

pub mod attach;
pub mod bypass;
mod copies;
mod created;
mod guard;
mod janitor;
pub mod lifeline;
mod liveness;
mod owners;
mod permissions;
mod restore;
mod revert_object;
mod watch;

pub use janitor::Janitor;
pub use restore::finish;
pub use revert_object::LateWrite;
