//! How well `bench` measures, and how fast `report` reads. Needs Linux with two idle cores, and `taskset`.

use std::convert::Infallible;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio_rustls::{TlsAcceptor, rustls};

const BINARY: &str = env!("CARGO_BIN_EXE_webhook-tap");

/// `/stall` takes 20 ms, and answers nothing in its third second. Any other path answers at once.
async fn answer(request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    static FIRST_CALL: OnceLock<Instant> = OnceLock::new();
    if request.uri().path() == "/stall" {
        let stall = *FIRST_CALL.get_or_init(Instant::now) + Duration::from_secs(2);
        if Instant::now() >= stall {
            tokio::time::sleep_until((stall + Duration::from_secs(1)).into()).await;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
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
    for line in demo
        .split_inclusive(|byte| *byte == b'\n')
        .cycle()
        .take(records)
    {
        log.write_all(line)?;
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
