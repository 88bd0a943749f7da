//! Why the apiserver's calls failed. A hop is blamed only when the evidence rules the others out.

use super::{comparison_of_servers, slow_webhook};
use crate::commands::check::evidence::{
    CallsViaApiserver, DirectCall, DirectCalls, ProbeResult, ServiceProxyResult, is_slow,
};
use crate::commands::check::finding::{Finding, Severity};
use crate::commands::check::fix::{Fix, FollowUpCommand, FollowUpQuestion};
use crate::commands::check::hop::Hop;
use crate::commands::check::rules::route::{RouteFacts, call_error};
use crate::explain::CallErrorKind;
use crate::record::finding_code::{Code, Fault};
use crate::record::{Cause, Note};
use crate::util::text::{counted, some_of};
use crate::util::units::show_millis;

/// The hops between which a timeout or a hang-up does not decide.
const ROUTE_OR_HANDLER: [Hop; 2] = [Hop::Route, Hop::Handler];

/// A probe in which a call through the apiserver failed.
struct FailedProbe<'a> {
    route: &'a RouteFacts<'a>,
    probe: &'a ProbeResult,
    /// The apiserver's error. It may quote the object, so it is never shown.
    error: Option<&'a str>,
    /// What that error may mean, the likeliest first.
    causes: Vec<Code>,
    has_timed_out: bool,
    /// The clause that says how many calls failed, and how.
    seen: String,
}

/// The finding about a probe with a failed call.
pub fn cause(route: &RouteFacts<'_>, probe: &ProbeResult) -> Finding {
    let calls = &probe.via_apiserver;
    let error = calls.error().map(|error| error.message.as_str());
    let seen = summary(calls);
    if let Some(finding) = error.and_then(|error| route.established_by(error, &seen)) {
        return finding;
    }
    let diagnosis = error.and_then(|error| route.diagnose(error));
    let failed = FailedProbe {
        route,
        probe,
        error,
        causes: diagnosis
            .map(|diagnosis| diagnosis.causes)
            .unwrap_or_default(),
        has_timed_out: calls.has_timed_out(route.webhook),
        seen,
    };
    failed
        .fails_directly_too()
        .or_else(|| failed.too_slow())
        .or_else(|| failed.bad_answer())
        .or_else(|| failed.service_proxy_fails_too())
        .or_else(|| failed.answers_directly())
        .unwrap_or_else(|| failed.undecided())
}

fn summary(calls: &CallsViaApiserver) -> String {
    let how = match &calls.last_error {
        Some(error) => format!(": {}", error.shown),
        None => {
            let slowest_ms = calls.failed_ms.iter().copied().fold(0.0, f64::max);
            format!(" open, the slowest after {}", show_millis(slowest_ms))
        }
    };
    format!(
        "through the apiserver, {} of {} failed{how}",
        calls.failed_ms.len(),
        counted(calls.sent(), "call")
    )
}

