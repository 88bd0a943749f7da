//! A proxy that shows what happened to each Kubernetes admission call, and why.
//!
//! The product is the `webhook-tap` command. This library exports only its entry point.

// With no `main`, only what the fuzz targets reach is compiled.
#![cfg_attr(fuzzing, allow(dead_code, unused_imports))]

mod admission;
mod capture;
#[cfg(not(fuzzing))]
mod cli;
mod cluster;
mod commands;
mod explain;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod input;
mod load;
mod logs;
mod manifests;
mod net;
mod output;
mod pods;
mod proxy;
mod record;
mod recovery;
mod redact;
mod session;
mod telemetry;
mod tls;
mod upstream;
mod util;
mod view;
mod webhooks;
mod yaml;

/// Runs the command that the process's arguments name, and returns its exit code.
#[cfg(not(fuzzing))]
pub fn main() -> std::process::ExitCode {
    let code = cli::run();
    cluster::finish_token_refresh();
    code
}
