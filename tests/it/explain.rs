//! `explain` finds the cause in an error, however it was pasted.

use std::io::{Seek, Write};
use std::time::Instant;

use serde_json::{Value, json};

use crate::support::process::{run, webhook_tap};
use crate::support::{PATIENCE, in_repository};

/// The error for a failed call, up to its reason.
const CALL: &str = concat!(
    r#"Internal error occurred: failed calling webhook "a.example.com": "#,
    r#"failed to call webhook: Post "https://a.b.svc:443/x?timeout=10s": "#,
);

fn explain(input: impl AsRef<[u8]>, args: &[&str]) -> String {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_ref()).unwrap();
    file.rewind().unwrap();
    run(webhook_tap().arg("explain").args(args).stdin(file))
}

fn errors(input: impl AsRef<[u8]>) -> Vec<Value> {
    serde_json::from_str::<Value>(&explain(input, &["-o", "json"])).unwrap()["errors"]
        .as_array()
        .unwrap()
        .clone()
}

/// The webhook, count and first cause of each error.
fn summary(input: impl AsRef<[u8]>) -> Value {
    errors(input)
        .iter()
        .map(|error| json!([error["webhook"], error["count"], error["causes"][0]]))
        .collect()
}

fn samples(name: &str) -> Vec<[String; 3]> {
    let table = std::fs::read_to_string(in_repository(&format!("tests/samples/errors/{name}.tsv")))
        .unwrap();
    let row = |line: &str| {
        line.split('\t')
            .map(|cell| cell.replace('⏎', "\n"))
            .collect::<Vec<_>>()
            .try_into()
            .unwrap()
    };
    let rows: Vec<_> = table
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(row)
        .collect();
    assert!(rows.len() >= 20);
    rows
}

fn is_named_as_in(text: &str, webhook: Option<&str>) -> bool {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let quoted = ["webhook \"", "webhook \\\"", "webhooks[name=\""]
        .iter()
        .find_map(|opening| text.split_once(opening));
    let name =
        quoted.and_then(|(_, rest)| rest.trim_start_matches('[').split(['"', ']', '\\']).next());
    match name.filter(|name| name.contains('.') && *name != "...") {
        None if text.contains("conversion webhook for") && !text.contains("Kind=<") => {
            webhook.is_some_and(|name| name.starts_with("conversion/"))
        }
        name => webhook == name,
    }
}

