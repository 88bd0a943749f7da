//! Changing and watching objects.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::{Method, Request, header};
use kube::api::{Api, DynamicObject};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::kinds::Kind;
use super::read::parsed;
use super::{ApiError, Cluster};
use crate::util::json::Fields;

/// Our name in `managedFields`.
pub const MANAGER: &str = "webhook-tap";
pub const IMPERSONATE: &str = "impersonate-user";
const JSON: &str = "application/json";
/// A dead webhook can hold up an access review too.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(2);

impl Cluster {
    /// `query` is more parameters, each after an ampersand.
    pub async fn create_with<T: serde::de::DeserializeOwned>(
        &self,
        kind: Kind,
        object: &Value,
        query: &str,
    ) -> Result<T, ApiError> {
        let path = format!(
            "{}?fieldManager={MANAGER}{query}",
            kind.path(object.namespace(), "")
        );
        parsed(&self.send(Method::POST, &path, Some((JSON, object))).await?)
    }

    pub async fn create(&self, kind: Kind, object: &Value) -> Result<Value, ApiError> {
        self.create_with(kind, object, "").await
    }

    /// A JSON Patch if `patch` is a list, and otherwise a merge patch.
    pub async fn patch(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
        patch: &Value,
    ) -> Result<Value, ApiError> {
        let content_type = if patch.is_array() {
            "application/json-patch+json"
        } else {
            "application/merge-patch+json"
        };
        parsed(
            &self
                .send(
                    Method::PATCH,
                    &format!("{}?fieldManager={MANAGER}", kind.path(namespace, name)),
                    Some((content_type, patch)),
                )
                .await?,
        )
    }

    /// Writes one field of an edited object, unless the object has changed since it was read.
    pub async fn write_field(
        &self,
        kind: Kind,
        edited: &Value,
        pointer: &str,
    ) -> Result<Value, ApiError> {
        let patch = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": edited.at("/metadata/resourceVersion")},
            {"op": "add", "path": pointer, "value": edited.at(pointer)},
        ]);
        self.patch(kind, edited.namespace(), edited.name(), &patch)
            .await
    }

    /// One that is gone already is no error.
    pub async fn delete(&self, path: &str) -> Result<(), ApiError> {
        match self.send(Method::DELETE, path, None).await {
            Err(error) if error.code != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// Only the object that was read, and not a later one of its name.
    pub async fn delete_exactly(&self, path: &str, uid: &str) -> Result<(), ApiError> {
        let options = json!({"preconditions": {"uid": uid}});
        match self
            .send(Method::DELETE, path, Some((JSON, &options)))
            .await
        {
            Err(error) if !matches!(error.code, Some(404 | 409)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Yields whenever the object may have changed. It is only a hint to look again.
    pub fn changes(&self, kind: Kind, namespace: &str, name: &str) -> BoxStream<'static, ()> {
        let resource = kind.api_resource();
        let api = match namespace {
            "" => Api::<DynamicObject>::all_with(self.client.clone(), &resource),
            _ => Api::namespaced_with(self.client.clone(), namespace, &resource),
        };
        watcher(
            api,
            watcher::Config::default().fields(&format!("metadata.name={name}")),
        )
        .default_backoff()
        .map(drop)
        .boxed()
    }

    pub async fn create_as<K>(&self, object: &Value) -> Result<K, ApiError>
    where
        K: k8s_openapi::Resource + serde::de::DeserializeOwned,
    {
        self.create_with(Kind::of::<K>(), object, "").await
    }

    async fn self_review(
        &self,
        user: Option<&str>,
        path: &str,
        review: Value,
    ) -> Result<Value, ApiError> {
        let request = Request::post(path).header(header::CONTENT_TYPE, JSON);
        let request =
            (user.iter()).fold(request, |request, user| request.header(IMPERSONATE, *user));
        parsed(&self.exchange(request, review.to_string().into()).await?)
    }

    /// `None` if the question itself was blocked.
    pub async fn may(&self, verb: &str, kind: Kind, namespace: &str, name: &str) -> Option<bool> {
        let answer = self.may_as(None, verb, kind, namespace, name);
        timeout(REVIEW_TIMEOUT, answer).await.ok()?
    }

    /// With `user` impersonated, if there is one. It waits as long as any request.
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

    /// `None` if the question was blocked.
    pub async fn username(&self) -> Option<String> {
        let answer = timeout(REVIEW_TIMEOUT, self.username_as(None)).await;
        answer.ok()?.ok()?
    }

    /// Whom the apiserver sees, with `user` impersonated if there is one.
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
        let login = std::env::var("USER").map_or(host.clone(), |user| format!("{user}@{host}"));
        match self.username().await {
            None => login,
            Some(user) => format!("{user} ({login})"),
        }
    }
}
