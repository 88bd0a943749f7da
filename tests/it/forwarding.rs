//! What passes through the proxy arrives unchanged.

use std::sync::atomic::Ordering::SeqCst;

use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;

use crate::support::http::{Message, post, with_length};
use crate::support::pki::{self, CA, SERVING};
use crate::support::proxy::{Builder, Proxy, word};
use crate::support::webhook::{Act, Gate, Webhook, allow};
use crate::support::{SERVICE, edited_sample, loopback, sample, wait_until};

#[test]
fn the_head_passes_but_for_hop_by_hop_headers() {
    let webhook = Webhook::start(|_| {
        vec![Act::Send(with_length(
            "HTTP/1.1 418 Teapot\r\nX-Two: a\r\nX-Two: b\r\nKeep-Alive: timeout=5",
            b"tea",
        ))]
    });
    let proxy = Proxy::to(&webhook.url()).start();
    let traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00";
    let extra = format!(
        "\r\nAuthorization: Bearer t\r\nBaggage: a=b\r\nTracestate: v=1\r\n\
         Traceparent: {traceparent}\r\nConnection: X-Hop\r\nX-Hop: 1"
    );
    let request = post("/a%2Fb//../c?timeout=10s&x=%20", &extra, b"body");
    let answer = proxy.client().exchange(&request);
    assert_eq!(answer.first_line, "HTTP/1.1 418 Teapot");
    assert_eq!(answer.headers.len(), 3, "{:?}", answer.headers);
    assert_eq!(
        (answer.all("x-two"), answer.text().as_str()),
        (vec!["a", "b"], "tea")
    );

    let (sent, got) = (
        Message::read(&mut &request[..]).unwrap(),
        webhook.requests().remove(0),
    );
    let others = |message: &Message, hops: &[&str]| {
        let mut headers = message.headers.clone();
        headers.retain(|(name, _)| !hops.contains(&name.as_str()));
        headers.sort();
        (message.first_line.clone(), headers, message.body.clone())
    };
    assert_eq!(others(&got, &[]), others(&sent, &["Connection", "X-Hop"]));
}

fn split(bytes: &[u8], rng: &mut fastrand::Rng) -> Vec<Vec<u8>> {
    let longest = bytes.len() / rng.usize(1..40) + 1;
    let mut rest = bytes;
    std::iter::from_fn(|| {
        rest.split_off(..rng.usize(1..=longest).min(rest.len()))
            .filter(|piece| !piece.is_empty())
            .map(Vec::from)
    })
    .collect()
}

/// A message in random pieces: with a length, or in chunks that are cut elsewhere than the writes.
fn framed(head: &str, body: &[u8], rng: &mut fastrand::Rng) -> Vec<Vec<u8>> {
    let mut wire = with_length(head, body);
    if rng.bool() {
        wire = format!("{head}\r\nTransfer-Encoding: chunked\r\n\r\n").into_bytes();
        for chunk in split(body, rng).iter().chain([&Vec::new()]) {
            wire.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
    }
    split(&wire, rng)
}

fn arbitrary(rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = if rng.bool() {
        sample("deployment-update")
    } else {
        Vec::new()
    };
    let longest = [1, 50, 5000, 400_000][rng.usize(..4)];
    let mut noise = vec![0; rng.usize(..longest)];
    rng.fill(&mut noise);
    let at = rng.usize(..=bytes.len());
    bytes.splice(at..at, noise);
    bytes
}

#[test]
fn arbitrary_bytes_pass_both_ways_however_they_are_split() {
    const CALLS: u64 = 300;
    let script = |request: &Message| {
        let mut rng = fastrand::Rng::with_seed(!request.second_word()[1..].parse::<u64>().unwrap());
        framed("HTTP/1.1 200 OK", &arbitrary(&mut rng), &mut rng)
            .into_iter()
            .map(Act::Send)
            .collect()
    };
    for tls in [Some(SERVING.server()), None] {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let webhook = Webhook::on(0, tls, script);
        let mut proxy = Builder::bare(&webhook.url().replace("https", scheme))
            .serving(&SERVING)
            .trusting(&CA.chain)
            .start();
        let mut client = proxy.client();
        let mut sent = Vec::new();
        for seed in 0..CALLS {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (body, method) = (
                arbitrary(&mut rng),
                ["POST", "POST", "PUT", "GET"][rng.usize(..4)],
            );
            for piece in framed(
                &format!("{method} /{seed} HTTP/1.1\r\nHost: a"),
                &body,
                &mut rng,
            ) {
                client.send(&piece).unwrap();
            }
            assert!(
                client.answer().unwrap().body == arbitrary(&mut fastrand::Rng::with_seed(!seed)),
                "the answer of seed {seed}"
            );
            sent.push(body);
        }
        assert!(
            webhook
                .requests()
                .into_iter()
                .map(|request| request.body)
                .eq(sent)
        );
        proxy.record(CALLS as usize - 1);
        assert_eq!(proxy.finish().len() as u64, CALLS);
        assert_eq!(webhook.seen.connections.load(SeqCst), 1);
    }
}

#[test]
fn a_19_mb_review_is_streamed_and_still_read() {
    let webhook = Webhook::start(allow);
    let proxy = Proxy::to(&webhook.url()).start();
    let review = edited_sample("configmap-dryrun", |request| {
        request["object"]["data"] = json!({"large": "x".repeat(19 << 20)})
    });
    let request = post("/", "", &review);
    let mut client = proxy.client();
    client.send(&request[..5000]).unwrap();
    wait_until("the webhook has the head before the body is sent", || {
        webhook.seen.heads.load(SeqCst) == 1
    });
    assert_eq!(client.exchange(&request[5000..]).status(), 200);
    assert!(webhook.requests()[0].body == review);
    let record = proxy.record(0);
    assert_eq!(
        json!([
            word(&record),
            record["request"]["dry_run"],
            record["request"]["bytes"]
        ]),
        json!(["allowed", true, review.len()])
    );
}

#[test]
fn an_answer_that_comes_before_the_request_is_read_is_passed_on() {
    let webhook = Webhook::raw(vec![
        Act::Send(with_length("HTTP/1.1 413 Too Large", b"too big for me")),
        Act::Close,
    ]);
    let proxy = Builder::bare(&webhook.url().replace("https", "http"))
        .serving(&SERVING)
        .start();
    let review = edited_sample("configmap-create", |request| {
        request["object"]["data"] = json!({"large": "x".repeat(3 << 20)})
    });
    let answer = proxy.client().review(&review);
    assert_eq!(
        (answer.status(), answer.text().as_str()),
        (413, "too big for me")
    );
}

#[test]
fn callers_share_pooled_connections_and_one_that_closed_is_replaced_quietly() {
    let webhook = Webhook::start(allow);
    let mut proxy = Proxy::to(&webhook.url()).start();
    for _ in 0..3 {
        proxy.client().review(&sample("configmap-create"));
    }
    assert_eq!(webhook.seen.connections.load(SeqCst), 1);
    webhook.close_connections();
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        200
    );
    let reused: Vec<_> = proxy
        .finish()
        .iter()
        .map(|record| record["connection"]["reused"].clone())
        .collect();
    assert_eq!(reused, [false, true, true, false]);
}

