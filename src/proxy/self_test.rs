//! The answer to `attach`'s proof that the apiserver reaches this proxy. It is an error like our
//! others, so that no decision is ever made up.

use http::response;

use super::{Proxy, bad_gateway};
use crate::admission::WebhookResponse;
use crate::record::{Cause, Failure};
use crate::tls::Verification;

/// The start of the self-test's message, which `attach` looks for in the apiserver's error.
pub const SELF_TEST_PASSED: &str = "webhook-tap self-test: reached";

impl Proxy {
    /// The answer on the self-test path. It also says whether the certificate that we serve would
    /// pass for the webhook's own.
    pub(super) fn self_test(&self) -> (response::Parts, WebhookResponse) {
        let message = match self.served_certificate_fault() {
            Some(fault) => format!("{SELF_TEST_PASSED}, but {fault}"),
            None => SELF_TEST_PASSED.into(),
        };
        let (head, body) = bad_gateway::with_message(&message, None);
        let answer = WebhookResponse {
            status: 502,
            body,
            ..WebhookResponse::default()
        };
        (head, answer)
    }

    fn served_certificate_fault(&self) -> Option<Failure> {
        self.settings.self_test_identity.as_ref()?;
        let tls = self.settings.upstream_tls.as_ref()?;
        let Verification::Enforce(bundle) = &tls.verification else {
            return None;
        };
        if let Some(missing) = self.missing_certificate() {
            return Some(Cause::CertInvalid.because(format!("there is none to serve: {missing}")));
        }
        let (served, bundle) = (self.settings.identity.get().ok()?, bundle.get().ok()?);
        served.verify(&bundle, &tls.server_name.to_str()).err()
    }
}
