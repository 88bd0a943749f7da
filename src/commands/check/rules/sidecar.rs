//! Whether our sidecar is in the path of a webhook's calls, and has its certificate.

use k8s_openapi::api::core::v1::{Pod, ServicePort};
use serde::Serialize;

use crate::cluster::{HasMetadata, ports};
use crate::commands::check::evidence::{
    Evidence, SidecarReadiness, has_ended, sidecar_container, sidecar_passes_readyz, sidecar_port,
    why_sidecar_is_stopped,
};
use crate::commands::check::finding::{Finding, Findings, Severity};
use crate::commands::check::fix::Fix;
use crate::output::NotChecked;
use crate::pods::PodFields;
use crate::pods::spec::CONTAINER;
use crate::record::finding_code::Fault;
use crate::util::text::{counted, some_of};
use crate::webhooks::Registration;
use crate::webhooks::handshake::REPLICAS_TRIED;

/// The state of the sidecars in one webhook's pods. `None` stands for what could not be seen.
#[derive(Serialize)]
pub struct SidecarSummary {
    pub pods: usize,
    pub injected: usize,
    pub in_path: Option<bool>,
    pub has_certificate: Option<bool>,
}

/// The running pods of one webhook.
struct WebhookPods<'a> {
    evidence: &'a Evidence,
    webhook: &'a Registration,
    service_port: &'a ServicePort,
    with_sidecar: Vec<&'a Pod>,
    without_sidecar: Vec<&'a Pod>,
}

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    inspect(evidence, webhook)
        .map(|(_, findings)| findings)
        .unwrap_or_default()
}

/// `None` if the webhook has no pods that could be read.
pub fn summary(evidence: &Evidence, webhook: &Registration) -> Option<SidecarSummary> {
    inspect(evidence, webhook).map(|(summary, _)| summary)
}

fn inspect(evidence: &Evidence, webhook: &Registration) -> Option<(SidecarSummary, Findings)> {
    let service_port = evidence.service_port(webhook)?;
    // After `inject --stage service`, a replica with no sidecar lacks the target port.
    let targets_sidecar = ports::target_name(service_port) == Some(CONTAINER);
    let is_replica = |pod: &&Pod| {
        !has_ended(pod) && (targets_sidecar || pod.port_behind(service_port).is_some())
    };
    let replicas = evidence.pods_if_read(webhook)?.iter().filter(is_replica);
    let (with_sidecar, without_sidecar) =
        replicas.partition(|pod| sidecar_container(pod).is_some());
    let pods = WebhookPods {
        evidence,
        webhook,
        service_port,
        with_sidecar,
        without_sidecar,
    };
    let mut summary = SidecarSummary {
        pods: pods.count(),
        injected: pods.with_sidecar.len(),
        in_path: Some(false),
        has_certificate: None,
    };
    let mut findings = Findings::default();
    if summary.injected > 0 {
        summary.has_certificate = pods.have_certificate(&mut findings);
        summary.in_path = pods.are_in_path(&mut findings);
    }
    Some((summary, findings))
}

fn sidecar_listens_on(pod: &Pod, port: u16) -> bool {
    if let Some(listening) = sidecar_port(pod, "--listen") {
        return listening == port;
    }
    let sidecar = sidecar_container(pod).into_iter();
    let mut declared = sidecar.flat_map(|sidecar| sidecar.ports.iter().flatten());
    declared.any(|declared| declared.container_port == i32::from(port))
}

fn names(pods: &[&Pod]) -> String {
    let names: Vec<_> = pods.iter().map(|pod| pod.name()).collect();
    some_of(&names, 3)
}

