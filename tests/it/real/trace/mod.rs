//! `trace` against a real apiserver.

mod chain;
mod safety;
mod scene;
mod workloads;
