//! TLS towards the webhook: which certificate it must have, and which the proxy presents.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use rustls::pki_types::ServerName;

use super::serving_certificate::ServingTls;
use crate::net::Origin;
use crate::tls::{ClientTls, PemFile, Reloadable, TlsIdentity, TrustRoots, Verification};

/// What the flags say of TLS towards the webhook.
pub struct UpstreamTlsOptions {
    pub ca: Option<PathBuf>,
    pub server_name: Option<String>,
    /// Whether a certificate that does not verify is only noted in the record.
    pub only_report: bool,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub allow_any_caller: bool,
    /// Whether to trust each renewal of the certificate that the proxy itself serves.
    pub trust_renewals: bool,
}

impl UpstreamTlsOptions {
    /// Returns `None` for a webhook that speaks plain HTTP.
    pub(super) fn load(&self, target: &Origin, serving: &ServingTls) -> Result<Option<ClientTls>> {
        self.check(target, serving.client_ca.is_some())?;
        if !target.tls {
            if self.ca.is_some() || self.server_name.is_some() {
                tracing::warn!(
                    "--upstream-ca and --upstream-server-name have no effect, \
                     since --upstream is plain HTTP"
                );
            }
            return Ok(None);
        }
        let name = self.server_name.as_ref().unwrap_or(&target.host);
        let server_name = ServerName::try_from(name.clone()).map_err(|_| {
            anyhow!(
                "{name:?} is not a host name or an IP address; \
                 give --upstream-server-name as NAME.NAMESPACE.svc, with no port"
            )
        })?;
        Ok(Some(ClientTls {
            server_name,
            verification: self.verification(serving)?,
            identity: self.client_identity()?,
        }))
    }

    /// Refuses flags that would expose reviews or the client certificate, or that cannot work.
    fn check(&self, target: &Origin, callers_are_checked: bool) -> Result<()> {
        if self.only_report && !target.is_loopback() {
            bail!(
                "--upstream-verify report would send reviews to whoever answers at {target}, \
                 so it is for loopback only; use enforce with --upstream-ca"
            );
        }
        if self.client_cert.is_none() {
            return Ok(());
        }
        if !target.tls {
            bail!("--upstream-client-cert needs TLS, but --upstream is {target}; use https://");
        }
        if !callers_are_checked && !self.allow_any_caller {
            bail!(
                "--upstream-client-cert would let anyone who can reach the proxy call the webhook \
                 with that identity; add --client-ca to check callers, or --allow-any-caller if \
                 that is what you want"
            );
        }
        Ok(())
    }

    fn verification(&self, serving: &ServingTls) -> Result<Verification> {
        let follow = |path| PemFile::new("--upstream-ca", path).follow_bundle();
        let bundle = self.ca.as_deref().map(follow).transpose()?;
        if self.only_report {
            return Ok(match bundle {
                Some(bundle) => Verification::Report(bundle),
                // What we serve follows the webhook, so there is nothing to compare.
                None if serving.search.is_some() => Verification::Skip,
                None => Verification::Compare(serving.identity.clone()),
            });
        }
        let bundle = bundle.unwrap_or_else(|| Reloadable::fixed(TrustRoots::system()));
        if self.trust_renewals {
            tokio::spawn(bundle.clone().trust_renewals_of(serving.identity.clone()));
        }
        Ok(Verification::Enforce(bundle))
    }

    fn client_identity(&self) -> Result<Option<Reloadable<TlsIdentity>>> {
        let Some(chain) = &self.client_cert else {
            return Ok(None);
        };
        let key = self.client_key.as_ref().unwrap_or(chain);
        let key = PemFile::new("--upstream-client-key", key);
        let chain = PemFile::new("--upstream-client-cert", chain);
        chain.follow_identity(key, false).map(Some)
    }
}
