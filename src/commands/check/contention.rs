//! Two writers of one configuration, which show as a configuration that keeps changing.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};

use super::report::Report;
use super::survey::Survey;
use crate::k8s::{Cluster, Configuration, Object, other_writers};
use crate::record::finding_code::Fault;
use crate::util::units::show_duration;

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
    let (latest, changes) = (generation(last), generation(last) - generation(first));
    let is_restless = latest >= MANY_REWRITES && age.as_secs() / latest < RECENT.as_secs();
    if changes < 2 && !is_restless {
        return;
    }
    let writers: BTreeSet<&str> = looks
        .iter()
        .flat_map(|look| recent_writers(look, survey.now))
        .collect();
    let message = format!(
        "{} has been rewritten {} times in {}, {changes} of them while we looked; the latest writers are {}",
        first.title(),
        latest - 1,
        show_duration(age.unsigned_abs()),
        Vec::from_iter(writers).join(", ")
    );
    let fix = "leave each field to one writer: have Argo CD or Flux ignore caBundle, or give all replicas one certificate source";
    report.warn(Fault::ContestedConfiguration, webhook, message, fix);
}
