//! Tracing what a workload's controllers would create, under the owners that really exist.

use anyhow::Result;
use kube::core::Selector;
use serde_json::Value;

use super::differences::meaningful_changes;
use super::findings::{self, TraceFinding};
use super::request::{TracedRequest, child_kind};
use super::result::{StepOutcome, StepType, TraceStep};
use super::tracer::{RequestTracer, UnredactedTrace};
use crate::cluster::kinds::{self, Kind};
use crate::cluster::{ApiError, Cluster, labels};
use crate::manifests::workload_pod::{
    TEMPLATE_HASH, intermediate_of, makes_pods, pod_of, template_of,
};
use crate::output::NotChecked;
use crate::util::json::{Fields, typed};
use crate::util::text::shell_word;

/// How many of a workload's own labels and annotations are tried on its pod one by one.
const MOST_KEYS_TRIED: usize = 16;
/// The starts of the keys that tools put on every workload for their own use.
const BOOKKEEPING_KEYS: [&str; 4] = [
    "kubectl.kubernetes.io/",
    "deployment.kubernetes.io/",
    "meta.helm.sh/",
    "helm.sh/",
];

/// A workload, as it would be stored and as it is.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub object: &'a Value,
    /// Whether `object` has been through admission, and so has its defaults.
    pub is_admitted: bool,
    pub live: Option<&'a Value>,
}

/// The object that a pod is made from.
struct PodOwner {
    object: Value,
    /// Whether an object of its name exists, for a webhook to look up.
    exists: bool,
    /// The uids of everything that owns the workload's running pods.
    uids: Vec<Value>,
}

