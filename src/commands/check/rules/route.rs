//! A call that fails on its route, though the webhook answers when it is called directly.

use k8s_openapi::api::core::v1::Pod;

use super::wrong_server;
use crate::cluster::HasMetadata;
use crate::cluster::ports::list_holds;
use crate::commands::check::evidence::{Evidence, target_name};
use crate::commands::check::finding::Finding;
use crate::commands::check::fix::{Fix, FollowUpCommand, FollowUpQuestion};
use crate::commands::check::hop::Hop;
use crate::explain::{CallError, CallErrorKind, Diagnosis, Refusal, diagnose};
use crate::pods::PodFields;
use crate::record::Cause;
use crate::record::finding_code::{Code, Fault};
use crate::webhooks::Registration;

/// A service mesh whose sidecar takes a pod's inbound ports.
#[derive(Clone, Copy)]
struct Mesh {
    container: &'static str,
    /// The annotation that lists the ports which it leaves alone.
    exclusion: &'static str,
}

/// The meshes that are recognised.
const MESHES: [Mesh; 4] = [
    Mesh {
        container: "istio-proxy",
        exclusion: "traffic.sidecar.istio.io/excludeInboundPorts",
    },
    Mesh {
        container: "linkerd-proxy",
        exclusion: "config.linkerd.io/skip-inbound-ports",
    },
    Mesh {
        container: "kuma-sidecar",
        exclusion: "traffic.kuma.io/exclude-inbound-ports",
    },
    Mesh {
        container: "consul-dataplane",
        exclusion: "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
    },
];

/// What the cluster's objects say about the route from the apiserver to a webhook.
pub struct RouteFacts<'a> {
    pub evidence: &'a Evidence,
    pub webhook: &'a Registration,
    /// `pod port 9443`, or else what the webhook is called at.
    pub destination: String,
    pod_port: Option<u16>,
    /// The mesh that takes that port.
    mesh: Option<Mesh>,
}

fn mesh_of(pod: &Pod, port: u16) -> Option<Mesh> {
    MESHES.into_iter().find(|mesh| {
        let is_excluded = pod
            .annotation(mesh.exclusion)
            .is_some_and(|list| list_holds(list, port));
        !is_excluded
            && pod
                .containers()
                .any(|container| container.name == mesh.container)
    })
}

/// The failed call in an error of the apiserver's, which may be whole or only its end.
pub fn call_error(error: &str) -> CallError<'_> {
    let in_whole_error = Refusal::quoted_in(error).call_error();
    in_whole_error.unwrap_or_else(|| CallError::of_transport(error))
}

impl<'a> RouteFacts<'a> {
    pub fn of(evidence: &'a Evidence, webhook: &'a Registration) -> Self {
        let endpoints = evidence.endpoints(webhook).unwrap_or_default();
        let pod_port = endpoints.first().map(|endpoint| endpoint.port);
        let destination = match pod_port {
            Some(port) => format!("pod port {port}"),
            None => target_name(webhook),
        };
        let mesh = endpoints
            .iter()
            .find_map(|endpoint| mesh_of(endpoint.pod?, endpoint.port));
        Self {
            evidence,
            webhook,
            destination,
            pod_port,
            mesh,
        }
    }

    /// What `explain` makes of an error. The end of one is first made whole, as for a call.
    pub fn diagnose(&self, error: &str) -> Option<Diagnosis> {
        if let Some(diagnosis) = diagnose(error).into_iter().next() {
            return Some(diagnosis);
        }
        let webhook = self.webhook;
        let host = webhook
            .destination()
            .map(|target| target.authority())
            .unwrap_or_default();
        let whole = format!(
            "failed calling webhook \"{}\": failed to call webhook: Post \"https://{host}{}\": \
             {error}",
            webhook.name,
            webhook.path()
        );
        diagnose(&whole).into_iter().next()
    }

