//! Finding the webhook's own certificate, so that `caBundle` and whatever manages it are left alone.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::KEY_NAMES;
use crate::k8s::workload::{Workload, is_in};
use crate::k8s::{ObjectName, kinds};
use crate::util::json::Fields;

const OVERRIDE: &str =
    "name it with --tls-volume NAME and --tls-keys CERT,KEY, or with --tls-secret NAME";

/// What the user has said of the certificate's place.
#[derive(Default)]
pub struct Hints {
    pub secret: Option<ObjectName>,
    pub volume: Option<String>,
    /// The files of the certificate and of its key.
    pub keys: Option<(String, String)>,
}

pub enum Source {
    /// The files' paths are relative to the volume's root.
    Volume {
        name: String,
        certificate: String,
        key: String,
    },
    Secret(ObjectName),
}

/// Each flag or variable of the container, in lower case, with its value.
fn settings(target: &Workload) -> Vec<(String, &str)> {
    let words: Vec<&str> = target.words().flat_map(str::split_whitespace).collect();
    let flags = words
        .iter()
        .enumerate()
        .filter(|(_, word)| word.starts_with('-'));
    let flags = flags.filter_map(|(index, word)| {
        word.split_once('=')
            .or_else(|| Some((*word, *words.get(index + 1)?)))
    });
    let variables = target
        .container
        .list("/env")
        .iter()
        .map(|variable| (variable.text("/name"), variable.text("/value")));
    flags
        .chain(variables)
        .map(|(name, value)| (name.to_ascii_lowercase(), value.trim_matches(['"', '\''])))
        .collect()
}

/// Whether a name is of some other certificate than the one that the webhook serves.
fn is_for_something_else(name: &str) -> bool {
    let is_ca = name.split(['-', '_', '.']).any(|word| {
        matches!(
            word,
            "ca" | "cacert" | "cafile" | "cabundle" | "casecretname"
        )
    });
    is_ca
        || ["client", "metrics", "etcd", "root", "default-ssl"]
            .iter()
            .any(|word| name.contains(word))
}

/// The volume that holds a path of the container's, and the path within it.
fn locate(target: &Workload, path: &str) -> Option<(String, String)> {
    let holding = target
        .container
        .list("/volumeMounts")
        .iter()
        .filter_map(|mount| {
            let rest = path
                .strip_prefix(mount.text("/mountPath").trim_end_matches('/'))
                .filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
            Some((mount, rest))
        });
    let (mount, rest) = holding.min_by_key(|(_, rest)| rest.len())?;
    Some((
        mount.text("/name").into(),
        format!("{}{rest}", mount.text("/subPath"))
            .trim_matches('/')
            .into(),
    ))
}

pub fn find(objects: &[Value], target: &Workload, hints: &Hints) -> Result<Source> {
    if let Some(secret) = &hints.secret {
        return Source::secret(target, secret);
    }
    let volume_named = |name: &str| {
        target
            .pod()
            .list("/volumes")
            .iter()
            .find(|volume| volume["name"] == name)
    };
    let found = match &hints.volume {
        Some(name) => {
            let volume = volume_named(name).with_context(|| {
                format!(
                    "--tls-volume {name}: {} has no such volume",
                    target.object.title()
                )
            })?;
            Some(in_volume(
                name,
                "",
                pair_in(objects, target, volume).unwrap_or_else(default_pair),
            ))
        }
        None => from_settings(objects, target)
            .map_or_else(|| from_mounts(objects, target), |found| Ok(Some(found)))?,
    };
    let Some(Source::Volume {
        name,
        certificate,
        key,
    }) = found
    else {
        return unmounted(target);
    };
    let volume = volume_named(&name).unwrap_or(&Value::Null);
    let mode = ["/secret/defaultMode", "/projected/defaultMode"]
        .iter()
        .find_map(|pointer| volume.at(pointer).as_u64());
    if let Some(mode) = mode
        .filter(|mode| mode & 0o004 == 0 && target.pod().at("/securityContext/fsGroup").is_null())
    {
        bail!(
            "the volume {name} has the mode {mode:04o}, so the sidecar, which is not root, could not read it; set the pod's fsGroup, or use --tls-secret NAME"
        );
    }
    let (certificate, key) = hints.keys.clone().unwrap_or((certificate, key));
    Ok(Source::Volume {
        name,
        certificate,
        key,
    })
}

