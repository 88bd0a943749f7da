//! One dry run through the temporary webhooks, and what it showed.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::cel::value_from_error;
use super::entry::TemporaryEntry;
use super::error::{StepError, StepsUnavailable};
use super::reported_object::reported_object;
use super::request::TracedRequest;
use super::temporary_webhooks::{TRACE_LABEL, TemporaryWebhooks};
use crate::cluster::{ApiError, Cluster, Polling};
use crate::util::units::millis;
use crate::webhooks::dry_run::DryRunResult;

/// The pause before a dry run that went past our objects is sent again.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The temporary entry that ended a dry run, with what it reported.
#[derive(Debug)]
pub enum EndedBy {
    /// The object reporter, with the object.
    ObjectReporter(Value),
    /// A match reporter. The message holds the values of the webhook's conditions.
    MatchReporter(String),
    /// The copy of the webhook that is being observed, which denied or failed.
    WebhookCopy(ApiError),
}

/// What one dry run through the temporary webhooks showed.
pub struct DryRunObservation {
    pub ended_by: EndedBy,
    pub warnings: Vec<String>,
    pub took_ms: f64,
}

/// Sends variants of one traced request through the temporary webhooks.
#[derive(Clone, Copy)]
pub struct DryRunSender<'a> {
    pub cluster: &'a Cluster,
    pub temporary: &'a TemporaryWebhooks,
    pub request: &'a TracedRequest,
}

impl DryRunSender<'_> {
    /// Sends `object` once, for these entries to act on.
    pub async fn send(
        &self,
        object: &Value,
        entries: &[TemporaryEntry],
    ) -> anyhow::Result<DryRunResult> {
        let mut object = object.clone();
        let labels = &object["metadata"]["labels"];
        if self.temporary.is_labelled && (labels.is_object() || labels.is_null()) {
            object["metadata"]["labels"][TRACE_LABEL] = self.temporary.session.as_str().into();
        }
        let field_manager = self.temporary.field_manager(entries);
        self.request
            .send(self.cluster, object, Some(&field_manager))
            .await
    }

    /// Sends `object` through the copies in `earlier`, then `observed`, then the object reporter.
    ///
    /// Each apiserver learns of the temporary webhooks in its own time. So a dry run that fails is
    /// tried once more, and one that goes past them is tried until `timeout`.
    pub async fn observe(
        &self,
        object: &Value,
        earlier: &[TemporaryEntry],
        observed: Option<TemporaryEntry>,
        timeout: Duration,
    ) -> Result<DryRunObservation, StepError> {
        let entries = [
            earlier,
            observed.as_slice(),
            &[TemporaryEntry::ObjectReporter],
        ]
        .concat();
        let attempt = async || {
            let result = self.send(object, &entries).await?;
            let Err(error) = result.object else {
                return Ok(None);
            };
            let ended_by = ended_by(error, earlier, observed, self.temporary.is_labelled)?;
            Ok::<_, StepError>(ended_by.map(|ended_by| DryRunObservation {
                ended_by,
                warnings: result.warnings,
                took_ms: millis(result.took),
            }))
        };
        let start = Instant::now();
        match attempt().await {
            Ok(Some(observation)) => return Ok(observation),
            Err(fatal @ StepError::Fatal(_)) => return Err(fatal),
            _ => tokio::time::sleep(RETRY_INTERVAL).await,
        }
        let retries = Polling::new(RETRY_INTERVAL, timeout.saturating_sub(start.elapsed()));
        retries
            .until_some(attempt)
            .await?
            .ok_or(StepError::NotIntercepted)
    }
}

/// Which of our entries gave this refusal. `None` if the dry run went past them.
fn ended_by(
    error: ApiError,
    earlier: &[TemporaryEntry],
    observed: Option<TemporaryEntry>,
    is_labelled: bool,
) -> Result<Option<EndedBy>, StepsUnavailable> {
    use TemporaryEntry::{MatchReporter, ObjectReporter, ReinvocationCopy, WebhookCopy};
    if let Some(object) = reported_object(&error.message, ObjectReporter) {
        return Ok(Some(EndedBy::ObjectReporter(object?)));
    }
    let named = error.refusal().webhook();
    let is_named = |entry: &TemporaryEntry| named == Some(&entry.webhook_name());
    // The error for a patch that does not apply names nobody. If our label can have been lost on
    // the way, it may be that of a real webhook further on.
    let is_unnamed_failure = named.is_none() && error.code == Some(500) && !is_labelled;
    match observed {
        Some(entry @ MatchReporter(_))
            if value_from_error(&error.message, &entry.tag(0)).is_some() =>
        {
            Ok(Some(EndedBy::MatchReporter(error.message)))
        }
        Some(copy @ (WebhookCopy(_) | ReinvocationCopy(_)))
            if is_named(&copy) || is_unnamed_failure =>
        {
            Ok(Some(EndedBy::WebhookCopy(error)))
        }
        _ if earlier.iter().any(is_named) => Err(StepsUnavailable::InconsistentWebhook),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::TemporaryEntry::{MatchReporter, ObjectReporter, WebhookCopy};
    use super::*;
    use crate::commands::trace::fixtures::{api_error, failed_conditions};

    fn denial_by(webhook: &str) -> ApiError {
        api_error(
            400,
            &format!("admission webhook \"{webhook}\" denied the request: no"),
        )
    }

    #[test]
    fn a_refusal_is_ours_only_if_it_comes_from_the_observed_copy() {
        let read = |error| ended_by(error, &[WebhookCopy(0)], Some(WebhookCopy(1)), true);
        let observed = read(denial_by(&WebhookCopy(1).webhook_name()));
        assert!(matches!(observed, Ok(Some(EndedBy::WebhookCopy(_)))));
        let earlier = read(denial_by(&WebhookCopy(0).webhook_name()));
        assert_eq!(earlier.unwrap_err(), StepsUnavailable::InconsistentWebhook);
        assert!(matches!(read(denial_by("real.example.com")), Ok(None)));
    }

    #[test]
    fn a_failure_that_names_nobody_is_the_copys_only_if_no_label_can_have_been_lost() {
        let message = "Internal error occurred: add operation does not apply";
        for is_labelled in [true, false] {
            let read = ended_by(
                api_error(500, message),
                &[],
                Some(WebhookCopy(1)),
                is_labelled,
            );
            assert_eq!(read.unwrap().is_none(), is_labelled);
        }
    }

    #[test]
    fn a_reported_object_loses_our_label_and_one_that_is_too_costly_ends_the_steps() {
        let read = |error: &str| {
            let error = failed_conditions(&[(&ObjectReporter.tag(0), error)]);
            ended_by(error, &[], Some(MatchReporter(0)), true)
        };
        let reported = r#"no such key: tap=[{"metadata":{"labels":{"webhook-tap/trace":"s"}}}]"#;
        let Ok(Some(EndedBy::ObjectReporter(object))) = read(reported) else {
            panic!("no object was read");
        };
        assert_eq!(object, serde_json::json!({"metadata": {"labels": null}}));
        let expected = StepsUnavailable::ObjectUnreadable("cost limit exceeded".into());
        assert_eq!(read("cost limit exceeded").unwrap_err(), expected);
    }
}
