//! How an attempt to attach ends.

use std::fmt;

use super::options::RedirectMethod;
use super::refusal::{RedirectObstacle, RuledOut};
use super::separate_copy::CopyDeleted;
use crate::cluster::ApiError;
use crate::session::watch::RevertedChange;
use crate::tls::InvalidCaBundle;

/// The result of one attempt to attach, by one method.
#[derive(Debug)]
pub enum AttachOutcome {
    /// It did not get as far as attaching, and another method may.
    RuledOut(RuledOut),
    Ended(AttachEnd),
}

/// Why an attach ended.
#[derive(Debug)]
pub enum AttachEnd {
    Interrupted,
    Expired,
    /// `detach` or a janitor undid it, while nothing was wrong.
    Detached,
    Fault(AttachFault),
}

/// What went wrong with an attach that was in force.
#[derive(Debug, thiserror::Error)]
pub enum AttachFault {
    #[error("{0}")]
    Reverted(RevertedChange),
    #[error("{0}")]
    CopyDeleted(CopyDeleted),
    #[error("the janitor restored, since this command had stopped responding")]
    CommandWasSilent,
    #[error("the proxy has died")]
    ProxyDied,
    /// It holds that apiserver's error.
    #[error("an apiserver cannot reach the proxy. It says: {0}")]
    RouteLost(String),
    #[error("the janitor pod has gone")]
    JanitorPodGone,
    #[error("the janitor process has gone")]
    JanitorProcessGone,
    #[error(
        "caBundle has changed, and the proxy cannot follow a rotation; attach again once it is over"
    )]
    CannotFollowRotation,
    #[error("caBundle has changed, and the apiserver cannot load the new one: {0}")]
    CaBundleCorrupted(InvalidCaBundle),
    #[error("the proxy cannot be given the new caBundle: {0}")]
    CaBundleNotDelivered(ApiError),
}

impl AttachOutcome {
    /// The outcome when another writer reverts a change. While the method is on trial that rules it
    /// out. Afterwards it is a fault: we never fight a controller.
    pub fn of_revert(method: RedirectMethod, reverted: RevertedChange, is_on_trial: bool) -> Self {
        if is_on_trial {
            Self::RuledOut(RuledOut::new(method, RedirectObstacle::Reverted(reverted)))
        } else {
            Self::Ended(AttachEnd::Fault(AttachFault::Reverted(reverted)))
        }
    }
}

impl fmt::Display for AttachEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interrupted => f.write_str("interrupted"),
            Self::Expired => f.write_str("the TTL ran out"),
            Self::Detached => f.write_str("ended by `detach` or a janitor"),
            Self::Fault(fault) => fault.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RedirectMethod::{ClientConfig, Copy, Port, Service};
    use super::*;
    use crate::session::undo_record::Reversion;
    use crate::session::watch::RevertedBy;

    fn reverted(rewrites_whole_entry: bool) -> RevertedChange {
        RevertedChange {
            object: "ValidatingWebhookConfiguration policy".into(),
            reversion: Reversion::CaRemovedBeforeSwitch,
            by: RevertedBy::Unknown,
            rewrites_whole_entry,
        }
    }

    #[test]
    fn a_revert_on_trial_rules_out_every_method_that_the_writer_would_revert() {
        for (method, rewrites_whole_entry, expected) in [
            (ClientConfig, false, vec![Port, Service, Copy]),
            (ClientConfig, true, vec![Service]),
            (Port, false, vec![ClientConfig, Service, Copy]),
        ] {
            let outcome = AttachOutcome::of_revert(method, reverted(rewrites_whole_entry), true);
            let AttachOutcome::RuledOut(ruled_out) = outcome else {
                panic!("{outcome:?}")
            };
            let mut left = vec![ClientConfig, Port, Service, Copy];
            left.retain(|method| !ruled_out.methods.contains(method));
            assert_eq!(left, expected);
        }
    }

    #[test]
    fn a_later_revert_is_a_fault_and_no_other_method_is_tried() {
        let outcome = AttachOutcome::of_revert(Port, reverted(false), false);
        assert!(matches!(
            outcome,
            AttachOutcome::Ended(AttachEnd::Fault(AttachFault::Reverted(_)))
        ));
    }
}
