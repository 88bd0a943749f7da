//! One call. `ProxiedCall` is a drop guard, since a timeout reaches us only as a hang-up that drops
//! the call's future wherever it is. However the call ends, exactly one record is submitted.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, Uri, header, request, response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use jiff::Timestamp;
use tokio::sync::OwnedSemaphorePermit;

use super::connection::CallerConnection;
use super::finished_call::{CallEnd, CallStart, FinishedCall};
use super::limits::frames::FrameBacklog;
use super::limits::{self, timeouts};
use super::request_body::{BodyState, CallState, ForwardedBody, RequestBody};
use super::response_body::ResponseBody;
use super::{Proxy, bad_gateway, headers};
use crate::admission::WebhookResponse;
use crate::record::{Failure, MAX_NAME, Phase, TraceContext};
use crate::upstream::UpstreamResponse;
use crate::util::memory_budget::POOL;
use crate::util::sync::lock;
use crate::util::text::capped;

/// The longest `tracestate` that is copied to our spans. W3C lets a longer one be dropped.
const MAX_TRACESTATE: usize = 512;

/// The webhook's answer, as far as it is read before the caller gets its head.
enum ReceivedResponse {
    /// An answer that was read to its end.
    Buffered(response::Parts, WebhookResponse),
    /// An answer whose body is passed on as it comes, and what its record will say.
    Streaming(Box<UpstreamResponse>, CallEnd),
}

/// The work of sending a request to the webhook and reading its answer.
type ResponseFuture = BoxFuture<'static, Result<ReceivedResponse, Failure>>;

/// One request from a caller, from its head until the last byte of its answer.
pub struct ProxiedCall {
    proxy: Arc<Proxy>,
    caller: Arc<CallerConnection>,
    pub state: Arc<CallState>,
    /// This is taken when the record is submitted.
    start: Option<CallStart>,
    /// This is present for as long as the webhook has not answered.
    response: Option<ResponseFuture>,
    /// What the record will say if the call is dropped now. `None` is a hang-up.
    pub end: Option<CallEnd>,
    is_answering: bool,
}

impl ProxiedCall {
    pub fn begin(
        proxy: Arc<Proxy>,
        caller: Arc<CallerConnection>,
        request: Request<Incoming>,
    ) -> Self {
        let (mut head, body) = request.into_parts();
        let start = read_head(&proxy, &caller, &head);
        let mut request = RequestBody::new(body, &proxy.limits.bytes);

        let counted = proxy.limits.calls.begin();
        let admitted = if request.is_too_large() {
            Err(proxy.limits.bytes.request_too_large())
        } else {
            counted.and_then(|()| limits::bytes::reserve_call(&head, request.declared))
        };
        let (memory, failure) = match admitted {
            Ok(memory) => (Some(memory), None),
            Err(failure) => (None, Some(failure)),
        };
        request.frames = caller.frames.as_ref().map(FrameBacklog::begin_stream);
        let state = Arc::new(CallState {
            request: Mutex::new(request),
            progress: Mutex::default(),
            memory,
        });

        let response: ResponseFuture = if let Some(failure) = failure {
            Box::pin(std::future::ready(Err(failure)))
        } else if proxy.settings.self_test_path.as_ref() == Some(&start.path) {
            Box::pin(answer_self_test(proxy.clone(), state.clone()))
        } else {
            rewrite_head(&proxy, &start.trace, &mut head);
            let may_be_review = head.method == Method::POST || start.from_apiserver;
            Box::pin(forward(proxy.clone(), state.clone(), head, may_be_review))
        };
        Self {
            proxy,
            caller,
            state,
            start: Some(start),
            response: Some(response),
            end: None,
            is_answering: false,
        }
    }

    /// Waits for the webhook, and returns its answer or else a 502. The body holds the call.
    pub async fn respond(mut self) -> Response<ResponseBody> {
        let stated = self.start.as_ref().and_then(|start| start.budget);
        let budget = stated.unwrap_or(timeouts::DEFAULT_CALL);
        let (proxy, state) = (self.proxy.clone(), self.state.clone());
        let result = tokio::select! {
            biased;
            result = poll_fn(|cx| self.poll_response(cx)) => {
                result.map_err(|failure| self.real_failure(failure))
            }
            failure = timeouts::call_deadline(&proxy.limits.calls, &state, budget) => {
                Err(Some(failure))
            }
        };
        // A watch may rightly last for hours.
        if !matches!(
            result,
            Ok(ReceivedResponse::Streaming(_, CallEnd::Streamed))
        ) {
            self.caller.begin_answer();
            self.is_answering = true;
        }
        match result {
            Ok(ReceivedResponse::Buffered(head, answer)) => {
                let head = self.pass_on(head);
                let bytes = answer.body.clone();
                let body = ResponseBody::buffered(self, bytes, Some(CallEnd::Answered(answer)));
                Response::from_parts(head, body)
            }
            Ok(ReceivedResponse::Streaming(mut response, end)) => {
                let head = std::mem::replace(&mut response.head, Response::new(()).into_parts().0);
                let head = self.pass_on(head);
                Response::from_parts(head, ResponseBody::streaming(self, response, end))
            }
            Err(failure) => self.respond_with_bad_gateway(failure),
        }
    }

