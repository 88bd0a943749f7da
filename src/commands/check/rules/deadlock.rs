//! Webhooks that fail closed on what they need in order to run. The reasoning is `recovery`'s.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::no_pods;
use crate::cluster::kinds;
use crate::commands::check::evidence::{Evidence, has_ended};
use crate::commands::check::finding::{Finding, Findings, Severity};
use crate::commands::check::fix::Fix;
use crate::record::finding_code::Fault;
use crate::recovery::{ClusterModel, Cycle, Loss, NodeGate, Stage, gates_new_nodes, may_gate};
use crate::util::text::some_of;
use crate::webhooks::Registration;

/// A cycle, with what shows that it has closed, if anything does.
struct SeenCycle {
    cycle: Cycle,
    sign: Option<String>,
}

pub fn check(evidence: &Evidence) -> Findings {
    let mut gating = evidence.registered.clone();
    // One whose Service is gone has another finding, which comes first.
    gating.retain(|webhook| may_gate(webhook) && !evidence.is_service_missing(webhook));
    let model = ClusterModel::new(&gating, &evidence.catalog, &objects(evidence));
    let chosen: HashSet<_> = evidence.chosen.iter().map(ToString::to_string).collect();
    let mut by_webhook = BTreeMap::<_, Vec<_>>::new();
    let cycles = cycles(evidence, &model);
    for seen in &cycles {
        let links = &seen.cycle.links;
        let fault = if links.len() > 1 {
            Fault::MutualDeadlock
        } else {
            Fault::SelfDeadlock
        };
        for link in links {
            by_webhook
                .entry((link.blocked_by, fault))
                .or_default()
                .push(seen);
        }
    }
    let mut findings = Findings::default();
    for ((index, fault), cycles) in &by_webhook {
        if chosen.contains(&model.webhooks[*index].to_string()) {
            findings.push(finding(
                evidence,
                &model,
                &model.webhooks[*index],
                *fault,
                cycles,
            ));
        }
    }
    for (index, webhook) in model.webhooks.iter().enumerate() {
        if chosen.contains(&webhook.to_string()) && model.backend_of(index).is_outside_cluster() {
            findings
                .found
                .extend(outside_cluster(evidence, &model, webhook));
        }
    }
    findings
}

/// The Services, workloads and pods that were read.
fn objects(evidence: &Evidence) -> Vec<Value> {
    let mut objects = evidence.workloads.clone();
    for read in evidence.services.values() {
        objects.extend(
            read.service
                .iter()
                .map(|service| kinds::SERVICES.with_type_meta(json!(service))),
        );
        objects.extend(
            read.pods
                .iter()
                .flatten()
                .map(|pod| kinds::PODS.with_type_meta(json!(pod))),
        );
    }
    objects
}

/// Each cycle once: those that have closed, those that one webhook's loss would, and then the rest.
fn cycles(evidence: &Evidence, model: &ClusterModel) -> Vec<SeenCycle> {
    let has_no_pod = |index: &usize| {
        let webhook = &model.webhooks[model.backends[*index].webhooks[0]];
        evidence.is_down(webhook) && evidence.pods(webhook).iter().all(has_ended)
    };
    let all = 0..model.backends.len();
    let now = Loss::PodsOf(all.clone().filter(has_no_pod).collect());
    let losses = [now]
        .into_iter()
        .chain(all.map(|index| Loss::PodsOf(vec![index])))
        .chain([Loss::Everything]);
    let mut found = Vec::new();
    let mut known = HashSet::new();
    for (position, loss) in losses.enumerate() {
        for cycle in model.after(&loss).cycles {
            let mut gates: Vec<_> = cycle
                .links
                .iter()
                .map(|link| (link.blocked_by, link.needs.clone()))
                .collect();
            gates.sort();
            if known.insert(gates) {
                let sign = sign_of(evidence, model, &cycle, position == 0);
                found.push(SeenCycle { cycle, sign });
            }
        }
    }
    found
}

