//! From the objects that were read to the changes that will be made. Nothing here does I/O.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::objects;
use super::options::{Options, Via};
use super::cluster_state::Situation;
use super::method::Way;
use crate::cluster::{Object, ServiceFields, kinds};
use crate::session::copies;
use crate::session::owners::{Rewrites, owners_of};
use crate::session::undo_record::{
    AddedPort, Change, Kind, Redirect, ReferenceField, Repoint, SESSION_LABEL, Undo,
};
use crate::tls::generate::Generated;
use crate::util::json::Fields;
use crate::webhooks::serving_certificate::OwnCertificate;
use crate::webhooks::{Registration, WebhookId};

const FIRST_ADDED_PORT: u16 = 14443;

/// What has been settled by asking the cluster.
#[derive(Clone)]
pub struct Choices {
    pub way: Way,
    pub session: String,
    /// Where pods are made, and the dry runs are aimed.
    pub namespace: String,
    pub own_certificate: Option<OwnCertificate>,
}

pub struct Plan {
    pub situation: Arc<Situation>,
    pub options: Options,
    pub way: Way,
    pub namespace: String,
    pub own_certificate: Option<OwnCertificate>,
    pub generated: Generated,
    pub undo: Undo,
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn new(situation: Arc<Situation>, options: Options, choices: Choices) -> Result<Self> {
        let webhooks = situation.chosen.iter().map(WebhookId::from).collect();
        let mut undo = Undo::new(
            Kind::Attach,
            choices.session.clone(),
            situation.by.clone(),
            webhooks,
            Vec::new(),
        );
        undo.service = situation
            .reference
            .as_ref()
            .map(|found| found.service.to_string());
        let front_host = match &options.local {
            Some(local) => local.advertised.host.clone(),
            None => format!("{}.{}.svc", undo.object_name(), choices.namespace),
        };
        let mut plan = Self {
            generated: Generated::for_names(&[front_host])?,
            warnings: warnings(&situation, &choices),
            way: choices.way,
            namespace: choices.namespace,
            own_certificate: choices.own_certificate,
            situation,
            options,
            undo,
        };
        plan.undo.changes = plan.changes();
        for configuration in plan
            .situation
            .chosen_configurations()
            .filter(|_| plan.way.via == Via::Copy)
        {
            copies::plan(&mut plan.undo, configuration, &[])?;
        }
        plan.undo.created = vec![kinds::MUTATING.path("", &plan.probe_name())];
        if plan.way.via == Via::Service {
            let redial =
                [kinds::MUTATING, kinds::VALIDATING].map(|kind| kind.path("", &plan.redial_name()));
            plan.undo.created.extend(redial);
        }
        for (kind, object) in objects::all(&plan, "") {
            let path = kind.path(object.namespace(), object.name());
            if objects::is_proxy(&object) {
                plan.undo.proxies.push(path)
            } else {
                plan.undo.created.push(path)
            }
        }
        Ok(plan)
    }

    /// In the order in which they are undone by hand.
    fn changes(&self) -> Vec<Change> {
        let chosen = self.situation.chosen.iter();
        let service = self.situation.backend.service.as_ref();
        match (self.way.via, service) {
            (Via::Port, Some(service)) => {
                let added = AddedPort {
                    namespace: service.namespace().into(),
                    service: service.name().into(),
                    name: self.added_port_name(),
                    port: self.front_port(),
                };
                let moved = chosen.map(|webhook| with_port(webhook, self.front_port()));
                moved.chain([Change::ServicePort(added)]).collect()
            }
            (Via::Service, Some(service)) => {
                let mut changes = vec![Change::Selector(Repoint {
                    namespace: service.namespace().into(),
                    service: service.name().into(),
                    original: service.pod_labels().cloned().unwrap_or_default(),
                    session: self.undo.session.clone(),
                })];
                if self.way.may_edit_path {
                    changes.extend(chosen.map(with_slash_toggled));
                }
                changes
            }
            (Via::Copy, _) => Vec::new(),
            _ => chosen
                .map(|webhook| self.pointed_at_proxy(webhook))
                .collect(),
        }
    }