fn default_pair() -> (String, String) {
    (KEY_NAMES[0].0.into(), KEY_NAMES[0].1.into())
}

fn in_volume(name: &str, folder: &str, (certificate, key): (String, String)) -> Source {
    let within = |file| {
        format!("{folder}/{file}")
            .trim_start_matches('/')
            .to_owned()
    };
    Source::Volume {
        name: name.into(),
        certificate: within(certificate),
        key: within(key),
    }
}

/// The best evidence: the paths that the webhook itself is given.
fn from_settings(objects: &[Value], target: &Workload) -> Option<Source> {
    let mut settings = settings(target);
    settings.retain(|(name, _)| !is_for_something_else(name));
    settings.sort_by_key(|(name, _)| !name.contains("webhook") && !name.contains("admission"));
    let path = |fits: &dyn Fn(&str) -> bool| {
        settings
            .iter()
            .filter(|(name, _)| fits(name))
            .find_map(|(_, value)| locate(target, value))
    };
    let is_folder = |name: &str| {
        name.ends_with("dir") || name.ends_with("directory") || name.ends_with("cert-path")
    };
    let names_certificate = |name: &str| name.contains("cert") || name.contains("crt");
    let certificate =
        path(&|name| names_certificate(name) && !name.contains("key") && !name.ends_with("dir"));
    if let (Some((name, certificate)), Some((key_volume, key))) =
        (certificate, path(&|name| name.contains("key")))
        && name == key_volume
    {
        return Some(Source::Volume {
            name,
            certificate,
            key,
        });
    }
    let (name, folder) =
        path(&|name| is_folder(name) && (names_certificate(name) || name.contains("tls")))?;
    let volume = target
        .pod()
        .list("/volumes")
        .iter()
        .find(|volume| volume["name"] == name)?;
    let (mut certificate, mut key) = pair_in(objects, target, volume).unwrap_or_else(default_pair);
    for (setting, value) in &settings {
        match setting {
            _ if setting.ends_with("cert-name") => certificate = (*value).into(),
            _ if setting.ends_with("key-name") || setting.ends_with("cert-key") => {
                key = (*value).into()
            }
            _ => {}
        }
    }
    Some(in_volume(&name, &folder, (certificate, key)))
}

/// The files of a volume, as far as its items or the Secret's keys show them.
fn files_in<'a>(objects: &'a [Value], target: &Workload, volume: &'a Value) -> Vec<&'a str> {
    let sources = std::iter::once(&volume["secret"]).chain(
        volume
            .list("/projected/sources")
            .iter()
            .map(|source| &source["secret"]),
    );
    let files = |source: &'a Value| -> Vec<&'a str> {
        if !source.list("/items").is_empty() {
            return source
                .list("/items")
                .iter()
                .map(|item| item.text("/path"))
                .collect();
        }
        let name = source["secretName"].as_str().or(source["name"].as_str());
        let nearby = objects
            .iter()
            .filter(|object| name.is_some() && is_in(object, &target.namespace));
        nearby
            .flat_map(|object| match object.kind() {
                "Certificate" if object.at("/spec/secretName").as_str() == name => {
                    vec![KEY_NAMES[0].0, KEY_NAMES[0].1]
                }
                "Secret" if Some(object.name()) == name => ["data", "stringData"]
                    .iter()
                    .filter_map(|field| object[field].as_object())
                    .flatten()
                    .map(|(key, _)| key.as_str())
                    .collect(),
                _ => Vec::new(),
            })
            .collect()
    };
    sources.flat_map(files).collect()
}

fn pair_in(objects: &[Value], target: &Workload, volume: &Value) -> Option<(String, String)> {
    let files = files_in(objects, target, volume);
    let known = KEY_NAMES
        .iter()
        .copied()
        .find(|(certificate, key)| files.contains(certificate) && files.contains(key));
    let only = |fits: fn(&str) -> bool| match files
        .iter()
        .filter(|file| fits(file) && !is_for_something_else(file))
        .collect::<Vec<_>>()[..]
    {
        [file] => Some(*file),
        _ => None,
    };
    let guessed = || {
        only(|file| !file.contains("key") && (file.contains("cert") || file.ends_with(".crt")))
            .zip(only(|file| file.contains("key")))
    };
    known
        .or_else(guessed)
        .map(|(certificate, key)| (certificate.into(), key.into()))
}

