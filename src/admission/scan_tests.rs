use serde_json::{Value, json};

use super::*;
use crate::admission::{SentReview, WebhookResponse, judge};

fn samples() -> Vec<Vec<u8>> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/reviews");
    let mut paths: Vec<_> = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    assert!(paths.len() >= 14);
    paths
        .iter()
        .map(|path| std::fs::read(path).unwrap())
        .collect()
}

fn in_pieces(mut body: &[u8], rng: &mut fastrand::Rng) -> ReviewSummary {
    let mut scanner = ReviewScanner::default();
    let longest = [1, 7, 300, 5000][rng.usize(..4)];
    while !body.is_empty() {
        let (piece, rest) = body.split_at(rng.usize(1..=longest).min(body.len()));
        scanner.feed(piece);
        body = rest;
    }
    scanner.finish()
}

#[test]
fn every_sample_reads_as_a_full_parser_reads_it() {
    for body in samples() {
        let whole: Value = serde_json::from_slice(&body).unwrap();
        let sent = &whole["request"];
        let review = ReviewScanner::read(&body);
        let read = serde_json::to_value(&review.request).unwrap();
        assert_eq!(read["uid"], sent["uid"]);
        if review.is_conversion() {
            let seen = json!([
                read["kind"],
                read["name"],
                read["namespace"],
                read["version"],
                read["objects"]
            ]);
            assert_eq!(seen, json!(["Widget", "w1", "default", "v2", 1]));
            continue;
        }
        for (ours, theirs) in [
            ("operation", "/operation"),
            ("group", "/kind/group"),
            ("kind", "/kind/kind"),
            ("resource", "/resource/resource"),
            ("subresource", "/subResource"),
            ("namespace", "/namespace"),
            ("user", "/userInfo/username"),
            ("dry_run", "/dryRun"),
        ] {
            assert_eq!(
                &read[ours],
                sent.pointer(theirs).unwrap_or(&Value::Null),
                "{ours} of {sent}"
            );
        }
        let names = [
            "/name",
            "/oldObject/metadata/name",
            "/object/metadata/generateName",
        ];
        assert_eq!(
            Some(&read["name"]),
            names.iter().find_map(|path| sent.pointer(path))
        );
        assert_eq!(review.has_object, sent["object"].is_object());
        if let Some(at) = review.object_at {
            let mut values = serde_json::Deserializer::from_slice(&body[at..]).into_iter::<Value>();
            assert_eq!(values.next().unwrap().unwrap(), sent["object"]);
        }
    }
}

#[test]
fn key_order_and_spacing_change_nothing() {
    for body in samples() {
        let expected = ReviewScanner::read(&body);
        let mut whole: Value = serde_json::from_slice(&body).unwrap();
        let pretty = serde_json::to_vec_pretty(&whole).unwrap();
        whole.sort_all_objects();
        for other in [pretty, serde_json::to_vec(&whole).unwrap()] {
            let mut review = ReviewScanner::read(&other);
            review.request.bytes = expected.request.bytes;
            review.object_at = expected.object_at;
            assert_eq!(review, expected);
        }
    }
}

#[test]
fn a_dry_run_key_inside_the_object_is_not_the_requests() {
    let mut review: Value = serde_json::from_slice(&samples()[2]).unwrap();
    let request = review["request"].as_object_mut().unwrap();
    request.shift_remove("dryRun");
    request["object"]["spec"] = json!({"a": 1, "dryRun": true});
    request["options"] = json!({"fieldManager": ",\"dryRun\":true}}", "dryRun": ["All"]});
    assert_eq!(
        ReviewScanner::read(&serde_json::to_vec(&review).unwrap())
            .request
            .dry_run,
        None
    );
}

#[test]
fn other_bodies_are_not_reviews() {
    for body in [
        "",
        "[]",
        r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1"}"#,
        r#"{"kind":"TokenReview","apiVersion":"admission.k8s.io/v1","request":{"name":"x"}}"#,
    ] {
        let review = ReviewScanner::read(body.as_bytes());
        assert_eq!(
            (review.review_type, review.request.name),
            (None, None),
            "{body}"
        );
    }
}

#[test]
fn damaged_reviews_never_panic_and_read_alike_however_they_are_split() {
    let samples = samples();
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut body = samples[rng.usize(..samples.len())].clone();
        for _ in 0..rng.usize(..6) {
            let at = rng.usize(..body.len());
            match rng.u8(..4) {
                0 => body[at] = rng.u8(..),
                1 => body.insert(at, *rng.choice(b"{}[]\",:\\ tu").unwrap()),
                2 => {
                    body.drain(at + 1..(at + 1 + rng.usize(..40)).min(body.len()));
                }
                _ => body.truncate(at + 1),
            }
        }
        let review = ReviewScanner::read(&body);
        assert_eq!(in_pieces(&body, &mut rng), review, "seed {seed}");
        let sent = SentReview {
            review: &review,
            body: Some(&body),
            webhook_type: None,
            from_apiserver: true,
            text_policy: crate::record::TextPolicy::Keep,
        };
        let echoed = judge(
            &sent,
            &WebhookResponse {
                status: 200,
                body: body.clone().into(),
                ..WebhookResponse::default()
            },
        );
        assert_ne!(
            echoed.outcome,
            crate::record::Outcome::Allowed,
            "seed {seed}"
        );
    }
}
