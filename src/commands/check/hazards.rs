//! What does not fail now but will, or fails where nobody sees it.

use std::time::Duration;

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::report::{Finding, Report, Severity};
use super::survey::Survey;
use super::wiring::scale_command;
use crate::k8s::undo_record::Entry;
use crate::k8s::{Cluster, MANAGER, Registration, containers, labels};
use crate::record::finding_code::Fault;
use crate::record::{FailurePolicy, WebhookType};
use crate::util::json::Fields;
use crate::util::text::{counted, shell_word, some_of};

/// A configuration written this recently is watched for this long.
const RECENT: SignedDuration = SignedDuration::from_mins(10);
const WATCH: Duration = Duration::from_secs(2);
/// Installs and upgrades explain fewer rewrites than this.
const MANY_REWRITES: i64 = 10;

pub fn check(survey: &Survey, webhook: &Registration, report: &mut Report) {
    if let Some([only]) = survey
        .replicas(webhook)
        .as_deref()
        .filter(|_| webhook.policy() == FailurePolicy::Fail)
    {
        let fix = only
            .pod
            .and_then(scale_command)
            .map_or("run a second replica".into(), |command| {
                format!("run a second replica: {command}")
            });
        report.warn(
            Fault::SingleReplica,
            webhook,
            "it has one ready replica and fails closed, so every restart blocks the requests that it covers".into(),
            fix,
        );
    }
    failing_open(survey, webhook, report);
    network_policy(survey, webhook, report);
    never_matches(survey, webhook, report);
}

fn failing_open(survey: &Survey, webhook: &Registration, report: &mut Report) {
    let Some(counts) = survey
        .counters
        .as_ref()
        .map(|counters| counters.of(webhook))
        .filter(|counts| counts.failed_open > 0)
    else {
        return;
    };
    let never_worked =
        counts.failed_open >= counts.calls && webhook.policy() == FailurePolicy::Ignore;
    let message = format!(
        "{} of {} failed open, and those objects were admitted without it; these counters are one apiserver's, since its start",
        counts.failed_open,
        counted(counts.calls.max(counts.failed_open), "call"),
    );
    let fix = format!("see whether it still does, and why: webhook-tap check {webhook} --probe");
    report.add(
        if never_worked {
            Severity::Error
        } else {
            Severity::Warning
        },
        Fault::FailingOpen,
        Some(webhook),
        message,
        fix,
    );
}

fn network_policy(survey: &Survey, webhook: &Registration, report: &mut Report) {
    let Some(offered) = survey.service_port(webhook) else {
        return;
    };
    for pod in survey
        .pods(webhook)
        .iter()
        .filter(|pod| *pod.at("/spec/hostNetwork") != true)
    {
        let Some((_, port)) = crate::k8s::resolve_port(&pod["spec"], offered) else {
            continue;
        };
        let name = containers(&pod["spec"])
            .flat_map(|container| container.list("/ports"))
            .find(|declared| declared["containerPort"] == port)
            .and_then(|declared| declared["name"].as_str());
        let isolates = |policy: &&Value| {
            policy.list("/spec/policyTypes").contains(&"Ingress".into())
                && labels::matches(policy.at("/spec/podSelector"), pod.at("/metadata/labels"))
        };
        let policies: Vec<&Value> = survey
            .policies
            .get(pod.namespace())
            .into_iter()
            .flatten()
            .filter(isolates)
            .collect();
        let open: Vec<&Value> = policies
            .iter()
            .flat_map(|policy| policy.list("/spec/ingress"))
            .filter(|rule| labels::port_is_admitted(rule, port, name))
            .collect();
        // The apiserver is no pod, so no selector of pods or namespaces is sure to let it in.
        let admits_hosts = |rule: &&Value| {
            rule.list("/from").is_empty()
                || rule
                    .list("/from")
                    .iter()
                    .any(|peer| peer["ipBlock"].is_object())
        };
        if policies.is_empty() || open.iter().any(admits_hosts) {
            continue;
        }
        let names: Vec<&str> = policies.iter().map(|policy| policy.name()).collect();
        let how = if open.is_empty() {
            "admits nothing to"
        } else {
            "admits only other pods, which the apiserver usually is not, to"
        };
        let message = format!(
            "the NetworkPolicy {} selects its pods and {how} port {port}; where policies are enforced, calls time out",
            some_of(&names, 4)
        );
        let selector = survey
            .wiring(webhook)
            .and_then(|wiring| wiring.service.as_ref())
            .map(|service| service.at("/spec/selector"));
        let policy = json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": format!("allow-webhook-{port}"), "namespace": pod.namespace()},
            "spec": {"podSelector": {"matchLabels": selector}, "ingress": [{"ports": [{"port": port}]}]},
        });
        return report.warn(
            Fault::NetworkPolicy,
            webhook,
            message,
            format!(
                "admit that one port: echo {} | kubectl apply -f -",
                shell_word(&policy.to_string())
            ),
        );
    }
}

