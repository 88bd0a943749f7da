//! What the apiserver says when it ends a request by itself, and names no webhook.

use std::sync::LazyLock;

use super::explanation::{Explanation, PhraseRow, PhraseTable, explanation};
use super::pasted_text::PastedText;
use super::pattern;
use super::scan::ParsedError;
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

/// How the errors that this module reads start, as a pattern for normalized text.
pub const ERROR_START: &str = concat!(
    "deniedrequest|forbidden:|violatespodsecurity|failedevaluatingmatchconditions,failing",
    "|timeout:requestdidnotcompletewithin|failedtocomplete(?:mutation|validation)in[0-9]+s",
    "|theserverwasunabletoreturnaresponseinthetimeallotted",
    r"|isinvalid:[\[*]?spec[.:]|contextcancell?edwhencallingwebhook",
);

/// The reasons that follow `is forbidden:`, each with its explanation.
static FORBIDDEN_PHRASES: LazyLock<PhraseTable> =
    LazyLock::new(|| PhraseTable::new(forbidden_phrases()));

fn forbidden_phrases() -> Vec<PhraseRow> {
    vec![
        (
            &[r"\[?expression .*? resulted in error"],
            failed_condition(),
        ),
        (
            &["failed quota: [a-z0-9.-]+: must specify"],
            explanation!(
                [PolicyDenied, InvalidAfterMutation],
                Trace,
                "No webhook refused this: the apiserver's own ResourceQuota plugin did, since a \
                 container lacks requests or limits."
            )
            .conclusive()
            .fix("If your own containers have them, a mutating webhook added one that does not."),
        ),
        (
            &[
                "exceeded quota",
                "failed quota",
                "insufficient quota",
                "status unknown for quota",
            ],
            plugin(
                "ResourceQuota",
                "kubectl describe resourcequota -n NAMESPACE",
            ),
        ),
        (
            &[
                r"\[?(minimum|maximum) [a-z-]+ usage per",
                r"\[?[a-z-]+ max limit to request ratio",
            ],
            plugin("LimitRanger", "kubectl describe limitrange -n NAMESPACE"),
        ),
        (
            &["unable to validate against any security context constraint"],
            plugin(
                "SecurityContextConstraint",
                "kubectl get securitycontextconstraints",
            ),
        ),
        (
            &[
                "unable to validate against any pod security policy",
                "podsecuritypolicy:",
            ],
            plugin("PodSecurityPolicy", "kubectl get podsecuritypolicies"),
        ),
        (
            &["unable to create new content in namespace"],
            plugin("NamespaceLifecycle", "kubectl describe namespace NAMESPACE"),
        ),
        (
            &["error looking up service account"],
            plugin("ServiceAccount", "kubectl get serviceaccounts -n NAMESPACE"),
        ),
        (
            &["no priorityclass with name"],
            plugin("Priority", "kubectl get priorityclasses"),
        ),
        (
            &["pod rejected: runtimeclass"],
            plugin("RuntimeClass", "kubectl get runtimeclasses"),
        ),
    ]
}

/// Reads the error whose start, `start..at`, matched `ERROR_START`.
pub fn read(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let explanation = match &paste.normalized[start..at] {
        "deniedrequest" => return policy(paste, start, at),
        "forbidden:" => FORBIDDEN_PHRASES.read(paste.ahead(at, 2000))?,
        "violatespodsecurity" => pod_security(paste.ahead(at, 20)),
        "failedevaluatingmatchconditions,failing" => return logged_condition(paste, start, at),
        "timeout:requestdidnotcompletewithin" => request_timeout(),
        words if words.starts_with("isinvalid") => return invalid_object(paste, start, at),
        words if words.starts_with("contextcancel") => {
            return logged_cancellation(paste, start, at);
        }
        words if words.starts_with("failedtocomplete") => {
            return openshift_plugin_timeout(paste, start, at);
        }
        words if words.starts_with("theserverwasunable") => {
            // Reads time out in these words too, and meet no admission webhook.
            let is_write = pattern!(r"errorwhen(?:creating|patching|applying|replacing|deleting)")
                .is_match(paste.behind(start, 200))
                || pattern!(r"^[a-z,]*\((?:post|put|patch|delete)").is_match(paste.ahead(at, 60));
            if !is_write {
                return None;
            }
            request_timeout()
        }
        _ => return None,
    };
    Some(ParsedError::new(explanation, start..at))
}

/// Explains a refusal by a built-in admission plugin.
fn plugin(name: &str, command: &str) -> Explanation {
    let established = format!("No webhook refused this: the apiserver's own {name} plugin did.");
    explanation!([PolicyDenied], Run(command.into()), established)
}

