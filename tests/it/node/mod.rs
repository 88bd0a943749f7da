//! Tests on a node that runs pods. `scripts/test-node` starts one, and runs them in its network.

mod attach;
mod bench;
mod chart;
mod check;
mod crashes;
mod owners;
mod scene;
mod sidecar;
mod upload;
