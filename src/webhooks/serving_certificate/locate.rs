//! Finding, in a live cluster, the Secret with the key for the certificate that a webhook serves.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::secret::{entries, identity_in, why_unusable};
use super::{KeyHints, KeySources};
use crate::cluster::{Cluster, HasMetadata, ObjectName, if_permitted, kinds, suggest};
use crate::pods::PodFields;
use crate::tls::{KeyMatch, Keyring, ServedChain, TlsIdentity};
use crate::webhooks::handshake::{HandshakeResult, WebhookEndpoint};
use crate::webhooks::workload::{
    self, IndexedObjects, ObjectIndex, WebhookWorkload, WorkloadQuery,
};
use crate::webhooks::{ServiceBackend, ServiceReference};

/// The types of Secret in which a key is kept. Helm's, which are large, have a type of their own.
const KEY_SECRET_TYPES: [&str; 3] = ["kubernetes.io/tls", "Opaque", "istio.io/ca-root"];

/// A Secret, and what it has for the certificate that the webhook serves.
pub struct LocatedKey {
    pub secret: ObjectName,
    pub found: KeyMatch,
}

/// The Secrets that a workload mounts or names, as far as they exist and may be read.
async fn referenced_secrets(
    cluster: &Cluster,
    workload: &WebhookWorkload,
    sources: &KeySources,
) -> Result<Vec<(ObjectName, Secret)>> {
    let mut secrets = Vec::new();
    for name in sources.all_secrets(workload) {
        if let Some(secret) =
            if_permitted(cluster.get::<Secret>(&name.namespace, &name.name).await)?
        {
            secrets.push((name, secret));
        }
    }
    Ok(secrets)
}

fn match_in(secret: &Secret, served: &ServedChain) -> Option<KeyMatch> {
    let mut keyring = Keyring::default();
    entries(secret).for_each(|(_, content)| keyring.add(content));
    if keyring.key_count() == 0 {
        return None;
    }
    Some(keyring.stand_in_for(served).ok()??.0)
}

/// Looks in the Secrets that the workload refers to, and then in the rest of its namespace. `None`
/// leaves it to the sidecar to search what the manifests name. It is an error if the key is there
/// and the proxy cannot use it, or if the Secret that the user named is of no use.
pub async fn locate_key(
    cluster: &Cluster,
    objects: IndexedObjects<'_>,
    workload: &WebhookWorkload,
    hints: &KeyHints,
    served: Option<&ServedChain>,
) -> Result<Option<LocatedKey>> {
    let sources = KeySources::from_manifests(objects, workload, hints).unwrap_or_default();
    let referenced = referenced_secrets(cluster, workload, &sources).await?;
    let server_name = workload.server_name();
    let mut has_serving_pair = false;
    for (name, secret) in &referenced {
        if let Some(unfit) = why_unusable(name, secret, server_name.as_deref()) {
            return Err(unfit.into());
        }
        let pair = identity_in(name, Some(secret));
        has_serving_pair |= pair.is_ok_and(|pair| pair.is_for(server_name.as_deref()));
    }
    let Some(served) = served else {
        return Ok(None);
    };
    let located = |(name, secret): &(ObjectName, Secret)| {
        let found = match_in(secret, served)?;
        Some(LocatedKey {
            secret: name.clone(),
            found,
        })
    };
    let best = referenced
        .iter()
        .filter_map(located)
        .min_by_key(|key| key.found);
    if best.is_some() || has_serving_pair || hints.volume.is_some() {
        return Ok(best);
    }
    if hints.secret.is_some()
        && let Some(name) = sources.secrets.first()
    {
        if cluster
            .may("get", kinds::SECRETS, &name.namespace, &name.name)
            .await
            == Some(false)
        {
            return Ok(None);
        }
        bail!(
            "--tls-secret: the Secret {name} does not exist, or holds neither the key of the \
             certificate that the webhook serves nor that of its CA; leave the flag out to search \
             the namespace"
        );
    }
    let in_namespace =
        cluster.list_keeping(kinds::SECRETS, &workload.namespace, "", |secret: Secret| {
            if !KEY_SECRET_TYPES.contains(&secret.type_.as_deref().unwrap_or("Opaque")) {
                return None;
            }
            let name = ObjectName {
                namespace: workload.namespace.clone(),
                name: secret.name().into(),
            };
            located(&(name, secret))
        });
    let best = if_permitted(in_namespace.await)?
        .into_iter()
        .min_by_key(|key| key.found);
    // A CA's key is worth more than the webhook's own, so a volume that may hold that comes first.
    let has_other_volume = sources
        .volumes
        .iter()
        .any(|name| workload.secrets_in_volume(name).is_empty());
    Ok(best.filter(|key| key.found != KeyMatch::CaKey || !has_other_volume))
}

