//! Which ways into a webhook's path to take. It only decides.

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};

use super::options::{Closed, Options, Via};
use super::cluster_state::Situation;
use crate::cluster::ports::{is_tcp, target_name};
use crate::cluster::{Object, ServiceFields, kinds};
use crate::record::{FailurePolicy, WebhookType};
use crate::session::owners::{Owner, Rewrites, owners_of};
use crate::session::undo_record::{Kind, State};
use crate::webhooks::{Attributes, Registration, ServiceReference};

const INSTEAD: &str = "Instead, add the sidecar with `webhook-tap inject`, or pause that controller and use --via client-config";

#[derive(Clone, Debug)]
pub struct Way {
    pub via: Via,
    /// Every webhook whose calls will pass through the proxy.
    pub routed: Vec<Registration>,
    /// Whether the path may be given a trailing slash, which makes every apiserver dial anew.
    pub may_edit_path: bool,
}

/// The ways to try, the best first. Unless the user chose it, a copy is only for want of a certificate.
pub struct Candidates {
    pub ways: Vec<Via>,
    /// Why `clientConfig` is not simply pointed at the proxy, unless the user chose so.
    pub obstacle: Option<String>,
}

impl Candidates {
    pub fn of(situation: &Situation, options: &Options) -> Self {
        if let Some(via) = options.via {
            return Self {
                ways: vec![via],
                obstacle: None,
            };
        }
        let by_owner = owner(situation).map(|owner| match owner.rewrites {
            Rewrites::Everything => Closed {
                ways: vec![Via::ClientConfig, Via::Port, Via::Copy],
                reason: format!("{} rewrites the whole configuration, so an edit of clientConfig would not last", owner.name),
            },
            _ => Closed {
                ways: vec![Via::ClientConfig],
                reason: format!("{} rewrites caBundle, so an edit of clientConfig would be half reverted", owner.name),
            },
        });
        let by_blocker = blocker_of_crd_write(situation).map(|reason| Closed {
            ways: vec![Via::ClientConfig, Via::Port, Via::Copy],
            reason,
        });
        let closed: Vec<&Closed> = by_owner
            .iter()
            .chain(&by_blocker)
            .chain(&options.closed)
            .collect();
        let Some(latest) = closed.last() else {
            return Self {
                ways: vec![Via::ClientConfig],
                obstacle: None,
            };
        };
        let mut ways = vec![Via::Port, Via::Service, Via::Copy];
        ways.retain(|via| !closed.iter().any(|closed| closed.ways.contains(via)));
        Self {
            ways,
            obstacle: Some(latest.reason.clone()),
        }
    }

    /// `why` is what stopped the last of them.
    pub fn refusal(&self, why: anyhow::Error) -> anyhow::Error {
        match &self.obstacle {
            Some(obstacle) => anyhow!("{obstacle}; and {why:#}. {INSTEAD}"),
            None => why,
        }
    }
}

impl Way {
    pub fn new(via: Via, situation: &Situation, options: &Options) -> Result<Self> {
        let blocker = blocker_of_crd_write(situation);
        if let Some(blocker) = blocker.as_ref().filter(|_| via != Via::Service) {
            bail!("{blocker}; end that other attach first");
        }
        let routed = match via {
            Via::Copy if situation.chosen[0].webhook_type == WebhookType::Conversion => {
                bail!("a conversion webhook cannot be copied")
            }
            Via::ClientConfig | Via::Copy => Ok(situation.chosen.clone()),
            Via::Port => behind_a_new_port(situation, options),
            Via::Service => behind_the_service(situation, options),
        };
        let is_rewritten =
            owner(situation).is_some_and(|owner| owner.rewrites == Rewrites::Everything);
        // No dry run shares a conversion webhook's connections, so only its path can move them.
        let is_wanted =
            options.via.is_none() || situation.chosen[0].webhook_type == WebhookType::Conversion;
        Ok(Self {
            via,
            routed: routed.map_err(|why| refusal(via, why))?,
            may_edit_path: via == Via::Service && is_wanted && !is_rewritten && blocker.is_none(),
        })
    }
}

pub fn refusal(via: Via, why: anyhow::Error) -> anyhow::Error {
    let what = if via == Via::Port {
        "given another port"
    } else {
        "repointed"
    };
    why.context(format!(
        "the Service cannot be {what}, so nothing was changed"
    ))
}

fn owner(situation: &Situation) -> Option<&'static Owner> {
    let mut owners = situation.chosen_configurations().flat_map(owners_of);
    owners.find(|owner| owner.rewrites != Rewrites::Drift)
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

/// The Service and the webhook's port on it, if pods of ours can stand behind it.
fn service_for_pods<'a>(
    situation: &'a Situation,
    options: &Options,
) -> Result<(&'a Service, &'a ServicePort)> {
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
    service.zip(backend.port.as_ref()).with_context(|| {
        format!(
            "{} does not exist, has no selector, or lacks the port {}",
            reference.service, reference.port
        )
    })
}

fn behind_a_new_port(situation: &Situation, options: &Options) -> Result<Vec<Registration>> {
    let (service, port) = service_for_pods(situation, options)?;
    if port.name.as_ref().is_none_or(String::is_empty) {
        bail!(
            "its port would have to be given a name, and has no endpoints for a moment after that"
        );
    }
    let is_exposed = |spec: &ServiceSpec| {
        spec.external_ips.is_some() || spec.type_.as_ref().is_some_and(|kind| kind != "ClusterIP")
    };
    if service.spec.as_ref().is_some_and(is_exposed) {
        bail!("a new port would be open to the outside of the cluster");
    }
    Ok(situation.chosen.clone())
}

/// The webhooks that would move with the Service.
fn behind_the_service(situation: &Situation, options: &Options) -> Result<Vec<Registration>> {
    let (service, port) = service_for_pods(situation, options)?;
    if let Some(other) = service
        .ports()
        .iter()
        .find(|other| !is_tcp(&other.protocol))
    {
        bail!(
            "it also has the port {}, and the proxy carries only TCP",
            other.port
        );
    }
    let pod_port = situation.backend.pod_port();
    if target_name(port).is_none()
        && options
            .pods
            .port
            .is_some_and(|wanted| Some(wanted) != pod_port)
    {
        bail!("it targets the webhook's pod port by number; leave out --port");
    }
    let is_routed = |called: ServiceReference| {
        let leads_there = |offered| situation.backend.port_behind(offered) == pod_port;
        (
            called.service.namespace.as_str(),
            called.service.name.as_str(),
        ) == (service.namespace(), service.name())
            && service.tcp_port(called.port).is_some_and(leads_there)
    };
    let mut routed = situation.all.clone();
    routed.retain(|webhook| webhook.service().is_some_and(is_routed));
    let namespace_labels = situation.catalog.namespace_labels(service.namespace());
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
