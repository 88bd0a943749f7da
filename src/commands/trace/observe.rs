//! One dry run through the temporary webhooks, and what it showed.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::entry::TemporaryEntry;
use super::error::{StepError, StepsUnavailable};
use super::pad::{DecryptionError, OneTimePad, PAD_ANNOTATION, PadNeeds};
use super::reported_object::{ReportError, is_report, reported_object};
use super::request::TracedRequest;
use super::temporary_webhooks::{TRACE_LABEL, TemporaryWebhooks};
use crate::cluster::{ApiError, Cluster, Polling};
use crate::util::units::millis;
use crate::webhooks::dry_run::DryRunResult;

/// The pause before a dry run that went past our objects is sent again.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// How many pads one report may take: one may be lost, and one too short.
const MOST_PADS: usize = 3;

/// Whether a dry run is to report the object. Encrypting it takes time, so one that is timed does not.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Object,
    TimeOnly,
}

/// The temporary entry that ended a dry run, with what it reported.
#[derive(Debug)]
pub enum EndedBy {
    /// The object reporter, with the object if that was wanted.
    ObjectReporter(Option<Value>),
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
    pub pad_needs: &'a PadNeeds,
}

impl DryRunSender<'_> {
    /// Sends `object` once, for these entries to act on. A reporter among them shows no object.
    pub async fn send(
        &self,
        object: &Value,
        entries: &[TemporaryEntry],
    ) -> anyhow::Result<DryRunResult> {
        self.send_with(object, entries, None).await
    }

    async fn send_with(
        &self,
        object: &Value,
        entries: &[TemporaryEntry],
        pad: Option<&OneTimePad>,
    ) -> anyhow::Result<DryRunResult> {
        let mut object = object.clone();
        if self.temporary.is_labelled {
            add_to_metadata(&mut object, "labels", TRACE_LABEL, &self.temporary.session);
        }
        if let Some(pad) = pad
            && self.pad_needs.in_annotation.get()
        {
            add_to_metadata(&mut object, "annotations", PAD_ANNOTATION, &pad.text());
        }
        let api_version = self.request.resource().api_version();
        let entry = pad.map(|pad| pad.managed_fields_entry(&api_version));
        let field_manager = self.temporary.field_manager(entries);
        self.request
            .send(self.cluster, object, Some(&field_manager), entry.as_ref())
            .await
    }

    /// Sends `object` through these entries, and then to an object reporter. Returns the result,
    /// and the object if the dry run got that far.
    pub async fn send_for_object(
        &self,
        object: &Value,
        entries: &[TemporaryEntry],
        reporter: TemporaryEntry,
    ) -> Result<(DryRunResult, Option<Value>), StepError> {
        let entries = [entries, &[reporter]].concat();
        for _ in 0..MOST_PADS {
            let pad = self.pad_needs.new_pad();
            let result = self.send_with(object, &entries, Some(&pad)).await?;
            let reported = match &result.object {
                Err(error) if is_report(&error.message, reporter) => {
                    reported_object(&error.message, reporter, &pad)
                }
                _ => return Ok((result, None)),
            };
            match reported {
                Ok(object) => return Ok((result, Some(object))),
                Err(error) => prepare_another_pad(self.pad_needs, error)?,
            }
        }
        Err(StepsUnavailable::ObjectTooLarge.into())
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
        wanted: Wanted,
        timeout: Duration,
    ) -> Result<DryRunObservation, StepError> {
        let reporter = TemporaryEntry::ObjectReporter;
        let entries = [earlier, observed.as_slice()].concat();
        let attempt = async || {
            let (result, reported) = if wanted == Wanted::Object {
                self.send_for_object(object, &entries, reporter).await?
            } else {
                let entries = [&entries[..], &[reporter]].concat();
                (self.send(object, &entries).await?, None)
            };
            let Err(error) = result.object else {
                return Ok(None);
            };
            let ended_by = if is_report(&error.message, reporter) {
                Some(EndedBy::ObjectReporter(reported))
            } else {
                ended_by(error, earlier, observed, self.temporary.is_labelled)?
            };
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

/// Adds a label or an annotation, unless the object is malformed there, which the apiserver will say.
fn add_to_metadata(object: &mut Value, field: &str, key: &str, value: &str) {
    let map = &mut object["metadata"][field];
    if map.is_object() || map.is_null() {
        map[key] = value.into();
    }
}

/// Notes what the next pad must do better. It is an error if no pad can.
fn prepare_another_pad(needs: &PadNeeds, error: ReportError) -> Result<(), StepsUnavailable> {
    use DecryptionError::{Malformed, NoPad, TooShort};
    match error {
        ReportError::Decryption(TooShort(rows)) if needs.grow_to(rows) => Ok(()),
        ReportError::Decryption(TooShort(_)) => Err(StepsUnavailable::ObjectTooLarge),
        ReportError::Decryption(NoPad) if needs.in_annotation.get() => {
            Err(StepsUnavailable::PadRemoved)
        }
        ReportError::Decryption(NoPad) => {
            needs.in_annotation.set(true);
            Ok(())
        }
        ReportError::Decryption(Malformed) => Err(StepsUnavailable::ObjectUnreadable(
            "its text could not be read".into(),
        )),
        ReportError::Expression(error) => Err(StepsUnavailable::ObjectUnreadable(error)),
    }
}

/// Which of our entries before the object reporter gave this refusal.
/// `None` if the dry run went past them.
fn ended_by(
    error: ApiError,
    earlier: &[TemporaryEntry],
    observed: Option<TemporaryEntry>,
    is_labelled: bool,
) -> Result<Option<EndedBy>, StepsUnavailable> {
    use TemporaryEntry::{MatchReporter, ReinvocationCopy, WebhookCopy};
    let named = error.refusal().webhook();
    let is_named = |entry: &TemporaryEntry| named == Some(&entry.webhook_name());
    // The error for a patch that does not apply names nobody. If our label can have been lost on
    // the way, it may be that of a real webhook further on.
    let is_unnamed_failure = named.is_none() && error.code == Some(500) && !is_labelled;
    match observed {
        Some(entry @ MatchReporter(_)) if is_report(&error.message, entry) => {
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
    use super::TemporaryEntry::WebhookCopy;
    use super::*;
    use crate::commands::trace::fixtures::api_error;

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
    fn a_lost_pad_is_sent_once_more_in_an_annotation_and_a_costly_object_ends_the_steps() {
        let needs = PadNeeds::for_objects([&Value::Null; 2]);
        let lose = || prepare_another_pad(&needs, ReportError::Decryption(DecryptionError::NoPad));
        assert_eq!(lose(), Ok(()));
        assert_eq!(lose(), Err(StepsUnavailable::PadRemoved));
        let costly = prepare_another_pad(&needs, ReportError::Expression("costly".into()));
        assert_eq!(
            costly,
            Err(StepsUnavailable::ObjectUnreadable("costly".into()))
        );
    }
}
