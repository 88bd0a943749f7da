//! What the webhook's flags and variables say about its certificate.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::Value;

use super::names::{has_any, is_for_something_else, is_for_tls, is_for_webhook};
use crate::cluster::ObjectName;
use crate::util::json::Fields;
use crate::webhooks::workload::{Objects, Workload};

/// Go and OpenSSL read the authorities that they trust from these.
const TRUST_STORE: [&str; 2] = ["SSL_CERT_FILE", "SSL_CERT_DIR"];
const EXTENSIONS: [&str; 5] = [".crt", ".cert", ".cer", ".pem", ".key"];
const FOLDER_ENDINGS: [&str; 5] = ["dir", "directory", "folder", "path", "location"];

/// A flag or a variable. A `$` is left in its value only where that is set at run time.
pub struct Setting {
    pub name: String,
    pub value: String,
}

impl Setting {
    fn ends_with(&self, endings: &[&str]) -> bool {
        let name = self.name.to_ascii_lowercase();
        endings.iter().any(|ending| name.ends_with(ending))
    }

    fn has_extension(&self) -> bool {
        EXTENSIONS.iter().any(|ending| self.value.ends_with(ending))
    }

    fn is_file(&self) -> bool {
        let is_path = self.value.starts_with(['/', '$']) || self.value.starts_with("./");
        let is_bare = matches!(self.value.as_str(), "cert" | "key");
        let fits = self.ends_with(&["cert", "certs", "certificate", "crt", "key", "file", "path"]);
        (self.has_extension() || is_bare || (is_path && fits)) && !has_any(&self.name, &["secret"])
    }

    fn is_key_file(&self) -> bool {
        self.is_file() && has_any(&self.name, &["key"])
    }

    fn is_certificate_file(&self) -> bool {
        self.is_file() && has_any(&self.name, &["cert", "crt"]) && !self.is_key_file()
    }

    fn is_folder(&self) -> bool {
        let is_path = self.value.contains(['/', '$']) && !self.has_extension();
        let fits = self.ends_with(&FOLDER_ENDINGS) || self.ends_with(&["certs"]);
        is_path && fits && is_for_tls(&self.name) && !has_any(&self.name, &["key"])
    }
}

/// The two files that the webhook is told to serve.
pub struct Files<'a> {
    pub certificate: &'a Setting,
    pub key: &'a Setting,
}

pub struct Settings {
    all: Vec<Setting>,
    variables: BTreeMap<String, String>,
}

impl Settings {
    pub fn of(objects: Objects<'_>, target: &Workload) -> Self {
        let variables = variables(objects, target);
        let words: Vec<&str> = target.words().flat_map(str::split_whitespace).collect();
        let flags = words.iter().enumerate().filter_map(|(index, word)| {
            let separate = || Some((*word, *words.get(index + 1)?));
            let (name, value) = word.split_once('=').or_else(separate)?;
            let value = expand(value.trim_matches(['"', '\'', ';']), &variables);
            (name.starts_with('-') && !value.starts_with('-')).then(|| (name.to_owned(), value))
        });
        let unknown = target.container.list("/env").iter().filter_map(|variable| {
            let name = variable.text("/name");
            let is_place = has_any(name, &["_file", "_path", "_dir"]);
            is_place.then(|| (name.to_owned(), format!("$({name})")))
        });
        // Of two settings with one name, the later holds.
        let by_name: BTreeMap<_, _> = unknown.chain(variables.clone()).chain(flags).collect();
        let all = by_name
            .into_iter()
            .filter(|(name, _)| !TRUST_STORE.contains(&name.as_str()))
            .map(|(name, value)| Setting { name, value })
            .collect();
        Self { all, variables }
    }

    pub fn expand(&self, text: &str) -> String {
        expand(text, &self.variables)
    }

    pub fn find(&self, part: &str) -> Option<&Setting> {
        let mut all = self.all.iter();
        all.find(|setting| has_any(&setting.name, &[part]))
    }

    fn own(&self) -> impl Iterator<Item = &Setting> {
        let all = self.all.iter();
        all.filter(|setting| !is_for_something_else(&setting.name))
    }

    /// The one setting that fits. Those that name the webhook come before the rest.
    fn only(&self, fits: impl Fn(&Setting) -> bool) -> Result<Option<&Setting>> {
        let mut fitting: Vec<&Setting> = self.own().filter(|setting| fits(setting)).collect();
        if fitting.iter().any(|setting| is_for_webhook(&setting.name)) {
            fitting.retain(|setting| is_for_webhook(&setting.name));
        }
        fitting.dedup_by_key(|setting| setting.value.clone());
        if let [first, second, ..] = fitting[..] {
            bail!(
                "{} and {} could both name the webhook's certificate",
                first.name,
                second.name
            );
        }
        Ok(fitting.pop())
    }

