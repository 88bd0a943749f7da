//! `trace` against a real apiserver.

mod chain;
mod exports;
mod safety;
mod scene;
mod workloads;
