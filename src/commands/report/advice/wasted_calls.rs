//! Calls that a webhook gets in bulk and never acts on.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{Advice, AdviceCode, is_routine};
use crate::record::{Outcome, Record, WebhookType};
use crate::util::text::some_of;
use crate::util::units::show_millis;
use crate::view::call::{capped_name, webhook_of};
use crate::view::totals::TimeRange;
use crate::webhooks::WebhookId;

const MAX_WEBHOOKS: usize = 128;
/// How many resources of one webhook are counted. One that is not counted is never excluded.
const MAX_RESOURCES: usize = 256;
/// The least waste that gets advice, in calls and as a share of the webhook's.
const LEAST_CALLS: u64 = 100;
const LEAST_SHARE: f64 = 0.5;

/// A resource, as a review names it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ResourceName {
    group: String,
    resource: String,
    subresource: String,
}

/// One webhook's calls about one resource.
#[derive(Default)]
struct ResourceCalls {
    /// Those that were allowed as they were, and how long they took.
    idle: u64,
    idle_ms: f64,
    operations: BTreeSet<String>,
    /// Whether one was patched, denied or warned of, or its answer is not known.
    has_mattered: bool,
}

/// One webhook's calls.
#[derive(Default)]
struct WebhookCalls {
    configuration: Option<String>,
    is_named: bool,
    is_from_audit_log: bool,
    calls: u64,
    period: TimeRange,
    by_resource: BTreeMap<ResourceName, ResourceCalls>,
    /// Whether a call mattered whose resource is not known, so that no patch is sure to keep it.
    is_uncertain: bool,
}

/// Counts each webhook's calls by resource.
#[derive(Default)]
pub struct WasteCounter(BTreeMap<(String, Option<WebhookType>), WebhookCalls>);

impl WasteCounter {
    pub fn add(&mut self, record: &Record) {
        let key = (webhook_of(record).to_owned(), record.webhook_type);
        if self.0.len() == MAX_WEBHOOKS && !self.0.contains_key(&key) {
            return;
        }
        let webhook = self.0.entry(key).or_insert_with(|| WebhookCalls {
            configuration: record
                .configuration
                .as_deref()
                .map(|name| capped_name(name).into()),
            // Webhooks that share a path are recorded under all their names.
            is_named: record
                .webhook
                .as_ref()
                .is_some_and(|name| !name.contains([',', ' '])),
            is_from_audit_log: record.source.is_some(),
            ..WebhookCalls::default()
        });
        webhook.add(record);
    }

    pub fn calls_of(&self, webhook: &str) -> u64 {
        let named = self.0.iter().filter(|((name, _), _)| name == webhook);
        named.map(|(_, webhook)| webhook.calls).sum()
    }

    pub fn advice(&self) -> impl Iterator<Item = Advice> {
        self.0
            .iter()
            .filter_map(|((name, webhook_type), calls)| calls.advice(name, *webhook_type))
    }
}

impl WebhookCalls {
    fn add(&mut self, record: &Record) {
        self.calls += 1;
        self.period.add(record);
        let request = &record.request;
        let is_idle = record.outcome == Outcome::Allowed && record.response.warnings.is_empty();
        let has_mattered = !is_idle && record.outcome != Outcome::Failed;
        let (Some(resource), Some(operation)) = (&request.resource, &request.operation) else {
            self.is_uncertain |= has_mattered && record.outcome != Outcome::Forwarded;
            return;
        };
        let text =
            |text: &Option<String>| capped_name(text.as_deref().unwrap_or_default()).to_owned();
        let name = ResourceName {
            group: text(&request.group),
            resource: capped_name(resource).into(),
            subresource: text(&request.subresource),
        };
        if self.by_resource.len() == MAX_RESOURCES && !self.by_resource.contains_key(&name) {
            return;
        }
        let calls = self.by_resource.entry(name).or_default();
        calls.has_mattered |= has_mattered;
        if is_idle {
            calls.idle += 1;
            calls.idle_ms += record.timing.total_ms;
            if calls.operations.len() < 4 && !calls.operations.contains(operation) {
                calls.operations.insert(capped_name(operation).into());
            }
        }
    }

