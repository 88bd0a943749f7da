//! The one place where a request to the apiserver is sent again: after a 401, when the apiserver
//! asks for it, and while it is briefly away.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{RETRY_AFTER, UPGRADE};
use http::{Method, Request, Response, StatusCode};
use kube::client::Body;

use super::authenticated_client::AuthenticatedClient;
use super::credentials::Credential;
use super::warnings::Warnings;
use crate::util::sync::lock;

/// As in client-go.
const MOST_RETRIES: u32 = 10;
/// Within the request's timeout, so that the caller learns the apiserver's own reason.
const LONGEST_THROTTLING: Duration = Duration::from_secs(30);
const LONGEST_ABSENCE: Duration = Duration::from_secs(15);
const REDIAL_PAUSE: Duration = Duration::from_millis(500);

/// Marks a request that is timed or counted, which a retry would falsify.
#[derive(Clone, Copy)]
pub struct SendOnce;

/// What all requests have seen of the apiserver. They share one absence, so that a command with
/// many reads to make does not wait it out for each.
#[derive(Default)]
pub struct Reachability(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    has_answered: bool,
    /// The first and the latest failure since the last answer.
    absence: Option<(Instant, Instant)>,
    first_lost: Option<String>,
}

impl Reachability {
    /// Of an apiserver that has answered another process.
    pub fn known() -> Self {
        let reachability = Self::default();
        reachability.answered();
        reachability
    }

    pub fn first_lost(&self) -> Option<String> {
        lock(&self.0).first_lost.clone()
    }

    fn answered(&self) {
        let mut seen = lock(&self.0);
        (seen.has_answered, seen.absence) = (true, None);
    }

    /// Notes a failure, and says whether the apiserver may yet come back.
    fn failed(&self, now: Instant) -> bool {
        let mut seen = lock(&self.0);
        let ongoing = seen
            .absence
            .filter(|(_, latest)| now - *latest < LONGEST_ABSENCE);
        let first = ongoing.map_or(now, |(first, _)| first);
        seen.absence = Some((first, now));
        seen.has_answered && now - first < LONGEST_ABSENCE
    }
}

/// Why a request has not got through so far. A caller's timeout only drops it, so it reports then.
struct PendingFailure<'a> {
    reachability: &'a Reachability,
    path: &'a str,
    reason: Option<String>,
}

impl Drop for PendingFailure<'_> {
    fn drop(&mut self) {
        if let Some(reason) = self.reason.take() {
            let mut seen = lock(&self.reachability.0);
            seen.first_lost
                .get_or_insert(format!("{}: {reason}", self.path));
        }
    }
}

struct Answer {
    response: Response<Body>,
    /// An admission webhook may deny with any code, 401 and 429 among them.
    is_denial: bool,
}

/// `--request-timeout` covers a request with all its retries. A watch, a log or an exec is exempt.
pub async fn send(
    authenticated: Arc<AuthenticatedClient>,
    request: Request<Body>,
) -> kube::Result<Response<Body>> {
    let limit = authenticated
        .request_timeout()
        .filter(|_| !is_stream(&request));
    let sending = send_until_settled(authenticated, request);
    let timed = tokio::time::timeout(limit.unwrap_or(Duration::MAX), sending).await;
    timed.unwrap_or_else(|_| Err(kube::Error::Service(super::NO_ANSWER.into())))
}

