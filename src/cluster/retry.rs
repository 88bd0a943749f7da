//! The one place where a request to the apiserver is sent again: after a 401, when the apiserver
//! asks for it with `Retry-After`, when a balancer offers a dead apiserver, and while the cluster
//! is briefly unreachable.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::header::{RETRY_AFTER, UPGRADE};
use http::{Method, Request, Response, StatusCode};
use kube::client::Body;
use tower::BoxError;

use super::authenticated_client::AuthenticatedClient;
use super::credentials::Credential;
use super::warnings::WarningHeaders;
use crate::explain::Refusal;
use crate::util::sync::lock;

/// The most retries after `Retry-After`, as in client-go.
const MAX_RETRIES: u32 = 10;
/// The most that one request waits for `Retry-After` in all. It is within the request's timeout, so
/// that the caller learns the apiserver's own reason.
const MAX_THROTTLED_TIME: Duration = Duration::from_secs(30);
/// How long an apiserver that has answered before may be unreachable before requests fail.
const MAX_OUTAGE: Duration = Duration::from_secs(15);
/// The time from one attempt to reach it to the next.
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(500);
/// The limit on opening a connection, with its TLS handshake and all its dials.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most dials for one connection. A balancer gives each to another apiserver.
const MAX_DIALS: u32 = 10;
/// How long a dial may be silent before another is started beside it.
const DIAL_HEAD_START: Duration = Duration::from_secs(1);

/// The error of a request that never left, and which is therefore safe to send again.
#[derive(Debug, thiserror::Error)]
#[error("the request was not sent")]
pub struct NotSent(#[source] pub BoxError);

/// Marks a request that is timed or counted, which a retry would falsify.
#[derive(Clone, Copy)]
pub struct SendOnce;

/// Whether the apiserver answers, as all requests of one client have seen it. They share one
/// outage, so that a command with many reads to make does not wait it out for each.
#[derive(Default)]
pub struct Reachability(Mutex<ReachabilityState>);

/// The fields of [`Reachability`], behind its lock.
#[derive(Default)]
struct ReachabilityState {
    has_answered: bool,
    /// The first and the latest failure since the last answer.
    outage: Option<(Instant, Instant)>,
    /// The path of the first request that was given up, and the reason.
    first_lost: Option<String>,
}

impl Reachability {
    /// The state for an apiserver that is known to have answered, to another client or process.
    pub fn known() -> Self {
        let reachability = Self::default();
        reachability.answered();
        reachability
    }

    pub fn first_lost(&self) -> Option<String> {
        lock(&self.0).first_lost.clone()
    }

    pub fn forget_lost(&self) {
        lock(&self.0).first_lost = None;
    }

    fn answered(&self) {
        let mut state = lock(&self.0);
        state.has_answered = true;
        state.outage = None;
    }

    /// Notes a failure, and says whether the apiserver may yet come back. A connection that was cut
    /// shows that the address is right, so that is waited out from the start, as in client-go.
    fn failed(&self, now: Instant, was_cut: bool) -> bool {
        let mut state = lock(&self.0);
        let ongoing = state
            .outage
            .filter(|(_, latest)| now - *latest < MAX_OUTAGE);
        let first = ongoing.map_or(now, |(first, _)| first);
        state.outage = Some((first, now));
        (state.has_answered || was_cut) && now - first < MAX_OUTAGE
    }
}

/// Why a request has not got through so far. It is noted as lost on drop, because a caller's
/// timeout does nothing but drop the request.
struct PendingFailure<'a> {
    reachability: &'a Reachability,
    path: &'a str,
    reason: Option<String>,
}

impl Drop for PendingFailure<'_> {
    fn drop(&mut self) {
        if let Some(reason) = self.reason.take() {
            let mut state = lock(&self.reachability.0);
            state
                .first_lost
                .get_or_insert(format!("{}: {reason}", self.path));
        }
    }
}

/// The response to one attempt.
struct AttemptResult {
    response: Response<Body>,
    /// Whether a webhook or a policy denied the request. It may use any code, 401 and 429 too.
    is_denial: bool,
}

/// Sends a request with its retries. `--request-timeout` covers them all, but not a watch, a log
/// or an exec.
pub async fn send(
    client: Arc<AuthenticatedClient>,
    request: Request<Body>,
) -> kube::Result<Response<Body>> {
    let limit = match client.request_timeout() {
        Some(limit) if !is_stream(&request) => limit,
        _ => Duration::MAX,
    };
    let timed = tokio::time::timeout(limit, send_until_settled(client, request)).await;
    timed.unwrap_or_else(|_| Err(kube::Error::Service(super::NO_ANSWER.into())))
}

