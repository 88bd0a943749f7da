//! A call that fails on its way, though the webhook answers when it is called directly.

use k8s_openapi::api::core::v1::Pod;

use crate::cluster::ports::list_holds;
use crate::cluster::{Object, suggest};
use crate::commands::check::foreign::whose;
use crate::commands::check::hops::{self, Hop};
use crate::commands::check::reach::Reach;
use crate::commands::check::report::{Finding, Severity};
use crate::commands::check::survey::Survey;
use crate::explain::{Diagnosis, diagnose};
use crate::pods::PodFields;
use crate::record::Cause;
use crate::record::finding_code::{Code, Fault};
use crate::webhooks::Registration;

/// Each mesh's container, and the annotation that takes ports out of its hands.
const MESHES: [(&str, &str); 4] = [
    (
        "istio-proxy",
        "traffic.sidecar.istio.io/excludeInboundPorts",
    ),
    ("linkerd-proxy", "config.linkerd.io/skip-inbound-ports"),
    ("kuma-sidecar", "traffic.kuma.io/exclude-inbound-ports"),
    (
        "consul-dataplane",
        "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
    ),
];

/// What the cluster's objects say about the way to a webhook.
pub struct Scene<'a> {
    survey: &'a Survey,
    pub webhook: &'a Registration,
    /// `pod port 9443`, or the URL.
    pub place: String,
    pub pod_port: Option<u16>,
    /// The mesh that takes that port.
    pub mesh: Option<(&'static str, &'static str)>,
    pub reach: Option<&'a Reach>,
}

fn mesh_of(pod: &Pod, port: u16) -> Option<(&'static str, &'static str)> {
    MESHES.into_iter().find(|(container, exclusion)| {
        let is_excluded = pod
            .annotation(exclusion)
            .is_some_and(|list| list_holds(list, port));
        !is_excluded && pod.containers().any(|found| found.name == *container)
    })
}

impl<'a> Scene<'a> {
    pub fn of(survey: &'a Survey, webhook: &'a Registration) -> Self {
        let replicas = survey.replicas(webhook).unwrap_or_default();
        let pod_port = replicas.first().map(|replica| replica.port);
        Self {
            survey,
            webhook,
            place: pod_port.map_or_else(
                || survey.row(webhook).target,
                |port| format!("pod port {port}"),
            ),
            pod_port,
            mesh: replicas
                .iter()
                .find_map(|replica| mesh_of(replica.pod?, replica.port)),
            reach: survey.reach(webhook),
        }
    }

    pub fn error(&self, code: impl Into<Code>, message: String, fix: impl Into<String>) -> Finding {
        Finding::new(Severity::Error, code, Some(self.webhook), message, fix)
    }

    /// For a fault that may lie at any of these hops.
    pub fn undecided(
        &self,
        code: impl Into<Code>,
        hops: &[Hop],
        message: String,
        fix: String,
    ) -> Finding {
        Finding {
            hops: hops.into(),
            is_symptom: true,
            ..self.error(code, message, fix)
        }
    }

    pub fn see_calls(&self) -> String {
        suggest(&format!("attach {}", self.webhook))
    }

    /// `words` may be a whole error, or only its end.
    pub fn read(&self, words: &str) -> Option<Diagnosis> {
        let whole = || {
            let host = self
                .webhook
                .destination()
                .map(|target| target.authority())
                .unwrap_or_default();
            let (name, path) = (&self.webhook.name, self.webhook.path());
            diagnose(&format!(
                "failed calling webhook \"{name}\": failed to call webhook: Post \"https://{host}{path}\": {words}"
            ))
        };
        diagnose(words)
            .into_iter()
            .next()
            .or_else(|| whole().into_iter().next())
    }

