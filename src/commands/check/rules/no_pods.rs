//! Why a Service selects no pod: its workload's own reason first, and the selector last.

use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};

use super::MessageAndFix;
use super::orphaned::{likely_workloads, namespace_loss, reinstall_or_remove};
use crate::cluster::{HasMetadata, Labels, ServiceFields, labels};
use crate::commands::check::evidence::{
    Evidence, NamespaceObjects, NamespacedWorkload, PodOwner, object_name,
};
use crate::commands::check::fix::Fix;
use crate::explain::{AdmissionPlugin, Refusal};
use crate::util::json::{Fields, typed};
use crate::util::text::capped;
use crate::webhooks::Registration;
use crate::webhooks::workload::{service_selects, template};

/// The most that is quoted of the refusal of a pod.
const LONGEST_REFUSAL: usize = 600;

/// Why the webhook's Service selects no running pod.
pub fn explain(evidence: &Evidence, webhook: &Registration, service: &Service) -> MessageAndFix {
    let namespace = service.namespace();
    let selector = service.pod_selector().unwrap_or_default();
    let unselected = format!("no running pod has the labels {selector}");
    if namespace_loss(evidence, namespace).is_some() {
        return MessageAndFix {
            message: unselected,
            fix: reinstall_or_remove(evidence, webhook),
        };
    }
    let objects = evidence.namespace_objects(webhook);
    let Some(objects) = objects.filter(|objects| objects.workloads.is_some()) else {
        return MessageAndFix {
            message: unselected,
            fix: Fix::ListWorkloads {
                namespace: namespace.into(),
            },
        };
    };
    let workloads = selected_workloads(objects, service).into_iter();
    if let Some(workload) =
        workloads.max_by_key(|workload| pod_refusal(objects, workload).is_some())
    {
        return why_no_pod(objects, workload, webhook);
    }
    if let Some(wanted) = service.pod_labels()
        && let Some(pod) = relabelled_pod(evidence, webhook, wanted)
        && let Some(mismatch) = labels::mismatch(
            &selector,
            &pod_labels(pod),
            &format!("the pod {}", pod.name()),
        )
    {
        return MessageAndFix {
            message: format!("its selector {mismatch}"),
            fix: Fix::MendServiceSelector(object_name(service)),
        };
    }
    MessageAndFix {
        message: format!(
            "{unselected}, and no Deployment, StatefulSet or DaemonSet in {namespace} would make \
             one"
        ),
        fix: reinstall_or_remove(evidence, webhook),
    }
}

/// Whether the webhook's own pods are known to have been stopped by it.
pub fn is_refused_by_itself(evidence: &Evidence, webhook: &Registration) -> bool {
    let (Some(objects), Some(service)) = (
        evidence.namespace_objects(webhook),
        evidence.service(webhook),
    ) else {
        return false;
    };
    let workloads = selected_workloads(objects, service).into_iter();
    let mut refusals = workloads.filter_map(|workload| pod_refusal(objects, workload));
    refusals.any(|message| Refusal::quoted_in(message).webhook() == Some(&webhook.name))
}

/// The labels of a pod, or of the pods that a workload makes.
fn pod_labels(workload: &Value) -> Labels {
    typed(
        template(workload)
            .unwrap_or(workload)
            .at("/metadata/labels"),
    )
}

/// The workloads whose pods the Service would select.
fn selected_workloads<'a>(objects: &'a NamespaceObjects, service: &Service) -> Vec<&'a Value> {
    let service = json!(service);
    let workloads = objects.workloads.iter().flatten();
    workloads
        .filter(|workload| workload.kind() != "Pod" && service_selects(&service, workload))
        .collect()
}

