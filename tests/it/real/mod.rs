//! Tests against the real thing. They are ignored unless `scripts/test` runs them.

#[cfg(target_os = "linux")]
mod apiservers;
mod attach;
mod audit;
mod backends;
mod bench;
pub mod browser;
mod bypass;
mod check;
#[cfg(target_os = "linux")]
mod completion;
mod contract;
mod conversion;
mod credentials;
mod dashboard;
mod differential;
mod drill;
mod incidents;
mod key_formats;
mod kubeconfigs;
mod kubectl_flags;
mod matching;
mod names;
mod oidc;
mod post_renderer;
mod probe;
mod relay;
#[cfg(target_os = "linux")]
mod restore;
mod retries;
mod sidecar;
#[cfg(target_os = "linux")]
mod top;
mod trace;
mod traces;
#[cfg(target_os = "linux")]
mod upload;
mod verbose;
mod versions;
mod wrong_types;
