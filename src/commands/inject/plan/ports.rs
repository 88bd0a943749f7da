//! Which ports the sidecar and the webhook get.

use anyhow::{Context, Result, bail};

use super::listener::{self, ListenerMove, PLACEHOLDER};
use crate::commands::inject::InjectOptions;
use crate::util::json::Fields;
use crate::webhooks::workload::{WebhookWorkload, containers};

/// The first choices: for a webhook that is moved, for a sidecar that cannot keep the webhook's
/// port, and for the sidecar's health and metrics.
const MOVED_PORT: u16 = 19443;
const SPARE_PORT: u16 = 18443;
const ADMIN_PORT: u16 = 18081;

/// The ports of a pod that has the sidecar.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PodPorts {
    /// Where the apiserver's calls arrive.
    pub sidecar: u16,
    /// Where the sidecar forwards them.
    pub webhook: u16,
    /// The sidecar's health and metrics.
    pub admin: u16,
}

/// The ports, and how the webhook is moved if the sidecar keeps its port. `proven_port` is a spare
/// port that the apiserver was seen to reach.
pub fn choose<'a>(
    workload: &'a WebhookWorkload,
    options: &'a InjectOptions,
    proven_port: Option<u16>,
) -> Result<(PodPorts, Option<ListenerMove<'a>>)> {
    let mut used = UsedPorts::of(workload, options);
    let given = options.move_listener.as_deref();
    let (sidecar, webhook, listener_move) = match (options.port.or(proven_port), given) {
        (Some(port), _) => (used.claim("--port", port)?, workload.port, None),
        (None, given) => {
            let listener_move = listener::find_move(workload, given).map_err(|why| {
                anyhow::anyhow!(
                    "the sidecar cannot take over the port {} of {}: {why}. Name the flag or \
                     variable that moves the webhook, as in --move-listener=--port={PLACEHOLDER}, \
                     or give the sidecar a new port that you know the control plane can reach, \
                     with --port",
                    workload.port,
                    workload.object.title()
                )
            })?;
            let webhook = match given.filter(|given| !given.contains(PLACEHOLDER)) {
                Some(given) => used.claim("--move-listener", port_at_end(given)?)?,
                None => used.claim_free(MOVED_PORT)?,
            };
            (workload.port, webhook, Some(listener_move))
        }
    };
    if sidecar < 1024 && workload.uses_host_network() {
        bail!(
            "the sidecar is not root, so it cannot listen on port {sidecar} of the host's \
             network; choose one above 1023 with --port"
        );
    }
    let admin = match options.admin_port {
        Some(port) => used.claim("--admin-port", port)?,
        None => used.claim_free(ADMIN_PORT)?,
    };
    Ok((
        PodPorts {
            sidecar,
            webhook,
            admin,
        },
        listener_move,
    ))
}

/// The port that the sidecar would take if it cannot keep the webhook's.
pub fn spare_port(workload: &WebhookWorkload, options: &InjectOptions) -> Result<u16> {
    UsedPorts::of(workload, options).claim_free(SPARE_PORT)
}

fn port_at_end(setting: &str) -> Result<u16> {
    let digits = setting
        .rsplit(|letter: char| !letter.is_ascii_digit())
        .next();
    let port = digits.and_then(|digits| digits.parse().ok());
    port.filter(|port| *port > 0).context(
        "--move-listener must end in the webhook's new port or hold {port}, as in \
         --move-listener=--port=9444",
    )
}

/// The ports of a pod that are spoken for.
struct UsedPorts<'a> {
    workload: &'a WebhookWorkload,
    taken: Vec<u16>,
    /// The pod spec and the user's flags as text. A container may listen on a port that it does not
    /// declare, but its arguments often name it.
    mentioned: String,
}

impl<'a> UsedPorts<'a> {
    fn of(workload: &'a WebhookWorkload, options: &InjectOptions) -> Self {
        let declared = containers(workload.pod())
            .flat_map(|container| container.list("/ports"))
            .filter_map(|port| port.port("/containerPort"));
        Self {
            workload,
            taken: declared.chain([workload.port]).collect(),
            mentioned: format!("{} {:?}", workload.pod(), options.admin_port),
        }
    }

    fn claim(&mut self, flag: &str, port: u16) -> Result<u16> {
        if self.taken.contains(&port) {
            bail!(
                "{flag} gives the port {port}, which the pods of {} already use; choose another",
                self.workload.object.title()
            );
        }
        self.taken.push(port);
        Ok(port)
    }

    fn claim_free(&mut self, first_choice: u16) -> Result<u16> {
        let is_free =
            |port: &u16| !self.taken.contains(port) && !self.mentioned.contains(&port.to_string());
        let port = (first_choice..u16::MAX)
            .find(is_free)
            .context("no port is free")?;
        self.taken.push(port);
        Ok(port)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn chosen(arguments: &[&str], port: Option<u16>, proven: Option<u16>) -> Result<[u16; 3]> {
        let workload = WebhookWorkload::sample(json!({"args": arguments}));
        let options = InjectOptions {
            port,
            ..InjectOptions::default()
        };
        let (ports, _) = choose(&workload, &options, proven)?;
        Ok([ports.sidecar, ports.webhook, ports.admin])
    }

    #[test]
    fn the_sidecar_keeps_the_port_and_avoids_those_that_the_pod_mentions() {
        assert_eq!(
            chosen(&["--port=8443"], None, None).unwrap(),
            [8443, 19443, 18081]
        );
        let crowded = ["--port=8443", "--debug=:19443", "--pprof=18081"];
        assert_eq!(chosen(&crowded, None, None).unwrap(), [8443, 19444, 18082]);
    }

    #[test]
    fn a_new_port_must_be_named_or_proven() {
        let refusal = chosen(&[], None, None).unwrap_err().to_string();
        assert!(refusal.contains("--move-listener") && refusal.contains("with --port"));
        assert_eq!(
            chosen(&[], Some(10250), None).unwrap(),
            [10250, 8443, 18081]
        );
        assert_eq!(
            chosen(&[], None, Some(18443)).unwrap(),
            [18443, 8443, 18081]
        );
    }
}
