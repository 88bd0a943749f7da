//! The entries of the temporary configurations, by which a dry run says what is to act on it.

use crate::webhooks::TRACE_DOMAIN;

/// One of our temporary webhooks or policies. A number is an index into the `AdmissionChain`.
///
/// A reporter is never called: its `matchCondition` fails on purpose, which ends the dry run with
/// an error that holds what we want to know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TemporaryEntry {
    /// Reports that the webhook's rules and selectors match, and the value of each condition.
    MatchReporter(usize),
    /// Calls the webhook.
    WebhookCopy(usize),
    /// Calls the webhook in the second round of mutation.
    ReinvocationCopy(usize),
    /// Evaluates the policy, and only warns.
    PolicyCopy(usize),
    /// Evaluates every policy once more, in a way that the apiserver times.
    PolicyTimers,
    /// Reports the object as the chosen copies left it, before any real webhook.
    ObjectReporter,
    /// Reports the object after the real mutating webhooks and the policies.
    FinalObjectReporter,
}

impl TemporaryEntry {
    /// The short name by which a field manager chooses it.
    pub fn id(self) -> String {
        match self {
            Self::MatchReporter(index) => format!("g{index}"),
            Self::WebhookCopy(index) => format!("c{index}"),
            Self::ReinvocationCopy(index) => format!("r{index}"),
            Self::PolicyCopy(index) => format!("p{index}"),
            Self::PolicyTimers => "t".into(),
            Self::ObjectReporter => "w".into(),
            Self::FinalObjectReporter => "v".into(),
        }
    }

    /// Where a copy of a webhook is in a field manager's bitmap: the hex digit, and the bit in it.
    pub fn bit(self) -> Option<(usize, u8)> {
        let position = match self {
            Self::WebhookCopy(index) => 2 * index,
            Self::ReinvocationCopy(index) => 2 * index + 1,
            _ => return None,
        };
        Some((position / 4, 1 << (position % 4)))
    }

    /// Its name as a webhook. That is the same in every trace, since the apiserver keeps metrics
    /// for each name that it has seen.
    pub fn webhook_name(self) -> String {
        format!("{}{TRACE_DOMAIN}", self.id())
    }

    /// The comment that ends one of its expressions, by which that one's error is found.
    pub fn tag(self, condition: usize) -> String {
        format!("webhook-tap {} {condition}", self.id())
    }
}
