//! What was seen of a call, and the record that is made of it on the recorder's thread.

use std::net::SocketAddr;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Proxy;
use super::request_body::{BodyState, CallState, RequestCopy};
use super::routes::Route;
use crate::admission::{ReviewScanner, ReviewSummary, SentReview, Verdict, WebhookResponse, judge};
use crate::record::{
    Cause, ConnectionSummary, Effect, Failure, FailurePolicy, LateAnswer, Note, Outcome, Record,
    TraceContext, WebhookType,
};
use crate::upstream::CallProgress;
use crate::util::sync::lock;
use crate::util::text::{capped, counted};
use crate::util::units::{millis, show_duration, show_millis};

/// The share of its timeout past which a call gets the note `near_deadline`.
const NEAR_DEADLINE: f64 = 0.8;
/// How long before the stated timeout a hang-up may still be that timeout. It is rounded up to a
/// second, and the request took a moment to reach us.
const BUDGET_SLACK: Duration = Duration::from_millis(1025);
/// The size from which an answer is not searched for a patch on the call's own thread.
const MAX_SEARCHED_ANSWER: usize = 4096;
/// The most of a request's method that is recorded, in bytes.
const MAX_METHOD: usize = 32;

/// What is known of a call when its head arrives.
pub struct CallStart {
    pub time: Timestamp,
    /// The same moment as `time`, on the monotonic clock.
    pub instant: Instant,
    /// The caller's handshake, if this call had to wait for it.
    pub handshake: Duration,
    pub trace: TraceContext,
    pub route: Arc<Route>,
    pub method: http::Method,
    pub path: String,
    /// The `?timeout=` that the caller stated.
    pub budget: Option<Duration>,
    pub from_apiserver: bool,
    pub peer: SocketAddr,
    pub http: http::Version,
    pub tls: Option<&'static str>,
}

/// How a call ended.
pub enum CallEnd {
    /// The caller got this answer, which is still to be judged.
    Answered(WebhookResponse),
    /// The request was no review, so its answer was passed on as it came.
    Streamed,
    /// The answer had to be passed on as it came, for lack of memory to buffer it in.
    Unchecked,
    /// The caller got a 502, or an answer that broke off.
    Failed(Failure),
    /// The caller left, while the proxy was doing this.
    HungUp(String),
}

/// All that was seen of a call that has ended, from which its record is made.
pub struct FinishedCall {
    start: CallStart,
    end: CallEnd,
    ended_at: Instant,
    progress: CallProgress,
    request_copy: Option<RequestCopy>,
    /// The calls in flight when this one ended, itself included.
    in_flight: usize,
    /// What the webhook did after the caller had left, and how long after.
    late_answer: Option<(Result<WebhookResponse, Failure>, Duration)>,
}

impl FinishedCall {
    /// `end` is `None` for a caller that hung up.
    pub fn new(
        start: CallStart,
        end: Option<CallEnd>,
        state: &CallState,
        in_flight: usize,
    ) -> Self {
        let ended_at = Instant::now();
        let progress = lock(&state.progress).clone();
        let hung_up = || CallEnd::HungUp(lock(&state.request).describe_activity(&progress));
        Self {
            start,
            end: end.unwrap_or_else(hung_up),
            ended_at,
            progress,
            request_copy: None,
            in_flight,
            late_answer: None,
        }
    }

    /// Queues the call for the recorder.
    pub fn submit(
        mut self,
        proxy: &Arc<Proxy>,
        state: &CallState,
        late_answer: Option<Result<WebhookResponse, Failure>>,
    ) {
        if proxy.settings.self_test_path.as_ref() == Some(&self.start.path) {
            return;
        }
        self.late_answer = late_answer.map(|late| (late, self.ended_at.elapsed()));
        let mut request = lock(&state.request);
        self.request_copy = request.copy.take();
        // The scanner is finished here, so that its buffers do not wait in the recorder's queue.
        let finish = |scanner: ReviewScanner| {
            catch_unwind(|| (scanner.is_plain_admission(), scanner.finish())).ok()
        };
        let Some((is_plain_admission, mut review)) = request.scanner.take().and_then(finish) else {
            return proxy.recorder.count_lost();
        };
        review.is_cut_short |= request.state != BodyState::Complete;

        let answer = self.answer();
        let answer_size = answer.map_or(0, |answer| answer.body.len());
        let judging_needs_request = answer.is_some_and(|answer| {
            !is_plain_admission
                || answer_size >= MAX_SEARCHED_ANSWER
                || answer.may_patch()
                || answer.may_have_text()
        });
        // The copy goes now where possible, so that the next call finds the memory free.
        if !judging_needs_request && proxy.settings.capture.is_none() {
            self.request_copy = None;
        }
        let bytes = answer_size + self.request_copy.as_ref().map_or(0, RequestCopy::size);
        let owner = proxy.clone();
        proxy
            .recorder
            .submit(bytes, move || self.into_record(review, &owner));
    }

