//! The answer to `attach`'s proof that the apiserver reaches this proxy. It is an error like our
//! others, so that no decision is ever made up.

use http::response;

use super::{Proxy, bad_gateway};
use crate::admission::WebhookResponse;
use crate::record::{Cause, Failure};
use crate::tls::Verification;

/// The start of the answer's message. `attach` and the proxy may be of different releases, so the
/// form of the message is a protocol.
const REACHED: &str = "webhook-tap self-test: reached";
const BEFORE_FAULT: &str = ", but ";

/// What the proxy answers on the self-test path. It travels as the message of an error, which the
/// apiserver quotes in its own.
#[derive(Debug, PartialEq)]
pub struct SelfTestAnswer {
    /// Why the certificate that the proxy serves would not pass for the webhook's own.
    pub certificate_fault: Option<String>,
}

impl SelfTestAnswer {
    /// The answer that an error of the apiserver quotes, if the call got as far as the proxy.
    pub fn quoted_in(error: &str) -> Option<Self> {
        let (_, rest) = error.split_once(REACHED)?;
        let certificate_fault = rest.strip_prefix(BEFORE_FAULT).map(String::from);
        Some(Self { certificate_fault })
    }

    fn message(&self) -> String {
        match &self.certificate_fault {
            Some(fault) => format!("{REACHED}{BEFORE_FAULT}{fault}"),
            None => REACHED.into(),
        }
    }
}

impl Proxy {
    /// The answer on the self-test path. It also says whether the certificate that we serve would
    /// pass for the webhook's own.
    pub(super) fn self_test(&self) -> (response::Parts, WebhookResponse) {
        let certificate_fault = self
            .served_certificate_fault()
            .map(|fault| fault.to_string());
        let message = SelfTestAnswer { certificate_fault }.message();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_read_back_from_the_error_that_quotes_it() {
        for fault in [None, Some("it has expired".to_owned())] {
            let answer = SelfTestAnswer {
                certificate_fault: fault,
            };
            let error = format!("failed to call webhook: {}", answer.message());
            assert_eq!(SelfTestAnswer::quoted_in(&error), Some(answer));
        }
        assert_eq!(
            SelfTestAnswer::quoted_in("failed to call webhook: EOF"),
            None
        );
    }
}
