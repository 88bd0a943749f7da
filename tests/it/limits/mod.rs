//! What docs/reference/limits.md promises. Every proxy here has the sidecar's default memory limit.

mod bodies;
mod files;
mod http2;
mod inputs;
mod memory;
mod neighbours;
mod passthrough;
mod redaction;
mod restarts;
mod slow_callers;
mod telemetry;
mod volume;

use rustix::process::{Resource, Rlimit, getrlimit, prlimit, setrlimit};

use crate::support::proxy::{Builder, Proxy};

const MEMORY: u64 = 256 << 20;

fn capped(builder: Builder) -> Proxy {
    cap(builder.start())
}

/// Stricter than a container's limit, since memory counts before it is touched. Past it the process aborts.
fn cap(proxy: Proxy) -> Proxy {
    set_limit(&proxy, Resource::Data, Some(MEMORY));
    proxy
}

fn set_limit(proxy: &Proxy, resource: Resource, current: Option<u64>) {
    let limit = Rlimit {
        current,
        ..getrlimit(resource)
    };
    prlimit(Some(proxy.process.pid()), resource, limit).unwrap();
}

fn raise_open_file_limit() {
    let ours = getrlimit(Resource::Nofile);
    let current = ours.maximum;
    setrlimit(Resource::Nofile, Rlimit { current, ..ours }).unwrap();
}

/// A field of `/proc/PID/status`.
fn kibibytes(proxy: &Proxy, field: &str) -> u64 {
    let path = format!("/proc/{}/status", proxy.process.pid().as_raw_nonzero());
    let status = std::fs::read_to_string(path).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn review_of_size(bytes: usize) -> Vec<u8> {
    crate::support::edited_sample("configmap-create", |request| {
        request["object"]["data"]["padding"] = "a".repeat(bytes).into();
    })
}

fn dropped(proxy: &Proxy, what: &str) -> usize {
    let series = format!("webhook_tap_dropped_total{{what=\"{what}\"}} ");
    let page = proxy.admin("/metrics").text();
    let count = page.lines().find_map(|line| line.strip_prefix(&series));
    // A counter that has gone must not pass for one at zero.
    let count = count.unwrap_or_else(|| panic!("{series}is not in:\n{page}"));
    count.parse().unwrap()
}
