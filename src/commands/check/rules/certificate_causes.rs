//! Why a served certificate fails: it is another server's, a clock is wrong, or one side is stale.

use jiff::{SignedDuration, Timestamp};

use super::{MessageAndFix, wrong_server};
use crate::commands::check::evidence::{
    Evidence, NamespacedWorkload, ReadyEndpoint, SecretCertificate,
};
use crate::commands::check::fix::Fix;
use crate::record::Cause;
use crate::record::finding_code::Fault;
use crate::tls::{ServedChain, TrustRoots};
use crate::util::units::show_duration;
use crate::webhooks::Registration;

/// Clocks that differ by less agree: the apiserver's is read to the second, over a network.
pub const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(3);
/// A certificate that starts within this was not meant for later: a wrong time zone is as far off.
const ISSUER_LEAD: SignedDuration = SignedDuration::from_hours(25);

/// What lies behind a failed handshake.
pub enum UnderlyingCause {
    /// A fault that gets a finding of its own.
    Fault(Fault, MessageAndFix),
    /// More about the failure itself, with a better fix.
    Detail(MessageAndFix),
}

impl UnderlyingCause {
    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::Fault(fault, _) => Some(*fault),
            Self::Detail(_) => None,
        }
    }
}

/// The certificate that one server presented, and all that it is compared with.
pub struct ServedCertificate<'a> {
    pub evidence: &'a Evidence,
    pub webhook: &'a Registration,
    pub roots: &'a TrustRoots,
    /// The name that the apiserver verifies.
    pub host: &'a str,
    pub served: &'a ServedChain,
    /// `None` for a server outside the cluster.
    pub endpoint: Option<ReadyEndpoint<'a>>,
    pub in_secret: Option<&'a SecretCertificate>,
}

/// Says that `what` is valid by our clock, and not by the apiserver's.
pub fn clock_skew(evidence: &Evidence, what: &str) -> MessageAndFix {
    let side = if evidence.clock_lead.is_positive() {
        "behind"
    } else {
        "ahead of"
    };
    let gap = show_duration(evidence.clock_lead.unsigned_abs());
    let message = format!(
        "{what} is good by this machine's clock, but not by the apiserver's, which says {} and is \
         {gap} {side} ours",
        evidence.now
    );
    MessageAndFix {
        message,
        fix: Fix::CompareClocks,
    }
}

impl ServedCertificate<'_> {
    /// What lies behind its failure to verify with `cause`.
    pub fn underlying_cause(&self, cause: Cause) -> Option<UnderlyingCause> {
        if let Some(why) = self.other_server() {
            Some(UnderlyingCause::Fault(Fault::WrongServer, why))
        } else if let Some(why) = self.wrong_clock(cause) {
            Some(UnderlyingCause::Fault(Fault::ClockSkew, why))
        } else if let Some(why) = self.stale() {
            Some(UnderlyingCause::Fault(Fault::StaleCertificate, why))
        } else {
            self.secret_fails_too(cause).map(UnderlyingCause::Detail)
        }
    }

    /// For a certificate that still verifies: whether a later one is waiting in its Secret.
    pub fn unloaded_renewal(&self) -> Option<MessageAndFix> {
        if self.in_secret?.identity.expires <= self.served.expires {
            return None;
        }
        self.stale()
    }

    fn verifies(&self, chain: &[&[u8]], at: Timestamp) -> bool {
        self.roots.verify_server(chain, self.host, at).is_ok()
    }

    fn is_the_one_in_the_secret(&self) -> bool {
        let is_served = |stored: &SecretCertificate| {
            self.served.chain().first() == Some(&stored.identity.leaf())
        };
        self.in_secret.is_some_and(is_served)
    }

    fn other_server(&self) -> Option<MessageAndFix> {
        if self.served.is_for(self.host) {
            return None;
        }
        let (names, chain) = (self.served.names(), self.served.chain());
        let verifies_as = |name: &String| {
            self.roots
                .verify_server(&chain, name, self.evidence.now)
                .is_ok()
        };
        let is_trusted = names.iter().any(verifies_as);
        if !is_trusted
            && let Some(pod) = self.endpoint.and_then(|endpoint| endpoint.pod)
            && let Some(why) =
                wrong_server::another_programs_pod(self.evidence, self.webhook, &names, pod)
        {
            return Some(why);
        }
        if self.is_the_one_in_the_secret() {
            return None;
        }
        let port = match self.endpoint {
            Some(endpoint) => Some(endpoint.port),
            None => self.webhook.destination().ok().map(|target| target.port),
        };
        let why = wrong_server::identify(self.evidence, self.webhook, &names, port);
        if why.is_some() || is_trusted {
            return why;
        }
        wrong_server::identify_untrusted(self.webhook, &names)
    }

    fn wrong_clock(&self, cause: Cause) -> Option<MessageAndFix> {
        let Evidence {
            now, clock_lead, ..
        } = *self.evidence;
        let chain = self.served.chain();
        if clock_lead.abs() > CLOCK_TOLERANCE && self.verifies(&chain, now + clock_lead) {
            return Some(clock_skew(self.evidence, "its certificate"));
        }
        if cause != Cause::CertNotYetValid || !self.verifies(&chain, now + ISSUER_LEAD) {
            return None;
        }
        let message = format!(
            "its certificate has not started by the apiserver's clock, which says {now}, so the \
             clock of whatever issued it was ahead"
        );
        Some(MessageAndFix {
            message,
            fix: Fix::SyncIssuerClock,
        })
    }

    /// Whether the Secret holds a good certificate, and the process serves another.
    fn stale(&self) -> Option<MessageAndFix> {
        let SecretCertificate { secret, identity } = self.in_secret?;
        if self.is_the_one_in_the_secret() || !self.verifies(&identity.chain(), self.evidence.now) {
            return None;
        }
        let message = format!(
            "the Secret {secret} holds a good certificate, until {}, but the process still serves \
             another, which ends at {}",
            identity.expires, self.served.expires
        );
        let workload = self
            .endpoint
            .and_then(|endpoint| NamespacedWorkload::of_pod(endpoint.pod?));
        Some(MessageAndFix {
            message,
            fix: Fix::ReloadCertificate(workload),
        })
    }

    fn secret_fails_too(&self, cause: Cause) -> Option<MessageAndFix> {
        let SecretCertificate { secret, identity } = self.in_secret?;
        let verdict = self
            .roots
            .verify_server(&identity.chain(), self.host, self.evidence.now);
        Some(match verdict.err()?.cause {
            Cause::CertUnknownAuthority if self.is_the_one_in_the_secret() => MessageAndFix {
                message: format!(
                    "it serves what the Secret {secret} holds, so caBundle is the stale side, and \
                     a restart will not help"
                ),
                fix: Fix::InjectCaOfSecret(secret.clone()),
            },
            Cause::CertExpired if cause == Cause::CertExpired => MessageAndFix {
                message: format!(
                    "the Secret {secret} holds no newer one that is good, so a restart will not \
                     help"
                ),
                fix: Fix::RenewIntoSecret(secret.clone()),
            },
            other => MessageAndFix {
                message: format!(
                    "the certificate in the Secret {secret} fails too, with {other}, so a restart \
                     alone will not help"
                ),
                fix: Fix::ForCause(other),
            },
        })
    }
}
