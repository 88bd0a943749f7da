//! Why a Service selects no pod: its workload's own reason first, and the selector last.

use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};

use super::leftovers::{likely_workloads, namespace_loss, orphaned, removal};
use super::report::Report;
use super::surroundings::Surroundings;
use super::survey::Survey;
use crate::cluster::{Labels, Object, ServiceFields, labels, suggest};
use crate::util::json::{Fields, typed};
use crate::util::text::{capped, shell_word};
use crate::webhooks::Registration;
use crate::webhooks::workload::{service_selects, template};

const LONGEST_REASON: usize = 600;

fn labels_of(workload: &Value) -> Labels {
    typed(
        template(workload)
            .unwrap_or(workload)
            .at("/metadata/labels"),
    )
}

/// The workloads whose pods the Service would select.
fn selected<'a>(around: &'a Surroundings, service: &Service) -> Vec<&'a Value> {
    let (service, all) = (json!(service), around.workloads.iter().flatten());
    all.filter(|workload| workload.kind() != "Pod" && service_selects(&service, workload))
        .collect()
}

/// What the apiserver last said when the workload's controller asked for a pod.
fn refusal<'a>(around: &'a Surroundings, workload: &'a Value) -> Option<&'a str> {
    if workload.at("/spec/replicas") == 0 {
        return None;
    }
    let mut conditions = workload.list("/status/conditions").iter();
    let failure = conditions
        .find(|condition| condition["type"] == "ReplicaFailure" && condition["status"] == "True");
    let is_its_own = |event: &Value| {
        let (kind, name) = (
            event.text("/involvedObject/kind"),
            event.text("/involvedObject/name"),
        );
        let owner = match (kind, name.rsplit_once('-')) {
            ("ReplicaSet", Some((deployment, _))) => ("Deployment", deployment),
            _ => (kind, name),
        };
        event["reason"] == "FailedCreate" && owner == (workload.kind(), workload.name())
    };
    Some(
        failure
            .or_else(|| around.latest_warning(is_its_own))?
            .text("/message"),
    )
}

/// The webhook that a refusal names.
fn webhook_in(refusal: &str) -> Option<&str> {
    let (_, rest) = refusal.split_once("webhook \"")?;
    rest.split('"').next()
}

/// Whether the webhook's own pods are known to have been stopped by it.
pub fn is_refused_by_itself(survey: &Survey, webhook: &Registration) -> bool {
    let (Some(around), Some(service)) = (survey.surroundings_of(webhook), survey.service(webhook))
    else {
        return false;
    };
    let mut refusals = selected(around, service)
        .into_iter()
        .filter_map(|workload| refusal(around, workload));
    refusals.any(|refusal| webhook_in(refusal) == Some(&webhook.name))
}

/// Who refuses the pods, and the fix.
fn refuser(refusal: &str, webhook: &Registration, namespace: &str) -> (String, String) {
    let (who, fix) = match webhook_in(refusal) {
        Some(name) if name == webhook.name => (
            "this webhook itself stops them",
            format!(
                "let them past it while they start: {}",
                suggest(&format!("bypass {}", shell_word(&webhook.to_string())))
            ),
        ),
        Some(name) => {
            let fix = format!(
                "see to that webhook first: {}",
                suggest(&format!("check {}", shell_word(name)))
            );
            return (format!("the webhook {name} stops them"), fix);
        }
        None if refusal.contains("violates PodSecurity") => (
            "Pod Security refuses them",
            format!(
                "set what the message asks for in its pod template, or lower the label pod-security.kubernetes.io/enforce of the namespace {namespace}"
            ),
        ),
        None if refusal.contains("quota") => (
            "a ResourceQuota refuses them",
            format!(
                "raise the quota, or give the pods the requests and limits that it asks for: kubectl -n {namespace} describe resourcequota"
            ),
        ),
        None if refusal.contains("error looking up service account") => (
            "their ServiceAccount is missing",
            format!(
                "create it, or mend serviceAccountName: kubectl -n {namespace} get serviceaccounts"
            ),
        ),
        None => (
            "the apiserver refuses them",
            "mend what the message names".into(),
        ),
    };
    (who.into(), fix)
}

