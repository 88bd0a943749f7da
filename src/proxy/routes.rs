//! Which webhook a path belongs to. A call does not say, so the user does.

use std::collections::HashMap;
use std::sync::Arc;

use crate::record::{FailurePolicy, WebhookFlag, WebhookType};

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
    fn shared_by(webhooks: &[&WebhookFlag], path: Option<&str>) -> Arc<Self> {
        let each = || webhooks.iter();
        let webhook_type = agreed(each().map(|webhook| webhook.webhook_type));
        let has_validating = each().any(|one| one.webhook_type == Some(WebhookType::Validating));
        Arc::new(Self {
            path: path.map(|path| if path.is_empty() { "/" } else { path }.into()),
            webhook: joined(each().filter_map(|webhook| webhook.name.as_deref())),
            configuration: joined(each().filter_map(|webhook| webhook.configuration.as_deref())),
            policy: agreed(each().map(|webhook| webhook.policy)),
            mixed_types: webhook_type.is_none() && has_validating,
            webhook_type,
        })
    }
}

/// The value that all have, if they have the same.
fn agreed<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = values.next()?;
    if values.all(|value| value == first) {
        first
    } else {
        None
    }
}

/// The distinct names with commas between them, if there are any.
fn joined<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let mut names: Vec<&str> = names.collect();
    if names.is_empty() {
        return None;
    }
    names.sort_unstable();
    names.dedup();
    Some(names.join(","))
}

/// The route of each path that a `--webhook` names.
pub struct Routes {
    by_path: HashMap<String, Arc<Route>>,
    /// The route of every other path.
    pub(super) fallback: Arc<Route>,
    /// What all webhooks have in common, for a connection that fails before it names a path.
    pub(super) any: Arc<Route>,
}

impl Routes {
    pub fn new(webhooks: &[WebhookFlag]) -> Self {
        let on = |path: Option<&str>| {
            let sharing: Vec<_> = webhooks
                .iter()
                .filter(|webhook| webhook.path.as_deref().map(without_trailing_slash) == path)
                .collect();
            Route::shared_by(&sharing, path)
        };
        let paths = webhooks
            .iter()
            .filter_map(|webhook| webhook.path.as_deref().map(without_trailing_slash));
        Self {
            by_path: paths
                .map(|path| (path.to_owned(), on(Some(path))))
                .collect(),
            fallback: on(None),
            any: Route::shared_by(&webhooks.iter().collect::<Vec<_>>(), None),
        }
    }

    pub(super) fn find(&self, path: &str) -> Option<&Arc<Route>> {
        self.by_path.get(without_trailing_slash(path))
    }
}

/// The path by which a route is found. The apiserver drops a trailing slash from the configured
/// one.
fn without_trailing_slash(path: &str) -> &str {
    path.trim_end_matches('/')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_path_has_all_names_and_only_what_its_webhooks_agree_on() {
        let webhooks = [
            "name=b,path=/both/,type=mutating,failure-policy=Fail",
            "name=a,path=/both,type=validating,failure-policy=Fail",
            "name=c,failure-policy=Ignore",
        ];
        let routes = Routes::new(&webhooks.map(|flag| flag.parse().unwrap()));
        let expected = Route {
            path: Some("/both".into()),
            webhook: Some("a,b".into()),
            policy: Some(FailurePolicy::Fail),
            mixed_types: true,
            ..Route::default()
        };
        assert_eq!(**routes.find("/both").unwrap(), expected);
        assert_eq!(routes.find("/other"), None);
        assert_eq!(routes.fallback.webhook.as_deref(), Some("c"));
        assert_eq!(routes.any.policy, None);
    }
}
