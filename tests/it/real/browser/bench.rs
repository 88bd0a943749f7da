//! The page of `bench`.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::process::Signal;

use super::Browser;
use crate::bench::{CommandOutput, TestFolder};
use crate::support::process::Process;
use crate::support::webhook::{Act, Webhook, allow};

fn page_in(folder: &TestFolder) -> Browser {
    Browser::open(&format!("file://{}/page.html", folder.0.path().display()))
}

fn page_of(arguments: &str, code: i32) -> Browser {
    let folder = TestFolder::new();
    let bench = format!("bench {arguments} --html page.html");
    assert_eq!(CommandOutput::of(&mut folder.command(&bench)).code, code);
    page_in(&folder)
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_dead_target_has_no_latency_and_both_targets_have_one_axis() {
    let (sound, broken) = (Webhook::start(allow), Webhook::start(|_| vec![Act::Close]));
    let long_url = format!("{}/{}", broken.url(), "long".repeat(60));
    let browser = page_of(
        &format!("{} --compare {long_url} --duration 1s", sound.url()),
        1,
    );
    browser.shows(".verdict.bad p:first-child", &["Failed:"]);
    browser.shows(
        "h3",
        &["over time, log scale", "by latency, log scale", "over time"],
    );
    browser.shows("section:last-of-type :is(circle, rect:not(.failed))", &[]);
    let of_plots = |what: &str| {
        browser.evaluate(&format!(
            "[...document.querySelectorAll('svg')].map((svg) => {what})"
        ))
    };
    let widths = of_plots("svg.clientWidth");
    assert_eq!(widths.as_array().unwrap(), &vec![widths[0].clone(); 3]);
    let axes = of_plots(
        "[...svg.querySelectorAll('[text-anchor=end]')].map((label) => label.textContent)",
    );
    assert_eq!(axes[0], axes[2]);
    browser.is_legible_at_any_width_in_either_theme();
    browser.emulate("setEmulatedMedia", serde_json::json!({"media": "print"}));
    assert_eq!(
        browser.evaluate("getComputedStyle(document.querySelector('.legend i')).printColorAdjust"),
        "exact"
    );
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn an_outage_is_a_gap_with_a_mark() {
    let calls = AtomicUsize::new(0);
    let flaky = Webhook::start(move |request| match calls.fetch_add(1, SeqCst) {
        12..28 => vec![Act::Close],
        _ => allow(request),
    });
    let browser = page_of(&format!("{} --rate 10 --duration 4s", flaky.url()), 1);
    browser.shows(
        ".verdict p:first-child, .legend:has(.failed)",
        &["16 of 40 calls failed", "failed calls"],
    );
    assert!(
        browser
            .evaluate("document.querySelectorAll('.p50 polyline').length")
            .as_u64()
            >= Some(2)
    );
    assert!(
        browser
            .evaluate("document.querySelectorAll('rect.failed').length")
            .as_u64()
            >= Some(8)
    );
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_verdict_is_that_of_the_exit_code_and_a_stopped_run_has_a_short_axis() {
    let sound = Webhook::start(allow);
    let browser = page_of(
        &format!("{} --duration 1s --fail-if p50>0ms", sound.url()),
        1,
    );
    browser.shows(".verdict.bad p:first-child", &["p50"]);
    drop(browser);

    let (folder, before) = (TestFolder::new(), sound.requests().len());
    let arguments = format!(
        "bench {} --rate 10 --duration 50m --html page.html",
        sound.url()
    );
    let mut bench = Process::start(&mut folder.command(&arguments));
    sound.wait_for_requests(before + 5);
    bench.signal(Signal::INT);
    bench.exit_code();
    let ticks = "[...document.querySelector('svg').querySelectorAll('[text-anchor=middle]')]";
    let last = page_in(&folder).evaluate(&format!("parseFloat({ticks}.at(-1).textContent)"));
    assert!(last.as_f64().unwrap() < 100.0, "{last}");
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_sweeps_rate_that_failed_is_marked() {
    // The first step has two calls.
    let calls = AtomicUsize::new(0);
    let overloaded = Webhook::start(move |request| match calls.fetch_add(1, SeqCst) {
        2 => vec![Act::Close],
        _ => allow(request),
    });
    let flags = "--sweep --rate 1 --duration 2s";
    let browser = page_of(&format!("{} {flags}", overloaded.url()), 0);
    let sweep = "document.querySelector('div:has(> svg[aria-label^=\"Latency against rate\"])')";
    let marks = browser.evaluate(&format!("{sweep}.querySelectorAll('rect.failed').length"));
    assert_eq!(marks, 1);
    let legend = browser.evaluate(&format!("{sweep}.querySelector('.legend').textContent"));
    assert!(legend.to_string().contains("did not hold"), "{legend}");
}
