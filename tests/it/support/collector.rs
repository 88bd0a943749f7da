//! An OTLP receiver inside the test, for what a real collector does not show: headers, encoding
//! and TLS, and being slow or unwell on demand.

use std::convert::Infallible;
use std::io::Read;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Either, Empty, Full};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

/// A status that makes the collector take a request, and answer only when the status changes.
pub const HANG: u16 = 0;

/// One request that the collector accepted.
#[derive(Clone)]
pub struct Export {
    pub path: String,
    pub headers: HeaderMap,
    pub was_gzip: bool,
    pub body: Vec<u8>,
}

impl Export {
    fn traces(&self) -> ExportTraceServiceRequest {
        Message::decode(&self.body[..]).unwrap()
    }

    fn spans(&self) -> impl Iterator<Item = Span> {
        self.traces()
            .resource_spans
            .into_iter()
            .flat_map(|found| found.scope_spans)
            .flat_map(|scope| scope.spans)
    }
}

fn is_call(span: &Span) -> bool {
    attribute(&span.attributes, "webhook_tap.outcome").is_some()
}

/// What the collector has received, and how it answers.
#[derive(Default)]
struct CollectorState {
    exports: Mutex<Vec<Export>>,
    status: AtomicU16,
    rejected: AtomicU16,
    refusals: AtomicU16,
    changes: tokio::sync::watch::Sender<()>,
}

/// An OTLP receiver on loopback, which stops when it is dropped.
pub struct Collector {
    pub url: String,
    state: Arc<CollectorState>,
    _runtime: tokio::runtime::Runtime,
}

impl Collector {
    pub fn start() -> Self {
        Self::on(0, false, None)
    }

