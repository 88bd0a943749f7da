//! Certificates, made afresh for each run.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion};
use time::{Duration, OffsetDateTime};

use super::SERVICE;

/// What most tests trust and serve.
pub static CA: LazyLock<Pair> = LazyLock::new(|| Pair::ca("test CA", None, |_| {}));
pub static SERVING: LazyLock<Pair> = LazyLock::new(|| CA.leaf(|_| {}));

#[derive(Clone)]
pub struct Pair {
    /// The certificate, and any that are served after it.
    pub chain: String,
    pub key: String,
    params: CertificateParams,
}

pub fn days(offset: i64) -> OffsetDateTime {
    OffsetDateTime::now_utc() + Duration::days(offset)
}

pub fn for_names(names: &[&str]) -> impl FnOnce(&mut CertificateParams) + use<> {
    let params = CertificateParams::new(
        names
            .iter()
            .map(|name| name.to_string())
            .collect::<Vec<_>>(),
    )
    .unwrap();
    |edited| edited.subject_alt_names = params.subject_alt_names
}

pub fn as_ca(params: &mut CertificateParams) {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

impl Pair {
    pub fn new(
        name: &str,
        issuer: Option<&Pair>,
        key: KeyPair,
        edit: impl FnOnce(&mut CertificateParams),
    ) -> Self {
        let mut params =
            CertificateParams::new([SERVICE, "localhost", "127.0.0.1"].map(String::from)).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        (params.not_before, params.not_after) = (days(-30), days(300));
        edit(&mut params);
        let certificate = match issuer {
            Some(issuer) => params.signed_by(
                &key,
                &Issuer::new(
                    issuer.params.clone(),
                    KeyPair::from_pem(&issuer.key).unwrap(),
                ),
            ),
            None => params.self_signed(&key),
        };
        Self {
            chain: certificate.unwrap().pem(),
            key: key.serialize_pem(),
            params,
        }
    }

    pub fn ca(
        name: &str,
        issuer: Option<&Pair>,
        edit: impl FnOnce(&mut CertificateParams),
    ) -> Self {
        Self::new(name, issuer, KeyPair::generate().unwrap(), |params| {
            as_ca(params);
            params.subject_alt_names.clear();
            edit(params);
        })
    }

    pub fn leaf(&self, edit: impl FnOnce(&mut CertificateParams)) -> Self {
        Self::new(SERVICE, Some(self), KeyPair::generate().unwrap(), edit)
    }

    pub fn expires(&self) -> i64 {
        self.params.not_after.unix_timestamp()
    }

    pub fn followed_by(mut self, next: &Pair) -> Self {
        self.chain += &next.chain;
        self
    }

    /// Writes `NAME.crt` and `NAME.key`.
    pub fn write(&self, folder: &Path, name: &str) -> (PathBuf, PathBuf) {
        let paths = (
            folder.join(format!("{name}.crt")),
            folder.join(format!("{name}.key")),
        );
        std::fs::write(&paths.0, &self.chain).unwrap();
        std::fs::write(&paths.1, &self.key).unwrap();
        paths
    }

    fn certified(&self) -> Arc<SingleCertAndKey> {
        let key = provider()
            .key_provider
            .load_private_key(PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap());
        Arc::new(CertifiedKey::new(ders(&self.chain), key.unwrap()).into())
    }

    pub fn server(&self) -> Arc<ServerConfig> {
        self.server_with(rustls::ALL_VERSIONS, None)
    }

    /// As an apiserver does, it also serves a client that has none.
    pub fn server_asking_for_a_certificate_from(&self, ca: &Pair) -> Arc<ServerConfig> {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots(&ca.chain).into(), provider());
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.allow_unauthenticated().build().unwrap());
        Arc::new(config.with_cert_resolver(self.certified()))
    }

    pub fn server_with(
        &self,
        versions: &[&'static SupportedProtocolVersion],
        client_ca: Option<&Pair>,
    ) -> Arc<ServerConfig> {
        let verifier = client_ca.map_or_else(WebPkiClientVerifier::no_client_auth, |ca| {
            WebPkiClientVerifier::builder_with_provider(roots(&ca.chain).into(), provider())
                .build()
                .unwrap()
        });
        let builder = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(versions)
            .unwrap();
        Arc::new(
            builder
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(self.certified()),
        )
    }
}

pub fn ders(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes())
        .map(Result::unwrap)
        .collect()
}

fn roots(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(ders(pem));
    roots
}

pub fn client(ca: &str, identity: Option<&Pair>) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    let builder = builder.with_root_certificates(roots(ca));
    match identity {
        Some(pair) => builder.with_client_cert_resolver(pair.certified()),
        None => builder.with_no_client_auth(),
    }
}
