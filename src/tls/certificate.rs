//! One certificate, read with the strictness of Go's `x509.ParseCertificate`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use jiff::Timestamp;
use x509_parser::prelude::{
    FromDer, GeneralName, ParsedExtension, X509Certificate, X509Extension, X509Version,
};

use super::names;
use crate::record::{Cause, Failure, Version};
use crate::util::text::capped;
use crate::util::units::show_duration;

static ACCEPTS_NEGATIVE_SERIALS: AtomicBool = AtomicBool::new(false);

/// From now on this process reads certificates as that apiserver does. One whose version is not
/// known may be an old one, and what works with it must work with us.
pub fn follow_apiserver(version: Option<Version>) {
    let is_lenient = version.is_none_or(|version| version < Version::REFUSES_NEGATIVE_SERIALS);
    ACCEPTS_NEGATIVE_SERIALS.store(is_lenient, Relaxed);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    Server,
    Client,
}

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
        if x509
            .raw_serial()
            .first()
            .is_some_and(|byte| byte & 0x80 != 0)
            && !ACCEPTS_NEGATIVE_SERIALS.load(Relaxed)
        {
            return Err(invalid(&format!(
                "its serial number is negative, which Kubernetes refuses from {}",
                Version::REFUSES_NEGATIVE_SERIALS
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
                ParsedExtension::ParseError { .. } if go_reads(&extension.oid.to_id_string()) => {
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

    pub fn subject(&self) -> String {
        format!("{:?}", capped(&self.x509.subject().to_string(), 128))
    }

    pub fn issuer(&self) -> String {
        format!("{:?}", capped(&self.x509.issuer().to_string(), 128))
    }

    pub fn not_after(&self) -> Timestamp {
        Timestamp::from_second(self.x509.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX)
    }

    pub fn alternative_names(&self) -> &[GeneralName<'_>] {
        self.x509
            .subject_alternative_name()
            .ok()
            .flatten()
            .map_or(&[], |names| &names.value.general_names)
    }

    pub fn names_issuer(&self, issuer: &Certificate<'_>) -> bool {
        self.x509.issuer().as_raw() == issuer.x509.subject().as_raw()
    }

    /// `role` says which certificate this is, as in "the CA".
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
        let unhandled = extensions.find(|extension| extension.critical && !go_handles(extension));
        match unhandled {
            Some(extension) => Err(self.invalid(&format!(
                "has the critical extension {}, which Go does not handle",
                extension.oid
            ))),
            None => Ok(()),
        }
    }

    /// Go applies extended key usages to every certificate of a chain, the root too.
    pub fn check_usage(&self, usage: Usage) -> Result<(), Failure> {
        let Ok(Some(listed)) = self.x509.extended_key_usage() else {
            return Ok(());
        };
        match usage {
            _ if listed.value.any => Ok(()),
            Usage::Server if !listed.value.server_auth => {
                Err(self.invalid("has extended key usages without serverAuth"))
            }
            Usage::Client if !listed.value.client_auth => {
                Err(self.invalid("has extended key usages without clientAuth"))
            }
            _ => Ok(()),
        }
    }

    /// `below` is the number of intermediates between this certificate and the leaf.
    pub fn check_may_sign(&self, is_root: bool, below: usize) -> Result<(), Failure> {
        let constraints = self
            .x509
            .basic_constraints()
            .ok()
            .flatten()
            .map(|found| found.value);
        let old_root = is_root && self.x509.version() != X509Version::V3;
        if !constraints.map_or(old_root, |constraints| constraints.ca) {
            return Err(self.invalid("signed a certificate, but is not marked CA:TRUE"));
        }
        if let Ok(Some(usage)) = self.x509.key_usage()
            && usage.value.flags != 0
            && !usage.value.key_cert_sign()
        {
            return Err(self.invalid("signed a certificate, but its key usage lacks keyCertSign"));
        }
        match constraints.and_then(|constraints| constraints.path_len_constraint) {
            Some(limit) if below > limit as usize => Err(self.invalid(&format!(
                "allows {limit} intermediates below it, and has {below}"
            ))),
            _ => Ok(()),
        }
    }

    /// Policy trees are not evaluated here, so a chain that depends on one is refused.
    pub fn check_needs_no_policy(&self) -> Result<(), Failure> {
        if self.x509.extensions().iter().any(needs_policy) {
            Err(our_limit(&format!(
                "the certificate {} has policy constraints",
                self.subject()
            )))
        } else {
            Ok(())
        }
    }

    pub fn invalid(&self, what: &str) -> Failure {
        Cause::CertInvalid.because(format!("the certificate {} {what}", self.subject()))
    }
}

const OUR_LIMIT: &str = "this limit is ours, in webhook-tap, and the apiserver may accept it";

impl Failure {
    pub fn is_our_limit(&self) -> bool {
        self.detail.ends_with(OUR_LIMIT)
    }

    /// Whether an apiserver of this version, if that is known, may accept what we do not.
    pub fn apiserver_may_accept(&self, apiserver: Option<Version>) -> bool {
        let is_older = |first| apiserver.is_none_or(|version| version < Version(1, first));
        self.is_our_limit() || self.refused_from.is_some_and(is_older)
    }
}

pub fn our_limit(what: &str) -> Failure {
    Cause::TlsIncompatible.because(format!("{what}; {OUR_LIMIT}"))
}

/// What we refuse, and Go has come to refuse too.
pub fn refused_from(cause: Cause, what: &str, minor: u32) -> Failure {
    let mut failure = cause.because(format!(
        "{what}, which Kubernetes refuses from 1.{minor} on"
    ));
    failure.refused_from = Some(minor);
    failure
}

fn go_handles(extension: &X509Extension<'_>) -> bool {
    match extension.parsed_extension() {
        ParsedExtension::SubjectAlternativeName(names) => {
            names.general_names.iter().any(names::go_knows)
        }
        ParsedExtension::NameConstraints(constraints) => {
            let permitted = constraints.permitted_subtrees.iter();
            let mut subtrees = permitted.chain(&constraints.excluded_subtrees).flatten();
            subtrees.all(|subtree| names::go_knows(&subtree.base))
        }
        _ => go_reads(&extension.oid.to_id_string()),
    }
}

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

fn go_reads(oid: &str) -> bool {
    let arc = oid
        .strip_prefix("2.5.29.")
        .and_then(|arc| arc.parse::<u8>().ok());
    matches!(arc, Some(14 | 15 | 17 | 19 | 30..=33 | 35..=37 | 54)) || oid == "1.3.6.1.5.5.7.1.1"
}