    /// A finding that the apiserver's error establishes, whatever a direct call does. `seen` says
    /// how we came by the error.
    pub fn established_by(&self, error: &str, seen: &str) -> Option<Finding> {
        let webhook = self.webhook;
        let names = call_error(error).certificate_names().into_iter();
        let names: Vec<String> = names.map(Into::into).collect();
        if let Some(why) = wrong_server::identify(self.evidence, webhook, &names, self.pod_port) {
            let message = format!("{}; {seen}", why.message);
            return Some(Finding::error(
                Fault::WrongServer,
                webhook,
                message,
                why.fix,
            ));
        }
        let diagnosis = self.diagnose(error)?;
        let code = *diagnosis.causes.first()?;
        let is_before_the_pod = Hop::of(code).is_some_and(|hop| hop <= Hop::Route);
        let needs_no_direct_call = is_before_the_pod
            || matches!(
                code,
                Code::Fault(Fault::CaBundleInvalid | Fault::WrongServer)
            );
        if !diagnosis.conclusive || !needs_no_direct_call {
            return None;
        }
        let message = format!("{} {}", diagnosis.established, capitalised(seen));
        let fix = Fix::FromExplain(diagnosis.fix.unwrap_or(diagnosis.next));
        Some(Finding::error(code, webhook, message, fix))
    }

    /// The fault on the route. `error` is the apiserver's, or `None` if it got nothing back in
    /// time.
    #[expect(
        clippy::too_many_lines,
        reason = "a table with a row for each kind of error"
    )]
    pub fn fault(&self, error: Option<&str>, seen: &str) -> Finding {
        if let Some(finding) = error.and_then(|error| self.established_by(error, seen)) {
            return finding;
        }
        let Self {
            webhook,
            destination,
            ..
        } = self;
        let blame = |code: Code, what: &str, fix| {
            let message = format!("the webhook answers directly, but {what}; {seen}");
            Finding::error(code, webhook, message, fix)
        };
        let on_the_route = |finding| Finding {
            hops: vec![Hop::Route],
            ..finding
        };
        let kind = error.map_or(CallErrorKind::Timeout, |error| call_error(error).kind);
        if let (Some(mesh), Some(port)) = (self.mesh, self.pod_port)
            && matches!(
                kind,
                CallErrorKind::ConnectionClosed | CallErrorKind::NotTls
            )
        {
            let what = format!(
                "the mesh sidecar {} takes {destination}, and the apiserver is outside the mesh",
                mesh.container
            );
            let fix = Fix::AnnotateForMesh {
                annotation: mesh.exclusion,
                port,
            };
            return blame(Fault::WrongServer.into(), &what, fix);
        }
        match kind {
            CallErrorKind::Certificate => {
                let what = format!(
                    "the apiserver is shown another certificate than the webhook's, so something \
                     else answers at {destination}"
                );
                blame(Fault::WrongServer.into(), &what, Fix::MoveToOwnPort)
            }
            CallErrorKind::NotTls => {
                let what = "something on the way answers the apiserver's TLS hello in plain HTTP, where \
                     the webhook itself speaks TLS";
                on_the_route(blame(
                    Cause::HttpInsteadOfHttps.into(),
                    what,
                    Fix::LookForIntermediary,
                ))
            }
            CallErrorKind::TlsHandshakeTimeout => {
                let what = format!(
                    "the apiserver connects to {destination} and the handshake then stalls. A \
                     path that drops large packets does that (the MTU is suspected, not proven)"
                );
                on_the_route(blame(
                    Cause::TlsHandshakeTimeout.into(),
                    &what,
                    Fix::CompareMtu,
                ))
            }
            CallErrorKind::ConnectionClosed => {
                let what = "the apiserver's connection is closed, by something on the way or by the \
                     webhook on seeing its request";
                let fix = Fix::investigate(
                    FollowUpQuestion::WhetherCallsArrive,
                    FollowUpCommand::Attach,
                    webhook,
                );
                blame(Cause::EofBeforeResponse.into(), what, fix)
                    .symptom_at(&[Hop::Route, Hop::Handler])
            }
            CallErrorKind::ConnectionRefused => {
                let what = format!("the apiserver's connection to {destination} is refused");
                blame(
                    Fault::UnreachableFromApiserver.into(),
                    &what,
                    Fix::ListenOnAllAddresses,
                )
            }
            CallErrorKind::Dns => {
                let what = "the control plane cannot resolve its name";
                blame(Cause::DnsFailed.into(), what, Fix::UseResolvableHost)
            }
            _ => {
                let what = format!(
                    "the apiserver cannot reach {destination}, so the traffic is dropped on the \
                     way"
                );
                let fix = Fix::OpenFirewall {
                    destination: destination.clone(),
                    is_pod_port: self.pod_port.is_some(),
                };
                blame(Fault::UnreachableFromApiserver.into(), &what, fix)
            }
        }
    }
}

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters).collect()
}
