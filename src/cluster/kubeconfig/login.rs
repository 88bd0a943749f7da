//! From flags and kubeconfigs to one cluster and one user, which then stay as they were found.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use http::{HeaderName, HeaderValue};
use kube::config::{AuthInfo, Cluster, Config, ExecAuthCluster};
use serde::{Deserialize, Serialize};

use super::file::Context;
use super::merged::{Merged, listed_files, with_ca_inside};
use super::server;
use crate::cluster::ClusterOptions;

/// What was selected when the command began.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Login {
    /// With the context named, even if it was only the current one.
    pub access: ClusterOptions,
    files: Vec<PathBuf>,
    /// `None` for a pod's own cluster.
    cluster: Option<Cluster>,
    /// With the names that flags gave.
    context: Context,
    /// Every cluster that the user was meant for.
    meant_for: BTreeSet<Fingerprint>,
    /// The user's `as` fields, and no credential.
    impersonation: AuthInfo,
}

/// A cluster that is made anew at the same address has another CA.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Fingerprint {
    server: Option<String>,
    tls_server_name: Option<String>,
    ca: Option<String>,
}

impl From<&Cluster> for Fingerprint {
    fn from(cluster: &Cluster) -> Self {
        Self {
            server: cluster.server.clone(),
            tls_server_name: cluster.tls_server_name.clone(),
            ca: cluster.certificate_authority_data.clone(),
        }
    }
}

impl Login {
    pub fn find(access: &ClusterOptions) -> Result<(Self, AuthInfo)> {
        let named = (access.kubeconfig.clone().map(|path| vec![path])).or_else(listed_files);
        let in_home = || std::env::home_dir().map(|home| home.join(".kube/config"));
        let files = named.clone().unwrap_or_else(|| Vec::from_iter(in_home()));
        let unreadable = |why: String| {
            anyhow!("cannot read a kubeconfig: {why}; give --kubeconfig or set KUBECONFIG")
        };
        let absent = |path: &PathBuf| unreadable(format!("{} does not exist", path.display()));
        let pod = Config::incluster().ok();
        let merged = match Merged::read(&files) {
            Ok(merged) => merged,
            // A pod's user often may not enter the image's home folder.
            Err(_) if named.is_none() && pod.is_some() => Merged::default(),
            Err(error) => return Err(unreadable(format!("{error:#}"))),
        };
        if let Some(path) = access.kubeconfig.as_ref().and(merged.missing.first()) {
            return Err(absent(path));
        }
        let has_no_file = merged.missing.len() == files.len();
        Self::select(access, files, &merged, pod.map(|pod| pod.auth_info)).map_err(|error| {
            match merged.missing.first() {
                Some(path) if has_no_file && access.server.is_none() => absent(path),
                _ => error.context("cannot use the kubeconfig"),
            }
        })
    }

