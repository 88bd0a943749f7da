//! Each code in a sentence.

use crate::record::finding_code::{Code, Fault};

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
        Fault::PolicyDenied => {
            "An admission policy or a built-in plugin refused it, not a webhook."
        }
        Fault::MatchConditionFailed => "An expression in `matchConditions` could not be evaluated.",
        Fault::DryRunUnsupported => "A webhook with side effects refused a dry run.",
        Fault::OverdueChange => "A redirect or bypass has outlived its time.",
    }
}
