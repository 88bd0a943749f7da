//! The answer on its way to the caller. It holds the call, which ends when hyper lets go of it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header, response};
use hyper::body::{Body, Frame, SizeHint};

use super::call::Call;
use super::observation::Ending;
use crate::record::{Cause, Failure};
use crate::upstream::Reply;

/// A large answer is handed over in pieces, so that a hang-up in the middle of it is seen.
const PIECE: usize = 256 << 10;

pub struct Outbound {
    call: Call,
    source: Source,
}

enum Source {
    /// The ending applies once the last byte is handed over.
    Whole(Bytes, Option<Ending>),
    Streaming(Box<Reply>),
}

impl Outbound {
    pub fn whole(mut call: Call, body: Bytes, ending: Ending) -> Self {
        let mut pending = Some(ending);
        if body.len() <= PIECE {
            call.ending = pending.take();
        }
        Self { call, source: Source::Whole(body, pending) }
    }

    pub fn error(call: Call, body: Bytes) -> Self {
        Self { call, source: Source::Whole(body, None) }
    }

    pub fn streaming(mut call: Call, reply: Box<Reply>) -> Self {
        call.ending = Some(Ending::Streamed);
        Self { call, source: Source::Streaming(reply) }
    }
}

impl Body for Outbound {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { call, source } = self.get_mut();
        Poll::Ready(match source {
            Source::Whole(body, _) if body.is_empty() => None,
            Source::Whole(body, pending) => {
                let piece = body.split_to(body.len().min(PIECE));
                if let Some(ending) = pending.take_if(|_| body.is_empty()) {
                    call.ending = Some(ending);
                }
                Some(Ok(Frame::data(piece)))
            }
            Source::Streaming(reply) => ready!(reply.poll_frame(cx, &call.shared.progress))
                .map_err(|failure| {
                    call.ending = Some(Ending::Failed(failure));
                    io::ErrorKind::ConnectionAborted.into()
                })
                .transpose(),
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Whole(body, _) => body.is_empty(),
            Source::Streaming(reply) => reply.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Whole(body, _) => SizeHint::with_exact(body.len() as u64),
            Source::Streaming(_) => SizeHint::default(),
        }
    }
}

/// Our own failure. `failurePolicy` applies to it, and kubectl prints a `Status` message as it is.
/// It never has `Retry-After`, which would make the apiserver send the call again.
pub fn bad_gateway(failure: Option<&Failure>, trace_id: &str) -> (response::Parts, Bytes) {
    let broken = Cause::CallerCancelled.because("the request's body broke off");
    let Failure { cause, detail } = failure.unwrap_or(&broken);
    status(&format!("webhook-tap: {cause}: {} (trace {trace_id})", crate::text::printable(detail)), Some(*cause))
}

pub fn status(message: &str, cause: Option<Cause>) -> (response::Parts, Bytes) {
    let status = serde_json::json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": "InternalError",
        "details": {"causes": [{"reason": cause}]},
        "code": 502,
    });
    let (mut head, ()) = Response::new(()).into_parts();
    head.status = StatusCode::BAD_GATEWAY;
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    (head, status.to_string().into())
}
