//! A proxy that shows what happened to each Kubernetes admission call, and why.
//!
//! The product is the `webhook-tap` command. This library exports only its entry point.

mod admission;
mod bench;
mod capture;
mod check;
mod cli;
mod cluster;
mod code;
mod demo;
mod explain;
mod follow;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod json;
mod listen;
mod manifest;
mod memory;
mod pages;
mod proxy;
mod record;
mod redirect;
mod sidecar;
mod summary;
mod sync;
mod target;
mod telemetry;
mod text;
mod tls;
mod units;
mod upstream;
mod view;
mod yaml;

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn main() -> std::process::ExitCode {
    cli::run()
}
