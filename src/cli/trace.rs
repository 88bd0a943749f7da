//! `webhook-tap trace`

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};

use super::flags::ClusterFlags;
use crate::cluster::ObjectName;
use crate::commands::trace::text::waterfall;
use crate::commands::trace::{self, Options, Plan, Target, Trace};
use crate::commands::trace::{html, spans};
use crate::manifests::Manifests;
use crate::output::stdout::Document;
use crate::telemetry::{Telemetry, style_of};
use crate::util::text::{printable, printable_json};

#[derive(clap::Args)]
pub struct Args {
    /// A live workload, whose pod is traced: deployment/web
    #[arg(
        value_name = "KIND/NAME",
        required_unless_present = "filename",
        conflicts_with = "filename"
    )]
    workload: Option<String>,
    /// Trace these objects, each as a creation or as an update if it exists; - is stdin
    #[arg(long, short, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// The workload's namespace, or that of objects that name none [default: the context's]
    #[arg(long, short, value_name = "NAME", value_parser = name)]
    namespace: Option<String>,
    /// Say who set this field, such as /spec/containers/0/resources
    #[arg(long, value_name = "POINTER", value_parser = pointer)]
    field: Option<String>,
    /// Also write the waterfall and the diffs as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Create the temporary objects without asking
    #[arg(long, short)]
    yes: bool,
    /// Keep the webhooks' words about a Secret. They may quote it
    #[arg(long)]
    keep_messages: bool,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub(super) fn name(text: &str) -> Result<String, String> {
    match text.parse::<ObjectName>() {
        Ok(parsed) if parsed.namespace.is_empty() => Ok(parsed.name),
        _ => Err("a name has only lower-case letters, digits, dashes and dots".into()),
    }
}

fn pointer(text: &str) -> Result<String, String> {
    match text.trim().trim_end_matches('/') {
        pointer if pointer.starts_with('/') => Ok(pointer.into()),
        _ => Err(
            "give a JSON Pointer, such as /spec/containers/0/resources; a / within a key is ~1"
                .into(),
        ),
    }
}

impl Args {
    fn target(&self) -> Result<Target> {
        let Some(workload) = &self.workload else {
            let objects = Manifests::read(&self.filename)?.objects();
            if objects.is_empty() {
                bail!("-f holds no object; give a manifest");
            }
            return Ok(Target::Manifests(objects));
        };
        let parts = workload
            .split_once('/')
            .filter(|_| !std::path::Path::new(workload).is_file());
        let (kind, name) = (parts.and_then(|(kind, text)| Some((kind.into(), name(text).ok()?))))
            .with_context(|| {
            format!("{workload:?} is not KIND/NAME, such as deployment/web; a file goes after -f")
        })?;
        Ok(Target::Workload { kind, name })
    }
}

/// Asks on the terminal itself, since stdin may hold the manifest.
fn confirm() -> Result<()> {
    let is_attended = std::io::stdin().is_terminal() || std::io::stderr().is_terminal();
    let terminal = std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/tty");
    let mut terminal = (terminal.ok().filter(|_| is_attended))
        .context("there is no terminal to ask on, so nothing was created; pass --yes")?;
    write!(terminal, "Go on? [y/N] ")?;
    let mut answer = String::new();
    std::io::BufRead::read_line(&mut std::io::BufReader::new(terminal), &mut answer)?;
    if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        bail!("nothing was created");
    }
    Ok(())
}

/// `trace_ids` has one for each object, or none.
fn document(found: &Trace, trace_ids: &[String], output: Document) -> Result<String> {
    Ok(match output {
        Document::Json => {
            let mut json = serde_json::to_value(found)?;
            for (index, id) in trace_ids.iter().enumerate() {
                json["objects"][index]["trace_id"] = id.as_str().into();
            }
            format!("{}\n", printable_json(&format!("{json:#}")))
        }
        Document::Text => {
            let mut text = waterfall(found, style_of(&std::io::stdout()));
            for (object, id) in found.objects.iter().zip(trace_ids) {
                text += &format!("trace ID {id}: {}\n", printable(&object.title()));
            }
            text
        }
    })
}

pub async fn run(args: Args, telemetry: &Telemetry) -> Result<ExitCode> {
    if let Some(path) = &args.html {
        html::FILE
            .check_with_folder(path)
            .with_context(|| html::flag(path))?;
    }
    let target = args.target()?;
    let cluster = args.cluster.connect().await?;
    let plan = Plan::read(&cluster, target, args.namespace.as_deref()).await?;
    if let Some(description) = plan.description() {
        let mut stderr = std::io::stderr();
        let description = style_of(&stderr).fit(description);
        writeln!(stderr, "{description}\n")?;
        if !args.yes {
            confirm()?;
        }
    }
    let options = Options {
        field: args.field,
        keep_messages: args.keep_messages,
    };
    let start = SystemTime::now();
    let found = trace::run(&cluster, &plan, &options, &super::interruption()?).await?;
    let chains = found.objects.iter().map(spans::of_chain);
    let trace_ids: Vec<_> = chains
        .filter_map(|(root, steps)| telemetry.export(start, root, steps))
        .collect();
    // A full disk must not cost the printed result, nor a closed pipe the page.
    let written = (args.html.as_ref()).map(|path| html::write(path, &found, &trace_ids));
    args.output
        .print(document(&found, &trace_ids, args.output)?)
        .await?;
    written.transpose()?;
    Ok(ExitCode::from(u8::from(found.has_failure())))
}
