//! The words of each fix, with its command where it has one.

use std::fmt;

use serde_json::json;

use super::{Fix, FollowUpCommand, FollowUpQuestion};
use crate::cluster::{ObjectName, kinds, suggest};
use crate::commands::check::evidence::{
    ALLOW_INJECTION, INJECT_CA_FROM, INJECT_CA_FROM_SECRET, NamespacedWorkload,
};
use crate::recovery::Exemption;
use crate::util::text::shell_word;
use crate::webhooks::{AKS_ENFORCER_OFF, WebhookId};

/// Said where people are tempted to delete a webhook that only lacks its `caBundle`.
const KEEP_IT: &str = "rather than delete the webhook";
/// Said where the error is about a certificate, and the fault is not.
const NO_REISSUE: &str = "a new certificate will not help";

impl fmt::Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&words(self))
    }
}

#[expect(clippy::too_many_lines, reason = "a plain table")]
fn words(fix: &Fix) -> String {
    match fix {
        Fix::ForCause(cause) => cause.next_step().into(),
        Fix::FromExplain(advice) => advice.clone(),
        Fix::Investigate {
            question,
            tool,
            webhook,
        } => {
            let arguments = match tool {
                FollowUpCommand::Probe => format!("check {webhook} --probe"),
                FollowUpCommand::Attach => format!("attach {webhook}"),
                FollowUpCommand::Top => format!("top {webhook}"),
            };
            format!("{}: {}", purpose(*question), suggest(&arguments))
        }
        Fix::TraceMatchConditions => {
            "see which, for an object that it should cover: webhook-tap trace -f FILE".into()
        }
        Fix::TraceHiddenError => {
            "see the error itself, for an object that it covers: webhook-tap trace -f FILE".into()
        }

        Fix::AddRules(webhook) => {
            format!("add rules, unless its controller will: {}", edit(webhook))
        }
        Fix::NameServedResource(webhook) => format!(
            "use the plural and group from `kubectl api-resources`: {}",
            edit(webhook)
        ),
        Fix::NameServedVersion(webhook) => format!(
            "upgrade it, or list a served version in apiVersions: {}",
            edit(webhook)
        ),
        Fix::MendNamespaceSelector(webhook) => format!(
            "label the namespaces that it should cover, or mend the selector: {}",
            edit(webhook)
        ),
        Fix::MendObjectSelector(webhook) => edit(webhook),
        Fix::Exempt { exemptions, has_happened } => {
            let mut words = format!("exempt what it waits for ({})", Exemption::cost(exemptions));
            if let Some(first) = exemptions.first()
                && *has_happened
            {
                words = format!("get out of it now with `{}`; and for good, {words}", first.bypass());
            }
            format!("{words}: {}", Exemption::command(exemptions))
        }
        Fix::LowerTimeouts { webhooks, seconds } => {
            let patch = |webhook: &WebhookId| webhook.patch_command(json!({"timeoutSeconds": seconds}));
            let patches: Vec<_> = webhooks.iter().map(patch).collect();
            format!("lower their timeouts, for example all to {seconds} s: {}", patches.join(" && "))
        }
        Fix::CallServiceIn { webhook, namespace } => {
            let patch = webhook.patch_command(json!({"clientConfig": {"service": {"namespace": namespace}}}));
            format!("if that is its Service, call it there, and mend the chart or manifest too: {patch}")
        }
        Fix::ComparePath(path) => format!(
            "compare {path} in clientConfig with the paths that this version of the webhook \
             registers"
        ),
        Fix::ReinstallOrRemove {
            webhook,
            whole_configuration,
        } => {
            let object = configuration(webhook);
            let remove = if *whole_configuration {
                format!("kubectl delete {object}")
            } else {
                webhook.patch_command(json!({"$patch": "delete"}))
            };
            format!(
                "install what serves it again; or, if that was uninstalled, back the \
                 configuration up and remove it: kubectl get {object} -o yaml > \
                 webhook-backup.yaml && {remove}"
            )
        }
        Fix::ReinstallOperator => {
            "install the operator that serves it again; deleting the CRD would delete all its \
             objects"
                .into()
        }
        Fix::AcceptAksTerms => format!(
            "add AKS's terms to the namespaceSelector in your manifest, or opt out with the \
             annotation {AKS_ENFORCER_OFF}"
        ),
        Fix::ShareOneCa => {
            "replicas of one program may each write their own CA: give them all one certificate \
             source"
                .into()
        }
        Fix::WatchRewrites => {
            "watch it with `kubectl get --watch -o yaml --show-managed-fields`, and leave what \
             changes to one writer"
                .into()
        }
        Fix::LeaveToOneWriter(fields) => format!(
            "leave {} to one writer: take it out of the other's manifest, or have Argo CD or Flux \
             ignore it",
            fields.join(" and ")
        ),
        Fix::Detach { webhook } => suggest(&format!("detach {}", shell_word(webhook))),

        Fix::ReinstallService { namespace } => format!(
            "install its Service again, or have the webhook call it by its present name: kubectl \
             -n {namespace} get services"
        ),
        Fix::AddPortOrCallOffered {
            webhook,
            port,
            offered,
        } => {
            let fields = json!({"clientConfig": {"service": {"port": offered}}});
            format!(
                "add port {port} to the Service (in a chart, this often means turning TLS on); \
                 or, if port {offered} serves the webhook over TLS: {}",
                webhook.patch_command(fields)
            )
        }
        Fix::AddServicePort { service, port } => format!(
            "add port {port} to the Service, or call one that it has: {}",
            kubectl("edit service", service)
        ),
        Fix::GiveClusterIp => "create the Service again without `clusterIP: None`".into(),
        Fix::SetTargetPort {
            service,
            port,
            target,
        } => {
            let target = target.map_or(json!("PORT"), |number| json!(number));
            let patch = json!({"spec": {"ports": [{"port": port, "targetPort": target}]}});
            format!(
                "point the Service at the port that the webhook listens on: {} -p {}",
                kubectl("patch service", service),
                shell_word(&patch.to_string())
            )
        }
        Fix::AddServiceSelector => {
            "give the Service a selector, or start whatever writes its endpoints".into()
        }
        Fix::MendServiceSelector(service) => format!(
            "if that pod is the webhook's, mend the selector: {}",
            kubectl("edit service", service)
        ),
        Fix::NarrowServiceSelector(service) => format!(
            "add a label that only the webhook's pods have to its selector: {}",
            kubectl("edit service", service)
        ),
        Fix::FollowTarget(Some(service)) => format!(
            "see where its Service's selector and targetPort lead: {}; {NO_REISSUE}",
            kubectl("describe service", service)
        ),
        Fix::FollowTarget(None) => format!("see where its URL leads; {NO_REISSUE}"),

        Fix::ListWorkloads { namespace } => format!(
            "see whether its workload is there, and what it says: kubectl -n {namespace} get \
             deployments,pods --show-labels"
        ),
        Fix::DescribePods {
            namespace,
            selector,
        } => format!(
            "kubectl -n {namespace} describe pods -l {}",
            shell_word(selector)
        ),
        Fix::DescribeWorkload(workload) => on_workload("describe", workload),
        Fix::MendPlacement(workload) => format!(
            "see its nodeSelector and tolerations: {}",
            on_workload("describe", workload)
        ),
        Fix::ScaleUp(workload) => format!("{} --replicas 2", on_workload("scale", workload)),
        Fix::AddReplica(Some(workload)) => format!(
            "run a second replica: {} --replicas 2",
            on_workload("scale", workload)
        ),
        Fix::AddReplica(None) => "run a second replica".into(),
        Fix::Bypass { webhook } => {
            let bypass = suggest(&format!("bypass {}", shell_word(webhook)));
            format!("let them past it while they start: {bypass}")
        }
        Fix::CheckOtherWebhook { webhook } => {
            let check = suggest(&format!("check {}", shell_word(webhook)));
            format!("see to that webhook first: {check}")
        }
        Fix::MeetPodSecurity { namespace } => format!(
            "set what the message asks for in its pod template, or lower the label \
             pod-security.kubernetes.io/enforce of the namespace {namespace}"
        ),
        Fix::RaiseQuota { namespace } => format!(
            "raise the quota, or give the pods the requests and limits that it asks for: kubectl \
             -n {namespace} describe resourcequota"
        ),
        Fix::CreateServiceAccount { namespace } => format!(
            "create it, or mend serviceAccountName: kubectl -n {namespace} get serviceaccounts"
        ),
        Fix::MendRefusedPod => "mend what the message names".into(),
        Fix::ReplacePod(pod) => {
            let delete = kubectl("delete pod", pod);
            format!("bring the node back; or, if it is gone for good, have the pod made elsewhere: {delete} --force")
        }
        Fix::ProbeReadinessOnPort {
            pod,
            container,
            port,
        } => format!(
            "make readiness depend on that port (readinessProbe: {{tcpSocket: {{port: \
             {port}}}}}), and see why it is closed: {} -c {container}",
            kubectl("logs", pod)
        ),
        Fix::RaiseMemoryLimit {
            workload: Some(workload),
            container,
        } => format!(
            "raise its memory limit: {} -c {container} --limits memory=SIZE",
            on_workload("set resources", workload)
        ),
        Fix::RaiseMemoryLimit { workload: None, .. } => "raise its memory limit".into(),
        Fix::RaiseCpuLimit => {
            "raise or remove its CPU limit; for a Go program, also make GOMAXPROCS fit the limit"
                .into()
        }
        Fix::RestartReplica(replica) => format!("compare the two, and restart {replica}"),

        Fix::RenewCa => "renew the CA, and put the new one in caBundle".into(),
        Fix::RenewCertificate => {
            "check that something renews it, and that the webhook reloads it".into()
        }
        Fix::RenewIntoSecret(secret) => format!(
            "issue a new certificate into the Secret {secret}, and add something that renews it"
        ),
        Fix::ReloadCertificate(workload) => {
            let advice = "restart it, and have it reload its certificate; nothing needs issuing";
            match workload {
                Some(workload) => format!("{advice}: {}", on_workload("rollout restart", workload)),
                None => advice.into(),
            }
        }
        Fix::ShareOneCertificate => {
            "give every replica the same certificate source, then restart those that differ".into()
        }
        Fix::InjectCaOfSecret(secret) => format!(
            "put the CA that signed the Secret {secret} in caBundle, by running whatever injects \
             it"
        ),
        Fix::CheckCainjectorAndCertificate(certificate) => format!(
            "see that its cainjector runs, and that the Certificate is ready: {}",
            describe_certificate(certificate)
        ),
        Fix::InstallCertManager => format!(
            "install cert-manager and that Certificate, or mend the annotation {INJECT_CA_FROM}, \
             {KEEP_IT}"
        ),
        Fix::CheckCainjectorAndSync => format!(
            "see that cert-manager's cainjector runs, and that no sync writes caBundle, {KEEP_IT}"
        ),
        Fix::DescribeCertificate(certificate) => describe_certificate(certificate),
        Fix::CheckInjector => format!("see that it runs, and what its log says, {KEEP_IT}"),
        Fix::ProvideInjectedSecret(secret) => format!(
            "see what should write the CA to ca.crt of the Secret {secret}, or mend the annotation \
             {INJECT_CA_FROM_SECRET}, {KEEP_IT}"
        ),
        Fix::AllowInjection(secret) => {
            let annotate = kubectl("annotate --overwrite secret", secret);
            format!("let cert-manager read it: {annotate} {ALLOW_INJECTION}=true")
        }
        Fix::AwaitPatchJob(job) => format!("let it run, {KEEP_IT}: {}", job_logs(job)),
        Fix::MendPatchJob(job) => format!("mend it and run it again, {KEEP_IT}: {}", job_logs(job)),
        Fix::RerunPatchJob => {
            format!("run that Job again, and have the sync ignore caBundle, {KEEP_IT}")
        }
        Fix::RunInjector => format!(
            "run whatever fills it in (the chart's patch job, or the webhook's own controller), \
             {KEEP_IT}"
        ),
        Fix::CompareClocks => {
            "see which clock is wrong, and mend its time sync; issue a new certificate only if \
             the apiserver's is right"
                .into()
        }
        Fix::SyncIssuerClock => {
            "mend the time sync of the node that issued it; calls pass once it starts".into()
        }
        Fix::SyncControlPlaneClock => {
            "set the clocks of the control plane and of the certificate's issuer right".into()
        }

        Fix::AdmitPort {
            namespace,
            pod_labels,
            port,
        } => {
            let policy = kinds::NETWORK_POLICIES.with_type_meta(json!({
                "metadata": {"name": format!("allow-webhook-{port}"), "namespace": namespace},
                "spec": {
                    "podSelector": {"matchLabels": pod_labels},
                    "ingress": [{"ports": [{"port": port}]}],
                },
            }));
            format!(
                "admit that one port: echo {} | kubectl apply -f -",
                shell_word(&policy.to_string())
            )
        }
        Fix::OpenFirewall {
            destination,
            is_pod_port,
        } => {
            let which = if *is_pod_port {
                " (the targetPort, not the Service's port)"
            } else {
                ""
            };
            format!(
                "let the control plane reach {destination}{which} in the firewall or security \
                 group between them"
            )
        }
        Fix::OpenFirewallOrAddCapacity { destination } => format!(
            "let the control plane reach {destination} in the firewall or security group; if it \
             may, the webhook is too busy to accept connections"
        ),
        Fix::ListenOnAllAddresses => {
            "have the webhook listen on all addresses and not only on localhost; if it does, look \
             at kube-proxy and at a firewall that rejects"
                .into()
        }
        Fix::UseResolvableHost => {
            "the apiserver does not use the cluster's DNS; name a Service in clientConfig, or a \
             host that the control plane can resolve"
                .into()
        }
        Fix::LookForIntermediary => {
            "look for a hop in between: a proxy, a tunnel, a mesh, or a Service that leads \
             elsewhere"
                .into()
        }
        Fix::CompareMtu => {
            "compare the MTU of the pod network with that of the tunnel or network beneath it"
                .into()
        }
        Fix::ExcludeFromMesh { port } => {
            let port = port.map_or("the webhook's port".into(), |port| format!("port {port}"));
            format!(
                "the apiserver is outside the mesh, so exclude {port} from it \
                 (traffic.sidecar.istio.io/excludeInboundPorts, or \
                 config.linkerd.io/skip-inbound-ports); {NO_REISSUE}"
            )
        }
        Fix::AnnotateForMesh { annotation, port } => {
            format!("annotate its pods with {annotation}={port}, or relax mTLS for that port")
        }
        Fix::LeaveKubeletPort => {
            format!("move the webhook to another port, such as 10260; {NO_REISSUE}")
        }
        Fix::MoveToOwnPort => format!(
            "see whose name the error gives, and move the webhook to a port or address of its \
             own; {NO_REISSUE}"
        ),
        Fix::MendOrDeleteApiService { name, service } => format!(
            "mend or upgrade what serves {service}; or, if that was uninstalled: kubectl delete \
             apiservice {name}"
        ),

        Fix::FindWhatItWaitsFor => {
            "look at what it waits for: its CPU, the calls that it makes, and calls that queue \
             behind each other. A longer timeout only hides that"
                .into()
        }
        Fix::KeepConnectionsAlive => {
            "have its server keep connections alive for over 90 s, or answer with `Connection: \
             close`"
                .into()
        }
        Fix::RaiseWriteTimeout => {
            "raise the server's own write timeout, or make the handler quicker; raising \
             timeoutSeconds will not help"
                .into()
        }
        Fix::AnswerWithAllowed => "make it answer with `allowed`, in lower case".into(),
        Fix::ReadLog => "read its log; changing your object will not help".into(),
        Fix::UpgradeApiTypes => {
            "upgrade it: a webhook built on API types that predate a field drops that field".into()
        }
        Fix::MendPatch => "mend its patch".into(),

        Fix::DoWithoutProxy(limit) => limit.next_step(),
        Fix::AwaitRollout => {
            "wait for the rollout to end; if it is stuck or was undone, see `kubectl rollout \
             status`"
                .into()
        }
        Fix::DescribeSidecarPod => {
            "see `kubectl describe pod`; for an image that cannot be pulled, give `inject` \
             --pull-secret"
                .into()
        }
        Fix::SwitchServiceToSidecar => {
            "once every pod has the sidecar, apply the output of `inject --stage service`".into()
        }
        Fix::MoveConnectionsToSidecar => {
            "open connections go round the sidecar, or its port is blocked; `inject WEBHOOK \
             --apply` puts it on the webhook's own port, and proves that calls pass it"
                .into()
        }
        Fix::GiveSidecarCertificate => {
            "run `inject WEBHOOK --apply`, which finds the key, or name its place with --tls-secret \
             or --tls-volume; or take the sidecar out with `inject WEBHOOK --remove --apply`"
                .into()
        }
    }
}

