//! The command line: a file for each command, with its flags.

mod attach;
mod bench;
mod bypass;
mod check;
mod completion;
mod demo;
mod detach;
mod drill;
mod explain;
mod flags;
mod helm_plugin;
mod help;
mod inject;
mod janitor;
mod proxy;
mod proxy_tls;
mod replay;
mod report;
mod status;
mod tail;
mod test;
mod top;
mod trace;
mod version;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use self::flags::ClusterFlags;
use crate::output::print_error;
use crate::telemetry::Telemetry;

/// The exit code of a command that could not run. 1 is for one that ran and found a failure.
const COULD_NOT_RUN: u8 = 2;

/// Shows what happened to each Kubernetes admission call, and why
#[derive(Parser)]
#[command(name = "webhook-tap", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print API requests, connections and exports on stderr; -vv prints more
    #[arg(long, short, global = true, action = ArgAction::Count, display_order = 900)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Run the real proxy in front of a built-in unreliable webhook; needs nothing else
    Demo(demo::Args),
    /// Run the proxy, as a sidecar or on its own
    Proxy(Box<proxy::Args>),
    /// Add the sidecar to a webhook or take it out, in the cluster or in its manifests
    Inject(Box<inject::Args>),
    /// Install the plugin with which Helm 4 adds the sidecar on every upgrade
    HelmPlugin(helm_plugin::Args),
    /// Stream the records of sidecars already in place
    Tail(Box<tail::Args>),
    /// Redirect a live webhook through the proxy for a while, and stream its calls
    Attach(Box<attach::Args>),
    /// Undo a redirect, a bypass or a trace, from any machine
    Detach(detach::Args),
    /// List the redirects, bypasses and traces that are active
    Status(status::Args),
    /// Measure a webhook's latency under a steady load
    Bench(Box<bench::Args>),
    /// Send captured calls to another build, and list what it decides differently
    Replay(Box<replay::Args>),
    /// Hold a webhook to the apiserver's contract, with dry runs that provoke the usual bugs
    Test(Box<test::Args>),
    /// Run a command with just these webhooks' failurePolicy at Ignore
    Bypass(bypass::Args),
    /// Find the faults that stop calls from arriving; only reads
    Check(check::Args),
    /// Say whether the cluster comes back once webhooks' pods, or all pods and nodes, are lost; only reads
    Drill(drill::Args),
    /// Follow objects through every webhook and policy by dry runs, and show who changed or refused what
    Trace(Box<trace::Args>),
    /// Show every webhook's rate, latency and failures now, from the apiserver's metrics; only reads
    Top(top::Args),
    /// Read a pasted error, and say what may have caused it; needs no cluster
    Explain(explain::Args),
    /// Sum up call records, as text, JSON or one page of HTML
    Report(report::Args),
    /// Print the version, the target and the default image
    Version(version::Args),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Janitor(janitor::Args),
}

/// The whole command line, with kubectl's flags, the help and the proxy's environment variables.
fn whole_command() -> clap::Command {
    help::by_job(ClusterFlags::add_to(Cli::command()))
        .mut_subcommand("proxy", |proxy| proxy.mut_args(also_from_environment))
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    if let Some(code) = completion::answer_if_asked() {
        return code;
    }
    let command = whole_command();
    let command = if started_as("kubectl-webhook_tap") {
        command.bin_name("kubectl webhook-tap")
    } else {
        command
    };
    let matches = command.try_get_matches();
    let matches = matches.unwrap_or_else(|error| without_quoted_secrets(error).exit());
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    execute(cli.command, cli.verbose).unwrap_or_else(|error| {
        print_error(&error);
        ExitCode::from(COULD_NOT_RUN)
    })
}

/// A usage error quotes the argument, which may be a URL with a password or a token.
fn without_quoted_secrets(mut error: clap::Error) -> clap::Error {
    use clap::error::{ContextKind, ContextValue};
    for kind in [
        ContextKind::InvalidValue,
        ContextKind::InvalidArg,
        ContextKind::InvalidSubcommand,
    ] {
        if let Some(ContextValue::String(quoted)) = error.get(kind)
            && quoted.contains(':')
        {
            let shown = crate::redact::without_url_secrets(quoted);
            error.insert(kind, ContextValue::String(shown));
        }
    }
    error
}