    pub fn on(port: u16, grpc: bool, tls: Option<Arc<ServerConfig>>) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind(super::loopback(port)))
            .unwrap();
        let url = format!(
            "{}://{}",
            if tls.is_some() { "https" } else { "http" },
            listener.local_addr().unwrap()
        );
        let state = Arc::new(CollectorState {
            status: 200.into(),
            ..CollectorState::default()
        });
        let shared = state.clone();
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                match tls.clone() {
                    None => {
                        tokio::spawn(serve(socket, grpc, shared.clone()));
                    }
                    Some(config) => {
                        if let Ok(stream) =
                            tokio_rustls::TlsAcceptor::from(config).accept(socket).await
                        {
                            tokio::spawn(serve(stream, grpc, shared.clone()));
                        }
                    }
                }
            }
        });
        Self {
            url,
            state,
            _runtime: runtime,
        }
    }

    /// Sets the status of the answers. 503 also asks for an hour's pause.
    pub fn answer_with(&self, status: u16) {
        self.state.status.store(status, SeqCst);
        self.state.changes.send_replace(());
    }

    /// Rejects this many spans of each batch, with the status 200.
    pub fn reject_spans(&self, count: u16) {
        self.state.rejected.store(count, SeqCst);
    }

    /// How many requests with spans got a status other than 200.
    pub fn refusals(&self) -> u16 {
        self.state.refusals.load(SeqCst)
    }

    /// `signal` is `trace` or `metrics`.
    pub fn exports(&self, signal: &str) -> Vec<Export> {
        self.state
            .exports
            .lock()
            .unwrap()
            .iter()
            .filter(|export| export.path.contains(signal))
            .cloned()
            .collect()
    }

    pub fn traces(&self) -> Vec<ExportTraceServiceRequest> {
        self.exports("trace").iter().map(Export::traces).collect()
    }

    pub fn spans(&self) -> Vec<Span> {
        self.exports("trace")
            .iter()
            .flat_map(Export::spans)
            .collect()
    }

    /// The server span of each call.
    pub fn calls(&self) -> Vec<Span> {
        self.spans().into_iter().filter(is_call).collect()
    }

    /// Forgets every export so far, and returns how many calls they held.
    pub fn take_calls(&self) -> usize {
        let exports = std::mem::take(&mut *self.state.exports.lock().unwrap());
        exports
            .iter()
            .filter(|export| export.path.contains("trace"))
            .flat_map(Export::spans)
            .filter(is_call)
            .count()
    }

    pub fn metric_names(&self) -> Vec<String> {
        self.metrics().map(|metric| metric.name).collect()
    }

    pub fn metrics(&self) -> impl Iterator<Item = Metric> + use<> {
        let requests = self
            .exports("metrics")
            .into_iter()
            .map(|export| ExportMetricsServiceRequest::decode(&export.body[..]).unwrap());
        let scopes = requests
            .flat_map(|request| request.resource_metrics)
            .flat_map(|found| found.scope_metrics);
        scopes.flat_map(|scope| scope.metrics)
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    grpc: bool,
    state: Arc<CollectorState>,
) {
    let service = service_fn(move |request: Request<hyper::body::Incoming>| {
        let state = state.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await?.to_bytes();
            let (was_gzip, payload) = if grpc {
                (body[0] == 1, &body[5..])
            } else {
                (head.headers.contains_key("content-encoding"), &body[..])
            };
            let mut body = payload.to_vec();
            if was_gzip {
                body.clear();
                flate2::read::GzDecoder::new(payload)
                    .read_to_end(&mut body)
                    .unwrap();
            }
            let _ = state
                .changes
                .subscribe()
                .wait_for(|()| state.status.load(SeqCst) != HANG)
                .await;
            let status = state.status.load(SeqCst);
            if status != 200 && head.uri.path().contains("trace") {
                state.refusals.fetch_add(1, SeqCst);
            }
            if status == 200 {
                let export = Export {
                    path: head.uri.path().into(),
                    headers: head.headers,
                    was_gzip,
                    body,
                };
                state.exports.lock().unwrap().push(export);
            }
            if grpc && status == 503 {
                let details = ErrorDetails::with_retry_info(Some(Duration::from_secs(3600)));
                let busy = Status::with_error_details(Code::Unavailable, "busy", details);
                let (head, ()) = busy.into_http::<()>().into_parts();
                return Ok(Response::from_parts(
                    head,
                    Either::Left(Empty::<Bytes>::new()),
                ));
            }
            let rejected_spans = i64::from(state.rejected.load(SeqCst));
            let partial_success = (rejected_spans > 0).then(|| ExportTracePartialSuccess {
                rejected_spans,
                error_message: "too old".into(),
            });
            let answer = ExportTraceServiceResponse { partial_success }.encode_to_vec();
            let frame = [0, 0, 0, 0, answer.len() as u8];
            let mut trailers = None;
            if grpc {
                let mut ok = HeaderMap::new();
                ok.insert("grpc-status", 0.into());
                trailers = Some(Ok::<_, Infallible>(ok));
            }
            let body = Full::new(Bytes::from(
                [if grpc { &frame[..] } else { &[] }, &answer].concat(),
            ))
            .with_trailers(std::future::ready(trailers));
            Ok::<_, hyper::Error>(
                Response::builder()
                    .status(status)
                    .header("retry-after", if status == 503 { 3600 } else { 0 })
                    .body(Either::Right(body))
                    .unwrap(),
            )
        }
    });
    let _ = if grpc {
        http2::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(stream), service)
            .await
    } else {
        http1::Builder::new()
            .serve_connection(TokioIo::new(stream), service)
            .await
    };
}

pub fn attribute(attributes: &[KeyValue], key: &str) -> Option<String> {
    Some(
        match attributes
            .iter()
            .find(|pair| pair.key == key)?
            .value
            .clone()?
            .value?
        {
            Value::StringValue(text) => text,
            Value::BoolValue(flag) => flag.to_string(),
            Value::IntValue(number) => number.to_string(),
            Value::DoubleValue(number) => number.to_string(),
            other => format!("{other:?}"),
        },
    )
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
