//! The proxy's memory while the webhook holds many calls.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Barrier};

use anyhow::{Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::fixtures::{ANSWER, Reply};
use crate::load::{h2load, url};
use crate::servers::BenchServers;

/// The peak of a fresh proxy, in MB.
pub fn with_calls_in_flight(setup: &BenchServers, calls: usize) -> Result<f64> {
    let tap = setup.another_tap(webhook_that_waits_for(setup, calls)?)?;
    let url = url(tap.port, Reply::Allowed);
    let output = h2load(setup.folder(), url, "8k.json", calls, calls).output()?;
    let summary = String::from_utf8_lossy(&output.stdout);
    ensure!(
        summary.contains(&format!("status codes: {calls} 2xx")),
        "{calls} calls in flight: {summary}"
    );
    tap.memory_mb("VmHWM")
}

/// Answers no call until it has read them all.
fn webhook_that_waits_for(setup: &BenchServers, calls: usize) -> Result<u16> {
    let (pair, size) = (
        setup.folder().join("pair.pem"),
        setup.folder().join("8k.json").metadata()?.len(),
    );
    let config = ServerConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()?
    .with_no_client_auth()
    .with_single_cert(
        vec![CertificateDer::from_pem_file(&pair)?],
        PrivateKeyDer::from_pem_file(&pair)?,
    )?;
    let (config, all_read) = (Arc::new(config), Arc::new(Barrier::new(calls)));
    let listener = TcpListener::bind("127.0.0.1:0")?;
    socket2::SockRef::from(&listener).listen(calls as i32)?;
    let port = listener.local_addr()?.port();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten().take(calls) {
            let (config, all_read) = (config.clone(), all_read.clone());
            std::thread::spawn(move || -> Result<()> {
                let mut stream =
                    BufReader::new(StreamOwned::new(ServerConnection::new(config)?, socket));
                stream
                    .by_ref()
                    .lines()
                    .map_while(Result::ok)
                    .find(String::is_empty);
                std::io::copy(&mut stream.by_ref().take(size), &mut std::io::sink())?;
                all_read.wait();
                let answer = format!(
                    "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{ANSWER}",
                    ANSWER.len()
                );
                stream.get_mut().write_all(answer.as_bytes())?;
                Ok(std::io::copy(&mut stream, &mut std::io::sink()).map(drop)?)
            });
        }
    });
    Ok(port)
}
