//! `webhook-tap attach`

use std::path::PathBuf;
use std::process::ExitCode;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde_json::json;
use tokio::sync::mpsc;

use super::flags::{
    CaptureFlags, ClusterFlags, FilterFlags, LiveViewFlags, OtlpFlags, PlacementFlags,
};
use crate::capture;
use crate::cluster::{Cluster, ObjectName};
use crate::commands::attach;
use crate::commands::attach::{Ending, Local, Options, Plan, PodOptions, Surroundings, Via};
use crate::net::listen::Address;
use crate::net::target::Target;
use crate::output::stdout::{Records, print};
use crate::record::Filter;
use crate::record::Record;
use crate::record::summary::Summary;
use crate::telemetry::{Format, Log, Telemetry};
use crate::util::sync::lock;
use crate::util::text::printable;
use crate::util::units::{parse_duration, parse_lifetime};
use crate::webhooks::Selector;

#[derive(clap::Args)]
pub struct Args {
    /// [mutating/|validating/][CONFIGURATION/]NAME, a configuration's name, or conversion/CRD
    webhook: Selector,
    /// Restore this long after the switch
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = parse_lifetime)]
    ttl: Duration,
    /// The way in [default: chosen by who owns the objects]
    #[arg(long)]
    via: Option<Via>,
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    live: LiveViewFlags,

    /// Run the proxy in this command, listening here, for an apiserver that can reach you
    #[arg(long, value_name = "HOST:PORT", help_heading = "On this machine")]
    local: Option<Address>,
    /// The name by which the apiserver knows this machine, such as host.docker.internal
    #[arg(
        long,
        value_name = "HOST[:PORT]",
        requires = "local",
        help_heading = "On this machine"
    )]
    advertise: Option<String>,
    /// Send the calls here, such as to a webhook in your debugger [default: the real webhook]
    #[arg(long, value_name = "URL", requires = "local", value_parser = super::proxy::parse_upstream, help_heading = "On this machine")]
    upstream: Option<Target>,

    /// Also append every record to this file, whatever the filters
    #[arg(long, value_name = "FILE", help_heading = "Records")]
    log: Option<PathBuf>,
    /// The records' format [default: table on a terminal, json otherwise]
    #[arg(long, short, value_name = "FORMAT", help_heading = "Records")]
    output: Option<Format>,
    /// After the apiserver gives up, wait this long to record what the answer would have been
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration, help_heading = "Records")]
    late_answer_grace: Duration,
    /// Leave the webhook's own messages, warnings and error text out of the records
    #[arg(long, help_heading = "Records")]
    omit_messages: bool,
    /// Keep the webhook's text for Secrets, tokens and unreadable reviews too. It may quote them
    #[arg(long, help_heading = "Records")]
    keep_messages: bool,

    #[command(flatten)]
    filter: FilterFlags,
    #[command(flatten)]
    capture: CaptureFlags,
    #[command(flatten)]
    pods: PodFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The pods")]
struct PodFlags {
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=20))]
    replicas: u8,
    /// Run the proxy on the node's network, for a control plane that cannot reach pod addresses
    #[arg(long)]
    host_network: bool,
    /// The proxy's port [default: the webhook's own pod port]
    #[arg(long)]
    port: Option<u16>,
    /// With --via port or service: the Secret with the webhook's certificate [default: found from its pods]
    #[arg(long, value_name = "NAME")]
    tls_secret: Option<ObjectName>,
    #[command(flatten)]
    placement: PlacementFlags,
    #[command(flatten)]
    otlp: OtlpFlags,
}

impl From<PodFlags> for PodOptions {
    fn from(flags: PodFlags) -> Self {
        Self {
            replicas: flags.replicas,
            host_network: flags.host_network,
            port: flags.port,
            tls_secret: flags.tls_secret,
            placement: flags.placement.into(),
            otlp: flags.otlp.into(),
        }
    }
}

impl ValueEnum for Via {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::ClientConfig, Self::Port, Self::Service, Self::Copy]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::ClientConfig => PossibleValue::new("client-config")
                .aliases(["config", "configuration", "clientConfig", "clientconfig"])
                .help("Edit the webhook's clientConfig, and append a CA of ours to its caBundle"),
            Self::Port => PossibleValue::new("port")
                .help("Add a port to the webhook's Service that leads to the proxy, and set it in clientConfig"),
            Self::Copy => PossibleValue::new("copy")
                .help("Skip the webhook with a matchCondition, and call the proxy from a copy of it"),
            Self::Service => PossibleValue::new("service")
                .help("Point the webhook's Service at the proxy, which serves the webhook's own certificate"),
        })
    }
}

fn advertised(given: Option<&str>, bound: std::net::SocketAddr) -> Result<Target> {
    let Some(name) = given else {
        if bound.ip().is_unspecified() {
            bail!(
                "--local listens on every address, so give --advertise with the one by which the apiserver reaches this machine"
            );
        }
        return Ok(Target {
            tls: true,
            host: bound.ip().to_string(),
            port: bound.port(),
        });
    };
    let has_port = name
        .rsplit_once(':')
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let url = if has_port {
        format!("https://{name}")
    } else {
        format!("https://{name}:{}", bound.port())
    };
    Target::parse_url(&url)
        .map(|(target, _)| target)
        .map_err(|_| anyhow!("--advertise {name}: give HOST or HOST:PORT"))
}

