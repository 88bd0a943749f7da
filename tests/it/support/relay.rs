//! A relay in front of a real apiserver, which behaves as a managed control plane may: it
//! throttles, delays, refuses old credentials and goes away.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::StreamExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::apiserver::Apiserver;
use super::pki::{self, CA, SERVING};
use super::process::webhook_tap;
use super::{loopback, wait_until};

/// The name of the context in the relay's kubeconfig, and the token that it holds at first.
pub const CONTEXT: &str = "relayed";
pub const FIRST_TOKEN: &str = "first-token";

pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// A request as it arrived at the relay.
#[derive(Clone, Debug)]
pub struct RelayedRequest {
    pub method: String,
    /// With the query.
    pub path: String,
    pub token: Option<String>,
    pub body: String,
    /// None until it is answered.
    pub status: Option<u16>,
}

impl RelayedRequest {
    pub fn is_write(&self) -> bool {
        self.method != "GET" && !self.path.contains("dryRun") && !self.path.contains("reviews")
    }
}

/// How the apiserver is out of reach.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    /// Cuts the open connections, and refuses new ones.
    Refusing,
    /// Accepts connections, and passes nothing in either direction until it is over.
    Hanging,
}

/// How far a request that is to be held has got.
#[derive(Clone, Copy, PartialEq)]
enum HoldStage {
    Waiting,
    Holding,
    Released,
    Answered(u16),
}

/// What the relay does to a request instead of just passing it on.
enum RelayFault {
    Throttle {
        seconds: u32,
    },
    Hold(watch::Sender<HoldStage>),
    /// Answers with this body.
    Reply(String),
}

/// A fault for the next few requests that `chooses` picks.
struct FaultRule {
    chooses: Box<dyn Fn(&RelayedRequest) -> bool + Send>,
    times: usize,
    fault: RelayFault,
}

/// The first request that a rule chose. Dropping this releases it too.
pub struct HeldRequest(watch::Sender<HoldStage>);

impl HeldRequest {
    pub fn has_arrived(&self) -> bool {
        *self.0.borrow() != HoldStage::Waiting
    }

    #[track_caller]
    pub fn wait_for_arrival(&self) {
        wait_until("the request to hold arrives", || self.has_arrived());
    }

    /// Delivers it, even if its sender has died, and returns the apiserver's status.
    #[track_caller]
    pub fn release(self) -> u16 {
        self.wait_for_arrival();
        self.0.send_replace(HoldStage::Released);
        let status = || match *self.0.borrow() {
            HoldStage::Answered(status) => Some(status),
            _ => None,
        };
        super::poll(super::PATIENCE, status).expect("the held request was never answered")
    }
}

impl Drop for HeldRequest {
    fn drop(&mut self) {
        self.0.send_replace(HoldStage::Released);
    }
}

/// What the relay and its connections share.
struct RelayState {
    apiserver_port: u16,
    admin_token: String,
    tokens: Mutex<HashSet<String>>,
    rules: Mutex<Vec<FaultRule>>,
    seen: Mutex<Vec<RelayedRequest>>,
    hanging: watch::Sender<bool>,
}

/// A proxy in front of the apiserver, with faults that a test switches on.
///
/// Whoever it accepts is the apiserver's admin: the holder of a token that it was told of, or of a
/// client certificate from the tests' CA that is valid at the time of the request.
pub struct Relay {
    pub port: u16,
    shared: Arc<RelayState>,
    listener: Mutex<Option<JoinHandle<()>>>,
    /// Bound and never listening, so that the port stays ours during an outage.
    _reservation: Socket,
    folder: TempDir,
}

impl Relay {
    pub fn start(apiserver: &Apiserver) -> Self {
        let reservation = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        reservation.bind(&loopback(0).into()).unwrap();
        reservation.set_reuse_port(true).unwrap();
        let address = reservation.local_addr().unwrap().as_socket().unwrap();
        let relay = Self {
            port: address.port(),
            shared: Arc::new(RelayState {
                apiserver_port: apiserver.port,
                admin_token: apiserver.token.clone(),
                tokens: Mutex::new([FIRST_TOKEN.into()].into()),
                rules: Mutex::default(),
                seen: Mutex::default(),
                hanging: watch::Sender::new(false),
            }),
            listener: Mutex::default(),
            _reservation: reservation,
            folder: TempDir::new().unwrap(),
        };
        relay.set_user(json!({"token": FIRST_TOKEN}));
        relay.come_back();
        relay
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.path().join("kubeconfig")
    }

