//! The report's page.

use serde_json::{Value, json};

use super::{call_three_times, report_on, start};

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_report_opens_from_a_file() {
    let (_webhook, proxy) = start();
    call_three_times(&proxy);
    let browser = report_on(&proxy.process.stdout.text());
    browser.shows(
        "#totals div:nth-child(-n+4)",
        &["Calls3", "Denied1", "Failed1", "unchecked1"],
    );
    browser.shows(
        "#sections section:nth-child(-n+3)",
        &["Look for a crash", "/crash", "policy"],
    );
    browser.act("#calls .badge.denied", "click", "");
    browser.shows_the_denial_as_text();
}

/// Three days, of which the second has 40 timeouts of `images` on one pod.
fn incident() -> String {
    let record = |day: u32, number: u32| -> Value {
        let mut record = json!({
            "schema": 1, "time": format!("2026-12-{day}T10:00:{number:02}Z"), "trace_id": format!("{day}-{number}"),
            "webhook": "policy", "pod": "good", "outcome": "allowed", "effect": "admitted",
            "request": {"kind": "Pod", "subresource": "eviction", "name": format!("{}-{number}", "long".repeat(60))},
            "timing": {"total_ms": 5, "budget_ms": 3000},
        });
        if day == 22 {
            (record["webhook"], record["pod"]) = ("images".into(), "bad".into());
            (record["outcome"], record["cause"], record["effect"]) =
                ("failed".into(), "timeout".into(), "failed_open".into());
            record["timing"] = json!({"total_ms": 2000, "budget_ms": 2000});
        }
        record
    };
    let day = |day| (0..40).map(move |number| format!("{}\n", record(day, number)));
    (21..=23).flat_map(day).collect()
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_report_says_when_and_where_and_its_chart_opens_calls() {
    let browser = report_on(&incident().repeat(2));
    browser.shows(
        "#totals div:first-child, #failing-pod",
        &["Calls120", "bad, has 40 of the 40"],
    );
    let when = "2026-12-22 10:00:00 to 2026-12-22 10:00:39";
    browser.shows("#sections .facts dd", &[when, "images (40)", "bad (40)"]);
    browser.shows(
        "#sections section:nth-child(2) tbody tr:first-child td:nth-child(-n+2)",
        &["Pod/eviction", "2026-12-22 10:00:00"],
    );

    browser.shows("#chart text.limit", &["timeout 2 s"]);
    browser.act("#webhook [value=policy]", "click", "");
    browser.shows("#chart text.limit", &["timeout 3 s"]);
    browser.point_at("#chart rect.allowed");
    browser.shows("#shown", &["6 of 40 calls"]);
    browser.shows("#calls tr", &["2026-12-21 10:00"; 6]);
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_report_is_legible_and_prints_whole() {
    let browser = report_on(&incident());
    browser.is_legible_at_any_width_in_either_theme();
    // The width of A4 within its margins.
    browser.resize(718);
    browser.emulate("setEmulatedMedia", json!({"media": "print"}));
    browser.has_no("scrolledText");
    browser.has_no("cutOffText");
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_verdict_is_first_and_no_figure_is_lent_to_another() {
    let call = |webhook: &str, outcome: &str, cause: Value, repeats: u32| {
        let timing = json!({"total_ms": 33});
        let time = "2026-12-21T10:00:00Z";
        json!({
            "schema": 1, "time": time, "webhook": webhook, "outcome": outcome, "cause": cause,
            "repeats": repeats, "timing": timing,
        })
    };
    let (failed, fine) = (
        call("images", "failed", "timeout".into(), 9996),
        call("policy", "allowed", Value::Null, 4),
    );
    let browser = report_on(&format!("{failed}\n{fine}\n"));
    browser.shows(
        "#verdict.bad, #totals .failed .remark",
        &[
            "9,996 of 10,000 calls failed, most often with timeout",
            "99.96%",
        ],
    );
    browser.act("#webhook [value=policy]", "click", "");
    browser.point_at("#chart rect.failed");
    browser.act("#chart", "value", "\u{e014}");
    browser.shows(
        "#readout",
        &["to all webhooks: 4 allowed, 9,996 timeout. policy: p50 33 ms"],
    );
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn an_audit_log_has_its_own_lists_and_no_latency() {
    let events = [0, 1].map(|number| format!("{}\n", crate::audit_logs::event(number)));
    let browser = report_on(&events.concat());
    browser.shows(
        "#sections section:nth-child(-n+2)",
        &["shop/web-0", "name an owner"],
    );
    browser.shows("#totals div:nth-child(n+5) dd", &["–"; 3]);
    browser.is_legible_at_any_width_in_either_theme();
}
