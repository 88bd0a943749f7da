//! What must change in a head on its way through, and what is read from it.

use std::time::Duration;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Uri, Version, request};

/// The W3C header that names the caller's trace and span.
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
/// The W3C header with vendors' own data about that trace.
pub const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

/// A header's first value, if it is ASCII.
pub fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// The words in the Connection headers.
fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = headers
        .get_all(header::CONNECTION)
        .into_iter()
        .filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim)
}

pub fn says_close(headers: &HeaderMap) -> bool {
    connection_options(headers).any(|option| option.eq_ignore_ascii_case("close"))
}

/// Removes the headers that concern only one connection, and those that Connection names.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let is_hop = |name: &&HeaderName| {
        matches!(
            name.as_str(),
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    let mut names: Vec<HeaderName> = headers.keys().filter(is_hop).cloned().collect();
    if !names.is_empty() {
        // Go reads these headers whatever Connection says, so they must arrive.
        let listed =
            connection_options(headers).filter_map(|option| HeaderName::try_from(option).ok());
        let is_read_by_go = |name: &str| {
            name.starts_with("content-") || matches!(name, "host" | "location" | "retry-after")
        };
        names.extend(listed.filter(|name| !is_read_by_go(name.as_str())));
    }
    for name in names {
        headers.remove(name);
    }
}

/// Turns the caller's head into an HTTP/1.1 one for the webhook.
pub fn prepare_request(head: &mut request::Parts, default_host: impl FnOnce() -> String) {
    remove_hop_by_hop(&mut head.headers);
    if !head.headers.contains_key(header::HOST) {
        let host = head
            .uri
            .authority()
            .map_or_else(default_host, ToString::to_string);
        if let Ok(host) = HeaderValue::try_from(host) {
            head.headers.insert(header::HOST, host);
        }
    }
    if head.uri.scheme().is_some() {
        head.uri = head
            .uri
            .path_and_query()
            .cloned()
            .map_or_else(|| Uri::from_static("/"), Uri::from);
    }
    head.version = Version::HTTP_11;
}

/// The `?timeout=` of a call: the time that the apiserver had left, rounded up to a second.
pub fn budget(uri: &Uri) -> Option<Duration> {
    let value = uri
        .query()?
        .split('&')
        .find_map(|pair| pair.strip_prefix("timeout="))?;
    crate::util::units::parse_duration(value)
        .ok()
        .filter(|budget| !budget.is_zero())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connection_may_name_any_header_but_those_that_go_reads() {
        let mut headers = HeaderMap::new();
        for name in ["x-hop", "x-other", "content-type", "keep-alive"] {
            headers.insert(name, HeaderValue::from_static("1"));
        }
        headers.insert(
            "connection",
            HeaderValue::from_static("X-Hop, content-type"),
        );
        remove_hop_by_hop(&mut headers);
        let mut left: Vec<&str> = headers.keys().map(HeaderName::as_str).collect();
        left.sort();
        assert_eq!(left, ["content-type", "x-other"]);
    }

    #[test]
    fn the_budget_is_a_positive_timeout_in_the_query() {
        let seconds = |uri| budget(&Uri::from_static(uri)).map(|budget| budget.as_secs());
        assert_eq!(seconds("/validate?a=b&timeout=10s"), Some(10));
        for uri in ["/", "/?timeout=0s", "/?timeout=soon", "/?xtimeout=1s"] {
            assert_eq!(seconds(uri), None, "{uri}");
        }
    }
}
