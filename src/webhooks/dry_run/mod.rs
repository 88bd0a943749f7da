//! Server-side dry runs: writes that pass through admission and store nothing.

mod matching_request;

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Request, header};
use serde_json::Value;

use super::{ObjectWrite, Registration, ResourcesAndNamespaces};
use crate::admission::wrap;
use crate::cluster::kinds::Kind;
use crate::cluster::{ApiError, Cluster, IMPERSONATE, MANAGER, ServedResource, if_permitted};
use crate::explain::Refusal;
use crate::manifests::apply::applied;
use crate::redact::TextFilter;
use crate::util::json::Fields;
use crate::util::json_diff::merge_patch;

/// One write, to be sent with `dryRun=All`.
#[derive(Clone)]
pub struct DryRun {
    /// CREATE, UPDATE or DELETE.
    pub operation: &'static str,
    pub resource: ServedResource,
    /// The whole object. For an update, it is what the live object is to become.
    pub object: Value,
    /// The object that an update starts from.
    pub live: Option<Value>,
    /// The `managedFields` of that object.
    pub managed_fields: Vec<Value>,
}

/// How a dry run is sent. By default it is sent once, and as kubectl would send it.
#[derive(Clone, Copy, Default)]
pub struct DryRunOptions<'a> {
    /// The user to impersonate.
    pub user: Option<&'a str>,
    /// The apiserver gives the request up after this long, with any call that is under way.
    pub timeout: Option<Duration>,
    /// The field manager, if it is not our usual one.
    pub field_manager: Option<&'a str>,
    /// An entry to add to the object's `managedFields`.
    pub managed_fields_entry: Option<&'a Value>,
    /// Whether unknown fields are dropped, as in our own writes. kubectl has them refused.
    pub drops_unknown_fields: bool,
    /// Whether it may be sent again, which would falsify a count or a time.
    pub may_retry: bool,
}

/// What came of a dry run.
#[derive(Clone)]
pub struct DryRunResult {
    /// The object as it would be stored, or the apiserver's error.
    pub object: Result<Value, ApiError>,
    pub warnings: Vec<String>,
    pub took: Duration,
}

impl DryRunResult {
    /// Why it was not admitted.
    pub fn refusal(&self) -> Option<Refusal<'_>> {
        self.object.as_ref().err().map(ApiError::refusal)
    }
}

impl DryRun {
    /// The creation of one of our own objects.
    pub fn create(kind: Kind, object: Value) -> Self {
        let resource = kind.served(!object.namespace().is_empty());
        Self::new("CREATE", resource, object)
    }

    /// A write for which no live object has been read.
    pub fn new(operation: &'static str, resource: ServedResource, object: Value) -> Self {
        Self {
            operation,
            resource,
            object,
            live: None,
            managed_fields: Vec::new(),
        }
    }

    /// The resource that a manifest is of, and the manifest in the namespace that it would go to.
    pub fn resolve(
        catalog: &ResourcesAndNamespaces,
        mut manifest: Value,
        default_namespace: &str,
    ) -> Result<(ServedResource, Value), String> {
        let api_version = manifest.text("/apiVersion");
        let is_its_resource = |resource: &&ServedResource| {
            resource.api_version() == api_version && resource.kind == manifest.kind()
        };
        let Some(resource) = catalog.resources().find(is_its_resource) else {
            let title = manifest.title();
            return Err(format!(
                "the cluster does not serve {title} in {api_version:?}"
            ));
        };
        let has_namespace = !manifest.namespace().is_empty();
        let Some(metadata) = manifest["metadata"].as_object_mut() else {
            return Err(format!("the {} has no metadata", resource.kind));
        };
        if !resource.namespaced {
            metadata.shift_remove("namespace");
        } else if !has_namespace {
            metadata.insert("namespace".into(), default_namespace.into());
        }
        Ok((resource.clone(), manifest))
    }

    /// The creation of a resolved manifest.
    pub fn creation(resource: ServedResource, mut manifest: Value) -> Self {
        if resource.group.is_empty() && resource.plural == "secrets" {
            fold_string_data(&mut manifest);
        }
        Self::new("CREATE", resource, without_bookkeeping(manifest))
    }

