//! A request on its way to the webhook.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::{HeaderMap, Request, header};
use hyper::body::{Body as _, Frame};
use tokio::io::AsyncWrite;

use super::Body;

pub struct Sending {
    /// `None` once its end is in the queue.
    body: Option<Body>,
    chunked: bool,
    queue: VecDeque<Bytes>,
    holds_data: bool,
    pub sent: u64,
}

impl Sending {
    pub fn new(request: Request<Body>) -> Self {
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
            body: (length != Some(0)).then_some(body),
            chunked: length.is_none(),
            queue,
            holds_data: false,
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
            if let Some(body) = self.body.as_mut().filter(|_| !self.holds_data)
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
            slices
                .iter_mut()
                .zip(&self.queue)
                .for_each(|(slice, piece)| *slice = IoSlice::new(piece));
            let pieces = &slices[..self.queue.len().min(slices.len())];
            match ready!(Pin::new(&mut *stream).poll_write_vectored(cx, pieces))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.advance(written),
            }
        }
    }

    fn add(&mut self, frame: Option<Frame<Bytes>>) {
        match frame.map(Frame::into_data) {
            Some(Ok(data)) if data.is_empty() => {}
            Some(Ok(data)) => {
                self.holds_data = true;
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
            last => self.end(last.and_then(|frame| frame.err()?.into_trailers().ok())),
        }
    }

    fn end(&mut self, trailers: Option<HeaderMap>) {
        self.body = None;
        if self.chunked {
            let mut text = b"0\r\n".to_vec();
            trailers
                .iter()
                .for_each(|trailers| write_headers(trailers, &mut text));
            text.extend_from_slice(b"\r\n");
            self.queue.push_back(text.into());
        }
    }

    fn advance(&mut self, mut written: usize) {
        self.sent += written as u64;
        while let Some(piece) = self.queue.front_mut() {
            if written < piece.len() {
                return piece.advance(written);
            }
            written -= piece.len();
            self.queue.pop_front();
        }
        self.holds_data = false;
    }
}

/// In Title-Case, as Go writes them; some webhooks look headers up by that exact spelling.
fn write_headers(headers: &HeaderMap, out: &mut Vec<u8>) {
    // The framing follows from the body alone, so that no header can contradict it.
    let is_framing = |name| name == header::CONTENT_LENGTH || name == header::TRANSFER_ENCODING;
    for (name, value) in headers.iter().filter(|(name, _)| !is_framing(*name)) {
        let mut previous = b'-';
        out.extend(name.as_str().bytes().map(|byte| {
            match std::mem::replace(&mut previous, byte) {
                b'-' => byte.to_ascii_uppercase(),
                _ => byte,
            }
        }));
        for part in [b": ", value.as_bytes(), b"\r\n"] {
            out.extend_from_slice(part);
        }
    }
}
