//! The reviews that a live webhook would get from its apiserver.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use http::Method;
use serde_json::Value;

use super::defaults::before_mutation;
use super::inputs::{Inputs, is_review};
use crate::admission::{gate_for, names_credentials, wrap};
use crate::cluster::{ApiError, Cluster, MANAGER};
use crate::record::{PROBE_NAME, TextPolicy, WebhookType};
use crate::util::json::Fields;
use crate::util::text::printable;
use crate::webhooks::dry_run::{DryRun, without_bookkeeping};
use crate::webhooks::{Catalog, Registration};

/// Each passes every webhook that matches, one after another.
const MOST_DRY_RUNS: usize = 50;

pub struct Builder<'a> {
    cluster: Cluster,
    catalog: Catalog,
    webhook: &'a Registration,
    text_policy: TextPolicy,
    dry_runs_left: usize,
    /// In what forms the objects are sent.
    forms: BTreeSet<&'static str>,
}

impl Inputs {
    /// Manifests become what the apiserver would send. With no input, the webhook's rules and
    /// selectors choose the object. This makes dry runs, so it comes after the user has agreed.
    pub async fn for_webhook(
        self,
        cluster: &Cluster,
        webhook: &Registration,
        text_policy: TextPolicy,
    ) -> Result<Self> {
        if !self.is_empty() && self.parsed().all(|item| is_review(&item)) {
            return Ok(self);
        }
        let mut builder = Builder::new(cluster, webhook, text_policy).await?;
        let mut made =
            Self::default().in_namespace(Some(cluster.client.default_namespace().into()));
        let mut origin = self.source();
        if self.is_empty() {
            let request = builder.fitting_request(cluster).await?;
            made.borrows_credentials =
                names_credentials(request.object.kind()) && !request.is_empty_probe();
            let how = match request.object.name() {
                PROBE_NAME => "to fit the webhook's rules and selectors",
                _ => "borrowed from the cluster",
            };
            origin = format!("{}, {how}", request.object.title());
            made.push(&builder.fitting_review(request).await);
        }
        for item in self.parsed() {
            made.push(&match builder.request_for(&item) {
                Some(request) => builder.review(request).await,
                None => item,
            });
        }
        let parts: Vec<_> = [origin.as_str()].into_iter().chain(builder.forms).collect();
        made.source = Some(parts.join("; "));
        Ok(made)
    }
}

impl<'a> Builder<'a> {
    /// Only `review` and `fitting_review` make dry runs. The rest only reads.
    pub async fn new(
        cluster: &Cluster,
        webhook: &'a Registration,
        text_policy: TextPolicy,
    ) -> Result<Self> {
        let mut catalog = Catalog::read(cluster).await?;
        let webhooks = std::slice::from_ref(webhook);
        catalog.read_unserved_versions(cluster, webhooks).await;
        Ok(Self {
            cluster: cluster.without_retries(),
            catalog,
            webhook,
            text_policy,
            dry_runs_left: MOST_DRY_RUNS,
            forms: BTreeSet::new(),
        })
    }

    /// One that the webhook's rules and selectors match.
    pub async fn fitting_request(&self, cluster: &Cluster) -> Result<DryRun> {
        let request = DryRun::for_webhook(cluster, &self.catalog, self.webhook).await;
        request.map_err(|why| anyhow!("{}: {why}", self.webhook))
    }

    /// An object that is borrowed from the cluster has its defaults already.
    pub async fn fitting_review(&mut self, request: DryRun) -> Value {
        match request.object.name() {
            PROBE_NAME => self.review(request).await,
            _ => self.wrapped(&request),
        }
    }

    pub fn wrapped(&self, request: &DryRun) -> Value {
        let (plural, version) = (&request.resource.plural, self.webhook.review_version());
        wrap(&request.object, request.operation, plural, version)
    }

    /// `None` for a review, and for a manifest that the cluster would not take.
    pub fn request_for(&mut self, item: &Value) -> Option<DryRun> {
        if is_review(item) {
            return None;
        }
        let namespace = self.cluster.client.default_namespace();
        let (resource, object) = match DryRun::place(&self.catalog, item.clone(), namespace) {
            Ok(placed) => placed,
            Err(why) => {
                tracing::warn!("{}, so it is sent without defaults", printable(&why));
                self.forms.insert("without defaults");
                return None;
            }
        };
        let mut request = DryRun {
            operation: "CREATE",
            resource,
            object,
            live: None,
        };
        // A webhook that does not watch creations is sent what it does watch.
        for operation in ["CREATE", "UPDATE", "DELETE"] {
            request.operation = operation;
            if request.exclusion(&self.catalog, self.webhook).is_none() {
                return Some(request);
            }
        }
        request.operation = "CREATE";
        Some(request)
    }

    pub async fn review(&mut self, mut request: DryRun) -> Value {
        if let Some(why) = request.exclusion(&self.catalog, self.webhook) {
            tracing::warn!(
                "the apiserver would not call {} for a {}: {why}; it may return early",
                self.webhook,
                printable(&request.title())
            );
        }
        let is_mutating = self.webhook.webhook_type == WebhookType::Mutating;
        let (object, form) = match self.created(&request).await {
            // The result has been through this webhook too, which would find nothing left to do.
            Some(result) if is_mutating => (
                before_mutation(&request.object, &result),
                "with the apiserver's defaults, before any mutation",
            ),
            result => (result, "with the apiserver's defaults, after all mutation"),
        };
        self.forms.insert(if object.is_some() {
            form
        } else {
            "without defaults"
        });
        request.object = object.unwrap_or(request.object);
        self.wrapped(&request)
    }

    /// What the apiserver would store.
    async fn created(&mut self, request: &DryRun) -> Option<Value> {
        self.dry_runs_left = self.dry_runs_left.checked_sub(1)?;
        let mut object = without_bookkeeping(request.object.clone());
        object["metadata"].as_object_mut()?.shift_remove("uid");
        let mut result = self.dry_run(request, &object).await;
        let exists = result.as_ref().is_err_and(|error| error.code == Some(409));
        if exists {
            object["metadata"]["name"] = PROBE_NAME.into();
            result = self.dry_run(request, &object).await;
        }
        match result {
            Ok(mut result) => {
                if exists {
                    *result.pointer_mut("/metadata/name")? = request.object.name().into();
                }
                result["metadata"].is_object().then_some(result)
            }
            Err(error) => {
                // The next would wait for the same dead webhook.
                if error.code.is_none_or(|code| code >= 500) {
                    self.dry_runs_left = 0;
                }
                let review = request.review("v1");
                tracing::warn!(
                    "{} is sent without defaults, since its dry run failed: {}",
                    printable(&request.object.title()),
                    error.shown(gate_for(review.as_bytes(), self.text_policy))
                );
                None
            }
        }
    }

    async fn dry_run(&self, request: &DryRun, object: &Value) -> Result<Value, ApiError> {
        let collection = request.resource.path(object.namespace(), "");
        let path = format!("{collection}?dryRun=All&fieldManager={MANAGER}");
        let body = Some(("application/json", object));
        let answer = self.cluster.send(Method::POST, &path, body).await?;
        Ok(serde_json::from_str(&answer).unwrap_or_default())
    }
}
