//! What each replica serves, against `caBundle`, the name and the apiserver's clock.

use jiff::SignedDuration;

use super::handshakes::{Handshakes, REPLICAS_TRIED, Seen, outside_address};
use super::report::{Report, Severity};
use super::survey::Survey;
use crate::k8s::{Object, Registration, suggest};
use crate::net::target::Target;
use crate::record::finding_code::Fault;
use crate::record::{Cause, Failure};
use crate::tls::Bundle;
use crate::util::text::some_of;
use crate::util::units::show_duration;

const EXPIRING: SignedDuration = SignedDuration::from_hours(14 * 24);
const OUR_VIEW: &str = "this is our view from this machine, not the apiserver's";

fn bundle(survey: &Survey, webhook: &Registration, report: &mut Report) -> Option<Bundle> {
    const FIX: &str = "run whatever fills it in (cert-manager's injector, or the chart's patch job), rather than delete the webhook";
    let pem = webhook.client_config.bundle();
    match Bundle::from_pem_as_go(&pem) {
        _ if pem.is_empty() && webhook.service().is_none() => Some(Bundle::system()),
        _ if pem.is_empty() => {
            report.error(
                Fault::CaBundleInvalid,
                webhook,
                "caBundle is empty, so the apiserver trusts only the system's roots, which sign no .svc name".into(),
                FIX,
            );
            Some(Bundle::system())
        }
        Err(why) => {
            report.error(
                Fault::CaBundleInvalid,
                webhook,
                format!("caBundle is not usable, so nothing is dialled: {why:#}"),
                FIX,
            );
            None
        }
        Ok(bundle) => match bundle.expires() {
            Some(end) if end < survey.now => {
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

pub fn check(
    survey: &Survey,
    webhook: &Registration,
    handshakes: &Handshakes,
    report: &mut Report,
) {
    let (bundle, Ok(Target { host: name, .. })) =
        (bundle(survey, webhook, report), webhook.destination())
    else {
        return;
    };
    let outside = outside_address(survey, webhook);
    let mut seen = Vec::from_iter(
        outside
            .iter()
            .map(|target| (target.authority(), handshakes.of_address(target, &name))),
    );
    let replicas = survey.replicas(webhook).unwrap_or_default();
    seen.extend(replicas.iter().map(|replica| {
        (
            replica
                .pod
                .map_or(replica.address.into(), |pod| format!("pod {}", pod.name())),
            handshakes.of_replica(webhook, replica),
        )
    }));

    let (mut passed, mut failed, mut soonest) =
        (Vec::new(), Vec::<(Failure, Vec<String>)>::new(), None);
    let what = format!("TLS of {}", survey.row(webhook).target);
    for (place, seen) in seen {
        let verdict = match (seen, &bundle) {
            (Some(Seen::Served(served)), Some(bundle)) => bundle
                .verify_server(&served.chain(), &name, survey.now)
                .map(|()| served.expires),
            (Some(Seen::Served(_)), None) => continue,
            (Some(Seen::Failed(failure)), _) => Err(failure.clone()),
            (Some(Seen::NotTried(why, refused)), _) => {
                report.skip(what.clone(), why, *refused);
                continue;
            }
            (None, _) => {
                report.skip(what.clone(), format!("an endpoint is no pod that we can read, or is past the first {REPLICAS_TRIED}; cluster addresses are never dialled from here"), false);
                continue;
            }
        };
        match verdict {
            Ok(expires) => {
                soonest = soonest.into_iter().chain([(expires, place.clone())]).min();
                passed.push(place);
            }
            // The apiserver may have a client certificate, and more ciphers than we do.
            Err(failure)
                if failure.cause == Cause::TlsClientCertRequired || failure.is_our_limit() =>
            {
                report.skip(what.clone(), failure.to_string(), false)
            }
            Err(failure) => match failed
                .iter_mut()
                .find(|(earlier, _)| earlier.cause == failure.cause)
            {
                Some((_, places)) => places.push(place),
                None => failed.push((failure, vec![place])),
            },
        }
    }

    let view = if outside.is_some() {
        format!(" ({OUR_VIEW})")
    } else {
        String::new()
    };
    if let (Some((failure, places)), [_, ..]) = (failed.first(), &passed[..]) {
        let message = format!(
            "{} passes, but {} fails with {}, so some calls fail and others do not",
            some_of(&passed, 3),
            some_of(places, 3),
            failure.cause
        );
        report.error(
            Fault::ReplicasDisagree,
            webhook,
            message,
            "give every replica the same certificate source, then restart those that differ",
        );
    }
    for (Failure { cause, detail, .. }, places) in failed {
        // That this machine cannot reach a host says little of whether the control plane can.
        let is_only_ours = matches!(
            cause,
            Cause::DnsFailed | Cause::ConnectTimeout | Cause::ConnectFailed
        ) && outside.as_ref().is_some_and(|target| !target.is_loopback());
        let fix = if is_only_ours {
            format!(
                "see what the apiserver gets: {}",
                suggest(&format!("check {webhook} --probe"))
            )
        } else {
            cause.next_step().into()
        };
        report.add(
            if is_only_ours {
                Severity::Warning
            } else {
                Severity::Error
            },
            cause,
            Some(webhook),
            format!("{}: {detail}{view}", some_of(&places, 3)),
            fix,
        );
    }
    if let Some((end, place)) = soonest.filter(|(end, _)| end.duration_since(survey.now) < EXPIRING)
    {
        let message = format!(
            "the certificate of {place} expires at {end}, in {}{view}",
            show_duration(end.duration_since(survey.now).unsigned_abs())
        );
        report.warn(
            Fault::CertExpiring,
            webhook,
            message,
            "check that something renews it, and that the webhook reloads it",
        );
    }
}