fn from_mounts(objects: &[Value], target: &Workload) -> Result<Option<Source>> {
    let mut found: Vec<(u8, &str, (String, String))> = Vec::new();
    for volume in target.pod().list("/volumes") {
        let name = volume.text("/name");
        let Some(mount) = target
            .container
            .list("/volumeMounts")
            .iter()
            .find(|mount| mount["name"] == name)
        else {
            continue;
        };
        let described = format!(
            "{name}-{}-{}",
            volume.text("/secret/secretName"),
            mount.text("/mountPath").replace('/', "-")
        )
        .to_ascii_lowercase();
        // Where controller-runtime looks unless it is told otherwise.
        let is_default_place = mount.text("/mountPath").trim_end_matches('/')
            == "/tmp/k8s-webhook-server/serving-certs";
        let is_secret =
            volume["secret"].is_object() || volume.text("/csi/driver").contains("cert-manager");
        let sounds_right = is_secret
            && ["cert", "tls"].iter().any(|word| described.contains(word))
            && files_in(objects, target, volume).is_empty();
        let pair = pair_in(objects, target, volume)
            .or((sounds_right || is_default_place).then(default_pair));
        let for_webhook = ["webhook", "admission", "serving"]
            .iter()
            .any(|word| described.contains(word));
        let rank = 4 * u8::from(is_default_place)
            + 2 * u8::from(!is_for_something_else(&described))
            + u8::from(for_webhook);
        found.extend(pair.filter(|_| rank >= 2).map(|pair| (rank, name, pair)));
    }
    let best = found.iter().map(|(rank, ..)| *rank).max();
    found.retain(|(rank, ..)| Some(*rank) == best);
    if let [(_, first, _), (_, second, _), ..] = &found[..] {
        bail!(
            "the volumes {first} and {second} of {} could both hold the webhook's certificate; {OVERRIDE}",
            target.object.title()
        );
    }
    Ok(found.pop().map(|(_, name, pair)| in_volume(name, "", pair)))
}

fn unmounted(target: &Workload) -> Result<Source> {
    let settings = settings(target);
    let secrets = || {
        settings
            .iter()
            .filter(|(name, _)| name.contains("secret") && !name.contains("namespace"))
    };
    let serving = secrets().filter(|(name, _)| {
        (name.contains("tls") || name.contains("cert")) && !is_for_something_else(name)
    });
    if let Some(secret) = serving.filter_map(|(_, value)| value.parse().ok()).next() {
        return Source::secret(target, &secret);
    }
    let title = target.object.title();
    if let Some((flag, _)) = secrets().find(|(name, _)| name.contains("dynamic-serving")) {
        bail!(
            "{title} makes its serving certificate in memory ({flag} holds only its CA), so there is none for the sidecar to serve; \
             configure it with a certificate in a mounted Secret, or use the standalone proxy"
        );
    }
    bail!(
        "found no serving certificate in {title}: no mounted Secret looks like one, and no argument names one; if there is one, {OVERRIDE}"
    )
}

impl Source {
    fn secret(target: &Workload, secret: &ObjectName) -> Result<Self> {
        let namespace = if secret.namespace.is_empty() {
            &target.namespace
        } else {
            &secret.namespace
        };
        if namespace.is_empty() || target.namespace.is_empty() {
            bail!(
                "the namespace of {} is not known, and its Role needs it; give --service NS/NAME",
                target.object.title()
            );
        }
        Ok(Self::Secret(ObjectName {
            namespace: namespace.clone(),
            name: secret.name.clone(),
        }))
    }

    /// The right to read that one Secret, for the pod's service account.
    pub fn permissions(&self, target: &Workload) -> Vec<Value> {
        let Self::Secret(secret) = self else {
            return Vec::new();
        };
        let metadata = json!({"name": target.role_name(), "namespace": secret.namespace});
        let account = ["serviceAccountName", "serviceAccount"]
            .iter()
            .find_map(|field| target.pod()[field].as_str())
            .unwrap_or("default");
        let rule = json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": [secret.name], "verbs": ["get", "list", "watch"]});
        vec![
            kinds::ROLES.labelled(json!({"metadata": metadata, "rules": [rule]})),
            kinds::ROLE_BINDINGS.labelled(json!({
                "metadata": metadata,
                "roleRef": {"apiGroup": kinds::ROLES.group, "kind": "Role", "name": target.role_name()},
                "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": target.namespace}],
            })),
        ]
    }
}
