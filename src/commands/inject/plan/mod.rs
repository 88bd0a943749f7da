//! Adding the sidecar to a list of objects and taking it out again, as pure functions.

mod client_certificate;
pub mod container;
pub mod editor;
pub mod listener;
pub mod new_port;
mod old_pods;
pub mod ports;
mod removal;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};
use serde_json::Value;

use super::{InjectOptions, InjectionStage};
use crate::pods::spec::CONTAINER;
use crate::util::json::Fields;
use crate::webhooks::serving_certificate::KeySources;
use crate::webhooks::workload::{
    self, IndexKey, IndexedObjects, ObjectIndex, WebhookWorkload, WorkloadQuery,
};
use container::Sidecar;
use editor::Editor;
use old_pods::StrategyChange;
use ports::PodPorts;
pub use removal::{remove, restore};

/// What a live cluster showed of a workload, beyond what its manifests do.
#[derive(Default)]
pub struct LiveFacts {
    /// Where the key is for the certificate that its pods serve.
    pub keys: Option<KeySources>,
    /// Whether its pods asked for a client certificate in a handshake.
    pub wants_client_certificate: Option<bool>,
    /// A spare port on its pods that the apiserver was seen to reach.
    pub proven_port: Option<u16>,
    /// How many pods it has.
    pub pods: Option<u64>,
}

/// The facts about each workload, by its position among the objects.
pub type FactsByWorkload = BTreeMap<usize, LiveFacts>;

/// The objects as they shall be.
pub struct InjectionPlan {
    /// Each at the position that it came in: null for one that is gone, and new ones at the end.
    pub objects: Vec<Value>,
    /// The positions of the objects that the sidecar concerns, changed or not.
    pub concerned: Vec<usize>,
    /// The workloads that get the sidecar, and their ports.
    pub sidecars: Vec<(WebhookWorkload, PodPorts)>,
    /// What changes, in sentences for the user. It names every key that the sidecar may read.
    pub steps: Vec<String>,
    pub warnings: Vec<String>,
    /// The index of the original objects, without those that we add.
    index: ObjectIndex,
}

impl InjectionPlan {
    /// The objects as they were before any injection.
    pub fn original(objects: &[Value]) -> Result<Self> {
        let mut objects = objects.to_vec();
        objects.iter_mut().try_for_each(removal::restore)?;
        Ok(Self {
            index: ObjectIndex::of(&objects),
            objects,
            concerned: Vec::new(),
            sidecars: Vec::new(),
            steps: Vec::new(),
            warnings: Vec::new(),
        })
    }

    pub fn indexed(&self) -> IndexedObjects<'_> {
        self.index.over(&self.objects)
    }

    fn edit<T>(&mut self, position: usize, edit: impl FnOnce(&mut Editor<'_>) -> T) -> Result<T> {
        let mut editor = Editor::new(&mut self.objects[position])?;
        let result = edit(&mut editor);
        editor.finish()?;
        self.concerned.push(position);
        Ok(result)
    }

    /// Adds an object of ours, in the position that it had if it was there before.
    fn create(&mut self, given: IndexedObjects<'_>, object: Value) -> Result<()> {
        let mut namesakes = given.named(object.kind(), object.name(), object.namespace());
        let earlier = namesakes.find(|(_, old)| old.namespace() == object.namespace());
        if let Some((_, theirs)) = earlier.filter(|(_, old)| !editor::is_marked(old)) {
            bail!(
                "the sidecar needs the name of {}, which `inject` did not make; rename or remove it",
                theirs.title()
            );
        }
        let position = earlier.map_or(self.objects.len(), |(position, _)| position);
        if position == self.objects.len() {
            self.objects.push(Value::Null);
        }
        self.objects[position] = editor::mark_as_created(object);
        self.concerned.push(position);
        Ok(())
    }

    /// Leaves the objects that were injected earlier, and are not concerned now, as they came.
    fn keep_the_rest(mut self, given: &[Value]) -> Self {
        self.concerned.sort_unstable();
        self.concerned.dedup();
        for (position, object) in given.iter().enumerate() {
            if self.concerned.binary_search(&position).is_err() {
                self.objects[position] = object.clone();
            }
        }
        self
    }

    /// Whether applying all of this at once closes a port in a NetworkPolicy while pods still take
    /// calls on it. A Service that targets a name leads to the sidecar until its last pod has gone.
    pub fn closes_port_in_use(&self, given: &[Value]) -> bool {
        let concerned = || {
            let positions = self.concerned.iter();
            positions.filter_map(|position| Some((given.get(*position)?, &self.objects[*position])))
        };
        let is_closed = |(old, new): (&Value, &Value)| {
            old.kind() == "NetworkPolicy" && editor::is_marked(old) && old["spec"] != new["spec"]
        };
        concerned().any(is_closed) && concerned().any(|(old, _)| container::took_port_name(old))
    }
}

/// The positions of every object that an injection into this workload may touch.
fn positions_around(workload: &WebhookWorkload, given: IndexedObjects<'_>) -> Vec<usize> {
    let mut positions = vec![workload.position];
    positions.extend(workload.routes.iter().map(|route| route.service));
    let policies = workload.selecting(given, "NetworkPolicy");
    positions.extend(policies.into_iter().map(|(position, _)| position));
    let mut namespaces = container::role_namespaces(&given[workload.position]);
    namespaces.push(workload.namespace.clone());
    for namespace in namespaces {
        let names =
            ["Role", "RoleBinding"].map(|kind| IndexKey::Name(kind.into(), workload.role_name()));
        positions.extend(given.under(names, &namespace).map(|(position, _)| position));
    }
    positions
}