/// What the apiserver last said when it refused the workload's controller a pod.
fn pod_refusal<'a>(objects: &'a NamespaceObjects, workload: &'a Value) -> Option<&'a str> {
    if workload.at("/spec/replicas") == 0 {
        return None;
    }
    let mut conditions = workload.list("/status/conditions").iter();
    let condition = conditions
        .find(|condition| condition["type"] == "ReplicaFailure" && condition["status"] == "True");
    let controller = PodOwner::Controller {
        kind: workload.kind(),
        name: workload.name(),
    };
    let is_its_failure = |event: &Value| {
        let involved = &event["involvedObject"];
        event["reason"] == "FailedCreate"
            && PodOwner::of_controller(involved.text("/kind"), involved.text("/name")) == controller
    };
    let failure = condition.or_else(|| objects.latest_warning(is_its_failure))?;
    Some(failure.text("/message"))
}

fn why_no_pod(
    objects: &NamespaceObjects,
    workload: &Value,
    webhook: &Registration,
) -> MessageAndFix {
    let name = NamespacedWorkload::of(workload);
    let has_status = !workload.at("/status/observedGeneration").is_null();
    let (state, fix) = if let Some(refusal) = pod_refusal(objects, workload) {
        let who = who_refuses(Refusal::quoted_in(refusal), webhook, name.namespace);
        let refusal = capped(refusal, LONGEST_REFUSAL);
        (
            format!("cannot create its pods, since {}: {refusal}", who.message),
            who.fix,
        )
    } else if workload.at("/spec/replicas") == 0 {
        ("is scaled to zero".into(), Fix::ScaleUp(name))
    } else if has_status && workload.at("/status/desiredNumberScheduled") == 0 {
        ("fits no node".into(), Fix::MendPlacement(name))
    } else {
        (
            "has no pod, and its status does not say why".into(),
            Fix::DescribeWorkload(name),
        )
    };
    MessageAndFix {
        message: format!("{} {state}", workload.title()),
        fix,
    }
}

fn who_refuses(refusal: Refusal<'_>, webhook: &Registration, namespace: String) -> MessageAndFix {
    let (who, fix) = match (refusal.webhook(), refusal) {
        (Some(name), _) if name == webhook.name => (
            "this webhook itself stops them",
            Fix::Bypass {
                webhook: webhook.to_string(),
            },
        ),
        (Some(name), _) => {
            return MessageAndFix {
                message: format!("the webhook {name} stops them"),
                fix: Fix::CheckOtherWebhook {
                    webhook: name.into(),
                },
            };
        }
        (_, Refusal::Forbidden(AdmissionPlugin::PodSecurity)) => (
            "Pod Security refuses them",
            Fix::MeetPodSecurity { namespace },
        ),
        (_, Refusal::Forbidden(AdmissionPlugin::ResourceQuota)) => (
            "a ResourceQuota refuses them",
            Fix::RaiseQuota { namespace },
        ),
        (_, Refusal::Forbidden(AdmissionPlugin::ServiceAccount)) => (
            "their ServiceAccount is missing",
            Fix::CreateServiceAccount { namespace },
        ),
        _ => ("the apiserver refuses them", Fix::MendRefusedPod),
    };
    MessageAndFix {
        message: who.into(),
        fix,
    }
}

/// A running pod that lacks a wanted label, and looks like the webhook's by another or by its name.
fn relabelled_pod<'a>(
    evidence: &'a Evidence,
    webhook: &Registration,
    wanted: &Labels,
) -> Option<&'a Value> {
    let shared_labels = |pod: &Value| {
        let labels = pod_labels(pod);
        wanted
            .iter()
            .filter(|(key, value)| labels.get(*key) == Some(value))
            .count()
    };
    let likely = likely_workloads(evidence, webhook)?;
    let likeness = |pod: &Value| {
        let is_likely = likely.iter().any(|found| found.name() == pod.name());
        shared_labels(pod) + usize::from(is_likely)
    };
    let workloads = evidence
        .namespace_objects(webhook)?
        .workloads
        .iter()
        .flatten();
    workloads
        .filter(|pod| pod.kind() == "Pod" && shared_labels(pod) < wanted.len() && likeness(pod) > 0)
        .max_by_key(|pod| likeness(pod))
}