    /// The webhook's whole answer, whether or not it came in time.
    fn answer(&self) -> Option<&WebhookResponse> {
        match (&self.end, &self.late_answer) {
            (CallEnd::Answered(answer), _) | (_, Some((Ok(answer), _))) => Some(answer),
            _ => None,
        }
    }

    fn into_record(mut self, review: ReviewSummary, proxy: &Proxy) -> Record {
        let body = self.request_copy.as_mut().map(RequestCopy::take);
        let question = SentReview {
            review: &review,
            body: body.as_deref(),
            webhook_type: self.start.route.webhook_type,
            from_apiserver: self.start.from_apiserver,
            text_policy: proxy.settings.text_policy,
        };
        let mut record = self.transport_record(proxy);
        let changes = self.add_outcome(&mut record, &question, proxy);
        if let Some((late, after)) = self.late_answer.take() {
            add_late_answer(&mut record, late, &question, after);
        }
        if let Some((note, remark)) = &self.progress.certificate_note {
            record.notes.push(*note);
            record.remark(remark);
        }
        if record
            .budget_used()
            .is_some_and(|used| used > NEAR_DEADLINE)
        {
            record.notes.push(Note::NearDeadline);
        }
        record.effect = self.effect(&record, &review, proxy);
        if review.is_conversion() {
            record.webhook_type = Some(WebhookType::Conversion);
        }
        record.request = review.request;

        let is_replayable = review.review_type.is_some()
            && record.outcome != Outcome::Forwarded
            && !record.is_own_probe();
        if is_replayable && let Some(capture) = &proxy.settings.capture {
            capture.add(&record, body, changes);
        }
        record
    }

    /// A record with all that does not depend on the bodies.
    fn transport_record(&self, proxy: &Proxy) -> Record {
        let Self {
            start, progress, ..
        } = self;
        let mut record = proxy.new_record(start.time, start.trace.clone(), &start.route);
        record.method = Some(capped(start.method.as_str(), MAX_METHOD));
        record.path = Some(start.path.clone());
        record.timing = progress.timing(start.instant, self.ended_at);
        record.timing.budget_ms = start.budget.map(|budget| budget.as_millis() as u64);
        record.response.http_status = progress.status;
        record.response.bytes = progress.body_received;
        let upstream = match progress.address {
            Some(address) => address.to_string(),
            None => proxy.settings.target.authority(),
        };
        record.connection = ConnectionSummary {
            caller: Some(start.peer),
            http: Some(http_version(start.http).into()),
            tls: start.tls.map(Into::into),
            upstream: Some(upstream),
            reused: progress.reused(),
            idle_ms: progress.idle_time_before_call.map(millis),
            in_flight: Some(self.in_flight),
        };
        record
    }

    /// Judges how the call ended. Returns what its patch changed, for the capture.
    fn add_outcome(
        &self,
        record: &mut Record,
        question: &SentReview<'_>,
        proxy: &Proxy,
    ) -> Option<String> {
        let start = &self.start;
        let uid = question.review.request.uid.as_deref().unwrap_or_default();
        match &self.end {
            CallEnd::Answered(answer) => {
                let verdict = judge(question, answer);
                let is_redirect = verdict.outcome == Outcome::Forwarded && answer.has_location;
                if is_redirect || verdict.notes.contains(&Note::RetryRequested) {
                    proxy.retried_calls.expect_another(uid, start.instant);
                }
                record.outcome = verdict.outcome;
                record.cause = verdict.cause;
                record.detail = verdict.detail;
                record.notes = verdict.notes;
                record.response = verdict.response;
                return verdict.changes;
            }
            CallEnd::Streamed => {}
            CallEnd::Unchecked => {
                record.notes.push(Note::AnswerNotChecked);
                record.remark(
                    "the answer was passed on but not checked: \
                     other large answers took up the memory",
                );
            }
            CallEnd::Failed(failure) => {
                let mut verdict = Verdict::of_failure(failure.clone(), question);
                record.notes.append(&mut verdict.notes);
                if let Some(failure) = verdict.failure() {
                    self.add_failure(record, failure);
                }
            }
            CallEnd::HungUp(activity) => {
                let budget = start.budget.unwrap_or_default();
                let earlier = proxy.retried_calls.spent_before(uid, start.instant, budget);
                let elapsed = earlier + (self.ended_at - start.instant);
                self.add_failure(
                    record,
                    hang_up_failure(start, elapsed, &self.progress, activity),
                );
            }
        }
        None
    }

