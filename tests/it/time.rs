//! Hang-ups, budgets and late answers.

use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use crate::support::http::post;
use crate::support::proxy::{Proxy, detail, word};
use crate::support::webhook::{Act, Gate, Webhook, respond};
use crate::support::{assert_contains, sample, wait_until};

#[test]
fn a_hang_up_is_a_timeout_only_in_the_budgets_last_second_and_is_passed_on() {
    let webhook = Webhook::start(|_| vec![Act::Hang]);
    let mut proxy = Proxy::to(&webhook.url())
        .args(&["--webhook", "name=w,failure-policy=Ignore"])
        .start();
    for (index, (query, expected)) in [
        ("?timeout=1s", json!(["timeout", "failed_open", 1000])),
        (
            "?timeout=30s",
            json!(["caller_cancelled", "unknown", 30000]),
        ),
        ("", json!(["caller_cancelled", "unknown", null])),
    ]
    .into_iter()
    .enumerate()
    {
        let mut client = proxy.client();
        client
            .send(&post(&format!("/{query}"), "", &sample("configmap-create")))
            .unwrap();
        webhook.wait_for_requests(index + 1);
        drop(client);
        let record = proxy.record(index);
        assert_eq!(
            json!([
                word(&record),
                record["effect"],
                record["timing"]["budget_ms"]
            ]),
            expected
        );
        assert_contains(detail(&record), &["waiting for the webhook's answer"]);
        wait_until("the webhook sees the hang-up", || {
            webhook.seen.hang_ups.load(SeqCst) == index + 1
        });
    }
    assert_eq!(proxy.finish().len(), 3);
}

#[test]
fn a_caller_that_leaves_in_the_middle_of_its_request_is_not_blamed_on_the_webhook() {
    let webhook = Webhook::start(|_| vec![Act::Hang]);
    let proxy = Proxy::to(&webhook.url()).start();
    let mut client = proxy.client();
    client
        .send(&post("/?timeout=30s", "", &sample("deployment-update"))[..1500])
        .unwrap();
    wait_until("the webhook has the head", || {
        webhook.seen.heads.load(SeqCst) == 1
    });
    drop(client);
    assert_eq!(word(&proxy.record(0)), "caller_cancelled");
    assert!(webhook.requests().is_empty());
}

#[test]
fn with_a_grace_the_late_answer_is_in_the_calls_one_record() {
    let gate = Gate::default();
    let held = gate.clone();
    let denial = json!({"allowed": false, "status": {"message": "would have denied"}});
    let webhook = Webhook::start(move |request| {
        vec![Act::WaitFor(held.clone()), respond(request, denial.clone())]
    });
    let mut proxy = Proxy::to(&webhook.url())
        .args(&["--late-answer-grace", "50s"])
        .start();
    assert_eq!(
        proxy
            .client()
            .exchange(&post("/?timeout=1s", "", &sample("configmap-create")))
            .status(),
        502
    );
    gate.open();
    let record = proxy.record(0);
    assert_eq!(
        json!([word(&record), record["notes"]]),
        json!(["timeout", ["late_answer", "near_deadline"]])
    );
    assert_eq!(
        json!([
            record["late_answer"]["outcome"],
            record["response"]["message"]
        ]),
        json!(["denied", "would have denied"])
    );
    assert!(record["late_answer"]["late_ms"].as_f64().unwrap() > 0.0);
    assert_eq!(proxy.finish().len(), 1);
}

#[test]
fn waiting_for_a_late_answer_holds_up_neither_other_calls_nor_shutdown() {
    let webhook = Webhook::start(|_| vec![Act::Hang]);
    let mut proxy = Proxy::to(&webhook.url())
        .args(&["--late-answer-grace", "1h", "--max-in-flight", "1"])
        .start();
    for _ in 0..2 {
        proxy
            .client()
            .exchange(&post("/?timeout=1s", "", &sample("configmap-create")));
    }
    assert_eq!(
        proxy.finish().iter().map(word).collect::<Vec<_>>(),
        ["timeout", "timeout"]
    );
    assert!(!proxy.process.stderr.text().contains("giving up"));
}
