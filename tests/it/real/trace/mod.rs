//! `trace` against a real apiserver.

mod chain;
pub mod cluster;
mod exports;
mod kubectl_apply;
mod safety;
mod workloads;
