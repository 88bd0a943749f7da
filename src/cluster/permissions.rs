//! Finding every missing RBAC permission before the first write.

use std::fmt;

use futures_util::future::join_all;

use super::Cluster;
use super::kinds::Kind;

/// One RBAC permission. An empty namespace or name stands for all of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Permission {
    verb: &'static str,
    kind: Kind,
    namespace: String,
    name: String,
}

impl Permission {
    pub fn new(verb: &'static str, kind: Kind, namespace: &str, name: &str) -> Self {
        Self {
            verb,
            kind,
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    fn sort_key(&self) -> (&str, &str, &str, &str) {
        (self.kind.plural, &self.namespace, &self.name, self.verb)
    }
}

/// As in `create pods in shop`.
impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.kind.resource())?;
        if !self.namespace.is_empty() {
            write!(f, " in {}", self.namespace)?;
        }
        Ok(())
    }
}

/// What the access reviews for a list of permissions showed.
pub struct MissingPermissions {
    /// The permissions that were denied, each as in `create pods in shop`.
    pub denied: Vec<String>,
    /// Whether some review got no answer, as when a dead webhook blocks it.
    pub is_in_doubt: bool,
}

/// Asks the apiserver about each permission, all at once.
pub async fn missing(cluster: &Cluster, needed: Vec<impl Into<Permission>>) -> MissingPermissions {
    let mut needed: Vec<Permission> = needed.into_iter().map(Into::into).collect();
    needed.sort_by(|a, b| a.sort_key().cmp(&b.sort_key()));
    needed.dedup();
    let reviews = needed
        .iter()
        .map(|one| cluster.may(one.verb, one.kind, &one.namespace, &one.name));
    let answers = join_all(reviews).await;
    let mut denied = Vec::new();
    for (permission, is_allowed) in needed.iter().zip(&answers) {
        if *is_allowed == Some(false) {
            denied.push(permission.to_string());
        }
    }
    MissingPermissions {
        denied,
        is_in_doubt: answers.contains(&None),
    }
}

/// Fails if a permission is denied. Returns a warning if some could not be checked.
pub async fn require(
    cluster: &Cluster,
    needed: Vec<impl Into<Permission>>,
) -> anyhow::Result<Option<String>> {
    let missing = missing(cluster, needed).await;
    if !missing.denied.is_empty() {
        anyhow::bail!(
            "these permissions are missing, so nothing was changed; manifests/rbac has roles \
             that grant them:\n  {}",
            missing.denied.join("\n  ")
        );
    }
    if missing.is_in_doubt {
        let warning = "permissions not checked: the access review failed or was slow, as when a \
                       dead webhook blocks it";
        return Ok(Some(warning.into()));
    }
    Ok(None)
}