    /// An update that changes nothing.
    pub fn update(resource: ServedResource, live: Value) -> Self {
        let managed_fields = live.list("/metadata/managedFields").to_vec();
        let live = without_bookkeeping(live);
        Self {
            live: Some(live.clone()),
            managed_fields,
            ..Self::new("UPDATE", resource, live)
        }
    }

    /// The write that `kubectl apply` would make in place of this creation: an update if the object
    /// exists.
    pub async fn as_applied(&self, cluster: &Cluster) -> Result<Self, ApiError> {
        let name = self.object.name();
        // No object has a name with these characters, and the apiserver will say so.
        if name.is_empty() || name.contains(['/', '%']) {
            return Ok(self.clone());
        }
        let path = self.resource.path(self.object.namespace(), name);
        let Some(live) = if_permitted(cluster.read(&path).await)? else {
            return Ok(self.clone());
        };
        let openapi = cluster.openapi(&self.resource).await?;
        let mut update = Self::update(self.resource.clone(), live);
        update.object = applied(&update.object, &self.object, &openapi);
        Ok(update)
    }

    /// The write that `kubectl apply` would make of a manifest, in the context's namespace.
    pub async fn of_manifest(
        cluster: &Cluster,
        catalog: &ResourcesAndNamespaces,
        manifest: Value,
    ) -> Result<Self, String> {
        let namespace = cluster.default_namespace();
        let (resource, manifest) = Self::resolve(catalog, manifest, namespace)?;
        let dry_run = Self::creation(resource, manifest).as_applied(cluster).await;
        dry_run.map_err(|error| error.message)
    }

    /// What rules and selectors are matched against, once the object has become `object`.
    pub fn write<'a>(&'a self, object: &'a Value) -> ObjectWrite<'a> {
        ObjectWrite {
            operation: self.operation,
            resource: &self.resource,
            object,
            old_object: self.live.as_ref(),
        }
    }

    /// Why the webhook's rules or selectors keep this write from it.
    pub fn exclusion(
        &self,
        catalog: &ResourcesAndNamespaces,
        webhook: &Registration,
    ) -> Option<String> {
        self.write(&self.object).exclusion(catalog, webhook)
    }

    /// The AdmissionReview that the apiserver makes of it.
    pub fn review(&self, version: &str) -> String {
        wrap(&self.object, self.operation, &self.resource.plural, version).to_string()
    }

    /// For example `CREATE of Pod shop/web`.
    pub fn title(&self) -> String {
        format!("{} of {}", self.operation, self.object.title())
    }

    /// Sends it to the apiserver.
    pub async fn submit(&self, cluster: &Cluster, options: DryRunOptions<'_>) -> DryRunResult {
        let (request, body) = self.request(options);
        let cluster = if options.may_retry {
            cluster.clone()
        } else {
            cluster.without_retries()
        };
        let start = Instant::now();
        let (answer, warnings) = cluster.exchange_with_warnings(request, body.into()).await;
        let took = start.elapsed();
        let object = answer.and_then(|text| {
            serde_json::from_str(&text).map_err(|error| ApiError {
                code: None,
                message: format!("the answer to a dry run is not JSON: {error}"),
            })
        });
        DryRunResult {
            object,
            warnings,
            took,
        }
    }