/// Reads an admission policy's denial, whose names stand before `start`.
fn policy(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let failure = policy_failure(paste.ahead(at, 2000));
    let subject = pattern!(concat!(
        r"(validatingadmission|mutatingadmission|:)policy([a-z0-9][a-z0-9.-]*?)",
        r"(?:withbinding([a-z0-9][a-z0-9.-]*))?$",
    ));
    let redacted = pattern!(r"validatingadmissionpolicy[^:]*$");
    let before = paste.behind(start, 600);
    let Some(subject) = subject.captures(before) else {
        let length = redacted.find(before)?.len();
        let command = "kubectl get validatingadmissionpolicies,validatingadmissionpolicybindings";
        let established =
            "No webhook refused this: a ValidatingAdmissionPolicy did, inside the apiserver.";
        let explanation = match failure {
            Some(failure) => failure.explanation("An admission policy", command.into()),
            None => explanation!([PolicyDenied], Run(command.into()), established),
        };
        return Some(ParsedError::new(explanation, start - length..at));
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
    let explanation = match failure {
        Some(failure) => failure.explanation(&format!("The {kind} {name}"), command),
        None => explanation!([PolicyDenied], Run(command), established).fix(
            "Change the object as the policy's message says, or change the policy or its binding.",
        ),
    };
    Some(ParsedError::new(
        explanation,
        start - subject[0].trim_start_matches(':').len()..at,
    ))
}

/// Why a policy could not be evaluated, and what mends that.
struct PolicyFailure {
    reason: &'static str,
    fix: &'static str,
}

impl PolicyFailure {
    fn explanation(&self, policy: &str, command: String) -> Explanation {
        let established = format!(
            "{policy} never judged the object: {}, and its failurePolicy is Fail.",
            self.reason
        );
        explanation!([PolicyFailed], Run(command), established).fix(self.fix)
    }
}

/// Reads what follows `denied request`, if that is the apiserver's error and not the policy's message.
fn policy_failure(message: &str) -> Option<PolicyFailure> {
    let is_misconfigured = pattern!("^:?failedtoconfigure(?:binding|policy)").is_match(message);
    let (reason, fix) = if is_misconfigured && message.contains("notyetsynced") {
        (
            "the apiserver had not loaded its parameters",
            "Try again. If it lasts, see why the apiserver cannot list the policy's `paramKind`.",
        )
    } else if is_misconfigured {
        (
            "its parameters or their kind could not be found",
            "Create the parameters that the binding's `paramRef` names, or mend it or the policy's `paramKind`.",
        )
    } else if pattern!("^:?compilation(?:error|failed)").is_match(message) {
        (
            "an expression does not compile",
            "Mend the policy's expression.",
        )
    } else if pattern!(concat!(
        r"^:?(?:errorapplyingpatch:|failedtoevaluate[a-z]*:)?\[?expression.*?resultedinerror",
        "|^:?validationfailedduetorunningoutofcostbudget|^:?errorapplyingpatch",
    ))
    .is_match(message)
    {
        (
            "an expression failed on it",
            "Make the expression safe for such an object, with `has()`, `in` or `.?`.",
        )
    } else {
        return None;
    };
    Some(PolicyFailure { reason, fix })
}

/// Reads a validation error, if it is of a sort that mutating webhooks cause.
fn invalid_object(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let before = paste.behind(start, 300);
    let pod = pattern!("pod[a-z0-9.-]+$").find(before);
    let other = pattern!("(?:job|statefulset|persistentvolumeclaim)[a-z0-9.-]+$").find(before);
    let subject = pod.or(other)?;
    let reason = paste.ahead(at, 1000);
    let (established, fix) = if pattern!(concat!(
        "^(?:forbidden:(?:podupdatesmaynot|updatestostatefulsetspec|specisimmutable)",
        r"|template:invalidvalue:(?:core\.podtemplatespec|\{))",
    ))
    .is_match(reason)
    {
        (
            "An update changed a field that may not change.",
            "If you did not change that field, a mutating webhook did, on UPDATE: `webhook-tap trace KIND/NAME` \
             names it. Limit it to CREATE.",
        )
    } else if pod.is_none() {
        return None;
    } else if pattern!(concat!(
        // Several reasons are parted by commas, or by kubectl's bullets.
        r"(?:^|[,*]spec\.)(?:containers|initcontainers|volumes)\[[^,*]*?",
        "(?:duplicatevalue|mustbeunique|name:notfound)",
    ))
    .is_match(reason)
    {
        (
            "The pod has a container, a volume or a mount twice, or mounts a volume that it lacks.",
            "If your manifest does not, a mutating webhook wrote that, often by running twice or by replacing a list.",
        )
    } else if reason.contains("forinitcontainerswithoutrestartpolicy") {
        (
            "An init container has what only a native sidecar may have, and no `restartPolicy`.",
            "If your manifest sets `restartPolicy: Always`, a mutating webhook that predates the field dropped it.",
        )
    } else if before[..subject.start()].ends_with("errorcreating:") {
        (
            "A controller's pod is invalid, though its template was valid.",
            "If the template does not set what the message names, a mutating webhook did.",
        )
    } else {
        return None;
    };
    let explanation = explanation!([InvalidAfterMutation], Trace, established).fix(fix);
    Some(ParsedError::new(
        explanation.inconclusive(),
        start - subject.len()..at,
    ))
}

/// Reads the line that the apiserver logs when a request ends during a call.
fn logged_cancellation(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let name = paste.original(at..paste.normalized.len().min(at + 253));
    let name = pattern!(r"^[A-Za-z0-9][A-Za-z0-9._-]*")
        .find(name)?
        .as_str();
    let established = "The request ended while the apiserver was still waiting for this webhook.";
    let explanation = explanation!(
        [CallerCancelled, SlowWebhook, TimeoutBudget],
        Probe,
        established
    )
    .fix("A client that gives up or stops does that, and it is harmless if it is rare.");
    Some(ParsedError {
        webhook: Some(name.into()),
        ..ParsedError::new(explanation, start..at)
    })
}

fn pod_security(text: &str) -> Explanation {
    let level = pattern!("^(?:restricted|baseline)")
        .find(text)
        .map_or("enforced", |level| level.as_str());
    let established = format!(
        "No webhook refused this: Pod Security did, since the pod does not meet its namespace's \
         {level} level."
    );
    let command = "kubectl get namespaces -L pod-security.kubernetes.io/enforce";
    explanation!([PolicyDenied], Run(command.into()), established).fix(
        "Set the fields that the message lists, or lower the namespace's level. If it names a \
         container that is not in your manifest, a mutating webhook added it. If these are a \
         webhook's own pods, this is why it has no endpoints.",
    )
}

fn failed_condition() -> Explanation {
    explanation!(
        [MatchConditionFailed],
        Trace,
        "An expression in a webhook's `matchConditions` failed on this object, so that webhook \
         was not called."
    )
    .fix(
        "Make the expression safe for a missing field or key, with `has()`, `in` or `.?`. Under \
         `failurePolicy: Fail` its error refuses the request.",
    )
}

/// Reads a failed `matchCondition` in the apiserver's log, which does name the webhook.
fn logged_condition(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let words =
        pattern!(r"^(?:open|closed)([a-z0-9][a-z0-9.-]*):").captures(paste.ahead(at, 300))?;
    Some(ParsedError {
        webhook: Some(words[1].to_owned()),
        ..ParsedError::new(failed_condition(), start..at)
    })
}

fn request_timeout() -> Explanation {
    explanation!(
        [
            RequestTimeout,
            TimeoutBudget,
            Timeout,
            NetworkPolicy,
            UnreachableFromApiserver
        ],
        Check,
        "The whole request ran out of time. Webhooks can cause that even under Ignore, but so \
         can a slow etcd."
    )
    .conclusive()
    .fix(
        "Mutating webhooks run in turn, so the timeouts of those that cannot be reached add up. \
         `webhook-tap check -f FILE` lists those that the object meets: probe each.",
    )
}

/// Reads the error for the 13 s that OpenShift gives each admission plugin.
fn openshift_plugin_timeout(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let subject = pattern!(r"admissionplugin([a-z0-9./-]+)$").captures(paste.behind(start, 120))?;
    let limit = pattern!("[0-9]+s$")
        .find(&paste.normalized[start..at])?
        .as_str();
    let explanation = match subject[1].strip_suffix("admissionwebhook") {
        Some(kind) => explanation!(
            [
                RequestTimeout,
                Timeout,
                UnreachableFromApiserver,
                SlowWebhook,
                TimeoutBudget
            ],
            CheckFile,
            format!(
                "The {kind} webhooks together used up the {limit} that OpenShift allows, before \
                 their own timeouts. The error does not say which."
            )
        )
        .conclusive()
        .fix(
            "List the webhooks that the object meets, then run `webhook-tap check WEBHOOK \
             --probe` on each. Neither Ignore nor a longer timeout lifts this limit.",
        ),
        None => explanation!(
            [RequestTimeout],
            Run("kubectl get --raw '/readyz?verbose'".into()),
            format!(
                "A built-in plugin used up the {limit} that OpenShift allows. It is not one that \
                 calls webhooks."
            )
        ),
    };
    Some(ParsedError::new(explanation, start - subject[0].len()..at))
}