fn own_reason(around: &Surroundings, workload: &Value, webhook: &Registration) -> (String, String) {
    let (title, namespace) = (workload.title(), workload.namespace());
    let object = format!("{}/{}", workload.kind().to_lowercase(), workload.name());
    let describe = format!("kubectl -n {namespace} describe {object}");
    if let Some(refusal) = refusal(around, workload) {
        let (who, fix) = refuser(refusal, webhook, namespace);
        (
            format!(
                "{title} cannot create its pods, since {who}: {}",
                capped(refusal, LONGEST_REASON)
            ),
            fix,
        )
    } else if workload.at("/spec/replicas") == 0 {
        (
            format!("{title} is scaled to zero"),
            format!("kubectl -n {namespace} scale {object} --replicas 2"),
        )
    } else if workload.at("/status/desiredNumberScheduled") == 0
        && !workload.at("/status/observedGeneration").is_null()
    {
        (
            format!("{title} fits no node"),
            format!("see its nodeSelector and tolerations: {describe}"),
        )
    } else {
        (
            format!("{title} has no pod, and its status does not say why"),
            describe,
        )
    }
}

/// A running pod that looks like the webhook's, by a label or by its name.
fn relabelled<'a>(
    survey: &'a Survey,
    webhook: &Registration,
    wanted: &Labels,
) -> Option<&'a Value> {
    let shared = |pod: &Value| {
        let labels = labels_of(pod);
        wanted
            .iter()
            .filter(|(key, value)| labels.get(*key) == Some(value))
            .count()
    };
    let likely = likely_workloads(survey, webhook)?;
    let all = survey.surroundings_of(webhook)?.workloads.iter().flatten();
    let pods = all.filter(|pod| pod.kind() == "Pod" && shared(pod) < wanted.len());
    let likeness = |pod: &Value| {
        shared(pod) + usize::from(likely.iter().any(|found| found.name() == pod.name()))
    };
    pods.filter(|pod| likeness(pod) > 0)
        .max_by_key(|pod| likeness(pod))
}

/// The reason and the fix.
pub fn explain(
    survey: &Survey,
    webhook: &Registration,
    service: &Service,
    report: &mut Report,
) -> (String, String) {
    let (namespace, selector) = (
        service.namespace(),
        service.pod_selector().unwrap_or_default(),
    );
    let unselected = format!("no running pod has the labels {selector}");
    let look = format!("kubectl -n {namespace} get deployments,pods --show-labels");
    if let Some(loss) = namespace_loss(survey, namespace) {
        orphaned(
            survey,
            webhook,
            &format!("its namespace {namespace} {loss}, and its pods have gone"),
            report,
        );
        return (unselected, removal(survey, webhook));
    }
    let Some(around) = survey
        .surroundings_of(webhook)
        .filter(|around| around.workloads.is_some())
    else {
        return (
            unselected,
            format!("see whether its workload is there, and what it says: {look}"),
        );
    };
    let workloads = selected(around, service);
    if let Some(workload) = workloads
        .into_iter()
        .max_by_key(|workload| refusal(around, workload).is_some())
    {
        return own_reason(around, workload, webhook);
    }
    let pod = service
        .pod_labels()
        .and_then(|wanted| relabelled(survey, webhook, wanted));
    let mismatch = pod.and_then(|pod| {
        labels::mismatch(
            &selector,
            &labels_of(pod),
            &format!("the pod {}", pod.name()),
        )
    });
    match mismatch {
        Some(mismatch) => (
            format!("its selector {mismatch}"),
            format!(
                "if that pod is the webhook's, mend the selector: kubectl -n {namespace} edit service {}",
                service.name()
            ),
        ),
        None => (
            format!(
                "{unselected}, and no Deployment, StatefulSet or DaemonSet in {namespace} would make one"
            ),
            removal(survey, webhook),
        ),
    }
}
