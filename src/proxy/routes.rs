//! Which webhook a path belongs to. A call does not say, so the user does.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use crate::record::{FailurePolicy, WebhookType};

/// One `--webhook` flag.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Webhook {
    pub name: Option<String>,
    pub configuration: Option<String>,
    /// `None` stands for every path that no other webhook claims.
    pub path: Option<String>,
    pub webhook_type: Option<WebhookType>,
    pub policy: Option<FailurePolicy>,
}

impl FromStr for Webhook {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "write name=N,path=P,type=mutating|validating,failure-policy=Fail|Ignore";
        let mut webhook = Self::default();
        for field in text.split(',').map(str::trim).filter(|field| !field.is_empty()) {
            let (key, value) = field.split_once('=').map_or(("name", field), |(key, value)| (key.trim(), value.trim()));
            let repeated = match key {
                "path" if !value.is_empty() && !value.starts_with('/') => {
                    return Err(format!("the path {value:?} must start with a slash"));
                }
                "path" => webhook.path.replace(value.to_owned()).is_some(),
                _ if value.is_empty() => return Err(format!("{key} has no value; {FORM}")),
                "name" => webhook.name.replace(value.to_owned()).is_some(),
                "configuration" => webhook.configuration.replace(value.to_owned()).is_some(),
                "type" => {
                    webhook.webhook_type.replace(value.parse().map_err(|why| format!("the type {why}"))?).is_some()
                }
                "failure-policy" => {
                    webhook.policy.replace(value.parse().map_err(|why| format!("the failure-policy {why}"))?).is_some()
                }
                _ => return Err(format!("{key:?} is not a known key; {FORM}")),
            };
            if repeated {
                return Err(format!("{key} is given twice; {FORM}, with one --webhook for each webhook and path"));
            }
        }
        Ok(webhook)
    }
}

impl std::fmt::Display for Webhook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let fields = [
            ("name", self.name.as_deref()),
            ("path", self.path.as_deref()),
            ("type", self.webhook_type.map(WebhookType::as_str)),
            ("failure-policy", self.policy.map(FailurePolicy::as_str)),
            ("configuration", self.configuration.as_deref()),
        ];
        let given: Vec<_> = fields.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", value?))).collect();
        f.write_str(&given.join(","))
    }
}

/// What all the webhooks on one path have in common.
#[derive(Debug, Default, PartialEq)]
pub struct Route {
    pub webhook: Option<String>,
    pub configuration: Option<String>,
    pub webhook_type: Option<WebhookType>,
    pub policy: Option<FailurePolicy>,
    /// Mutating and validating webhooks share the path, so a patch may or may not be legal.
    pub mixed_types: bool,
}

impl Route {
    fn shared_by(webhooks: &[&Webhook]) -> Arc<Self> {
        fn agreed<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
            let first = values.next()?;
            if values.all(|value| value == first) { first } else { None }
        }
        let joined = |field: fn(&Webhook) -> &Option<String>| {
            let names: std::collections::BTreeSet<&str> =
                webhooks.iter().filter_map(|webhook| field(webhook).as_deref()).collect();
            Some(Vec::from_iter(names).join(",")).filter(|names| !names.is_empty())
        };
        let webhook_type = agreed(webhooks.iter().map(|webhook| webhook.webhook_type));
        Arc::new(Self {
            webhook: joined(|webhook| &webhook.name),
            configuration: joined(|webhook| &webhook.configuration),
            policy: agreed(webhooks.iter().map(|webhook| webhook.policy)),
            mixed_types: webhook_type.is_none()
                && webhooks.iter().any(|webhook| webhook.webhook_type == Some(WebhookType::Validating)),
            webhook_type,
        })
    }
}

pub struct Routes {
    by_path: HashMap<String, Arc<Route>>,
    pub(super) fallback: Arc<Route>,
    /// For a connection that fails before it names a path.
    pub(super) any: Arc<Route>,
}

impl Routes {
    pub fn new(webhooks: &[Webhook]) -> Self {
        let on = |path: Option<&str>| {
            let sharing: Vec<_> = webhooks.iter().filter(|webhook| webhook.path.as_deref().map(key) == path).collect();
            Route::shared_by(&sharing)
        };
        let paths = webhooks.iter().filter_map(|webhook| webhook.path.as_deref().map(key));
        Self {
            by_path: paths.map(|path| (path.to_owned(), on(Some(path)))).collect(),
            fallback: on(None),
            any: Route::shared_by(&Vec::from_iter(webhooks)),
        }
    }

    pub(super) fn find(&self, path: &str) -> Option<&Arc<Route>> {
        self.by_path.get(key(path))
    }
}

/// The apiserver drops a trailing slash from the configured path.
fn key(path: &str) -> &str {
    path.trim_end_matches('/')
}
