//! A secret is planted in requests and, transformed, in each field of an answer. No output has it.

use std::collections::HashSet;
use std::io::Write;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::bench::{CommandOutput, TestFolder};
use crate::live_view::view_port;
use crate::support::collector::Collector;
use crate::support::http::{get_plain, post, with_length};
use crate::support::process::webhook_tap;
use crate::support::proxy::{Proxy, word};
use crate::support::webhook::{Act, Gate, OK_JSON, Webhook, refusing_port, respond};
use crate::support::{assert_contains, sample, wait_until};

const SEEDS: [u64; 3] = [1, 2, 3];

pub fn secret_from(random: &mut fastrand::Rng) -> String {
    (0..24).map(|_| random.alphanumeric()).collect()
}

fn spellings(secret: &str) -> Vec<String> {
    let each = |spell: fn(u8) -> String| secret.bytes().map(spell).collect::<String>();
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packer.write_all(secret.as_bytes()).unwrap();
    vec![
        secret.to_owned(),
        secret.chars().rev().collect(),
        BASE64_STANDARD.encode(secret),
        BASE64_STANDARD.encode(packer.finish().unwrap()),
        each(|byte| format!("{byte:02x}")),
        format!("[]byte{{{}}}", each(|byte| format!("{byte:#x}, "))),
        each(|byte| format!("%{byte:02X}")),
        each(|byte| format!("\\u{byte:04x}")),
        each(|byte| format!("{byte}/")),
    ]
}

/// The indexes of the secrets that the output has. It compares letters and digits alone, so that
/// neither escaping nor a cut hides a leak.
pub fn leaks(output: &str, secrets: &[&str]) -> Vec<usize> {
    const COMPARED: usize = 18;
    let bare = |text: &str| text.replace(|c: char| !c.is_ascii_alphanumeric(), "");
    let output = bare(output);
    let parts: HashSet<_> = output.as_bytes().windows(COMPARED).collect();
    let is_leaked = |index: &usize| {
        let mut spellings = spellings(secrets[*index]).into_iter();
        spellings.any(|spelling| parts.contains(&bare(&spelling).as_bytes()[..COMPARED]))
    };
    (0..secrets.len()).filter(is_leaked).collect()
}

fn object(kind: &str, secret: &str) -> Value {
    let copies = spellings(secret).into_iter().enumerate();
    let copies: Value = copies.map(|(at, copy)| (format!("k{at}"), copy)).collect();
    let managed = json!([{"fieldsV1": {format!("v:{secret}"): {}}}]);
    let metadata =
        json!({"name": "db", "annotations": copies, "labels": copies, "managedFields": managed});
    let mut object = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata});
    match kind {
        "Secret" => object["data"] = json!({"password": BASE64_STANDARD.encode(secret)}),
        "TokenRequest" => object["status"] = json!({"token": secret}),
        _ => object["spec"] = json!({"token": secret}),
    }
    object
}

fn admission(kind: &str, secret: &str) -> Vec<u8> {
    let object = object(kind, secret);
    let request =
        json!({"uid": "1", "object": object, "oldObject": object, "kind": {"kind": kind}});
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    review.to_string().into()
}

fn conversion(secret: &str) -> Vec<u8> {
    let objects = [object("DatabaseCredentials", secret)];
    let request = json!({"uid": "1", "desiredAPIVersion": "v1", "objects": objects});
    let review = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "request": request,
    });
    review.to_string().into()
}

fn json_answer(review: Value) -> Vec<u8> {
    with_length(OK_JSON, review.to_string().as_bytes())
}

