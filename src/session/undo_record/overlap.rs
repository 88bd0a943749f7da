//! Keeping two sessions of one kind off one webhook. Each would take the other's change for the
//! original, and restore that.

use std::fmt;

use jiff::Timestamp;

use super::{SessionKind, SessionState, UndoRecord};
use crate::cluster::suggest;
use crate::util::text::shell_word;
use crate::webhooks::WebhookId;

/// An active session that is in the way of a new one.
#[derive(Debug)]
pub struct OverlappingSession {
    kind: SessionKind,
    by: String,
    /// The name of its webhook that is in the way.
    webhook: String,
    shares_service: bool,
    state: SessionState,
    expires: Timestamp,
}

/// Fails if an active session of this kind has one of these webhooks, or one behind this Service.
pub fn refuse_overlap(
    active: &[UndoRecord],
    kind: SessionKind,
    webhooks: &[WebhookId],
    service: Option<&str>,
) -> Result<(), OverlappingSession> {
    for other in active.iter().filter(|other| other.undo.kind == kind) {
        let shares_service = service.is_some() && other.undo.service.as_deref() == service;
        let mut theirs = other.undo.webhooks.iter();
        if let Some(webhook) = theirs.find(|webhook| shares_service || webhooks.contains(webhook)) {
            return Err(OverlappingSession {
                kind,
                by: other.undo.by.clone(),
                webhook: webhook.name.clone(),
                shares_service,
                state: other.state,
                expires: other.expires,
            });
        }
    }
    Ok(())
}

impl fmt::Display for OverlappingSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            by,
            webhook,
            expires,
            ..
        } = self;
        let through = if self.shares_service {
            " on the same Service"
        } else {
            ""
        };
        let detach = suggest(&format!("detach {}", shell_word(webhook)));
        if self.state == SessionState::Restored {
            write!(
                f,
                "{by}'s {kind} of {webhook}{through} is restored but still cleaning up; wait, or \
                 finish it with `{detach}`"
            )
        } else {
            write!(
                f,
                "{by} already has a {kind} of {webhook}{through} active, until {expires:.0}; wait, \
                 or end it with `{detach}`"
            )
        }
    }
}

impl std::error::Error for OverlappingSession {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::WebhookType;
    use crate::session::undo_record::UndoPlan;

    fn webhook(name: &str) -> WebhookId {
        WebhookId {
            webhook_type: WebhookType::Validating,
            configuration: "policy".into(),
            name: name.into(),
        }
    }

    #[test]
    fn sessions_overlap_by_webhook_or_service_and_only_within_one_kind() {
        let mut undo = UndoPlan::new(SessionKind::Attach, "1", "admin");
        undo.webhooks.push(webhook("a"));
        undo.service = Some("hooks/policy".into());
        let active = [UndoRecord::for_test(undo, SessionState::Switched)];
        for (kind, name, service, overlaps) in [
            (SessionKind::Attach, "a", None, true),
            (SessionKind::Attach, "b", Some("hooks/policy"), true),
            (SessionKind::Attach, "b", Some("hooks/other"), false),
            (SessionKind::Attach, "b", None, false),
            (SessionKind::Bypass, "a", None, false),
        ] {
            let result = refuse_overlap(&active, kind, &[webhook(name)], service);
            assert_eq!(result.is_err(), overlaps, "{kind} of {name} at {service:?}");
        }
    }
}
