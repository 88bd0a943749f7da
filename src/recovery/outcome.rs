//! What comes of a loss: the order in which things return, or the cycles that stop them.

use std::collections::BTreeMap;

use super::exemption::Exemption;
use super::gates::{Called, Gates, is_called, may_gate};
use super::model::ClusterModel;
use super::order::{Part, Progress, bring_back, cycles, lost_parts};
use super::writes::Stage;
use crate::util::string_enum;
use crate::webhooks::Registration;

/// How often the cycles that are left are broken. Each round breaks all that it can see at once.
const MOST_ROUNDS: usize = 24;

/// What is lost.
#[derive(Clone, Debug, PartialEq)]
pub enum Loss {
    /// All the pods of the backends with these indices.
    PodsOf(Vec<usize>),
    /// Every pod and every node, as in a cold start or a restore.
    Everything,
}

impl Loss {
    fn backends(&self, model: &ClusterModel) -> Vec<usize> {
        match self {
            Self::PodsOf(backends) => backends.clone(),
            Self::Everything => (0..model.backends.len()).collect(),
        }
    }
}

string_enum! {
    /// Whether what was lost comes back by itself.
    Recovery {
        Recovers = "recovers",
        Unknown = "unknown",
        Stuck = "stuck",
    }
}

/// One step of a cycle: a webhook needs a write, which another must admit. Both are indices.
#[derive(Clone)]
pub struct CycleLink {
    pub webhook: usize,
    pub needs: String,
    pub stage: Stage,
    pub blocked_by: usize,
}

/// Webhooks that each wait for the next, or one that waits for itself.
#[derive(Clone)]
pub struct Cycle {
    pub links: Vec<CycleLink>,
    /// What it depends on whether the cycle is real, if that is not certain.
    pub doubt: Option<String>,
    pub exemption: Exemption,
}

impl Cycle {
    /// For example "a needs its own pods in x, which b must admit; b needs …, which a must admit".
    pub fn story(&self, model: &ClusterModel) -> String {
        let sentence = |link: &CycleLink| {
            let [webhook, gate] =
                [link.webhook, link.blocked_by].map(|index| &model.webhooks[index].name);
            let gate = if link.webhook == link.blocked_by {
                "it"
            } else {
                gate
            };
            format!("{webhook} needs {}, which {gate} must admit", link.needs)
        };
        let story = self
            .links
            .iter()
            .map(sentence)
            .collect::<Vec<_>>()
            .join("; ");
        match &self.doubt {
            Some(doubt) => format!("{story}, depending on {doubt}"),
            None => story,
        }
    }
}

/// What comes of a loss.
pub struct Outcome {
    pub recovery: Recovery,
    /// The names of what returns by itself, in waves.
    pub order: Vec<Vec<String>>,
    /// The cycles, the certain ones first. Their exemptions together let everything return.
    pub cycles: Vec<Cycle>,
    /// False if there are more cycles than were looked for.
    pub has_all_cycles: bool,
}

/// What a webhook refuses of all that a new node needs.
pub struct NodeGate {
    /// The first such write, in words.
    pub needs: String,
    pub stage: Stage,
    pub exemption: Exemption,
}

/// Whether a webhook that cannot be reached keeps a node from joining, or from getting its network.
pub fn gates_new_nodes(model: &ClusterModel, webhook: &Registration) -> Option<NodeGate> {
    let parts = lost_parts(model, &Loss::Everything, &[]);
    let of_nodes = parts
        .iter()
        .filter(|part| matches!(part.stage, Stage::Nodes | Stage::NodeNetwork));
    let writes = of_nodes.flat_map(|part| part.writes.iter().map(|write| (part.stage, write)));
    let gated: Vec<_> = writes
        .filter(|(_, write)| is_called(model, webhook, write) == Called::Yes)
        .collect();
    let (stage, first) = gated.first()?;
    Some(NodeGate {
        needs: first.what.clone(),
        stage: *stage,
        exemption: Exemption::of(webhook.into(), gated.iter().map(|(_, write)| *write)),
    })
}

