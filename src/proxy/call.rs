//! One call. `Call` is a drop guard, since a timeout reaches us only as a hang-up that drops the
//! call's future wherever it is. However the call ends, exactly one record is submitted.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, Uri, header, response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use jiff::Timestamp;

use super::bad_gateway;
use super::connection::Caller;
use super::observation::{Arrival, Ending, Observation};
use super::request_body::{Forwarded, Inbound, Shared, State};
use super::response_body::Outbound;
use super::{Proxy, call_memory, deadline, headers};
use crate::admission::Answer;
use crate::record::{Cause, Failure, Phase, Trace, WebhookType};
use crate::upstream::Reply;
use crate::util::memory_budget::POOL;
use crate::util::sync::lock;
use crate::util::units::show_size;

/// For a call that states no budget. It is twice what the apiserver would wait.
const DEFAULT_BUDGET: Duration = Duration::from_secs(60);

enum Received {
    Whole(response::Parts, Answer),
    /// What cannot be a review's answer may be endless, like a watch, so it is not gathered.
    Streaming(Box<Reply>, Ending),
}

type Exchange = BoxFuture<'static, Result<Received, Failure>>;

pub struct Call {
    proxy: Arc<Proxy>,
    caller: Arc<Caller>,
    pub shared: Arc<Shared>,
    /// Taken when the record is submitted.
    arrival: Option<Arrival>,
    /// Present for as long as the webhook has not answered.
    exchange: Option<Exchange>,
    /// What the record will say if the call is dropped now. `None` is a hang-up.
    pub ending: Option<Ending>,
    is_answering: bool,
}

impl Call {
    pub fn begin(proxy: Arc<Proxy>, caller: Arc<Caller>, request: Request<Incoming>) -> Self {
        let (mut head, body) = request.into_parts();
        let arrival = arrival(&proxy, &caller, &head);
        let limits = proxy.settings.limits;
        let always_kept = proxy.settings.capture.is_some()
            || arrival.route.webhook_type != Some(WebhookType::Validating);
        let inbound = Inbound::new(body, limits.max_body, &proxy.request_memory, always_kept);
        let reserved = call_memory::reserve(&head, inbound.declared);

        headers::prepare_request(&mut head, || proxy.settings.target.authority());
        if proxy.sampler.replaces_traceparent(&arrival.trace)
            && let Ok(value) = HeaderValue::try_from(arrival.trace.traceparent())
        {
            head.headers.insert(headers::TRACEPARENT, value);
        }

        if let Some(host) = &proxy.settings.upstream_host {
            head.headers.insert(header::HOST, host.clone());
        }
        let self_test = proxy
            .settings
            .self_test_path
            .as_ref()
            .filter(|path| **path == arrival.path)
            .map(|_| Box::new(proxy.self_test()));

        let in_flight = proxy.in_flight.fetch_add(1, Relaxed);
        let reserved = if inbound.is_too_large() {
            Err(too_large(limits.max_body))
        } else if in_flight >= limits.max_in_flight {
            let detail = format!("the proxy already holds {in_flight} calls, which is its limit");
            Err(Cause::Overloaded.because(detail))
        } else {
            reserved
        };
        let (memory, refusal) = match reserved {
            Ok(share) => (Some(share), None),
            Err(failure) => (None, Some(failure)),
        };
        let gather = head.method == Method::POST || arrival.from_apiserver;
        let shared = Arc::new(Shared {
            inbound: Mutex::new(inbound),
            progress: Mutex::default(),
            memory,
        });
        let (owner, state) = (proxy.clone(), shared.clone());
        let exchange = Box::pin(async move {
            refusal.map_or(Ok(()), Err)?;
            if let Some(answer) = self_test {
                state.drain().await;
                return Ok(Received::Whole(answer.0, answer.1));
            }
            let request = Request::from_parts(head, Forwarded(state.clone()).boxed_unsync());
            let mut reply = owner.upstream.send(request, &state.progress).await?;
            if !gather {
                return Ok(Received::Streaming(Box::new(reply), Ending::Streamed));
            }
            if !reply
                .gather(limits.max_body, &owner.answer_memory, &state.progress)
                .await?
            {
                return Ok(Received::Streaming(Box::new(reply), Ending::Unchecked));
            }
            let (head, answer) = reply.into_answer();
            Ok(Received::Whole(head, answer))
        });
        Self {
            proxy,
            caller,
            shared,
            arrival: Some(arrival),
            exchange: Some(exchange),
            ending: None,
            is_answering: false,
        }
    }

