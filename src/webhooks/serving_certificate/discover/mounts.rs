//! Choosing among the mounted volumes, for a webhook that is given no path.

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Place, Search, ambiguous};
use crate::cluster::ObjectName;
use crate::util::json::Fields;
use crate::webhooks::serving_certificate::names::{
    has_any, is_for_something_else, is_for_tls, is_for_webhook, pair_among,
};
use crate::webhooks::serving_certificate::volume;

/// From the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tie {
    Mounted,
    /// The volume, its folder or its Secret is called after the webhook.
    ByName,
    /// An argument names its Secret, or its certificate is issued for the webhook's Service.
    Stated,
}

impl Search<'_> {
    /// The pair among the files of a volume that the webhook can see.
    pub(super) fn in_volume(&self, name: &str) -> Place {
        let mounts = self.mounts().filter(|mount| mount["name"] == name);
        let mut parts: Vec<String> = mounts.map(|mount| self.sub_path(mount)).collect();
        if parts.is_empty() {
            parts.push(String::new());
        }
        // A mount of one file gives that file's name.
        let mounted_singly = pair_among(&parts.iter().map(String::as_str).collect::<Vec<_>>())
            .filter(|(certificate, key)| !certificate.contains('$') && !key.contains('$'))
            .map(|(certificate, key)| (certificate.into(), key.into()));
        self.unless_contradicted(Place {
            volume: name.into(),
            files: self.contents(name).pair(&parts).or(mounted_singly),
        })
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

    pub(super) fn by_mounts(&self) -> Result<Option<Place>> {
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
}
