//! A serving certificate in a Secret.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::watcher::{self, Event};

use crate::cluster::{Cluster, ObjectName};
use crate::tls::{Reloadable, ServedChain, TlsIdentity, pem};
use crate::webhooks::proxy_fit::TlsIncompatibility;

/// The pause after a failed watch. One that grew would delay a rotation that follows an
/// apiserver's restart.
const RETRY: Duration = Duration::from_secs(2);

/// A Secret's keys with their values. Only a manifest has `stringData`.
pub fn entries(secret: &Secret) -> impl Iterator<Item = (&str, &[u8])> {
    let data = secret.data.iter().flatten();
    let text = secret.string_data.iter().flatten();
    data.map(|(key, value)| (key.as_str(), value.0.as_slice()))
        .chain(text.map(|(key, value)| (key.as_str(), value.as_bytes())))
}

/// The serving pair in a Secret: `tls.crt` and `tls.key`, or under any other names the certificate
/// that has its key beside it. A CA's own pair, which has no host name, comes last.
pub fn identity_in(name: &ObjectName, secret: Option<&Secret>) -> Result<TlsIdentity> {
    let secret = secret.with_context(|| format!("the Secret {name} does not exist"))?;
    let load = |(chain_key, chain): (&str, &[u8]), (key_key, key): (&str, &[u8])| {
        let label = |key| format!("{key} in the Secret {name}");
        TlsIdentity::from_pem((&label(chain_key), chain), (&label(key_key), key))
    };
    let named = |wanted| entries(secret).find(|(key, _)| *key == wanted);
    if let (Some(chain), Some(key)) = (named("tls.crt"), named("tls.key")) {
        return load(chain, key);
    }
    let keys: Vec<_> = entries(secret)
        .filter(|(_, content)| pem::private_key(content).is_ok())
        .collect();
    let pairs = keys
        .iter()
        .flat_map(|key| entries(secret).filter_map(|chain| load(chain, *key).ok()));
    pairs
        .min_by_key(|pair| pair.names.is_empty())
        .with_context(|| {
            let keys: Vec<&str> = entries(secret).map(|(key, _)| key).collect();
            format!(
                "the Secret {name} has no tls.crt and tls.key; its keys are [{}]",
                keys.join(", ")
            )
        })
}

/// Why the proxy could not serve the Secret's certificate for this name, though the webhook may.
pub fn why_unusable(
    name: &ObjectName,
    secret: &Secret,
    server_name: Option<&str>,
) -> Option<TlsIncompatibility> {
    if identity_in(name, Some(secret)).is_ok_and(|pair| pair.is_for(server_name)) {
        return None;
    }
    let is_for_webhook = |content: &[u8]| {
        let chain = pem::chain(content).unwrap_or_default();
        let chain = ServedChain::of(chain.iter().map(|der| der.to_vec()).collect());
        chain.is_some_and(|chain| server_name.is_none_or(|name| chain.is_for(name)))
    };
    let (_, chain) = entries(secret).find(|(_, content)| is_for_webhook(content))?;
    entries(secret).find_map(|(_, key)| TlsIncompatibility::to_serve(name, chain, key))
}

impl Cluster {
    /// The certificate in a Secret, which then follows the Secret's changes. With `wait`, a Secret
    /// that is missing, empty or unreadable at the start is no error.
    pub async fn follow_certificate(
        &self,
        name: &ObjectName,
        wait: bool,
    ) -> Result<Reloadable<TlsIdentity>> {
        let mut name = name.clone();
        if name.namespace.is_empty() {
            self.default_namespace().clone_into(&mut name.namespace);
        }
        let mut first = None;
        let current = if wait {
            Reloadable::waiting(format!("the Secret {name} has not been read yet"))
        } else {
            first = self.get(&name.namespace, &name.name).await?;
            let identity = identity_in(&name, first.as_ref())
                .map_err(|error| anyhow!("{error:#}; mend it, or start with --wait-for-cert"))?;
            Reloadable::fixed(identity)
        };
        tokio::spawn(watch_secret(self.clone(), name, first, current.clone()));
        Ok(current)
    }
}

/// Offers the certificate each time that the Secret's data differs from what it last was.
async fn watch_secret(
    cluster: Cluster,
    name: ObjectName,
    first: Option<Secret>,
    current: Reloadable<TlsIdentity>,
) {
    // With a field selector, a Role for this one name is enough to list and watch.
    let only_this = watcher::Config::default().fields(&format!("metadata.name={}", name.name));
    let mut events = cluster.watch::<Secret>(&name.namespace, only_this);
    let source = format!("the Secret {name}");
    let mut last_seen = first.map(|secret| Ok(Some(secret.data)));
    let mut listed = None;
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
        let seen = match &secret {
            Ok(secret) => Ok(secret.as_ref().map(|secret| secret.data.clone())),
            Err(_) => Err(()),
        };
        let has_failed = secret.is_err();
        if last_seen.as_ref() != Some(&seen) {
            last_seen = Some(seen);
            current.offer(
                &source,
                secret.and_then(|secret| identity_in(&name, secret.as_ref())),
            );
        }
        if has_failed {
            tokio::time::sleep(RETRY).await;
        }
    }
}
