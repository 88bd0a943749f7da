//! Tests of the built binary. Those under `real` need the tools that `scripts/test` installs.

#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "a panic is how a test fails, and what it prints is its log"
)]
#![allow(
    clippy::too_many_lines,
    reason = "a test is one table of cases, or one scenario"
)]

mod advice;
mod audit_logs;
mod behaviours;
mod bench;
mod callers;
mod capture;
mod contract;
mod demo;
mod drill;
mod explain;
mod export;
mod failures;
mod forwarding;
mod inject;
mod inject_certificates;
mod inject_surroundings;
mod layout;
#[cfg(target_os = "linux")]
mod limits;
mod live_view;
mod node;
mod planted_secrets;
mod real;
mod records;
mod released;
mod reload;
mod replay;
mod replicas;
mod report;
mod secrets;
mod shutdown;
mod span_details;
mod start_up;
mod support;
mod telemetry_variables;
mod terminal;
mod time;
mod tls_search;
mod verbose;
mod version;
