//! Sending reviews as the apiserver does, and judging the answers as the proxy does.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full};

use super::Upstream;
use crate::admission::{Answer, Question, Scanner, Verdict, judge};
use crate::net::target::Target;
use crate::record::{Cause, Failure, TextPolicy, WebhookType};
use crate::tls::ClientTls;
use crate::util::memory_budget::MemoryBudget;
use crate::util::sync::lock;
use crate::util::units::show_duration;

/// As many idle connections as the apiserver keeps.
const MAX_IDLE: usize = 25;
const MAX_ANSWER: u64 = 64 << 20;
const WARM_UP: Duration = Duration::from_secs(1);

pub struct ReviewClient {
    upstream: Arc<Upstream>,
    host: String,
    /// With the `?timeout=`.
    path: String,
    timeout: Duration,
    webhook_type: Option<WebhookType>,
    text_policy: TextPolicy,
}

impl ReviewClient {
    pub fn new(
        target: Target,
        tls: Option<ClientTls>,
        host: &str,
        path: &str,
        timeout: Duration,
        webhook_type: Option<WebhookType>,
    ) -> Self {
        let path = format!(
            "{path}{}timeout={}s",
            if path.contains('?') { '&' } else { '?' },
            timeout.as_secs_f64().ceil()
        );
        Self {
            upstream: Upstream::new(target, tls, MAX_IDLE),
            host: host.into(),
            path,
            timeout,
            webhook_type,
            text_policy: TextPolicy::default(),
        }
    }

    pub fn with_text_policy(mut self, text_policy: TextPolicy) -> Self {
        self.text_policy = text_policy;
        self
    }

    /// For load, under which a connection that is closed for being idle is soon dialled again.
    pub fn keeping_connections(mut self) -> Self {
        let (target, tls) = (self.upstream.target.clone(), self.upstream.tls.clone());
        self.upstream = Upstream::new(target, tls, usize::MAX);
        self
    }

    pub async fn handshake(&self) -> Result<(), Failure> {
        self.upstream.probe().await
    }

    /// A process's first handshake sets up its cryptography, which is not the webhook's latency.
    pub async fn warm_up(&self) {
        let _ = tokio::time::timeout(WARM_UP, self.handshake()).await;
    }

    pub async fn send(&self, review: Bytes) -> Result<Answer, Failure> {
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
            let mut reply = self.upstream.send(request, &progress).await?;
            reply
                .gather(MAX_ANSWER, &MemoryBudget::of(u64::MAX), &progress)
                .await?;
            Ok(reply.into_answer().1)
        };
        match tokio::time::timeout(self.timeout, exchange).await {
            Ok(result) => result,
            Err(_) => Err(lock(&progress)
                .timeout_cause()
                .because(format!("no answer in {}", show_duration(self.timeout)))),
        }
    }

    pub fn judge(&self, review: &[u8], answer: Result<&Answer, &Failure>) -> Verdict {
        let question = Question {
            review: &Scanner::read(review),
            body: Some(review),
            webhook_type: self.webhook_type,
            from_apiserver: true,
            text_policy: self.text_policy,
        };
        match answer {
            Ok(answer) => judge(&question, answer),
            Err(failure) => Verdict::of_failure(failure.clone(), &question),
        }
    }

    pub async fn call(&self, review: Bytes) -> Verdict {
        self.judge(&review, self.send(review.clone()).await.as_ref())
    }
}
