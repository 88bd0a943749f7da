//! Callers that connect, and then dawdle.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::{cap, capped};
use crate::support::http::{Client, connect, post, with_length};
use crate::support::process::Process;
use crate::support::proxy::{Proxy, detail, word};
use crate::support::webhook::{Act, Gate, OK_JSON, Webhook, allow};
use crate::support::{assert_contains, sample, wait_until};

const HALF_A_HELLO: &[u8] = b"\x16\x03\x01\x02\x00\x01";
const HALF_A_HEAD: &[u8] = b"POST / HTTP/1.1\r\nHost: a\r\nX-Slow: ";
const HALF_A_BODY: &[u8] =
    b"POST /?timeout=8760h HTTP/1.1\r\nHost: a\r\nContent-Length: 5000\r\n\r\n{";

fn stalled_handshake(proxy: &Proxy, hello: &[u8]) -> TcpStream {
    let mut socket = connect(proxy.port).unwrap();
    socket.write_all(hello).unwrap();
    socket
}

fn sending(proxy: &Proxy, start: &[u8]) -> Client {
    let mut client = proxy.client();
    client.send(start).unwrap();
    client
}

fn with_descriptors(webhook: &Webhook, limit: u32) -> Proxy {
    super::raise_open_file_limit();
    let mut builder = Proxy::to(&webhook.url());
    let mut shell = std::process::Command::new("sh");
    shell.env_clear().current_dir(builder.folder()).args([
        "-c",
        &format!("ulimit -n {limit} && exec \"$@\""),
        "sh",
    ]);
    shell
        .arg(builder.command.get_program())
        .args(builder.command.get_args());
    builder.command = shell;
    let process = Process::start(&mut builder.command);
    cap(builder.attach(process))
}

#[test]
fn more_stalled_connections_than_descriptors_starve_no_caller() {
    let webhook = Webhook::start(allow);
    let (proxy, review) = (with_descriptors(&webhook, 512), sample("configmap-create"));
    let mut regular = proxy.client();
    assert_eq!(regular.review(&review).status(), 200);
    let mut held = (Vec::new(), Vec::new());
    for _ in 0..4 {
        held.0.extend(
            (0..300).map(|index| stalled_handshake(&proxy, &HALF_A_HELLO[..index % 2 * 6])),
        );
        held.1.extend((0..80).map(|_| sending(&proxy, HALF_A_HEAD)));
        // So that the call needs a descriptor for the webhook as well.
        webhook.close_connections();
        assert_eq!(proxy.client().review(&review).status(), 200);
        assert_eq!(regular.review(&review).status(), 200);
    }
    assert!(
        !proxy.process.stderr.text().contains("cannot accept"),
        "{}",
        proxy.process.stderr.text()
    );
    assert_contains(
        proxy.process.stderr.wait_for("have yet to send a request"),
        &["closing the oldest"],
    );
}

#[test]
fn slow_senders_give_way_before_they_fill_the_limit_in_flight() {
    let webhook = Webhook::start(allow);
    let proxy = capped(Proxy::to(&webhook.url()).args(&["--max-in-flight", "16"]));
    let mut slow: Vec<_> = (0..16).map(|_| sending(&proxy, HALF_A_BODY)).collect();
    assert_contains(detail(&proxy.record(11)), &["slow to send"]);
    assert!(
        proxy
            .records()
            .iter()
            .all(|record| word(record) == "overloaded")
    );
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        200
    );

    // A quarter of the limit may go on sending.
    let finish = |client: &mut Client| {
        client
            .send(&[b' '; 4999])
            .and_then(|()| client.answer())
            .ok()
    };
    assert_eq!(
        slow.iter_mut()
            .filter_map(finish)
            .filter(|answer| answer.status() == 200)
            .count(),
        4
    );
}

#[test]
fn a_burst_of_callers_beyond_the_room_for_stalled_ones_loses_none() {
    const CALLERS: usize = 150;
    let gate = Gate::default();
    let held = gate.clone();
    let webhook =
        Webhook::start(move |request| [vec![Act::WaitFor(held.clone())], allow(request)].concat());
    let proxy = with_descriptors(&webhook, 400);
    std::thread::scope(|scope| {
        for _ in 0..CALLERS {
            scope.spawn(|| {
                assert_eq!(
                    proxy.client().review(&sample("configmap-create")).status(),
                    200
                )
            });
        }
        webhook.wait_for_requests(CALLERS);
        gate.open();
    });
}

#[test]
#[ignore = "waits for the proxy's own timeouts, which take 35 s"]
fn each_kind_of_stall_times_out_and_an_idle_caller_stays() {
    let webhook = Webhook::start(|request| match request.second_word() {
        "/large" => vec![Act::Send(with_length(OK_JSON, &vec![b' '; 40 << 20]))],
        _ => allow(request),
    });
    let (proxy, review) = (
        capped(Proxy::to(&webhook.url())),
        sample("configmap-create"),
    );
    let (mut idle, mut spare, mut later_head) = (proxy.client(), proxy.client(), proxy.client());
    idle.review(&review);
    later_head.review(&review);
    later_head.send(HALF_A_HEAD).unwrap();
    let handshakes = [
        stalled_handshake(&proxy, b""),
        stalled_handshake(&proxy, HALF_A_HELLO),
    ];
    let (mut head, mut body) = (sending(&proxy, HALF_A_HEAD), sending(&proxy, HALF_A_BODY));
    let _unread = sending(&proxy, &post("/large", "", &review));

    // A byte now and then buys no time.
    wait_until("the trickled head is cut off", || head.send(b"x").is_err());
    assert!(
        handshakes
            .iter()
            .all(|mut socket| matches!(socket.read(&mut [0]), Ok(0)))
    );
    assert!(later_head.is_closed());
    assert_contains(
        body.answer().unwrap().text(),
        &["timeout", "waiting for the caller to send the rest"],
    );
    proxy
        .process
        .stdout
        .wait_for("passing the answer on to the caller");
    for client in [&mut idle, &mut spare] {
        assert_eq!(client.exchange(&post("/", "", &review)).status(), 200);
    }
}