    /// Of several keys, a certificate's own lies beside it, and has the most similar flag.
    fn key_of(&self, certificate: &Setting) -> Option<&Setting> {
        let folder = |setting: &Setting| Path::new(&setting.value).parent().map(PathBuf::from);
        let likeness = |key: &Setting| {
            let letters = key.name.chars().zip(certificate.name.chars());
            let shared = letters.take_while(|(one, other)| one == other).count();
            (folder(key) == folder(certificate), shared)
        };
        let keys = self.own().filter(|key| key.is_key_file());
        keys.filter(|key| likeness(key) > (false, "--".len()))
            .max_by_key(|key| likeness(key))
    }

    pub fn files(&self) -> Result<Option<Files<'_>>> {
        let is_paired = |setting: &Setting| {
            setting.is_certificate_file()
                && self.key_of(setting).is_some_and(|key| {
                    // `--cert-path` beside a bare `--cert-key` is a folder.
                    !setting.is_folder() || key.value.contains(['/', '$'])
                })
        };
        Ok(self.only(is_paired)?.and_then(|certificate| {
            let key = self.key_of(certificate)?;
            Some(Files { certificate, key })
        }))
    }

    /// A file that is named without the other, whose name the program knows by heart.
    pub fn lone_file(&self) -> Option<&Setting> {
        self.own().find(|setting| {
            let is_tls_key = setting.is_key_file() && is_for_tls(&setting.name);
            (setting.is_certificate_file() || is_tls_key) && setting.has_extension()
        })
    }

    pub fn folder(&self) -> Result<Option<&Setting>> {
        self.only(Setting::is_folder)
    }

    /// The Secret that the webhook is told to read, or to fill.
    pub fn secret(&self) -> Result<Option<ObjectName>> {
        let names_secret = |Setting { name, value }: &Setting| {
            let is_certificate = is_for_tls(name) || (is_for_webhook(name) && is_for_tls(value));
            let is_name = !matches!(value.as_str(), "" | "true" | "false") && !value.contains('$');
            let is_about_it = has_any(name, &["namespace", "key", "label", "annotation"]);
            has_any(name, &["secret"]) && is_certificate && is_name && !is_about_it
        };
        let Some(setting) = self.only(names_secret)? else {
            return Ok(None);
        };
        let Ok(mut secret) = setting.value.parse::<ObjectName>() else {
            return Ok(None);
        };
        let stem = setting.name.to_ascii_lowercase();
        let stem = stem.trim_end_matches("name");
        let namespace = self
            .own()
            .find(|other| has_any(&other.name, &[stem]) && other.ends_with(&["namespace"]));
        if let Some(namespace) = namespace.filter(|_| secret.namespace.is_empty()) {
            if namespace.value.contains('$') {
                bail!("{} is set at run time", namespace.name);
            }
            secret.namespace.clone_from(&namespace.value);
        }
        Ok(Some(secret))
    }
}

/// The container's variables, as far as the objects give their values.
fn variables(objects: Objects<'_>, target: &Workload) -> BTreeMap<String, String> {
    let config_map = |reference: &Value| {
        let name = reference["name"].as_str()?;
        let (_, found) = objects.named("ConfigMap", name, &target.namespace).next()?;
        found["data"].as_object()
    };
    let mut known = BTreeMap::new();
    for source in target.container.list("/envFrom") {
        for (name, value) in config_map(&source["configMapRef"]).into_iter().flatten() {
            let name = format!("{}{name}", source.text("/prefix"));
            known.insert(name, value.text("").to_owned());
        }
    }
    for variable in target.container.list("/env") {
        let reference = variable.at("/valueFrom/configMapKeyRef");
        let value = if variable["valueFrom"].is_null() {
            Some(expand(variable.text("/value"), &known))
        } else if variable.text("/valueFrom/fieldRef/fieldPath") == "metadata.namespace" {
            Some(target.namespace.clone())
        } else {
            let entry = config_map(reference).and_then(|data| data.get(reference.text("/key")));
            entry.map(|value| value.text("").to_owned())
        };
        let name = variable.text("/name").to_owned();
        match value {
            Some(value) => known.insert(name, value),
            None => known.remove(&name),
        };
    }
    known
}

/// Fills in the kubelet's `$(NAME)`, and the `${NAME}` of a shell that starts the webhook.
fn expand(text: &str, variables: &BTreeMap<String, String>) -> String {
    variables.iter().fold(text.into(), |text, (name, value)| {
        text.replace(&format!("$({name})"), value)
            .replace(&format!("${{{name}}}"), value)
    })
}
