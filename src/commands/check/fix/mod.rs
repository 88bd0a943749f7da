//! What to do about a finding, as a type. `text` puts it into words, after all decisions are made.

mod text;

use std::sync::Arc;

use super::evidence::NamespacedWorkload;
use crate::cluster::{Labels, ObjectName};
use crate::record::Cause;
use crate::recovery::Exemption;
use crate::webhooks::proxy_fit::TlsIncompatibility;
use crate::webhooks::{Registration, WebhookId};

/// The step that mends a finding, or that shows its cause. A `webhook` that is a string is the
/// name by which our commands pick it.
#[derive(Clone)]
pub enum Fix {
    // Where the evidence gives nothing more exact.
    /// The general advice for a cause.
    ForCause(Cause),
    /// The advice that `explain` gives for the apiserver's error.
    FromExplain(String),
    /// Run one of our commands, to answer a question that this check leaves open.
    Investigate {
        question: FollowUpQuestion,
        tool: FollowUpCommand,
        webhook: String,
    },
    TraceMatchConditions,
    TraceHiddenError,

    // The webhook's configuration.
    AddRules(WebhookId),
    NameServedResource(WebhookId),
    NameServedVersion(WebhookId),
    MendNamespaceSelector(WebhookId),
    MendObjectSelector(WebhookId),
    /// Let what a deadlock waits for past these webhooks.
    Exempt {
        exemptions: Vec<Exemption>,
        has_happened: bool,
    },
    LowerTimeouts {
        webhooks: Vec<WebhookId>,
        seconds: u64,
    },
    CallServiceIn {
        webhook: WebhookId,
        namespace: String,
    },
    ComparePath(String),
    /// Remove the webhook, and its configuration too if no other Service is called from there.
    ReinstallOrRemove {
        webhook: WebhookId,
        whole_configuration: bool,
    },
    /// A CRD cannot be removed without its objects.
    ReinstallOperator,
    AcceptAksTerms,
    ShareOneCa,
    WatchRewrites,
    /// These fields of the webhook have two writers.
    LeaveToOneWriter(Vec<&'static str>),
    Detach {
        webhook: String,
    },

    // Its Service.
    ReinstallService {
        namespace: String,
    },
    /// The Service has one port, `offered`, which may be the webhook's.
    AddPortOrCallOffered {
        webhook: WebhookId,
        port: u16,
        offered: i32,
    },
    AddServicePort {
        service: ObjectName,
        port: u16,
    },
    GiveClusterIp,
    /// `target` is `None` if no port of the pod looks like the webhook's.
    SetTargetPort {
        service: ObjectName,
        port: i32,
        target: Option<i32>,
    },
    AddServiceSelector,
    MendServiceSelector(ObjectName),
    NarrowServiceSelector(ObjectName),
    /// See where the Service leads, or else the URL.
    FollowTarget(Option<ObjectName>),

    // Its workload and pods.
    ListWorkloads {
        namespace: String,
    },
    DescribePods {
        namespace: String,
        selector: String,
    },
    DescribeWorkload(NamespacedWorkload),
    MendPlacement(NamespacedWorkload),
    ScaleUp(NamespacedWorkload),
    AddReplica(Option<NamespacedWorkload>),
    Bypass {
        webhook: String,
    },
    CheckOtherWebhook {
        webhook: String,
    },
    MeetPodSecurity {
        namespace: String,
    },
    RaiseQuota {
        namespace: String,
    },
    CreateServiceAccount {
        namespace: String,
    },
    MendRefusedPod,
    /// Delete a pod whose node has gone, so that another is made.
    ReplacePod(ObjectName),
    ProbeReadinessOnPort {
        pod: ObjectName,
        container: String,
        port: u16,
    },
    RaiseMemoryLimit {
        workload: Option<NamespacedWorkload>,
        container: String,
    },
    RaiseCpuLimit,
    /// Restart the replica of this name, which fails where another does not.
    RestartReplica(String),

    // Certificates and `caBundle`.
    RenewCa,
    RenewCertificate,
    RenewIntoSecret(ObjectName),
    ReloadCertificate(Option<NamespacedWorkload>),
    ShareOneCertificate,
    InjectCaOfSecret(ObjectName),
    CheckCainjectorAndCertificate(ObjectName),
    InstallCertManager,
    CheckCainjectorAndSync,
    DescribeCertificate(ObjectName),
    CheckInjector,
    ProvideInjectedSecret(ObjectName),
    AllowInjection(ObjectName),
    AwaitPatchJob(ObjectName),
    MendPatchJob(ObjectName),
    RerunPatchJob,
    RunInjector,
    CompareClocks,
    SyncIssuerClock,
    SyncControlPlaneClock,

    // The route from the control plane.
    AdmitPort {
        namespace: String,
        pod_labels: Option<Labels>,
        port: u16,
    },
    /// `destination` is a pod's port, or else the webhook's URL.
    OpenFirewall {
        destination: String,
        is_pod_port: bool,
    },
    OpenFirewallOrAddCapacity {
        destination: String,
    },
    ListenOnAllAddresses,
    UseResolvableHost,
    LookForIntermediary,
    CompareMtu,
    /// For a mesh that is known only by its certificate.
    ExcludeFromMesh {
        port: Option<u16>,
    },
    AnnotateForMesh {
        annotation: &'static str,
        port: u16,
    },
    LeaveKubeletPort,
    MoveToOwnPort,
    MendOrDeleteApiService {
        name: String,
        service: String,
    },

    // The webhook's own program.
    FindWhatItWaitsFor,
    KeepConnectionsAlive,
    RaiseWriteTimeout,
    AnswerWithAllowed,
    ReadLog,
    UpgradeApiTypes,
    MendPatch,

    // Our proxy.
    DoWithoutProxy(Arc<TlsIncompatibility>),
    AwaitRollout,
    DescribeSidecarPod,
    SwitchServiceToSidecar,
    MoveConnectionsToSidecar,
    GiveSidecarCertificate,
}

/// What a further command of ours would show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FollowUpQuestion {
    WhyItFails,
    WhetherItFailsNow,
    WhichReplicaIsSlow,
    WhatTheApiserverGets,
    WhetherCallsGetThrough,
    WhatItsCallsDo,
    WhatEachCallDoes,
    WhetherCallsArrive,
    WhetherCallsArriveInTime,
    WhyConnectionsClose,
}

/// The command of ours that would show it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FollowUpCommand {
    /// `check --probe`
    Probe,
    Attach,
    Top,
}

impl Fix {
    pub fn investigate(
        question: FollowUpQuestion,
        tool: FollowUpCommand,
        webhook: &Registration,
    ) -> Self {
        Self::Investigate {
            question,
            tool,
            webhook: webhook.to_string(),
        }
    }

    /// The command of ours that it sends the user to, if that is all that it does.
    pub fn tool(&self) -> Option<FollowUpCommand> {
        match self {
            Self::Investigate { tool, .. } => Some(*tool),
            _ => None,
        }
    }
}
