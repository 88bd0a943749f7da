//! Whom a webhook's fault has hit: the workloads that it blocks, and the pods that it never saw.

use jiff::Timestamp;
use serde_json::Value;

use super::{Evidence, PodOwner};
use crate::explain::Refusal;
use crate::record::FailurePolicy;
use crate::util::json::Fields;
use crate::webhooks::Registration;
use crate::webhooks::handshake::HandshakeResult;

/// The pods that were created while a webhook failed open, and that it would have been called for.
pub struct UncheckedPods {
    pub since: Timestamp,
    /// Each as `NAMESPACE/NAME`.
    pub names: Vec<String>,
}

/// The title of the workload whose controller wrote an event.
fn workload_of(event: &Value) -> String {
    let involved = &event["involvedObject"];
    match PodOwner::of_controller(involved.text("/kind"), involved.text("/name")) {
        PodOwner::Controller { kind, name } => {
            format!("{kind} {}/{name}", involved.text("/namespace"))
        }
        PodOwner::Nobody { .. } => String::new(),
    }
}

impl Evidence {
    /// The workloads that could not create something lately, because a call to the webhook failed.
    pub fn blocked_workloads(&self, webhook: &Registration) -> Vec<String> {
        let is_its_failure = |event: &&Value| {
            let refusal = Refusal::quoted_in(event.text("/message"));
            matches!(refusal, Refusal::CallFailed { webhook: name, .. } if name == webhook.name)
        };
        let mut titles: Vec<_> = self
            .failed_creations
            .iter()
            .filter(is_its_failure)
            .map(workload_of)
            .collect();
        titles.sort();
        titles.dedup();
        titles
    }

    /// A time since which every call to a webhook that fails open has failed, if the objects show one.
    pub fn failing_open_since(&self, webhook: &Registration) -> Option<Timestamp> {
        if webhook.policy != FailurePolicy::Ignore {
            return None;
        }
        let since = if self.is_down(webhook) {
            // It has had no endpoint at least since the slices were last written.
            let slices = self.service_objects(webhook)?.slices.as_ref()?;
            let entries = slices
                .iter()
                .flat_map(|slice| slice.metadata.managed_fields.iter().flatten());
            entries
                .filter_map(|entry| Some(entry.time.as_ref()?.0))
                .max()?
        } else {
            let end = |result: Option<&HandshakeResult>| match result {
                Some(HandshakeResult::Completed(served)) => served.expires,
                _ => Timestamp::MAX,
            };
            let ends = self
                .handshakes(webhook)
                .into_iter()
                .map(|server| end(server.result));
            ends.max().filter(|end| *end < self.now)?
        };
        let registered = self
            .configuration_of(webhook)?
            .metadata
            .creation_timestamp
            .as_ref()?
            .0;
        Some(since.max(registered))
    }
}
