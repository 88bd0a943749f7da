//! Choosing one of several apiservers for all the dry runs of a trace.
//!
//! Each learns of changes in its own time. Steps that came from different ones would not add up, and
//! a policy's time is in the metrics of the one that evaluated it.

use futures_util::future::select_ok;

use super::observe::{DryRunSender, Wanted};
use super::pad::PadNeeds;
use super::pass::PROPAGATION_TIMEOUT_IF_REFUSED;
use super::request::TracedRequest;
use super::session::CreatedWebhooks;
use crate::cluster::Cluster;
use crate::webhooks::Apiservers;

/// The apiservers that a trace may use, and the one that it does.
#[derive(Default)]
pub struct ApiserverChoice {
    /// A connection to each, once they have been looked for. It is empty if there is only one.
    candidates: Option<Vec<Cluster>>,
    /// The index of the one that was the first to have the temporary webhooks.
    first_ready: Option<usize>,
}

impl ApiserverChoice {
    /// Looks for the apiservers, unless that has been done.
    pub async fn find_all(&mut self, cluster: &Cluster) {
        if self.candidates.is_some() {
            return;
        }
        let candidates = self.candidates.insert(Vec::new());
        // If none answers, the first dry run says so.
        if let Ok(all) = Apiservers::connect(cluster).await
            && all.expected() > 1
        {
            candidates.extend(all.connections().cloned());
        }
    }

    /// Chooses the first apiserver that acts on the temporary webhooks. Since it learns of changes
    /// in order, it also has the real webhooks that the plan was made from.
    ///
    /// None may do so soon, as for an object that is refused before any webhook. The next request
    /// then tries again.
    pub async fn choose(&mut self, created: &CreatedWebhooks, request: &TracedRequest) {
        let candidates = self.candidates.as_deref().unwrap_or_default();
        if self.first_ready.is_some() || candidates.is_empty() {
            return;
        }
        let pad_needs = PadNeeds::for_objects([request.object(); 2]);
        let timeout = PROPAGATION_TIMEOUT_IF_REFUSED.saturating_sub(created.at.elapsed());
        let is_ready = async |index: usize| {
            let sender = DryRunSender {
                cluster: &candidates[index],
                temporary: &created.temporary,
                request,
                pad_needs: &pad_needs,
            };
            let observed = sender.observe(request.object(), &[], None, Wanted::TimeOnly, timeout);
            observed.await.map(|_| index)
        };
        let attempts = (0..candidates.len()).map(|index| Box::pin(is_ready(index)));
        let first_ready = select_ok(attempts).await.ok().map(|(index, _)| index);
        self.first_ready = first_ready;
    }

    /// The connection to use, if there are several apiservers.
    pub fn chosen(&self) -> Option<&Cluster> {
        self.candidates.as_ref()?.get(self.first_ready.unwrap_or(0))
    }
}
