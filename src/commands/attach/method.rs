//! Choosing how to lead a webhook's calls to the proxy. Nothing here does I/O.

use anyhow::anyhow;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};

use super::cluster_state::ClusterState;
use super::options::{AttachOptions, RedirectMethod};
use super::refusal::{
    MethodRefusal, NoMethodLeft, RedirectObstacle, RestoreBlocker, RuledOut, ServiceLeftUnchanged,
    ServiceProblem,
};
use crate::cluster::kinds::{self, Kind};
use crate::cluster::ports::{is_tcp, target_name};
use crate::cluster::{HasMetadata, Labels, ServiceFields};
use crate::record::{FailurePolicy, WebhookType};
use crate::session::owners::{RewriteScope, owners_of};
use crate::session::undo_record::{SessionKind, SessionState};
use crate::webhooks::{Registration, RequestAttributes, ServiceReference};

/// The redirect methods that are worth trying for a webhook.
pub struct MethodCandidates {
    /// The best comes first.
    methods: Vec<RedirectMethod>,
    /// Why `clientConfig` is not simply pointed at the proxy, unless the user chose the method.
    pub obstacle: Option<RedirectObstacle>,
}

impl MethodCandidates {
    pub fn of(state: &ClusterState, options: &AttachOptions) -> Self {
        let only = |method| Self {
            methods: vec![method],
            obstacle: None,
        };
        if let Some(method) = options.method {
            return only(method);
        }
        let is_injector_in_doubt = rewriting_owner(state).is_none() && !state.injector_keeps_ca;
        let foreseen = [
            rewriting_owner(state),
            blocker_of_crd_write(state).map(RedirectObstacle::CrdWriteIsGated),
        ];
        let mut ruled_out: Vec<RuledOut> = foreseen
            .into_iter()
            .flatten()
            .map(|obstacle| RuledOut::new(RedirectMethod::ClientConfig, obstacle))
            .collect();
        ruled_out.extend_from_slice(&options.ruled_out);
        let mut methods = vec![
            RedirectMethod::Port,
            RedirectMethod::Service,
            RedirectMethod::Copy,
        ];
        let mut owners = state.chosen_configurations().flat_map(owners_of);
        let injector = owners.find(|owner| owner.rewrites == RewriteScope::CaBundleIfOld);
        let mut obstacle = ruled_out.last().map(|latest| latest.obstacle.clone());
        if let Some(injector) = injector
            && is_injector_in_doubt
        {
            // It may be slower than the trial, which is therefore only the last resort.
            methods.insert(2, RedirectMethod::ClientConfig);
            obstacle.get_or_insert(RedirectObstacle::CaBundleMayBeRewritten(injector.name));
        }
        methods.retain(|method| !ruled_out.iter().any(|one| one.methods.contains(method)));
        if obstacle.is_none() {
            return only(RedirectMethod::ClientConfig);
        }
        Self { methods, obstacle }
    }

    /// Takes the next method to try. Unless the user chose it, a copy is tried only if an earlier
    /// method failed because the webhook's certificate is in no Secret.
    pub fn take_next(&mut self, lacks_certificate: bool) -> Option<RedirectMethod> {
        let next = *self.methods.first()?;
        if next == RedirectMethod::Copy && self.obstacle.is_some() && !lacks_certificate {
            return None;
        }
        Some(self.methods.remove(0))
    }

    /// The error once none is left. `last_refusal` is what stopped the last one that was tried.
    pub fn into_error(self, last_refusal: Option<anyhow::Error>) -> anyhow::Error {
        let last_refusal = last_refusal.unwrap_or_else(|| anyhow!("no other way is left"));
        match self.obstacle {
            Some(obstacle) => NoMethodLeft {
                obstacle,
                last_refusal,
            }
            .into(),
            None => last_refusal,
        }
    }
}

