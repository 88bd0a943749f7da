//! No input is known to make the proxy panic, so these panics are planted.

use std::sync::mpsc;

use super::*;
use crate::net::listen::ListenAddress;
use crate::record::Record;
use crate::tls::generate::GeneratedCertificates;
use crate::upstream::ReviewClient;

pub const PANIC_IN_SCANNER: &[u8] = b"panic in the scanner";
const PANIC_IN_RECORDER: &[u8] = b"panic in the recorder";
const TIMEOUT: Duration = Duration::from_secs(60);

fn listen(tls: bool) -> (TcpListener, Origin) {
    let listener = ListenAddress::LOOPBACK
        .reserve("")
        .unwrap()
        .listen()
        .unwrap();
    let port = listener.local_addr().unwrap().port();
    (
        listener,
        Origin {
            tls,
            host: "127.0.0.1".into(),
            port,
        },
    )
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_panic_while_observing_costs_that_record_and_not_the_call() {
    let (listener, webhook) = listen(false);
    let echo = async |request: http::Request<hyper::body::Incoming>| {
        let body = http_body_util::BodyExt::collect(request)
            .await
            .unwrap()
            .to_bytes();
        http::Response::new(String::from_utf8(body.into()).unwrap())
    };
    tokio::spawn(crate::net::http_server::serve(listener, 8, TIMEOUT, echo));

    let mut telemetry = Telemetry::silent().unwrap();
    let (sizes, recorded) = mpsc::channel();
    let listener = move |record: &Record| {
        assert_ne!(
            record.request.bytes,
            PANIC_IN_RECORDER.len() as u64,
            "this panic is planted"
        );
        sizes.send(record.request.bytes).unwrap();
    };
    let recorder = telemetry
        .recorder(None, TIMEOUT, vec![Box::new(listener)])
        .unwrap();
    let identity = Reloadable::fixed(
        GeneratedCertificates::for_names(&["proxy".into()])
            .unwrap()
            .identity()
            .unwrap(),
    );
    let verification = Verification::Compare(identity.clone());
    let proxy = Proxy::new(
        ProxySettings::new(identity, webhook, None, Routes::new(&[])),
        &telemetry,
        recorder,
    )
    .unwrap();
    let (listener, target) = listen(true);
    tokio::spawn(proxy.serve(listener, std::future::pending()));

    let tls = ClientTls {
        server_name: "proxy".try_into().unwrap(),
        verification,
        identity: None,
    };
    let caller = ReviewClient::new(target, Some(tls), "proxy", "/", TIMEOUT, None);
    for body in [PANIC_IN_SCANNER, PANIC_IN_RECORDER, b"fine"] {
        let answer = caller.send(body.into()).await.unwrap();
        assert_eq!((answer.status, &answer.body[..]), (200, body));
    }
    assert_eq!(recorded.recv_timeout(TIMEOUT), Ok(4));
    assert!(
        telemetry
            .metrics
            .render()
            .contains("webhook_tap_dropped_total{what=\"records\"} 2\n")
    );
}
