//! Tests on a node that runs pods. `scripts/test-node` starts one, and runs them in its network.

mod attach;
mod bench;
mod chart;
mod check;
mod crashes;
mod deployed_webhook;
mod drill;
mod owners;
mod sidecar;
mod upload;
