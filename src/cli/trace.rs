//! `webhook-tap trace`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use super::flags::ClusterFlags;
use crate::cluster::ObjectName;
use crate::commands::trace::{
    self, TargetObjects, TraceOptions, TracePlan, TraceTarget, html, text,
};
use crate::manifests::Manifests;
use crate::output::{ResultFormat, confirm, print_notice};
use crate::telemetry::Telemetry;
use crate::util::json_pointer::JsonPointer;

/// The flags of `trace`.
#[derive(clap::Args)]
pub struct Args {
    /// A live object: a workload's new pod, or another's update that changes nothing
    #[arg(
        value_name = "KIND/NAME",
        required_unless_present = "filename",
        conflicts_with = "filename"
    )]
    object: Option<String>,
    /// Trace these objects, each as a creation or as an update if it exists; - is stdin
    #[arg(long, short, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// The object's namespace, or that of objects that name none [default: the context's]
    #[arg(long, short, value_name = "NAME", value_parser = name)]
    namespace: Option<String>,
    /// Say only who set this field, such as /spec/containers/0/resources
    #[arg(long, value_name = "POINTER", value_parser = pointer)]
    field: Option<JsonPointer>,
    /// Also write the waterfall and the diffs as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Create the temporary objects without asking
    #[arg(long, short)]
    yes: bool,
    /// Show every step and every change, and fold nothing
    #[arg(long)]
    full: bool,
    /// Show the values of environment variables. The apiserver's log never gets them
    #[arg(long)]
    keep_env: bool,
    /// Keep the webhooks' words about a Secret. They may quote it
    #[arg(long)]
    keep_messages: bool,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    #[command(flatten)]
    cluster: ClusterFlags,
}

/// Parses the name of an object or a namespace.
pub(super) fn name(text: &str) -> Result<String, String> {
    match text.parse::<ObjectName>() {
        Ok(parsed) if parsed.namespace.is_empty() => Ok(parsed.name),
        _ => Err("a name has only lower-case letters, digits, dashes and dots".into()),
    }
}

fn pointer(text: &str) -> Result<JsonPointer, &'static str> {
    match text.trim().trim_end_matches('/').parse::<JsonPointer>() {
        Ok(pointer) if !pointer.is_empty() => Ok(pointer),
        _ => Err(
            "give a JSON Pointer, such as /spec/containers/0/resources; \
                  a / within a key is ~1",
        ),
    }
}

impl Args {
    fn target(&self) -> Result<TraceTarget> {
        let files = self.filename.iter().map(|path| path.display().to_string());
        Ok(TraceTarget {
            objects: self.objects()?,
            source: self
                .object
                .clone()
                .unwrap_or(files.collect::<Vec<_>>().join(", ")),
            namespace: self.namespace.clone(),
        })
    }

    fn objects(&self) -> Result<TargetObjects> {
        let Some(object) = &self.object else {
            let objects = Manifests::read(&self.filename)?.objects();
            if objects.is_empty() {
                bail!("-f holds no object; give a manifest");
            }
            return Ok(TargetObjects::Manifests(objects));
        };
        // Some kinds, such as ClusterRole, allow nearly any character in a name.
        let is_name = |name: &str| !name.is_empty() && !name.contains(['/', '%', '?', '#', ' ']);
        match object.split_once('/') {
            Some((kind, name)) if is_name(name) && !Path::new(object).is_file() => {
                Ok(TargetObjects::Live {
                    kind: kind.into(),
                    name: name.into(),
                })
            }
            _ => bail!("{object:?} is not KIND/NAME, such as deployment/web; a file goes after -f"),
        }
    }
}

pub async fn run(args: Args, telemetry: &Telemetry) -> Result<ExitCode> {
    if let Some(path) = &args.html {
        html::check_path(path)?;
    }
    let target = args.target()?;
    let cluster = args.cluster.connect().await?;
    let plan = TracePlan::read(&cluster, &target).await?;
    if let Some(description) = text::describe_plan(&plan) {
        print_notice(&description);
        if !args.yes {
            confirm("Go on?").context("nothing was created")?;
        }
    }
    let options = TraceOptions {
        field: args.field,
        keep_messages: args.keep_messages,
        keep_env: args.keep_env,
        is_full: args.full,
    };
    let mut result = trace::run(&cluster, plan, &options, &super::interruption()?).await?;
    trace::export_spans(&mut result, telemetry);
    // A full disk must not cost the printed result, nor a closed pipe the page.
    let written = args.html.map(|path| html::write(&path, &result));
    args.output
        .emit(&result, |style| text::render(&result, &options, style))
        .await?;
    written.transpose()?;
    if !result.has_failure() && !result.missing_namespaces.is_empty() {
        bail!(
            "objects were not traced, since their namespace does not exist yet; apply the Namespace first"
        );
    }
    Ok(ExitCode::from(u8::from(result.has_failure())))
}
