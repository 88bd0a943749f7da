//! A plan in words, for the user to read before anything changes.

use super::objects::other_ports;
use super::options::Via;
use super::plan::Plan;
use crate::cluster::suggest;
use crate::pods::upload::POD_WAIT;
use crate::session::watch::places;
use crate::util::text::counted;
use crate::webhooks::Registration;

fn names(webhooks: &[Registration]) -> String {
    webhooks
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}

impl Plan {
    fn switch_steps(&self) -> Vec<String> {
        let routed = names(&self.way.routed);
        let service = self.undo.service.as_deref().unwrap_or_default();
        let step = match self.way.via {
            Via::ClientConfig => format!(
                "append our CA to caBundle, see that it stays, then point the clientConfig of {routed} at the proxy"
            ),
            Via::Copy => format!(
                "copy {routed} to a configuration of ours that points at the proxy, then skip the original with a matchCondition. For a moment at the start and the end, both may be called"
            ),
            Via::Port => format!(
                "add the port {} to Service {service}, with an EndpointSlice that leads to the proxy, which serves the webhook's own certificate; then set that port in the clientConfig of {routed}",
                self.front_port()
            ),
            Via::Service => format!(
                "point the selector of Service {service} at the proxy, which serves the webhook's own certificate and carries {routed}"
            ),
        };
        let mut steps = vec![step];
        if self.way.via != Via::Service {
            return steps;
        }
        let other_ports: Vec<_> = other_ports(self)
            .iter()
            .map(|(port, _)| port.port.to_string())
            .collect();
        if !other_ports.is_empty() {
            steps.push(format!(
                "pass the Service's other ports ({}) through unread; connections that are made to them meanwhile are cut at the end",
                other_ports.join(", ")
            ));
        }
        let by_path = if self.way.may_edit_path {
            "by a trailing slash on the path, or else "
        } else {
            ""
        };
        steps.push(format!(
            "move the apiserver's open connections, {by_path}by a few hundred dry runs that are given up in flight, which the webhook sees as aborted calls"
        ));
        steps
    }

    pub fn describe(&self) -> Vec<String> {
        let mut steps = vec![format!(
            "write the undo record {}, which owns all that is created",
            self.undo.record_name()
        )];
        match &self.options.local {
            Some(local) => steps.extend([
                format!("run the proxy in this process, where the apiserver finds it at {}", local.advertised),
                format!("run a janitor as a separate process. If this whole machine vanishes, nothing can restore: calls fail until someone runs `{}`", suggest("detach")),
            ]),
            None => {
                let patched: Vec<_> = places(&self.undo.changes).iter().map(ToString::to_string).collect();
                let token = match self.own_certificate.as_ref().filter(|own| own.can_be_watched) {
                    Some(own) => format!("a token that may read only the Secret {}", own.secret),
                    None => "no service account token".into(),
                };
                steps.extend([
                    format!("start {} in the namespace {}, on port {}, with {token}", counted(self.undo.proxies.len(), "proxy pod"), self.namespace, self.pod_port()),
                    format!(
                        "start a janitor pod there that may patch {} and the record, and nothing else. Anyone who can create pods in {} can borrow that right while it lasts",
                        patched.join(", "),
                        self.namespace,
                    ),
                ]);
            }
        }
        if let Some(upload) = &self.options.pods.placement.upload {
            steps.push(format!("for each of those pods, {}", upload.describe()));
            steps.push(format!(
                "wait until the janitor runs. If this whole machine vanishes before the upload, no traffic has moved and the pods end after {}, but the rest stays until someone runs `{}`. A janitor pod that is evicted loses its binary and is not replaced: it restores as it stops, and if it is given no time to, only this machine can",
                humantime::format_duration(POD_WAIT), suggest("detach")
            ));
        }
        steps.push("prove with dry runs that the apiserver reaches and trusts the proxy, and that the proxy does not break the webhook".into());
        steps.extend(self.switch_steps());
        steps.push(format!(
            "restore after {}, or sooner on Ctrl-C or any fault",
            humantime::format_duration(self.options.ttl)
        ));
        steps
    }
}
