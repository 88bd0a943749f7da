//! `-v` and `RUST_LOG` on the proxy. `real::verbose` has the requests to an apiserver.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use crate::support::collector::Collector;
use crate::support::http::{Client, get_plain, post};
use crate::support::proxy::{Builder, Proxy};
use crate::support::webhook::{Webhook, allow, refusing_port, respond};
use crate::support::{assert_contains, sample};

fn stderr_after_a_call(builder: Builder) -> String {
    let mut proxy = builder.start();
    proxy.client().review(&sample("configmap-create"));
    assert_eq!(proxy.finish().len(), 1);
    proxy.process.stderr.text()
}

#[test]
fn connections_dials_and_handshakes_are_told_with_their_result() {
    let webhook = Webhook::start(allow);
    let mut proxy = Proxy::to(&webhook.url()).args(&["-v"]).start();
    proxy.client().review(&sample("configmap-create"));
    get_plain(proxy.port, "/");
    proxy.finish();
    let stderr = proxy.process.stderr.text();
    let address = format!("127.0.0.1:{}", webhook.port);
    assert_contains(
        &stderr,
        &[
            concat!("webhook-tap ", env!("CARGO_PKG_VERSION"), " on "),
            "a caller finished its handshake peer=127.0.0.1:",
            &format!("dialled {address} address={address} result=ok took="),
            "TLS handshake with wh.default.svc result=ok",
            "calls=1 lasted=",
            "cause=\"caller_spoke_http\"",
        ],
    );
    assert!(!stderr.contains("TRACE"), "{stderr}");
    assert_eq!(stderr.matches("listening on").count(), 1, "{stderr}");

    let (_socket, port) = refusing_port();
    let refused = Proxy::to(&format!("https://127.0.0.1:{port}")).args(&["-vv"]);
    assert_contains(
        stderr_after_a_call(refused),
        &["TRACE", "accepted a connection", "result=connect_refused"],
    );
}

#[test]
fn rust_log_adds_debug_lines_and_never_hides_a_warning() {
    let webhook = Webhook::start(allow);
    for (rust_log, dials, callers) in [
        ("", false, false),
        ("off", false, false),
        ("info", false, false),
        ("other_program=trace,hyper_util=trace", false, false),
        ("=[{,a=b=c", false, false),
        ("debug", true, true),
        ("webhook_tap::upstream=debug", true, false),
        ("a=loud, webhook_tap=debug", true, true),
    ] {
        let builder = Proxy::to(&webhook.url()).args(&["--log", "/dev/full"]);
        let mut proxy = builder.env("RUST_LOG", rust_log).start();
        proxy.client().review(&sample("configmap-create"));
        proxy.finish();
        let stderr = proxy.process.stderr.text();
        assert_contains(&stderr, &["\nwarning: cannot write the log"]);
        assert_eq!(
            ["DEBUG", "dialled", "a caller finished"].map(|part| stderr.contains(part)),
            [dials, dials, callers],
            "{rust_log}: {stderr}"
        );
        let is_malformed = rust_log.contains("a=");
        assert_eq!(stderr.contains("in RUST_LOG"), is_malformed, "{stderr}");
    }
    let overruled = Proxy::to(&webhook.url()).env("RUST_LOG", "webhook_tap=off");
    assert_contains(stderr_after_a_call(overruled.args(&["-v"])), &["dialled"]);
}

#[test]
fn the_loudest_setting_shows_no_secret_and_no_library_and_changes_no_span() {
    let answer = json!({"allowed": false, "status": {"message": "FAKE-answer"}});
    let webhook = Webhook::start(move |request| vec![respond(request, answer.clone())]);
    for protocol in ["grpc", "http/protobuf"] {
        let collector = Collector::on(0, protocol == "grpc", None);
        let mut proxy = Proxy::to(&webhook.url())
            .args(&["-vvv"])
            .env("RUST_LOG", "trace")
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_HEADERS", "authorization=FAKE-otlp")
            .start();
        let (token, secret) = ("\r\nAuthorization: Bearer FAKE-caller", "secret-create");
        let call = post("/?token=FAKE-query", token, &sample(secret));
        assert_eq!(proxy.client().exchange(&call).status(), 200);
        proxy.finish();

        let stderr = proxy.process.stderr.text();
        assert_contains(&stderr, &["TRACE", "export of traces took="]);
        // The second is how the Secret's values begin in base64.
        assert!(
            !stderr.contains("FAKE") && !stderr.contains("RkFLRS"),
            "{stderr}"
        );
        let is_ours = |line: &str| !line.contains("Z ") || line.contains(" webhook_tap::");
        assert!(stderr.lines().all(is_ours), "{stderr}");
        let spans = collector.spans();
        let mut events = spans.iter().flat_map(|span| &span.events);
        assert_eq!(spans.len(), 3);
        assert!(events.all(|event| !event.name.contains("dial")));
    }
}

#[test]
fn an_unread_stderr_holds_up_no_call() {
    let webhook = Webhook::start(allow);
    let mut builder = Proxy::to(&webhook.url()).args(&["-vv"]);
    let command = builder.command.stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines();
    let port = stderr.find_map(|line| {
        let line = line.ok()?;
        let (port, _) = line
            .strip_prefix("listening on 127.0.0.1:")?
            .split_once(',')?;
        port.parse().ok()
    });
    // Each connection adds over 300 bytes, and a pipe holds 64 KiB.
    let answered = std::panic::catch_unwind(|| {
        let review = sample("configmap-create");
        (0..400).all(|_| Client::to(port.unwrap()).review(&review).status() == 200)
    });
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(answered.unwrap());
}
