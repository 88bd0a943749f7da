//! Two writers of one configuration, which show as a configuration that keeps changing.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;

use crate::cluster::{HasMetadata, MANAGER};
use crate::commands::check::evidence::{Evidence, RECENT_WRITE, WATCH_TIME, recent_writers};
use crate::commands::check::finding::{Finding, Findings};
use crate::commands::check::fix::Fix;
use crate::record::finding_code::Fault;
use crate::session::owners::owners_of;
use crate::util::units::show_duration;
use crate::webhooks::{Registration, WebhookConfiguration};

/// Installs and upgrades explain fewer rewrites than this.
const MANY_REWRITES: i64 = 10;
/// A field that every webhook must have. Whoever owns it writes whole webhooks.
const REQUIRED_FIELD: &str = "sideEffects";
/// The field manager with which AKS rewrites selectors.
const AKS_ENFORCER: &str = "admissionsenforcer";

/// Rewrites of a configuration that were not our own.
#[derive(Default)]
struct Rewrites<'a> {
    count: i64,
    fields: BTreeSet<&'static str>,
    writers: BTreeSet<&'a str>,
}

pub fn check(evidence: &Evidence) -> Findings {
    let histories = evidence.configuration_histories.iter();
    let found = histories.filter_map(|history| check_history(evidence, history));
    found.collect::<Vec<_>>().into()
}

fn check_history(evidence: &Evidence, history: &[WebhookConfiguration]) -> Option<Finding> {
    let [first, .., last] = history else {
        return None;
    };
    let webhook = evidence.chosen_in(first)?;
    let created = first
        .metadata
        .creation_timestamp
        .as_ref()
        .map(|time| time.0);
    let age = evidence.now.duration_since(created.unwrap_or_default());
    let frequent_rewriter = frequent_rewriter(last, evidence.now, age);
    let mut rewrites = Rewrites::within(history);
    if rewrites.count < 2 && frequent_rewriter.is_none() {
        return None;
    }
    let fact = if !rewrites.fields.is_empty() {
        format!(
            "{} changed while we looked, written by {}",
            listed(&rewrites.fields),
            listed(&rewrites.writers)
        )
    } else if let Some(entry) = frequent_rewriter
        && !owns(entry, REQUIRED_FIELD)
    {
        let names = fields(webhook).map(|(name, _)| name).into_iter();
        rewrites
            .fields
            .extend(names.filter(|name| owns(entry, name)));
        rewrites.writers.insert(manager(entry));
        let owned = if rewrites.fields.is_empty() {
            "other fields".into()
        } else {
            listed(&rewrites.fields)
        };
        format!("its last writer, {}, sets {owned}", manager(entry))
    } else {
        for configuration in history {
            rewrites
                .writers
                .extend(recent_writers(configuration, evidence.now));
        }
        format!(
            "its latest writers are {}, and which field changes was not seen",
            listed(&rewrites.writers)
        )
    };
    let (count, period) = match frequent_rewriter {
        Some(_) => (generation(last) - 1, age.unsigned_abs()),
        None => (rewrites.count, WATCH_TIME),
    };
    let message = format!(
        "{} has been rewritten {count} times in {}; {fact}",
        first.title(),
        show_duration(period)
    );
    Some(Finding::warning(
        Fault::ContestedConfiguration,
        webhook,
        message,
        rewrites.fix(),
    ))
}

impl<'a> Rewrites<'a> {
    /// Those between one read of a configuration and the next.
    fn within(history: &'a [WebhookConfiguration]) -> Self {
        let mut rewrites = Self::default();
        for (before, after) in history.iter().zip(&history[1..]) {
            rewrites.add(before, after);
        }
        rewrites
    }

    fn add(&mut self, before: &'a WebhookConfiguration, after: &'a WebhookConfiguration) {
        let changed = changed_fields(before, after);
        let owners = |configuration| {
            managed_fields(configuration)
                .filter(|entry| changed.iter().any(|field| owns(entry, field)))
        };
        // A writer takes over what it sets. If it took a field away, its entry may have changed.
        let is_new =
            |entry: &&ManagedFieldsEntry| managed_fields(before).all(|earlier| earlier != *entry);
        let mut writers: Vec<_> = owners(after).filter(is_new).map(manager).collect();
        if writers.is_empty() {
            writers.extend(owners(after).map(manager));
        }
        let is_ours = if writers.is_empty() {
            was_written_by_us(before) || was_written_by_us(after)
        } else {
            writers.contains(&MANAGER)
        };
        if is_ours {
            return;
        }
        self.count += generation(after) - generation(before);
        self.writers.extend(writers);
        self.writers
            .extend(owners(before).map(manager).filter(|name| *name != MANAGER));
        self.fields.extend(&changed);
    }

