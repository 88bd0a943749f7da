//! The standard `OTEL_*` variables for one signal.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::feedback::Feedback;
use crate::net::target::Target;
use crate::telemetry::{Environment, variable};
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

    /// The signal's own variable, and then the general one.
    fn variables(self, suffix: &str) -> impl Iterator<Item = String> + use<> {
        let own = format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.name().to_uppercase());
        [own, format!("OTEL_EXPORTER_OTLP_{suffix}")].into_iter()
    }

    /// The first of them that is set, with its name.
    fn option(self, suffix: &str) -> Option<(String, String)> {
        self.variables(suffix)
            .find_map(|name| variable(&name).map(|value| (name, value)))
    }

    /// Whether the first of them that holds one of the two words holds `other`.
    fn prefers(
        self,
        suffix: &str,
        [default, other]: [&str; 2],
        environment: &mut Environment,
    ) -> bool {
        let advice = format!("use {other} or {default}");
        let parse = |word: &str| [default, other].contains(&word).then_some(word == other);
        self.variables(suffix)
            .find_map(|name| environment.read(&name, &advice, parse))
            .unwrap_or(false)
    }

    fn is_switched_off(self, environment: &mut Environment) -> bool {
        let name = format!("OTEL_{}_EXPORTER", self.name().to_uppercase());
        let is_off = |list: &str| match list {
            "none" | "prometheus" => Some(true),
            _ => list
                .split(',')
                .any(|name| name.trim() == "otlp")
                .then_some(false),
        };
        environment.flag("OTEL_SDK_DISABLED") == Some(true)
            || environment.read(&name, "use otlp or none", is_off) == Some(true)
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

impl Settings {
    /// `None` unless an endpoint is named and the signal is not switched off.
    pub fn from_env(signal: Signal, environment: &mut Environment) -> Result<Option<Self>> {
        let endpoint = signal.option("ENDPOINT");
        let Some((endpoint_name, mut endpoint)) =
            endpoint.filter(|_| !signal.is_switched_off(environment))
        else {
            return Ok(None);
        };
        let grpc = signal.prefers("PROTOCOL", ["http/protobuf", "grpc"], environment);
        let gzip = signal.prefers("COMPRESSION", ["none", "gzip"], environment);
        let headers = signal.option("HEADERS");
        let headers = headers.map(|(name, list)| headers_in(&name, &list, environment));
        if grpc && !endpoint.contains("://") {
            let insecure = signal.prefers("INSECURE", ["false", "true"], environment);
            endpoint = format!("{}://{endpoint}", if insecure { "http" } else { "https" });
        }
        let (target, _) = Target::parse_url(&endpoint)
            .map_err(|why| anyhow!("{endpoint_name} is not a usable URL: {why}"))?;
        if !grpc && endpoint_name == "OTEL_EXPORTER_OTLP_ENDPOINT" {
            endpoint = format!("{}/v1/{}", endpoint.trim_end_matches('/'), signal.name());
        }
        let timeout = signal
            .variables("TIMEOUT")
            .find_map(|name| environment.number(&name));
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

/// The values are credentials, so a warning quotes none.
fn headers_in(variable: &str, list: &str, environment: &mut Environment) -> HeaderMap {
    let (headers, ignored) = parse_headers(list);
    for position in ignored {
        environment.warn(format!(
            "ignoring entry {position} of {variable}, which is not a valid header; write NAME=VALUE pairs with commas between them"
        ));
    }
    headers
}

/// Also returns the positions, from 1, of the entries that are no header.
pub fn parse_headers(list: &str) -> (HeaderMap, Vec<usize>) {
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value: Vec<u8> = percent_encoding::percent_decode_str(value.trim()).collect();
        Some((
            HeaderName::try_from(name.trim()).ok()?,
            HeaderValue::from_bytes(&value).ok()?,
        ))
    };
    let (mut headers, mut ignored) = (HeaderMap::new(), Vec::new());
    let entries = (1..).zip(list.split(','));
    for (position, pair) in entries.filter(|(_, pair)| !pair.trim().is_empty()) {
        match header(pair) {
            Some((name, value)) => drop(headers.insert(name, value)),
            None => ignored.push(position),
        }
    }
    (headers, ignored)
}