/// Starts from the original objects, so that a second run changes only what the options do.
pub fn inject(
    given: &[Value],
    query: &WorkloadQuery,
    options: &InjectOptions,
    facts: &FactsByWorkload,
) -> Result<InjectionPlan> {
    let mut plan = InjectionPlan::original(given)?;
    let index = ObjectIndex::of(given);
    let given = index.over(given);
    let no_facts = LiveFacts::default();
    for workload in workload::find(plan.indexed(), query)? {
        plan.concerned.extend(positions_around(&workload, given));
        let facts = facts.get(&workload.position).unwrap_or(&no_facts);
        let ports = add_sidecar(&mut plan, given, &workload, options, facts)?;
        plan.sidecars.push((workload, ports));
    }
    Ok(plan.keep_the_rest(&given))
}

fn add_sidecar(
    plan: &mut InjectionPlan,
    given: IndexedObjects<'_>,
    workload: &WebhookWorkload,
    options: &InjectOptions,
    facts: &LiveFacts,
) -> Result<PodPorts> {
    let title = workload.object.title();
    let keys = match &facts.keys {
        Some(keys) => keys.clone(),
        None => KeySources::from_manifests(plan.indexed(), workload, &options.key_hints)?,
    };
    let (ports, listener_move) = ports::choose(workload, options, facts.proven_port)?;
    client_certificate::require_no_weaker(
        workload,
        facts.wants_client_certificate,
        &options.proxy_args,
    )?;
    let strategy = match old_pods::keep_serving(plan.indexed(), workload, facts.pods) {
        Ok(change) => change,
        Err(_) if options.allow_downtime || options.stage == Some(InjectionStage::All) => {
            StrategyChange::None
        }
        Err(risk) => {
            return Err(anyhow!(
                "if a new pod of {title} did not work, the webhook would be down: {risk}. Change \
                 that, or accept it with --allow-downtime"
            ));
        }
    };

    let mut sidecar = Sidecar {
        workload,
        options,
        ports,
        keys: &keys,
        port_name: None,
    };
    if let Some(listener_move) = listener_move {
        let setting = plan.edit(workload.position, |editor| {
            listener::pin_probes(editor, workload, ports.webhook);
            listener_move.apply(editor, workload, ports.webhook)
        })?;
        plan.steps.push(format!(
            "Add the sidecar to {title} on the webhook's port {}, and move the webhook with {setting}.",
            ports.sidecar
        ));
    } else {
        let reason = if options.port.is_some() {
            "which the control plane must be able to reach"
        } else {
            "which the apiserver was seen to reach"
        };
        plan.steps.push(format!(
            "Add the sidecar to {title} on the new port {}, {reason}.",
            ports.sidecar
        ));
        sidecar.port_name = Some(new_port::name_to_take(workload).unwrap_or(CONTAINER));
        new_port::lead_to_sidecar(plan, &given, workload, ports, options)?;
    }
    plan.edit(workload.position, |editor| {
        listener::allow_low_port(editor, workload, ports.sidecar);
        sidecar.add_to(editor);
    })?;
    if strategy == StrategyChange::SurgeFirst {
        plan.edit(workload.position, |editor| {
            old_pods::surge_first(editor, workload)
        })?;
        plan.steps.push(
            "Set maxUnavailable to 0, so that an old pod serves until a new one is ready.".into(),
        );
    }
    for role in sidecar.roles() {
        plan.create(given, role)?;
    }
    plan.steps.extend(key_readers(workload, &keys));
    plan.warnings
        .extend(warnings(plan.indexed(), workload, ports, options));
    Ok(ports)
}

/// A sentence for each volume and Secret that the sidecar will be able to read.
fn key_readers(workload: &WebhookWorkload, keys: &KeySources) -> Vec<String> {
    let mut steps = Vec::new();
    for name in &keys.volumes {
        let secrets = workload.secrets_in_volume(name);
        let content = match &secrets[..] {
            [] => String::new(),
            _ => format!(" (Secret {})", secrets.join(", ")),
        };
        steps.push(format!(
            "Mount the volume {name}{content} in the sidecar, to find the webhook's key."
        ));
    }
    for secret in &keys.secrets {
        steps.push(format!(
            "Let the service account {} read the Secret {secret}, for the webhook's key or its \
             CA's, through the Role {}.",
            workload.service_account(),
            workload.role_name()
        ));
    }
    steps
}

/// What the manifests cannot show to be in order, and the user can.
fn warnings(
    objects: IndexedObjects<'_>,
    workload: &WebhookWorkload,
    ports: PodPorts,
    options: &InjectOptions,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if workload.uses_host_network() {
        let added = if ports.sidecar == workload.port {
            ports.webhook
        } else {
            ports.sidecar
        };
        warnings.push(format!(
            "{} uses the host's network, so the ports {added} and {} must be free on its nodes",
            workload.object.title(),
            ports.admin
        ));
    }
    if options.otlp.endpoint.is_some() {
        let limits_egress =
            |policy: &Value| policy.list("/spec/policyTypes").contains(&"Egress".into());
        let mut policies = workload.selecting(objects, "NetworkPolicy").into_iter();
        if let Some((_, policy)) = policies.find(|(_, policy)| limits_egress(policy)) {
            warnings.push(format!(
                "{} limits egress; check that it lets the sidecar reach the collector",
                policy.title()
            ));
        }
    }
    warnings
}
