//! The webhook's own certificate, as a volume for a pod of ours.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{Hints, KEY_NAMES, Source, find, volume};
use crate::k8s::workload::{self, Scope};
use crate::k8s::{Backend, Cluster, ObjectName, PodFields, ServiceReference, kinds};
use crate::util::json::Fields;

#[derive(Clone)]
pub struct Mount {
    pub volume: Value,
    pub certificate: String,
    pub key: String,
}

pub async fn certificate_mount(
    cluster: &Cluster,
    backend: &Backend,
    reference: &ServiceReference,
    named: Option<ObjectName>,
) -> Result<Mount> {
    let namespace = &reference.service.namespace;
    let secret =
        |name: &str| json!({"name": "webhook-certificate", "secret": {"secretName": name}});
    let pod = json!(backend.pods.first());
    let name = match named {
        Some(named) => named,
        None if pod.is_null() => {
            bail!(
                "it has no pod from which to learn the webhook's certificate; name its Secret with --tls-secret"
            )
        }
        None if backend.pods.iter().any(PodFields::has_sidecar) => {
            bail!("its pods have the sidecar already; use `webhook-tap tail`")
        }
        None => {
            let mut objects = vec![json!(backend.service), pod.clone()];
            objects.extend(
                cluster
                    .list_json(kinds::API_SERVICES, "", "")
                    .await
                    .unwrap_or_default(),
            );
            objects.extend(mounted_secrets(cluster, namespace, &pod["spec"]).await);
            let scope = Scope {
                service: Some(reference.service.clone()),
                service_port: Some(reference.port),
                ..Scope::default()
            };
            match find(
                &objects,
                &workload::find(&objects, &scope)?.remove(0),
                &Hints::default(),
            )? {
                Source::Secret(name) => name,
                Source::Volume {
                    name,
                    certificate,
                    key,
                } => {
                    let found = pod
                        .list("/spec/volumes")
                        .iter()
                        .find(|volume| volume["name"] == name)
                        .unwrap_or(&Value::Null);
                    let name = found.at("/secret/secretName").as_str().with_context(|| {
                        format!("the webhook's certificate is in the volume {name}, which is not a Secret")
                    })?;
                    let mut volume = secret(name);
                    volume["secret"]["items"] = found
                        .list("/secret/items")
                        .iter()
                        .map(|item| json!({"key": item["key"], "path": item["path"]}))
                        .collect();
                    return Ok(Mount {
                        volume,
                        certificate,
                        key,
                    });
                }
            }
        }
    };
    if !name.namespace.is_empty() && name.namespace != *namespace {
        bail!(
            "the webhook's certificate is in the Secret {name}, which a pod in {namespace} cannot mount"
        );
    }
    // A user who may not read it can still mount it, under the usual names.
    let data = match cluster
        .get_as::<Value>(kinds::SECRETS, namespace, &name.name)
        .await
    {
        Ok(found) => found.with_context(|| {
            format!("the Secret {name} with the webhook's certificate does not exist")
        })?["data"]
            .take(),
        Err(_) => Value::Null,
    };
    let (certificate, key) = KEY_NAMES
        .into_iter()
        .find(|(certificate, key)| data[certificate].is_string() && data[key].is_string())
        .unwrap_or(KEY_NAMES[0]);
    Ok(Mount {
        volume: secret(&name.name),
        certificate: certificate.into(),
        key: key.into(),
    })
}

/// The Secrets that a pod mounts, with their keys and none of their values.
pub async fn mounted_secrets(cluster: &Cluster, namespace: &str, pod: &Value) -> Vec<Value> {
    let mut secrets = Vec::new();
    for name in pod.list("/volumes").iter().flat_map(volume::secret_names) {
        let Ok(Some(found)) = cluster
            .get_as::<Value>(kinds::SECRETS, namespace, name)
            .await
        else {
            continue;
        };
        let keys: Value = found["data"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| (key.clone(), Value::Null))
            .collect();
        secrets.push(json!({"kind": "Secret", "metadata": {"name": name, "namespace": namespace}, "data": keys}));
    }
    secrets
}
