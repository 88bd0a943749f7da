//! Following the paths that the webhook reads to a volume.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::{Place, Search, ambiguous};
use crate::util::json::Fields;
use crate::webhooks::serving_certificate::names::{KEY_NAMES, is_for_webhook};
use crate::webhooks::serving_certificate::settings::{Files, Setting};

/// Where these read `tls.crt` and `tls.key`, unless they are told otherwise.
const CONTROLLER_RUNTIME_FOLDER: &str = "/tmp/k8s-webhook-server/serving-certs";
const GATEKEEPER_FOLDER: &str = "/certs";

impl Search<'_> {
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
        if files.is_none() && is_default && contents.is_open {
            return by_default.map(|place| self.unless_contradicted(place));
        }
        Ok(self.unless_contradicted(Place { volume, files }))
    }

    /// The best evidence: the paths that the webhook is given, or that its program has built in.
    pub(super) fn by_paths(&self) -> Result<Option<Place>> {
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
}