    pub async fn respond(mut self) -> Response<Outbound> {
        let budget = self
            .arrival
            .as_ref()
            .and_then(|arrival| arrival.budget)
            .unwrap_or(DEFAULT_BUDGET);
        let (proxy, shared) = (self.proxy.clone(), self.shared.clone());
        let result = tokio::select! {
            biased;
            result = poll_fn(|cx| self.poll_exchange(cx)) => result.map_err(|failure| self.blame(failure)),
            failure = deadline::runs_out(&proxy, &shared, budget) => Err(Some(failure)),
        };
        // A watch may rightly last for hours.
        if !matches!(result, Ok(Received::Streaming(_, Ending::Streamed))) {
            self.caller.begin_answer();
            self.is_answering = true;
        }
        let failure = match result {
            Ok(Received::Whole(head, answer)) => {
                let head = self.pass_on(head);
                let body = answer.body.clone();
                return Response::from_parts(
                    head,
                    Outbound::whole(self, body, Some(Ending::Answered(answer))),
                );
            }
            Ok(Received::Streaming(mut reply, ending)) => {
                let head = std::mem::replace(&mut reply.head, Response::new(()).into_parts().0);
                let head = self.pass_on(head);
                return Response::from_parts(head, Outbound::streaming(self, reply, Some(ending)));
            }
            Err(failure) => failure,
        };
        let trace_id = self
            .arrival
            .as_ref()
            .map(|arrival| arrival.trace.id_hex())
            .unwrap_or_default();
        let (mut head, body) = bad_gateway::for_failure(failure.as_ref(), &trace_id);
        let webhook_is_gone = failure.as_ref().is_some_and(|failure| {
            self.proxy
                .keep_alives
                .on_failure(failure.cause, &self.proxy.upstream)
        });
        // The connections of refused calls would otherwise pile up in the memory that is left.
        let frees_memory =
            self.shared.memory.is_none() && !self.caller.is_h2 && POOL.is_under_pressure();
        self.finish_head(&mut head, webhook_is_gone || frees_memory);
        Response::from_parts(
            head,
            Outbound::whole(self, body, failure.map(Ending::Failed)),
        )
    }

    fn poll_exchange(
        &mut self,
        cx: &mut std::task::Context<'_>,
    ) -> Poll<Result<Received, Failure>> {
        let result = self
            .exchange
            .as_mut()
            .map_or(Poll::Pending, |exchange| exchange.as_mut().poll(cx));
        if result.is_ready() {
            self.exchange = None;
        } else if lock(&self.shared.progress).phase() <= Phase::Send {
            lock(&self.shared.inbound).read_ahead(cx, &self.proxy.read_ahead_memory);
        }
        result
    }

    /// An exchange also fails when the caller's body does. `None` is a caller that went away.
    fn blame(&self, failure: Failure) -> Option<Failure> {
        let inbound = lock(&self.shared.inbound);
        match inbound.state {
            _ if inbound.is_too_large() => Some(too_large(self.proxy.settings.limits.max_body)),
            State::Broken => None,
            _ => Some(failure),
        }
    }

