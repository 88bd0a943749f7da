//! The live view shows recent calls, and only to those who may see them.

use std::io::{BufReader, Write};

use serde_json::json;

use crate::support::http::{Message, connect, get_plain};
use crate::support::process::{Process, webhook_tap};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow};
use crate::support::{assert_contains, edited_sample, sample, wait_until};

pub fn view_port(process: &Process) -> u16 {
    process
        .stderr
        .wait_for("live view at http://127.0.0.1:")
        .trim_end_matches('/')
        .parse()
        .unwrap()
}

#[test]
fn a_failure_outlives_any_number_of_good_calls() {
    let crashes = |request: &Message| request.json()["request"]["name"] == "crash";
    let webhook = Webhook::start(move |request| {
        if crashes(request) {
            vec![Act::Close]
        } else {
            allow(request)
        }
    });
    let proxy = Proxy::to(&webhook.url())
        .args(&["--ui-listen", ":0"])
        .start();
    let port = view_port(&proxy.process);
    proxy
        .client()
        .review(&edited_sample("configmap-create", |request| {
            request["name"] = "crash".into()
        }));
    let (mut client, review) = (proxy.client(), sample("configmap-create"));
    for _ in 0..1200 {
        client.review(&review);
    }
    wait_until("the view has every call", || {
        get_plain(port, "/calls?after=9999").json()["last"] == 1201
    });
    let update = get_plain(port, "/calls").json();
    assert_eq!(
        update["totals"]["outcomes"],
        json!({"allowed": 1200, "failed": 1})
    );
    assert_eq!(
        update["totals"]["unknown_effect"], 1,
        "no failure policy was given"
    );
    assert_eq!(update["calls"][0]["cause"], "eof_before_response");
    assert_contains(
        update["calls"][0]["next"].as_str().unwrap(),
        &["Look for a crash"],
    );
    let good = update["calls"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|call| call["category"] == 3);
    assert_eq!(good.count(), 1000);
    assert_eq!(
        get_plain(port, "/calls?after=1199").json()["calls"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn the_demo_serves_it_read_only_and_refuses_a_foreign_host() {
    let demo = Process::start(webhook_tap().arg("demo"));
    let port = view_port(&demo);
    for (method, host, status) in [
        ("GET", "\r\nHost: localhost:1", 200),
        ("GET", "\r\nHost: [::1]:80", 200),
        ("GET", "\r\nHost: 127.0.0.1", 200),
        ("GET", "\r\nHost: other.example", 403),
        ("GET", "\r\nHost: 127.0.0.1.other.example", 403),
        ("GET", "", 403),
        ("POST", "\r\nHost: localhost", 405),
    ] {
        let mut socket = connect(port).unwrap();
        socket
            .write_all(format!("{method} /calls HTTP/1.1{host}\r\n\r\n").as_bytes())
            .unwrap();
        assert_eq!(
            Message::read(&mut BufReader::new(socket)).unwrap().status(),
            status,
            "{method} {host}"
        );
    }
    let page = get_plain(port, "/");
    let policy = page.header("content-security-policy").unwrap();
    assert_contains(
        policy,
        &[
            "default-src 'none'",
            "script-src 'sha256-",
            "frame-ancestors 'none'",
        ],
    );
    wait_until("the demo's calls arrive", || {
        get_plain(port, "/calls").json()["calls"][0]["outcome"] == "allowed"
    });
}
