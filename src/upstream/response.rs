//! One exchange on a connection, and the answer whose head it has brought.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Method, Request, StatusCode, header};

use super::connection::UpstreamConnection;
use super::request_writer::RequestWriter;
use super::response_head::{BodyFraming, HeadReader, ResponseHead};
use super::response_reader::{ConnectionEnd, ResponseReader};
use super::{CallProgress, UpstreamPool, UpstreamRequestBody, failure_cause};
use crate::admission::WebhookResponse;
use crate::record::{Cause, Failure, Phase};
use crate::util::memory_budget::{MemoryBudget, MemoryReservation};
use crate::util::sync::lock;
use crate::util::units::show_size;

/// The size up to which an answer is buffered however many others are.
const ALWAYS_BUFFERED: u64 = 16 << 10;

/// A connection while it carries one request and its answer. Dropping it closes the connection,
/// which is how a cancellation is passed on.
struct HttpExchange {
    connection: UpstreamConnection,
    /// What is left of the request. A webhook may answer while it still reads.
    request: Option<RequestWriter>,
}

impl HttpExchange {
    /// Writes more of the request, and reads with `read`.
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        progress: &Mutex<CallProgress>,
        read: impl FnOnce(&mut ResponseReader, &mut Context<'_>) -> Poll<Result<T, ConnectionEnd>>,
    ) -> Poll<Result<T, Failure>> {
        let responses = &mut self.connection.responses;
        let written = match &mut self.request {
            Some(request) => request.poll(cx, &mut responses.stream),
            None => Poll::Pending,
        };
        let mut progress = lock(progress);
        if let Some(request) = &self.request {
            progress.sent = request.sent;
        }
        let result = match written {
            Poll::Ready(Err(error)) => Poll::Ready(Err(error.into())),
            Poll::Ready(Ok(())) => {
                self.request = None;
                progress.enter(Phase::Wait);
                read(responses, cx)
            }
            Poll::Pending => read(responses, cx),
        };
        progress.received = responses.received;
        let handshake = self.connection.handshake.as_deref();
        result.map_err(|end| failure_cause::of_exchange(end, handshake, &progress))
    }
}

/// A webhook's answer, of which the head has been read.
pub struct UpstreamResponse {
    pub head: http::response::Parts,
    framing: BodyFraming,
    keeps_alive: bool,
    /// This is gone once the body has ended.
    exchange: Option<HttpExchange>,
    pool: Arc<UpstreamPool>,
    /// What has been read of the body, and not yet handed on.
    body: Vec<u8>,
    /// The largest body that is allowed.
    limit: u64,
    reservation: Option<MemoryReservation>,
}

impl UpstreamResponse {
    /// Sends the request on this connection, and reads the head of its answer.
    pub(super) async fn receive(
        request: Request<UpstreamRequestBody>,
        connection: UpstreamConnection,
        pool: &Arc<UpstreamPool>,
        progress: &Mutex<CallProgress>,
    ) -> Result<Self, Failure> {
        let method = request.method().clone();
        let mut exchange = HttpExchange {
            connection,
            request: Some(RequestWriter::new(request)),
        };
        let mut reader = HeadReader::default();
        let read_head = |cx: &mut Context<'_>| {
            exchange.poll(cx, progress, |responses, cx| {
                responses.poll_head(cx, &mut reader)
            })
        };
        let ResponseHead {
            parts: head,
            mut framing,
            mut keeps_alive,
        } = poll_fn(read_head).await?;
        let mut progress = lock(progress);
        progress.enter(Phase::Receive);
        progress.status = Some(head.status.as_u16());

        let leaves_http = head.status == StatusCode::SWITCHING_PROTOCOLS
            || (method == Method::CONNECT && head.status.is_success());
        if leaves_http || method == Method::HEAD || matches!(head.status.as_u16(), 204 | 304) {
            framing = BodyFraming::Length(0);
        }
        keeps_alive &= !leaves_http && !matches!(framing, BodyFraming::UntilClose);

