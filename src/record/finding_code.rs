//! The codes that `check` and `explain` give: every cause, and the faults that no proxy can see.

use crate::record::Cause;
use crate::util::string_enum;

string_enum! {
    /// A fault that is not the failure of one call: it shows in objects, metrics or a refusal.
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
        SidecarNotInPath = "sidecar_not_in_path",
        SidecarNoCertificate = "sidecar_no_certificate",
        PolicyDenied = "policy_denied",
        MatchConditionFailed = "match_condition_failed",
        DryRunUnsupported = "dry_run_unsupported",
        SlowWebhook = "slow_webhook",
        CpuThrottled = "cpu_throttled",
        WrongServer = "wrong_server",
        StaleCertificate = "stale_certificate",
        ClockSkew = "clock_skew",
        PathNotServed = "path_not_served",
        ApiserverProxy = "apiserver_proxy",
        TunnelFailed = "tunnel_failed",
        OrphanedConfiguration = "orphaned_configuration",
        RequestTimeout = "request_timeout",
        ProxyIncompatible = "proxy_incompatible",
        MutualDeadlock = "mutual_deadlock",
        PolicyFailed = "policy_failed",
        InvalidAfterMutation = "invalid_after_mutation",
    }
}

/// The code of a finding or a diagnosis.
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

impl std::str::FromStr for Code {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let known = text
            .parse()
            .map(Self::Fault)
            .or(text.parse().map(Self::Cause));
        known.map_err(|_| "give the code of a finding, such as single_replica")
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

#[cfg(test)]
mod tests {
    use super::Fault;

    /// The other released names are tried on the binary, in `tests/it/released`.
    #[test]
    fn every_released_code_is_kept() {
        let released = include_str!("../../tests/samples/released-names.txt");
        let (_, codes) = released.split_once("[codes of findings]\n").unwrap();
        for code in codes.lines().take_while(|line| !line.is_empty()) {
            assert_eq!(code.parse().map(Fault::as_str), Ok(code));
        }
    }
}
