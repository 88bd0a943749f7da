//! What a capture keeps of each place in an object.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::util::json_diff::steps;

/// What a capture holds of `env` values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EnvValues {
    /// Nothing, as in version 1.
    #[default]
    Redacted,
    /// A checksum of each that the webhook wrote.
    Checksums,
    Kept,
}

/// A place in an object, in which `*` stands for any key or index.
#[derive(Clone, Debug)]
pub struct FieldPath(Vec<String>);

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let mut path = if text.starts_with('/') {
            steps(text)
        } else {
            text.split(['.', '[', ']']).map(Into::into).collect()
        };
        path.retain(|step| !step.is_empty() && step != "$");
        for prefix in ["request", "object"] {
            path.drain(..usize::from(path.len() > 1 && path[0] == prefix));
        }
        if path.is_empty() {
            Err(
                "give a path within the object, such as /spec/token or /spec/users/*/password"
                    .into(),
            )
        } else {
            Ok(Self(path))
        }
    }
}

impl FieldPath {
    pub fn names(&self, path: &[String]) -> bool {
        self.0.len() == path.len() && self.covers(path)
    }

    /// Whether `path` is this place, or lies within it.
    pub fn covers(&self, path: &[String]) -> bool {
        let mut pairs = self.0.iter().zip(path);
        self.0.len() <= path.len() && pairs.all(|(want, step)| want == "*" || want == step)
    }
}

pub fn is_env_value(path: &[String]) -> bool {
    matches!(path, [.., list, _, field] if list == "env" && field == "value")
}

/// Of an object that holds credentials, only these keep their values.
const KNOWN_SAFE: &[&[&str]] = &[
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Keep,
    /// Not known to be safe. The shape is kept, so that a webhook can still decode the object.
    Doubt,
    Blank,
    BlankAsBase64,
    /// In a request, or where there is no checksum for it, the same as `Blank`.
    Checksum,
    /// Even the keys go, since those of `managedFields` can hold values.
    Drop,
}

pub struct Rules<'a> {
    pub named: &'a [FieldPath],
    pub kind: String,
    pub only_known_safe: bool,
    pub env_values: EnvValues,
}

impl Rules<'_> {
    pub fn at_root(&self) -> Rule {
        if self.only_known_safe {
            Rule::Doubt
        } else {
            Rule::Keep
        }
    }

    /// The rule at `path`, given that of the object or list around it.
    pub fn at(&self, path: &[String], around: Rule) -> Rule {
        let is = |kind: &str, field: &str| self.kind == kind && path == [field];
        match around {
            Rule::Blank | Rule::BlankAsBase64 | Rule::Drop => around,
            _ if is("Secret", "data") => Rule::BlankAsBase64,
            _ if is("Secret", "stringData") || is("PodExecOptions", "command") => Rule::Blank,
            _ if self.named.iter().any(|named| named.names(path)) => Rule::Blank,
            Rule::Checksum => Rule::Blank,
            _ if is_env_value(path) => match self.env_values {
                EnvValues::Redacted => Rule::Blank,
                EnvValues::Checksums => Rule::Checksum,
                EnvValues::Kept => around,
            },
            Rule::Doubt if path == ["metadata", "managedFields"] => Rule::Drop,
            Rule::Doubt if KNOWN_SAFE.iter().any(|safe| path == *safe) => Rule::Keep,
            _ => around,
        }
    }
}
