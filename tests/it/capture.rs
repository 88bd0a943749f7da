//! `--capture`, and `replay` against scripted webhooks.

use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::bench::{CommandOutput, TestFolder};
use crate::support::http::Message;
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow, respond};
use crate::support::{assert_contains, in_repository, wait_until};

pub fn review(kind: &str, object: Value) -> Vec<u8> {
    let request = json!({
        "uid": "1", "kind": {"group": "", "version": "v1", "kind": kind}, "operation": "UPDATE",
        "name": "a",
        "object": object, "oldObject": object,
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        .to_string()
        .into()
}

pub fn patching(request: &Message, patch: Value) -> Vec<Act> {
    let patch = BASE64_STANDARD.encode(patch.to_string());
    vec![respond(
        request,
        json!({"allowed": true, "patchType": "JSONPatch", "patch": patch}),
    )]
}

pub fn captured(webhook: &Webhook, flags: &[&str], reviews: &[Vec<u8>]) -> String {
    let mut proxy = Proxy::to(&webhook.url())
        .args(&["--capture", "calls.cap"])
        .args(flags)
        .start();
    let mut client = proxy.client();
    for review in reviews {
        assert_eq!(client.review(review).status(), 200);
    }
    proxy.finish();
    assert_eq!(
        proxy
            .path("calls.cap")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    std::fs::read_to_string(proxy.path("calls.cap")).unwrap()
}

fn replay(capture: impl AsRef<[u8]>, to: &Webhook) -> CommandOutput {
    CommandOutput::of(
        &mut TestFolder::new()
            .with("calls.cap", capture)
            .command(&format!("replay calls.cap --to {}", to.url())),
    )
}

#[test]
fn no_secret_is_left_wherever_it_recurs() {
    let encoded = BASE64_STANDARD.encode("hunter2-data");
    let applied = |copy: Value| {
        json!({
            "annotations": {"kubectl.kubernetes.io/last-applied-configuration": copy.to_string()},
        })
    };
    let pod = json!({
        "containers": [{"name": "app", "env": [{"name": "TOKEN", "value": "hunter2-env"}]}],
    });
    let reviews = [
        review(
            "Secret",
            json!({
                "metadata": applied(json!({"stringData": {"a": "hunter2-applied"}})),
                "data": {"password": encoded},
            }),
        ),
        review(
            "Deployment",
            json!({"metadata": applied(json!({"spec": pod})), "spec": {"template": {"spec": pod}}}),
        ),
        review(
            "PodExecOptions",
            json!({"command": ["mysql", "-phunter2-exec"], "container": "db"}),
        ),
        review(
            "Widget",
            json!({"spec": {"users": [{"name": "kept", "password": "hunter2-named"}]}}),
        ),
    ];
    let webhook = Webhook::start(|request| {
        match request.json()["request"]["kind"]["kind"].as_str().unwrap() {
            "Secret" => patching(
                request,
                json!([{
                    "op": "add", "path": "/data/new",
                    "value": BASE64_STANDARD.encode("hunter2-patch"),
                }]),
            ),
            "Deployment" => patching(
                request,
                json!([{
                    "op": "add", "path": "/spec/template/spec/containers/0/env/-",
                    "value": {"name": "B", "value": "hunter2-added"},
                }]),
            ),
            "Widget" => vec![respond(
                request,
                json!({"allowed": false, "status": {"message": "hunter2-named is weak"}}),
            )],
            _ => allow(request),
        }
    });
    let capture = captured(&webhook, &["--redact", "/spec/users/*/password"], &reviews);
    assert_eq!(capture.lines().count(), 5);
    for secret in ["hunter2", &BASE64_STANDARD.encode("hunter")] {
        assert!(!capture.contains(secret), "{capture}");
    }
    assert_contains(
        &capture,
        &["\"TOKEN\"", "\"password\"", "\"kept\"", "REDACTED is weak"],
    );

    let ran = replay(&capture, &Webhook::start(allow));
    let marked: Vec<_> = ran.json["changed"]
        .as_array()
        .unwrap()
        .iter()
        .map(|call| &call["redaction_may_be_the_reason"])
        .collect();
    assert_eq!(marked, [true, true, true]);
}

#[test]
fn a_capture_stops_at_its_limit_and_opens_after_a_crash() {
    let webhook = Webhook::start(allow);
    let capture = captured(
        &webhook,
        &["--capture-limit", "2KiB"],
        &vec![review("ConfigMap", json!({})); 20],
    );
    let calls = capture.lines().count() - 1;
    assert!(
        capture.len() <= 2048 && calls > 1 && capture.ends_with("}\n"),
        "{capture}"
    );
    let ran = replay(&capture[..capture.len() - 30], &webhook);
    assert_eq!((ran.code, &ran.json["calls"]), (0, &json!(calls - 1)));
    assert_contains(ran.stderr, &["skipped 1 line"]);
}

#[test]
fn a_file_that_is_no_capture_is_left_alone() {
    let refusal = Proxy::to("https://127.0.0.1:1")
        .file("notes", "mine\n")
        .args(&["--capture", "notes"])
        .refusal();
    assert_contains(refusal, &["--capture notes", "choose another file"]);
    let newer = replay("{\"webhook_tap_capture\":4}\n", &Webhook::start(allow));
    assert_eq!(newer.code, 2);
    assert_contains(newer.stderr, &["version 4", "upgrade"]);
}

#[test]
fn patches_are_compared_by_the_object_that_they_leave() {
    let adding = |patch: Value| Webhook::start(move |request| patching(request, patch.clone()));
    let add =
        |key: &str, value: u8| json!({"op": "add", "path": format!("/spec/{key}"), "value": value});
    let capture = captured(
        &adding(json!([add("a", 1), add("b", 2)])),
        &[],
        &[review("Widget", json!({"spec": {}}))],
    );
    assert_eq!(
        replay(&capture, &adding(json!([add("b", 2), add("a", 1)]))).code,
        0
    );
    let ran = replay(&capture, &adding(json!([add("a", 1), add("b", 3)])));
    let changed = &ran.json["changed"][0];
    assert_eq!(
        (ran.code, &changed["what"], &changed["paths"]),
        (1, &json!(["object"]), &json!(["/spec/b"]))
    );
    assert_eq!(changed["redaction_may_be_the_reason"], false);
}

#[test]
fn a_replay_makes_one_untimed_handshake() {
    let webhook = Webhook::start(allow);
    let capture = captured(&webhook, &[], &[review("ConfigMap", json!({}))]);
    let counter = Proxy::to(&webhook.url()).start();
    let arguments = format!("replay calls.cap --to https://127.0.0.1:{}", counter.port);
    assert_eq!(
        CommandOutput::of(
            &mut TestFolder::new()
                .with("calls.cap", capture)
                .command(&arguments)
        )
        .code,
        0
    );
    wait_until("the handshake is counted", || {
        counter.metric("webhook_tap_empty_connections_total", &[]) == 1.0
    });
}

#[test]
fn a_capture_of_version_1_opens_whole() {
    let capture = std::fs::read(in_repository("tests/samples/formats/capture-v1.jsonl")).unwrap();
    let ran = replay(capture, &Webhook::start(allow));
    let before: Vec<_> = ran.json["changed"]
        .as_array()
        .unwrap()
        .iter()
        .map(|call| &call["before"]["outcome"])
        .collect();
    assert_eq!(
        (&ran.json["calls"], before),
        (
            &json!(4),
            vec![&json!("patched"), &json!("patched"), &json!("denied")]
        )
    );
}
