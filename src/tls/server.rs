//! The proxy's TLS server.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};

use super::verify::{into_rustls, whole_chain};
use super::{Reloadable, TlsIdentity, TlsVersions, TrustRoots, provider, signature};

/// A server that presents `identity`, or `second` to a caller whose SNI is one of its names. With
/// `client_ca`, callers must present a certificate.
pub fn server_config(
    identity: Reloadable<TlsIdentity>,
    second: Option<TlsIdentity>,
    client_ca: Option<Reloadable<TrustRoots>>,
    versions: TlsVersions<'_>,
) -> Result<Arc<ServerConfig>, Error> {
    let builder =
        ServerConfig::builder_with_provider(provider()).with_protocol_versions(versions)?;
    let builder = match client_ca {
        Some(bundle) => builder.with_client_cert_verifier(Arc::new(bundle)),
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(Arc::new(CertificateBySni { identity, second }));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
    // The apiserver never resumes a session.
    config.send_tls13_tickets = 0;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    Ok(Arc::new(config))
}

/// Chooses the certificate for each ClientHello.
#[derive(Debug)]
struct CertificateBySni {
    identity: Reloadable<TlsIdentity>,
    second: Option<TlsIdentity>,
}

impl ResolvesServerCert for CertificateBySni {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if let Some(second) = &self.second
            && second
                .names
                .iter()
                .any(|name| hello.server_name() == Some(name))
        {
            return Some(second.key.clone());
        }
        Some(self.identity.get().ok()?.key.clone())
    }
}

impl ClientCertVerifier for Reloadable<TrustRoots> {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let bundle = self.get().map_err(Error::General)?;
        bundle
            .verify_client(&whole_chain(leaf, rest), Timestamp::now())
            .map_err(into_rustls)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signature::check_handshake(false, message, signer, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signature::check_handshake(true, message, signer, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signature::SIGNATURE_SCHEMES.to_vec()
    }
}
