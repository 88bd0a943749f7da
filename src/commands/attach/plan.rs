//! From the objects that were read to the changes that will be made. Nothing here does I/O.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};

use super::cluster_state::ClusterState;
use super::method::Redirect;
use super::options::{AttachOptions, RedirectMethod};
use super::{network_policy, objects, separate_copy};
use crate::cluster::{HasMetadata, ServiceFields, kinds};
use crate::session::copies::refuse_second_copy;
use crate::session::owners::{RewriteScope, owners_of};
use crate::session::undo_record::{
    AddedServicePort, CONDITION_PREFIX, Change, ClientConfigChange, CopyDifference, SESSION_LABEL,
    SelectorChange, ServiceReferenceChange, SessionKind, SkipCondition, UndoPlan, WebhookCopy,
};
use crate::tls::TrustRoots;
use crate::tls::generate::GeneratedCertificates;
use crate::util::json::Fields;
use crate::webhooks::serving_certificate::{OwnCertificate, SecretAccess};
use crate::webhooks::{Registration, WebhookId};

/// The port that is added to the webhook's Service, or the next one that is free.
const FIRST_ADDED_PORT: u16 = 14443;
/// Where the janitor pod runs by default. Whoever may create pods beside it can use its right to
/// patch a webhook configuration, and here only those can who have every right already.
const JANITOR_NAMESPACE: &str = "kube-system";

/// What has been settled for one redirect method, whichever namespace is used.
#[derive(Clone)]
pub struct PlanChoices {
    pub redirect: Redirect,
    pub session: String,
    pub own_certificate: Option<OwnCertificate>,
}

/// All that one attach will create and change, and what that was derived from.
pub struct AttachPlan {
    pub state: Arc<ClusterState>,
    pub options: AttachOptions,
    pub redirect: Redirect,
    /// Where the pods are created, and where the dry runs are sent.
    pub namespace: String,
    /// Where the webhook's own certificate is, if the proxy must serve it.
    pub own_certificate: Option<OwnCertificate>,
    /// A CA that is made for this session, and the proxy's certificate from it.
    pub generated: GeneratedCertificates,
    /// The certificates that a proxy pod trusts the webhook by at first, in PEM.
    pub upstream_ca: String,
    pub undo: UndoPlan,
    pub warnings: Vec<String>,
}

impl AttachPlan {
    pub fn new(
        state: Arc<ClusterState>,
        options: AttachOptions,
        choices: PlanChoices,
        namespace: &str,
    ) -> Result<Self> {
        let mut undo = UndoPlan::new(SessionKind::Attach, &choices.session, &state.user);
        undo.webhooks = state.chosen.iter().map(WebhookId::from).collect();
        undo.service = state
            .reference
            .as_ref()
            .map(|found| found.service.to_string());
        let proxy_host = match &options.local {
            Some(local) => local.advertised.host.clone(),
            None => format!("{}.{namespace}.svc", undo.object_name()),
        };
        let generated = GeneratedCertificates::for_names(&[proxy_host])?;
        let mut plan = Self {
            upstream_ca: upstream_ca(&state, &generated),
            generated,
            warnings: warnings(&state, &options, &choices),
            redirect: choices.redirect,
            namespace: namespace.into(),
            own_certificate: choices.own_certificate,
            state,
            options,
            undo,
        };
        plan.undo.changes = plan.changes();
        if plan.redirect.method == RedirectMethod::Copy {
            plan.state.chosen.iter().try_for_each(refuse_second_copy)?;
        }
        if plan.redirect.has_separate_copy {
            plan.undo.copies = vec![kinds::VALIDATING.path("", &separate_copy::name(&plan))];
        }
        plan.undo.created = vec![kinds::MUTATING.path("", &plan.probe_name())];
        if plan.redirect.method == RedirectMethod::Service {
            for kind in [kinds::MUTATING, kinds::VALIDATING] {
                plan.undo.created.push(kind.path("", &plan.redial_name()));
            }
        }
        for (kind, object) in objects::all(&plan, "") {
            let path = kind.path(object.namespace(), object.name());
            if objects::is_proxy(&object) {
                plan.undo.proxies.push(path);
            } else {
                plan.undo.created.push(path);
            }
        }
        Ok(plan)
    }

