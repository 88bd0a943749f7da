//! One certificate, read with the strictness of Go's `x509.ParseCertificate`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use jiff::Timestamp;
use x509_parser::prelude::{
    FromDer, GeneralName, ParsedExtension, X509Certificate, X509Extension, X509Version,
};

use super::names;
use crate::record::{Cause, Failure, KubeVersion, TlsLimit};
use crate::util::text::capped;
use crate::util::units::show_duration;

/// Whether the apiserver that this process stands in for accepts a negative serial number.
static ACCEPTS_NEGATIVE_SERIALS: AtomicBool = AtomicBool::new(false);

/// Makes this process parse certificates as an apiserver of this version does. If the version is
/// not known it may be an old one, and what works with it must work with us.
pub fn follow_apiserver(version: Option<KubeVersion>) {
    let is_lenient = version.is_none_or(|version| version < KubeVersion::REFUSES_NEGATIVE_SERIALS);
    ACCEPTS_NEGATIVE_SERIALS.store(is_lenient, Relaxed);
}

/// The extended key usage that a chain is verified for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyPurpose {
    Server,
    Client,
}

/// An X.509 certificate that Go can parse.
pub struct Certificate<'a> {
    pub der: &'a [u8],
    pub x509: X509Certificate<'a>,
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Result<Self, Failure> {
        let invalid = |why: &str| {
            Cause::CertInvalid.because(format!("Go cannot parse the certificate: {why}"))
        };
        let Ok(([], x509)) = X509Certificate::from_der(der) else {
            return Err(invalid("it is not X.509"));
        };
        let has_negative_serial = x509
            .raw_serial()
            .first()
            .is_some_and(|byte| byte & 0x80 != 0);
        if has_negative_serial && !ACCEPTS_NEGATIVE_SERIALS.load(Relaxed) {
            return Err(invalid(&format!(
                "its serial number is negative, which Kubernetes refuses from {}",
                KubeVersion::REFUSES_NEGATIVE_SERIALS
            )));
        }
        if x509.signature_algorithm != x509.tbs_certificate.signature {
            return Err(invalid("it names two different signature algorithms"));
        }
        if x509.extensions_map().is_err() {
            return Err(invalid("it repeats an extension"));
        }
        for extension in x509.extensions() {
            let problem = match extension.parsed_extension() {
                ParsedExtension::ParseError { .. }
                    if is_parsed_by_go(&extension.oid.to_id_string()) =>
                {
                    "is malformed"
                }
                ParsedExtension::AuthorityKeyIdentifier(_)
                | ParsedExtension::SubjectKeyIdentifier(_)
                | ParsedExtension::AuthorityInfoAccess(_)
                    if extension.critical =>
                {
                    "must not be critical"
                }
                ParsedExtension::SubjectAlternativeName(names)
                    if !names.general_names.iter().all(names::is_well_formed) =>
                {
                    "holds a malformed name"
                }
                _ => continue,
            };
            return Err(invalid(&format!(
                "its extension {} {problem}",
                extension.oid
            )));
        }
        Ok(Self { der, x509 })
    }

    /// The subject, quoted and cut short for a message.
    pub fn subject(&self) -> String {
        format!("{:?}", capped(&self.x509.subject().to_string(), 128))
    }

    /// The issuer, quoted and cut short for a message.
    pub fn issuer(&self) -> String {
        format!("{:?}", capped(&self.x509.issuer().to_string(), 128))
    }

    pub fn not_after(&self) -> Timestamp {
        Timestamp::from_second(self.x509.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX)
    }

    /// From when it should have been renewed: with a tenth of its life left, or 14 days if that is
    /// less. cert-manager renews at a third, and Knative at a seventh.
    pub fn overdue_from(&self) -> Timestamp {
        let validity = self.x509.validity();
        let (start, end) = (
            validity.not_before.timestamp(),
            validity.not_after.timestamp(),
        );
        let margin = ((end - start) / 10).min(14 * 24 * 3600);
        Timestamp::from_second(end - margin).unwrap_or(Timestamp::MAX)
    }

    pub fn alternative_names(&self) -> &[GeneralName<'_>] {
        self.x509
            .subject_alternative_name()
            .ok()
            .flatten()
            .map_or(&[], |names| &names.value.general_names)
    }

    /// Whether this certificate's issuer is the other's subject. The signature is not checked.
    pub fn has_issuer_name_of(&self, issuer: &Certificate<'_>) -> bool {
        self.x509.issuer().as_raw() == issuer.x509.subject().as_raw()
    }

    /// Checks the validity period. `role` says in a message which certificate this is, as in "the
    /// CA".
    pub fn check_dates(&self, role: &str, now: Timestamp) -> Result<(), Failure> {
        let not_before = Timestamp::from_second(self.x509.validity().not_before.timestamp())
            .unwrap_or(Timestamp::MAX);
        let gap = |other: Timestamp| show_duration(now.duration_since(other).unsigned_abs());
        let not_after = self.not_after();
        if now < not_before {
            let (subject, gap) = (self.subject(), gap(not_before));
            return Err(Cause::CertNotYetValid.because(format!(
                "{role} {subject} is not yet valid: it starts at {not_before}, in {gap}"
            )));
        }
        if now > not_after {
            let (subject, gap) = (self.subject(), gap(not_after));
            return Err(Cause::CertExpired.because(format!(
                "{role} {subject} expired at {not_after}, {gap} ago"
            )));
        }
        Ok(())
    }

    pub fn check_critical_extensions(&self) -> Result<(), Failure> {
        let mut extensions = self.x509.extensions().iter();
        let unhandled =
            extensions.find(|extension| extension.critical && !is_handled_by_go(extension));
        match unhandled {
            Some(extension) => Err(self.invalid_because(&format!(
                "has the critical extension {}, which Go does not handle",
                extension.oid
            ))),
            None => Ok(()),
        }
    }

    /// Checks the extended key usages. Go does so for every certificate of a chain, the root too.
    pub fn check_usage(&self, usage: KeyPurpose) -> Result<(), Failure> {
        let Ok(Some(listed)) = self.x509.extended_key_usage() else {
            return Ok(());
        };
        match usage {
            _ if listed.value.any => Ok(()),
            KeyPurpose::Server if !listed.value.server_auth => {
                Err(self.invalid_because("has extended key usages without serverAuth"))
            }
            KeyPurpose::Client if !listed.value.client_auth => {
                Err(self.invalid_because("has extended key usages without clientAuth"))
            }
            _ => Ok(()),
        }
    }

    /// Checks that it may sign certificates. `below` is the number of intermediates between it and
    /// the leaf.
    pub fn check_is_ca(&self, is_root: bool, below: usize) -> Result<(), Failure> {
        let constraints = self
            .x509
            .basic_constraints()
            .ok()
            .flatten()
            .map(|found| found.value);
        let is_v1_root = is_root && self.x509.version() != X509Version::V3;
        if !constraints.map_or(is_v1_root, |constraints| constraints.ca) {
            return Err(self.invalid_because("signed a certificate, but is not marked CA:TRUE"));
        }
        if let Ok(Some(usage)) = self.x509.key_usage()
            && usage.value.flags != 0
            && !usage.value.key_cert_sign()
        {
            return Err(
                self.invalid_because("signed a certificate, but its key usage lacks keyCertSign")
            );
        }
        match constraints.and_then(|constraints| constraints.path_len_constraint) {
            Some(limit) if below > limit as usize => Err(self.invalid_because(&format!(
                "allows {limit} intermediates below it, and has {below}"
            ))),
            _ => Ok(()),
        }
    }

    /// Refuses a certificate that depends on a policy tree, because we do not evaluate those.
    pub fn check_needs_no_policy(&self) -> Result<(), Failure> {
        if self.x509.extensions().iter().any(needs_policy) {
            Err(unsupported_by_us(&format!(
                "the certificate {} has policy constraints",
                self.subject()
            )))
        } else {
            Ok(())
        }
    }

    /// A `cert_invalid` failure. `what` follows "the certificate NAME".
    pub fn invalid_because(&self, what: &str) -> Failure {
        Cause::CertInvalid.because(format!("the certificate {} {what}", self.subject()))
    }
}

