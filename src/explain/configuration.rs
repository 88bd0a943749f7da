//! Errors from writing a webhook's own configuration, or a CRD's conversion settings.

use super::explanation::{Explanation, explanation};
use super::pasted_text::PastedText;
use super::pattern;
use super::scan::ParsedError;
use crate::record::finding_code::Fault::*;

/// How the errors that this module reads start, as a pattern for normalized text.
pub const ERROR_START: &str = concat!(
    r"cabundle\)?:(?:invalidvalue|invalidtype|decodebase64)",
    r"|webhookconfiguration:illegalbase64|conflicts?with",
    r"|matchconditions\[[0-9]+\]\.expression:invalidvalue|existsandcannotbeimported",
);

/// Reads the error whose start, `start..at`, matched `ERROR_START`.
pub fn read(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let opening = &paste.normalized[start..at];
    let explanation = if opening.starts_with("conflict") {
        return conflict(paste, start, at);
    } else if opening.starts_with("matchconditions") {
        let established = "The apiserver refused the configuration: an expression in its \
                           `matchConditions` does not compile.";
        let command = "kubectl apply --dry-run=server -f FILE";
        explanation!([MatchConditionFailed], Run(command.into()), established)
    } else if opening.starts_with("exists") {
        return not_of_this_release(paste, start, at);
    } else if opening.contains("base64") || opening.ends_with("invalidtype") {
        bad_bundle(
            "The manifest's `caBundle` is not base64. A placeholder such as `${CA_BUNDLE}` may \
             not have been filled in.",
        )
    } else if !opening.starts_with("cabundle") {
        return None;
    } else if pattern!(r"^:(?:\[\]byte\{0xa\}|cg==)").is_match(paste.ahead(at, 20)) {
        bad_bundle(
            "The manifest's `caBundle` is the placeholder `Cg==`, one line break. Since \
             Kubernetes 1.31 it may not replace a good CA.",
        )
    } else {
        bad_bundle(
            "The apiserver refused the manifest's `caBundle`, which holds no PEM certificate.",
        )
    };
    Some(ParsedError::new(explanation, start..at))
}

fn bad_bundle(established: &'static str) -> Explanation {
    explanation!(
        [CaBundleInvalid],
        Run("grep -n caBundle FILE".into()),
        established
    )
    .fix(
        "Remove `caBundle` from the manifest and leave it to the injector, or put the real CA \
         there in base64.",
    )
}

/// Reads a conflict of server-side apply, which lists the fields that each other manager owns.
fn conflict(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let owned = pattern!(concat!(
        r"^([a-z0-9][a-z0-9._/-]*?)(?:using[a-z0-9./]+(?:at[0-9t:-]+z)?)?:[-*~]?",
        r"(?:\.webhooks\[name=(?:([a-z0-9][a-z0-9.-]*)|[^\]]*)\]|\.spec\.conversion\.webhook)",
        r"(\.clientconfig\.cabundle|\.namespaceselector|\.failurepolicy|\.rules)?"
    ));
    let owned = owned.captures(paste.ahead(at, 600))?;
    let manager = &owned[1];
    let field = match owned.get(3).map(|field| field.as_str()) {
        Some(".clientconfig.cabundle") => "`caBundle`",
        Some(".namespaceselector") => "`namespaceSelector`",
        Some(".failurepolicy") => "`failurePolicy`",
        Some(".rules") => "`rules`",
        _ => "a field",
    };
    let (writer, fix) = match manager {
        "admissionsenforcer" => (
            "AKS's admissions enforcer (admissionsenforcer)",
            "Force the conflict (`--force-conflicts`), or add the enforcer's terms to the \
             manifest's `namespaceSelector`, or opt out with the annotation \
             `admissions.enforcer/disabled: \"true\"` on the configuration.",
        ),
        _ => (
            manager,
            "If that is a controller, leave the field out of the manifest. If it was a one-time \
             edit, take the field back with `--force-conflicts`.",
        ),
    };
    let established = format!(
        "No call failed: {writer} also writes {field} in this webhook's configuration, so \
         server-side apply refuses to change it."
    );
    Some(ParsedError {
        webhook: owned.get(2).map(|name| name.as_str().to_owned()),
        ..ParsedError::new(
            explanation!([ContestedConfiguration], Check, established).fix(fix),
            start..at + owned[0].len(),
        )
    })
}

/// Reads Helm's error for a configuration that belongs to no release, or to another.
fn not_of_this_release(paste: &PastedText, start: usize, at: usize) -> Option<ParsedError> {
    let subject = pattern!(r"(?:mutating|validating)webhookconfiguration[a-z0-9.-]+innamespace$")
        .find(paste.behind(start, 320))?;
    let established = "No call failed: a webhook configuration of this name exists, and Helm \
                       does not count it as this release's.";
    let explanation = explanation!(
        [OrphanedConfiguration, ContestedConfiguration],
        Check,
        established
    )
    .fix(
        "If an earlier install left it behind, back it up and delete it. If another release uses \
         it, do not install a second copy.",
    );
    Some(ParsedError::new(explanation, start - subject.len()..at))
}