fn assert_causes(table: &str) {
    let mut wrong = Vec::new();
    for [id, expected, text] in samples(table) {
        let found = errors(&text);
        let causes: Vec<&str> = expected.trim_start_matches('?').split(' ').collect();
        let is_right = match &found[..] {
            [] => expected == "-",
            [error] => {
                causes
                    .iter()
                    .all(|cause| error["causes"].as_array().unwrap().contains(&json!(cause)))
                    && (expected.starts_with('?') || error["causes"][0] == causes[0])
                    && error["count"] == 1
                    && is_named_as_in(&text, error["webhook"].as_str())
            }
            _ => false,
        };
        if !is_right {
            wrong.push(format!("{id}: wanted {expected}, got {}", json!(found)));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_provoked_fault_gets_its_cause() {
    assert_causes("faults");
}

#[test]
fn public_incidents_get_their_causes_and_other_text_gets_none() {
    assert_causes("incidents");
}

#[test]
fn other_wordings_and_quotations_get_their_causes() {
    assert_causes("wordings");
}

#[test]
fn errors_from_chats_and_trackers_get_their_causes() {
    assert_causes("pasted");
}

#[test]
fn errors_found_by_search_get_their_causes() {
    assert_causes("searched");
}

#[test]
fn an_incident_gets_its_key_fact_and_next_step() {
    let incidents = samples("incidents");
    let policy = "safe-upgrades.gateway.networking.k8s.io";
    let show_policy = format!(
        "kubectl get validatingadmissionpolicy/{policy} validatingadmissionpolicybinding/{policy}"
    );
    let facts: [(&str, &[&str]); 15] = [
        ("/1009", &["targetPort", "slow", "--probe"]),
        ("/123", &["overlay", "hostNetwork"]),
        ("/2602", &["MTU", "not proven"]),
        ("/6457", &["konnectivity-agent", "never left"]),
        ("/97704", &["`.svc`", "NO_PROXY"]),
        ("/2142", &["harmless"]),
        ("/1436", &["404", "`clientConfig`"]),
        ("/16802", &["trace -f FILE"]),
        (
            "/2267",
            &["discovery of external.metrics.k8s.io/v1beta1 failed"],
        ),
        (
            "/394",
            &["node ip-192-0-2-60.example.internal", "kubelet", "10250"],
        ),
        ("/349", &["No webhook", &show_policy]),
        ("/272", &["mutating webhooks", "13s", "check -f FILE"]),
        ("/125569", &["`Cg==`", "Remove `caBundle`"]),
        (
            "/350",
            &[
                "AKS",
                "--force-conflicts",
                "`namespaceSelector`",
                "admissions.enforcer/disabled",
            ],
        ),
        ("/1477", &["Pod Security", "restricted level"]),
    ];
    for (source, parts) in facts {
        let [.., text] = incidents
            .iter()
            .find(|[id, ..]| id.ends_with(source))
            .unwrap();
        let answer = explain(text, &[]);
        for part in parts {
            assert!(answer.contains(part), "{part} is not in {answer}");
        }
    }
    assert_eq!(errors(format!("{CALL}Bad Gateway"))[0]["conclusive"], true);
    assert_eq!(errors(format!("{CALL}EOF"))[0]["conclusive"], false);
}

#[test]
fn a_conversion_webhook_is_named_by_its_crd() {
    let error = "conversion webhook for example.com/v1, Kind=Policy failed: no";
    assert_eq!(
        errors(error)[0]["webhook"],
        "conversion/policies.example.com"
    );
}

#[test]
fn files_are_read_and_a_missing_one_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let error = format!("{CALL}EOF");
    std::fs::write(folder.path().join("apply.log"), &error).unwrap();
    let command = |names: &[&str]| {
        let mut command = webhook_tap();
        command
            .current_dir(folder.path())
            .arg("explain")
            .args(names);
        command
    };
    assert_eq!(run(&mut command(&["apply.log"])), explain(&error, &[]));
    assert!(run(&mut command(&["apply.log", "./apply.log"])).contains("(2 times)"));
    assert!(run(&mut command(&["apply.log", "says", &error])).contains("(1 time)"));
    let missing = command(&["aply.log"]).output().unwrap();
    assert_eq!(missing.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&missing.stderr).contains("cannot read aply.log"));
}

#[test]
fn the_way_of_pasting_changes_nothing() {
    let texts: Vec<String> = samples("faults")
        .into_iter()
        .map(|[.., text]| text)
        .collect();
    let fold = |text: &str, width: usize| -> Vec<String> {
        text.as_bytes()
            .chunks(width)
            .map(|line| String::from_utf8_lossy(line).into())
            .collect()
    };
    let logged = |text: &str| {
        json!({"level": "error", "msg": text})
            .to_string()
            .replace('>', r"\u003e")
    };
    let each = |change: &dyn Fn(&str) -> String| {
        texts
            .iter()
            .map(|text| change(text) + "\n")
            .collect::<String>()
    };
    let plain = each(&str::to_owned);
    let expected = summary(&plain);
    assert!(expected.as_array().unwrap().len() > 60);
    let address = regex::Regex::new(r"https://[^\x22]+|[a-z0-9-]+\.example\.com").unwrap();
    let linked = |link: &str| address.replace_all(&plain, link).into_owned();
    let ways: [(&str, Vec<u8>); 13] = [
        ("Markdown", linked("[$0](https://example.com/a%22:)").into()),
        ("Slack", linked("&lt;http://example.com|$0&gt;").into()),
        (
            "HTML",
            linked("<a href='x'>$0</a>")
                .replace('"', "&amp;#x22;")
                .into(),
        ),
        ("JSON", each(&logged).into()),
        ("JSON twice", each(&|text| logged(&logged(text))).into()),
        (
            "klog",
            each(&|text| format!("E0219 15:31:38.889156 1 sync.go:5] \"Failed\" err={text:?}"))
                .into(),
        ),
        (
            "colour",
            each(&|text| format!("\x1b[31m{}\x1b[0m", text.replace(": ", ":\x1b[1;33m "))).into(),
        ),
        ("wrapped", each(&|text| fold(text, 37).join("\r\n")).into()),
        (
            "Terraform",
            each(&|text| format!("╷\n│ {}\n│ \n╵", fold(text, 76).join("\n│ "))).into(),
        ),
        (
            "smart quotes",
            plain.replace(" \"", " “").replace('"', "”").into(),
        ),
        ("no quotes", plain.replace('"', "").into()),
        (
            "quoted in a thread",
            each(&|text| format!("> {}", fold(text, 60).join("\n> "))).into(),
        ),
        (
            "UTF-16",
            format!("\u{feff}{plain}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect(),
        ),
    ];
    for (way, pasted) in ways {
        assert_eq!(summary(pasted), expected, "{way}");
    }
}

#[test]
fn repeats_fold_by_webhook_and_fault() {
    let reset = |n| {
        format!(
            "cannot patch \"r{n}\": {CALL}read tcp 192.0.2.1:{n}->192.0.2.2:443: read: \
             connection reset by peer"
        )
    };
    let mut parts = vec![
        r#"cannot patch "x": admission webhook "b.example.com" denied the request: no"#.to_owned(),
    ];
    parts.extend((40000..40022).map(reset));
    parts.push(format!("cannot patch \"y\": {CALL}EOF"));
    let expected = json!([
        ["b.example.com", 1, "denied"],
        ["a.example.com", 22, "connection_reset"],
        ["a.example.com", 1, "eof_before_response"]
    ]);
    assert_eq!(summary(parts.join(" && ")), expected);
    assert_eq!(summary(parts.join("\n")), expected);
    assert_eq!(summary(parts.join("\r")), expected);
}

#[test]
fn a_call_that_fails_open_counts_once() {
    let error = CALL.replace("Internal error occurred: ", "") + "context deadline exceeded";
    let log = format!(
        "W0101 10:00:00.1 1 dispatcher.go:210] Failed calling webhook, failing open a.example.com: {error}\n\
         E0101 10:00:00.2 1 dispatcher.go:214] {error}\n"
    );
    assert_eq!(
        summary(log.repeat(2)),
        json!([["a.example.com", 2, "timeout"]])
    );
    assert!(
        errors(log)[0]["causes"]
            .as_array()
            .unwrap()
            .contains(&json!("failing_open"))
    );
}

#[test]
fn a_denial_ends_where_the_next_log_line_starts() {
    let denial = r#"admission webhook "a.example.com" denied the request: "#;
    let log = format!(
        "{denial}no\nE0101 10:00:00.2 1 db.go:2] dial tcp 192.0.2.1:5432: connection refused"
    );
    assert_eq!(summary(log), json!([["a.example.com", 1, "denied"]]));
    let long = format!(
        "{denial}\n\nresource Pod/a was blocked\n\nimages:\n  verify: 'dial tcp: i/o timeout'"
    );
    assert_eq!(
        summary(long),
        json!([["a.example.com", 1, "internal_error_as_denial"]])
    );
}

#[test]
fn an_error_cut_before_its_reason_gets_no_guess() {
    for end in ["example.com\"", "failed to ca", "https://a.b", "10s\": "] {
        let cut = &CALL[..CALL.find(end).unwrap() + end.len()];
        assert_eq!(summary(cut), json!([["a.example.com", 1, null]]), "{cut}");
    }
}

#[test]
fn words_are_joined_and_the_text_gives_the_next_command() {
    let error = format!("{CALL}EOF");
    let text = explain("", &error.split(' ').collect::<Vec<_>>());
    for part in [
        "a.example.com (1 time)",
        "Possible causes",
        "tls_handshake_closed",
        "check a.example.com --probe",
    ] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    assert_eq!(explain(&error, &["-"]), text);
    assert!(explain("hello", &[]).contains("no webhook error"));
}

#[test]
fn pasted_text_steers_neither_terminal_nor_shell() {
    let error = "admission webhook \"$(id);x\" denied the request: \x1bc\x07\u{202e}\u{9d}";
    for format in ["text", "json"] {
        assert!(!explain(error, &["-o", format]).contains(['\x1b', '\x07', '\u{202e}', '\u{9d}']));
    }
    assert_eq!(errors(error)[0]["next"], "webhook-tap check");
}

#[test]
fn a_terminal_with_no_text_is_told_what_to_do() {
    let (_keyboard, terminal) = crate::support::terminal::terminal();
    let output = webhook_tap()
        .arg("explain")
        .stdin(terminal)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("| webhook-tap explain"));
}

#[test]
fn a_long_log_on_one_line_is_read_in_time() {
    let start = Instant::now();
    assert_eq!(
        errors(format!("{CALL}EOF ").repeat(10_000))[0]["count"],
        10_000
    );
    assert!(start.elapsed() < PATIENCE);
}
