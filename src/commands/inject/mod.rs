//! `inject`: adding the sidecar to a webhook's pods, and taking it out again.
//!
//! `plan` decides the edits, as a pure function of a list of objects. Those come from files, or
//! from a cluster through `live`. They are then printed, or `apply` writes them and proves them.

pub mod apply;
pub mod helm_plugin;
mod live;
pub mod plan;
mod print;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::cluster::Cluster;
use crate::manifests::Manifests;
use crate::pods::spec::{ContainerResources, OtlpExport};
use crate::record::KubeVersion;
use crate::util::json::{Fields, typed};
use crate::webhooks::serving_certificate::{KeyHints, KeySources, why_unusable};
use crate::webhooks::workload::WorkloadQuery;
use plan::{FactsByWorkload, InjectionPlan};
pub use print::ManifestFormat;

/// The part of a change to make, where the Service targets a number and the sidecar has a new port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InjectionStage {
    Pods,
    Service,
    /// Both at once, for a fresh install.
    All,
}

/// What the user asked of `inject`.
#[derive(Clone, Default)]
pub struct InjectOptions {
    /// Whether to take the sidecar out.
    pub remove: bool,
    pub image: String,
    pub pull_secrets: Vec<String>,
    pub stage: Option<InjectionStage>,
    pub kube_version: Option<KubeVersion>,
    /// A new port for the sidecar, which the user knows to be open.
    pub port: Option<u16>,
    pub admin_port: Option<u16>,
    pub move_listener: Option<String>,
    pub allow_downtime: bool,
    pub key_hints: KeyHints,
    pub run_as_user: Option<u32>,
    pub proxy_args: Vec<String>,
    pub otlp: OtlpExport,
    pub resources: ContainerResources,
}

/// The manifests with the sidecar added or taken out.
pub fn edit_manifests(
    manifests: &Manifests,
    query: &WorkloadQuery,
    options: &InjectOptions,
    format: ManifestFormat,
) -> Result<String> {
    let given = manifests.objects();
    let mut plan = if options.remove {
        plan::remove(&given, query, options.stage)?
    } else {
        let plan = plan::inject(&given, query, options, &FactsByWorkload::new())?;
        require_usable_keys(&plan, options)?;
        plan
    };
    if plan.closes_port_in_use(&given) {
        plan.warnings
            .push(format!("on a running cluster, {CLOSES_PORT_IN_USE}"));
    }
    print::log_advice(&given, &plan, format);
    Ok(print::render(&given, &plan, Some(manifests), format))
}

const CLOSES_PORT_IN_USE: &str = "this would close the sidecar's port in a NetworkPolicy while \
    pods still take calls on it; use --remove --apply, or first apply the output of \
    `--remove --stage pods`";

/// The same, for Helm. It renders the chart afresh each time, so a stage of the removal starts from
/// an injection.
pub fn post_render(
    manifests: &Manifests,
    query: &WorkloadQuery,
    options: &InjectOptions,
) -> Result<String> {
    if !options.remove || options.stage.is_none() {
        return edit_manifests(manifests, query, options, ManifestFormat::Yaml);
    }
    let given = manifests.objects();
    let whole = InjectOptions {
        stage: Some(InjectionStage::All),
        ..options.clone()
    };
    let injected = plan::inject(&given, query, &whole, &FactsByWorkload::new())?;
    let plan = plan::remove(&injected.objects, query, options.stage)?;
    print::log_advice(&given, &plan, ManifestFormat::Yaml);
    Ok(print::render(
        &given,
        &plan,
        Some(manifests),
        ManifestFormat::Yaml,
    ))
}

/// The live objects that the sidecar concerns, with it added or taken out, for `kubectl apply`.
pub async fn edit_live_objects(
    cluster: &Cluster,
    query: WorkloadQuery,
    options: InjectOptions,
    format: ManifestFormat,
) -> Result<String> {
    let live = live::read(cluster, query, options).await?;
    let plan = live.plan(live.options.stage)?;
    if plan.closes_port_in_use(&live.objects) {
        bail!("nothing is printed, since {CLOSES_PORT_IN_USE}");
    }
    if let Some(object) = live.beyond_kubectl_apply(&plan) {
        bail!(
            "nothing is printed, since `kubectl apply` would restore only a part of {}: it removes \
             only what it added itself. Use --apply, or if Helm added the sidecar, upgrade without \
             the post-renderer",
            object.title()
        );
    }
    if !live.options.remove && live.options.stage == Some(InjectionStage::Service) {
        live.require_rolled_out(cluster, &plan).await?;
    }
    print::log_advice(&live.objects, &plan, format);
    Ok(print::render(&live.objects, &plan, None, format))
}

/// Refuses a key among the manifests that the webhook can serve and the proxy cannot.
fn require_usable_keys(plan: &InjectionPlan, options: &InjectOptions) -> Result<()> {
    for (workload, _) in &plan.sidecars {
        let sources = KeySources::from_manifests(plan.indexed(), workload, &options.key_hints)?;
        for name in sources.all_secrets(workload) {
            for (_, secret) in plan.indexed().named("Secret", &name.name, &name.namespace) {
                let secret = typed(&without_line_breaks(secret));
                if let Some(unfit) = why_unusable(&name, &secret, workload.server_name().as_deref())
                {
                    return Err(unfit.into());
                }
            }
        }
    }
    Ok(())
}

/// A Secret whose base64 is on one line. The apiserver takes it wrapped, too.
fn without_line_breaks(secret: &Value) -> Value {
    let mut secret = secret.clone();
    if let Some(data) = secret.get_mut("data").and_then(Value::as_object_mut) {
        for value in data.values_mut() {
            *value = value.text("").replace(['\r', '\n'], "").into();
        }
    }
    secret
}
