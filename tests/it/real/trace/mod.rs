//! `trace` against a real apiserver.

mod chain;
pub mod cluster;
mod exports;
mod kubectl_apply;
mod reports;
mod safety;
mod secrets;
mod sessions;
mod workloads;
