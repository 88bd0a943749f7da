//! The answer to `attach`'s proof that the apiserver reaches this proxy. It is an error like our
//! others, so that no decision is ever made up.

use http::response;

use super::{Proxy, bad_gateway};
use crate::admission::Answer;
use crate::record::Failure;
use crate::tls::Verification;

pub const PASSED: &str = "webhook-tap self-test: reached";

impl Proxy {
    /// Also says whether the certificate that we serve would pass for the webhook's own.
    pub(super) fn self_test(&self) -> (response::Parts, Answer) {
        let message = match self.served_certificate_fault() {
            Some(fault) => format!("{PASSED}, but {fault}"),
            None => PASSED.into(),
        };
        let (head, body) = bad_gateway::with_message(&message, None);
        let answer = Answer {
            status: 502,
            body,
            ..Answer::default()
        };
        (head, answer)
    }

    fn served_certificate_fault(&self) -> Option<Failure> {
        self.settings.self_test_identity.as_ref()?;
        let tls = self.settings.upstream_tls.as_ref()?;
        let Verification::Enforce(bundle) = &tls.verification else {
            return None;
        };
        let (served, bundle) = (self.settings.identity.get().ok()?, bundle.get().ok()?);
        served.verify(&bundle, &tls.server_name.to_str()).err()
    }
}
