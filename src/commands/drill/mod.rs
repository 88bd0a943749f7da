//! `drill`: whether a cluster comes back once webhooks' pods, or all its pods and nodes, are lost.
//!
//! It only reads. The reasoning is in `recovery`, and this folder gathers its input and words its
//! result.

mod installed;
mod result;
mod text;

use anyhow::Result;
use serde_json::Value;

use crate::cluster::Cluster;
use crate::recovery::{BackendAddress, ClusterModel, Loss};
use crate::webhooks::{Registration, WebhookSelector};
use installed::Installed;
pub use result::DrillResult;
use result::{Wording, limits_of};
pub use text::text;

/// What to drill.
pub struct DrillOptions {
    /// With none, the loss of each backend is drilled.
    pub selectors: Vec<WebhookSelector>,
    /// The objects of `-f`, which count as installed.
    pub objects: Vec<Value>,
    /// The namespace of those objects that name none.
    pub namespace: Option<String>,
}

/// Drills the cluster with the files' objects on top of it, or without a cluster, the files alone.
#[tracing::instrument(name = "drill", skip_all)]
pub async fn run(cluster: Option<&Cluster>, options: &DrillOptions) -> Result<DrillResult> {
    let installed = Installed::read(cluster, options).await?;
    let webhooks = Registration::all_in(&installed.configurations);
    let mut chosen = Vec::new();
    for selector in &options.selectors {
        chosen.extend(selector.choose(&webhooks)?.iter().map(BackendAddress::of));
    }
    let mut model = ClusterModel::new(&webhooks, &installed.catalog, &installed.objects);
    let mut not_checked = installed.not_checked.clone();
    not_checked.extend(limits_of(&model, cluster));
    if cluster.is_none() && !model.has_network_plugin() {
        model.assume_network_plugin();
    }
    let is_chosen =
        |index: &usize| chosen.is_empty() || chosen.contains(&model.backends[*index].address);
    let each_alone = (0..model.backends.len())
        .filter(is_chosen)
        .map(|index| Loss::PodsOf(vec![index]));
    let wording = Wording::new(&model, &installed);
    let scenarios = each_alone
        .chain([Loss::Everything])
        .map(|loss| wording.scenario(&loss, &model.after(&loss)));
    Ok(DrillResult {
        scenarios: scenarios.collect(),
        not_checked,
        has_selector: !chosen.is_empty(),
    })
}
