//! Adding the sidecar to manifests and taking it out again, as pure functions of the objects.

mod container;
mod fit;
pub mod helm_plugin;
mod listener;
mod live;
mod mesh;
mod network;
mod obstacles;
mod undo;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::cluster::Version;
use crate::pods::spec::{CONTAINER, Otlp, Resources};
use crate::util::json::Fields;
use crate::webhooks::serving_certificate;
use crate::webhooks::serving_certificate::{Hints, Source};
use crate::webhooks::workload;
use crate::webhooks::workload::{Index, Objects, Scope, Workload};
pub use fit::require_fit;
pub use live::{Live, read_live, require_rolled_out};
use undo::{Editor, Path};

/// Before this, a named port on a native sidecar is left out of EndpointSlices
/// (kubernetes/kubernetes#128850), which would be a total outage.
const NATIVE_SIDECARS: Version = Version(1, 33);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Change the pods, and leave the Service as it is
    Pods,
    /// Change the Service too, once the pods have rolled out
    Service,
    /// Both at once, for a fresh install
    All,
}

#[derive(Default)]
pub struct Options {
    pub image: String,
    pub pull_secrets: Vec<String>,
    pub stage: Option<Stage>,
    pub kube_version: Option<Version>,
    pub port: Option<u16>,
    pub admin_port: Option<u16>,
    pub move_listener: Option<String>,
    pub certificate: Hints,
    pub run_as_user: Option<u32>,
    pub proxy_args: Vec<String>,
    pub otlp: Otlp,
    pub resources: Resources,
}

/// The objects in their places: null for one that is gone, and new ones at the end.
pub struct Plan {
    pub objects: Vec<Value>,
    /// The places of the objects that the sidecar concerns, changed or not.
    pub concerned: Vec<usize>,
    pub warnings: Vec<String>,
    /// Of the original objects, without those that we add.
    index: Index,
    fronted: Vec<fit::Fronted>,
}

impl Plan {
    /// The objects as they were before any injection.
    fn original(objects: &[Value]) -> Result<Self> {
        let mut objects = objects.to_vec();
        objects.iter_mut().try_for_each(undo::undo)?;
        Ok(Self {
            index: Index::of(&objects),
            objects,
            concerned: Vec::new(),
            warnings: Vec::new(),
            fronted: Vec::new(),
        })
    }

    fn indexed(&self) -> Objects<'_> {
        self.index.over(&self.objects)
    }

    fn edit(&mut self, place: usize, edit: impl FnOnce(&mut Editor<'_>)) -> Result<()> {
        let mut editor = Editor::new(&mut self.objects[place])?;
        edit(&mut editor);
        editor.finish()?;
        self.concerned.push(place);
        Ok(())
    }

    /// Objects that were injected earlier, but are outside the scope, stay as they came.
    fn keep_the_rest(mut self, given: &[Value]) -> Self {
        self.concerned.sort_unstable();
        self.concerned.dedup();
        for (place, object) in given.iter().enumerate() {
            if self.concerned.binary_search(&place).is_err() {
                self.objects[place] = object.clone();
            }
        }
        self
    }
}

/// Starts from the original objects, so that a second run changes only what the options do.
pub fn inject(given: &[Value], scope: &Scope, options: &Options) -> Result<Plan> {
    let mut plan = Plan::original(given)?;
    let index = Index::of(given);
    let given = index.over(given);
    for target in workload::find(plan.indexed(), scope)? {
        plan.concerned.extend(target.places(given));
        let source = add_sidecar(&mut plan, given, &target, options)?;
        plan.fronted.push(fit::Fronted::new(target, &source));
    }
    Ok(plan.keep_the_rest(&given))
}

