//! Each code in a sentence.

use crate::record::finding_code::{Code, Fault};

/// What a code means, in one sentence.
#[expect(clippy::too_many_lines, reason = "a plain table")]
pub fn of(code: Code) -> &'static str {
    let fault = match code {
        Code::Cause(cause) => return cause.meaning(),
        Code::Fault(fault) => fault,
    };
    match fault {
        Fault::Denied => "The webhook decided against the request.",
        Fault::InternalErrorAsDenial => "The webhook failed inside, and reported that as a denial.",
        Fault::AccidentalDenial => {
            "The answer's `allowed` is missing or miscased, which counts as a denial."
        }
        Fault::ServiceNotFound => {
            "The webhook's Service does not exist. An uninstall may have left the webhook behind."
        }
        Fault::ServicePortMissing => {
            "The Service does not offer the port in the webhook's configuration."
        }
        Fault::NoEndpoints => "No ready pod is behind the Service.",
        Fault::TargetPortMismatch => {
            "The Service's `targetPort` is not the port that the webhook serves."
        }
        Fault::MixedEndpoints => "The Service also selects pods that are not the webhook.",
        Fault::CaBundleInvalid => "`caBundle` is empty, or holds no usable certificate.",
        Fault::ReplicasDisagree => "The replicas serve certificates from different CAs.",
        Fault::CertExpiring => "The webhook's certificate expires soon.",
        Fault::PodOomKilled => "The webhook's container was killed for its use of memory.",
        Fault::SingleReplica => "The webhook has one replica, so calls fail whenever it restarts.",
        Fault::SelfDeadlock => {
            "The webhook must approve the very pods that it needs in order to run."
        }
        Fault::TimeoutBudget => {
            "The webhooks' timeouts add up to more than the request's deadline."
        }
        Fault::NetworkPolicy => "A NetworkPolicy shuts the webhook's port.",
        Fault::NeverMatches => "The webhook's selectors match nothing.",
        Fault::ContestedConfiguration => {
            "Two writers keep overwriting the webhook's configuration."
        }
        Fault::ApiDiscoveryBroken => {
            "An aggregated API is unavailable or empty, which breaks the webhook's discovery."
        }
        Fault::FailingOpen => {
            "`failurePolicy: Ignore` hides the failure, and objects go on unchecked."
        }
        Fault::UnreachableFromApiserver => {
            "A firewall, proxy, tunnel or mesh keeps the apiserver from the webhook."
        }
        Fault::SidecarNotInPath => "Calls go round the sidecar, so they are not recorded.",
        Fault::SidecarNoCertificate => "The sidecar has no certificate to serve.",
        Fault::ProxyIncompatible => {
            "The apiserver accepts the webhook's TLS, and the proxy cannot."
        }
        Fault::PolicyDenied => {
            "An admission policy or a built-in plugin refused it, not a webhook."
        }
        Fault::MatchConditionFailed => "An expression in `matchConditions` could not be evaluated.",
        Fault::DryRunUnsupported => "A webhook with side effects refused a dry run.",
        Fault::SlowWebhook => "The call arrives, and the webhook uses most or all of its timeout.",
        Fault::CpuThrottled => "The webhook's container is held back by its CPU limit.",
        Fault::WrongServer => {
            "Something else answers at that address: the kubelet, a mesh proxy or another operator."
        }
        Fault::StaleCertificate => {
            "The Secret holds a good certificate, and the process still serves the old one."
        }
        Fault::ClockSkew => "The certificate is good by one clock, and not by the apiserver's.",
        Fault::PathNotServed => "The server answers, but not on the configured path.",
        Fault::ApiserverProxy => "The apiserver sends the call to an HTTP proxy.",
        Fault::TunnelFailed => {
            "The control plane's tunnel to the nodes (konnectivity) failed the call."
        }
        Fault::OrphanedConfiguration => {
            "What installed the webhook is gone, and its configuration is left."
        }
        Fault::RequestTimeout => {
            "The whole request ran out of time, and the error names no webhook."
        }
        Fault::MutualDeadlock => {
            "Webhooks must each approve the pods that the other needs in order to run."
        }
        Fault::PolicyFailed => "An admission policy could not be evaluated, so it judged nothing.",
        Fault::InvalidAfterMutation => {
            "The apiserver refused something that a mutating webhook may have written."
        }
        Fault::OverdueChange => "A redirect or bypass has outlived its time.",
    }
}
