//! Where a workload's manifests say that the key of its certificate may be.
//!
//! This names candidates and chooses none: the sidecar finds the key among them by the certificate
//! that the webhook serves, and is never ready without it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::cluster::ObjectName;
use crate::util::json::Fields;
use crate::webhooks::workload::{
    IndexKey, IndexedObjects, Setting, WebhookWorkload, secret_name, secret_sources,
};

/// Where controller-runtime reads its certificate, unless it is told otherwise.
const CONTROLLER_RUNTIME_FOLDER: &str = "/tmp/k8s-webhook-server";
/// Parts of the names of settings that are about a certificate.
const TLS_WORDS: [&str; 5] = ["tls", "cert", "crt", "serving", "webhook"];

/// What the user has said of where the key is.
#[derive(Clone, Default)]
pub struct KeyHints {
    pub secret: Option<ObjectName>,
    pub volume: Option<String>,
    /// The files of the certificate and of its key, from the volume's root.
    pub files: Vec<String>,
}

/// The places in which the sidecar looks for the webhook's key, or for its CA's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeySources {
    /// Volumes of the pod, which the sidecar mounts.
    pub volumes: Vec<String>,
    /// The only files to read in each volume. With none, all are read.
    pub files: Vec<String>,
    /// Secrets that the sidecar reads through the API.
    pub secrets: Vec<ObjectName>,
}

impl KeySources {
    /// The volumes of the webhook's container that may hold keys, and the Secrets that it is told
    /// to read. It is an error if nothing shows that any of them will have something in it.
    pub fn from_manifests(
        objects: IndexedObjects<'_>,
        workload: &WebhookWorkload,
        hints: &KeyHints,
    ) -> Result<Self> {
        let title = workload.object.title();
        let mut sources = Self {
            files: hints.files.clone(),
            ..Self::default()
        };
        if let Some(secret) = &hints.secret {
            sources.secrets.push(secret.clone());
        } else if let Some(name) = &hints.volume {
            workload
                .volume(name)
                .with_context(|| format!("--tls-volume {name}: {title} has no such volume"))?;
            sources.volumes.push(name.clone());
        } else {
            sources.volumes = key_volumes(workload);
            sources.secrets = named_secrets(workload);
            let is_filled = |name: &String| will_have_files(objects, workload, name);
            if sources.secrets.is_empty() && !sources.volumes.iter().any(is_filled) {
                let why = if sources.volumes.is_empty() {
                    "it mounts no Secret, and no argument names one"
                } else {
                    "each Secret that it mounts is optional, and was not found"
                };
                bail!(
                    "found no serving certificate in {title}: {why}. Name the Secret with its key \
                     or its CA's with --tls-secret NAME, or the volume with --tls-volume NAME and \
                     --tls-keys CERT,KEY. On a live cluster, `inject` finds it by itself"
                );
            }
        }
        for secret in &mut sources.secrets {
            if workload.namespace.is_empty() {
                bail!(
                    "the namespace of {title} is not known, and its Role needs it; give --service NS/NAME"
                );
            }
            if secret.namespace.is_empty() {
                secret.namespace.clone_from(&workload.namespace);
            }
        }
        Ok(sources)
    }

    /// The one source for a Secret: the volume if the webhook mounts all of it, and else the API.
    pub fn of_secret(workload: &WebhookWorkload, secret: ObjectName, needs_all: bool) -> Self {
        let holds_it = |name: &String| {
            let mut sources = workload.volume(name).into_iter().flat_map(secret_sources);
            sources.any(|source| {
                secret_name(source) == secret.name
                    && (!needs_all || source.list("/items").is_empty())
            })
        };
        let mut sources = Self::default();
        match key_volumes(workload).into_iter().find(holds_it) {
            Some(volume) if secret.namespace == workload.namespace => sources.volumes.push(volume),
            _ => sources.secrets.push(secret),
        }
        sources
    }

    /// Every Secret among these sources, whether it is mounted or read through the API.
    pub fn all_secrets(&self, workload: &WebhookWorkload) -> Vec<ObjectName> {
        let mounted = self
            .volumes
            .iter()
            .flat_map(|name| workload.secrets_in_volume(name));
        let mounted = mounted.map(|name| ObjectName {
            namespace: workload.namespace.clone(),
            name: name.into(),
        });
        mounted.chain(self.secrets.iter().cloned()).collect()
    }
}

