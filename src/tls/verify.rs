//! Chain building as in Go's `x509.Verify`. It differs from the web's rules: a leaf may be a CA
//! or be in the bundle itself, and the bundle's own certificates must be valid too.

use std::sync::Arc;

use anyhow::{Result, bail};
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::{CertificateError, OtherError};

use super::certificate::{Certificate, KeyPurpose};
use super::{names, pem, signature};
use crate::record::{Cause, Failure};
use crate::util::text::some_of;

/// The most signatures that are checked in the search for a chain, as in Go.
const MAX_SIGNATURE_CHECKS: usize = 100;

/// Why the apiserver can load no root from a `caBundle` that is not empty. It then dials nothing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InvalidCaBundle {
    /// Only a manifest can hold this, since the apiserver refuses to store it.
    #[error("it is not base64, as when a placeholder has not been filled in")]
    NotBase64,
    /// It holds certificates, but laid out so that Go does not find them.
    #[error(
        "Go finds a block only if -----BEGIN CERTIFICATE----- is alone on its line, with no \
         indentation or BOM, and likewise its END"
    )]
    MisplacedMarkers,
    /// It holds no certificate, for the reason given.
    #[error("{0}")]
    NoCertificate(String),
}

/// The certificates that a verifier trusts: those of a `caBundle` or a file, or the system's roots.
#[derive(Debug)]
pub struct TrustRoots {
    /// Each with its raw subject, so that only likely issuers are parsed again.
    roots: Vec<(CertificateDer<'static>, Vec<u8>)>,
    is_system: bool,
}

impl TrustRoots {
    /// Reads a file that the user named, in any encoding and with any indentation. For a webhook's
    /// own roots, use `Registration::trust_roots`.
    pub fn from_pem(bytes: &[u8]) -> Result<Self> {
        let bundle = Self::of(pem::bundle(bytes)?, false);
        if bundle.roots.is_empty() {
            bail!(
                "none of its CERTIFICATE blocks is a certificate that Go can parse; check it \
                 with `openssl x509 -text`"
            );
        }
        Ok(bundle)
    }

    /// Reads a decoded `caBundle` as Go does, which is stricter than `from_pem`.
    pub fn from_ca_bundle(bytes: &[u8]) -> Result<Self, InvalidCaBundle> {
        let roots = Self::of(pem::certificates_as_go(bytes), false);
        if !roots.roots.is_empty() {
            return Ok(roots);
        }
        // Go says only that it found nothing. The lenient reader can say why.
        match Self::from_pem(bytes) {
            Ok(_) => Err(InvalidCaBundle::MisplacedMarkers),
            Err(reason) => Err(InvalidCaBundle::NoCertificate(reason.to_string())),
        }
    }

    /// Whether these are the system's roots, because no bundle was given.
    pub fn is_system(&self) -> bool {
        self.is_system
    }

    pub fn to_pem(&self) -> String {
        self.roots
            .iter()
            .map(|(der, _)| pem::encode_certificate(der))
            .collect()
    }

    pub fn from_der(certificates: Vec<Vec<u8>>) -> Self {
        Self::of(certificates.into_iter().map(Into::into).collect(), false)
    }

    /// These roots and one more certificate.
    pub(super) fn with(&self, certificate: &[u8]) -> Self {
        let mut bundle = Self::of(vec![certificate.to_vec().into()], self.is_system);
        bundle.roots.extend_from_slice(&self.roots);
        bundle
    }

    pub fn system() -> Self {
        Self::of(rustls_native_certs::load_native_certs().certs, true)
    }

    /// Leaves out the certificates that Go cannot parse, as Go does.
    fn of(certificates: Vec<CertificateDer<'static>>, is_system: bool) -> Self {
        let subject = |der: &[u8]| {
            Certificate::parse(der)
                .ok()
                .map(|root| root.x509.subject().as_raw().to_vec())
        };
        let roots = certificates
            .into_iter()
            .filter_map(|der| subject(&der).map(|subject| (der, subject)));
        Self {
            roots: roots.collect(),
            is_system,
        }
    }

    fn parsed(&self) -> impl Iterator<Item = Certificate<'_>> {
        self.roots
            .iter()
            .filter_map(|(der, _)| Certificate::parse(der).ok())
    }

    /// When the last of the certificates expires. `None` for the system's roots.
    pub fn expires(&self) -> Option<Timestamp> {
        if self.is_system {
            return None;
        }
        self.parsed().map(|root| root.not_after()).max()
    }

