//! What Go's HTTP client says after `Post "URL":`, when no answer came.

use std::sync::LazyLock;

use super::explanation::{PhraseRow, PhraseTable, explanation};
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

/// What to do when the control plane's tunnel fails a call.
const TUNNEL_FIX: &str = "Look at the tunnel's agents (the konnectivity-agent pods in \
                          kube-system, or the k3s or RKE2 agent), and at whether a webhook \
                          blocks their creation. `kubectl logs` and port-forward may fail for \
                          the same reason.";
/// What to do when no connection opens.
const FIREWALL_FIX: &str = "Let the control plane reach the pod's port (the Service's \
                            `targetPort`, not 443) through firewalls, security groups and \
                            NetworkPolicies.";

/// The errors of Go's HTTP client, each with its explanation.
pub static PHRASES: LazyLock<PhraseTable> = LazyLock::new(|| PhraseTable::new(phrases()));

#[expect(clippy::too_many_lines, reason = "a plain table")]
fn phrases() -> Vec<PhraseRow> {
    vec![
        (
            &["service [^:,]{1,130}? not found"],
            explanation!(
                [ServiceNotFound, OrphanedConfiguration],
                Check,
                "The apiserver found no such Service, and dialled nothing."
            )
            .conclusive()
            .fix(
                "If the webhook was uninstalled, its configuration is left over: back it up and \
                 delete it, or for a conversion webhook mend the CRD. Otherwise restore the \
                 Service, or correct its name and namespace in `clientConfig`.",
            ),
        ),
        (
            &["no service port"],
            explanation!(
                [ServicePortMissing],
                Check,
                "The Service lacks the port that the webhook names. Retries and longer timeouts \
                 will not help."
            )
            .fix(
                "Make `clientConfig.service.port` one of the Service's ports. A chart may drop \
                 the port when its TLS is turned off.",
            ),
        ),
        (
            &["no endpoints available", "endpoints [a-z0-9.-]+? not found"],
            explanation!(
                [NoEndpoints, SelfDeadlock, TargetPortMismatch],
                Check,
                "The Service has no ready endpoint for this port, so nothing was dialled."
            )
            .conclusive()
            .fix(
                "See why its pods are missing or not ready. If this error stops the webhook's \
                 own pods, exempt their namespace with a `namespaceSelector`.",
            ),
        ),
        (
            &["cannot route to service", "unsupported service type"],
            explanation!(
                [UnreachableFromApiserver],
                Check,
                "The apiserver cannot route to this kind of Service. Give it a cluster IP."
            ),
        ),
        (
            &["address is not allowed"],
            explanation!(
                [UnreachableFromApiserver],
                Probe,
                "The control plane refused to dial the pod's address. EKS does so for pods on an \
                 overlay network, such as Calico's or Cilium's."
            )
            .fix(
                "Run the webhook with `hostNetwork: true` on a free port, or give pods addresses \
                 that the control plane can route to. A longer timeout will not help.",
            ),
        ),
        (
            &[
                "no agent available",
                "no backend available",
                "no ssh tunnels currently open",
                "failed to find session for client",
                "error dialing backend: (no agent|no backend|no ssh|failed to find session)",
            ],
            explanation!(
                [TunnelFailed, UnreachableFromApiserver, SelfDeadlock],
                Probe,
                "The control plane's tunnel to the nodes has no agent, so the call never left \
                 the control plane."
            )
            .conclusive()
            .fix(TUNNEL_FIX),
        ),
        (
            &[
                "proxy error from [^,]{0,120}, code 50[03]",
                "dialing proxy",
                "reading http response from connect",
                "dial unix",
                "tunnel closed",
                "connection error: desc = transport",
                "transport is closing",
                "grpc: the client connection is closing",
            ],
            explanation!(
                [TunnelFailed, UnreachableFromApiserver, SelfDeadlock],
                Probe,
                "The control plane's tunnel to the nodes did not carry the call."
            )
            .conclusive()
            .fix(TUNNEL_FIX),
        ),
        (
            &[concat!(
                r"(ssh: rejected: connect failed \(",
                r"|error dialing backend: dial tcp [^,]{0,60}?)connection refused",
            )],
            explanation!(
                [
                    ConnectRefused,
                    TargetPortMismatch,
                    NoEndpoints,
                    TunnelFailed
                ],
                Check,
                "The control plane's tunnel carried the call to the nodes, and the connection \
                 was refused there."
            ),
        ),
        (
            &[
                "proxy error from",
                "error dialing backend",
                "dial timeout, (backstop|context)",
                "ssh: (rejected|unexpected packet)",
            ],
            explanation!(
                [
                    TunnelFailed,
                    UnreachableFromApiserver,
                    NoEndpoints,
                    ConnectRefused,
                    NetworkPolicy
                ],
                Probe,
                "The control plane's tunnel to the nodes could not connect to the webhook. The \
                 tunnel may be at fault, or the pod at its far end."
            )
            .fix(
                "If the webhook's pod is ready and listening, look at the tunnel's agents \
                 (konnectivity-agent, or the k3s or RKE2 agent) and at their way to the pod.",
            ),
        ),
        // Go gives the reason phrase of a refused CONNECT, and nothing else.
        (
            &[
                "proxyconnect",
                "socks connect",
                "gateway time-?out",
                "bad gateway",
                "service (temporarily )?unavailable",
                "forbidden",
                "(proxy )?authentication required",
                "internal server error",
                "not found",
                "bad request",
                "unauthorized",
                "method not allowed",
                "request time-?out",
                "tunnel connection failed",
                "cannotconnect",
                "not implemented",
                "too many requests",
                "moved (temporarily|permanently)",
                "temporary redirect",
                "access denied",
                "url blocked",
                "not resolvable",
                "not allowed",
                "(unknown host|host not found)",
                "unknown status code",
                "proxy error",
                "unable to connect",
            ],
            explanation!(
                [ApiserverProxy, UnreachableFromApiserver],
                Probe,
                "An HTTP proxy failed or refused the call before TLS began. These are its words, \
                 not the webhook's."
            )
            .conclusive()
            .fix(
                "Add `.svc` (or a URL webhook's host) to NO_PROXY on every apiserver. Address \
                 ranges and `.svc.cluster.local` do not match NAME.NAMESPACE.svc.",
            ),
        ),
        (
            &["dial tcp:? lookup", "lookup [a-z0-9.-]+:"],
            explanation!(
                [DnsFailed],
                Probe,
                "The apiserver could not resolve the webhook's host name."
            ),
        ),
        (
            &[
                r"dial tcp [^,]{0,60}? connection refused",
                "connect: connection refused",
                "connection refused",
            ],
            explanation!(
                [
                    ConnectRefused,
                    NoEndpoints,
                    TargetPortMismatch,
                    MixedEndpoints,
                    SelfDeadlock
                ],
                Check,
                "The connection was refused, by the pod or by a Service without endpoints."
            )
            .fix(
                "If it happens only while the pod starts, add a readiness probe on the webhook's \
                 port. If it lasts, compare the Service's `targetPort` with the port that the \
                 webhook serves.",
            ),
        ),
        (
            &[
                r"dial tcp [^,]{0,60}? (i/o timeout|timed out|operation was canceled)",
                "i/o timeout",
                "net/http: request canceled while waiting for connection",
            ],
            explanation!(
                [
                    ConnectTimeout,
                    UnreachableFromApiserver,
                    NetworkPolicy,
                    TlsHandshakeTimeout
                ],
                Probe,
                "No connection was ready in time, so the webhook never got the request."
            )
            .fix(FIREWALL_FIX),
        ),
        (
            &[concat!(
                r"dial tcp [^,]{0,60}? (no route to host|unreachable|not permitted",
                r"|permission denied|too many open|cannot assign|invalid argument",
                r"|host is down)",
            )],
            explanation!(
                [
                    ConnectFailed,
                    UnreachableFromApiserver,
                    NoEndpoints,
                    NetworkPolicy
                ],
                Probe,
                "The apiserver could not open a connection to that address."
            ),
        ),
        (
            &["dial tcp"],
            explanation!(
                [
                    ConnectRefused,
                    ConnectTimeout,
                    ConnectFailed,
                    NoEndpoints,
                    UnreachableFromApiserver
                ],
                Probe,
                "No connection was made."
            ),
        ),
        (
            &["http: server gave http response to https client"],
            explanation!(
                [HttpInsteadOfHttps, TargetPortMismatch, MixedEndpoints],
                Probe,
                "Something answered the TLS hello in plain HTTP: the webhook, another pod, or a \
                 hop in between."
            )
            .fix(
                "Point the Service's `targetPort` at the port that serves TLS. If every endpoint \
                 does, suspect a mesh sidecar, a tunnel or a proxy.",
            ),
        ),
        (
            &[
                "tls: first record does not look like",
                "tls: oversized record",
            ],
            explanation!(
                [NotTls, TargetPortMismatch],
                Check,
                "Something answered, but not in TLS."
            ),
        ),
        (
            &["net/http: tls handshake timeout"],
            explanation!(
                [TlsHandshakeTimeout, UnreachableFromApiserver, CpuThrottled],
                Probe,
                "A connection opened, but TLS did not finish in 10 s."
            )
            .fix(
                "Large packets may be dropped on the way, which is not proven: compare the MTU \
                 of the pod network with that of the nodes and tunnels. A mesh sidecar or a \
                 starved pod can stall a handshake too.",
            ),
        ),
        (
            &[
                "remote error: tls: (certificate required|bad certificate|unknown \
                 certificate|expired certificate)",
            ],
            explanation!(
                [TlsClientCertRequired],
                Check,
                "The webhook refused the apiserver as a client."
            ),
        ),
        (
            &["remote error: tls: handshake failure"],
            explanation!(
                [TlsIncompatible, TlsClientCertRequired],
                Check,
                "The webhook broke off the handshake, with an alert that has several meanings."
            ),
        ),
        (
            &[
                "remote error: tls: (protocol version|insufficient security|no application \
                 protocol)",
                "tls: server (selected|chose)",
            ],
            explanation!(
                [TlsIncompatible],
                Check,
                "The two sides could not agree on how to speak TLS."
            ),
        ),
        (
            &["local error: tls: bad record mac"],
            explanation!(
                [TlsAlert, EofBeforeResponse],
                ProbeRepeatedly,
                "A TLS record did not decrypt. A Go server sends such a record when its write \
                 timeout passes before the answer."
            )
            .fix(
                "If calls always fail after the same time, raise the write timeout of the \
                 webhook's server.",
            ),
        ),
        (
            &["remote error: tls:", "local error: tls:"],
            explanation!([TlsAlert], Check, "TLS ended with an alert."),
        ),
        (
            &[concat!(
                r"x509: certificate signed by unknown authority \(possibly because of ",
                r"x509: (cannot verify signature|invalid signature)",
            )],
            explanation!(
                [CertInvalid, CertUnknownAuthority],
                Check,
                "The issuer's name is in `caBundle`, but Go does not accept its signature."
            ),
        ),
        (
            &[r"x509: certificate signed by unknown authority \(possibly"],
            explanation!(
                [
                    CertUnknownAuthority,
                    ReplicasDisagree,
                    ContestedConfiguration
                ],
                Check,
                "`caBundle` has a CA with the issuer's name, which did not verify this \
                 certificate."
            )
            .conclusive()
            .fix(
                "The CA was made anew, or each replica makes its own. Give all replicas one \
                 source of certificates, and put its CA in `caBundle`.",
            ),
        ),
        (
            &[
                "x509: certificate signed by unknown authority",
                "x509: failed to load system roots",
            ],
            explanation!(
                [
                    CertUnknownAuthority,
                    ReplicasDisagree,
                    CaBundleInvalid,
                    StaleCertificate,
                    ContestedConfiguration,
                    WrongServer
                ],
                Check,
                "The apiserver does not trust the certificate that it was served."
            )
            .conclusive()
            .fix(
                "Put the issuer's CA in `caBundle`. If that is empty, the job or injector that \
                 fills it has not run: run it, rather than delete the webhook.",
            ),
        ),
        (
            &[
                "x509: certificate has expired or is not yet valid: current time [0-9tz:+.-]+ is \
                 after",
            ],
            explanation!(
                [CertExpired, StaleCertificate],
                Check,
                "By the apiserver's clock, a certificate in the chain has expired."
            )
            .conclusive()
            .fix(
                "Renew it, and see that renewal is automatic. A restart helps only if the Secret \
                 already holds a newer one.",
            ),
        ),
        (
            &[
                "x509: certificate has expired or is not yet valid: current time [0-9tz:+.-]+ is \
                 before",
            ],
            explanation!(
                [CertNotYetValid, ClockSkew],
                Check,
                "By the apiserver's clock, a certificate in the chain is not valid yet."
            )
            .conclusive()
            .fix(
                "Compare the clocks of the control plane and of the node that issued the \
                 certificate.",
            ),
        ),
        (
            &["x509: certificate has expired"],
            explanation!(
                [CertExpired, CertNotYetValid],
                Check,
                "By the apiserver's clock, a certificate in the chain is outside its validity."
            ),
        ),
        (
            &["x509: certificate is not valid for any names"],
            explanation!(
                [CertNameMismatch, WrongServer],
                Check,
                "The certificate that was served has no DNS name at all. A mesh sidecar's \
                 certificate is like that."
            )
            .fix(
                "If the pod has a mesh sidecar, exclude the webhook's port from it. If not, \
                 issue the certificate with NAME.NAMESPACE.svc among its subject alternative \
                 names.",
            ),
        ),
        (
            &[
                "x509: certificate is valid for",
                "x509: certificate relies on legacy",
                "x509: cannot validate certificate for",
            ],
            explanation!(
                [CertNameMismatch],
                Check,
                "The certificate that was served lacks the name that the apiserver dialled."
            )
            .fix(
                "Issue it with NAME.NAMESPACE.svc among its subject alternative names. The \
                 common name does not count.",
            ),
        ),
        (
            &[
                "x509: certificate specifies",
                "x509: certificate is not authorized",
                "x509: (a root|unhandled|too many|invalid|malformed|cannot|issuer)",
                "tls: failed to parse certificate",
                "tls: invalid signature",
            ],
            explanation!(
                [CertInvalid],
                Check,
                "Go refused the certificate that was served."
            ),
        ),
        (
            &["eof"],
            explanation!(
                [
                    EofBeforeResponse,
                    TlsHandshakeClosed,
                    PodOomKilled,
                    UnreachableFromApiserver,
                    TunnelFailed
                ],
                ProbeRepeatedly,
                "The connection closed before any answer. The error does not say when, or \
                 whether the webhook, a mesh sidecar or a tunnel closed it."
            )
            .fix(
                "If every call fails, look for a mesh sidecar that demands mTLS, and exclude the \
                 port. If only some do, look for OOM kills, for pods that stop without draining, \
                 and for a write or idle timeout in the webhook's server.",
            ),
        ),
        (
            &[
                "http: server closed idle connection",
                "http2: server sent goaway",
                "http2: client connection (lost|force closed)",
            ],
            explanation!(
                [
                    EofBeforeResponse,
                    ConnectionReset,
                    PodOomKilled,
                    UnreachableFromApiserver
                ],
                ProbeRepeatedly,
                "An open connection ended before any answer."
            ),
        ),
        (
            &["unexpected eof"],
            explanation!(
                [
                    EofInResponse,
                    EofBeforeResponse,
                    TlsHandshakeClosed,
                    PodOomKilled
                ],
                ProbeRepeatedly,
                "The connection closed in the middle of a message."
            ),
        ),
        (
            &[
                "(read|write) tcp [^,]{0,120}? (connection reset|broken pipe|closed network)",
                "(read: )?connection reset",
                "stream error",
            ],
            explanation!(
                [
                    ConnectionReset,
                    TlsHandshakeClosed,
                    PodOomKilled,
                    UnreachableFromApiserver,
                    TunnelFailed
                ],
                ProbeRepeatedly,
                "The call was reset, by the webhook or by something in between."
            ),
        ),
        (
            &[
                "malformed http",
                "malformed mime",
                "bad content-length",
                "unsupported transfer encoding",
                "too many transfer encodings",
                "http: message cannot contain multiple",
                "net/http: server response headers exceeded",
            ],
            explanation!(
                [MalformedHttp],
                Attach,
                "TLS worked, but what came back is not HTTP."
            ),
        ),
        (
            &[
                "stopped after [0-9]+ redirects",
                "30[0-9] response missing location",
            ],
            explanation!(
                [HttpStatus],
                Attach,
                "The webhook answered with a redirect that leads nowhere."
            ),
        ),
        (
            &[
                r"net/http: request canceled \(client\.timeout exceeded while awaiting",
                "(net/http|http2): timeout awaiting",
            ],
            explanation!(
                [Timeout, SlowWebhook, CpuThrottled, UnreachableFromApiserver],
                Probe,
                "The apiserver had a connection, and no answer came on it in time. That points \
                 to a slow webhook more than to a firewall."
            )
            .fix(
                "Cut the webhook's work or send it fewer requests at once: `timeoutSeconds` \
                 cannot exceed 30.",
            ),
        ),
        (
            &[
                "context deadline exceeded",
                "net/http: request canceled",
                "(read|write) tcp [^,]{0,120}? (timeout|timed out)",
            ],
            explanation!(
                [
                    Timeout,
                    UnreachableFromApiserver,
                    SlowWebhook,
                    ConnectTimeout,
                    NetworkPolicy,
                    TlsHandshakeTimeout,
                    HttpStatus
                ],
                Probe,
                "No usable answer came in time. The error does not say whether the call reached \
                 the webhook, or was retried after a 429 or 5xx."
            )
            .fix(
                "If the webhook's log shows no call, let the control plane reach the pod's port \
                 (the Service's `targetPort`, not 443). If it shows the call, the webhook is \
                 slow, and no firewall rule will help.",
            ),
        ),
        (
            &["context canceled"],
            explanation!(
                [
                    CallerCancelled,
                    Timeout,
                    TimeoutBudget,
                    UnreachableFromApiserver
                ],
                Probe,
                "The request ended while the apiserver was still waiting for this webhook."
            ),
        ),
    ]
}