impl ClusterModel {
    /// Works out what comes of a loss.
    pub fn after(&self, loss: &Loss) -> Outcome {
        let backends = loss.backends(self);
        let parts = lost_parts(self, loss, &backends);
        let lost = backends
            .iter()
            .flat_map(|index| &self.backends[*index].webhooks);
        let gating = lost.filter(|index| may_gate(&self.webhooks[**index]));
        let mut webhooks: BTreeMap<_, _> = gating
            .map(|index| (*index, self.webhooks[*index].clone()))
            .collect();
        // In a cold start, a backend that gates nothing holds up nothing but itself.
        let is_in_doubt = |backend: &usize| {
            let backend = &self.backends[*backend];
            let gates = backend
                .webhooks
                .iter()
                .any(|index| webhooks.contains_key(index));
            backend.doubt.is_some() && (gates || *loss != Loss::Everything)
        };
        let mut outcome = Outcome {
            recovery: if backends.iter().any(is_in_doubt) {
                Recovery::Unknown
            } else {
                Recovery::Recovers
            },
            order: Vec::new(),
            cycles: Vec::new(),
            has_all_cycles: false,
        };
        let mut assumes_worst = false;
        for round in 0..MOST_ROUNDS {
            let progress = bring_back(
                self,
                &parts,
                &mut Gates::new(self, &webhooks),
                assumes_worst,
            );
            if round == 0 {
                let names =
                    |wave: &Vec<usize>| wave.iter().map(|part| parts[*part].name.clone()).collect();
                outcome.order = progress.waves.iter().map(names).collect();
            }
            if progress.waits.is_empty() && assumes_worst {
                outcome.has_all_cycles = true;
                break;
            }
            if progress.waits.is_empty() {
                assumes_worst = true;
                continue;
            }
            outcome.recovery = outcome.recovery.max(if assumes_worst {
                Recovery::Unknown
            } else {
                Recovery::Stuck
            });
            for members in cycles(&progress.waits) {
                outcome
                    .cycles
                    .extend(self.break_cycle(&parts, &progress, &members, &mut webhooks));
            }
        }
        outcome
    }

    /// Describes the cycle of these parts, and makes the exemption that breaks it in `webhooks`.
    fn break_cycle(
        &self,
        parts: &[Part],
        progress: &Progress,
        members: &[usize],
        webhooks: &mut BTreeMap<usize, Registration>,
    ) -> Option<Cycle> {
        let waits = members
            .iter()
            .map(|part| (&parts[*part], &progress.waits[part]));
        let gates: Vec<_> = waits
            .clone()
            .filter_map(|(part, wait)| Some((part, wait.gate?)))
            .collect();
        // Each gate's webhook is the one that needs the next gate's write.
        let (_, (_, mut webhook)) = *gates.last()?;
        let mut links = Vec::new();
        for (part, (write, blocked_by)) in &gates {
            let needs = part.writes[*write].what.clone();
            links.push(CycleLink {
                webhook,
                needs,
                stage: part.stage,
                blocked_by: *blocked_by,
            });
            webhook = *blocked_by;
        }
        // Letting the cluster's own parts through gives up least, and then doing without a mutation.
        let cost = |(part, (_, gate)): &&(&Part, (usize, usize))| {
            (part.backend.is_some(), self.webhooks[*gate].webhook_type)
        };
        let (part, (_, gate)) = gates.iter().min_by_key(cost)?;
        let gate = webhooks.get_mut(gate)?;
        let gated = part
            .writes
            .iter()
            .filter(|write| is_called(self, gate, write) != Called::No);
        let exemption = Exemption::of((&*gate).into(), gated);
        gate.match_conditions.push(exemption.condition.clone());
        let doubt = waits.filter_map(|(_, wait)| wait.doubt.clone()).next();
        Some(Cycle {
            links,
            doubt,
            exemption,
        })
    }
}
