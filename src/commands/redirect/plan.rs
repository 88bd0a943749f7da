//! Deciding how to get into a webhook's path. Nothing is changed here.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::objects::{self, PodOptions};
use super::owners::{Rewrites, owners_of};
use super::{permissions, pods};
use crate::k8s::serving_certificate::{Mount, certificate_mount};
use crate::k8s::undo_record::Change;
use crate::k8s::undo_record::{self, Entry, Kind, State, Undo};
use crate::k8s::{Attributes, Backend, Cluster, Registration, Selector, ServiceReference, kinds};
use crate::k8s::{WebhookId, bundle_in};
use crate::net::target::Target;
use crate::record::{FailurePolicy, WebhookType};
use crate::tls::generate::Generated;
use crate::util::json::Fields;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    ClientConfig,
    Service,
}

/// The proxy runs in this process.
#[derive(Clone)]
pub struct Local {
    /// Where the apiserver finds it.
    pub advertised: Target,
    pub upstream: Option<Target>,
}

#[derive(Clone)]
pub struct Options {
    pub via: Option<Via>,
    pub local: Option<Local>,
    pub pods: PodOptions,
    pub ttl: Duration,
    pub late_answer_grace: Duration,
    pub omit_messages: bool,
    pub capture: crate::capture::Options,
}

pub struct Plan {
    pub options: Options,
    pub via: Via,
    pub undo: Undo,
    /// The webhooks that were asked for, and all whose calls will pass through the proxy.
    pub chosen: Vec<Registration>,
    pub routed: Vec<Registration>,
    pub reference: Option<ServiceReference>,
    pub backend: Backend,
    /// Where the apiserver calls the webhook now, which gives the Host and SNI that it expects.
    pub original: Target,
    pub bundle: Vec<u8>,
    /// Where pods are made, and the dry runs are aimed.
    pub namespace: String,
    pub own_certificate: Option<Mount>,
    pub generated: Generated,
    pub warnings: Vec<String>,
}

impl Plan {
    #[tracing::instrument(name = "plan", skip_all)]
    pub async fn make(cluster: &Cluster, selector: &Selector, options: Options) -> Result<Self> {
        let configurations = cluster.configurations(Some(selector)).await?;
        let all: Vec<Registration> = configurations
            .iter()
            .flat_map(Registration::all_in)
            .collect();
        let chosen = selector.choose_in_one_place(&all)?;
        let (first, hooks) = (
            &chosen[0],
            chosen.iter().map(WebhookId::from).collect::<Vec<_>>(),
        );
        let (reference, original) = (first.service(), first.destination()?);
        let service = reference
            .as_ref()
            .map(|reference| reference.service.to_string());
        let active: Vec<Entry> = configurations
            .iter()
            .filter_map(Entry::read)
            .collect::<Result<_>>()?;
        undo_record::refuse_overlap(&active, Kind::Attach, &hooks, service.as_deref())?;
        let bundle = bundle_in(&first.spec["clientConfig"]);
        if chosen.iter().any(|other| {
            other.destination().ok().as_ref() != Some(&original)
                || bundle_in(&other.spec["clientConfig"]) != bundle
        }) {
            return Err(selector.ambiguous(&chosen));
        }

        let needs_backend = options
            .local
            .as_ref()
            .is_none_or(|local| local.upstream.is_none());
        let (backend, by) = tokio::join!(
            async {
                Some(
                    cluster
                        .backend(reference.as_ref().filter(|_| needs_backend)?)
                        .await,
                )
            },
            cluster.whoami()
        );
        let mut undo = Undo::new(
            Kind::Attach,
            undo_record::new_session(),
            by,
            hooks,
            Vec::new(),
        );
        undo.service = service;
        let mut plan = Self {
            via: Via::ClientConfig,
            routed: chosen.clone(),
            namespace: options
                .pods
                .placement
                .namespace
                .clone()
                .or(reference
                    .as_ref()
                    .map(|found| found.service.namespace.clone()))
                .unwrap_or(cluster.client.default_namespace().into()),
            backend: backend.transpose()?.unwrap_or_default(),
            generated: Generated::for_names(&[])?,
            own_certificate: None,
            warnings: Vec::new(),
            undo,
            chosen,
            reference,
            original,
            bundle,
            options,
        };
        let owned: Vec<&Value> = configurations
            .iter()
            .filter(|object| {
                Registration::all_in(object)
                    .iter()
                    .any(|webhook| plan.undo.webhooks.contains(&webhook.into()))
            })
            .collect();
        plan.choose_way(cluster, &owned, &all, &active).await?;
        if plan.options.local.is_none() {
            plan.namespace = pods::choose_namespace(cluster, &plan, &all).await?;
        }
        plan.settle()?;
        let unchecked = permissions::check(cluster, &plan).await?;
        plan.warnings.extend(unchecked);
        Ok(plan)
    }

