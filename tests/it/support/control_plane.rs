//! Several real kube-apiservers on one etcd behind a balancer, as a managed cluster has them. Each
//! can learn of admission changes late, be cut off from URL webhooks, die and come back.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::apiserver::Apiserver;
use super::balancer::Balancer;
use super::relay::RUNTIME;
use super::{free_ports, loopback};

const ENDPOINT_SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const ADMISSION_RESOURCES: [&str; 4] = [
    "mutatingwebhookconfigurations",
    "validatingwebhookconfigurations",
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
];

pub struct ControlPlane {
    pub members: Vec<Member>,
    pub balancer: Balancer,
}

impl ControlPlane {
    /// Starts `count` healthy apiservers, each with these flags.
    pub fn start(count: usize, flags: &[&str]) -> Self {
        let port = free_ports(3);
        let etcd_port = port + 1;
        let first = Member::start(port, etcd_port, flags, &[]);
        first.create_webhook_service();
        let folder = first.folder().to_str().unwrap().to_owned();
        let join = || Member::start(free_ports(1), etcd_port, flags, &[("JOIN", &folder)]);
        let mut members = vec![first];
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..count).map(|_| scope.spawn(join)).collect();
            members.extend(others.into_iter().map(|other| other.join().unwrap()));
        });

        let ports: Vec<u16> = members.iter().map(|member| member.port).collect();
        let balancer = Balancer::start(&ports);
        let plane = Self { members, balancer };
        let address = |port| format!("127.0.0.1:{port}");
        let direct = std::fs::read_to_string(plane.members[0].kubeconfig()).unwrap();
        let balanced = direct.replace(&address(port), &address(plane.balancer.port));
        std::fs::write(plane.kubeconfig(), balanced).unwrap();
        plane.set_listed(count);
        plane
    }

    /// The admin's kubeconfig for the balancer.
    pub fn kubeconfig(&self) -> PathBuf {
        self.members[0].folder().join("balanced")
    }

    /// The binary, pointed at the balancer. `arguments` are split at spaces.
    pub fn webhook_tap(&self, arguments: &str) -> Command {
        let mut command = self.members[0].webhook_tap(arguments);
        command.env("KUBECONFIG", self.kubeconfig());
        command
    }

    pub fn kubectl(&self, arguments: &str) -> Command {
        let mut command = self.members[0].kubectl(arguments);
        command.env("KUBECONFIG", self.kubeconfig());
        command
    }

    pub fn alive(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_alive())
    }

    /// Registers webhooks, and waits until every live apiserver calls them.
    pub fn register(&self, kind: &str, name: &str, webhooks: Vec<Value>) {
        self.alive().next().unwrap().register(kind, name, webhooks);
        self.wait_until_in_force(kind, name);
    }

    pub fn wait_until_in_force(&self, kind: &str, name: &str) {
        for member in self.alive() {
            member.wait_until_in_force(kind, name);
        }
    }

    /// Makes the cluster list this many apiservers. Those on one host share a Lease and an
    /// address, so they cannot list themselves. Nothing dials the addresses.
    pub fn set_listed(&self, count: usize) {
        let endpoint = |index| json!({"addresses": [format!("192.0.2.{index}")]});
        let slice = json!({
            "metadata": {"name": "kubernetes", "labels": {"kubernetes.io/service-name": "kubernetes"}},
            "addressType": "IPv4",
            "endpoints": (1..=count).map(endpoint).collect::<Vec<_>>(),
        });
        let member = self.alive().next().unwrap();
        member.request(
            "DELETE",
            &format!("{ENDPOINT_SLICES}/kubernetes"),
            &Value::Null,
        );
        member.create(ENDPOINT_SLICES, &slice);
    }
}

/// One apiserver of a control plane. Its own requests and commands go past the balancer.
pub struct Member {
    apiserver: Apiserver,
    lag: Arc<Mutex<Duration>>,
    is_cut_off: watch::Sender<bool>,
    _relays: JoinSet<()>,
    _folder: TempDir,
}

impl Deref for Member {
    type Target = Apiserver;

    fn deref(&self) -> &Apiserver {
        &self.apiserver
    }
}

