//! From the objects that were read to the changes that will be made. Nothing here does I/O.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::objects;
use super::options::{Options, Via};
use super::owners::{Rewrites, owners_of};
use super::situation::Situation;
use super::way::Way;
use crate::k8s::serving_certificate::Mount;
use crate::k8s::undo_record::{Change, Kind, Undo};
use crate::k8s::{Object, Registration, ServiceFields, WebhookId, kinds};
use crate::tls::generate::Generated;
use crate::util::json::Fields;

/// What has been settled by asking the cluster.
#[derive(Clone)]
pub struct Choices {
    pub way: Way,
    pub session: String,
    /// Where pods are made, and the dry runs are aimed.
    pub namespace: String,
    pub own_certificate: Option<Mount>,
}

pub struct Plan {
    pub situation: Arc<Situation>,
    pub options: Options,
    pub way: Way,
    pub namespace: String,
    pub own_certificate: Option<Mount>,
    pub generated: Generated,
    pub undo: Undo,
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn new(situation: Arc<Situation>, options: Options, choices: Choices) -> Result<Self> {
        let webhooks = situation.chosen.iter().map(WebhookId::from).collect();
        let mut undo = Undo::new(
            Kind::Attach,
            choices.session,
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
            warnings: warnings(&situation, &choices.way),
            way: choices.way,
            namespace: choices.namespace,
            own_certificate: choices.own_certificate,
            situation,
            options,
            undo,
        };
        plan.undo.changes = plan.changes();
        plan.undo.created = vec![kinds::MUTATING.path("", &plan.probe_name())];
        for (kind, object) in objects::all(&plan, "") {
            let path = kind.path(object.namespace(), object.name());
            match objects::is_proxy(&object) {
                true => plan.undo.proxies.push(path),
                false => plan.undo.created.push(path),
            }
        }
        Ok(plan)
    }

    fn changes(&self) -> Vec<Change> {
        let point_at_proxy = |webhook: &Registration| Change::ClientConfig {
            webhook: webhook.into(),
            original: json!(webhook.client_config),
            ours: self.client_config(&webhook.path()),
            ca: self.generated.ca.clone(),
        };
        match (&self.situation.backend.service, self.way.via) {
            (Some(service), Via::Service) => vec![Change::Selector {
                namespace: service.namespace().into(),
                service: service.name().into(),
                original: json!(service.pod_labels()),
                session: self.undo.session.clone(),
            }],
            _ => self.situation.chosen.iter().map(point_at_proxy).collect(),
        }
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

    pub fn front_port(&self) -> u16 {
        self.situation
            .reference
            .as_ref()
            .map_or(443, |reference| reference.port)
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

fn warnings(situation: &Situation, way: &Way) -> Vec<String> {
    let mut warnings = Vec::from_iter(
        way.obstacle
            .iter()
            .map(|obstacle| format!("going by the Service, since {obstacle}")),
    );
    let owners: Vec<_> = match way.via {
        Via::Service => situation
            .backend
            .service
            .iter()
            .flat_map(owners_of)
            .collect(),
        Via::ClientConfig => situation
            .chosen_configurations()
            .flat_map(owners_of)
            .collect(),
    };
    if let Some(owner) = owners
        .iter()
        .find(|owner| owner.rewrites == Rewrites::Drift)
    {
        let (name, pause) = (owner.name, owner.to_pause);
        warnings.push(format!(
            "{name} manages this object, and may revert the change, which ends the session; pause it first with `{pause}`"
        ));
    }
    warnings
}
