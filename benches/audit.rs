//! How fast `report` reads an audit log of 1 GB, and in how much memory. It exits 1 if it misses a bound.

#![allow(clippy::print_stdout, reason = "the figures are a benchmark's output")]

use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

const LEAST_MB_PER_SECOND: f64 = 100.0;
/// How much more memory ten times the log may take. The IDs that are remembered grow up to their own bound.
const MOST_MEMORY_RATIO: f64 = 3.0;

/// Half are writes that two mutating webhooks saw, and one in fifty failed open.
fn event(number: u64) -> Value {
    let mutation = |name: &str| json!({"configuration": name, "webhook": name, "mutated": number.is_multiple_of(10)});
    let mut annotations = json!({
        "authorization.k8s.io/decision": "allow",
        "authorization.k8s.io/reason": "RBAC: allowed by ClusterRoleBinding \"deployers\" of ClusterRole \"edit\"",
    });
    if number.is_multiple_of(2) {
        for (index, name) in ["mesh.example.com", "vault.example.com"]
            .into_iter()
            .enumerate()
        {
            annotations[format!("mutation.webhook.admission.k8s.io/round_0_index_{index}")] =
                mutation(name).to_string().into();
        }
    }
    if number.is_multiple_of(50) {
        annotations["failed-open.validating.webhook.admission.k8s.io/round_0_index_0"] =
            "policy.example.com".into();
    }
    let time = jiff::Timestamp::from_millisecond(1_772_330_400_000 + number as i64 * 10)
        .unwrap_or_default();
    json!({
        "kind": "Event",
        "apiVersion": "audit.k8s.io/v1",
        "level": "Metadata",
        "auditID": format!("{number:036}"),
        "stage": "ResponseComplete",
        "requestURI": format!("/api/v1/namespaces/shop/pods/web-{number}"),
        "verb": if number.is_multiple_of(2) { "update" } else { "get" },
        "user": {
            "username": "system:serviceaccount:ci:deployer",
            "groups": ["system:serviceaccounts", "system:authenticated"],
        },
        "sourceIPs": ["192.0.2.7"],
        "userAgent": "kubectl/v1.34.1 (linux/amd64) kubernetes/93248f9",
        "objectRef": {"resource": "pods", "namespace": "shop", "name": format!("web-{number}"), "apiVersion": "v1"},
        "responseStatus": {"metadata": {}, "code": 200},
        "requestReceivedTimestamp": time,
        "stageTimestamp": time,
        "annotations": annotations,
    })
}

fn write_log(path: &Path, megabytes: usize) -> Result<()> {
    let mut file = BufWriter::new(std::fs::File::create(path)?);
    let (mut written, mut number) = (0, 0);
    while written < megabytes * 1_000_000 {
        let line = event(number).to_string();
        writeln!(file, "{line}")?;
        (written, number) = (written + line.len() + 1, number + 1);
    }
    Ok(file.flush()?)
}

/// The CPU seconds and the peak memory in MB of a report on this log.
fn measure(log: &Path) -> Result<(f64, f64)> {
    let binary = env!("CARGO_BIN_EXE_webhook-tap");
    let mut child = Command::new(binary)
        .arg("report")
        .arg(log)
        .stdout(Stdio::null())
        .spawn()?;
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{}/{file}", child.id()));
    let mut peak_kb = 0.0;
    // A process that has ended keeps its times until it is reaped, and no longer has this line.
    while let Some((_, rest)) = read("status")?.split_once("VmHWM:") {
        peak_kb = rest.split_whitespace().next().unwrap_or_default().parse()?;
        std::thread::sleep(Duration::from_millis(20));
    }
    let stat = read("stat")?;
    ensure!(child.wait()?.success(), "report failed");
    let (_, fields) = stat.rsplit_once(')').context("/proc has another layout")?;
    let ticks = fields
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(str::parse::<f64>);
    Ok((ticks.sum::<Result<f64, _>>()? / 100.0, peak_kb / 1e3))
}

fn main() -> Result<ExitCode> {
    let folder = tempfile::tempdir()?;
    let log = folder.path().join("audit.log");
    println!("| Log, MB | MB a second of CPU | Peak memory, MB |\n|---|---|---|");
    let mut figures = Vec::new();
    for megabytes in [100, 1000] {
        write_log(&log, megabytes)?;
        let (seconds, memory) = measure(&log)?;
        let speed = megabytes as f64 / seconds;
        println!("| {megabytes} | {speed:.0} | {memory:.0} |");
        figures.push((speed, memory));
    }
    let is_met =
        figures[1].0 >= LEAST_MB_PER_SECOND && figures[1].1 <= MOST_MEMORY_RATIO * figures[0].1;
    Ok(ExitCode::from(u8::from(!is_met)))
}