impl FailedProbe<'_> {
    fn error(&self, code: impl Into<Code>, message: String, fix: Fix) -> Finding {
        Finding::error(code, self.route.webhook, message, fix)
    }

    fn attach(&self, question: FollowUpQuestion) -> Fix {
        Fix::investigate(question, FollowUpCommand::Attach, self.route.webhook)
    }

    /// Whether the apiserver is known to have got no HTTP response, from the webhook or our proxy.
    fn got_no_response(&self) -> bool {
        let error = self.probe.via_apiserver.error();
        let Some(call) = error.and_then(|error| error.refusal().call_error()) else {
            return self.has_timed_out;
        };
        let may_be = |cause: Cause| self.causes.contains(&cause.into());
        let is_cut_short = may_be(Cause::EofInResponse) && !may_be(Cause::EofBeforeResponse);
        !(call.was_answered() || is_cut_short || matches!(call.kind, CallErrorKind::Proxy(_)))
    }

    /// The time of the slowest direct call that got an answer.
    fn slowest_direct_ms(&self) -> Option<f64> {
        let calls = self.probe.direct.iter().flat_map(|server| &server.calls);
        calls
            .filter(|call| call.is_answered())
            .map(|call| call.took_ms)
            .reduce(f64::max)
    }

    /// A direct call lacks the apiserver's credentials and its place in the network, so it can fail
    /// for reasons of its own.
    fn is_same_fault(&self, call: &DirectCall) -> bool {
        let Some(cause) = call.verdict.cause else {
            return false;
        };
        let may_be_only_ours = match cause {
            Cause::TlsClientCertRequired
            | Cause::TlsIncompatible
            | Cause::DnsFailed
            | Cause::ConnectFailed => true,
            Cause::ConnectTimeout => !self.has_timed_out,
            _ => matches!(call.verdict.response.http_status, Some(401 | 403)),
        };
        if may_be_only_ours && !self.causes.contains(&cause.into()) {
            return false;
        }
        // The apiserver repeats such a call until its time is up.
        let is_retried = call.verdict.notes.contains(&Note::RetryRequested);
        !call.is_answered() || !self.got_no_response() || is_retried
    }

    fn fails_directly_too(&self) -> Option<Finding> {
        let fails_likewise = |server: &&DirectCalls| {
            server
                .failure()
                .is_some_and(|call| self.is_same_fault(call))
        };
        let failing: Vec<_> = self.probe.direct.iter().filter(fails_likewise).collect();
        let names: Vec<_> = failing.iter().map(|server| &server.server).collect();
        let only_on = match self.probe.direct.len() - failing.len() {
            0 => String::new(),
            others => format!(
                " on {}, while {} answered well",
                some_of(&names, 3),
                counted(others, "other replica")
            ),
        };
        self.fault_in(failing.first()?, &only_on)
    }

    /// The fault that the direct calls to `server` show. `only_on` says which servers share it.
    fn fault_in(&self, server: &DirectCalls, only_on: &str) -> Option<Finding> {
        let Self { route, seen, .. } = self;
        let call = server.failure()?;
        let cause = call.verdict.cause?;
        if cause == Cause::Timeout {
            let how = format!("does not answer a direct call in time either{only_on}");
            return Some(slow_webhook(route, Severity::Error, &how, Some(seen)));
        }
        if let Some(status @ (404 | 405)) = call.verdict.response.http_status {
            let path = route.webhook.path();
            let message = format!(
                "the server answers HTTP {status} for POST {path}{only_on}, so the configured \
                 path is not served, and no Kubernetes resource is missing; {seen}"
            );
            return Some(self.error(Fault::PathNotServed, message, Fix::ComparePath(path)));
        }
        let is_cut = matches!(
            cause,
            Cause::EofBeforeResponse
                | Cause::EofInResponse
                | Cause::ConnectionReset
                | Cause::TlsAlert
        );
        let (more, fix) = if is_cut && fails_only_when_reused(server) {
            let more = ". It answers on a new connection, and hangs up on each reused one, which the \
                 apiserver does not retry";
            (more.into(), Fix::KeepConnectionsAlive)
        } else if is_cut && is_always_cut_at_one_moment(call, &self.probe.via_apiserver) {
            let more = format!(
                ". Each call is cut about {} after it began, though the apiserver allows {} s, \
                 which points to a write timeout in the webhook's server",
                show_millis(call.took_ms),
                route.webhook.timeout_seconds
            );
            (more, Fix::RaiseWriteTimeout)
        } else if cause == Cause::ConnectTimeout {
            let destination = route.destination.clone();
            (
                String::new(),
                Fix::OpenFirewallOrAddCapacity { destination },
            )
        } else if let Some(said) = &call.verdict.response.message {
            (format!(", and says {said:?}"), Fix::ForCause(cause))
        } else {
            (String::new(), Fix::ForCause(cause))
        };
        let detail = call.verdict.detail.as_deref().unwrap_or_default();
        let message = format!("a direct call fails too{only_on} ({detail}){more}; {seen}");
        Some(self.error(cause, message, fix))
    }

    /// A call timed out, and those that were answered were slow.
    fn too_slow(&self) -> Option<Finding> {
        let via_apiserver_ms = self
            .probe
            .via_apiserver
            .answered_ms
            .iter()
            .flatten()
            .copied();
        let slowest_ms = via_apiserver_ms
            .chain(self.slowest_direct_ms())
            .reduce(f64::max)?;
        if !self.has_timed_out || !is_slow(slowest_ms, self.route.webhook) {
            return None;
        }
        let how = format!(
            "takes up to {} to answer{}",
            show_millis(slowest_ms),
            comparison_of_servers(self.probe)
        );
        Some(slow_webhook(
            self.route,
            Severity::Error,
            &how,
            Some(&self.seen),
        ))
    }

    /// The call arrived, and the apiserver's error says what was wrong with the answer.
    fn bad_answer(&self) -> Option<Finding> {
        let code = *self.causes.first()?;
        if self.got_no_response() {
            return None;
        }
        let message = match self.slowest_direct_ms() {
            Some(_) => format!("a direct call is answered well, but {}", self.seen),
            None => self.seen.clone(),
        };
        Some(self.error(
            code,
            message,
            self.attach(FollowUpQuestion::WhatEachCallDoes),
        ))
    }

    /// The call's own error says nothing, and the GET through `services/proxy` failed too.
    fn service_proxy_fails_too(&self) -> Option<Finding> {
        let Self { route, .. } = self;
        match route.evidence.service_proxy(route.webhook)? {
            ServiceProxyResult::Failed(error) if self.error.is_none() || self.has_timed_out => {
                Some(route.fault(error.as_deref(), &self.seen))
            }
            _ => None,
        }
    }

    /// The webhook answers us, and not the apiserver.
    fn answers_directly(&self) -> Option<Finding> {
        let Self { route, seen, .. } = self;
        let direct_ms = self.slowest_direct_ms()?;
        let sign_of_open_route = if !self.probe.via_apiserver.answered_ms.is_empty() {
            Some("some calls do get through")
        } else if route.evidence.service_proxy(route.webhook) == Some(&ServiceProxyResult::Reached)
        {
            Some("the apiserver can connect to its pods")
        } else {
            None
        };
        if self.has_timed_out {
            let Some(sign) = sign_of_open_route else {
                return Some(route.fault(None, seen));
            };
            let message = format!(
                "it answers directly in {}, and {sign}. So it is slow at times or for some \
                 requests, or the way to one replica is broken; {seen}",
                show_millis(direct_ms)
            );
            let fix = self.attach(FollowUpQuestion::WhetherCallsArriveInTime);
            return Some(
                self.error(Cause::Timeout, message, fix)
                    .symptom_at(&ROUTE_OR_HANDLER),
            );
        }
        let error = self.error?;
        if sign_of_open_route.is_some() && call_error(error).kind == CallErrorKind::ConnectionClosed
        {
            let message = format!(
                "the route is open, and the connection is closed without an answer; {seen}"
            );
            let fix = self.attach(FollowUpQuestion::WhyConnectionsClose);
            return Some(
                self.error(Cause::EofBeforeResponse, message, fix)
                    .symptom_at(&[Hop::Handler]),
            );
        }
        if let Some(
            Code::Cause(Cause::CertExpired | Cause::CertNotYetValid)
            | Code::Fault(Fault::ClockSkew),
        ) = self.causes.first()
        {
            let message = format!(
                "its certificate is good by this machine's clock, and not by the apiserver's; \
                 {seen}"
            );
            return Some(self.error(Fault::ClockSkew, message, Fix::SyncControlPlaneClock));
        }
        Some(route.fault(Some(error), seen))
    }

    /// There is no direct call to compare with, or no error to go by.
    fn undecided(&self) -> Finding {
        let seen = &self.seen;
        let see_calls = self.attach(FollowUpQuestion::WhetherCallsArriveInTime);
        if self.has_timed_out {
            let message = format!(
                "with no direct call to compare, the call is either dropped on the way or the \
                 webhook is slow; {seen}"
            );
            return self
                .error(Cause::Timeout, message, see_calls)
                .symptom_at(&ROUTE_OR_HANDLER);
        }
        match self.causes[..] {
            [only] => self.error(only, seen.clone(), see_calls),
            [likeliest, ..] => {
                let hops: Vec<_> = self.causes.iter().copied().filter_map(Hop::of).collect();
                let message = format!(
                    "{seen}, and with no direct call to compare, this is only the likeliest cause"
                );
                self.error(likeliest, message, see_calls).symptom_at(&hops)
            }
            [] if self.error.is_none() => {
                let message = format!("{seen}, and the apiserver hides the error");
                self.error(Fault::FailingOpen, message, Fix::TraceHiddenError)
                    .symptom_at(&[])
            }
            [] => {
                let message = format!("the error is not one that we know; {seen}");
                self.error(Cause::ConnectFailed, message, see_calls)
                    .symptom_at(&ROUTE_OR_HANDLER)
            }
        }
    }
}

/// Whether exactly every second call failed: those that went over the last one's connection.
fn fails_only_when_reused(server: &DirectCalls) -> bool {
    let mut calls = server.calls.iter().enumerate();
    server.calls.len() >= 4
        && calls.all(|(index, call)| call.verdict.cause.is_some() == (index % 2 == 1))
}

/// Whether the apiserver's calls failed after as long as this direct one, and not at once.
fn is_always_cut_at_one_moment(call: &DirectCall, via_apiserver: &CallsViaApiserver) -> bool {
    let is_near = |took_ms: &f64| (took_ms - call.took_ms).abs() < 0.2 * call.took_ms;
    call.took_ms >= 900.0 && via_apiserver.failed_ms.iter().all(is_near)
}
