//! `bench`: measuring a webhook under load.

mod backlog;
mod baseline;
mod chart;
mod connections;
mod counts;
pub mod html;
mod in_cluster;
mod results;
mod run;
mod sweep;
pub mod text;
mod threshold;
mod through_apiserver;

pub use baseline::{Baseline, Judgement};
pub use in_cluster::run_in_cluster;
pub use results::{Measured, Results, Route};
pub use run::Run;
pub use sweep::rounded;
pub use threshold::Threshold;
pub use through_apiserver::through_apiserver;