pub async fn run(args: Args, telemetry: &mut Telemetry) -> Result<ExitCode> {
    let (pods, capture_options) = (
        PodOptions::from(args.pods.clone()),
        capture::Options::from(args.capture),
    );

    let port = args
        .local
        .map(|address| address.reserve("--local"))
        .transpose()?;
    let advertised = port
        .as_ref()
        .map(|port| advertised(args.advertise.as_deref(), port.address()?))
        .transpose()?;
    if capture_options.file.is_some() && pods.host_network {
        bail!(
            "with --host-network, anything on the node could read the capture on its way out of the pod; leave one of them out"
        );
    }
    let mut options = Options {
        via: args.via,
        closed: Vec::new(),
        local: advertised.map(|advertised| Local {
            advertised,
            upstream: args.upstream,
        }),
        pods,
        ttl: args.ttl,
        late_answer_grace: args.late_answer_grace,
        text_policy: crate::record::TextPolicy::from_flags(args.keep_messages, args.omit_messages),
        capture: capture_options.clone(),
    };
    let cluster = args.cluster.connect().await?;
    if options.local.is_none() {
        options.pods.placement = args.pods.placement.resolve(&cluster).await?;
    }
    let mut plan = attach::prepare(&cluster, &args.webhook, &options).await?;
    if args.dry_run {
        return print_plan(&plan, &cluster, args.output).await;
    }

    let log = args
        .log
        .as_deref()
        .map(|path| telemetry.log(Log::append_to(path, Some(Format::Json))?))
        .transpose()?;
    let capture = telemetry.capture(&capture_options, None)?;
    let (sender, receiver) = mpsc::channel(8192);
    let summary = Arc::<Mutex<Summary>>::default();
    let interrupted = super::interruption()?;
    let screen = Screen {
        out: Records::new(args.output),
        filter: args.filter.into(),
        live: args.live.start()?,
        log,

        summary: summary.clone(),
    };
    // A task of its own, so that a stdout which nobody reads cannot hold up the way back.
    let showing = tokio::spawn(screen.show(receiver, interrupted.clone()));
    let mut listener = port.map(|port| port.listen()).transpose()?;
    let ending = loop {
        plan.describe()
            .iter()
            .for_each(|step| tracing::info!("plan: {step}"));
        plan.warnings
            .iter()
            .for_each(|warning| tracing::warn!("{warning}"));
        let around = Surroundings {
            cluster: &cluster,

            telemetry,
            listener: listener.take(),
            records: &sender,

            capture: capture.as_ref(),
            interrupted: &interrupted,
        };
        match attach::attach(&plan, around).await? {
            Ending::Closed(closed) if options.via.is_none() => {
                options.closed.push(closed);
                plan = attach::prepare(&cluster, &args.webhook, &options).await?;
            }
            ending => break ending,
        }
    };
    drop(sender);
    let _ = tokio::time::timeout(Duration::from_millis(500), showing).await;

    let (why, code) = match ending {
        Ending::Closed(closed) => bail!(
            "{}, so it did not attach; leave out --via, or try --via service",
            closed.reason
        ),
        Ending::Interrupted => ("interrupted".into(), ExitCode::SUCCESS),
        Ending::Expired => ("the TTL ran out".into(), ExitCode::SUCCESS),
        Ending::Detached => ("ended by `detach` or a janitor".into(), ExitCode::SUCCESS),
        Ending::Fault(why) => (why, ExitCode::FAILURE),
    };
    tracing::info!("detached: {why}");
    tracing::info!("summary: {}", lock(&summary).sentence());
    Ok(code)
}

async fn print_plan(plan: &Plan, cluster: &Cluster, format: Option<Format>) -> Result<ExitCode> {
    let (steps, undo) = (plan.describe(), plan.undo.by_hand(cluster));
    plan.warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    let text = match format {
        Some(Format::Json) => format!(
            "{:#}\n",
            json!({"steps": steps, "undo": undo, "warnings": plan.warnings})
        ),
        _ => {
            let steps: String = steps
                .iter()
                .zip(1..)
                .map(|(step, number)| format!("{number}. {}\n", printable(step)))
                .collect();
            let commands = undo
                .iter()
                .map(|command| format!("  {}\n", printable(command)));
            let text = format!(
                "{steps}\nTo undo by hand:\n{}",
                commands.collect::<String>()
            );
            crate::telemetry::style_of(&std::io::stdout()).fit(text)
        }
    };
    print(text).await.map(|_| ExitCode::SUCCESS)
}

struct Screen {
    out: Records,
    filter: Filter,
    live: crate::view::LiveView,
    log: Option<crate::telemetry::LogWriter>,

    summary: Arc<Mutex<Summary>>,
}

impl Screen {
    async fn show(
        mut self,
        mut records: mpsc::Receiver<Record>,
        interrupted: tokio_util::sync::CancellationToken,
    ) {
        let mut batch = Vec::new();
        while records.recv_many(&mut batch, 1024).await > 0 {
            for record in &batch {
                lock(&self.summary).add(record);
                self.log.iter_mut().for_each(|log| log.add(record));
            }
            self.log.iter_mut().for_each(|log| log.send());
            batch.retain(|record| self.filter.admits(record));
            self.live.show(&batch);
            if !self
                .out
                .print(&std::mem::take(&mut batch))
                .await
                .unwrap_or(false)
            {
                interrupted.cancel();
            }
        }
    }
}
