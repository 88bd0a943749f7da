//! Asking the cluster all that a plan depends on. Nothing is changed here.

use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::options::{Options, Via};
use super::plan::{Choices, Plan};
use super::cluster_state::Situation;
use super::method::{self, Candidates, Way};
use super::{tls_support, namespace, objects};
use crate::cluster::Cluster;
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::permissions;
use crate::cluster::permissions::Need;
use crate::session::undo_record::new_session;
use crate::util::json::Fields;
use crate::webhooks::proxy_fit::Unfit;
use crate::webhooks::serving_certificate::{NotInASecret, own_certificate};
use crate::webhooks::{Backend, Selector};

/// The plan for the first way that is open.
#[tracing::instrument(name = "plan", skip_all)]
pub async fn prepare(cluster: &Cluster, selector: &Selector, options: &Options) -> Result<Plan> {
    let situation = Arc::new(read(cluster, selector, options).await?);
    tls_support::require(cluster, &situation, options).await?;
    let candidates = Candidates::of(&situation, options);
    let mut refusal = anyhow!("no other way is left");
    let mut lacks_certificate = false;
    for via in &candidates.ways {
        if *via == Via::Copy && options.via.is_none() && !lacks_certificate {
            break;
        }
        match prepare_way(cluster, &situation, options, *via).await {
            Ok(mut plan) => {
                let way = match via {
                    Via::Port => "a port of our own on the Service",
                    Via::Copy => "a copy of the webhook",
                    _ => "the Service",
                };
                let reason = candidates
                    .obstacle
                    .map(|obstacle| format!("going by {way}, since {obstacle}"));
                plan.warnings.splice(..0, reason);
                return Ok(plan);
            }
            Err(error) if error.is::<Unfit>() => return Err(error),
            Err(error) => {
                lacks_certificate |= error.is::<NotInASecret>();
                refusal = error;
            }
        }
        tracing::debug!("{refusal:#}");
    }
    Err(candidates.refusal(refusal))
}

async fn prepare_way(
    cluster: &Cluster,
    situation: &Arc<Situation>,
    options: &Options,
    via: Via,
) -> Result<Plan> {
    let way = Way::new(via, situation, options)?;
    let reference = situation.reference.as_ref();
    let own_certificate = match reference.filter(|_| via.uses_their_service()) {
        Some(reference) => {
            let named = options.pods.tls_secret.clone();
            let found = own_certificate(cluster, &situation.backend, reference, named).await;
            Some(found.map_err(|why| method::refusal(via, why))?)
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
    let mut plan = namespace::choose(cluster, plan_in(namespace)?, plan_in).await?;
    let unchecked = permissions::require(cluster, needs(&plan)).await?;
    plan.warnings.extend(unchecked);
    Ok(plan)
}

fn needs(plan: &Plan) -> Vec<Need> {
    let mut needs = permissions::for_undo(&plan.undo);
    let mut add = |verbs: &[&'static str], kind: Kind, namespace: &str| {
        needs.extend(
            verbs
                .iter()
                .map(|verb| (*verb, kind, namespace.into(), String::new())),
        )
    };
    add(&["create", "delete"], kinds::MUTATING, "");
    add(&["create"], kinds::CONFIG_MAPS, &plan.namespace);
    match plan.way.via {
        Via::ClientConfig | Via::Copy => {}
        Via::Port => add(&["patch"], kinds::ENDPOINT_SLICES, &plan.namespace),
        Via::Service => add(&["create", "delete"], kinds::VALIDATING, ""),
    }
    for (kind, object) in objects::all(plan, "") {
        add(&["create", "delete"], kind, object.namespace());
    }
    match (&plan.options.local, &plan.situation.reference) {
        (None, _) => {
            add(&["get", "list", "watch"], kinds::PODS, &plan.namespace);
            add(&["get"], kinds::POD_LOGS, &plan.namespace);
            add(
                if plan.options.capture.file.is_some() {
                    &["get"]
                } else {
                    &[]
                },
                kinds::PORT_FORWARDS,
                &plan.namespace,
            );
        }
        (Some(local), Some(reference))
            if local.upstream.is_none() && plan.situation.backend.external_name().is_none() =>
        {
            add(&["get"], kinds::PORT_FORWARDS, &reference.service.namespace);
        }
        _ => {}
    }
    if let Some(upload) = &plan.options.pods.placement.upload {
        needs.extend(upload.needs(&plan.namespace));
    }
    needs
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
    let (backend, namespaces, version, by) = tokio::join!(
        backend,
        cluster.list("", ""),
        cluster.version(),
        cluster.whoami()
    );
    situation.backend = backend?;
    situation.catalog.namespaces = namespaces.ok();
    situation.version = version.ok();
    crate::tls::follow_apiserver(situation.version);
    situation.by = by;
    Ok(situation)
}