impl Member {
    fn start(port: u16, etcd_port: u16, flags: &[&str], variables: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let mut relays = JoinSet::new();

        let lag = Arc::<Mutex<Duration>>::default();
        let listener = RUNTIME.block_on(TcpListener::bind(loopback(0))).unwrap();
        let address = listener.local_addr().unwrap();
        relays.spawn_on(
            relay_etcd(listener, etcd_port, lag.clone()),
            RUNTIME.handle(),
        );
        let overrides = ADMISSION_RESOURCES
            .map(|resource| format!("admissionregistration.k8s.io/{resource}#http://{address}"));

        let is_cut_off = watch::Sender::new(false);
        let socket = folder.path().join("egress.sock");
        let listener = RUNTIME.block_on(async { UnixListener::bind(&socket) });
        let relay = relay_egress(listener.unwrap(), is_cut_off.subscribe());
        relays.spawn_on(relay, RUNTIME.handle());
        let selector = json!({
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{
                "name": "controlplane",
                "connection": {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": socket}}},
            }],
        });
        let selector_file = folder.path().join("egress.json");
        std::fs::write(&selector_file, selector.to_string()).unwrap();

        let overrides = format!("--etcd-servers-overrides={}", overrides.join(","));
        let egress = format!("--egress-selector-config-file={}", selector_file.display());
        let flags = [flags, &[&overrides, &egress]].concat();
        Self {
            apiserver: Apiserver::launch(port, &flags, variables),
            lag,
            is_cut_off,
            _relays: relays,
            _folder: folder,
        }
    }

    /// From now on, it learns this late of changes to webhook configurations and policies.
    pub fn set_lag(&self, lag: Duration) {
        *self.lag.lock().unwrap() = lag;
    }

    /// While it is cut off, it reaches no webhook that has a URL. It still reaches Services.
    pub fn cut_off(&self, is_cut_off: bool) {
        self.is_cut_off.send_replace(is_cut_off);
    }
}

async fn relay_etcd(listener: TcpListener, etcd_port: u16, lag: Arc<Mutex<Duration>>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        connections.spawn(delay_watches(client, etcd_port, lag.clone()));
    }
}

/// Passes gRPC calls on to etcd. Reads and writes are prompt, and only watches are late.
async fn delay_watches(
    client: TcpStream,
    etcd_port: u16,
    lag: Arc<Mutex<Duration>>,
) -> anyhow::Result<()> {
    let etcd = TcpStream::connect(loopback(etcd_port)).await?;
    client.set_nodelay(true)?;
    etcd.set_nodelay(true)?;
    let (sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(etcd)).await?;
    tokio::spawn(connection);
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let mut sender = sender.clone();
        let lag = lag.clone();
        async move {
            let is_watch = request.uri().path() == "/etcdserverpb.Watch/Watch";
            let (head, body) = sender.send_request(request).await?.into_parts();
            if !is_watch {
                return Ok(Response::from_parts(head, body.boxed_unsync()));
            }
            // Frames are read as they come, so that their delays do not add up.
            let (queue, mut queued) = mpsc::unbounded_channel();
            tokio::spawn(async move {
                let mut frames = BodyStream::new(body);
                while let Some(frame) = frames.next().await {
                    let due = Instant::now() + *lag.lock().unwrap();
                    // A body that has failed gives its error again and again.
                    let has_failed = frame.is_err();
                    if queue.send((due, frame)).is_err() || has_failed {
                        break;
                    }
                }
            });
            let frames = stream::poll_fn(move |context| queued.poll_recv(context));
            let frames = frames.then(|(due, frame)| async move {
                tokio::time::sleep_until(due).await;
                frame
            });
            hyper::Result::Ok(Response::from_parts(
                head,
                StreamBody::new(frames).boxed_unsync(),
            ))
        }
    });
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    Ok(server
        .serve_connection(TokioIo::new(client), service)
        .await?)
}

async fn relay_egress(listener: UnixListener, is_cut_off: watch::Receiver<bool>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let mut is_cut_off = is_cut_off.clone();
        connections.spawn(async move {
            tokio::select! {
                biased;
                _ = is_cut_off.wait_for(|is_cut_off| *is_cut_off) => {}
                _ = tunnel(client) => {}
            }
        });
    }
}

/// Serves one HTTP CONNECT, to a port of 127.0.0.1 only.
async fn tunnel(client: UnixStream) -> Option<()> {
    let mut client = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if client.read_line(&mut head).await.ok()? == 0 {
            return None;
        }
    }
    let (host, port) = head.split(' ').nth(1)?.rsplit_once(':')?;
    if !["127.0.0.1", "localhost"].contains(&host) {
        return None;
    }
    let mut server = TcpStream::connect(loopback(port.parse().ok()?))
        .await
        .ok()?;
    server.set_nodelay(true).ok()?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
    copy_bidirectional(&mut client, &mut server).await.ok()?;
    Some(())
}
