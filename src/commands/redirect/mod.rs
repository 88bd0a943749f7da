//! Moving a live webhook's calls for a while: through the proxy, or past a webhook that fails.

pub mod attach;
pub mod bypass;
