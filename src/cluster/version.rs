//! The apiserver's version, and the oldest one whose cluster we change.

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::version::Info;

use super::Cluster;
use crate::record::KubeVersion;

/// The oldest version on which our changes, and their undoing, are tested.
const OLDEST_SUPPORTED: KubeVersion = KubeVersion(1, 29);

/// The refusal to change a cluster whose apiserver has this version.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "this cluster runs Kubernetes {0}, and webhook-tap changes only clusters of \
     {OLDEST_SUPPORTED} or later, so nothing was changed; commands that only read, such as \
     check and top, still run"
)]
pub struct UnsupportedVersion(KubeVersion);

fn supported(version: KubeVersion) -> Result<KubeVersion, UnsupportedVersion> {
    if version < OLDEST_SUPPORTED {
        return Err(UnsupportedVersion(version));
    }
    Ok(version)
}

impl Cluster {
    /// The apiserver's version, however old it is.
    pub async fn version(&self) -> Result<KubeVersion> {
        let info: Info = self.read("/version").await?;
        info.git_version.parse().map_err(anyhow::Error::msg)
    }

    /// The apiserver's version, or [`UnsupportedVersion`].
    ///
    /// A command calls this before its first change. Undoing never does, because a change that an
    /// older release made must still come out.
    pub async fn require_supported_version(&self) -> Result<KubeVersion> {
        Ok(supported(self.version().await?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_clusters_from_1_29_on_are_changed() {
        for (version, is_supported) in [
            ("v1.9.11", false),
            ("v1.28.15-eks-7f9249a", false),
            ("v1.29.0-gke.1381000", true),
            ("v1.34.1+k3s1", true),
            ("v2.0.0", true),
        ] {
            let result = supported(version.parse().unwrap());
            assert_eq!(result.is_ok(), is_supported, "{version}");
        }
    }
}
