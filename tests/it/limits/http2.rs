//! Streams that misbehave, beside sound ones on the same connection.

use std::io::Read;
use std::net::TcpListener;
use std::time::Duration;

use super::memory::{frozen_webhook, hanging_webhook};
use super::{capped, kibibytes, review_of_size};
use crate::support::http::{Client, post, with_length};
use crate::support::proxy::{Proxy, detail, word};
use crate::support::webhook::{Act, OK_JSON, Webhook, allow};
use crate::support::{SERVICE, assert_contains, pki, sample};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const GO_AWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
const UNKNOWN: u8 = 0xf0;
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

    /// The next stream, and the header block of a request on it.
    fn head(&mut self, method: &str, path: &str, length: usize) -> (u32, Vec<u8>) {
        let (stream, length) = (self.streams * 2 + 1, length.to_string());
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
        (stream, block)
    }

    fn request(&mut self, method: &str, path: &str, body: &[u8]) -> u32 {
        self.request_in_frames_of(16 << 10, method, path, body)
    }

    fn request_in_frames_of(&mut self, size: usize, method: &str, path: &str, body: &[u8]) -> u32 {
        let (stream, block) = self.head(method, path, body.len());
        self.frame(HEADERS, END_HEADERS, stream, &block);
        for piece in body.chunks(size) {
            self.frame(DATA, 0, stream, piece);
        }
        self.frame(DATA, END_STREAM, stream, &[]);
        stream
    }

    fn flush(&mut self) {
        self.client.send(&std::mem::take(&mut self.unsent)).unwrap();
    }

    /// Sends until the proxy stops reading, or closes the connection.
    fn offer(&mut self) {
        let socket = &self.client.0.get_ref().sock;
        socket
            .set_write_timeout(Some(Duration::from_millis(300)))
            .unwrap();
        let _ = self.client.send(&std::mem::take(&mut self.unsent));
    }

    fn next_frame(&mut self) -> (u8, u32, Vec<u8>) {
        let frame = self.read_frame();
        assert_ne!(frame.0, GO_AWAY, "{}", String::from_utf8_lossy(&frame.2));
        frame
    }

    fn read_frame(&mut self) -> (u8, u32, Vec<u8>) {
        self.flush();
        let mut head = [0; 9];
        self.client.0.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        self.client.0.read_exact(&mut payload).unwrap();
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

/// A webhook that finishes no handshake, and so takes no request, and a proxy in front of it.
fn frozen_proxy(max_memory: &str) -> (TcpListener, Proxy) {
    let (webhook, url) = frozen_webhook();
    super::raise_open_file_limit();
    (
        webhook,
        capped(Proxy::to(&url).args(&["--self-test-path=/self", "--max-memory", max_memory])),
    )
}

/// Another caller's call is taken, and the proxy has never held more than this many MiB.
#[track_caller]
fn assert_unharmed(proxy: &Proxy, mebibytes: u64) {
    let answer = proxy.client().exchange(&post("/self", "", b"{}"));
    assert_contains(answer.text(), &["self-test: reached"]);
    let peak = kibibytes(proxy, "VmHWM") >> 10;
    assert!(peak < mebibytes, "{peak} MiB");
}

/// Opens a call whose next frame will stay unread, since as much as is read ahead has been sent.
fn stalled_stream(connection: &mut Http2Client) -> u32 {
    let (stream, block) = connection.head("POST", "/hang?timeout=30s", 1 << 20);
    connection.frame(HEADERS, END_HEADERS, stream, &block);
    for _ in 0..16 {
        connection.frame(DATA, 0, stream, &[b' '; 16 << 10]);
    }
    while !matches!(connection.next_frame(), (WINDOW_UPDATE, id, _) if id == stream) {}
    stream
}

#[test]
fn unread_frames_of_one_byte_end_their_own_call_and_no_other() {
    // A frame keeps the whole buffer that it came in, which the filler makes one of its own.
    for (frames, filler) in [(100_000, 0), (1500, 16_000)] {
        let (_webhook, proxy) = frozen_proxy("256MiB");
        let mut connections = [(); 6].map(|()| Http2Client::to(&proxy, 65_535));
        for connection in &mut connections {
            let stream = stalled_stream(connection);
            for _ in 0..frames {
                connection.frame(DATA, 0, stream, b" ");
                if filler > 0 {
                    connection.frame(UNKNOWN, 0, 0, &vec![0; filler]);
                }
            }
            connection.offer();
        }
        for record in (0..6).map(|index| proxy.record(index)) {
            assert_eq!(word(&record), "overloaded");
            assert_contains(detail(&record), &["HTTP/2 frames"]);
        }
        assert_unharmed(&proxy, 100);
    }
}

#[test]
fn unread_frames_of_4_kib_hold_up_no_other_stream() {
    let (_webhook, proxy) = frozen_proxy("256MiB");
    let mut connection = Http2Client::to(&proxy, 65_535);
    let stalled = stalled_stream(&mut connection);
    for _ in 0..16 {
        connection.frame(DATA, 0, stalled, &[b' '; 4 << 10]);
    }
    let sound = connection.request("POST", "/self", b"{}");
    let mut frames = std::iter::repeat_with(|| connection.next_frame());
    let first = frames.find(|frame| frame.0 == HEADERS);
    assert_eq!(first.unwrap().1, sound);
}

#[test]
fn a_body_in_frames_and_tls_records_of_one_byte_arrives_whole() {
    let (webhook, review) = (Webhook::start(allow), review_of_size(3000));
    let proxy = capped(Proxy::to(&webhook.url()));
    let mut connection = Http2Client::to(&proxy, 65_535);
    let stream = connection.request_in_frames_of(1, "POST", "/hook", &review);
    connection.expect_allowed(vec![stream]);

    let stream = connection.request_in_frames_of(1, "POST", "/hook", &review);
    for byte in std::mem::take(&mut connection.unsent) {
        connection.client.send(&[byte]).unwrap();
    }
    connection.expect_allowed(vec![stream]);

    let mut http1 = proxy.client();
    for byte in post("/hook", "", &review) {
        http1.send(&[byte]).unwrap();
    }
    assert_eq!(http1.answer().unwrap().status(), 200);
    assert!((0..3).all(|index| webhook.requests()[index].body == review));
}

#[test]
fn a_run_of_empty_frames_ends_its_connection() {
    let (_webhook, proxy) = frozen_proxy("256MiB");
    let mut connection = Http2Client::to(&proxy, 65_535);
    let stream = stalled_stream(&mut connection);
    for _ in 0..100_000 {
        connection.frame(DATA, 0, stream, b"");
    }
    connection.offer();
    assert_eq!(word(&proxy.record(0)), "caller_cancelled");
    assert_unharmed(&proxy, 100);
}

/// A header block in which each byte is a field: `via`, with no value.
const MANY_FIELDS: [u8; 3500] = [0x80 | 60; 3500];

#[test]
fn heads_and_trailers_of_many_fields_count_as_what_they_decode_to() {
    for in_trailers in [false, true] {
        let (_webhook, proxy) = frozen_proxy("64MiB");
        let mut connection = Http2Client::to(&proxy, 65_535);
        for _ in 0..990 {
            let (stream, mut block) = connection.head("POST", "/hang?timeout=30s", 0);
            if in_trailers {
                connection.frame(HEADERS, END_HEADERS, stream, &block);
                block.clear();
            }
            block.extend(MANY_FIELDS);
            connection.frame(HEADERS, END_HEADERS | END_STREAM, stream, &block);
        }
        connection.offer();
        assert_eq!(word(&proxy.record(0)), "overloaded");
        assert_unharmed(&proxy, 120);
    }
}

#[test]
fn heads_that_are_never_finished_share_a_budget_and_a_finished_one_passes() {
    let webhook = Webhook::start(allow);
    let proxy = capped(Proxy::to(&webhook.url()));
    let (mut connection, review) = (Http2Client::to(&proxy, 65_535), sample("configmap-create"));
    for _ in 0..30 {
        let (stream, block) = connection.head("POST", "/hook", review.len());
        connection.frame(HEADERS, 0, stream, &block[..5]);
        connection.frame(CONTINUATION, END_HEADERS, stream, &block[5..]);
        connection.frame(DATA, END_STREAM, stream, &review);
        connection.expect_allowed(vec![stream]);
    }
    let mut unfinished = [(); 30].map(|()| Http2Client::to(&proxy, 65_535));
    for connection in &mut unfinished {
        let (stream, block) = connection.head("POST", "/hook", 0);
        connection.frame(HEADERS, 0, stream, &[&block[..], &MANY_FIELDS].concat());
        connection.flush();
    }
    let closed = "webhook_tap_empty_connections_total 9\n";
    crate::support::wait_until("those past the budget are closed", || {
        proxy.admin("/metrics").text().contains(closed)
    });
    let sound = connection.request("POST", "/hook", &review);
    connection.expect_allowed(vec![sound]);
}

#[test]
fn an_answer_in_single_bytes_arrives_whole_whether_it_is_gathered_or_streamed() {
    let text = "0123456789".repeat(300);
    let chunks: String = text
        .chars()
        .map(|byte| format!("1\r\n{byte}\r\n"))
        .collect();
    let answer = format!("{OK_JSON}\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}0\r\n\r\n");
    let webhook =
        Webhook::start(move |_| answer.bytes().map(|byte| Act::Send(vec![byte])).collect());
    let proxy = capped(Proxy::to(&webhook.url()));
    let mut connection = Http2Client::to(&proxy, 65_535);
    for method in ["POST", "GET"] {
        let (stream, mut received) = (connection.request(method, "/", b""), Vec::new());
        while received.len() < text.len() {
            let (kind, id, payload) = connection.next_frame();
            if (kind, id) == (DATA, stream) {
                received.extend(payload);
            }
        }
        assert!(received == text.as_bytes(), "{method}");
        let request = format!("{method} / HTTP/1.1\r\nHost: a\r\n\r\n");
        assert!(
            proxy.client().exchange(request.as_bytes()).text() == text,
            "{method}"
        );
    }
}

#[test]
fn answers_that_stream_in_single_bytes_wait_in_the_webhook_while_the_caller_takes_none() {
    let webhook = Webhook::start(|request| {
        if request.second_word() == "/large" {
            return vec![Act::Send(with_length(OK_JSON, &vec![b' '; 32 << 20]))];
        }
        let head = format!("{OK_JSON}\r\nContent-Length: 30000\r\n\r\n");
        [
            vec![Act::Send(head.into())],
            vec![Act::Send(vec![b' ']); 30_000],
        ]
        .concat()
    });
    let proxy = capped(Proxy::to(&webhook.url()).args(&["--max-in-flight", "7"]));
    let mut connection = Http2Client::to(&proxy, 1 << 30);
    connection.frame(WINDOW_UPDATE, 0, 0, &(1_u32 << 30).to_be_bytes());
    // Of two stalled answers one gives way, which shows that the kernel takes no more.
    for _ in 0..2 {
        connection.request("GET", "/large", b"");
    }
    connection.flush();
    proxy.record(0);
    let before = kibibytes(&proxy, "VmHWM");
    for _ in 0..4 {
        connection.request("GET", "/bytes", b"");
    }
    connection.flush();
    proxy.record(4);
    let grown = kibibytes(&proxy, "VmHWM") - before;
    assert!(grown < 8 << 10, "{grown} KiB");
}

#[test]
fn a_connection_that_has_had_many_streams_is_closed_once_its_memory_is_needed() {
    let webhook = hanging_webhook();
    let proxy = capped(Proxy::to(&webhook.url()).args(&["--max-memory", "64MiB"]));
    let review = sample("configmap-create");
    let [mut many, mut few] = [40, 2].map(|count| {
        let mut connection = Http2Client::to(&proxy, 65_535);
        let streams = (0..count).map(|_| connection.request("POST", "/hook", &review));
        let streams = streams.collect();
        connection.expect_allowed(streams);
        connection
    });
    let mut hanging = Http2Client::to(&proxy, 65_535);
    for _ in 0..70 {
        let (stream, block) = hanging.head("POST", "/hang", 1 << 20);
        hanging.frame(HEADERS, END_HEADERS, stream, &block);
    }
    hanging.flush();
    while many.read_frame().0 != GO_AWAY {}
    let sound = few.request("POST", "/hook", &review);
    few.expect_allowed(vec![sound]);
}
