//! The TLS client, for webhooks and for the apiserver.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{
    AlertDescription as Alert, ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
};

use super::certificate::Certificate;
use super::verify::{into_rustls, out_of_rustls, whole_chain};
use super::{
    LEGACY_TLS_FEATURES, Reloadable, TlsIdentity, TrustRoots, alert_name, is_about_certificate,
    provider, signature,
};
use crate::record::{Cause, Failure, Note, TlsLimit};

/// The versions of TLS that one side offers.
pub type TlsVersions<'a> = &'a [&'static rustls::SupportedProtocolVersion];

/// What a client does about the server's certificate.
#[derive(Clone, Debug)]
pub enum Verification {
    /// Fail the handshake unless it verifies.
    Enforce(Reloadable<TrustRoots>),
    /// Note a certificate that does not verify, and carry on.
    Report(Reloadable<TrustRoots>),
    /// Note a certificate that is not the one that we serve ourselves, and carry on.
    Compare(Reloadable<TlsIdentity>),
    /// Take any certificate. It is only looked at, or the server is in our own pod.
    Skip,
}

/// A TLS client's settings, from which each connection gets a configuration.
#[derive(Clone, Debug)]
pub struct ClientTls {
    pub server_name: ServerName<'static>,
    pub verification: Verification,
    /// The client certificate.
    pub identity: Option<Reloadable<TlsIdentity>>,
}

/// What the server showed in one handshake. It is that connection's verifier and its source of a
/// client certificate.
#[derive(Debug)]
pub struct ObservedHandshake {
    settings: ClientTls,
    asked_for_certificate: AtomicBool,
    /// The note for the record, with its detail, if a certificate was accepted despite a fault.
    pub finding: OnceLock<(Note, String)>,
    pub served: OnceLock<ServedChain>,
}

/// The certificates that a server presented, the leaf first.
#[derive(Clone, Debug)]
pub struct ServedChain {
    chain: Vec<Vec<u8>>,
    pub expires: Timestamp,
    /// From when its leaf should have been renewed.
    pub overdue_from: Timestamp,
    /// Whether the server asked for a client certificate in that handshake.
    pub wants_client_certificate: bool,
}

impl ServedChain {
    /// The chain, unless it is empty or its leaf does not parse.
    pub fn of(chain: Vec<Vec<u8>>) -> Option<Self> {
        let leaf = Certificate::parse(chain.first()?).ok()?;
        let (expires, overdue_from) = (leaf.not_after(), leaf.overdue_from());
        Some(Self {
            chain,
            expires,
            overdue_from,
            wants_client_certificate: false,
        })
    }

    pub fn chain(&self) -> Vec<&[u8]> {
        self.chain.iter().map(Vec::as_slice).collect()
    }

    fn leaf(&self) -> Option<Certificate<'_>> {
        Certificate::parse(self.chain.first()?).ok()
    }

    /// Whether the leaf is valid for this host name or address.
    pub fn is_for(&self, host: &str) -> bool {
        self.leaf()
            .is_some_and(|leaf| super::names::check_host(&leaf, host).is_ok())
    }

    /// Every name that says whose the leaf is: host names, addresses, URIs and the Common Name.
    pub fn names(&self) -> Vec<String> {
        self.leaf()
            .map(|leaf| super::names::identities(&leaf))
            .unwrap_or_default()
    }
}

impl ClientTls {
    /// A configuration for one connection, and what will be observed of its handshake.
    pub fn begin(&self) -> Result<(Arc<ClientConfig>, Arc<ObservedHandshake>), Error> {
        self.begin_with(rustls::ALL_VERSIONS)
    }

    /// As `begin`, offering only these versions of TLS.
    pub fn begin_with(
        &self,
        versions: TlsVersions<'_>,
    ) -> Result<(Arc<ClientConfig>, Arc<ObservedHandshake>), Error> {
        let handshake = Arc::new(ObservedHandshake {
            settings: self.clone(),
            asked_for_certificate: AtomicBool::new(false),
            finding: OnceLock::new(),
            served: OnceLock::new(),
        });
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(versions)?
            .dangerous()
            .with_custom_certificate_verifier(handshake.clone())
            .with_client_cert_resolver(handshake.clone());
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        config.resumption = Resumption::disabled();
        Ok((Arc::new(config), handshake))
    }
}

impl ObservedHandshake {
    /// What the server presented and asked for, once the handshake is over.
    pub fn outcome(&self) -> Option<ServedChain> {
        let mut served = self.served.get()?.clone();
        served.wants_client_certificate = self.asked_for_certificate.load(Ordering::Relaxed);
        Some(served)
    }

    /// The failure to report if the webhook asked for a client certificate and then gave up.
    pub fn client_certificate_refused(&self, how: &str) -> Option<Failure> {
        if !self.asked_for_certificate.load(Ordering::Relaxed) {
            return None;
        }
        let ours = if self.settings.identity.is_some() {
            "got ours"
        } else {
            "got none"
        };
        let detail = format!("the webhook asked for a client certificate, {ours}, and {how}");
        Some(Cause::TlsClientCertRequired.because(detail))
    }
}