/// Whether the binary was run under this file name, as through a link.
fn started_as(name: &str) -> bool {
    let program = std::env::args_os().next();
    program.is_some_and(|path| std::path::Path::new(&path).ends_with(name))
}

/// Starts the runtime and the telemetry, and runs the command in them.
fn execute(command: Command, verbose: u8) -> Result<ExitCode> {
    raise_open_file_limit();
    let _ = crate::tls::provider().as_ref().clone().install_default();
    let (serve_metrics, threads) = match &command {
        Command::Proxy(args) => (args.admin_listen.is_some(), usize::from(args.threads)),
        _ => (false, 1),
    };
    let runtime = match threads {
        1 => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?,
        _ => tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build()?,
    };
    // These export admission chains as spans, which those of their own work would bury.
    let own_spans = !matches!(command, Command::Trace(_) | Command::Report(_));
    let mut telemetry = Telemetry::start(serve_metrics, own_spans, verbose)?;
    let result = runtime.block_on(async {
        // A file that reaches `ulimit -f` must fail the write, and not end the process.
        let _ignored = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        match command {
            Command::Demo(args) => demo::run(args, &mut telemetry).await,
            Command::Proxy(args) => proxy::run(*args, &mut telemetry).await,
            Command::Inject(args) => inject::run(*args).await,
            Command::HelmPlugin(args) => helm_plugin::run(args),
            Command::Tail(args) => tail::run(*args).await,
            Command::Attach(args) => attach::run(*args, &mut telemetry).await,
            Command::Bench(args) => bench::run(*args).await,
            Command::Replay(args) => replay::run(*args).await,
            Command::Test(args) => test::run(*args).await,
            Command::Detach(args) => detach::run(args).await,
            Command::Status(args) => status::run(args).await,
            Command::Bypass(args) => bypass::run(args, &telemetry).await,
            Command::Check(args) => check::run(args).await,
            Command::Drill(args) => drill::run(args).await,
            Command::Trace(args) => trace::run(*args, &telemetry).await,
            Command::Top(args) => top::run(args).await,
            Command::Explain(args) => explain::run(args).await,
            Command::Report(args) => report::run(args, &telemetry).await,
            Command::Janitor(args) => janitor::run(args).await,
            Command::Version(args) => version::run(args).await,
            Command::Completions { shell } => completion::print_script(shell).await,
        }
    });
    // This drops the calls that are left, which emits their records. The timeout is for a name
    // lookup that is stuck.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    telemetry.finish();
    result
}

/// Lets a variable set the flag, such as `WEBHOOK_TAP_UPSTREAM_CA` for `--upstream-ca`. A blank
/// variable counts as unset.
fn also_from_environment(arg: Arg) -> Arg {
    let Some(flag) = arg.get_long() else {
        return arg;
    };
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

/// The objects of an optional `-f`. Files that hold none are a mistake.
fn objects_in(files: &[std::path::PathBuf]) -> Result<Vec<serde_json::Value>> {
    let objects = crate::manifests::Manifests::read(files)?.objects();
    anyhow::ensure!(
        !objects.is_empty() || files.is_empty(),
        "-f holds no object; give a manifest"
    );
    Ok(objects)
}

/// Starts listening for SIGINT and SIGTERM at once, and ends when one arrives.
fn interrupted() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// A token that SIGINT, SIGTERM or SIGHUP cancels. It is for commands that must undo their change
/// first, so a second signal does not end the process.
fn interruption() -> Result<CancellationToken> {
    let token = CancellationToken::new();
    let interrupted = interrupted()?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let trigger = token.clone();
    tokio::spawn(async move {
        tokio::select! {
            () = interrupted => trigger.cancel(),
            _ = hang_up.recv() => trigger.cancel(),
        }
    });
    Ok(token)
}

/// Raises the soft limit on open files to the hard one. Each call in flight takes two descriptors,
/// and the usual soft limit is 1024 or less.
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    // macOS reports no maximum, but refuses more than 10240.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum.or(limit.current.max(Some(10_240))),
            ..limit
        },
    );
}
