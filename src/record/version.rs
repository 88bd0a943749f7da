//! A version of Kubernetes, and those from which the apiserver treats a call differently.

use std::fmt;
use std::str::FromStr;

use super::{FailurePolicy, Note, Record, WebhookType};

/// The major and minor version of Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct KubeVersion(pub u32, pub u32);

impl KubeVersion {
    /// The first version that finishes a dial which it no longer needs. Before it, Go gave one up,
    /// even in mid-handshake, once another connection had served the call.
    pub const FINISHES_SPARE_DIALS: Self = Self(1, 32);
    /// The first version that refuses a certificate with a negative serial number.
    pub const REFUSES_NEGATIVE_SERIALS: Self = Self(1, 32);
    /// The first version whose `failurePolicy` covers a patch that does not decode. Before it, that
    /// was an internal error.
    pub const IGNORES_UNDECODABLE_PATCHES: Self = Self(1, 34);

    /// Whether no later version treats calls differently, so that what follows from this one still
    /// holds after an upgrade, which a pod may outlive.
    pub fn is_lasting(self) -> bool {
        self >= Self::IGNORES_UNDECODABLE_PATCHES
    }
}

impl FromStr for KubeVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut numbers = text
            .trim()
            .trim_start_matches('v')
            .split(['.', '-', '+'])
            .map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self(major, minor)),
            _ => Err(format!(
                "{text:?} is not a Kubernetes version; give one such as 1.34"
            )),
        }
    }
}

impl fmt::Display for KubeVersion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.0, self.1)
    }
}

impl Record {
    /// The policy that an apiserver of this version follows for this call, if that can be told.
    pub fn policy_in_force(
        &self,
        configured: Option<FailurePolicy>,
        version: Option<KubeVersion>,
    ) -> Option<FailurePolicy> {
        match version {
            _ if !self.notes.contains(&Note::UndecodablePatch) => configured,
            Some(version) if version >= KubeVersion::IGNORES_UNDECODABLE_PATCHES => configured,
            // A validating webhook's patch is never decoded, so the type must be known too.
            Some(_) if self.webhook_type == Some(WebhookType::Mutating) => {
                Some(FailurePolicy::Fail)
            }
            _ => configured.filter(|policy| *policy == FailurePolicy::Fail),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Effect, Outcome, TraceContext};

    #[test]
    fn an_undecodable_patch_has_an_effect_only_where_it_is_certain() {
        use Effect::{FailedOpen, Rejected, Unknown};
        use FailurePolicy::{Fail, Ignore};
        let mutating = Some(WebhookType::Mutating);
        for (webhook_type, policy, minor, effect) in [
            (mutating, Some(Ignore), Some(34), FailedOpen),
            (mutating, Some(Ignore), Some(33), Rejected),
            (mutating, None, Some(33), Rejected),
            (mutating, Some(Ignore), None, Unknown),
            (mutating, Some(Fail), None, Rejected),
            (None, Some(Ignore), Some(33), Unknown),
        ] {
            let record = Record {
                webhook_type,
                notes: vec![Note::UndecodablePatch],
                ..Record::new(jiff::Timestamp::UNIX_EPOCH, TraceContext::under(None))
            };
            let in_force = record.policy_in_force(policy, minor.map(|minor| KubeVersion(1, minor)));
            assert_eq!(
                Effect::of(Outcome::Failed, None, in_force),
                effect,
                "{policy:?} {minor:?}"
            );
        }
    }
}
