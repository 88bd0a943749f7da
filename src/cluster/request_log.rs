//! A debug line for each request to the apiserver, watches and logs among them.

use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;
use http::{Method, Request, Response, Uri};
use tower::Service;

/// The query parameters that are logged. Others can hold a list's `continue` token, or a command
/// for a container.
const SHOWN_PARAMETERS: [&str; 5] = [
    "dryRun",
    "watch",
    "follow",
    "labelSelector",
    "fieldSelector",
];

/// The tower layer that logs each request.
pub struct RequestLog<S>(pub S);

impl<S, In, Out> Service<Request<In>> for RequestLog<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let line = PendingLogLine::begin(&request);
        let response = self.0.call(request);
        Box::pin(async move {
            let result = response.await;
            // An error's text stays out, since it can quote what a credential plugin printed.
            line.end(match &result {
                Ok(response) => response.status().as_str().to_owned(),
                Err(_) => "failed".into(),
            });
            result
        })
    }
}

/// The line about a request in flight. It is written on drop, because a timeout does nothing but
/// drop the request.
struct PendingLogLine {
    method: Method,
    path: String,
    start: Instant,
    status: String,
}

impl PendingLogLine {
    fn begin<B>(request: &Request<B>) -> Self {
        let (method, path) = (request.method().clone(), shown_path(request.uri()));
        tracing::trace!("sending {method} {path}");
        Self {
            method,
            path,
            start: Instant::now(),
            status: "abandoned".into(),
        }
    }

    fn end(mut self, status: String) {
        self.status = status;
    }
}

impl Drop for PendingLogLine {
    fn drop(&mut self) {
        let took = self.start.elapsed();
        tracing::debug!(status = %self.status, ?took, "{} {}", self.method, self.path);
    }
}

fn shown_path(uri: &Uri) -> String {
    let is_shown = |pair: &&str| {
        let (name, value) = pair.split_once('=').unwrap_or_default();
        SHOWN_PARAMETERS.contains(&name) && !value.is_empty()
    };
    let pairs = uri.query().unwrap_or_default().split('&');
    match pairs.filter(is_shown).collect::<Vec<_>>().join("&") {
        query if query.is_empty() => uri.path().into(),
        query => format!("{}?{query}", uri.path()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_parameters_that_hold_no_secret_are_shown() {
        for (uri, shown) in [
            ("https://user:password@host/version", "/version"),
            ("/pods?limit=5&labelSelector=&continue=abc", "/pods"),
            ("/pods/a/exec?command=secret", "/pods/a/exec"),
            (
                "/pods?&watch=true&timeoutSeconds=9&labelSelector=a%3Db",
                "/pods?watch=true&labelSelector=a%3Db",
            ),
        ] {
            assert_eq!(shown_path(&Uri::from_static(uri)), shown);
        }
    }
}
