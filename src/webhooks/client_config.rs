//! A webhook's `clientConfig`: where the apiserver calls it, and which certificates it trusts.

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::admissionregistration::v1 as api;
use serde::{Deserialize, Serialize};

use crate::tls::{InvalidCaBundle, TrustRoots};

/// The `clientConfig` of an admission webhook or a conversion webhook.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientConfig {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<api::ServiceReference>,
    /// Still in base64, because a manifest may hold a placeholder here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
}

impl ClientConfig {
    /// The path as the apiserver sends it.
    pub fn path(&self) -> String {
        let url = self
            .url
            .as_ref()
            .and_then(|url| url.parse::<http::Uri>().ok());
        let on_service = || self.service.as_ref()?.path.as_deref();
        let path = url.as_ref().map(http::Uri::path).or_else(on_service);
        format!("/{}", path.unwrap_or_default().trim_matches('/'))
    }

    /// The roots against which the apiserver verifies the webhook.
    ///
    /// Only an absent or empty `caBundle` means the system's roots. With a corrupt one, even a
    /// lone newline, the apiserver dials nothing.
    pub fn trust_roots(&self) -> Result<TrustRoots, InvalidCaBundle> {
        Ok(self.ca_bundle_roots()?.unwrap_or_else(TrustRoots::system))
    }

    /// The contents of a `--upstream-ca` or `--ca` file that trusts what `trust_roots` does, or
    /// `None` for the system's roots.
    ///
    /// Files are read more leniently than Go reads a `caBundle`, so this holds only the
    /// certificates that Go finds, in plain PEM.
    pub fn trust_roots_file(&self) -> Result<Option<String>, InvalidCaBundle> {
        Ok(self.ca_bundle_roots()?.map(|roots| roots.to_pem()))
    }

    /// The decoded `caBundle`, to compare or to append to. It is empty if it is not base64, so it
    /// does not say what is trusted.
    pub fn ca_bundle_bytes(&self) -> Vec<u8> {
        self.decoded_ca_bundle().unwrap_or_default()
    }

    fn ca_bundle_roots(&self) -> Result<Option<TrustRoots>, InvalidCaBundle> {
        let pem = self.decoded_ca_bundle()?;
        if pem.is_empty() {
            return Ok(None);
        }
        TrustRoots::from_ca_bundle(&pem).map(Some)
    }

    /// Go's base64 decoder skips line breaks, which a YAML block scalar leaves in.
    fn decoded_ca_bundle(&self) -> Result<Vec<u8>, InvalidCaBundle> {
        let encoded = self.ca_bundle.as_deref().unwrap_or_default();
        BASE64_STANDARD
            .decode(encoded.replace(['\r', '\n'], ""))
            .map_err(|_| InvalidCaBundle::NotBase64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::generate::GeneratedCertificates;

    const HOST: &str = "hook.shop.svc";

    fn generated() -> GeneratedCertificates {
        GeneratedCertificates::for_names(&[HOST.into()]).unwrap()
    }

    fn with_encoded(ca_bundle: &str) -> ClientConfig {
        ClientConfig {
            ca_bundle: Some(ca_bundle.into()),
            ..ClientConfig::default()
        }
    }

    fn with_pem(pem: &str) -> ClientConfig {
        with_encoded(&BASE64_STANDARD.encode(pem))
    }

    fn indented(pem: &str) -> String {
        pem.lines().map(|line| format!("  {line}\n")).collect()
    }

    #[test]
    fn only_an_absent_ca_bundle_means_the_systems_roots() {
        for absent in [ClientConfig::default(), with_encoded("")] {
            assert!(absent.trust_roots().unwrap().is_system());
            assert_eq!(absent.trust_roots_file().unwrap(), None);
        }
        let ca = generated().ca;
        for corrupt in [
            with_encoded("${CA_BUNDLE}"),
            with_pem("\n"),
            with_pem(&BASE64_STANDARD.encode(&ca)),
            with_pem(&ca[..ca.len() / 2]),
            with_pem(&indented(&ca)),
            with_pem(&format!("\u{feff}{ca}")),
            with_pem(&format!("{}{ca}", ca.trim_end())),
            with_pem("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"),
        ] {
            assert!(corrupt.trust_roots().is_err(), "{corrupt:?}");
            assert!(corrupt.trust_roots_file().is_err(), "{corrupt:?}");
        }
    }

    #[test]
    fn what_go_tolerates_in_a_ca_bundle_is_trusted() {
        let generated = generated();
        let (ca, identity) = (&generated.ca, generated.identity().unwrap());
        let encoded = BASE64_STANDARD.encode(ca);
        for tolerated in [
            with_encoded(&format!("{}\n{}\n", &encoded[..76], &encoded[76..])),
            with_pem(&ca.replace('\n', " \r\n")),
            with_pem(ca.trim_end()),
            with_pem(&format!("subject=a\n{}{ca}", generated.key)),
            with_pem(&format!("{}\n{ca}", &ca[..ca.len() / 2])),
        ] {
            let roots = tolerated.trust_roots().unwrap();
            assert_eq!(identity.verify(&roots, HOST), Ok(()), "{tolerated:?}");
        }
    }

    #[test]
    fn a_block_that_go_skips_is_not_trusted_by_us_or_by_a_proxy_that_is_given_the_file() {
        let (found, skipped) = (generated(), generated());
        let config = with_pem(&format!("{}{}", found.ca, indented(&skipped.ca)));
        let file = config.trust_roots_file().unwrap().unwrap();
        let of_proxy = TrustRoots::from_pem(file.as_bytes()).unwrap();
        for roots in [config.trust_roots().unwrap(), of_proxy] {
            assert!(found.identity().unwrap().verify(&roots, HOST).is_ok());
            assert!(skipped.identity().unwrap().verify(&roots, HOST).is_err());
        }
    }
}