    /// Replaces the kubeconfig in one step. `user` is as in that file, such as `{"token": …}`.
    pub fn set_user(&self, user: Value) {
        let cluster = json!({
            "server": format!("https://127.0.0.1:{}", self.port),
            "certificate-authority-data": BASE64_STANDARD.encode(&CA.chain),
        });
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": CONTEXT, "cluster": cluster}],
            "users": [{"name": CONTEXT, "user": user}],
            "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": CONTEXT}}],
            "current-context": CONTEXT,
        });
        let draft = self.folder.path().join("draft");
        std::fs::write(&draft, kubeconfig.to_string()).unwrap();
        std::fs::rename(draft, self.kubeconfig()).unwrap();
    }

    /// The binary, pointed at the relay. `arguments` are split at spaces.
    pub fn webhook_tap(&self, arguments: &str) -> Command {
        let mut command = webhook_tap();
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("HOME", self.folder.path())
            .args(arguments.split_whitespace());
        command
    }

    pub fn requests(&self) -> Vec<RelayedRequest> {
        self.shared.seen.lock().unwrap().clone()
    }

    pub fn accept_token(&self, token: &str) {
        self.shared.tokens.lock().unwrap().insert(token.into());
    }

    /// From now on it gets 401. Watches that are open stay open, as on a real apiserver.
    pub fn revoke_token(&self, token: &str) {
        self.shared.tokens.lock().unwrap().remove(token);
    }

    /// Answers the next `times` chosen requests with 429 and a `Retry-After` of `seconds`.
    pub fn throttle(
        &self,
        times: usize,
        seconds: u32,
        chooses: impl Fn(&RelayedRequest) -> bool + Send + 'static,
    ) {
        self.add_rule(times, RelayFault::Throttle { seconds }, chooses);
    }

    pub fn stop_throttling(&self) {
        let mut rules = self.shared.rules.lock().unwrap();
        rules.retain(|rule| !matches!(rule.fault, RelayFault::Throttle { .. }));
    }

    /// From now on, says that the apiserver has this version, such as `v1.28.0`.
    pub fn claim_version(&self, version: &str) {
        let reply = RelayFault::Reply(json!({"gitVersion": version}).to_string());
        self.add_rule(usize::MAX, reply, |seen| seen.path.starts_with("/version"));
    }

    /// From now on, answers with this page of metrics.
    pub fn claim_metrics(&self, page: &str) {
        let reply = RelayFault::Reply(page.into());
        self.add_rule(usize::MAX, reply, |seen| seen.path == "/metrics");
    }

    /// Holds the next chosen request.
    pub fn hold(&self, chooses: impl Fn(&RelayedRequest) -> bool + Send + 'static) -> HeldRequest {
        let stage = watch::Sender::new(HoldStage::Waiting);
        self.add_rule(1, RelayFault::Hold(stage.clone()), chooses);
        HeldRequest(stage)
    }

    fn add_rule(
        &self,
        times: usize,
        fault: RelayFault,
        chooses: impl Fn(&RelayedRequest) -> bool + Send + 'static,
    ) {
        self.shared.rules.lock().unwrap().push(FaultRule {
            chooses: Box::new(chooses),
            times,
            fault,
        });
    }

    pub fn go_away(&self, outage: Outage) {
        if outage == Outage::Hanging {
            self.shared.hanging.send_replace(true);
        } else if let Some(listener) = self.listener.lock().unwrap().take() {
            listener.abort();
            let _ = RUNTIME.block_on(listener);
        }
    }

    pub fn come_back(&self) {
        self.shared.hanging.send_replace(false);
        self.listener.lock().unwrap().get_or_insert_with(|| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_reuse_port(true).unwrap();
            socket.set_nonblocking(true).unwrap();
            socket.bind(&loopback(self.port).into()).unwrap();
            socket.listen(128).unwrap();
            RUNTIME.spawn(accept(socket, self.shared.clone()))
        });
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.go_away(Outage::Refusing);
    }
}

async fn accept(socket: Socket, shared: Arc<RelayState>) {
    let listener = TcpListener::from_std(socket.into()).unwrap();
    let acceptor = TlsAcceptor::from(SERVING.server_asking_for_a_certificate_from(&CA));
    // Dropped with this task, which cuts them all.
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        connections.spawn(serve(stream, acceptor.clone(), shared.clone()));
    }
}

async fn serve(stream: TcpStream, acceptor: TlsAcceptor, shared: Arc<RelayState>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    shared.until_present().await;
    let stream = acceptor.accept(stream).await.ok()?;
    let chain = stream.get_ref().1.peer_certificates();
    let certificate = chain.map(|chain| chain[0].clone());
    let service =
        hyper::service::service_fn(|request| shared.clone().answer(request, certificate.clone()));
    hyper::server::conn::http1::Builder::new()
        .serve_connection(TokioIo::new(stream), service)
        .await
        .ok()
}

