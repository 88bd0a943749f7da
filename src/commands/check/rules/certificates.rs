//! What each replica serves, against `caBundle`, the name and the apiserver's clock.

use jiff::Timestamp;

use super::certificate_faults::{EXPIRING, Evidence, Explanation};
use super::handshakes::{Handshakes, REPLICAS_TRIED, Seen, Stored, outside_address};
use super::report::{Report, Severity};
use super::survey::{Replica, Survey};
use super::{ca_bundle, pods, proxy_fit};
use crate::cluster::{Object, suggest};
use crate::net::target::Target;
use crate::record::finding_code::Fault;
use crate::record::{Cause, Failure};
use crate::tls::Bundle;
use crate::util::text::some_of;
use crate::util::units::show_duration;
use crate::webhooks::Registration;
use crate::webhooks::proxy_fit::{Unable, Unfit};

const OUR_VIEW: &str = " (this is our view from this machine, not the apiserver's)";
const UNFINISHED: &str = "we cannot finish the handshake; a probe shows whether the apiserver can";

/// The servers that fail in one way.
struct Failing {
    failure: Failure,
    explanation: Option<Explanation>,
    places: Vec<String>,
}

struct Passing {
    place: String,
    expires: Timestamp,
    /// If a renewal is waiting in its Secret.
    stale: Option<Explanation>,
}

pub fn check(
    survey: &Survey,
    webhook: &Registration,
    handshakes: &Handshakes,
    report: &mut Report,
) {
    let (bundle, Ok(Target { host, .. })) = (
        ca_bundle::check(survey, webhook, report),
        webhook.destination(),
    ) else {
        return;
    };
    let (outside, stored) = (outside_address(survey, webhook), handshakes.stored(webhook));
    let replicas = survey.replicas(webhook).unwrap_or_default();
    let place_of = |replica: &Replica<'_>| {
        replica
            .pod
            .map_or(replica.address.into(), |pod| format!("pod {}", pod.name()))
    };
    let beyond = outside.iter().map(|target| {
        (
            target.authority(),
            None,
            handshakes.of_address(target, &host),
        )
    });
    let within = replicas.iter().map(|replica| {
        (
            place_of(replica),
            Some(replica),
            handshakes.of_replica(webhook, replica),
        )
    });

    let (mut passed, mut failed) = (Vec::new(), Vec::<Failing>::new());
    let what = format!("TLS of {}", survey.row(webhook).target);
    for (place, replica, seen) in beyond.chain(within) {
        let unfit = |unable, limit: &Failure| Unfit {
            unable,
            place: place.clone(),
            failure: limit.clone(),
        };
        if let Some(Seen::BeyondUs(limit, _)) = seen {
            proxy_fit::note(webhook, &unfit(Unable::Speak, limit), report);
            report.skip(what.clone(), UNFINISHED, false);
        }
        let (failure, explanation) = match (seen, &bundle) {
            (Some(Seen::Served(served) | Seen::BeyondUs(_, Some(served))), Some(bundle)) => {
                // The Secret is the first pod's, and says nothing of another workload's.
                let own = replica.and_then(|replica| replica.pod).map(pods::workload);
                let first = survey.pods(webhook).first().map(pods::workload);
                let stored = stored.filter(|_| own.is_none() || own == first);
                let evidence = Evidence {
                    survey,
                    webhook,
                    bundle,
                    host: &host,
                    served,
                    replica,
                    stored,
                };
                let Err(failure) = bundle.verify_server(&served.chain(), &host, survey.now) else {
                    let is_renewed =
                        stored.is_some_and(|stored| stored.identity.expires > served.expires);
                    let stale = evidence.stale().filter(|_| is_renewed);
                    passed.push(Passing {
                        place,
                        expires: served.expires,
                        stale,
                    });
                    continue;
                };
                if failure.is_only_ours(handshakes.minor) {
                    proxy_fit::note(webhook, &unfit(Unable::Verify, &failure), report);
                    report.skip(what.clone(), UNFINISHED, false);
                    continue;
                }
                let explanation = evidence.explain(failure.cause);
                (failure, explanation)
            }
            (Some(Seen::Served(_) | Seen::BeyondUs(..)), _) => continue,
            (Some(Seen::Failed(failure)), _) => {
                let closed = replica.filter(|_| failure.cause == Cause::ConnectRefused);
                let why = closed.and_then(|replica| {
                    pods::ready_too_soon(replica.pod?, replica.port, survey.now)
                });
                (failure.clone(), why.map(|why| Explanation::new(None, why)))
            }
            (Some(Seen::NotTried(why, refused)), _) => {
                report.skip(what.clone(), why, *refused);
                continue;
            }
            (None, _) => {
                report.skip(what.clone(), format!("an endpoint is no pod that we can read, or is past the first {REPLICAS_TRIED}; cluster addresses are never dialled from here"), false);
                continue;
            }
        };
        let root =
            |explanation: &Option<Explanation>| explanation.as_ref().and_then(|found| found.root);
        let is_alike = |earlier: &&mut Failing| {
            earlier.failure.cause == failure.cause
                && root(&earlier.explanation) == root(&explanation)
        };
        // The apiserver may have a client certificate.
        if failure.cause == Cause::TlsClientCertRequired {
            report.skip(what.clone(), failure.to_string(), false);
        } else if let Some(earlier) = failed.iter_mut().find(is_alike) {
            earlier.places.push(place);
        } else {
            failed.push(Failing {
                failure,
                explanation,
                places: vec![place],
            });
        }
    }

    if let (Some(stored), Some(bundle), true) =
        (stored, &bundle, passed.is_empty() && failed.is_empty())
    {
        unseen(survey, webhook, stored, bundle, &host, report);
    }
    disagreement(webhook, &passed, &failed, report);
    for failing in failed {
        failure(survey, webhook, failing, outside.as_ref(), report);
    }
    let soonest = passed.into_iter().min_by_key(|passing| passing.expires);
    if let Some(passing) =
        soonest.filter(|found| found.expires.duration_since(survey.now) < EXPIRING)
    {
        let view = if outside.is_some() { OUR_VIEW } else { "" };
        let Passing {
            place,
            expires,
            stale,
        } = passing;
        let left = show_duration(expires.duration_since(survey.now).unsigned_abs());
        let mut fix = "check that something renews it, and that the webhook reloads it".to_owned();
        if let Some(stale) = stale {
            fix = stale.fix;
            report.warn(
                Fault::StaleCertificate,
                webhook,
                format!("{place}: {}", stale.message),
                &fix,
            );
        }
        let message = format!("the certificate of {place} expires at {expires}, in {left}{view}");
        report.warn(Fault::CertExpiring, webhook, message, fix);
    }
}

