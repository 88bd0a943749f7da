//! What was seen of a call, and the record that is made of it on the recorder's thread.

use std::fmt::Write;
use std::net::SocketAddr;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Proxy;
use super::request_body::{Inbound, Kept, Shared, State};
use super::routes::Route;
use crate::admission::{Answer, Question, Review, Scanner, Verdict, judge};
use crate::record::{
    Cause, Connection, Effect, Failure, FailurePolicy, LateAnswer, Note, Outcome, Phase, Record,
    Trace, WebhookType,
};
use crate::upstream::Progress;
use crate::util::sync::lock;
use crate::util::text::{capped, counted};
use crate::util::units::{millis, show_duration, show_millis};

const NEAR_DEADLINE: f64 = 0.8;
/// The stated budget is rounded up to a second, and the request took a moment to reach us.
const BUDGET_SLACK: Duration = Duration::from_millis(1025);

/// What is known of a call from its head.
pub struct Arrival {
    pub time: Timestamp,
    pub start: Instant,
    /// The caller's handshake, if this call had to wait for it.
    pub handshake: Duration,
    pub trace: Trace,
    pub route: Arc<Route>,
    pub method: http::Method,
    pub path: String,
    pub budget: Option<Duration>,
    pub from_apiserver: bool,
    pub peer: SocketAddr,
    pub http: http::Version,
    pub tls: Option<&'static str>,
}

pub enum Ending {
    Answered(Answer),
    Streamed,
    /// An answer that had to be streamed, for lack of memory to gather it in.
    Unchecked,
    Failed(Failure),
    /// The caller left, while the proxy was doing this.
    HungUp(String),
}

pub struct Observation {
    arrival: Arrival,
    ending: Ending,
    end: Instant,
    progress: Progress,
    evidence: Option<String>,
    kept: Option<Kept>,
    in_flight: usize,
    late: Option<(Result<Answer, Failure>, Duration)>,
}

impl Observation {
    pub fn end(
        arrival: Arrival,
        ending: Option<Ending>,
        shared: &Shared,
        in_flight: usize,
    ) -> Self {
        let end = Instant::now();
        let progress = lock(&shared.progress).clone();
        let ending = ending
            .unwrap_or_else(|| Ending::HungUp(Self::activity(&progress, &lock(&shared.inbound))));
        let evidence = if matches!(ending, Ending::Answered(_)) {
            None
        } else {
            progress.evidence()
        };
        Self {
            arrival,
            ending,
            end,
            progress,
            evidence,
            kept: None,
            in_flight,
            late: None,
        }
    }

    /// Completes "the proxy was still …".
    pub fn activity(progress: &Progress, inbound: &Inbound) -> String {
        if progress.phase() == Phase::Send && inbound.starved {
            return format!(
                "waiting for the caller to send the rest of its request, after {} bytes",
                inbound.received
            );
        }
        progress.activity().to_owned()
    }

    pub fn submit(
        mut self,
        proxy: &Arc<Proxy>,
        shared: &Shared,
        late: Option<Result<Answer, Failure>>,
    ) {
        if proxy.settings.self_test_path.as_ref() == Some(&self.arrival.path) {
            return;
        }
        self.late = late.map(|late| (late, self.end.elapsed()));
        let mut inbound = lock(&shared.inbound);
        self.kept = inbound.kept.take();
        // Finished here, so that its buffers do not wait in the recorder's queue.
        let finish = |scanner: Scanner| {
            catch_unwind(|| (scanner.is_plain_admission(), scanner.finish())).ok()
        };
        let Some((is_plain_admission, mut review)) = inbound.scanner.take().and_then(finish) else {
            return proxy.recorder.count_lost();
        };
        review.is_cut_short |= inbound.state != State::Complete;
        let answer = match (&self.ending, &self.late) {
            (Ending::Answered(answer), _) | (_, Some((Ok(answer), _))) => Some(answer),
            _ => None,
        };
        let answer_size = answer.map_or(0, |answer| answer.body.len());
        // Let go of the request now where possible, so that the next call finds the memory free.
        if proxy.settings.capture.is_none()
            && answer.is_none_or(|answer| {
                is_plain_admission && answer_size < 4096 && !answer.may_patch()
            })
        {
            self.kept = None;
        }
        let owner = proxy.clone();
        proxy.recorder.submit(
            answer_size + self.kept.as_ref().map_or(0, Kept::size),
            move || self.into_record(review, &owner),
        );
    }

