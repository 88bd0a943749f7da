//! Reading a review and emitting a record, at the usual size and at ten and a hundred times that.

#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "a benchmark prints its figures, and stops at the first fault"
)]

// The library exports none of these, so their sources are compiled in.
#[allow(dead_code, unused_imports, reason = "only a part of each is measured")]
#[path = "../src"]
mod source {
    pub mod admission;
    pub mod capture {
        mod checksum;
        mod placeholder;
        pub mod redactor;
    }
    pub mod record;
    pub mod redact;
    pub mod util;
    pub mod yaml;
    pub mod telemetry {
        pub mod spans;
    }
}
#[allow(dead_code, reason = "the other benchmarks use the rest")]
#[path = "peers/fixtures.rs"]
mod fixtures;

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::{Value, json};

use admission::{ReviewScanner, SentReview, WebhookResponse, judge};
use capture::redactor::Redactor;
use fixtures::Reply;
use record::{Outcome, Record, TextPolicy, TraceContext};
use source::{admission, capture, record, redact, telemetry, util, yaml};

/// The sizes of the reviews, in bytes.
const SIZES: [usize; 3] = [8 << 10, 80 << 10, 800 << 10];

/// A function that prints one row of the table, from its name and its time at each size.
type PrintRow<'a> = &'a dyn Fn(&str, Vec<f64>);

fn main() -> Result<()> {
    let reviews = SIZES
        .into_iter()
        .map(fixtures::review)
        .collect::<Result<Vec<_>>>()?;
    let baseline = micros(|| serde_json::from_slice::<Value>(&reviews[0]));
    println!("serde_json parses the 8 KB review in {baseline:.1} µs.\n");
    println!("| Work | 8 KB, µs | Share of serde_json | At 10× the size | At 100× |");
    println!("|---|---|---|---|---|");
    let row = |work: &str, times: Vec<f64>| {
        let smallest = times[0];
        let growth = times[1..]
            .iter()
            .map(|time| format!(" {:.1}× |", time / smallest));
        let growth: String = growth.collect();
        println!(
            "| {work} | {smallest:.1} | {:.2} |{growth}",
            smallest / baseline
        );
    };
    measure_reading(&reviews, &row);
    measure_judging(&reviews, &row)?;
    measure_redacting(&row)?;
    measure_emitting(&reviews, &row)
}

fn measure_reading(reviews: &[Vec<u8>], row: PrintRow<'_>) {
    for (work, prefix) in [
        ("Read a review", &b""[..]),
        ("Read one that is not laid out as the apiserver does", b" "),
    ] {
        let time = |review: &Vec<u8>| {
            let body = [prefix, review].concat();
            micros(|| ReviewScanner::read(&body))
        };
        row(work, reviews.iter().map(time).collect());
    }
}

fn measure_judging(reviews: &[Vec<u8>], row: PrintRow<'_>) -> Result<()> {
    for (work, reply, outcome) in [
        (
            "Judge an answer that allows",
            Reply::Allowed,
            Outcome::Allowed,
        ),
        (
            "Judge a patch that adds a label",
            Reply::Label,
            Outcome::Patched,
        ),
        (
            "Judge a patch that adds a sidecar",
            Reply::Sidecar,
            Outcome::Patched,
        ),
    ] {
        let answer = WebhookResponse {
            status: 200,
            body: reply.body()?.into(),
            ..WebhookResponse::default()
        };
        let time = |body: &Vec<u8>| {
            let sent = SentReview {
                review: &ReviewScanner::read(body),
                body: Some(body),
                webhook_type: None,
                from_apiserver: true,
                text_policy: TextPolicy::default(),
            };
            let verdict = judge(&sent, &answer);
            let (found, notes) = (verdict.outcome, verdict.notes);
            ensure!(
                found == outcome && notes.is_empty(),
                "{work}: {found:?} {notes:?}"
            );
            Ok(micros(|| judge(&sent, &answer)))
        };
        row(work, reviews.iter().map(time).collect::<Result<_>>()?);
    }
    Ok(())
}

fn measure_redacting(row: PrintRow<'_>) -> Result<()> {
    for (work, kind, item) in [
        (
            "Redact `env` values that an annotation repeats",
            "Pod",
            env_entry as fn(usize) -> Value,
        ),
        ("Redact a Secret of many values", "Secret", env_entry),
        ("Redact an object of tiny arrays", "Widget", |_| json!([0])),
    ] {
        let time = |size: usize| {
            let body = review_of_many(kind, item, size);
            let review = ReviewScanner::read(&body);
            let redact = || Redactor::new(&review).review(&body);
            ensure!(
                redact().is_some_and(|text| !text.contains("hunter2")),
                "{work}"
            );
            Ok(micros(redact))
        };
        row(work, SIZES.into_iter().map(time).collect::<Result<_>>()?);
    }
    Ok(())
}

fn measure_emitting(reviews: &[Vec<u8>], row: PrintRow<'_>) -> Result<()> {
    let log = include_str!("../tests/samples/formats/records-v1.jsonl");
    let sample: Record = serde_json::from_str(log.lines().next().unwrap_or_default())?;
    for (work, write) in [
        (
            "Write a record as a log line",
            Record::write_json as fn(&Record, &mut Vec<u8>),
        ),
        ("Write a record as two spans", encode_spans),
    ] {
        let time = |review: &Vec<u8>| {
            let record = Record {
                request: ReviewScanner::read(review).request,
                trace: TraceContext::under(None),
                ..sample.clone()
            };
            let mut out = Vec::new();
            micros(|| {
                out.clear();
                write(&record, black_box(&mut out));
            })
        };
        row(work, reviews.iter().map(time).collect());
    }
    Ok(())
}

fn env_entry(number: usize) -> Value {
    json!({"name": "A", "value": format!("hunter2-{number:08}")})
}

/// A review of about `size` bytes, whose object has a list of items and an annotation that quotes it.
fn review_of_many(kind: &str, item: fn(usize) -> Value, size: usize) -> Vec<u8> {
    let items: Value = (0..size / 2 / (item(0).to_string().len() + 1))
        .map(item)
        .collect();
    let object = json!({"metadata": {"annotations": {"note": items.to_string()}}, "env": items});
    let request = json!({"uid": "1", "kind": {"kind": kind}, "object": object});
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    review.to_string().into()
}

/// As the exporter does, but for the copy of the record.
fn encode_spans(record: &Record, out: &mut Vec<u8>) {
    let spans = telemetry::spans::of_call(record.clone(), false);
    for span in spans.into_iter().flatten() {
        let _ = Span::from(span).encode(out);
    }
}

/// The median of 15 rounds of about 20 ms each.
fn micros<T>(mut work: impl FnMut() -> T) -> f64 {
    let mut round = |repeats: u32| {
        let start = Instant::now();
        for _ in 0..repeats {
            black_box(work());
        }
        start.elapsed() / repeats
    };
    let repeats = 1 + Duration::from_millis(20).div_duration_f64(round(10)) as u32;
    let mut rounds: Vec<Duration> = (0..15).map(|_| round(repeats)).collect();
    rounds.sort();
    rounds[rounds.len() / 2].as_secs_f64() * 1e6
}
