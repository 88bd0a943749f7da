//! From flags and kubeconfigs to one cluster and one user, which then stay as they were found.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use http::{HeaderName, HeaderValue};
use kube::config::{AuthInfo, Cluster, Config, ExecAuthCluster};
use serde::{Deserialize, Serialize};

use super::file::ContextEntry;
use super::merged::{MergedKubeconfig, listed_files, with_inline_ca};
use super::server;
use crate::cluster::ClusterOptions;

/// The cluster, user entry and namespace that were selected when the command began. It holds no
/// credential of the kubeconfig, so that the user entry can be read again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SelectedContext {
    /// The flags, with the context named even if it was only the current one.
    pub options: ClusterOptions,
    files: Vec<PathBuf>,
    /// `None` for a pod's own cluster.
    cluster: Option<Cluster>,
    /// The context, with the names that flags gave in place of its own.
    context: ContextEntry,
    /// Every cluster that the user entry was paired with at the start.
    clusters_of_user: BTreeSet<ClusterFingerprint>,
    /// The user's `as` fields, and no credential.
    impersonation: AuthInfo,
}

/// What tells one cluster from another. A cluster that is created again at the same address has
/// another CA.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ClusterFingerprint {
    server: Option<String>,
    tls_server_name: Option<String>,
    ca: Option<String>,
}

impl From<&Cluster> for ClusterFingerprint {
    fn from(cluster: &Cluster) -> Self {
        Self {
            server: cluster.server.clone(),
            tls_server_name: cluster.tls_server_name.clone(),
            ca: cluster.certificate_authority_data.clone(),
        }
    }
}

impl SelectedContext {
    /// Reads the kubeconfigs, and returns what the flags select in them, with the user entry.
    pub fn find(options: &ClusterOptions) -> Result<(Self, AuthInfo)> {
        let named = (options.kubeconfig.clone().map(|path| vec![path])).or_else(listed_files);
        let in_home = || std::env::home_dir().map(|home| home.join(".kube/config"));
        let files = named
            .clone()
            .unwrap_or_else(|| in_home().into_iter().collect());
        let unreadable = |why: String| {
            anyhow!("cannot read a kubeconfig: {why}; give --kubeconfig or set KUBECONFIG")
        };
        let absent = |path: &PathBuf| unreadable(format!("{} does not exist", path.display()));
        let pod = Config::incluster().ok();
        let merged = match MergedKubeconfig::read(&files) {
            Ok(merged) => merged,
            // A pod's user often may not enter the image's home folder.
            Err(_) if named.is_none() && pod.is_some() => MergedKubeconfig::default(),
            Err(error) => return Err(unreadable(format!("{error:#}"))),
        };
        if options.kubeconfig.is_some()
            && let Some(path) = merged.missing.first()
        {
            return Err(absent(path));
        }
        let has_no_file = merged.missing.len() == files.len();
        Self::select(options, files, &merged, pod.map(|pod| pod.auth_info)).map_err(|error| {
            match merged.missing.first() {
                Some(path) if has_no_file && options.server.is_none() => absent(path),
                _ => error.context("cannot use the kubeconfig"),
            }
        })
    }

    fn select(
        options: &ClusterOptions,
        files: Vec<PathBuf>,
        merged: &MergedKubeconfig,
        pod_user: Option<AuthInfo>,
    ) -> Result<(Self, AuthInfo)> {
        let (context_name, mut context) = choose_context(options, merged)?;
        let cluster =
            (merged.clusters).choose("cluster", options.cluster.as_deref(), &context.cluster)?;
        let user = (merged.users).choose("user", options.user.as_deref(), &context.user)?;
        context.cluster = options.cluster.clone().unwrap_or(context.cluster);
        context.user = options.user.clone().unwrap_or(context.user);

        let mut cluster = cluster.cloned().unwrap_or_default();
        if options.server.is_some() {
            // The saved TLS server name belongs to the saved server, so it goes too.
            cluster.server = options.server.clone();
            cluster.tls_server_name = None;
        }
        let (cluster, user) = match (&cluster.server, pod_user, &context_name) {
            (Some(_), ..) => (
                Some(with_inline_ca(cluster)?),
                user.cloned().unwrap_or_default(),
            ),
            // A cluster that is named and not found must not turn into the pod's own.
            (None, Some(pod_user), _) if context.cluster.is_empty() => (None, pod_user),
            (None, _, None) if context.cluster.is_empty() => {
                bail!("it has no current context; give --context")
            }
            (None, ..) if !merged.clusters.entries.contains_key(&context.cluster) => bail!(
                "{}; check --context, or give --cluster",
                merged.clusters.lacks("cluster", &context.cluster)
            ),
            (None, ..) => bail!(
                "it has no server for the cluster {:?}; check --context, or give --server",
                context.cluster
            ),
        };
        let kubeconfig = options.kubeconfig.as_ref().map(std::path::absolute);
        let mut selected = Self {
            options: ClusterOptions {
                kubeconfig: kubeconfig.transpose()?,
                context: context_name,
                ..options.clone()
            },
            files,
            cluster,
            context,
            clusters_of_user: BTreeSet::new(),
            impersonation: impersonation(options, &user)?,
        };
        selected.clusters_of_user = selected.clusters_paired_with_user(merged);
        let user = selected.credentials_of(user);
        Ok((selected, user))
    }

