//! `webhook-tap inject`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use clap::builder::PossibleValue;

use super::flags::{ClusterFlags, OtlpFlags, ResourceFlags, default_image};
use crate::cluster::ObjectName;
use crate::commands::inject::{self, InjectOptions, InjectionStage, ManifestFormat, apply};
use crate::manifests::Manifests;
use crate::net::Origin;
use crate::output::{ResultFormat, confirm, print, print_notice};
use crate::pods::spec::OtlpExport;
use crate::record::KubeVersion;
use crate::util::units::parse_duration;
use crate::webhooks::WebhookSelector;
use crate::webhooks::serving_certificate::KeyHints;
use crate::webhooks::workload::{WorkloadName, WorkloadQuery};

#[derive(clap::Args)]
pub struct Args {
    /// A live webhook; with -f, the one in the manifests to start from
    webhook: Option<WebhookSelector>,
    /// Manifests in YAML or JSON: a file, a folder, or - for stdin; repeatable
    #[arg(long, short, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// Start from this Service, for a webhook that registers itself at run time
    #[arg(long, value_name = "NS/NAME")]
    service: Option<ObjectName>,
    /// The webhook's port on that Service [default: the only one, or 443]
    #[arg(long, value_name = "PORT", requires = "service")]
    service_port: Option<u16>,
    /// Start from this workload, for a webhook whose Service is not in the input
    #[arg(
        long,
        value_name = "KIND/NAME",
        requires = "webhook_port",
        conflicts_with = "service"
    )]
    workload: Option<WorkloadName>,
    /// The pod port on which that workload serves the webhook
    #[arg(long, value_name = "PORT", requires = "workload")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    webhook_port: Option<u16>,
    /// The namespace of --service or --workload, where neither it nor its manifest names one
    #[arg(long, short, value_name = "NS")]
    namespace: Option<String>,
    /// The sidecar's image [default: the one that `version` names]
    #[arg(long, value_name = "REF", env = "WEBHOOK_TAP_IMAGE")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// Take the sidecar out again
    #[arg(long)]
    remove: bool,
    /// Change the live cluster, wait for the rollout, prove that calls pass the sidecar, and go
    /// back if they do not
    #[arg(long, conflicts_with_all = ["filename", "post_render", "stage"])]
    apply: bool,
    /// Apply without asking
    #[arg(long, short, requires = "apply")]
    yes: bool,
    /// How long the rollout and the proof may take
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    #[arg(value_parser = parse_duration, requires = "apply")]
    wait: Duration,
    /// Go on even if a new pod that does not work would take the webhook down, as under Recreate
    #[arg(long)]
    allow_downtime: bool,
    /// Run as Helm's post-renderer, on the manifests from stdin; see also `helm-plugin`
    #[arg(long, conflicts_with_all = ["filename", "output"])]
    post_render: bool,
    /// The step of a change that needs two applies: a new port behind a numbered targetPort
    #[arg(long)]
    stage: Option<InjectionStage>,
    /// What to print. With --apply, json gives the result as JSON
    #[arg(long, short, value_name = "FORMAT", default_value = "yaml")]
    output: ManifestFormat,
    /// The cluster's version; from 1.33 a native sidecar is used [default: a live cluster's own]
    #[arg(long, value_name = "VERSION")]
    kube_version: Option<KubeVersion>,

    /// A new port for the sidecar, which you know that the control plane can reach [default: the
    /// webhook's own port]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Ports")]
    port: Option<u16>,
    /// The flag or variable that moves the webhook off its port, as in --move-listener=--port=9444
    /// [default: found in its manifest]
    #[arg(
        long,
        value_name = "ARG",
        allow_hyphen_values = true,
        conflicts_with = "port",
        help_heading = "Ports"
    )]
    move_listener: Option<String>,
    /// The port for health and metrics [default: 18081]
    #[arg(long, value_name = "PORT")]
    #[arg(value_parser = clap::value_parser!(u16).range(1024..))]
    #[arg(help_heading = "Ports")]
    admin_port: Option<u16>,

    /// The Secret with the webhook's key or its CA's, which the sidecar reads through the API
    #[arg(long, value_name = "[NS/]NAME", conflicts_with_all = ["tls_volume", "tls_keys"])]
    #[arg(help_heading = "The certificate")]
    tls_secret: Option<ObjectName>,
    /// The pod's volume that holds it [default: found by the certificate that the webhook serves]
    #[arg(long, value_name = "NAME", help_heading = "The certificate")]
    tls_volume: Option<String>,
    /// The only two files to read in that volume
    #[arg(long, value_name = "CERT,KEY", value_parser = two_names, help_heading = "The certificate")]
    tls_keys: Option<(String, String)>,

    /// A pull secret to add to the pod; repeatable
    #[arg(long, value_name = "NAME", help_heading = "The container")]
    pull_secret: Vec<String>,
    /// Its user; 0 leaves that to the image or to OpenShift [default: the webhook's, or 65532 if
    /// that is root]
    #[arg(long, value_name = "UID", help_heading = "The container")]
    run_as_user: Option<u32>,
    /// One more argument for `webhook-tap proxy`, as in --proxy-arg=--omit-messages; repeatable
    #[arg(
        long,
        value_name = "ARG",
        allow_hyphen_values = true,
        help_heading = "The container"
    )]
    proxy_arg: Vec<String>,
    #[command(flatten)]
    resources: ResourceFlags,
    #[command(flatten)]
    otlp: OtlpFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

