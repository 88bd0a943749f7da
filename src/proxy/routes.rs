//! Which webhook a path belongs to. A call does not say, so the user does.

use std::collections::HashMap;
use std::sync::Arc;

use crate::record::{FailurePolicy, Webhook, WebhookType};

/// What all the webhooks on one path have in common.
#[derive(Debug, Default, PartialEq)]
pub struct Route {
    /// The configured path, if the route has one.
    pub path: Option<Arc<str>>,
    pub webhook: Option<String>,
    pub configuration: Option<String>,
    pub webhook_type: Option<WebhookType>,
    pub policy: Option<FailurePolicy>,
    /// Mutating and validating webhooks share the path, so a patch may or may not be legal.
    pub mixed_types: bool,
}

impl Route {
    fn shared_by(webhooks: &[&Webhook], path: Option<&str>) -> Arc<Self> {
        fn agreed<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
            let first = values.next()?;
            if values.all(|value| value == first) {
                first
            } else {
                None
            }
        }
        let joined = |field: fn(&Webhook) -> &Option<String>| {
            let names: std::collections::BTreeSet<&str> = webhooks
                .iter()
                .filter_map(|webhook| field(webhook).as_deref())
                .collect();
            Some(Vec::from_iter(names).join(",")).filter(|names| !names.is_empty())
        };
        let webhook_type = agreed(webhooks.iter().map(|webhook| webhook.webhook_type));
        Arc::new(Self {
            path: path.map(|path| if path.is_empty() { "/" } else { path }.into()),
            webhook: joined(|webhook| &webhook.name),
            configuration: joined(|webhook| &webhook.configuration),
            policy: agreed(webhooks.iter().map(|webhook| webhook.policy)),
            mixed_types: webhook_type.is_none()
                && webhooks
                    .iter()
                    .any(|webhook| webhook.webhook_type == Some(WebhookType::Validating)),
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
            let sharing: Vec<_> = webhooks
                .iter()
                .filter(|webhook| webhook.path.as_deref().map(key) == path)
                .collect();
            Route::shared_by(&sharing, path)
        };
        let paths = webhooks
            .iter()
            .filter_map(|webhook| webhook.path.as_deref().map(key));
        Self {
            by_path: paths
                .map(|path| (path.to_owned(), on(Some(path))))
                .collect(),
            fallback: on(None),
            any: Route::shared_by(&Vec::from_iter(webhooks), None),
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
