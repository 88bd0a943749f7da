//! Why a served certificate fails: it is another server's, a clock is wrong, or one side is out of date.

use jiff::{SignedDuration, Timestamp};

use super::foreign;
use super::handshakes::Stored;
use super::pods::restart_command;
use super::survey::{Replica, Survey};
use crate::record::Cause;
use crate::record::finding_code::Fault;
use crate::tls::{Bundle, Served};
use crate::util::units::show_duration;
use crate::webhooks::Registration;

pub const EXPIRING: SignedDuration = SignedDuration::from_hours(14 * 24);
/// The apiserver's clock is read to the second, over a network.
pub const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(3);
/// A certificate that starts within this was not meant for later: a wrong time zone is as far off.
const ISSUER_LEAD: SignedDuration = SignedDuration::from_hours(25);

/// What lies behind a failure. With a `root` it is a finding of its own, and otherwise a note.
pub struct Explanation {
    pub root: Option<Fault>,
    pub message: String,
    pub fix: String,
}

/// One server's certificate, and all that it is held against.
pub struct Evidence<'a> {
    pub survey: &'a Survey,
    pub webhook: &'a Registration,
    pub bundle: &'a Bundle,
    pub host: &'a str,
    pub served: &'a Served,
    pub replica: Option<&'a Replica<'a>>,
    pub stored: Option<&'a Stored>,
}

impl Explanation {
    pub fn new(root: Option<Fault>, (message, fix): (String, String)) -> Self {
        Self { root, message, fix }
    }
}

pub fn clock_skew(survey: &Survey, what: &str) -> (String, String) {
    let side = if survey.clock_lead.is_positive() {
        "behind"
    } else {
        "ahead of"
    };
    let gap = show_duration(survey.clock_lead.unsigned_abs());
    (
        format!("{what} is good by this machine's clock, but not by the apiserver's, which says {} and is {gap} {side} ours", survey.now),
        "see which clock is wrong, and mend its time sync; issue a new certificate only if the apiserver's is right".into(),
    )
}

impl Evidence<'_> {
    fn passes(&self, chain: &[&[u8]], at: Timestamp) -> bool {
        self.bundle.verify_server(chain, self.host, at).is_ok()
    }

    fn serves_the_stored_one(&self) -> bool {
        self.stored
            .is_some_and(|stored| self.served.chain().first() == Some(&stored.identity.leaf()))
    }

    pub fn explain(&self, cause: Cause) -> Option<Explanation> {
        let stranger = self
            .stranger()
            .map(|found| Explanation::new(Some(Fault::WrongServer), found));
        let skew = || Some(Explanation::new(Some(Fault::ClockSkew), self.skew(cause)?));
        stranger
            .or_else(skew)
            .or_else(|| self.stale())
            .or_else(|| self.shared_with_secret(cause))
    }

    fn stranger(&self) -> Option<(String, String)> {
        if self.served.is_for(self.host) || self.serves_the_stored_one() {
            return None;
        }
        let (names, chain) = (self.served.names(), self.served.chain());
        let port = self.replica.map(|replica| replica.port).or(self
            .webhook
            .destination()
            .ok()
            .map(|target| target.port));
        let is_trusted = names.iter().any(|name| {
            self.bundle
                .verify_server(&chain, name, self.survey.now)
                .is_ok()
        });
        foreign::whose(self.survey, self.webhook, &names, port)
            .or_else(|| foreign::whose_if_untrusted(self.webhook, &names).filter(|_| !is_trusted))
    }

    fn skew(&self, cause: Cause) -> Option<(String, String)> {
        let (survey, chain) = (self.survey, self.served.chain());
        let clocks_differ = survey.clock_lead.abs() > CLOCK_TOLERANCE;
        if clocks_differ && self.passes(&chain, survey.now + survey.clock_lead) {
            return Some(clock_skew(survey, "its certificate"));
        }
        (cause == Cause::CertNotYetValid && self.passes(&chain, survey.now + ISSUER_LEAD)).then(|| {
            (
                format!("its certificate has not started by the apiserver's clock, which says {}, so the clock of whatever issued it was ahead", survey.now),
                "mend the time sync of the node that issued it; calls pass once it starts".into(),
            )
        })
    }

    /// The Secret holds a better certificate than the process serves.
    pub fn stale(&self) -> Option<Explanation> {
        let Stored { secret, identity } = self.stored.filter(|_| !self.serves_the_stored_one())?;
        let restart = self
            .replica
            .and_then(|replica| replica.pod)
            .and_then(restart_command);
        let message = format!(
            "the Secret {secret} holds a good certificate, until {}, but the process still serves another, which ends at {}",
            identity.expires, self.served.expires
        );
        let fix = format!(
            "restart it, and have it reload its certificate; nothing needs issuing{}",
            restart
                .map(|command| format!(": {command}"))
                .unwrap_or_default()
        );
        self.passes(&identity.chain(), self.survey.now)
            .then(|| Explanation::new(Some(Fault::StaleCertificate), (message, fix)))
    }

    /// The Secret's certificate fails too.
    fn shared_with_secret(&self, cause: Cause) -> Option<Explanation> {
        let Stored { secret, identity } = self.stored?;
        let failure = self
            .bundle
            .verify_server(&identity.chain(), self.host, self.survey.now)
            .err()?;
        let found = match failure.cause {
            Cause::CertUnknownAuthority if self.serves_the_stored_one() => (
                format!(
                    "it serves what the Secret {secret} holds, so caBundle is the stale side, and a restart will not help"
                ),
                format!(
                    "put the CA that signed the Secret {secret} in caBundle, by running whatever injects it"
                ),
            ),
            Cause::CertExpired if cause == Cause::CertExpired => (
                format!(
                    "the Secret {secret} holds no newer one that is good, so a restart will not help"
                ),
                format!(
                    "issue a new certificate into the Secret {secret}, and add something that renews it"
                ),
            ),
            other => (
                format!(
                    "the certificate in the Secret {secret} fails too, with {other}, so a restart alone will not help"
                ),
                other.next_step().into(),
            ),
        };
        Some(Explanation::new(None, found))
    }
}