    fn fix(&self) -> Fix {
        let fields: Vec<_> = self.fields.iter().copied().collect();
        if self.writers.contains(AKS_ENFORCER) {
            Fix::AcceptAksTerms
        } else if fields == ["caBundle"] && self.writers.len() == 1 {
            Fix::ShareOneCa
        } else if fields.is_empty() {
            Fix::WatchRewrites
        } else {
            Fix::LeaveToOneWriter(fields)
        }
    }
}

/// The last writer of a configuration that has been rewritten often all its life. `None` if we
/// wrote it too, since the generation counts all writers as one.
fn frequent_rewriter(
    configuration: &WebhookConfiguration,
    now: Timestamp,
    age: SignedDuration,
) -> Option<&ManagedFieldsEntry> {
    let writes = generation(configuration);
    let is_frequent = writes >= MANY_REWRITES && age.as_secs() / writes < RECENT_WRITE.as_secs();
    if !is_frequent || was_written_by_us(configuration) {
        return None;
    }
    let latest = managed_fields(configuration)
        .max_by_key(|entry| (&entry.time, !owns(entry, REQUIRED_FIELD)))?;
    let has_other_writers = managed_fields(configuration).count() > 1;
    let is_rewrite = has_other_writers || latest.time > configuration.metadata.creation_timestamp;
    // Our sessions raise the generation and leave no entry. So a writer that is there in any sound
    // install counts only if it is still at it.
    let is_usual = !owners_of(configuration).is_empty()
        || owns(latest, REQUIRED_FIELD)
        || owns(latest, "caBundle");
    let is_still_writing = latest.time.as_ref().is_some_and(|time| {
        now.duration_since(time.0) <= (age / 4).max(SignedDuration::from_mins(1))
    });
    (is_rewrite && (is_still_writing || !is_usual)).then_some(latest)
}

fn listed(names: &BTreeSet<&str>) -> String {
    names.iter().copied().collect::<Vec<_>>().join(" and ")
}

fn generation(configuration: &WebhookConfiguration) -> i64 {
    configuration.metadata.generation.unwrap_or(0)
}

/// The fields of a webhook that writers disagree on, each with its value as text.
fn fields(webhook: &Registration) -> [(&'static str, String); 11] {
    let client = &webhook.client_config;
    [
        ("caBundle", format!("{:?}", client.ca_bundle)),
        ("service", format!("{:?}", client.service)),
        ("url", format!("{:?}", client.url)),
        ("failurePolicy", webhook.policy.to_string()),
        ("timeoutSeconds", webhook.timeout_seconds.to_string()),
        ("rules", format!("{:?}", webhook.rules)),
        ("matchPolicy", webhook.matches_exact_version.to_string()),
        ("namespaceSelector", webhook.namespace_selector.to_string()),
        ("objectSelector", webhook.object_selector.to_string()),
        ("matchConditions", format!("{:?}", webhook.match_conditions)),
        ("reinvocationPolicy", webhook.is_reinvoked.to_string()),
    ]
}

fn changed_fields(
    before: &WebhookConfiguration,
    after: &WebhookConfiguration,
) -> BTreeSet<&'static str> {
    let old_names = before.webhooks.iter().map(|webhook| &webhook.name);
    if !old_names.eq(after.webhooks.iter().map(|webhook| &webhook.name)) {
        return ["webhooks"].into();
    }
    let pairs = before.webhooks.iter().zip(&after.webhooks);
    let values = pairs.flat_map(|(old, new)| fields(old).into_iter().zip(fields(new)));
    values
        .filter(|(old, new)| old != new)
        .map(|((field, _), _)| field)
        .collect()
}

/// The entries of `managedFields`, other than those of the status.
fn managed_fields(
    configuration: &WebhookConfiguration,
) -> impl Iterator<Item = &ManagedFieldsEntry> {
    let all = configuration.metadata.managed_fields.iter().flatten();
    all.filter(|entry| entry.subresource.is_none())
}

fn was_written_by_us(configuration: &WebhookConfiguration) -> bool {
    managed_fields(configuration).any(|entry| manager(entry) == MANAGER)
}

fn manager(entry: &ManagedFieldsEntry) -> &str {
    entry.manager.as_deref().unwrap_or_default()
}

fn owns(entry: &ManagedFieldsEntry, field: &str) -> bool {
    let owned = entry.fields_v1.as_ref().map(|fields| fields.0.to_string());
    owned.is_some_and(|owned| owned.contains(&format!("\"f:{field}\"")))
}
