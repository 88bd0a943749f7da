//! A cluster that runs pods, named by `WEBHOOK_TAP_TEST_KUBECONFIG`. Each test has a namespace,
//! and a webhook, of its own name.

use std::io::{BufReader, Write};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::apiserver::{CONFIGMAPS, config_map};
use super::http::{Message, connect, with_length};
use super::pki::{CA, Pair, for_names};
use super::process::{Process, run, webhook_tap};
use super::wait_until;

pub const IMAGE: &str = "localhost/webhook-tap:1";
const CALLERS: usize = 3;
const LONGEST_TRAFFIC: Duration = Duration::from_secs(600);

pub struct Namespace {
    pub name: &'static str,
    pub folder: TempDir,
    api_port: u16,
    closes_directly: AtomicBool,
    _kubectl_proxy: Process,
}

fn kubeconfig() -> String {
    std::env::var("WEBHOOK_TAP_TEST_KUBECONFIG")
        .expect("scripts/test-node names the cluster to test on")
}

/// The pod's port that the connection in a Go error such as `write tcp 10.0.0.1:35472->…` led to.
fn port_behind(error: &str) -> Option<String> {
    let local_port = error.split(" tcp ").nth(1)?.split([':', '-']).nth(1)?;
    let table = std::fs::read_to_string("/proc/net/nf_conntrack").ok()?;
    let entry = table
        .lines()
        .find(|line| line.contains(&format!("sport={local_port} dport=443 ")))?;
    println!("{entry}");
    Some(entry.rsplit("sport=").next()?.split(' ').next()?.into())
}

impl Namespace {
    pub fn create(name: &'static str) -> Self {
        let folder = TempDir::new().unwrap();
        let proxy = Process::start(Command::new("kubectl").args([
            "proxy",
            "--port=0",
            "--kubeconfig",
            &kubeconfig(),
        ]));
        let api_port = proxy.stdout.wait_for("127.0.0.1:").parse().unwrap();
        let namespace = Self {
            name,
            folder,
            api_port,
            closes_directly: AtomicBool::new(false),
            _kubectl_proxy: proxy,
        };
        namespace.kubectl(&format!("create namespace {name}"));
        namespace
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env("KUBECONFIG", kubeconfig())
            .env("HOME", self.folder.path())
            .current_dir(self.folder.path());
        command.args(["--namespace", self.name]);
        command
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        run(self.command("kubectl").args(arguments.split_whitespace()))
    }

    /// Runs a command that webhook-tap has printed.
    #[track_caller]
    pub fn shell(&self, command: &str) {
        run(Command::new("sh")
            .args(["-c", command])
            .env("KUBECONFIG", kubeconfig())
            .env("HOME", self.folder.path()));
    }

    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    pub fn pods(&self) -> Vec<Value> {
        self.get("pods")["items"].as_array().unwrap().clone()
    }

    pub fn webhook_tap(&self, arguments: &str) -> Command {
        let mut command = webhook_tap();
        command
            .env("KUBECONFIG", kubeconfig())
            .env("WEBHOOK_TAP_IMAGE", IMAGE)
            .current_dir(self.folder.path())
            .args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        std::fs::write(self.folder.path().join("applied.yaml"), manifests).unwrap();
        self.kubectl("apply -f applied.yaml");
    }

