//! What a capture keeps of each place in an object.

use std::str::FromStr;

use crate::util::json_diff::steps;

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
    /// Even the keys go, since those of `managedFields` can hold values.
    Drop,
}

pub struct Rules<'a> {
    pub named: &'a [FieldPath],
    pub kind: String,
    pub only_known_safe: bool,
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
        let is_named = |FieldPath(named): &FieldPath| {
            let mut pairs = named.iter().zip(path);
            named.len() == path.len() && pairs.all(|(want, step)| want == "*" || want == step)
        };
        let is = |kind: &str, field: &str| self.kind == kind && path == [field];
        match around {
            Rule::Blank | Rule::BlankAsBase64 | Rule::Drop => around,
            _ if is("Secret", "data") => Rule::BlankAsBase64,
            _ if is("Secret", "stringData") || is("PodExecOptions", "command") => Rule::Blank,
            _ if matches!(path, [.., list, _, field] if list == "env" && field == "value") => {
                Rule::Blank
            }
            _ if self.named.iter().any(is_named) => Rule::Blank,
            Rule::Doubt if path == ["metadata", "managedFields"] => Rule::Drop,
            Rule::Doubt if KNOWN_SAFE.iter().any(|safe| path == *safe) => Rule::Keep,
            _ => around,
        }
    }
}