    fn pass_on(&mut self, mut head: response::Parts) -> response::Parts {
        // A webhook that ends a connection which it had kept open is draining, and wants its
        // callers to move to another replica.
        let is_draining =
            headers::says_close(&head.headers) && lock(&self.shared.progress).idled.is_some();
        headers::remove_hop_by_hop(&mut head.headers);
        head.version = http::Version::HTTP_11;
        self.finish_head(&mut head, is_draining);
        head
    }

    fn finish_head(&mut self, head: &mut response::Parts, close: bool) {
        if close || self.proxy.keep_alives.is_retired(self.caller.id) {
            self.caller.close_after(head);
        }
        if let Some(arrival) = &mut self.arrival {
            arrival.trace.status_sent = Some(head.status.as_u16());
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.caller.end_call(self.is_answering);
        let Some(arrival) = self.arrival.take() else {
            return;
        };
        let (proxy, shared) = (self.proxy.clone(), self.shared.clone());
        let observation = Observation::end(
            arrival,
            self.ending.take(),
            &shared,
            proxy.in_flight.fetch_sub(1, Relaxed),
        );
        let is_arriving = lock(&shared.inbound).state == State::Open;
        let grace = proxy.settings.late_answer_grace;
        // A request that the webhook does not have yet is not delivered after its caller has left.
        let is_delivered = || lock(&shared.progress).phase() >= Phase::Wait;
        let exchange = self
            .exchange
            .take()
            .filter(|_| !grace.is_zero() && is_delivered());
        let listening = exchange.and_then(|exchange| {
            Some((
                exchange,
                proxy.late_listeners.clone().try_acquire_owned().ok()?,
            ))
        });
        if listening.is_none() && !is_arriving {
            return observation.submit(&proxy, &shared, None);
        }
        let caller = self.caller.clone();
        self.proxy.tasks.spawn(async move {
            shared.drain().await;
            caller.end_request();
            let mut late = None;
            if let Some((exchange, _permit)) = listening {
                late = match proxy
                    .stopping
                    .run_until_cancelled(tokio::time::timeout(grace, exchange))
                    .await
                {
                    Some(Ok(Ok(Received::Whole(_, answer)))) => Some(Ok(answer)),
                    Some(Ok(Err(failure))) => Some(Err(failure)),
                    _ => None,
                };
            }
            observation.submit(&proxy, &shared, late);
        });
    }
}

fn arrival(proxy: &Proxy, caller: &Caller, head: &http::request::Parts) -> Arrival {
    let mut trace = Trace::under(headers::text(&head.headers, headers::TRACEPARENT));
    trace.sampled = proxy.sampler.samples(&trace);
    trace.state = trace
        .parent
        .and(headers::text(&head.headers, headers::TRACESTATE))
        .filter(|state| state.len() <= 512)
        .map(str::to_owned);
    trace.peer = Some(proxy.peer.clone());

    let routes = &proxy.settings.routes;
    // After a redirect, only the Referer still holds the configured path and the timeout.
    let referer =
        headers::text(&head.headers, header::REFERER).and_then(|url| url.parse::<Uri>().ok());
    let redirected = || routes.find(referer.as_ref()?.path());
    Arrival {
        time: Timestamp::now(),
        start: Instant::now(),
        handshake: caller.begin_call(),
        trace,
        route: routes
            .find(head.uri.path())
            .or_else(redirected)
            .unwrap_or(&routes.fallback)
            .clone(),
        method: head.method.clone(),
        path: crate::util::text::capped(head.uri.path(), crate::record::MAX_NAME),
        budget: headers::budget(&head.uri).or_else(|| headers::budget(referer.as_ref()?)),
        from_apiserver: headers::text(&head.headers, header::USER_AGENT)
            .is_some_and(|agent| agent.starts_with("kube-apiserver-admission")),
        peer: caller.peer,
        http: head.version,
        tls: caller.tls_version,
    }
}

fn too_large(limit: u64) -> Failure {
    Cause::TooLarge.because(format!(
        "the request is larger than the proxy's limit of {}",
        show_size(limit)
    ))
}
