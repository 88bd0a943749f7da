//! What goes wrong between the caller and the proxy, and client certificates on both sides.

use std::io::Write;

use serde_json::json;

use crate::support::http::{Client, connect, get_plain, post};
use crate::support::pki::{self, CA, Pair, SERVING, days};
use crate::support::proxy::{Builder, Proxy, detail, word};
use crate::support::webhook::{Webhook, allow};
use crate::support::{SERVICE, assert_contains, sample, wait_until};

const NOWHERE: &str = "https://127.0.0.1:1";

#[test]
fn plain_http_on_the_tls_port_is_answered_and_recorded_without_its_query() {
    let proxy = Proxy::to(NOWHERE).start();
    assert_eq!(get_plain(proxy.port, "/x?token=hunter2").status(), 400);
    let record = proxy.record(0);
    assert_eq!(word(&record), "caller_spoke_http");
    assert!(detail(&record).ends_with("\"GET /x\""), "{record}");
}

#[test]
fn other_protocols_and_broken_hellos_are_caller_tls_failed() {
    let proxy = Proxy::to(NOWHERE).start();
    for (index, bytes) in [&b"SSH-2.0-client\r\n"[..], b"\x16\x03\x01\x02\x00half"]
        .into_iter()
        .enumerate()
    {
        connect(proxy.port).unwrap().write_all(bytes).unwrap();
        assert_eq!(word(&proxy.record(index)), "caller_tls_failed");
    }
}

#[test]
fn a_refused_certificate_is_inspected_for_the_likely_reason() {
    let stranger = Pair::ca("stranger", None, |_| {});
    for (served, name, reason) in [
        (
            CA.leaf(|params| params.not_after = days(-3)),
            SERVICE,
            "expired at",
        ),
        (SERVING.clone(), "other.svc", "expected the name other.svc"),
        (
            stranger.leaf(|_| {}),
            SERVICE,
            "lacks our issuer \"CN=stranger\"",
        ),
    ] {
        let proxy = Builder::bare(NOWHERE).serving(&served).start();
        assert!(Client::open(proxy.port, name, pki::client(&CA.chain, None)).is_err());
        let record = proxy.record(0);
        assert_eq!(word(&record), "caller_rejected_certificate");
        assert_contains(detail(&record), &[reason]);
    }
}

#[test]
fn connections_that_say_nothing_are_counted_and_stay_quiet() {
    let mut proxy = Proxy::to(NOWHERE).start();
    drop((connect(proxy.port).unwrap(), proxy.client()));
    wait_until("both are counted", || {
        proxy.metric("webhook_tap_empty_connections_total", &[]) == 2.0
    });
    assert!(proxy.finish().is_empty());
    assert!(!proxy.process.stderr.text().contains("warning"));
}

#[test]
fn a_hang_up_after_the_hello_is_a_spare_dial_unless_the_version_finishes_those() {
    let hang_up = |proxy: &Proxy| {
        let config = pki::client(&CA.chain, None).into();
        let mut tls = rustls::ClientConnection::new(config, SERVICE.try_into().unwrap()).unwrap();
        tls.write_tls(&mut connect(proxy.port).unwrap()).unwrap();
    };
    for flags in [&[][..], &["--kube-version", "1.31"]] {
        let mut proxy = Proxy::to(NOWHERE).args(flags).start();
        hang_up(&proxy);
        wait_until("it is counted", || {
            proxy.metric("webhook_tap_empty_connections_total", &[]) == 1.0
        });
        assert!(proxy.finish().is_empty());
    }
    let proxy = Proxy::to(NOWHERE).args(&["--kube-version", "1.32"]).start();
    hang_up(&proxy);
    assert_eq!(word(&proxy.record(0)), "caller_tls_failed");
}

#[test]
fn repeated_handshake_failures_are_summed_up_and_none_is_uncounted() {
    let mut proxy = Proxy::to(NOWHERE).start();
    for _ in 0..300 {
        get_plain(proxy.port, "/");
    }
    let records = proxy.finish();
    assert!(records.len() < 50, "{} records", records.len());
    assert_eq!(
        records
            .iter()
            .map(|record| record["repeats"].as_u64().unwrap_or(1))
            .sum::<u64>(),
        300
    );
}

fn with_client_certificate(upstream: &str, pair: &Pair) -> Builder {
    let builder = Proxy::to(upstream).args(&[
        "--upstream-client-cert",
        "client.crt",
        "--upstream-client-key",
        "client.key",
    ]);
    pair.write(builder.folder(), "client");
    builder
}

#[test]
fn mutual_tls_lets_in_only_callers_from_the_client_ca() {
    let (callers, proxies) = (
        Pair::ca("callers", None, |_| {}),
        Pair::ca("proxies", None, |_| {}),
    );
    let webhook = Webhook::on(
        0,
        Some(SERVING.server_with(rustls::ALL_VERSIONS, Some(&proxies))),
        allow,
    );
    let proxy = with_client_certificate(&webhook.url(), &proxies.leaf(|_| {}))
        .file("callers.crt", &callers.chain)
        .args(&["--client-ca", "callers.crt"])
        .start();
    let call = |identity: Option<Pair>| {
        let mut client = Client::open(
            proxy.port,
            SERVICE,
            pki::client(&CA.chain, identity.as_ref()),
        )?;
        client.send(&post("/", "", &sample("configmap-create")))?;
        client.answer().map(|answer| answer.status())
    };
    assert_eq!(call(Some(callers.leaf(|_| {}))).unwrap(), 200);
    let server_only = callers.leaf(|params| {
        params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth]
    });
    for (index, (identity, reason)) in [
        (None, "no client certificate"),
        (Some(SERVING.clone()), "issued by \"CN=test CA\""),
        (Some(server_only), "clientAuth"),
    ]
    .into_iter()
    .enumerate()
    {
        assert!(call(identity).is_err());
        let record = proxy.record(index + 1);
        assert_eq!(word(&record), "caller_tls_failed");
        assert_contains(detail(&record), &[reason]);
    }
    assert_eq!(webhook.requests().len(), 1);
}

#[test]
fn a_client_certificate_is_lent_to_unchecked_callers_only_on_request() {
    let webhook = Webhook::on(
        0,
        Some(SERVING.server_with(rustls::ALL_VERSIONS, Some(&Pair::ca("other", None, |_| {})))),
        allow,
    );
    assert_contains(
        with_client_certificate(&webhook.url(), &SERVING).refusal(),
        &["--client-ca", "--allow-any-caller"],
    );
    let proxy = with_client_certificate(&webhook.url(), &SERVING)
        .args(&["--allow-any-caller"])
        .start();
    proxy.client().review(&sample("configmap-create"));
    let record = proxy.record(0);
    assert_eq!(record["cause"], json!("tls_client_cert_required"));
    assert_contains(detail(&record), &["got ours"]);
}
