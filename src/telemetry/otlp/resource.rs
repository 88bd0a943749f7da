//! The attributes that describe this process. The SDK's own reader of `OTEL_RESOURCE_ATTRIBUTES`
//! does no percent-decoding, so it is not used.

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use percent_encoding::percent_decode_str;

use crate::telemetry::{OtelVariables, variable};

/// Our attributes, and over them those that the user gives.
pub fn from_env(variables: &mut OtelVariables) -> Resource {
    let list = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
    let mut given = Vec::new();
    let entries = (1..).zip(list.split(','));
    for (position, entry) in entries.filter(|(_, entry)| !entry.trim().is_empty()) {
        match parse_attribute(entry) {
            Some(attribute) => given.push(attribute),
            None => variables.warn(format!(
                "ignoring entry {position} of OTEL_RESOURCE_ATTRIBUTES; write KEY=VALUE pairs \
                 with commas between them, in percent-encoded UTF-8"
            )),
        }
    }
    let name = variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name));
    Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_attributes([
            KeyValue::new("service.name", "webhook-tap"),
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", random_uuid()),
        ])
        .with_attributes(given)
        .with_attributes(name)
        .build()
}

/// Parses `KEY=VALUE`. A `%` that starts no escape stands for itself.
fn parse_attribute(entry: &str) -> Option<KeyValue> {
    let decode = |text: &str| {
        Some(
            percent_decode_str(text.trim())
                .decode_utf8()
                .ok()?
                .into_owned(),
        )
    };
    let (key, value) = entry.split_once('=')?;
    let key = decode(key).filter(|key| !key.is_empty())?;
    Some(KeyValue::new(key, decode(value)?))
}

/// A UUID of version 4, which OpenTelemetry recommends for a process with no name of its own.
fn random_uuid() -> String {
    format!(
        "{:08x}-{:04x}-4{:03x}-{:04x}-{:012x}",
        fastrand::u32(..),
        fastrand::u16(..),
        fastrand::u16(..0x1000),
        fastrand::u16(0x8000..0xc000),
        fastrand::u64(..1 << 48)
    )
}
