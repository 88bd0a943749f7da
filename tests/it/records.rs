//! What a record holds, what it never holds, and where it goes.

use std::process::Stdio;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::support::collector::Collector;
use crate::support::http::{post, with_length};
use crate::support::process::{Output, Process};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, OK_JSON, Webhook, allow, respond};
use crate::support::{assert_contains, edited_sample, sample, wait_until};

#[test]
fn a_record_has_the_documented_fields() {
    let webhook = Webhook::start(allow);
    let flag =
        "name=policy.example.com,configuration=policy,path=/hook,type=mutating,failure-policy=Fail";
    let proxy = Proxy::to(&webhook.url())
        .args(&["--webhook", flag])
        .env("WEBHOOK_TAP_POD", "policy-x2k4q")
        .start();
    let review = sample("pod-create-generatename");
    let answer = proxy.client().review(&review);
    let mut record = proxy.record(0);
    let mut take = |key: &str| record.as_object_mut().unwrap().remove(key).unwrap();
    let (time, trace_id, timing, _) = (
        take("time"),
        take("trace_id"),
        take("timing"),
        take("connection"),
    );
    assert_eq!(
        (
            time.as_str().unwrap().len(),
            trace_id.as_str().unwrap().len()
        ),
        (24, 32)
    );
    let phases: f64 = ["connect_ms", "tls_ms", "send_ms", "wait_ms", "receive_ms"]
        .iter()
        .map(|key| timing[key].as_f64().unwrap())
        .sum();
    assert!(
        phases <= timing["total_ms"].as_f64().unwrap() + 0.001 && timing["budget_ms"] == 30_000,
        "{timing}"
    );
    assert_eq!(
        record,
        json!({
            "schema": 1, "webhook": "policy.example.com", "configuration": "policy",
            "type": "mutating", "method": "POST", "path": "/hook", "pod": "policy-x2k4q",
            "outcome": "allowed", "effect": "admitted", "cause": null, "detail": null, "notes": [],
            "request": {
                "uid": "9fe06158-ed2b-4c49-9912-4984e23a424f", "operation": "CREATE",
                "group": "", "version": "v1", "kind": "Pod", "resource": "pods",
                "subresource": null, "namespace": "default", "name": "web-", "user": "admin",
                "dry_run": false, "bytes": review.len(),
            },
            "response": {
                "http_status": 200, "code": null, "message": null, "warnings": [], "patch": [],
                "bytes": answer.body.len(),
            },
        })
    );
}

#[test]
fn a_secrets_values_reach_no_record_span_or_log_whatever_the_webhook_does_with_them() {
    let values = ["FAKE-secret-password", "FAKE-secret-token"];
    let webhook = Webhook::start(move |request| {
        let quoted = format!(
            "weak {} and {}",
            values[0],
            BASE64_STANDARD.encode(values[1])
        );
        let patch = BASE64_STANDARD
            .encode(json!([{"op": "add", "path": "/data/copy", "value": values[0]}]).to_string());
        vec![match request.second_word() {
            "/deny" => respond(
                request,
                json!({"allowed": false, "status": {"message": quoted}, "warnings": [quoted]}),
            ),
            "/patch" => respond(
                request,
                json!({"allowed": true, "patchType": "JSONPatch", "patch": patch}),
            ),
            "/echo" => Act::Send(with_length(OK_JSON, &request.body)),
            "/half-echo" => Act::Send(with_length(OK_JSON, &request.body[..1300])),
            "/error-echo" => Act::Send(with_length(
                "HTTP/1.1 500 Oops",
                &[b"cannot handle ", &request.body[..]].concat(),
            )),
            "/mistyped" => respond(request, json!({"allowed": values[0]})),
            "/not-http" => Act::Send(format!("{}\r\n", values[0]).into()),
            _ => Act::Close,
        }]
    });
    let collector = Collector::start();
    let mut proxy = Proxy::to(&webhook.url())
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .args(&[
            "--webhook",
            "name=w,path=/deny,type=validating",
            "--keep-messages",
        ])
        .start();
    let paths = [
        "/deny",
        "/patch",
        "/echo",
        "/half-echo",
        "/error-echo",
        "/mistyped",
        "/not-http",
        "/crash",
    ];
    for path in paths {
        proxy.client().exchange(&post(
            path,
            "\r\nAuthorization: Bearer FAKE-bearer",
            &sample("secret-create"),
        ));
    }
    let records = proxy.finish();
    assert_eq!(
        (records.len(), collector.calls().len()),
        (paths.len(), paths.len())
    );
    assert_eq!(
        records[0]["response"]["message"],
        "weak [withheld] and [withheld]"
    );

    let exported: Vec<u8> = collector
        .exports("")
        .into_iter()
        .flat_map(|export| export.body)
        .collect();
    let everything = proxy.process.stdout.text()
        + &proxy.process.stderr.text()
        + &String::from_utf8_lossy(&exported);
    for value in ["FAKE-".to_owned(), BASE64_STANDARD.encode("FAKE-secret-")] {
        assert!(
            !everything.contains(&value),
            "{value} leaked into {everything}"
        );
    }
}

