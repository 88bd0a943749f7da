//! A webhook's `caBundle`, and whatever should have filled it in.

use serde_json::Value;

use super::MessageAndFix;
use super::certificate_causes::{CLOCK_TOLERANCE, clock_skew};
use crate::cluster::{HasMetadata, ObjectName};
use crate::commands::check::evidence::{
    ALLOW_INJECTION, Evidence, INJECT_CA_FROM_SECRET, InjectedSecret, injected_certificate,
    injected_secret,
};
use crate::commands::check::finding::{Finding, Findings};
use crate::commands::check::fix::Fix;
use crate::record::Cause;
use crate::record::finding_code::Fault;
use crate::tls::TrustRoots;
use crate::util::json::Fields;
use crate::webhooks::Registration;

/// Annotations that ask for `caBundle` to be filled in and name no Certificate, and who acts on
/// each.
const OTHER_INJECTORS: [(&str, &str); 3] = [
    (INJECT_CA_FROM_SECRET, "cert-manager's cainjector"),
    (
        "cert-manager.io/inject-apiserver-ca",
        "cert-manager's cainjector",
    ),
    (
        "service.beta.openshift.io/inject-cabundle",
        "OpenShift's service-ca operator",
    ),
];

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    match webhook.trust_roots() {
        // A URL may well have a certificate from a public CA.
        Ok(roots) if roots.is_system() && webhook.service().is_none() => Findings::default(),
        Ok(roots) if roots.is_system() => {
            empty(evidence, webhook, "which sign no .svc name").into()
        }
        Ok(roots) => expiry(evidence, webhook, &roots).into(),
        Err(why) => {
            let injector = injector(evidence, webhook);
            let message = format!(
                "caBundle is not usable, so nothing is dialled: {why:#}; {}",
                injector.message
            );
            Finding::error(Fault::CaBundleInvalid, webhook, message, injector.fix).into()
        }
    }
}

fn expiry(evidence: &Evidence, webhook: &Registration, roots: &TrustRoots) -> Vec<Finding> {
    let mut found = Vec::new();
    let Some(end) = roots.expires() else {
        return found;
    };
    if end < evidence.now {
        if end > evidence.now + evidence.clock_lead + CLOCK_TOLERANCE {
            let skew = clock_skew(evidence, "the CA in caBundle");
            found.push(Finding::error(
                Fault::ClockSkew,
                webhook,
                skew.message,
                skew.fix,
            ));
        }
        let message = format!("every CA in caBundle has expired, the last at {end}");
        let fix = Fix::ForCause(Cause::CertExpired);
        found.push(Finding::error(Cause::CertExpired, webhook, message, fix));
    } else if roots.is_overdue(evidence.now) {
        let message = format!("the last CA in caBundle expires at {end}");
        found.push(Finding::warning(
            Fault::CertExpiring,
            webhook,
            message,
            Fix::RenewCa,
        ));
    }
    found
}

/// The finding about an empty `caBundle`, with why the system's roots will not do.
pub fn empty(evidence: &Evidence, webhook: &Registration, consequence: &str) -> Finding {
    let injector = injector(evidence, webhook);
    let message = format!(
        "caBundle is empty, so the apiserver trusts only the system's roots, {consequence}; {}",
        injector.message
    );
    Finding::error(Fault::CaBundleInvalid, webhook, message, injector.fix)
}

