//! Finding, among many keys, a certificate that passes wherever the webhook's own does.
//!
//! No file's name is looked at. The certificate that the webhook serves shows which key is right.

use std::sync::Arc;

use anyhow::{Context, Result};
use rcgen::{
    CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SigningKey;
use x509_parser::prelude::{GeneralName, ParsedExtension};

use super::certificate::Certificate;
use super::{ServedChain, TlsIdentity, names, pem, provider, signature};

/// The private keys and certificates found in some files or Secrets.
#[derive(Default)]
pub struct Keyring {
    keys: Vec<PrivateKey>,
    certificates: Vec<CertificateDer<'static>>,
}

struct PrivateKey {
    der: PrivateKeyDer<'static>,
    signer: Arc<dyn SigningKey>,
}

/// What a keyring has for a certificate, from the closest match to the furthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyMatch {
    /// The key of that very certificate.
    OwnKey,
    /// Another certificate for its names from the same CA, with its key. A webhook that does not
    /// reload its certificate still serves the one before it.
    Renewal,
    /// The key of the CA that signed it.
    CaKey,
}

impl Keyring {
    /// Takes the PEM blocks of one file or entry. Anything else in it is passed over.
    pub fn add(&mut self, content: &[u8]) {
        if let Ok(der) = pem::private_key(content)
            && let Ok(signer) = provider().key_provider.load_private_key(der.clone_key())
        {
            self.keys.push(PrivateKey { der, signer });
        }
        self.certificates
            .extend(pem::bundle(content).unwrap_or_default());
    }

    /// How many usable private keys it holds.
    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// A certificate and key to serve in place of `served`, or `None` if the keyring has none.
    pub fn stand_in_for(&self, served: &ServedChain) -> Result<Option<(KeyMatch, TlsIdentity)>> {
        let mut chain: Vec<_> = served
            .chain()
            .into_iter()
            .map(|der| CertificateDer::from(der.to_vec()))
            .collect();
        let leaf_der = chain
            .first()
            .context("the webhook presents no certificate")?
            .clone();
        let leaf = Certificate::parse(&leaf_der)?;
        let pairs = || {
            let parsed = self
                .certificates
                .iter()
                .filter_map(|der| Certificate::parse(der).ok());
            parsed.filter_map(|certificate| Some((self.key_of(&certificate)?, certificate)))
        };
        let mut issuer = None;
        let (found, signer) = if let Some(key) = self.key_of(&leaf) {
            (KeyMatch::OwnKey, key.signer.clone())
        } else if let Some((key, renewal)) = pairs().find(|(_, other)| can_replace(other, &leaf)) {
            chain[0] = renewal.der.to_vec().into();
            (KeyMatch::Renewal, key.signer.clone())
        } else if let Some((key, ca)) = pairs().find(|(_, ca)| has_signed(ca, &leaf)) {
            let (certificate, signer) = issue_like(&leaf, &ca, key).with_context(|| {
                format!("cannot issue a certificate from the CA {}", ca.subject())
            })?;
            chain[0] = certificate;
            issuer = Some(ca.der.to_vec());
            (KeyMatch::CaKey, signer)
        } else {
            return Ok(None);
        };
        let mut identity = TlsIdentity::of_chain(chain, signer)?;
        identity.issued_from = issuer;
        Ok(Some((found, identity)))
    }

    fn key_of(&self, certificate: &Certificate<'_>) -> Option<&PrivateKey> {
        let public = certificate.x509.public_key().raw;
        self.keys
            .iter()
            .find(|key| key.signer.public_key().as_deref() == Some(public))
    }
}

impl TlsIdentity {
    /// Whether this certificate passes wherever the served one does, for as long as it lasts.
    pub fn can_stand_in_for(&self, served: &ServedChain) -> bool {
        let chain = served.chain();
        let (Ok(ours), Some(Ok(theirs))) = (
            Certificate::parse(self.leaf()),
            chain.first().map(|der| Certificate::parse(der)),
        ) else {
            return false;
        };
        let ca = self
            .issued_from
            .as_deref()
            .and_then(|der| Certificate::parse(der).ok());
        let is_from_our_ca =
            ca.is_some_and(|ca| has_signed(&ca, &theirs)) && covers(&ours, &theirs);
        ours.der == theirs.der || is_from_our_ca || can_replace(&ours, &theirs)
    }
}

/// Whether `other` is from the same CA as `leaf`, valid now, and for all its names. The CA is known
/// by its key's identifier, since a CA that is made anew usually keeps its name.
fn can_replace(other: &Certificate<'_>, leaf: &Certificate<'_>) -> bool {
    other.x509.issuer().as_raw() == leaf.x509.issuer().as_raw()
        && authority_key(leaf).is_some()
        && authority_key(other) == authority_key(leaf)
        && !other.x509.is_ca()
        && covers(other, leaf)
}

fn covers(other: &Certificate<'_>, leaf: &Certificate<'_>) -> bool {
    let other_names = names::listed(other);
    other.x509.validity().is_valid()
        && names::listed(leaf)
            .iter()
            .all(|name| other_names.contains(name))
}

fn authority_key<'a>(certificate: &'a Certificate<'_>) -> Option<&'a [u8]> {
    let mut extensions = certificate.x509.extensions().iter();
    extensions.find_map(|extension| match extension.parsed_extension() {
        ParsedExtension::AuthorityKeyIdentifier(found) => Some(found.key_identifier.as_ref()?.0),
        _ => None,
    })
}