/// One answer for each place in which a webhook can say `text`.
fn answers(text: &str) -> Vec<Vec<u8>> {
    let typed = |version: &str, kind: &str, response: Value| {
        json_answer(json!({"apiVersion": version, "kind": kind, "response": response}))
    };
    let answer = |response| typed("admission.k8s.io/v1", "AdmissionReview", response);
    let patch = |patch_type: &str, step: Value| {
        let patch = BASE64_STANDARD.encode(json!([step]).to_string());
        answer(json!({"uid": "1", "allowed": true, "patchType": patch_type, "patch": patch}))
    };
    let step = |step| patch("JSONPatch", step);
    let path = format!("/metadata/{text}");
    let raw = |head: String| format!("{head}\r\n\r\n").into_bytes();
    vec![
        answer(json!({"uid": "1", "allowed": false, "status": {"message": text}})),
        answer(json!({"uid": "1", "allowed": false, "status": {"reason": text}})),
        answer(json!({
            "uid": "1", "allowed": true, "warnings": [text], "auditAnnotations": {text: text},
        })),
        answer(json!({"uid": text, "allowed": true})),
        answer(json!({"uid": "1", "allowed": text})),
        typed(text, "AdmissionReview", json!({})),
        typed("admission.k8s.io/v1", text, json!({})),
        patch(text, json!({"op": "add", "path": "/a"})),
        step(json!({"op": text, "path": "/a"})),
        step(json!({"op": "add", "path": path, "value": 1})),
        step(json!({"op": "add", "path": format!("{path}/a"), "value": 1})),
        step(json!({"op": "move", "from": path, "path": "/a"})),
        step(json!({"op": "add", "path": "/metadata/name", "value": text})),
        step(json!({"op": "add", "path": "/data", "value": {text: text}, text: text})),
        with_length("HTTP/1.1 500 Oops", text.as_bytes()),
        with_length(
            &format!("HTTP/1.1 400 {text}"),
            json!({"error": text}).to_string().as_bytes(),
        ),
        with_length(OK_JSON, text.as_bytes()),
        with_length(OK_JSON, format!("{{\"a\": {text}").as_bytes()),
        with_length(&format!("HTTP/1.1 200 OK\r\nContent-Type: {text};;"), b"{}"),
        raw(text.to_owned()),
        raw(format!("HTTP/1.1 200 OK\r\n{text}")),
        raw(format!("HTTP/1.1 200 OK\r\nContent-Length: {text}x")),
        raw(format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: {text}")),
        raw(format!(
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n{text}"
        )),
    ]
}

fn conversion_answers(text: &str) -> Vec<Vec<u8>> {
    let answer = |result: Value, object: Value| {
        let response = json!({"uid": "1", "result": result, "convertedObjects": [object]});
        json_answer(json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview",
            "response": response,
        }))
    };
    let converted = |version: &str, name: &str| {
        let object = json!({
            "apiVersion": version, "kind": "DatabaseCredentials", "metadata": {"name": name},
            text: text,
        });
        answer(json!({"status": "Success"}), object)
    };
    vec![
        answer(json!({"status": text, "message": text}), json!({})),
        converted(text, "db"),
        converted("v1", text),
        converted("v1", "db"),
    ]
}

/// A webhook that does whatever was last put in the slot.
fn scripted_webhook() -> (Webhook, Arc<Mutex<Vec<Act>>>) {
    let slot = Arc::<Mutex<Vec<Act>>>::default();
    let acts = slot.clone();
    (Webhook::start(move |_| acts.lock().unwrap().clone()), slot)
}