impl ValueEnum for InjectionStage {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Pods, Self::Service, Self::All]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match self {
            Self::Pods => ("pods", "Change the pods, and leave the Service as it is"),
            Self::Service => (
                "service",
                "Change the Service too, once the pods have rolled out",
            ),
            Self::All => ("all", "Both at once, for a fresh install"),
        };
        Some(PossibleValue::new(name).help(help))
    }
}

impl ValueEnum for ManifestFormat {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Yaml, Self::Json, Self::Patch, Self::Resources]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        let (name, help) = match self {
            Self::Yaml => ("yaml", "The manifests, in the form that they came in"),
            Self::Json => ("json", "One JSON List"),
            Self::Patch => (
                "patch",
                "Strategic merge patches, for `patches:` in a kustomization",
            ),
            Self::Resources => (
                "resources",
                "Only the objects that are new, for `resources:` \
             beside those patches",
            ),
        };
        Some(PossibleValue::new(name).help(help))
    }
}

fn two_names(text: &str) -> Result<(String, String), String> {
    match text.split_once(',') {
        Some((certificate, key)) if !certificate.is_empty() && !key.is_empty() => {
            Ok((certificate.into(), key.into()))
        }
        _ => Err("give two names, as in tls.crt,tls.key".into()),
    }
}

impl Args {
    fn query(&self) -> WorkloadQuery {
        WorkloadQuery {
            webhook: self.webhook.clone(),
            service: self.service.clone(),
            service_port: self.service_port,
            workload: self.workload.clone().zip(self.webhook_port),
            namespace: self.namespace.clone(),
        }
    }

    fn options(&self) -> Result<InjectOptions> {
        let image = self.image.clone().or_else(default_image);
        let keeps_sidecar = self.post_render && self.stage == Some(InjectionStage::Service);
        match (&image, self.remove) {
            (None, false) => bail!(
                "the sidecar needs an image, and only a release build has a default one: give \
                 --image REF, or set WEBHOOK_TAP_IMAGE. scripts/build-image in the source makes \
                 one. To watch calls for a while with no image, use `attach`"
            ),
            (None, true) if keeps_sidecar => bail!(
                "--remove --stage service keeps the sidecar in the pods; give the flags that added \
                 it, with --image"
            ),
            _ => {}
        }
        let otlp = OtlpExport::from(self.otlp.clone());
        // A sidecar that cannot start would stall the rollout.
        if let Some(url) = otlp.endpoint.as_deref().filter(|url| !url.contains("$(")) {
            Origin::parse_url(url).map_err(|why| anyhow!("--otlp-endpoint: {why}"))?;
        }
        let files = self.tls_keys.clone().map(<[String; 2]>::from);
        Ok(InjectOptions {
            remove: self.remove,
            image: image.unwrap_or_default(),
            pull_secrets: self.pull_secret.clone(),
            stage: self.stage,
            kube_version: self.kube_version,
            port: self.port,
            admin_port: self.admin_port,
            move_listener: self.move_listener.clone(),
            allow_downtime: self.allow_downtime,
            key_hints: KeyHints {
                secret: self.tls_secret.clone(),
                volume: self.tls_volume.clone(),
                files: files.into_iter().flatten().collect(),
            },
            run_as_user: self.run_as_user,
            proxy_args: self.proxy_arg.clone(),
            otlp,
            resources: self.resources.clone().into(),
        })
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (query, options) = (args.query(), args.options()?);
    let manifests = if args.post_render {
        inject::post_render(&Manifests::read(&["-".into()])?, &query, &options)?
    } else if !args.filename.is_empty() {
        inject::edit_manifests(
            &Manifests::read(&args.filename)?,
            &query,
            &options,
            args.output,
        )?
    } else if args.webhook.is_none() && args.service.is_none() && args.workload.is_none() {
        bail!("give the manifests with -f FILE, or name a live WEBHOOK");
    } else if args.apply {
        return run_apply(args, query, options).await;
    } else {
        inject::edit_live_objects(&args.cluster.connect().await?, query, options, args.output)
            .await?
    };
    print(manifests).await?;
    Ok(ExitCode::SUCCESS)
}

async fn run_apply(args: Args, query: WorkloadQuery, options: InjectOptions) -> Result<ExitCode> {
    let format = match args.output {
        ManifestFormat::Yaml => ResultFormat::Text,
        ManifestFormat::Json => ResultFormat::Json,
        _ => bail!("--apply prints no manifests; leave -o out, or give -o json"),
    };
    let change = apply::prepare(args.cluster.connect().await?, query, options).await?;
    if !change.is_empty() {
        print_notice(&change.description());
        if !args.yes {
            confirm("Go on?").context("nothing was changed")?;
        }
    }
    let result = change.run(args.wait, &super::interruption()?).await?;
    format.emit(&result, |style| result.text(style)).await?;
    Ok(if result.is_success() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
