//! A request on its way to the webhook.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::{HeaderMap, Request, header};
use hyper::body::{Body as _, Frame};
use tokio::io::AsyncWrite;

use super::UpstreamRequestBody;

/// A request that is being written to the webhook as HTTP/1.1.
pub struct RequestWriter {
    /// This is `None` once its end is in the queue.
    body: Option<UpstreamRequestBody>,
    chunked: bool,
    /// The pieces that are ready to be written.
    queue: VecDeque<Bytes>,
    /// Whether a piece of the body is in the queue. The next is read only once that is written.
    has_queued_data: bool,
    pub sent: u64,
}

impl RequestWriter {
    pub fn new(request: Request<UpstreamRequestBody>) -> Self {
        let (head, body) = request.into_parts();
        let length = if body.is_end_stream() {
            Some(0)
        } else {
            body.size_hint().exact()
        };

        let mut text = Vec::with_capacity(512);
        let target = head
            .uri
            .path_and_query()
            .map_or_else(|| head.uri.host().unwrap_or("/"), |path| path.as_str());
        for part in [head.method.as_str(), " ", target, " HTTP/1.1\r\n"] {
            text.extend_from_slice(part.as_bytes());
        }
        write_headers(&head.headers, &mut text);
        let _ = match length {
            Some(0) if !head.headers.contains_key(header::CONTENT_LENGTH) => {
                text.write_all(b"\r\n")
            }
            Some(length) => write!(text, "Content-Length: {length}\r\n\r\n"),
            None => text.write_all(b"Transfer-Encoding: chunked\r\n\r\n"),
        };
        let mut queue = VecDeque::with_capacity(4);
        queue.push_back(text.into());
        Self {
            body: if length == Some(0) { None } else { Some(body) },
            chunked: length.is_none(),
            queue,
            has_queued_data: false,
            sent: 0,
        }
    }

    /// Ends once the socket has taken the whole request.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        loop {
            if !self.has_queued_data
                && let Some(body) = &mut self.body
                && let Poll::Ready(frame) = Pin::new(body).poll_frame(cx)?
            {
                self.add(frame);
                continue;
            }
            if self.queue.is_empty() {
                ready!(Pin::new(&mut *stream).poll_flush(cx))?;
                return if self.body.is_none() {
                    Poll::Ready(Ok(()))
                } else {
                    Poll::Pending
                };
            }
            let mut slices = [IoSlice::new(&[]); 5];
            for (slice, piece) in slices.iter_mut().zip(&self.queue) {
                *slice = IoSlice::new(piece);
            }
            let pieces = &slices[..self.queue.len().min(slices.len())];
            match ready!(Pin::new(&mut *stream).poll_write_vectored(cx, pieces))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.advance(written),
            }
        }
    }

    /// Queues the body's next frame, or its end.
    fn add(&mut self, frame: Option<Frame<Bytes>>) {
        match frame.map(Frame::into_data) {
            Some(Ok(data)) if data.is_empty() => {}
            Some(Ok(data)) => {
                self.has_queued_data = true;
                if self.chunked {
                    self.queue
                        .extend([format!("{:x}\r\n", data.len()).into(), data, "\r\n".into()])
                } else {
                    self.queue.push_back(data)
                }
                if self.body.as_ref().is_some_and(|body| body.is_end_stream()) {
                    self.end(None);
                }
            }
            Some(Err(frame)) => self.end(frame.into_trailers().ok()),
            None => self.end(None),
        }
    }

    fn end(&mut self, trailers: Option<HeaderMap>) {
        self.body = None;
        if self.chunked {
            let mut text = b"0\r\n".to_vec();
            if let Some(trailers) = &trailers {
                write_headers(trailers, &mut text);
            }
            text.extend_from_slice(b"\r\n");
            self.queue.push_back(text.into());
        }
    }

    /// Takes bytes that were written off the queue.
    fn advance(&mut self, mut written: usize) {
        self.sent += written as u64;
        while let Some(piece) = self.queue.front_mut() {
            if written < piece.len() {
                return piece.advance(written);
            }
            written -= piece.len();
            self.queue.pop_front();
        }
        self.has_queued_data = false;
    }
}

/// Writes headers in Title-Case, as Go does. Some webhooks look them up by that exact spelling.
fn write_headers(headers: &HeaderMap, out: &mut Vec<u8>) {
    // The framing follows from the body alone, so that no header can contradict it.
    let is_framing = |name| name == header::CONTENT_LENGTH || name == header::TRANSFER_ENCODING;
    for (name, value) in headers.iter().filter(|(name, _)| !is_framing(*name)) {
        let mut starts_word = true;
        out.extend(name.as_str().bytes().map(|byte| {
            let written = if starts_word {
                byte.to_ascii_uppercase()
            } else {
                byte
            };
            starts_word = byte == b'-';
            written
        }));
        for part in [b": ", value.as_bytes(), b"\r\n"] {
            out.extend_from_slice(part);
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Full, StreamBody};

    use super::*;

    async fn written(body: UpstreamRequestBody) -> String {
        let request = Request::post("/a?b")
            .header("x-my-header", "v")
            .header("content-length", "99");
        let mut writer = RequestWriter::new(request.body(body).unwrap());
        let mut socket = Vec::new();
        std::future::poll_fn(|cx| writer.poll(cx, &mut socket))
            .await
            .unwrap();
        assert_eq!(writer.sent, socket.len() as u64);
        String::from_utf8(socket).unwrap()
    }

    #[tokio::test]
    async fn the_framing_follows_from_the_body_and_names_are_in_title_case() {
        let start = "POST /a?b HTTP/1.1\r\nX-My-Header: v\r\n";
        let known = Full::new(Bytes::from("{}")).map_err(io::Error::other);
        assert_eq!(
            written(known.boxed_unsync()).await,
            format!("{start}Content-Length: 2\r\n\r\n{{}}")
        );

        let frames = ["ab", "", "c"].map(|data| Ok(Frame::data(Bytes::from(data))));
        let unknown = StreamBody::new(futures_util::stream::iter(frames));
        assert_eq!(
            written(unknown.boxed_unsync()).await,
            format!("{start}Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")
        );
    }
}
