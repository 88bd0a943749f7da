//! Why a caller's handshake failed.

use std::io;

use jiff::Timestamp;
use rustls::Error;

use super::verify::out_of_rustls;
use super::{Reloadable, TlsIdentity, alert_name, error_in, is_about_certificate};
use crate::record::{Cause, Failure};
use crate::util::text::some_of;

/// The failure that a caller's broken handshake amounts to. `host` is its SNI, which a caller that
/// dials an IP address does not send.
pub fn diagnose_caller(
    error: &io::Error,
    host: Option<&str>,
    ours: &Reloadable<TlsIdentity>,
) -> Failure {
    let identity = match ours.get() {
        Ok(identity) => identity,
        Err(missing) => {
            return Cause::CallerTlsFailed.because(format!(
                "the proxy has no certificate to serve yet: {missing}"
            ));
        }
    };
    if let Some(Error::AlertReceived(alert)) = error_in(error)
        && is_about_certificate(*alert)
    {
        return Cause::CallerRejectedCertificate.because(format!(
            "the caller refused our certificate with the alert {}: {}",
            alert_name(*alert),
            why_refused(&identity, host)
        ));
    }
    Cause::CallerTlsFailed.because(describe(error))
}

/// The likely reason for which a caller refused our certificate. Go sends the same alert whatever
/// its reason, so that is looked for on our side.
fn why_refused(identity: &TlsIdentity, host: Option<&str>) -> String {
    let issuer = &identity.issuer;
    match identity.check(host, Timestamp::now()) {
        Err(fault) => fault.detail,
        Ok(()) if host.is_some() => format!(
            "its dates and name are right, so the caller's caBundle probably lacks our issuer \
             {issuer}"
        ),
        Ok(()) => format!(
            "its dates are right, so either the caller's caBundle lacks our issuer {issuer}, or \
             the address that it dialled is not among {}",
            some_of(&identity.names, 8),
        ),
    }
}

fn describe(error: &io::Error) -> String {
    match error_in(error) {
        Some(Error::AlertReceived(alert)) => {
            format!("the caller sent the alert {}", alert_name(*alert))
        }
        Some(Error::NoCertificatesPresented) => {
            "the caller sent no client certificate, and --client-ca demands one".into()
        }
        Some(Error::PeerIncompatible(why)) => {
            format!("the caller offers no TLS version, cipher or group that we have ({why:?})")
        }
        Some(other) => match out_of_rustls(other) {
            Some(fault) => format!(
                "the caller's certificate fails against --client-ca: {}",
                fault.detail
            ),
            None => format!("the handshake with the caller broke: {other}"),
        },
        None if error.kind() == io::ErrorKind::TimedOut => {
            "the caller began a handshake and stalled; if this is the apiserver, large packets \
             may be dropped on the way (MTU)"
                .into()
        }
        None => "the caller closed the connection in the middle of the handshake".into(),
    }
}
