//! A call's place in a distributed trace (W3C Trace Context).

/// The webhook's address, in the forms that a client span needs.
#[derive(Debug)]
pub struct UpstreamAddress {
    pub host: String,
    pub port: u16,
    /// The URL up to its path.
    pub origin: String,
}

/// A call's trace and span IDs, and what else only its spans need.
#[derive(Clone, Debug, Default)]
pub struct TraceContext {
    pub id: u128,
    /// The caller's span, and whether the caller sampled it.
    pub parent: Option<(u64, bool)>,
    pub server_span: u64,
    pub client_span: u64,
    /// The sampler's choice at the start. A call that turns out badly is exported regardless.
    pub sampled: bool,
    /// The caller's `tracestate`.
    pub state: Option<String>,
    /// The configured path that the call matched.
    pub route: Option<std::sync::Arc<str>>,
    pub peer: Option<std::sync::Arc<UpstreamAddress>>,
    /// The HTTP status that the caller got.
    pub status_sent: Option<u16>,
}

impl TraceContext {
    /// Continues the caller's trace, or starts one if the header is missing or malformed.
    pub fn under(traceparent: Option<&str>) -> Self {
        let caller = traceparent.and_then(parse);
        Self {
            id: caller.map_or_else(|| fastrand::u128(1..), |(id, ..)| id),
            parent: caller.map(|(_, span, sampled)| (span, sampled)),
            server_span: fastrand::u64(1..),
            client_span: fastrand::u64(1..),
            sampled: true,
            ..Self::default()
        }
    }

    pub fn id_hex(&self) -> String {
        format!("{:032x}", self.id)
    }

    /// The header that makes the webhook's spans children of our client span.
    pub fn traceparent(&self) -> String {
        let flags = u8::from(self.sampled);
        format!("00-{:032x}-{:016x}-{flags:02x}", self.id, self.client_span)
    }
}

/// The trace ID, span ID and sampled flag of a `traceparent`. OpenTelemetry's propagator also takes
/// IDs that are too short or signed, which W3C forbids.
fn parse(header: &str) -> Option<(u128, u64, bool)> {
    let mut parts = header.trim().split('-');
    let mut hex = |digits: usize| {
        let part = parts.next().filter(|part| part.len() == digits)?;
        let lower_hex = part.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        if !lower_hex {
            return None;
        }
        u128::from_str_radix(part, 16).ok()
    };
    let (version, id, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    // Only a later version may add fields.
    let well_formed = version != 0xff && (version != 0 || parts.next().is_none());
    if !well_formed || id == 0 || span == 0 {
        return None;
    }
    Some((id, span as u64, flags & 1 == 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

    #[test]
    fn a_valid_header_is_continued() {
        for (header, sampled) in [
            (format!("00-{ID}-00000000000000ab-01"), true),
            (format!("00-{ID}-00000000000000ab-00"), false),
            (format!("01-{ID}-00000000000000ab-03-more"), true),
        ] {
            let trace = TraceContext::under(Some(&header));
            assert_eq!(
                (trace.id_hex().as_str(), trace.parent),
                (ID, Some((0xab, sampled)))
            );
        }
    }

    #[test]
    fn a_malformed_header_starts_a_new_trace() {
        for header in [
            format!("00-{ID}-0000000000000000-01"),
            format!("ff-{ID}-00000000000000ab-01"),
            format!("00-{ID}-00000000000000AB-01"),
            format!("00-{ID}-+0000000000000ab-01"),
            format!("00-{ID}-00000000000000ab-01-more"),
            "nonsense".to_owned(),
        ] {
            let trace = TraceContext::under(Some(&header));
            assert_eq!(trace.parent, None, "{header}");
            assert_ne!(trace.id_hex(), ID);
        }
    }
}
