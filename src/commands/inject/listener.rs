//! Which ports the sidecar and the webhook get, and the changes to the webhook's container.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::Options;
use super::undo::{Editor, Path};
use crate::util::json::Fields;
use crate::webhooks::workload::Workload;
use crate::webhooks::workload::containers;

/// The webhook's port keeps a name, so that a patch renames it rather than delete a field.
const UPSTREAM_PORT_NAME: &str = "tap-upstream";
const PLACEHOLDER: &str = "{port}";
const HANDLERS: [&str; 5] = [
    "readinessProbe",
    "livenessProbe",
    "startupProbe",
    "lifecycle/postStart",
    "lifecycle/preStop",
];

#[derive(Clone, Copy)]
pub struct Ports {
    pub sidecar: u16,
    pub webhook: u16,
    pub admin: u16,
}

pub fn choose_ports(target: &Workload, options: &Options) -> Result<Ports> {
    let declared = containers(target.pod())
        .flat_map(|container| container.list("/ports"))
        .filter_map(|port| port.port("/containerPort"));
    let mut taken: Vec<u16> = declared.chain([target.port]).collect();
    // A container may listen on a port that it does not declare, but its arguments often name it.
    let mentioned = target.pod().to_string();
    let reserved = [options.port, options.admin_port];
    let mut claim = |flag: &str, wanted: Option<u16>, first_choice: u16| {
        let is_free = |port: &u16| {
            !taken.contains(port)
                && !reserved.contains(&Some(*port))
                && !mentioned.contains(&port.to_string())
        };
        let port = wanted
            .or_else(|| (first_choice..u16::MAX).find(is_free))
            .context("no port is free")?;
        if taken.contains(&port) {
            bail!(
                "{flag} gives the port {port}, which the pods of {} already use; choose another, or see --move-listener",
                target.object.title()
            );
        }
        taken.push(port);
        Ok(port)
    };
    let (sidecar, webhook) = match &options.move_listener {
        None => (claim("--port", options.port, 18443)?, target.port),
        Some(argument) if argument.contains(PLACEHOLDER) => {
            (target.port, claim("--move-listener", None, 18443)?)
        }
        Some(argument) => {
            let port = argument
                .rsplit(|c: char| !c.is_ascii_digit())
                .next()
                .and_then(|digits| digits.parse().ok())
                .filter(|port| *port > 0);
            let port = port.context(
                "--move-listener must end in the webhook's new port or hold {port}, as in --move-listener=--port=9444",
            )?;
            (target.port, claim("--move-listener", Some(port), 0)?)
        }
    };
    if sidecar < 1024 {
        bail!(
            "the sidecar is not root, so it cannot listen on port {sidecar}; choose one above 1023 with --port"
        );
    }
    if options.move_listener.is_some() && target.words().any(|word| word == "-c") {
        bail!(
            "the webhook is started by a shell script, so --move-listener cannot add an argument to it; change the port there, and use --port"
        );
    }
    Ok(Ports {
        sidecar,
        webhook,
        admin: claim("--admin-port", options.admin_port, 18081)?,
    })
}

/// Probes keep testing the webhook itself, so they are pinned to its number.
pub fn make_room(
    workload: &mut Editor<'_>,
    target: &Workload,
    ports: Ports,
    takes_name: bool,
    argument: Option<&str>,
) {
    let container = Path::of_container(target);
    let declared = |port: u16| container.key("ports").item(json!({"containerPort": port}));
    if takes_name {
        workload.set(
            &declared(target.port).key("name"),
            UPSTREAM_PORT_NAME.into(),
        );
    }
    for handler in HANDLERS.iter().flat_map(|handler| {
        ["httpGet", "tcpSocket", "grpc"].map(|action| format!("{handler}/{action}/port"))
    }) {
        let port = target.container.at(&format!("/{handler}"));
        let by_name = takes_name && port.as_str() == target.port_name.as_deref();
        if by_name || (*port == target.port && ports.webhook != target.port) {
            workload.set(
                &container.key(&handler.replace('/', ".")),
                ports.webhook.into(),
            );
        }
    }
    let Some(argument) = argument else { return };
    // With hostNetwork the two must be equal, and the apiserver fills in the first.
    if target.pod()["hostNetwork"] == true
        && target
            .container
            .list("/ports")
            .iter()
            .any(|port| port["hostPort"] == target.port)
    {
        workload.set(&declared(target.port).key("hostPort"), ports.webhook.into());
    }
    workload.change(
        &declared(target.port).key("containerPort"),
        declared(ports.webhook).key("containerPort"),
        ports.webhook.into(),
    );
    move_listener(
        workload,
        target,
        &argument.replace(PLACEHOLDER, &ports.webhook.to_string()),
    );
}

/// Replaces the flag where the container has it, in either spelling, and otherwise adds it.
fn move_listener(workload: &mut Editor<'_>, target: &Workload, argument: &str) {
    let (flag, value) = argument.split_once(['=', ' ']).unwrap_or((argument, ""));
    let joined = if value.is_empty() {
        argument.to_owned()
    } else {
        format!("{flag}={value}")
    };
    for list in ["args", "command"] {
        let (words, path) = (
            target.container[list].list(""),
            Path::of_container(target).key(list),
        );
        for (index, word) in words.iter().enumerate().rev() {
            let (index, replacement) = match word.text("").strip_prefix(flag) {
                Some("") if index + 1 < words.len() => (index + 1, Value::from(value)),
                Some(rest) if rest.starts_with('=') => (index, joined.as_str().into()),
                _ => continue,
            };
            return workload.change(
                &path.index(index),
                path.item(replacement.clone()),
                replacement,
            );
        }
    }
    workload.append(
        &Path::of_container(target).key("args"),
        joined.as_str().into(),
        joined.into(),
    );
}
