//! A serving certificate in a Secret.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::runtime::watcher::{self, Event};

use super::names;
use crate::cluster::{Cluster, ObjectName};
use crate::tls::{Current, Identity};

/// A fixed pause, since a growing one would delay a rotation that follows an apiserver's restart.
const RETRY: Duration = Duration::from_secs(2);

pub fn identity_in(name: &ObjectName, secret: Option<&Secret>) -> Result<Identity> {
    let secret = secret.with_context(|| format!("the Secret {name} does not exist"))?;
    let entries = secret.data.iter().flatten();
    let entries: BTreeMap<&str, &[u8]> = entries
        .map(|(key, value)| (key.as_str(), value.0.as_slice()))
        .collect();
    let keys: Vec<&str> = entries.keys().copied().collect();
    let identity = |chain: &str, key: &str| {
        let place = |key| format!("{key} in the Secret {name}");
        Identity::from_pem((&place(chain), entries[chain]), (&place(key), entries[key]))
    };
    if let Some((chain, key)) = names::pair_among(&keys) {
        return identity(chain, key);
    }
    // Under any other names, the pair is the one certificate that has its key beside it.
    let own = || keys.iter().filter(|key| !names::is_for_something_else(key));
    let pairs = own().flat_map(|chain| own().map(move |key| (chain, key)));
    let mut matching = pairs.filter_map(|(chain, key)| identity(chain, key).ok());
    match (matching.next(), matching.next()) {
        (Some(only), None) => Ok(only),
        _ => bail!(
            "the Secret {name} has no tls.crt and tls.key; its keys are [{}]",
            keys.join(", ")
        ),
    }
}

impl Cluster {
    /// With `wait`, a Secret that is missing, empty or unreadable at the start is no error.
    pub async fn follow_certificate(
        &self,
        name: &ObjectName,
        wait: bool,
    ) -> Result<Current<Identity>> {
        let mut name = name.clone();
        if name.namespace.is_empty() {
            self.client
                .default_namespace()
                .clone_into(&mut name.namespace);
        }
        let mut seen = None;
        let current = if wait {
            Current::waiting(format!("the Secret {name} has not been read yet"))
        } else {
            let secret: Option<Secret> = self.get(&name.namespace, &name.name).await?;
            let identity = identity_in(&name, secret.as_ref())
                .map_err(|error| anyhow!("{error:#}; mend it, or start with --wait-for-cert"))?;
            seen = Some(Ok(secret.map(|secret| secret.data)));
            Current::fixed(identity)
        };
        // With a field selector, a Role for this one name is enough to list and watch.
        let only_this = watcher::Config::default().fields(&format!("metadata.name={}", name.name));
        let events = watcher::watcher(
            Api::<Secret>::namespaced(self.client.clone(), &name.namespace),
            only_this,
        );
        let followed = current.clone();
        tokio::spawn(async move {
            let (mut events, mut listed, source) =
                (events.boxed(), None, format!("the Secret {name}"));
            while let Some(event) = events.next().await {
                let secret = match event {
                    Ok(Event::Init) => {
                        listed = None;
                        continue;
                    }
                    Ok(Event::InitApply(secret)) => {
                        listed = Some(secret);
                        continue;
                    }
                    Ok(Event::InitDone) => Ok(listed.take()),
                    Ok(Event::Apply(secret)) => Ok(Some(secret)),
                    Ok(Event::Delete(_)) => Ok(None),
                    // An expired watch is routine, and the watcher lists again.
                    Err(watcher::Error::WatchError(status)) if status.code == 410 => continue,
                    Err(error) => Err(anyhow!(
                        "cannot watch {source}, which needs the verbs list and watch: {}",
                        crate::tls::root_cause(&error)
                    )),
                };
                let state = Some(
                    secret
                        .as_ref()
                        .map(|secret| secret.as_ref().map(|secret| secret.data.clone()))
                        .map_err(drop),
                );
                let failed = secret.is_err();
                if seen != state {
                    seen = state;
                    followed.offer(
                        &source,
                        secret.and_then(|secret| identity_in(&name, secret.as_ref())),
                    );
                }
                if failed {
                    tokio::time::sleep(RETRY).await;
                }
            }
        });
        Ok(current)
    }
}
