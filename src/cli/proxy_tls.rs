//! The TLS flags of `webhook-tap proxy`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use rustls::pki_types::ServerName;

use super::flags::ClusterFlags;
use crate::cluster::ObjectName;
use crate::net::target::Target;
use crate::output::FileKind;
use crate::tls::generate::Generated;
use crate::tls::{Bundle, ClientTls, Current, FileSource, Identity, Verification, pem};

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

pub struct CaFile {
    path: PathBuf,
    pem: String,
}

impl ServingArgs {
    pub fn client_ca(&self) -> Result<Option<Current<Bundle>>> {
        self.client_ca
            .as_ref()
            .map(|path| FileSource::new("--client-ca", path).follow_bundle())
            .transpose()
    }

    pub async fn identity(
        &self,
        cluster: &ClusterFlags,
    ) -> Result<(Current<Identity>, Option<CaFile>)> {
        if let Some(path) = &self.ca_out {
            let names = self
                .self_signed
                .iter()
                .flat_map(|list| list.split(','))
                .map(str::trim);
            let names: Vec<String> = names
                .filter(|name| !name.is_empty())
                .map(Into::into)
                .collect();
            let generated = Generated::for_names(&names).context("--self-signed")?;
            return Ok((
                Current::fixed(generated.identity()?),
                Some(CaFile {
                    path: path.clone(),
                    pem: generated.ca,
                }),
            ));
        }
        if let Some(name) = &self.tls_secret {
            let identity = async {
                cluster
                    .connect()
                    .await?
                    .follow_certificate(name, self.wait_for_cert)
                    .await
            };
            return Ok((
                identity
                    .await
                    .with_context(|| format!("--tls-secret {name}"))?,
                None,
            ));
        }
        let Some(chain) = &self.tls_cert else {
            bail!(
                "the proxy needs a serving certificate: give --tls-cert and --tls-key, --tls-secret, or --self-signed NAME and --ca-out FILE"
            );
        };
        let key = match &self.tls_key {
            Some(key) => FileSource::new("--tls-key", key),
            None => FileSource::new("no --tls-key was given, so the key must be in", chain),
        };
        let identity =
            FileSource::new("--tls-cert", chain).follow_identity(key, self.wait_for_cert)?;
        Ok((identity, None))
    }
}

impl CaFile {
    pub fn write(&self) -> Result<()> {
        const CA: FileKind = FileKind {
            name: "a CA of ours",
            starts_like: is_our_ca,
        };
        CA.replace(&self.path, &self.pem)
            .map_err(|error| anyhow!("--ca-out {}: {error}", self.path.display()))
    }
}

/// With no key or other certificate beside it.
fn is_our_ca(text: &str) -> bool {
    let is_ours = |der: &[u8]| memchr::memmem::find(der, b"webhook-tap CA").is_some();
    let chain = pem::chain(text.as_bytes());
    text.matches("-----BEGIN").count() == 1 && chain.is_ok_and(|chain| is_ours(&chain[0]))
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Verify {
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
    upstream_verify: Verify,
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

impl UpstreamArgs {
    pub fn settings(
        &self,
        target: &Target,
        serving: &Current<Identity>,
        callers_are_checked: bool,
    ) -> Result<Option<ClientTls>> {
        if self.upstream_verify == Verify::Report && !target.is_loopback() {
            bail!(
                "--upstream-verify report would send reviews to whoever answers at {target}, so it is for loopback only; use enforce with --upstream-ca"
            );
        }
        if !target.tls {
            if self.upstream_client_cert.is_some() {
                bail!("--upstream-client-cert needs TLS, but --upstream is {target}; use https://");
            }
            if self.upstream_ca.is_some() || self.upstream_server_name.is_some() {
                tracing::warn!(
                    "--upstream-ca and --upstream-server-name have no effect, since --upstream is plain HTTP"
                );
            }
            return Ok(None);
        }
        if self.upstream_client_cert.is_some() && !callers_are_checked && !self.allow_any_caller {
            bail!(
                "--upstream-client-cert would let anyone who can reach the proxy call the webhook with that identity; \
                 add --client-ca to check callers, or --allow-any-caller if that is what you want"
            );
        }
        let name = self.upstream_server_name.as_ref().unwrap_or(&target.host);
        let server_name = ServerName::try_from(name.clone())
            .map_err(|_| anyhow!("{name:?} is not a host name or an IP address; give --upstream-server-name as NAME.NAMESPACE.svc, with no port"))?;
        let bundle = self
            .upstream_ca
            .as_ref()
            .map(|path| FileSource::new("--upstream-ca", path).follow_bundle())
            .transpose()?;
        let verification = match (self.upstream_verify, bundle) {
            (Verify::Enforce, bundle) => {
                let bundle = bundle.unwrap_or_else(|| Current::fixed(Bundle::system()));
                if self.upstream_trust_renewals {
                    tokio::spawn(bundle.clone().trust_renewals_of(serving.clone()));
                }
                Verification::Enforce(bundle)
            }
            (Verify::Report, Some(bundle)) => Verification::Report(bundle),
            (Verify::Report, None) => Verification::Compare(serving.clone()),
        };
        let identity = self.upstream_client_cert.as_ref().map(|chain| {
            let key = FileSource::new(
                "--upstream-client-key",
                self.upstream_client_key.as_ref().unwrap_or(chain),
            );
            FileSource::new("--upstream-client-cert", chain).follow_identity(key, false)
        });
        Ok(Some(ClientTls {
            server_name,
            verification,
            identity: identity.transpose()?,
        }))
    }
}
