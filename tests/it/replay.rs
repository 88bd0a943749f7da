//! What `replay` calls a change, and what it does not.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use crate::bench::{CommandOutput, TestFolder};
use crate::capture::{captured, patching, review};
use crate::support::assert_contains;
use crate::support::process::Process;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow, refusing_port, respond, silent_port};

const V1: &str = include_str!("../samples/formats/capture-v1.jsonl");
const V2: &str = include_str!("../samples/formats/capture-v2.jsonl");
const V3: &str = include_str!("../samples/formats/capture-v3.jsonl");
const KEY_VARIABLE: &str = "WEBHOOK_TAP_CAPTURE_KEY";

fn pod() -> Vec<u8> {
    let env = json!([
        {"name": "TOKEN", "value": "hunter2-env"}, {"name": "PIN", "value": "zq9"},
        {"name": "DEBUG", "value": "true"},
    ]);
    review(
        "Pod",
        json!({"metadata": {}, "spec": {"containers": [{"name": "app", "env": env}]}}),
    )
}

/// Adds a variable, in whose value `$0` and `$1` stand for the pod's first two.
fn injector(template: &'static str) -> Webhook {
    Webhook::start(move |request| {
        let review = request.json();
        let env = &review["request"]["object"]["spec"]["containers"][0]["env"];
        let input = |index: usize| env[index]["value"].as_str().unwrap_or_default();
        let value = template.replace("$0", input(0)).replace("$1", input(1));
        let variable = json!({"name": "ADDED", "value": value});
        patching(
            request,
            json!([{"op": "add", "path": "/spec/containers/0/env/-", "value": variable}]),
        )
    })
}

fn annotating(annotations: Value) -> Webhook {
    let patch = json!([{"op": "add", "path": "/metadata/annotations", "value": annotations}]);
    Webhook::start(move |request| patching(request, patch.clone()))
}

fn replay(capture: &str, url: &str, flags: &str) -> CommandOutput {
    let desk = TestFolder::new().with("calls.cap", capture);
    CommandOutput::of(&mut desk.command(&format!("replay calls.cap --to {url} {flags}")))
}

#[test]
fn a_changed_env_value_is_found_and_neither_value_is_given_away() {
    for (old, new) in [
        ("s3cret-one", "s3cret-two"),
        ("true", "false"),
        ("$0 -s3cret:1", "$0 -s3cret:2"),
    ] {
        let (old, new) = (injector(old), injector(new));
        let capture = captured(&old, &[], &[pod()]);
        let same = replay(&capture, &old.url(), "");
        assert_eq!((same.code, &same.json["not_checked"]), (0, &json!([])));
        let ran = replay(&capture, &new.url(), "");
        let change = &ran.json["changed"][0]["changes"][0];
        assert_eq!(
            json!([ran.code, change["op"], change["path"], change["variable"]]),
            json!([1, "replace", "/spec/containers/0/env/3/value", "ADDED"])
        );
        let all = format!("{capture}{}{}", ran.json, ran.stderr);
        assert!(
            ["s3cret", "hunter2", "zq9"]
                .iter()
                .all(|secret| !all.contains(secret)),
            "{all}"
        );
    }
}

#[test]
fn a_value_that_is_made_from_the_request_is_no_change() {
    for (template, placeholder, notes) in [
        ("$0", "REDACTED:copy", 0),
        ("$1", "REDACTED:copy", 0),
        ("$0$0", "REDACTED:copy", 0),
        ("$0,$1", "+1=", 1),
        ("hunter2-env", "REDACTED:copy", 0),
    ] {
        let webhook = injector(template);
        let capture = captured(&webhook, &[], &[pod()]);
        assert_contains(&capture, &[placeholder]);
        let ran = replay(&capture, &webhook.url(), "");
        let not_checked = ran.json["not_checked"].as_array().unwrap();
        assert_eq!((ran.code, not_checked.len()), (0, notes), "{template}");
    }
}

