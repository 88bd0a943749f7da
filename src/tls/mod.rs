//! Certificates: loading and reloading them, making them, and verifying them as Go does.

mod certificate;
mod client;
pub mod generate;
mod identity;
mod keyring;
mod legacy_hello;
mod mirror;
mod names;
mod p521;
pub mod pem;
mod reload;
mod server;
mod server_errors;
mod signature;
mod verify;

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, aws_lc_rs};

pub use certificate::follow_apiserver;
pub use client::{
    ClientTls, ObservedHandshake, ServedChain, TlsVersions, Verification, diagnose_webhook,
};
pub use identity::TlsIdentity;
pub use keyring::{KeyMatch, Keyring};
pub use legacy_hello::{LEGACY_TLS_FEATURES, narrowest_accepted_hello};
pub use mirror::{MirrorChannels, TlsMirror};
pub use reload::{PemFile, Reloadable};
pub use server::server_config;
pub use server_errors::diagnose_caller;
pub use verify::{InvalidCaBundle, TrustRoots};

/// aws-lc-rs, with the key exchange groups that Go offers, in Go's order.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        use aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
        let mut provider = aws_lc_rs::default_provider();
        provider.kx_groups = vec![X25519MLKEM768, X25519, SECP256R1, SECP384R1, &p521::P521];
        // Go prefers AES-128, which is also the cheapest.
        provider
            .cipher_suites
            .sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// The TLS error inside an I/O error, if that is what it is.
pub fn error_in(error: &std::io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// The text of the innermost cause of a client's error. For a certificate that we refused, it is
/// our own reason.
pub fn root_cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    loop {
        if let Some(failure) = error.downcast_ref().and_then(verify::out_of_rustls) {
            return failure.detail.clone();
        }
        // An I/O error's `source` skips the error that it wraps.
        let wrapped = error
            .downcast_ref::<std::io::Error>()
            .and_then(|io| io.get_ref());
        match wrapped.map(|inner| inner as _).or(error.source()) {
            Some(inner) => error = inner,
            None => return error.to_string(),
        }
    }
}

/// A TLS version as records show it.
pub fn version_name(version: Option<rustls::ProtocolVersion>) -> Option<&'static str> {
    match version? {
        rustls::ProtocolVersion::TLSv1_3 => Some("1.3"),
        rustls::ProtocolVersion::TLSv1_2 => Some("1.2"),
        _ => None,
    }
}

/// An alert as the RFCs write it: `bad_certificate (42)`.
fn alert_name(alert: rustls::AlertDescription) -> String {
    let mut name = String::new();
    let mut after_lower_case = false;
    for c in alert.as_str().unwrap_or("Unknown").chars() {
        if c.is_ascii_uppercase() && after_lower_case {
            name.push('_');
        }
        after_lower_case = c.is_ascii_lowercase();
        name.push(c.to_ascii_lowercase());
    }
    format!("{name} ({})", u8::from(alert))
}

/// Whether a peer sends this alert because of the certificate that it got, or did not get.
fn is_about_certificate(alert: rustls::AlertDescription) -> bool {
    use rustls::AlertDescription as Alert;
    matches!(
        alert,
        Alert::BadCertificate
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::CertificateRequired
            | Alert::UnknownCA
    )
}
