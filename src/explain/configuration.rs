//! Errors from writing a webhook's own configuration, or a CRD's conversion settings.

use super::pasted_text::Paste;
use super::pattern;
use super::explanation::{Reading, reading};
use super::scan::Statement;
use crate::record::finding_code::Fault::*;

pub const OPENING: &str = concat!(
    r"cabundle\)?:(?:invalidvalue|invalidtype|decodebase64)|webhookconfiguration:illegalbase64|conflicts?with",
    r"|matchconditions\[[0-9]+\]\.expression:invalidvalue|existsandcannotbeimported",
);

/// `start..at` is one of the openings.
pub fn read(paste: &Paste, start: usize, at: usize) -> Option<Statement> {
    let opening = &paste.key[start..at];
    let reading = if opening.starts_with("conflict") {
        return conflict(paste, start, at);
    } else if opening.starts_with("matchconditions") {
        let established = "The apiserver refused the configuration: an expression in its `matchConditions` does not compile.";
        let command = "kubectl apply --dry-run=server -f FILE";
        reading!([MatchConditionFailed], Run(command.into()), established)
    } else if opening.starts_with("exists") {
        return unowned(paste, start, at);
    } else if opening.contains("base64") || opening.ends_with("invalidtype") {
        bad_bundle(
            "The manifest's `caBundle` is not base64. A placeholder such as `${CA_BUNDLE}` may not have been filled in.",
        )
    } else if !opening.starts_with("cabundle") {
        return None;
    } else if pattern!(r"^:(?:\[\]byte\{0xa\}|cg==)").is_match(paste.ahead(at, 20)) {
        bad_bundle(
            "The manifest's `caBundle` is the placeholder `Cg==`, one line break. Since Kubernetes 1.31 it may not replace a good CA.",
        )
    } else {
        bad_bundle(
            "The apiserver refused the manifest's `caBundle`, which holds no PEM certificate.",
        )
    };
    Some(Statement::new(reading, start..at))
}

fn bad_bundle(established: &'static str) -> Reading {
    reading!([CaBundleInvalid], Run("grep -n caBundle FILE".into()), established)
        .fix("Remove `caBundle` from the manifest and leave it to the injector, or put the real CA there in base64.")
}

/// Server-side apply lists, for each other manager, the fields that it owns.
fn conflict(paste: &Paste, start: usize, at: usize) -> Option<Statement> {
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
            "Force the conflict (`--force-conflicts`), or add the enforcer's terms to the manifest's `namespaceSelector`, or opt out with the annotation `admissions.enforcer/disabled: \"true\"` on the configuration.",
        ),
        _ => (
            manager,
            "If that is a controller, leave the field out of the manifest. If it was a one-time edit, take the field back with `--force-conflicts`.",
        ),
    };
    let established = format!(
        "No call failed: {writer} also writes {field} in this webhook's configuration, so server-side apply refuses to change it."
    );
    Some(Statement {
        webhook: owned.get(2).map(|name| name.as_str().to_owned()),
        ..Statement::new(
            reading!([ContestedConfiguration], Check, established).fix(fix),
            start..at + owned[0].len(),
        )
    })
}

/// Helm found a configuration that is not of this release.
fn unowned(paste: &Paste, start: usize, at: usize) -> Option<Statement> {
    let subject = pattern!(r"(?:mutating|validating)webhookconfiguration[a-z0-9.-]+innamespace$")
        .find(paste.behind(start, 320))?;
    let established = "No call failed: a webhook configuration of this name exists, and Helm does not count it as this release's.";
    let reading = reading!([OrphanedConfiguration, ContestedConfiguration], Check, established)
        .fix("If an earlier install left it behind, back it up and delete it. If another release uses it, do not install a second copy.");
    Some(Statement::new(reading, start - subject.len()..at))
}
