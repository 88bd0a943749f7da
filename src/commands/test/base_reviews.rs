//! The plain reviews that every check starts from.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use kube::core::SelectorExt;
use serde_json::Value;

use super::client::TestClient;
use super::pruning::CustomSchemas;
use super::{describe_load, variants};
use crate::cluster::{Cluster, Labels, NO_LABELS};
use crate::load::{LiveReviewBuilder, LoadOptions, ReviewInputs};
use crate::record::{Cause, WebhookType};
use crate::util::json::{Fields, typed};
use crate::util::text::counted;
use crate::webhooks::{Registration, RequestAttributes};

/// The most base reviews that are tested.
const MAX_REVIEWS: usize = 20;

/// The plain reviews that every check starts from.
pub struct BaseReviews {
    pub all: Vec<Value>,
    pub schemas: CustomSchemas,
    /// Whether the webhook's first answer may still change their version.
    is_version_open: bool,
}

impl BaseReviews {
    /// The reviews of `inputs`, or with none, that of the built-in Pod.
    pub fn for_url(inputs: &ReviewInputs, version: Option<&str>) -> Result<Self> {
        let given = inputs.reviews(version.unwrap_or("v1"));
        let all = if inputs.is_empty() {
            given.map(variants::with_labels_and_annotations).collect()
        } else {
            chosen(given, |review| review, None)?
        };
        Ok(Self {
            all,
            schemas: CustomSchemas::default(),
            is_version_open: version.is_none(),
        })
    }

    /// The reviews of `inputs`, or with none, one that the webhook's rules and selectors match. The
    /// user is asked before the dry runs that give manifests their defaults, since those reach the
    /// webhook too.
    pub async fn for_webhook(
        inputs: &ReviewInputs,
        cluster: &Cluster,
        webhook: &Registration,
        load: &LoadOptions,
    ) -> Result<Self> {
        ensure!(
            webhook.webhook_type != WebhookType::Conversion,
            "{webhook} is a conversion webhook, and these checks are for admission; \
             see `check --probe`"
        );
        let version = webhook.review_version();
        let mut builder = LiveReviewBuilder::new(cluster, webhook, load.text_policy).await?;
        let mut all = Vec::new();
        if inputs.is_empty() {
            let request = builder.fitting_request(cluster).await?;
            load.confirm(webhook, &describe_load(1))?;
            all.push(variants::with_labels_and_annotations(
                builder.fitting_review(request).await,
            ));
        } else {
            let inputs = builder.received_of(inputs);
            let drafts = inputs
                .parsed()
                .map(|item| match builder.request_for(&item) {
                    Some(request) => (builder.wrapped(&request), Some(request)),
                    None => (inputs.review_of(item, version), None),
                });
            let drafts = chosen(drafts, |(review, _)| review, Some(webhook))?;
            load.confirm(webhook, &describe_load(drafts.len()))?;
            for (review, request) in drafts {
                all.push(match request {
                    Some(request) => builder.review(request).await,
                    None => review,
                });
            }
        }
        for review in &mut all {
            set_version(review, version);
        }
        Ok(Self {
            schemas: CustomSchemas::read(cluster, &all).await,
            all,
            is_version_open: false,
        })
    }

    /// Changes to v1beta1 if the webhook answers only that. A URL does not say which versions its
    /// configuration lists.
    pub(super) async fn settle_version(&mut self, client: &TestClient<'_>) {
        if !self.is_version_open || self.all.is_empty() {
            return;
        }
        let mut first = self.all[0].clone();
        let cause = client.send(&first).await.cause;
        if !matches!(cause, Some(Cause::WrongReviewType | Cause::HttpStatus)) {
            return;
        }
        set_version(&mut first, "v1beta1");
        if first != self.all[0] && client.send(&first).await.is_complete_v1beta1() {
            tracing::warn!(
                "it answers v1beta1 but not v1, so it is tested with v1beta1, which its \
                 admissionReviewVersions must list first; `--review-version v1` holds it to v1"
            );
            for review in &mut self.all {
                set_version(review, "v1beta1");
            }
        }
    }
}

