//! Changes to a live cluster that undo themselves: a redirect through the proxy, and a bypass.
//!
//! A change left behind could block every write, so the way back comes first. The undo record is
//! written, and a janitor is running, before anything changes.

mod bypass;
mod describe;
mod guard;
mod janitor;
mod local;
mod monitor;
mod objects;
mod options;
mod owners;
mod permissions;
mod plan;
#[cfg(test)]
mod plan_tests;
mod pods;
mod prepare;
mod probe;
mod restore;
mod session;
mod situation;
mod way;

pub use bypass::Bypass;
pub use janitor::watch_over;

pub use options::{Local, Options, PodOptions, Via};
pub use plan::Plan;
pub use prepare::prepare;
pub use restore::finish;
pub use session::{Ending, Surroundings, attach};
pub use way::INSTEAD;
