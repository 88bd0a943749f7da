//! Serving what the webhook serves: a task that shakes hands with it, finds the key for the
//! certificate that it shows, and follows when that changes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::core::v1::Secret;
use tokio::time::{sleep, timeout};

use super::secret::entries;
use crate::cluster::{Cluster, ObjectName};
use crate::net::Origin;
use crate::record::{Cause, Failure};
use crate::tls::{
    ClientTls, KeyMatch, Keyring, MirrorChannels, PemFile, Reloadable, ServedChain, TlsIdentity,
    TlsVersions,
};
use crate::upstream::{dial, served_with};

/// How often the webhook is looked at while no caller dials.
const INTERVAL: Duration = Duration::from_secs(5);
/// The same, while we have no certificate that would pass.
const INTERVAL_WHILE_WAITING: Duration = Duration::from_millis(500);
/// The least pause between two looks, so that a flood of handshakes does not reach the webhook.
const MIN_PAUSE: Duration = Duration::from_millis(20);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// Bounds on the search of a volume, which may be a scratch folder with anything in it.
const MAX_FILES: usize = 500;
const MAX_DEPTH: usize = 4;
const MAX_FILE_SIZE: u64 = 256 << 10;

/// The places in which to look for a key.
pub struct KeySearch {
    /// Files and folders.
    pub paths: Vec<PathBuf>,
    /// Secrets, with the cluster that has them.
    pub secrets: Option<(Cluster, Vec<ObjectName>)>,
}

/// The task that keeps `identity` like the webhook's own certificate.
pub struct MirrorTask {
    pub search: KeySearch,
    pub upstream: Origin,
    /// How to shake hands with the webhook. It is not verified: only its own key or its CA's makes
    /// us serve anything.
    pub tls: ClientTls,
    /// Whether we may front a webhook that asks for a client certificate.
    pub handles_client_certificates: bool,
    pub identity: Reloadable<TlsIdentity>,
}

impl MirrorTask {
    /// Runs until the proxy has dropped its `TlsMirror`.
    pub async fn run(self, mut channels: MirrorChannels) {
        let mut waiting = Vec::new();
        let mut reported = None;
        loop {
            let outcome = self.look(&channels).await;
            waiting.clear();
            let problem = outcome.err().map(|error| format!("{error:#}"));
            if let Some(problem) = &problem
                && reported.as_ref() != Some(problem)
            {
                self.identity
                    .offer("the webhook's certificate", Err(anyhow!(problem.clone())));
            }
            let interval = if problem.is_some() {
                INTERVAL_WHILE_WAITING
            } else {
                INTERVAL
            };
            reported = problem;
            sleep(MIN_PAUSE).await;
            let requests = channels.requests.recv_many(&mut waiting, usize::MAX);
            if timeout(interval, requests).await == Ok(0) {
                return;
            }
        }
    }

    async fn look(&self, channels: &MirrorChannels) -> Result<()> {
        let current = self.identity.get().ok();
        let served = match self.handshake(rustls::ALL_VERSIONS).await {
            Ok(served) => served,
            // A proxy that stays ready can name the webhook's faults.
            Err(_) if current.is_some() => return Ok(()),
            Err(failure) if failure.cause == Cause::TlsClientCertRequired => {
                bail!(no_client_check())
            }
            Err(failure) => bail!(
                "the webhook does not serve TLS at {}: {failure}",
                self.upstream
            ),
        };
        let passes = current
            .as_ref()
            .is_some_and(|ours| ours.can_stand_in_for(&served));
        let is_fresh = current.is_some_and(|ours| ours.expires >= served.expires);
        let outcome = if passes && is_fresh {
            Ok(())
        } else {
            self.follow(&served, channels).await
        };
        let fault = match &outcome {
            Err(error) if !passes => Some(format!("{error:#}")),
            _ => None,
        };
        channels.state.send_modify(|state| state.fault = fault);
        outcome
    }