fn purpose(question: FollowUpQuestion) -> &'static str {
    match question {
        FollowUpQuestion::WhyItFails => "see why",
        FollowUpQuestion::WhetherItFailsNow => "see whether it fails now, and why",
        FollowUpQuestion::WhichReplicaIsSlow => "compare its replicas",
        FollowUpQuestion::WhatTheApiserverGets => "see what the apiserver gets",
        FollowUpQuestion::WhetherCallsGetThrough => "see whether a real call gets through",
        FollowUpQuestion::WhatItsCallsDo => "see its calls",
        FollowUpQuestion::WhatEachCallDoes => "see each call",
        FollowUpQuestion::WhetherCallsArrive => "see whether the calls arrive",
        FollowUpQuestion::WhetherCallsArriveInTime => {
            "see whether the calls arrive, and how long they take"
        }
        FollowUpQuestion::WhyConnectionsClose => {
            "look for a pod that was ending or crashed, or an idle timeout below the apiserver's \
             90 s; see each call"
        }
    }
}

/// The kind and name of a webhook's configuration, as kubectl takes them.
fn configuration(webhook: &WebhookId) -> String {
    let kind = webhook.kind().kind.to_lowercase();
    format!("{kind} {}", shell_word(&webhook.configuration))
}

fn edit(webhook: &WebhookId) -> String {
    format!("kubectl edit {}", configuration(webhook))
}

fn kubectl(action: &str, object: &ObjectName) -> String {
    format!("kubectl -n {} {action} {}", object.namespace, object.name)
}

fn on_workload(verb: &str, workload: &NamespacedWorkload) -> String {
    let NamespacedWorkload {
        kind,
        namespace,
        name,
    } = workload;
    format!(
        "kubectl -n {namespace} {verb} {}/{name}",
        kind.to_lowercase()
    )
}

fn describe_certificate(certificate: &ObjectName) -> String {
    kubectl("describe certificates.cert-manager.io", certificate)
}

fn job_logs(job: &ObjectName) -> String {
    format!("kubectl -n {} logs job/{}", job.namespace, job.name)
}