async fn send_until_settled(
    authenticated: Arc<AuthenticatedClient>,
    request: Request<Body>,
) -> kube::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let request = Request::from_parts(head, body.collect_bytes().await?);
    let is_read = request.method() == Method::GET;
    let may_repeat = request.extensions().get::<SendOnce>().is_none();
    let mut pending_failure = PendingFailure {
        reachability: &authenticated.reachability,
        path: request.uri().path(),
        reason: None,
    };
    let (mut retries, mut throttled, mut has_renewed) = (0, Duration::ZERO, false);
    loop {
        let obtained = authenticated.credentials.fresh().await;
        let answer = match attempt(&authenticated, &request, &obtained.credential).await {
            Ok(answer) => answer,
            Err(error) => {
                pending_failure.reason = Some(crate::tls::root_cause(&error));
                let is_safe = is_read || was_never_sent(&error);
                if !(authenticated.reachability.failed(Instant::now()) && is_safe && may_repeat) {
                    return Err(error);
                }
                tokio::time::sleep(REDIAL_PAUSE).await;
                continue;
            }
        };
        authenticated.reachability.answered();
        let Answer {
            response,
            is_denial,
        } = answer;
        if let Some(warnings) = request.extensions().get::<Warnings>() {
            warnings.note(response.headers());
        }
        let status = response.status();
        let wait = asked_wait(&response, is_read);
        let is_turned_away = !is_denial && (wait.is_some() || matches!(status.as_u16(), 401 | 429));
        pending_failure.reason = is_turned_away.then(|| format!("the apiserver answered {status}"));
        if !is_turned_away {
            return Ok(response);
        }
        if status == StatusCode::UNAUTHORIZED && !has_renewed {
            has_renewed = true;
            if authenticated.credentials.replace(&obtained).await.is_some() {
                continue;
            }
        }
        let is_bearable =
            |wait: &Duration| retries < MOST_RETRIES && throttled + *wait <= LONGEST_THROTTLING;
        let Some(wait) = wait.filter(|wait| may_repeat && is_bearable(wait)) else {
            return Ok(response);
        };
        (retries, throttled) = (retries + 1, throttled + wait);
        tokio::time::sleep(wait).await;
    }
}

/// Reads the whole body unless it is a stream, so that one which breaks off is seen here.
async fn attempt(
    authenticated: &AuthenticatedClient,
    request: &Request<Bytes>,
    credential: &Credential,
) -> kube::Result<Answer> {
    let response = authenticated.send(request.clone(), credential).await?;
    let is_refusal = response.status().as_u16() >= 400;
    if is_stream(request) && !is_refusal {
        return Ok(Answer {
            response,
            is_denial: false,
        });
    }
    let (head, body) = response.into_parts();
    let body = body.collect_bytes().await?;
    Ok(Answer {
        is_denial: is_refusal && is_from_admission(&body),
        response: Response::from_parts(head, body.into()),
    })
}

/// Only the message tells: the code and `Retry-After` are the webhook's or the policy's own.
fn is_from_admission(body: &[u8]) -> bool {
    let text = crate::util::text::lossy(body);
    text.contains("admission webhook") || text.contains("ValidatingAdmissionPolicy '")
}

fn is_stream<B>(request: &Request<B>) -> bool {
    let mut parameters = request.uri().query().unwrap_or_default().split('&');
    request.headers().contains_key(UPGRADE)
        || request.uri().path().ends_with("/log")
        || parameters.any(|pair| pair == "watch=true")
}

fn was_never_sent(error: &kube::Error) -> bool {
    let kube::Error::Service(cause) = error else {
        return false;
    };
    (cause.downcast_ref()).is_some_and(hyper_util::client::legacy::Error::is_connect)
}

/// The apiserver gives 429 and 503 before it acts. After a 500 or a 504, a write may have been made.
fn asked_wait<B>(response: &Response<B>, is_read: bool) -> Option<Duration> {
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
            let retried = [true, false].map(|is_read| asked_wait(&response, is_read).is_some());
            assert_eq!(retried, [read, write], "{status} {header}");
        }
    }

    #[test]
    fn an_absence_is_waited_out_once_and_only_after_an_answer() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(!Reachability::default().failed(at(0)));
        let reachability = Reachability::known();
        let waits = [0, 10, 16, 20, 60].map(|seconds| reachability.failed(at(seconds)));
        assert_eq!(waits, [true, true, false, false, true]);
    }
}
