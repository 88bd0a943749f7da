//! One exchange on a connection, and the answer whose head it has brought.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Method, Request, StatusCode, header};

use super::head::{Framing, Head, HeadReader};
use super::response_reader::{Ending, ResponseReader};
use super::sending::Sending;
use super::{Body, Connection, Progress, Upstream};
use crate::admission::Answer;
use crate::record::{Cause, Failure, Phase};
use crate::util::memory_budget::{MemoryBudget, Share};
use crate::util::sync::lock;
use crate::util::units::show_size;

/// An answer up to this size is always gathered, however many others are.
const ALWAYS_GATHERED: u64 = 16 << 10;

/// Dropping it closes the connection, which is how a cancellation is passed on.
struct Exchange {
    connection: Connection,
    /// A webhook may answer while it still reads.
    sending: Option<Sending>,
}

impl Exchange {
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        progress: &Mutex<Progress>,
        read: impl FnOnce(&mut ResponseReader, &mut Context<'_>) -> Poll<Result<T, Ending>>,
    ) -> Poll<Result<T, Failure>> {
        let responses = &mut self.connection.responses;
        let sent = self.sending.as_mut().map_or(Poll::Pending, |sending| {
            sending.poll(cx, &mut responses.stream)
        });
        let mut progress = lock(progress);
        progress.sent = self
            .sending
            .as_ref()
            .map_or(progress.sent, |sending| sending.sent);
        let result = match sent {
            Poll::Ready(Err(error)) => Poll::Ready(Err(error.into())),
            Poll::Ready(Ok(())) => {
                self.sending = None;
                progress.enter(Phase::Wait);
                read(responses, cx)
            }
            Poll::Pending => read(responses, cx),
        };
        progress.received = responses.received;
        result.map_err(|ending| self.connection.diagnose(ending, &progress))
    }
}

pub struct Reply {
    pub head: http::response::Parts,
    framing: Framing,
    keeps_alive: bool,
    /// Gone once the body has ended.
    exchange: Option<Exchange>,
    upstream: Arc<Upstream>,
    /// Read, and not yet handed on.
    body: Vec<u8>,
    limit: u64,
    share: Option<Share>,
}

impl Reply {
    pub(super) async fn to(
        request: Request<Body>,
        connection: Connection,
        upstream: &Arc<Upstream>,
        progress: &Mutex<Progress>,
    ) -> Result<Self, Failure> {
        let method = request.method().clone();
        let mut exchange = Exchange {
            connection,
            sending: Some(Sending::new(request)),
        };
        let mut reader = HeadReader::default();
        let Head {
            parts: head,
            mut framing,
            mut keeps_alive,
        } = poll_fn(|cx| {
            exchange.poll(cx, progress, |responses, cx| {
                responses.poll_head(cx, &mut reader)
            })
        })
        .await?;
        let mut progress = lock(progress);
        progress.enter(Phase::Receive);
        progress.status = Some(head.status.as_u16());

        let leaves_http = head.status == StatusCode::SWITCHING_PROTOCOLS
            || (method == Method::CONNECT && head.status.is_success());
        if leaves_http || method == Method::HEAD || matches!(head.status.as_u16(), 204 | 304) {
            framing = Framing::Length(0);
        }
        keeps_alive &= !leaves_http && !matches!(framing, Framing::UntilClose);
        let (exchange, upstream) = (Some(exchange), upstream.clone());
        let mut reply = Self {
            head,
            framing,
            keeps_alive,
            exchange,
            upstream,
            body: Vec::new(),
            limit: u64::MAX,
            share: None,
        };
        if matches!(reply.framing, Framing::Length(0)) {
            reply.release();
        }
        Ok(reply)
    }

    fn release(&mut self) {
        // After an early answer the rest of the request would still be on the socket.
        if let Some(Exchange {
            connection,
            sending: None,
        }) = self.exchange.take().filter(|_| self.keeps_alive)
        {
            self.upstream.put_idle(connection);
        }
    }

    fn poll_more(
        &mut self,
        cx: &mut Context<'_>,
        progress: &Mutex<Progress>,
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
        let detail = || {
            format!(
                "the webhook's answer is larger than the limit of {}",
                show_size(self.limit)
            )
        };
        if size > self.limit {
            Err(Cause::TooLarge.because(detail()))
        } else {
            Ok(())
        }
    }

    /// The next piece of a body that is passed on as it comes.
    pub fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        progress: &Mutex<Progress>,
    ) -> Poll<Result<Option<Bytes>, Failure>> {
        while self.body.is_empty() && self.exchange.is_some() {
            ready!(self.poll_more(cx, progress))?;
        }
        Poll::Ready(Ok((!self.body.is_empty()).then(|| self.take_body())))
    }

    pub fn is_end_stream(&self) -> bool {
        self.exchange.is_none() && self.body.is_empty()
    }

    /// Reads the whole body, so that a fault in it can still become an error of our own. Returns false, with the rest
    /// unread, if `memory` has no room for it.
    pub async fn gather(
        &mut self,
        limit: u64,
        memory: &Arc<MemoryBudget>,
        progress: &Mutex<Progress>,
    ) -> Result<bool, Failure> {
        self.limit = limit;
        let declared = if let Framing::Length(length) = self.framing {
            length
        } else {
            0
        };
        self.check_size(declared)?;
        while self.exchange.is_some() {
            let size = declared.max(self.body.len() as u64);
            if size > ALWAYS_GATHERED
                && !self
                    .share
                    .get_or_insert_with(|| memory.share())
                    .grow_to(size)
            {
                return Ok(false);
            }
            self.body.reserve_exact(size as usize - self.body.len());
            poll_fn(|cx| self.poll_more(cx, progress)).await?;
        }
        Ok(true)
    }

    pub fn into_answer(mut self) -> (http::response::Parts, Answer) {
        let body = self.take_body();
        let text = |name| {
            self.head
                .headers
                .get(name)
                .map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        let answer = Answer {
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
        match self.share.take() {
            Some(share) => share.attach(bytes),
            None => bytes.into(),
        }
    }
}
