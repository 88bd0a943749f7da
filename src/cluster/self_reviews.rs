//! Asking the apiserver who we are and what we may do.

use std::time::Duration;

use http::{Request, header};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::kinds::Kind;
use super::read::parsed;
use super::write::JSON;
use super::{ApiError, Cluster};
use crate::util::json::Fields;

/// The header that names the user to impersonate.
pub const IMPERSONATE: &str = "impersonate-user";
/// The limit on a review that a command can do without. A dead webhook can hold up a review too.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(2);

impl Cluster {
    async fn self_review(
        &self,
        user: Option<&str>,
        path: &str,
        review: Value,
    ) -> Result<Value, ApiError> {
        let mut request = Request::post(path).header(header::CONTENT_TYPE, JSON);
        if let Some(user) = user {
            request = request.header(IMPERSONATE, user);
        }
        parsed(&self.exchange(request, review.to_string().into()).await?)
    }

    /// Whether we have a permission, by a SelfSubjectAccessReview. `None` if that failed or was
    /// slow.
    pub async fn may(&self, verb: &str, kind: Kind, namespace: &str, name: &str) -> Option<bool> {
        let answer = self.may_as(None, verb, kind, namespace, name);
        timeout(REVIEW_TIMEOUT, answer).await.ok()?
    }

    /// As `may`, with `user` impersonated if there is one. It waits as long as any other request.
    pub async fn may_as(
        &self,
        user: Option<&str>,
        verb: &str,
        kind: Kind,
        namespace: &str,
        name: &str,
    ) -> Option<bool> {
        let (resource, subresource) = kind.plural.split_once('/').unwrap_or((kind.plural, ""));
        let attributes = json!({
            "verb": verb,
            "group": kind.group,
            "resource": resource,
            "subresource": subresource,
            "namespace": namespace,
            "name": name,
        });
        let review = self.self_review(
            user,
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            json!({"spec": {"resourceAttributes": attributes}}),
        );
        review.await.ok()?.at("/status/allowed").as_bool()
    }

    /// Our name, by a SelfSubjectReview. `None` if that failed or was slow.
    pub async fn username(&self) -> Option<String> {
        let answer = timeout(REVIEW_TIMEOUT, self.username_as(None)).await;
        answer.ok()?.ok()?
    }

    /// The name that the apiserver sees, with `user` impersonated if there is one.
    pub async fn username_as(&self, user: Option<&str>) -> Result<Option<String>, ApiError> {
        let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
        let review = self.self_review(user, path, json!({})).await?;
        Ok(review
            .at("/status/userInfo/username")
            .as_str()
            .map(Into::into))
    }

    /// Who is running this, for others to see: `alice (alice@laptop)`.
    pub async fn whoami(&self) -> String {
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let selected = std::env::var("USER").map_or(host.clone(), |user| format!("{user}@{host}"));
        match self.username().await {
            None => selected,
            Some(user) => format!("{user} ({selected})"),
        }
    }
}
