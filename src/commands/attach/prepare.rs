//! Asking the cluster all that a plan depends on. Nothing is changed here.

use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::Deployment;

use super::cluster_state::ClusterState;
use super::method::{MethodCandidates, Redirect};
use super::options::{AttachOptions, RedirectMethod};
use super::plan::{AttachPlan, PlanChoices};
use super::refusal::ServiceLeftUnchanged;
use super::{namespace, objects, text, tls_support};
use crate::cluster::kinds::{self, Kind};
use crate::cluster::permissions::{self, Permission};
use crate::cluster::{Cluster, HasMetadata};
use crate::record::KubeVersion;
use crate::session::owners::{RewriteScope, owners_of};
use crate::session::undo_record::new_session_id;
use crate::util::json::Fields;
use crate::webhooks::proxy_fit::TlsIncompatibility;
use crate::webhooks::serving_certificate::{NotInASecret, own_certificate};
use crate::webhooks::{ServiceBackend, WebhookSelector};

/// The first version of cert-manager whose injector keeps a CA that was appended.
const INJECTOR_KEEPS_CA_FROM: KubeVersion = KubeVersion(1, 19);

/// Makes the plan for the first redirect method that can work.
#[tracing::instrument(name = "plan", skip_all)]
pub async fn prepare(
    cluster: &Cluster,
    selector: &WebhookSelector,
    options: &AttachOptions,
) -> Result<AttachPlan> {
    let state = Arc::new(read_state(cluster, selector, options).await?);
    tls_support::require(cluster, &state, options).await?;
    let mut candidates = MethodCandidates::of(&state, options);
    let mut last_refusal = None;
    let mut lacks_certificate = false;
    while let Some(method) = candidates.take_next(lacks_certificate) {
        match prepare_method(cluster, &state, options, method).await {
            Ok(mut plan) => {
                if let Some(obstacle) = &candidates.obstacle {
                    plan.warnings
                        .insert(0, text::why_this_method(method, obstacle));
                }
                return Ok(plan);
            }
            Err(error) if error.is::<TlsIncompatibility>() => return Err(error),
            Err(error) => {
                tracing::debug!("{error:#}");
                lacks_certificate |= error.is::<NotInASecret>();
                last_refusal = Some(error);
            }
        }
    }
    Err(candidates.into_error(last_refusal))
}

async fn read_state(
    cluster: &Cluster,
    selector: &WebhookSelector,
    options: &AttachOptions,
) -> Result<ClusterState> {
    let (configurations, version) = tokio::join!(
        cluster.configurations(Some(selector)),
        cluster.require_supported_version()
    );
    let configurations = configurations?;
    let version = Some(version?);
    crate::tls::follow_apiserver(version);
    let mut state = ClusterState::new(configurations, selector)?;
    let backend = async {
        match &state.reference {
            Some(reference) if !options.replaces_upstream() => cluster.backend(reference).await,
            _ => Ok(ServiceBackend::default()),
        }
    };
    let (backend, namespaces, user) = tokio::join!(backend, cluster.list("", ""), cluster.whoami());
    state.backend = backend?;
    state.catalog.namespaces = namespaces.ok();
    state.version = version;
    state.user = user;
    if let Some(service) = state.service()
        && options.local.is_none()
    {
        let policies = cluster.list(service.namespace(), "").await;
        state.network_policies = policies.context(
            "cannot tell whom the webhook's pods admit, and so whom the proxy may; nothing was \
             changed",
        )?;
    }
    let has_injector = (state.chosen_configurations().flat_map(owners_of))
        .any(|owner| owner.rewrites == RewriteScope::CaBundleIfOld);
    state.injector_keeps_ca = has_injector && injector_keeps_ca(cluster).await;
    Ok(state)
}

/// Whether every injector of cert-manager shows by its label that it keeps an appended CA.
async fn injector_keeps_ca(cluster: &Cluster) -> bool {
    let selector = "app.kubernetes.io/name=cainjector";
    let injectors: Vec<Deployment> = cluster.list("", selector).await.unwrap_or_default();
    let is_new = |injector: &Deployment| {
        let version = injector.labels().get("app.kubernetes.io/version");
        let version = version.and_then(|version| version.parse::<KubeVersion>().ok());
        version.is_some_and(|version| version >= INJECTOR_KEEPS_CA_FROM)
    };
    !injectors.is_empty() && injectors.iter().all(is_new)
}

async fn prepare_method(
    cluster: &Cluster,
    state: &Arc<ClusterState>,
    options: &AttachOptions,
    method: RedirectMethod,
) -> Result<AttachPlan> {
    let mut choices = PlanChoices {
        redirect: Redirect::new(method, state, options)?,
        session: new_session_id(),
        own_certificate: None,
    };
    if let Some(reference) = &state.reference
        && method.uses_their_service()
    {
        let named = options.pods.tls_secret.clone();
        let found = own_certificate(cluster, &state.backend, reference, named).await;
        choices.own_certificate = Some(found.context(ServiceLeftUnchanged(method))?);
    }
    let preferred = match (&options.pods.placement.namespace, &state.reference) {
        (Some(wanted), _) => wanted,
        (None, Some(reference)) => &reference.service.namespace,
        (None, None) => cluster.default_namespace(),
    };
    let plan_in = |namespace: &str| {
        AttachPlan::new(state.clone(), options.clone(), choices.clone(), namespace)
    };
    let mut plan = namespace::try_out(cluster, plan_in(preferred)?, plan_in).await?;
    let unchecked = permissions::require(cluster, needed_permissions(&plan)).await?;
    plan.warnings.extend(unchecked);
    Ok(plan)
}

/// Every permission that the user needs to carry out the plan.
fn needed_permissions(plan: &AttachPlan) -> Vec<Permission> {
    let mut needed = plan.undo.permissions();
    let mut add = |verbs: &[&'static str], kind: Kind, namespace: &str| {
        needed.extend(
            verbs
                .iter()
                .map(|verb| Permission::new(verb, kind, namespace, "")),
        );
    };
    add(&["create", "delete"], kinds::MUTATING, "");
    add(&["create"], kinds::CONFIG_MAPS, &plan.namespace);
    match plan.redirect.method {
        RedirectMethod::ClientConfig | RedirectMethod::Copy => {}
        RedirectMethod::Port => add(&["patch"], kinds::ENDPOINT_SLICES, &plan.namespace),
        RedirectMethod::Service => add(&["create", "delete"], kinds::VALIDATING, ""),
    }
    for (kind, object) in objects::all(plan, "") {
        add(&["create", "delete"], kind, object.namespace());
    }
    if plan.options.local.is_none() {
        add(&["get", "list", "watch"], kinds::PODS, &plan.namespace);
        add(&["get"], kinds::PODS, plan.janitor_namespace());
        add(&["get"], kinds::POD_LOGS, &plan.namespace);
        if plan.options.capture.file.is_some() {
            add(&["get"], kinds::PORT_FORWARDS, &plan.namespace);
        }
    } else if let Some(reference) = &plan.state.reference
        && !plan.options.replaces_upstream()
        && plan.state.external_address().is_none()
    {
        add(&["get"], kinds::PORT_FORWARDS, &reference.service.namespace);
    }
    if let Some(upload) = &plan.options.pods.placement.upload {
        needed.extend(upload.permissions(&plan.namespace));
        needed.extend(upload.permissions(plan.janitor_namespace()));
    }
    needed
}