/// With no handshake to go by, the Secret shows only what the pods are likely to serve.
fn unseen(
    survey: &Survey,
    webhook: &Registration,
    stored: &Stored,
    bundle: &Bundle,
    host: &str,
    report: &mut Report,
) {
    let verdict = bundle.verify_server(&stored.identity.chain(), host, survey.now);
    if let Some(failure) = verdict.err().filter(|failure| !failure.is_only_ours(None)) {
        let message = format!(
            "in the Secret {}, {}; what its pods serve could not be seen",
            stored.secret, failure.detail
        );
        report.warn(failure.cause, webhook, message, failure.cause.next_step());
    }
}

fn disagreement(
    webhook: &Registration,
    passed: &[Passing],
    failed: &[Failing],
    report: &mut Report,
) {
    let ([_, ..], [failing, ..]) = (passed, failed) else {
        return;
    };
    let message = format!(
        "{} passes, but {} fails with {}, so some calls fail and others do not",
        some_of(
            &passed
                .iter()
                .map(|passing| &passing.place)
                .collect::<Vec<_>>(),
            3
        ),
        some_of(&failing.places, 3),
        failing.failure.cause
    );
    let fix = match (&failing.explanation, failing.failure.cause) {
        (Some(found), cause) if found.root.is_some() || cause == Cause::ConnectRefused => {
            &found.fix
        }
        (_, cause) if !cause.as_str().starts_with("cert_") => cause.next_step(),
        _ => "give every replica the same certificate source, then restart those that differ",
    };
    report.error(Fault::ReplicasDisagree, webhook, message, fix);
}

fn failure(
    survey: &Survey,
    webhook: &Registration,
    failing: Failing,
    outside: Option<&Target>,
    report: &mut Report,
) {
    let Failure {
        cause, mut detail, ..
    } = failing.failure;
    let (places, view) = (
        some_of(&failing.places, 3),
        outside.map_or("", |_| OUR_VIEW),
    );
    // That this machine cannot reach a host says little of whether the control plane can.
    let is_only_ours = matches!(
        cause,
        Cause::DnsFailed | Cause::ConnectTimeout | Cause::ConnectFailed
    ) && outside.is_some_and(|target| !target.is_loopback());
    let is_for_want_of_a_bundle =
        cause == Cause::CertUnknownAuthority && webhook.client_config.bundle().is_empty();
    let fix = match failing.explanation {
        _ if is_only_ours => {
            format!(
                "see what the apiserver gets: {}",
                suggest(&format!("check {webhook} --probe"))
            )
        }
        _ if is_for_want_of_a_bundle => {
            // For a Service, that is known without a handshake and has been said.
            if webhook.service().is_none() {
                ca_bundle::report_empty(
                    survey,
                    webhook,
                    "and its certificate is from a private CA",
                    report,
                );
            }
            ca_bundle::injector(survey, webhook).1
        }
        Some(Explanation {
            root: Some(root),
            message,
            fix,
        }) => {
            report.error(root, webhook, format!("{places}: {message}{view}"), &fix);
            fix
        }
        Some(Explanation { message, fix, .. }) => {
            detail = format!("{detail}; {message}");
            fix
        }
        None => cause.next_step().into(),
    };
    let severity = if is_only_ours {
        Severity::Warning
    } else {
        Severity::Error
    };
    report.add(
        severity,
        cause,
        Some(webhook),
        format!("{places}: {detail}{view}"),
        fix,
    );
}
