//! Headless Chromium drives the live view and the report.

mod bench;
mod live;
mod report;

use std::io::{self, BufReader, Write};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::http::{Message, connect, post, with_length};
use crate::support::process::{Process, run, webhook_tap};
use crate::support::proxy::Proxy;
use crate::support::webhook::{Act, Webhook, allow, respond};
use crate::support::{PATIENCE, edited_sample, free_ports, poll, wait_until};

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

    /// WebDriver's keys, to whatever has the focus.
    fn press(&self, keys: &str) {
        let stroke = |key| ["keyDown", "keyUp"].map(|way| json!({"type": way, "value": key}));
        let strokes: Vec<_> = keys.chars().flat_map(stroke).collect();
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]}),
        );
    }

    /// With the mouse, in the middle of an element that may be redrawn meanwhile.
    fn point_at(&self, selector: &str) {
        let place = self.evaluate(&format!(
            "document.querySelector({selector:?}).getBoundingClientRect().toJSON()"
        ));
        let middle = |start: &str, size: &str| {
            (place[start].as_f64().unwrap() + place[size].as_f64().unwrap() / 2.0) as i64
        };
        let steps = json!([
            {"type": "pointerMove", "x": middle("x", "width"), "y": middle("y", "height")},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        ]);
        self.post(
            "/actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": steps}]}),
        );
    }

    fn emulate(&self, command: &str, params: Value) {
        self.post(
            "/goog/cdp/execute",
            json!({"cmd": format!("Emulation.{command}"), "params": params}),
        );
    }

    fn resize(&self, width: u32) {
        let screen =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.emulate("setDeviceMetricsOverride", screen);
    }

    /// Waits until a function of `flaws.js` finds nothing.
    #[track_caller]
    fn has_no(&self, flaw: &str) {
        let script = format!("{}; return {flaw}()", include_str!("flaws.js"));
        let found = || self.post("/execute/sync", json!({"script": script, "args": []}));
        let is_clean = poll(PATIENCE, || (found() == json!([])).then_some(()));
        assert!(is_clean.is_some(), "{flaw}: {}", found());
    }

    #[track_caller]
    fn is_legible_at_any_width_in_either_theme(&self) {
        for width in [420, 1920, 1280] {
            self.resize(width);
            self.has_no("cutOffText");
        }
        for theme in ["dark", "light"] {
            let features = json!([{"name": "prefers-color-scheme", "value": theme}]);
            self.emulate("setEmulatedMedia", json!({"features": features}));
            self.has_no("faintText");
        }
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

fn webhook() -> Webhook {
    Webhook::start(|request| match request.json()["request"]["name"].as_str() {
        Some(name) if name.starts_with("crash") => vec![Act::Close],
        Some("garbled") => vec![Act::Send(with_length(
            crate::support::webhook::OK_JSON,
            b"garbled",
        ))],
        Some("warned") => vec![respond(
            request,
            json!({"allowed": true, "warnings": ["deprecated field"]}),
        )],
        Some(MARKUP) => vec![respond(
            request,
            json!({"allowed": false, "status": {"code": 403, "message": MARKUP}}),
        )],
        _ => allow(request),
    })
}

/// Failures on `/hook` are admitted, and those on `/strict` are rejected.
fn proxy_to(webhook: &Webhook, view_port: u16) -> Proxy {
    Proxy::to(&webhook.url())
        .args(&["--ui-listen", &view_port.to_string(), "--pod", "policy-0"])
        .args(&[
            "--webhook",
            "name=policy,path=/hook,type=validating,failure-policy=Ignore",
        ])
        .args(&[
            "--webhook",
            "name=strict,path=/strict,type=validating,failure-policy=Fail",
        ])
        .start()
}

fn start() -> (Webhook, Proxy) {
    let webhook = webhook();
    let proxy = proxy_to(&webhook, 0);
    (webhook, proxy)
}

fn call(proxy: &Proxy, target: &str, name: &str, times: usize) {
    let review = edited_sample("configmap-create", |request| {
        request["name"] = name.into();
        // Before the object, as the apiserver writes it.
        let fields = request.as_object_mut().unwrap();
        fields.shift_insert(1, "subResource".into(), "status".into());
    });
    let logged = || proxy.process.stdout.text().lines().count();
    let (mut client, before) = (proxy.client(), logged());
    for _ in 0..times {
        if client.exchange(&post(target, "", &review)).status() != 200 {
            client = proxy.client();
        }
    }
    wait_until("the calls are recorded", || logged() == before + times);
}

fn call_three_times(proxy: &Proxy) {
    for name in ["fine", MARKUP, "crash"] {
        call(proxy, "/hook?timeout=30s", name, 1);
    }
}

/// The report's page, from a file.
fn report_on(log: &str) -> Browser {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("log"), log).unwrap();
    run(webhook_tap()
        .current_dir(&folder)
        .args(["report", "log", "--html", "report.html"]));
    Browser::open(&format!("file://{}/report.html", folder.path().display()))
}
