//! `trace` against a real apiserver.

mod chain;
pub mod cluster;
mod exports;
mod kubectl_apply;
mod live_objects;
mod policies;
mod random_edits;
mod reports;
mod safety;
mod secrets;
mod sessions;
mod text;
mod workloads;