/// What shows that a cycle has closed. `has_no_pods` says whether all its webhooks' pods are gone.
fn sign_of(
    evidence: &Evidence,
    model: &ClusterModel,
    cycle: &Cycle,
    has_no_pods: bool,
) -> Option<String> {
    let mut webhooks = cycle
        .links
        .iter()
        .map(|link| &model.webhooks[link.blocked_by]);
    if has_no_pods {
        let is_proven = |webhook| no_pods::is_refused_by_itself(evidence, webhook);
        let is_certain = cycle.doubt.is_none() || webhooks.any(is_proven);
        let sign = if cycle.links.len() > 1 {
            "none has a pod now, so they"
        } else {
            "it has none now, so it"
        };
        return is_certain.then(|| format!("{sign} cannot come back"));
    }
    let unready: Vec<_> = evidence
        .nodes
        .iter()
        .filter(|node| node.is_unready)
        .map(|node| &node.name)
        .collect();
    let is_about_nodes = cycle
        .links
        .iter()
        .any(|link| matches!(link.stage, Stage::Nodes | Stage::NodeNetwork));
    let has_closed = is_about_nodes
        && cycle.doubt.is_none()
        && !unready.is_empty()
        && webhooks.all(|webhook| evidence.is_down(webhook));
    has_closed.then(|| {
        format!(
            "it is down now, and these nodes are not ready: {}",
            some_of(&unready, 3)
        )
    })
}

fn finding(
    evidence: &Evidence,
    model: &ClusterModel,
    webhook: &Registration,
    fault: Fault,
    cycles: &[&SeenCycle],
) -> Finding {
    let first = cycles
        .iter()
        .find(|seen| seen.sign.is_some())
        .unwrap_or(&cycles[0]);
    let stages = || first.cycle.links.iter().map(|link| link.stage);
    let consequence = match &first.sign {
        Some(sign) => sign,
        None if fault == Fault::MutualDeadlock => "if they go down together, neither can come back",
        None if stages().all(|stage| matches!(stage, Stage::WebhookPods | Stage::Controllers)) => {
            "if all its pods go, it cannot come back"
        }
        None => "if it is down when nodes are replaced or upgraded, it cannot come back",
    };
    let mut message = format!("{}; {consequence}", first.cycle.story(model));
    let others = cycles.iter().filter(|seen| !std::ptr::eq(**seen, *first));
    let others: Vec<_> = others
        .flat_map(|seen| &seen.cycle.links)
        .map(|link| &link.needs)
        .collect();
    if !others.is_empty() {
        message += &format!(". The same goes for {}", some_of(&others, 4));
    }
    let fix = Fix::Exempt {
        exemptions: cycles
            .iter()
            .map(|seen| seen.cycle.exemption.clone())
            .collect(),
        has_happened: first.sign.is_some(),
    };
    let severity = if first.sign.is_some() {
        Severity::Error
    } else {
        Severity::Warning
    };
    blocking_the_network(
        evidence,
        model,
        webhook,
        Finding::new(severity, fault, webhook, message, fix),
    )
}

/// A webhook that has been refusing the pods of the nodes' network is the cause, if it cannot be reached.
fn blocking_the_network(
    evidence: &Evidence,
    model: &ClusterModel,
    webhook: &Registration,
    mut finding: Finding,
) -> Finding {
    let mut blocked = evidence.blocked_workloads(webhook);
    blocked.retain(|title| model.is_needed_by_nodes(title));
    if !blocked.is_empty() {
        finding.is_suspected_cause = true;
        finding.message += &format!(
            ". Its failures have been stopping the pods of {}, without which it cannot be reached",
            some_of(&blocked, 3)
        );
    }
    finding
}

/// A webhook outside the cluster needs no pod, but the way to it may lead through the nodes.
fn outside_cluster(
    evidence: &Evidence,
    model: &ClusterModel,
    webhook: &Registration,
) -> Option<Finding> {
    let NodeGate {
        needs: gated,
        stage,
        exemption,
    } = gates_new_nodes(model, webhook)?;
    let message = format!(
        "it fails closed on {gated}, so while it cannot be reached, a node that joins or reboots \
         cannot bring its pod network up"
    );
    let fix = Fix::Exempt {
        exemptions: vec![exemption],
        has_happened: false,
    };
    let finding = blocking_the_network(
        evidence,
        model,
        webhook,
        Finding::warning(Fault::SelfDeadlock, webhook, message, fix),
    );
    // Otherwise gating pods is what such a webhook is for.
    (finding.is_suspected_cause || stage == Stage::Nodes).then_some(finding)
}
