//! Bringing back whatever can return, and finding the cycles that keep the rest down.

use std::collections::{BTreeMap, BTreeSet};

use super::gates::{Called, Gates, is_called};
use super::model::{ClusterModel, ComponentRole};
use super::outcome::Loss;
use super::writes::{self, RecoveryWrite, Stage};
use crate::util::json::Fields;

/// Something that is lost, and what it takes to return.
pub(super) struct Part {
    pub name: String,
    pub stage: Stage,
    pub writes: Vec<RecoveryWrite>,
    /// The parts that must be back first, each with a doubt if it may not be needed.
    needs: Vec<(usize, Option<&'static str>)>,
    /// The backend that is up once it is back.
    pub backend: Option<usize>,
}

/// What a part is waiting for.
#[derive(Clone)]
pub(super) struct Wait {
    /// The part that must be back first.
    pub on: usize,
    /// The index of the refused write, and of the webhook that refuses it, if that is why.
    pub gate: Option<(usize, usize)>,
    /// What it depends on whether the part really waits.
    pub doubt: Option<String>,
}

/// The parts that a loss takes down: the cluster's own, and the pods of these backends.
pub(super) fn lost_parts(model: &ClusterModel, loss: &Loss, backends: &[usize]) -> Vec<Part> {
    let mut parts = Vec::new();
    let mut add = |name: &str, stage, writes, needs, backend| {
        parts.push(Part {
            name: name.into(),
            stage,
            writes,
            needs,
            backend,
        });
        (parts.len() - 1, None)
    };
    let mut for_any_pod = Vec::new();
    let mut leading = writes::leader_leases();
    if *loss == Loss::Everything {
        for_any_pod.push(add(
            "the apiserver",
            Stage::Apiserver,
            writes::of_apiserver(),
            Vec::new(),
            None,
        ));
        leading.push(writes::controller_token());
    }
    for_any_pod.push(add(
        "the controllers",
        Stage::Controllers,
        leading,
        for_any_pod.clone(),
        None,
    ));
    let mut components = Vec::new();
    if *loss == Loss::Everything {
        for_any_pod.push(add(
            "the nodes",
            Stage::Nodes,
            writes::of_new_node(),
            for_any_pod.clone(),
            None,
        ));
        let mut sorted: Vec<_> = model.components.iter().collect();
        sorted.sort_by_key(|(role, _)| *role == ComponentRole::Tunnel);
        for (role, source) in sorted {
            let mut needs = for_any_pod.clone();
            if *role == ComponentRole::Tunnel {
                needs.extend(network_needs(&components, &source.pod));
            }
            let what = match role {
                ComponentRole::NetworkPlugin => "the network plugin's pods",
                _ => "the pods",
            };
            let writes = writes::of_pod(source, &format!("{what} of {}", source.title));
            components.push((
                *role,
                add(&source.title, Stage::NodeNetwork, writes, needs, None).0,
            ));
        }
    }
    for &index in backends {
        let backend = &model.backends[index];
        for source in &backend.workloads {
            let mut writes = writes::of_pod(
                source,
                &format!("its own pods in {}", source.pod.namespace()),
            );
            writes.extend(writes::of_endpoints(backend));
            let needs = [for_any_pod.clone(), network_needs(&components, &source.pod)].concat();
            add(
                &backend.address.to_string(),
                Stage::WebhookPods,
                writes,
                needs,
                Some(index),
            );
        }
    }
    parts
}

/// The components without which a pod cannot run, or cannot be reached.
fn network_needs(
    components: &[(ComponentRole, usize)],
    pod: &serde_json::Value,
) -> Vec<(usize, Option<&'static str>)> {
    let is_on_host = pod.at("/spec/hostNetwork") == true;
    let need = |(role, part): &(ComponentRole, usize)| match (role, is_on_host) {
        (ComponentRole::NetworkPlugin | ComponentRole::PossibleNetworkPlugin, true) => None,
        (ComponentRole::PossibleNetworkPlugin, false) => {
            Some((*part, Some("whether that DaemonSet is the network plugin")))
        }
        (ComponentRole::KubeProxy, true) => Some((
            *part,
            Some("whether the apiserver reaches Services through kube-proxy"),
        )),
        _ => Some((*part, None)),
    };
    components.iter().filter_map(need).collect()
}

/// How far the parts get.
pub(super) struct Progress {
    /// The parts that return, in waves. Those of one wave need only earlier ones.
    pub waves: Vec<Vec<usize>>,
    /// What each of the others waits for.
    pub waits: BTreeMap<usize, Wait>,
}

/// The state while parts return.
struct Returning<'a, 'g> {
    model: &'a ClusterModel,
    parts: &'a [Part],
    gates: &'a mut Gates<'g>,
    /// Whether what may stop a part is taken to.
    assumes_worst: bool,
    is_back: Vec<bool>,
    /// For each backend that is down, its first part.
    down: BTreeMap<usize, usize>,
}

/// Lets each part return as soon as it can.
pub(super) fn bring_back(
    model: &ClusterModel,
    parts: &[Part],
    gates: &mut Gates<'_>,
    assumes_worst: bool,
) -> Progress {
    let backends = parts.iter().enumerate().rev();
    let down = backends
        .filter_map(|(index, part)| Some((part.backend?, index)))
        .collect();
    let mut state = Returning {
        model,
        parts,
        gates,
        assumes_worst,
        is_back: vec![false; parts.len()],
        down,
    };
    let mut progress = Progress {
        waves: Vec::new(),
        waits: BTreeMap::new(),
    };
    let mut waiting_on = BTreeMap::<usize, Vec<usize>>::new();
    let mut to_try: Vec<usize> = (0..parts.len()).collect();
    while !to_try.is_empty() {
        let mut wave = Vec::new();
        for part in std::mem::take(&mut to_try) {
            progress.waits.remove(&part);
            match state.wait_of(part) {
                Some(wait) => {
                    waiting_on.entry(wait.on).or_default().push(part);
                    progress.waits.insert(part, wait);
                }
                None => wave.push(part),
            }
        }
        for &part in &wave {
            state.is_back[part] = true;
            let first = parts[part]
                .backend
                .and_then(|backend| state.down.remove(&backend));
            for awaited in [part].into_iter().chain(first) {
                to_try.extend(waiting_on.remove(&awaited).unwrap_or_default());
            }
        }
        to_try.sort_unstable();
        progress.waves.push(wave);
    }
    // One workload is enough for a Service.
    progress.waits.retain(|part, _| {
        parts[*part]
            .backend
            .is_none_or(|backend| state.down.contains_key(&backend))
    });
    progress.waves.retain(|wave| !wave.is_empty());
    progress
}

impl Returning<'_, '_> {
    fn wait_of(&mut self, index: usize) -> Option<Wait> {
        let part = &self.parts[index];
        for (position, write) in part.writes.iter().enumerate() {
            for webhook in self
                .gates
                .candidates(write)
                .iter()
                .flat_map(|group| group.iter())
            {
                let Some(on) = self.down.get(&self.model.backend_of[*webhook]) else {
                    continue;
                };
                let doubt = match is_called(self.model, &self.gates.webhooks[webhook], write) {
                    Called::Yes => None,
                    Called::Perhaps(doubt) if self.assumes_worst => Some(doubt),
                    _ => continue,
                };
                return Some(Wait {
                    on: *on,
                    gate: Some((position, *webhook)),
                    doubt,
                });
            }
        }
        let mut needs = part.needs.iter();
        let (on, doubt) = needs
            .find(|(on, doubt)| !self.is_back[*on] && (doubt.is_none() || self.assumes_worst))?;
        Some(Wait {
            on: *on,
            gate: None,
            doubt: doubt.map(Into::into),
        })
    }
}

/// The cycles among the waits, each as its parts in order. A part waits for one other at a time, so
/// they share no part.
pub(super) fn cycles(waits: &BTreeMap<usize, Wait>) -> Vec<Vec<usize>> {
    let mut seen = BTreeSet::new();
    let mut found = Vec::new();
    for start in waits.keys().rev() {
        let mut path = Vec::new();
        let mut part = *start;
        while seen.insert(part) {
            path.push(part);
            part = waits[&part].on;
        }
        if let Some(entry) = path.iter().position(|earlier| *earlier == part) {
            found.push(path.split_off(entry));
        }
    }
    found.reverse();
    found
}