fn never_matches(survey: &Survey, webhook: &Registration, report: &mut Report) {
    if webhook.webhook_type == WebhookType::Conversion {
        return;
    }
    let (spec, edit) = (
        &webhook.spec,
        format!(
            "kubectl edit {} {}",
            webhook.kind().kind.to_lowercase(),
            shell_word(&webhook.configuration)
        ),
    );
    let covered = survey.catalog.discovery.as_ref().map(|discovery| {
        discovery
            .resources
            .iter()
            .filter(|resource| webhook.covers(resource))
            .collect::<Vec<_>>()
    });
    // A namespaceSelector does not apply to cluster-scoped objects.
    let escapes_selector = covered
        .iter()
        .flatten()
        .any(|resource| !resource.namespaced && resource.plural != "namespaces");
    let unmet = |namespace: &Value| {
        labels::unmet_term(&spec["namespaceSelector"], namespace.at("/metadata/labels"))
    };
    let terms: Option<Vec<String>> = survey
        .catalog
        .namespaces
        .as_ref()
        .filter(|_| !escapes_selector)
        .and_then(|all| all.iter().map(unmet).collect());
    let (message, fix) = if spec.list("/rules").is_empty() {
        (
            "it has no rules, so it is never called".into(),
            format!("add rules, unless its controller will: {edit}"),
        )
    } else if covered.is_some_and(|covered| covered.is_empty())
        && survey
            .catalog
            .discovery
            .as_ref()
            .is_some_and(|discovery| discovery.is_complete)
    {
        let listed: Vec<&str> = spec
            .list("/rules")
            .iter()
            .flat_map(|rule| rule.list("/resources"))
            .map(|name| name.text(""))
            .collect();
        (
            format!(
                "its rules name no resource that this cluster serves ({})",
                some_of(&listed, 6)
            ),
            format!("use the plural and group from `kubectl api-resources`: {edit}"),
        )
    } else if let Some(mut terms) = terms {
        terms.sort();
        terms.dedup();
        (
            format!(
                "no namespace matches its namespaceSelector at present; they fail on: {}",
                some_of(&terms, 4)
            ),
            format!("label the namespaces that it should cover, or mend the selector: {edit}"),
        )
    } else if let Some(term) = labels::unmet_term(
        &spec["objectSelector"],
        &labels::witness(&spec["objectSelector"]),
    ) {
        (
            format!("its objectSelector contradicts itself, at {term}"),
            edit,
        )
    } else {
        return;
    };
    report.warn(Fault::NeverMatches, webhook, message, fix);
}

/// Two writers show as a configuration that keeps changing.
pub async fn contests(cluster: &Cluster, survey: &Survey) -> Report {
    let generation = |object: &Value| object.at("/metadata/generation").as_i64().unwrap_or(0);
    let time = |text: &str| text.parse::<Timestamp>().unwrap_or_default();
    let recent_writers = |object: &Value| -> Vec<String> {
        let entries = object
            .list("/metadata/managedFields")
            .iter()
            .filter(|entry| entry["manager"] != MANAGER && entry["subresource"].is_null());
        entries
            .filter(|entry| survey.now.duration_since(time(entry.text("/time"))) < RECENT)
            .map(|entry| entry.text("/manager").to_owned())
            .collect()
    };
    let watch = async |object: &Value| {
        let webhook = survey.chosen.iter().find(|webhook| {
            webhook.configuration == object.name() && webhook.kind().kind == object.kind()
        })?;
        let (mut writers, mut latest) = (recent_writers(object), generation(object));
        for _ in (0..10).filter(|_| !recent_writers(object).is_empty()) {
            tokio::time::sleep(WATCH / 10).await;
            let now = cluster
                .get(webhook.kind(), "", object.name())
                .await
                .ok()??;
            writers.extend(recent_writers(&now));
            latest = generation(&now);
        }
        writers.sort();
        writers.dedup();
        let age = survey
            .now
            .duration_since(time(object.text("/metadata/creationTimestamp")));
        let changes = latest - generation(object);
        let is_restless = !writers.is_empty()
            && latest >= MANY_REWRITES
            && age.as_secs() / latest < RECENT.as_secs();
        (changes >= 2 || is_restless).then(|| {
            let age = crate::util::units::show_duration(age.unsigned_abs());
            (webhook, format!("{} has been rewritten {} times in {age}, {changes} of them while we looked; the latest writers are {}", object.title(), latest - 1, writers.join(", ")))
        })
    };
    let mut report = Report::default();
    for (webhook, message) in join_all(
        survey
            .configurations
            .iter()
            .filter(|object| generation(object) > 1)
            .map(watch),
    )
    .await
    .into_iter()
    .flatten()
    {
        let fix = "leave each field to one writer: have Argo CD or Flux ignore caBundle, or give all replicas one certificate source";
        report.warn(Fault::ContestedConfiguration, webhook, message, fix);
    }
    report
}

pub fn overdue(survey: &Survey, report: &mut Report) {
    for entry in survey
        .configurations
        .iter()
        .filter_map(Entry::read)
        .flatten()
        .filter(Entry::is_overdue)
    {
        for hook in entry.undo.webhooks.iter().filter(|hook| {
            !survey.is_narrowed || survey.chosen.iter().any(|chosen| chosen.name == hook.name)
        }) {
            report.findings.push(Finding {
                code: Fault::OverdueChange.into(),
                severity: Severity::Warning,
                webhook: Some(hook.name.clone()),
                configuration: Some(hook.configuration.clone()),
                webhook_type: Some(hook.webhook_type),
                message: format!(
                    "a webhook-tap {} by {} should have ended at {:.0}, and is still in place",
                    entry.undo.kind, entry.undo.by, entry.expires
                ),
                fix: format!("webhook-tap detach {}", shell_word(&hook.name)),
            });
        }
    }
}
