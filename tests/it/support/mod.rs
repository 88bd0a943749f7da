pub mod apiserver;
pub mod balancer;
pub mod check;
pub mod collector;
pub mod control_plane;
pub mod http;
pub mod kubelet;
pub mod node;
pub mod pki;
pub mod process;
pub mod proxy;
pub mod registered_webhook;
pub mod relay;
pub mod terminal;
pub mod webhook;

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_webhook-tap");
pub const SERVICE: &str = "wh.default.svc";
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn sample(name: &str) -> Vec<u8> {
    std::fs::read(in_repository(&format!("tests/samples/reviews/{name}.json"))).unwrap()
}

pub fn edited_sample(name: &str, edit: impl FnOnce(&mut Value)) -> Vec<u8> {
    let mut review: Value = serde_json::from_slice(&sample(name)).unwrap();
    edit(&mut review["request"]);
    serde_json::to_vec(&review).unwrap()
}

pub fn poll<T>(patience: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(2));
    loop {
        match probe() {
            None if start.elapsed() < patience => std::thread::sleep(pause),
            found => return found,
        }
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    assert!(
        poll(PATIENCE, || condition().then_some(())).is_some(),
        "gave up waiting until {what}"
    );
}

pub fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// For programs that cannot pick a port themselves. Below the ephemeral range, so that no other
/// socket takes one by chance.
pub fn free_ports(count: u16) -> u16 {
    static USED: AtomicU16 = AtomicU16::new(0);
    loop {
        let first = 10_000
            + (std::process::id() % 400) as u16 * 50
            + USED.fetch_add(count, Ordering::Relaxed);
        if (first..first + count).all(|port| TcpListener::bind(loopback(port)).is_ok()) {
            return first;
        }
    }
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, parts: &[&str]) {
    for part in parts {
        assert!(
            text.as_ref().contains(part),
            "{part:?} is not in:\n{}",
            text.as_ref()
        );
    }
}

/// Runs `work` on every item with a few threads, and returns what went wrong.
pub fn problems_in<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<(), String> + Sync) -> String {
    let queue = std::sync::Mutex::new(items.iter());
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        let worker = || {
            std::iter::from_fn(next)
                .filter_map(|item| work(item).err())
                .map(|problem| problem + "\n")
                .collect::<String>()
        };
        let workers: Vec<_> = (0..8).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .collect()
    })
}