#[test]
fn what_is_no_review_is_forwarded_and_its_answer_streams() {
    let gate = Gate::default();
    let held = gate.clone();
    let webhook = Webhook::start(move |_| {
        vec![
            Act::Send("HTTP/1.1 503 Busy\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n".into()),
            Act::WaitFor(held.clone()),
            Act::Send("0\r\n\r\n".into()),
        ]
    });
    let proxy = Proxy::to(&webhook.url()).start();
    let mut client = proxy.client();
    client
        .send(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
        .unwrap();
    let head = Message::read_head(&mut client.0).unwrap();
    gate.open();
    assert_eq!(head.read_body(&mut client.0).unwrap().text(), "a");
    assert_eq!(webhook.requests()[0].headers.len(), 1, "only Host");
    let record = proxy.record(0);
    assert_eq!(
        json!([
            word(&record),
            record["effect"],
            record["response"]["http_status"]
        ]),
        json!(["forwarded", "unknown", 503])
    );
}

#[tokio::test]
async fn http2_callers_are_multiplexed_and_a_reset_stream_is_a_cancellation() {
    let webhook = Webhook::start(|request| {
        if request.second_word().starts_with("/hang") {
            vec![Act::Hang]
        } else {
            allow(request)
        }
    });
    let proxy = Proxy::to(&webhook.url()).start();
    let mut config = pki::client(&CA.chain, None);
    config.alpn_protocols = vec![b"h2".to_vec()];
    let socket = tokio::net::TcpStream::connect(loopback(proxy.port))
        .await
        .unwrap();
    let stream = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config))
        .connect(SERVICE.try_into().unwrap(), socket)
        .await
        .unwrap();
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
            .await
            .unwrap();
    tokio::spawn(connection);
    let review = sample("configmap-create");
    let request = |path| {
        http::Request::post(format!("https://{SERVICE}:8443{path}?timeout=30s"))
            .body(Full::<bytes::Bytes>::from(review.clone()))
            .unwrap()
    };

    let hanging = sender.send_request(request("/hang"));
    let answer = sender
        .send_request(request("/hook"))
        .await
        .unwrap()
        .collect()
        .await
        .unwrap()
        .to_bytes();
    assert!(String::from_utf8_lossy(&answer).contains(r#""allowed":true"#));
    tokio::task::spawn_blocking(move || {
        webhook.wait_for_requests(2);
        drop(hanging);
        assert_eq!(
            (word(&proxy.record(0)), word(&proxy.record(1))),
            ("allowed", "caller_cancelled")
        );
        let got = webhook.requests().remove(0);
        assert_eq!(
            (
                got.header("host"),
                got.header("transfer-encoding"),
                &got.body
            ),
            (Some("wh.default.svc:8443"), None, &review)
        );
    })
    .await
    .unwrap();
}
