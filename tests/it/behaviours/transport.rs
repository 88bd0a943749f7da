//! Connections, handshakes and HTTP framing.

use std::io::Write;

use super::{ALLOW, Behaviour, RunningWebhook, fill};
use crate::support::http::with_length;
use crate::support::pki::{CA, SERVING};
use crate::support::webhook::Act::{self, Close, Hang, Reset, Send};
use crate::support::webhook::{OK_JSON, Webhook, allow, refusing_port, silent_port};

fn before_tls(id: &str, word: &'static str, acts: Vec<Act>) -> Behaviour {
    Behaviour::new(id, word, move || {
        RunningWebhook::of(Webhook::raw(acts.clone()))
    })
}

/// Sends `text`, in which `$BODY` is an approval and `$LEN` and `$HEX` its length, then acts.
fn raw(id: &str, word: &'static str, text: &str, then: &[Act]) -> Behaviour {
    let (text, then) = (text.to_owned(), then.to_vec());
    Behaviour::acting(id, word, move |request| {
        let body = String::from_utf8(fill(ALLOW.as_bytes(), request)).unwrap();
        let text = text
            .replace("$LEN", &body.len().to_string())
            .replace("$HEX", &format!("{:x}", body.len()));
        [&[Send(text.replace("$BODY", &body).into())], &then[..]].concat()
    })
}

fn head(id: &str, word: &'static str, head: &str) -> Behaviour {
    Behaviour::answering(id, word, head, ALLOW)
}

fn header(id: &str, word: &'static str, line: &str) -> Behaviour {
    head(id, word, &format!("HTTP/1.1 200 OK\r\n{line}"))
}

fn gzipped(id: &str, word: &'static str, damage: fn(&mut Vec<u8>)) -> Behaviour {
    Behaviour::acting(id, word, move |request| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&fill(ALLOW.as_bytes(), request)).unwrap();
        let mut body = encoder.finish().unwrap();
        damage(&mut body);
        vec![Send(with_length(
            &format!("{OK_JSON}\r\nContent-Encoding: gzip"),
            &body,
        ))]
    })
}

fn redirect(status: u16, word: &'static str) -> Behaviour {
    let behaviour =
        Behaviour::acting(
            &format!("redirect-{status}"),
            word,
            move |request| match request.first_line.as_str() {
                "POST /moved HTTP/1.1" => allow(request),
                "GET /moved HTTP/1.1" => vec![Send(with_length("HTTP/1.1 405 No", b""))],
                _ => vec![Send(with_length(
                    &format!("HTTP/1.1 {status} Moved\r\nLocation: /moved\r\nConnection: location"),
                    b"",
                ))],
            },
        );
    Behaviour {
        many_calls: true,
        ..behaviour
    }
}

/// Answers each review's first attempt with this head, and its second never.
fn hanging_after(id: &str, head: &'static str) -> Behaviour {
    let seen = std::sync::Arc::<std::sync::Mutex<std::collections::HashSet<Vec<u8>>>>::default();
    let behaviour = Behaviour::acting(id, "timeout", move |request| {
        vec![if seen.lock().unwrap().insert(request.body.clone()) {
            Send(with_length(head, b""))
        } else {
            Hang
        }]
    });
    Behaviour {
        many_calls: true,
        timeout_seconds: 4,
        ..behaviour
    }
}

fn mutual_tls(id: &str, version: &'static rustls::SupportedProtocolVersion) -> Behaviour {
    Behaviour::new(id, "tls_client_cert_required", move || {
        RunningWebhook::of(Webhook::on(
            0,
            Some(SERVING.server_with(&[version], Some(&CA))),
            allow,
        ))
    })
}

