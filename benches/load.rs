//! How well `bench` measures, and how fast `report` reads. Needs Linux with two idle cores, and `taskset`.
//! Arguments choose among the parts `stall`, `sweep`, `pause`, `rate` and `report`.

#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "a benchmark prints its figures, and stops at the first fault"
)]

use std::convert::Infallible;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio_rustls::{TlsAcceptor, rustls};

const BINARY: &str = env!("CARGO_BIN_EXE_webhook-tap");

/// How long the webhook takes for a call, on the paths that take any time.
const SERVICE_TIME: Duration = Duration::from_millis(20);
/// How many connections the webhook has accepted.
static CONNECTIONS: AtomicU64 = AtomicU64::new(0);

/// When the first free worker is done with a call that arrives now. The timer's rounding takes none of their time.
fn served_at(workers: usize) -> Instant {
    static FREE_AT: Mutex<Vec<Instant>> = Mutex::new(Vec::new());
    let mut free_at = FREE_AT.lock().unwrap();
    free_at.resize(workers, Instant::now());
    let worker = free_at.iter_mut().min().unwrap();
    *worker = Instant::now().max(*worker) + SERVICE_TIME;
    *worker
}

/// `/stall` takes 20 ms, and answers nothing in its third second. `/workers/N` serves N calls at a
/// time in 20 ms. `/pause` answers nothing for 100 ms in every 2 s. Any other path answers at once.
async fn answer(request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    static FIRST_CALL: OnceLock<Instant> = OnceLock::new();
    static FIRST_PAUSE: OnceLock<Instant> = OnceLock::new();
    let path = request.uri().path();
    if let Some(workers) = path.strip_prefix("/workers/") {
        tokio::time::sleep_until(served_at(workers.parse().unwrap()).into()).await;
    } else if path == "/pause" {
        let left = 2000 - FIRST_PAUSE.get_or_init(Instant::now).elapsed().as_millis() as u64 % 2000;
        if left <= 100 {
            tokio::time::sleep(Duration::from_millis(left)).await;
        }
    } else if path == "/stall" {
        let stall = *FIRST_CALL.get_or_init(Instant::now) + Duration::from_secs(2);
        if Instant::now() >= stall {
            tokio::time::sleep_until((stall + Duration::from_secs(1)).into()).await;
        }
        tokio::time::sleep(SERVICE_TIME).await;
    }
    let body = request
        .into_body()
        .collect()
        .await
        .map(|body| body.to_bytes())
        .unwrap_or_default();
    let review: Value = serde_json::from_slice(&body).unwrap_or_default();
    let response = json!({"uid": review["request"]["uid"], "allowed": true});
    let review =
        json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response});
    Ok(Response::builder()
        .header("content-type", "application/json")
        .body(review.to_string().into())
        .unwrap())
}

async fn serve(folder: &Path) -> Result<u16> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(["127.0.0.1".to_owned()])?.self_signed(&key)?;
    std::fs::write(folder.join("ca.pem"), certificate.pem())?;
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()?
    .with_no_client_auth()
    .with_single_cert(vec![certificate.der().clone()], key.into())?;
    let (tls, listener) = (
        TlsAcceptor::from(Arc::new(config)),
        tokio::net::TcpListener::bind("127.0.0.1:0").await?,
    );
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            CONNECTIONS.fetch_add(1, Relaxed);
            let accepted = tls.accept(socket);
            tokio::spawn(async move {
                let stream = accepted.await.ok()?;
                stream.get_ref().0.set_nodelay(true).ok()?;
                http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service_fn(answer))
                    .await
                    .ok()
            });
        }
    });
    Ok(port)
}

/// The CPU time of the children that have ended, in seconds.
fn cpu_of_children() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let fields = stat
        .rsplit(')')
        .next()
        .unwrap_or_default()
        .split_whitespace();
    Ok(fields
        .skip(13)
        .take(2)
        .filter_map(|ticks| ticks.parse::<f64>().ok())
        .sum::<f64>()
        / 100.0)
}

/// Runs the binary on core 0, and returns its JSON, its seconds and its CPU seconds.
async fn on_one_core(folder: &Path, arguments: &str) -> Result<(Value, f64, f64)> {
    let (start, cpu) = (Instant::now(), cpu_of_children()?);
    let mut command = tokio::process::Command::new("taskset");
    command
        .args(["-c", "0", BINARY])
        .args(arguments.split(' '))
        .args(["-o", "json"])
        .current_dir(folder);
    let output = command.output().await?;
    ensure!(
        output.status.success(),
        "{arguments}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok((
        serde_json::from_slice(&output.stdout)?,
        start.elapsed().as_secs_f64(),
        cpu_of_children()? - cpu,
    ))
}

