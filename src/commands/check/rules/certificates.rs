//! What each replica serves, against `caBundle`, the name and the apiserver's clock.

use std::sync::Arc;

use jiff::Timestamp;

use super::certificate_causes::{ServedCertificate, UnderlyingCause};
use super::{MessageAndFix, ca_bundle, pod_status};
use crate::commands::check::evidence::{
    Evidence, PodOwner, ReadyEndpoint, SecretCertificate, ServerHandshake, target_name,
};
use crate::commands::check::finding::{EvidenceKind, Finding, Findings, Severity};
use crate::commands::check::fix::{Fix, FollowUpCommand, FollowUpQuestion};
use crate::commands::check::hop::is_certificate_failure;
use crate::output::NotChecked;
use crate::record::finding_code::Fault;
use crate::record::{Cause, Failure, TlsLimit};
use crate::tls::{ServedChain, TrustRoots};
use crate::util::text::some_of;
use crate::util::units::show_duration;
use crate::webhooks::Registration;
use crate::webhooks::handshake::{HandshakeResult, REPLICAS_TRIED};
use crate::webhooks::proxy_fit::{TlsIncompatibility, UnsupportedTlsStep};

/// The servers whose handshakes fail in one way.
struct FailingServers {
    failure: Failure,
    underlying: Option<UnderlyingCause>,
    names: Vec<String>,
}

/// A server whose certificate verifies.
struct PassingServer {
    name: String,
    expires: Timestamp,
    is_overdue: bool,
    unloaded_renewal: Option<MessageAndFix>,
}

/// The servers of one webhook, sorted by how their handshakes went.
struct SortedServers<'a> {
    evidence: &'a Evidence,
    webhook: &'a Registration,
    /// The name that the apiserver verifies.
    host: &'a str,
    /// `None` if `caBundle` lets no certificate pass, which is a finding of its own.
    roots: Option<&'a TrustRoots>,
    passing: Vec<PassingServer>,
    failing: Vec<FailingServers>,
    /// The first server that the apiserver may be able to call, and our proxy is not.
    proxy_limit: Option<TlsIncompatibility>,
    not_checked: Vec<NotChecked>,
}

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    let Ok(destination) = webhook.destination() else {
        return Findings::default();
    };
    let roots = evidence.usable_trust_roots(webhook);
    let mut servers = SortedServers {
        evidence,
        webhook,
        host: &destination.host,
        roots: roots.as_ref(),
        passing: Vec::new(),
        failing: Vec::new(),
        proxy_limit: None,
        not_checked: Vec::new(),
    };
    for server in evidence.handshakes(webhook) {
        servers.add(&server);
    }
    let mut found = Vec::new();
    if let Some(limit) = servers.proxy_limit.take() {
        found.push(proxy_incompatible(webhook, limit));
    }
    found.extend(servers.secret_alone());
    found.extend(servers.disagreement());
    for failing in &servers.failing {
        found.extend(servers.failure(failing));
    }
    found.extend(servers.expiring());
    Findings {
        found,
        not_checked: servers.not_checked,
    }
}

impl<'a> SortedServers<'a> {
    fn add(&mut self, server: &ServerHandshake<'_>) {
        match server.result {
            Some(HandshakeResult::Completed(served)) => self.verify(server, served),
            Some(HandshakeResult::UnsupportedByUs(limit, served)) => {
                self.add_proxy_limit(server, UnsupportedTlsStep::Speak, limit.clone());
                if let Some(served) = served {
                    self.verify(server, served);
                }
            }
            Some(HandshakeResult::Failed(failure)) => {
                let mut underlying = None;
                if failure.cause == Cause::ConnectRefused
                    && let Some(ReadyEndpoint {
                        pod: Some(pod),
                        port,
                        ..
                    }) = server.endpoint
                {
                    let why = pod_status::ready_too_soon(pod, port, self.evidence.now);
                    underlying = why.map(UnderlyingCause::Detail);
                }
                self.add_failure(server, failure.clone(), underlying);
            }
            Some(HandshakeResult::NotTried {
                reason,
                is_forbidden: true,
            }) => {
                self.not_checked
                    .push(NotChecked::refused(self.subject(), reason));
            }
            Some(HandshakeResult::NotTried { reason, .. }) => self.skip(reason),
            None => self.skip(&format!(
                "an endpoint is no pod that we can read, or is past the first {REPLICAS_TRIED}; \
                 cluster addresses are never dialled from here"
            )),
        }
    }

