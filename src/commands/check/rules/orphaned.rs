//! Whether a webhook's workload is still there, or only its configuration is left.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::report::Report;
use super::survey::Survey;
use crate::cluster::{Object, ObjectName};
use crate::record::finding_code::Fault;
use crate::record::{FailurePolicy, WebhookType};
use crate::util::json::Fields;
use crate::util::text::{shell_word, some_of};
use crate::webhooks::Registration;
use crate::webhooks::workload::{containers, service_selects, template};

const RELEASE: &str = "meta.helm.sh/release-name";
const INSTANCE: &str = "app.kubernetes.io/instance";
/// Words that the names of unrelated installs share.
const COMMON_WORDS: [&str; 20] = [
    "webhook",
    "webhooks",
    "admission",
    "service",
    "svc",
    "server",
    "controller",
    "manager",
    "operator",
    "system",
    "validating",
    "mutating",
    "validation",
    "configuration",
    "config",
    "cfg",
    "kube",
    "k8s",
    "com",
    "example",
];

fn own_words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '.'])
        .filter(|word| word.len() > 2 && !COMMON_WORDS.contains(word))
}

fn speaks_of_webhooks(workload: &Value) -> bool {
    let spec = template(workload).map_or(&Value::Null, |template| &template["spec"]);
    let parts = containers(spec).flat_map(|container| {
        ["name", "args", "ports", "volumeMounts"].map(|key| container[key].to_string())
    });
    let mut parts = parts.chain([workload.name().to_owned()]);
    parts.any(|part| part.contains("webhook") || part.contains("admission"))
}

/// The workloads that may be the webhook's, the likeliest first. `None` if they could not be read.
pub fn likely_workloads<'a>(survey: &'a Survey, webhook: &Registration) -> Option<Vec<&'a Value>> {
    let (service, configuration) = (
        webhook.service()?.service,
        survey.configuration_of(webhook)?,
    );
    let words: BTreeSet<&str> = own_words(&service.name)
        .chain(own_words(&webhook.configuration))
        .collect();
    let release = configuration
        .annotation(RELEASE)
        .or(configuration.labels().get(INSTANCE).map(String::as_str));
    let is_anothers = |workload: &Value| {
        let others = survey
            .all
            .iter()
            .filter_map(Registration::service)
            .map(|other| other.service);
        let others =
            others.filter(|other| *other != service && other.namespace == service.namespace);
        let mut others =
            others.filter_map(|other| survey.neighbours.service(&other.namespace, &other.name));
        others.any(|other| service_selects(&json!(other), workload))
    };
    let likeness = |workload: &Value| {
        let metadata = &workload["metadata"];
        let releases = [
            &metadata["annotations"][RELEASE],
            &metadata["labels"][INSTANCE],
        ];
        let signs = [
            workload.name().starts_with(&service.name),
            release.is_some_and(|release| releases.iter().any(|found| **found == release)),
            own_words(workload.name()).any(|word| words.contains(word)),
            speaks_of_webhooks(workload) && !is_anothers(workload),
        ];
        signs.into_iter().filter(|sign| *sign).count()
    };
    let all = survey.surroundings_of(webhook)?.workloads.as_ref()?;
    let mut likely: Vec<_> = all
        .iter()
        .filter(|workload| likeness(workload) > 0)
        .collect();
    likely.sort_by_cached_key(|workload| {
        (
            workload.kind() == "Pod",
            std::cmp::Reverse(likeness(workload)),
        )
    });
    Some(likely)
}

/// As in "does not exist", if the namespace has gone or is going.
pub fn namespace_loss(survey: &Survey, name: &str) -> Option<&'static str> {
    let mut all = survey.catalog.namespaces.as_ref()?.iter();
    match all.find(|namespace| namespace.name() == name) {
        None => Some("does not exist"),
        Some(namespace) => namespace.is_terminating().then_some("is being deleted"),
    }
}

