//! `webhook-tap inject`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde_json::{Value, json};

use super::flags::{ClusterFlags, OtlpFlags, ResourceFlags, default_image};
use crate::cluster::{ObjectName, Version};
use crate::commands::inject::{self, Live, Options, Plan, Stage};
use crate::manifests::{Manifests, strategic_merge_patch};
use crate::pods::spec::Otlp;
use crate::util::json::Fields;
use crate::webhooks::Selector;
use crate::webhooks::serving_certificate::Hints;
use crate::webhooks::workload::{Scope, WorkloadName};
use crate::yaml::to_yaml;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Output {
    /// The manifests, in the form that they came in
    Yaml,
    /// One JSON List
    Json,
    /// Strategic merge patches, for `patches:` in a kustomization
    Patch,
    /// Only the objects that are new, for `resources:` beside those patches
    Resources,
}

#[derive(clap::Args)]
pub struct Args {
    /// A live webhook; with -f, the one in the manifests to start from
    webhook: Option<Selector>,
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
    #[arg(long, value_name = "PORT", requires = "workload", value_parser = clap::value_parser!(u16).range(1..))]
    webhook_port: Option<u16>,
    /// The namespace of --service or --workload, where neither it nor its manifest names one
    #[arg(long, short, value_name = "NS")]
    namespace: Option<String>,
    /// The sidecar's image [default: the one that `version` names]
    #[arg(long, value_name = "REF", env = "WEBHOOK_TAP_IMAGE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// Take the sidecar out again
    #[arg(long)]
    remove: bool,
    /// Run as Helm's post-renderer, on the manifests from stdin; see also `helm-plugin`
    #[arg(long, conflicts_with_all = ["filename", "output"])]
    post_render: bool,
    /// The step of a change that needs two applies
    #[arg(long)]
    stage: Option<Stage>,
    #[arg(long, short, value_name = "FORMAT", default_value = "yaml")]
    output: Output,
    /// The cluster's version; from 1.33 a native sidecar is used [default: a live cluster's own]
    #[arg(long, value_name = "VERSION")]
    kube_version: Option<Version>,

    /// The sidecar's port, which the control plane must be able to reach [default: 18443]
    #[arg(long, help_heading = "Ports")]
    port: Option<u16>,
    /// Keep the old port for the sidecar, and move the webhook with this argument of its own, as in --move-listener=--port=9444
    #[arg(
        long,
        value_name = "ARG",
        allow_hyphen_values = true,
        conflicts_with = "port",
        help_heading = "Ports"
    )]
    move_listener: Option<String>,
    /// The port for health and metrics [default: 18081]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1024..), help_heading = "Ports")]
    admin_port: Option<u16>,

    /// Read the certificate from this Secret through the API, with a Role for it alone
    #[arg(long, value_name = "[NS/]NAME", conflicts_with_all = ["tls_volume", "tls_keys"], help_heading = "The certificate")]
    tls_secret: Option<ObjectName>,
    /// The pod's volume that holds it [default: found from the webhook's arguments and mounts]
    #[arg(long, value_name = "NAME", help_heading = "The certificate")]
    tls_volume: Option<String>,
    /// The names of the two files in that volume
    #[arg(long, value_name = "CERT,KEY", value_parser = two_names, help_heading = "The certificate")]
    tls_keys: Option<(String, String)>,

    /// A pull secret to add to the pod; repeatable
    #[arg(long, value_name = "NAME", help_heading = "The container")]
    pull_secret: Vec<String>,
    /// Its user; 0 leaves that to the image or to OpenShift [default: the webhook's, or 65532 if that is root]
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

