//! A real kube-apiserver and etcd on loopback, with a kubeconfig of their own.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::{Client, Message, with_length};
use super::pki::{self, CA, SERVING};
use super::process::{Process, run, webhook_tap};
use super::{free_ports, in_repository, loopback, wait_until};

pub const CONFIGMAPS: &str = "/api/v1/namespaces/default/configmaps";

/// Of the kube-apiserver on PATH: 34 for 1.34.
pub static MINOR: LazyLock<u32> = LazyLock::new(|| {
    let version = run(Command::new("kube-apiserver").arg("--version"));
    version.split('.').nth(1).unwrap().parse().unwrap()
});

pub struct Apiserver {
    pub port: u16,
    pub token: String,
    folder: TempDir,
    state: Mutex<ApiserverState>,
}

enum ApiserverState {
    /// The process that the script started is running.
    Started,
    Killed {
        arguments: Vec<String>,
    },
    StartedAgain {
        _process: Process,
    },
}

impl Apiserver {
    pub fn start(flags: &[&str]) -> Self {
        Self::start_with(flags, &[])
    }

    pub fn start_with(flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let apiserver = Self::launch(free_ports(3), flags, variables);
        apiserver.create_webhook_service();
        apiserver
    }

    /// Runs the script, which gives etcd the two ports after `port`.
    pub(super) fn launch(port: u16, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let (certificate, key) = SERVING.write(folder.path(), "serving");
        let mut command = Command::new(in_repository("scripts/cluster/apiserver.sh"));
        command
            .arg(port.to_string())
            .arg(folder.path())
            .args(flags)
            .envs(variables.iter().copied())
            .env("HOME", folder.path());
        // Served to clients that ask for `localhost`; the kubeconfig dials the address.
        run(command.arg(format!(
            "--tls-sni-cert-key={},{}:localhost",
            certificate.display(),
            key.display()
        )));
        let tokens = std::fs::read_to_string(folder.path().join("tokens.csv")).unwrap();
        Self {
            port,
            token: tokens.split(',').next().unwrap().into(),
            folder,
            state: Mutex::new(ApiserverState::Started),
        }
    }

    /// A Service gets HTTP/1.1 as in real clusters, where a loopback URL would get HTTP/2.
    pub(super) fn create_webhook_service(&self) {
        let service = json!({
            "metadata": {"name": "wh"},
            "spec": {"type": "ExternalName", "externalName": "localhost"},
        });
        self.create("/api/v1/namespaces/default/services", &service);
    }

    /// Kills the apiserver, and leaves etcd running. This needs Linux.
    pub fn kill(&self) {
        let pid = self.pid("apiserver.pid").expect("it is running");
        let line = std::fs::read_to_string(format!("/proc/{}/cmdline", pid.as_raw_nonzero()));
        let line = line.unwrap();
        let arguments = line
            .split_terminator('\0')
            .skip(1)
            .map(String::from)
            .collect();
        kill_process(pid, Signal::KILL).unwrap();
        std::fs::remove_file(self.folder().join("apiserver.pid")).unwrap();
        *self.state.lock().unwrap() = ApiserverState::Killed { arguments };
        wait_until("its port is free", || {
            TcpListener::bind(loopback(self.port)).is_ok()
        });
    }

    /// Starts a killed apiserver as it was, and waits until it is ready.
    pub fn start_again(&self) {
        let mut command = Command::new("kube-apiserver");
        match &*self.state.lock().unwrap() {
            ApiserverState::Killed { arguments } => command.args(arguments).env("GOGC", "400"),
            _ => panic!("it has not been killed"),
        };
        let process = Process::start(&mut command);
        let pid = process.pid().as_raw_nonzero().to_string();
        std::fs::write(self.folder().join("apiserver.pid"), pid).unwrap();
        wait_until("the apiserver is ready again", || {
            let answer = self.try_request("GET", "/readyz", &Value::Null);
            answer.is_some_and(|answer| answer.status() == 200)
        });
        *self.state.lock().unwrap() = ApiserverState::StartedAgain { _process: process };
    }

    /// Kills it, and after `meanwhile` starts it again as it was.
    pub fn restart(&self, meanwhile: impl FnOnce()) {
        self.kill();
        meanwhile();
        self.start_again();
    }

