//! `trace` against a real apiserver.

mod chain;
mod exports;
mod safety;
pub mod scene;
mod workloads;
