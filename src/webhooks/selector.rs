//! The names by which users pick webhooks.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use super::{Registration, ServiceReference, WebhookSeries};
use crate::cluster::ObjectName;
use crate::record::WebhookType;
use crate::util::text::some_of;

/// The WEBHOOK argument of a command, which picks one or more webhooks by name:
/// `[mutating/|validating/][CONFIGURATION/]NAME`, a configuration's name, `conversion/CRD`, the name
/// of their Service, or a part of one webhook's name. The first of these that fits wins.
#[derive(Clone, Debug)]
pub struct WebhookSelector {
    text: String,
    webhook_type: Option<WebhookType>,
    configuration: Option<String>,
    name: String,
}

/// What of a webhook a selector names, from the best fit to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NameFit {
    Webhook,
    Configuration,
    Service,
    Part,
}

impl FromStr for WebhookSelector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The name is often pasted from an error, with its quotes.
        let text = text.trim().trim_matches('"');
        let mut webhook_type = None;
        let mut rest = text;
        if let Some((first, after)) = text.split_once('/')
            && let Ok(named) = first.parse()
        {
            webhook_type = Some(named);
            rest = after;
        }
        let (configuration, name) = match rest.split_once('/') {
            Some((configuration, name)) => (Some(configuration.into()), name),
            None => (None, rest),
        };
        if name.is_empty() || name.contains('/') {
            let advice = "give [mutating/|validating/][CONFIGURATION/]NAME, a configuration's \
                          name, [NAMESPACE/]SERVICE, or conversion/CRD";
            return Err(advice.into());
        }
        Ok(Self {
            text: text.into(),
            webhook_type,
            configuration,
            name: name.into(),
        })
    }
}

impl fmt::Display for WebhookSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl WebhookSelector {
    /// The CRD that it names, if it names a conversion webhook.
    pub fn crd(&self) -> Option<&str> {
        match self.webhook_type {
            Some(WebhookType::Conversion) => Some(&self.name),
            _ => None,
        }
    }

    /// Whether it names this webhook, or its whole configuration.
    pub fn names(&self, webhook_type: WebhookType, configuration: &str, name: &str) -> bool {
        let has_name = match &self.configuration {
            Some(wanted) => wanted == configuration && self.name == name,
            None => self.name == name || self.name == configuration,
        };
        has_name && self.allows_type(webhook_type)
    }

