//! What the apiserver says when it ends a request by itself, and names no webhook.

use std::sync::LazyLock;

use super::pasted_text::Paste;
use super::pattern;
use super::explanation::{Reading, Rules, reading};
use super::scan::Statement;
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

pub const OPENING: &str = concat!(
    "deniedrequest|forbidden:|violatespodsecurity|failedevaluatingmatchconditions,failing",
    "|timeout:requestdidnotcompletewithin|failedtocomplete(?:mutation|validation)in[0-9]+s",
    "|theserverwasunabletoreturnaresponseinthetimeallotted",
);

/// What follows `is forbidden:`.
#[rustfmt::skip]
static FORBIDDEN: LazyLock<Rules> = LazyLock::new(|| Rules::new(vec![
    (&[r"\[?expression .*? resulted in error"], failed_condition()),
    (&["exceeded quota", "failed quota", "insufficient quota", "status unknown for quota"],
        plugin("ResourceQuota", "kubectl describe resourcequota -n NAMESPACE")),
    (&[r"\[?(minimum|maximum) [a-z-]+ usage per", r"\[?[a-z-]+ max limit to request ratio"],
        plugin("LimitRanger", "kubectl describe limitrange -n NAMESPACE")),
    (&["unable to validate against any security context constraint"],
        plugin("SecurityContextConstraint", "kubectl get securitycontextconstraints")),
    (&["unable to validate against any pod security policy", "podsecuritypolicy:"],
        plugin("PodSecurityPolicy", "kubectl get podsecuritypolicies")),
    (&["unable to create new content in namespace"],
        plugin("NamespaceLifecycle", "kubectl describe namespace NAMESPACE")),
    (&["error looking up service account"], plugin("ServiceAccount", "kubectl get serviceaccounts -n NAMESPACE")),
    (&["no priorityclass with name"], plugin("Priority", "kubectl get priorityclasses")),
    (&["pod rejected: runtimeclass"], plugin("RuntimeClass", "kubectl get runtimeclasses")),
]));

/// `start..at` is one of the openings.
pub fn read(paste: &Paste, start: usize, at: usize) -> Option<Statement> {
    let reading = match &paste.key[start..at] {
        "deniedrequest" => return policy(paste, start, at),
        "forbidden:" => FORBIDDEN.read(paste.ahead(at, 2000))?,
        "violatespodsecurity" => pod_security(paste.ahead(at, 20)),
        "failedevaluatingmatchconditions,failing" => return logged_condition(paste, start, at),
        "timeout:requestdidnotcompletewithin" => out_of_time(),
        words if words.starts_with("failedtocomplete") => return plugin_limit(paste, start, at),
        words if words.starts_with("theserverwasunable") => {
            // Reads time out in these words too, and meet no admission webhook.
            let is_write = pattern!(r"errorwhen(?:creating|patching|applying|replacing|deleting)")
                .is_match(paste.behind(start, 200))
                || pattern!(r"^[a-z,]*\((?:post|put|patch|delete)").is_match(paste.ahead(at, 60));
            is_write.then(out_of_time)?
        }
        _ => return None,
    };
    Some(Statement::new(reading, start..at))
}

fn plugin(name: &str, command: &str) -> Reading {
    let established = format!("No webhook refused this: the apiserver's own {name} plugin did.");
    reading!([PolicyDenied], Run(command.into()), established)
}