impl RequestTracer<'_> {
    /// Traces the children of an object, if it has a pod template.
    pub async fn trace_children(&mut self, workload: Workload<'_>) -> Result<()> {
        let owner = self.pod_owner(workload).await?;
        let Some(pod) = pod_of(&owner.object) else {
            return Ok(());
        };
        let (request, note) =
            TracedRequest::by_controller(self.cluster, workload.object, &owner.object, pod).await;
        let Some(mut traced) = self.trace(&request).await? else {
            return Ok(());
        };
        traced.trace.assumed = !makes_pods(workload.object);
        if traced.trace.assumed && traced.trace.message.is_some() {
            let what = format!("a pod of {}", workload.object.title());
            let reason = "its kind is not known to make pods of its template as it is, and such a pod would be refused";
            self.result.not_checked.push(NotChecked::new(what, reason));
            return Ok(());
        }
        traced.notes.extend(note);
        let calls_a_webhook =
            |step: &TraceStep| step.timeout_ms.is_some() && step.outcome != StepOutcome::Skipped;
        if !owner.exists && traced.trace.steps.iter().any(calls_a_webhook) {
            traced.notes.push(NotChecked::new(
                format!(
                    "what a webhook does that looks up the owner of {}",
                    request.title()
                ),
                format!(
                    "its {} does not exist yet, so a change such as VPA's may be missing",
                    owner.object.kind()
                ),
            ));
        }
        if !traced.has_failed_mutator() {
            let found = self
                .keys_not_on_template(workload.object, &request, &traced)
                .await?;
            traced.trace.findings.extend(found);
        }
        self.compare_running_pods(workload, &owner, &mut traced)
            .await;
        self.finish(&request, traced);
        Ok(())
    }

    /// Traces the ReplicaSet or Job between a workload and its pods, if there is one.
    async fn pod_owner(&mut self, workload: Workload<'_>) -> Result<PodOwner> {
        let mut owner = PodOwner {
            object: workload.object.clone(),
            exists: workload.live.is_some(),
            uids: workload
                .live
                .iter()
                .map(|live| live.at("/metadata/uid").clone())
                .collect(),
        };
        let Some(child) = intermediate_of(workload.object) else {
            return Ok(owner);
        };
        let kind = child_kind(&child);
        owner.object = self.trace_intermediate(workload, child).await?;
        let mut siblings = match workload.live {
            Some(live) => match owned(self.cluster, kind, live, &owner.uids).await {
                Ok(siblings) => siblings,
                Err(error) => {
                    let what = format!("the live {}s of {}", kind.kind, live.title());
                    self.result
                        .not_checked
                        .push(NotChecked::refused(what, error.message));
                    Vec::new()
                }
            },
            None => Vec::new(),
        };
        siblings.sort_by(|a, b| {
            a.text("/metadata/creationTimestamp")
                .cmp(b.text("/metadata/creationTimestamp"))
        });
        owner
            .uids
            .extend(siblings.iter().map(|one| one.at("/metadata/uid").clone()));
        owner.exists = !siblings.is_empty();
        if let Some(current) = siblings
            .iter()
            .find(|one| has_template_of(one, workload.object))
        {
            owner.object = current.clone();
        } else if let Some(newest) = siblings.last() {
            // It leads a webhook to the same workload as the one that the controller will make.
            for key in ["name", "uid"] {
                owner.object["metadata"][key] = newest["metadata"][key].clone();
            }
        }
        Ok(owner)
    }

    /// Returns the child as it would be stored, or if it is refused, as it is.
    async fn trace_intermediate(&mut self, workload: Workload<'_>, child: Value) -> Result<Value> {
        let parent = workload.object;
        let (request, note) =
            TracedRequest::by_controller(self.cluster, parent, parent, child.clone()).await;
        let resource = request.resource();
        if !self.plan.chain.covers(resource) && !self.plan.chain.mutates_before_webhooks(resource) {
            // It is not worth showing, but the apiserver gives a Job's pods their labels.
            return Ok(request
                .send_unchanged(self.cluster)
                .await?
                .object
                .unwrap_or(child));
        }
        let Some(mut traced) = self.trace(&request).await? else {
            return Ok(child);
        };
        traced.notes.extend(note);
        if parent.kind() == "Deployment" && workload.is_admitted {
            let found = findings::child_differs(&traced.trace.steps, &traced.trace.changes);
            traced.trace.findings.extend(found);
        }
        Ok(self.finish(&request, traced).unwrap_or(child))
    }

    /// Tries the workload's own labels and annotations on its pod, to see whether a mutator that
    /// left the pod alone was waiting for one.
    async fn keys_not_on_template(
        &self,
        workload: &Value,
        pod: &TracedRequest,
        traced: &UnredactedTrace,
    ) -> Result<Vec<TraceFinding>> {
        let mutators = traced.trace.names_of(TraceStep::is_mutation);
        let is_idle = |step: &TraceStep| {
            matches!(
                step.step_type,
                StepType::Mutating | StepType::MutatingPolicy
            ) && !step.for_other_kinds
                && !mutators.contains(&step.name())
        };
        let keys = keys_only_on(workload, pod.object());
        if keys.is_empty()
            || !traced.admitted.is_object()
            || !traced.trace.steps.iter().any(is_idle)
        {
            return Ok(Vec::new());
        }
        let pod_with = |keys: &[(&str, &str)]| {
            let mut object = pod.object().clone();
            for (map, key) in keys {
                object["metadata"][map][key] = workload["metadata"][map][key].clone();
            }
            pod.with_object(object)
        };
        let has_effect = async |keys: &[(&str, &str)]| {
            let request = pod_with(keys);
            let Ok(admitted) = request.send_unchanged(self.client()).await?.object else {
                return anyhow::Ok(false);
            };
            let is_known = |path| {
                traced
                    .trace
                    .changes
                    .iter()
                    .any(|change| change.path == path)
            };
            Ok(meaningful_changes(request.object(), &admitted)
                .into_iter()
                .any(|change| !is_known(change.path)))
        };
        if !has_effect(&keys).await? {
            return Ok(Vec::new());
        }
        let mut effective = Vec::new();
        for key in keys.iter().take(MOST_KEYS_TRIED) {
            if has_effect(&[*key]).await? {
                effective.push(*key);
            }
        }
        // It may take several together.
        if effective.is_empty() {
            effective = keys;
        }
        let steps = self
            .mutation_steps(&pod_with(&effective), &Value::Null)
            .await?;
        let named = |(map, key): &(&str, &str)| format!("the {} {key}", map.trim_end_matches('s'));
        let keys: Vec<_> = effective.iter().map(named).collect();
        let woken = steps
            .iter()
            .filter(|step| step.is_mutation() && is_idle(step));
        Ok(woken
            .map(|step| findings::not_on_template(step, &keys, workload))
            .collect())
    }

    /// Adds the findings on running pods that lack what the traced one was given.
    async fn compare_running_pods(
        &self,
        workload: Workload<'_>,
        owner: &PodOwner,
        traced: &mut UnredactedTrace,
    ) {
        // If the template is about to change, so are the pods.
        let Some(live) = workload
            .live
            .filter(|live| template_of(live) == template_of(workload.object))
        else {
            return;
        };
        let steps = &traced.trace.steps;
        if !steps.iter().any(TraceStep::is_mutation) {
            return;
        }
        let mut pods = match owned(self.cluster, kinds::PODS, live, &owner.uids).await {
            Ok(pods) => pods,
            Err(error) => {
                let what = format!(
                    "whether the running pods of {} lack these changes",
                    live.title()
                );
                return traced.notes.push(NotChecked::refused(what, error.message));
            }
        };
        pods.retain(|pod| {
            pod.at("/metadata/deletionTimestamp").is_null()
                && !matches!(pod.text("/status/phase"), "Succeeded" | "Failed")
        });
        let last = steps
            .iter()
            .rev()
            .find_map(|step| step.object_after.as_ref());
        let new_pod = Some(&traced.admitted)
            .filter(|pod| pod.is_object())
            .or(last);
        let restart = match live.kind() {
            kind @ ("Deployment" | "StatefulSet" | "DaemonSet") => {
                self.cluster.with_cluster_flags(&format!(
                    "kubectl rollout restart {}/{} -n {}",
                    kind.to_lowercase(),
                    shell_word(live.name()),
                    shell_word(live.namespace())
                ))
            }
            _ => "Delete those pods, so that they are made again.".into(),
        };
        let found =
            findings::missing_from_pods(steps, new_pod.unwrap_or(&Value::Null), &pods, &restart);
        traced.trace.findings.extend(found);
    }
}

