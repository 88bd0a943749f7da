//! Choosing the cluster and the user from flags and kubeconfigs, by the rules of client-go.
//!
//! kube's rules differ, so it is given only the result. `tests/it/real/kubeconfigs.rs` compares
//! that result with kubectl's.

mod file;
mod merged;
mod proxy;
mod saved_tokens;
mod selected_context;
mod server;

#[cfg(any(test, fuzzing))]
pub use file::parse as parse_kubeconfig;
pub use proxy::proxy_for;
pub use selected_context::SelectedContext;
pub use server::{config as server_config, without_password};