pub fn all() -> Vec<Behaviour> {
    let alert = |code| vec![Send(vec![0x15, 3, 3, 0, 2, 2, code]), Close];
    let many = |count| {
        (0..count)
            .map(|n| format!("X-{n}: v"))
            .collect::<Vec<_>>()
            .join("\r\n")
    };
    let chunks = "\r\n\r\n$HEX\r\n$BODY\r\n0\r\n\r\n";
    let chunked = |id, word, rest: &str| {
        raw(
            id,
            word,
            &format!("{OK_JSON}\r\nTransfer-Encoding: chunked\r\n\r\n{rest}"),
            &[Close],
        )
    };
    let mut all = vec![
        Behaviour::new("refused", "connect_refused", || {
            let (socket, port) = refusing_port();
            RunningWebhook::new(port, socket)
        }),
        Behaviour::new("dropped", "connect_timeout", || {
            let (sockets, port) = silent_port();
            RunningWebhook::new(port, sockets)
        })
        .showing(&[r#""phase":"connect""#]),
        before_tls("accept-hang", "tls_handshake_timeout", vec![Hang])
            .showing(&[r#""phase":"tls""#]),
        before_tls(
            "plain-http",
            "http_instead_of_https",
            vec![Send("HTTP/1.1 400 Bad Request\r\n\r\n".into()), Close],
        ),
        before_tls(
            "ssh",
            "not_tls",
            vec![Send("SSH-2.0-OpenSSH_9.2\r\n".into()), Hang],
        )
        .showing(&["SSH-2.0"]),
        before_tls("eof-in-handshake", "tls_handshake_closed", vec![Close]),
        before_tls("reset-in-handshake", "tls_handshake_closed", vec![Reset]),
        before_tls("alert-internal", "tls_alert", alert(80)).showing(&["internal_error (80)"]),
        before_tls("alert-unrecognized-name", "tls_alert", alert(112)),
        before_tls("alert-version", "tls_incompatible", alert(70)),
        mutual_tls("mtls-13", &rustls::version::TLS13),
        mutual_tls("mtls-12", &rustls::version::TLS12),
        raw("eof", "eof_before_response", "", &[Close]).showing(&[
            "a new connection",
            "0 received",
            "in flight",
        ]),
        raw("reset", "connection_reset", "", &[Reset]),
        raw(
            "reset-in-body",
            "connection_reset",
            "HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n$BODY",
            &[Reset],
        ),
        raw("eof-in-status", "eof_in_response", "HTTP/1.1 20", &[Close]),
        raw(
            "eof-in-headers",
            "eof_in_response",
            "HTTP/1.1 200 OK\r\nContent-",
            &[Close],
        ),
        raw(
            "eof-in-body",
            "eof_in_response",
            "HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n$BODY",
            &[Close],
        ),
        raw("silent", "timeout", "", &[Hang]).showing(&[r#""phase":"wait""#]),
        raw(
            "stalled-body",
            "timeout",
            "HTTP/1.1 200 OK\r\nContent-Length: 900\r\n\r\n{",
            &[Hang],
        )
        .showing(&[r#""phase":"receive""#]),
        raw(
            "http10",
            "allowed",
            "HTTP/1.0 200 OK\r\n\r\n$BODY",
            &[Close],
        ),
        raw(
            "no-length",
            "allowed",
            "HTTP/1.1 200 OK\r\n\r\n$BODY",
            &[Close],
        ),
        raw(
            "http10-ignores-chunked",
            "allowed",
            "HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n$BODY",
            &[Close],
        ),
        raw(
            "bare-lf",
            "allowed",
            "HTTP/1.1 200 OK\nContent-Length: $LEN\n\n$BODY",
            &[],
        ),
        raw(
            "junk-after-length",
            "allowed",
            "HTTP/1.1 200 OK\r\nContent-Length: $LEN\r\n\r\n$BODY junk",
            &[],
        ),
        raw(
            "length-twice",
            "allowed",
            "HTTP/1.1 200 OK\r\nContent-Length: $LEN\r\nContent-Length: $LEN\r\n\r\n$BODY",
            &[],
        ),
        raw(
            "length-list",
            "malformed_http",
            "HTTP/1.1 200 OK\r\nContent-Length: $LEN, $LEN\r\n\r\n$BODY",
            &[],
        ),
        raw(
            "length-with-space",
            "allowed",
            "HTTP/1.1 200 OK\r\nContent-Length : 3\r\n\r\n$BODY",
            &[Close],
        ),
        raw("garbage", "malformed_http", "hello there\r\n", &[Hang]).showing(&["hello there"]),
        raw("body-alone", "malformed_http", "$BODY", &[Close]),
        raw(
            "encoding-list",
            "malformed_http",
            &format!("{OK_JSON}\r\nTransfer-Encoding: gzip, chunked{chunks}"),
            &[],
        ),
        raw(
            "chunked-and-length",
            "allowed",
            &format!("{OK_JSON}\r\nContent-Length: 3\r\nTransfer-Encoding: chunked{chunks}"),
            &[],
        ),
        chunked(
            "chunked",
            "allowed",
            "$HEX;note=1\r\n$BODY\r\n0\r\nX-Trailer: 1\r\n\r\n",
        ),
        chunked(
            "trailer-folded",
            "allowed",
            "$HEX \r\n$BODY\r\n0\r\nX : a\r\n b\r\n\r\n",
        ),
        chunked(
            "trailer-malformed",
            "malformed_http",
            "$HEX\r\n$BODY\r\n0\r\nnonsense\r\n\r\n",
        ),
        chunked(
            "trailer-long",
            "malformed_http",
            &format!("$HEX\r\n$BODY\r\n0\r\nX: {}\r\n\r\n", "a".repeat(6000)),
        ),
        chunked(
            "chunk-size-17-digits",
            "malformed_http",
            "000000000000000$HEX\r\n$BODY\r\n0\r\n\r\n",
        ),
        chunked(
            "chunk-space-before-extension",
            "malformed_http",
            "$HEX ;a\r\n$BODY\r\n0\r\n\r\n",
        ),
        chunked(
            "chunk-extension-long",
            "malformed_http",
            &format!("$HEX;{}\r\n$BODY\r\n0\r\n\r\n", "a".repeat(5000)),
        ),
        chunked(
            "chunk-too-long",
            "malformed_http",
            "$HEX\r\n$BODY \r\n0\r\n\r\n",
        ),
        raw(
            "trailer-announces-length",
            "malformed_http",
            &format!("{OK_JSON}\r\nTrailer: content-length\r\nTransfer-Encoding: chunked{chunks}"),
            &[],
        ),
        chunked("chunked-cut", "eof_in_response", "$HEX\r\n$BODY\r\n"),
        chunked(
            "chunked-bad-size",
            "malformed_http",
            "zz\r\n$BODY\r\n0\r\n\r\n",
        ),
        chunked("chunked-bare-lf", "malformed_http", "$HEX\n$BODY\n0\n\n"),
        head("no-reason", "allowed", "HTTP/1.1 200"),
        head("spaces-in-status", "allowed", "HTTP/1.1   200  OK"),
        head("http12", "allowed", "HTTP/1.2 200 OK"),
        head("blank-line-first", "malformed_http", "\r\nHTTP/1.1 200 OK"),
        head(
            "stray-100",
            "allowed",
            "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: <a>\r\n\r\nHTTP/1.1 200 OK",
        ),
        header("space-before-colon", "allowed", "X-Note : 1"),
        header("space-in-name", "allowed", "X Note: 1"),
        header(
            "folded",
            "allowed",
            "Content-Type: application/json;\r\n\tcharset=utf-8",
        ),
        header("latin1-value", "allowed", "X-Note: é"),
        header("no-colon", "malformed_http", "nonsense"),
        header("control-in-value", "malformed_http", "X-Note: a\x01b"),
        header("length-differs", "malformed_http", "Content-Length: 3"),
        header(
            "identity-encoding",
            "malformed_http",
            "Transfer-Encoding: identity",
        ),
        header("headers-300", "allowed", &many(300)),
        header("headers-5000", "allowed", &many(5000)),
        header(
            "header-1mb",
            "allowed",
            &format!("X-Note: {}", "a".repeat(1 << 20)),
        ),
        header("warning-header", "allowed", "Warning: 299 - \"unseen\""),
        header(
            "type-text",
            "allowed",
            "Content-Type: text/plain; charset=\"utf-8\";",
        ),
        header("type-no-slash", "allowed", "Content-Type: json"),
        header(
            "type-bad-parameter",
            "undecodable_review",
            "Content-Type: application/json; charset",
        ),
        header(
            "type-list",
            "undecodable_review",
            "Content-Type: application/json, text/plain",
        ),
        header(
            "type-repeated-parameter",
            "undecodable_review",
            "Content-Type: a/b; x=1; X=2",
        ),
        header(
            "not-really-gzip",
            "undecodable_review",
            "Content-Encoding: gzip",
        ),
        header("unknown-coding", "allowed", "Content-Encoding: br"),
        gzipped("gzip", "allowed", |_| {}),
        gzipped("gzip-cut", "undecodable_review", |body| {
            body.truncate(body.len() - 4)
        }),
        raw(
            "status-204",
            "undecodable_review",
            "HTTP/1.1 204 No Content\r\n\r\n",
            &[],
        ),
        Behaviour::answering(
            "error-text",
            "http_status",
            "HTTP/1.1 500 Oops",
            "boom detail",
        )
        .showing(&["boom detail"]),
        Behaviour::answering(
            "error-status",
            "http_status",
            "HTTP/1.1 502 Oops",
            r#"{"kind":"Status","apiVersion":"v1","status":"Failure","message":"boom"}"#,
        )
        .showing(&[r#""message":"boom""#]),
        Behaviour {
            many_calls: true,
            ..head(
                "retry",
                "http_status",
                "HTTP/1.1 503 Busy\r\nRetry-After: 0",
            )
            .showing(&["retry_requested"])
        },
        hanging_after("retry-then-hang", "HTTP/1.1 429 Wait\r\nRetry-After: 2"),
        hanging_after(
            "redirect-then-hang",
            "HTTP/1.1 307 Moved\r\nLocation: /moved",
        ),
        redirect(302, "http_status"),
        redirect(307, "allowed"),
    ];
    for status in [201, 206, 207, 299, 302, 400, 401, 404, 429, 500, 503] {
        let word = if status <= 206 {
            "allowed"
        } else {
            "http_status"
        };
        all.push(head(
            &format!("status-{status}"),
            word,
            &format!("HTTP/1.1 {status} X\r\nContent-Type: application/json"),
        ));
    }
    all
}
