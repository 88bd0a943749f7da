//! What a plan is made from: the objects as they were read.

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::refusal::CorruptCaBundle;
use crate::net::Origin;
use crate::record::KubeVersion;
use crate::session::undo_record::{self, SessionKind, UndoRecord};
use crate::webhooks::{
    Registration, ResourcesAndNamespaces, ServiceBackend, ServiceReference, WebhookConfiguration,
    WebhookId, WebhookSelector,
};

/// The webhooks to attach to, and all else that was read from the cluster to plan it.
pub struct ClusterState {
    /// What the user named.
    pub selector: WebhookSelector,
    pub configurations: Vec<WebhookConfiguration>,
    /// Every webhook in `configurations`.
    pub all: Vec<Registration>,
    /// The webhooks that `selector` names: at least one, all with one destination and `caBundle`.
    pub chosen: Vec<Registration>,
    /// Where the apiserver calls them now, which gives the Host and SNI that they expect.
    pub destination: Origin,
    /// The Service that they are called at, unless they have a URL.
    pub reference: Option<ServiceReference>,
    /// The certificates in their `caBundle`, in PEM. `None` stands for the system's roots.
    pub trust_roots_file: Option<String>,
    /// The records of the other sessions.
    pub active: Vec<UndoRecord>,
    pub backend: ServiceBackend,
    /// The policies in the Service's namespace.
    pub network_policies: Vec<NetworkPolicy>,
    /// Whether cert-manager's injector is known to be one that keeps a CA which was appended.
    pub injector_keeps_ca: bool,
    pub catalog: ResourcesAndNamespaces,
    pub version: Option<KubeVersion>,
    /// Who runs this command.
    pub user: String,
}

impl ClusterState {
    /// Fills in what the configurations tell. It refuses webhooks that one proxy cannot stand in for.
    pub fn new(
        configurations: Vec<WebhookConfiguration>,
        selector: &WebhookSelector,
    ) -> Result<Self> {
        let all = Registration::all_in(&configurations);
        let chosen = selector.choose_in_one_configuration(&all)?;
        let first = &chosen[0];
        let reference = first.service();
        let destination = first.destination()?;
        let active = undo_record::stored_in(&configurations)?;
        let service = reference.as_ref().map(|found| found.service.to_string());
        let ids: Vec<_> = chosen.iter().map(WebhookId::from).collect();
        undo_record::refuse_overlap(&active, SessionKind::Attach, &ids, service.as_deref())?;
        let is_alike = |other: &Registration| {
            other.destination().is_ok_and(|found| found == destination)
                && other.client_config.ca_bundle_bytes() == first.client_config.ca_bundle_bytes()
        };
        if !chosen.iter().all(is_alike) {
            return Err(selector.ambiguous(&chosen));
        }
        let trust_roots_file = first.client_config.trust_roots_file();
        let trust_roots_file = trust_roots_file.map_err(|cause| CorruptCaBundle {
            webhook: first.to_string(),
            cause,
        })?;
        Ok(Self {
            selector: selector.clone(),
            configurations,
            all,
            chosen,
            destination,
            reference,
            trust_roots_file,
            active,
            backend: ServiceBackend::default(),
            network_policies: Vec::new(),
            injector_keeps_ca: false,
            catalog: ResourcesAndNamespaces::default(),
            version: None,
            user: String::new(),
        })
    }

    /// The first chosen webhook, which stands for them all.
    pub fn webhook(&self) -> &Registration {
        &self.chosen[0]
    }

    /// The webhook's Service, if it has one and that exists.
    pub fn service(&self) -> Option<&Service> {
        self.backend.service.as_ref()
    }

    /// Where the webhook is if no pods stand behind it: at its URL, or at an ExternalName.
    pub fn external_address(&self) -> Option<Origin> {
        if self.reference.is_none() {
            return Some(self.destination.clone());
        }
        let host = self.backend.external_name()?.into();
        Some(Origin {
            host,
            ..self.destination.clone()
        })
    }

    pub fn is_chosen(&self, webhook: &Registration) -> bool {
        self.chosen
            .iter()
            .any(|chosen| WebhookId::from(chosen) == webhook.into())
    }

    pub fn chosen_configurations(&self) -> impl Iterator<Item = &WebhookConfiguration> {
        self.configurations.iter().filter(|configuration| {
            configuration
                .webhooks
                .iter()
                .any(|webhook| self.is_chosen(webhook))
        })
    }
}
