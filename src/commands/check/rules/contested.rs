//! Two writers of one configuration, which show as a configuration that keeps changing.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;

use super::report::Report;
use super::survey::Survey;
use crate::cluster::{Cluster, MANAGER, Object, other_writers};
use crate::record::finding_code::Fault;
use crate::util::units::show_duration;
use crate::webhooks::{AKS_ENFORCER_OFF, Configuration, Registration};

/// A configuration written this recently is watched for this long.
const RECENT: SignedDuration = SignedDuration::from_mins(10);
const WATCH: Duration = Duration::from_secs(2);
const LOOKS: u32 = 10;
/// Installs and upgrades explain fewer rewrites than this.
const MANY_REWRITES: i64 = 10;

fn generation(configuration: &Configuration) -> i64 {
    configuration.metadata.generation.unwrap_or(0)
}

fn recent_writers(configuration: &Configuration, now: Timestamp) -> impl Iterator<Item = &str> {
    other_writers(&configuration.metadata).filter_map(move |(name, entry)| {
        (now.duration_since(entry.time.as_ref()?.0) < RECENT).then_some(name)
    })
}

/// Each chosen configuration that was rewritten lately, as it was at every look.
pub async fn watch(cluster: &Cluster, survey: &Survey) -> Vec<Vec<Configuration>> {
    let is_suspect = |found: &&Configuration| {
        generation(found) > 1
            && recent_writers(found, survey.now).next().is_some()
            && survey.chosen_in(found).is_some()
    };
    let look = async |first: &Configuration| {
        let mut looks = vec![first.clone()];
        for _ in 0..LOOKS {
            tokio::time::sleep(WATCH / LOOKS).await;
            let object = cluster.get_json(first.kind, "", first.name()).await.ok()?;
            looks.push(Configuration::read(&object)?);
        }
        Some(looks)
    };
    let watched = join_all(survey.configurations.iter().filter(is_suspect).map(look)).await;
    watched.into_iter().flatten().collect()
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

fn changed_fields(before: &Configuration, after: &Configuration) -> BTreeSet<&'static str> {
    let names = |look: &Configuration| {
        look.webhooks
            .iter()
            .map(|webhook| webhook.name.clone())
            .collect::<Vec<_>>()
    };
    if names(before) != names(after) {
        return ["webhooks"].into();
    }
    let pairs = before.webhooks.iter().zip(&after.webhooks);
    let values = pairs.flat_map(|(old, new)| fields(old).into_iter().zip(fields(new)));
    values
        .filter(|(old, new)| old != new)
        .map(|((field, _), _)| field)
        .collect()
}

fn entries(look: &Configuration) -> impl Iterator<Item = &ManagedFieldsEntry> {
    let all = look.metadata.managed_fields.iter().flatten();
    all.filter(|entry| entry.subresource.is_none())
}

fn manager(entry: &ManagedFieldsEntry) -> &str {
    entry.manager.as_deref().unwrap_or_default()
}

fn owns(entry: &ManagedFieldsEntry, field: &str) -> bool {
    let owned = entry.fields_v1.as_ref().map(|fields| fields.0.to_string());
    owned.is_some_and(|owned| owned.contains(&format!("\"f:{field}\"")))
}

/// The rewrites between our looks that were not our own.
#[derive(Default)]
struct Rewrites<'a> {
    count: i64,
    fields: BTreeSet<&'static str>,
    writers: BTreeSet<&'a str>,
}

impl<'a> Rewrites<'a> {
    fn between(looks: &'a [Configuration]) -> Self {
        let mut seen = Self::default();
        for (before, after) in looks.iter().zip(&looks[1..]) {
            let fields = changed_fields(before, after);
            let owners =
                |look| entries(look).filter(|entry| fields.iter().any(|field| owns(entry, field)));
            // A writer takes over what it sets. If it took a field away, its entry may have changed.
            let is_new =
                |entry: &&ManagedFieldsEntry| entries(before).all(|earlier| earlier != *entry);
            let mut writers: Vec<_> = owners(after).filter(is_new).map(manager).collect();
            if writers.is_empty() {
                writers.extend(owners(after).map(manager));
            }
            let had_ours = entries(before)
                .chain(entries(after))
                .any(|entry| manager(entry) == MANAGER);
            let is_ours = if writers.is_empty() {
                had_ours
            } else {
                writers.contains(&MANAGER)
            };
            if !is_ours {
                seen.count += generation(after) - generation(before);
                seen.writers.extend(writers);
                seen.writers
                    .extend(owners(before).map(manager).filter(|name| *name != MANAGER));
                seen.fields.extend(&fields);
            }
        }
        seen
    }
}

