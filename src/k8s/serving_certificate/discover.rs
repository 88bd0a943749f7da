//! Finding the webhook's own certificate, so that `caBundle` and whatever manages it are left alone.
//!
//! A sidecar that waits for the wrong file serves no call, and under `failurePolicy: Ignore` nobody is told.
//! So the volume and the files' names each need evidence, and without it the user is asked.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::Source;
use super::names::{
    KEY_NAMES, has_any, is_for_something_else, is_for_tls, is_for_webhook, pair_among,
};
use super::settings::{Files, Setting, Settings};
use super::volume::{self, Contents};
use crate::k8s::ObjectName;
use crate::k8s::workload::{Workload, is_in};
use crate::util::json::Fields;

const OVERRIDE: &str =
    "name it with --tls-volume NAME and --tls-keys CERT,KEY, or with --tls-secret NAME";

/// Where these read `tls.crt` and `tls.key`, unless they are told otherwise.
const CONTROLLER_RUNTIME_FOLDER: &str = "/tmp/k8s-webhook-server/serving-certs";
const GATEKEEPER_FOLDER: &str = "/certs";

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
    objects: &'a [Value],
    target: &'a Workload,
    settings: Settings,
}

pub fn find(objects: &[Value], target: &Workload, hints: &Hints) -> Result<Source> {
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

    /// The volume that holds a path of the container's, and the path within it.
    fn locate(&self, path: &Path) -> Result<(String, String)> {
        let path = Path::new(self.target.container.text("/workingDir")).join(path);
        let holding = self
            .mounts()
            .filter_map(|mount| Some((mount, path.strip_prefix(mount.text("/mountPath")).ok()?)));
        let innermost = holding.min_by_key(|(_, rest)| rest.components().count());
        let within = innermost.map(|(mount, rest)| Path::new(&self.sub_path(mount)).join(rest));
        let within: PathBuf = within
            .unwrap_or_else(|| path.clone())
            .components()
            .collect();
        let (path, within) = (path.display(), within.display().to_string());
        if within.contains('$') {
            bail!("the certificate's path {within} is set at run time");
        }
        let (mount, _) = innermost
            .filter(|_| !within.contains(".."))
            .with_context(|| {
                format!("the certificate's path {path} is in no volume that a sidecar could share")
            })?;
        Ok((mount.text("/name").into(), within))
    }

    fn at_paths(&self, folder: &str, (certificate, key): (&str, &str)) -> Result<Place> {
        let (volume, certificate) = self.locate(&Path::new(folder).join(certificate))?;
        let (key_volume, key) = self.locate(&Path::new(folder).join(key))?;
        if volume != key_volume {
            bail!(
                "the certificate is in the volume {volume} and its key in {key_volume}, but the sidecar mounts only one"
            );
        }
        let files = Some((certificate, key));
        Ok(Place { volume, files })
    }

    /// The folder that the webhook's program is known to read, if something is mounted for it.
    fn default_folder(&self) -> Option<&'static str> {
        let is_mounted = |folder| {
            let mut mounts = self.mounts();
            mounts.any(|mount| Path::new(mount.text("/mountPath")).starts_with(folder))
        };
        if is_mounted("/tmp/k8s-webhook-server")
            && self.in_folder(CONTROLLER_RUNTIME_FOLDER).is_ok()
        {
            return Some(CONTROLLER_RUNTIME_FOLDER);
        }
        (self.is_gatekeeper() && is_mounted(GATEKEEPER_FOLDER)).then_some(GATEKEEPER_FOLDER)
    }

    fn is_gatekeeper(&self) -> bool {
        self.target
            .words()
            .any(|word| word == "--operation=webhook")
    }

    fn in_folder(&self, folder: &str) -> Result<Place> {
        let is_default =
            Path::new(folder) == Path::new(CONTROLLER_RUNTIME_FOLDER) || self.is_gatekeeper();
        let by_default = self.at_paths(folder, KEY_NAMES[0]);
        let Ok((volume, part)) = self.locate(Path::new(folder)) else {
            // The files may each have a mount of their own.
            return by_default;
        };
        if let Ok(place) = by_default.as_ref()
            && place.volume != volume
        {
            return by_default;
        }
        let contents = self.contents(&volume);
        let files = contents.pair(&[part]);
        if self.settings.lone_file().is_some() {
            return Ok(Place {
                volume,
                files: None,
            });
        }
        if files.is_none() && is_default && contents.is_open {
            return by_default;
        }
        Ok(Place { volume, files })
    }

    /// The best evidence: the paths that the webhook is given, or that its program has built in.
    fn by_paths(&self) -> Result<Option<Place>> {
        let default = self.default_folder();
        let given = self.settings.folder();
        let (setting, place): (&Setting, _) = match self.settings.files()? {
            Some(Files { certificate, key }) => {
                let folder = given.ok().flatten().map(|folder| folder.value.as_str());
                let folder = folder.or(default).unwrap_or_default();
                // A path that is set at run time may turn out to be absolute.
                let folder = if certificate.value.starts_with('$') {
                    ""
                } else {
                    folder
                };
                (
                    certificate,
                    self.at_paths(folder, (&certificate.value, &key.value))?,
                )
            }
            None => match given? {
                Some(folder) => (folder, self.in_folder(&folder.value)?),
                None => return default.map(|folder| self.in_folder(folder)).transpose(),
            },
        };
        if let Some(usual) = default.and_then(|folder| self.in_folder(folder).ok())
            && usual.volume != place.volume
            && !is_for_webhook(&setting.name)
        {
            bail!(ambiguous(&place.volume, &usual.volume));
        }
        Ok(Some(place))
    }

    /// The pair among the files of a volume that the webhook can see.
    fn in_volume(&self, name: &str) -> Place {
        let mounts = self.mounts().filter(|mount| mount["name"] == name);
        let mut parts: Vec<String> = mounts.map(|mount| self.sub_path(mount)).collect();
        if parts.is_empty() {
            parts.push(String::new());
        }
        // A mount of one file gives that file's name.
        let mounted_singly = pair_among(&parts.iter().map(String::as_str).collect::<Vec<_>>())
            .filter(|(certificate, key)| !certificate.contains('$') && !key.contains('$'))
            .map(|(certificate, key)| (certificate.into(), key.into()));
        Place {
            volume: name.into(),
            files: self.contents(name).pair(&parts).or(mounted_singly),
        }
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

    /// How strongly a mounted volume is tied to the webhook, if it may hold its certificate at all.
    fn tie(&self, mount: &Value, named: Option<&ObjectName>) -> Option<Tie> {
        let name = mount.text("/name");
        let contents = self.contents(name);
        let described = [name, mount.text("/mountPath"), &contents.secrets.join(" ")].join(" ");
        if named.is_some_and(|secret| contents.secrets.contains(&secret.name.as_str())) {
            return Some(Tie::Stated);
        }
        if let Some(is_for_service) = contents.is_for_service {
            return (is_for_service && !has_any(&described, &["metrics"])).then_some(Tie::Stated);
        }
        let volume = volume::named(self.target, name)?;
        let tie = if is_for_webhook(&described) {
            Tie::ByName
        } else {
            Tie::Mounted
        };
        let may_hold_keys = !contents.secrets.is_empty()
            || volume["csi"].is_object()
            || (volume["emptyDir"].is_object() && tie == Tie::ByName);
        let has_room = contents.is_open || contents.paths().len() > 1;
        let sounds_right = may_hold_keys && has_room && is_for_tls(&described);
        let fits = sounds_right || self.in_volume(name).files.is_some();
        (fits && !is_for_something_else(&described)).then_some(tie)
    }

    fn by_mounts(&self) -> Result<Option<Place>> {
        let named = self.settings.secret()?;
        let mut tied: Vec<(Tie, &str)> = self
            .mounts()
            .filter_map(|mount| Some((self.tie(mount, named.as_ref())?, mount.text("/name"))))
            .collect();
        // An optional Secret that nothing makes is for those who bring a certificate of their own.
        let is_spare =
            |(tie, name): &(Tie, &str)| *tie < Tie::Stated && self.contents(name).may_be_absent;
        tied.sort_unstable_by_key(|candidate| (candidate.0, !is_spare(candidate), candidate.1));
        tied.dedup();
        match (&tied[..], named) {
            ([], _) => Ok(None),
            (all, Some(_)) if all.iter().all(is_spare) => Ok(None),
            ([.., best @ (_, name)], _) if is_spare(best) => bail!(
                "the Secret of the volume {name} is optional and was not found, so there may be no certificate to serve \
                 (a webhook that makes one in memory must first be given one in a Secret)"
            ),
            ([.., second, first], _) if first.0 == second.0 && !is_spare(second) => {
                bail!(ambiguous(second.1, first.1))
            }
            ([.., (Tie::Mounted | Tie::ByName, name)], Some(secret)) => {
                bail!(
                    "the volume {name} and the Secret {} could both hold the webhook's certificate",
                    secret.name
                )
            }
            ([.., (_, name)], _) => Ok(Some(self.in_volume(name))),
        }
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

/// From the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tie {
    Mounted,
    /// The volume, its folder or its Secret is called after the webhook.
    ByName,
    /// An argument names its Secret, or its certificate is issued for the webhook's Service.
    Stated,
}

fn ambiguous(one: &str, other: &str) -> String {
    format!("the volumes {one} and {other} could both hold the webhook's certificate")
}
