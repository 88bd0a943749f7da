//! The live view.

use rustix::process::Signal;
use serde_json::json;

use super::{Browser, MARKUP, call, call_three_times, proxy_to, report_on, start, webhook};
use crate::live_view::view_port;
use crate::support::apiserver::{self, Apiserver, CONFIGMAPS, by_url, config_map};
use crate::support::free_ports;
use crate::support::pki::Pair;
use crate::support::proxy::Proxy;

const DOWN: &str = "\u{e015}";
const END: &str = "\u{e010}";
const ENTER: &str = "\u{e007}";
const ESCAPE: &str = "\u{e00c}";

fn view_of(proxy: &Proxy) -> Browser {
    Browser::open(&format!("http://127.0.0.1:{}/", view_port(&proxy.process)))
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_live_view_follows_filters_and_explains_calls() {
    let (_webhook, mut proxy) = start();
    let browser = view_of(&proxy);
    browser.shows("#empty", &["Waiting for calls"]);
    call_three_times(&proxy);
    browser.shows("#calls tr", &["eof_before_response", MARKUP, "fine"]);
    browser.shows("#outcomes span", &["allowed", "denied", "failed"]);
    browser.shows("#causes dd", &[":", "policy (1)", "policy-0 (1)"]);
    browser.shows("#chart text.limit", &["timeout 30 s"]);
    browser.shows("#detail .next", &["Look for a crash"]);
    browser.shows("#detail .waterfall", &["Wait"]);

    browser.act("button[value=failed_open]", "click", "");
    browser.shows("#calls tr", &["crash"]);
    browser.act("button[value=all]", "click", "");
    browser.act("#search", "value", "ONERROR");
    browser.shows("#calls tr", &["denied"]);
    browser.act("#calls tr", "click", "");
    browser.shows_the_denial_as_text();
    proxy.finish();
    browser.shows("#state", &["disconnected"]);
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_flood_hides_nothing_that_is_kept_and_the_chart_counts_what_is_not() {
    let (_webhook, proxy) = start();
    call(&proxy, "/hook", "crash-open", 2);
    call(&proxy, "/strict", "crash-first", 21);
    call(&proxy, "/strict", "crash", 499);
    call(&proxy, "/hook", "fine", 3000);
    let browser = view_of(&proxy);
    browser.shows("#shown", &["1,502 calls kept. 2,020 older ones dropped"]);
    let area = |outcome| {
        let bars = format!("[...document.querySelectorAll('rect.{outcome}')]");
        let sum = browser.evaluate(&format!(
            "{bars}.reduce((sum, bar) => sum + bar.height.baseVal.value, 0)"
        ));
        sum.as_f64().unwrap()
    };
    let ratio = area("allowed") / area("failed");
    assert!(
        (4.0..6.5).contains(&ratio),
        "3,000 to 522 is drawn as {ratio}"
    );

    browser.act("button[value=failed_open]", "click", "");
    browser.shows("#calls tr", &["crash-open"; 2]);
    browser.act("button[value=failed]", "click", "");
    browser.shows("#shown", &["502 failed calls kept. 20 older ones dropped"]);
    browser.act("#more", "click", "");
    browser.shows("#more", &["102 more"]);
    browser.press(END);
    browser.shows(
        "#calls tr:nth-child(n+500)",
        &["crash-first", "crash-open", "crash-open"],
    );
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_frozen_or_restarted_proxy_is_not_shown_as_it_was() {
    let (webhook, port) = (webhook(), free_ports(1));
    let mut proxy = proxy_to(&webhook, port);
    call_three_times(&proxy);
    let browser = view_of(&proxy);
    browser.shows("#detail h2", &["crash"]);
    browser.shows(
        "#state, #age, #since",
        &["live", "last call", "Totals since"],
    );
    proxy.process.signal(Signal::STOP);
    browser.shows("#state, #age", &["stale", "s old"]);
    proxy.process.signal(Signal::CONT);
    browser.shows("#state", &["live"]);

    proxy.finish();
    let _proxy = proxy_to(&webhook, port);
    browser.shows(
        "#state, #age, #since",
        &["live", "no call yet", "Restarted"],
    );
    browser.shows("#causes, #detail", &["No call has failed", "Choose a call"]);
    browser.shows("#calls tr, #chart rect", &[]);
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn search_finds_what_a_row_shows_and_filters_survive_a_reload() {
    let (_webhook, proxy) = start();
    call_three_times(&proxy);
    call(&proxy, "/hook", "warned", 1);
    let browser = view_of(&proxy);
    let time = proxy.record(0)["time"].as_str().unwrap()[11..23].to_owned();
    for (words, name) in [
        ("failed open", "crash"),
        ("deprecated", "warned"),
        (&format!("{time} fine"), "fine"),
    ] {
        browser.act("#search", "clear", "");
        browser.act("#search", "value", words);
        browser.shows("#calls tr", &[name]);
    }
    browser.act("#search", "clear", "");
    browser.act("#search", "value", "configmap/status");
    browser.act("button[value=failed]", "click", "");
    browser.point_at("#chart rect.failed");
    browser.shows("#slice", &[" to "]);
    browser.shows("#calls tr, #detail h2", &["crash"; 2]);
    browser.post("/refresh", json!({}));
    browser.shows("#calls tr", &["crash"]);
    browser.shows(
        "[aria-pressed=true], #slice, #shown",
        &["Failed", " to ", "1 found"],
    );
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_keyboard_keeps_its_place_in_traffic_and_nothing_is_cut_off() {
    let (_webhook, proxy) = start();
    call_three_times(&proxy);
    call(&proxy, "/hook?timeout=30s", &"crash".repeat(50), 1);
    let browser = view_of(&proxy);
    browser.shows("#calls tr", &["crashcrash", "crash", MARKUP, "fine"]);
    browser.is_legible_at_any_width_in_either_theme();

    browser.resize(420);
    browser.act("#search", "value", "\t");
    browser.press(&DOWN.repeat(3));
    browser.shows("tr:focus, #detail h2", &["fine"; 2]);
    call(&proxy, "/hook", "later", 1100);
    browser.shows(
        "#totals div:first-child, #newer:not([hidden])",
        &["1,104", "newer"],
    );
    browser.shows("tr:focus", &["fine"]);
    browser.press(ENTER);
    browser.shows("#pane:focus h2", &["fine"]);
    let is_in_view = "(({top, bottom}) => top > 0 && bottom < innerHeight)\
        (document.querySelector('#detail h2').getBoundingClientRect())";
    assert_eq!(browser.evaluate(is_in_view), true);
    browser.press(ESCAPE);
    browser.shows("tr:focus", &["fine"]);
    browser.act("#newer", "click", "");
    browser.shows("#calls tr:first-child", &["later"]);
}

#[test]
#[ignore = "needs Chromium and kube-apiserver: run scripts/test"]
fn a_rejected_certificate_under_an_unknown_policy_is_unknown_on_both_pages() {
    let (apiserver, server) = (Apiserver::start(&[]), webhook());
    let mut proxy = Proxy::to(&server.url()).args(&["--ui-listen", "0"]).start();
    let other_ca = Pair::ca("other", None, |_| {});
    let mut entry = apiserver::webhook("silent", by_url(proxy.port, "/hook", &other_ca.chain));
    entry["failurePolicy"] = "Ignore".into();
    apiserver.register("validating", "silent", vec![entry]);
    for number in 0..30 {
        let mut object = config_map("silent", json!({}));
        object["metadata"]["name"] = format!("unchecked-{number}").into();
        apiserver.create(CONFIGMAPS, &object);
    }
    assert!(server.requests().is_empty());

    let tile = "#totals div:nth-child(4) dd";
    let browser = view_of(&proxy);
    browser.shows(tile, &["unknown", "up to 30"]);
    browser.shows("#causes .title", &["caller_rejected_certificate30 calls"]);
    browser.shows("#outcomes span", &["failed"]);
    drop(browser);
    proxy.finish();
    let browser = report_on(&proxy.process.stdout.text());
    browser.shows(tile, &["unknown", "up to 30"]);
    browser.shows("#outcomes span", &["failed"]);
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn another_programs_error_is_not_live_and_that_stays_in_sight() {
    let (_webhook, proxy) = start();
    call(&proxy, "/hook", "fine", 50);
    let browser = view_of(&proxy);
    browser.shows("#state", &["live"]);
    browser.resize(420);
    browser.evaluate(
        "void (window.fetch = async () => Response.json({error: 'no such route'}, {status: 404}))",
    );
    browser.shows("#state, #totals div:first-child", &["disconnected", "50"]);
    browser.evaluate("scrollTo(0, 9999)");
    let top = browser
        .evaluate("(scrollY > 0 && document.querySelector('#state').getBoundingClientRect().top)");
    assert!(top.as_f64() >= Some(0.0), "{top}");
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_flood_of_one_cause_leaves_the_example_of_another_and_nothing_moves_under_the_pointer() {
    let (_webhook, proxy) = start();
    call(&proxy, "/strict", "garbled", 1);
    let browser = view_of(&proxy);
    browser.resize(1280);
    browser.shows("#detail h2", &["garbled"]);
    let is_in_sight =
        "document.querySelector('#detail .next').getBoundingClientRect().bottom < innerHeight";
    assert_eq!(browser.evaluate(is_in_sight), true);
    browser.point_at("#calls tr");
    browser.evaluate("document.activeElement.blur()");
    browser.evaluate(
        "getSelection().selectAllChildren(document.querySelector('#causes dd:last-child'))",
    );
    call(&proxy, "/strict", "crash", 510);
    browser.shows("#totals div:first-child", &["511"]);
    browser.shows("#calls tr", &["garbled"]);
    assert_eq!(
        browser.evaluate("getSelection().toString()"),
        "policy-0 (1)"
    );

    browser.act("#search", "value", "garbled");
    browser.shows("#calls tr", &["garbled"]);
    browser.post("/refresh", json!({}));
    browser.shows("#calls tr", &["garbled"]);
}

#[test]
#[ignore = "needs Chromium and kube-apiserver: run scripts/test"]
fn attach_serves_the_same_view() {
    let apiserver = Apiserver::start(&[]);
    let _registered = crate::support::registered_webhook::RegisteredWebhook::new(&apiserver, "a");
    let mut command =
        apiserver.webhook_tap("attach a.example.com --local 127.0.0.1:0 --ui-listen 127.0.0.1:0");
    let mut attach = crate::support::process::Process::start(&mut command);
    attach.stderr.wait_for("attached until");
    let browser = Browser::open(&format!("http://127.0.0.1:{}/", view_port(&attach)));
    apiserver.dry_run("a", json!({}));
    browser.shows("#calls tr:first-child", &["ConfigMap default/sample"]);
    attach.signal(Signal::INT);
    assert_eq!(attach.exit_code(), Some(0));
    browser.shows("#state", &["disconnected"]);
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_pane_shows_another_call_from_its_top() {
    let (_webhook, proxy) = start();
    call_three_times(&proxy);
    let browser = view_of(&proxy);
    browser.resize(1280);
    browser.shows("#detail h2", &["crash"]);
    let pane = "document.querySelector('#pane')";
    browser.evaluate(&format!("{pane}.style.maxHeight = '100px'"));
    browser.evaluate(&format!("{pane}.scrollTop = 40"));
    assert_eq!(browser.evaluate(&format!("{pane}.scrollTop")), 40);
    browser.act("#calls tr:last-child", "click", "");
    browser.shows("#detail h2", &["fine"]);
    assert_eq!(browser.evaluate(&format!("{pane}.scrollTop")), 0);
}
