//! The names by which users pick webhooks.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use super::{Registration, ServiceReference, WebhookSeries};
use crate::record::WebhookType;
use crate::util::text::some_of;

/// The WEBHOOK argument of a command, which picks one or more webhooks by name:
/// `[mutating/|validating/][CONFIGURATION/]NAME`, a configuration's name, or `conversion/CRD`.
#[derive(Clone, Debug)]
pub struct WebhookSelector {
    text: String,
    webhook_type: Option<WebhookType>,
    configuration: Option<String>,
    name: String,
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
                          name, or conversion/CRD";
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

    /// Whether it may name the webhook of this series, whose configuration is not known.
    pub fn may_name(&self, series: &WebhookSeries) -> bool {
        self.name == series.name && self.allows_type(series.webhook_type)
    }

    fn allows_type(&self, webhook_type: WebhookType) -> bool {
        self.webhook_type
            .is_none_or(|wanted| wanted == webhook_type)
    }

    /// As `choose`, for a command that changes things. It refuses a name that several
    /// configurations use.
    pub fn choose_in_one_configuration(&self, all: &[Registration]) -> Result<Vec<Registration>> {
        let chosen = self.choose(all)?;
        if chosen.len() > 1 && chosen[0].name == self.name {
            Err(self.ambiguous(&chosen))
        } else {
            Ok(chosen)
        }
    }

    /// The webhooks that it names, or an error if there is none. A webhook's own name wins over a
    /// configuration of the same name.
    pub fn choose(&self, all: &[Registration]) -> Result<Vec<Registration>> {
        let mut chosen: Vec<_> = all
            .iter()
            .filter(|one| self.names(one.webhook_type, &one.configuration, &one.name))
            .cloned()
            .collect();
        if chosen.iter().any(|one| one.name == self.name) {
            chosen.retain(|one| one.name == self.name);
        }
        if chosen.is_empty() {
            let mut names: Vec<String> = all.iter().map(ToString::to_string).collect();
            names.sort_by_key(|name| !name.contains(&self.name));
            let known = if names.is_empty() {
                "there are none".into()
            } else {
                format!("there are {}", some_of(&names, 12))
            };
            bail!("no webhook is called {self}; {known}");
        }
        Ok(chosen)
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
