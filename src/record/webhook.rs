//! What the proxy is told of a webhook, since a call does not say.

use std::str::FromStr;

use super::{FailurePolicy, WebhookType};

/// The value of one `--webhook` flag: a webhook's name, path, type and failure policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WebhookFlag {
    pub name: Option<String>,
    pub configuration: Option<String>,
    /// Its path. `None` stands for every path that no other webhook claims.
    pub path: Option<String>,
    pub webhook_type: Option<WebhookType>,
    pub policy: Option<FailurePolicy>,
}

impl FromStr for WebhookFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str =
            "write name=N,path=P,type=mutating|validating,failure-policy=Fail|Ignore";
        let mut webhook = Self::default();
        for field in text
            .split(',')
            .map(str::trim)
            .filter(|field| !field.is_empty())
        {
            let (key, value) = field
                .split_once('=')
                .map_or(("name", field), |(key, value)| (key.trim(), value.trim()));
            let in_field = |why: String| format!("the {key} {why}");
            let repeated = match key {
                "path" if !value.is_empty() && !value.starts_with('/') => {
                    return Err(format!("the path {value:?} must start with a slash"));
                }
                "path" => webhook.path.replace(value.to_owned()).is_some(),
                _ if value.is_empty() => return Err(format!("{key} has no value; {FORM}")),
                "name" => webhook.name.replace(value.to_owned()).is_some(),
                "configuration" => webhook.configuration.replace(value.to_owned()).is_some(),
                "type" => {
                    let webhook_type = value.parse().map_err(in_field)?;
                    webhook.webhook_type.replace(webhook_type).is_some()
                }
                "failure-policy" => {
                    let policy = value.parse().map_err(in_field)?;
                    webhook.policy.replace(policy).is_some()
                }
                _ => return Err(format!("{key:?} is not a known key; {FORM}")),
            };
            if repeated {
                return Err(format!(
                    "{key} is given twice; {FORM}, with one --webhook for each webhook and path"
                ));
            }
        }
        Ok(webhook)
    }
}

impl std::fmt::Display for WebhookFlag {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let fields = [
            ("name", self.name.as_deref()),
            ("path", self.path.as_deref()),
            ("type", self.webhook_type.map(WebhookType::as_str)),
            ("failure-policy", self.policy.map(FailurePolicy::as_str)),
            ("configuration", self.configuration.as_deref()),
        ];
        let given: Vec<_> = fields
            .into_iter()
            .filter_map(|(key, value)| Some(format!("{key}={}", value?)))
            .collect();
        f.write_str(&given.join(","))
    }
}
