//! Certificates and bundles that follow their source while the proxy runs.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::watch;

use super::{TlsIdentity, TrustRoots};

/// How often files are read again. Their contents are compared, which notices the kubelet's symlink
/// swap and any other way of replacing a file.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The size from which a file cannot be a certificate, a bundle or a key.
const MAX_FILE_SIZE: u64 = 8 << 20;

/// A shared value that can be replaced while it is in use. It holds the last good value, or else
/// the reason why there is none yet.
#[derive(Debug)]
pub struct Reloadable<T>(watch::Sender<Result<Arc<T>, String>>);

impl<T> Clone for Reloadable<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Reloadable<T> {
    /// One that starts with a value.
    pub fn fixed(value: T) -> Self {
        Self(watch::Sender::new(Ok(Arc::new(value))))
    }

    /// One that has no value yet, for this reason.
    pub fn waiting(what_for: String) -> Self {
        Self(watch::Sender::new(Err(what_for)))
    }

    pub fn get(&self) -> Result<Arc<T>, String> {
        self.0.borrow().clone()
    }

    /// Waits until there is a value.
    pub async fn available(&self) {
        let _ = self.0.subscribe().wait_for(Result::is_ok).await;
    }

    /// A receiver that is woken by each new value.
    pub fn changes(&self) -> watch::Receiver<Result<Arc<T>, String>> {
        self.0.subscribe()
    }

    /// Takes a new value. A bad one is reported, and never replaces a good one.
    pub fn offer(&self, source: &str, loaded: Result<T>) {
        let _span = tracing::info_span!("reload", source).entered();
        let has_value = self.get().is_ok();
        match loaded {
            Ok(value) => {
                self.set(Ok(value));
                tracing::info!("{} {source}", if has_value { "reloaded" } else { "loaded" });
            }
            Err(error) if has_value => {
                tracing::warn!("cannot reload, so the last good one stays in use: {error:#}")
            }
            Err(error) => {
                tracing::warn!("waiting for a certificate: {error:#}");
                self.set(Err(format!("{error:#}")));
            }
        }
    }

    fn set(&self, value: Result<T, String>) {
        self.0.send_modify(|current| *current = value.map(Arc::new));
    }
}

impl Reloadable<TrustRoots> {
    /// Also trusts each certificate that `served` is renewed to, or the CA that we issued it from.
    /// The apiserver verifies it against `caBundle` when we serve it, so a webhook that presents
    /// the same is as good as verified.
    pub fn trust_renewals_of(self, served: Reloadable<TlsIdentity>) -> impl Future<Output = ()> {
        let mut changes = served.changes();
        async move {
            while changes.changed().await.is_ok() {
                if let (Ok(bundle), Ok(renewed)) = (self.get(), served.get()) {
                    let trusted = renewed.issued_from.as_deref().unwrap_or(renewed.leaf());
                    self.set(Ok(bundle.with(trusted)));
                }
            }
        }
    }
}

/// The path of a PEM file, and the flag or variable that named it, for errors.
#[derive(Clone)]
pub struct PemFile {
    label: String,
    path: PathBuf,
}

impl PemFile {
    pub fn new(flag: &str, path: &Path) -> Self {
        Self {
            label: format!("{flag} {}", path.display()),
            path: path.to_owned(),
        }
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        std::fs::File::open(&self.path)
            .and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut bytes))
            .map_err(|error| {
                anyhow!(
                    "{}: cannot read it: {error}; check the path, and that this user may read it",
                    self.label
                )
            })?;
        if bytes.len() as u64 == MAX_FILE_SIZE {
            bail!(
                "{}: it is too large to be a certificate or a key; check the path",
                self.label
            );
        }
        Ok(bytes)
    }

    pub fn bundle(&self) -> Result<TrustRoots> {
        TrustRoots::from_pem(&self.read()?).with_context(|| self.label.clone())
    }

    pub fn identity(&self, key: &Self) -> Result<TlsIdentity> {
        TlsIdentity::from_pem((&self.label, &self.read()?), (&key.label, &key.read()?))
    }

    /// The roots in this file, reloaded whenever it changes.
    pub fn follow_bundle(self) -> Result<Reloadable<TrustRoots>> {
        follow(vec![self], false, |files| files[0].bundle())
    }

    /// The chain in this file with its key, reloaded whenever either changes. With `wait`, a pair
    /// that is missing or bad at the start is no error.
    pub fn follow_identity(self, key: Self, wait: bool) -> Result<Reloadable<TlsIdentity>> {
        follow(vec![self, key], wait, |files| files[0].identity(&files[1]))
    }
}

/// Loads a value from files, and starts a thread that loads it again when they change.
fn follow<T: Send + Sync + 'static>(
    files: Vec<PemFile>,
    wait: bool,
    load: fn(&[PemFile]) -> Result<T>,
) -> Result<Reloadable<T>> {
    // A pipe, as from `<(…)`, can be read only once.
    if files
        .iter()
        .any(|file| file.path.metadata().is_ok_and(|found| !found.is_file()))
    {
        return load(&files).map(Reloadable::fixed);
    }
    let snapshot =
        |files: &[PemFile]| -> Vec<_> { files.iter().map(|file| file.read().ok()).collect() };
    let mut seen = snapshot(&files);
    let current = match load(&files) {
        Ok(value) => Reloadable::fixed(value),
        Err(error) if wait => {
            let current = Reloadable::waiting(String::new());
            current.offer(&files[0].label, Err(error));
            current
        }
        Err(error) => return Err(error),
    };
    let followed = current.clone();
    // A thread, because a volume that hangs must not hang the calls.
    std::thread::Builder::new()
        .name("reload".into())
        .spawn(move || {
            // Until nobody else holds the value or waits for a change.
            while followed.0.sender_count() > 1 || !followed.0.is_closed() {
                std::thread::sleep(POLL_INTERVAL);
                let now = snapshot(&files);
                if now != seen {
                    seen = now;
                    followed.offer(&files[0].label, load(&files));
                }
            }
        })?;
    Ok(current)
}