    /// The settings that reach the cluster, with impersonation but no credential.
    pub fn config(&self) -> Result<Config> {
        let mut config = match &self.cluster {
            None => Config::incluster()?,
            Some(cluster) => server::config(cluster).context("cannot use the kubeconfig")?,
        };
        let saved = Some(&self.context.namespace).filter(|name| !name.is_empty());
        if let Some(namespace) = self.options.namespace.as_ref().or(saved) {
            config.default_namespace.clone_from(namespace);
        }
        config.auth_info = self.impersonation.clone();
        // The headers are set here, because kube would refuse a name that is not ASCII.
        let user: Vec<_> = config.auth_info.impersonate.take().into_iter().collect();
        let groups = config
            .auth_info
            .impersonate_groups
            .take()
            .unwrap_or_default();
        for (header, names) in [("impersonate-user", user), ("impersonate-group", groups)] {
            for name in names {
                let value = HeaderValue::from_bytes(name.as_bytes())
                    .with_context(|| format!("cannot impersonate {name:?}"))?;
                config
                    .headers
                    .push((HeaderName::from_static(header), value));
            }
        }
        Ok(config)
    }

    pub fn is_in_pod(&self) -> bool {
        self.cluster.is_none()
    }

    pub fn has_cluster_of(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint()
    }

    fn fingerprint(&self) -> Option<ClusterFingerprint> {
        self.cluster.as_ref().map(ClusterFingerprint::from)
    }

    /// What a plugin with `provideClusterInfo` is told.
    pub fn cluster_info(&self) -> Option<ExecAuthCluster> {
        self.cluster.as_ref()?.try_into().ok()
    }

    pub(super) fn user_name(&self) -> &str {
        &self.context.user
    }

    /// The kubeconfigs that can be read again.
    pub(super) fn regular_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(|path| path.is_file())
    }

    pub(super) fn has_piped_file(&self) -> bool {
        self.files
            .iter()
            .any(|path| path.exists() && !path.is_file())
    }

    /// The user's entry as it is saved now. A pipe cannot be read twice, so it is skipped.
    pub fn reread_user(&self) -> Option<AuthInfo> {
        let files: Vec<_> = self.regular_files().cloned().collect();
        self.user_in(&MergedKubeconfig::read(&files).ok()?)
    }

    /// The user's entry, unless it may have been written for another cluster. Tools give many
    /// clusters a user of one name, such as `admin`.
    fn user_in(&self, merged: &MergedKubeconfig) -> Option<AuthInfo> {
        let ours = self.fingerprint()?;
        let now = self.clusters_paired_with_user(merged);
        let is_known = |new: &ClusterFingerprint| {
            self.clusters_of_user
                .iter()
                .any(|old| old.server == new.server)
        };
        // With `--server`, ours is not among them.
        let is_for_ours =
            now == self.clusters_of_user || (now.contains(&ours) && now.iter().all(is_known));
        if !is_for_ours {
            return None;
        }
        let user = merged.users.entries.get(&self.context.user)?;
        Some(self.credentials_of(user.clone()))
    }

    /// The clusters that a context, or the flags, pair with our user.
    fn clusters_paired_with_user(&self, merged: &MergedKubeconfig) -> BTreeSet<ClusterFingerprint> {
        let mut contexts: Vec<_> = merged.contexts.entries.values().collect();
        contexts.retain(|other| other.user == self.context.user);
        if self.options.cluster.is_some() || self.options.user.is_some() {
            contexts.push(&self.context);
        }
        contexts
            .into_iter()
            .filter_map(|context| merged.clusters.entries.get(&context.cluster))
            .filter_map(|cluster| with_inline_ca(cluster.clone()).ok())
            .map(|cluster| ClusterFingerprint::from(&cluster))
            .collect()
    }

    /// The credentials of a saved user that are to be sent. As with kubectl, none goes over plain
    /// HTTP.
    fn credentials_of(&self, mut user: AuthInfo) -> AuthInfo {
        if let Some(token) = &self.options.token {
            user.token = Some(token.clone().into());
            user.token_file = None;
            user.username = None;
        }
        if !self.cluster.as_ref().is_none_or(server::has_tls) {
            user = AuthInfo::default();
        }
        if let Some([name, password]) = self.cluster.as_ref().and_then(server::password_in) {
            user.username = Some(name);
            user.password = Some(password.into());
        }
        user
    }
}

