//! From a probe's evidence to findings. A hop is blamed only when the evidence rules the others out.

use super::direct::{Call, Replica};
use super::route::{Scene, is_hang_up, on_the_way};
use crate::commands::check::hops::{self, Hop};
use crate::commands::check::reach::Reach;
use crate::commands::check::report::{Finding, Severity};
use crate::commands::check::slowness::is_slow;
use crate::explain::is_timeout;
use crate::record::finding_code::{Code, Fault};
use crate::record::{Cause, Note};
use crate::util::text::{counted, some_of};
use crate::util::units::show_millis;

/// One replica is slower than the rest if it takes this many times as long, and this much longer.
const SLOWER: (f64, f64) = (4.0, 200.0);

/// The requests that went through the apiserver.
#[derive(Default)]
pub struct Through {
    /// The webhook's own times, where the apiserver's metrics give them.
    pub answered_ms: Vec<Option<f64>>,
    pub failed_ms: Vec<f64>,
    /// The last error, as it came and as it may be shown. The policy Ignore hides it.
    pub error: Option<(String, String)>,
}

impl Through {
    pub fn sent(&self) -> usize {
        self.answered_ms.len() + self.failed_ms.len()
    }

    fn words(&self) -> Option<&str> {
        self.error.as_ref().map(|(words, _)| words.as_str())
    }

    pub fn has_timed_out(&self, scene: &Scene<'_>) -> bool {
        let timeout_ms = 1000.0 * scene.webhook.timeout_seconds as f64;
        let is_used_up = |took_ms: &f64| *took_ms >= 0.95 * timeout_ms;
        self.words()
            .map_or(self.failed_ms.iter().any(is_used_up), is_timeout)
    }

    fn seen(&self) -> String {
        let slowest = show_millis(self.failed_ms.iter().copied().fold(0.0, f64::max));
        let how = match &self.error {
            Some((_, shown)) => format!(": {shown}"),
            None => format!(" open, the slowest after {slowest}"),
        };
        format!(
            "through the apiserver, {} of {} failed{how}",
            self.failed_ms.len(),
            counted(self.sent(), "call")
        )
    }
}

pub fn findings(scene: &Scene<'_>, through: &Through, direct: &[Replica]) -> Vec<Finding> {
    if through.failed_ms.is_empty() {
        return hazards(scene, through, direct).into_iter().collect();
    }
    let root = cause_of_failure(scene, through, direct);
    // The general cause stays beside the more exact one, for programs that look for it.
    let general = match root.code {
        Code::Fault(Fault::SlowWebhook) => Some(Cause::Timeout),
        Code::Fault(Fault::PathNotServed) => Some(Cause::HttpStatus),
        _ => None,
    };
    let general = general
        .map(|cause| scene.undecided(cause, &[], cause.meaning().into(), cause.next_step().into()));
    [root].into_iter().chain(general).collect()
}

