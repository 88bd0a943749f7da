//! The flags that pick the cluster.

use std::path::PathBuf;

use anyhow::Result;

use crate::k8s::{Access, Cluster};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context in it [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", value_name = "USER")]
    impersonate: Option<String>,
}

impl ClusterFlags {
    pub fn access(&self) -> Access {
        let Self {
            kubeconfig,
            context,
            impersonate,
        } = self.clone();
        Access {
            kubeconfig,
            context,
            impersonate,
        }
    }

    pub async fn connect(&self) -> Result<Cluster> {
        self.access().connect().await
    }
}