/// The Secret from which a pod of ours serves as the webhook. It is in the webhook's namespace.
#[derive(Clone)]
pub struct OwnCertificate {
    pub secret: String,
    pub access: SecretAccess,
    /// Whether it holds the key of the webhook's CA, and not the webhook's own.
    pub is_ca: bool,
}

/// How a pod of ours gets at a Secret. Nobody can grant a right that they lack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SecretAccess {
    /// It watches the pair through the API, and so serves even while the webhook is down.
    Watch,
    /// It reads the Secret through the API, for the key that fits what the webhook serves.
    Search,
    /// It searches a volume, which the kubelet refreshes too late for a rotation.
    Mount,
}

/// The webhook's key is in no Secret that could be found, and neither is its CA's.
#[derive(Debug, thiserror::Error)]
#[error("{0}; name its Secret with --tls-secret")]
pub struct NotInASecret(&'static str);

/// The first pod behind a Service, as a workload, and the places where its key may be.
fn first_pod(
    backend: &ServiceBackend,
    reference: &ServiceReference,
    api_services: Vec<serde_json::Value>,
) -> Result<WebhookWorkload> {
    let pod = backend.pods.first();
    let pod = pod.ok_or(NotInASecret(
        "it has no pod from which to learn the webhook's certificate",
    ))?;
    if backend.pods.iter().any(PodFields::has_sidecar) {
        bail!(
            "its pods have the sidecar already; use `{}`",
            suggest("tail")
        );
    }
    let mut objects = vec![json!(backend.service), json!(pod)];
    objects.extend(api_services);
    let query = WorkloadQuery {
        service: Some(reference.service.clone()),
        service_port: Some(reference.port),
        ..WorkloadQuery::default()
    };
    Ok(workload::find(ObjectIndex::of(&objects).over(&objects), &query)?.remove(0))
}

/// The Secrets that a running pod refers to. An optional one counts, since it can be looked up.
fn secrets_of(pod: &WebhookWorkload) -> Vec<serde_json::Value> {
    let volumes = pod.pod()["volumes"].as_array().into_iter().flatten();
    let names = volumes
        .flat_map(workload::secret_sources)
        .map(workload::secret_name);
    names
        .map(|name| json!({"kind": "Secret", "metadata": {"name": name}}))
        .collect()
}

/// The Secret from which a pod of ours can serve in the webhook's place. `named` is the user's.
pub async fn own_certificate(
    cluster: &Cluster,
    backend: &ServiceBackend,
    reference: &ServiceReference,
    named: Option<ObjectName>,
) -> Result<OwnCertificate> {
    let namespace = &reference.service.namespace;
    let (secret, is_ca) = match named {
        Some(name) => (name, false),
        None => secret_of_pods(cluster, backend, reference).await?,
    };
    if !secret.namespace.is_empty() && secret.namespace != *namespace {
        bail!(
            "the webhook's certificate is in the Secret {secret}, which a pod in {namespace} \
             cannot mount"
        );
    }
    let server_name = format!("{}.{namespace}.svc", reference.service.name);
    let may = async |verb| {
        cluster
            .may(verb, kinds::SECRETS, namespace, &secret.name)
            .await
            != Some(false)
    };
    let access = match cluster.get::<Secret>(namespace, &secret.name).await {
        Ok(None) => bail!("the Secret {secret} with the webhook's certificate does not exist"),
        // A user who may not read it can still mount it.
        Err(error) if !error.is_inconclusive() => SecretAccess::Mount,
        Err(error) => return Err(error.into()),
        Ok(Some(found)) => {
            if let Some(unfit) = why_unusable(&secret, &found, Some(&server_name)) {
                return Err(unfit.into());
            }
            let pair = identity_in(&secret, Some(&found));
            let has_pair = pair.is_ok_and(|pair| pair.is_for(Some(&server_name)));
            if has_pair && tokio::join!(may("list"), may("watch")) == (true, true) {
                SecretAccess::Watch
            } else {
                SecretAccess::Search
            }
        }
    };
    Ok(OwnCertificate {
        secret: secret.name,
        access,
        is_ca,
    })
}

/// The Secret, and whether it is a CA's.
async fn secret_of_pods(
    cluster: &Cluster,
    backend: &ServiceBackend,
    reference: &ServiceReference,
) -> Result<(ObjectName, bool)> {
    let api_services = if_permitted(cluster.list_json(kinds::API_SERVICES, "", "").await)?;
    let pod = first_pod(backend, reference, api_services)?;
    let mut served = None;
    if let Some((ready, port)) = backend.ready().next() {
        let name = pod.server_name().unwrap_or_default();
        let handshake = cluster.tls_handshake(WebhookEndpoint::Pod(ready, port), &name, None);
        if let HandshakeResult::Completed(chain) = handshake.await {
            served = Some(chain);
        }
    }
    let objects = secrets_of(&pod);
    let index = ObjectIndex::of(&objects);
    let hints = KeyHints::default();
    if let Some(key) =
        locate_key(cluster, index.over(&objects), &pod, &hints, served.as_ref()).await?
    {
        return Ok((key.secret, key.found == KeyMatch::CaKey));
    }
    if let Ok((secret, _)) = stored_for(cluster, &pod).await {
        return Ok((secret, false));
    }
    // With no handshake or no right to read Secrets, only a pod that mounts just one leaves no doubt.
    let sources = KeySources::from_manifests(ObjectIndex::of(&[]).over(&[]), &pod, &hints);
    match &sources.unwrap_or_default().all_secrets(&pod)[..] {
        [only]
            if served.is_none()
                || cluster
                    .may("get", kinds::SECRETS, &only.namespace, &only.name)
                    .await
                    == Some(false) =>
        {
            Ok((only.clone(), false))
        }
        _ => {
            Err(NotInASecret("neither the webhook's key nor its CA's was found in a Secret").into())
        }
    }
}

/// The Secret in which a Service's pods have a certificate for it, and what that holds now. The
/// pods may still serve an earlier one.
pub async fn stored_certificate(
    cluster: &Cluster,
    reference: &ServiceReference,
) -> Result<(ObjectName, TlsIdentity)> {
    let backend = cluster.backend(reference).await?;
    stored_for(cluster, &first_pod(&backend, reference, Vec::new())?).await
}

async fn stored_for(cluster: &Cluster, pod: &WebhookWorkload) -> Result<(ObjectName, TlsIdentity)> {
    let objects = secrets_of(pod);
    let index = ObjectIndex::of(&objects);
    let sources = KeySources::from_manifests(index.over(&objects), pod, &KeyHints::default())?;
    let secrets = referenced_secrets(cluster, pod, &sources).await?;
    let mut pairs = secrets.into_iter().filter_map(|(name, secret)| {
        let pair = identity_in(&name, Some(&secret)).ok()?;
        Some((name, pair))
    });
    let server_name = pod.server_name();
    let found = pairs.find(|(_, pair)| pair.is_for(server_name.as_deref()));
    found.context("no Secret of its pods holds a certificate for its Service")
}
