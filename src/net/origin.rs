//! The scheme, host and port of a URL.

use std::fmt;
use std::net::IpAddr;

/// The scheme, host and port of a server, such as a webhook.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub tls: bool,
    /// An IPv6 address is held without its brackets.
    pub host: String,
    pub port: u16,
}

impl Origin {
    /// Splits a URL into its origin, and its path and query.
    pub fn parse_url(url: &str) -> Result<(Self, String), String> {
        const FORM: &str = "give a URL such as https://127.0.0.1:8443";
        let uri: http::Uri = url
            .trim()
            .parse()
            .map_err(|error| format!("{error}; {FORM}"))?;
        let tls = match uri.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            _ => return Err(format!("it must start with https:// or http://; {FORM}")),
        };
        let authority = uri
            .authority()
            .filter(|found| !found.host().is_empty())
            .ok_or(format!("it has no host; {FORM}"))?;
        if authority.as_str().contains('@') {
            return Err("a user name or password cannot be part of it; \
                        the caller's Authorization header is passed on"
                .into());
        }
        let default_port = if tls { 443 } else { 80 };
        let port = match authority.port_u16() {
            None if authority.as_str() == authority.host() => default_port,
            Some(port @ 1..) => port,
            _ => return Err("its port must be a number from 1 to 65535".into()),
        };
        let host = authority
            .host()
            .trim_matches(['[', ']'])
            .to_ascii_lowercase();
        if host.is_empty() || host.contains(['[', ']']) {
            return Err(format!("brackets go only around an IPv6 address; {FORM}"));
        }
        let path = uri.path_and_query().map_or("/", |path| path.as_str());
        Ok((Self { tls, host, port }, path.to_owned()))
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost"
            || self
                .host
                .parse::<IpAddr>()
                .is_ok_and(|ip| ip.to_canonical().is_loopback())
    }

    /// `HOST:PORT`, with brackets around an IPv6 address.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls { "https" } else { "http" };
        write!(f, "{scheme}://{}", self.authority())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_split_into_its_origin_and_its_path() {
        for (url, origin, path) in [
            ("https://Policy.svc", "https://policy.svc:443", "/"),
            (" http://a/b?c ", "http://a:80", "/b?c"),
            ("https://[::1]:8443/", "https://[::1]:8443", "/"),
        ] {
            let (found, found_path) = Origin::parse_url(url).unwrap();
            assert_eq!((&found.to_string()[..], &found_path[..]), (origin, path));
        }
        for url in [
            "a:443",
            "ftp://a",
            "https://u:p@a",
            "https://a:0",
            "https://a:65536",
        ] {
            assert!(Origin::parse_url(url).is_err(), "{url}");
        }
    }
}