    /// Marks the record as failed, with what is known of the connection to the webhook.
    fn add_failure(&self, record: &mut Record, mut failure: Failure) {
        let upstream = record.connection.upstream.as_deref().unwrap_or_default();
        let mut facts = vec![format!("webhook at {upstream}")];
        facts.extend(self.progress.describe_connection());
        facts.push(format!("{} in flight", counted(self.in_flight, "call")));
        failure.detail += &format!(" ({})", facts.join(", "));
        record.fail(failure);
        record.phase = Some(self.progress.phase());
    }

    /// What the apiserver does with this call, as far as that can be told.
    fn effect(&self, record: &Record, review: &ReviewSummary, proxy: &Proxy) -> Effect {
        let route = &self.start.route;
        let is_review = review.review_type.is_some() || self.start.from_apiserver;
        let patch_may_be_illegal = route.mixed_types
            && !record.response.patch.is_empty()
            && review.review_type.is_some_and(|sent| !sent.beta);
        if !is_review || patch_may_be_illegal {
            return Effect::Unknown;
        }
        // A conversion webhook has no failure policy: its failure always fails the request.
        let policy = if review.is_conversion() {
            Some(FailurePolicy::Fail)
        } else {
            record.policy_in_force(route.policy, proxy.settings.kube_version)
        };
        Effect::of(record.outcome, record.cause, policy)
    }
}

impl Proxy {
    /// An empty record for a call on this route.
    pub(super) fn new_record(
        &self,
        time: Timestamp,
        mut trace: TraceContext,
        route: &Route,
    ) -> Record {
        trace.route = route.path.clone();
        Record {
            webhook: route.webhook.clone(),
            configuration: route.configuration.clone(),
            webhook_type: route.webhook_type,
            pod: self.settings.pod.clone(),
            ..Record::new(time, trace)
        }
    }
}

/// Tells a timeout from a cancellation. The apiserver gives up by hanging up, as it also does when
/// its own client has left.
fn hang_up_failure(
    start: &CallStart,
    elapsed: Duration,
    progress: &CallProgress,
    activity: &str,
) -> Failure {
    let after = show_duration(elapsed);
    let Some(budget) = start.budget else {
        return Cause::CallerCancelled.because(format!(
            "the caller, which stated no timeout, hung up after {after}, \
             while the proxy was {activity}"
        ));
    };
    let limit = show_duration(budget);
    if elapsed + start.handshake + BUDGET_SLACK >= budget {
        progress.timeout_cause().because(format!(
            "the caller gave up after {after} of its {limit}, while the proxy was still {activity}"
        ))
    } else {
        Cause::CallerCancelled.because(format!(
            "the caller hung up after only {after} of its {limit}, while the proxy was {activity}"
        ))
    }
}

/// Adds what the webhook did `after` its caller had left.
fn add_late_answer(
    record: &mut Record,
    late: Result<WebhookResponse, Failure>,
    question: &SentReview<'_>,
    after: Duration,
) {
    let late_ms = millis(after);
    let verdict = match late {
        Ok(answer) => judge(question, &answer),
        Err(failure) => {
            return record.remark(&format!(
                "{} later that ended in {}: {}",
                show_millis(late_ms),
                failure.cause,
                question.text_filter().detail_of(&failure)
            ));
        }
    };
    let word = verdict
        .cause
        .map_or(verdict.outcome.as_str(), Cause::as_str);
    record.remark(&format!(
        "the answer came {} late, and would have been: {word}",
        show_millis(late_ms)
    ));
    record.notes.push(Note::LateAnswer);
    if verdict.notes.contains(&Note::TextWithheld) {
        record.notes.push(Note::TextWithheld);
    }
    record.late_answer = Some(LateAnswer {
        outcome: verdict.outcome,
        cause: verdict.cause,
        late_ms,
    });
    record.response = verdict.response;
}

/// The version as OpenTelemetry spells it.
fn http_version(version: http::Version) -> &'static str {
    match version {
        http::Version::HTTP_2 => "2",
        http::Version::HTTP_10 => "1.0",
        _ => "1.1",
    }
}
