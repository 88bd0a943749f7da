//! `webhook-tap attach`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use super::flags::{
    CaptureFlags, ClusterFlags, FilterFlags, LiveViewFlags, OtlpFlags, PlacementFlags,
};
use crate::cluster::ObjectName;
use crate::commands::attach::{
    self, AttachEnd, AttachOptions, LocalProxyOptions, PlanDescription, ProxyPodOptions,
    RecordOutput, RedirectMethod,
};
use crate::net::Origin;
use crate::net::listen::ListenAddress;
use crate::output::{RecordFormat, RecordPrinter, ResultFormat};
use crate::record::TextPolicy;
use crate::telemetry::{LogDestination, Telemetry};
use crate::util::units::{parse_duration, parse_lifetime};
use crate::webhooks::WebhookSelector;

#[derive(clap::Args)]
pub struct Args {
    /// A webhook's name or a unique part of it, its configuration or its Service, or conversion/CRD
    webhook: WebhookSelector,
    /// Restore this long after the switch
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = parse_lifetime)]
    ttl: Duration,
    /// How calls are led to the proxy [default: chosen by who owns the objects]
    #[arg(long)]
    via: Option<RedirectMethod>,
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    live: LiveViewFlags,

    /// Run the proxy in this command, listening here, for an apiserver that can reach you
    #[arg(long, value_name = "HOST:PORT", help_heading = "On this machine")]
    local: Option<ListenAddress>,
    /// The name by which the apiserver knows this machine, such as host.docker.internal
    #[arg(
        long,
        value_name = "HOST[:PORT]",
        requires = "local",
        help_heading = "On this machine"
    )]
    advertise: Option<String>,
    /// Send the calls here, such as to a webhook in your debugger [default: the real webhook]
    #[arg(
        long,
        value_name = "URL",
        requires = "local",
        help_heading = "On this machine"
    )]
    #[arg(value_parser = super::proxy::parse_upstream)]
    upstream: Option<Origin>,

    /// Also append every record to this file, whatever the filters
    #[arg(long, value_name = "FILE", help_heading = "Records")]
    log: Option<PathBuf>,
    /// The records' format [default: table on a terminal, json otherwise]
    #[arg(long, short, value_name = "FORMAT", help_heading = "Records")]
    output: Option<RecordFormat>,
    /// After the apiserver gives up, wait this long to record what the answer would have been
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "5s",
        help_heading = "Records"
    )]
    #[arg(value_parser = parse_duration)]
    late_answer_grace: Duration,
    /// Leave the webhook's own messages, warnings and error text out of the records
    #[arg(long, help_heading = "Records")]
    omit_messages: bool,
    /// Keep the webhook's text about Secrets, and the values that it quotes of other objects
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

#[derive(clap::Args)]
#[command(next_help_heading = "The pods")]
struct PodFlags {
    #[arg(long, value_name = "COUNT", default_value = "1")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=20))]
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
    /// Where the janitor pod runs. Whoever may create pods there can use its rights [default: kube-system]
    #[arg(long, value_name = "NAMESPACE")]
    janitor_namespace: Option<String>,
    /// A label for the pods, such as one that a policy demands; repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    placement: PlacementFlags,
    #[command(flatten)]
    otlp: OtlpFlags,
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, _)) if key.starts_with("webhook-tap/") => {
            Err("that prefix is webhook-tap's own")
        }
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("give KEY=VALUE"),
    }
}

impl From<PodFlags> for ProxyPodOptions {
    fn from(flags: PodFlags) -> Self {
        Self {
            replicas: flags.replicas,
            host_network: flags.host_network,
            port: flags.port,
            tls_secret: flags.tls_secret,
            janitor_namespace: flags.janitor_namespace,
            labels: flags.label.into_iter().collect(),
            placement: flags.placement.into(),
            otlp: flags.otlp.into(),
        }
    }
}

impl ValueEnum for RedirectMethod {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::ClientConfig, Self::Port, Self::Service, Self::Copy]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match self {
            Self::ClientConfig => (
                "client-config",
                "Edit the webhook's clientConfig, and append a CA of ours to its caBundle",
            ),
            Self::Port => (
                "port",
                "Add a port to the webhook's Service that leads to the proxy, and set it in \
                 clientConfig",
            ),
            Self::Service => (
                "service",
                "Point the webhook's Service at the proxy, which serves the webhook's own \
                 certificate",
            ),
            Self::Copy => (
                "copy",
                "Skip the webhook with a matchCondition, and call the proxy from a copy of it",
            ),
        };
        Some(PossibleValue::new(name).help(help))
    }
}

pub async fn run(args: Args, telemetry: &mut Telemetry) -> Result<ExitCode> {
    let port = args
        .local
        .map(|address| address.reserve("--local"))
        .transpose()?;
    let local = match &port {
        Some(port) => Some(LocalProxyOptions::new(
            port.address()?,
            args.advertise.as_deref(),
            args.upstream,
        )?),
        None => None,
    };
    let mut options = AttachOptions {
        method: args.via,
        ruled_out: Vec::new(),
        local,
        pods: args.pods.into(),
        ttl: args.ttl,
        late_answer_grace: args.late_answer_grace,
        text_policy: TextPolicy::from_flags(args.keep_messages, args.omit_messages),
        capture: args.capture.into(),
    };
    options.validate()?;
    let cluster = args.cluster.connect().await?;
    if options.local.is_none() {
        options.pods.placement = options.pods.placement.prepare(&cluster).await?;
    }
    let plan = attach::prepare(&cluster, &args.webhook, &options).await?;
    if args.dry_run {
        return emit_plan(&PlanDescription::new(&plan, &cluster), args.output).await;
    }

    let log = match &args.log {
        Some(path) => {
            Some(telemetry.log(LogDestination::append_to(path, Some(RecordFormat::Json))?)?)
        }
        None => None,
    };
    let interrupted = super::interruption()?;
    let output = RecordOutput {
        log,
        filter: args.filter.into(),
        stdout: RecordPrinter::new(args.output),
        live_view: args.live.start()?,
    };
    let listener = port.map(|port| port.listen()).transpose()?;
    match attach::run(&cluster, plan, listener, output, telemetry, &interrupted).await? {
        AttachEnd::Fault(_) => Ok(ExitCode::FAILURE),
        AttachEnd::Interrupted | AttachEnd::Expired | AttachEnd::Detached => Ok(ExitCode::SUCCESS),
    }
}

/// Prints the plan as text, even into a pipe, unless JSON was asked for.
async fn emit_plan(plan: &PlanDescription, output: Option<RecordFormat>) -> Result<ExitCode> {
    for warning in &plan.warnings {
        tracing::warn!("{warning}");
    }
    let format = match output {
        Some(RecordFormat::Json) => ResultFormat::Json,
        _ => ResultFormat::Text,
    };
    format.emit(plan, |_| plan.text()).await?;
    Ok(ExitCode::SUCCESS)
}
