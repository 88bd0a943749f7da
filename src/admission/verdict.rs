//! What the apiserver will make of an answer.

use bytes::Bytes;

use super::envelope::{self, Envelope};
use super::go_json::Json;
use super::{Review, answer, conversion, secrets};
use crate::record::{Cause, Failure, MAX_MESSAGE, MAX_NAME, Note, Outcome, Response, WebhookType};
use crate::util::text::capped;

/// The record lists no more warnings, or steps of a patch, than these.
pub const MAX_WARNINGS: usize = 16;
pub const MAX_PATCH_STEPS: usize = 100;

pub struct Question<'a> {
    pub review: &'a Review,
    /// The request, unless it was too large to keep.
    pub body: Option<&'a [u8]>,
    /// Where it is not known, a patch is taken to come from a mutating webhook.
    pub webhook_type: Option<WebhookType>,
    /// The apiserver follows a 302 with a GET, which is no review but still decides the call.
    pub from_apiserver: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub status: u16,
    pub content_type: Option<String>,
    pub gzip: bool,
    pub has_location: bool,
    /// Whether `Retry-After` holds a whole number, the only form that the apiserver obeys.
    pub has_retry_after: bool,
    pub body: Bytes,
}

impl Answer {
    /// False only where the answer plainly cannot hold a patch.
    pub fn may_patch(&self) -> bool {
        let mut starts = memchr::memchr2_iter(b'h', b'\\', &self.body);
        let is_telling =
            |at: usize| self.body[at..].starts_with(b"\\u") || self.body[..at].ends_with(b"\"patc");
        self.gzip || !self.body.starts_with(b"{") || starts.any(is_telling)
    }
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub detail: Option<String>,
    pub notes: Vec<Note>,
    pub response: Response,
    /// The patch or the converted objects, as JSON. They hold values, and so never enter a record.
    pub changes: Option<String>,
}

/// Why judging ended early.
pub enum Stop {
    Failed(Failure),
    /// The apiserver may well accept the answer, but reading it is beyond a limit of ours.
    Unjudged(String),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub fn judge(question: &Question<'_>, answer: &Answer) -> Verdict {
    let mut verdict = Verdict::default();
    verdict.response.http_status = Some(answer.status);
    verdict.response.bytes = answer.body.len() as u64;
    match decide(question, answer, &mut verdict) {
        Ok(outcome) => verdict.outcome = outcome,
        Err(Stop::Failed(failure)) => {
            verdict.outcome = Outcome::Failed;
            verdict.cause = Some(failure.cause);
            verdict.detail = Some(failure.detail);
        }
        Err(Stop::Unjudged(why)) => {
            verdict.note(
                Note::AnswerNotChecked,
                format!("the answer was passed on but not checked: {why}"),
            );
        }
    }
    verdict.make_fit_to_record(question);
    verdict
}

fn decide(
    question: &Question<'_>,
    answer: &Answer,
    verdict: &mut Verdict,
) -> Result<Outcome, Stop> {
    let review_type = question.review.review_type;
    let redirected = matches!(answer.status, 301..=303 | 307 | 308) && answer.has_location;
    if redirected || (review_type.is_none() && !question.from_apiserver) {
        return Ok(Outcome::Forwarded);
    }
    let body = envelope::inflated(answer);
    if !(200..=206).contains(&answer.status) {
        verdict.response.message = body.ok().and_then(|body| error_text(&body));
        if answer.has_retry_after && (answer.status == 429 || answer.status >= 500) {
            verdict.notes.push(Note::RetryRequested);
        }
        let reason = http::StatusCode::from_u16(answer.status)
            .ok()
            .and_then(|status| status.canonical_reason());
        let detail = format!(
            "the webhook answered HTTP {} {}",
            answer.status,
            reason.unwrap_or_default()
        );
        return Err(Cause::HttpStatus.because(detail.trim_end()).into());
    }
    let Some(review_type) = review_type else {
        return Ok(Outcome::Forwarded);
    };
    let body = body?;
    let mut keep_error_text = |_: &Stop| verdict.response.message = error_text(&body);
    let text = envelope::json_text(answer, &body).inspect_err(&mut keep_error_text)?;
    let envelope = Envelope::open(&text, review_type).inspect_err(&mut keep_error_text)?;
    if review_type.conversion {
        conversion::judge(question, &envelope, verdict)
    } else {
        answer::judge(question, review_type, &envelope, verdict)
    }
}

/// The words in a body that is not a usable review. Structured text may echo the object or hold
/// a patch, so only its message is taken.
fn error_text(body: &[u8]) -> Option<String> {
    let text = crate::util::text::decode(&body[..body.len().min(64 * MAX_MESSAGE)]);
    let text = text.trim();
    if let Ok(json) = Json::parse(text) {
        let denial = json.get("response").get("status").get("message");
        let places = [
            json,
            json.get("message"),
            json.get("error"),
            json.get("detail"),
            denial,
        ];
        return places.into_iter().find_map(Json::string).map(Into::into);
    }
    // Prose may lead into an echo of the request.
    let structure = ["{\"", "{\n", "{ \"", "{'", "apiVersion:", "response:"];
    let end = structure
        .iter()
        .filter_map(|start| text.find(start))
        .min()
        .unwrap_or(text.len());
    Some(text[..end].trim_end().to_owned()).filter(|prose| !prose.is_empty())
}

impl Verdict {
    pub fn failure(self) -> Option<Failure> {
        self.cause
            .map(|cause| cause.because(self.detail.unwrap_or_default()))
    }

    pub(super) fn note(&mut self, note: Note, detail: String) {
        self.notes.push(note);
        self.detail = Some(detail);
    }

    /// Caps the webhook's text, after taking out any value of the Secret under review.
    fn make_fit_to_record(&mut self, question: &Question<'_>) {
        let response = &mut self.response;
        let mut texts: Vec<&mut String> = response
            .message
            .iter_mut()
            .chain(&mut response.warnings)
            .collect();
        match question.body {
            _ if texts.is_empty() || !question.review.is_about_secret() => {}
            Some(body) => secrets::redact_secret_values(body, &mut texts),
            None => texts.iter_mut().for_each(|text| {
                **text = "[withheld: it may quote a Secret that was too large to compare]".into()
            }),
        }
        texts
            .into_iter()
            .for_each(|text| *text = capped(text, MAX_MESSAGE));
        for step in &mut response.patch {
            (step.op, step.path) = (capped(&step.op, 32), capped(&step.path, MAX_NAME));
        }
    }
}
