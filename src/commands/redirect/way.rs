//! Which way into a webhook's path to take. It only decides.

use anyhow::{Context, Result, anyhow, bail};

use super::options::{Options, Via};
use super::owners::{Rewrites, owners_of};
use super::situation::Situation;
use crate::k8s::undo_record::{Kind, State};
use crate::k8s::{Attributes, Object, Registration, ServiceFields, kinds};
use crate::record::FailurePolicy;

pub const INSTEAD: &str = "Instead, add the sidecar with `webhook-tap inject`, or pause that controller and use --via client-config";

#[derive(Clone, Debug)]
pub struct Way {
    pub via: Via,
    /// Why `clientConfig` is not pointed at the proxy, unless the user chose so.
    pub obstacle: Option<String>,
    /// Every webhook whose calls will pass through the proxy.
    pub routed: Vec<Registration>,
}

impl Way {
    pub fn choose(situation: &Situation, options: &Options) -> Result<Self> {
        let obstacle = match options.via {
            None => owner_obstacle(situation).or_else(|| blocker_of_crd_write(situation)),
            Some(Via::ClientConfig) => match blocker_of_crd_write(situation) {
                Some(blocker) => bail!("{blocker}; end that other attach first"),
                None => None,
            },
            Some(Via::Service) => None,
        };
        let mut way = Self {
            via: Via::ClientConfig,
            obstacle,
            routed: situation.chosen.clone(),
        };
        if way.obstacle.is_some() || options.via == Some(Via::Service) {
            way.via = Via::Service;
            way.routed = behind_the_service(situation, options).map_err(|why| way.refusal(&why))?;
        }
        Ok(way)
    }

    pub fn refusal(&self, why: &anyhow::Error) -> anyhow::Error {
        let refusal = format!("the Service cannot be repointed: {why:#}. Nothing was changed");
        match &self.obstacle {
            Some(obstacle) => anyhow!("{obstacle}; and {refusal}. {INSTEAD}"),
            None => anyhow!(refusal),
        }
    }
}

fn owner_obstacle(situation: &Situation) -> Option<String> {
    let mut owners = situation.chosen_configurations().flat_map(owners_of);
    owners.find_map(|owner| match owner.rewrites {
        Rewrites::CaBundle => Some(format!(
            "{} rewrites caBundle, so an edit of clientConfig would be half reverted",
            owner.name
        )),
        Rewrites::Everything => Some(format!(
            "{} rewrites the whole configuration, so an edit of clientConfig would not last",
            owner.name
        )),
        Rewrites::Drift => None,
    })
}

/// A CRD, unlike a webhook configuration, is written through webhooks, and those may be attached.
fn blocker_of_crd_write(situation: &Situation) -> Option<String> {
    let crd = situation
        .chosen_configurations()
        .find(|found| found.kind == kinds::CRDS)?;
    let is_attached = |webhook: &&Registration| {
        let service = webhook.service().map(|found| found.service.to_string());
        situation.active.iter().any(|entry| {
            let shares_service = service.is_some() && entry.undo.service == service;
            entry.undo.kind == Kind::Attach
                && entry.state != State::Restored
                && (shares_service || entry.undo.webhooks.contains(&(*webhook).into()))
        })
    };
    let write = Attributes::new("UPDATE", kinds::CRDS, None, crd.labels());
    blocker(situation.all.iter().filter(is_attached), &write)
}

/// The webhooks that would move with the Service, if it can be repointed.
fn behind_the_service(situation: &Situation, options: &Options) -> Result<Vec<Registration>> {
    let reference = situation
        .reference
        .as_ref()
        .context("the webhook is called at a URL")?;
    let (backend, namespace) = (&situation.backend, &reference.service.namespace);
    if options.local.is_some() {
        bail!("it can select only pods, and --local runs none");
    }
    let wanted_namespace = options.pods.placement.namespace.as_ref();
    if wanted_namespace.is_some_and(|wanted| wanted != namespace) {
        bail!("it selects only pods in its own namespace, {namespace}; leave out --namespace");
    }
    let service = backend
        .service
        .as_ref()
        .filter(|service| service.pod_labels().is_some());
    let Some((service, port)) = service.zip(backend.port.as_ref()) else {
        bail!(
            "{} does not exist, has no selector, or lacks the port {}",
            reference.service,
            reference.port
        );
    };
    let mut ports = service.ports().iter();
    if let Some(other) =
        ports.find(|other| other.target_port != port.target_port || other.protocol != port.protocol)
    {
        bail!(
            "it also has the port {}, which the proxy would not carry",
            other.port
        );
    }
    let mut routed = situation.all.clone();
    routed.retain(|webhook| {
        webhook
            .service()
            .is_some_and(|other| other.service == reference.service)
    });
    let namespace_labels = situation.catalog.namespace_labels(namespace);
    let write = Attributes::new(
        "UPDATE",
        kinds::SERVICES,
        Some(&namespace_labels),
        service.labels(),
    );
    match blocker(routed.iter(), &write) {
        Some(blocker) => bail!(blocker),
        None => Ok(routed),
    }
}

fn blocker<'a>(
    mut routed: impl Iterator<Item = &'a Registration>,
    write: &Attributes<'_>,
) -> Option<String> {
    let webhook = routed
        .find(|webhook| webhook.policy == FailurePolicy::Fail && webhook.is_called_for(write))?;
    Some(format!(
        "{webhook} has failurePolicy Fail, would be routed through the proxy, and gates updates of {}, so it could block the restoring write",
        write.resource
    ))
}
