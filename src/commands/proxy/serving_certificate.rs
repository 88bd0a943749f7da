//! TLS towards the apiserver: where the serving certificate comes from, and who may call.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::UpstreamTlsOptions;
use crate::cluster::{ClusterOptions, ObjectName};
use crate::net::Origin;
use crate::output::FileKind;
use crate::tls::generate::GeneratedCertificates;
use crate::tls::{ClientTls, TlsMirror, Verification};
use crate::tls::{PemFile, Reloadable, TlsIdentity, TrustRoots, pem};
use crate::webhooks::serving_certificate::{KeySearch, MirrorTask};

/// What `--ca-out` may replace.
const GENERATED_CA_FILE: FileKind = FileKind {
    name: "a CA of ours",
    starts_like: is_generated_ca,
};

/// Where the proxy gets the certificate that it serves.
pub enum CertificateSource {
    /// PEM files, which are read again when they change. With no `key`, it is in `chain`.
    Files {
        chain: PathBuf,
        key: Option<PathBuf>,
    },
    /// A Secret, which is watched.
    Secret {
        name: ObjectName,
        cluster: Box<ClusterOptions>,
    },
    /// Whatever the webhook serves, with its key or its CA's from these files, folders and Secrets.
    Search {
        paths: Vec<PathBuf>,
        secrets: Vec<ObjectName>,
        cluster: Box<ClusterOptions>,
    },
    /// A new CA, and a certificate for these names. Each may be a list with commas.
    SelfSigned { names: Vec<String>, ca_out: PathBuf },
}

/// What the flags say of TLS towards the apiserver.
pub struct ServingTlsOptions {
    /// `None` if no flag names one, which is an error.
    pub source: Option<CertificateSource>,
    /// Whether to start even though the certificate is not there yet.
    pub wait_for_cert: bool,
    pub client_ca: Option<PathBuf>,
}

/// The certificates for TLS towards the apiserver, each of which follows its source.
pub(super) struct ServingTls {
    pub identity: Reloadable<TlsIdentity>,
    pub client_ca: Option<Reloadable<TrustRoots>>,
    /// Where to look for the key, if `identity` follows the webhook's certificate.
    pub search: Option<KeySearch>,
    /// The path and the PEM of a CA that is still to be written.
    generated_ca: Option<(PathBuf, String)>,
}

impl ServingTlsOptions {
    pub(super) async fn load(self) -> Result<ServingTls> {
        let follow = |path| PemFile::new("--client-ca", path).follow_bundle();
        let client_ca = self.client_ca.as_deref().map(follow).transpose()?;
        let mut generated_ca = None;
        let mut search = None;
        let identity = match self.source {
            Some(CertificateSource::Files { chain, key }) => {
                follow_files(&chain, key.as_deref(), self.wait_for_cert)?
            }
            Some(CertificateSource::Secret { name, cluster }) => {
                let identity = follow_secret(*cluster, &name, self.wait_for_cert).await;
                identity.with_context(|| format!("--tls-secret {name}"))?
            }
            Some(CertificateSource::Search {
                paths,
                secrets,
                cluster,
            }) => {
                search = Some(key_search(paths, secrets, *cluster).await?);
                Reloadable::waiting("the webhook has not been asked for its own yet".into())
            }
            Some(CertificateSource::SelfSigned { names, ca_out }) => {
                let generated = GeneratedCertificates::for_names(&split_names(&names))
                    .context("--self-signed")?;
                let identity = generated.identity()?;
                generated_ca = Some((ca_out, generated.ca));
                Reloadable::fixed(identity)
            }
            None => bail!(
                "the proxy needs a serving certificate: give --tls-cert and --tls-key, \
                 --tls-secret, --tls-search, or --self-signed NAME and --ca-out FILE"
            ),
        };
        Ok(ServingTls {
            identity,
            client_ca,
            search,
            generated_ca,
        })
    }
}

impl ServingTls {
    /// Starts following the webhook's TLS, if that is where the certificate comes from.
    pub fn start_mirror(
        &mut self,
        upstream: &Origin,
        tls: Option<&ClientTls>,
        options: &UpstreamTlsOptions,
    ) -> Result<Option<TlsMirror>> {
        let Some(search) = self.search.take() else {
            return Ok(None);
        };
        let tls = tls.context(
            "--tls-search serves what the webhook serves, so --upstream must be https://",
        )?;
        let has_both_certificates = self.client_ca.is_some() && tls.identity.is_some();
        let task = MirrorTask {
            search,
            upstream: upstream.clone(),
            tls: ClientTls {
                verification: Verification::Skip,
                ..tls.clone()
            },
            handles_client_certificates: has_both_certificates || options.allow_any_caller,
            identity: self.identity.clone(),
        };
        let (mirror, channels) = TlsMirror::new();
        tokio::spawn(task.run(channels));
        Ok(Some(mirror))
    }

    /// Writes the CA that `--self-signed` made, if any, to `--ca-out`.
    pub fn write_generated_ca(&self) -> Result<()> {
        let Some((path, pem)) = &self.generated_ca else {
            return Ok(());
        };
        GENERATED_CA_FILE
            .replace(path, pem)
            .map_err(|error| anyhow!("--ca-out {}: {error}", path.display()))
    }
}

fn follow_files(chain: &Path, key: Option<&Path>, wait: bool) -> Result<Reloadable<TlsIdentity>> {
    let key = match key {
        Some(key) => PemFile::new("--tls-key", key),
        None => PemFile::new("no --tls-key was given, so the key must be in", chain),
    };
    PemFile::new("--tls-cert", chain).follow_identity(key, wait)
}

async fn follow_secret(
    access: ClusterOptions,
    name: &ObjectName,
    wait: bool,
) -> Result<Reloadable<TlsIdentity>> {
    access.connect().await?.follow_certificate(name, wait).await
}

async fn key_search(
    paths: Vec<PathBuf>,
    mut names: Vec<ObjectName>,
    cluster: ClusterOptions,
) -> Result<KeySearch> {
    if names.is_empty() {
        return Ok(KeySearch {
            paths,
            secrets: None,
        });
    }
    let cluster = cluster.connect().await.context("--tls-search-secret")?;
    for name in names.iter_mut().filter(|name| name.namespace.is_empty()) {
        cluster.default_namespace().clone_into(&mut name.namespace);
    }
    Ok(KeySearch {
        paths,
        secrets: Some((cluster, names)),
    })
}

fn split_names(lists: &[String]) -> Vec<String> {
    let names = lists.iter().flat_map(|list| list.split(',')).map(str::trim);
    names
        .filter(|name| !name.is_empty())
        .map(Into::into)
        .collect()
}

/// Whether the text is a CA that `--self-signed` made, with no key or other certificate beside it.
fn is_generated_ca(text: &str) -> bool {
    let is_ours = |der: &[u8]| memchr::memmem::find(der, b"webhook-tap CA").is_some();
    let chain = pem::chain(text.as_bytes());
    text.matches("-----BEGIN").count() == 1 && chain.is_ok_and(|chain| is_ours(&chain[0]))
}
