//! Sending reviews as the apiserver does, and judging the answers as the proxy does.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full};
use percent_encoding::percent_decode_str;

use super::UpstreamPool;
use crate::admission::{ReviewScanner, SentReview, Verdict, WebhookResponse, judge};
use crate::net::Origin;
use crate::record::{Cause, Failure, TextPolicy, WebhookType};
use crate::redact::{Visibility, WITHHELD, WithheldValues};
use crate::tls::ClientTls;
use crate::util::memory_budget::MemoryBudget;
use crate::util::sync::lock;
use crate::util::units::show_duration;

/// The most idle connections that are kept, which is as many as the apiserver keeps.
const MAX_IDLE: usize = 25;
/// The largest answer that is read.
const MAX_ANSWER: u64 = 64 << 20;
/// The longest that warming up may take.
const WARM_UP: Duration = Duration::from_secs(1);

/// A client that calls one path of a webhook as the apiserver would.
pub struct ReviewClient {
    upstream: Arc<UpstreamPool>,
    host: String,
    /// The path with its `?timeout=`.
    path: String,
    /// The values in the user's query, which may be tokens, and which a 404 tends to quote.
    query_values: WithheldValues,
    timeout: Duration,
    webhook_type: Option<WebhookType>,
    text_policy: TextPolicy,
}

impl ReviewClient {
    pub fn new(
        target: Origin,
        tls: Option<ClientTls>,
        host: &str,
        path: &str,
        timeout: Duration,
        webhook_type: Option<WebhookType>,
    ) -> Self {
        let mut query_values = WithheldValues::default();
        let query = path.split_once('?').map_or("", |(_, query)| query);
        for parameter in query.split('&') {
            let value = parameter
                .split_once('=')
                .map_or(parameter, |(_, value)| value);
            for spelling in [value, &*percent_decode_str(value).decode_utf8_lossy()] {
                query_values.add(&[], spelling, Visibility::Secret);
            }
        }
        let separator = if path.contains('?') { '&' } else { '?' };
        let path = format!("{path}{separator}timeout={}s", timeout.as_secs_f64().ceil());
        Self {
            upstream: UpstreamPool::new(target, tls, MAX_IDLE),
            host: host.into(),
            path,
            query_values,
            timeout,
            webhook_type,
            text_policy: TextPolicy::default(),
        }
    }

    pub fn with_text_policy(mut self, text_policy: TextPolicy) -> Self {
        self.text_policy = text_policy;
        self
    }

    /// Keeps every idle connection. Under load, one that is closed for being idle is soon dialled
    /// again.
    pub fn keeping_connections(mut self) -> Self {
        let (target, tls) = (self.upstream.target.clone(), self.upstream.tls.clone());
        self.upstream = UpstreamPool::new(target, tls, usize::MAX);
        self
    }

    /// Connects, completes the TLS handshake, and closes again.
    pub async fn handshake(&self) -> Result<(), Failure> {
        self.upstream.probe().await
    }

    /// Makes one handshake. A process's first sets up its cryptography, which is not the webhook's
    /// latency.
    pub async fn warm_up(&self) {
        let _ = tokio::time::timeout(WARM_UP, self.handshake()).await;
    }

    /// Sends a review, and reads the whole answer without judging it.
    pub async fn send(&self, review: Bytes) -> Result<WebhookResponse, Failure> {
        let body = Full::new(review).map_err(|never| match never {});
        let request = Request::post(&self.path)
            .header(header::HOST, &self.host)
            .header(header::USER_AGENT, "kube-apiserver-admission")
            .header(header::ACCEPT, "application/json, */*")
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::ACCEPT_ENCODING, "gzip")
            .body(body.boxed_unsync())
            .map_err(|error| {
                Cause::ConnectFailed.because(format!("the request cannot be written: {error}"))
            })?;
        let progress = Mutex::default();
        let exchange = async {
            let mut response = self.upstream.send(request, &progress).await?;
            response
                .buffer_body(MAX_ANSWER, &MemoryBudget::of(u64::MAX), &progress)
                .await?;
            Ok(response.into_answer().1)
        };
        match tokio::time::timeout(self.timeout, exchange).await {
            Ok(result) => result,
            Err(_) => Err(lock(&progress)
                .timeout_cause()
                .because(format!("no answer in {}", show_duration(self.timeout)))),
        }
    }

    /// What the apiserver would make of this answer to this review.
    pub fn judge(&self, review: &[u8], answer: Result<&WebhookResponse, &Failure>) -> Verdict {
        let question = SentReview {
            review: &ReviewScanner::read(review),
            body: Some(review),
            webhook_type: self.webhook_type,
            from_apiserver: true,
            text_policy: self.text_policy,
        };
        let mut verdict = match answer {
            Ok(answer) => judge(&question, answer),
            Err(failure) => Verdict::of_failure(failure.clone(), &question),
        };
        let response = &mut verdict.response;
        let texts = response.message.iter_mut().chain(&mut response.warnings);
        for text in texts.chain(&mut verdict.detail) {
            *text = self.query_values.redact_message(text, WITHHELD);
        }
        verdict
    }

    /// Sends a review, and judges the answer.
    pub async fn call(&self, review: Bytes) -> Verdict {
        self.judge(&review, self.send(review.clone()).await.as_ref())
    }
}