#[test]
fn text_that_equals_an_env_value_by_chance_is_no_change() {
    let denial = json!({"allowed": false, "status": {"message": "app hunter2-env is locked"}});
    let denying = Webhook::start(move |request| vec![respond(request, denial.clone())]);
    let ran = replay(&captured(&denying, &[], &[pod()]), &denying.url(), "");
    assert_eq!(ran.code, 0, "{}", ran.json);
    assert_contains(ran.stderr, &["not checked", "--keep-env"]);

    let [old, new] = ["hunter2-env/1", "hunter2-env/2"].map(|app| annotating(json!({"app": app})));
    let capture = captured(&old, &[], &[pod()]);
    let same = replay(&capture, &old.url(), "");
    assert_eq!((same.code, &same.json["not_checked"]), (0, &json!([])));
    assert_eq!(replay(&capture, &new.url(), "").code, 1);
}

#[test]
fn a_pin_cannot_be_tested_against_a_capture_without_the_key() {
    let (right, wrong) = (injector("4938"), injector("4939"));
    let home = TestFolder::new();
    let home = home.0.path().to_str().unwrap();
    let mut proxy = Proxy::to(&right.url())
        .env(KEY_VARIABLE, "")
        .env("HOME", home)
        .args(&["--capture", "calls.cap"])
        .start();
    proxy.client().review(&pod());
    proxy.client().review(&pod());
    proxy.finish();
    let capture = std::fs::read_to_string(proxy.path("calls.cap")).unwrap();
    let key = std::fs::read_to_string(format!("{home}/.config/webhook-tap/capture.key")).unwrap();
    assert!(!capture.contains(key.trim()));
    let checksums: HashSet<_> = capture
        .split("REDACTED:")
        .skip(1)
        .map(|rest| &rest[..9])
        .collect();
    assert!(
        checksums.len() == 2 && checksums.iter().all(|sum| sum.ends_with('"')),
        "{capture}"
    );

    let folder = TestFolder::new().with("calls.cap", &capture);
    let codes = |variable: (&str, &str), flags: &str| {
        [&right, &wrong].map(|webhook| {
            let mut command =
                folder.command(&format!("replay calls.cap --to {} {flags}", webhook.url()));
            let ran = CommandOutput::of(
                command
                    .env("HOME", folder.0.path())
                    .env(variable.0, variable.1),
            );
            (ran.code, ran.stderr.contains(KEY_VARIABLE))
        })
    };
    assert_eq!(codes(("HOME", home), ""), [(0, false), (1, false)]);
    assert_eq!(codes((KEY_VARIABLE, &key), ""), [(0, false), (1, false)]);
    assert_eq!(codes((KEY_VARIABLE, ""), ""), [(2, true); 2]);
    assert_eq!(codes((KEY_VARIABLE, ""), "--no-key"), [(0, true); 2]);
}

#[test]
fn with_no_home_the_key_is_kept_beside_the_capture() {
    let mut proxy = Proxy::to(&injector("info").url());
    proxy = proxy.env(KEY_VARIABLE, "").env("HOME", "/dev/null");
    let proxy = proxy.args(&["--capture", "calls.cap"]).start();
    assert_contains(
        proxy.process.stderr.text(),
        &["calls.cap.key", "must not be shared"],
    );
    assert!(proxy.path("calls.cap.key").exists());
}

#[test]
fn kept_free_text_is_sent_again_and_env_values_in_it_are_not() {
    let widget = |rule: &str| {
        review(
            "Widget",
            json!({"spec": {"rule": rule, "env": ["A=hunter2"]}}),
        )
    };
    let parsing = Webhook::start(|request| {
        let rule = request.json()["request"]["object"]["spec"]["rule"].to_string();
        vec![respond(request, json!({"allowed": rule.contains("==")}))]
    });
    for (flags, code) in [(&[][..], 1), (&["--keep", "/spec"], 0)] {
        let capture = captured(&parsing, flags, &[widget("a == b")]);
        assert!(!capture.contains("hunter2"));
        let ran = replay(&capture, &parsing.url(), "");
        assert_eq!(ran.code, code);
        assert!(code == 0 || ran.json["changed"][0]["redaction_may_be_the_reason"] == true);
    }
}

#[test]
fn a_capture_of_version_3_opens_whole() {
    let same = replay(V3, &injector("info").url(), "");
    assert_eq!(
        json!([same.code, same.json["calls"], same.json["not_checked"]]),
        json!([0, 1, []])
    );
    assert_eq!(replay(V3, &injector("debug").url(), "").code, 1);
}

