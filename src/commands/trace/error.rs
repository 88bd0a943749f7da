//! Why the steps of a request could not be seen one by one.

use crate::output::NotChecked;

/// Why a request has only the result of its baseline dry run, and no steps.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StepsUnavailable {
    #[error("no webhook or policy is for these kinds")]
    NothingMatches,
    #[error("permission denied: grant {}", .0.join(", "))]
    PermissionDenied(Vec<String>),
    #[error("cannot create {object}: {message}")]
    CreationRefused { object: String, message: String },
    #[error("the apiserver did not take up our temporary configuration")]
    NeverInForce,
    #[error("a dry run went past our temporary configuration")]
    NotIntercepted,
    #[error("a mutating webhook that had answered well then refused the same object")]
    InconsistentWebhook,
    #[error("the apiserver could not show the object, which may be too large: {0}")]
    ObjectUnreadable(String),
    #[error("the object is too large for the apiserver to show it")]
    ObjectTooLarge,
    #[error(
        "a webhook drops both managedFields and the annotations, which carry the key that keeps \
         the object out of the apiserver's log"
    )]
    PadRemoved,
}

impl StepsUnavailable {
    /// The note that `what` was not checked for this reason.
    pub fn note(&self, what: impl Into<String>) -> NotChecked {
        match self {
            Self::PermissionDenied(_) => NotChecked::refused(what, self.to_string()),
            _ => NotChecked::new(what, self.to_string()),
        }
    }
}

/// Why one step could not be observed.
#[derive(Debug)]
pub enum StepError {
    /// The dry run went past the temporary webhooks: a webhook removed our label, or they are not
    /// in force yet. Another try may succeed.
    NotIntercepted,
    /// This request's steps cannot be seen, but the trace goes on.
    Unavailable(StepsUnavailable),
    /// The whole trace fails.
    Fatal(anyhow::Error),
}

impl From<anyhow::Error> for StepError {
    fn from(error: anyhow::Error) -> Self {
        Self::Fatal(error)
    }
}

impl From<StepsUnavailable> for StepError {
    fn from(reason: StepsUnavailable) -> Self {
        Self::Unavailable(reason)
    }
}