    /// False from `kill` until it is ready again.
    pub fn is_alive(&self) -> bool {
        !matches!(*self.state.lock().unwrap(), ApiserverState::Killed { .. })
    }

    fn pid(&self, file: &str) -> Option<Pid> {
        let text = std::fs::read_to_string(self.folder().join(file)).ok()?;
        Pid::from_raw(text.trim().parse().unwrap())
    }

    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.path().join("kubeconfig")
    }

    /// The binary, pointed at this cluster. `arguments` are split at spaces.
    pub fn webhook_tap(&self, arguments: &str) -> Command {
        let mut command = webhook_tap();
        command
            .env("KUBECONFIG", self.kubeconfig())
            .args(arguments.split_whitespace());
        command
    }

    pub fn kubectl(&self, arguments: &str) -> Command {
        let mut command = Command::new("kubectl");
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("HOME", self.folder.path())
            .args(arguments.split_whitespace());
        command
    }

    pub fn get(&self, path: &str) -> Value {
        self.request("GET", path, &Value::Null).json()
    }

    pub fn request(&self, method: &str, path: &str, body: &Value) -> Message {
        let answer = self.try_request(method, path, body);
        answer.unwrap_or_else(|| panic!("no answer to {method} {path}"))
    }

    /// None if the apiserver is dead, or dies before it has answered.
    pub fn try_request(&self, method: &str, path: &str, body: &Value) -> Option<Message> {
        let content_type = if method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\nContent-Type: {content_type}",
            self.token
        );
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let mut client = Client::open(self.port, "localhost", pki::client(&CA.chain, None)).ok()?;
        client.send(&with_length(&head, body.as_bytes())).ok()?;
        client.answer().ok()
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        let answer = self.request("POST", path, object);
        assert_eq!(answer.status(), 201, "{}", answer.text());
        answer.json()
    }

    /// Registers webhooks, and waits until the apiserver calls them. `kind` is `mutating` or `validating`.
    pub fn register(&self, kind: &str, name: &str, mut webhooks: Vec<Value>) {
        let marker = format!("marker-{kind}-{name}");
        webhooks.push(webhook(
            &marker,
            json!({"service": {"namespace": "default", "name": "absent"}}),
        ));
        let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations");
        self.create(
            &path,
            &json!({"metadata": {"name": name}, "webhooks": webhooks}),
        );
        self.wait_until_in_force(kind, name);
    }

    /// Waits until this apiserver calls the webhooks that `register` has registered.
    pub fn wait_until_in_force(&self, kind: &str, name: &str) {
        let marker = format!("marker-{kind}-{name}");
        wait_until("the configuration is in force", || {
            self.dry_run(&marker, json!({})).status() == 500
        });
    }

    /// Creates, without storing it, a ConfigMap that only the webhook of this name matches.
    pub fn dry_run(&self, webhook: &str, data: Value) -> Message {
        self.request(
            "POST",
            &format!("{CONFIGMAPS}?dryRun=All"),
            &config_map(webhook, data),
        )
    }
}

impl Drop for Apiserver {
    fn drop(&mut self) {
        let files = ["apiserver.pid", "etcd.pid"];
        for pid in files.into_iter().filter_map(|file| self.pid(file)) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

pub fn config_map(webhook: &str, data: Value) -> Value {
    json!({
        "metadata": {
            "name": "sample",
            "labels": {"webhook": webhook},
            "finalizers": ["example.com/a", "example.com/b"],
        },
        "data": data,
    })
}

/// A webhook for the ConfigMaps and Secrets that carry its name as a label.
pub fn webhook(name: &str, client_config: Value) -> Value {
    json!({
        "name": format!("{name}.example.com"),
        "clientConfig": client_config,
        "rules": [{
            "operations": ["*"],
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "resources": ["configmaps", "secrets"],
        }],
        "objectSelector": {"matchLabels": {"webhook": name}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
    })
}

pub fn by_service(port: u16, path: &str, bundle: &str) -> Value {
    json!({
        "service": {"namespace": "default", "name": "wh", "port": port, "path": path},
        "caBundle": BASE64_STANDARD.encode(bundle),
    })
}

pub fn by_url(port: u16, path: &str, bundle: &str) -> Value {
    json!({"url": format!("https://127.0.0.1:{port}{path}"), "caBundle": BASE64_STANDARD.encode(bundle)})
}