    async fn follow(&self, served: &ServedChain, channels: &MirrorChannels) -> Result<()> {
        if served.wants_client_certificate && !self.handles_client_certificates {
            bail!(no_client_check());
        }
        let (keyring, problems) = self.search.read().await;
        let Some((found, identity)) = keyring.stand_in_for(served)? else {
            bail!(
                "the webhook serves a certificate for {}, and neither its key nor its CA's is in {}{}",
                served.names().join(", "),
                self.search.describe(),
                problems
                    .iter()
                    .map(|problem| format!("; {problem}"))
                    .collect::<String>()
            );
        };
        let needs_tls13 = self.handshake(&[&rustls::version::TLS12]).await.is_err();
        channels
            .state
            .send_modify(|state| state.needs_tls13 = needs_tls13);
        if self
            .identity
            .get()
            .is_ok_and(|current| current.leaf() == identity.leaf())
        {
            return Ok(());
        }
        let source = match found {
            KeyMatch::OwnKey => "the webhook's own certificate",
            KeyMatch::Renewal => "a renewal of the webhook's certificate",
            KeyMatch::CaKey => "a certificate issued from the webhook's own CA",
        };
        self.identity.offer(source, Ok(identity));
        Ok(())
    }

    async fn handshake(&self, versions: TlsVersions<'_>) -> Result<ServedChain, Failure> {
        let attempt = async {
            let socket = dial(&self.upstream, &std::sync::Mutex::default()).await?;
            served_with(socket, &self.tls, versions).await
        };
        let timed_out =
            |_| Cause::TlsHandshakeTimeout.because("the handshake did not finish in time");
        timeout(HANDSHAKE_TIMEOUT, attempt)
            .await
            .map_err(timed_out)?
    }
}

fn no_client_check() -> &'static str {
    "the webhook asks for a client certificate, and the proxy would let callers in without one; \
     give --client-ca and --upstream-client-cert, or --allow-any-caller"
}

impl KeySearch {
    /// All that is there now, and what could not be read.
    async fn read(&self) -> (Keyring, Vec<String>) {
        let paths = self.paths.clone();
        // A volume that hangs must not hang the calls.
        let files = tokio::task::spawn_blocking(move || read_files(paths));
        let (mut keyring, mut problems) = files.await.unwrap_or_default();
        if let Some((cluster, names)) = &self.secrets {
            for name in names {
                match cluster.get::<Secret>(&name.namespace, &name.name).await {
                    Ok(Some(secret)) => {
                        entries(&secret).for_each(|(_, content)| keyring.add(content))
                    }
                    Ok(None) => problems.push(format!("the Secret {name} does not exist")),
                    Err(error) => problems.push(error.message),
                }
            }
        }
        (keyring, problems)
    }

    fn describe(&self) -> String {
        let mut places: Vec<String> = self
            .paths
            .iter()
            .map(|path| path.display().to_string())
            .collect();
        let secrets = self.secrets.iter().flat_map(|(_, names)| names);
        places.extend(secrets.map(|name| format!("the Secret {name}")));
        places.join(" or ")
    }
}

fn read_files(paths: Vec<PathBuf>) -> (Keyring, Vec<String>) {
    let mut keyring = Keyring::default();
    let mut problems = Vec::new();
    let mut files = Vec::new();
    for path in paths {
        list_files(&path, MAX_DEPTH, &mut files);
    }
    for file in files {
        match PemFile::new("--tls-search", &file).read() {
            Ok(content) => keyring.add(&content),
            Err(error) => problems.push(error.to_string()),
        }
    }
    problems.truncate(1);
    (keyring, problems)
}

/// Leaves out the kubelet's `..data` and its kin, which hold each file of a Secret a second time.
fn list_files(path: &Path, depth: usize, files: &mut Vec<PathBuf>) {
    if files.len() >= MAX_FILES {
        return;
    }
    match path.metadata() {
        Ok(found) if found.is_dir() && depth > 0 => {
            for entry in path.read_dir().into_iter().flatten().flatten() {
                if !entry.file_name().as_encoded_bytes().starts_with(b"..") {
                    list_files(&entry.path(), depth - 1, files);
                }
            }
        }
        Ok(found) if !found.is_file() || found.len() > MAX_FILE_SIZE => {}
        // Reading one that is missing gives the error to show.
        _ => files.push(path.into()),
    }
}