async fn send_until_settled(
    client: Arc<AuthenticatedClient>,
    request: Request<Body>,
) -> kube::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let request = Request::from_parts(head, body.collect_bytes().await?);
    let is_read = is_read(&request);
    let may_repeat = request.extensions().get::<SendOnce>().is_none();
    let mut pending_failure = PendingFailure {
        reachability: &client.reachability,
        path: request.uri().path(),
        reason: None,
    };
    let mut retries = 0;
    let mut throttled = Duration::ZERO;
    let mut has_renewed = false;
    loop {
        let obtained = client.credentials.fresh().await;
        let start = Instant::now();
        let answer = match attempt(&client, &request, &obtained.credential).await {
            Ok(answer) => answer,
            Err(error) => {
                pending_failure.reason = Some(crate::tls::root_cause(&error));
                let is_safe = is_read || was_never_sent(&error);
                let may_come_back = client.reachability.failed(Instant::now(), was_cut(&error));
                if !(may_come_back && is_safe && may_repeat) {
                    return Err(error);
                }
                tokio::time::sleep(ATTEMPT_INTERVAL.saturating_sub(start.elapsed())).await;
                continue;
            }
        };
        client.reachability.answered();
        let AttemptResult {
            response,
            is_denial,
        } = answer;
        if let Some(warnings) = request.extensions().get::<WarningHeaders>() {
            warnings.note(response.headers());
        }
        let status = response.status();
        let wait = retry_after(&response, is_read);
        let is_held_off = !is_denial && (wait.is_some() || matches!(status.as_u16(), 401 | 429));
        if !is_held_off {
            pending_failure.reason = None;
            return Ok(response);
        }
        pending_failure.reason = Some(format!("the apiserver answered {status}"));
        if status == StatusCode::UNAUTHORIZED && !has_renewed {
            has_renewed = true;
            if client.credentials.replace(&obtained).await.is_some() {
                continue;
            }
        }
        let Some(wait) = wait else {
            return Ok(response);
        };
        retries += 1;
        throttled += wait;
        if !may_repeat || retries > MAX_RETRIES || throttled > MAX_THROTTLED_TIME {
            return Ok(response);
        }
        tokio::time::sleep(wait).await;
    }
}

/// Opens a connection, past the dead apiservers that a balancer still offers.
///
/// client-go needs one good connection, and sends all over it with HTTP/2. We open several, so
/// each must get past them. Nothing has been sent yet, so this is safe for every request.
pub async fn connect<T, Dialling>(mut dial: impl FnMut() -> Dialling) -> Result<T, BoxError>
where
    Dialling: Future<Output = Result<T, BoxError>>,
{
    let first_to_succeed = async {
        let mut dialling = FuturesUnordered::new();
        let mut dials = 0;
        loop {
            if dials < MAX_DIALS {
                dialling.push(dial());
                dials += 1;
            }
            match tokio::time::timeout(DIAL_HEAD_START, dialling.next()).await {
                Ok(Some(Ok(connection))) => return Ok(connection),
                Ok(Some(Err(error))) => {
                    let is_last = dials == MAX_DIALS && dialling.is_empty();
                    if is_last || !may_be_a_dead_apiserver(&*error) {
                        return Err(error);
                    }
                }
                Ok(None) | Err(_) => {}
            }
        }
    };
    let timed = tokio::time::timeout(CONNECT_TIMEOUT, first_to_succeed).await;
    timed.unwrap_or_else(|_| Err(super::NO_ANSWER.into()))
}

/// Sends the request once. Unless it is a stream the whole body is read, so that one which breaks
/// off counts as a failed attempt.
async fn attempt(
    client: &AuthenticatedClient,
    request: &Request<Bytes>,
    credential: &Credential,
) -> kube::Result<AttemptResult> {
    let response = client.send(request.clone(), credential).await?;
    let is_refusal = response.status().as_u16() >= 400;
    if is_stream(request) && !is_refusal {
        return Ok(AttemptResult {
            response,
            is_denial: false,
        });
    }
    let (head, body) = response.into_parts();
    let body = body.collect_bytes().await?;
    Ok(AttemptResult {
        is_denial: is_refusal && is_denial(head.status, &body),
        response: Response::from_parts(head, body.into()),
    })
}

/// Whether a webhook or a policy denied the request. Only the message says so, because the code
/// and `Retry-After` are then their choice.
fn is_denial(status: StatusCode, body: &[u8]) -> bool {
    Refusal::read(Some(status.as_u16()), &super::status_message(body)).is_denial()
}

