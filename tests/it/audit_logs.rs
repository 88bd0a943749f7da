//! Audit logs in the forms in which people get them. `real::audit` has those of a real apiserver.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::bench::TestFolder;
use crate::support::collector::{Collector, attribute};
use crate::support::process::webhook_tap;
use crate::support::{assert_contains, in_repository, wait_until};

const DENIAL: &str = "admission webhook \"policy.example.com\" denied the request: name an owner";

/// The creation of the pod `web-NUMBER`. An even one failed open, and an odd one was denied.
pub fn event(number: usize) -> Value {
    let mut event = json!({
        "kind": "Event",
        "auditID": format!("id-{number}"),
        "stage": "ResponseComplete",
        "requestURI": "/api/v1/namespaces/shop/pods",
        "verb": "create",
        "user": {"username": "alice"},
        "objectRef": {"resource": "pods", "namespace": "shop", "name": format!("web-{number}"), "apiVersion": "v1"},
        "responseStatus": {"code": 201},
        "requestReceivedTimestamp": "2026-03-01T02:00:00.000000Z",
        "stageTimestamp": "2026-03-01T02:00:00.200000Z",
        "annotations": {"failed-open.validating.webhook.admission.k8s.io/round_0_index_0": "policy.example.com"},
    });
    if number % 2 == 1 {
        event["responseStatus"] = json!({"code": 400, "message": DENIAL});
        event["annotations"] = json!({});
    }
    event
}

fn aks_row(event: &Value) -> Value {
    json!({
        "AuditId": event["auditID"],
        "Stage": event["stage"],
        "RequestUri": event["requestURI"],
        "Verb": event["verb"],
        "User": event["user"].to_string(),
        "ObjectRef": event["objectRef"],
        "ResponseStatus": event["responseStatus"].to_string(),
        "RequestObject": "skipped-too-big-size-object",
        "RequestReceivedTime": event["requestReceivedTimestamp"],
        "StageReceivedTime": event["stageTimestamp"],
        "Annotations": event["annotations"],
    })
}

fn gke_entry(event: &Value) -> Value {
    let message = &event["responseStatus"]["message"];
    json!({
        "insertId": event["auditID"],
        "labels": event["annotations"],
        "operation": {"id": event["auditID"], "first": true, "last": true},
        "protoPayload": {
            "serviceName": "k8s.io",
            "methodName": "io.k8s.core.v1.pods.create",
            "resourceName": format!("core/v1/namespaces/shop/pods/{}", event["objectRef"]["name"].as_str().unwrap()),
            "authenticationInfo": {"principalEmail": "alice"},
            "status": if message.is_null() { json!({}) } else { json!({"code": 3, "message": message}) },
        },
        "timestamp": event["requestReceivedTimestamp"],
    })
}

fn lines(entries: impl IntoIterator<Item = impl ToString>) -> String {
    entries
        .into_iter()
        .map(|entry| entry.to_string() + "\n")
        .collect()
}

/// The report of one log, or else the error.
pub fn report_of(log: &str) -> Result<Value, String> {
    let folder = TestFolder::new().with("log", log);
    let output = webhook_tap()
        .args(["report", "-o", "json"])
        .arg(folder.0.path().join("log"))
        .output()
        .unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
}

#[test]
fn each_clouds_export_gives_the_report_of_the_plain_log() {
    let events = [event(0), event(1)];
    let indented = |value: Value| serde_json::to_string_pretty(&value).unwrap();
    let cloudwatch = events
        .each_ref()
        .map(|event| json!({"timestamp": 1, "message": event.to_string()}));
    let azure = events
        .each_ref()
        .map(|event| json!({"category": "kube-audit", "properties": {"log": event.to_string()}}));
    let forms = [
        (
            "Windows",
            format!("\u{feff}{}", lines(&events).replace('\n', "\r\n")),
        ),
        ("jq", lines(events.clone().map(indented))),
        (
            "EventList",
            json!({"kind": "EventList", "items": events}).to_string(),
        ),
        (
            "filter-log-events",
            indented(json!({"events": cloudwatch, "searchedLogStreams": [], "nextToken": "a"})),
        ),
        (
            "subscription",
            cloudwatch
                .each_ref()
                .map(|one| json!({"owner": "1", "logEvents": [one]}).to_string())
                .concat(),
        ),
        (
            "export to S3",
            lines(
                events
                    .iter()
                    .map(|event| format!("2026-03-01T02:00:00.201Z {event}")),
            ),
        ),
        ("storage account", lines(&azure)),
        ("event hub", json!({"records": azure}).to_string()),
        ("AKSAudit", indented(events.iter().map(aks_row).collect())),
        (
            "gcloud logging read",
            indented(events.iter().map(gke_entry).collect()),
        ),
        ("log sink", lines(events.iter().map(gke_entry))),
    ];
    let plain = report_of(&lines(&events)).unwrap();
    assert_eq!(plain["unchecked"][0]["name"], "web-0");
    assert_eq!(plain["refused"][0]["message"], "name an owner");
    for (form, log) in forms {
        assert_eq!(report_of(&log), Ok(plain.clone()), "{form}");
    }
}

