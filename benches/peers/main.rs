//! The proxy beside nginx and HAProxy, in one interleaved run. docs/contributing/performance.md gives the method.
//!
//! `cargo bench --bench peers -- [ROUNDS] [CASE…]` needs Linux, two cores, nginx, haproxy, h2load and taskset.

#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "a benchmark prints its figures, and stops at the first fault"
)]

mod fixtures;
mod load;
mod memory;
mod servers;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};

use fixtures::Reply;
use load::{CASES, LoadCase, RoundResult};
use servers::{BenchServers, Server};

/// The pause after each run. It is longer than the proxy batches records for, so that its deferred
/// work slows nobody else's round.
const SETTLE: Duration = Duration::from_millis(120);

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect();
    let rounds = arguments
        .iter()
        .find_map(|argument| argument.parse().ok())
        .unwrap_or(20);
    let named: Vec<&String> = arguments
        .iter()
        .filter(|argument| argument.parse::<usize>().is_err())
        .collect();
    let names = CASES.map(|case| case.name);
    ensure!(
        named.iter().all(|name| names.contains(&name.as_str())),
        "the cases are {}",
        names.join(", ")
    );

    let setup = BenchServers::start()?;
    let mut table = ResultTable::default();
    let idle = setup.tap.memory_mb("VmRSS")?;
    println!(
        "| Case | Measure | webhook-tap | nginx | HAProxy | Ratio | Bound |\n|---|---|---|---|---|---|---|"
    );
    let (mut calls, mut patched) = (0, 0);
    for case in CASES
        .iter()
        .filter(|case| named.is_empty() || named.iter().any(|name| *name == case.name))
    {
        compare(&setup, case, rounds, &mut table)?;
        let sent = (rounds + 1) * case.calls;
        calls += sent;
        patched += if case.reply == Reply::Allowed {
            0
        } else {
            sent
        };
    }
    table.memory("idle", idle, 16.0);
    table.memory("through the runs", setup.tap.memory_mb("VmHWM")?, 40.0);
    table.memory("heap after the runs", setup.tap.memory_mb("RssAnon")?, 22.0);
    table.memory(
        "500 calls in flight",
        memory::with_calls_in_flight(&setup, 500)?,
        64.0,
    );
    setup.check_nothing_was_dropped(calls, patched)?;
    println!(
        "\n{calls} calls were logged, counted and exported, with none dropped, and all {patched} patches were checked. \
         Bounds missed: {}.",
        table.missed
    );
    Ok(if table.missed == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn compare(
    setup: &BenchServers,
    case: &LoadCase,
    rounds: usize,
    table: &mut ResultTable,
) -> Result<()> {
    let servers: Vec<&Server> = [&setup.webhook, &setup.tap]
        .into_iter()
        .chain(&setup.nginx)
        .chain(&setup.haproxy)
        .collect();
    let mut results: Vec<Vec<RoundResult>> = servers.iter().map(|_| Vec::new()).collect();
    let mut order: Vec<usize> = (0..servers.len()).collect();
    for _ in 0..=rounds {
        fastrand::shuffle(&mut order);
        let before = servers
            .iter()
            .map(|server| server.cpu_us())
            .collect::<Result<Vec<_>>>()?;
        for &at in order
            .iter()
            .filter(|at| **at > 0 || case.compares_latency())
        {
            results[at].push(case.run(setup.folder(), servers[at].port)?);
            std::thread::sleep(SETTLE);
        }
        // Over the whole round, so that what a server does later, or while it idles, is counted.
        for ((server, rounds), before) in servers.iter().zip(&mut results).zip(before) {
            if let Some(round) = rounds.last_mut() {
                round.cpu = (server.cpu_us()? - before) / case.calls as f64;
            }
        }
    }
    // The first round only warms up.
    let series = |at: usize, value: &dyn Fn(usize, &RoundResult) -> f64| -> Vec<f64> {
        results[at]
            .iter()
            .enumerate()
            .skip(1)
            .map(|(index, round)| value(index, round))
            .collect()
    };
    let mut row = |measure, bound, value: &dyn Fn(usize, &RoundResult) -> f64| {
        let faster = |a: Vec<f64>, b: Vec<f64>| if median(&a) <= median(&b) { a } else { b };
        let [nginx, haproxy] = [2, 4].map(|at| faster(series(at, value), series(at + 1, value)));
        let ours = series(1, value);
        let figures = [&ours, &nginx, &haproxy].map(|values| median(values));
        let ratios: Vec<f64> = ours
            .iter()
            .zip(faster(nginx, haproxy))
            .map(|(ours, peer)| ours / peer)
            .collect();
        table.speed(case.name, measure, figures, median(&ratios), bound);
    };
    row("CPU a call", case.cpu_bound, &|_, round| round.cpu);
    if case.compares_latency() {
        // A case with no bound on its CPU varies too much for one on its latency.
        let bound = |ratio| case.cpu_bound.and(Some(ratio));
        // A stall in the direct round could make a difference negative.
        row("added p50", bound(1.4), &|index, round| {
            (round.p50 - results[0][index].p50).max(1.0)
        });
        row("added p99", bound(2.2), &|index, round| {
            (round.p99 - results[0][index].p99).max(1.0)
        });
    }
    Ok(())
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() / 2).copied().unwrap_or(f64::NAN)
}

/// The table that is being printed, and how many of its bounds were missed.
#[derive(Default)]
struct ResultTable {
    missed: usize,
}

impl ResultTable {
    fn speed(
        &mut self,
        case: &str,
        measure: &str,
        [ours, nginx, haproxy]: [f64; 3],
        ratio: f64,
        bound: Option<f64>,
    ) {
        let bound = bound
            .map(|bound| self.judge(ratio, bound))
            .unwrap_or_default();
        println!(
            "| {case} | {measure}, µs | {ours:.0} | {nginx:.0} | {haproxy:.0} | {ratio:.2} | {bound} |"
        );
    }

    fn memory(&mut self, case: &str, mb: f64, bound: f64) {
        println!(
            "| {case} | resident, MB | {mb:.1} | | | | {} |",
            self.judge(mb, bound)
        );
    }

    fn judge(&mut self, value: f64, bound: f64) -> String {
        let holds = value <= bound;
        self.missed += usize::from(!holds);
        format!("{bound}{}", if holds { "" } else { ", missed" })
    }
}
