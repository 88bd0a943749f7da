//! Bodies that are made to cost memory.

use std::io::Write;
use std::sync::{Arc, Barrier, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::write::GzEncoder;
use serde_json::json;

use super::{MEMORY, capped};
use crate::support::http::with_length;
use crate::support::proxy::{Proxy, word};
use crate::support::webhook::{Act, Gate, OK_JSON, Webhook, allow, respond};
use crate::support::{assert_contains, edited_sample, sample};

const MIB: usize = 1 << 20;

/// gzip streams may follow one another, which saves compressing the whole.
fn gzip_of_spaces(mebibytes: usize) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(&vec![b' '; MIB]).unwrap();
    encoder.finish().unwrap().repeat(mebibytes)
}

fn nested(depth: usize) -> String {
    "[".repeat(depth) + &"]".repeat(depth)
}

fn review_around(members: &[u8]) -> Vec<u8> {
    let uid = &serde_json::from_slice::<serde_json::Value>(&sample("configmap-create")).unwrap()["request"]
        ["uid"];
    let start = format!(
        r#"{{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{{"uid":{uid},"#
    );
    [start.as_bytes(), members, b"}}"].concat()
}

fn patch_of(steps: &str) -> Vec<u8> {
    let patch = BASE64_STANDARD.encode(steps);
    review_around(format!(r#""allowed":true,"patchType":"JSONPatch","patch":"{patch}""#).as_bytes())
}

fn denial_of(message: &[u8]) -> Vec<u8> {
    review_around(
        &[
            br#""allowed":false,"status":{"message":""#,
            message,
            br#""}"#,
        ]
        .concat(),
    )
}

#[test]
fn a_hostile_answer_is_passed_on_whole_and_recorded() {
    let laughs =
        (1..40).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1));
    let answers: [(&str, Vec<u8>, &str); 12] = [
        ("a gzip bomb", gzip_of_spaces(4096), "forwarded"),
        (
            "a YAML bomb",
            ("a0: &a0 [x]\n".to_owned() + &laughs.collect::<String>()).into(),
            "forwarded",
        ),
        ("deep YAML", nested(100_000).into(), "undecodable_review"),
        (
            "wide YAML",
            format!("[{}]", "a,".repeat(MIB / 4 - 1)).into(),
            "forwarded",
        ),
        (
            "long YAML",
            format!("[{}]", "a,".repeat(15 * MIB)).into(),
            "forwarded",
        ),
        (
            "deep JSON",
            review_around(format!("\"x\":{}", nested(100_000)).as_bytes()),
            "undecodable_review",
        ),
        (
            "a deep patch",
            patch_of(&format!(
                r#"[{{"op":"add","path":"/x","value":{}}}]"#,
                nested(100_000)
            )),
            "invalid_patch",
        ),
        (
            "a wide patch",
            patch_of(&format!(
                r#"[{{"op":"add","path":"/x","value":[{}0]}},{{"op":"remove","path":"/x/0"}}]"#,
                "0,".repeat(MIB)
            )),
            "patched",
        ),
        (
            "a long path",
            patch_of(&format!(
                r#"[{{"op":"add","path":"/\n{}"}}]"#,
                "a".repeat(23 * MIB)
            )),
            "patched",
        ),
        (
            "a long message",
            denial_of(&[br"\n", &vec![b'a'; 31 * MIB][..]].concat()),
            "denied",
        ),
        (
            "bad Unicode",
            denial_of(&[br"\n", &vec![0xff; 31 * MIB][..]].concat()),
            "forwarded",
        ),
        (
            "the largest answer",
            denial_of(&vec![b'a'; 63 * MIB]),
            "forwarded",
        ),
    ];
    let next = Arc::new(Mutex::new(Vec::new()));
    let scripted = next.clone();
    let webhook =
        Webhook::start(move |_| vec![Act::Send(std::mem::take(&mut scripted.lock().unwrap()))]);
    let proxy = capped(Proxy::to(&webhook.url()));
    for (index, (name, body, expected)) in answers.into_iter().enumerate() {
        let encoding = if name.contains("gzip") {
            "\r\nContent-Encoding: gzip"
        } else {
            ""
        };
        *next.lock().unwrap() = with_length(&format!("{OK_JSON}{encoding}"), &body);
        println!("{name}");
        let answer = proxy.client().review(&sample("configmap-create"));
        assert!(answer.status() == 200 && answer.body == body, "{name}");
        let record = proxy.record(index);
        assert_eq!(word(&record), expected, "{name}: {record}");
        assert_eq!(
            record["notes"] == json!(["answer_not_checked"]),
            expected == "forwarded",
            "{name}: {record}"
        );
    }
}

