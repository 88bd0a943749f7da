//! The standard `OTEL_*` variables for one signal.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::feedback::ExportFeedback;
use crate::net::Origin;
use crate::telemetry::{OtelVariables, variable};
use crate::tls::{ClientTls, PemFile, Reloadable, TrustRoots, Verification};

/// A kind of telemetry that OTLP carries.
#[derive(Clone, Copy, Debug)]
pub enum OtlpSignal {
    Traces,
    Metrics,
}

impl OtlpSignal {
    pub fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
        }
    }

    /// The signal's own variable with this suffix, and then the general one.
    fn variable_names(self, suffix: &str) -> impl Iterator<Item = String> + use<> {
        let own = format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.name().to_uppercase());
        [own, format!("OTEL_EXPORTER_OTLP_{suffix}")].into_iter()
    }

    /// The name and value of the first of those variables that is set.
    fn option(self, suffix: &str) -> Option<(String, String)> {
        self.variable_names(suffix)
            .find_map(|name| variable(&name).map(|value| (name, value)))
    }

    /// Whether the first of those variables that holds one of the two words holds `other`.
    fn prefers(
        self,
        suffix: &str,
        [default, other]: [&str; 2],
        variables: &mut OtelVariables,
    ) -> bool {
        let advice = format!("use {other} or {default}");
        let parse = |word: &str| {
            if word == default || word == other {
                Some(word == other)
            } else {
                None
            }
        };
        self.variable_names(suffix)
            .find_map(|name| variables.read(&name, &advice, parse))
            .unwrap_or(false)
    }

    fn is_switched_off(self, variables: &mut OtelVariables) -> bool {
        let name = format!("OTEL_{}_EXPORTER", self.name().to_uppercase());
        let is_off = |list: &str| match list {
            "none" | "prometheus" => Some(true),
            _ if list.split(',').any(|name| name.trim() == "otlp") => Some(false),
            _ => None,
        };
        variables.flag("OTEL_SDK_DISABLED") == Some(true)
            || variables.read(&name, "use otlp or none", is_off) == Some(true)
    }

    fn file(self, suffix: &str) -> Option<PemFile> {
        self.option(suffix)
            .map(|(name, path)| PemFile::new(&name, Path::new(&path)))
    }
}

/// Where and how one signal is exported.
pub struct ExportSettings {
    pub signal: OtlpSignal,
    pub grpc: bool,
    pub url: Uri,
    pub tls: Option<ClientTls>,
    pub timeout: Duration,
    pub gzip: bool,
    pub headers: HeaderMap,
    /// How the last export went. The transport fills it, and it is taken after each export.
    pub feedback: Arc<Mutex<ExportFeedback>>,
}

impl ExportSettings {
    /// Returns `None` unless an endpoint is named and the signal is not switched off.
    pub fn from_env(signal: OtlpSignal, variables: &mut OtelVariables) -> Result<Option<Self>> {
        let Some((endpoint_name, mut endpoint)) = signal.option("ENDPOINT") else {
            return Ok(None);
        };
        if signal.is_switched_off(variables) {
            return Ok(None);
        }
        let grpc = signal.prefers("PROTOCOL", ["http/protobuf", "grpc"], variables);
        let gzip = signal.prefers("COMPRESSION", ["none", "gzip"], variables);
        let headers = signal.option("HEADERS");
        let headers = headers.map(|(name, list)| headers_in(&name, &list, variables));
        if grpc && !endpoint.contains("://") {
            let insecure = signal.prefers("INSECURE", ["false", "true"], variables);
            endpoint = format!("{}://{endpoint}", if insecure { "http" } else { "https" });
        }
        let (target, _) = Origin::parse_url(&endpoint)
            .map_err(|why| anyhow!("{endpoint_name} is not a usable URL: {why}"))?;
        if !grpc && endpoint_name == "OTEL_EXPORTER_OTLP_ENDPOINT" {
            endpoint = format!("{}/v1/{}", endpoint.trim_end_matches('/'), signal.name());
        }
        let timeout = signal
            .variable_names("TIMEOUT")
            .find_map(|name| variables.number(&name));
        Ok(Some(Self {
            signal,
            grpc,
            url: endpoint.parse().with_context(|| endpoint_name)?,
            tls: if target.tls {
                Some(tls(signal, &target)?)
            } else {
                None
            },
            timeout: Duration::from_millis(timeout.unwrap_or(10_000)),
            gzip,
            headers: headers.unwrap_or_default(),
            feedback: Arc::default(),
        }))
    }
}

fn tls(signal: OtlpSignal, target: &Origin) -> Result<ClientTls> {
    let bundle = signal.file("CERTIFICATE").map_or_else(
        || Ok(Reloadable::fixed(TrustRoots::system())),
        PemFile::follow_bundle,
    )?;
    let identity = match (signal.file("CLIENT_CERTIFICATE"), signal.file("CLIENT_KEY")) {
        (Some(chain), Some(key)) => Some(chain.follow_identity(key, false)?),
        (None, None) => None,
        _ => bail!(
            "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and \
             OTEL_EXPORTER_OTLP_CLIENT_KEY, or neither"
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

/// The headers in a variable. The values are credentials, so a warning quotes none.
fn headers_in(variable: &str, list: &str, variables: &mut OtelVariables) -> HeaderMap {
    let (headers, ignored) = parse_headers(list);
    for position in ignored {
        variables.warn(format!(
            "ignoring entry {position} of {variable}, which is not a valid header; \
             write NAME=VALUE pairs with commas between them"
        ));
    }
    headers
}

/// Parses `NAME=VALUE` pairs. Also returns the positions, from 1, of the entries that are no
/// header.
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
            Some((name, value)) => {
                headers.insert(name, value);
            }
            None => ignored.push(position),
        }
    }
    (headers, ignored)
}