impl Failure {
    /// Whether an apiserver of this version, if that is known, may accept what we do not.
    pub fn apiserver_may_accept(&self, apiserver: Option<KubeVersion>) -> bool {
        match self.tls_limit {
            Some(TlsLimit::Ours) => true,
            Some(TlsLimit::RefusedFrom(first)) => apiserver.is_none_or(|version| version < first),
            Some(TlsLimit::NothingShared) | None => false,
        }
    }
}

/// The failure for something that rustls or our verifier lacks, and Go has.
pub fn unsupported_by_us(what: &str) -> Failure {
    let mut failure = Cause::TlsIncompatible.because(format!(
        "{what}; this limit is ours, in webhook-tap, and the apiserver may accept it"
    ));
    failure.tls_limit = Some(TlsLimit::Ours);
    failure
}

/// The failure for something that we refuse, and that apiservers refuse from version `first` on.
pub fn refused_from(cause: Cause, what: &str, first: KubeVersion) -> Failure {
    let mut failure = cause.because(format!("{what}, which Kubernetes refuses from {first} on"));
    failure.tls_limit = Some(TlsLimit::RefusedFrom(first));
    failure
}

/// Whether Go accepts this extension if it is marked critical.
fn is_handled_by_go(extension: &X509Extension<'_>) -> bool {
    match extension.parsed_extension() {
        ParsedExtension::SubjectAlternativeName(names) => {
            names.general_names.iter().any(names::is_type_known_to_go)
        }
        ParsedExtension::NameConstraints(constraints) => {
            let permitted = constraints.permitted_subtrees.iter();
            let mut subtrees = permitted.chain(&constraints.excluded_subtrees).flatten();
            subtrees.all(|subtree| names::is_type_known_to_go(&subtree.base))
        }
        _ => is_parsed_by_go(&extension.oid.to_id_string()),
    }
}