impl ValueEnum for Stage {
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

fn two_names(text: &str) -> Result<(String, String), String> {
    let pair = text
        .split_once(',')
        .filter(|(certificate, key)| !certificate.is_empty() && !key.is_empty());
    pair.map(|(certificate, key)| (certificate.into(), key.into()))
        .ok_or_else(|| "give two names, as in tls.crt,tls.key".into())
}

pub async fn run(mut args: Args) -> Result<ExitCode> {
    args.image = args.image.or_else(default_image);
    if args.image.is_none() && !args.remove {
        bail!(
            "the sidecar needs an image, and only a release build has a default one: give --image REF, or set WEBHOOK_TAP_IMAGE. scripts/build-image in the source makes one. To watch calls for a while with no image, use `attach`"
        );
    }
    if args.post_render {
        args.filename.push("-".into());
        if args.remove && args.stage == Some(Stage::Service) && args.image.is_none() {
            bail!(
                "--remove --stage service keeps the sidecar in the pods; give the flags that added it, with --image"
            );
        }
    }
    let otlp = Otlp::from(args.otlp);
    // A sidecar that cannot start would take the webhook's pods with it.
    if let Some(Err(why)) = otlp
        .endpoint
        .as_deref()
        .filter(|url| !url.contains("$("))
        .map(crate::net::target::Target::parse_url)
    {
        bail!("--otlp-endpoint: {why}");
    }
    let mut scope = Scope {
        webhook: args.webhook,
        service: args.service,
        service_port: args.service_port,
        workload: args.workload.zip(args.webhook_port),
        namespace: args.namespace,
    };
    let manifests = Manifests::read(&args.filename)?;
    let (mut given, mut kube_version, mut live) = (manifests.objects(), args.kube_version, None);
    let mut beyond_apply = Vec::new();
    if args.filename.is_empty() {
        if scope.webhook.is_none() && scope.service.is_none() && scope.workload.is_none() {
            bail!("give the manifests with -f FILE, or name a live WEBHOOK");
        }
        let cluster = live.insert(args.cluster.connect().await?);
        let not_checked;
        Live {
            objects: given,
            beyond_apply,
            not_checked,
        } = inject::read_live(cluster, &mut scope).await?;
        for reason in not_checked.iter().filter(|_| !args.remove) {
            tracing::warn!("not checked for rules that may block the sidecar: {reason}");
        }
        kube_version = kube_version.or(Some(cluster.version().await?));
        crate::tls::follow_apiserver(kube_version);
    }

    let options = Options {
        image: args.image.unwrap_or_default(),
        pull_secrets: args.pull_secret,
        stage: args.stage,
        kube_version,
        port: args.port,
        admin_port: args.admin_port,
        move_listener: args.move_listener,
        certificate: Hints {
            secret: args.tls_secret,
            volume: args.tls_volume,
            keys: args.tls_keys,
        },
        run_as_user: args.run_as_user,
        proxy_args: args.proxy_arg,
        otlp,
        resources: args.resources.into(),
    };
    let plan = if args.remove && args.post_render {
        inject::remove_from_chart(&given, &scope, options)?
    } else if args.remove {
        inject::remove(&given, &scope, args.stage)?
    } else {
        let mut plan = inject::inject(&given, &scope, &options)?;
        inject::require_fit(live.as_ref(), &mut plan).await?;
        plan
    };
    if let (Some(cluster), Some(Stage::Service)) = (&live, args.stage) {
        inject::require_rolled_out(cluster, &given, &plan).await?;
    }
    advise(&given, &plan, args.output);
    let is_restored = |place: &usize| {
        let new = &plan.objects[*place];
        args.remove && !new.is_null() && *new != given[*place]
    };
    for place in beyond_apply.into_iter().filter(is_restored) {
        tracing::warn!(
            "`kubectl apply` WILL NOT RESTORE {}, which was changed by other means, such as Helm or a server-side apply; \
             pipe this output to `kubectl replace -f -`",
            given[place].title()
        );
    }
    crate::output::stdout::print(render(
        &given,
        &plan,
        live.is_none().then_some(&manifests),
        args.output,
    ))
    .await?;
    Ok(ExitCode::SUCCESS)
}

fn advise(given: &[Value], plan: &Plan, output: Output) {
    for (place, new) in plan.objects.iter().enumerate() {
        match given.get(place) {
            Some(old) if old == new => {}
            Some(old) if new.is_null() => {
                tracing::warn!(
                    "applying does not delete {}; after the rollout, delete it with kubectl",
                    old.title()
                )
            }
            Some(old) => tracing::info!("changed {}", old.title()),
            None if new.is_null() => {}
            None if output == Output::Patch => tracing::warn!(
                "a patch cannot add {}; get it with -o resources, and list that under `resources:`",
                new.title()
            ),
            None => tracing::info!("added {}", new.title()),
        }
    }
    plan.warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
}

/// From a cluster, only the objects that the sidecar concerns are printed.
fn render(given: &[Value], plan: &Plan, manifests: Option<&Manifests>, output: Output) -> String {
    let is_shown = |(place, object): &(usize, &Value)| {
        !object.is_null() && (manifests.is_some() || plan.concerned.contains(place))
    };
    let shown = plan.objects.iter().enumerate().filter(is_shown);
    let documents: Vec<Value> = match (output, manifests) {
        (Output::Yaml, Some(manifests)) => return manifests.render(&plan.objects),
        (Output::Json, _) => {
            let mut list = json!({"apiVersion": "v1", "kind": "List"});
            list["items"] = shown.map(|(_, object)| object.clone()).collect();
            return format!("{list:#}\n");
        }
        (Output::Yaml, None) => shown.map(|(_, object)| object.clone()).collect(),
        (Output::Resources, _) => plan.objects[given.len()..].to_vec(),
        (Output::Patch, _) => shown
            .filter_map(|(place, new)| {
                given
                    .get(place)
                    .filter(|old| *old != new)
                    .map(|old| strategic_merge_patch(old, new))
            })
            .collect(),
    };
    documents
        .iter()
        .map(to_yaml)
        .collect::<Vec<_>>()
        .join("---\n")
}