    fn poll_response(&mut self, cx: &mut Context<'_>) -> Poll<Result<ReceivedResponse, Failure>> {
        let Some(response) = &mut self.response else {
            return Poll::Pending;
        };
        let result = response.as_mut().poll(cx);
        if result.is_ready() {
            self.response = None;
        } else if lock(&self.state.progress).phase() <= Phase::Send {
            lock(&self.state.request).read_ahead(cx, &self.proxy.limits.bytes.read_ahead);
        }
        result
    }

    /// Why the call failed, given that sending it fails too when the caller's body does. `None` is
    /// a caller that went away.
    fn real_failure(&self, failure: Failure) -> Option<Failure> {
        let request = lock(&self.state.request);
        if request.is_too_large() {
            Some(self.proxy.limits.bytes.request_too_large())
        } else if request.state == BodyState::Broken {
            None
        } else {
            Some(failure)
        }
    }

    fn respond_with_bad_gateway(mut self, failure: Option<Failure>) -> Response<ResponseBody> {
        let trace_id = self.start.as_ref().map(|start| start.trace.id_hex());
        let trace_id = trace_id.unwrap_or_default();
        let (mut head, body) = bad_gateway::for_failure(failure.as_ref(), &trace_id);
        let webhook_is_gone = match &failure {
            Some(failure) => self
                .proxy
                .keep_alive
                .on_failure(failure.cause, &self.proxy.upstream),
            None => false,
        };
        // The connections of refused calls would otherwise pile up in the memory that is left.
        let was_refused = self.state.memory.is_none();
        let frees_memory = was_refused && !self.caller.is_h2 && POOL.is_under_pressure();
        self.finish_head(&mut head, webhook_is_gone || frees_memory);
        let body = ResponseBody::buffered(self, body, failure.map(CallEnd::Failed));
        Response::from_parts(head, body)
    }

    /// Turns the head of the webhook's answer into the one for the caller.
    fn pass_on(&mut self, mut head: response::Parts) -> response::Parts {
        // A webhook that ends a connection which it had kept open is draining, and wants its
        // callers to move to another replica.
        let is_draining =
            headers::says_close(&head.headers) && lock(&self.state.progress).reused() == Some(true);
        headers::remove_hop_by_hop(&mut head.headers);
        head.version = http::Version::HTTP_11;
        self.finish_head(&mut head, is_draining);
        head
    }

    fn finish_head(&mut self, head: &mut response::Parts, close: bool) {
        if close || self.proxy.keep_alive.is_retired(self.caller.id) {
            self.caller.close_after(head);
        }
        if let Some(start) = &mut self.start {
            start.trace.status_sent = Some(head.status.as_u16());
        }
    }

    /// The answer that is still to come after a hang-up, if the proxy is to wait for it. Otherwise
    /// it is dropped, which passes the hang-up on.
    fn take_late_response(&mut self) -> Option<(ResponseFuture, OwnedSemaphorePermit)> {
        let response = self.response.take()?;
        // A request that the webhook does not have yet is not delivered after its caller has left.
        let is_delivered = lock(&self.state.progress).phase() >= Phase::Wait;
        if self.proxy.settings.late_answer_grace.is_zero() || !is_delivered {
            return None;
        }
        Some((response, self.proxy.limits.calls.late_answer_permit()?))
    }
}

impl Drop for ProxiedCall {
    fn drop(&mut self) {
        self.caller.end_call(self.is_answering);
        let Some(start) = self.start.take() else {
            return;
        };
        let in_flight = self.proxy.limits.calls.end();
        let call = FinishedCall::new(start, self.end.take(), &self.state, in_flight);
        let is_arriving = lock(&self.state.request).state == BodyState::Open;
        let late_response = self.take_late_response();
        if late_response.is_none() && !is_arriving {
            return call.submit(&self.proxy, &self.state, None);
        }
        let (proxy, state, caller) = (self.proxy.clone(), self.state.clone(), self.caller.clone());
        self.proxy.tasks.spawn(async move {
            state.drain().await;
            caller.end_request();
            let late_answer = match late_response {
                Some((response, _permit)) => wait_for_late_answer(&proxy, response).await,
                None => None,
            };
            call.submit(&proxy, &state, late_answer);
        });
    }
}

