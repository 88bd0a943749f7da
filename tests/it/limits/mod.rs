//! What docs/limits.md promises. Every proxy here has the sidecar's default memory limit.

mod bodies;
mod files;
mod inputs;
mod restarts;
mod slow_callers;
mod telemetry;
mod volume;

use rustix::process::{Resource, Rlimit, prlimit};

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
        ..rustix::process::getrlimit(resource)
    };
    prlimit(Some(proxy.process.pid()), resource, limit).unwrap();
}

fn dropped(proxy: &Proxy, what: &str) -> usize {
    let series = format!("webhook_tap_dropped_total{{what=\"{what}\"}} ");
    let page = proxy.admin("/metrics").text();
    let count = page.lines().find_map(|line| line.strip_prefix(&series));
    // A counter that has gone must not pass for one at zero.
    let count = count.unwrap_or_else(|| panic!("{series}is not in:\n{page}"));
    count.parse().unwrap()
}