/// The last to write it since it was made. `None` if we wrote it too: the generation counts all writers as one.
fn last_rewriter(look: &Configuration) -> Option<&ManagedFieldsEntry> {
    let latest = entries(look).max_by_key(|entry| (&entry.time, !owns(entry, "sideEffects")))?;
    let is_rewrite = entries(look).count() > 1 || latest.time > look.metadata.creation_timestamp;
    (is_rewrite && entries(look).all(|entry| manager(entry) != MANAGER)).then_some(latest)
}

fn advice(fields: &BTreeSet<&str>, writers: &BTreeSet<&str>) -> String {
    match fields.iter().copied().collect::<Vec<_>>().join(" and ").as_str() {
        _ if writers.contains("admissionsenforcer") => format!("add AKS's terms to the namespaceSelector in your manifest, or opt out with the annotation {AKS_ENFORCER_OFF}"),
        "caBundle" if writers.len() == 1 => "replicas of one program may each write their own CA: give them all one certificate source".into(),
        "" => "watch it with `kubectl get --watch -o yaml --show-managed-fields`, and leave what changes to one writer".into(),
        fields => format!("leave {fields} to one writer: take it out of the other's manifest, or have Argo CD or Flux ignore it"),
    }
}

pub fn check(survey: &Survey, looks: &[Configuration], report: &mut Report) {
    let [first, .., last] = looks else { return };
    let Some(webhook) = survey.chosen_in(first) else {
        return;
    };
    let created = first
        .metadata
        .creation_timestamp
        .as_ref()
        .map(|time| time.0);
    let age = survey.now.duration_since(created.unwrap_or_default());
    let (latest, mut seen) = (generation(last), Rewrites::between(looks));
    let is_restless = latest >= MANY_REWRITES && age.as_secs() / latest < RECENT.as_secs();
    let rewriter = last_rewriter(last).filter(|_| is_restless);
    if seen.count < 2 && rewriter.is_none() {
        return;
    }
    let listed = |names: &BTreeSet<&str>| names.iter().copied().collect::<Vec<_>>().join(" and ");
    let fact = if !seen.fields.is_empty() {
        format!(
            "{} changed while we looked, written by {}",
            listed(&seen.fields),
            listed(&seen.writers)
        )
    } else if let Some(entry) = rewriter.filter(|entry| !owns(entry, "sideEffects")) {
        // Only the writer of whole webhooks owns their required fields.
        seen.fields.extend(
            fields(webhook)
                .map(|(field, _)| field)
                .into_iter()
                .filter(|field| owns(entry, field)),
        );
        seen.writers.insert(manager(entry));
        format!(
            "its last writer, {}, sets {}",
            manager(entry),
            if seen.fields.is_empty() {
                "other fields".into()
            } else {
                listed(&seen.fields)
            }
        )
    } else {
        seen.writers.extend(
            looks
                .iter()
                .flat_map(|look| recent_writers(look, survey.now)),
        );
        format!(
            "its latest writers are {}, and which field changes was not seen",
            listed(&seen.writers)
        )
    };
    let history = match rewriter {
        Some(_) => format!(
            "{} times in {}",
            latest - 1,
            show_duration(age.unsigned_abs())
        ),
        None => format!("{} times in {}", seen.count, show_duration(WATCH)),
    };
    let message = format!("{} has been rewritten {history}; {fact}", first.title());
    report.warn(
        Fault::ContestedConfiguration,
        webhook,
        message,
        advice(&seen.fields, &seen.writers),
    );
}
