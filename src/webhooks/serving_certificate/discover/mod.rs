//! Finding the webhook's own certificate, so that `caBundle` and whatever manages it are left alone.
//!
//! A sidecar that waits for the wrong file serves no call, and under `failurePolicy: Ignore` nobody is told.
//! So the volume and the files' names each need evidence, and without it the user is asked.

mod mounts;
mod paths;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::Source;
use super::names::{is_for_tls, is_for_webhook};
use super::settings::{Setting, Settings};
use super::volume::{self, Contents};
use crate::cluster::ObjectName;
use crate::util::json::Fields;
use crate::webhooks::workload::{Objects, Workload, is_in};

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

/// A volume that holds the certificate.
struct Place {
    volume: String,
    /// The paths of the certificate and its key in it, if they are known.
    files: Option<(String, String)>,
}

struct Search<'a> {
    objects: Objects<'a>,
    target: &'a Workload,
    settings: Settings,
}

pub fn find(objects: Objects<'_>, target: &Workload, hints: &Hints) -> Result<Source> {
    if let Some(secret) = &hints.secret {
        return Source::secret(target, secret);
    }
    let search = Search {
        objects,
        target,
        settings: Settings::of(objects, target),
    };
    let title = target.object.title();
    let undecided = |why| anyhow!("in {title}, {why}; {OVERRIDE}");
    let place = match &hints.volume {
        Some(name) => search.in_named_volume(name)?,
        None => match search.anywhere().map_err(undecided)? {
            Some(place) => place,
            None => return search.unmounted(search.settings.secret().map_err(undecided)?),
        },
    };
    let name = place.volume;
    let contents = search.contents(&name);
    let Some((certificate, key)) = hints.keys.clone().or(place.files) else {
        // A sidecar that watches the Secret finds the pair in it once it is filled.
        if let ([secret], true) = (&contents.secrets[..], contents.is_placeholder) {
            let secret = ObjectName {
                namespace: String::new(),
                name: (*secret).into(),
            };
            return Source::secret(target, &secret);
        }
        bail!(
            "nothing here says which files in the volume {name} of {title} are the webhook's certificate and key{}; \
             name them with --tls-keys CERT,KEY, and another volume with --tls-volume NAME, or use --tls-secret NAME",
            where_to_look(&contents)
        );
    };
    for file in [&certificate, &key] {
        require_readable(target, &name, &contents, file)?;
    }
    Ok(Source::Volume {
        name,
        certificate,
        key,
    })
}

fn where_to_look(contents: &Contents<'_>) -> String {
    match (&contents.paths()[..], &contents.secrets[..]) {
        ([], [secret]) => format!(" (`kubectl describe secret {secret}` lists them)"),
        ([], _) => String::new(),
        (paths, _) => format!(" (it has {})", paths.join(", ")),
    }
}

fn require_readable(
    target: &Workload,
    name: &str,
    contents: &Contents<'_>,
    file: &str,
) -> Result<()> {
    if !contents.is_open && !contents.paths().contains(&file) {
        bail!(
            "the volume {name} has no file {file}{}; name the certificate and its key with --tls-keys CERT,KEY",
            where_to_look(contents)
        );
    }
    let has_group = !target.pod().at("/securityContext/fsGroup").is_null();
    if let Some(mode) = contents
        .mode(file)
        .filter(|mode| mode & 0o004 == 0 && !has_group)
    {
        bail!(
            "the volume {name} has the mode {mode:04o}, so the sidecar, which is not root, could not read it; set the pod's fsGroup, or use --tls-secret NAME"
        );
    }
    Ok(())
}

impl Search<'_> {
    fn contents(&self, name: &str) -> Contents<'_> {
        let volume = volume::named(self.target, name).unwrap_or(&Value::Null);
        Contents::of(self.objects, self.target, volume)
    }

    fn mounts(&self) -> impl Iterator<Item = &Value> {
        self.target.container.list("/volumeMounts").iter()
    }

    fn sub_path(&self, mount: &Value) -> String {
        match mount["subPathExpr"].as_str() {
            Some(expression) => self.settings.expand(expression),
            None => mount.text("/subPath").into(),
        }
    }

    /// A webhook that is told one file's name serves no pair that lacks it.
    fn unless_contradicted(&self, mut place: Place) -> Place {
        if let Some(setting) = self.settings.lone_file() {
            let is_it =
                |file: &str| Path::new(file).file_name() == Path::new(&setting.value).file_name();
            let agrees = place
                .files
                .as_ref()
                .is_some_and(|(certificate, key)| is_it(certificate) || is_it(key));
            place.files = place.files.filter(|_| agrees);
        }
        place
    }

    fn in_named_volume(&self, name: &str) -> Result<Place> {
        volume::named(self.target, name).with_context(|| {
            let title = self.target.object.title();
            format!("--tls-volume {name}: {title} has no such volume")
        })?;
        let by_paths = self.by_paths().ok().flatten();
        Ok(by_paths
            .filter(|place| place.volume == name)
            .unwrap_or_else(|| self.in_volume(name)))
    }

    fn anywhere(&self) -> Result<Option<Place>> {
        match self.by_paths() {
            Ok(Some(place)) => Ok(Some(place)),
            Ok(None) if self.in_memory().is_some() => Ok(None),
            Ok(None) => self.by_mounts(),
            // A webhook may copy the Secret that it is given to a folder of its own.
            Err(_) if self.has_only_named_secret() => Ok(None),
            Err(why) => Err(why),
        }
    }

    fn has_only_named_secret(&self) -> bool {
        matches!(
            (self.settings.secret(), self.by_mounts()),
            (Ok(Some(_)), Ok(None))
        )
    }

    /// The settings with which cert-manager and Vault's injector make a certificate that is stored nowhere.
    fn in_memory(&self) -> Option<&Setting> {
        ["--dynamic-serving-ca-secret-name", "agent_inject_tls_auto"]
            .iter()
            .find_map(|name| self.settings.find(name))
    }

    fn unmounted(&self, named: Option<ObjectName>) -> Result<Source> {
        if let Some(secret) = named {
            return Source::secret(self.target, &secret);
        }
        let title = self.target.object.title();
        if let Some(Setting { name, .. }) = self.in_memory() {
            bail!(
                "{title} makes its serving certificate in memory (it has {name}), so there is none for the sidecar to serve; \
                 configure it with a certificate in a mounted Secret, or use the standalone proxy"
            );
        }
        let likely = self.objects.iter().find(|object| {
            object.kind() == "Secret"
                && is_in(object, &self.target.namespace)
                && is_for_webhook(object.name())
                && is_for_tls(object.name())
        });
        let likely = likely.map(|secret| format!(" (the input has the Secret {})", secret.name()));
        bail!(
            "found no serving certificate in {title}: no mounted Secret looks like one, and no argument names one; if there is one, {OVERRIDE}{}",
            likely.unwrap_or_default()
        )
    }
}

fn ambiguous(one: &str, other: &str) -> String {
    format!("the volumes {one} and {other} could both hold the webhook's certificate")
}
