//! What the traffic says about a webhook's configuration. It only proposes.

mod mutation_loop;
mod wasted_calls;

use serde::Serialize;
use serde_json::Value;

use crate::record::Record;
use crate::util::string_enum;
use mutation_loop::RewriteCounter;
use wasted_calls::WasteCounter;

/// The resources that the control plane and controllers write all the time, by themselves.
const ROUTINE_RESOURCES: [(&str, &str); 9] = [
    ("coordination.k8s.io", "leases"),
    ("", "events"),
    ("events.k8s.io", "events"),
    ("authentication.k8s.io", "tokenreviews"),
    ("authentication.k8s.io", "selfsubjectreviews"),
    ("authorization.k8s.io", "subjectaccessreviews"),
    ("authorization.k8s.io", "localsubjectaccessreviews"),
    ("authorization.k8s.io", "selfsubjectaccessreviews"),
    ("authorization.k8s.io", "selfsubjectrulesreviews"),
];

string_enum! {
    /// What a piece of advice is about.
    AdviceCode {
        WastedCalls = "wasted_calls",
        MutationLoop = "mutation_loop",
    }
}

/// One proposal for one webhook.
#[derive(Serialize)]
pub struct Advice {
    pub code: AdviceCode,
    pub webhook: String,
    pub configuration: Option<String>,
    /// The calls that it is about, and their share of the webhook's, from 0 to 1.
    pub calls: u64,
    pub share: f64,
    pub message: String,
    /// A strategic merge patch for the configuration.
    pub patch: Option<Value>,
    /// The command that applies it, if the configuration is known.
    pub command: Option<String>,
}

/// Watches records for what deserves advice, in bounded memory.
#[derive(Default)]
pub struct Adviser {
    waste: WasteCounter,
    rewrites: RewriteCounter,
}

impl Adviser {
    pub fn add(&mut self, record: &Record) {
        self.waste.add(record);
        self.rewrites.add(record);
    }

    pub fn advice(&self) -> Vec<Advice> {
        let mut advice = self.rewrites.advice(|webhook| self.waste.calls_of(webhook));
        advice.extend(self.waste.advice());
        advice
    }
}

fn is_routine(group: &str, resource: &str) -> bool {
    ROUTINE_RESOURCES.contains(&(group, resource))
}
