//! Signatures on certificates and handshakes. rustls-webpki does the cryptography; this picks
//! the algorithms, and only those that Go accepts.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use rustls::{CertificateError, DigitallySignedStruct, SignatureScheme};
use webpki::RawPublicKeyEntity;
use webpki::aws_lc_rs as algorithms;
use x509_parser::public_key::PublicKey;

use super::certificate::{Certificate, refused_from, unsupported_by_us};
use super::provider;
use crate::record::{Cause, Failure, KubeVersion};

/// The signature schemes that Go offers and that we can verify, in Go's order.
pub const SIGNATURE_SCHEMES: [SignatureScheme; 10] = [
    SignatureScheme::RSA_PSS_SHA256,
    SignatureScheme::ECDSA_NISTP256_SHA256,
    SignatureScheme::ED25519,
    SignatureScheme::RSA_PSS_SHA384,
    SignatureScheme::RSA_PSS_SHA512,
    SignatureScheme::RSA_PKCS1_SHA256,
    SignatureScheme::RSA_PKCS1_SHA384,
    SignatureScheme::RSA_PKCS1_SHA512,
    SignatureScheme::ECDSA_NISTP384_SHA384,
    SignatureScheme::ECDSA_NISTP521_SHA512,
];

/// Whether the signer's key made the signature by any of these algorithms.
fn verifies(
    signer: &Certificate<'_>,
    candidates: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = SubjectPublicKeyInfoDer::from(signer.x509.public_key().raw);
    let key = RawPublicKeyEntity::try_from(&key);
    key.is_ok_and(|key| {
        candidates
            .iter()
            .any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
    })
}

/// The algorithms that a scheme stands for, or none if Go lacks it.
fn of_scheme(scheme: SignatureScheme) -> &'static [&'static dyn SignatureVerificationAlgorithm] {
    let mapping = provider().signature_verification_algorithms.mapping;
    let found = mapping
        .iter()
        .find(|(known, _)| *known == scheme && SIGNATURE_SCHEMES.contains(&scheme));
    found.map_or(&[], |(_, algorithms)| algorithms)
}

/// Checks the issuer's signature on the child.
pub fn check_signed_by(child: &Certificate<'_>, issuer: &Certificate<'_>) -> Result<(), Failure> {
    use SignatureScheme as Scheme;
    let algorithm = &child.x509.signature_algorithm;
    let candidates: &[&dyn SignatureVerificationAlgorithm] =
        match algorithm.algorithm.to_id_string().as_str() {
            "1.2.840.113549.1.1.11" => of_scheme(Scheme::RSA_PKCS1_SHA256),
            "1.2.840.113549.1.1.12" => of_scheme(Scheme::RSA_PKCS1_SHA384),
            "1.2.840.113549.1.1.13" => of_scheme(Scheme::RSA_PKCS1_SHA512),
            "1.2.840.10045.4.3.2" => of_scheme(Scheme::ECDSA_NISTP256_SHA256),
            "1.2.840.10045.4.3.3" => of_scheme(Scheme::ECDSA_NISTP384_SHA384),
            "1.2.840.10045.4.3.4" => of_scheme(Scheme::ECDSA_NISTP521_SHA512),
            "1.3.101.112" => of_scheme(Scheme::ED25519),
            // Like Go, these take only a salt as long as the hash.
            "1.2.840.113549.1.1.10" => &[
                algorithms::RSA_PSS_2048_8192_SHA256_LEGACY_KEY,
                algorithms::RSA_PSS_2048_8192_SHA384_LEGACY_KEY,
                algorithms::RSA_PSS_2048_8192_SHA512_LEGACY_KEY,
            ],
            "1.2.840.113549.1.1.5" | "1.2.840.10045.4.1" => {
                return Err(child.invalid_because("is signed with SHA-1, which Go refuses"));
            }
            other => {
                return Err(child.invalid_because(&format!(
                    "is signed with the algorithm {other}, which Go refuses"
                )));
            }
        };
    check_key(issuer)?;
    if verifies(
        issuer,
        candidates,
        child.x509.tbs_certificate.as_ref(),
        &child.x509.signature_value.data,
    ) {
        return Ok(());
    }
    Err(Cause::CertUnknownAuthority.because(format!(
        "a CA named {} is there, but its key did not sign the certificate: the CA was \
         probably made again under the same name",
        issuer.subject(),
    )))
}

/// Checks that the key is of a type and size that we can verify.
pub fn check_key(certificate: &Certificate<'_>) -> Result<(), Failure> {
    const P224: &str = "1.3.132.0.33";
    let parameters = certificate.x509.public_key().algorithm.parameters.as_ref();
    let curve = parameters.and_then(|parameters| parameters.as_oid().ok());
    if curve.is_some_and(|curve| curve.to_id_string() == P224) {
        return Err(unsupported_by_us(&format!(
            "the certificate {} has a P-224 key",
            certificate.subject()
        )));
    }
    let Ok(PublicKey::RSA(key)) = certificate.x509.public_key().parsed() else {
        return Ok(());
    };
    let modulus: Vec<_> = key.modulus.iter().skip_while(|byte| **byte == 0).collect();
    let leading_zeros = modulus.first().map_or(0, |byte| byte.leading_zeros());
    match modulus.len() * 8 - leading_zeros as usize {
        2048..=8192 => Ok(()),
        bits @ 1024..2048 => Err(unsupported_by_us(&format!(
            "the certificate {} has an RSA key of only {bits} bits",
            certificate.subject()
        ))),
        bits @ ..1024 => {
            let subject = certificate.subject();
            let what = format!("the certificate {subject} has an RSA key of {bits} bits");
            Err(refused_from(Cause::CertInvalid, &what, KubeVersion(1, 33)))
        }
        bits => Err(certificate.invalid_because(&format!("has an RSA key of {bits} bits"))),
    }
}

/// Checks a handshake against the bare key, since webpki refuses to read some certificates that
/// Go accepts.
pub fn check_handshake(
    tls13: bool,
    message: &[u8],
    der: &[u8],
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let certificate = Certificate::parse(der).map_err(|_| CertificateError::BadEncoding)?;
    if tls13 {
        let key = SubjectPublicKeyInfoDer::from(certificate.x509.public_key().raw);
        return rustls::crypto::verify_tls13_signature_with_raw_key(
            message,
            &key,
            signed,
            &provider().signature_verification_algorithms,
        );
    }
    if verifies(
        &certificate,
        of_scheme(signed.scheme),
        message,
        signed.signature(),
    ) {
        Ok(HandshakeSignatureValid::assertion())
    } else {
        Err(CertificateError::BadSignature.into())
    }
}