    fn verify(&mut self, server: &ServerHandshake<'_>, served: &ServedChain) {
        let Self {
            evidence,
            webhook,
            host,
            ..
        } = *self;
        let Some(roots) = self.roots else {
            return;
        };
        let certificate = ServedCertificate {
            evidence,
            webhook,
            roots,
            host,
            served,
            endpoint: server.endpoint,
            in_secret: self.secret_of(server),
        };
        match roots.verify_server(&served.chain(), host, evidence.now) {
            Ok(_) => self.passing.push(PassingServer {
                name: server.name.clone(),
                expires: served.expires,
                is_overdue: served.overdue_from <= evidence.now,
                unloaded_renewal: certificate.unloaded_renewal(),
            }),
            Err(limit) if evidence.is_only_our_limit(&limit) => {
                self.add_proxy_limit(server, UnsupportedTlsStep::Verify, limit);
            }
            Err(failure) => {
                let underlying = certificate.underlying_cause(failure.cause);
                self.add_failure(server, failure, underlying);
            }
        }
    }

    /// The Secret that was read is the first pod's, and says nothing of another workload's.
    fn secret_of(&self, server: &ServerHandshake<'_>) -> Option<&'a SecretCertificate> {
        let first_owner = self.evidence.pods(self.webhook).first().map(PodOwner::of);
        match server.endpoint.and_then(|endpoint| endpoint.pod) {
            Some(pod) if Some(PodOwner::of(pod)) != first_owner => None,
            _ => self.evidence.secret_certificate(self.webhook),
        }
    }

    fn add_failure(
        &mut self,
        server: &ServerHandshake<'_>,
        failure: Failure,
        underlying: Option<UnderlyingCause>,
    ) {
        // The apiserver may have a client certificate.
        if failure.cause == Cause::TlsClientCertRequired {
            return self.skip(&failure.to_string());
        }
        let fault = underlying.as_ref().and_then(UnderlyingCause::fault);
        let alike = self.failing.iter_mut().find(|earlier| {
            earlier.failure.cause == failure.cause
                && earlier.underlying.as_ref().and_then(UnderlyingCause::fault) == fault
        });
        let name = server.name.clone();
        match alike {
            Some(earlier) => earlier.names.push(name),
            None => self.failing.push(FailingServers {
                failure,
                underlying,
                names: vec![name],
            }),
        }
    }

    fn add_proxy_limit(
        &mut self,
        server: &ServerHandshake<'_>,
        unable: UnsupportedTlsStep,
        failure: Failure,
    ) {
        self.proxy_limit.get_or_insert(TlsIncompatibility {
            unable,
            subject: server.name.clone(),
            failure,
        });
        self.skip("we cannot finish the handshake; a probe shows whether the apiserver can");
    }

    fn subject(&self) -> String {
        format!("TLS of {}", target_name(self.webhook))
    }

    fn skip(&mut self, reason: &str) {
        self.not_checked
            .push(NotChecked::new(self.subject(), reason));
    }
}

impl SortedServers<'_> {
    /// The clause that ends a message about a server that we dialled ourselves.
    fn viewpoint(&self) -> &'static str {
        match self.evidence.external_address(self.webhook) {
            Some(_) => " (this is our view from this machine, not the apiserver's)",
            None => "",
        }
    }

    /// With no handshake to go by, the Secret shows what the pods are likely to serve.
    fn secret_alone(&self) -> Option<Finding> {
        if !self.passing.is_empty() || !self.failing.is_empty() {
            return None;
        }
        let SecretCertificate { secret, identity } =
            self.evidence.secret_certificate(self.webhook)?;
        let verdict = self
            .roots?
            .verify_server(&identity.chain(), self.host, self.evidence.now);
        let failure = verdict
            .err()
            .filter(|failure| !failure.apiserver_may_accept(None))?;
        let message = format!(
            "in the Secret {secret}, {}; what its pods serve could not be seen",
            failure.detail
        );
        let fix = Fix::ForCause(failure.cause);
        Some(Finding::warning(failure.cause, self.webhook, message, fix))
    }

    fn disagreement(&self) -> Option<Finding> {
        let failing = self.failing.first()?;
        if self.passing.is_empty() {
            return None;
        }
        let cause = failing.failure.cause;
        let passing: Vec<_> = self.passing.iter().map(|server| &server.name).collect();
        let message = format!(
            "{} passes, but {} fails with {cause}, so some calls fail and others do not",
            some_of(&passing, 3),
            some_of(&failing.names, 3)
        );
        let fix = match &failing.underlying {
            Some(UnderlyingCause::Fault(_, why)) => why.fix.clone(),
            _ if is_certificate_failure(cause) => Fix::ShareOneCertificate,
            Some(UnderlyingCause::Detail(why)) => why.fix.clone(),
            None => Fix::ForCause(cause),
        };
        Some(Finding::error(
            Fault::ReplicasDisagree,
            self.webhook,
            message,
            fix,
        ))
    }

    /// That this machine cannot reach a host says little of whether the control plane can.
    fn may_be_our_network(&self, cause: Cause) -> bool {
        let address = self.evidence.external_address(self.webhook);
        matches!(
            cause,
            Cause::DnsFailed | Cause::ConnectTimeout | Cause::ConnectFailed
        ) && address.is_some_and(|address| !address.is_loopback())
    }

    /// The finding about a failed handshake, after that about its underlying fault if it has one.
    fn failure(&self, failing: &FailingServers) -> Vec<Finding> {
        let Self {
            evidence, webhook, ..
        } = *self;
        let Failure {
            cause, ref detail, ..
        } = failing.failure;
        let of_servers =
            |text: &str| format!("{}: {text}{}", some_of(&failing.names, 3), self.viewpoint());
        let failure = |fix| Finding::error(cause, webhook, of_servers(detail), fix);
        if self.may_be_our_network(cause) {
            let fix = Fix::investigate(
                FollowUpQuestion::WhatTheApiserverGets,
                FollowUpCommand::Probe,
                webhook,
            );
            let finding = Finding::warning(cause, webhook, of_servers(detail), fix);
            return vec![finding.based_on(EvidenceKind::LocalNetwork)];
        }
        if cause == Cause::CertUnknownAuthority && self.roots.is_some_and(TrustRoots::is_system) {
            let unknown_authority = failure(ca_bundle::injector(evidence, webhook).fix);
            // For a Service, an empty caBundle is a fault without any handshake.
            if webhook.service().is_some() {
                return vec![unknown_authority];
            }
            let consequence = "and its certificate is from a private CA";
            return vec![
                ca_bundle::empty(evidence, webhook, consequence),
                unknown_authority,
            ];
        }
        match &failing.underlying {
            Some(UnderlyingCause::Fault(fault, why)) => vec![
                Finding::error(*fault, webhook, of_servers(&why.message), why.fix.clone()),
                failure(why.fix.clone()),
            ],
            Some(UnderlyingCause::Detail(why)) => {
                let message = of_servers(&format!("{detail}; {}", why.message));
                vec![Finding::error(cause, webhook, message, why.fix.clone())]
            }
            None => vec![failure(Fix::ForCause(cause))],
        }
    }

    fn expiring(&self) -> Vec<Finding> {
        let mut found = Vec::new();
        let overdue = self.passing.iter().filter(|server| server.is_overdue);
        let soonest = overdue.min_by_key(|server| server.expires);
        let Some(PassingServer {
            name,
            expires,
            unloaded_renewal,
            ..
        }) = soonest
        else {
            return found;
        };
        let left = expires.duration_since(self.evidence.now);
        let mut fix = Fix::RenewCertificate;
        if let Some(stale) = unloaded_renewal {
            fix = stale.fix.clone();
            let message = format!("{name}: {}", stale.message);
            found.push(Finding::warning(
                Fault::StaleCertificate,
                self.webhook,
                message,
                fix.clone(),
            ));
        }
        let message = format!(
            "the certificate of {name} expires at {expires}, in {}{}",
            show_duration(left.unsigned_abs()),
            self.viewpoint()
        );
        found.push(Finding::warning(
            Fault::CertExpiring,
            self.webhook,
            message,
            fix,
        ));
        found
    }
}

/// A webhook that the apiserver can call and our proxy cannot. That is no fault of the webhook's.
fn proxy_incompatible(webhook: &Registration, limit: TlsIncompatibility) -> Finding {
    let what = match limit.unable {
        UnsupportedTlsStep::Verify => "`attach` cannot put the proxy in front of this webhook",
        UnsupportedTlsStep::Speak | UnsupportedTlsStep::Serve => {
            "the proxy cannot be put in front of this webhook"
        }
    };
    let mut message = format!("{what}, since {}", limit.reason());
    let mut severity = Severity::Info;
    if matches!(limit.failure.tls_limit, Some(TlsLimit::RefusedFrom(_))) {
        severity = Severity::Warning;
        message += ", so an upgrade will break it";
    }
    let fix = Fix::DoWithoutProxy(Arc::new(limit));
    Finding::new(severity, Fault::ProxyIncompatible, webhook, message, fix)
}
