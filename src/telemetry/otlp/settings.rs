//! The standard `OTEL_*` variables for one signal.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::feedback::Feedback;
use crate::net::target::Target;
use crate::telemetry::variable;
use crate::tls::{Bundle, ClientTls, Current, FileSource, Verification};

#[derive(Clone, Copy, Debug)]
pub enum Signal {
    Traces,
    Metrics,
}

impl Signal {
    pub fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
        }
    }

    /// The signal's own variable, or else the general one, with the name that was used.
    fn option(self, suffix: &str) -> Option<(String, String)> {
        [
            format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.name().to_uppercase()),
            format!("OTEL_EXPORTER_OTLP_{suffix}"),
        ]
        .into_iter()
        .find_map(|name| variable(&name).map(|value| (name, value)))
    }

    fn file(self, suffix: &str) -> Option<FileSource> {
        self.option(suffix)
            .map(|(name, path)| FileSource::new(&name, Path::new(&path)))
    }
}

pub struct Settings {
    pub signal: Signal,
    pub grpc: bool,
    pub url: Uri,
    pub tls: Option<ClientTls>,
    pub timeout: Duration,
    pub gzip: bool,
    pub headers: HeaderMap,
    /// Filled by the transport, and taken after each export.
    pub feedback: Arc<Mutex<Feedback>>,
}

pub fn number(name: &str) -> Result<Option<u64>> {
    let parse = |text: String| {
        text.parse::<u32>()
            .map_err(|_| anyhow!("{name} is {text:?}; give a whole number, with no unit"))
    };
    Ok(variable(name)
        .map(parse)
        .transpose()?
        .map(u64::from)
        .filter(|number| *number > 0))
}

impl Settings {
    /// `None` unless an endpoint is named and the signal is not switched off.
    pub fn from_env(signal: Signal) -> Result<Option<Self>> {
        let is_true =
            |value: Option<String>| value.is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let Some((endpoint_name, mut endpoint)) = signal
            .option("ENDPOINT")
            .filter(|_| !is_true(variable("OTEL_SDK_DISABLED")))
        else {
            return Ok(None);
        };
        let exporter_name = format!("OTEL_{}_EXPORTER", signal.name().to_uppercase());
        match variable(&exporter_name).map(|list| list.to_ascii_lowercase()) {
            Some(list) if list.split(',').any(|name| name.trim() == "otlp") => {}
            Some(list) if list == "none" || list == "prometheus" => return Ok(None),
            Some(other) => bail!("{exporter_name} is {other:?}; use otlp or none"),
            None => {}
        }
        let grpc = match signal.option("PROTOCOL") {
            Some((_, protocol)) if protocol.eq_ignore_ascii_case("grpc") => true,
            Some((name, other)) if !other.eq_ignore_ascii_case("http/protobuf") => {
                bail!("{name} is {other:?}; use grpc or http/protobuf")
            }
            _ => false,
        };
        let gzip = match signal.option("COMPRESSION") {
            Some((name, other)) if other != "gzip" && other != "none" => {
                bail!("{name} is {other:?}; use gzip or none")
            }
            chosen => chosen.is_some_and(|(_, compression)| compression == "gzip"),
        };
        let headers = signal
            .option("HEADERS")
            .map(|(name, list)| headers_in(&list).context(name))
            .transpose()?;
        if grpc && !endpoint.contains("://") {
            let insecure = is_true(signal.option("INSECURE").map(|(_, value)| value));
            endpoint = format!("{}://{endpoint}", if insecure { "http" } else { "https" });
        }
        let (target, _) = Target::parse_url(&endpoint)
            .map_err(|why| anyhow!("{endpoint_name} is not a usable URL: {why}"))?;
        if !grpc && endpoint_name == "OTEL_EXPORTER_OTLP_ENDPOINT" {
            endpoint = format!("{}/v1/{}", endpoint.trim_end_matches('/'), signal.name());
        }
        let timeout = signal
            .option("TIMEOUT")
            .map(|(name, _)| number(&name))
            .transpose()?
            .flatten();
        Ok(Some(Self {
            signal,
            grpc,
            url: endpoint.parse().with_context(|| endpoint_name)?,
            tls: target.tls.then(|| tls(signal, &target)).transpose()?,
            timeout: Duration::from_millis(timeout.unwrap_or(10_000)),
            gzip,
            headers: headers.unwrap_or_default(),
            feedback: Arc::default(),
        }))
    }
}

fn tls(signal: Signal, target: &Target) -> Result<ClientTls> {
    let bundle = signal.file("CERTIFICATE").map_or_else(
        || Ok(Current::fixed(Bundle::system())),
        FileSource::follow_bundle,
    )?;
    let identity = match (signal.file("CLIENT_CERTIFICATE"), signal.file("CLIENT_KEY")) {
        (Some(chain), Some(key)) => Some(chain.follow_identity(key, false)?),
        (None, None) => None,
        _ => bail!(
            "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY, or neither"
        ),
    };
    let server_name = target
        .host
        .clone()
        .try_into()
        .with_context(|| format!("the OTLP endpoint's host {:?}", target.host))?;
    Ok(ClientTls {
        server_name,
        verification: Verification::Enforce(bundle),
        identity,
    })
}

/// The values are credentials, so an error quotes none.
fn headers_in(list: &str) -> Result<HeaderMap> {
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value: Vec<u8> = percent_encoding::percent_decode_str(value.trim()).collect();
        Some((
            HeaderName::try_from(name.trim()).ok()?,
            HeaderValue::from_bytes(&value).ok()?,
        ))
    };
    let mut headers = HeaderMap::new();
    for (position, pair) in list
        .split(',')
        .enumerate()
        .filter(|(_, pair)| !pair.trim().is_empty())
    {
        let Some((name, value)) = header(pair) else {
            bail!(
                "entry {} is not a valid header; write NAME=VALUE pairs with commas between them",
                position + 1
            );
        };
        headers.insert(name, value);
    }
    Ok(headers)
}