fn stdout_of(proxy: &Proxy, arguments: &[&str]) -> String {
    let mut command = webhook_tap();
    let output = command.current_dir(proxy.path("")).args(arguments).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

/// Every output, by name, after each review has had each answer, and the first also a late one.
pub fn outputs(
    flags: &[&str],
    calls: &[(Vec<u8>, Vec<u8>)],
    late: Vec<u8>,
) -> Vec<(&'static str, String)> {
    let ((webhook, slot), collector) = (scripted_webhook(), Collector::start());
    let mut proxy = Proxy::to(&webhook.url())
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .args(&[
            "--ui-listen=:0",
            "--capture=calls.cap",
            "--late-answer-grace=60s",
        ])
        .args(flags)
        .start();
    let view = view_port(&proxy.process);
    for (review, answer) in calls {
        *slot.lock().unwrap() = vec![Act::Send(answer.clone())];
        proxy.client().review(review);
    }
    let gate = Gate::default();
    *slot.lock().unwrap() = vec![Act::WaitFor(gate.clone()), Act::Send(late)];
    let timed_out = post("/hook?timeout=1s", "", &calls[0].0);
    assert_eq!(proxy.client().exchange(&timed_out).status(), 502);
    gate.open();
    wait_until("the view has every call", || {
        get_plain(view, "/calls?after=9999").json()["last"] == calls.len() + 1
    });
    let (live, metrics) = (
        get_plain(view, "/calls").text(),
        proxy.admin("/metrics").text(),
    );
    proxy.process.signal(rustix::process::Signal::TERM);
    assert_eq!(proxy.process.exit_code(), Some(0));

    let log = proxy.process.stdout.text();
    assert_contains(&log, &["later that ended in malformed_http"]);
    std::fs::write(proxy.path("calls.log"), &log).unwrap();
    let report = stdout_of(&proxy, &["report", "calls.log", "--html", "page.html"]);
    let exports = collector.exports("").into_iter();
    let spans: Vec<u8> = exports.flat_map(|export| export.body).collect();
    let file = |name| std::fs::read_to_string(proxy.path(name)).unwrap_or_default();
    vec![
        ("log", log),
        ("spans", String::from_utf8_lossy(&spans).into_owned()),
        ("live view", live),
        ("report", report + &file("page.html")),
        ("capture", file("calls.cap")),
        ("metrics and stderr", metrics + &proxy.process.stderr.text()),
    ]
}

#[test]
fn no_output_has_a_secret_however_and_wherever_the_webhook_quotes_it() {
    let modes = [&[][..], &["--omit-messages"], &["-o", "table"]];
    for (seed, flags) in SEEDS.into_iter().zip(modes) {
        let mut random = fastrand::Rng::with_seed(seed);
        let secret = secret_from(&mut random);
        let whole = admission("Secret", &secret);
        let mut calls = Vec::new();
        for spelling in spellings(&secret) {
            for answer in answers(&spelling) {
                let review = match random.usize(..5) {
                    0 => admission("TokenReview", &secret),
                    1 => admission("TokenRequest", &secret),
                    2 => whole[..random.usize(1..whole.len())].to_vec(),
                    _ => whole.clone(),
                };
                calls.push((review, answer));
            }
            let answers = conversion_answers(&spelling).into_iter();
            calls.extend(answers.map(|answer| (conversion(&secret), answer)));
        }
        for (name, output) in outputs(flags, &calls, format!("{secret}\r\n").into()) {
            assert!(
                leaks(&output, &[&secret]).is_empty(),
                "seed {seed}: the {name} has {secret}:\n{output}"
            );
            let is_written = name != "report" || !flags.contains(&"table");
            assert!(
                output.contains("uid_mismatch") || !is_written,
                "seed {seed}: {name}:\n{output}"
            );
        }
    }
}

#[test]
fn the_same_search_finds_text_that_is_no_value_of_the_review() {
    let secret = secret_from(&mut fastrand::Rng::with_seed(4));
    let answers = answers(&spellings(&secret)[5]).into_iter();
    let calls: Vec<_> = answers
        .map(|answer| (admission("Widget", "another-value"), answer))
        .collect();
    for (name, output) in outputs(&[], &calls, b"late\r\n".into()) {
        assert_eq!(
            !leaks(&output, &[&secret]).is_empty(),
            name != "metrics and stderr",
            "{name}"
        );
    }
}

fn quoting(text: &'static str) -> Webhook {
    Webhook::start(move |request| {
        let status = json!({"code": 403, "message": text});
        vec![respond(
            request,
            json!({"allowed": false, "status": status}),
        )]
    })
}

#[test]
fn a_record_says_what_was_withheld_and_a_flag_keeps_all_but_the_values() {
    let webhook = quoting("FAKE-secret-password is weak");
    let record_of = |flags: &[&str], review: &[u8]| {
        let proxy = Proxy::to(&webhook.url()).args(flags).start();
        assert_contains(
            proxy.client().review(review).text(),
            &["FAKE-secret-password"],
        );
        proxy.record(0)
    };
    let record = record_of(&[], &sample("secret-create"));
    assert_eq!(
        (word(&record), &record["notes"], &record["response"]["code"]),
        ("denied", &json!(["text_withheld"]), &json!(403))
    );
    assert_eq!(
        record["response"]["message"],
        "[withheld: 28 bytes, since the review holds credentials; see --keep-messages]"
    );
    for review in [
        sample("secret-create"),
        admission("TokenReview", "FAKE-secret-password"),
    ] {
        let record = record_of(&["--keep-messages"], &review);
        assert_eq!(record["response"]["message"], "[withheld] is weak");
    }
}

#[test]
fn only_the_caller_is_told_how_a_malformed_answer_starts() {
    let webhook = Webhook::start(|_| vec![Act::Send(b"FAKE-secret-password\r\n".into())]);
    let proxy = Proxy::to(&webhook.url()).start();
    let answer = proxy.client().review(&sample("secret-create"));
    assert_contains(answer.text(), &["malformed_http", "FAKE-secret-password"]);
    assert_contains(
        proxy.record(0).to_string(),
        &["it starts with [withheld: 20 bytes"],
    );
}

#[test]
fn bench_and_replay_withhold_what_is_said_of_a_secret() {
    let webhook = Webhook::start(|_| vec![Act::Send(answers("0xdeadbeef")[3].clone())]);
    let desk = TestFolder::new().with("secret.json", sample("secret-create"));
    let bench = format!(
        "bench {} -f secret.json --duration 1s --rate 2",
        webhook.url()
    );

    let mut proxy = Proxy::to(&webhook.url())
        .args(&["--capture=calls.cap"])
        .start();
    proxy.client().review(&sample("secret-create"));
    proxy.finish();
    let desk = desk.with("calls.cap", std::fs::read(proxy.path("calls.cap")).unwrap());
    let denying = quoting("0xdeadbeef");
    let replay = format!("replay calls.cap --to {}", denying.url());

    for command in [bench, replay] {
        for (flag, shown) in [
            ("", "[withheld: 10 bytes"),
            ("--keep-messages", "0xdeadbeef"),
        ] {
            let ran = CommandOutput::of(&mut desk.command(&format!("{command} {flag}")));
            let printed = format!("{}{}", ran.json, ran.stderr);
            assert_contains(&printed, &[shown]);
            assert_eq!(
                printed.contains("0xdeadbeef"),
                !flag.is_empty(),
                "{printed}"
            );
        }
    }
}

#[test]
fn withheld_text_is_no_change_to_a_replay() {
    let webhook = Webhook::start(|request| {
        let review = request.json();
        let warning = format!("{} is weak", review["request"]["object"]["data"]);
        let patch = json!([{"op": "add", "path": "/metadata/labels/seen", "value": "yes"}]);
        let patch = BASE64_STANDARD.encode(patch.to_string());
        let response = json!({
            "allowed": true, "warnings": [warning], "patchType": "JSONPatch", "patch": patch,
        });
        vec![respond(request, response)]
    });
    let mut proxy = Proxy::to(&webhook.url())
        .args(&["--capture=calls.cap"])
        .start();
    proxy
        .client()
        .review(&admission("Secret", "a-rather-long-password"));
    assert_eq!(word(&proxy.finish()[0]), "patched");
    let desk = TestFolder::new().with("calls.cap", std::fs::read(proxy.path("calls.cap")).unwrap());
    let ran =
        CommandOutput::of(&mut desk.command(&format!("replay calls.cap --to {}", webhook.url())));
    assert_eq!(
        (ran.code, &ran.json["calls"]),
        (0, &json!(1)),
        "{}",
        ran.json
    );
}

#[test]
fn no_command_shows_a_token_or_a_password_from_its_url() {
    // A web framework's 404 quotes the path and the query.
    let webhook = Webhook::start(|request| {
        let text = format!("Cannot POST {}", request.second_word());
        vec![Act::Send(with_length(
            "HTTP/1.1 404 Not Found",
            text.as_bytes(),
        ))]
    });
    let old = include_str!("../samples/formats/bench-result-v1.json");
    let mut old: Value = serde_json::from_str(old).unwrap();
    old["target"] = "https://old.example.com/a?token=hunter2".into();
    let bench = format!(
        "--duration 1s --rate {} --html page.html --baseline old.json",
        old["rate"]
    );
    let folder = TestFolder::new().with("old.json", old.to_string()).with(
        "calls.cap",
        include_str!("../samples/formats/capture-v2.jsonl"),
    );
    let (_reserved, refusing) = refusing_port();
    for (url, shown) in [
        (format!("{}/a?token=hunter2", webhook.url()), "http_status"),
        (
            format!("https://127.0.0.1:{refusing}/a?token=hunter2"),
            "connect_refused",
        ),
        (
            format!("https://app:hunter2@127.0.0.1:{refusing}/a"),
            "password cannot be part",
        ),
        (
            format!("app:hunter2@127.0.0.1:{refusing}/a?hunter2"),
            "must start with",
        ),
    ] {
        for command in [
            format!("bench {url} {bench}"),
            format!("test {url} --junit junit.xml"),
            format!("replay calls.cap --to {url}"),
        ] {
            let ran = CommandOutput::of(&mut folder.command(&command));
            let file = |name| std::fs::read_to_string(folder.0.path().join(name));
            let files = ["page.html", "junit.xml"].map(|name| file(name).unwrap_or_default());
            let all = format!("{}{}", ran.json, ran.stderr);
            assert_contains(&all, &[shown]);
            assert!(
                !(all.clone() + &files.concat()).contains("hunter2"),
                "{command}: {all}"
            );
        }
    }
    assert_contains(folder.read("page.html"), &["https://old.example.com/a"]);
    assert_contains(webhook.requests()[0].second_word(), &["/a?token=hunter2&"]);
}
