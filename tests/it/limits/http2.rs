//! Streams that misbehave, beside sound ones on the same connection.

use std::io::Read;

use super::memory::hanging_webhook;
use super::{capped, review_of_size};
use crate::support::http::{Client, with_length};
use crate::support::proxy::{Proxy, word};
use crate::support::webhook::{Act, OK_JSON, Webhook, allow};
use crate::support::{SERVICE, pki, sample};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const GO_AWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// HTTP/2 by hand, so that many frames go in one write and windows open only when told.
struct Http2Client {
    client: Client,
    unsent: Vec<u8>,
    streams: u32,
}

impl Http2Client {
    fn to(proxy: &Proxy, stream_window: u32) -> Self {
        let mut config = pki::client(&pki::CA.chain, None);
        config.alpn_protocols = vec![b"h2".to_vec()];
        let mut connection = Self {
            client: Client::open(proxy.port, SERVICE, config).unwrap(),
            unsent: b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
            streams: 0,
        };
        let initial_window = [&[0, 4][..], &stream_window.to_be_bytes()].concat();
        connection.frame(SETTINGS, 0, 0, &initial_window);
        while connection.next_frame().0 != WINDOW_UPDATE {}
        let acknowledged = 1;
        connection.frame(SETTINGS, acknowledged, 0, &[]);
        connection
    }

    fn frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.unsent
            .extend(&(payload.len() as u32).to_be_bytes()[1..]);
        self.unsent.extend([kind, flags]);
        self.unsent.extend(stream.to_be_bytes());
        self.unsent.extend(payload);
    }

    fn request(&mut self, method: &str, path: &str, body: &[u8]) -> u32 {
        let (stream, length) = (self.streams * 2 + 1, body.len().to_string());
        self.streams += 1;
        let mut block = Vec::new();
        for (name, value) in [
            (":method", method),
            (":scheme", "https"),
            (":authority", SERVICE),
            (":path", path),
            ("content-length", &length),
        ] {
            block.push(0);
            for text in [name, value] {
                block.push(text.len() as u8);
                block.extend(text.as_bytes());
            }
        }
        self.frame(HEADERS, END_HEADERS, stream, &block);
        for piece in body.chunks(16 << 10) {
            self.frame(DATA, 0, stream, piece);
        }
        self.frame(DATA, END_STREAM, stream, &[]);
        stream
    }

    fn flush(&mut self) {
        self.client.send(&std::mem::take(&mut self.unsent)).unwrap();
    }

    fn next_frame(&mut self) -> (u8, u32, Vec<u8>) {
        self.flush();
        let mut head = [0; 9];
        self.client.0.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        self.client.0.read_exact(&mut payload).unwrap();
        assert_ne!(head[3], GO_AWAY, "{}", String::from_utf8_lossy(&payload));
        let stream = u32::from_be_bytes(head[5..].try_into().unwrap());
        (head[3], stream, payload)
    }

    fn expect_allowed(&mut self, mut streams: Vec<u32>) {
        while !streams.is_empty() {
            let (kind, stream, payload) = self.next_frame();
            if kind == DATA && streams.contains(&stream) {
                let answer = String::from_utf8_lossy(&payload);
                assert!(answer.contains(r#""allowed":true"#), "{answer}");
                streams.retain(|other| *other != stream);
            }
        }
    }

    fn expect_resets(&mut self, count: usize) {
        for _ in 0..count {
            while self.next_frame().0 != RESET {}
        }
    }
}

#[test]
fn a_burst_of_cancelled_streams_fails_no_other_call_and_each_has_a_record() {
    let webhook = hanging_webhook();
    let mut proxy = capped(Proxy::to(&webhook.url()));
    let (mut connection, review) = (Http2Client::to(&proxy, 65_535), sample("configmap-create"));
    let sound = (0..40).map(|_| connection.request("POST", "/hook", &review));
    let sound = sound.collect();
    for _ in 0..300 {
        let (stream, cancel) = (connection.request("POST", "/hang", b"{}"), 8_u32);
        connection.frame(RESET, 0, stream, &cancel.to_be_bytes());
    }
    connection.expect_allowed(sound);
    proxy.record(339);
    drop(connection);
    let records = proxy.finish();
    let count = |wanted| records.iter().filter(|one| word(one) == wanted).count();
    assert_eq!((count("allowed"), count("caller_cancelled")), (40, 300));
}

fn webhook_with_a_page() -> Webhook {
    Webhook::start(|request| match request.second_word() {
        "/page" => vec![Act::Send(with_length(OK_JSON, b"{}"))],
        "/watch" => vec![
            Act::Send(format!("{OK_JSON}\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n").into()),
            Act::Hang,
        ],
        _ => allow(request),
    })
}

#[test]
fn streams_whose_window_stays_shut_give_way_before_they_fill_the_limit_in_flight() {
    let webhook = webhook_with_a_page();
    let proxy = capped(Proxy::to(&webhook.url()).args(&["--max-in-flight", "16"]));
    let mut connection = Http2Client::to(&proxy, 0);
    for path in ["/page", "/watch"].repeat(8) {
        connection.request("GET", path, b"");
    }
    connection.expect_resets(12);
    let sound = connection.request("POST", "/hook", &sample("configmap-create"));
    connection.frame(WINDOW_UPDATE, 0, sound, &65_535_u32.to_be_bytes());
    connection.expect_allowed(vec![sound]);
    proxy.process.stderr.wait_for("slow to take their answers");
}

#[test]
#[ignore = "waits for the proxy's own timeout, which takes 30 s"]
fn a_stream_whose_window_stays_shut_is_reset_and_a_quiet_watch_stays() {
    let webhook = webhook_with_a_page();
    let proxy = capped(Proxy::to(&webhook.url()));
    let mut connection = Http2Client::to(&proxy, 0);
    let watch = connection.request("GET", "/watch", b"");
    connection.frame(WINDOW_UPDATE, 0, watch, &100_u32.to_be_bytes());
    while connection.next_frame().0 != DATA {}
    connection.request("GET", "/page", b"");
    connection.expect_resets(1);
    assert_eq!(proxy.record(0)["path"], "/page");
    assert_eq!(proxy.records().len(), 1);
}

#[test]
fn large_streams_are_refused_before_the_memory_runs_out_and_a_small_one_passes() {
    let webhook = hanging_webhook();
    let proxy = capped(Proxy::to(&webhook.url()));
    super::raise_open_file_limit();
    let (mut connection, large) = (Http2Client::to(&proxy, 65_535), review_of_size(200_000));
    connection.frame(WINDOW_UPDATE, 0, 0, &(1_u32 << 20).to_be_bytes());
    for _ in 0..900 {
        connection.request("POST", "/hang", &large);
        connection.flush();
    }
    let sound = connection.request("POST", "/hook", &sample("configmap-create"));
    connection.expect_allowed(vec![sound]);
    assert_eq!(word(&proxy.record(0)), "overloaded");
}
