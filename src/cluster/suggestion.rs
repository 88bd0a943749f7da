//! Commands that a message suggests. Pasted without the flags that this command was given, they
//! would go to another cluster.

use std::sync::OnceLock;

use super::{Cluster, ClusterOptions};

/// The flags that picked the cluster, as shell words. A process reaches only one cluster.
static FLAGS: OnceLock<String> = OnceLock::new();

pub(super) fn remember_flags(options: &ClusterOptions) {
    FLAGS.get_or_init(|| options.shell_flags());
}

/// `webhook-tap ARGUMENTS`, with the flags that picked the cluster, but no token.
pub fn suggest(arguments: &str) -> String {
    let flags = FLAGS.get().map_or("", String::as_str);
    format!("webhook-tap {arguments}{flags}")
}

impl Cluster {
    /// The kubectl command with the flags that pick this cluster and identity. It names the
    /// context even if no flag did, since the current one may have changed when it is run.
    pub fn with_cluster_flags(&self, command: &str) -> String {
        let options = &self.authenticated.credentials.selected.options;
        format!("{command}{}", options.shell_flags())
    }
}