#[test]
fn a_cut_line_is_counted_and_a_file_of_another_kind_is_named() {
    let cut = format!("{}[Truncated...]", &event(2).to_string()[..200]);
    let report = report_of(&lines([
        event(0).to_string(),
        json!({"message": cut}).to_string(),
        cut,
    ]))
    .unwrap();
    assert_eq!(
        [
            &report["calls"],
            &report["cut_lines"],
            &report["skipped_lines"]
        ],
        [1, 2, 0]
    );

    let own_log = "W0301 02:00:00.100000       1 dispatcher.go:205] Failed calling webhook, failing open \
                   policy.example.com: failed calling webhook \"policy.example.com\": failed to call webhook: \
                   Post \"https://policy.hooks.svc:443/?timeout=10s\": dial tcp 10.0.0.1:443: connect: \
                   connection refused";
    assert_contains(
        report_of(own_log).unwrap_err(),
        &["only adds causes to an audit log"],
    );
    assert_contains(
        report_of("AuditId,Stage,Verb\n1,ResponseComplete,get").unwrap_err(),
        &["export the audit log as JSON"],
    );
    for (time, cause) in [
        ("02:00:00.1", json!("connect_refused")),
        ("03:00:00.1", Value::Null),
    ] {
        let log = lines([event(0).to_string(), own_log.replace("02:00:00.1", time)]);
        assert_eq!(report_of(&log).unwrap()["unchecked"][0]["cause"], cause);
    }
}

#[test]
fn a_proxys_calls_and_an_audit_logs_are_kept_apart() {
    let records =
        std::fs::read_to_string(in_repository("tests/samples/formats/records-v1.jsonl")).unwrap();
    let both = report_of(&(lines([event(0)]) + &records)).unwrap();
    assert_eq!(both["calls"], report_of(&records).unwrap()["calls"]);
    assert_eq!(both["audit_log"]["calls"], 1);
}

fn export_to(collector: &Collector) -> Command {
    let mut command = webhook_tap();
    command
        .args(["report", "--export"])
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
    command
        .env("OTEL_BSP_MAX_QUEUE_SIZE", "64")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    command
}

#[test]
fn export_follows_a_pipe_waits_for_the_collector_and_loses_nothing() {
    let collector = Collector::start();
    let mut child = export_to(&collector).spawn().unwrap();
    let mut pipe = child.stdin.take().unwrap();
    pipe.write_all(lines([event(0)]).as_bytes()).unwrap();
    wait_until("the first request is sent", || collector.spans().len() == 2);
    let spans = collector.spans();
    assert_eq!(spans[0].start_time_unix_nano, 1_772_330_400_000_000_000);
    assert_eq!(
        attribute(&spans[1].attributes, "webhook_tap.effect").unwrap(),
        "failed_open"
    );

    collector.answer_with(500);
    let writer = std::thread::spawn(move || {
        pipe.write_all(lines((1..1000).map(event)).as_bytes())
            .map(|()| pipe)
    });
    wait_until("the collector has refused some", || {
        collector.refusals() > 0
    });
    collector.answer_with(200);
    let _open_pipe = writer.join().unwrap().unwrap();
    wait_until("all have come", || collector.spans().len() == 2000);
    rustix::process::kill_process(
        rustix::process::Pid::from_child(&child),
        rustix::process::Signal::INT,
    )
    .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout.starts_with(b"1000 calls"));
}

#[test]
fn an_event_that_was_trimmed_to_a_few_fields_is_still_read() {
    let trimmed = |status: Value, annotations: Value| {
        let mut event = json!({"apiVersion": "audit.k8s.io/v1", "stage": "ResponseComplete"});
        (event["responseStatus"], event["annotations"]) = (status, annotations);
        event
    };
    let annotations = json!({"failed-open.mutation.webhook.admission.k8s.io/round_0_index_0": "mesh.example.com"});
    let open = trimmed(json!({"code": 201}), annotations);
    let denied = trimmed(json!({"code": 400, "message": DENIAL}), Value::Null);
    let report = report_of(&lines([&open, &open, &denied])).unwrap();
    assert_eq!(
        [&report["admitted_unchecked"], &report["outcomes"]["denied"]],
        [2, 1]
    );
    assert!(report["from"].is_null());
}
