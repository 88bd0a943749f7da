//! More calls than the memory holds.

use std::io::{BufReader, Write};
use std::net::TcpListener;

use rustix::process::Resource;

use super::{capped, dropped, kibibytes, review_of_size, set_limit};
use crate::support::http::{Client, Message, post, with_length};
use crate::support::pki::SERVING;
use crate::support::proxy::{Builder, Proxy, detail, word};
use crate::support::webhook::{Act, Webhook, allow};
use crate::support::{PATIENCE, assert_contains, loopback, sample, wait_until};

/// Hangs up on nobody and answers only `/hook`.
pub fn hanging_webhook() -> Webhook {
    let webhook = Webhook::start(|request| match request.second_word() {
        target if target.starts_with("/hook") => allow(request),
        _ => vec![Act::Hang],
    });
    webhook.forgetful()
}

/// The kernel accepts its connections, and nothing reads them.
pub fn frozen_webhook() -> (TcpListener, String) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&loopback(0).into()).unwrap();
    socket.listen(4096).unwrap();
    let listener = TcpListener::from(socket);
    let url = format!("https://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// Frozen too, but with no handshake that could time out. The kernel takes only the start of a request for it.
fn choked_webhook() -> (TcpListener, String) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(1).unwrap();
    // The sender's buffer grows with this.
    socket.set_tcp_mss(536).unwrap();
    socket.bind(&loopback(0).into()).unwrap();
    socket.listen(16).unwrap();
    let listener = TcpListener::from(socket);
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// Whether the kernel holds no more of what the caller sent, at either end.
fn is_all_read(caller: &Client, proxy: &Proxy) -> bool {
    let own = caller.0.get_ref().sock.local_addr().unwrap().port();
    let [own, theirs] = [own, proxy.port].map(|port| format!(":{port:04X}"));
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let has_queues = |local: &str, remote: &str, is_empty: fn(&str) -> bool| {
        let mut rows = (sockets.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.any(|row| row[1].ends_with(local) && row[2].ends_with(remote) && is_empty(row[4]))
    };
    has_queues(&own, &theirs, |queues| queues.starts_with("00000000:"))
        && has_queues(&theirs, &own, |queues| queues.ends_with(":00000000"))
}

fn flood(proxy: &Proxy, calls: usize, request: &[u8]) -> Vec<Client> {
    super::raise_open_file_limit();
    let send = |_| {
        let mut client = proxy.client();
        client.send(request).unwrap();
        client
    };
    (0..calls).map(send).collect()
}

fn large_call() -> Vec<u8> {
    post("/hang?timeout=120s", "", &review_of_size(200_000))
}

fn assert_last_is_overloaded(callers: &mut [Client]) {
    let answer = callers.last_mut().unwrap().answer().unwrap();
    assert_eq!(answer.status(), 502);
    assert_contains(answer.text(), &["overloaded", "of memory"]);
}

#[test]
fn large_calls_to_a_frozen_webhook_are_refused_before_the_memory_runs_out() {
    let (_webhook, url) = frozen_webhook();
    let mut proxy = capped(Proxy::to(&url));
    let callers = flood(&proxy, 1000, &large_call());
    let refusal = proxy.process.stdout.wait_for("overloaded");
    assert_contains(refusal, &["256", "of memory"]);
    drop(callers);
    proxy.record(999);
    assert_eq!(proxy.finish().len(), 1000);
}

#[test]
fn small_calls_pass_while_large_ones_are_refused_and_the_memory_comes_back() {
    let webhook = hanging_webhook();
    let proxy = capped(Proxy::to(&webhook.url()));
    let mut callers = flood(&proxy, 800, &large_call());
    assert_last_is_overloaded(&mut callers);
    let small = sample("configmap-create");
    assert_eq!(proxy.client().review(&small).status(), 200);

    drop(callers);
    proxy.record(800);
    let large = review_of_size(200_000);
    assert_eq!(proxy.client().review(&large).status(), 200);
}

#[test]
fn small_calls_are_bounded_too() {
    let webhook = hanging_webhook();
    let proxy = capped(Proxy::to(&webhook.url()));
    set_limit(&proxy, Resource::Data, Some(64 << 20));
    let request = post("/hang?timeout=120s", "", &sample("configmap-create"));
    assert_last_is_overloaded(&mut flood(&proxy, 1000, &request));
}

#[test]
fn the_limit_may_come_from_the_flag_or_the_address_space() {
    let webhook = hanging_webhook();
    let flagged = capped(Proxy::to(&webhook.url()).args(&["--max-memory", "32MiB"]));
    assert_last_is_overloaded(&mut flood(&flagged, 60, &large_call()));
    assert_contains(detail(&flagged.record(0)), &["32"]);

    let confined = Proxy::to(&webhook.url()).start();
    confined.client().review(&sample("configmap-create"));
    confined.record(0);
    let address_space = (kibibytes(&confined, "VmSize") << 10) + (40 << 20);
    set_limit(&confined, Resource::As, Some(address_space));
    assert_last_is_overloaded(&mut flood(&confined, 300, &large_call()));
}

#[test]
fn a_body_in_single_bytes_takes_no_more_memory_and_arrives_whole() {
    let body = review_of_size(100_000);
    let mut request =
        b"POST /hook?timeout=600s HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
            .to_vec();
    for byte in &body {
        request.extend([b'1', b'\r', b'\n', *byte, b'\r', b'\n']);
    }
    request.extend(b"0\r\n\r\n");

    // While the webhook takes nothing, the proxy reads all of it ahead.
    let (frozen, url) = choked_webhook();
    let proxy = capped(Builder::bare(&url).serving(&SERVING));
    let before = kibibytes(&proxy, "VmData");
    // One by one, so that none is slowed by the others, and all are then held at once.
    let send = |proxy: &Proxy| {
        let mut caller = proxy.client();
        caller.send(&request).unwrap();
        wait_until("the request is read", || is_all_read(&caller, proxy));
        caller
    };
    drop((0..4).map(|_| send(&proxy)).collect::<Vec<_>>());
    for record in (0..4).map(|index| proxy.record(index)) {
        assert_eq!(record["request"]["bytes"], body.len(), "{record}");
        assert_eq!(record["phase"], "send", "{record}");
    }
    let grown = kibibytes(&proxy, "VmData") - before;
    assert!(grown < 6 << 10, "{grown} KiB");
    drop(frozen);

    // Its start is passed on byte by byte, and the rest from what was read ahead.
    let (webhook, url) = choked_webhook();
    let proxy = capped(Builder::bare(&url).serving(&SERVING));
    let mut caller = send(&proxy);
    let (mut socket, _) = webhook.accept().unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let arrived = Message::read(&mut BufReader::new(&socket)).unwrap();
    assert!(arrived.body == body);
    let answer = with_length("HTTP/1.1 200 OK", b"{}");
    socket.write_all(&answer).unwrap();
    assert_eq!(caller.answer().unwrap().status(), 200);
}

#[test]
fn a_review_too_large_to_redact_is_counted_and_the_capture_goes_on() {
    let webhook = Webhook::start(allow);
    let flags = ["--capture", "calls.cap", "--max-memory", "32MiB"];
    let mut proxy = capped(Proxy::to(&webhook.url()).args(&flags));
    for body in [&review_of_size(2 << 20), &sample("configmap-create")] {
        assert_eq!(proxy.client().review(body).status(), 200);
    }
    wait_until("the call is counted", || {
        dropped(&proxy, "captured_calls") == 1
    });
    assert!(
        proxy
            .finish()
            .iter()
            .all(|record| word(record) == "allowed")
    );
    let capture = std::fs::read_to_string(proxy.path("calls.cap")).unwrap();
    assert_eq!(capture.lines().count(), 2);
}

#[test]
fn calls_that_the_capture_still_holds_at_shutdown_are_counted() {
    let (webhook, port) = (Webhook::start(allow), crate::support::free_ports(1));
    let mut proxy = capped(Proxy::to(&webhook.url()).args(&["--capture-port", &port.to_string()]));
    for _ in 0..5 {
        proxy.client().review(&sample("configmap-create"));
    }
    proxy.finish();
    assert_contains(proxy.process.stderr.text(), &["dropped captured_calls: 5"]);
}