    /// Those of these series that it may name. Their configurations and Services are not known.
    pub fn choose_series<'a>(&self, all: &[&'a WebhookSeries]) -> Vec<&'a WebhookSeries> {
        let mut chosen = all.to_vec();
        chosen.retain(|one| self.allows_type(one.webhook_type) && self.is_part_of(&one.name));
        if chosen.iter().any(|one| one.name == self.name) {
            chosen.retain(|one| one.name == self.name);
        }
        chosen
    }

    fn is_part_of(&self, name: &str) -> bool {
        name.to_lowercase().contains(&self.name.to_lowercase())
    }

    /// Whether it is this Service as kubectl, our messages or the apiserver's errors write it.
    fn names_service(&self, reference: &ServiceReference) -> bool {
        let ObjectName { namespace, name } = &reference.service;
        let port = format!(":{}", reference.port);
        let given = self.name.strip_suffix(&port).unwrap_or(&self.name);
        let in_namespace = format!("{name}.{namespace}");
        let is_host = [".svc.cluster.local", ".svc", ""]
            .iter()
            .any(|ending| given.strip_suffix(ending) == Some(&in_namespace));
        match self.configuration.as_deref() {
            None | Some("service" | "svc") => given == name || is_host,
            Some(prefix) => prefix == namespace && given == name,
        }
    }

    /// Whether it is a part of this webhook's name. A CRD's name counts only after `conversion/`.
    fn names_part(&self, webhook: &Registration) -> bool {
        let is_conversion = webhook.webhook_type == WebhookType::Conversion;
        let mut configuration = self.configuration.iter();
        is_conversion == self.crd().is_some()
            && configuration.all(|wanted| *wanted == webhook.configuration)
            && self.is_part_of(&webhook.name)
    }

    fn allows_type(&self, webhook_type: WebhookType) -> bool {
        self.webhook_type
            .is_none_or(|wanted| wanted == webhook_type)
    }

    /// As `choose`, for a command that changes things. It refuses a name that several
    /// configurations use.
    pub fn choose_in_one_configuration(&self, all: &[Registration]) -> Result<Vec<Registration>> {
        let (chosen, fit) = self.best_fit(all)?;
        if chosen.len() > 1 && matches!(fit, NameFit::Webhook | NameFit::Part) {
            Err(self.ambiguous(&chosen))
        } else {
            Ok(chosen)
        }
    }

    /// The webhooks that it names. It is an error if there is none, or if it fits several Services
    /// or is a part of several names.
    pub fn choose(&self, all: &[Registration]) -> Result<Vec<Registration>> {
        Ok(self.best_fit(all)?.0)
    }

    /// Whether any of these fits it, even if ambiguously.
    pub fn fits_any(&self, all: &[Registration]) -> bool {
        all.iter().any(|one| self.fit(one).is_some())
    }

    fn fit(&self, webhook: &Registration) -> Option<NameFit> {
        let is_named = self.names(webhook.webhook_type, &webhook.configuration, &webhook.name);
        if is_named && webhook.name == self.name {
            Some(NameFit::Webhook)
        } else if is_named {
            Some(NameFit::Configuration)
        } else if !self.allows_type(webhook.webhook_type) {
            None
        } else if webhook
            .service()
            .is_some_and(|service| self.names_service(&service))
        {
            Some(NameFit::Service)
        } else {
            self.names_part(webhook).then_some(NameFit::Part)
        }
    }

    fn best_fit(&self, all: &[Registration]) -> Result<(Vec<Registration>, NameFit)> {
        let Some(best) = all.iter().filter_map(|one| self.fit(one)).min() else {
            let mut names: Vec<String> = all.iter().map(ToString::to_string).collect();
            names.sort_by_key(|name| !name.contains(&self.name));
            let known = if names.is_empty() {
                "there are none".into()
            } else {
                format!("there are {}", some_of(&names, 12))
            };
            bail!("no webhook is called {self}; {known}");
        };
        let chosen = all.iter().filter(|one| self.fit(one) == Some(best));
        let chosen: Vec<_> = chosen.cloned().collect();
        let service = |one: &Registration| one.service().map(|reference| reference.service);
        let is_another = |other: &Registration| match best {
            NameFit::Webhook | NameFit::Configuration => false,
            NameFit::Service => service(other) != service(&chosen[0]),
            NameFit::Part => other.name != chosen[0].name,
        };
        if chosen.iter().any(is_another) {
            return Err(self.ambiguous(&chosen));
        }
        Ok((chosen, best))
    }

    /// The one Service port that the chosen webhooks share.
    pub fn one_service(&self, chosen: &[Registration]) -> Result<ServiceReference> {
        let first = chosen.first().and_then(Registration::service);
        if chosen.iter().any(|other| other.service() != first) {
            return Err(self.ambiguous(chosen));
        }
        let url = chosen
            .first()
            .and_then(Registration::url)
            .unwrap_or_default();
        first.with_context(|| {
            format!(
                "{self} is called at the URL {url}, so it has no Service to follow; if its pods \
                 are in this cluster, name their Service with --service NS/NAME"
            )
        })
    }

    /// The error that lists these webhooks, for the user to name one.
    pub fn ambiguous(&self, chosen: &[Registration]) -> anyhow::Error {
        anyhow::anyhow!(
            "{self} fits several webhooks; name one of:{}",
            chosen
                .iter()
                .map(|one| format!("\n  {one}"))
                .collect::<String>()
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::kinds::{MUTATING, VALIDATING};

    #[test]
    fn a_service_or_a_unique_part_names_a_webhook_unless_a_name_fits_exactly() {
        let configurations = [
            (MUTATING, "one", "mpod.kb.io", "shop/hooks"),
            (VALIDATING, "two", "vpod.kb.io", "shop/hooks"),
            (VALIDATING, "three", "pod.kb.io", "shop/policy"),
            (VALIDATING, "four", "hooks.example.com", "bank/policy"),
            (MUTATING, "five", "hooks.example.com", "bank/one"),
        ]
        .map(|(kind, configuration, name, service)| {
            let (namespace, service) = service.split_once('/').unwrap();
            let service = json!({"namespace": namespace, "name": service});
            let entry = json!({"name": name, "clientConfig": {"service": service}});
            kind.with_type_meta(json!({"metadata": {"name": configuration}, "webhooks": [entry]}))
        });
        let all = Registration::in_manifests(&configurations);
        for (texts, expected, may_change) in [
            ("pod.kb.io shop/policy policy.shop.svc:443", "three", true),
            ("vpod VPod two/pod validating/hooks", "two", true),
            (
                "hooks svc/hooks hooks.shop hooks.shop.svc.cluster.local",
                "one two",
                true,
            ),
            ("one mutating/pod", "one", true),
            ("service/one mutating/example", "five", true),
            ("example", "four five", false),
            (
                "pod policy bank/hooks hooks.shop.svc:1 conversion/pod",
                "",
                false,
            ),
        ] {
            for text in texts.split(' ') {
                let selector: WebhookSelector = text.parse().unwrap();
                let chosen = selector.choose(&all).unwrap_or_default();
                let names: Vec<_> = chosen.iter().map(|one| &*one.configuration).collect();
                assert_eq!(names.join(" "), expected, "{text}");
                assert_eq!(
                    selector.choose_in_one_configuration(&all).is_ok(),
                    may_change,
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn a_webhooks_name_wins_over_a_configurations_and_prefixes_narrow_it() {
        let configurations = [
            (MUTATING, "policy", ["a", "b"]),
            (VALIDATING, "policy", ["a", "c"]),
            (VALIDATING, "b", ["d", "e"]),
        ]
        .map(|(kind, name, webhooks)| {
            let entries = webhooks.map(|name| json!({"name": name}));
            kind.with_type_meta(json!({"metadata": {"name": name}, "webhooks": entries}))
        });
        let all = Registration::in_manifests(&configurations);
        for (text, expected, is_in_one_configuration) in [
            ("a", "mutating/policy/a validating/policy/a", false),
            ("validating/a", "validating/policy/a", true),
            ("\"policy/c\"", "validating/policy/c", true),
            ("b", "mutating/policy/b", true),
            ("validating/b", "validating/b/d validating/b/e", true),
            ("b/a", "", false),
        ] {
            let selector: WebhookSelector = text.parse().unwrap();
            let chosen = selector.choose(&all).unwrap_or_default();
            let names: Vec<_> = chosen.iter().map(ToString::to_string).collect();
            assert_eq!(names.join(" "), expected, "{text}");
            let for_a_change = selector.choose_in_one_configuration(&all);
            assert_eq!(for_a_change.is_ok(), is_in_one_configuration, "{text}");
        }
    }
}
