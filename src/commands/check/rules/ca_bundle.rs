//! A webhook's `caBundle`, and whatever should have filled it in.

use serde_json::Value;

use super::certificate_faults::{CLOCK_TOLERANCE, EXPIRING, clock_skew};
use super::report::Report;
use super::survey::Survey;
use crate::cluster::{Object, ObjectName};
use crate::record::Cause;
use crate::record::finding_code::Fault;
use crate::tls::Bundle;
use crate::util::json::Fields;
use crate::webhooks::{Configuration, Registration};

const FROM_CERTIFICATE: &str = "cert-manager.io/inject-ca-from";
const OTHER_INJECTORS: [(&str, &str); 3] = [
    (
        "cert-manager.io/inject-ca-from-secret",
        "cert-manager's cainjector",
    ),
    (
        "cert-manager.io/inject-apiserver-ca",
        "cert-manager's cainjector",
    ),
    (
        "service.beta.openshift.io/inject-cabundle",
        "OpenShift's service-ca operator",
    ),
];
const KEEP_IT: &str = "rather than delete the webhook";

/// The Certificate whose CA cert-manager is asked to inject.
pub fn source(configuration: &Configuration) -> Option<ObjectName> {
    let name: ObjectName = configuration.annotation(FROM_CERTIFICATE)?.parse().ok()?;
    (!name.namespace.is_empty()).then_some(name)
}

/// What the apiserver trusts for this webhook, unless that is nothing.
pub fn check(survey: &Survey, webhook: &Registration, report: &mut Report) -> Option<Bundle> {
    let pem = webhook.client_config.bundle();
    match Bundle::from_pem_as_go(&pem) {
        _ if pem.is_empty() && webhook.service().is_none() => Some(Bundle::system()),
        _ if pem.is_empty() => {
            report_empty(survey, webhook, "which sign no .svc name", report);
            Some(Bundle::system())
        }
        Err(why) => {
            let (state, fix) = injector(survey, webhook);
            report.error(
                Fault::CaBundleInvalid,
                webhook,
                format!("caBundle is not usable, so nothing is dialled: {why:#}; {state}"),
                fix,
            );
            None
        }
        Ok(bundle) => match bundle.expires() {
            Some(end) if end < survey.now => {
                if end > survey.now + survey.clock_lead + CLOCK_TOLERANCE {
                    let (message, fix) = clock_skew(survey, "the CA in caBundle");
                    report.error(Fault::ClockSkew, webhook, message, fix);
                }
                report.error(
                    Cause::CertExpired,
                    webhook,
                    format!("every CA in caBundle has expired, the last at {end}"),
                    Cause::CertExpired.next_step(),
                );
                None
            }
            end => {
                if let Some(end) = end.filter(|end| end.duration_since(survey.now) < EXPIRING) {
                    report.warn(
                        Fault::CertExpiring,
                        webhook,
                        format!("the last CA in caBundle expires at {end}"),
                        "renew the CA, and put the new one in caBundle",
                    );
                }
                Some(bundle)
            }
        },
    }
}

pub fn report_empty(
    survey: &Survey,
    webhook: &Registration,
    consequence: &str,
    report: &mut Report,
) {
    let (state, fix) = injector(survey, webhook);
    let message = format!(
        "caBundle is empty, so the apiserver trusts only the system's roots, {consequence}; {state}"
    );
    report.error(Fault::CaBundleInvalid, webhook, message, fix);
}

fn from_certificate(name: &ObjectName, certificate: Option<&Value>) -> (String, String) {
    let asked = format!("cert-manager should inject the CA of the Certificate {name}");
    let describe = format!(
        "kubectl -n {} describe certificates.cert-manager.io {}",
        name.namespace, name.name
    );
    let conditions = certificate.map_or(&[][..], |found| found.list("/status/conditions"));
    match (
        certificate,
        conditions
            .iter()
            .find(|condition| condition["type"] == "Ready"),
    ) {
        (None, _) => (
            format!("{asked}, and has not"),
            format!("see that its cainjector runs, and that the Certificate is ready: {describe}"),
        ),
        (Some(Value::Null), _) => (
            format!("{asked}, which does not exist"),
            format!(
                "install cert-manager and that Certificate, or mend the annotation {FROM_CERTIFICATE}, {KEEP_IT}"
            ),
        ),
        (_, Some(ready)) if ready["status"] == "True" => (
            format!(
                "{asked}, which is ready, so its cainjector has not run, or something undoes its work"
            ),
            format!(
                "see that cert-manager's cainjector runs, and that no sync writes caBundle, {KEEP_IT}"
            ),
        ),
        (_, ready) => (
            format!(
                "{asked}, which is not ready: {}",
                ready.map_or("it has no status", |ready| ready.text("/message"))
            ),
            describe,
        ),
    }
}

fn from_job(job: &Value) -> (String, String) {
    let count = |field| job["status"][field].as_u64().unwrap_or(0);
    let logs = format!("kubectl -n {} logs job/{}", job.namespace(), job.name());
    let (state, fix) = match (count("succeeded"), count("failed")) {
        (0, 0) => (
            "has not completed",
            format!("let it run, {KEEP_IT}: {logs}"),
        ),
        (0, _) => (
            "has failed",
            format!("mend it and run it again, {KEEP_IT}: {logs}"),
        ),
        _ => (
            "has completed, so a later apply or sync has emptied it again",
            format!("run that Job again, and have the sync ignore caBundle, {KEEP_IT}"),
        ),
    };
    (
        format!(
            "the patch {}, which should fill it in, {state}",
            job.title()
        ),
        fix,
    )
}

/// How far whatever fills in `caBundle` has got, and the fix.
pub fn injector(survey: &Survey, webhook: &Registration) -> (String, String) {
    let configuration = survey.configuration_of(webhook);
    if let Some(name) = configuration.and_then(source) {
        return from_certificate(&name, survey.ca_sources.get(&name));
    }
    let is_asked = |key: &str| configuration.is_some_and(|found| found.annotation(key).is_some());
    if let Some((key, injector)) = OTHER_INJECTORS.iter().find(|(key, _)| is_asked(key)) {
        return (
            format!("{injector} is asked to fill it in by {key}, and has not"),
            format!("see that it runs, and what its log says, {KEEP_IT}"),
        );
    }
    let jobs = survey
        .surroundings_of(webhook)
        .and_then(|around| around.jobs.as_ref());
    let patches_it = |job: &&Value| {
        let containers = job.at("/spec/template/spec/containers").to_string();
        let names_it = containers.contains(&webhook.configuration)
            || job.name().starts_with(&webhook.configuration);
        names_it && (job.name().contains("patch") || containers.contains("patch"))
    };
    let newest = jobs
        .into_iter()
        .flatten()
        .filter(patches_it)
        .max_by_key(|job| job.text("/metadata/creationTimestamp"));
    let state = match (newest, jobs) {
        (Some(job), _) => return from_job(job),
        (None, Some(_)) => {
            "no annotation asks an injector for it, and there is no patch Job, as when a chart's hooks were not run"
        }
        (None, None) => "no annotation asks an injector for it",
    };
    (
        state.into(),
        format!(
            "run whatever fills it in (the chart's patch job, or the webhook's own controller), {KEEP_IT}"
        ),
    )
}