fn policy(paste: &Paste, start: usize, at: usize) -> Option<Statement> {
    let subject = pattern!(
        r"(validatingadmission|mutatingadmission|:)policy([a-z0-9][a-z0-9.-]*?)(?:withbinding([a-z0-9][a-z0-9.-]*))?$"
    );
    let redacted = pattern!(r"validatingadmissionpolicy[^:]*$");
    let before = paste.behind(start, 600);
    let Some(subject) = subject.captures(before) else {
        let length = redacted.find(before)?.len();
        let command = "kubectl get validatingadmissionpolicies,validatingadmissionpolicybindings";
        let established =
            "No webhook refused this: a ValidatingAdmissionPolicy did, inside the apiserver.";
        return Some(Statement::new(
            reading!([PolicyDenied], Run(command.into()), established),
            start - length..at,
        ));
    };
    // A mutating policy's refusal does not give its kind.
    let kind = match &subject[1] {
        "validatingadmission" => "ValidatingAdmissionPolicy",
        _ => "MutatingAdmissionPolicy",
    };
    let (resource, name) = (kind.to_lowercase(), &subject[2]);
    let binding = subject
        .get(3)
        .map(|binding| format!(" {resource}binding/{}", binding.as_str()));
    let command = format!(
        "kubectl get {resource}/{name}{} -o yaml",
        binding.unwrap_or_default()
    );
    let established =
        format!("No webhook refused this: the {kind} {name} did, inside the apiserver.");
    let reading = reading!([PolicyDenied], Run(command), established).fix(
        "Change the object as the policy's message says, or change the policy or its binding.",
    );
    Some(Statement::new(
        reading,
        start - subject[0].trim_start_matches(':').len()..at,
    ))
}

fn pod_security(text: &str) -> Reading {
    let level = pattern!("^(?:restricted|baseline)")
        .find(text)
        .map_or("enforced", |level| level.as_str());
    let established = format!(
        "No webhook refused this: Pod Security did, since the pod does not meet its namespace's {level} level."
    );
    let command = "kubectl get namespaces -L pod-security.kubernetes.io/enforce";
    reading!([PolicyDenied], Run(command.into()), established)
        .fix("Set the fields that the message lists, or lower the namespace's level. If it names a container that is not in your manifest, a mutating webhook added it. If these are a webhook's own pods, this is why it has no endpoints.")
}

fn failed_condition() -> Reading {
    reading!([MatchConditionFailed], Trace, "An expression in a webhook's `matchConditions` failed on this object, so that webhook was not called.")
        .fix("Make the expression safe for a missing field or key, with `has()`, `in` or `.?`. Under `failurePolicy: Fail` its error refuses the request.")
}

/// The apiserver's log does name the webhook.
fn logged_condition(paste: &Paste, start: usize, at: usize) -> Option<Statement> {
    let words =
        pattern!(r"^(?:open|closed)([a-z0-9][a-z0-9.-]*):").captures(paste.ahead(at, 300))?;
    Some(Statement {
        webhook: Some(words[1].to_owned()),
        ..Statement::new(failed_condition(), start..at)
    })
}

fn out_of_time() -> Reading {
    reading!(
        [RequestTimeout, TimeoutBudget, Timeout, NetworkPolicy, UnreachableFromApiserver],
        Check,
        "The whole request ran out of time. Webhooks can cause that even under Ignore, but so can a slow etcd."
    )
    .decided()
    .fix("Mutating webhooks run in turn, so the timeouts of those that cannot be reached add up. `webhook-tap check -f FILE` lists those that the object meets: probe each.")
}

/// OpenShift gives each admission plugin 13 s.
fn plugin_limit(paste: &Paste, start: usize, at: usize) -> Option<Statement> {
    let subject = pattern!(r"admissionplugin([a-z0-9./-]+)$").captures(paste.behind(start, 120))?;
    let limit = pattern!("[0-9]+s$").find(&paste.key[start..at])?.as_str();
    let reading = match subject[1].strip_suffix("admissionwebhook") {
        Some(kind) => reading!(
            [RequestTimeout, Timeout, UnreachableFromApiserver, SlowWebhook, TimeoutBudget],
            Match,
            format!("The {kind} webhooks together used up the {limit} that OpenShift allows, before their own timeouts. The error does not say which.")
        )
        .decided()
        .fix("List the webhooks that the object meets, then run `webhook-tap check WEBHOOK --probe` on each. Neither Ignore nor a longer timeout lifts this limit."),
        None => reading!(
            [RequestTimeout],
            Run("kubectl get --raw '/readyz?verbose'".into()),
            format!("A built-in plugin used up the {limit} that OpenShift allows. It is not one that calls webhooks.")
        ),
    };
    Some(Statement::new(reading, start - subject[0].len()..at))
}