    fn pointed_at_proxy(&self, webhook: &Registration) -> Change {
        Change::ClientConfig(Redirect {
            webhook: webhook.into(),
            original: json!(webhook.client_config),
            ours: self.client_config(&webhook.path()),
            ca: self.generated.ca.clone(),
        })
    }

    /// For an entry in a configuration of ours.
    pub fn trusted_client_config(&self, path: &str) -> Value {
        let mut config = self.client_config(path);
        config["caBundle"] = BASE64_STANDARD.encode(&self.generated.ca).into();
        config
    }

    pub fn proxy_selector(&self) -> String {
        format!("{SESSION_LABEL}={}", self.undo.session)
    }

    pub fn added_port_name(&self) -> String {
        format!("{}{}", AddedPort::PREFIX, self.undo.session)
    }

    /// The temporary configuration through which open connections are closed.
    pub fn redial_name(&self) -> String {
        format!("{}-redial", self.probe_name())
    }

    /// It stands for all that were chosen.
    pub fn webhook(&self) -> &Registration {
        &self.situation.chosen[0]
    }

    pub fn bundle(&self) -> Vec<u8> {
        self.webhook().client_config.bundle()
    }

    pub fn name(&self) -> String {
        self.undo.object_name()
    }

    /// Mutating webhooks run in the order of their configurations' names, and ours must come first.
    pub fn probe_name(&self) -> String {
        format!("0-{}", self.name())
    }

    pub fn self_test_path(&self) -> String {
        format!("/{}", self.name())
    }

    /// The Service port on which the apiserver finds the proxy.
    pub fn front_port(&self) -> u16 {
        let own = self
            .situation
            .reference
            .as_ref()
            .map_or(443, |reference| reference.port);
        let service = self.situation.backend.service.as_ref();
        let Some(service) = service.filter(|_| self.way.via == Via::Port) else {
            return own;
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

    /// The webhook's own, since a control plane's firewall often admits no other.
    pub fn pod_port(&self) -> u16 {
        self.options
            .pods
            .port
            .or(self.situation.backend.pod_port())
            .unwrap_or(8443)
    }

    pub fn client_config(&self, path: &str) -> Value {
        match &self.options.local {
            Some(local) => json!({"url": format!("{}{path}", local.advertised)}),
            None => {
                json!({"service": {"namespace": self.namespace, "name": self.name(), "port": self.front_port(), "path": path}})
            }
        }
    }

    /// The Host header as the apiserver writes it.
    pub fn original_host(&self) -> String {
        let url = self
            .webhook()
            .url()
            .and_then(|url| url.parse::<http::Uri>().ok());
        url.and_then(|url| Some(url.authority()?.to_string()))
            .unwrap_or_else(|| self.situation.destination.authority())
    }
}

fn reference_field(webhook: &Registration, field: &str, ours: Value) -> ReferenceField {
    let original = json!(webhook.client_config.service)[field].clone();
    ReferenceField {
        webhook: webhook.into(),
        field: field.into(),
        original,
        ours,
    }
}

fn with_port(webhook: &Registration, port: u16) -> Change {
    Change::WebhookPort(reference_field(webhook, "port", port.into()))
}

/// The apiserver calls the same URL with a trailing slash as without.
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
    Change::WebhookPath(reference_field(webhook, "path", toggled))
}

fn warnings(situation: &Situation, choices: &Choices) -> Vec<String> {
    let (via, mut owners, mut warnings) = (choices.way.via, Vec::new(), Vec::new());
    if via != Via::Service {
        owners.extend(situation.chosen_configurations().flat_map(owners_of));
    }
    if via.uses_their_service() {
        owners.extend(situation.backend.service.iter().flat_map(owners_of));
    }
    if let Some(owner) = owners
        .iter()
        .find(|owner| owner.rewrites == Rewrites::Drift)
    {
        let (name, pause) = (owner.name, owner.to_pause);
        warnings.push(format!(
            "{name} manages this object, and may revert the change, which ends the session; pause it first with `{pause}`"
        ));
    }
    if let Some(own) = choices
        .own_certificate
        .as_ref()
        .filter(|own| !own.can_be_watched)
    {
        warnings.push(format!(
            "the proxy cannot follow a rotation of the certificate, so a change of caBundle ends the session; it can if you may get, list and watch the Secret {} and its keys have usual names",
            own.secret
        ));
    }
    warnings
}