fn talkative() -> Webhook {
    Webhook::start(|request| {
        vec![respond(
            request,
            json!({
                "allowed": false,
                "status": {"message": "é".repeat(50_000)},
                "warnings": vec!["w".repeat(9000); 500],
            }),
        )]
    })
}

#[test]
fn the_webhooks_text_is_capped_in_the_record_only() {
    let webhook = talkative();
    let proxy = Proxy::to(&webhook.url()).start();
    assert!(
        proxy
            .client()
            .review(&sample("configmap-create"))
            .body
            .len()
            > 4 << 20
    );
    let record = proxy.record(0);
    assert_eq!(record["response"]["message"], "é".repeat(512) + "…");
    assert!(record.to_string().len() < 20_000);
}

#[test]
fn omit_messages_drops_the_webhooks_text() {
    let webhook = talkative();
    let proxy = Proxy::to(&webhook.url())
        .env("WEBHOOK_TAP_OMIT_MESSAGES", "1")
        .start();
    proxy.client().review(&sample("configmap-create"));
    let response = &proxy.record(0)["response"];
    assert_eq!(
        (&response["message"], &response["warnings"]),
        (&Value::Null, &json!([]))
    );
}

#[test]
fn a_terminal_gets_a_table_with_no_control_character_of_anyone_elses() {
    let (controller, terminal) = crate::support::terminal::terminal();
    let screen = Output::default();
    screen.gather(controller);

    let hostile = "a\x1b]0;title\x07\u{9b}2J\r\u{202e}z";
    let webhook = Webhook::start(move |request| {
        vec![respond(
            request,
            json!({"allowed": false, "status": {"message": hostile}, "warnings": [hostile]}),
        )]
    });
    let mut builder = Proxy::to(&webhook.url()).env("NO_COLOR", "1");
    let process = Process::start_with(builder.command.stdin(Stdio::null()).stdout(terminal));
    let proxy = builder.attach(process);
    proxy
        .client()
        .review(&edited_sample("configmap-create", |request| {
            request["name"] = hostile.into()
        }));
    screen.wait_for("warning:");
    let text = screen.text().replace("\r\n", " ");
    assert_contains(
        &text,
        &[
            "OUTCOME",
            "denied",
            r"ConfigMap default/a\u{1b}]0;title\u{7}\u{9b}2J\r\u{202e}z by admin",
        ],
    );
    assert!(
        !text.contains(|c: char| c.is_control() || c == '\u{202e}'),
        "{text:?}"
    );
}

#[test]
fn the_log_is_appended_to_even_after_a_torn_line() {
    let webhook = Webhook::start(allow);
    let proxy = Proxy::to(&webhook.url())
        .file("calls.jsonl", "{\"schema\":1}\n{\"torn")
        .args(&["--log", "calls.jsonl"])
        .start();
    proxy.client().review(&sample("configmap-create"));
    let log = || std::fs::read_to_string(proxy.path("calls.jsonl")).unwrap();
    wait_until("the record is written", || log().ends_with("}\n"));
    let log = log();
    assert_eq!(
        serde_json::from_str::<Value>(log.strip_prefix("{\"schema\":1}\n{\"torn\n").unwrap())
            .unwrap()["outcome"],
        "allowed"
    );
    assert_eq!(proxy.process.stdout.text(), "");
}