    /// Whether every CA should have been renewed by this time.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        !self.is_system && self.parsed().all(|root| root.overdue_from() <= now)
    }

    pub fn verify_server(
        &self,
        chain: &[&[u8]],
        host: &str,
        now: Timestamp,
    ) -> Result<(), Failure> {
        self.verify(chain, KeyPurpose::Server, Some(host), now)
    }

    pub fn verify_client(&self, chain: &[&[u8]], now: Timestamp) -> Result<(), Failure> {
        self.verify(chain, KeyPurpose::Client, None, now)
    }

    fn verify(
        &self,
        chain: &[&[u8]],
        usage: KeyPurpose,
        host: Option<&str>,
        now: Timestamp,
    ) -> Result<(), Failure> {
        let presented = chain
            .iter()
            .map(|der| Certificate::parse(der))
            .collect::<Result<Vec<_>, _>>()?;
        let Some((leaf, intermediates)) = presented.split_first() else {
            return Err(Cause::CertInvalid.because("no certificate was presented"));
        };
        leaf.check_critical_extensions()?;
        leaf.check_dates("the certificate", now)?;
        if let Some(host) = host {
            names::check_host(leaf, host)?;
        }
        let is_root_itself = self.roots.iter().any(|(der, _)| der.as_ref() == leaf.der);
        if !is_root_itself {
            let is_named = |subject: &[u8]| {
                presented
                    .iter()
                    .any(|child| child.x509.issuer().as_raw() == subject)
            };
            let roots = self.roots.iter().filter(|(_, subject)| is_named(subject));
            let roots: Vec<_> = roots
                .filter_map(|(der, _)| Certificate::parse(der).ok())
                .collect();
            let mut search = ChainSearch {
                bundle: self,
                roots: &roots,
                intermediates,
                usage,
                now,
                checks: 0,
            };
            search.extend(&mut vec![leaf])?;
            leaf.check_needs_no_policy()?;
        }
        leaf.check_usage(usage)?;
        signature::check_key(leaf)
    }

    /// The failure for a certificate whose issuer is neither a root nor an intermediate.
    fn unknown_authority(&self, child: &Certificate<'_>) -> Failure {
        let origin = if child.has_issuer_name_of(child) {
            format!(
                "the certificate chain ends at the self-signed {}",
                child.subject()
            )
        } else {
            format!(
                "the certificate {} was issued by {}",
                child.subject(),
                child.issuer()
            )
        };
        Cause::CertUnknownAuthority.because(if self.is_system {
            format!(
                "{origin}, which is not among the system's {} roots, and no CA bundle was given",
                self.roots.len()
            )
        } else {
            let subjects: Vec<_> = self.parsed().map(|root| root.subject()).collect();
            format!(
                "{origin}, but the CA bundle holds only {}",
                some_of(&subjects, 4)
            )
        })
    }
}

/// The search for a path from a leaf to a root, as in Go's `buildChains`.
struct ChainSearch<'a> {
    bundle: &'a TrustRoots,
    roots: &'a [Certificate<'a>],
    intermediates: &'a [Certificate<'a>],
    usage: KeyPurpose,
    now: Timestamp,
    checks: usize,
}

impl<'a> ChainSearch<'a> {
    /// Tries every issuer of the path's last certificate, depth first.
    fn extend(&mut self, path: &mut Vec<&'a Certificate<'a>>) -> Result<(), Failure> {
        let child = path[path.len() - 1];
        let roots = self.roots.iter().map(|root| (root, true));
        let mut best: Option<Failure> = None;
        for (issuer, is_root) in roots.chain(self.intermediates.iter().map(|other| (other, false)))
        {
            if !child.has_issuer_name_of(issuer)
                || path
                    .iter()
                    .any(|earlier| is_same_subject_and_key(earlier, issuer))
            {
                continue;
            }
            self.checks += 1;
            if self.checks > MAX_SIGNATURE_CHECKS {
                return Err(child.invalid_because("has too many possible issuers"));
            }
            let mut result = self.check_link(path, issuer, is_root);
            if result.is_ok() && !is_root {
                path.push(issuer);
                result = self.extend(path);
                path.pop();
            }
            match result {
                Ok(()) => return Ok(()),
                // The fault of an issuer that signed says more than that of one that did not.
                Err(failure) if best.is_none() || failure.cause != Cause::CertUnknownAuthority => {
                    best = Some(failure)
                }
                Err(_) => {}
            }
        }
        Err(best.unwrap_or_else(|| self.bundle.unknown_authority(child)))
    }

    /// Checks that `issuer` signed the path's last certificate, and was allowed to.
    fn check_link(
        &self,
        path: &[&Certificate<'_>],
        issuer: &Certificate<'_>,
        is_root: bool,
    ) -> Result<(), Failure> {
        signature::check_signed_by(path[path.len() - 1], issuer)?;
        issuer.check_is_ca(is_root, path.len() - 1)?;
        issuer.check_critical_extensions()?;
        issuer.check_dates(
            if is_root {
                "the bundle's CA"
            } else {
                "the intermediate CA"
            },
            self.now,
        )?;
        issuer.check_usage(self.usage)?;
        if !is_root {
            issuer.check_needs_no_policy()?;
        }
        path.iter()
            .try_for_each(|below| names::check_constraints(issuer, below))
    }
}

/// Go's test for a certificate that is in the path already, which prevents loops.
fn is_same_subject_and_key(a: &Certificate<'_>, b: &Certificate<'_>) -> bool {
    a.x509.subject().as_raw() == b.x509.subject().as_raw()
        && a.x509.public_key().raw == b.x509.public_key().raw
        && a.alternative_names() == b.alternative_names()
}

/// Wraps our failure in rustls's error, which also makes it send `bad_certificate` as Go does.
pub fn into_rustls(failure: Failure) -> rustls::Error {
    CertificateError::Other(OtherError(Arc::new(failure))).into()
}

/// The failure that [`into_rustls`] wrapped, if this is one.
pub fn out_of_rustls(error: &rustls::Error) -> Option<&Failure> {
    match error {
        rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(inner))) => {
            inner.downcast_ref()
        }
        _ => None,
    }
}

pub fn whole_chain<'a>(
    leaf: &'a CertificateDer<'_>,
    rest: &'a [CertificateDer<'_>],
) -> Vec<&'a [u8]> {
    std::iter::once(leaf)
        .chain(rest)
        .map(AsRef::as_ref)
        .collect()
}