/// The objects of a kind that a workload selects, and that one of these uids owns.
async fn owned(
    cluster: &Cluster,
    kind: Kind,
    workload: &Value,
    uids: &[Value],
) -> Result<Vec<Value>, ApiError> {
    let selector: Selector = labels::parse(typed(workload.at("/spec/selector")));
    let is_owned = |object: &Value| {
        let mut references = object.list("/metadata/ownerReferences").iter();
        references.any(|reference| uids.contains(&reference["uid"]))
    };
    let keep = |object| is_owned(&object).then(|| kind.with_type_meta(object));
    cluster
        .list_keeping(kind, workload.namespace(), &selector.to_string(), keep)
        .await
}

/// Whether a ReplicaSet is the one that a Deployment's controller takes for its current one.
fn has_template_of(replica_set: &Value, deployment: &Value) -> bool {
    let differences = meaningful_changes(
        replica_set.at("/spec/template"),
        deployment.at("/spec/template"),
    );
    deployment.kind() == "Deployment"
        && differences
            .iter()
            .all(|change| change.path.ends_with(TEMPLATE_HASH))
}

/// The annotations and labels that a workload has and its pod lacks, each as its map and its key.
fn keys_only_on<'w>(workload: &'w Value, pod: &Value) -> Vec<(&'static str, &'w str)> {
    let mut found = Vec::new();
    for map in ["annotations", "labels"] {
        for (key, _) in workload["metadata"][map].as_object().into_iter().flatten() {
            let is_bookkeeping = BOOKKEEPING_KEYS.iter().any(|start| key.starts_with(start));
            if !is_bookkeeping && pod["metadata"][map][key].is_null() {
                found.push((map, key.as_str()));
            }
        }
    }
    found
}