/// A redirect method that the objects in the cluster allow, and what follows from it.
#[derive(Clone, Debug)]
pub struct Redirect {
    pub method: RedirectMethod,
    /// Every webhook whose calls will pass through the proxy.
    pub routed: Vec<Registration>,
    /// Whether the path may be given a trailing slash, which makes every apiserver dial anew.
    pub may_edit_path: bool,
    /// Whether the copy goes into a configuration of ours, out of its owner's reach.
    pub has_separate_copy: bool,
}

impl Redirect {
    pub fn new(
        method: RedirectMethod,
        state: &ClusterState,
        options: &AttachOptions,
    ) -> Result<Self, MethodRefusal> {
        let is_conversion = state.webhook().webhook_type == WebhookType::Conversion;
        let refused = |problem| MethodRefusal::Service(ServiceLeftUnchanged(method), problem);
        let mut redirect = Self {
            method,
            routed: state.chosen.clone(),
            may_edit_path: false,
            has_separate_copy: false,
        };
        let labels = &options.pods.labels;
        let selector = state.service().and_then(ServiceFields::pod_labels);
        if selector.is_some_and(|all| {
            all.iter()
                .all(|(key, value)| labels.get(key) == Some(value))
        }) {
            return Err(MethodRefusal::LabelsAreSelected);
        }
        match (method, blocker_of_crd_write(state)) {
            (RedirectMethod::Service, crd_blocker) => {
                redirect.routed = behind_the_service(state, options).map_err(refused)?;
                // No dry run shares a conversion webhook's connections, so only its path can move them.
                let is_wanted = options.method.is_none() || is_conversion;
                let is_rewritten = matches!(
                    rewriting_owner(state),
                    Some(RedirectObstacle::ConfigurationIsRewritten(_))
                );
                redirect.may_edit_path = is_wanted && !is_rewritten && crd_blocker.is_none();
            }
            (_, Some(blocker)) => return Err(MethodRefusal::CrdWriteIsGated(blocker)),
            (RedirectMethod::Copy, None) if is_conversion => {
                return Err(MethodRefusal::ConversionCannotBeCopied);
            }
            (RedirectMethod::Port, None) => check_new_port(state, options).map_err(refused)?,
            (RedirectMethod::Copy, None) => {
                // Unless the user chose it, a copy is tried only after a rewrite ruled out the rest.
                redirect.has_separate_copy =
                    rewriting_owner(state).is_some() || !options.ruled_out.is_empty();
                let is_mutating =
                    |webhook: &Registration| webhook.webhook_type == WebhookType::Mutating;
                if redirect.has_separate_copy && state.chosen.iter().any(is_mutating) {
                    return Err(MethodRefusal::CopyWouldMutateTwice);
                }
            }
            (RedirectMethod::ClientConfig, None) => {}
        }
        Ok(redirect)
    }
}

/// The obstacle that a known controller of the configuration is, if it rewrites it at once.
fn rewriting_owner(state: &ClusterState) -> Option<RedirectObstacle> {
    let mut owners = state.chosen_configurations().flat_map(owners_of);
    owners.find_map(|owner| match owner.rewrites {
        RewriteScope::Everything => Some(RedirectObstacle::ConfigurationIsRewritten(owner.name)),
        RewriteScope::CaBundle => Some(RedirectObstacle::CaBundleIsRewritten(owner.name)),
        RewriteScope::CaBundleIfOld | RewriteScope::Drift { .. } => None,
    })
}

/// A webhook that another session has attached, and that gates the write of our CRD. A CRD, unlike
/// a webhook configuration, is written through webhooks.
fn blocker_of_crd_write(state: &ClusterState) -> Option<RestoreBlocker> {
    let crd = state
        .chosen_configurations()
        .find(|found| found.kind == kinds::CRDS)?;
    let is_attached = |webhook: &&Registration| {
        let service = webhook.service().map(|found| found.service.to_string());
        state.active.iter().any(|record| {
            let shares_service = service.is_some() && record.undo.service == service;
            record.undo.kind == SessionKind::Attach
                && record.state != SessionState::Restored
                && (shares_service || record.undo.webhooks.contains(&(*webhook).into()))
        })
    };
    blocker_of_update(
        state.all.iter().filter(is_attached),
        kinds::CRDS,
        None,
        crd.labels(),
    )
}

