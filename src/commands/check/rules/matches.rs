//! Which webhooks the objects of `-f` meet, if they are applied in the file's order.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::json;

use crate::cluster::{HasMetadata, Labels, labels};
use crate::commands::check::evidence::{Evidence, LiveObject, ManifestWrite};
use crate::record::{KubeVersion, WebhookType};
use crate::util::json::Fields;
use crate::webhooks::{
    ConditionsResult, ObjectWrite, Registration, Requester, ResourcesAndNamespaces,
};

/// The API groups of reviews such as TokenReview, which are never stored.
const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];
/// From this version, a feature gate that is on by default keeps those reviews from webhooks.
const EXEMPTS_REVIEWS: KubeVersion = KubeVersion(1, 37);

/// Whether one webhook is called for one object.
#[derive(Serialize)]
pub struct ObjectMatch {
    pub object: String,
    pub webhook: String,
    pub configuration: String,
    #[serde(rename = "type")]
    pub webhook_type: WebhookType,
    /// `None` where that cannot be decided.
    pub matches: Option<bool>,
    pub reason: Option<String>,
}

/// The labels of the namespace that an object goes to. Of one that is unreadable or absent, only
/// the label with its name is known.
enum TargetNamespace {
    Known(Labels),
    Unreadable(Labels),
    Absent(Labels),
}

/// Whether a webhook is called, with the reason unless it is.
enum IsCalled {
    Yes,
    No(String),
    Maybe(String),
}

/// Which webhooks each object meets, in the apiserver's order, and what keeps it from the others.
pub fn matches(evidence: &Evidence) -> Vec<ObjectMatch> {
    let mut webhooks: Vec<&Registration> = evidence.registered.iter().collect();
    webhooks.retain(|webhook| webhook.webhook_type != WebhookType::Conversion);
    webhooks.sort_by_key(|webhook| (webhook.webhook_type, &webhook.configuration));
    let may_exempt_reviews = evidence
        .apiserver_version
        .is_none_or(|version| version >= EXEMPTS_REVIEWS);
    let mut earlier_namespaces = HashMap::<&str, Labels>::new();
    let mut matches = Vec::new();
    for write in &evidence.manifest_writes {
        let name = write.object.namespace();
        let namespace = match earlier_namespaces.get(name) {
            Some(labels) => TargetNamespace::Known(labels.clone()),
            None => TargetNamespace::in_cluster(&evidence.catalog, name),
        };
        let may_be_exempt =
            may_exempt_reviews && REVIEW_GROUPS.contains(&write.resource.group.as_str());
        let is_called = |webhook: &&Registration| match is_called(write, &namespace, webhook) {
            IsCalled::Yes if may_be_exempt => IsCalled::Maybe(
                "from Kubernetes 1.37 reviews meet no webhook, unless \
                 ExcludeAdmissionWebhookVirtualResources is off"
                    .into(),
            ),
            other => other,
        };
        let calls: Vec<IsCalled> = webhooks.iter().map(is_called).collect();
        let last_mutator = last_mutator(&webhooks, &calls);
        for (index, (webhook, is_called)) in webhooks.iter().zip(calls).enumerate() {
            let is_followed = last_mutator.is_some_and(|last| last != index);
            matches.push(object_match(write, webhook, is_called, is_followed));
        }
        if write.resource.group.is_empty() && write.resource.plural == "namespaces" {
            earlier_namespaces.insert(write.object.name(), object_write(write).labels());
        }
    }
    matches
}

/// The position of the mutating webhook that may be the last to change the object.
fn last_mutator(webhooks: &[&Registration], calls: &[IsCalled]) -> Option<usize> {
    let may_mutate = |index: &usize| {
        webhooks[*index].webhook_type == WebhookType::Mutating
            && !matches!(calls[*index], IsCalled::No(_))
    };
    let mutators = (0..webhooks.len()).filter(may_mutate);
    mutators.max_by_key(|index| webhooks[*index].is_reinvoked)
}

