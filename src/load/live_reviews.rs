//! The reviews that a live webhook would get from its apiserver.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::defaults::before_mutation;
use super::inputs::{ReviewInputs, is_review};
use crate::admission::{text_filter_for, wrap};
use crate::cluster::Cluster;
use crate::explain::Refusal;
use crate::manifests::workload_pod::pod_of;
use crate::record::{PROBE_NAME, TextPolicy, WebhookType};
use crate::redact::names_credentials;
use crate::util::json::Fields;
use crate::util::text::{printable, some_of};
use crate::webhooks::dry_run::{DryRun, DryRunOptions};
use crate::webhooks::{Registration, ResourcesAndNamespaces};

/// How many manifests get their defaults from a dry run. Each passes every webhook that matches,
/// one after another.
const MAX_DRY_RUNS: usize = 50;

/// Builds the reviews that the apiserver would send one live webhook, with the help of dry runs.
pub struct LiveReviewBuilder<'a> {
    cluster: Cluster,
    catalog: ResourcesAndNamespaces,
    webhook: &'a Registration,
    text_policy: TextPolicy,
    dry_runs_left: usize,
    /// The forms in which objects are sent, in words for the result.
    forms: BTreeSet<&'static str>,
}

/// The first operation for which the webhook is called about this object.
fn matching_request(
    mut request: DryRun,
    catalog: &ResourcesAndNamespaces,
    webhook: &Registration,
) -> Result<DryRun, Box<DryRun>> {
    for operation in ["CREATE", "UPDATE", "DELETE"] {
        request.operation = operation;
        if request.exclusion(catalog, webhook).is_none() {
            return Ok(request);
        }
    }
    request.operation = "CREATE";
    Err(request.into())
}

impl ReviewInputs {
    /// What the webhook would get if the manifests were applied: a workload's pod in its place, and
    /// nothing that it does not match. If that is nothing at all they stay, for the caller to say why.
    pub fn as_received_by(
        &self,
        webhook: &Registration,
        catalog: &ResourcesAndNamespaces,
        namespace: &str,
    ) -> Self {
        let matches = |object: &Value| {
            let (resource, object) = DryRun::resolve(catalog, object.clone(), namespace).ok()?;
            Some(
                matching_request(DryRun::new("CREATE", resource, object), catalog, webhook).is_ok(),
            )
        };
        let mut received = Self::default().in_namespace(Some(namespace.into()));
        let mut left_out = Vec::new();
        for item in self.parsed() {
            if is_review(&item) || matches(&item) != Some(false) {
                received.push(&item);
            } else if let Some(pod) = pod_of(&item).filter(|pod| matches(pod) == Some(true)) {
                received.push(&pod);
            } else {
                left_out.push(item.title());
            }
        }
        if received.is_empty() {
            self.parsed().for_each(|item| received.push(&item));
        } else if !left_out.is_empty() {
            tracing::warn!(
                "left out {}, which the webhook would not get",
                printable(&some_of(&left_out, 4))
            );
        }
        received
    }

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
        let mut builder = LiveReviewBuilder::new(cluster, webhook, text_policy).await?;
        let mut made = Self::default().in_namespace(Some(cluster.default_namespace().into()));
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
        for item in builder.received_of(&self).parsed() {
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

impl<'a> LiveReviewBuilder<'a> {
    /// Reads the cluster's resources and namespaces. Of the methods, only `review` and
    /// `fitting_review` make dry runs.
    pub async fn new(
        cluster: &Cluster,
        webhook: &'a Registration,
        text_policy: TextPolicy,
    ) -> Result<Self> {
        let mut catalog = ResourcesAndNamespaces::read(cluster).await?;
        let webhooks = std::slice::from_ref(webhook);
        catalog.read_unserved_versions(cluster, webhooks).await;
        Ok(Self {
            cluster: cluster.clone(),
            catalog,
            webhook,
            text_policy,
            dry_runs_left: MAX_DRY_RUNS,
            forms: BTreeSet::new(),
        })
    }

    /// See `ReviewInputs::as_received_by`.
    pub fn received_of(&self, inputs: &ReviewInputs) -> ReviewInputs {
        inputs.as_received_by(
            self.webhook,
            &self.catalog,
            self.cluster.default_namespace(),
        )
    }

    /// A request that the webhook's rules and selectors match.
    pub async fn fitting_request(&self, cluster: &Cluster) -> Result<DryRun> {
        let request = DryRun::for_webhook(cluster, &self.catalog, self.webhook).await;
        request.map_err(|why| anyhow!("{}: {why}", self.webhook))
    }

    /// The review of what `fitting_request` gave. An object that is borrowed from the cluster has
    /// its defaults already.
    pub async fn fitting_review(&mut self, request: DryRun) -> Value {
        match request.object.name() {
            PROBE_NAME => self.review(request).await,
            _ => self.wrapped(&request),
        }
    }

    /// The review of a request as it is, with no defaults.
    pub fn wrapped(&self, request: &DryRun) -> Value {
        let plural = &request.resource.plural;
        let version = self.webhook.review_version();
        wrap(&request.object, request.operation, plural, version)
    }

    /// The request that a manifest stands for. It is `None` for a review, and for a manifest that
    /// the cluster would not take.
    pub fn request_for(&mut self, item: &Value) -> Option<DryRun> {
        if is_review(item) {
            return None;
        }
        let namespace = self.cluster.default_namespace();
        let (resource, object) = match DryRun::resolve(&self.catalog, item.clone(), namespace) {
            Ok(resolved) => resolved,
            Err(why) => {
                tracing::warn!("{}, so it is sent without defaults", printable(&why));
                self.forms.insert("without defaults");
                return None;
            }
        };
        // A webhook that does not watch creations is sent what it does watch.
        let request = matching_request(
            DryRun::new("CREATE", resource, object),
            &self.catalog,
            self.webhook,
        );
        Some(request.unwrap_or_else(|unmatched| *unmatched))
    }

    /// The review of a request, with the object as this webhook would see it.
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

    /// What the apiserver would store if the object were created.
    async fn created(&mut self, request: &DryRun) -> Option<Value> {
        self.dry_runs_left = self.dry_runs_left.checked_sub(1)?;
        let mut creation = DryRun::new("CREATE", request.resource.clone(), request.object.clone());
        creation.object["metadata"]
            .as_object_mut()?
            .shift_remove("uid");
        // A field that the cluster does not know is no reason to go without defaults.
        let options = DryRunOptions {
            drops_unknown_fields: true,
            ..DryRunOptions::default()
        };
        let mut result = creation.submit(&self.cluster, options).await;
        let exists = result.refusal() == Some(Refusal::Conflict);
        if exists {
            creation.object["metadata"]["name"] = PROBE_NAME.into();
            result = creation.submit(&self.cluster, options).await;
        }
        match result.object {
            Ok(mut stored) => {
                let metadata = stored.get_mut("metadata")?.as_object_mut()?;
                if exists {
                    metadata.insert("name".into(), request.object.name().into());
                }
                Some(stored)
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
                    error.shown(text_filter_for(review.as_bytes(), self.text_policy))
                );
                None
            }
        }
    }
}