/// The result is where it takes its certificate from.
fn add_sidecar(
    plan: &mut Plan,
    given: Objects<'_>,
    target: &Workload,
    options: &Options,
) -> Result<Source> {
    let ports = listener::choose_ports(target, options)?;
    let source = serving_certificate::find(plan.indexed(), target, &options.certificate)?;
    plan.warnings
        .extend(source.warnings(plan.indexed(), target));
    let keeps_port = ports.sidecar == target.port;
    let by_number: Vec<_> = target
        .routes
        .iter()
        .filter(|route| !route.by_name && !keeps_port)
        .collect();
    let was_repointed = by_number
        .iter()
        .all(|route| undo::is_marked(&given[route.service]));
    if let (Some(route), None, false) = (by_number.first(), options.stage, was_repointed) {
        bail!(
            "{} targets the pod port {} by number, so old and new pods cannot serve side by side after one apply. \
             Apply the output of `--stage pods`, wait for the rollout, then apply that of `--stage service`. \
             For a fresh install use `--stage all`; to keep the port, see --move-listener",
            plan.objects[route.service].title(),
            target.port,
        );
    }

    if target.routes.is_empty() && target.port_name.is_none() && !keeps_port {
        bail!(
            "the port {} of {} has no name and no Service here, so nothing would lead to the sidecar; \
             give the sidecar that port with --move-listener, or add the Service to the input",
            target.port,
            target.object.title(),
        );
    }

    let native = options
        .kube_version
        .is_some_and(|version| version >= NATIVE_SIDECARS);
    let is_called_by_name =
        target.routes.is_empty() || target.routes.iter().any(|route| route.by_name);
    let port_name = target
        .port_name
        .as_deref()
        .filter(|_| keeps_port || is_called_by_name);
    // Most network plugins do not resolve the port names of a native sidecar.
    let name_follows = port_name.is_some() && !native;
    let shares_pod = network::has_other_work(plan.indexed(), target);
    let sidecar = container::Sidecar {
        target,
        options,
        ports,
        source: &source,
        native,
        port_name: port_name.unwrap_or(CONTAINER),
        shares_pod,
    };
    plan.edit(target.place, |workload| {
        listener::make_room(
            workload,
            target,
            ports,
            port_name.is_some(),
            options.move_listener.as_deref(),
        );
        sidecar.add_to(workload);
    })?;
    network::open_policies(plan, target, ports, port_name.is_some(), name_follows)?;
    if options.stage != Some(Stage::Pods) || was_repointed {
        for route in &by_number {
            let target_port = Path::of("spec.ports")
                .item(json!({"port": route.port}))
                .key("targetPort");
            plan.edit(route.service, |service| {
                service.set(&target_port, sidecar.port_name.into())
            })?;
        }
    } else if !by_number.is_empty() {
        plan.warnings.push(
            "no call reaches the sidecar yet: once the pods have rolled out, run this again with --stage service"
                .into(),
        );
    }
    mesh::extend_port_lists(plan, target, ports)?;
    plan.warnings.extend(obstacles::warnings(
        plan.indexed(),
        target,
        ports,
        name_follows,
    ));
    for object in source.permissions(target) {
        let earlier = given
            .named(object.kind(), object.name(), object.namespace())
            .find(|(_, old)| old.namespace() == object.namespace())
            .map_or(plan.objects.len(), |(place, _)| place);
        plan.objects
            .resize(plan.objects.len().max(earlier + 1), Value::Null);
        plan.objects[earlier] = undo::mark_as_created(object);
        plan.concerned.push(earlier);
    }
    plan.warnings
        .extend(network::warnings(plan.indexed(), target, ports, options));
    Ok(source)
}

/// Helm renders the chart afresh each time, so a stage of the removal starts from an injection.
pub fn remove_from_chart(given: &[Value], scope: &Scope, options: Options) -> Result<Plan> {
    let stage = options.stage;
    let whole = Options {
        stage: Some(Stage::All),
        ..options
    };
    remove(&inject(given, scope, &whole)?.objects, scope, stage)
}

pub fn remove(given: &[Value], scope: &Scope, stage: Option<Stage>) -> Result<Plan> {
    let mut plan = Plan::original(given)?;
    let index = Index::of(given);
    plan.concerned = match scope {
        Scope {
            webhook: None,
            service: None,
            workload: None,
            ..
        } => (0..given.len())
            .filter(|place| undo::is_marked(&given[*place]))
            .collect(),
        _ => workload::find(plan.indexed(), scope)?
            .iter()
            .flat_map(|target| target.places(index.over(given)))
            .collect(),
    };
    let marked = |kind: &str| {
        plan.concerned
            .iter()
            .any(|place| given[*place].kind() == kind && undo::is_marked(&given[*place]))
    };
    // While the Service targets a name, calls go to the sidecar until its last pod has gone.
    let policy_is_in_use = marked("NetworkPolicy")
        && plan
            .concerned
            .iter()
            .any(|place| container::took_port_name(&given[*place]));
    if !plan
        .concerned
        .iter()
        .any(|place| undo::is_marked(&given[*place]))
    {
        plan.warnings
            .push("no sidecar of ours is there, so nothing is changed".into());
    }
    match stage {
        Some(Stage::Service) => plan.concerned.retain(|place| given[*place].kind() == "Service"),
        Some(Stage::Pods) if policy_is_in_use => {
            plan.concerned.retain(|place| given[*place].kind() != "NetworkPolicy");
            plan.warnings.push("the NetworkPolicy still admits the sidecar's port: after the rollout, run --remove again".into());
        }
        None if policy_is_in_use => plan.warnings.push(
            "this closes the sidecar's port in a NetworkPolicy while pods still serve on it, which FAILS CALLS during the rollout; \
             on a running cluster, apply the output of `--remove --stage pods` first"
                .into(),
        ),
        _ => {}
    }
    Ok(plan.keep_the_rest(given))
}