/// The note that the webhook's certificate is not the one that we serve for it, if that is so.
fn note_difference(
    theirs: &Certificate<'_>,
    ours: &Reloadable<TlsIdentity>,
) -> Option<(Note, String)> {
    let ours = ours.get().ok()?;
    if ours.leaf() == theirs.der {
        return None;
    }
    let detail = format!(
        "the webhook serves a different certificate (from {}, until {}) than the mounted one \
         (from {}, until {}); if this lasts, it does not reload its certificate",
        theirs.issuer(),
        theirs.not_after(),
        ours.issuer,
        ours.expires,
    );
    Some((Note::UpstreamCertificateDiffers, detail))
}

impl ServerCertVerifier for ObservedHandshake {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = Certificate::parse(leaf).map_err(into_rustls)?;
        let _ = self.served.set(ServedChain {
            chain: whole_chain(leaf, rest).into_iter().map(Vec::from).collect(),
            expires: parsed.not_after(),
            overdue_from: parsed.overdue_from(),
            wants_client_certificate: false,
        });
        let verify = |bundle: &Reloadable<TrustRoots>| {
            let bundle = bundle
                .get()
                .map_err(|missing| Cause::CertUnknownAuthority.because(missing))?;
            bundle.verify_server(&whole_chain(leaf, rest), &name.to_str(), Timestamp::now())
        };
        let note = match &self.settings.verification {
            Verification::Enforce(roots) => {
                verify(roots).map_err(into_rustls)?;
                None
            }
            Verification::Report(roots) => verify(roots)
                .err()
                .map(|fault| (Note::UpstreamCertificateInvalid, fault.to_string())),
            Verification::Compare(ours) => note_difference(&parsed, ours),
            Verification::Skip => None,
        };
        if let Some(note) = note {
            let _ = self.finding.set(note);
        }
        signature::check_key(&parsed).map_err(into_rustls)?;
        Ok(ServerCertVerified::assertion())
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

impl ResolvesClientCert for ObservedHandshake {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.asked_for_certificate.store(true, Ordering::Relaxed);
        Some(self.settings.identity.as_ref()?.get().ok()?.key.clone())
    }

    fn has_certs(&self) -> bool {
        self.settings.identity.is_some()
    }
}

impl Failure {
    /// Whether the webhook refused our ClientHello. It may still accept the apiserver's.
    pub fn is_refused_hello(&self) -> bool {
        self.tls_limit == Some(TlsLimit::NothingShared)
    }
}

/// The failure that a TLS error from the webhook amounts to. Under TLS 1.3 a refused client
/// certificate shows only after the handshake, so this serves errors on an open connection too.
pub fn diagnose_webhook(error: &Error, handshake: &ObservedHandshake) -> Failure {
    if let Some(failure) = out_of_rustls(error) {
        return failure.clone();
    }
    match error {
        Error::AlertReceived(alert) => diagnose_alert(*alert, handshake),
        Error::PeerIncompatible(why) => Cause::TlsIncompatible.because(format!(
            "the webhook chose TLS settings that we cannot use ({why:?})"
        )),
        Error::InvalidCertificate(why) => Cause::CertInvalid.because(format!(
            "the webhook did not prove that it holds its certificate's key ({why})"
        )),
        other => Cause::TlsAlert.because(format!("the webhook broke the TLS protocol: {other}")),
    }
}

fn diagnose_alert(alert: Alert, handshake: &ObservedHandshake) -> Failure {
    let sent = format!("sent the alert {}", alert_name(alert));
    let may_concern_our_certificate = is_about_certificate(alert)
        || matches!(alert, Alert::HandshakeFailure | Alert::AccessDenied);
    if may_concern_our_certificate
        && let Some(failure) = handshake.client_certificate_refused(&sent)
    {
        return failure;
    }
    match alert {
        Alert::CertificateRequired => {
            Cause::TlsClientCertRequired.because(format!("the webhook {sent}"))
        }
        Alert::ProtocolVersion => Cause::TlsIncompatible.because(format!(
            "the webhook {sent}: it speaks neither TLS 1.2 nor 1.3, which the apiserver needs too"
        )),
        Alert::HandshakeFailure | Alert::InsufficientSecurity => {
            let mut failure = Cause::TlsIncompatible.because(format!(
                "the webhook {sent}: it shares no cipher, group or signature scheme with us; if \
                 the apiserver can call it, it has only {LEGACY_TLS_FEATURES}, and this limit is \
                 ours, in webhook-tap. `webhook-tap check` tells which"
            ));
            failure.tls_limit = Some(TlsLimit::NothingShared);
            failure
        }
        _ => Cause::TlsAlert.because(format!("the webhook {sent}")),
    }
}
