//! The rule for which fields of an object may be shown.

use super::listed::{is_in_schema, is_listed, is_named_secret};
use crate::util::json_pointer::PointerPattern;

/// The annotation in which `kubectl apply` keeps a copy of the whole object.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// A regular expression for a string that holds a copy of an object with secret fields: as
/// JSON, as YAML, or compressed.
pub const OBJECT_COPY_PATTERN: &str =
    r#"(?:"|\s|\\n)(?:env|stringData)\\*"?:|(?:^|")(?:H4sI|UEsDB)"#;

/// How the name of a kind that holds credentials ends, in any group.
pub const CREDENTIAL_ENDINGS: [&str; 7] = [
    "secret",
    "token",
    "credential",
    "password",
    "apikey",
    "accesskey",
    "privatekey",
];

/// The fields that may be shown of any object, with all that is in them.
const ALWAYS_SHOWN: &[&[&str]] = &[
    &["apiVersion"],
    &["kind"],
    &["type"],
    &["metadata", "name"],
    &["metadata", "generateName"],
    &["metadata", "namespace"],
    &["metadata", "uid"],
    &["metadata", "resourceVersion"],
    &["metadata", "generation"],
    &["metadata", "finalizers"],
    &["metadata", "ownerReferences"],
    &["spec", "audiences"],
    &["spec", "expirationSeconds"],
    &["spec", "boundObjectRef"],
];

/// The top-level fields of built-in kinds that are known to be secret, each with its kind.
const SECRET_FIELDS: [(&str, &str, Visibility); 3] = [
    ("Secret", "data", Visibility::SecretBase64),
    ("Secret", "stringData", Visibility::Secret),
    ("PodExecOptions", "command", Visibility::Secret),
];

/// A field with more keys than this is secret. It bounds the work for a patch's path, which the
/// webhook chooses. `serde_json` reads nothing deeper.
const MAX_DEPTH: usize = 128;

/// Whether a field's value may be shown, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Visibility {
    Shown,
    /// Not on the list of what may be shown, though not known to be secret.
    Unlisted,
    /// Unlisted, and its keys can hold values too, as those of `managedFields` do.
    UnlistedWithKeys,
    /// The value of an environment variable.
    EnvValue,
    Secret,
    /// Secret, and of a type that must be valid base64.
    SecretBase64,
}

/// The rule for the fields of the objects of one kind.
///
/// Fields that are known to be secret are withheld, and those in `ALWAYS_SHOWN` are shown.
/// `shows_only_listed` and `withholds_free_text` decide about all the rest.
#[derive(Clone, Debug, Default)]
pub struct FieldRule<'a> {
    pub kind: String,
    /// True for an object that holds credentials, or that might.
    pub shows_only_listed: bool,
    /// Whether, of any other object, only the strings that `listed` names are shown.
    pub withholds_free_text: bool,
    /// The fields whose free text the user asked for, with `--keep`.
    pub also_shown: &'a [PointerPattern],
    /// Whether the user asked for the values of environment variables, with `--keep-env`.
    pub shows_env: bool,
    /// The fields that the user named as secret, with `--redact`.
    pub also_secret: &'a [PointerPattern],
}

impl FieldRule<'_> {
    /// The default rule for a kind.
    pub fn for_kind(kind: &str) -> Self {
        Self {
            kind: kind.into(),
            shows_only_listed: names_credentials(kind),
            ..Self::default()
        }
    }

    /// The visibility of the field that these keys lead to, from the top of the object.
    pub fn visibility(&self, keys: &[String]) -> Visibility {
        for (kind, field, visibility) in SECRET_FIELDS {
            if self.kind == kind && is_within(keys, &[field]) {
                return visibility;
            }
        }
        if keys.len() > MAX_DEPTH || self.also_secret.iter().any(|field| field.covers(keys)) {
            return Visibility::Secret;
        }
        if is_env_value(keys) {
            if self.shows_only_listed {
                return Visibility::Secret;
            }
            if !self.shows_env {
                return Visibility::EnvValue;
            }
        }
        if !self.shows_only_listed || is_always_shown(keys) {
            Visibility::Shown
        } else if is_within(keys, &["metadata", "managedFields"]) {
            Visibility::UnlistedWithKeys
        } else {
            Visibility::Unlisted
        }
    }

    /// The visibility of a string in that field, which also depends on what the string looks like.
    pub fn string_visibility(&self, keys: &[String], text: &str) -> Visibility {
        match self.visibility(keys) {
            Visibility::Shown if self.may_be_free_text(keys) && !is_listed(keys, text) => {
                Visibility::Unlisted
            }
            visibility => visibility,
        }
    }

    /// The visibility of a number in that field. Policies decide by numbers, and few are secret.
    pub fn number_visibility(&self, keys: &[String]) -> Visibility {
        match self.visibility(keys) {
            Visibility::Shown if is_named_secret(keys) && self.may_be_free_text(keys) => {
                Visibility::Unlisted
            }
            visibility => visibility,
        }
    }

    fn may_be_free_text(&self, keys: &[String]) -> bool {
        self.withholds_free_text
            && !is_always_shown(keys)
            && !is_env_value(keys)
            && !self.also_shown.iter().any(|field| field.covers(keys))
    }
}

