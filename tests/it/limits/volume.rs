//! Many calls, no two of which have the same path, kind or user.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::Resource;

use super::{cap, dropped, set_limit};
use crate::support::collector::Collector;
use crate::support::http::{Message, with_length};
use crate::support::pki::CA;
use crate::support::process::Process;
use crate::support::proxy::{Builder, Proxy};
use crate::support::webhook::{Act, OK_JSON, Webhook};
use crate::support::{pki, wait_until};

const CALLERS: usize = 8;

fn request(number: usize, fault: &str, padding: usize) -> Vec<u8> {
    let review = format!(
        concat!(
            r#"{{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","#,
            r#""request":{{"uid":"u","kind":{{"kind":"Kind{number:0480}"}},"#,
            r#""userInfo":{{"username":"user{number:0480}"}},"object":{{"a":"{padding}"}}}}}}"#,
        ),
        number = number,
        padding = "a".repeat(padding)
    );
    with_length(
        &format!("POST /{fault}/{number:0480}?timeout=30s HTTP/1.1\r\nHost: a"),
        review.as_bytes(),
    )
}

fn act_out(request: &Message) -> Vec<Act> {
    let answer = |response: &str| {
        let review = format!(
            r#"{{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1","response":{{"uid":"u",{response}}}}}"#
        );
        Act::Send(with_length(OK_JSON, review.as_bytes()))
    };
    match request.second_word().split('/').nth(1).unwrap() {
        "deny" => vec![answer(r#""allowed":false,"status":{"message":"no"}"#)],
        // Removes /a.
        "patch" => {
            vec![answer(
                r#""allowed":true,"patchType":"JSONPatch","patch":"W3sib3AiOiJyZW1vdmUiLCJwYXRoIjoiL2EifV0=""#,
            )]
        }
        "500" => vec![Act::Send(with_length("HTTP/1.1 500 Oops", b"oops"))],
        "garbage" => vec![Act::Send(b"nonsense\r\n".into())],
        "half" => vec![
            Act::Send(format!("{OK_JSON}\r\nContent-Length: 9\r\n\r\n{{").into()),
            Act::Close,
        ],
        "close" => vec![Act::Close],
        "reset" => vec![Act::Reset],
        "leave" => vec![Act::Hang],
        _ => vec![answer(r#""allowed":true"#)],
    }
}

fn series(proxy: &Proxy) -> Vec<String> {
    proxy
        .admin("/metrics")
        .text()
        .lines()
        .map(|line| line.rsplit_once(' ').unwrap().0.to_owned())
        .collect()
}

fn counted(proxy: &Proxy) -> usize {
    proxy.metric("webhook_tap_calls_total", &[]) as usize
}

#[test]
#[ignore = "takes a minute"]
fn distinct_paths_kinds_and_users_add_no_series_and_no_memory() {
    const CALLS: usize = 70_000;
    const PIPELINED: usize = 10;
    /// Fewer than the recorder queues, so that no record may be lost however slow the machine is.
    const ROUND: usize = 5_000;
    let webhook = Webhook::on(0, None, act_out).forgetful();
    let builder = Builder::bare(&webhook.url().replace("https", "http")).serving(&pki::SERVING);
    let proxy = builder.args(&["--log", "/dev/null"]).start();
    // Less than the names alone take.
    set_limit(&proxy, Resource::Data, Some(96 << 20));
    proxy.client().exchange(&request(CALLS, "ok", 0));
    wait_until("the first call is counted", || counted(&proxy) == 1);
    let before = series(&proxy);

    let call = |next: &AtomicUsize, end: usize| {
        let mut client = proxy.client();
        let batches = std::iter::repeat_with(|| next.fetch_add(PIPELINED, SeqCst));
        for first in batches.take_while(|first| *first < end) {
            let requests: Vec<_> = (first..first + PIPELINED)
                .map(|number| request(number, "ok", 0))
                .collect();
            client.send(&requests.concat()).unwrap();
            assert!((0..PIPELINED).all(|_| client.answer().unwrap().status() == 200));
        }
    };
    for start in (0..CALLS).step_by(ROUND) {
        let (next, end) = (AtomicUsize::new(start), start + ROUND);
        std::thread::scope(|scope| {
            for _ in 0..CALLERS {
                scope.spawn(|| call(&next, end));
            }
        });
        wait_until("every call is counted", || {
            assert_eq!(dropped(&proxy, "records"), 0);
            counted(&proxy) == 1 + end
        });
    }
    assert_eq!(series(&proxy), before);
}

/// Resident kilobytes, and open descriptors.
fn holdings(proxy: &Proxy) -> (usize, usize) {
    let folder = format!("/proc/{}", proxy.process.pid().as_raw_nonzero());
    let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
    let resident = status
        .split("VmRSS:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap();
    (
        resident.parse().unwrap(),
        std::fs::read_dir(format!("{folder}/fd")).unwrap().count(),
    )
}

/// One call in a hundred is a fault, and one in a thousand is large.
fn call_with_faults(proxy: &Proxy, next: &AtomicUsize, calls: usize) {
    const FAULTS: [&str; 6] = ["500", "garbage", "half", "close", "reset", "leave"];
    let mut client = proxy.client();
    while let Some(number) = Some(next.fetch_add(1, SeqCst)).filter(|number| *number < calls) {
        let (kind, status) = match number % 100 {
            0 => (FAULTS[number / 100 % FAULTS.len()], None),
            1..5 => ("deny", Some(200)),
            5..15 => ("patch", Some(200)),
            _ => ("ok", Some(200)),
        };
        client
            .send(&request(
                number,
                kind,
                if number % 997 == 0 { 300_000 } else { 4000 },
            ))
            .unwrap();
        let answer = match kind {
            "leave" => None,
            _ => Some(client.answer().unwrap()),
        };
        assert_eq!(
            answer
                .as_ref()
                .map(Message::status)
                .filter(|status| *status == 200),
            status,
            "{kind}"
        );
        if answer.is_none_or(|answer| answer.header("connection").is_some()) {
            client = proxy.client();
        }
    }
}

#[test]
#[ignore = "run by scripts/soak"]
fn soak() {
    let calls = std::env::var("SOAK_CALLS").map_or(2_000_000, |calls| calls.parse().unwrap());
    let (webhook, collector) = (Webhook::start(act_out).forgetful(), Collector::start());
    let (log, stdout) = std::io::pipe().unwrap();
    let mut builder = Proxy::to(&webhook.url()).env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
    let process = Process::start_with(builder.command.stdin(Stdio::null()).stdout(stdout));
    let mut proxy = cap(builder.attach(process));
    let lines = std::thread::spawn(move || BufReader::new(log).split(b'\n').count());

    let (next, start) = (AtomicUsize::new(0), Instant::now());
    let (mut samples, mut exported) = (Vec::new(), 0);
    std::thread::scope(|scope| {
        let callers: Vec<_> = (0..CALLERS)
            .map(|_| scope.spawn(|| call_with_faults(&proxy, &next, calls)))
            .collect();
        while !callers.iter().any(|caller| caller.is_finished()) {
            // A pace for the rotations, and no wait for a condition.
            std::thread::sleep(Duration::from_secs(2));
            CA.leaf(|_| {}).write(proxy.folder.path(), "tls");
            let bundle = CA
                .clone()
                .followed_by(&pki::Pair::ca("another CA", None, |_| {}));
            std::fs::write(proxy.path("next.crt"), bundle.chain).unwrap();
            std::fs::rename(proxy.path("next.crt"), proxy.path("ca.crt")).unwrap();
            samples.push(holdings(&proxy));
            exported += collector.take_calls();
        }
    });
    wait_until("every call is counted", || counted(&proxy) == calls);
    let failed = proxy.metric("webhook_tap_calls_total", &["outcome=\"failed\""]);
    let series = series(&proxy).len();
    proxy.finish();
    exported += collector.take_calls();
    let (lines, reloads) = (
        lines.join().unwrap(),
        proxy.process.stderr.text().matches("reloaded").count(),
    );
    println!(
        "{calls} calls in {:.0?}, {failed} failed: {lines} log lines, {exported} traces",
        start.elapsed()
    );
    println!(
        "{reloads} certificate reloads, {series} lines of metrics\nquarter  most kB resident  most descriptors"
    );
    let peaks = |part: &[(usize, usize)]| {
        part.iter()
            .fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)))
    };
    let quarters: Vec<_> = samples
        .chunks(samples.len().div_ceil(4))
        .map(peaks)
        .collect();
    quarters
        .iter()
        .zip(1..)
        .for_each(|((resident, open), quarter)| println!("{quarter:7} {resident:17} {open:17}"));

    assert_eq!(
        (lines, exported, failed as usize),
        (calls, calls, calls.div_ceil(100))
    );
    assert!(
        series < 200 && reloads > 0 && !proxy.process.stderr.text().contains("dropped"),
        "{}",
        proxy.process.stderr.text()
    );
    let (early, late) = (quarters[1], quarters[quarters.len() - 1]);
    assert!(
        late.0 <= early.0 * 11 / 10 && late.1 <= early.1 + 2 * CALLERS,
        "memory or descriptors grew"
    );
}
