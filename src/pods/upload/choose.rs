//! Which binaries this machine has, and which of them the nodes can run.

use std::path::Path;

use anyhow::{Context, Result, bail};
use futures_util::future::{join, join_all};
use k8s_openapi::List;
use k8s_openapi::api::core::v1::Node;

use super::binary::{Architecture, LinuxBinary};
use super::{ARCHITECTURE_LABEL, OS_LABEL};
use crate::cluster::{Cluster, HasMetadata};

const NAME: &str = "webhook-tap";

/// The binaries that some node can run. Where the nodes cannot be listed, or there are none yet,
/// that is all of them, and the scheduler has to find a node that fits.
pub async fn for_nodes(cluster: &Cluster, given: Option<&Path>) -> Result<Vec<LinuxBinary>> {
    let programs = available_binaries(given)?;
    let may_fit = async |program: &LinuxBinary| {
        let node = first_node(cluster, Some(program.architecture)).await;
        !matches!(node, Ok(None))
    };
    let each = join_all(programs.iter().map(may_fit));
    let (fits, any) = join(each, first_node(cluster, None)).await;
    let any = any.ok().flatten();
    let wanted = any
        .as_ref()
        .and_then(|node| node.labels().get(ARCHITECTURE_LABEL));

    let (fitting, unfit): (Vec<_>, Vec<_>) = programs
        .into_iter()
        .zip(fits)
        .partition(|(_, fits)| *fits || wanted.is_none());
    if fitting.is_empty() {
        let found: Vec<_> = unfit.iter().map(|(found, _)| found.to_string()).collect();
        bail!(no_fit(wanted.map(String::as_str), &found));
    }
    Ok(fitting.into_iter().map(|(program, _)| program).collect())
}

fn no_fit(wanted: Option<&str>, found: &[String]) -> String {
    let architecture = wanted.unwrap_or("ARCH");
    let found = found.join(" and ");
    let problem = match found.as_str() {
        "" => "the pods need a Linux binary, and there is none beside this one".into(),
        _ => format!("the nodes are linux/{architecture}, and cannot run {found}"),
    };
    format!(
        "{problem}. Nothing was changed. Give --binary FILE with a static Linux build, \
         such as a release's {NAME}-linux-{architecture}, or give --image REF"
    )
}

async fn first_node(cluster: &Cluster, of: Option<Architecture>) -> Result<Option<Node>> {
    let mut path = format!("/api/v1/nodes?limit=1&labelSelector={OS_LABEL}%3Dlinux");
    if let Some(architecture) = of {
        path += &format!(",{ARCHITECTURE_LABEL}%3D{}", architecture.label);
    }
    Ok(cluster.read::<List<Node>>(&path).await?.items.pop())
}

/// The binary that is given, or else the running one and those that a release ships beside it.
fn available_binaries(given: Option<&Path>) -> Result<Vec<LinuxBinary>> {
    if let Some(path) = given {
        let program = LinuxBinary::inspect(path, NAME).with_context(|| {
            let path = path.display();
            format!("--binary needs a Linux build of {NAME}, unpacked, and cannot use {path}")
        })?;
        return Ok(vec![program]);
    }
    let running = std::env::current_exe().and_then(|path| path.canonicalize());
    let running = running.context("cannot find the running binary; give --binary FILE")?;
    let mut programs = Vec::new();
    if cfg!(target_os = "linux") {
        programs.extend(usable(&running));
    }
    for architecture in Architecture::ALL {
        let is_it = |program: &LinuxBinary| program.architecture == architecture;
        let shipped = running.with_file_name(format!("{NAME}-linux-{}", architecture.label));
        if !programs.iter().any(is_it) && shipped.exists() {
            programs.extend(usable(&shipped).filter(is_it));
        }
    }
    Ok(programs)
}

fn usable(path: &Path) -> Option<LinuxBinary> {
    LinuxBinary::inspect(path, NAME)
        .inspect_err(|why| tracing::warn!("cannot upload {}: {why:#}", path.display()))
        .ok()
}
