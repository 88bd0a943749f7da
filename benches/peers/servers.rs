//! The webhook and the OTLP sink on core 0, and each proxy on core 1.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::fixtures::{self, NAME, Reply};

/// The one cipher suite that every server uses.
const CIPHER: &str = "TLS_AES_128_GCM_SHA256";

/// A server process, which is killed when this is dropped.
pub struct Server {
    child: Child,
    pub port: u16,
}

/// The webhook, and every proxy that is compared in front of it.
pub struct BenchServers {
    pub webhook: Server,
    pub tap: Server,
    /// Each peer in two configurations, since neither is the faster at every size.
    pub nginx: [Server; 2],
    pub haproxy: [Server; 2],
    sink_port: u16,
    admin_port: u16,
    folder: TempDir,
}

impl BenchServers {
    pub fn start() -> Result<Self> {
        for program in ["taskset", "nginx", "haproxy", "h2load"] {
            let found = Command::new(program).arg("-h").output();
            found.with_context(|| {
                format!(
                    "cannot run {program}; docs/contributing/performance.md says where to get it"
                )
            })?;
        }
        let folder = tempfile::tempdir()?;
        let path = folder.path();
        fixtures::write(path)?;
        evict_binary()?;
        let (sink_port, admin_port) = (free_port()?, free_port()?);
        let webhook = webhook(path, sink_port)?;
        let to = webhook.port;
        Ok(Self {
            tap: tap(path, to, sink_port, admin_port)?,
            nginx: [nginx(path, to, "on", "4m")?, nginx(path, to, "off", "64k")?],
            haproxy: [haproxy(path, to, 16 << 10)?, haproxy(path, to, 256 << 10)?],
            webhook,
            sink_port,
            admin_port,
            folder,
        })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn another_tap(&self, webhook_port: u16) -> Result<Server> {
        tap(self.folder(), webhook_port, self.sink_port, free_port()?)
    }

    pub fn check_nothing_was_dropped(&self, calls: usize, patched: usize) -> Result<()> {
        // Spans wait up to a second for their batch.
        std::thread::sleep(Duration::from_secs(2));
        let mut socket = TcpStream::connect(("127.0.0.1", self.admin_port))?;
        let mut page = String::new();
        socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
        socket.read_to_string(&mut page)?;
        let sum = |name: &str| -> usize {
            let series = page.lines().filter(|line| line.starts_with(name));
            series
                .filter_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok())
                .sum()
        };
        ensure!(
            sum("webhook_tap_dropped_total") == 0 && sum("webhook_tap_calls_total") == calls,
            "{calls}: {page}"
        );
        let log = BufReader::new(File::open(
            self.folder().join(format!("{}.log", self.tap.port)),
        )?);
        let (mut allowed, mut checked) = (0, 0);
        for line in log.lines().map_while(Result::ok) {
            allowed += usize::from(line.contains(r#""outcome":"allowed""#));
            checked += usize::from(
                line.contains(r#""outcome":"patched""#) && !line.contains("patch_not_checked"),
            );
        }
        ensure!(
            (allowed, checked) == (calls - patched, patched),
            "of {calls} calls with {patched} patches, \
             {allowed} were logged as allowed and {checked} as patched and checked"
        );
        // Even the IDs and times of a call's two spans take this much.
        let exports = std::fs::read_to_string(self.folder().join("exports.log"))?;
        let exported: usize = exports
            .lines()
            .filter_map(|line| line.parse::<usize>().ok())
            .sum();
        ensure!(
            exported > calls * 100,
            "only {exported} bytes were exported for {calls} calls"
        );
        Ok(())
    }
}

impl Server {
    /// Its stdout goes to `PORT.log`.
    fn start(
        folder: &Path,
        core: &str,
        port: u16,
        line: &str,
        variables: &[(&str, String)],
    ) -> Result<Self> {
        let mut command = Command::new("taskset");
        command
            .args(["-c", core])
            .args(line.split('\n'))
            .envs(variables.to_vec())
            .current_dir(folder);
        let errors = folder.join(format!("{port}.err"));
        command
            .stdout(File::create(folder.join(format!("{port}.log")))?)
            .stderr(File::create(&errors)?);
        let child = command.spawn()?;
        let mut server = Self { child, port };
        let start = Instant::now();
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            if server.child.try_wait()?.is_some() || start.elapsed() > Duration::from_secs(20) {
                bail!(
                    "{command:?} did not start: {}",
                    std::fs::read_to_string(errors)?
                );
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    /// The time that all its threads have spent on a core.
    pub fn cpu_us(&self) -> Result<f64> {
        let mut nanoseconds = 0.0;
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            let figures = std::fs::read_to_string(thread?.path().join("schedstat"))?;
            nanoseconds += figures
                .split(' ')
                .next()
                .unwrap_or_default()
                .parse::<f64>()?;
        }
        Ok(nanoseconds / 1e3)
    }

    pub fn memory_mb(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let line = status
            .lines()
            .find(|line| line.starts_with(field))
            .context("no such field")?;
        Ok(line
            .split_whitespace()
            .nth(1)
            .unwrap_or_default()
            .parse::<f64>()?
            * 1024.0
            / 1e6)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// The proxy's executable. Another build can be measured, such as one from a release.
fn binary() -> String {
    std::env::var("WEBHOOK_TAP_BINARY").unwrap_or(env!("CARGO_BIN_EXE_webhook-tap").into())
}

/// Takes the executable out of the page cache. Linux caches a file that was just written in pieces of
/// up to 2 MB, and maps each whole, which adds up to 7 MB of pages that the proxy never reads.
fn evict_binary() -> Result<()> {
    let file = File::open(binary())?;
    file.sync_all()?;
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(())
}

/// As a mutating webhook, the costlier kind: each request is kept until its answer shows that it has no patch.
fn tap(folder: &Path, webhook_port: u16, sink_port: u16, admin_port: u16) -> Result<Server> {
    let port = free_port()?;
    let webhooks = Reply::ALL.map(|reply| {
        let path = reply.path();
        format!("--webhook name=policy.example.com,path={path},type=mutating,failure-policy=Fail")
    });
    let flags = format!(
        "proxy --listen 127.0.0.1:{port} --admin-listen 127.0.0.1:{admin_port} --tls-cert pair.pem \
         --upstream https://127.0.0.1:{webhook_port} --upstream-ca ca.pem --upstream-server-name {NAME} {}",
        webhooks.join(" ")
    );
    let line = format!("{}\n{}", binary(), flags.replace(' ', "\n"));
    Server::start(
        folder,
        "1",
        port,
        &line,
        &[(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            format!("http://127.0.0.1:{sink_port}"),
        )],
    )
}

fn start_nginx(folder: &Path, core: &str, port: u16, http: &str) -> Result<Server> {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path spool;"));
    // Started as root, nginx looks this user up although it has no worker to hand over to.
    let user = if rustix::process::geteuid().is_root() {
        "user root;"
    } else {
        ""
    };
    let config = format!(
        "{user} daemon off; master_process off; pid {port}.pid;
         events {{ worker_connections 4096; }}
         http {{
           {}
           client_max_body_size 8m; keepalive_timeout 1h; keepalive_requests 1000000000;
           ssl_certificate pair.pem; ssl_certificate_key pair.pem; ssl_protocols TLSv1.3;
           ssl_conf_command Ciphersuites {CIPHER}; ssl_session_cache off; ssl_session_tickets off;
           {http}
         }}",
        temporary.join(" ")
    );
    std::fs::write(folder.join(format!("{port}.conf")), config)?;
    Server::start(
        folder,
        core,
        port,
        &format!(
            "nginx\n-e\nstderr\n-p\n{}/\n-c\n{port}.conf",
            folder.display()
        ),
        &[],
    )
}

fn webhook(folder: &Path, sink_port: u16) -> Result<Server> {
    // `return` alone would answer before the body is read. A mirror makes nginx read it first, and the 405 with
    // which `empty_gif` then refuses a POST is turned into the answer.
    let read_then_answer = |path: &str, media_type: &str, body: &str| {
        // One argument holds no more than 4 KB.
        let (start, end) = body.split_at(body.len().min(4000));
        format!(
            "location {path} {{ mirror /discard; empty_gif; error_page 405 = @{path}; }}
             location @{path} {{ default_type {media_type}; set $end '{end}'; return 200 '{start}$end'; }}"
        )
    };
    let mut replies = String::new();
    for reply in Reply::ALL {
        replies += &read_then_answer(reply.path(), "application/json", &reply.body()?);
    }
    let port = free_port()?;
    let discard = "location = /discard { internal; return 204; }";
    let http = format!(
        "client_body_buffer_size 4m; access_log off; log_format size '$request_length';
         server {{ listen 127.0.0.1:{port} ssl; {discard} {replies} }}
         server {{ listen 127.0.0.1:{sink_port}; access_log exports.log size; {discard} {} }}",
        read_then_answer("/", "application/x-protobuf", "")
    );
    start_nginx(folder, "0", port, &http)
}

fn nginx(folder: &Path, webhook_port: u16, buffering: &str, buffer: &str) -> Result<Server> {
    let port = free_port()?;
    let http = format!(
        "log_format line '$time_iso8601 $remote_addr $request $status $request_length $bytes_sent $request_time';
         access_log {port}.log line buffer=64k flush=1s;
         upstream pool {{
           server 127.0.0.1:{webhook_port}; keepalive 64; keepalive_timeout 1h; keepalive_requests 1000000000;
         }}
         server {{
           listen 127.0.0.1:{port} ssl;
           client_body_buffer_size {buffer};
           location / {{
             proxy_pass https://pool; proxy_http_version 1.1; proxy_set_header Connection '';
             proxy_request_buffering {buffering}; proxy_max_temp_file_size 0;
             proxy_ssl_verify on; proxy_ssl_trusted_certificate ca.pem; proxy_ssl_server_name on; proxy_ssl_name {NAME};
             proxy_ssl_protocols TLSv1.3; proxy_ssl_conf_command Ciphersuites {CIPHER};
           }}
         }}"
    );
    start_nginx(folder, "1", port, &http)
}

fn haproxy(folder: &Path, webhook_port: u16, buffer: usize) -> Result<Server> {
    let port = free_port()?;
    let config = format!(
        "global
           nbthread 1
           maxconn 512
           tune.bufsize {buffer}
           tune.ssl.cachesize 0
           log stdout format raw daemon
         listen calls
           mode http
           log global
           log-format '%t %ci %r %ST %U %B %Ta'
           timeout connect 5s
           timeout client 1h
           timeout server 1h
           http-reuse always
           bind 127.0.0.1:{port} ssl crt pair.pem ssl-min-ver TLSv1.3 ciphersuites {CIPHER} no-tls-tickets
           server webhook 127.0.0.1:{webhook_port} ssl ca-file ca.pem verifyhost {NAME} ssl-min-ver TLSv1.3 \
             ciphersuites {CIPHER} pool-max-conn 64 pool-purge-delay 1h
        \n"
    );
    std::fs::write(folder.join(format!("{port}.conf")), config)?;
    Server::start(
        folder,
        "1",
        port,
        &format!("haproxy\n-db\n-f\n{port}.conf"),
        &[],
    )
}