#[test]
fn a_request_nested_100_000_deep_reaches_the_webhook_and_its_patch_comes_back() {
    let plain = edited_sample("configmap-create", |request| {
        request["object"]["data"] = json!("HERE")
    });
    let deep = String::from_utf8(plain)
        .unwrap()
        .replace("\"HERE\"", &nested(100_000));
    let answer = patch_of(r#"[{"op":"add","path":"/data/0/0/0","value":1}]"#);
    let webhook = Webhook::start(move |_| vec![Act::Send(with_length(OK_JSON, &answer))]);
    let mut proxy = capped(Proxy::to(&webhook.url()).args(&["--capture", "capture.jsonl"]));
    for body in [deep, nested(100_000), "{\"request\":".repeat(100_000)] {
        assert_eq!(proxy.client().review(body.as_bytes()).status(), 200);
        assert!(webhook.requests().pop().unwrap().body == body.as_bytes());
    }
    let records = proxy.finish();
    assert_eq!(
        records.iter().map(word).collect::<Vec<_>>(),
        ["patched", "forwarded", "forwarded"]
    );
    assert_eq!(records[0]["notes"], json!(["patch_not_checked"]));
}

#[test]
fn bodies_past_the_default_limit_are_refused_in_either_direction_and_framing() {
    let chunk = [b"100000\r\n", &vec![b' '; MIB][..], b"\r\n"].concat();
    let endless = chunk.repeat(70);
    let answer = [
        format!("{OK_JSON}\r\nTransfer-Encoding: chunked\r\n\r\n").as_bytes(),
        &endless,
    ]
    .concat();
    let webhook = Webhook::start(move |request| match request.second_word() {
        "/chunked" => vec![Act::Send(answer.clone()), Act::Hang],
        "/declared" => {
            vec![
                Act::Send(format!("{OK_JSON}\r\nContent-Length: {}\r\n\r\n", 1u64 << 40).into()),
                Act::Hang,
            ]
        }
        _ => allow(request),
    });
    let proxy = capped(Proxy::to(&webhook.url()));
    let requests = [
        b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1099511627776\r\n\r\n".to_vec(),
        [
            b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n",
            &endless[..65 * chunk.len()],
        ]
        .concat(),
        crate::support::http::post("/declared", "", &sample("configmap-create")),
        crate::support::http::post("/chunked", "", &sample("configmap-create")),
    ];
    for (index, request) in requests.iter().enumerate() {
        assert_contains(
            proxy.client().exchange(request).text(),
            &["too_large", "64"],
        );
        assert_eq!(word(&proxy.record(index)), "too_large");
    }
    assert_eq!(
        proxy.client().review(&sample("configmap-create")).status(),
        200
    );
}

#[test]
fn answers_that_together_exceed_the_memory_all_arrive() {
    const CALLERS: usize = 12;
    let body = denial_of(&vec![b'a'; 24 * MIB]);
    assert!((CALLERS * body.len()) as u64 > MEMORY);
    let (answer, all_asked, ends) = (
        with_length(OK_JSON, &body),
        Barrier::new(CALLERS),
        Gate::default(),
    );
    let gate = ends.clone();
    let webhook = Webhook::start(move |request| {
        if request.second_word() == "/small" {
            return vec![respond(request, json!({"allowed": false}))];
        }
        all_asked.wait();
        let (most, last) = answer.split_at(answer.len() - 1);
        vec![
            Act::Send(most.to_vec()),
            Act::WaitFor(gate.clone()),
            Act::Send(last.to_vec()),
        ]
    });
    let mut proxy = capped(Proxy::to(&webhook.url()));
    std::thread::scope(|scope| {
        for _ in 0..CALLERS {
            scope
                .spawn(|| assert!(proxy.client().review(&sample("configmap-create")).body == body));
        }
        webhook.wait_for_requests(CALLERS);
        proxy.client().exchange(&crate::support::http::post(
            "/small",
            "",
            &sample("configmap-create"),
        ));
        assert_eq!(word(&proxy.record(0)), "denied");
        ends.open();
    });
    proxy.record(CALLERS);
    let records = proxy.finish();
    let (judged, passed): (Vec<_>, Vec<_>) = records[1..]
        .iter()
        .partition(|record| word(record) == "denied");
    assert!(!judged.is_empty() && !passed.is_empty() && records.len() == 1 + CALLERS);
    assert!(
        passed
            .iter()
            .all(|record| record["notes"] == json!(["answer_not_checked"])),
        "{passed:?}"
    );
    assert!(
        passed
            .iter()
            .all(|record| record["response"]["bytes"] == body.len()),
        "{passed:?}"
    );
}
