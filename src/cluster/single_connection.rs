//! One HTTP/1.1 connection on which requests take turns, so that all reach one apiserver.
//!
//! A pool cannot promise that. It opens another connection whenever the last is not idle yet.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::BoxFuture;
use http::header::HOST;
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use kube::client::Body;
use tokio::sync::Mutex;
use tower::BoxError;

use super::retry::NotSent;
use super::transport::Stream;

/// The function that opens a connection to a URL's host.
type Connect = Box<dyn Fn(Uri) -> BoxFuture<'static, Result<Stream, NotSent>> + Send + Sync>;

/// A connection that is opened for the first request, and again only once it has closed.
pub struct SingleConnection {
    connect: Connect,
    sender: Mutex<Option<SendRequest<Body>>>,
    /// How often it has been opened.
    opened: Arc<AtomicU64>,
}

impl SingleConnection {
    pub fn new(connect: Connect, opened: Arc<AtomicU64>) -> Self {
        Self {
            connect,
            sender: Mutex::default(),
            opened,
        }
    }

    /// Sends the request once the body of the last response has been read or dropped.
    pub async fn send(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, BoxError> {
        let mut held = self.sender.lock().await;
        if let Some(sender) = &mut *held
            && sender.ready().await.is_err()
        {
            *held = None;
        }
        let url = request.uri().clone();
        let sender = match &mut *held {
            Some(sender) => sender,
            closed => closed.insert(self.open(url.clone()).await?),
        };
        if let Some((authority, path)) = url.authority().zip(url.path_and_query()) {
            request
                .headers_mut()
                .insert(HOST, authority.as_str().parse()?);
            *request.uri_mut() = path.clone().into();
        }
        match sender.try_send_request(request).await {
            Ok(response) => Ok(response),
            Err(error) if error.message().is_some() => {
                Err(NotSent(error.into_error().into()).into())
            }
            Err(error) => Err(error.into_error().into()),
        }
    }

    async fn open(&self, url: Uri) -> Result<SendRequest<Body>, NotSent> {
        let stream = (self.connect)(url).await?;
        let (sender, connection) = handshake(stream)
            .await
            .map_err(|error| NotSent(error.into()))?;
        tokio::spawn(connection.with_upgrades());
        self.opened.fetch_add(1, Ordering::SeqCst);
        Ok(sender)
    }
}
