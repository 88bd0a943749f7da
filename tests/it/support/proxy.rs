//! The built proxy as a child process.

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::http::{Client, get_plain};
use super::pki::{CA, Pair, SERVING};
use super::process::{Process, webhook_tap};
use super::{PATIENCE, SERVICE, poll};

/// The command line and the files of a proxy that is yet to be started.
pub struct Builder {
    pub command: Command,
    folder: TempDir,
}

/// A running proxy.
pub struct Proxy {
    pub process: Process,
    pub port: u16,
    pub admin_port: u16,
    pub folder: TempDir,
}

impl Builder {
    /// A proxy with no certificate and no trust yet.
    pub fn bare(upstream: &str) -> Self {
        let (mut command, folder) = (webhook_tap(), TempDir::new().unwrap());
        command.current_dir(folder.path());
        command.args([
            "proxy",
            "--listen",
            "127.0.0.1:0",
            "--admin-listen",
            "127.0.0.1:0",
            "--upstream",
            upstream,
        ]);
        Self { command, folder }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.folder().join(name), content).unwrap();
        self
    }

    pub fn serving(self, pair: &Pair) -> Self {
        pair.write(self.folder(), "tls");
        self.args(&["--tls-cert", "tls.crt", "--tls-key", "tls.key"])
    }

    pub fn trusting(self, bundle: &str) -> Self {
        self.file("ca.crt", bundle).args(&[
            "--upstream-ca",
            "ca.crt",
            "--upstream-server-name",
            SERVICE,
        ])
    }

    #[track_caller]
    pub fn start(mut self) -> Proxy {
        let process = Process::start(&mut self.command);
        self.attach(process)
    }

    #[track_caller]
    pub fn attach(self, process: Process) -> Proxy {
        let port = |marker| {
            process
                .stderr
                .wait_for(marker)
                .split(',')
                .next()
                .unwrap()
                .parse()
                .unwrap()
        };
        Proxy {
            port: port("listening on 127.0.0.1:"),
            admin_port: port("metrics on 127.0.0.1:"),
            process,
            folder: self.folder,
        }
    }

    /// What a start that must fail says.
    #[track_caller]
    pub fn refusal(mut self) -> String {
        let mut process = Process::start(&mut self.command);
        assert_eq!(process.exit_code(), Some(2), "{}", process.stderr.text());
        assert_eq!(process.stdout.text(), "");
        process.stderr.text()
    }
}

impl Proxy {
    pub fn to(upstream: &str) -> Builder {
        Builder::bare(upstream)
            .serving(&SERVING)
            .trusting(&CA.chain)
    }

    pub fn client(&self) -> Client {
        Client::to(self.port)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn records(&self) -> Vec<Value> {
        self.process
            .stdout
            .text()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    #[track_caller]
    pub fn record(&self, index: usize) -> Value {
        let found = poll(PATIENCE, || self.records().into_iter().nth(index));
        found.unwrap_or_else(|| {
            panic!(
                "no record {index}:\n{}{}",
                self.process.stdout.text(),
                self.process.stderr.text()
            )
        })
    }

    /// Stops the proxy, so that every record there will ever be is returned.
    #[track_caller]
    pub fn finish(&mut self) -> Vec<Value> {
        self.process.signal(Signal::TERM);
        assert_eq!(
            self.process.exit_code(),
            Some(0),
            "{}",
            self.process.stderr.text()
        );
        self.records()
    }

    pub fn admin(&self, path: &str) -> super::http::Message {
        get_plain(self.admin_port, path)
    }

    /// The sum of the series with this name that have all these labels.
    pub fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let page = self.admin("/metrics").text();
        let series = page
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(name));
        let chosen = series.filter(|line| labels.iter().all(|label| line.contains(label)));
        chosen
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }
}

/// A failed call's cause, or any other's outcome.
pub fn word(record: &Value) -> &str {
    record["cause"]
        .as_str()
        .or(record["outcome"].as_str())
        .unwrap()
}

pub fn detail(record: &Value) -> &str {
    record["detail"].as_str().unwrap_or_default()
}