    /// The changes that the method makes, in the order in which they are undone by hand.
    fn changes(&self) -> Vec<Change> {
        let chosen = self.state.chosen.iter();
        let service = self.state.service();
        match (self.redirect.method, service) {
            (RedirectMethod::Port, Some(service)) => {
                let added = AddedServicePort {
                    namespace: service.namespace().into(),
                    service: service.name().into(),
                    name: self.added_port_name(),
                    port: self.service_port(),
                };
                let moved = chosen.map(|webhook| with_port(webhook, self.service_port()));
                moved.chain([Change::ServicePort(added)]).collect()
            }
            (RedirectMethod::Service, Some(service)) => {
                let mut changes = vec![Change::Selector(SelectorChange {
                    namespace: service.namespace().into(),
                    service: service.name().into(),
                    original: service.pod_labels().cloned().unwrap_or_default(),
                    session: self.undo.session.clone(),
                })];
                if self.redirect.may_edit_path {
                    changes.extend(chosen.map(with_slash_toggled));
                }
                changes
            }
            (RedirectMethod::Copy, _) => chosen.map(|webhook| self.copied(webhook)).collect(),
            _ => chosen
                .map(|webhook| self.pointed_at_proxy(webhook))
                .collect(),
        }
    }

    fn copied(&self, webhook: &Registration) -> Change {
        let session = self.undo.session.clone();
        if self.redirect.has_separate_copy {
            return Change::MatchCondition(SkipCondition {
                webhook: webhook.into(),
                name: format!("{CONDITION_PREFIX}{session}"),
                expression: "false".into(),
            });
        }
        Change::Copy(WebhookCopy {
            webhook: webhook.into(),
            session,
            users: Vec::new(),
            difference: self.copy_difference(),
            marker: None,
        })
    }

    /// How a copy that calls the proxy differs from its original.
    pub fn copy_difference(&self) -> CopyDifference {
        CopyDifference::CallsProxy {
            destination: self.client_config(""),
            ca: self.generated.ca.clone(),
        }
    }

    /// Whether another plan may be made if this one is ruled out. A copy that its owner has
    /// rewritten may still work in a separate configuration.
    pub fn has_alternative(&self) -> bool {
        self.options.method.is_none() || self.copies_in_place()
    }

    fn copies_in_place(&self) -> bool {
        self.redirect.method == RedirectMethod::Copy && !self.redirect.has_separate_copy
    }

    /// Where the janitor pod runs. It follows `--namespace` only out of the webhook's own.
    pub fn janitor_namespace(&self) -> &str {
        let pods = &self.options.pods;
        let webhooks_own = self
            .state
            .reference
            .as_ref()
            .map(|found| &found.service.namespace);
        let chosen = pods.placement.namespace.as_ref();
        let elsewhere = chosen.filter(|namespace| Some(*namespace) != webhooks_own);
        let namespace = pods.janitor_namespace.as_ref().or(elsewhere);
        namespace.map_or(JANITOR_NAMESPACE, String::as_str)
    }

    fn pointed_at_proxy(&self, webhook: &Registration) -> Change {
        Change::ClientConfig(ClientConfigChange {
            webhook: webhook.into(),
            original: json!(webhook.client_config),
            ours: self.client_config(&webhook.path()),
            ca: self.generated.ca.clone(),
        })
    }

    /// A `clientConfig` that points at the proxy and trusts only our CA, for a webhook in a
    /// configuration of ours.
    pub fn trusted_client_config(&self, path: &str) -> Value {
        let mut config = self.client_config(path);
        config["caBundle"] = BASE64_STANDARD.encode(&self.generated.ca).into();
        config
    }

    /// The label selector of the proxy pods.
    pub fn proxy_selector(&self) -> String {
        format!("{SESSION_LABEL}={}", self.undo.session)
    }

    /// The name of the port that is added to the webhook's Service.
    pub fn added_port_name(&self) -> String {
        format!("{}{}", AddedServicePort::PREFIX, self.undo.session)
    }

    /// The name of the temporary configuration through which open connections are closed.
    pub fn redial_name(&self) -> String {
        format!("{}-redial", self.probe_name())
    }

    /// Whether our CA is written, and seen to stay, before the switch: in the webhook's `caBundle`,
    /// or in an idle copy. With no `caBundle` the apiserver trusts the system's roots, and our CA
    /// alone would end that.
    pub fn appends_ca_first(&self) -> bool {
        let has_bundle = self.state.trust_roots_file.is_some();
        (self.redirect.method == RedirectMethod::ClientConfig && has_bundle)
            || self.copies_in_place()
    }

    /// The webhook's own certificate, if the proxy serves it and may watch its Secret.
    pub fn watched_certificate(&self) -> Option<&OwnCertificate> {
        self.own_certificate
            .as_ref()
            .filter(|own| own.access != SecretAccess::Mount)
    }

    /// The webhook's Service, if its selector is to be changed.
    pub fn repointed_service(&self) -> Option<&Service> {
        match self.redirect.method {
            RedirectMethod::Service => self.state.service(),
            _ => None,
        }
    }

    pub fn proxy_pod_names(&self) -> Vec<String> {
        let replicas = 0..self.options.pods.replicas;
        replicas
            .map(|index| format!("{}-{index}", self.name()))
            .collect()
    }

    /// The name of the session's Secret, Service and service account, and the start of all others.
    pub fn name(&self) -> String {
        self.undo.object_name()
    }

