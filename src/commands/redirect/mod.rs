//! Changes to a live cluster that undo themselves: a redirect through the proxy, and a bypass.
//!
//! A change left behind could block every write, so the way back comes first. The undo record is
//! written, and a janitor is running, before anything changes.

mod bypass;
mod guard;
mod janitor;
mod local;
mod monitor;
mod objects;
mod owners;
mod permissions;
mod plan;
mod pods;
mod probe;
mod restore;
mod session;

pub use bypass::Bypass;
pub use janitor::watch_over;
pub use objects::PodOptions;
pub use plan::{INSTEAD, Local, Options, Plan, Via};
pub use restore::finish;
pub use session::{Ending, Surroundings, attach};
