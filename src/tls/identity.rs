//! A certificate chain with its private key.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SigningKey};

use super::certificate::{Certificate, unsupported_by_us};
use super::{names, pem, provider, signature};
use crate::record::Failure;

/// A certificate chain and its private key, as a server or a client presents them.
#[derive(Clone, Debug)]
pub struct TlsIdentity {
    pub(super) key: Arc<CertifiedKey>,
    pub expires: Timestamp,
    /// The host names and addresses that the leaf is for.
    pub names: Vec<String>,
    pub issuer: String,
    /// The certificate of the webhook's CA, if we issued this one from it.
    pub(super) issued_from: Option<Vec<u8>>,
}

impl TlsIdentity {
    /// Reads a chain and a key, and warns if the leaf is not valid now. Each comes after the name
    /// that errors call it by, such as `--tls-key tls.key`.
    pub fn from_pem(chain: (&str, &[u8]), key: (&str, &[u8])) -> Result<Self> {
        let identity = Self::from_pem_ignoring_dates(chain, key)?;
        let dates = Certificate::parse(identity.leaf())
            .and_then(|leaf| leaf.check_dates("the certificate", Timestamp::now()));
        if let Err(fault) = dates {
            tracing::warn!(
                "{}: {}; it is used all the same, but peers will refuse it until it is renewed",
                chain.0,
                fault.detail
            );
        }
        Ok(identity)
    }

    /// As `from_pem`, with no warning about its dates.
    pub fn from_pem_ignoring_dates(
        (chain_name, chain): (&str, &[u8]),
        (key_name, key): (&str, &[u8]),
    ) -> Result<Self> {
        let mut chain = pem::chain(chain).with_context(|| chain_name.to_owned())?;
        let key = pem::private_key(key).with_context(|| key_name.to_owned())?;
        let key = provider().key_provider.load_private_key(key).map_err(|_| {
            anyhow!(
                "{key_name}: the key is damaged or of a kind that rustls cannot use; give an \
                 ECDSA or Ed25519 key, or RSA of at least 2048 bits"
            )
        })?;
        let parsed = chain
            .iter()
            .map(|der| Certificate::parse(der))
            .collect::<Result<Vec<_>, _>>();
        let parsed = parsed
            .map_err(|failure| anyhow!("{chain_name}: {}; issue it again", failure.detail))?;
        let public = key.public_key();
        let holds_key = |certificate: &Certificate<'_>| {
            public.as_deref() == Some(certificate.x509.public_key().raw)
        };
        let Some(position) = parsed.iter().position(holds_key) else {
            bail!(
                "{key_name} does not match the certificate {} in {chain_name}; give the key that \
                 it was issued for",
                parsed[0].subject()
            );
        };
        // TLS wants the leaf first, wherever the file has it.
        chain[..=position].rotate_right(1);
        Self::of_chain(chain, key)
    }

    /// `chain` starts with the certificate that `key` belongs to.
    pub(super) fn of_chain(
        chain: Vec<CertificateDer<'static>>,
        key: Arc<dyn SigningKey>,
    ) -> Result<Self> {
        let leaf = Certificate::parse(chain.first().context("the chain is empty")?)?;
        Ok(Self {
            expires: leaf.not_after(),
            names: names::listed(&leaf),
            issuer: leaf.issuer(),
            issued_from: None,
            key: Arc::new(CertifiedKey::new(chain, key)),
        })
    }

    /// Whether the leaf is for this host. With none, any name will do.
    pub fn is_for(&self, host: Option<&str>) -> bool {
        let is_for = |host| {
            Certificate::parse(self.leaf()).is_ok_and(|leaf| names::check_host(&leaf, host).is_ok())
        };
        host.is_none_or(is_for)
    }

    /// Why we cannot serve a pair that another server may be able to. It is `None` for a pair that
    /// we can serve, and for one that is not filled in yet.
    pub fn why_unusable(chain: &[u8], key: &[u8]) -> Option<Failure> {
        let (chain, key) = (pem::chain(chain).ok()?, pem::private_key(key).ok()?);
        let leaf = Certificate::parse(chain.first()?).ok()?;
        if provider().key_provider.load_private_key(key).is_ok() {
            return None;
        }
        let unknown =
            || unsupported_by_us("its key is damaged, or of a kind that rustls cannot sign with");
        Some(signature::check_key(&leaf).err().unwrap_or_else(unknown))
    }

    pub fn leaf(&self) -> &[u8] {
        &self.key.cert[0]
    }

    pub fn chain(&self) -> Vec<&[u8]> {
        self.key.cert.iter().map(AsRef::as_ref).collect()
    }

    /// Verifies the chain as a client that trusts `bundle` and dials `host` would.
    pub fn verify(&self, bundle: &super::TrustRoots, host: &str) -> Result<(), Failure> {
        bundle.verify_server(&self.chain(), host, Timestamp::now())
    }

    /// Checks the leaf's dates and name, which a client does whatever it trusts.
    pub fn check(&self, host: Option<&str>, now: Timestamp) -> Result<(), Failure> {
        let leaf = Certificate::parse(self.leaf())?;
        leaf.check_dates("our certificate", now)?;
        host.map_or(Ok(()), |host| names::check_host(&leaf, host))
    }
}
