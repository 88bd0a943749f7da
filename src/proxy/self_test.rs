//! The answer to `attach`'s proof that the apiserver reaches this proxy. It is an error like our
//! others, so that no decision is ever made up.

use http::response;

use super::{Proxy, response_body};
use crate::admission::Answer;
use crate::tls::Verification;

pub const PASSED: &str = "webhook-tap self-test: reached";

impl Proxy {
    /// Also says whether the certificate that we serve would pass for the webhook's own.
    pub(super) fn self_test(&self) -> (response::Parts, Answer) {
        let fault = self
            .settings
            .upstream_tls
            .as_ref()
            .filter(|_| self.settings.self_test_identity.is_some())
            .and_then(|tls| {
                let Verification::Enforce(bundle) = &tls.verification else {
                    return None;
                };
                self.settings
                    .identity
                    .get()
                    .ok()?
                    .verify(&*bundle.get().ok()?, &tls.server_name.to_str())
                    .err()
            });
        let (head, body) = response_body::status(
            &fault.map_or(PASSED.into(), |fault| format!("{PASSED}, but {fault}")),
            None,
        );
        (
            head,
            Answer {
                status: 502,
                body,
                ..Answer::default()
            },
        )
    }
}
