//! The warnings that the apiserver sends with an answer, also with a refusal.

use std::sync::{Arc, Mutex};

use http::{HeaderMap, header};

use super::{ApiError, Cluster};
use crate::util::sync::lock;
use crate::util::text::lossy;

/// The texts of an answer's `Warning` headers. It is an extension of the request, because kube
/// drops the headers of the answer.
#[derive(Clone, Default)]
pub(super) struct WarningHeaders(Arc<Mutex<Vec<String>>>);

impl WarningHeaders {
    pub fn note(&self, headers: &HeaderMap) {
        let values = headers.get_all(header::WARNING).iter();
        *lock(&self.0) = values.map(|value| text(&lossy(value.as_bytes()))).collect();
    }
}

/// The text in a header, which reads `299 - "text"` and has two escapes that JSON has too.
fn text(header: &str) -> String {
    let quoted = header.splitn(3, ' ').last().unwrap_or_default();
    serde_json::from_str(quoted).unwrap_or_else(|_| header.into())
}

impl Cluster {
    /// Sends a request, and returns its result and its warnings.
    pub async fn exchange_with_warnings(
        &self,
        request: http::request::Builder,
        body: Vec<u8>,
    ) -> (Result<String, ApiError>, Vec<String>) {
        let warnings = WarningHeaders::default();
        let answer = self.exchange(request.extension(warnings.clone()), body);
        let answer = answer.await;
        (answer, std::mem::take(&mut lock(&warnings.0)))
    }
}