    /// The name of the probe's configuration. Mutating webhooks run in the order of their
    /// configurations' names, and ours must come first.
    pub fn probe_name(&self) -> String {
        format!("0-{}", self.name())
    }

    /// The path on which the proxy answers for itself, without calling the webhook.
    pub fn self_test_path(&self) -> String {
        format!("/{}", self.name())
    }

    /// The Service port on which the apiserver finds the proxy.
    pub fn service_port(&self) -> u16 {
        let (RedirectMethod::Port, Some(service)) = (self.redirect.method, self.state.service())
        else {
            return self
                .state
                .reference
                .as_ref()
                .map_or(443, |reference| reference.port);
        };
        let is_free = |number: &u16| {
            service
                .ports()
                .iter()
                .all(|port| port.port != i32::from(*number))
        };
        (FIRST_ADDED_PORT..)
            .find(is_free)
            .unwrap_or(FIRST_ADDED_PORT)
    }

    /// The port on which a proxy pod listens. By default it is the webhook's own, since a control
    /// plane's firewall often admits no other.
    pub fn pod_port(&self) -> u16 {
        self.options
            .pods
            .port
            .or(self.state.backend.pod_port())
            .unwrap_or(8443)
    }

    /// A `clientConfig` that points at the proxy, without a `caBundle`.
    fn client_config(&self, path: &str) -> Value {
        match &self.options.local {
            Some(local) => json!({"url": format!("{}{path}", local.advertised)}),
            None => json!({"service": {
                "namespace": self.namespace,
                "name": self.name(),
                "port": self.service_port(),
                "path": path,
            }}),
        }
    }

    /// The Host header as the apiserver writes it.
    pub fn original_host(&self) -> String {
        let url = self
            .state
            .webhook()
            .url()
            .and_then(|url| url.parse::<http::Uri>().ok());
        url.and_then(|url| Some(url.authority()?.to_string()))
            .unwrap_or_else(|| self.state.destination.authority())
    }
}

/// The certificates in `caBundle`. With none, a pod still gets a file, to which they can be
/// delivered once an injector has filled `caBundle` in.
fn upstream_ca(state: &ClusterState, generated: &GeneratedCertificates) -> String {
    if let Some(pem) = &state.trust_roots_file {
        return pem.clone();
    }
    // No public CA signs a Service's name, and neither has ours. A file must hold some certificate.
    let mut pem = generated.ca.clone();
    if state.reference.is_none() {
        pem += &TrustRoots::system().to_pem();
    }
    pem
}

fn reference_change(webhook: &Registration, field: &str, ours: Value) -> ServiceReferenceChange {
    let original = json!(webhook.client_config.service)[field].clone();
    ServiceReferenceChange {
        webhook: webhook.into(),
        field: field.into(),
        original,
        ours,
    }
}

fn with_port(webhook: &Registration, port: u16) -> Change {
    Change::WebhookPort(reference_change(webhook, "port", port.into()))
}

/// Adds or removes the path's trailing slash. The apiserver calls the same URL either way.
fn with_slash_toggled(webhook: &Registration) -> Change {
    let service = webhook.client_config.service.as_ref();
    let path = service
        .and_then(|service| service.path.as_deref())
        .unwrap_or_default();
    let toggled = match path.strip_suffix('/') {
        Some("") => Value::Null,
        Some(bare) => bare.into(),
        None => format!("{path}/").into(),
    };
    Change::WebhookPath(reference_change(webhook, "path", toggled))
}

/// The warnings about what may end the session early.
fn warnings(state: &ClusterState, options: &AttachOptions, choices: &PlanChoices) -> Vec<String> {
    let method = choices.redirect.method;
    let mut owners = Vec::new();
    if method != RedirectMethod::Service {
        owners.extend(state.chosen_configurations().flat_map(owners_of));
    }
    if method.uses_their_service() {
        owners.extend(state.service().into_iter().flat_map(owners_of));
    }
    let mut warnings = Vec::new();
    for owner in owners {
        if let RewriteScope::Drift { pause_command } = owner.rewrites {
            warnings.push(format!(
                "{} manages this object, and may revert the change, which ends the session; pause \
                 it first with `{pause_command}`",
                owner.name
            ));
            break;
        }
    }
    if options.pods.host_network && network_policy::ingress_rules(state).is_some() {
        warnings.push(
            "no NetworkPolicy applies to a pod with --host-network, so whoever reaches its node can \
             call the webhook through it"
                .into(),
        );
    }
    if let Some(own) = &choices.own_certificate
        && own.access == SecretAccess::Mount
    {
        warnings.push(format!(
            "the proxy cannot follow a rotation of the certificate, so a change of caBundle ends \
             the session; it can if you may get, list and watch the Secret {} and its keys have \
             usual names",
            own.secret
        ));
    }
    warnings
}