impl RelayState {
    async fn until_present(&self) {
        let _ = self.hanging.subscribe().wait_for(|hanging| !hanging).await;
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        certificate: Option<CertificateDer<'static>>,
    ) -> anyhow::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let bearer = head.headers.get(AUTHORIZATION);
        let seen = RelayedRequest {
            method: head.method.to_string(),
            path: head.uri.to_string(),
            token: bearer.and_then(|value| Some(value.to_str().ok()?.split_once(' ')?.1.into())),
            body: String::from_utf8_lossy(&body).into(),
            status: None,
        };
        let index = {
            let mut all = self.seen.lock().unwrap();
            all.push(seen.clone());
            all.len() - 1
        };
        self.until_present().await;
        let request = Request::from_parts(head, Full::new(body));
        // A task of its own outlives the sender.
        let answering = tokio::spawn(async move {
            let response = if self.knows(&seen, certificate) {
                self.apply_rules(&seen, request).await?
            } else {
                refusal(401, "Unauthorized", None)
            };
            self.seen.lock().unwrap()[index].status = Some(response.status().as_u16());
            self.until_present().await;
            Ok(response)
        });
        answering.await?
    }

    fn knows(&self, seen: &RelayedRequest, certificate: Option<CertificateDer>) -> bool {
        let is_valid = |der: CertificateDer| {
            let (_, parsed) = x509_parser::parse_x509_certificate(&der).unwrap();
            parsed.validity().is_valid()
        };
        let is_accepted = |token| self.tokens.lock().unwrap().contains(token);
        certificate.is_some_and(is_valid) || seen.token.as_ref().is_some_and(is_accepted)
    }

    async fn apply_rules(
        self: &Arc<Self>,
        seen: &RelayedRequest,
        request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        let hold = {
            let mut rules = self.rules.lock().unwrap();
            let applies = |rule: &&mut FaultRule| rule.times > 0 && (rule.chooses)(seen);
            let fault = rules.iter_mut().find(applies).map(|rule| {
                rule.times -= 1;
                &rule.fault
            });
            match fault {
                Some(RelayFault::Throttle { seconds }) => {
                    return Ok(refusal(429, "TooManyRequests", Some(*seconds)));
                }
                Some(RelayFault::Reply(body)) => {
                    return Ok(Response::new(whole_body(body.clone())));
                }
                Some(RelayFault::Hold(stage)) => Some(stage.clone()),
                None => None,
            }
        };
        let Some(stage) = hold else {
            return self.forward(request).await;
        };
        stage.send_modify(|stage| {
            if *stage == HoldStage::Waiting {
                *stage = HoldStage::Holding;
            }
        });
        let is_released = |stage: &HoldStage| *stage == HoldStage::Released;
        stage.subscribe().wait_for(is_released).await?;
        let response = self.forward(request).await?;
        stage.send_replace(HoldStage::Answered(response.status().as_u16()));
        Ok(response)
    }

    async fn forward(
        self: &Arc<Self>,
        mut request: Request<Full<Bytes>>,
    ) -> anyhow::Result<Response<Body>> {
        static CONNECTOR: LazyLock<TlsConnector> =
            LazyLock::new(|| Arc::new(pki::client(&CA.chain, None)).into());
        let stream = TcpStream::connect(loopback(self.apiserver_port)).await?;
        stream.set_nodelay(true)?;
        let stream = CONNECTOR.connect("localhost".try_into()?, stream).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let as_admin = format!("Bearer {}", self.admin_token).parse()?;
        request.headers_mut().insert(AUTHORIZATION, as_admin);
        let response = sender.send_request(request).await?;
        let shared = self.clone();
        let pass_when_present = move |frame| {
            let shared = shared.clone();
            async move {
                shared.until_present().await;
                frame
            }
        };
        Ok(response.map(|body| {
            StreamBody::new(BodyStream::new(body).then(pass_when_present)).boxed_unsync()
        }))
    }
}

fn refusal(code: u16, reason: &str, retry_after: Option<u32>) -> Response<Body> {
    let status = json!({
        "kind": "Status", "apiVersion": "v1", "metadata": {},
        "status": "Failure", "message": reason, "reason": reason, "code": code,
    });
    let mut response = Response::builder().status(code);
    let body = match retry_after {
        // Priority and fairness answers in plain text.
        Some(seconds) => {
            response = response
                .header(RETRY_AFTER, seconds)
                .header(CONTENT_TYPE, "text/plain; charset=utf-8");
            "Too many requests, please try again later.\n".into()
        }
        None => {
            response = response.header(CONTENT_TYPE, "application/json");
            status.to_string()
        }
    };
    response.body(whole_body(body)).unwrap()
}

fn whole_body(text: String) -> Body {
    Full::from(text)
        .map_err(|never| match never {})
        .boxed_unsync()
}