/// The webhook's volumes that hold a Secret, or that a driver or the webhook itself puts a
/// certificate in.
fn key_volumes(workload: &WebhookWorkload) -> Vec<String> {
    let mut names = Vec::new();
    for mount in workload.container.list("/volumeMounts") {
        let name = mount.text("/name").to_owned();
        let Some(volume) = workload.volume(&name) else {
            continue;
        };
        let may_hold_key = secret_sources(volume).next().is_some()
            || volume["csi"].is_object()
            || (volume["emptyDir"].is_object() && is_certificate_folder(workload, mount));
        // A kubeconfig has a key too, but for another cluster.
        if may_hold_key && !name.contains("kubeconfig") && !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// Whether the webhook is known to read a certificate from this mount.
fn is_certificate_folder(workload: &WebhookWorkload, mount: &Value) -> bool {
    let folder = Path::new(mount.text("/mountPath"));
    let points_there = |setting: &Setting<'_>| {
        let path = workload
            .expand(setting.value)
            .unwrap_or(setting.value.into());
        setting.name_has(&TLS_WORDS) && Path::new(&path).starts_with(folder)
    };
    folder.starts_with(CONTROLLER_RUNTIME_FOLDER) || workload.settings().iter().any(points_there)
}

/// False for a volume of optional Secrets that nothing makes and the webhook is not told to read.
/// Charts have those for users who bring a certificate of their own.
fn will_have_files(objects: IndexedObjects<'_>, workload: &WebhookWorkload, name: &str) -> bool {
    let is_made = |source: &Value| {
        let key = IndexKey::Secret(secret_name(source).into());
        source["optional"] != true || objects.under([key], &workload.namespace).next().is_some()
    };
    let secrets: Vec<&Value> = workload
        .volume(name)
        .into_iter()
        .flat_map(secret_sources)
        .collect();
    let mut mounts = workload.container.list("/volumeMounts").iter();
    secrets.is_empty()
        || secrets.into_iter().any(is_made)
        || mounts.any(|mount| mount["name"] == name && is_certificate_folder(workload, mount))
}

/// The Secrets that the webhook reads through the API for its certificate. Its CA's Secret counts
/// only if there is no other, so that the sidecar gets no more than it needs.
fn named_secrets(workload: &WebhookWorkload) -> Vec<ObjectName> {
    let settings = workload.settings();
    let (mut for_certificate, mut for_ca) = (Vec::new(), Vec::new());
    for setting in &settings {
        let name = setting.plain_name();
        let stem = name.strip_suffix("name").unwrap_or(&name);
        let is_for_ca = stem.ends_with("casecret");
        let is_for_serving = (is_for_ca || setting.name_has(&TLS_WORDS))
            && !setting.name_has(&["client", "metrics", "pull", "default"]);
        if !stem.ends_with("secret") || !is_for_serving {
            continue;
        }
        let Some(Ok(mut secret)) = workload
            .expand(setting.value)
            .map(|text| text.parse::<ObjectName>())
        else {
            continue;
        };
        let namespace = settings
            .iter()
            .find(|other| other.plain_name() == format!("{stem}namespace"));
        if let Some(namespace) = namespace.and_then(|setting| workload.expand(setting.value)) {
            secret.namespace = namespace;
        }
        if is_for_ca {
            for_ca.push(secret);
        } else {
            for_certificate.push(secret);
        }
    }
    let mut secrets = if for_certificate.is_empty() {
        for_ca
    } else {
        for_certificate
    };
    if secrets.is_empty() {
        let built_in = workload.known_program().and_then(|program| program.secret);
        secrets.extend(built_in.and_then(|name| name.parse().ok()));
    }
    // An optional volume may stay empty, but any other makes the API needless.
    let volumes = key_volumes(workload);
    let mounted = volumes
        .iter()
        .filter_map(|name| workload.volume(name))
        .flat_map(secret_sources);
    let mounted: Vec<&str> = mounted
        .filter(|source| source["optional"] != true)
        .map(secret_name)
        .collect();
    secrets.retain(|secret| !mounted.contains(&secret.name.as_str()));
    secrets.dedup();
    secrets
}
