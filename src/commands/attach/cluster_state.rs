//! What a plan is made from: the objects as they were read.

use anyhow::Result;

use crate::cluster::Version;
use crate::net::target::Target;
use crate::session::undo_record;
use crate::session::undo_record::{Entry, Kind};
use crate::webhooks::{
    Backend, Catalog, Configuration, Registration, Selector, ServiceReference, WebhookId,
};

pub struct Situation {
    pub configurations: Vec<Configuration>,
    pub all: Vec<Registration>,
    /// At least one, and all with the same destination and `caBundle`.
    pub chosen: Vec<Registration>,
    /// Where the apiserver calls them now, which gives the Host and SNI that they expect.
    pub destination: Target,
    pub reference: Option<ServiceReference>,
    pub active: Vec<Entry>,
    pub backend: Backend,
    pub catalog: Catalog,
    pub version: Option<Version>,
    pub by: String,
}

impl Situation {
    /// As far as the configurations tell. It refuses webhooks that one proxy cannot stand in for.
    pub fn new(configurations: Vec<Configuration>, selector: &Selector) -> Result<Self> {
        let all = Registration::all_in(&configurations);
        let chosen = selector.choose_in_one_place(&all)?;
        let first = &chosen[0];
        let (reference, destination) = (first.service(), first.destination()?);
        let active: Vec<Entry> = configurations
            .iter()
            .filter_map(Entry::read)
            .collect::<Result<_>>()?;
        let service = reference.as_ref().map(|found| found.service.to_string());
        let ids: Vec<_> = chosen.iter().map(WebhookId::from).collect();
        undo_record::refuse_overlap(&active, Kind::Attach, &ids, service.as_deref())?;
        let is_alike = |other: &Registration| {
            other.destination().is_ok_and(|found| found == destination)
                && other.client_config.bundle() == first.client_config.bundle()
        };
        if !chosen.iter().all(is_alike) {
            return Err(selector.ambiguous(&chosen));
        }
        Ok(Self {
            configurations,
            all,
            chosen,
            destination,
            reference,
            active,
            backend: Backend::default(),
            catalog: Catalog::default(),
            version: None,
            by: String::new(),
        })
    }

    pub fn is_chosen(&self, webhook: &Registration) -> bool {
        self.chosen
            .iter()
            .any(|chosen| WebhookId::from(chosen) == webhook.into())
    }

    pub fn chosen_configurations(&self) -> impl Iterator<Item = &Configuration> {
        let all = self.configurations.iter();
        all.filter(|configuration| {
            configuration
                .webhooks
                .iter()
                .any(|webhook| self.is_chosen(webhook))
        })
    }
}