/// The name of the context, and its entry. There need be none if the flags say enough.
fn choose_context(
    options: &ClusterOptions,
    merged: &MergedKubeconfig,
) -> Result<(Option<String>, ContextEntry)> {
    let flag = options.context.as_deref();
    let current = &merged.current_context;
    let context = merged.contexts.choose("context", flag, current)?;
    let name = Some(flag.unwrap_or(current)).filter(|name| !name.is_empty());
    if let (Some(name), None) = (name, context) {
        bail!(
            "{}; its current-context names that one, so give --context",
            merged.contexts.lacks("context", name)
        );
    }
    Ok((name.map(String::from), context.cloned().unwrap_or_default()))
}

/// The `as` fields of the user. Each flag replaces its own field, and leaves the others as they are
/// saved.
fn impersonation(options: &ClusterOptions, saved: &AuthInfo) -> Result<AuthInfo> {
    let groups = Some(options.impersonate_groups.clone()).filter(|groups| !groups.is_empty());
    let whole = AuthInfo {
        impersonate: options.impersonate.clone().or(saved.impersonate.clone()),
        impersonate_uid: saved.impersonate_uid.clone(),
        impersonate_groups: groups.or(saved.impersonate_groups.clone()),
        impersonate_user_extra: saved.impersonate_user_extra.clone(),
        ..AuthInfo::default()
    };
    let has_groups = whole.impersonate_groups.iter().flatten().next().is_some();
    ensure!(
        whole.impersonate.is_some() || !(has_groups || whole.impersonate_uid.is_some()),
        "a group or a uid can be impersonated only with a user; give --as"
    );
    Ok(whole)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::file::parse;
    use super::*;

    /// Each context is a server, its CA and a user. The first is the current one.
    fn kubeconfig(contexts: &[(&str, &str, &str)]) -> MergedKubeconfig {
        let admin = json!({"name": "admin", "user": {"token": "saved"}});
        let mut file = json!({"current-context": "0", "users": [admin]});
        let entries = contexts.iter().enumerate().map(|(index, (host, ca, user))| {
            let name = index.to_string();
            json!({
                "name": name,
                "context": {"cluster": name, "user": user},
                "cluster": {"server": format!("https://{host}"), "certificate-authority-data": ca},
            })
        });
        file["contexts"] = entries.collect();
        file["clusters"] = file["contexts"].clone();
        let mut merged = MergedKubeconfig::default();
        merged.add(parse(&file.to_string(), "/".as_ref()).unwrap().remove(0));
        merged
    }

    fn selected(options: &ClusterOptions, merged: &MergedKubeconfig) -> SelectedContext {
        SelectedContext::select(options, Vec::new(), merged, None)
            .unwrap()
            .0
    }

    #[test]
    fn a_user_is_read_again_only_while_it_belongs_to_the_same_cluster() {
        let (ours, shared) = (("a", "ca", "admin"), ("b", "ca", "admin"));
        let selected = selected(&ClusterOptions::default(), &kubeconfig(&[ours, shared]));
        for (contexts, is_read) in [
            (&[shared, ours][..], true),
            (&[ours], true),
            (&[ours, ("c", "ca", "other")], true),
            (&[shared], false),
            (&[("a", "new-ca", "admin")], false),
            (&[ours, ("c", "ca", "admin")], false),
            (&[], false),
        ] {
            assert_eq!(
                selected.user_in(&kubeconfig(contexts)).is_some(),
                is_read,
                "{contexts:?}"
            );
        }
    }

    #[test]
    fn flags_still_hold_when_the_user_is_read_again() {
        let options = ClusterOptions {
            server: Some("https://tunnel".into()),
            token: Some("given".into()),
            ..ClusterOptions::default()
        };
        let saved = kubeconfig(&[("a", "ca", "admin")]);
        let selected = selected(&options, &saved);
        assert_eq!(json!(selected.user_in(&saved))["token"], "given");
        assert!(
            selected
                .user_in(&kubeconfig(&[("b", "ca", "admin")]))
                .is_none()
        );
    }

    #[test]
    fn a_pod_uses_its_own_cluster_only_if_no_other_is_named() {
        let is_in_pod = |merged: &MergedKubeconfig| {
            let pod_user = Some(AuthInfo::default());
            let selected =
                SelectedContext::select(&ClusterOptions::default(), Vec::new(), merged, pod_user);
            selected.ok().map(|(selected, _)| selected.is_in_pod())
        };
        let mut saved = kubeconfig(&[("a", "ca", "admin")]);
        assert_eq!(is_in_pod(&MergedKubeconfig::default()), Some(true));
        assert_eq!(is_in_pod(&saved), Some(false));
        saved.clusters.entries.clear();
        assert_eq!(is_in_pod(&saved), None);
    }
}