#[test]
fn credentials_and_named_fields_get_no_checksum_and_are_never_kept_or_shown() {
    let (old, new) = (injector("s3cret-one"), injector("s3cret-two"));
    let secret = String::from_utf8(pod())
        .unwrap()
        .replace("Pod", "SealedSecret");
    let named = ["--redact", "/spec/containers/*/env/*/value"];
    for (flags, review) in [
        (&named[..], pod()),
        (&[named[0], named[1], "--keep-env"][..], pod()),
        (&["--keep-messages"][..], secret.clone().into()),
        (&["--keep-messages", "--keep-env"][..], secret.into()),
    ] {
        let capture = captured(&old, flags, &[review]);
        let ran = replay(&capture, &new.url(), "");
        let all = format!("{capture}{}", ran.json);
        assert!(
            ["s3cret", "hunter2", "REDACTED:"]
                .iter()
                .all(|text| !all.contains(text)),
            "{all}"
        );
        assert_eq!(ran.code, 0, "{all}");
    }
}

#[test]
fn a_change_to_a_secret_shows_neither_its_key_nor_its_value() {
    let secret = review("Secret", json!({"metadata": {}}));
    let capture = captured(&Webhook::start(allow), &[], &[secret]);
    let ran = replay(
        &capture,
        &annotating(json!({"hunter2": "hunter2"})).url(),
        "",
    );
    assert_eq!(
        ran.json["changed"][0]["changes"],
        json!([{
            "op": "add", "path": "/metadata/annotations/[withheld]", "before": null,
            "after": "[withheld]",
        }])
    );
}

