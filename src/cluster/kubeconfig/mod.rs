//! Finding the cluster and the user by the rules of client-go, where kube's differ. kube is given
//! only the result. `tests/it/real/kubeconfigs.rs` compares it with kubectl's.

mod file;
mod login;
mod merged;
mod proxy;
mod server;

pub use login::Login;
pub use proxy::proxy_for;
pub use server::without_password;
#[cfg(any(test, fuzzing))]
pub use {file::parse as parse_kubeconfig, server::config as server_config};
