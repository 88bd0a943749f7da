//! A serving certificate in a Secret.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::runtime::watcher::{self, Event};

use crate::k8s::{Cluster, ObjectName};
use crate::tls::{Current, Identity};

/// A fixed pause, since a growing one would delay a rotation that follows an apiserver's restart.
const RETRY: Duration = Duration::from_secs(2);

/// What issuers call the certificate and its key.
pub const KEY_NAMES: [(&str, &str); 7] = [
    ("tls.crt", "tls.key"),
    ("cert", "key"),
    ("cert.pem", "key.pem"),
    ("server-cert.pem", "server-key.pem"),
    ("serverCert.pem", "serverKey.pem"),
    ("server.crt", "server.key"),
    ("apiserver.crt", "apiserver.key"),
];

pub fn identity_in(name: &ObjectName, secret: Option<&Secret>) -> Result<Identity> {
    let secret = secret.with_context(|| format!("the Secret {name} does not exist"))?;
    let entry = |key: &'static str| {
        Some((
            format!("{key} in the Secret {name}"),
            secret.data.as_ref()?.get(key)?.0.as_slice(),
        ))
    };
    let (chain, key) = KEY_NAMES
        .iter()
        .find_map(|(chain, key)| entry(chain).zip(entry(key)))
        .ok_or_else(|| {
            let keys: Vec<&str> = secret
                .data
                .iter()
                .flatten()
                .map(|(key, _)| key.as_str())
                .collect();
            anyhow!(
                "the Secret {name} has no tls.crt and tls.key; its keys are [{}]",
                keys.join(", ")
            )
        })?;
    Identity::from_pem((&chain.0, chain.1), (&key.0, key.1))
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