/// The first of these webhooks that fails closed and is asked about an update of such an object.
fn blocker_of_update<'a>(
    mut routed: impl Iterator<Item = &'a Registration>,
    kind: Kind,
    namespace_labels: Option<&Labels>,
    object_labels: &Labels,
) -> Option<RestoreBlocker> {
    let update = RequestAttributes::new("UPDATE", kind, namespace_labels, object_labels);
    let webhook = routed
        .find(|webhook| webhook.policy == FailurePolicy::Fail && webhook.is_called_for(&update))?;
    Some(RestoreBlocker {
        webhook: webhook.to_string(),
        resource: kind.plural,
    })
}

/// The Service and the webhook's port on it, if pods of ours can stand behind it.
fn service_for_pods<'a>(
    state: &'a ClusterState,
    options: &AttachOptions,
) -> Result<(&'a Service, &'a ServicePort), ServiceProblem> {
    let reference = state
        .reference
        .as_ref()
        .ok_or(ServiceProblem::CalledAtUrl)?;
    if options.local.is_some() {
        return Err(ServiceProblem::ProxyIsLocal);
    }
    let namespace = &reference.service.namespace;
    let wanted_namespace = options.pods.placement.namespace.as_ref();
    if wanted_namespace.is_some_and(|wanted| wanted != namespace) {
        return Err(ServiceProblem::OtherNamespace(namespace.clone()));
    }
    match (state.service(), &state.backend.port) {
        (Some(service), Some(port)) if service.pod_labels().is_some() => Ok((service, port)),
        _ => Err(ServiceProblem::Missing {
            service: reference.service.clone(),
            port: reference.port,
        }),
    }
}

/// Checks that a port can be added to the Service without harm.
fn check_new_port(state: &ClusterState, options: &AttachOptions) -> Result<(), ServiceProblem> {
    let (service, port) = service_for_pods(state, options)?;
    if port.name.as_ref().is_none_or(String::is_empty) {
        return Err(ServiceProblem::UnnamedPort);
    }
    let is_exposed = |spec: &ServiceSpec| {
        spec.external_ips.is_some() || spec.type_.as_ref().is_some_and(|kind| kind != "ClusterIP")
    };
    if service.spec.as_ref().is_some_and(is_exposed) {
        return Err(ServiceProblem::ExposedOutside);
    }
    Ok(())
}

/// The webhooks that would move with the Service, if it can be repointed.
fn behind_the_service(
    state: &ClusterState,
    options: &AttachOptions,
) -> Result<Vec<Registration>, ServiceProblem> {
    let (service, port) = service_for_pods(state, options)?;
    if let Some(other) = service
        .ports()
        .iter()
        .find(|other| !is_tcp(&other.protocol))
    {
        return Err(ServiceProblem::NotTcp(other.port));
    }
    let pod_port = state.backend.pod_port();
    let wants_another_port = options.pods.port.is_some() && options.pods.port != pod_port;
    if wants_another_port && target_name(port).is_none() {
        return Err(ServiceProblem::NumberedTargetPort);
    }
    let is_routed = |called: ServiceReference| {
        let leads_to_pod_port = |offered| state.backend.port_behind(offered) == pod_port;
        called.service.namespace == service.namespace()
            && called.service.name == service.name()
            && service.tcp_port(called.port).is_some_and(leads_to_pod_port)
    };
    let mut routed = state.all.clone();
    routed.retain(|webhook| webhook.service().is_some_and(is_routed));
    let namespace_labels = state.catalog.namespace_labels(service.namespace());
    match blocker_of_update(
        routed.iter(),
        kinds::SERVICES,
        Some(&namespace_labels),
        service.labels(),
    ) {
        Some(blocker) => Err(ServiceProblem::WriteIsGated(blocker)),
        None => Ok(routed),
    }
}
