//! `trace` against a real apiserver.

mod chain;
mod exports;
mod kubectl_apply;
mod safety;
pub mod cluster;
mod workloads;

// TRANSITIONAL: use cluster
pub use cluster as scene;
