//! What the apiserver will make of an answer.

use std::sync::LazyLock;

use bytes::Bytes;
use regex::bytes::Regex;

use super::decode::{self, DecodedAnswer};
use super::go_json::RawJson;
use super::{ReviewSummary, admission_response, conversion_response, credentials};
use crate::record::text_filter::{ResponseText, WebhookText};
use crate::record::{
    Cause, Detail, Failure, MAX_MESSAGE, Note, Outcome, ResponseSummary, TextPolicy, WebhookType,
};
use crate::redact::TextFilter;

/// The most warnings that a record lists.
pub const MAX_WARNINGS: usize = 16;
/// The most operations of a patch that a record lists.
pub const MAX_PATCH_STEPS: usize = 100;

/// A review that was sent to a webhook, with all that judging its answer needs to know.
pub struct SentReview<'a> {
    pub review: &'a ReviewSummary,
    /// The request, unless it was too large to keep.
    pub body: Option<&'a [u8]>,
    /// Where it is not known, a patch is taken to come from a mutating webhook.
    pub webhook_type: Option<WebhookType>,
    /// The apiserver follows a 302 with a GET, which is no review but still decides the call.
    pub from_apiserver: bool,
    pub text_policy: TextPolicy,
}

impl SentReview<'_> {
    /// The filter for what the webhook says about this review.
    pub fn text_filter(&self) -> TextFilter<'_> {
        // A request with no body has nothing to quote, unless it follows a review's redirect.
        let is_quotable = self.review.request.bytes > 0 || self.from_apiserver;
        if !is_quotable {
            return credentials::text_filter(None, Some(&[]), self.text_policy);
        }
        let reason = self.review.reason_to_withhold();
        credentials::text_filter(reason, self.body, self.text_policy)
    }
}

/// A webhook's HTTP response: its status, the headers that the apiserver acts on, and its body.
#[derive(Clone, Debug, Default)]
pub struct WebhookResponse {
    pub status: u16,
    pub content_type: Option<String>,
    pub gzip: bool,
    pub has_location: bool,
    /// Whether `Retry-After` holds a whole number, the only form that the apiserver obeys.
    pub has_retry_after: bool,
    pub body: Bytes,
}

impl WebhookResponse {
    /// Whether it may hold a message or a warning. It is false only where it plainly cannot.
    pub fn may_have_text(&self) -> bool {
        static TEXT_KEY: LazyLock<Regex> = LazyLock::new(|| {
            let keys = r#""(message|reason|warnings|error|detail)""#;
            Regex::new(keys).expect("the pattern is valid")
        });
        self.status != 200 || !self.body.starts_with(b"{\"") || TEXT_KEY.is_match(&self.body)
    }

    /// Whether the body may hold a patch. It is false only where it plainly cannot.
    pub fn may_patch(&self) -> bool {
        let mut starts = memchr::memchr2_iter(b'h', b'\\', &self.body);
        let may_be_patch_key =
            |at: usize| self.body[at..].starts_with(b"\\u") || self.body[..at].ends_with(b"\"patc");
        self.gzip || !self.body.starts_with(b"{") || starts.any(may_be_patch_key)
    }
}

/// What the apiserver will make of a webhook's response. Its text has been filtered.
#[derive(Debug, Default)]
pub struct Verdict {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub detail: Option<String>,
    pub notes: Vec<Note>,
    pub response: ResponseSummary,
    /// The patch or the converted objects, as JSON. They hold values, and so never enter a record.
    pub changes: Option<String>,
}

/// What is gathered for a verdict while judging. Its text has not been filtered yet.
#[derive(Default)]
pub struct VerdictDraft {
    pub notes: Vec<Note>,
    pub code: Option<i32>,
    pub text: ResponseText,
    pub changes: Option<String>,
}

/// Why judging ended early.
pub enum JudgeError {
    /// The apiserver will fail the call.
    Failed(Failure),
    /// The apiserver may well accept the answer, but reading it is beyond a limit of ours.
    NotJudged(String),
}

