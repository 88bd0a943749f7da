//! Why the apiserver refused a request, read from the status code and message of its answer.
//!
//! A `Status` has no field that names a webhook or a policy, so its sentence is all there is.
//! This reads the sentence exactly as the apiserver sent it. `diagnose` reads pasted ones.

use super::call_error::{CallError, CallErrorKind};
use super::{diagnose, pattern};
use crate::record::Cause;
use crate::record::finding_code::Code;

/// What the apiserver said of a request that it did not carry out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal<'a> {
    /// A webhook answered without `allowed`. `message` is its own, if it gave one.
    WebhookDenied {
        webhook: &'a str,
        message: Option<&'a str>,
    },
    /// The call to an admission webhook failed, and its `failurePolicy` is Fail.
    CallFailed {
        webhook: &'a str,
        error: CallError<'a>,
    },
    /// A mutating webhook's patch could not be used. The apiserver seldom says whose it was.
    InvalidPatch {
        webhook: Option<&'a str>,
    },
    /// A webhook with side effects matches the dry run, and was not called.
    DryRunUnsupported {
        webhook: &'a str,
    },
    /// The call to a conversion webhook failed, or it did not convert the object.
    ConversionFailed(CallError<'a>),
    /// A `matchCondition` of an unnamed webhook could not be evaluated.
    MatchConditionFailed(ExpressionErrors<'a>),
    /// A ValidatingAdmissionPolicy denied the request, or could not be evaluated.
    PolicyDenied(PolicyMessage<'a>),
    /// One of the apiserver's own admission plugins forbids the object.
    Forbidden(AdmissionPlugin),
    /// The user lacks a permission. `resource` may also be a non-resource URL.
    PermissionDenied {
        verb: &'a str,
        resource: &'a str,
    },
    /// The object did not decode, or failed validation.
    Invalid,
    Unauthenticated,
    NotFound,
    /// The object exists already, or has changed since it was read.
    Conflict,
    Throttled,
    /// The whole request ran out of time.
    RequestTimeout,
    /// The apiserver's proxy dialled a Service, and failed.
    ServiceUnreachable(CallError<'a>),
    /// The apiserver's proxy found no port or endpoint of the Service that it would dial.
    ServiceNotDialled,
    /// Another 5xx.
    ServerError,
    /// No answer came from the apiserver.
    NoAnswer,
    Other,
}

/// The built-in admission plugins that callers tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdmissionPlugin {
    PodSecurity,
    ResourceQuota,
    ServiceAccount,
    Other,
}

/// What a ValidatingAdmissionPolicy said, in a denial or in a warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyMessage<'a> {
    pub policy: &'a str,
    /// Absent if the policy itself is misconfigured.
    pub binding: Option<&'a str>,
    pub message: &'a str,
}

/// The apiserver's list of the CEL expressions that failed, each with its error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpressionErrors<'a>(&'a str);

/// What stands between a failed CEL expression and its error.
const EXPRESSION_FAILED: &str = "' resulted in error: ";

impl<'a> Refusal<'a> {
    /// Reads an answer. `status` is `None` if there was none.
    pub fn read(status: Option<u16>, message: &'a str) -> Self {
        let Some(status) = status else {
            return Self::NoAnswer;
        };
        // A webhook or a policy may deny with any status, so the sentence comes first.
        Self::of_sentence(message).unwrap_or_else(|| match status {
            400 | 422 => Self::Invalid,
            401 => Self::Unauthenticated,
            403 => Self::Forbidden(AdmissionPlugin::Other),
            404 => Self::NotFound,
            409 => Self::Conflict,
            429 => Self::Throttled,
            500 if is_about_a_patch(message) => Self::InvalidPatch { webhook: None },
            504 => Self::RequestTimeout,
            500.. => Self::ServerError,
            _ => Self::Other,
        })
    }

    /// Reads a refusal that an Event or a condition quotes, which keeps no status code.
    pub fn quoted_in(message: &'a str) -> Self {
        Self::of_sentence(message).unwrap_or(Self::Other)
    }

    /// The earliest known phrase decides, since what follows it may quote any other.
    fn of_sentence(message: &'a str) -> Option<Self> {
        let opening = pattern!(
            r#"(?x)
            admission\ webhook\ "(?<answered>[^"]*)"\x20
            | failed\ calling\ webhook\ "(?<called>[^"]*)":\x20
            | (?<conversion>conversion\ webhook\ for\ .*?\ (?:failed:|returned)\x20)
            | (?<forbidden>(?:^|\ is\ )forbidden:\x20)
            | (?<invalid>\ is\ invalid:\x20)
            | (?<unreachable>error\ trying\ to\ reach\ service:\x20)
            | (?<undialled>^no\ endpoints\ available | ^no\ service\ port | address\ not\ allowed)
            | Timeout:\ request\ did\ not\ complete\ within"#
        );
        let found = opening.captures(message)?;
        let rest = &message[found.get(0)?.end()..];
        let group = |name| found.name(name).map(|group| group.as_str());
        if let Some(webhook) = group("answered") {
            Self::of_webhook(webhook, rest)
        } else if let Some(webhook) = group("called") {
            let error = CallError::of_webhook(rest);
            Some(Self::CallFailed { webhook, error })
        } else if group("conversion").is_some() {
            Some(Self::ConversionFailed(CallError::of_webhook(rest)))
        } else if group("forbidden").is_some() {
            Some(Self::of_forbidden(rest))
        } else if group("invalid").is_some() {
            Some(Self::Invalid)
        } else if group("unreachable").is_some() {
            Some(Self::ServiceUnreachable(CallError::of_transport(rest)))
        } else if group("undialled").is_some() {
            Some(Self::ServiceNotDialled)
        } else {
            Some(Self::RequestTimeout)
        }
    }

    /// Reads what follows `admission webhook "NAME" `.
    fn of_webhook(webhook: &'a str, rest: &'a str) -> Option<Self> {
        if let Some(rest) = rest.strip_prefix("denied the request") {
            let message = rest.strip_prefix(": ");
            Some(Self::WebhookDenied { webhook, message })
        } else if rest.starts_with("does not support dry run") {
            Some(Self::DryRunUnsupported { webhook })
        } else if rest.starts_with("attempted to modify the object") {
            Some(Self::InvalidPatch {
                webhook: Some(webhook),
            })
        } else {
            None
        }
    }

    /// Reads what follows `is forbidden: `.
    fn of_forbidden(reason: &'a str) -> Self {
        let permission = pattern!(r#"^User ".*?" cannot (\S+) (?:resource|path) "([^"]*)""#);
        if let Some(found) = permission.captures(reason) {
            let (_, [verb, resource]) = found.extract();
            return Self::PermissionDenied { verb, resource };
        }
        if let Some(denial) = PolicyMessage::read(reason, " denied request: ") {
            return Self::PolicyDenied(denial);
        }
        if pattern!(r"^\[?expression '").is_match(reason) {
            return Self::MatchConditionFailed(ExpressionErrors(reason));
        }
        let quota = pattern!("^(?:exceeded|failed|insufficient|status unknown for) quota");
        Self::Forbidden(if reason.starts_with("violates PodSecurity") {
            AdmissionPlugin::PodSecurity
        } else if quota.is_match(reason) {
            AdmissionPlugin::ResourceQuota
        } else if reason.starts_with("error looking up service account") {
            AdmissionPlugin::ServiceAccount
        } else {
            AdmissionPlugin::Other
        })
    }

    /// The webhook that the apiserver names.
    pub fn webhook(&self) -> Option<&'a str> {
        match *self {
            Self::WebhookDenied { webhook, .. }
            | Self::CallFailed { webhook, .. }
            | Self::DryRunUnsupported { webhook } => Some(webhook),
            Self::InvalidPatch { webhook } => webhook,
            _ => None,
        }
    }

    /// The error of the call that the apiserver made, to a webhook or to a Service.
    pub fn call_error(&self) -> Option<CallError<'a>> {
        match *self {
            Self::CallFailed { error, .. }
            | Self::ConversionFailed(error)
            | Self::ServiceUnreachable(error) => Some(error),
            _ => None,
        }
    }

    /// Whether a webhook or a policy denied the request. The status code is then its choice.
    pub fn is_denial(&self) -> bool {
        matches!(self, Self::WebhookDenied { .. } | Self::PolicyDenied(_))
    }

    /// Whether the request, or one call within it, used up its time.
    pub fn is_timeout(&self) -> bool {
        let kind = self.call_error().map(|error| error.kind);
        *self == Self::RequestTimeout || kind == Some(CallErrorKind::Timeout)
    }

    /// Whether a webhook's call or answer ended the request, or may have used up its time.
    pub fn involves_a_call(&self) -> bool {
        matches!(
            self,
            Self::WebhookDenied { .. }
                | Self::CallFailed { .. }
                | Self::InvalidPatch { .. }
                | Self::ConversionFailed(_)
                | Self::RequestTimeout
        )
    }
}