    fn advice(&self, webhook: &str, webhook_type: Option<WebhookType>) -> Option<Advice> {
        let share_of = |calls: u64| calls as f64 / self.calls as f64;
        let has_purpose = self.by_resource.values().any(|calls| calls.has_mattered);
        // A validator that denied nothing is still doing its job, and so may a mutator be that has had nothing to do.
        let is_for_something_else = |calls: &ResourceCalls| {
            webhook_type == Some(WebhookType::Mutating)
                && has_purpose
                && share_of(calls.idle) >= LEAST_SHARE
                && calls.operations.contains("UPDATE")
        };
        let mut waste: Vec<_> = self.by_resource.iter().collect();
        waste.retain(|(name, calls)| {
            !calls.has_mattered
                && calls.idle > 0
                && (is_routine(&name.group, &name.resource) || is_for_something_else(calls))
        });
        waste.sort_by_key(|(_, calls)| std::cmp::Reverse(calls.idle));
        let calls = waste.iter().map(|(_, calls)| calls.idle).sum();
        // A webhook that gets nothing else was meant for these.
        let gets_others = waste.len() < self.by_resource.len();
        if calls < LEAST_CALLS || share_of(calls) < LEAST_SHARE || !gets_others || self.is_uncertain
        {
            return None;
        }
        let conditions = self.is_named.then(|| match_conditions(&waste));
        let patch = conditions.as_ref().map(
            |conditions| json!({"webhooks": [{"name": webhook, "matchConditions": conditions}]}),
        );
        let command = conditions.and_then(|conditions| {
            let id = WebhookId {
                webhook_type: webhook_type?,
                configuration: self.configuration.clone()?,
                name: webhook.into(),
            };
            Some(id.patch_command(json!({"matchConditions": conditions})))
        });
        Some(Advice {
            code: AdviceCode::WastedCalls,
            webhook: webhook.into(),
            configuration: self.configuration.clone(),
            calls,
            share: share_of(calls),
            message: self.message(share_of(calls), &waste),
            patch,
            command,
        })
    }

    fn message(&self, share: f64, waste: &[(&ResourceName, &ResourceCalls)]) -> String {
        let what: Vec<_> = waste
            .iter()
            .map(|(name, calls)| name.described(&calls.operations))
            .collect();
        let mut message = format!("{}% of its {} calls", (share * 100.0).floor(), self.calls);
        let period = self.period.first.zip(self.period.last);
        if let Some((first, last)) = period {
            message += &format!(" from {first:.0} to {last:.0}");
        }
        message += &format!(
            " are for {}, none of which it changed or denied",
            some_of(&what, 4)
        );
        let minutes = period.map_or(0.0, |(first, last)| {
            last.duration_since(first).as_secs_f64() / 60.0
        });
        let total_ms: f64 = waste.iter().map(|(_, calls)| calls.idle_ms).sum();
        message += &match (self.is_from_audit_log, minutes >= 1.0) {
            (true, _) => "; an audit log does not show whether it warned of any".into(),
            (false, true) => format!("; they cost {} a minute", show_millis(total_ms / minutes)),
            (false, false) => format!("; they cost {} in all", show_millis(total_ms)),
        };
        message
            + ". Skipping them keeps every patch, denial and warning that was recorded. If a chart or an operator \
               owns the configuration, make the change in its values or its policy."
    }
}

impl ResourceName {
    fn described(&self, operations: &BTreeSet<String>) -> String {
        let operations: Vec<_> = operations.iter().map(String::as_str).collect();
        let path = format!("{}/{}", self.resource, self.subresource);
        format!(
            "{} of {}",
            operations.join(" or "),
            path.trim_end_matches('/')
        )
    }

    /// CEL that holds for these requests, and that no request makes fail.
    fn expression(&self, operations: &BTreeSet<String>) -> String {
        format!(
            "request.resource.group == {} && request.resource.resource == {} \
             && (has(request.subResource) ? request.subResource : \"\") == {} && request.operation in {}",
            json!(self.group),
            json!(self.resource),
            json!(self.subresource),
            json!(operations),
        )
    }
}

/// A condition for each resource, so that a later patch adds to an earlier one.
fn match_conditions(waste: &[(&ResourceName, &ResourceCalls)]) -> Value {
    let condition = |(name, calls): &(&ResourceName, &ResourceCalls)| {
        let operations: Vec<_> = calls
            .operations
            .iter()
            .map(|word| word.to_lowercase())
            .collect();
        let parts = [
            "skip",
            &operations.join("-"),
            &name.resource,
            &name.subresource,
            &name.group,
        ];
        let label = parts
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join("-");
        json!({
            "name": label[..label.floor_char_boundary(63)].trim_end_matches(['-', '.']),
            "expression": format!("!({})", name.expression(&calls.operations)),
        })
    };
    waste.iter().map(condition).collect()
}
