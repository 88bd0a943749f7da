//! Sends spans that are already encoded, which the SDK's exporter cannot. Retries follow the OTLP specification.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::{BufMut, Bytes};
use http::{Request, header};
use opentelemetry_http::HttpClient;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use prost::Message;
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::settings::Settings;
use super::transport::{Http, Transport};
use crate::telemetry::protobuf::Fields;

const METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const RETRIES: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(100);

pub struct TraceExporter {
    pub settings: Settings,
    transport: Transport,
    resource: Vec<u8>,
    scope: Vec<u8>,
}

struct Refusal {
    why: String,
    /// `None` where trying again would not help.
    retry_after: Option<Duration>,
}

impl TraceExporter {
    pub fn new(settings: Settings, resource: &opentelemetry_sdk::Resource) -> Result<Self> {
        let attributes = ResourceAttributesWithSchema::from(resource).attributes.0;
        let (name, version) = ("webhook-tap".into(), env!("CARGO_PKG_VERSION").into());
        Ok(Self {
            transport: Transport::to(&settings)?,
            resource: Resource {
                attributes,
                ..Resource::default()
            }
            .encode_to_vec(),
            scope: InstrumentationScope {
                name,
                version,
                ..InstrumentationScope::default()
            }
            .encode_to_vec(),
            settings,
        })
    }

    /// On giving up, `rest` is the pause that the collector last asked for.
    pub async fn export(
        &self,
        spans: Vec<u8>,
        rest: &mut Duration,
    ) -> Result<ExportTraceServiceResponse, String> {
        let (start, request) = (Instant::now(), self.request_with(spans));
        let mut attempt = 0;
        loop {
            let sent = match &self.transport {
                Transport::Grpc(channel) => self.call(channel, request.clone()).await,
                Transport::Http(client) => self.post(client, request.clone()).await,
            };
            let Refusal { why, retry_after } = match sent {
                Ok(response) => return Ok(response),
                Err(refusal) => refusal,
            };
            let backoff = FIRST_PAUSE.mul_f64(f64::from(1 << attempt) + fastrand::f64());
            let time_left = self.settings.timeout.saturating_sub(start.elapsed());
            match retry_after.map(|asked| asked.max(backoff)) {
                Some(pause) if attempt < RETRIES && pause < time_left => {
                    tokio::time::sleep(pause).await
                }
                _ => {
                    *rest = retry_after.unwrap_or_default().min(LONGEST_REST);
                    return Err(why);
                }
            }
            attempt += 1;
        }
    }

    fn request_with(&self, spans: Vec<u8>) -> Bytes {
        let mut request =
            Vec::with_capacity(self.resource.len() + self.scope.len() + spans.len() + 32);
        request.message(1, |resource_spans| {
            resource_spans.bytes(1, &self.resource);
            resource_spans.message(2, |scope_spans| {
                scope_spans.bytes(1, &self.scope);
                scope_spans.extend_from_slice(&spans);
            });
        });
        request.into()
    }

    async fn post(
        &self,
        client: &Http,
        body: Bytes,
    ) -> Result<ExportTraceServiceResponse, Refusal> {
        let mut request = Request::new(if self.settings.gzip {
            gzip(&body)
        } else {
            body
        });
        (*request.method_mut(), *request.uri_mut()) =
            (http::Method::POST, self.settings.url.clone());
        let headers = request.headers_mut();
        headers.insert(
            header::USER_AGENT,
            const { header::HeaderValue::from_static(super::USER_AGENT) },
        );
        headers.extend(self.settings.headers.clone());
        headers.insert(
            header::CONTENT_TYPE,
            header::HeaderValue::from_static("application/x-protobuf"),
        );
        if self.settings.gzip {
            headers.insert(
                header::CONTENT_ENCODING,
                header::HeaderValue::from_static("gzip"),
            );
        }
        let unreachable = |error: opentelemetry_http::HttpError| Refusal {
            why: error.to_string(),
            retry_after: Some(Duration::ZERO),
        };
        let response = client.send_bytes(request).await.map_err(unreachable)?;
        if response.status().is_success() {
            return Ok(Message::decode(response.into_body()).unwrap_or_default());
        }
        let asked = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|value| value.to_str().ok())
            .and_then(pause_in);
        let is_passing = matches!(response.status().as_u16(), 429 | 502..=504);
        Err(Refusal {
            why: format!("it answered HTTP {}", response.status()),
            retry_after: is_passing.then(|| asked.unwrap_or_default()),
        })
    }

    async fn call(
        &self,
        channel: &Channel,
        body: Bytes,
    ) -> Result<ExportTraceServiceResponse, Refusal> {
        let mut client =
            tonic::client::Grpc::new(channel.clone()).accept_compressed(CompressionEncoding::Gzip);
        if self.settings.gzip {
            client = client.send_compressed(CompressionEncoding::Gzip);
        }
        let metadata = MetadataMap::from_headers(self.settings.headers.clone());
        let request = tonic::Request::from_parts(metadata, http::Extensions::new(), body);
        let answer = match client.ready().await {
            Ok(()) => {
                client
                    .unary(
                        request,
                        http::uri::PathAndQuery::from_static(METHOD),
                        Encoded,
                    )
                    .await
            }
            Err(error) => Err(Status::unavailable(error.to_string())),
        };
        answer.map(tonic::Response::into_inner).map_err(|status| {
            let asked = status
                .get_details_retry_info()
                .and_then(|info| info.retry_delay);
            let retry_after = match status.code() {
                Code::ResourceExhausted => asked,
                Code::Cancelled
                | Code::DeadlineExceeded
                | Code::Aborted
                | Code::OutOfRange
                | Code::Unavailable
                | Code::DataLoss => Some(asked.unwrap_or_default()),
                _ => None,
            };
            Refusal {
                why: format!("gRPC status {:?}: {}", status.code(), status.message()),
                retry_after,
            }
        })
    }
}

fn gzip(bytes: &[u8]) -> Bytes {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    // Writing to memory cannot fail.
    encoder
        .write_all(bytes)
        .and_then(|()| encoder.finish())
        .unwrap_or_default()
        .into()
}

/// `Retry-After` holds seconds or a date.
fn pause_in(retry_after: &str) -> Option<Duration> {
    retry_after
        .parse()
        .map(Duration::from_secs)
        .ok()
        .or_else(|| {
            let time = jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(retry_after)
                .ok()?;
            time.duration_since(jiff::Timestamp::now()).try_into().ok()
        })
}

/// Hands tonic a request as it is.
#[derive(Clone, Copy)]
struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = ExportTraceServiceResponse;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, request: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&request);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = ExportTraceServiceResponse;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<Self::Item>, Status> {
        Message::decode(bytes)
            .map(Some)
            .map_err(|error| Status::internal(error.to_string()))
    }
}