    async fn choose_way(
        &mut self,
        cluster: &Cluster,
        owned: &[&Value],
        all: &[Registration],
        active: &[Entry],
    ) -> Result<()> {
        let owners: Vec<_> = owned.iter().flat_map(|object| owners_of(object)).collect();
        let obstacle = match owners
            .iter()
            .find(|owner| owner.rewrites != Rewrites::Drift)
        {
            _ if self.options.via == Some(Via::Service) => Some(String::new()),
            Some(owner) if self.options.via.is_none() && owner.rewrites == Rewrites::CaBundle => {
                Some(format!(
                    "{} rewrites caBundle, so an edit of clientConfig would be half reverted",
                    owner.name
                ))
            }
            Some(owner) if self.options.via.is_none() => Some(format!(
                "{} rewrites the whole configuration, so an edit of clientConfig would not last",
                owner.name
            )),
            _ => self.blocker_of_crd_write(owned, all, active),
        };
        if let Some(obstacle) = &obstacle {
            let refusal = self.take_service(cluster, all).await.err();
            match (refusal, self.options.via) {
                (_, Some(Via::ClientConfig)) => bail!("{obstacle}; end that other attach first"),
                (Some(why), Some(_)) => {
                    bail!("the Service cannot be repointed: {why:#}. Nothing was changed")
                }
                (Some(why), None) => {
                    bail!(
                        "{obstacle}; and the Service cannot be repointed: {why:#}. Nothing was changed. {INSTEAD}"
                    )
                }
                (None, _) => self.warnings.extend(
                    Some(format!("going by the Service, since {obstacle}"))
                        .filter(|_| !obstacle.is_empty()),
                ),
            }
        }
        let edited = if self.via == Via::Service {
            vec![&self.backend.service]
        } else {
            owned.to_vec()
        };
        if let Some(owner) = edited
            .into_iter()
            .flat_map(owners_of)
            .find(|owner| owner.rewrites == Rewrites::Drift)
        {
            let (name, pause) = (owner.name, owner.to_pause);
            self.warnings.push(format!("{name} manages this object, and may revert the change, which ends the session; pause it first with `{pause}`"));
        }
        Ok(())
    }

    /// A CRD, unlike a webhook configuration, is written through webhooks, and those may be ours.
    fn blocker_of_crd_write(
        &self,
        owned: &[&Value],
        all: &[Registration],
        active: &[Entry],
    ) -> Option<String> {
        let crd = owned
            .first()
            .filter(|_| self.chosen[0].webhook_type == WebhookType::Conversion)?;
        let is_routed = |webhook: &&Registration| {
            let mut attached = active
                .iter()
                .filter(|entry| entry.undo.kind == Kind::Attach && entry.state != State::Restored);
            let service = webhook
                .service()
                .map(|reference| reference.service.to_string());
            attached.any(|entry| {
                entry.undo.webhooks.contains(&(*webhook).into())
                    || (service.is_some() && entry.undo.service == service)
            })
        };
        blocker(
            all.iter().filter(is_routed),
            &Attributes::new("UPDATE", kinds::CRDS, None, crd),
        )
    }

    async fn take_service(&mut self, cluster: &Cluster, all: &[Registration]) -> Result<()> {
        let reference = self
            .reference
            .clone()
            .context("the webhook is called at a URL")?;
        let (
            Backend {
                service,
                port,
                pods,
            },
            namespace,
        ) = (&self.backend, &reference.service.namespace);
        if self.options.local.is_some() {
            bail!("it can select only pods, and --local runs none");
        }
        if self
            .options
            .pods
            .placement
            .namespace
            .as_ref()
            .is_some_and(|wanted| wanted != namespace)
        {
            bail!("it selects only pods in its own namespace, {namespace}; leave out --namespace");
        }
        if port.is_null() || crate::k8s::labels::service_query(service).is_none() {
            bail!(
                "{} does not exist, has no selector, or lacks the port {}",
                reference.service,
                reference.port
            );
        }
        if let Some(other) = service.list("/spec/ports").iter().find(|other| {
            other["targetPort"] != port["targetPort"] || other["protocol"] != port["protocol"]
        }) {
            bail!(
                "it also has the port {}, which the proxy would not carry",
                other["port"]
            );
        }
        self.routed = all
            .iter()
            .filter(|webhook| {
                webhook
                    .service()
                    .is_some_and(|other| other.service == reference.service)
            })
            .cloned()
            .collect();
        let own_namespace = cluster
            .get(kinds::NAMESPACES, "", namespace)
            .await?
            .unwrap_or_default();
        if let Some(blocker) = blocker(
            self.routed.iter(),
            &Attributes::new("UPDATE", kinds::SERVICES, Some(&own_namespace), service),
        ) {
            bail!(blocker);
        }
        let aggregated = cluster
            .list(kinds::API_SERVICES, "", "")
            .await
            .unwrap_or_default();
        let objects: Vec<Value> = [service]
            .into_iter()
            .chain(pods.first())
            .chain(&aggregated)
            .cloned()
            .collect();
        self.own_certificate = Some(
            certificate_mount(
                cluster,
                objects,
                &reference,
                self.options.pods.tls_secret.clone(),
            )
            .await?,
        );
        self.via = Via::Service;
        Ok(())
    }

