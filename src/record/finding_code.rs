//! The codes that `check` and `explain` give: every cause, and the faults that no proxy can see.

use crate::record::Cause;
use crate::util::string_enum;

string_enum! {
    Fault {
        Denied = "denied",
        InternalErrorAsDenial = "internal_error_as_denial",
        AccidentalDenial = "accidental_denial",
        ServiceNotFound = "service_not_found",
        ServicePortMissing = "service_port_missing",
        NoEndpoints = "no_endpoints",
        TargetPortMismatch = "target_port_mismatch",
        MixedEndpoints = "mixed_endpoints",
        CaBundleInvalid = "ca_bundle_invalid",
        ReplicasDisagree = "replicas_disagree",
        CertExpiring = "cert_expiring",
        PodOomKilled = "pod_oom_killed",
        SingleReplica = "single_replica",
        SelfDeadlock = "self_deadlock",
        TimeoutBudget = "timeout_budget",
        NetworkPolicy = "network_policy",
        NeverMatches = "never_matches",
        ContestedConfiguration = "contested_configuration",
        ApiDiscoveryBroken = "api_discovery_broken",
        FailingOpen = "failing_open",
        UnreachableFromApiserver = "unreachable_from_apiserver",
        OverdueChange = "overdue_change",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(untagged)]
pub enum Code {
    Cause(Cause),
    Fault(Fault),
}

impl Code {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cause(cause) => cause.as_str(),
            Self::Fault(fault) => fault.as_str(),
        }
    }
}

impl From<Cause> for Code {
    fn from(cause: Cause) -> Self {
        Self::Cause(cause)
    }
}

impl From<Fault> for Code {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}