fn has_signed(ca: &Certificate<'_>, leaf: &Certificate<'_>) -> bool {
    leaf.has_issuer_name_of(ca) && signature::check_signed_by(leaf, ca).is_ok()
}

/// A new serving certificate with the host names, addresses and dates of `leaf`. It leaves out any
/// other identity, such as a SPIFFE URI, and is good for serving alone.
fn issue_like(
    leaf: &Certificate<'_>,
    ca: &Certificate<'_>,
    ca_key: &PrivateKey,
) -> Result<(CertificateDer<'static>, Arc<dyn SigningKey>)> {
    let mut params = CertificateParams::default();
    for name in leaf.alternative_names() {
        let address = |bytes: &[u8]| match <[u8; 4]>::try_from(bytes) {
            Ok(v4) => Some(std::net::IpAddr::from(v4)),
            Err(_) => <[u8; 16]>::try_from(bytes).ok().map(Into::into),
        };
        params.subject_alt_names.extend(match name {
            GeneralName::DNSName(host) => Some(rcgen::SanType::DnsName((*host).try_into()?)),
            GeneralName::IPAddress(bytes) => address(bytes).map(rcgen::SanType::IpAddress),
            _ => None,
        });
    }
    params
        .distinguished_name
        .push(DnType::CommonName, "webhook-tap");
    params.not_before = leaf.x509.validity().not_before.to_datetime();
    params.not_after = leaf.x509.validity().not_after.to_datetime();
    params.is_ca = IsCa::ExplicitNoCa;
    params.use_authority_key_identifier_extension = authority_key(leaf).is_some();
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];

    let issuer = Issuer::from_ca_cert_der(&ca.der.into(), KeyPair::try_from(&ca_key.der)?)?;
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let issued = params.signed_by(&key, &issuer)?.der().clone();
    // rcgen writes the CA's name anew, and Go compares it byte for byte.
    anyhow::ensure!(
        has_signed(ca, &Certificate::parse(&issued)?),
        "its name has a form that cannot be written again"
    );
    let der = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    Ok((issued, provider().key_provider.load_private_key(der)?))
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertifiedIssuer};

    use super::*;
    use crate::tls::TrustRoots;

    const HOST: &str = "hook.hooks.svc";

    fn new_ca(algorithm: &'static rcgen::SignatureAlgorithm) -> CertifiedIssuer<'static, KeyPair> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "always the same name");
        CertifiedIssuer::self_signed(params, KeyPair::generate_for(algorithm).unwrap()).unwrap()
    }

    /// What a webhook would serve, and its certificate and key as one PEM file.
    fn new_leaf(ca: &CertifiedIssuer<'_, KeyPair>, host: &str) -> (ServedChain, String) {
        let mut params = CertificateParams::new([host.to_owned(), "10.0.0.1".into()]).unwrap();
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().unwrap();
        let leaf = params.signed_by(&key, ca).unwrap();
        (
            ServedChain::of(vec![leaf.der().to_vec()]).unwrap(),
            leaf.pem() + &key.serialize_pem(),
        )
    }

    fn stand_in(files: &[&str], served: &ServedChain) -> Option<(KeyMatch, TlsIdentity)> {
        let mut keyring = Keyring::default();
        files.iter().for_each(|file| keyring.add(file.as_bytes()));
        keyring.stand_in_for(served).unwrap()
    }

    #[test]
    fn each_kind_of_match_passes_where_the_webhook_does() {
        for algorithm in [
            &rcgen::PKCS_ECDSA_P384_SHA384,
            &rcgen::PKCS_RSA_SHA256,
            &rcgen::PKCS_ED25519,
        ] {
            let ca = new_ca(algorithm);
            let (ca_certificate, ca_key) = (ca.pem(), ca.key().serialize_pem());
            let (served, own) = new_leaf(&ca, HOST);
            let (_, renewal) = new_leaf(&ca, HOST);
            let all = ["a password", &ca_certificate, &ca_key, &renewal, &own];
            for (count, expected) in [
                (5, KeyMatch::OwnKey),
                (4, KeyMatch::Renewal),
                (3, KeyMatch::CaKey),
            ] {
                let (found, identity) = stand_in(&all[..count], &served).unwrap();
                assert_eq!(found, expected);
                let roots = TrustRoots::from_pem(ca_certificate.as_bytes()).unwrap();
                identity.verify(&roots, HOST).unwrap();
                identity.verify(&roots, "10.0.0.1").unwrap();
                assert!(identity.can_stand_in_for(&served));
            }
        }
    }

    #[test]
    fn another_name_or_another_ca_of_the_same_name_is_no_match() {
        let [ca, other_ca] = [&rcgen::PKCS_ECDSA_P256_SHA256; 2].map(new_ca);
        let (served, own) = new_leaf(&ca, HOST);
        let (rotated, from_other_ca) = new_leaf(&other_ca, HOST);
        let (_, for_other_host) = new_leaf(&ca, "metrics.hooks.svc");
        let other_ca = other_ca.pem() + &other_ca.key().serialize_pem();
        assert!(
            stand_in(
                &[&from_other_ca, &for_other_host, &other_ca, &ca.pem()],
                &served
            )
            .is_none()
        );
        let (_, identity) = stand_in(&[&own], &served).unwrap();
        assert!(!identity.can_stand_in_for(&rotated));
    }
}
