//! A kubeconfig's cluster, as settings for kube's client.

use anyhow::{Context as _, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use kube::config::{Cluster, Config};
use percent_encoding::percent_decode_str;

use crate::tls::pem;

/// The settings that reach this cluster, with no credential in them.
pub fn config(cluster: &Cluster) -> Result<Config> {
    let mut config = Config::new(url(cluster)?);
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
    config.tls_server_name.clone_from(&cluster.tls_server_name);
    if let Some(proxy) = &cluster.proxy_url {
        config.proxy_url = Some(proxy.parse().context("the proxy-url is not a URL")?);
    }
    if let Some(data) = &cluster.certificate_authority_data
        && has_tls(cluster)
    {
        let bytes = BASE64_STANDARD.decode(data).ok();
        let bytes = bytes.context("certificate-authority-data is not base64")?;
        let roots = pem::bundle(&bytes).context("the cluster's CA")?;
        config.root_cert = Some(roots.iter().map(|root| root.to_vec()).collect());
    }
    Ok(config)
}

pub fn has_tls(cluster: &Cluster) -> bool {
    url(cluster).is_ok_and(|url| url.scheme_str() == Some("https"))
}

/// The server's URL. To kubectl a bare `HOST:PORT` is plain HTTP, even beside a CA.
fn url(cluster: &Cluster) -> Result<Uri> {
    let server = without_password(cluster.server.as_deref().unwrap_or_default().trim());
    let scheme = if server.contains("://") {
        ""
    } else {
        "http://"
    };
    format!("{scheme}{server}").parse().map_err(|why| {
        anyhow!("the server is not a URL ({why}); give one such as https://HOST:6443")
    })
}

/// Leaves out a `USER:PASSWORD@`, so that the URL can be shown.
pub fn without_password(url: &str) -> String {
    let [scheme, _, rest] = around_password(url);
    format!("{scheme}{rest}")
}

/// The user and password in the server's URL. Go sends them in place of any token.
pub fn password_in(cluster: &Cluster) -> Option<[String; 2]> {
    let [_, pair, _] = around_password(cluster.server.as_ref()?);
    let (user, password) = pair.strip_suffix('@')?.split_once(':')?;
    Some([user, password].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()))
}

/// Splits a URL into its scheme, its `USER:PASSWORD@` and the rest. The first two may be empty.
fn around_password(url: &str) -> [&str; 3] {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + "://".len()));
    let authority = rest.split('/').next().unwrap_or_default();
    let (pair, rest) = rest.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    [scheme, pair, rest]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_gets_a_scheme_and_loses_its_password() {
        for (server, expected) in [
            ("https://a:6443/k8s/c@1", "https://a:6443/k8s/c@1"),
            ("https://me:p@ss@a/", "https://a/"),
            ("localhost:8001", "http://localhost:8001/"),
        ] {
            let cluster = Cluster {
                server: Some(server.into()),
                ..Cluster::default()
            };
            assert_eq!(url(&cluster).unwrap().to_string(), expected);
        }
    }
}
