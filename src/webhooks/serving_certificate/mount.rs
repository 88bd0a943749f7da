//! The webhook's own certificate, for a pod of ours to serve.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Pod, Secret};
use serde_json::{Value, json};

use super::{Hints, KEY_NAMES, Source, find, volume};
use crate::cluster::{Cluster, ObjectName, if_permitted, kinds, suggest};
use crate::pods::PodFields;
use crate::tls::Identity;
use crate::util::json::Fields;
use crate::webhooks::proxy_fit::Unfit;
use crate::webhooks::workload;
use crate::webhooks::workload::{Index, Scope};
use crate::webhooks::{Backend, ServiceReference};

/// A Secret in the webhook's namespace, and two of its keys.
#[derive(Clone)]
pub struct OwnCertificate {
    pub secret: String,
    pub certificate: String,
    pub key: String,
    /// Whether the pod can be allowed to watch it. A volume is refreshed too late for a rotation.
    pub can_be_watched: bool,
}

/// The webhook may hold its key only in memory, as istiod does.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotInASecret(String);

pub async fn own_certificate(
    cluster: &Cluster,
    backend: &Backend,
    reference: &ServiceReference,
    named: Option<ObjectName>,
) -> Result<OwnCertificate> {
    let namespace = &reference.service.namespace;
    let (name, served_keys) = match named {
        Some(name) => (name, None),
        None => served_by_pods(cluster, backend, reference).await?,
    };
    if !name.namespace.is_empty() && name.namespace != *namespace {
        bail!(
            "the webhook's certificate is in the Secret {name}, which a pod in {namespace} cannot mount"
        );
    }
    // A user who may not read it can still mount it. Wrong keys stop the pod before any call moves.
    let data = match cluster.get::<Secret>(namespace, &name.name).await {
        Ok(None) => bail!("the Secret {name} with the webhook's certificate does not exist"),
        found => if_permitted(found)?
            .and_then(|secret| secret.data)
            .unwrap_or_default(),
    };
    let is_there = |(certificate, key): &(&str, &str)| {
        data.contains_key(*certificate) && data.contains_key(*key)
    };
    let owned = |(certificate, key): (&str, &str)| (certificate.to_owned(), key.to_owned());
    let usual_keys = KEY_NAMES.into_iter().find(is_there).map(owned);
    let keys = served_keys
        .or(usual_keys.clone())
        .unwrap_or(owned(KEY_NAMES[0]));
    let pair = data.get(&keys.0).zip(data.get(&keys.1));
    if let Some(unfit) = pair.and_then(|(chain, key)| Unfit::to_serve(&name, &chain.0, &key.0)) {
        return Err(unfit.into());
    }
    // Nobody can grant a right that they lack.
    let may = async |verb| {
        cluster
            .may(verb, kinds::SECRETS, namespace, &name.name)
            .await
            != Some(false)
    };
    let can_be_watched = usual_keys.as_ref() == Some(&keys)
        && tokio::join!(may("list"), may("watch")) == (true, true);
    Ok(OwnCertificate {
        secret: name.name,
        certificate: keys.0,
        key: keys.1,
        can_be_watched,
    })
}

/// The Secret from which a Service's pods take their certificate, and what it holds now.
pub async fn stored_certificate(
    cluster: &Cluster,
    reference: &ServiceReference,
) -> Result<(ObjectName, Identity)> {
    let backend = cluster.backend(reference).await?;
    let (mut name, keys) = served_by_pods(cluster, &backend, reference).await?;
    if name.namespace.is_empty() {
        name.namespace.clone_from(&reference.service.namespace);
    }
    let mut secret = cluster.get::<Secret>(&name.namespace, &name.name).await?;
    if let (Some((certificate, key)), Some(data)) = (
        keys,
        secret.as_mut().and_then(|secret| secret.data.as_mut()),
    ) {
        data.retain(|entry, _| *entry == certificate || *entry == key);
    }
    let identity = super::secret::identity_in(&name, secret.as_ref())?;
    Ok((name, identity))
}

/// The Secret, and its two keys where the pod mounts it.
async fn served_by_pods(
    cluster: &Cluster,
    backend: &Backend,
    reference: &ServiceReference,
) -> Result<(ObjectName, Option<(String, String)>)> {
    let pod = backend.pods.first().ok_or(NotInASecret(
        "it has no pod from which to learn the webhook's certificate; name its Secret with --tls-secret".into(),
    ))?;
    if backend.pods.iter().any(PodFields::has_sidecar) {
        bail!(
            "its pods have the sidecar already; use `{}`",
            suggest("tail")
        );
    }
    let mut objects = vec![json!(backend.service), json!(pod)];
    objects.extend(if_permitted(
        cluster.list_json(kinds::API_SERVICES, "", "").await,
    )?);
    objects.extend(mounted_secrets(cluster, &reference.service.namespace, &json!(pod.spec)).await?);
    let scope = Scope {
        service: Some(reference.service.clone()),
        service_port: Some(reference.port),
        ..Scope::default()
    };
    let index = Index::of(&objects);
    let objects = index.over(&objects);
    let workload = workload::find(objects, &scope)?.remove(0);
    let found = find(objects, &workload, &Hints::default());
    match found
        .map_err(|why| NotInASecret(format!("{why:#}. Of such flags, `attach` has --tls-secret")))?
    {
        Source::Secret(name) => Ok((name, None)),
        Source::Volume {
            name,
            certificate,
            key,
        } => in_secret_volume(pod, &name, [certificate, key]).with_context(|| {
            NotInASecret(format!(
                "the webhook's certificate is in the volume {name}, which is not a Secret"
            ))
        }),
    }
}

fn in_secret_volume(
    pod: &Pod,
    volume: &str,
    files: [String; 2],
) -> Option<(ObjectName, Option<(String, String)>)> {
    let mut volumes = pod.spec()?.volumes.iter().flatten();
    let source = volumes
        .find(|found| found.name == volume)?
        .secret
        .as_ref()?;
    let key_of = |file: String| {
        let item = source.items.iter().flatten().find(|item| item.path == file);
        item.map_or(file, |item| item.key.clone())
    };
    let name = ObjectName {
        name: source.secret_name.clone()?,
        ..ObjectName::default()
    };
    Some((name, Some(files.map(key_of).into())))
}

/// The Secrets that a pod mounts, with their keys and none of their values.
pub async fn mounted_secrets(
    cluster: &Cluster,
    namespace: &str,
    pod: &Value,
) -> Result<Vec<Value>> {
    let mut secrets = Vec::new();
    for name in pod.list("/volumes").iter().flat_map(volume::secret_names) {
        let found = cluster
            .get_as::<Value>(kinds::SECRETS, namespace, name)
            .await;
        let Some(found) = if_permitted(found)? else {
            continue;
        };
        let keys: Value = found["data"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| (key.clone(), Value::Null))
            .collect();
        secrets.push(json!({
            "kind": "Secret",
            "metadata": {"name": name, "namespace": namespace},
            "data": keys,
        }));
    }
    Ok(secrets)
}
