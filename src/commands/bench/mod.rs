//! Measuring a webhook, and replaying captured calls to one, without causing the outage that
//! this is meant to prevent.

mod captured;
pub mod contract;
mod destination;
mod in_cluster;
mod inputs;
mod load;
pub mod plot;
mod replay;
mod results;
mod run;
mod threshold;

pub use captured::Captured;
pub use destination::{Guards, Where};
pub use in_cluster::run_in_cluster;
pub use inputs::Inputs;
pub use replay::{Changed, replay};
pub use results::{Measured, Results};
pub use run::{Run, through_apiserver};
pub use threshold::Threshold;