impl<'a> PolicyMessage<'a> {
    /// Reads the warning that a binding with the action Warn causes.
    pub fn in_warning(warning: &'a str) -> Option<Self> {
        Self::read(warning.strip_prefix("Validation failed for ")?, ": ")
    }

    /// `separator` stands between the names and the message.
    fn read(text: &'a str, separator: &str) -> Option<Self> {
        let names = pattern!("^ValidatingAdmissionPolicy '([^']*)'(?: with binding '([^']*)')?");
        let names = names.captures(text)?;
        Some(Self {
            policy: names.get(1)?.as_str(),
            binding: names.get(2).map(|binding| binding.as_str()),
            message: text[names[0].len()..].strip_prefix(separator)?,
        })
    }

    /// Whether an expression could not be compiled or evaluated, as opposed to being false.
    pub fn is_expression_error(&self) -> bool {
        self.message.contains(EXPRESSION_FAILED) || self.message.starts_with("compilation")
    }
}

impl<'a> ExpressionErrors<'a> {
    /// The key that the expression with this ending did not find.
    ///
    /// A key may hold any text, so its end is not looked for: the errors of later expressions, if
    /// there are any, follow it.
    pub fn missing_key(&self, ending: &str) -> Option<&'a str> {
        let (_, rest) = self.0.split_once(&format!("{ending}{EXPRESSION_FAILED}"))?;
        rest.strip_prefix("no such key: ")
    }

    /// The error of the expression with this ending.
    pub fn error(&self, ending: &str) -> Option<&'a str> {
        let (_, rest) = self.0.split_once(&format!("{ending}{EXPRESSION_FAILED}"))?;
        Some(match rest.split_once(", expression '") {
            Some((error, _)) => error,
            None if self.0.starts_with('[') => rest.strip_suffix(']').unwrap_or(rest),
            None => rest,
        })
    }
}

