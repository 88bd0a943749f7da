//! What `test` prints and writes, and when it cannot run.

use serde_json::json;

use super::injector::{injector_but, mutator, old_types_diff, status};
use super::{evidence, named, tested};
use crate::bench::{CommandOutput, TestFolder};
use crate::support::assert_contains;
use crate::support::pki::{CA, SERVING};
use crate::support::webhook::{Webhook, allow, refusing_port};

fn read(desk: &TestFolder, name: &str) -> String {
    std::fs::read_to_string(desk.0.path().join(name)).unwrap()
}

#[test]
fn a_saved_review_provokes_the_failure_again_and_bench_takes_it() {
    let (desk, webhook) = (TestFolder::new(), mutator(old_types_diff));
    let file = "found/keeps_unknown_fields.json";
    assert_eq!(tested(&desk, &webhook, "--save found").code, 1);
    let again = tested(&desk, &webhook, &format!("--review {file} --save found"));
    assert_eq!(
        (again.code, named(&again, "fail")),
        (1, vec!["keeps_unknown_fields"])
    );
    let bench = format!(
        "bench {} --review {file} --rate 10 --duration 200ms",
        webhook.url()
    );
    assert_eq!(
        CommandOutput::of(&mut desk.command(&bench)).json["outcomes"],
        json!({"patched": 2})
    );

    let desk = desk.with(file, "mine").with("notes.xml", "<mine/>");
    for (flags, name, content) in [
        ("--save found", file, "mine"),
        ("--junit notes.xml", "notes.xml", "<mine/>"),
    ] {
        let ran = tested(&desk, &webhook, flags);
        assert_eq!((ran.code, read(&desk, name).as_str()), (2, content));
        assert_contains(ran.stderr, &[name, "is left as it is"]);
    }
}

#[test]
fn secret_and_env_values_stay_out_even_where_the_fault_needs_them() {
    let container =
        json!({"name": "app", "image": "app", "env": [{"name": "KEY", "value": "hunter2hunter2"}]});
    for object in [
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"},
            "spec": {"containers": [container]},
        }),
        json!({
            "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"},
            "stringData": {"key": "hunter2hunter2"},
        }),
    ] {
        for needed in ["hunter2", "apiVersion"] {
            let webhook = injector_but(move |request, _| {
                let (text, quote) = (request.text(), "cannot use hunter2hunter2");
                let quote = if text.contains("hunter2") {
                    quote
                } else {
                    "cannot"
                };
                text.contains(needed).then(|| status(500, quote))
            });
            let desk = TestFolder::new().with("object.json", object.to_string());
            let ran = tested(
                &desk,
                &webhook,
                "--review object.json --save . --junit j.xml",
            );
            assert_eq!(named(&ran, "fail"), ["answers"]);
            assert_eq!(
                evidence(&ran, "answers").contains("values are redacted"),
                needed == "hunter2"
            );
            let all = [
                ran.json.to_string(),
                ran.stderr,
                read(&desk, "answers.json"),
                read(&desk, "j.xml"),
            ];
            assert!(!all.concat().contains("hunter2"), "{all:#?}");
        }
    }
}

#[test]
fn the_webhooks_text_stays_text_on_a_terminal_and_in_xml() {
    let webhook = injector_but(|_, pod| {
        pod.is_null()
            .then(|| status(500, "</failure>]]>\"&\x1b[2J\u{ffff}."))
    });
    let desk = TestFolder::new();
    let output = desk
        .command(&format!(
            "test {} --junit j.xml --skip concurrent",
            webhook.url()
        ))
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_contains(
        &text,
        &[
            "fail     delete",
            "review: DELETE of {",
            "fix: On DELETE",
            "9 passed, 1 failed, 1 skipped.",
        ],
    );
    let xml = read(&desk, "j.xml");
    assert_contains(
        &xml,
        &[
            r#"tests="11" failures="1" errors="0" skipped="1""#,
            r#"<failure type="http_status" message=""#,
            "&lt;/failure&gt;]]&gt;&quot;&amp;",
            r#"<skipped message="--skip names it"/>"#,
        ],
    );
    assert!(!text.contains('\x1b') && !xml.contains(['\x1b', '\u{ffff}']));
}

#[test]
fn shrinking_a_large_review_takes_a_bounded_number_of_calls() {
    let data: serde_json::Value = (0..1000).map(|index| (format!("k{index}"), "v")).collect();
    let object =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": data});
    let webhook = injector_but(|_, object| object["data"].get("k0").map(|_| status(500, "no")));
    let desk = TestFolder::new().with("object.json", object.to_string());
    assert_eq!(
        named(&tested(&desk, &webhook, "--review object.json"), "fail"),
        ["answers"]
    );
    assert!(
        webhook.requests().len() <= 155,
        "{}",
        webhook.requests().len()
    );
}

#[test]
fn it_cannot_run_without_a_target_a_dry_run_or_an_admission_review() {
    let (_socket, port) = refusing_port();
    let ran = CommandOutput::of(
        &mut TestFolder::new().command(&format!("test https://127.0.0.1:{port}")),
    );
    assert_eq!(ran.code, 2);
    assert_contains(ran.stderr, &["cannot reach", "connect_refused"]);

    let conversion =
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "request": {}});
    let (desk, webhook) = (
        TestFolder::new().with("c.json", conversion.to_string()),
        Webhook::start(allow),
    );
    for (flags, words) in [
        ("--no-dry-run", "only dry runs"),
        ("--review c.json", "only an AdmissionReview"),
    ] {
        let ran = tested(&desk, &webhook, flags);
        assert_eq!(ran.code, 2);
        assert_contains(ran.stderr, &[words]);
    }
    assert!(webhook.requests().is_empty());
}

#[test]
fn a_demand_for_a_client_certificate_is_no_fault_of_the_webhook() {
    let tls = SERVING.server_with(&[&rustls::version::TLS13], Some(&CA));
    let ran = tested(&TestFolder::new(), &Webhook::on(0, Some(tls), allow), "");
    assert_eq!(ran.code, 2, "{:#}", ran.json);
    assert_contains(ran.stderr, &["cannot reach", "client certificate"]);
}

#[test]
fn an_object_that_names_no_namespace_goes_to_that_of_the_flag() {
    let manifest = "{apiVersion: v1, kind: ConfigMap, metadata: {name: c}}";
    let desk = TestFolder::new().with("object.yaml", manifest);
    for flags in ["-n shop", "-n shop --review object.yaml"] {
        let webhook = Webhook::start(allow);
        assert_eq!(tested(&desk, &webhook, flags).code, 0);
        let request = webhook.requests()[0].json()["request"].take();
        assert_eq!(request["namespace"], "shop");
        assert_eq!(request["object"]["metadata"]["namespace"], "shop");
    }
}