/// Whether the request changes nothing. A question about one's own rights is a POST.
fn is_read<B>(request: &Request<B>) -> bool {
    let path = request.uri().path();
    let groups = [
        "/apis/authorization.k8s.io/",
        "/apis/authentication.k8s.io/",
    ];
    request.method() == Method::GET || groups.iter().any(|group| path.starts_with(group))
}

/// Whether the request is an exec, a port-forward, a log or a watch.
fn is_stream<B>(request: &Request<B>) -> bool {
    let mut parameters = request.uri().query().unwrap_or_default().split('&');
    request.headers().contains_key(UPGRADE)
        || request.uri().path().ends_with("/log")
        || parameters.any(|pair| pair == "watch=true")
}

/// The error and its causes. An I/O error's `source` skips the error that it wraps.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| {
        let wrapped = error.downcast_ref().and_then(io::Error::get_ref);
        wrapped.map(|inner| inner as _).or(error.source())
    })
}

fn has_io_cause(error: &(dyn Error + 'static), kinds: &[ErrorKind]) -> bool {
    let mut io_errors = causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
    io_errors.any(|cause| kinds.contains(&cause.kind()))
}

fn was_never_sent(error: &kube::Error) -> bool {
    causes(error).any(|cause| cause.is::<NotSent>())
}

/// Whether the other side accepted the connection, and then ended it with no word.
fn was_cut(error: &(dyn Error + 'static)) -> bool {
    let kinds = [
        ErrorKind::UnexpectedEof,
        ErrorKind::ConnectionReset,
        ErrorKind::ConnectionAborted,
        ErrorKind::BrokenPipe,
    ];
    let mut http_errors = causes(error).filter_map(|cause| cause.downcast_ref::<hyper::Error>());
    has_io_cause(error, &kinds) || http_errors.any(hyper::Error::is_incomplete_message)
}

/// A balancer that relays cuts the connection. One that rewrites packets passes the refusal on.
fn may_be_a_dead_apiserver(error: &(dyn Error + 'static)) -> bool {
    let kinds = [ErrorKind::ConnectionRefused, ErrorKind::HostUnreachable];
    was_cut(error) || has_io_cause(error, &kinds)
}

/// The wait that `Retry-After` asks for, if the request may be sent again. The apiserver gives 429
/// and 503 before it acts, but after a 500 or a 504 a write may have been made.
fn retry_after<B>(response: &Response<B>, is_read: bool) -> Option<Duration> {
    let status = response.status();
    let may_retry = matches!(status.as_u16(), 429 | 503) || (is_read && status.is_server_error());
    let seconds: u32 = response
        .headers()
        .get(RETRY_AFTER)?
        .to_str()
        .ok()?
        .parse()
        .ok()?;
    may_retry.then(|| Duration::from_secs(seconds.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_sent_again_only_if_the_apiserver_did_not_act_on_it() {
        for (status, header, read, write) in [
            (429, "2", true, true),
            (503, "0", true, true),
            (500, "1", true, false),
            (504, "1", true, false),
            (409, "1", false, false),
            (429, "soon", false, false),
        ] {
            let response = Response::builder()
                .status(status)
                .header(RETRY_AFTER, header);
            let response = response.body(()).unwrap();
            let retried = [true, false].map(|is_read| retry_after(&response, is_read).is_some());
            assert_eq!(retried, [read, write], "{status} {header}");
        }
    }

    #[tokio::test]
    async fn a_connection_is_dialled_again_only_for_what_a_dead_apiserver_causes() {
        for (kind, failures, expected_dials, connects) in [
            (ErrorKind::UnexpectedEof, 2, 3, true),
            (ErrorKind::ConnectionReset, 9, 10, true),
            (ErrorKind::ConnectionRefused, 99, 10, false),
            (ErrorKind::InvalidData, 1, 1, false),
        ] {
            let dials = std::cell::Cell::new(0);
            let dial = || async {
                dials.set(dials.get() + 1);
                if dials.get() > failures {
                    return Ok(());
                }
                Err(io::Error::other(io::Error::from(kind)).into())
            };
            assert_eq!(connect(dial).await.is_ok(), connects, "{kind}");
            assert_eq!(dials.get(), expected_dials, "{kind}");
        }
    }

    #[test]
    fn an_outage_is_waited_out_once_and_only_after_an_answer() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(!Reachability::default().failed(at(0), false));
        assert!(Reachability::default().failed(at(0), true));
        let reachability = Reachability::known();
        let waits = [0, 10, 16, 20, 60].map(|seconds| reachability.failed(at(seconds), false));
        assert_eq!(waits, [true, true, false, false, true]);
    }
}
