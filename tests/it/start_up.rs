//! Files as people save them work, and anything else stops start-up with the way out.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::support::http::Client;
use crate::support::pki::{self, CA, SERVING, days};
use crate::support::proxy::{Builder, Proxy};
use crate::support::webhook::{Webhook, allow};
use crate::support::{SERVICE, assert_contains, sample};

const NOWHERE: &str = "https://127.0.0.1:1";

#[test]
fn pem_files_work_as_people_save_them() {
    let webhook = Webhook::start(allow);
    let ways: [fn(&str) -> Vec<u8>; 9] = [
        |pem| format!("\u{feff}{}\u{feff}{pem}", pem.trim_end()).into(),
        |pem| pem.replace('\n', "\t\n\u{a0}\u{a0}").into(),
        |pem| pem.replace('\n', "\r\n").into(),
        |pem| pem.replace('\n', "\r").into(),
        |pem| format!("\u{feff}{pem}").into(),
        |pem| format!("Bag Attributes\n  note: é\n{pem}the end").into(),
        |pem| {
            pem.lines()
                .map(|line| format!("    {line} \n\n"))
                .collect::<String>()
                .into()
        },
        |pem| pem.trim_end().into(),
        |pem| {
            format!("\u{feff}{pem}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
    ];
    for (index, save) in ways.iter().enumerate() {
        let builder = Proxy::to(&webhook.url())
            .file("tls.crt", save(&SERVING.chain))
            .file("tls.key", save(&SERVING.key));
        let proxy = builder.file("ca.crt", save(&CA.chain)).start();
        assert_eq!(
            proxy.client().review(&sample("configmap-create")).status(),
            200,
            "way {index}"
        );
    }
}

#[test]
fn key_and_chain_may_share_a_file_in_any_order() {
    let (key, leaf, ca) = (
        SERVING.key.trim_end(),
        SERVING.chain.trim_end(),
        CA.chain.trim_end(),
    );
    for (parts, key_flag) in [
        ([key, leaf, ca], &["--tls-key", "all.pem"][..]),
        ([ca, leaf, key], &[]),
    ] {
        let proxy = Builder::bare(NOWHERE)
            .file("all.pem", parts.concat())
            .args(&["--tls-cert", "all.pem"])
            .args(key_flag)
            .start();
        assert!(Client::open(proxy.port, SERVICE, pki::client(&CA.chain, None)).is_ok());
    }
}

#[test]
fn an_expired_certificate_is_served_with_a_warning() {
    let proxy = Builder::bare(NOWHERE)
        .serving(&CA.leaf(|params| params.not_after = days(-3)))
        .start();
    assert_contains(
        proxy.process.stderr.text(),
        &["warning: --tls-cert tls.crt", "expired"],
    );
    let refusal = Client::open(proxy.port, SERVICE, pki::client(&CA.chain, None))
        .err()
        .unwrap();
    assert_contains(refusal.to_string(), &["certificate expired"]);
}

#[test]
fn self_signed_writes_a_ca_that_verifies_it_and_no_key() {
    let builder = || {
        Builder::bare(NOWHERE).args(&["--self-signed", "a.b.svc,127.0.0.1", "--ca-out", "out.crt"])
    };
    let proxy = builder().start();
    let ca = std::fs::read_to_string(proxy.path("out.crt")).unwrap();
    assert!(!ca.contains("PRIVATE"));
    for name in ["a.b.svc", "127.0.0.1"] {
        assert!(Client::open(proxy.port, name, pki::client(&ca, None)).is_ok());
    }
    let again = builder().file("out.crt", &ca).start();
    assert_ne!(std::fs::read_to_string(again.path("out.crt")).unwrap(), ca);
    assert_contains(
        builder().file("out.crt", &CA.chain).refusal(),
        &["--ca-out out.crt", "choose another file"],
    );
}

#[test]
fn bad_input_is_named_with_the_next_step() {
    let proxy = || Proxy::to(NOWHERE);
    let taken = Webhook::start(allow);
    let listening_on = |address: &str| {
        let mut builder = Builder::bare("");
        builder.command = crate::support::process::webhook_tap();
        builder.args(&["proxy", "--upstream", NOWHERE, "--listen", address])
    };
    let cases: Vec<(Builder, &[&str])> = vec![
        (Builder::bare(NOWHERE), &["--tls-cert", "--self-signed"]),
        (
            Builder::bare(NOWHERE).args(&["--tls-cert", "absent.crt"]),
            &["--tls-cert absent.crt", "check the path"],
        ),
        (
            Builder::bare(NOWHERE).args(&["--self-signed", "no good", "--ca-out", "ca"]),
            &["--self-signed", "\"no good\""],
        ),
        (
            proxy().file("tls.crt", ""),
            &["--tls-cert tls.crt", "empty"],
        ),
        (
            proxy().file("tls.crt", &SERVING.key),
            &["--tls-cert tls.crt", "swapped"],
        ),
        (
            proxy().file("tls.crt", &SERVING.chain[..200]),
            &["--tls-cert tls.crt", "cut short"],
        ),
        (
            proxy().file("tls.crt", &pki::ders(&SERVING.chain)[0]),
            &["--tls-cert tls.crt", "DER"],
        ),
        (
            proxy().file("tls.key", &CA.key),
            &["--tls-key tls.key does not match", "tls.crt"],
        ),
        (
            proxy().file("ca.crt", "not PEM"),
            &["--upstream-ca ca.crt", "PEM"],
        ),
        (
            proxy().file("ca.crt", BASE64_STANDARD.encode(&CA.chain)),
            &["--upstream-ca ca.crt", "base64 -d"],
        ),
        (Proxy::to("localhost:8443"), &["--upstream", "https://"]),
        (
            Proxy::to("https://localhost:99999"),
            &["--upstream", "port"],
        ),
        (
            Proxy::to("https://localhost/validate"),
            &["--upstream", "give just https://localhost:443"],
        ),
        (
            Proxy::to("https://webhook.invalid").args(&["--upstream-verify", "report"]),
            &["loopback only"],
        ),
        (
            proxy().args(&["--webhook", "name=a,type=both"]),
            &["--webhook", "mutating, validating"],
        ),
        (
            proxy().args(&["--webhook", "name=a,policy=Fail"]),
            &["--webhook", "failure-policy="],
        ),
        (
            proxy().args(&["--log", "absent/calls.jsonl"]),
            &["--log absent/calls.jsonl", "folder exists"],
        ),
        (
            proxy().env("WEBHOOK_TAP_MAX_BODY", "lots"),
            &["--max-body", "64MiB"],
        ),
        (
            proxy().args(&["--shutdown-delay", "5"]),
            &["--shutdown-delay", "unit"],
        ),
        (
            listening_on(&format!("127.0.0.1:{}", taken.port)),
            &["--listen", "another port"],
        ),
    ];
    for (builder, parts) in cases {
        assert_contains(builder.refusal(), parts);
    }
}