impl From<Failure> for JudgeError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// Judges a response as the apiserver will.
pub fn judge(sent: &SentReview<'_>, answer: &WebhookResponse) -> Verdict {
    let mut draft = VerdictDraft::default();
    let result = match decide(sent, answer, &mut draft) {
        Ok(outcome) => Ok(outcome),
        Err(JudgeError::Failed(failure)) => Err(failure),
        Err(JudgeError::NotJudged(why)) => {
            draft.note(
                Note::AnswerNotChecked,
                format!("the answer was passed on but not checked: {why}"),
            );
            Ok(Outcome::Forwarded)
        }
    };
    let mut verdict = draft.finish(result, sent);
    verdict.response.http_status = Some(answer.status);
    verdict.response.bytes = answer.body.len() as u64;
    verdict
}

fn decide(
    sent: &SentReview<'_>,
    answer: &WebhookResponse,
    draft: &mut VerdictDraft,
) -> Result<Outcome, JudgeError> {
    let review_type = sent.review.review_type;
    let redirected = matches!(answer.status, 301..=303 | 307 | 308) && answer.has_location;
    if redirected || (review_type.is_none() && !sent.from_apiserver) {
        return Ok(Outcome::Forwarded);
    }
    let body = decode::inflated(answer);
    if !(200..=206).contains(&answer.status) {
        draft.text.message = body.ok().and_then(|body| error_text(&body));
        if answer.has_retry_after && (answer.status == 429 || answer.status >= 500) {
            draft.notes.push(Note::RetryRequested);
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
    let mut keep_error_text = |_: &JudgeError| draft.text.message = error_text(&body);
    let text = decode::json_text(answer, &body).inspect_err(&mut keep_error_text)?;
    let decoded = DecodedAnswer::decode(&text, review_type).inspect_err(&mut keep_error_text)?;
    if review_type.conversion {
        conversion_response::judge(sent, &decoded, draft)
    } else {
        admission_response::judge(sent, review_type, &decoded, draft)
    }
}

/// The words in a body that is not a usable review. Structured text may echo the object or hold
/// a patch, so only its message is taken.
fn error_text(body: &[u8]) -> Option<WebhookText> {
    let text = crate::util::text::decode(&body[..body.len().min(64 * MAX_MESSAGE)]);
    let text = text.trim();
    if let Ok(json) = RawJson::parse(text) {
        let denial = json.get("response").get("status").get("message");
        let containers = [
            json,
            json.get("message"),
            json.get("error"),
            json.get("detail"),
            denial,
        ];
        return containers
            .into_iter()
            .find_map(RawJson::string)
            .map(Into::into);
    }
    // Prose may lead into an echo of the request.
    let structure = ["{\"", "{\n", "{ \"", "{'", "apiVersion:", "response:"];
    let end = structure
        .iter()
        .filter_map(|start| text.find(start))
        .min()
        .unwrap_or(text.len());
    let prose = text[..end].trim_end();
    (!prose.is_empty()).then(|| prose.into())
}

impl Verdict {
    /// The verdict for a call that got no answer to judge.
    pub fn of_failure(failure: Failure, sent: &SentReview<'_>) -> Self {
        VerdictDraft::default().finish(Err(failure), sent)
    }

    /// Why the call failed, if it did.
    pub fn failure(self) -> Option<Failure> {
        self.cause
            .map(|cause| cause.because(self.detail.unwrap_or_default()))
    }
}

impl VerdictDraft {
    pub fn note(&mut self, note: Note, detail: impl Into<Detail>) {
        self.notes.push(note);
        self.text.detail = Some(detail.into());
    }

    fn finish(mut self, result: Result<Outcome, Failure>, sent: &SentReview<'_>) -> Verdict {
        let (outcome, cause) = match result {
            Ok(outcome) => (outcome, None),
            Err(failure) => {
                let cause = failure.cause;
                self.text.detail = Some(failure.into_detail());
                (Outcome::Failed, Some(cause))
            }
        };
        let filter = sent.text_filter();
        let shown = filter.apply(self.text);
        if shown.is_withheld {
            self.notes.push(Note::TextWithheld);
        }
        // `--omit-messages` alone leaves a capture the patches that `replay` compares.
        if let Some(changes) = &mut self.changes
            && matches!(filter, TextFilter::Closed(_))
            && sent.review.reason_to_withhold().is_some()
        {
            *changes = credentials::withheld_changes(changes, outcome).to_string();
        }
        Verdict {
            outcome,
            cause,
            detail: shown.detail,
            notes: self.notes,
            response: ResponseSummary {
                code: self.code,
                message: shown.message,
                warnings: shown.warnings,
                patch: shown.patch,
                ..ResponseSummary::default()
            },
            changes: self.changes,
        }
    }
}