    /// A finding that the apiserver's words establish, whatever a direct call does.
    pub fn decided_by(&self, words: &str, seen: &str) -> Option<Finding> {
        let names = words
            .split_once("x509: certificate is valid for ")
            .and_then(|(_, rest)| rest.split_once(", not "));
        let names: Vec<_> = names
            .into_iter()
            .flat_map(|(names, _)| names.split(", "))
            .map(Into::into)
            .collect();
        if let Some((message, fix)) =
            whose(self.survey, self.webhook, &names, self.pod_port).filter(|_| !names.is_empty())
        {
            return Some(self.error(Fault::WrongServer, format!("{message}; {seen}"), fix));
        }
        let reading = self.read(words).filter(|reading| reading.conclusive)?;
        let code = *reading.causes.first()?;
        let is_before_the_pod = hops::of(code).is_some_and(|hop| hop <= Hop::Route);
        let message = format!("{} {}", reading.established, capitalised(seen));
        (is_before_the_pod
            || [Fault::CaBundleInvalid, Fault::WrongServer]
                .map(Code::Fault)
                .contains(&code))
        .then(|| self.error(code, message, reading.fix.unwrap_or(reading.next)))
    }
}

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();

    letters
        .next()
        .into_iter()
        .flat_map(char::to_uppercase)
        .chain(letters)
        .collect::<String>()
}

pub fn is_hang_up(words: &str) -> bool {
    let known = [
        "connection reset",
        "broken pipe",
        "closed idle connection",
        "GOAWAY",
        "connection lost",
    ];
    words.ends_with("EOF") || known.iter().any(|known| words.contains(known))
}

/// `words` are the apiserver's, or `None` if it got nothing back in time. `seen` says so in ours.
pub fn on_the_way(scene: &Scene<'_>, words: Option<&str>, seen: &str) -> Finding {
    let (place, text) = (&scene.place, words.unwrap_or_default());
    if let Some(finding) = words.and_then(|words| scene.decided_by(words, seen)) {
        return finding;
    }
    let is_plain_http =
        text.contains("server gave HTTP response") || text.contains("does not look like a TLS");
    let says = |code: Code, what: String, fix: String| {
        scene.error(
            code,
            format!("the webhook answers directly, but {what}; {seen}"),
            fix,
        )
    };
    let on_the_route = |finding| Finding {
        hops: vec![Hop::Route],
        ..finding
    };
    let target_port = if scene.pod_port.is_some() {
        " (the targetPort, not the Service's port)"
    } else {
        ""
    };
    match scene.mesh {
        Some((container, exclusion)) if is_hang_up(text) || is_plain_http => says(
            Fault::WrongServer.into(),
            format!("the mesh sidecar {container} takes {place}, and the apiserver is outside the mesh"),
            format!("annotate its pods with {exclusion}={}, or relax mTLS for that port", scene.pod_port.unwrap_or_default()),
        ),
        _ if text.contains("x509: ") => says(
            Fault::WrongServer.into(),
            format!("the apiserver is shown another certificate than the webhook's, so something else answers at {place}"),
            "see whose name the error gives, and move the webhook to a port or address of its own; a new certificate will not help".into(),
        ),
        _ if is_plain_http => on_the_route(says(
            Cause::HttpInsteadOfHttps.into(),
            "something on the way answers the apiserver's TLS hello in plain HTTP, where the webhook itself speaks TLS".into(),
            "look for a hop in between: a proxy, a tunnel, a mesh, or a Service that leads elsewhere".into(),
        )),
        _ if text.contains("TLS handshake timeout") => on_the_route(says(
            Cause::TlsHandshakeTimeout.into(),
            format!("the apiserver connects to {place} and the handshake then stalls. A path that drops large packets does that (the MTU is suspected, not proven)"),
            "compare the MTU of the pod network with that of the tunnel or network beneath it".into(),
        )),
        _ if is_hang_up(text) => scene.undecided(
            Cause::EofBeforeResponse,
            &[Hop::Route, Hop::Handler],
            format!("the webhook answers directly, but the apiserver's connection is closed, by something on the way or by the webhook on seeing its request; {seen}"),
            format!("see whether the calls arrive: {}", scene.see_calls()),
        ),
        _ if text.contains("connection refused") => says(
            Fault::UnreachableFromApiserver.into(),
            format!("the apiserver's connection to {place} is refused"),
            "have the webhook listen on all addresses and not only on localhost; if it does, look at kube-proxy and at a firewall that rejects".into(),
        ),
        _ if text.contains("lookup ") => says(
            Cause::DnsFailed.into(),
            "the control plane cannot resolve its name".into(),
            "the apiserver does not use the cluster's DNS; name a Service in clientConfig, or a host that the control plane can resolve".into(),
        ),
        _ => says(
            Fault::UnreachableFromApiserver.into(),
            format!("the apiserver cannot reach {place}, so the traffic is dropped on the way"),
            format!("let the control plane reach {place}{target_port} in the firewall or security group between them"),
        ),
    }
}
