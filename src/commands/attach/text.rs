//! A plan in words, for the user to read before anything changes.

use std::fmt::Display;

use humantime::format_duration;
use serde::Serialize;

use super::network_policy;
use super::objects::other_ports;
use super::options::RedirectMethod;
use super::plan::AttachPlan;
use super::refusal::RedirectObstacle;
use crate::cluster::{Cluster, suggest};
use crate::pods::upload::UPLOAD_DEADLINE;
use crate::session::undo_record::targets;
use crate::util::text::{counted, printable};

/// The result of `attach --dry-run`.
#[derive(Serialize)]
pub struct PlanDescription {
    steps: Vec<String>,
    /// The kubectl commands that would undo it by hand.
    undo: Vec<String>,
    pub warnings: Vec<String>,
}

impl PlanDescription {
    pub fn new(plan: &AttachPlan, cluster: &Cluster) -> Self {
        Self {
            steps: plan.steps(),
            undo: plan.undo.kubectl_commands(cluster),
            warnings: plan.warnings.clone(),
        }
    }

    /// The steps and the commands. The warnings are for stderr.
    pub fn text(&self) -> String {
        let mut text = String::new();
        for (step, number) in self.steps.iter().zip(1..) {
            text += &format!("{number}. {}\n", printable(step));
        }
        text += "\nTo undo by hand:\n";
        for command in &self.undo {
            text += &format!("  {}\n", printable(command));
        }
        text
    }
}

/// The warning that `clientConfig` is not simply pointed at the proxy.
pub fn why_this_method(method: RedirectMethod, obstacle: &RedirectObstacle) -> String {
    let by = match method {
        RedirectMethod::ClientConfig => {
            return format!("going by clientConfig, as no other way is open, although {obstacle}");
        }
        RedirectMethod::Port => "a port of our own on the Service",
        RedirectMethod::Service => "the Service",
        RedirectMethod::Copy => "a copy of the webhook",
    };
    format!("going by {by}, since {obstacle}")
}

fn comma_separated(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}

impl AttachPlan {
    /// What will be done, in order, with a sentence or two for each step.
    pub(super) fn steps(&self) -> Vec<String> {
        let record = self.undo.record_name();
        let owned = if self.undo.copies.is_empty() {
            ""
        } else {
            " but the copy"
        };
        let mut steps = vec![format!(
            "write the undo record {record}, which owns all that is created{owned}"
        )];
        match &self.options.local {
            Some(local) => steps.extend([
                format!(
                    "run the proxy in this process, where the apiserver finds it at {}",
                    local.advertised
                ),
                format!(
                    "run a janitor as a separate process. If this whole machine vanishes, nothing \
                     can restore: calls fail until someone runs `{}`",
                    suggest("detach")
                ),
            ]),
            None => steps.extend(self.pod_steps()),
        }
        steps.push(
            "prove with dry runs that each apiserver reaches and trusts the proxy, and that the \
             proxy does not break the webhook"
                .into(),
        );
        steps.push(self.switch_step());
        if self.redirect.method == RedirectMethod::Service {
            steps.extend(self.repointed_service_steps());
        }
        let ttl = format_duration(self.options.ttl);
        steps.push(format!(
            "restore after {ttl}, or sooner on Ctrl-C or any fault"
        ));
        steps
    }

    fn pod_steps(&self) -> Vec<String> {
        let namespace = &self.namespace;
        let pods = counted(self.undo.proxies.len(), "proxy pod");
        let port = self.pod_port();
        let token = match self.watched_certificate() {
            Some(own) if own.is_ca => format!(
                "a token that may read only the Secret {}, with the key of the webhook's CA",
                own.secret
            ),
            Some(own) => format!("a token that may read only the Secret {}", own.secret),
            None => "no service account token".into(),
        };
        let janitors = self.janitor_namespace();
        let patched = comma_separated(targets(&self.undo.changes));
        let mut steps = vec![
            format!("start {pods} in the namespace {namespace}, on port {port}, with {token}"),
            format!(
                "start a janitor pod in {janitors} that may patch {patched} and the record, and \
                 nothing else. Anyone who can create pods in {janitors} can borrow that right \
                 while it lasts"
            ),
        ];
        if network_policy::ingress_rules(&self.state).is_some() {
            steps.push(
                "give the proxy a NetworkPolicy that admits only those whom the webhook's pods admit"
                    .into(),
            );
        }
        if let Some(upload) = &self.options.pods.placement.upload {
            steps.push(format!("for each of those pods, {}", upload.describe()));
            steps.push(format!(
                "wait until the janitor runs. If this whole machine vanishes before the upload, no \
                 traffic has moved and the pods end after {}, but the rest stays until someone \
                 runs `{}`. A janitor pod that is evicted loses its binary and is not replaced: it \
                 restores as it stops, and if it is given no time to, only this machine can",
                format_duration(UPLOAD_DEADLINE),
                suggest("detach")
            ));
        }
        steps
    }

    fn switch_step(&self) -> String {
        let routed = comma_separated(&self.redirect.routed);
        let service = self.undo.service.as_deref().unwrap_or_default();
        match self.redirect.method {
            RedirectMethod::ClientConfig => format!(
                "append our CA to caBundle, see that it stays, then point the clientConfig of \
                 {routed} at the proxy"
            ),
            RedirectMethod::Copy if !self.redirect.has_separate_copy => format!(
                "add an idle copy of {routed} that points at the proxy, see that its caBundle \
                 stays, then in one write put it in force and skip the original with a \
                 matchCondition"
            ),
            RedirectMethod::Copy => format!(
                "copy {routed} to a configuration of ours that points at the proxy, then skip the \
                 original with a matchCondition. For a moment at the start and the end, both may \
                 be called"
            ),
            RedirectMethod::Port => format!(
                "add the port {} to Service {service}, with an EndpointSlice that leads to the \
                 proxy, which serves the webhook's own certificate; then set that port in the \
                 clientConfig of {routed}",
                self.service_port()
            ),
            RedirectMethod::Service => format!(
                "point the selector of Service {service} at the proxy, which serves the webhook's \
                 own certificate and carries {routed}"
            ),
        }
    }

    fn repointed_service_steps(&self) -> Vec<String> {
        let mut steps = Vec::new();
        let other_ports = comma_separated(other_ports(self).iter().map(|(port, _)| port.port));
        if !other_ports.is_empty() {
            steps.push(format!(
                "pass the Service's other ports ({other_ports}) through unread; connections that \
                 are made to them meanwhile are cut at the end"
            ));
        }
        let by_path = if self.redirect.may_edit_path {
            "by a trailing slash on the path, or else "
        } else {
            ""
        };
        steps.push(format!(
            "move the apiserver's open connections, {by_path}by a few hundred dry runs that are \
             given up in flight, which the webhook sees as aborted calls"
        ));
        steps
    }
}