fn is_about_a_patch(message: &str) -> bool {
    let diagnoses = diagnose(message);
    let likeliest = diagnoses.first().and_then(|first| first.causes.first());
    matches!(
        likeliest,
        Some(Code::Cause(Cause::InvalidPatch | Cause::PatchDoesNotApply))
    )
}

/// How the apiserver's log starts the line about a call that failed open.
const FAILED_OPEN: &str = "Failed calling webhook, failing open ";

/// The webhook and the error in such a line.
pub fn failed_open_in_log(line: &str) -> Option<(&str, &str)> {
    line.split_once(FAILED_OPEN)?.1.split_once(": ")
}

/// Whether the message says that this object, which the refused one needs, does not exist.
pub fn says_not_found(message: &str, kind: &str, plural: &str, name: &str) -> bool {
    let (message, kind) = (message.to_lowercase(), kind.to_lowercase());
    let phrases = [
        format!("{kind} \"{name}\" not found"),
        format!("{plural} \"{name}\" not found"),
        format!("no {kind} with name {name} "),
    ];
    phrases.iter().any(|phrase| message.contains(phrase))
}

/// Whether a validation error complains of the field at `path`, or of its lack if it `was_removed`.
pub fn complains_of_field(message: &str, path: &[String], was_removed: bool) -> bool {
    let Some((name, parent)) = path.split_last() else {
        return false;
    };
    let is_missed = was_removed && message.contains(&field_path(parent)) && message.contains(name);
    let field = field_path(path);
    let is_named = |end| message.contains(&format!("{field}{end}"));
    is_missed || [':', '.', '['].into_iter().any(is_named)
}

/// Whether a validation error complains of a whole object or list that the field at `path` is in.
pub fn complains_of_parent(message: &str, path: &[String]) -> bool {
    (1..path.len()).any(|length| message.contains(&format!(" {}:", field_path(&path[..length]))))
}

