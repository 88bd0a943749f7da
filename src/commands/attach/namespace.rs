//! Finding a namespace in which our objects can be created. A webhook that is broken may block
//! them, but usually exempts some namespace.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::timeout;

use super::objects;

use super::plan::Plan;
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::{Cluster, Labels, Object};
use crate::util::json::{Fields, typed};
use crate::webhooks::{Attributes, Registration};

const NAMESPACES_TRIED: usize = 4;
const TRIAL_TIMEOUT: Duration = Duration::from_secs(3);

/// What dry runs of our objects showed, from best to worst.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Trial {
    Passed,
    /// Under Ignore the request succeeds in the end, and that hang may be the very thing to debug.
    Hangs(String),
    Refused(String),
}

/// `plan_in` makes the same plan for another namespace.
pub async fn choose(
    cluster: &Cluster,
    mut plan: Plan,
    plan_in: impl Fn(&str) -> Result<Plan>,
) -> Result<Plan> {
    let first = try_out(cluster, &plan).await;
    let (Trial::Hangs(why) | Trial::Refused(why)) = &first else {
        return Ok(plan);
    };
    for namespace in exempt_namespaces(&plan, why) {
        let other = plan_in(namespace)?;
        if try_out(cluster, &other).await == Trial::Passed {
            tracing::warn!("using the namespace {namespace}, since {why}");
            return Ok(other);
        }
    }
    if matches!(first, Trial::Refused(_)) {
        bail!(
            "{why}. Nothing was changed. Choose a namespace that is exempt with --namespace, or run the proxy on this machine with --local HOST:PORT"
        );
    }
    plan.warnings.push(format!(
        "{why}, so the start waits for that webhook's timeout, of up to 30 s"
    ));
    Ok(plan)
}

/// Those in which the webhook that refused, and the chosen ones, would not be asked about our objects.
fn exempt_namespaces<'a>(plan: &'a Plan, refusal: &str) -> Vec<&'a str> {
    if plan.options.pods.placement.namespace.is_some() || plan.way.via.uses_their_service() {
        return Vec::new();
    }
    let situation = &plan.situation;
    let is_suspect = |webhook: &&Registration| {
        situation.is_chosen(webhook) || refusal.contains(&format!("{:?}", webhook.name))
    };
    let suspects: Vec<_> = situation.all.iter().filter(is_suspect).collect();
    let mut objects = objects::all(plan, "");
    objects.retain(|(_, object)| !object.namespace().is_empty());
    let is_exempt = |namespace_labels: &Labels| {
        objects.iter().all(|(kind, object)| {
            let labels = typed(object.at("/metadata/labels"));
            let request = Attributes::new("CREATE", *kind, Some(namespace_labels), &labels);
            !suspects
                .iter()
                .any(|webhook| webhook.is_called_for(&request))
        })
    };
    let all = situation.catalog.namespaces.iter().flatten();
    let usable = all.filter(|found| !found.is_terminating() && is_exempt(found.labels()));
    let mut names: Vec<&str> = usable
        .map(Object::name)
        .filter(|name| *name != plan.namespace)
        .collect();
    // Many can create pods in `default`, and so borrow the janitor's right.
    names.sort_by_key(|name| *name != "kube-system");
    names.truncate(NAMESPACES_TRIED);
    names
}

async fn try_out(cluster: &Cluster, plan: &Plan) -> Trial {
    let mut objects = objects::all(plan, "");
    // These refer to what a dry run has not created.
    objects.retain(|(kind, object)| {
        !kind.kind.ends_with("Binding") && (*kind != kinds::PODS || objects::is_proxy(object))
    });
    for (_, object) in objects.iter_mut().filter(|(kind, _)| *kind == kinds::PODS) {
        object["spec"]["serviceAccountName"].take();
    }
    let trial = async |(kind, object): &(Kind, Value)| {
        let (what, namespace) = (kind.kind, &plan.namespace);
        let is_not_permitted =
            async || cluster.may("create", *kind, object.namespace(), "").await == Some(false);
        let dry_run = cluster.create_with::<IgnoredAny>(*kind, object, "&dryRun=All");
        match timeout(TRIAL_TIMEOUT, dry_run).await {
            Ok(Ok(_)) => Trial::Passed,
            // Missing permissions are listed together, later.
            Ok(Err(error)) if error.code == Some(403) && is_not_permitted().await => Trial::Passed,
            Ok(Err(error)) => Trial::Refused(format!(
                "a {what} of ours cannot be created in {namespace}: {error}"
            )),
            Err(_) => Trial::Hangs(format!(
                "a webhook holds up the creation of a {what} in {namespace}"
            )),
        }
    };
    let trials = join_all(objects.iter().map(trial)).await;
    trials.into_iter().max().unwrap_or(Trial::Passed)
}