    fn into_record(mut self, review: Review, proxy: &Proxy) -> Record {
        let Self {
            arrival, progress, ..
        } = self;
        let route = &arrival.route;
        let body = self.kept.as_mut().map(Kept::take);
        let question = Question {
            review: &review,
            body: body.as_deref(),
            webhook_type: route.webhook_type,
            from_apiserver: arrival.from_apiserver,
            text_policy: proxy.settings.text_policy,
        };

        let mut record = proxy.new_record(arrival.time, arrival.trace.clone(), route);
        record.method = Some(capped(arrival.method.as_str(), 32));
        record.path = Some(arrival.path.clone());
        record.timing = progress.timing(arrival.start, self.end);
        record.timing.budget_ms = arrival.budget.map(|budget| budget.as_millis() as u64);
        record.response.http_status = progress.status;
        record.response.bytes = progress.body_received;
        let upstream = progress.address.map_or_else(
            || proxy.settings.target.authority(),
            |address| address.to_string(),
        );

        let uid = review.request.uid.as_deref().unwrap_or_default();
        let mut captured_changes = None;
        let failure = match self.ending {
            Ending::Streamed => None,
            Ending::Unchecked => {
                record.notes.push(Note::AnswerNotChecked);
                record.remark("the answer was passed on but not checked: other large answers took up the memory");
                None
            }
            Ending::Answered(answer) => {
                let Verdict {
                    outcome,
                    cause,
                    detail,
                    notes,
                    response,
                    changes,
                } = judge(&question, &answer);
                captured_changes = changes;
                if notes.contains(&Note::RetryRequested)
                    || (outcome == Outcome::Forwarded && answer.has_location)
                {
                    proxy.attempts.expect_another(uid, arrival.start);
                }
                (
                    record.outcome,
                    record.cause,
                    record.detail,
                    record.notes,
                    record.response,
                ) = (outcome, cause, detail, notes, response);
                None
            }
            Ending::Failed(failure) => {
                let mut verdict = Verdict::of_failure(failure, &question);
                record.notes.append(&mut verdict.notes);
                verdict.failure()
            }
            Ending::HungUp(activity) => {
                let earlier = proxy.attempts.spent_before(
                    uid,
                    arrival.start,
                    arrival.budget.unwrap_or_default(),
                );
                Some(hang_up(
                    &arrival,
                    earlier + (self.end - arrival.start),
                    &progress,
                    &activity,
                ))
            }
        };
        if let Some(mut failure) = failure {
            let evidence = self
                .evidence
                .map(|evidence| evidence + ", ")
                .unwrap_or_default();
            let _ = write!(
                failure.detail,
                " (webhook at {upstream}, {evidence}{} in flight)",
                counted(self.in_flight, "call")
            );
            record.fail(failure);
            record.phase = Some(progress.phase());
        }
        if let Some((late, after)) = self.late {
            add_late_answer(&mut record, late, &question, after);
        }
        if let Some((note, finding)) = &progress.finding {
            record.notes.push(*note);
            record.remark(finding);
        }
        if record
            .budget_used()
            .is_some_and(|used| used > NEAR_DEADLINE)
        {
            record.notes.push(Note::NearDeadline);
        }

        let is_call = review.review_type.is_some() || arrival.from_apiserver;
        let patch_in_doubt = route.mixed_types
            && !record.response.patch.is_empty()
            && review.review_type.is_some_and(|sent| !sent.beta);
        // A conversion webhook has no failure policy: its failure always fails the request.
        let policy = if review.is_conversion() {
            Some(FailurePolicy::Fail)
        } else {
            record.policy_in_force(route.policy, proxy.settings.kube_version)
        };
        record.effect = if is_call && !patch_in_doubt {
            Effect::of(record.outcome, record.cause, policy)
        } else {
            Effect::Unknown
        };
        if review.is_conversion() {
            record.webhook_type = Some(WebhookType::Conversion);
        }
        record.request = review.request;
        record.connection = Connection {
            caller: Some(arrival.peer),
            http: Some(http_version(arrival.http).into()),
            tls: arrival.tls.map(Into::into),
            upstream: Some(upstream),
            reused: progress.reused(),
            idle_ms: progress.idled.map(millis),
            in_flight: Some(self.in_flight),
        };
        let is_replayable = review.review_type.is_some()
            && record.outcome != Outcome::Forwarded
            && !record.is_own_probe();
        if let Some(capture) = proxy.settings.capture.as_ref().filter(|_| is_replayable) {
            capture.add(&record, body, captured_changes);
        }
        record
    }
}

impl Proxy {
    pub(super) fn new_record(&self, time: Timestamp, mut trace: Trace, route: &Route) -> Record {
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

/// The apiserver gives up by hanging up, as it also does when its own client has left.
fn hang_up(arrival: &Arrival, elapsed: Duration, progress: &Progress, activity: &str) -> Failure {
    let after = show_duration(elapsed);
    match arrival.budget {
        Some(budget) if elapsed + arrival.handshake + BUDGET_SLACK >= budget => {
            progress.timeout_cause().because(format!(
                "the caller gave up after {after} of its {}, while the proxy was still {activity}",
                show_duration(budget)
            ))
        }
        Some(budget) => Cause::CallerCancelled.because(format!(
            "the caller hung up after only {after} of its {}, while the proxy was {activity}",
            show_duration(budget)
        )),
        None => Cause::CallerCancelled.because(format!(
            "the caller, which stated no timeout, hung up after {after}, while the proxy was {activity}"
        )),
    }
}

fn add_late_answer(
    record: &mut Record,
    late: Result<Answer, Failure>,
    question: &Question<'_>,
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
                question.gate().detail_of(&failure)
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

fn http_version(version: http::Version) -> &'static str {
    match version {
        http::Version::HTTP_2 => "2",
        http::Version::HTTP_10 => "1.0",
        _ => "1.1",
    }
}
