//! One round of load from h2load.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::fixtures::Reply;

/// One kind of load, and the most CPU that we may take under it as a ratio to the faster peer.
pub struct LoadCase {
    pub name: &'static str,
    review: &'static str,
    pub reply: Reply,
    connections: usize,
    pub calls: usize,
    option: Option<&'static str>,
    pub cpu_bound: Option<f64>,
}

const fn case(
    name: &'static str,
    review: &'static str,
    connections: usize,
    calls: usize,
    bound: f64,
) -> LoadCase {
    LoadCase {
        name,
        review,
        reply: Reply::Allowed,
        connections,
        calls,
        option: None,
        cpu_bound: Some(bound),
    }
}

/// Every kind of load, in the order of the table.
pub const CASES: [LoadCase; 12] = [
    case("8k/1", "8k.json", 1, 768, 1.6),
    case("8k/32", "8k.json", 32, 2048, 1.65),
    case("100k/1", "100k.json", 1, 256, 1.2),
    case("100k/32", "100k.json", 32, 512, 1.15),
    case("1.5M/1", "1500k.json", 1, 24, 1.25),
    case("1.5M/32", "1500k.json", 32, 64, 1.25),
    case("8k+patch", "8k.json", 1, 768, 1.6).with(Reply::Label),
    case("8k+sidecar", "8k.json", 1, 768, 2.0).with(Reply::Sidecar),
    case("100k+patch", "100k.json", 1, 256, 1.35).with(Reply::Label),
    case("100k/32+sidecar", "100k.json", 32, 512, 1.4).with(Reply::Sidecar),
    LoadCase {
        option: Some("--header=connection:close"),
        ..case("new", "8k.json", 1, 128, 0.9)
    },
    LoadCase {
        option: Some("--rps=200"),
        cpu_bound: None,
        ..case("paced", "8k.json", 1, 128, 0.0)
    },
];

/// One server's CPU for each call and its latencies in one round, in microseconds.
pub struct RoundResult {
    pub cpu: f64,
    pub p50: f64,
    pub p99: f64,
}

impl LoadCase {
    const fn with(self, reply: Reply) -> Self {
        Self { reply, ..self }
    }

    /// On many connections the load generator saturates its core, and latency says nothing of a proxy.
    pub fn compares_latency(&self) -> bool {
        matches!(self.name, "8k/1" | "paced")
    }

    pub fn run(&self, folder: &Path, port: u16) -> Result<RoundResult> {
        let log = folder.join("latencies.tsv");
        let output = h2load(
            folder,
            url(port, self.reply),
            self.review,
            self.connections,
            self.calls,
        )
        .args(self.option)
        .arg("--log-file")
        .arg(&log)
        .output()?;
        let summary = String::from_utf8_lossy(&output.stdout);
        ensure!(
            summary.contains(&format!("status codes: {} 2xx", self.calls)),
            "{} on port {port}: {summary}{}",
            self.name,
            String::from_utf8_lossy(&output.stderr)
        );
        let lines = std::fs::read_to_string(&log)?;
        std::fs::remove_file(&log)?;
        let latencies: Option<Vec<u32>> = lines
            .lines()
            .map(|line| line.split('\t').nth(2)?.parse().ok())
            .collect();
        let mut latencies = latencies.context("h2load's log has no latency in its third column")?;
        latencies.sort_unstable();
        let percentile = |share: usize| f64::from(latencies[latencies.len() * share / 100]);
        Ok(RoundResult {
            cpu: 0.0,
            p50: percentile(50),
            p99: percentile(99),
        })
    }
}

pub fn url(port: u16, reply: Reply) -> String {
    format!("https://127.0.0.1:{port}{}?timeout=30s", reply.path())
}

pub fn h2load(
    folder: &Path,
    url: String,
    review: &str,
    connections: usize,
    calls: usize,
) -> Command {
    let mut command = Command::new("taskset");
    command
        .current_dir(folder)
        .args([
            "-c", "0", "timeout", "60", "h2load", "--h1", "--data", review,
        ])
        .args([
            format!("--clients={connections}"),
            format!("--requests={calls}"),
        ])
        .arg("--header=content-type:application/json")
        // So that every server does the same cryptography.
        .args(["--groups=X25519", "--tls13-ciphers=TLS_AES_128_GCM_SHA256"])
        .arg(url);
    command
}