impl WebhookPods<'_> {
    fn count(&self) -> usize {
        self.with_sidecar.len() + self.without_sidecar.len()
    }

    /// Each ready endpoint that is a pod, with its port.
    fn called_ports(&self) -> impl Iterator<Item = (&Pod, u16)> {
        let endpoints = self.evidence.endpoints(self.webhook).into_iter().flatten();
        endpoints.filter_map(|endpoint| Some((endpoint.pod?, endpoint.port)))
    }

    fn are_in_path(&self, findings: &mut Findings) -> Option<bool> {
        let service = self.evidence.service(self.webhook)?.title();
        let gaps = self.gaps_in_path(&service);
        if !gaps.is_empty() {
            findings.found.extend(gaps);
            return Some(false);
        }
        match self.evidence.endpoints(self.webhook) {
            // `no_endpoints` says why.
            Some(endpoints) if endpoints.is_empty() => Some(false),
            Some(endpoints) if endpoints.iter().all(|endpoint| endpoint.pod.is_some()) => {
                self.see_calls(findings)
            }
            _ => {
                findings.skip(NotChecked::new(
                    format!("whether {service} leads to the sidecar"),
                    "its endpoints could not be read, or are not all its pods",
                ));
                None
            }
        }
    }

    /// Whether calls are seen to pass. A Service that leads to the sidecars does not show it: the
    /// apiserver's open connections may go round them, and a firewall may drop its new ones.
    fn see_calls(&self, findings: &mut Findings) -> Option<bool> {
        let traffic = &self.evidence.sidecar_traffic;
        let logs: Vec<_> = self
            .with_sidecar
            .iter()
            .map(|pod| traffic.has_recent_review.get(&pod.title()))
            .collect();
        if logs.iter().any(|log| matches!(log, Some(Ok(true)))) {
            return Some(true);
        }
        let what = format!("whether calls to {} pass the sidecar", self.webhook.name);
        let calls = traffic
            .counted
            .as_ref()
            .map_or(0, |window| window.total([self.webhook]).calls);
        if let Some(error) = logs.iter().find_map(|log| (*log)?.as_ref().err()) {
            findings.skip(NotChecked::new(what, &error.message));
        } else if calls == 0 || logs.iter().any(Option::is_none) {
            let reason = "it has recorded no call in the last 5 minutes; --probe sends one";
            findings.skip(NotChecked::new(what, reason));
        } else {
            let message = format!(
                "the apiserver counted {} during this check, and no sidecar saw any",
                counted(calls, "call")
            );
            let fix = Fix::MoveConnectionsToSidecar;
            findings.push(Finding::warning(
                Fault::SidecarNotInPath,
                self.webhook,
                message,
                fix,
            ));
            return Some(false);
        }
        None
    }

    /// The ways in which calls to `service` pass no sidecar.
    fn gaps_in_path(&self, service: &str) -> Vec<Finding> {
        let gap =
            |message, fix| Finding::warning(Fault::SidecarNotInPath, self.webhook, message, fix);
        let mut gaps = Vec::new();
        if !self.without_sidecar.is_empty() {
            let message = format!(
                "the sidecar is missing from {} of {}: {}",
                self.without_sidecar.len(),
                counted(self.count(), "pod"),
                names(&self.without_sidecar)
            );
            gaps.push(gap(message, Fix::AwaitRollout));
        }
        let injected = || self.with_sidecar.iter().copied();
        if let Some((pod, reason)) =
            injected().find_map(|pod| Some((pod, why_sidecar_is_stopped(pod)?)))
        {
            let message = format!(
                "the sidecar of pod {} is not running ({reason})",
                pod.name()
            );
            gaps.push(gap(message, Fix::DescribeSidecarPod));
        }
        let target_ports =
            injected().filter_map(|pod| Some((pod, pod.port_behind(self.service_port)?)));
        let goes_round = |(pod, port): &(&Pod, u16)| {
            sidecar_container(pod).is_some() && !sidecar_listens_on(pod, *port)
        };
        if let Some((pod, port)) = target_ports.chain(self.called_ports()).find(goes_round) {
            let message = format!(
                "{service} leads to the port {port} of pod {}, so calls go round its sidecar",
                pod.name()
            );
            gaps.push(gap(message, Fix::SwitchServiceToSidecar));
        }
        gaps
    }

    fn have_certificate(&self, findings: &mut Findings) -> Option<bool> {
        let mut waiting = Vec::new();
        let mut missing = "";
        // One entry stands for all, since a DaemonSet may have thousands.
        let mut first_unseen = None;
        for pod in self
            .with_sidecar
            .iter()
            .filter(|pod| !sidecar_passes_readyz(pod))
        {
            let what = format!("the sidecar's certificate in {}", pod.title());
            let unseen = match self.evidence.sidecar_readiness.get(&pod.title()) {
                Some(SidecarReadiness::Ready) => continue,
                Some(SidecarReadiness::NoCertificate(why)) => {
                    waiting.push(*pod);
                    missing = why;
                    continue;
                }
                Some(SidecarReadiness::OtherwiseUnready(body)) => {
                    NotChecked::new(what, format!("its /readyz says: {body}"))
                }
                Some(SidecarReadiness::Unanswered(error)) if error.code == Some(403) => {
                    NotChecked::refused(what, &error.message)
                }
                Some(SidecarReadiness::Unanswered(error)) => NotChecked::new(what, &error.message),
                None => {
                    let reason = format!(
                        "it is not running, has no --admin-listen, or is past the first \
                         {REPLICAS_TRIED}"
                    );
                    NotChecked::new(what, reason)
                }
            };
            first_unseen.get_or_insert(unseen);
        }
        let were_all_seen = first_unseen.is_none();
        findings.not_checked.extend(first_unseen);
        if !waiting.is_empty() {
            findings.push(self.no_certificate(&waiting, missing));
            return Some(false);
        }
        if were_all_seen { Some(true) } else { None }
    }

    fn no_certificate(&self, waiting: &[&Pod], missing: &str) -> Finding {
        let is_called = |(pod, port)| waiting.contains(&pod) && sidecar_listens_on(pod, port);
        let fails_calls = self.evidence.is_down(self.webhook) || self.called_ports().any(is_called);
        let severity = if fails_calls {
            Severity::Error
        } else {
            Severity::Warning
        };
        let message = format!(
            "the sidecar has no certificate in {}: {missing}",
            names(waiting)
        );
        let fix = Fix::GiveSidecarCertificate;
        Finding::new(
            severity,
            Fault::SidecarNoCertificate,
            self.webhook,
            message,
            fix,
        )
    }
}