fn write_log(path: &Path, records: usize) -> Result<()> {
    let demo = Command::new(BINARY)
        .args(["demo", "--once"])
        .output()?
        .stdout;
    let mut log = BufWriter::new(std::fs::File::create(path)?);
    let calls = serde_json::Deserializer::from_slice(&demo).into_iter();
    let calls: Vec<serde_json::Value> = calls.collect::<Result<_, _>>()?;
    for (number, mut call) in calls.into_iter().cycle().take(records).enumerate() {
        // `report` counts a record once.
        call["trace_id"] = format!("{number:032x}").into();
        writeln!(log, "{call}")?;
    }
    Ok(log.flush()?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let own_id = std::process::id().to_string();
    let pinned = Command::new("taskset")
        .args(["-acp", "1", &own_id])
        .stdout(Stdio::null())
        .status()?;
    ensure!(pinned.success(), "cannot move the webhook to core 1");
    let temporary = tempfile::tempdir()?;
    let folder = temporary.path();
    let bench = format!(
        "bench --ca ca.pem https://127.0.0.1:{}",
        serve(folder).await?
    );

    let chosen: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let all = ["stall", "sweep", "pause", "rate", "report"].map(String::from);
    for part in if chosen.is_empty() {
        &all[..]
    } else {
        &chosen[..]
    } {
        match part.as_str() {
            "stall" => stall(folder, &bench).await?,
            "sweep" => sweep(folder, &bench).await?,
            "pause" => pause(folder, &bench).await?,
            "rate" => rate(folder, &bench).await?,
            "report" => report(folder).await?,
            other => bail!("{other} is not one of {all:?}"),
        }
    }
    Ok(())
}

async fn stall(folder: &Path, bench: &str) -> Result<()> {
    let (stalled, ..) =
        on_one_core(folder, &format!("{bench}/stall --rate 100 --duration 5s")).await?;
    for (percentile, expected) in [("p50", 20.0), ("p90", 520.0)] {
        let ms = stalled["latency_ms"][percentile]
            .as_f64()
            .unwrap_or(f64::NAN);
        println!(
            "stall: {percentile} {ms:.0} ms, {:.2} of the true {expected} ms",
            ms / expected
        );
    }
    Ok(())
}

async fn sweep(folder: &Path, bench: &str) -> Result<()> {
    for workers in [1, 8] {
        let arguments = format!("{bench}/workers/{workers} --sweep --max-rate 1000 --duration 3s");
        let (ran, seconds, _) = on_one_core(folder, &arguments).await?;
        let capacity = f64::from(workers) / SERVICE_TIME.as_secs_f64();
        let found = ran["highest_rate"].as_f64().unwrap_or(0.0);
        let ratio = found / capacity;
        println!(
            "sweep of {workers} at a time: {found} calls/s, {ratio:.2} of the true {capacity}, in {seconds:.0} s"
        );
        ensure!((0.85..=1.15).contains(&ratio), "that is over 15% off");
    }
    Ok(())
}

async fn pause(folder: &Path, bench: &str) -> Result<()> {
    // An unoptimised build cannot send the higher rate.
    let rate = if cfg!(debug_assertions) { 500 } else { 5000 };
    let before = CONNECTIONS.load(Relaxed);
    let (ran, ..) = on_one_core(
        folder,
        &format!("{bench}/pause --rate {rate} --duration 10s"),
    )
    .await?;
    println!(
        "pauses at {rate} calls/s: {} connections for {} calls in each, p99 {} ms of the true 80 ms, kept up: {}",
        CONNECTIONS.load(Relaxed) - before,
        rate / 10,
        ran["latency_ms"]["p99"],
        ran["kept_up"]
    );
    Ok(())
}

async fn rate(folder: &Path, bench: &str) -> Result<()> {
    for rate in [5000, 10000] {
        let (ran, seconds, cpu) =
            on_one_core(folder, &format!("{bench}/ --rate {rate} --duration 10s")).await?;
        let held = ran["outcomes"]["allowed"].as_f64().unwrap_or(0.0) / seconds / f64::from(rate);
        println!(
            "{rate} calls/s: {held:.3} of the rate, {:.2} of a core, kept up: {}",
            cpu / seconds,
            ran["kept_up"]
        );
    }

    Ok(())
}

async fn report(folder: &Path) -> Result<()> {
    let mut first = None;
    for records in [100_000, 1_000_000] {
        write_log(&folder.join("calls.jsonl"), records)?;
        let (report, seconds, _) = on_one_core(folder, "report calls.jsonl").await?;
        let ratio = seconds / *first.get_or_insert(seconds);
        println!(
            "report: {} calls in {seconds:.1} s, {ratio:.1} times the first",
            report["calls"]
        );
    }
    Ok(())
}
