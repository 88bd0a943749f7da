//! A throwaway CA and a serving certificate under it.

use anyhow::{Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::ServerName;
use time::{Duration, OffsetDateTime};

use super::TlsIdentity;

/// A new CA, a serving certificate that it signed, and that certificate's key, all in PEM. The CA's
/// key is not kept, so it can never sign anything else.
pub struct GeneratedCertificates {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl GeneratedCertificates {
    pub fn for_names(names: &[String]) -> Result<Self> {
        for name in names {
            let host = name.strip_prefix("*.").unwrap_or(name);
            ensure!(
                ServerName::try_from(host).is_ok(),
                "{name:?} is not a host name or an IP address; give one such as NAME.NAMESPACE.svc"
            );
        }
        let params = |common_name: &str, names: &[String]| -> Result<CertificateParams> {
            let mut params = CertificateParams::new(names)?;
            params
                .distinguished_name
                .push(DnType::CommonName, common_name);
            // Backdated for clocks that differ. The pair lasts as long as the process does.
            params.not_before = OffsetDateTime::now_utc() - Duration::hours(1);
            params.not_after = OffsetDateTime::now_utc() + Duration::days(3650);
            Ok(params)
        };
        let mut ca = params(&format!("webhook-tap CA {:08x}", fastrand::u32(..)), &[])?;
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let ca = CertifiedIssuer::self_signed(
            ca,
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
        )?;

        let mut leaf = params("webhook-tap", names)?;
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok(Self {
            certificate: leaf.signed_by(&key, &ca)?.pem(),
            ca: ca.pem(),
            key: key.serialize_pem(),
        })
    }

    pub fn identity(&self) -> Result<TlsIdentity> {
        TlsIdentity::from_pem(
            ("the generated certificate", self.certificate.as_bytes()),
            ("its key", self.key.as_bytes()),
        )
    }
}
