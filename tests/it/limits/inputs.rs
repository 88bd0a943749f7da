//! Large input to the commands: each reads it in a laptop's spare memory, or refuses at a stated limit.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

use crate::bench::TestFolder;
use crate::support::process::{Process, webhook_tap};
use crate::support::webhook::{Webhook, allow};
use crate::support::{assert_contains, edited_sample, in_repository};

/// The command with that many MiB, from before its first instruction.
pub fn within(mebibytes: u32, command: &Command) -> Command {
    let mut capped = Command::new("/bin/sh");
    let script = format!("ulimit -d {} && exec \"$@\"", mebibytes << 10);
    capped.args(["-c", &script, "sh"]);
    capped.arg(command.get_program()).args(command.get_args());
    capped.env_clear().env("KUBECONFIG", "/nonexistent");
    // Each thread's stack counts.
    capped.env("TOKIO_WORKER_THREADS", "2");
    if let Some(folder) = command.get_current_dir() {
        capped.current_dir(folder);
    }
    capped
}

pub fn on_desk(desk: &TestFolder, arguments: &str) -> Command {
    let mut command = webhook_tap();
    command.current_dir(&desk.0).args(arguments.split(' '));
    within(512, &command)
}

/// Its stdin is the desk's file `input`.
pub fn fed(desk: &TestFolder, arguments: &str) -> Output {
    let input = File::open(desk.0.path().join("input")).unwrap();
    on_desk(desk, arguments).stdin(input).output().unwrap()
}

#[track_caller]
pub fn assert_refused(output: &Output, words: &[&str]) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{stderr}");
    assert_contains(stderr, words);
    assert!(output.stdout.is_empty());
}

#[track_caller]
pub fn json_of(output: &Output) -> Value {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(0), "{stderr}");
    serde_json::from_slice(&output.stdout).unwrap()
}

pub fn gzipped(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes.as_ref()).unwrap();
    packer.finish().unwrap()
}

pub const CAPTURE_HEADER: &str = "{\"webhook_tap_capture\":1}\n";

fn captured_call(data: &str) -> String {
    let review = edited_sample("configmap-create", |request| {
        request["object"]["data"] = "DATA".into()
    });
    let call = json!({
        "time": "2026-12-25T08:17:55Z", "path": "/v", "latency_ms": 1, "redacted": false,
        "request": serde_json::from_slice::<Value>(&review).unwrap(), "answer": {"outcome": "allowed"},
    });
    format!("{call}\n").replace("\"DATA\"", data)
}