fn is_within(keys: &[String], field: &[&str]) -> bool {
    keys.get(..field.len()).is_some_and(|start| start == field)
}

fn is_always_shown(keys: &[String]) -> bool {
    ALWAYS_SHOWN.iter().any(|field| is_within(keys, field))
}

/// Whether the field is inside an `env`, and is not a variable's name or its reference to a value.
///
/// Custom resources also have `env` as a map, or as a list of `NAME=value`. In a CRD's schema, an
/// `env` only describes such a field.
pub(super) fn is_env_value(keys: &[String]) -> bool {
    let is_in_env = (0..keys.len()).any(|start| match &keys[start..] {
        [env, _, field, ..] if env == "env" => field != "name" && field != "valueFrom",
        [env, _] => env == "env",
        _ => false,
    });
    is_in_env && !is_in_schema(keys)
}

/// Whether a kind, resource or subresource of this name holds credentials.
pub fn names_credentials(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let mut stem = name.as_str();
    for suffix in ["s", "list", "review", "request", "s"] {
        stem = stem.strip_suffix(suffix).unwrap_or(stem);
    }
    CREDENTIAL_ENDINGS.iter().any(|end| stem.ends_with(end))
}

/// Whether the text is gzip or zip in base64. Rancher and others keep a copy of the object so.
pub fn is_compressed(text: &str) -> bool {
    text.starts_with("H4sI") || text.starts_with("UEsDB")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::json_pointer::JsonPointer;

    fn visibility(rule: &FieldRule<'_>, pointer: &str) -> Visibility {
        rule.visibility(&pointer.parse::<JsonPointer>().unwrap().keys())
    }

    #[test]
    fn a_kind_holds_credentials_if_it_is_named_after_them() {
        let holding = "Secret secrets TokenReview tokenreviews TokenRequest token SealedSecret \
            OAuthAccessToken TokenCredentialRequest CloudCredentials";
        for name in holding.split(' ') {
            assert!(names_credentials(name), "{name}");
        }
        for name in "Pod ConfigMap SecretStore SubjectAccessReview status".split(' ') {
            assert!(!names_credentials(name), "{name}");
        }
    }

    #[test]
    fn of_credentials_only_what_is_listed_is_shown() {
        let rule = FieldRule {
            shows_env: true,
            ..FieldRule::for_kind("Secret")
        };
        for (pointer, expected) in [
            ("/metadata/name", Visibility::Shown),
            ("/metadata/ownerReferences/0/name", Visibility::Shown),
            ("/metadata/labels/app", Visibility::Unlisted),
            ("/metadata/managedFields", Visibility::UnlistedWithKeys),
            ("/refreshToken", Visibility::Unlisted),
            ("/data/key", Visibility::SecretBase64),
            ("/stringData/key", Visibility::Secret),
            ("/spec/env/0/value", Visibility::Secret),
        ] {
            assert_eq!(visibility(&rule, pointer), expected, "{pointer}");
        }
    }

    #[test]
    fn env_values_are_withheld_in_a_list_or_a_map_and_their_names_are_not() {
        let rule = FieldRule::for_kind("Widget");
        for (pointer, expected) in [
            ("/spec/containers/0/env/0/value", Visibility::EnvValue),
            ("/spec/env/PASSWORD", Visibility::EnvValue),
            ("/spec/env/0", Visibility::EnvValue),
            ("/spec/env/0/name", Visibility::Shown),
            ("/spec/env/0/valueFrom/secretKeyRef/key", Visibility::Shown),
            ("/metadata/labels/env", Visibility::Shown),
            ("/openAPIV3Schema/properties/env/type", Visibility::Shown),
            ("/data/key", Visibility::Shown),
        ] {
            assert_eq!(visibility(&rule, pointer), expected, "{pointer}");
        }
    }

    #[test]
    fn a_field_that_the_user_named_is_secret_even_where_env_values_are_kept() {
        let rule = FieldRule {
            shows_env: true,
            also_secret: &["/a/env/*/value".parse().unwrap()],
            ..FieldRule::for_kind("Pod")
        };
        assert_eq!(visibility(&rule, "/a/env/0/value"), Visibility::Secret);
        assert_eq!(visibility(&rule, "/b/env/0/value"), Visibility::Shown);
    }
}