/// Sends the request to the webhook. What cannot be a review's answer may be endless, like a watch,
/// so it is not buffered.
async fn forward(
    proxy: Arc<Proxy>,
    state: Arc<CallState>,
    head: request::Parts,
    may_be_review: bool,
) -> Result<ReceivedResponse, Failure> {
    let request = Request::from_parts(head, ForwardedBody(state.clone()).boxed_unsync());
    let mut response = proxy.upstream.send(request, &state.progress).await?;
    if !may_be_review {
        return Ok(ReceivedResponse::Streaming(
            Box::new(response),
            CallEnd::Streamed,
        ));
    }
    let limit = &proxy.limits.bytes;
    let fits = response
        .buffer_body(limit.max_body, &limit.answers, &state.progress)
        .await?;
    if !fits {
        return Ok(ReceivedResponse::Streaming(
            Box::new(response),
            CallEnd::Unchecked,
        ));
    }
    let (head, answer) = response.into_answer();
    Ok(ReceivedResponse::Buffered(head, answer))
}

async fn answer_self_test(
    proxy: Arc<Proxy>,
    state: Arc<CallState>,
) -> Result<ReceivedResponse, Failure> {
    state.drain().await;
    let (head, answer) = proxy.self_test();
    Ok(ReceivedResponse::Buffered(head, answer))
}

/// Returns `None` if no whole answer or failure came within the grace, or before shutdown.
async fn wait_for_late_answer(
    proxy: &Proxy,
    response: ResponseFuture,
) -> Option<Result<WebhookResponse, Failure>> {
    let within_grace = tokio::time::timeout(proxy.settings.late_answer_grace, response);
    match proxy
        .stopping
        .run_until_cancelled(within_grace)
        .await?
        .ok()?
    {
        Ok(ReceivedResponse::Buffered(_, answer)) => Some(Ok(answer)),
        Ok(ReceivedResponse::Streaming(..)) => None,
        Err(failure) => Some(Err(failure)),
    }
}

/// Turns the head of the caller's request into the one for the webhook.
fn rewrite_head(proxy: &Proxy, trace: &TraceContext, head: &mut request::Parts) {
    headers::prepare_request(head, || proxy.settings.target.authority());
    if proxy.sampler.replaces_traceparent(trace)
        && let Ok(value) = HeaderValue::try_from(trace.traceparent())
    {
        head.headers.insert(headers::TRACEPARENT, value);
    }
    if let Some(host) = &proxy.settings.upstream_host {
        head.headers.insert(header::HOST, host.clone());
    }
}

/// What the record needs from the head of a request.
fn read_head(proxy: &Proxy, caller: &CallerConnection, head: &request::Parts) -> CallStart {
    let mut trace = TraceContext::under(headers::text(&head.headers, headers::TRACEPARENT));
    trace.sampled = proxy.sampler.samples(&trace);
    trace.state = trace
        .parent
        .and(headers::text(&head.headers, headers::TRACESTATE))
        .filter(|state| state.len() <= MAX_TRACESTATE)
        .map(str::to_owned);
    trace.peer = Some(proxy.peer.clone());

    let routes = &proxy.settings.routes;
    // After a redirect, only the Referer still holds the configured path and the timeout.
    let referer =
        headers::text(&head.headers, header::REFERER).and_then(|url| url.parse::<Uri>().ok());
    let redirected = || routes.find(referer.as_ref()?.path());
    CallStart {
        time: Timestamp::now(),
        instant: Instant::now(),
        handshake: caller.begin_call(),
        trace,
        route: routes
            .find(head.uri.path())
            .or_else(redirected)
            .unwrap_or(&routes.fallback)
            .clone(),
        method: head.method.clone(),
        path: capped(head.uri.path(), MAX_NAME),
        budget: headers::budget(&head.uri).or_else(|| headers::budget(referer.as_ref()?)),
        from_apiserver: headers::text(&head.headers, header::USER_AGENT)
            .is_some_and(|agent| agent.starts_with("kube-apiserver-admission")),
        peer: caller.peer,
        http: head.version,
        tls: caller.tls_version,
    }
}
