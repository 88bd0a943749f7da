//! An answer whose head has arrived.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header;
use hyper::body::{Body, Frame, Incoming};

use super::{Connection, Progress, Upstream};
use crate::admission::Answer;
use crate::record::{Cause, Failure, Phase};
use crate::sync::lock;
use crate::units::show_size;

pub struct Reply {
    pub head: http::response::Parts,
    body: Incoming,
    /// Gone once the body has ended.
    connection: Option<Connection>,
    upstream: Arc<Upstream>,
    request_was_whole: bool,
}

impl Reply {
    pub(super) fn new(
        upstream: Arc<Upstream>,
        connection: Connection,
        response: http::Response<Incoming>,
        progress: &Mutex<Progress>,
    ) -> Self {
        let (head, body) = response.into_parts();
        let mut progress = lock(progress);
        progress.enter(Phase::Receive);
        progress.status = Some(head.status.as_u16());
        let mut reply = Self { head, body, connection: Some(connection), upstream, request_was_whole: false };
        // Nobody polls a body that is known to be empty.
        if reply.body.is_end_stream() {
            reply.release(&progress);
        }
        reply
    }

    /// For a request that was handed over in one piece, and so does not mark its own end.
    pub fn after_whole_request(self) -> Self {
        Self { request_was_whole: true, ..self }
    }

    fn release(&mut self, progress: &Progress) {
        // After an early answer the rest of the request would still be on the wire.
        if let Some(connection) =
            self.connection.take().filter(|_| self.request_was_whole || progress.began(Phase::Wait).is_some())
        {
            self.upstream.put_idle(connection);
        }
    }

    pub fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        progress: &Mutex<Progress>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Failure>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose();
        let mut progress = lock(progress);
        let frame = match (frame, &self.connection) {
            (Err(error), Some(connection)) => return Poll::Ready(Err(connection.diagnose(&error, &progress))),
            (frame, _) => frame.ok().flatten(),
        };
        progress.body_received += frame.as_ref().and_then(Frame::data_ref).map_or(0, |data| data.len() as u64);
        if frame.is_none() || self.body.is_end_stream() {
            self.release(&progress);
        }
        Poll::Ready(Ok(frame))
    }

    pub fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    /// Reads the whole body, so that a fault in it can still become an error of our own.
    pub async fn collect(
        mut self,
        limit: u64,
        progress: &Mutex<Progress>,
    ) -> Result<(http::response::Parts, Answer), Failure> {
        let too_large = || {
            Cause::TooLarge.because(format!("the webhook's answer is larger than the limit of {}", show_size(limit)))
        };
        let declared = self.body.size_hint().lower();
        if declared > limit {
            return Err(too_large());
        }
        let mut body = Vec::with_capacity(declared as usize);
        while let Some(frame) = std::future::poll_fn(|cx| self.poll_frame(cx, progress)).await? {
            let data = frame.into_data().unwrap_or_default();
            if (body.len() + data.len()) as u64 > limit {
                return Err(too_large());
            }
            body.extend_from_slice(&data);
        }
        let text = |name| self.head.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let answer = Answer {
            status: self.head.status.as_u16(),
            content_type: text(header::CONTENT_TYPE).map(Into::into),
            gzip: text(header::CONTENT_ENCODING).is_some_and(|coding| coding.eq_ignore_ascii_case("gzip")),
            has_location: text(header::LOCATION).is_some_and(|location| !location.is_empty()),
            has_retry_after: text(header::RETRY_AFTER).is_some_and(|seconds| seconds.parse::<i64>().is_ok()),
            body: body.into(),
        };
        Ok((self.head, answer))
    }
}