    fn select(
        access: &ClusterOptions,
        files: Vec<PathBuf>,
        merged: &Merged,
        pod_user: Option<AuthInfo>,
    ) -> Result<(Self, AuthInfo)> {
        let (context_name, mut context) = choose_context(access, merged)?;
        let cluster =
            (merged.clusters).choose("cluster", access.cluster.as_deref(), &context.cluster)?;
        let user = (merged.users).choose("user", access.user.as_deref(), &context.user)?;
        context.cluster = access.cluster.clone().unwrap_or(context.cluster);
        context.user = access.user.clone().unwrap_or(context.user);

        let mut cluster = cluster.cloned().unwrap_or_default();
        if access.server.is_some() {
            // The saved name belongs to the saved server.
            (cluster.server, cluster.tls_server_name) = (access.server.clone(), None);
        }
        let (cluster, user) = match (&cluster.server, pod_user, &context_name) {
            (Some(_), ..) => (
                Some(with_ca_inside(cluster)?),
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
        let kubeconfig = access.kubeconfig.as_ref().map(std::path::absolute);
        let mut login = Self {
            access: ClusterOptions {
                kubeconfig: kubeconfig.transpose()?,
                context: context_name,
                ..access.clone()
            },
            files,
            cluster,
            context,
            meant_for: BTreeSet::new(),
            impersonation: impersonation(access, &user)?,
        };
        login.meant_for = login.clusters_of_user(merged);
        let user = login.credentials_of(user);
        Ok((login, user))
    }

    /// With no credential in it.
    pub fn config(&self) -> Result<Config> {
        let mut config = match &self.cluster {
            None => Config::incluster()?,
            Some(cluster) => server::config(cluster).context("cannot use the kubeconfig")?,
        };
        let saved = Some(&self.context.namespace).filter(|name| !name.is_empty());
        if let Some(namespace) = self.access.namespace.as_ref().or(saved) {
            config.default_namespace.clone_from(namespace);
        }
        config.auth_info = self.impersonation.clone();
        // kube would refuse a name that is not ASCII.
        let user = Vec::from_iter(config.auth_info.impersonate.take());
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

    fn fingerprint(&self) -> Option<Fingerprint> {
        self.cluster.as_ref().map(Fingerprint::from)
    }

    /// What a plugin with `provideClusterInfo` is told.
    pub fn cluster_info(&self) -> Option<ExecAuthCluster> {
        self.cluster.as_ref()?.try_into().ok()
    }

    /// The user's entry as it is saved now. A pipe cannot be read twice, so it is passed over.
    pub fn user_now(&self) -> Option<AuthInfo> {
        let files: Vec<_> = self
            .files
            .iter()
            .filter(|path| path.is_file())
            .cloned()
            .collect();
        self.user_in(&Merged::read(&files).ok()?)
    }

    /// `None` if the entry may have been written for another cluster, as names such as `admin` are.
    fn user_in(&self, merged: &Merged) -> Option<AuthInfo> {
        let (ours, now) = (self.fingerprint()?, self.clusters_of_user(merged));
        let is_known =
            |new: &Fingerprint| self.meant_for.iter().any(|old| old.server == new.server);
        // With `--server`, ours is not among them.
        let is_for_ours =
            now == self.meant_for || (now.contains(&ours) && now.iter().all(is_known));
        let user = merged.users.entries.get(&self.context.user)?;
        is_for_ours.then(|| self.credentials_of(user.clone()))
    }

    /// Those that a context, or the flags, pair with our user.
    fn clusters_of_user(&self, merged: &Merged) -> BTreeSet<Fingerprint> {
        let is_paired_by_flags = self.access.cluster.is_some() || self.access.user.is_some();
        let contexts = merged.contexts.entries.values();
        contexts
            .filter(|other| other.user == self.context.user)
            .chain(is_paired_by_flags.then_some(&self.context))
            .filter_map(|context| merged.clusters.entries.get(&context.cluster))
            .filter_map(|cluster| with_ca_inside(cluster.clone()).ok())
            .map(|cluster| Fingerprint::from(&cluster))
            .collect()
    }

    /// Those of a saved user that are to be sent. As with kubectl, none goes over plain HTTP.
    fn credentials_of(&self, mut user: AuthInfo) -> AuthInfo {
        if let Some(token) = &self.access.token {
            user.token = Some(token.clone().into());
            (user.token_file, user.username) = (None, None);
        }
        if !self.cluster.as_ref().is_none_or(server::has_tls) {
            user = AuthInfo::default();
        }
        if let Some([name, password]) = self.cluster.as_ref().and_then(server::password_in) {
            (user.username, user.password) = (Some(name), Some(password.into()));
        }
        user
    }
}

/// There need be none, if flags say enough.
fn choose_context(access: &ClusterOptions, merged: &Merged) -> Result<(Option<String>, Context)> {
    let (flag, current) = (access.context.as_deref(), &merged.current_context);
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

/// Each flag replaces its own field, and leaves the others as they are saved.
fn impersonation(access: &ClusterOptions, saved: &AuthInfo) -> Result<AuthInfo> {
    let groups = Some(access.impersonate_groups.clone()).filter(|groups| !groups.is_empty());
    let whole = AuthInfo {
        impersonate: access.impersonate.clone().or(saved.impersonate.clone()),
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
    fn kubeconfig(contexts: &[(&str, &str, &str)]) -> Merged {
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
        let mut merged = Merged::default();
        merged.add(parse(&file.to_string(), "/".as_ref()).unwrap().remove(0));
        merged
    }

    fn login(access: &ClusterOptions, merged: &Merged) -> Login {
        Login::select(access, Vec::new(), merged, None).unwrap().0
    }

    #[test]
    fn a_user_is_read_again_only_while_it_belongs_to_the_same_cluster() {
        let (ours, shared) = (("a", "ca", "admin"), ("b", "ca", "admin"));
        let login = login(&ClusterOptions::default(), &kubeconfig(&[ours, shared]));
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
                login.user_in(&kubeconfig(contexts)).is_some(),
                is_read,
                "{contexts:?}"
            );
        }
    }

    #[test]
    fn flags_still_hold_when_the_user_is_read_again() {
        let access = ClusterOptions {
            server: Some("https://tunnel".into()),
            token: Some("given".into()),
            ..ClusterOptions::default()
        };
        let saved = kubeconfig(&[("a", "ca", "admin")]);
        let login = login(&access, &saved);
        assert_eq!(json!(login.user_in(&saved))["token"], "given");
        assert!(
            login
                .user_in(&kubeconfig(&[("b", "ca", "admin")]))
                .is_none()
        );
    }

    #[test]
    fn a_pod_uses_its_own_cluster_only_if_no_other_is_named() {
        let is_in_pod = |merged: &Merged| {
            let pod_user = Some(AuthInfo::default());
            let selected = Login::select(&ClusterOptions::default(), Vec::new(), merged, pod_user);
            selected.ok().map(|(login, _)| login.is_in_pod())
        };
        let mut saved = kubeconfig(&[("a", "ca", "admin")]);
        assert_eq!(is_in_pod(&Merged::default()), Some(true));
        assert_eq!(is_in_pod(&saved), Some(false));
        saved.clusters.entries.clear();
        assert_eq!(is_in_pod(&saved), None);
    }
}
