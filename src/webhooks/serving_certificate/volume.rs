//! What the objects show of the files in a pod's volume.

use std::path::Path;

use serde_json::Value;

use super::names::{KEY_NAMES, pair_among};
use crate::util::json::Fields;
use crate::webhooks::workload::{Key, Objects, Workload};

const CERT_MANAGER_DRIVER: &str = "csi.cert-manager.io";

pub fn named<'a>(target: &'a Workload, name: &str) -> Option<&'a Value> {
    let mut volumes = target.pod().list("/volumes").iter();
    volumes.find(|volume| volume["name"] == name)
}

/// A projected volume has several sources, and any other is its own.
fn sources(volume: &Value) -> impl Iterator<Item = &Value> {
    std::iter::once(volume).chain(volume.list("/projected/sources"))
}

pub fn secret_name(secret: &Value) -> &str {
    secret["secretName"]
        .as_str()
        .unwrap_or(secret.text("/name"))
}

pub fn secret_sources(volume: &Value) -> impl Iterator<Item = &Value> {
    sources(volume).filter_map(|source| source.get("secret"))
}

pub fn secret_names(volume: &Value) -> impl Iterator<Item = &str> {
    secret_sources(volume).map(secret_name)
}

struct File<'a> {
    path: &'a str,
    /// Its name in the Secret.
    key: &'a str,
    mode: Option<u64>,
}

#[derive(Default)]
pub struct Contents<'a> {
    files: Vec<File<'a>>,
    default_mode: Option<u64>,
    pub secrets: Vec<&'a str>,
    /// It may have more files than those that are known.
    pub is_open: bool,
    /// Its Secrets are all optional, and nothing here makes one.
    pub may_be_absent: bool,
    /// Its one Secret is here with no keys, for a controller to fill.
    pub is_placeholder: bool,
    /// Whether the certificate is issued for the webhook's Service, where its issuer says.
    pub is_for_service: Option<bool>,
}

impl<'a> Contents<'a> {
    pub fn of(objects: Objects<'a>, target: &Workload, volume: &'a Value) -> Self {
        let secrets: Vec<&Value> = secret_sources(volume).collect();
        let mut contents = Self {
            default_mode: ["/secret/defaultMode", "/projected/defaultMode"]
                .iter()
                .find_map(|pointer| volume.at(pointer).as_u64()),
            is_open: secrets.is_empty(),
            may_be_absent: !secrets.is_empty(),
            ..Self::default()
        };
        for secret in secrets {
            contents.add_secret(objects, target, secret);
        }
        for config_map in sources(volume).filter_map(|source| source.get("configMap")) {
            contents.is_open |= !contents.add_items(config_map);
        }
        contents.is_placeholder &= contents.secrets.len() == 1 && contents.files.is_empty();
        if volume.text("/csi/driver") == CERT_MANAGER_DRIVER {
            let attributes = volume.at("/csi/volumeAttributes");
            let attribute = |name| attributes[format!("{CERT_MANAGER_DRIVER}/{name}")].as_str();
            let (certificate, key) = KEY_NAMES[0];
            for (key, name) in [(certificate, "certificate-file"), (key, "privatekey-file")] {
                let path = attribute(name).unwrap_or(key);
                let mode = None;
                contents.files.push(File { path, key, mode });
            }
        }
        contents
    }

    fn add_items(&mut self, source: &'a Value) -> bool {
        let items = source.list("/items");
        self.files.extend(items.iter().map(|item| File {
            path: item.text("/path"),
            key: item.text("/key"),
            mode: item["mode"].as_u64(),
        }));
        !items.is_empty()
    }

    fn add_secret(&mut self, objects: Objects<'a>, target: &Workload, source: &'a Value) {
        let name = secret_name(source);
        let (mut keys, mut exists, mut is_issued) = (Vec::new(), false, false);
        for (_, object) in objects.under([Key::Secret(name.into())], &target.namespace) {
            match object.kind() {
                "Secret" => {
                    let fields = ["data", "stringData"].map(|field| object[field].as_object());
                    let entries = fields.into_iter().flatten().flatten();
                    keys.extend(entries.map(|(key, _)| key.as_str()));
                    exists = true;
                    is_issued |= object["type"] == "kubernetes.io/tls";
                }
                "Certificate" => {
                    is_issued = true;
                    self.is_for_service = names_service(object.list("/spec/dnsNames"), target);
                }
                // OpenShift issues a certificate for a Service that asks for one.
                "Service" => {
                    is_issued = true;
                    self.is_for_service = Some(object.name() == target.service_name);
                }
                _ => {}
            }
        }
        if is_issued {
            keys.extend(<[&str; 2]>::from(KEY_NAMES[0]));
        }
        keys.sort_unstable();
        keys.dedup();
        self.secrets.push(name);
        self.may_be_absent &= source["optional"] == true && !exists && !is_issued;
        self.is_placeholder = exists && keys.is_empty();
        if !self.add_items(source) {
            self.is_open |= !exists || pair_among(&keys).is_none();
            self.files.extend(keys.into_iter().map(|key| File {
                path: key,
                key,
                mode: None,
            }));
        }
    }

    pub fn paths(&self) -> Vec<&'a str> {
        self.files.iter().map(|file| file.path).collect()
    }

    /// The paths of the certificate and its key, among the files that lie in these parts of the volume.
    pub fn pair(&self, parts: &[String]) -> Option<(String, String)> {
        let is_within = |file: &&File<'_>| {
            let path = Path::new(file.path);
            parts.iter().any(|part| path.starts_with(part))
        };
        let files: Vec<&File<'_>> = self.files.iter().filter(is_within).collect();
        let by = |name: fn(&File<'a>) -> &'a str| {
            let names: Vec<&str> = files.iter().map(|file| name(file)).collect();
            // Two projected Secrets may both have a `tls.crt`.
            let path = |wanted| {
                let mut fitting = files.iter().filter(|file| name(file) == wanted);
                let path = fitting.next()?.path;
                fitting
                    .all(|file| file.path == path)
                    .then(|| path.to_owned())
            };
            let (certificate, key) = pair_among(&names)?;
            path(certificate).zip(path(key))
        };
        by(|file| file.path).or_else(|| by(|file| file.key))
    }

    pub fn mode(&self, path: &str) -> Option<u64> {
        let file = self.files.iter().find(|file| file.path == path);
        file.and_then(|file| file.mode).or(self.default_mode)
    }
}

/// The apiserver verifies the name `SERVICE.NAMESPACE.svc`.
fn names_service(names: &[Value], target: &Workload) -> Option<bool> {
    let hosts = || {
        names
            .iter()
            .filter_map(|name| name.text("").split('.').next())
    };
    let is_known = !names.is_empty() && !target.service_name.is_empty();
    // Kustomize and Helm users leave words to be filled in, such as `SERVICE_NAME` and `$(NAME)`.
    let is_literal = |host: &str| !host.contains(['$', '_', '*']);
    let has_service = hosts().any(|host| host == target.service_name);
    (is_known && (has_service || hosts().all(is_literal))).then_some(has_service)
}