/// Whether Go's verdict on a chain with this extension depends on its policy tree.
fn needs_policy(extension: &X509Extension<'_>) -> bool {
    const ANY_POLICY: &str = "2.5.29.32.0";
    match extension.parsed_extension() {
        ParsedExtension::PolicyConstraints(constraints) => {
            constraints.require_explicit_policy.is_some()
        }
        ParsedExtension::PolicyMappings(all) => all.mappings.iter().any(|mapping| {
            mapping.issuer_domain_policy.to_id_string() == ANY_POLICY
                || mapping.subject_domain_policy.to_id_string() == ANY_POLICY
        }),
        _ => false,
    }
}

/// Whether Go parses the extension, and so refuses a malformed one. These are the key identifiers,
/// usages, names, constraints, CRL distribution points, policies and authority information access.
fn is_parsed_by_go(oid: &str) -> bool {
    let arc = oid
        .strip_prefix("2.5.29.")
        .and_then(|arc| arc.parse::<u8>().ok());
    matches!(arc, Some(14 | 15 | 17 | 19 | 30..=33 | 35..=37 | 54)) || oid == "1.3.6.1.5.5.7.1.1"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whose_limit_it_is_depends_on_the_apiservers_version_and_not_on_the_wording() {
        let dropped = refused_from(Cause::TlsIncompatible, "3DES", KubeVersion(1, 32));
        assert!(dropped.apiserver_may_accept(None));
        assert!(dropped.apiserver_may_accept(Some(KubeVersion(1, 31))));
        assert!(!dropped.apiserver_may_accept(Some(KubeVersion(1, 32))));

        let ours = unsupported_by_us("CBC");
        assert!(ours.apiserver_may_accept(Some(KubeVersion(1, 34))));
        let same_words = Cause::TlsIncompatible.because(ours.detail);
        assert!(!same_words.apiserver_may_accept(None));
    }
}
