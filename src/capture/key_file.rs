//! Where the key for a capture's checksums is kept.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::CaptureKey;

/// The environment variable that holds the key, as in CI.
pub const KEY_VARIABLE: &str = "WEBHOOK_TAP_CAPTURE_KEY";
/// The fewest characters of a key. A short one could be guessed from its id.
const SHORTEST_KEY: usize = 32;

impl CaptureKey {
    /// The key for writing to this capture. The user's is made when it is first needed.
    pub fn for_writing(capture: &Path) -> Result<Self> {
        if let Some(key) = from_variable()? {
            return Ok(key);
        }
        if let Some(path) = users_key_file() {
            // It fails if the key is there already, or if the home cannot be written, as in a pod.
            if create(&path).is_ok() {
                tracing::info!(
                    "made {}, the key with which `replay` finds changes in redacted values",
                    path.display()
                );
            }
            if let Some(key) = from_file(&path)? {
                return Ok(key);
            }
        }
        let path = beside(capture);
        if !path.exists() {
            create(&path).with_context(|| format!("cannot write its key; set {KEY_VARIABLE}"))?;
        }
        tracing::warn!(
            "there is no home to keep the capture's key in, so it is in {}; \
             `replay` needs it, and it must not be shared with the capture",
            path.display()
        );
        from_file(&path)?.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Every key here with which this capture may have been written.
    pub fn all_for_reading(capture: &Path) -> Result<Vec<Self>> {
        let mut keys: Vec<_> = from_variable()?.into_iter().collect();
        for path in users_key_file().into_iter().chain([beside(capture)]) {
            keys.extend(from_file(&path)?);
        }
        Ok(keys)
    }
}

fn users_key_file() -> Option<PathBuf> {
    let folder = match std::env::var_os("XDG_CONFIG_HOME") {
        Some(folder) if !folder.is_empty() => folder.into(),
        _ => std::env::home_dir()?.join(".config"),
    };
    Some(folder.join("webhook-tap/capture.key"))
}

fn beside(capture: &Path) -> PathBuf {
    capture.with_added_extension("key")
}

/// An empty variable counts as unset, since that is what CI makes of a secret that a job may not see.
fn from_variable() -> Result<Option<CaptureKey>> {
    match std::env::var(KEY_VARIABLE) {
        Ok(text) if !text.is_empty() => parse(&text, KEY_VARIABLE).map(Some),
        _ => Ok(None),
    }
}

fn from_file(path: &Path) -> Result<Option<CaptureKey>> {
    let text = std::fs::read_to_string(path).ok();
    let key = text.map(|text| parse(&text, &path.display().to_string()));
    key.transpose()
}

fn parse(text: &str, source: &str) -> Result<CaptureKey> {
    ensure!(
        text.trim().len() >= SHORTEST_KEY,
        "the key in {source} has fewer than {SHORTEST_KEY} characters; \
         make one with `openssl rand -hex 32`"
    );
    Ok(CaptureKey::new(text.trim()))
}

/// Writes a new key that only its owner may read, unless the file exists.
fn create(path: &Path) -> io::Result<()> {
    let mut secret = [0; 32];
    aws_lc_rs::rand::fill(&mut secret).map_err(|_| io::Error::other("no random numbers"))?;
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut options = OpenOptions::new();
    let mut file = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    file.write_all((BASE64_URL_SAFE_NO_PAD.encode(secret) + "\n").as_bytes())
}
