//! Which proxy leads to the apiserver, by the rules of Go's `httpproxy`.

use std::net::IpAddr;

use anyhow::{Context as _, Result};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use ipnet::IpNet;
use kube::Config;

use crate::net::Origin;

/// The proxy that leads to the apiserver: the kubeconfig's `proxy-url`, or else the environment's.
pub fn proxy_for(config: &Config, target: &Origin) -> Result<Option<Intercept>> {
    let through = |url: String| {
        Matcher::builder()
            .all(url)
            .build()
            .intercept(&config.cluster_url)
    };
    if let Some(url) = &config.proxy_url {
        let proxy = through(url.to_string());
        return (proxy.map(Some)).context("the proxy-url must start with http, https or socks5");
    }
    let proxy = variable(if target.tls {
        "HTTPS_PROXY"
    } else {
        "HTTP_PROXY"
    });
    let exceptions = variable("NO_PROXY").unwrap_or_default().to_lowercase();
    let is_excepted = exceptions.split(',').any(|one| covers(one.trim(), target));
    if is_excepted || target.is_loopback() {
        return Ok(None);
    }
    Ok(proxy.and_then(through))
}

/// The variable in upper case, or else in lower case. An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    let values = [name.to_owned(), name.to_lowercase()].map(std::env::var);
    values.into_iter().flatten().find(|value| !value.is_empty())
}

/// Whether one entry of `NO_PROXY` covers the target. One that cannot be read covers nothing.
fn covers(entry: &str, target: &Origin) -> bool {
    let address = |host: &str| host.parse().ok().map(|ip: IpAddr| ip.to_canonical());
    if entry == "*" {
        return true;
    }
    if let Ok(range) = entry.parse::<IpNet>() {
        return address(&target.host).is_some_and(|ip| range.contains(&ip));
    }
    let (host, port) = match entry.rsplit_once(':') {
        // The colons of a bare IPv6 address do not start a port.
        Some(host_and_port) if address(entry).is_none() => host_and_port,
        _ => (entry, ""),
    };
    if host.is_empty() || !(port.is_empty() || port == target.port.to_string()) {
        return false;
    }
    if let Some(ip) = address(&target.host) {
        return address(host.trim_matches(['[', ']'])) == Some(ip);
    }
    match host.strip_prefix("*.").or(host.strip_prefix('.')) {
        Some(parent) => target.host.ends_with(&format!(".{parent}")),
        None => target.host == host || target.host.ends_with(&format!(".{host}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (authority, covering, others) in [
            (
                "api.example.com:6443",
                "* example.com .example.com *.example.com api.example.com:6443 .com:6443",
                "ample.com .api.example.com api.example.com:443 *example.com :6443 10.0.0.0/8 ",
            ),
            (
                "10.1.2.3",
                "* 10.1.2.3 10.1.2.3:443 10.0.0.0/8 10.9.9.9/8",
                "10.1.2.3:80 10.1.2.30 11.0.0.0/8 10.* ::/0",
            ),
            (
                "[fd00::1]:6443",
                "fd00::1 [fd00:0::1]:6443 fd00::/8",
                "fd00::2 [fd00::1]:443 0.0.0.0/0",
            ),
        ] {
            let (target, _) = Origin::parse_url(&format!("https://{authority}")).unwrap();
            for (entries, expected) in [(covering, true), (others, false)] {
                for entry in entries.split(' ') {
                    assert_eq!(covers(entry, &target), expected, "{entry} {authority}");
                }
            }
        }
    }
}
