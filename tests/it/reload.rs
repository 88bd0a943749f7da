//! Certificates change under a running proxy, and no call fails.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::json;

use crate::support::http::Client;
use crate::support::pki::{self, CA, Pair, SERVING, days};
use crate::support::proxy::{Builder, Proxy, detail};
use crate::support::webhook::{Webhook, allow};
use crate::support::{SERVICE, assert_contains, sample, wait_until};

pub fn serves(proxy: &Proxy, pair: &Pair) -> bool {
    let client = Client::open(proxy.port, SERVICE, pki::client(&CA.chain, None));
    client.is_ok_and(|client| {
        client.0.get_ref().conn.peer_certificates().unwrap() == pki::ders(&pair.chain)
    })
}

/// As the kubelet does: a new folder, and one symlink that is swapped in a single step.
fn mount(folder: &Path, version: &str, pair: &Pair) {
    std::fs::create_dir(folder.join(version)).unwrap();
    pair.write(&folder.join(version), "tls");
    symlink(version, folder.join("..data_tmp")).unwrap();
    std::fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    for file in ["tls.crt", "tls.key"] {
        let _ = symlink(format!("..data/{file}"), folder.join(file));
    }
}

#[test]
fn a_rotation_and_a_bad_pair_fail_no_call() {
    let webhook = Webhook::start(allow);
    let builder = Builder::bare(&webhook.url()).trusting(&CA.chain).args(&[
        "--tls-cert",
        "tls.crt",
        "--tls-key",
        "tls.key",
    ]);
    mount(builder.folder(), "..1", &SERVING);
    let proxy = builder.start();
    let expiry = days(7);
    let (next, done) = (
        CA.leaf(|params| params.not_after = expiry),
        AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..20_000).take_while(|_| !done.load(SeqCst)) {
                assert_eq!(
                    proxy.client().review(&sample("configmap-create")).status(),
                    200
                );
            }
        });
        let mut mismatched = next.clone();
        mismatched.key = SERVING.key.clone();
        mount(proxy.folder.path(), "..2", &mismatched);
        assert_contains(
            proxy.process.stderr.wait_for("last good one stays"),
            &["does not match"],
        );
        assert!(serves(&proxy, &SERVING));
        mount(proxy.folder.path(), "..3", &next);
        wait_until("the new certificate is served", || serves(&proxy, &next));
        done.store(true, SeqCst);
    });
    assert_eq!(
        proxy.metric(
            "webhook_tap_certificate_expiry_timestamp_seconds",
            &["\"serving\""]
        ),
        expiry.unix_timestamp() as f64
    );
}

#[test]
fn a_new_ca_bundle_governs_the_next_call() {
    let webhook = Webhook::start(allow);
    let proxy = Proxy::to(&webhook.url()).start();
    let status = || proxy.client().review(&sample("configmap-create")).status();
    assert_eq!(status(), 200);
    for (bundle, expected) in [
        (Pair::ca("other", None, |_| {}).chain, 502),
        (CA.chain.clone(), 200),
    ] {
        std::fs::write(proxy.path("ca.crt"), bundle).unwrap();
        wait_until("the bundle is in force", || status() == expected);
    }
}

#[test]
fn a_missing_certificate_is_waited_for_and_readiness_says_so() {
    let proxy = Builder::bare("https://127.0.0.1:1")
        .file("tls.crt", "")
        .args(&[
            "--tls-cert",
            "tls.crt",
            "--tls-key",
            "tls.key",
            "--wait-for-cert",
        ])
        .start();
    let ready = proxy.admin("/readyz");
    assert_eq!(
        (ready.status(), proxy.admin("/healthz").status()),
        (503, 200)
    );
    assert_contains(
        ready.text(),
        &["waiting for the serving certificate", "tls.key"],
    );
    SERVING.write(proxy.folder.path(), "tls");
    wait_until("it is ready, though the webhook is not", || {
        proxy.admin("/readyz").status() == 200
    });
    assert!(serves(&proxy, &SERVING));
}

#[test]
fn report_mode_notes_a_stale_or_bad_certificate_and_carries_on() {
    let webhook = Webhook::start(allow);
    let reporting = |served: &Pair| {
        Builder::bare(&webhook.url())
            .serving(served)
            .args(&["--upstream-verify", "report"])
    };
    for (builder, notes, evidence) in [
        (reporting(&SERVING), json!([]), ""),
        (
            reporting(&CA.leaf(|_| {})),
            json!(["upstream_certificate_differs"]),
            "than the mounted one",
        ),
        (
            reporting(&SERVING).trusting(&Pair::ca("other", None, |_| {}).chain),
            json!(["upstream_certificate_invalid"]),
            "cert_unknown_authority",
        ),
    ] {
        let proxy = builder.start();
        assert_eq!(
            proxy.client().review(&sample("configmap-create")).status(),
            200
        );
        let record = proxy.record(0);
        assert_eq!(
            (&record["outcome"], &record["notes"]),
            (&json!("allowed"), &notes)
        );
        assert_contains(detail(&record), &[evidence]);
    }
}

#[test]
fn metrics_have_the_fixed_names_and_no_label_that_a_caller_chose() {
    let webhook = Webhook::start(allow);
    let proxy = Proxy::to(&webhook.url())
        .args(&["--webhook", "name=w,path=/hook"])
        .start();
    proxy.client().review(&sample("configmap-create"));
    proxy.client().exchange(&crate::support::http::post(
        "/chosen-by-caller",
        "",
        &sample("configmap-create"),
    ));
    wait_until("both are counted", || {
        proxy.metric(
            "webhook_tap_calls_total",
            &["outcome=\"allowed\"", "effect=\"admitted\"", "cause=\"\""],
        ) == 2.0
    });
    let page = proxy.admin("/metrics").text();
    assert_contains(
        &page,
        &[
            "webhook_tap_call_duration_seconds_bucket",
            "le=\"0.0005\"",
            "le=\"30\"",
            "webhook_tap_dropped_total{what=\"records\"} 0",
        ],
    );
    assert_eq!(
        proxy.metric("webhook_tap_budget_used_ratio_count", &["webhook=\"w\""]),
        1.0
    );
    assert!(!page.contains("chosen-by-caller"));
}