fn cause_of_failure(scene: &Scene<'_>, through: &Through, direct: &[Replica]) -> Finding {
    let (words, seen) = (through.words(), through.seen());
    if let Some(finding) = words.and_then(|words| scene.decided_by(words, &seen)) {
        return finding;
    }
    let causes = words
        .and_then(|words| scene.read(words))
        .map(|reading| reading.causes)
        .unwrap_or_default();
    let has_timed_out = through.has_timed_out(scene);
    // A direct call lacks the apiserver's credentials and its place in the network, so it can fail for reasons of its own.
    let is_same_fault = |call: &Call| {
        let Some(cause) = call.verdict.cause else {
            return false;
        };
        let is_answer = call.verdict.response.http_status.is_some();
        let is_on_the_way = has_timed_out || words.is_some_and(|words| words.contains(": Post "));
        let is_ours_alone = matches!(
            cause,
            Cause::TlsClientCertRequired
                | Cause::TlsIncompatible
                | Cause::DnsFailed
                | Cause::ConnectFailed
        ) || (cause == Cause::ConnectTimeout && !has_timed_out)
            || matches!(call.verdict.response.http_status, Some(401 | 403));
        // The apiserver repeats such a call until its time is up.
        let is_retried = call.verdict.notes.contains(&Note::RetryRequested);
        (!is_answer || !is_on_the_way || is_retried)
            && (!is_ours_alone || causes.contains(&cause.into()))
    };
    let failing: Vec<_> = direct
        .iter()
        .filter(|replica| replica.failure().is_some_and(is_same_fault))
        .collect();
    if let Some(call) = failing.first().and_then(|replica| replica.failure()) {
        return in_the_webhook(scene, through, call, &failing, direct.len());
    }
    let calls = || direct.iter().flat_map(|replica| &replica.calls);
    let answers = calls().filter(|call| call.verdict.response.http_status.is_some());
    let slowest_ms = answers.map(|call| call.took_ms).reduce(f64::max);
    let slowest_seen_ms = through
        .answered_ms
        .iter()
        .flatten()
        .copied()
        .chain(slowest_ms)
        .fold(0.0, f64::max);
    if has_timed_out && is_slow(slowest_seen_ms, scene.webhook) {
        let how = format!(
            "takes up to {} to answer{}",
            show_millis(slowest_seen_ms),
            odd_one_out(direct).unwrap_or_default()
        );
        return slow(scene, Severity::Error, &how, &format!("; {seen}"));
    }
    let arrives = format!(
        "see whether the calls arrive, and how long they take: {}",
        scene.see_calls()
    );
    let likeliest = causes.first().copied();
    let has_arrived = !has_timed_out && words.is_some_and(|words| !words.contains(": Post "));
    let is_route_open =
        !through.answered_ms.is_empty() || matches!(scene.reach, Some(Reach::Reached));
    let route_and_handler = [Hop::Route, Hop::Handler];
    match (likeliest, slowest_ms, scene.reach) {
        (Some(code), ..) if has_arrived => {
            let beside = if slowest_ms.is_some() { "a direct call is answered well, but " } else { "" };
            scene.error(code, format!("{beside}{seen}"), format!("see each call: {}", scene.see_calls()))
        }
        (_, _, Some(Reach::Failed(reach))) if words.is_none_or(is_timeout) => on_the_way(scene, reach.as_deref(), &seen),
        (_, Some(quick_ms), _) if has_timed_out && is_route_open => {
            let open = if through.answered_ms.is_empty() { "the apiserver can connect to its pods" } else { "some calls do get through" };
            let message = format!(
                "it answers directly in {}, and {open}. So it is slow at times or for some requests, or the way to one replica is broken; {seen}",
                show_millis(quick_ms)
            );
            scene.undecided(Cause::Timeout, &route_and_handler, message, arrives)
        }
        (_, Some(_), _) if words.is_some_and(is_hang_up) && is_route_open => scene.undecided(
            Cause::EofBeforeResponse,
            &[Hop::Handler],
            format!("the route is open, and the connection is closed without an answer; {seen}"),
            format!("look for a pod that was ending or crashed, or an idle timeout below the apiserver's 90 s; see each call: {}", scene.see_calls()),
        ),
        (Some(Code::Cause(Cause::CertExpired | Cause::CertNotYetValid) | Code::Fault(Fault::ClockSkew)), Some(_), _) => scene.error(
            Fault::ClockSkew,
            format!("its certificate is good by this machine's clock, and not by the apiserver's; {seen}"),
            "set the clocks of the control plane and of the certificate's issuer right",
        ),
        (_, Some(_), _) if has_timed_out => on_the_way(scene, None, &seen),
        (_, Some(_), _) if words.is_some() => on_the_way(scene, words, &seen),
        (_, None, _) if has_timed_out => scene.undecided(
            Cause::Timeout,
            &route_and_handler,
            format!("with no direct call to compare, the call is either dropped on the way or the webhook is slow; {seen}"),
            arrives,
        ),
        (Some(code), ..) => {
            let places: Vec<_> = causes.iter().filter_map(|code| hops::of(*code)).collect();
            let doubt = if causes.len() > 1 { ", and with no direct call to compare, this is only the likeliest cause" } else { "" };
            let finding = scene.undecided(code, &places, format!("{seen}{doubt}"), arrives);
            Finding { is_symptom: causes.len() > 1, ..finding }
        }
        (None, ..) if words.is_none() => scene.undecided(
            Fault::FailingOpen,
            &[],
            format!("{seen}, and the apiserver hides the error"),
            "see the error itself, for an object that it covers: webhook-tap trace -f FILE".into(),
        ),
        (None, ..) => scene.undecided(Cause::ConnectFailed, &route_and_handler, format!("the error is not one that we know; {seen}"), arrives),
    }
}

