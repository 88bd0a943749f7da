//! The command line: a file for each command, with its flags and its printing.

mod demo;
mod inject;
mod output;
mod proxy;
mod proxy_tls;
mod tail;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::telemetry::{Telemetry, style_of};
use crate::text::printable;

/// The command could not run. 1 is for one that ran and found a failure.
const COULD_NOT_RUN: u8 = 2;

/// Shows what happened to each Kubernetes admission call, and why
#[derive(Parser)]
#[command(name = "webhook-tap", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the real proxy in front of a built-in unreliable webhook; needs nothing else
    Demo(demo::Args),
    /// Run the proxy, as a sidecar or on its own
    Proxy(Box<proxy::Args>),
    /// Print manifests with the sidecar added or removed
    Inject(Box<inject::Args>),
    /// Stream the records of sidecars already in place
    Tail(Box<tail::Args>),
}

pub fn run() -> ExitCode {
    let command = Cli::command().mut_subcommand("proxy", |proxy| proxy.mut_args(also_from_environment));
    let cli = Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    execute(cli.command).unwrap_or_else(|error| {
        let mut stderr = std::io::stderr();
        let label = style_of(&stderr).paint(crate::record::table::RED, "error:");
        let lines: Vec<_> = format!("{error:#}").lines().map(|line| printable(line).into_owned()).collect();
        let _ = writeln!(stderr, "{label} {}", lines.join("\n"));
        ExitCode::from(COULD_NOT_RUN)
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    let _ = crate::tls::provider().as_ref().clone().install_default();
    let (serve_metrics, threads) = match &command {
        Command::Proxy(args) => (args.admin_listen.is_some(), usize::from(args.threads)),
        _ => (false, 1),
    };
    let runtime = match threads {
        1 => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        _ => tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?,
    };
    let mut telemetry = Telemetry::start(serve_metrics)?;
    let result = runtime.block_on(async {
        match command {
            Command::Demo(args) => demo::run(args, &mut telemetry).await,
            Command::Proxy(args) => proxy::run(*args, &mut telemetry).await,
            Command::Inject(args) => inject::run(*args).await,
            Command::Tail(args) => tail::run(*args).await,
        }
    });
    // Ends what is left, so that its records are made, without waiting for a stuck name lookup.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    telemetry.finish();
    result
}

/// `--upstream-ca` is also `WEBHOOK_TAP_UPSTREAM_CA`. A blank variable counts as unset.
fn also_from_environment(arg: Arg) -> Arg {
    let Some(flag) = arg.get_long() else { return arg };
    let name = format!("WEBHOOK_TAP_{}", flag.to_uppercase().replace('-', "_"));
    if std::env::var(&name).is_ok_and(|value| value.trim().is_empty()) {
        return arg;
    }
    let arg = arg.env(name).hide_env_values(true);
    match arg.get_action() {
        ArgAction::SetTrue => arg.value_parser(clap::builder::BoolishValueParser::new()),
        ArgAction::Append => arg.value_delimiter('\n'),
        _ => arg,
    }
}

/// Starts listening for SIGINT and SIGTERM at once, and ends when one arrives.
fn interrupted() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
