//! Asking the cluster all that a plan depends on. Nothing is changed here.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::timeout;

use super::options::{Options, Via};
use super::plan::{Choices, Plan};
use super::situation::Situation;
use super::way::Way;
use super::{objects, permissions};
use crate::k8s::kinds::{self, Kind};
use crate::k8s::serving_certificate::certificate_mount;
use crate::k8s::undo_record::new_session;
use crate::k8s::{Attributes, Backend, Cluster, Labels, Object, Registration, Selector};
use crate::util::json::{Fields, typed};

const NAMESPACES_TRIED: usize = 4;
const TRIAL_TIMEOUT: Duration = Duration::from_secs(12);

#[tracing::instrument(name = "plan", skip_all)]
pub async fn prepare(cluster: &Cluster, selector: &Selector, options: Options) -> Result<Plan> {
    let situation = Arc::new(read(cluster, selector, &options).await?);
    let way = Way::choose(&situation, &options)?;
    let reference = situation.reference.as_ref();
    let own_certificate = match reference.filter(|_| way.via != Via::ClientConfig) {
        Some(reference) => {
            let named = options.pods.tls_secret.clone();
            let found = certificate_mount(cluster, &situation.backend, reference, named).await;
            Some(found.map_err(|why| way.refusal(&why))?)
        }
        None => None,
    };
    let wanted = options.pods.placement.namespace.as_ref();
    let namespace = wanted.or(reference.map(|found| &found.service.namespace));
    let namespace = namespace.map_or(cluster.client.default_namespace(), String::as_str);
    let choices = Choices {
        way,
        session: new_session(),
        namespace: namespace.into(),
        own_certificate,
    };
    let plan_in = |namespace: &str| {
        let choices = Choices {
            namespace: namespace.into(),
            ..choices.clone()
        };
        Plan::new(situation.clone(), options.clone(), choices)
    };
    let mut plan = choose_namespace(cluster, plan_in(namespace)?, plan_in).await?;
    let unchecked = permissions::check(cluster, &plan).await?;
    plan.warnings.extend(unchecked);
    Ok(plan)
}

async fn read(cluster: &Cluster, selector: &Selector, options: &Options) -> Result<Situation> {
    let configurations = cluster.configurations(Some(selector)).await?;
    let mut situation = Situation::new(configurations, selector)?;
    let in_debugger = options
        .local
        .as_ref()
        .is_some_and(|local| local.upstream.is_some());
    let backend = async {
        match &situation.reference {
            Some(reference) if !in_debugger => cluster.backend(reference).await,
            _ => Ok(Backend::default()),
        }
    };
    let (backend, namespaces, by) = tokio::join!(backend, cluster.list("", ""), cluster.whoami());
    situation.backend = backend?;
    situation.catalog.namespaces = namespaces.ok();
    situation.by = by;
    Ok(situation)
}

/// The plan for the first namespace in which dry runs show that our objects can be created. A
/// webhook that is broken may block them, but usually exempts some namespace.
async fn choose_namespace(
    cluster: &Cluster,
    plan: Plan,
    plan_in: impl Fn(&str) -> Result<Plan>,
) -> Result<Plan> {
    let Some(refusal) = refusal_of(cluster, &plan).await else {
        return Ok(plan);
    };
    for namespace in exempt_namespaces(&plan, &refusal) {
        let other = plan_in(namespace)?;
        if refusal_of(cluster, &other).await.is_none() {
            tracing::warn!("using the namespace {namespace}, since {refusal}");
            return Ok(other);
        }
    }
    bail!(
        "{refusal}. Nothing was changed. Choose a namespace that is exempt with --namespace, or run the proxy on this machine with --local HOST:PORT"
    )
}

/// Those in which the webhook that refused, and the chosen ones, would not be asked about our objects.
fn exempt_namespaces<'a>(plan: &'a Plan, refusal: &str) -> Vec<&'a str> {
    if plan.options.pods.placement.namespace.is_some() || plan.way.via != Via::ClientConfig {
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

async fn refusal_of(cluster: &Cluster, plan: &Plan) -> Option<String> {
    // The janitor's pod and the bindings refer to what a dry run has not created.
    let mut objects = objects::all(plan, "");
    objects.retain(|(kind, object)| {
        !kind.kind.ends_with("Binding") && (*kind != kinds::PODS || objects::is_proxy(object))
    });
    let refusal = async |(kind, object): &(Kind, Value)| {
        let is_not_permitted =
            async || cluster.may("create", *kind, object.namespace(), "").await == Some(false);
        let dry_run = cluster.create_with::<IgnoredAny>(*kind, object, "&dryRun=All");
        let why = match timeout(TRIAL_TIMEOUT, dry_run).await {
            // Missing permissions are listed together, later.
            Ok(Err(error)) if error.code == Some(403) && is_not_permitted().await => return None,
            Ok(result) => result.err()?.message,
            Err(_) => "the request hangs".into(),
        };
        Some(format!(
            "a {} of ours cannot be created in {}: {why}",
            kind.kind, plan.namespace
        ))
    };
    let refusals = join_all(objects.iter().map(refusal)).await;
    refusals.into_iter().flatten().next()
}