/// A path as validation writes it: `spec.containers[0].image`.
fn field_path(path: &[String]) -> String {
    let segment = |segment: &String| match segment.parse::<usize>() {
        Ok(index) => format!("[{index}]"),
        Err(_) => format!(".{segment}"),
    };
    let joined: String = path.iter().map(segment).collect();
    joined.trim_start_matches('.').into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forbidden(reason: &str) -> String {
        format!("pods \"web\" is forbidden: {reason}")
    }

    #[test]
    fn a_denial_is_a_denial_whatever_its_status_and_whatever_it_quotes() {
        let quoted = r#"failed calling webhook "b": pods "p" is forbidden: exceeded quota"#;
        let message = format!("admission webhook \"a\" denied the request: {quoted}");
        for status in [400, 401, 403, 409, 429, 500, 504] {
            let expected = Refusal::WebhookDenied {
                webhook: "a",
                message: Some(quoted),
            };
            assert_eq!(Refusal::read(Some(status), &message), expected);
        }
        let event = format!("Error creating: {message}");
        assert_eq!(Refusal::quoted_in(&event).webhook(), Some("a"));
    }

    #[test]
    fn a_policy_or_a_validation_error_that_quotes_a_webhook_names_none() {
        let quoted = r#"admission webhook "a" denied the request: no"#;
        let names = "ValidatingAdmissionPolicy 'p' with binding 'b'";
        let expected = PolicyMessage {
            policy: "p",
            binding: Some("b"),
            message: quoted,
        };
        let denial = forbidden(&format!("{names} denied request: {quoted}"));
        assert_eq!(
            Refusal::read(Some(422), &denial),
            Refusal::PolicyDenied(expected)
        );
        let warning = format!("Validation failed for {names}: {quoted}");
        assert_eq!(PolicyMessage::in_warning(&warning), Some(expected));
        let invalid = format!("Pod \"web\" is invalid: spec.x: Invalid value: {quoted}");
        assert_eq!(Refusal::read(Some(422), &invalid), Refusal::Invalid);
    }

    #[test]
    fn what_is_forbidden_says_by_whom() {
        let plugin = Refusal::Forbidden;
        for (reason, expected) in [
            (
                "violates PodSecurity \"baseline:latest\"",
                plugin(AdmissionPlugin::PodSecurity),
            ),
            ("exceeded quota: q", plugin(AdmissionPlugin::ResourceQuota)),
            (
                "error looking up service account n/quota",
                plugin(AdmissionPlugin::ServiceAccount),
            ),
            (
                "no PriorityClass with name high was found",
                plugin(AdmissionPlugin::Other),
            ),
            (
                r#"User "u" cannot get resource "services/proxy" in API group """#,
                Refusal::PermissionDenied {
                    verb: "get",
                    resource: "services/proxy",
                },
            ),
        ] {
            assert_eq!(Refusal::read(Some(403), &forbidden(reason)), expected);
        }
    }

    #[test]
    fn the_status_decides_what_no_sentence_does() {
        let bad_patch =
            "Internal error occurred: add operation does not apply: doc is missing path";
        for (status, message, expected) in [
            (None, "cannot reach the apiserver", Refusal::NoAnswer),
            (
                Some(400),
                "strict decoding error: unknown field",
                Refusal::Invalid,
            ),
            (Some(404), "services \"w\" not found", Refusal::NotFound),
            (
                Some(409),
                "services \"w\" already exists",
                Refusal::Conflict,
            ),
            (Some(429), "Too many requests", Refusal::Throttled),
            (
                Some(500),
                bad_patch,
                Refusal::InvalidPatch { webhook: None },
            ),
            (
                Some(500),
                "etcdserver: leader changed",
                Refusal::ServerError,
            ),
            (
                Some(503),
                "no endpoints available for service \"w\"",
                Refusal::ServiceNotDialled,
            ),
            (Some(504), "", Refusal::RequestTimeout),
        ] {
            assert_eq!(Refusal::read(status, message), expected, "{message}");
        }
    }

    #[test]
    fn each_failed_expression_has_its_own_error() {
        let message = forbidden(
            "[expression 'a' resulted in error: no such key: x, expression 'b' resulted in \
             error: division by zero]",
        );
        let Refusal::MatchConditionFailed(errors) = Refusal::read(Some(403), &message) else {
            panic!("{message}");
        };
        assert_eq!(errors.error("a"), Some("no such key: x"));
        assert_eq!(errors.error("b"), Some("division by zero"));
        assert_eq!(errors.error("c"), None);
        assert!(errors.missing_key("a").unwrap().starts_with('x'));
        assert_eq!(errors.missing_key("b"), None);
    }

    #[test]
    fn a_field_is_complained_of_by_its_whole_name() {
        let message = "Pod \"web\" is invalid: spec.containers[0].imagePullPolicy: Unsupported";
        let path = |last: &str| ["spec", "containers", "0", last].map(String::from);
        assert!(complains_of_field(message, &path("imagePullPolicy"), false));
        assert!(!complains_of_field(message, &path("image"), false));
    }
}