pub fn missing_service(
    survey: &Survey,
    webhook: &Registration,
    name: &ObjectName,
    report: &mut Report,
) {
    let message = format!("it is called at the Service {name}, which does not exist");
    let namespace = &name.namespace;
    let evidence = match (
        namespace_loss(survey, namespace),
        likely_workloads(survey, webhook).as_deref(),
    ) {
        (Some(loss), _) => format!("the namespace {namespace} of its Service {loss}"),
        (None, Some([])) => format!(
            "its Service {name} does not exist, and no workload in {namespace} looks like its own"
        ),
        (None, Some([workload, ..])) => {
            let message = format!(
                "{message}, though {}, which looks like its workload, does",
                workload.title()
            );
            let fix = format!(
                "install its Service again, or have the webhook call it by its present name: kubectl -n {namespace} get services"
            );
            return report.error(Fault::ServiceNotFound, webhook, message, fix);
        }
        (None, None) => {
            return report.error(
                Fault::ServiceNotFound,
                webhook,
                message,
                removal(survey, webhook),
            );
        }
    };
    orphaned(survey, webhook, &evidence, report);
    report.error(
        Fault::ServiceNotFound,
        webhook,
        message,
        removal(survey, webhook),
    );
}

pub fn orphaned(survey: &Survey, webhook: &Registration, evidence: &str, report: &mut Report) {
    let message = format!(
        "it looks left over from an uninstall: {evidence}; {}",
        harm(webhook)
    );
    report.error(
        Fault::OrphanedConfiguration,
        webhook,
        message,
        removal(survey, webhook),
    );
}

fn harm(webhook: &Registration) -> String {
    if webhook.webhook_type == WebhookType::Conversion {
        return "its objects cannot be read or written in any version but the stored one".into();
    }
    let listed = |names: &Option<Vec<String>>, all: &str| {
        let names = names
            .iter()
            .flatten()
            .map(|name| if name.starts_with('*') { all } else { name });
        some_of(&names.collect::<Vec<_>>(), 4)
    };
    let requests: Vec<_> = webhook
        .rules
        .iter()
        .map(|rule| {
            format!(
                "{} of {}",
                listed(&rule.operations, "every write"),
                listed(&rule.resources, "all resources")
            )
        })
        .collect();
    let holds_releases = |resource: &String| resource == "secrets";
    let mut resources = webhook
        .rules
        .iter()
        .flat_map(|rule| rule.resources.iter().flatten());
    let helm = if resources.any(holds_releases) {
        " (and so Helm, which keeps its releases in Secrets)"
    } else {
        ""
    };
    match webhook.policy {
        _ if requests.is_empty() => "it has no rules, and so blocks nothing".into(),
        FailurePolicy::Fail => format!(
            "where its selectors match, it blocks {}{helm}",
            some_of(&requests, 4)
        ),
        _ => format!("it is still tried for {}", some_of(&requests, 4)),
    }
}

/// The narrowest removal: the whole configuration only if all its webhooks share the Service.
pub fn removal(survey: &Survey, webhook: &Registration) -> String {
    if webhook.webhook_type == WebhookType::Conversion {
        return "install the operator that serves it again; deleting the CRD would delete all its objects".into();
    }
    let object = format!(
        "{} {}",
        webhook.kind().kind.to_lowercase(),
        shell_word(&webhook.configuration)
    );
    let mut siblings = survey.all.iter().filter(|other| {
        other.configuration == webhook.configuration && other.webhook_type == webhook.webhook_type
    });
    let remove = if siblings.all(|other| other.service() == webhook.service()) {
        format!("kubectl delete {object}")
    } else {
        webhook.patch_command(json!({"$patch": "delete"}))
    };
    format!(
        "install what serves it again; or, if that was uninstalled, back the configuration up and remove it: kubectl get {object} -o yaml > webhook-backup.yaml && {remove}"
    )
}