/// `call` failed when it was made directly, to the first of `failing`.
fn in_the_webhook(
    scene: &Scene<'_>,
    through: &Through,
    call: &Call,
    failing: &[&Replica],
    replicas: usize,
) -> Finding {
    let (verdict, seen) = (&call.verdict, through.seen());
    let cause = verdict.cause.unwrap_or(Cause::ConnectFailed);
    let detail = verdict.detail.clone().unwrap_or_default();
    let places: Vec<_> = failing.iter().map(|replica| &replica.place).collect();
    let only = match replicas - failing.len() {
        0 => String::new(),
        others => format!(
            " on {}, while {} answered well",
            some_of(&places, 3),
            counted(others, "other replica")
        ),
    };
    let is_cut = matches!(
        cause,
        Cause::EofBeforeResponse | Cause::EofInResponse | Cause::ConnectionReset | Cause::TlsAlert
    );
    let fails_too = |more: &str| format!("a direct call fails too{only} ({detail}){more}; {seen}");
    match verdict.response.http_status {
        _ if cause == Cause::Timeout => {
            slow(scene, Severity::Error, &format!("does not answer a direct call in time either{only}"), &format!("; {seen}"))
        }
        Some(status @ (404 | 405)) => {
            let path = scene.webhook.path();
            scene.error(
                Fault::PathNotServed,
                format!("the server answers HTTP {status} for POST {path}{only}, so the configured path is not served, and no Kubernetes resource is missing; {seen}"),
                format!("compare {path} in clientConfig with the paths that this version of the webhook registers"),
            )
        }
        _ if is_cut && fails_only_when_reused(failing[0]) => scene.error(
            cause,
            fails_too(". It answers on a new connection, and hangs up on each reused one, which the apiserver does not retry"),
            "have its server keep connections alive for over 90 s, or answer with `Connection: close`",
        ),
        _ if is_cut && is_cut_at_one_moment(call, through) => scene.error(
            cause,
            fails_too(&format!(
                ". Each call is cut about {} after it began, though the apiserver allows {} s, which points to a write timeout in the webhook's server",
                show_millis(call.took_ms),
                scene.webhook.timeout_seconds
            )),
            "raise the server's own write timeout, or make the handler quicker; raising timeoutSeconds will not help",
        ),
        _ if cause == Cause::ConnectTimeout => scene.error(
            cause,
            fails_too(""),
            format!("let the control plane reach {} in the firewall or security group; if it may, the webhook is too busy to accept connections", scene.place),
        ),
        _ => {
            let said = verdict.response.message.iter().map(|said| format!(", and says {said:?}"));
            scene.error(cause, fails_too(&said.collect::<String>()), cause.next_step())
        }
    }
}

fn fails_only_when_reused(replica: &Replica) -> bool {
    let mut calls = replica.calls.iter().enumerate();
    replica.calls.len() >= 4
        && calls.all(|(index, call)| call.verdict.cause.is_some() == (index % 2 == 1))
}

fn is_cut_at_one_moment(call: &Call, through: &Through) -> bool {
    let is_near = |took_ms: &f64| (took_ms - call.took_ms).abs() < 0.2 * call.took_ms;
    call.took_ms >= 900.0 && through.failed_ms.iter().all(is_near)
}

/// Names the replica that is much slower than the quickest.
fn odd_one_out(direct: &[Replica]) -> Option<String> {
    let by_time = |a: &&Replica, b: &&Replica| a.quickest_ms().total_cmp(&b.quickest_ms());
    let answering = || direct.iter().filter(|replica| replica.failure().is_none());
    let (quickest, slowest) = (answering().min_by(by_time)?, answering().max_by(by_time)?);
    let (quick_ms, slow_ms) = (quickest.quickest_ms(), slowest.quickest_ms());
    (slow_ms > SLOWER.0 * quick_ms && slow_ms > quick_ms + SLOWER.1).then(|| {
        format!(
            " ({} takes {}, where {} takes {})",
            slowest.place,
            show_millis(slow_ms),
            quickest.place,
            show_millis(quick_ms)
        )
    })
}

fn slow(scene: &Scene<'_>, severity: Severity, how: &str, seen: &str) -> Finding {
    let timeout = scene.webhook.timeout_seconds;
    let message = format!(
        "the time goes inside the webhook, which connects and then {how}, with a timeout of {timeout} s{seen}"
    );
    let fix = "look at what it waits for: its CPU, the calls that it makes, and calls that queue behind each other. A longer timeout only hides that";
    Finding::new(
        severity,
        Fault::SlowWebhook,
        Some(scene.webhook),
        message,
        fix,
    )
}

/// Every call through the apiserver was answered.
fn hazards(scene: &Scene<'_>, through: &Through, direct: &[Replica]) -> Option<Finding> {
    let (failing, sound): (Vec<_>, Vec<_>) = direct
        .iter()
        .partition(|replica| replica.failure().is_some());
    if let ([odd, ..], [other, ..]) = (&failing[..], &sound[..]) {
        let verdict = &odd.failure()?.verdict;
        let (place, detail) = (&odd.place, verdict.detail.as_deref().unwrap_or_default());
        if verdict.cause == Some(Cause::Timeout) {
            return Some(slow(
                scene,
                Severity::Error,
                &format!(
                    "does not answer in time on {place}, while {} does",
                    other.place
                ),
                "",
            ));
        }
        let message = format!(
            "{} answers a direct call well, but {place} does not ({detail}), so the calls that reach it fail",
            other.place
        );
        return Some(scene.error(
            verdict.cause?,
            message,
            format!("compare the two, and restart {place}"),
        ));
    }
    let directly = sound.iter().map(|replica| replica.quickest_ms());
    let slowest_ms = through
        .answered_ms
        .iter()
        .flatten()
        .copied()
        .chain(directly)
        .reduce(f64::max)?;
    let odd = odd_one_out(direct);
    let how = format!(
        "takes {} to answer{}",
        show_millis(slowest_ms),
        odd.as_deref().unwrap_or_default()
    );
    (is_slow(slowest_ms, scene.webhook) || odd.is_some())
        .then(|| slow(scene, Severity::Warning, &how, ""))
}