    /// Waits until the old pods have gone too.
    pub fn rolled_out(&self, deployment: &str) {
        self.kubectl(&format!(
            "rollout status deployment/{deployment} --timeout=180s"
        ));
        wait_until("the old pods have gone", || {
            self.pods()
                .iter()
                .all(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        });
    }

    /// For a rollout of pods that the apiserver is connected to directly. OPA, like any Go server, closes its idle
    /// connections as it stops, which races with the next call. No proxy is in that path, so that alone is excused.
    pub fn rolled_out_past_direct_connections(&self, start: impl FnOnce()) {
        self.closes_directly.store(true, SeqCst);
        start();
        self.rolled_out("policy");
        self.closes_directly.store(false, SeqCst);
    }

    fn is_excused(&self, answer: &str) -> bool {
        let races = [
            "broken pipe",
            "connection reset by peer",
            "server closed idle connection",
            "use of closed network",
            ": EOF",
        ];
        self.closes_directly.load(SeqCst)
            && !answer.contains("webhook-tap")
            && port_behind(answer).is_none_or(|port| port == "8443" || port == "443")
            && races.iter().any(|race| answer.contains(race))
    }

    /// OPA as this test's webhook: Deployment and Service `policy`, configuration NAME.
    pub fn manifests(&self) -> String {
        let (name, bundle) = (self.name, BASE64_STANDARD.encode(&CA.chain));
        crate::inject::fixture("named-port.yaml")
            .replace("namespace: hooks", &format!("namespace: {name}"))
            .replace(
                "  name: policy\nwebhooks",
                &format!("  name: {name}\nwebhooks"),
            )
            .replace("policy.example.com", &format!("{name}.example.com"))
            .replace("webhook: policy", &format!("webhook: {name}"))
            .replace(
                "    clientConfig:\n",
                &format!("    clientConfig:\n      caBundle: {bundle}\n"),
            )
    }

    pub fn issue_certificate(&self) -> Pair {
        self.issue_certificate_from(&CA)
    }

    pub fn issue_certificate_from(&self, ca: &Pair) -> Pair {
        let pair = ca.leaf(for_names(&[&format!("policy.{}.svc", self.name)]));
        self.store_certificate(&pair);
        pair
    }

    pub fn store_certificate(&self, pair: &Pair) {
        let data = json!({"tls.crt": pair.chain, "tls.key": pair.key});
        self.apply(
            &json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "policy-tls"}, "stringData": data})
                .to_string(),
        );
    }

    pub fn install(&self, manifests: &str) {
        self.issue_certificate();
        self.apply(manifests);
        self.rolled_out("policy");
        self.wait_until_served();
    }

    pub fn wait_until_served(&self) {
        wait_until("the webhook is called", || {
            (0..10).all(|_| self.check_call().is_ok())
        });
    }

    /// A dry run that this test's webhook is asked about.
    pub fn call(&self, data: Value) -> Message {
        self.request(
            "POST",
            &format!("{CONFIGMAPS}?dryRun=All"),
            &config_map(self.name, data),
        )
    }

    pub fn request(&self, method: &str, path: &str, body: &Value) -> Message {
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        );
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let mut socket = connect(self.api_port).unwrap();
        socket
            .write_all(&with_length(&head, body.as_bytes()))
            .unwrap();
        Message::read(&mut BufReader::new(socket)).unwrap()
    }

    /// Only a denial shows that the call got to the webhook and back.
    pub fn check_call(&self) -> Result<(), String> {
        let answer = self.call(json!({"forbidden": "x"})).text();
        if answer.contains("denied the request: key 'forbidden'") {
            Ok(())
        } else {
            Err(answer)
        }
    }

    /// Runs `work` under steady traffic, and fails if any call does.
    #[track_caller]
    pub fn with_no_failed_call(&self, work: impl FnOnce()) {
        let (done, calls, failures, start) = (
            AtomicBool::new(false),
            AtomicUsize::new(0),
            Mutex::new(Vec::new()),
            Instant::now(),
        );
        let more_calls = || {
            let so_far = calls.load(SeqCst);
            wait_until("calls flow", || calls.load(SeqCst) > so_far + 10 * CALLERS);
        };
        std::thread::scope(|scope| {
            for _ in 0..CALLERS {
                scope.spawn(|| {
                    while !done.load(SeqCst) && start.elapsed() < LONGEST_TRAFFIC {
                        let failure = self
                            .check_call()
                            .err()
                            .map(|answer| format!("{} {answer}", jiff::Timestamp::now()));
                        let failure = failure
                            .inspect(|line| println!("{line}"))
                            .filter(|line| !self.is_excused(line));
                        failures.lock().unwrap().extend(failure);
                        calls.fetch_add(1, SeqCst);
                        // The pace of the traffic, not a wait.
                        std::thread::sleep(Duration::from_millis(60));
                    }
                });
            }
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                (more_calls(), work(), more_calls())
            }));
            done.store(true, SeqCst);
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        });
        let failures = failures.into_inner().unwrap();
        assert!(
            failures.is_empty(),
            "{} of {calls:?} calls failed: {:#?}",
            failures.len(),
            &failures[..failures.len().min(5)]
        );
        println!("{}: {calls:?} calls, and the proxy failed none", self.name);
    }

    /// What the sidecars have logged so far.
    pub fn tail(&self) -> Vec<Value> {
        let log =
            run(&mut self.webhook_tap(&format!("tail {}.example.com --no-follow", self.name)));
        log.lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(state) = self
                .command("kubectl")
                .args(["get", "pods,endpointslices", "-o", "wide"])
                .output()
        {
            println!("{}", String::from_utf8_lossy(&state.stdout));
        }
        for kind in ["validatingwebhookconfiguration", "namespace"] {
            let _ = self
                .command("kubectl")
                .args(["delete", kind, self.name, "--wait=false"])
                .output();
        }
    }
}
