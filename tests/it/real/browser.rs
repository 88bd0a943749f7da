//! Headless Chromium drives the live view and the report.

use std::io::{self, BufReader, Write};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::live_view::view_port;
use crate::support::http::{Message, connect, with_length};
use crate::support::process::{Process, run, webhook_tap};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow, respond};
use crate::support::{PATIENCE, edited_sample, free_ports, poll};

pub const MARKUP: &str = "</script><!--<img src=x onerror=\"document.title='ran'\"><b>no</b>";

pub struct Browser {
    port: u16,
    session: String,
    _driver: Process,
    _profile: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let (port, profile) = (free_ports(1), TempDir::new().unwrap());
        let driver = Process::start(Command::new("chromedriver").arg(format!("--port={port}")));
        driver.stdout.wait_for("started successfully");
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --window-size=1440,900";
        let mut args: Vec<String> = flags.split(' ').map(Into::into).collect();
        args.push(format!("--user-data-dir={}", profile.path().display()));
        args.extend(
            rustix::process::geteuid()
                .is_root()
                .then(|| "--no-sandbox".into()),
        );
        let mut browser = Self {
            port,
            session: String::new(),
            _driver: driver,
            _profile: profile,
        };
        let wanted = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser.post("/url", json!({"url": url}));
        browser
    }

    fn send(&self, method: &str, path: &str, body: Value) -> io::Result<Message> {
        let head = format!(
            "{method} /session{}{path} HTTP/1.1\r\nHost: 127.0.0.1:{}",
            self.session, self.port
        );
        let mut socket = connect(self.port)?;
        socket.write_all(&with_length(&head, body.to_string().as_bytes()))?;
        Message::read(&mut BufReader::new(socket))
    }

    pub fn post(&self, path: &str, body: Value) -> Value {
        let answer = self.send("POST", path, body).unwrap();
        assert_eq!(answer.status(), 200, "{path}: {}", answer.text());
        answer.json()["value"].take()
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        let script = format!("return {expression}");
        self.post("/execute/sync", json!({"script": script, "args": []}))
    }

    /// WebDriver's `click`, or `value` to type.
    fn act(&self, selector: &str, action: &str, text: &str) {
        let found = self.post(
            "/element",
            json!({"using": "css selector", "value": selector}),
        );
        let id = found
            .as_object()
            .unwrap()
            .values()
            .next()
            .unwrap()
            .as_str()
            .unwrap();
        self.post(&format!("/element/{id}/{action}"), json!({"text": text}));
    }

    /// Waits until the selector finds one element for each part, with that part in its text.
    #[track_caller]
    pub fn shows(&self, selector: &str, parts: &[&str]) {
        let script = "return Array.from(document.querySelectorAll(arguments[0]), (node) => node.textContent)";
        let texts = || -> Vec<String> {
            serde_json::from_value(self.post(
                "/execute/sync",
                json!({"script": script, "args": [selector]}),
            ))
            .unwrap()
        };
        let fits = |texts: &Vec<String>| {
            texts.len() == parts.len()
                && texts
                    .iter()
                    .zip(parts)
                    .all(|(text, part)| text.contains(part))
        };
        assert!(
            poll(PATIENCE, || Some(texts()).filter(fits)).is_some(),
            "{selector}: {:?}, not {parts:?}",
            texts()
        );
    }

    /// A breach of the page's policy is an error on the console too.
    fn shows_the_denial_as_text(&self) {
        self.shows("#detail .message", &[MARKUP]);
        self.shows("img, .message *", &[]);
        self.shows("head title", &["webhook-tap"]);
        assert_eq!(self.post("/se/log", json!({"type": "browser"})), json!([]));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.send("DELETE", "", json!({}));
    }
}

fn start() -> (Webhook, Proxy) {
    let webhook = Webhook::start(|request| match request.json()["request"]["name"].as_str() {
        Some("crash") => vec![Act::Close],
        Some(MARKUP) => vec![respond(
            request,
            json!({"allowed": false, "status": {"code": 403, "message": MARKUP}}),
        )],
        _ => allow(request),
    });
    let policy = "name=policy,path=/hook,type=validating,failure-policy=Ignore";
    let proxy = Proxy::to(&webhook.url())
        .args(&["--ui-listen", "0", "--webhook", policy])
        .start();
    (webhook, proxy)
}

fn call_three_times(proxy: &Proxy) {
    for (index, name) in ["fine", MARKUP, "crash"].into_iter().enumerate() {
        proxy
            .client()
            .review(&edited_sample("configmap-create", |request| {
                request["name"] = name.into()
            }));
        proxy.record(index);
    }
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_live_view_follows_filters_and_explains_calls() {
    let (_webhook, mut proxy) = start();
    let browser = Browser::open(&format!("http://127.0.0.1:{}/", view_port(&proxy.process)));
    browser.shows("#empty", &["Waiting for calls"]);
    call_three_times(&proxy);
    browser.shows("#calls tr", &["eof_before_response", MARKUP, "fine"]);
    browser.shows(
        "#chart circle",
        &["allowed", "denied", "eof_before_response"],
    );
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
fn the_report_opens_from_a_file() {
    let (_webhook, proxy) = start();
    call_three_times(&proxy);
    let (log, page) = (proxy.path("log"), proxy.path("report.html"));
    std::fs::write(&log, proxy.process.stdout.text()).unwrap();
    run(webhook_tap()
        .arg("report")
        .arg(log)
        .arg("--html")
        .arg(&page));
    let browser = Browser::open(&format!("file://{}", page.display()));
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