#[test]
fn kept_env_values_are_declared_and_shown() {
    let (old, new) = (injector("info"), injector("debug"));
    let capture = captured(&old, &["--keep-env"], &[pod()]);
    assert_contains(capture.lines().next().unwrap(), &[r#""env_values":"kept""#]);
    let desk = TestFolder::new().with("calls.cap", &capture);
    let output = desk
        .command(&format!("replay calls.cap --to {}", new.url()))
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_contains(
        &text,
        &[r#"~ /spec/containers/0/env/3/value: "info" → "debug" (ADDED)"#],
    );
    assert!(!text.contains("redacted"), "{text}");

    let flags = ["--capture", "calls.cap", "--keep-env"];
    let proxy = Proxy::to(&old.url())
        .file("calls.cap", capture.as_str())
        .args(&flags)
        .start();
    assert_contains(proxy.process.stderr.text(), &["in the clear"]);
    let refusal = Proxy::to(&old.url())
        .file("calls.cap", V2)
        .args(&flags)
        .refusal();
    assert_contains(refusal, &["give a new file"]);
}

#[test]
fn changes_have_their_values_unless_ignored_and_are_not_put_down_to_redaction() {
    let capture = captured(&annotating(json!({"x/at": "1", "v": "1"})), &[], &[pod()]);
    let new = annotating(json!({"x/at": "2", "v": "2"}));
    let time = "--ignore /metadata/annotations/x~1at";
    let ran = replay(&capture, &new.url(), time);
    let changed = &ran.json["changed"][0];
    assert_eq!(
        changed["changes"],
        json!([{"op": "replace", "path": "/metadata/annotations/v", "before": "1", "after": "2"}])
    );
    assert_eq!(changed["redaction_may_be_the_reason"], false);
    assert_eq!(
        replay(&capture, &new.url(), &format!("{time} --ignore /*/*/v")).code,
        0
    );
    for wrong in ["metadata/labels", "/metadata/lab*", "/"] {
        let ran = replay(&capture, &new.url(), &format!("--ignore {wrong}"));
        assert_eq!(ran.code, 2);
        assert_contains(ran.stderr, &["--ignore"]);
    }
}

#[test]
fn a_url_whose_path_takes_the_calls_of_other_handlers_is_pointed_out() {
    let webhook = Webhook::start(allow);
    let capture = captured(&webhook, &[], &[pod(), pod(), pod()]);
    let on_paths = |paths: [&str; 3]| {
        let mut paths = paths.into_iter();
        capture
            .lines()
            .map(|line| {
                let mut line: Value = serde_json::from_str(line).unwrap();
                if let Some(path) = line.get_mut("path") {
                    *path = paths.next().unwrap().into();
                }
                format!("{line}\n")
            })
            .collect::<String>()
    };
    let (several, one) = (on_paths(["/a", "/b", "/b"]), on_paths(["/b"; 3]));
    let with_path = format!("{}/a", webhook.url());
    let ran = replay(&several, &with_path, "");
    assert_contains(ran.stderr, &["in 2 calls", "leave the path out of the URL"]);
    for (capture, url) in [(&several, &webhook.url()), (&one, &with_path)] {
        assert_eq!(replay(capture, url, "").json["not_checked"], json!([]));
    }
}

#[test]
fn a_target_that_cannot_be_reached_is_no_change() {
    let ((_refusing, refusing), (_silent, silent)) = (refusing_port(), silent_port());
    let plain = Webhook::raw(vec![Act::Send(
        b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(),
    )]);
    for (port, cause) in [
        (refusing, "connect_refused"),
        (silent, "connect_timeout"),
        (plain.port, "http_instead_of_https"),
    ] {
        let ran = replay(V2, &format!("https://127.0.0.1:{port}"), "--timeout 2s");
        assert_eq!((ran.code, &ran.json), (2, &Value::Null));
        assert_contains(ran.stderr, &["cannot reach", cause]);
    }
}

#[test]
fn a_target_that_goes_away_ends_the_replay_and_one_that_drops_a_call_has_changed() {
    let webhook = Webhook::start(allow);
    let capture = captured(&webhook, &[], &[pod()]);
    let count = AtomicUsize::new(0);
    let dropping = Webhook::start(move |request| match count.fetch_add(1, SeqCst) {
        1 => vec![Act::Close],
        _ => allow(request),
    });
    let ran = replay(&capture.repeat(4), &dropping.url(), "");
    let changed = ran.json["changed"].as_array().unwrap();
    assert_eq!(
        (ran.code, changed.len(), &ran.json["calls"]),
        (1, 1, &json!(4))
    );

    let desk = TestFolder::new().with("calls.cap", capture.repeat(2000));
    let mut process = Process::start(&mut desk.command(&format!(
        "replay calls.cap --rate 10 --to {}",
        webhook.url()
    )));
    webhook.wait_for_requests(3);
    drop(webhook);
    assert_eq!(process.exit_code(), Some(2));
    assert_contains(process.stderr.text(), &["stopped after", "connect_refused"]);
    assert!(process.stdout.text().starts_with("0 of "));
}

#[test]
fn a_capture_of_version_2_opens_whole() {
    let same = replay(V2, &injector("info").url(), "");
    assert_eq!(
        json!([same.code, same.json["calls"], same.json["not_checked"]]),
        json!([0, 1, []])
    );
    assert_eq!(replay(V2, &injector("debug").url(), "").code, 1);
}

#[test]
fn a_capture_of_version_1_is_added_to_and_says_what_it_cannot_show() {
    let webhook = injector("info");
    let mut proxy = Proxy::to(&webhook.url())
        .file("calls.cap", V1)
        .args(&["--capture", "calls.cap"])
        .start();
    proxy.client().review(&pod());
    proxy.finish();
    let capture = std::fs::read_to_string(proxy.path("calls.cap")).unwrap();
    assert!(capture.starts_with(V1));
    let ran = replay(&capture, &Webhook::start(allow).url(), "");
    assert_eq!(ran.json["calls"], 5);
    assert_contains(
        ran.json["not_checked"].to_string(),
        &["in 1 call", "version 1"],
    );
    assert_contains(ran.stderr, &["cannot be seen"]);
}

#[test]
fn a_value_that_varies_between_two_calls_is_no_change_and_hides_no_other() {
    let stamping = |version: &'static str| {
        Webhook::start(move |request| {
            let annotations =
                json!({"at": jiff::Timestamp::now().as_second().to_string(), "v": version});
            patching(
                request,
                json!([{"op": "add", "path": "/metadata/annotations", "value": annotations}]),
            )
        })
    };
    let capture = captured(&annotating(json!({"at": "1", "v": "1"})), &[], &[pod()]);
    let same = replay(&capture, &stamping("1").url(), "");
    assert_eq!(
        (same.code, &same.json["not_checked"][0]["what"]),
        (0, &"1 value in the object".into())
    );
    let changed = replay(&capture, &stamping("2").url(), "");
    assert_eq!(
        changed.json["changed"][0]["paths"],
        json!(["/metadata/annotations/v"])
    );
}