    /// Fixes the names, the certificate and the changes, once the namespace is known.
    fn settle(&mut self) -> Result<()> {
        self.generated = Generated::for_names(&[self.front().host])?;
        self.undo.changes = match (&self.reference, self.via) {
            (Some(ServiceReference { service, .. }), Via::Service) => vec![Change::Selector {
                namespace: service.namespace.clone(),
                service: service.name.clone(),
                original: self.backend.service.at("/spec/selector").clone(),
                session: self.undo.session.clone(),
            }],
            _ => (self.chosen.iter())
                .map(|webhook| Change::ClientConfig {
                    webhook: webhook.into(),
                    original: webhook.spec["clientConfig"].clone(),
                    ours: self.client_config(&webhook.path()),
                    ca: self.generated.ca.clone(),
                })
                .collect(),
        };
        self.undo.created = vec![kinds::MUTATING.path("", &self.probe_name())];
        for (kind, object) in objects::all(self, "") {
            let path = kind.path(object.namespace(), object.name());
            if objects::is_proxy(&object) {
                self.undo.proxies.push(path)
            } else {
                self.undo.created.push(path)
            }
        }
        Ok(())
    }

    pub fn name(&self) -> String {
        format!("webhook-tap-{}", self.undo.session)
    }

    /// Mutating webhooks run in the order of their configurations' names, and ours must come first.
    pub fn probe_name(&self) -> String {
        format!("0-{}", self.name())
    }

    pub fn self_test_path(&self) -> String {
        format!("/{}", self.name())
    }

    /// Where the apiserver finds the proxy under a name of its own.
    pub fn front(&self) -> Target {
        let in_cluster = || Target {
            tls: true,
            host: format!("{}.{}.svc", self.name(), self.namespace),
            port: self.front_port(),
        };
        self.options
            .local
            .as_ref()
            .map_or_else(in_cluster, |local| local.advertised.clone())
    }

    pub fn front_port(&self) -> u16 {
        self.reference
            .as_ref()
            .map_or(443, |reference| reference.port)
    }

    /// The webhook's own, since a control plane's firewall often admits no other.
    pub fn pod_port(&self) -> u16 {
        self.options
            .pods
            .port
            .or(self.backend.pod_port())
            .unwrap_or(8443)
    }

    pub fn client_config(&self, path: &str) -> Value {
        match self.options.local {
            Some(_) => json!({"url": format!("{}{path}", self.front())}),
            None => {
                json!({"service": {"namespace": self.namespace, "name": self.name(), "port": self.front_port(), "path": path}})
            }
        }
    }

    /// The Host header as the apiserver writes it.
    pub fn original_host(&self) -> String {
        let url = self.chosen[0]
            .url()
            .and_then(|url| url.parse::<http::Uri>().ok());
        url.and_then(|url| Some(url.authority()?.to_string()))
            .unwrap_or_else(|| self.original.authority())
    }

    pub fn describe(&self) -> Vec<String> {
        let names = |webhooks: &[Registration]| {
            webhooks
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let mut steps = vec![format!(
            "write the undo record {}, which owns all that is created",
            self.undo.record_name()
        )];
        match &self.options.local {
            Some(local) => steps.extend([
                format!("run the proxy in this process, where the apiserver finds it at {}", local.advertised),
                "run a janitor as a separate process. If this whole machine vanishes, nothing can restore: calls fail until someone runs `webhook-tap detach`".into(),
            ]),
            None => {
                let patched: Vec<_> = super::restore::by_object(&self.undo.changes).map(|changes| changes[0].title()).collect();
                steps.extend([
                    format!("start {} in the namespace {}, on port {}, with no service account token", crate::util::text::counted(self.undo.proxies.len(), "proxy pod"), self.namespace, self.pod_port()),
                    format!(
                        "start a janitor pod there that may patch {} and the record, and nothing else. Anyone who can create pods in {} can borrow that right while it lasts",
                        patched.join(", "),
                        self.namespace,
                    ),
                ]);
            }
        }
        steps.push("prove with dry runs that the apiserver reaches and trusts the proxy, and that the proxy does not break the webhook".into());
        steps.push(match self.via {
            Via::ClientConfig => format!(
                "append our CA to caBundle, see that it stays, then point the clientConfig of {} at the proxy",
                names(&self.chosen)
            ),
            Via::Service => format!(
                "point the selector of {} at the proxy, which serves the webhook's own certificate and carries {}",
                self.undo.changes[0].title(),
                names(&self.routed)
            ),
        });
        steps.push(format!(
            "restore after {}, or sooner on Ctrl-C or any fault",
            humantime::format_duration(self.options.ttl)
        ));
        steps
    }
}

pub const INSTEAD: &str = "Instead, add the sidecar with `webhook-tap inject`, or pause that controller and use --via client-config";

fn blocker<'a>(
    mut routed: impl Iterator<Item = &'a Registration>,
    write: &Attributes<'_>,
) -> Option<String> {
    let webhook = routed
        .find(|webhook| webhook.policy() == FailurePolicy::Fail && webhook.is_called_for(write))?;
    Some(format!(
        "{webhook} has failurePolicy Fail, would be routed through the proxy, and gates updates of {}, so it could block the restoring write",
        write.resource
    ))
}