fn set_version(review: &mut Value, version: &str) {
    review["apiVersion"] = format!("admission.k8s.io/{version}").into();
}

/// The reviews to test with. One of each kind and operation comes first, so that a long capture's
/// rare calls are tried too.
fn chosen<T>(
    given: impl Iterator<Item = T>,
    review_of: impl Fn(&T) -> &Value,
    webhook: Option<&Registration>,
) -> Result<Vec<T>> {
    let (mut firsts, mut others, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
    let (mut usable, mut left_out) = (0, 0);
    let mut reason = None;
    for item in given {
        let review = review_of(&item);
        let why_not = match review.kind() {
            "AdmissionReview" => why_never_sent(webhook, review),
            _ => Some("only an AdmissionReview can be tested".into()),
        };
        if why_not.is_some() {
            left_out += 1;
            reason = reason.or(why_not);
            continue;
        }
        usable += 1;
        let sort = [
            "/request/kind/kind",
            "/request/subResource",
            "/request/operation",
        ];
        let is_new = seen.insert(sort.map(|pointer| review.text(pointer).to_owned()));
        let list = if is_new { &mut firsts } else { &mut others };
        if list.len() < MAX_REVIEWS {
            list.push(item);
        }
    }
    match reason {
        Some(why) if usable == 0 => bail!("no review of --review can be sent: {why}; give another"),
        Some(why) => tracing::warn!("left out {}: {why}", counted(left_out, "review")),
        None => {}
    }
    if usable > MAX_REVIEWS {
        tracing::warn!("{MAX_REVIEWS} of the {usable} reviews are used, unlike ones first");
    }
    Ok(firsts.into_iter().chain(others).take(MAX_REVIEWS).collect())
}

/// Why the apiserver would never send the webhook this review, by its rules and its objectSelector.
pub fn why_never_sent(webhook: Option<&Registration>, review: &Value) -> Option<String> {
    let (webhook, request) = (webhook?, &review["request"]);
    let resource = match (
        request.text("/resource/resource"),
        request.text("/subResource"),
    ) {
        (resource, "") => resource.to_owned(),
        (resource, subresource) => format!("{resource}/{subresource}"),
    };
    let operation = request.text("/operation");
    // A manifest need not name its namespace, so either scope will do.
    let has_rule = [Some(&NO_LABELS), None]
        .into_iter()
        .any(|namespace_labels| {
            webhook.has_rule_for(&RequestAttributes {
                operation,
                group: request.text("/resource/group"),
                version: request.text("/resource/version"),
                versions: &[],
                resource: &resource,
                namespace_labels,
                labels: &NO_LABELS,
                old_labels: None,
            })
        });
    if !has_rule {
        return Some(format!(
            "no rule of the webhook covers {operation} of {resource}"
        ));
    }
    let objects = [&request["object"], &request["oldObject"]].into_iter();
    let is_selected = objects.filter(|object| object.is_object()).any(|object| {
        let labels: Labels = typed(object.at("/metadata/labels"));
        webhook.object_selector.matches(&labels)
    });
    (!is_selected).then(|| "the webhook's objectSelector does not match the object".into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admission::wrap;

    #[test]
    fn a_rare_kind_at_the_end_of_a_long_capture_is_chosen() {
        let of = |kind: &str| {
            wrap(
                &json!({"apiVersion": "v1", "kind": kind}),
                "CREATE",
                "x",
                "v1",
            )
        };
        let given = (0..100).map(|_| of("Pod")).chain([of("Service")]);
        let chosen = chosen(given, |review| review, None).unwrap();
        assert_eq!(chosen.len(), MAX_REVIEWS);
        assert_eq!(chosen[1].text("/request/kind/kind"), "Service");
    }
}
