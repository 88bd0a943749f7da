//! A file of the wrong kind is never written over, and never read as an empty one.

use std::fs::File;

use serde_json::Value;

use super::inputs::{CAPTURE_HEADER, assert_refused, fed, gzipped, json_of, on_desk};
use crate::bench::TestFolder;
use crate::support::pki::CA;
use crate::support::process::Process;
use crate::support::{assert_contains, in_repository};

const PROXY: &str = "proxy --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 \
 --upstream http://127.0.0.1:1 --self-signed a.b.svc";

fn log() -> String {
    std::fs::read_to_string(in_repository("tests/samples/formats/records-v1.jsonl")).unwrap()
}

fn content(desk: &TestFolder, name: &str) -> Vec<u8> {
    std::fs::read(desk.0.path().join(name)).unwrap()
}

fn refusal(desk: &TestFolder, arguments: &str) -> String {
    let mut process = Process::start(&mut on_desk(desk, arguments));
    assert_eq!(process.exit_code(), Some(2), "{arguments}");
    process.stderr.text()
}

#[test]
fn no_flag_writes_to_a_file_of_another_kind() {
    let desk = TestFolder::new().with("input", log());
    assert!(fed(&desk, "report --html page").status.success());
    let mut proxy = on_desk(&desk, &format!("{PROXY} --ca-out ca"));
    Process::start(&mut proxy).stderr.wait_for("listening on");
    let key = rcgen::KeyPair::generate().unwrap().serialize_pem();
    let files = [
        ("log", log().into_bytes()),
        ("capture", CAPTURE_HEADER.into()),
        ("page", content(&desk, "page")),
        ("ca", content(&desk, "ca")),
        (
            "ca and key",
            [content(&desk, "ca"), key.clone().into()].concat(),
        ),
        ("key", key.into()),
        ("another ca", CA.chain.clone().into()),
        ("kubeconfig", "apiVersion: v1\nkind: Config\n".into()),
        (
            "another page",
            "<!doctype html>\n<title>Shop</title>".into(),
        ),
        ("rotated log", gzipped(log())),
    ];
    for (own_kind, arguments, name) in [
        ("page", "report input --html out".into(), "out"),
        ("log", format!("{PROXY} --ca-out ca --log out"), "out"),
        (
            "capture",
            format!("{PROXY} --ca-out ca --capture out"),
            "out",
        ),
        ("ca", format!("{PROXY} --ca-out out"), "out"),
        ("", "helm-plugin .".into(), "plugin.yaml"),
        ("", "helm-plugin .".into(), "post-renderer"),
        ("", "helm-plugin .".into(), "webhook-tap"),
    ] {
        for (kind, bytes) in files.iter().filter(|(kind, _)| *kind != own_kind) {
            let desk = TestFolder::new().with("input", log()).with(name, bytes);
            assert_contains(refusal(&desk, &arguments), &[name, "left as it is"]);
            assert!(content(&desk, name) == *bytes, "{arguments}: {kind}");
        }
    }
}

#[test]
fn two_flags_cannot_share_a_new_file() {
    for flags in ["--log x --ca-out ./x", "--log x --capture x --ca-out ca"] {
        let refused = refusal(&TestFolder::new(), &format!("{PROXY} {flags}"));
        assert_contains(refused, &["a file of its own"]);
    }
}

#[test]
fn our_own_files_pipes_and_a_redirected_stdout_are_written() {
    let desk = TestFolder::new().with("input", log()).with("page", "");
    for arguments in ["report --html page", "helm-plugin plugin"].repeat(2) {
        let output = fed(&desk, arguments);
        assert!(output.status.success(), "{output:?}");
    }
    let next_step = String::from_utf8(fed(&desk, "helm-plugin plugin").stderr).unwrap();
    assert!(
        next_step.contains("Helm 3 --post-renderer plugin/post-renderer"),
        "{next_step}"
    );
    let page = content(&desk, "page");
    assert!(
        fed(&desk, "report --html /dev/stdout")
            .stdout
            .starts_with(&page)
    );

    let desk = desk.with("all", "earlier\n");
    let all = File::options().append(true).open(desk.0.path().join("all"));
    let mut report = on_desk(&desk, "report input --html /dev/stdout");
    assert!(
        report
            .stdout(all.unwrap())
            .output()
            .unwrap()
            .status
            .success()
    );
    assert!(content(&desk, "all").starts_with(&[b"earlier\n", &page[..]].concat()));
}

#[test]
fn report_gives_one_result_for_a_log_in_any_shape() {
    let sum = |bytes: &[u8]| {
        json_of(&fed(
            &TestFolder::new().with("input", bytes),
            "report -o json",
        ))
    };
    let log = log();
    let records: Vec<Value> = log.lines().map(|line| line.parse().unwrap()).collect();
    let pretty: String = records
        .iter()
        .map(|record| format!("{record:#}\n"))
        .collect();
    let array = Value::from(records);
    let (first, rest) = log.split_at(100);
    let expected = sum(log.as_bytes());
    assert_eq!(expected["calls"], 6);
    for shape in [
        gzipped(&log),
        [gzipped(first), gzipped(rest)].concat(),
        gzipped(&pretty),
        pretty.replace('\n', "\r\n").into(),
        format!("{array:#}").into(),
        format!("{array}").into(),
        log.replace('\n', "\r").into(),
    ] {
        assert_eq!(sum(&shape), expected);
    }
    let after_a_torn_one = sum(format!("{{\n  \"schema\": 1,\n{pretty}{log}").as_bytes());
    assert_eq!(after_a_torn_one["calls"], 6);
    assert_eq!(after_a_torn_one["duplicates"], 6);
    assert_eq!(after_a_torn_one["skipped_lines"], 1);
}

#[test]
fn report_names_the_cause_when_it_finds_no_record() {
    let quoted = serde_json::json!({"log": log().lines().next()});
    for (bytes, cause) in [
        (CAPTURE_HEADER.into(), "a capture"),
        ("09:14:03.120  allowed  1 ms\n".into(), "-o json"),
        (b"\x28\xb5\x2f\xfd\0\x58".to_vec(), "archive"),
        ("{\"schema\":2}\n".into(), "upgrade"),
        (quoted.to_string().into(), "jq -r"),
        ("x".repeat(17 << 20).into(), "over 16 MiB"),
        (gzipped(log())[..200].to_vec(), "cannot read stdin"),
        ("listening\n".into(), "no line of stdin is a call record"),
    ] {
        let desk = TestFolder::new().with("input", bytes);
        assert_refused(&fed(&desk, "report --html page"), &[cause]);
        assert!(!desk.0.path().join("page").exists());
    }
    let desk = TestFolder::new()
        .with("input", log())
        .with("idle", "listening\n");
    let sum = json_of(&fed(&desk, "report input idle -o json"));
    assert_contains(sum["caveats"].to_string(), &["No line of idle"]);
}
