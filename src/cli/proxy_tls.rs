//! The TLS flags of `webhook-tap proxy`.

use std::path::PathBuf;

use super::flags::ClusterFlags;
use crate::cluster::ObjectName;
use crate::commands::proxy::{CertificateSource, ServingTlsOptions, UpstreamTlsOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "TLS towards the apiserver")]
pub struct ServingArgs {
    /// The serving certificate, with its chain, in PEM; reloaded when it changes
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key [default: the key in the certificate's file]
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve the certificate in this Secret, and follow its changes
    #[arg(long, value_name = "NS/NAME", conflicts_with_all = ["tls_cert", "self_signed"])]
    tls_secret: Option<ObjectName>,
    /// Serve what the webhook serves, with its key or its CA's from this file or folder; repeatable
    #[arg(long, value_name = "PATH", conflicts_with_all = ["tls_cert", "tls_secret", "self_signed"])]
    tls_search: Vec<PathBuf>,
    /// The same, from this Secret; repeatable
    #[arg(long, value_name = "NS/NAME", conflicts_with_all = ["tls_cert", "tls_secret", "self_signed"])]
    tls_search_secret: Vec<ObjectName>,
    /// Start even if the certificate is missing or empty, and serve it once it is there
    #[arg(long)]
    wait_for_cert: bool,
    /// Make a CA, and a certificate for this name or address; repeatable
    #[arg(
        long,
        value_name = "NAME",
        requires = "ca_out",
        conflicts_with = "tls_cert"
    )]
    self_signed: Vec<String>,
    /// Where to write that CA's certificate, for the webhook's caBundle
    #[arg(long, value_name = "FILE", requires = "self_signed")]
    ca_out: Option<PathBuf>,
    /// Require callers to present a certificate from one of these CAs
    #[arg(long, value_name = "FILE")]
    client_ca: Option<PathBuf>,
}

impl ServingArgs {
    pub fn into_options(self, cluster: &ClusterFlags) -> ServingTlsOptions {
        let source = if let Some(ca_out) = self.ca_out {
            let names = self.self_signed;
            Some(CertificateSource::SelfSigned { names, ca_out })
        } else if let Some(name) = self.tls_secret {
            let cluster = Box::new(cluster.options());
            Some(CertificateSource::Secret { name, cluster })
        } else if !self.tls_search.is_empty() || !self.tls_search_secret.is_empty() {
            Some(CertificateSource::Search {
                paths: self.tls_search,
                secrets: self.tls_search_secret,
                cluster: Box::new(cluster.options()),
            })
        } else if let Some(chain) = self.tls_cert {
            let key = self.tls_key;
            Some(CertificateSource::Files { chain, key })
        } else {
            None
        };
        ServingTlsOptions {
            source,
            wait_for_cert: self.wait_for_cert,
            client_ca: self.client_ca,
        }
    }
}

/// The values of `--upstream-verify`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum VerifyMode {
    /// Fail the call
    Enforce,
    /// Note it and carry on; loopback only. Without --upstream-ca, expect our own certificate
    Report,
}

#[derive(clap::Args)]
#[command(next_help_heading = "TLS towards the webhook")]
pub struct UpstreamArgs {
    /// The CAs to trust, as in the webhook's caBundle [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    upstream_ca: Option<PathBuf>,
    /// The name that its certificate must have [default: the URL's host]
    #[arg(long, value_name = "NAME")]
    upstream_server_name: Option<String>,
    /// What to do about a certificate that does not verify
    #[arg(long, value_name = "MODE", default_value = "enforce")]
    upstream_verify: VerifyMode,
    /// A client certificate, for a webhook that demands one
    #[arg(long, value_name = "FILE")]
    upstream_client_cert: Option<PathBuf>,
    /// Its private key [default: the key in the certificate's file]
    #[arg(long, value_name = "FILE", requires = "upstream_client_cert")]
    upstream_client_key: Option<PathBuf>,
    /// Present that certificate on behalf of any caller, without --client-ca
    #[arg(long)]
    allow_any_caller: bool,
    /// For `attach`, which serves the webhook's own certificate: trust each renewal of it too
    #[arg(long, hide = true)]
    upstream_trust_renewals: bool,
}

impl From<UpstreamArgs> for UpstreamTlsOptions {
    fn from(args: UpstreamArgs) -> Self {
        Self {
            ca: args.upstream_ca,
            server_name: args.upstream_server_name,
            only_report: args.upstream_verify == VerifyMode::Report,
            client_cert: args.upstream_client_cert,
            client_key: args.upstream_client_key,
            allow_any_caller: args.allow_any_caller,
            trust_renewals: args.upstream_trust_renewals,
        }
    }
}