        let mut response = Self {
            head,
            framing,
            keeps_alive,
            exchange: Some(exchange),
            pool: pool.clone(),
            body: Vec::new(),
            limit: u64::MAX,
            reservation: None,
        };
        if matches!(response.framing, BodyFraming::Length(0)) {
            response.release();
        }
        Ok(response)
    }

    /// Gives the connection back to the pool if it can carry another call, and otherwise closes it.
    fn release(&mut self) {
        let Some(exchange) = self.exchange.take() else {
            return;
        };
        // After an early answer the rest of the request would still be on the socket.
        if self.keeps_alive && exchange.request.is_none() {
            self.pool.put_idle(exchange.connection);
        }
    }

    /// Adds what has arrived of the body to `self.body`.
    fn poll_more(
        &mut self,
        cx: &mut Context<'_>,
        progress: &Mutex<CallProgress>,
    ) -> Poll<Result<(), Failure>> {
        let Self {
            exchange: Some(exchange),
            framing,
            body,
            ..
        } = self
        else {
            return Poll::Ready(Ok(()));
        };
        let before = body.len();
        let has_ended = ready!(exchange.poll(cx, progress, |responses, cx| {
            responses.poll_body(cx, framing, body)
        }))?;
        let mut progress = lock(progress);
        progress.body_received += (body.len() - before) as u64;
        self.check_size(progress.body_received)?;
        if has_ended {
            progress.has_whole_body = true;
            self.release();
        }
        Poll::Ready(Ok(()))
    }

    fn check_size(&self, size: u64) -> Result<(), Failure> {
        if size > self.limit {
            let limit = show_size(self.limit);
            let detail = format!("the webhook's answer is larger than the limit of {limit}");
            return Err(Cause::TooLarge.because(detail));
        }
        Ok(())
    }

    /// The next piece of a body that is passed on as it comes.
    pub fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        progress: &Mutex<CallProgress>,
    ) -> Poll<Result<Option<Bytes>, Failure>> {
        while self.body.is_empty() && self.exchange.is_some() {
            ready!(self.poll_more(cx, progress))?;
        }
        if self.body.is_empty() {
            return Poll::Ready(Ok(None));
        }
        Poll::Ready(Ok(Some(self.take_body())))
    }

    pub fn is_end_stream(&self) -> bool {
        self.exchange.is_none() && self.body.is_empty()
    }

    /// Reads the whole body, so that a fault in it can still become an error of our own. Returns
    /// false, with the rest unread, if `memory` has no room for it.
    pub async fn buffer_body(
        &mut self,
        limit: u64,
        memory: &Arc<MemoryBudget>,
        progress: &Mutex<CallProgress>,
    ) -> Result<bool, Failure> {
        self.limit = limit;
        let declared = match self.framing {
            BodyFraming::Length(length) => length,
            _ => 0,
        };
        self.check_size(declared)?;
        while self.exchange.is_some() {
            let size = declared.max(self.body.len() as u64);
            if size > ALWAYS_BUFFERED {
                let reservation = self.reservation.get_or_insert_with(|| memory.reservation());
                if !reservation.grow_to(size) {
                    return Ok(false);
                }
            }
            self.body.reserve_exact(size as usize - self.body.len());
            poll_fn(|cx| self.poll_more(cx, progress)).await?;
        }
        Ok(true)
    }

    /// The head and the answer to judge, once the body is buffered.
    pub fn into_answer(mut self) -> (http::response::Parts, WebhookResponse) {
        let body = self.take_body();
        let text = |name| {
            self.head
                .headers
                .get(name)
                .map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        let answer = WebhookResponse {
            status: self.head.status.as_u16(),
            content_type: text(header::CONTENT_TYPE).map(Into::into),
            gzip: text(header::CONTENT_ENCODING)
                .is_some_and(|coding| coding.eq_ignore_ascii_case("gzip")),
            has_location: text(header::LOCATION).is_some_and(|location| !location.is_empty()),
            has_retry_after: text(header::RETRY_AFTER)
                .is_some_and(|seconds| seconds.parse::<i64>().is_ok()),
            body,
        };
        (self.head, answer)
    }

    fn take_body(&mut self) -> Bytes {
        let bytes = std::mem::take(&mut self.body);
        match self.reservation.take() {
            Some(reservation) => reservation.attach(bytes),
            None => bytes.into(),
        }
    }
}