/// How far whatever fills in `caBundle` has got.
pub fn injector(evidence: &Evidence, webhook: &Registration) -> MessageAndFix {
    let configuration = evidence.configuration_of(webhook);
    if let Some(name) = configuration.and_then(injected_certificate) {
        let certificate = evidence.cert_manager_certificates.get(&name);
        return by_cert_manager(name, certificate);
    }
    if let Some(name) = configuration.and_then(injected_secret)
        && let Some(state) = evidence.injected_secrets.get(&name)
    {
        return from_secret(name, *state);
    }
    for (annotation, injector) in OTHER_INJECTORS {
        if configuration.is_some_and(|found| found.annotation(annotation).is_some()) {
            return MessageAndFix {
                message: format!("{injector} is asked to fill it in by {annotation}, and has not"),
                fix: Fix::CheckInjector,
            };
        }
    }
    let mut message = "no annotation asks an injector for it".to_owned();
    let namespace = evidence.namespace_objects(webhook);
    if let Some(jobs) = namespace.and_then(|namespace| namespace.jobs.as_ref()) {
        let patch_jobs = jobs
            .iter()
            .filter(|job| patches(job, &webhook.configuration));
        if let Some(newest) = patch_jobs.max_by_key(|job| job.text("/metadata/creationTimestamp")) {
            return by_job(newest);
        }
        message += ", and there is no patch Job, as when a chart's hooks were not run";
    }
    MessageAndFix {
        message,
        fix: Fix::RunInjector,
    }
}

/// `certificate` is `None` if it could not be read, and null if it does not exist.
fn by_cert_manager(name: ObjectName, certificate: Option<&Value>) -> MessageAndFix {
    let asked = format!("cert-manager should inject the CA of the Certificate {name}");
    let conditions = certificate.map_or(&[][..], |found| found.list("/status/conditions"));
    let ready = conditions
        .iter()
        .find(|condition| condition["type"] == "Ready");
    let (state, fix) = match (certificate, ready) {
        (None, _) => (
            "and has not".into(),
            Fix::CheckCainjectorAndCertificate(name),
        ),
        (Some(Value::Null), _) => ("which does not exist".into(), Fix::InstallCertManager),
        (_, Some(ready)) if ready["status"] == "True" => (
            "which is ready, so its cainjector has not run, or something undoes its work".into(),
            Fix::CheckCainjectorAndSync,
        ),
        (_, ready) => {
            let why = ready.map_or("it has no status", |ready| ready.text("/message"));
            (
                format!("which is not ready: {why}"),
                Fix::DescribeCertificate(name),
            )
        }
    };
    MessageAndFix {
        message: format!("{asked}, {state}"),
        fix,
    }
}

fn from_secret(name: ObjectName, state: InjectedSecret) -> MessageAndFix {
    let asked = format!("cert-manager should inject the CA in the Secret {name}");
    let (state, fix) = match state {
        InjectedSecret::Absent => (
            "which does not exist".into(),
            Fix::ProvideInjectedSecret(name),
        ),
        InjectedSecret::WithoutCa => (
            "which has no ca.crt".into(),
            Fix::ProvideInjectedSecret(name),
        ),
        InjectedSecret::NotAllowed => (
            format!("which lacks the annotation {ALLOW_INJECTION}"),
            Fix::AllowInjection(name),
        ),
        InjectedSecret::Ready => (
            "which is ready, so its cainjector has not run, or something undoes its work".into(),
            Fix::CheckCainjectorAndSync,
        ),
    };
    MessageAndFix {
        message: format!("{asked}, {state}"),
        fix,
    }
}

/// Whether a Job looks like the one with which a chart patches this configuration.
fn patches(job: &Value, configuration: &str) -> bool {
    let containers = job.at("/spec/template/spec/containers").to_string();
    let names_it = containers.contains(configuration) || job.name().starts_with(configuration);
    names_it && (job.name().contains("patch") || containers.contains("patch"))
}

fn by_job(job: &Value) -> MessageAndFix {
    let count = |field| job["status"][field].as_u64().unwrap_or(0);
    let name = ObjectName {
        namespace: job.namespace().into(),
        name: job.name().into(),
    };
    let (state, fix) = match (count("succeeded"), count("failed")) {
        (0, 0) => ("has not completed", Fix::AwaitPatchJob(name)),
        (0, _) => ("has failed", Fix::MendPatchJob(name)),
        _ => (
            "has completed, so a later apply or sync has emptied it again",
            Fix::RerunPatchJob,
        ),
    };
    let message = format!(
        "the patch {}, which should fill it in, {state}",
        job.title()
    );
    MessageAndFix { message, fix }
}