fn padded_call(bytes: usize) -> String {
    captured_call(&format!(r#"{{"a":"{}"}}"#, "x".repeat(bytes)))
}

#[test]
fn replay_and_bench_take_a_capture_that_is_larger_than_their_memory() {
    let webhook = Webhook::start(allow).forgetful();
    let capture = CAPTURE_HEADER.to_owned() + &padded_call(200_000).repeat(350);
    let desk = TestFolder::new().with("calls", capture);
    let run = |mebibytes, arguments: &str| {
        let command = desk.command(&format!("{arguments} {} -o json", webhook.url()));
        within(mebibytes, &command).output().unwrap()
    };
    let replayed = json_of(&run(64, "replay calls --rate 30 --to"));
    assert_eq!(replayed["calls"], 350);
    assert_eq!(replayed["changed"], json!([]));

    let benched = run(256, "bench --review calls --rate 5 --duration 1s");
    assert_eq!(json_of(&benched)["outcomes"]["allowed"], 5);
    let warning = String::from_utf8_lossy(&benched.stderr);
    assert_contains(warning, &["only the first 33", "64.0 MiB"]);
}

#[test]
fn replay_reads_a_capture_however_it_was_saved_and_counts_what_it_skips() {
    let webhook = Webhook::start(allow);
    let small = padded_call(1);
    let capture = [CAPTURE_HEADER, &small, "{\"torn\n", &small].concat();
    let tiny_lists = captured_call(&format!("[{}[0]]", "[0],".repeat(2_000_000)));
    let marked = format!("\u{feff}{capture}").replace('\n', "\r\n");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, warning) in [
        (gzipped(&capture), "1 line cut short"),
        (marked.into_bytes(), "1 line cut short"),
        (utf16, "1 line cut short"),
        (
            capture.replacen("\n", &format!("\n{tiny_lists}"), 1).into(),
            "1 call over the limit",
        ),
    ] {
        let desk = TestFolder::new().with("calls", bytes);
        let command = desk.command(&format!("replay calls -o json --to {}", webhook.url()));
        let output = within(512, &command).output().unwrap();
        assert_eq!(json_of(&output)["calls"], 2);
        assert_contains(String::from_utf8_lossy(&output.stderr), &[warning]);
    }
}

#[test]
fn endless_input_is_refused() {
    let desk = TestFolder::new();
    for (arguments, words) in [
        ("explain", "limit of 64.0 MiB"),
        ("inject --image i -f -", "limit of 16.0 MiB"),
        ("check -f -", "limit of 16.0 MiB"),
        ("bench http://127.0.0.1:1 -f -", "limit of 16.0 MiB"),
        ("replay - --to http://127.0.0.1:1", "not a capture"),
    ] {
        let mut yes = Command::new("yes").stdout(Stdio::piped()).spawn().unwrap();
        let lines = yes.stdout.take().unwrap();
        let mut process = Process::start_with(on_desk(&desk, arguments).stdin(lines));
        assert_eq!(process.exit_code(), Some(2), "{arguments}");
        assert_contains(process.stderr.text(), &[words]);
        yes.wait().unwrap();
    }
}

#[test]
fn a_piped_capture_is_refused_at_its_limit_before_any_call_is_sent() {
    let (desk, webhook) = (TestFolder::new(), Webhook::start(allow));
    let mut command = on_desk(&desk, &format!("replay - --to {}", webhook.url()));
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut replay = piped.stderr(Stdio::piped()).spawn().unwrap();
    let (mut pipe, call) = (replay.stdin.take().unwrap(), padded_call(1 << 20));
    pipe.write_all(CAPTURE_HEADER.as_bytes()).unwrap();
    let taken = (0..300).take_while(|_| pipe.write_all(call.as_bytes()).is_ok());
    let mebibytes = taken.count();
    drop(pipe);
    let words = ["over 256.0 MiB", "save it as a plain UTF-8 file"];
    assert_refused(&replay.wait_with_output().unwrap(), &words);
    assert!((255..=257).contains(&mebibytes), "{mebibytes}");
    assert!(webhook.requests().is_empty());
}

#[test]
fn explain_refuses_ten_thousand_different_errors_and_lists_one_fewer() {
    let explained = |count| {
        let error = |number| {
            format!("admission webhook \"w{number}.example.com\" denied the request: no\n")
        };
        let desk = TestFolder::new().with("input", (0..count).map(error).collect::<String>());
        fed(&desk, "explain -o json")
    };
    let errors = &json_of(&explained(9_999))["errors"];
    assert_eq!(errors.as_array().unwrap().len(), 9_999);
    assert_refused(&explained(10_000), &["limit of 10000 different errors"]);
}

#[test]
fn explain_counts_every_error_of_a_log_that_it_reads_in_pieces() {
    let error = "Error: failed calling webhook \"a.example.com\": failed to call webhook:\n  \
                 Post \"https://a.b.svc:443/v?timeout=10s\": EOF\n";
    let entry = format!("{error}I1225 {}\n", " ".repeat(8000));
    let desk = TestFolder::new().with("input", entry.repeat(600));
    let errors = &json_of(&fed(&desk, "explain -o json"))["errors"];
    assert_eq!(errors.as_array().unwrap().len(), 1);
    assert_eq!(errors[0]["count"], 600);
}

#[test]
fn manifests_that_are_small_as_text_and_large_in_memory_are_refused() {
    let sample = std::fs::read_to_string(in_repository("tests/samples/manifests/named-port.yaml"));
    let lists = |count| format!("{{\"a\":[{}[0]]}}\n", "[0],".repeat(count));
    let mut aliases = "---\na0: &a0 [[x], [x]]\n".to_owned();
    for level in 1..30 {
        aliases += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
    }
    for (input, limit) in [
        (lists(1_000_000), "250,000 values"),
        (sample.unwrap() + &aliases, "250,000 values"),
        (lists(10_000).repeat(50), "500,000 values"),
    ] {
        let desk = TestFolder::new().with("input", input);
        for arguments in ["inject --image i -f input", "check -f -"] {
            assert_refused(&fed(&desk, arguments), &[limit]);
        }
    }
}
