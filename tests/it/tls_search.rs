//! `proxy --tls-search`: the proxy serves what the webhook serves, and is no weaker than it.

use std::sync::{Arc, Mutex};

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ServerConfig};

use crate::reload::serves;
use crate::support::http::Client;
use crate::support::pki::{self, CA, Pair, SERVING};
use crate::support::proxy::{Builder, Proxy, word};
use crate::support::webhook::{Webhook, allow};
use crate::support::{SERVICE, assert_contains, sample, wait_until};

/// A webhook's certificate that a test can replace while it runs.
#[derive(Debug)]
struct Replaceable(Mutex<Arc<ServerConfig>>);

impl ResolvesServerCert for Replaceable {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().unwrap().cert_resolver.resolve(hello)
    }
}

fn replaceable_webhook() -> (Webhook, Arc<Replaceable>) {
    let certificate = Arc::new(Replaceable(Mutex::new(SERVING.server())));
    let mut config = ServerConfig::clone(&SERVING.server());
    config.cert_resolver = certificate.clone();
    (Webhook::on(0, Some(Arc::new(config)), allow), certificate)
}

/// A proxy that searches its own folder, in which there is nothing yet.
fn searching(webhook: &Webhook) -> Builder {
    let flags = [
        "--tls-search=.",
        "--upstream-verify=report",
        "--upstream-server-name",
        SERVICE,
    ];
    Builder::bare(&webhook.url()).args(&flags)
}

#[track_caller]
fn wait_for_readiness(proxy: &Proxy, words: &str) {
    wait_until(words, || proxy.admin("/readyz").text().contains(words));
}

fn is_admitted_trusting(proxy: &Proxy, ca: &Pair) -> bool {
    let client = Client::open(proxy.port, SERVICE, pki::client(&ca.chain, None));
    client.is_ok_and(|mut client| client.review(&sample("configmap-create")).status() == 200)
}

#[test]
fn the_key_is_found_under_any_name_and_no_other_pair_is_served() {
    let webhook = Webhook::start(allow);
    let unrelated = Pair::ca("another CA", None, |_| {}).leaf(|_| {});
    let proxy = searching(&webhook)
        .file("tls.crt", &unrelated.chain)
        .file("tls.key", &unrelated.key)
        .start();
    wait_for_readiness(&proxy, "neither its key nor its CA's");
    assert_eq!(proxy.admin("/readyz").status(), 503);

    std::fs::create_dir(proxy.path("deeper")).unwrap();
    std::fs::write(proxy.path("deeper/anything"), &SERVING.key).unwrap();
    wait_for_readiness(&proxy, "ready");
    assert!(serves(&proxy, &SERVING));
}

#[test]
fn with_only_the_cas_key_a_certificate_is_issued_and_a_new_ca_is_followed_with_no_gap() {
    let (webhook, certificate) = replaceable_webhook();
    let mut proxy = searching(&webhook)
        .file("a", &CA.chain)
        .file("b", &CA.key)
        .start();
    wait_for_readiness(&proxy, "ready");
    assert!(is_admitted_trusting(&proxy, &CA) && !serves(&proxy, &SERVING));

    for name in ["second", "third"] {
        let ca = Pair::ca(name, None, |_| {});
        ca.write(proxy.folder.path(), name);
        *certificate.0.lock().unwrap() = ca.leaf(|_| {}).server();
        assert!(is_admitted_trusting(&proxy, &ca), "{name}");
    }
    let records = proxy.finish();
    assert_eq!(
        records
            .iter()
            .filter(|record| word(record) == "allowed")
            .count(),
        3
    );
    assert!(
        records
            .iter()
            .all(|record| record["notes"] == serde_json::json!([])),
        "{records:?}"
    );
}

#[test]
fn it_is_not_ready_while_the_webhook_has_a_certificate_that_it_cannot_match() {
    let (webhook, certificate) = replaceable_webhook();
    let proxy = searching(&webhook).file("key", &SERVING.key).start();
    wait_for_readiness(&proxy, "ready");
    let next = Pair::ca("another CA", None, |_| {}).leaf(|_| {});
    *certificate.0.lock().unwrap() = next.server();
    assert!(
        serves(&proxy, &SERVING),
        "callers that still trust the old CA are served"
    );
    wait_for_readiness(&proxy, "neither its key nor its CA's");
    std::fs::write(proxy.path("key"), &next.key).unwrap();
    wait_for_readiness(&proxy, "ready");
}

#[test]
fn it_is_not_ready_until_the_webhook_listens() {
    let (_reserved, port) = crate::support::webhook::refusing_port();
    let proxy = Builder::bare(&format!("https://127.0.0.1:{port}"))
        .args(&["--tls-search=.", "--upstream-verify=report"])
        .file("pair", format!("{}{}", SERVING.chain, SERVING.key))
        .start();
    wait_for_readiness(&proxy, "does not serve TLS at");
}

#[test]
fn it_takes_tls_1_2_only_if_the_webhook_does() {
    for (versions, is_taken) in [(&[&TLS13, &TLS12][..], true), (&[&TLS13], false)] {
        let webhook = Webhook::on(0, Some(SERVING.server_with(versions, None)), allow);
        let proxy = searching(&webhook).file("key", &SERVING.key).start();
        wait_for_readiness(&proxy, "ready");
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(pki::ders(&CA.chain));
        let old = ClientConfig::builder_with_provider(pki::provider())
            .with_protocol_versions(&[&TLS12])
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        assert_eq!(Client::open(proxy.port, SERVICE, old).is_ok(), is_taken);
        assert!(is_admitted_trusting(&proxy, &CA));
    }
}

#[test]
fn a_webhook_that_wants_a_client_certificate_is_served_only_with_that_check() {
    for version in [&TLS13, &TLS12] {
        let webhook = Webhook::on(0, Some(SERVING.server_with(&[version], Some(&CA))), allow);
        let open = searching(&webhook).file("key", &SERVING.key).start();
        wait_for_readiness(&open, "asks for a client certificate");
        assert_contains(open.admin("/readyz").text(), &["--client-ca"]);
        assert!(!is_admitted_trusting(&open, &CA));

        let checking = searching(&webhook)
            .file("key", format!("{}{}", SERVING.chain, SERVING.key))
            .file("ca", &CA.chain)
            .args(&["--client-ca=ca", "--upstream-client-cert=key"])
            .start();
        wait_for_readiness(&checking, "ready");
        let mut client = Client::open(
            checking.port,
            SERVICE,
            pki::client(&CA.chain, Some(&SERVING)),
        )
        .unwrap();
        assert_eq!(client.review(&sample("configmap-create")).status(), 200);
    }
}
