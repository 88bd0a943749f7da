//! Measuring a webhook, and replaying captured calls to one, without causing the outage that
//! this is meant to prevent.

mod backlog;
mod baseline;
mod captured;
mod connections;
pub mod contract;
mod counts;
mod defaults;
mod destination;
mod in_cluster;
mod inputs;
mod live_reviews;
mod load;
pub mod plot;
mod replay;
mod results;
mod run;
mod sweep;
mod threshold;
mod through_apiserver;

pub use baseline::{Baseline, Judgement};
pub use captured::Captured;
#[cfg(any(test, fuzzing))]
pub use defaults::before_mutation;
pub use destination::{Guards, Where};
pub use in_cluster::run_in_cluster;
pub use inputs::Inputs;
pub use replay::{Changed, replay};
pub use results::{Measured, Results, Route};
pub use run::Run;
pub use sweep::rounded;
pub use threshold::Threshold;
pub use through_apiserver::through_apiserver;