/// `is_followed` says that another webhook may change the object after this one.
fn object_match(
    write: &ManifestWrite,
    webhook: &Registration,
    is_called: IsCalled,
    is_followed: bool,
) -> ObjectMatch {
    let mutates_once = webhook.webhook_type == WebhookType::Mutating && !webhook.is_reinvoked;
    let (matches, reason) = match is_called {
        IsCalled::Yes if mutates_once && is_followed => {
            let note = "not reinvoked, so it never sees what later webhooks add; if it should, and it is \
                 idempotent, set reinvocationPolicy: IfNeeded";
            (Some(true), Some(note.into()))
        }
        IsCalled::Yes => (Some(true), None),
        IsCalled::No(why) => (Some(false), Some(why)),
        IsCalled::Maybe(why) => (None, Some(why)),
    };
    ObjectMatch {
        object: write.title.clone(),
        webhook: webhook.name.clone(),
        configuration: webhook.configuration.clone(),
        webhook_type: webhook.webhook_type,
        matches,
        reason,
    }
}

impl TargetNamespace {
    fn in_cluster(catalog: &ResourcesAndNamespaces, name: &str) -> Self {
        let labels = catalog.namespace_labels(name);
        match &catalog.namespaces {
            _ if name.is_empty() => Self::Known(labels),
            None => Self::Unreadable(labels),
            Some(all) if all.iter().any(|found| found.name() == name) => Self::Known(labels),
            Some(_) => Self::Absent(labels),
        }
    }

    /// Its labels, with whatever the webhook wants of those that are not known.
    fn labels_at_best(&self, webhook: &Registration) -> Labels {
        match self {
            Self::Known(labels) => labels.clone(),
            Self::Unreadable(known) | Self::Absent(known) => {
                let mut labels = labels::satisfying(&webhook.namespace_selector);
                labels.extend(known.clone());
                labels
            }
        }
    }
}

fn object_write(write: &ManifestWrite) -> ObjectWrite<'_> {
    let (operation, old_object) = match &write.live {
        LiveObject::Present(live) => ("UPDATE", Some(live)),
        LiveObject::Absent | LiveObject::Unreadable => ("CREATE", None),
    };
    ObjectWrite {
        operation,
        resource: &write.resource,
        object: &write.object,
        old_object,
    }
}

fn is_called(
    write: &ManifestWrite,
    namespace: &TargetNamespace,
    webhook: &Registration,
) -> IsCalled {
    let namespace_labels = namespace.labels_at_best(webhook);
    let exclusion = object_write(write).exclusion_in(&namespace_labels, webhook);
    if matches!(write.live, LiveObject::Unreadable) {
        let selected =
            json!({"metadata": {"labels": labels::satisfying(&webhook.object_selector)}});
        let update = ObjectWrite {
            operation: "UPDATE",
            old_object: Some(&selected),
            ..object_write(write)
        };
        if update.exclusion_in(&namespace_labels, webhook).is_some() != exclusion.is_some() {
            return IsCalled::Maybe(format!(
                "it depends on the live object, which could not be read; grant the verb get on {}",
                write.resource.plural
            ));
        }
    }
    if let Some(why) = exclusion {
        return IsCalled::No(why);
    }
    let name = write.object.namespace();
    let needs_other_labels = |known: &Labels| {
        let keys = labels::keys(&webhook.namespace_selector);
        keys.iter().any(|key| !known.contains_key(key))
    };
    let conditions = object_write(write).conditions(webhook, Requester::default());
    if let ConditionsResult::IsFalse(name) = conditions {
        return IsCalled::No(format!("its matchCondition {name} is false"));
    }
    IsCalled::Maybe(match namespace {
        TargetNamespace::Absent(_) => format!(
            "the namespace {name} does not exist, so the apiserver refuses the object before any \
             webhook; create it, or put it earlier in the file"
        ),
        TargetNamespace::Unreadable(known) if needs_other_labels(known) => format!(
            "it depends on the labels of the namespace {name}, which could not be read; \
             `webhook-tap trace -f` settles it"
        ),
        _ => match conditions {
            ConditionsResult::Unknown(name, error) => format!(
                "only if its matchCondition {name} holds, which cannot be evaluated here ({error}); \
                 `webhook-tap trace -f` settles it"
            ),
            _ => return IsCalled::Yes,
        },
    })
}
