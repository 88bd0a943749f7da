//! A plan as manifests on stdout, and as advice on stderr.

use serde_json::{Value, json};

use super::plan::{InjectionPlan, editor};
use crate::manifests::{Manifests, strategic_merge_patch};
use crate::util::json::Fields;
use crate::yaml::to_yaml;

/// The form in which the edited objects are printed.
#[derive(Clone, Copy, PartialEq)]
pub enum ManifestFormat {
    /// In the form that they came in.
    Yaml,
    /// As one List.
    Json,
    /// As strategic merge patches.
    Patch,
    /// Only the objects that are new.
    Resources,
}

/// Says what changes, and what applying the output will not do.
pub fn log_advice(given: &[Value], plan: &InjectionPlan, format: ManifestFormat) {
    for step in &plan.steps {
        tracing::info!("{step}");
    }
    for (position, new) in plan.objects.iter().enumerate() {
        match given.get(position) {
            Some(old) if new.is_null() && !old.is_null() => tracing::warn!(
                "applying does not delete {}; after the rollout, delete it with kubectl",
                old.title()
            ),
            None if format == ManifestFormat::Patch && !new.is_null() => tracing::warn!(
                "a patch cannot add {}; get it with -o resources, and list that under `resources:`",
                new.title()
            ),
            _ => {}
        }
    }
    for warning in &plan.warnings {
        tracing::warn!("{warning}");
    }
}

/// With no `manifests` the objects are a cluster's, and only those that we edit are printed:
/// applying any other would take its fields from whoever manages it.
pub fn render(
    given: &[Value],
    plan: &InjectionPlan,
    manifests: Option<&Manifests>,
    format: ManifestFormat,
) -> String {
    let is_shown = |(position, new): &(usize, &Value)| {
        let is_ours = editor::is_marked(new) || given.get(*position).is_some_and(editor::is_marked);
        let is_concerned = is_ours && plan.concerned.binary_search(position).is_ok();
        !new.is_null() && (manifests.is_some() || is_concerned)
    };
    let shown = plan.objects.iter().enumerate().filter(is_shown);
    let documents: Vec<Value> = match (format, manifests) {
        (ManifestFormat::Yaml, Some(manifests)) => return manifests.render(&plan.objects),
        (ManifestFormat::Json, _) => {
            let mut list = json!({"apiVersion": "v1", "kind": "List"});
            list["items"] = shown.map(|(_, object)| object.clone()).collect();
            return format!("{list:#}\n");
        }
        (ManifestFormat::Yaml, None) => shown.map(|(_, object)| object.clone()).collect(),
        (ManifestFormat::Resources, _) => plan.objects[given.len()..].to_vec(),
        (ManifestFormat::Patch, _) => shown
            .filter_map(|(position, new)| Some((given.get(position)?, new)))
            .filter(|(old, new)| old != new)
            .map(|(old, new)| strategic_merge_patch(old, new))
            .collect(),
    };
    documents
        .iter()
        .map(to_yaml)
        .collect::<Vec<_>>()
        .join("---\n")
}