    /// The HTTP request and its body.
    fn request(&self, options: DryRunOptions<'_>) -> (http::request::Builder, String) {
        let mut query = String::from("dryRun=All");
        if self.operation != "DELETE" {
            if !options.drops_unknown_fields {
                query += "&fieldValidation=Strict";
            }
            query += &format!("&fieldManager={}", options.field_manager.unwrap_or(MANAGER));
        }
        if let Some(timeout) = options.timeout {
            query += &format!("&timeout={}us", timeout.as_micros());
        }
        let uri = |name| {
            format!(
                "{}?{query}",
                self.resource.path(self.object.namespace(), name)
            )
        };
        let mut object = without_bookkeeping(self.object.clone());
        if let Some(entry) = options.managed_fields_entry {
            let entries = self.managed_fields.iter().chain([entry]);
            object["metadata"]["managedFields"] = entries.cloned().collect();
        }
        let (mut request, body) = match self.operation {
            "CREATE" => {
                let request = Request::post(uri(""));
                (
                    request.header(header::CONTENT_TYPE, "application/json"),
                    object.to_string(),
                )
            }
            "UPDATE" => {
                let live = without_bookkeeping(self.live.clone().unwrap_or_default());
                let request = Request::patch(uri(self.object.name()))
                    .header(header::CONTENT_TYPE, "application/merge-patch+json");
                (request, merge_patch(&live, &object).to_string())
            }
            _ => (Request::delete(uri(self.object.name())), String::new()),
        };
        if let Some(user) = options.user {
            request = request.header(IMPERSONATE, user);
        }
        (request, body)
    }
}

impl ApiError {
    /// What the apiserver said, as a type.
    pub fn refusal(&self) -> Refusal<'_> {
        Refusal::read(self.code, &self.message)
    }

    /// The message as it may be shown. The apiserver and any webhook may quote the object in it.
    pub fn shown(&self, filter: TextFilter<'_>) -> String {
        let message = filter.prose(&self.message);
        match (filter, self.code) {
            (TextFilter::Closed(_), Some(code)) => format!("HTTP {code} {message}"),
            _ => message,
        }
    }
}

/// The object without `managedFields`, which is the apiserver's own, and without the
/// `resourceVersion`, which would make a write conditional.
pub fn without_bookkeeping(mut object: Value) -> Value {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|key, _| key != "managedFields" && key != "resourceVersion");
    }
    object
}

/// Moves a Secret's `stringData` into its `data`, as the apiserver does before admission.
fn fold_string_data(secret: &mut Value) {
    let Some(members) = secret["stringData"].as_object().cloned() else {
        return;
    };
    let is_valid = members.values().all(Value::is_string);
    if is_valid && (secret["data"].is_object() || secret["data"].is_null()) {
        for (key, text) in members {
            secret["data"][key] = BASE64_STANDARD.encode(text.text("")).into();
        }
        secret["stringData"] = Value::Null;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::kinds::CONFIG_MAPS;

    fn config_map(data: Value) -> Value {
        json!({"metadata": {"name": "c", "namespace": "n", "resourceVersion": "7"}, "data": data})
    }

    #[test]
    fn an_update_sends_only_the_difference_from_the_live_object() {
        let update = DryRun {
            operation: "UPDATE",
            live: Some(config_map(json!({"gone": "1", "kept": "1"}))),
            ..DryRun::create(CONFIG_MAPS, config_map(json!({"kept": "1"})))
        };
        let (request, body) = update.request(DryRunOptions::default());
        assert_eq!(body, r#"{"data":{"gone":null}}"#);
        assert_eq!(
            request.uri_ref().unwrap(),
            "/api/v1/namespaces/n/configmaps/c\
             ?dryRun=All&fieldValidation=Strict&fieldManager=webhook-tap"
        );
    }

    #[test]
    fn every_operation_is_a_dry_run_with_its_user_and_timeout() {
        let options = DryRunOptions {
            user: Some("alice"),
            timeout: Some(Duration::from_millis(2)),
            ..DryRunOptions::default()
        };
        for (operation, method) in [
            ("CREATE", "POST"),
            ("UPDATE", "PATCH"),
            ("DELETE", "DELETE"),
        ] {
            let dry_run = DryRun {
                operation,
                ..DryRun::create(CONFIG_MAPS, config_map(json!({})))
            };
            let request = dry_run.request(options).0.body(()).unwrap();
            let query = request.uri().query().unwrap();
            assert!(query.starts_with("dryRun=All&") && query.ends_with("&timeout=2000us"));
            assert_eq!(request.method(), method);
            assert_eq!(request.headers()[IMPERSONATE], "alice");
        }
    }
}
